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


def _same(found, wanted, case):
    if wanted is None or found is None:
        return found is wanted
    if isinstance(wanted, list):
        pairs = zip(found, wanted, strict=False)
        return len(found) == len(wanted) and all(_same(a, b, case) for a, b in pairs)
    found = np.asarray(found)
    if wanted.dtype.kind in "OSU":
        return found.astype(str).tolist() == wanted.astype(str).tolist()
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind in "biu":
        return np.array_equal(found, wanted)
    # The expected values of the 16-bit cases were rounded at every step, so they are a few roundings off.
    step = {"float16": 2**-9, "bfloat16": 2**-6}.get(wanted.dtype.name, 0)
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(found, wanted, max(case.rtol, step), max(case.atol, step * size), equal_nan=True)


def _verdict(run, case):
    for inputs, outputs in case.data_sets:
        feeds = {
            entry.name: _plain(item) for entry, item in zip(case.model.graph.input, inputs, strict=False)
        }
        if not _same(list(run(feeds)), _plain(list(outputs)), case):
            return "wrong"
    return "right"


def on_onnx_runtime(case):
    """Gives "right", "wrong" or "refused"."""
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
