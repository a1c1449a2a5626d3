"""Builds a case's engines. It imports no PyTorch, and runs the network on the CPU only once."""

import os
import time
import warnings

import numpy as np
import onnx_ir as ir

import tensorkiln as tk
from tensorkiln import graph
from tensorkiln.backends.cpu import compile_model
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.frontends import read_model

HEADROOM = 1.25  # one sample understates the ranges


class Engines:
    """`cores` are those that compile, unless the tactics are timed: then one build has the whole machine."""

    def __init__(self, cores):
        self._every_core = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)

    def read(self, path, sample_path, batch, calibrate):
        """The ranges are min-max, from one run. Random weights have no accuracy for the guard to keep."""
        sample, source = np.load(sample_path), read_model(path).model
        self._model = at_shape(source, (batch, *sample.shape[1:]))
        if calibrate:
            small = self._model.clone() if len(sample) == batch else at_shape(source, sample.shape)
            known = {value.name for value in _tensors(self._model)}
            self._ranges = {name: span for name, span in extremes(small, sample).items() if name in known}

    def build(self, path, precision, tune):
        if tune:
            os.sched_setaffinity(0, self._every_core)
        start, ranges = time.perf_counter(), self._ranges if precision in ("int8", "fp8") else None
        with warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
            engine = tk.build(
                self._model,
                precision=precision,
                ranges=ranges,
                device="cuda",
                tune=tune,
                check=False,
                force_precision=True,
            )
        with engine:
            engine.metadata["tuning_seconds" if tune else "build_seconds"] = (
                f"{time.perf_counter() - start:.1f}"
            )
            engine.save(path)


def at_shape(source, shape):
    shapes = {source.graph.inputs[0].name: ShapeRange(shape, shape, shape)}
    return graph.clean(read_model(source, shapes=shapes).model)


def _tensors(model):
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    return [value for value in values if value.name and value.dtype == ir.DataType.FLOAT]


def extremes(model, sample):
    tensors, b = _tensors(model), graph.Builder("extremes", model.opset_imports)
    names = [value.name for value in tensors]
    ends = [b(op, value, keepdims=0) for value in tensors for op in ("ReduceMin", "ReduceMax")]
    for value, reducers in zip(tensors, zip(b.nodes[::2], b.nodes[1::2], strict=True), strict=True):
        model.graph.insert_after(value.producer() or model.graph[0], reducers)
    model.graph.outputs.clear()
    model.graph.outputs.extend(ends)
    graph.tidy(model, [f"extreme {index}" for index in range(len(ends))])
    found = compile_model(model)({model.graph.inputs[0].name: sample})
    pairs = np.reshape([float(found[value.name]) for value in model.graph.outputs], (-1, 2))
    return {
        name: (HEADROOM * min(low, 0), HEADROOM * max(high, 0))
        for name, (low, high) in zip(names, pairs.tolist(), strict=True)
        if 0 < high - low < 1e30
    }
