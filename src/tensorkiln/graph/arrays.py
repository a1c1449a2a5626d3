"""The commonest operators in NumPy. Those that only move elements also work on arrays of named sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import attribute


def _reshape(node: ir.Node, data: Array, shape: Array) -> Array:
    copies = not attribute(node, "allowzero", 0)
    return data.reshape(
        [data.shape[axis] if size == 0 and copies else size for axis, size in enumerate(shape)]
    )


def slice_of(start: int, end: int, step: int, size: int) -> slice:
    """ONNX's bounds as Python's. They differ only when a backward slice starts before the first element."""
    return slice(max(start, -size) if step < 0 else start, end, step)


def _slice(
    node: ir.Node,
    data: Array,
    starts: Array,
    ends: Array,
    axes: Array | None = None,
    steps: Array | None = None,
) -> Array:
    index = [slice(None)] * data.ndim
    for slot, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        step = 1 if steps is None else int(steps[slot])
        index[axis] = slice_of(int(starts[slot]), int(ends[slot]), step, data.shape[axis])
    return data[tuple(index)]


def _split(node: ir.Node, data: Array, sizes: Array | None = None) -> list[Array]:
    axis, count = attribute(node, "axis", 0), len(node.outputs)
    lengths = [-(-data.shape[axis] // count)] * count if sizes is None else sizes.tolist()
    return np.split(data, np.cumsum(lengths)[:-1], axis)


def _axes(axes: Array | None) -> Any:
    return None if axes is None else tuple(axes.reshape(-1).tolist())


MOVES: dict[str, Callable[..., Any]] = {
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
    "Identity": lambda node, data: data,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda node, data, axes=None: np.squeeze(data, _axes(axes)),
    "Transpose": lambda node, data: data.transpose(attribute(node, "perm")),
    "Unsqueeze": lambda node, data, axes: np.expand_dims(data, _axes(axes)),
}

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "Less": np.less,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
