"""The dynamic dimensions of a model, and the tensors from which a run learns their values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Literal

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.counts import settled
from tensorkiln.backends.cuda.ir.index import Dim, Expr, Shape, expr
from tensorkiln.backends.cuda.ir.storage import Stored, dense
from tensorkiln.backends.cuda.lowering.node import kernel_type
from tensorkiln.backends.cuda.lowering.tensor import UnsupportedError
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.graph.query import dims

_USUAL_SIDE = 256
_USUAL_COUNT = 64


class Dimensions:
    def __init__(self, graph: ir.Graph, ranges: Mapping[str, ShapeRange], *, any_batch: bool = False) -> None:
        """With `any_batch`, a batch of fixed size is compiled as one that may also be smaller."""
        self._named: dict[str, Expr] = {}
        self._shapes: dict[ir.Value, Shape] = {}
        self._owners: dict[Dim, ir.Value] = {}
        self.batches: list[Dim] = []
        self.sizes_read: dict[Hashable, list[Expr]] = {}  # see `Node.read_sizes`
        self.count_names = (f"__count{number}" for number in itertools.count())
        for value in sorted(graph.inputs, key=lambda value: value.name not in ranges):
            limits = ranges.get(value.name or "")
            for axis, name in enumerate(dims(value) or ()):
                if isinstance(name, str) and name not in self._named and _fits_a_port(value):
                    dim = Dim(name, usual=_USUAL_SIDE if axis else 1)
                    if limits is not None:
                        dim = Dim(name, limits.min[axis], limits.max[axis], limits.opt[axis])
                    self._named[name], self._owners[dim] = expr(dim), value
                    self.batches += [] if axis else [dim]
        if any_batch:
            self._free_batch(list(filter(_fits_a_port, graph.inputs)))

    def _free_batch(self, inputs: list[ir.Value]) -> None:
        leading = {value: (dims(value) or (None,))[0] for value in inputs}
        size = next(iter(leading.values()), None)
        if isinstance(size, int) and size > 1:
            self.batches.insert(0, batch := Dim("__batch", 1, size, size))
            self._owners[batch] = inputs[0]
            for value in (value for value in inputs if leading[value] == size):
                self._shapes[value] = (expr(batch), *self.shape_of(value)[1:])

    def largest(self) -> dict[str, int]:
        """The most of each input dimension that has a range."""
        return {dim.name: int(dim.high) for dim in self._owners if math.isfinite(dim.high)}

    def learn(self, value: ir.Value, shape: Shape) -> None:
        self._shapes[value] = shape = tuple(map(settled, shape))
        for name, size in zip(dims(value) or (), shape, strict=False):
            if isinstance(name, str):
                self._named.setdefault(name, size)

    def shape_of(self, value: ir.Value) -> Shape:
        """The shape of a tensor that comes into a segment. A size that is new gets a dimension of its own."""
        if value not in self._shapes:
            if (sizes := dims(value)) is None:
                raise UnsupportedError(f"the rank of {value.name!r} is not known until it runs")
            self.learn(value, tuple(self._size(size, value) for size in sizes))
        return self._shapes[value]

    def _size(self, size: int | str | None, owner: ir.Value) -> Expr:
        if isinstance(size, int):
            return expr(size)
        if size is None or size not in self._named:
            dim = Dim(f"__found{len(self._owners)}", low=0, usual=_USUAL_COUNT)
            self._owners[dim] = owner
            return self._named.setdefault(size or dim.name, expr(dim))
        return self._named[size]

    def owner(self, dim: Dim) -> Stored:
        """A port that has `dim` in its shape."""
        if dim not in self._owners:
            return count_port(dim, "input")
        value = self._owners[dim]
        return dense(self.shape_of(value), kernel_type(value.dtype), "input", value.name or "")


def count_port(count: Dim, role: Literal["input", "output"]) -> Stored:
    """A tensor with no elements, whose shape carries a count from one segment to another."""
    return dense((expr(count), expr(0)), DType.INT32, role, count.name)


def _fits_a_port(value: ir.Value) -> bool:
    try:
        return bool(kernel_type(value.dtype))
    except UnsupportedError:
        return False
