"""Compiles a graph for the GPU and runs it: on a real one, or through Triton's interpreter."""

import contextlib
import itertools
import os
import subprocess
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

from tensorkiln import graph
from tensorkiln.backends.cuda import compile_plan
from tensorkiln.backends.cuda.autotune import selection
from tensorkiln.backends.cuda.kernels import families
from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.weights import TensorStore
from tensorkiln.options import BuildOptions
from tensorkiln.runtime.cuda import CudaExecutor, find_device

PLACES = ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def place(name):
    if name == "gpu":
        yield
        return
    from tests.support.interpreter import interpreted_gpu

    with interpreted_gpu():
        yield


def held_memory(device):
    """The bytes of the GPU that this process holds. Where the driver does not say, those that all hold."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, KeyError, ValueError):
        lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
        return int(dict(line.split(",") for line in lines)[str(os.getpid())]) << 20
    return device.total_memory - device.free_memory()


def plan_for(model, precision="fp32", *, store=None, target=None, tune_on=None, ranges=None, **options):
    options = BuildOptions(**{"strict": True, **options}, precision=precision, shapes=ranges)
    store = TensorStore() if store is None else store
    return compile_plan(model, store, target or find_device(0).target, options, tune_on=tune_on)


@contextlib.contextmanager
def running(model, precision="fp32", **options):
    """Yields a function from inputs to the list of outputs. It has the `plan` and the `executor`."""
    store = TensorStore()
    plan = plan_for(model, precision, store=store, **options)
    with contextlib.closing(CudaExecutor(plan, store, find_device(0))) as executor:

        def call(*arrays):
            feeds = {value.name: array for value, array in zip(model.graph.inputs, arrays, strict=True)}
            return [np.array(output) for output in executor.run(feeds).values()]

        call.plan, call.executor = plan, executor
        yield call


def run(model, *arrays, precision="fp32", **options):
    with running(model, precision, **options) as call:
        return call(*arrays)


def tasks(plan):
    return [task for segment in plan.segments if isinstance(segment, GpuSegment) for task in segment.tasks]


def nth_tactic(number):
    """Makes every step take its tactic of that rank, going round when it has fewer."""

    def rotated(step, target, dims):
        offered = list(itertools.islice(families.candidates(step, target, dims), number + 1))
        return iter(offered[number % len(offered) :] + offered)

    return mock.patch.object(selection, "candidates", rotated)


def model_of(function, *inputs):
    """The model of `function(builder, *values)`. An input is an array, or (array, shape with names)."""
    builder, values = graph.Builder(), []
    for number, given in enumerate(inputs):
        array, shape = given if isinstance(given, tuple) else (given, given.shape)
        values.append(graph.make_input(f"x{number}", shape, ir.DataType.from_numpy(array.dtype)))
    outputs = function(builder, *values)
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    return builder.model(values, {f"y{number}": value for number, value in enumerate(outputs)})


def on_onnx_runtime(model, *arrays):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(
        None, {value.name: array for value, array in zip(model.graph.inputs, arrays, strict=True)}
    )


def requantized(b, x, scale, zero=0, dtype="int8"):
    """Q and then DQ."""
    grid = (np.float32(scale), np.array(zero, dtype))
    return b("DequantizeLinear", b("QuantizeLinear", x, *grid), *grid)


def noise(*shape, dtype="float32"):
    """The same numbers for the same shape."""
    values = np.random.default_rng(shape).standard_normal(shape)
    return (values * 50 if np.dtype(dtype).kind == "i" else values).astype(dtype)


def assert_same(found, wanted, tolerance=2e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        slack = tolerance if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, theirs, rtol=slack, atol=slack)


def agrees(function, *inputs, exactly=False, tolerance=2e-5, **options):
    """Checks `model_of(function, *inputs)` against ONNX Runtime, and returns the plan's tasks."""
    model = model_of(function, *inputs)
    arrays = [given[0] if isinstance(given, tuple) else given for given in inputs]
    with running(model, **options) as call:
        assert_same(call(*arrays), on_onnx_runtime(model, *arrays), 0 if exactly else tolerance)
        return tasks(call.plan)
