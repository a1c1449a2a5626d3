"""ONNX's own operator test cases, run through `tensorkiln.build` beside ONNX Runtime."""

import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node

import tensorkiln as tk
from tensorkiln.runtime.cpu import onnx_runtime


def cases():
    """All of them but those whose answer is random."""
    with warnings.catch_warnings(action="ignore"):
        found = node.collect_testcases(None)
    drawn = ("test_bernoulli", "test_training_dropout", "test_random")
    return [case for case in found if not case.name.startswith(drawn) or "zero_ratio" in case.name]


def _plain(item):
    if isinstance(item, onnx.TensorProto):
        return onnx.numpy_helper.to_array(item)
    if isinstance(item, list):
        return [_plain(part) for part in item]
    return None if item is None else np.asarray(item)


def _same(found, wanted, rtol, atol):
    if wanted is None or found is None:
        return found is wanted
    if isinstance(wanted, list):
        pairs = zip(found, wanted, strict=False)
        return len(found) == len(wanted) and all(_same(a, b, rtol, atol) for a, b in pairs)
    found = np.asarray(found)
    if wanted.dtype.kind in "OSU":
        return found.astype(str).tolist() == wanted.astype(str).tolist()
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind in "biu":
        return np.array_equal(found, wanted)
    return np.allclose(found.astype(float), wanted.astype(float), rtol, atol, equal_nan=True)


def _rounding(arrays):
    """Eight roundings of the largest number that a case has."""
    floats = [array for array in arrays if isinstance(array, np.ndarray) and array.dtype.kind == "f"]
    steps = [
        np.finfo(array.dtype).eps * float(np.abs(array[np.isfinite(array)]).max(initial=0))
        for array in floats
    ]
    return 8 * max(steps, default=0)


def _verdict(run, case):
    """Some cases ask for more digits, near zero, than their type's arithmetic has.

    Missing only those is "inexact".
    """
    verdict = "right"
    for inputs, outputs in case.data_sets:
        feeds = {
            entry.name: _plain(item) for entry, item in zip(case.model.graph.input, inputs, strict=False)
        }
        found, wanted = list(run(feeds)), _plain(list(outputs))
        if not _same(found, wanted, case.rtol, case.atol):
            if not _same(found, wanted, case.rtol, _rounding([*feeds.values(), *wanted])):
                return "wrong"
            verdict = "inexact"
    return verdict


def on_onnx_runtime(case):
    """Gives "right", "inexact", "wrong" or "refused"."""
    options = onnx_runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnx_runtime().InferenceSession(case.model.SerializeToString(), options, enable_fallback=0)
        return _verdict(lambda feeds: session.run(None, feeds), case)
    except Exception:
        return "refused"


def on_tensorkiln(case, **options):
    """The same, and a refusal's message. Any error but a KilnError escapes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            engine = tk.build(case.model, **{"precision": "fp32", "device": "cpu", **options})
            return _verdict(lambda feeds: engine.run(feeds).values(), case), ""
    except tk.KilnError as error:
        return "refused", error.message
