"""Cleans small models, and checks each against ONNX Runtime's run of the model as it was written."""

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.frontends import read_model
from tensorkiln.graph import clean
from tensorkiln.runtime.cpu import onnx_runtime


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run_plainly(model, feeds):
    options = onnx_runtime().SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnx_runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnx_runtime().InferenceSession(model.SerializeToString(), options).run(None, feeds)


def feeds_for(model, size=3):
    """Noise for each input, with `size` in the dynamic dimensions."""
    feeds, constants = {}, {tensor.name for tensor in model.graph.initializer}
    for seed, entry in enumerate(model.graph.input):
        kind = entry.type.tensor_type
        array = noise(*[dim.dim_value or size for dim in kind.shape.dim], seed=seed + 100) * 2
        if entry.name not in constants:
            feeds[entry.name] = np.asarray(array, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return feeds


def cleaned(model, feeds=None, tolerance=1e-5):
    """The cleaned model, once it has proved valid, equal to `model`, and true to its own shapes."""
    result = clean(read_model(model).model)
    proto = ir.to_proto(result)
    onnx.checker.check_model(proto, full_check=True)
    assert [entry.name for entry in proto.graph.output] == [entry.name for entry in model.graph.output]
    for given in [feeds_for(model)] if feeds is None else feeds:
        pairs = zip(result.graph.outputs, run_plainly(proto, given), run_plainly(model, given), strict=True)
        for value, found, wanted in pairs:
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)
            assert all(
                size == real
                for size, real in zip(value.shape, found.shape, strict=True)
                if isinstance(size, int)
            )
    return result


def operators(model):
    return [node.op_type for node in model.graph]


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
