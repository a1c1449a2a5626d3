"""Axes that are data. The GPU works out the shapes that follow from them, and the host reads those."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln.backends.cuda.ir.index import Expr, Shape, expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, literal, position, select
from tensorkiln.backends.cuda.lowering.node import Node
from tensorkiln.backends.cuda.lowering.shape_values import elements_of, size_in
from tensorkiln.backends.cuda.lowering.tensor import Tensor
from tensorkiln.engine.dtypes import DType


def whole(size: Expr | int) -> Scalar:
    """A size, in the type that ONNX has for sizes."""
    return cast(position(expr(size)), DType.INT64)


def is_data(tensor: Tensor | None) -> bool:
    """Whether some of its few elements do not follow from the shapes of the model's inputs."""
    return tensor is not None and any(size_in(element) is None for element in elements_of(tensor))


class DataAxes:
    """Axes of a tensor of that rank. The host refuses a call in which one is out of range or named twice."""

    def __init__(self, node: Node, axes: Tensor, rank: int) -> None:
        given = (cast(element, DType.INT64) for element in elements_of(node.builder.cheap(axes)))
        self._node, self.numbers = node, [select(apply("lt", at, 0), at + rank, at) for at in given]
        self.flags = [self.pick(axis, [whole(1)] * len(self.numbers), whole(0)) for axis in range(rank)]

    def pick(self, axis: int, values: Sequence[Scalar], other: Scalar) -> Scalar:
        """Of `values`, which go with the axes, the one for `axis`."""
        for number, value in zip(self.numbers, values, strict=True):
            other = select(apply("eq", number, axis), value, other)
        return other

    def either(self, named: Sequence[Expr | int], other: Sequence[Expr | int]) -> list[Scalar]:
        """For each axis a size of `named` if it is one of these, and else of `other`."""
        return [
            select(apply("eq", flag, 1), whole(a), whole(b))
            for flag, a, b in zip(self.flags, named, other, strict=True)
        ]

    def without(self, shape: Shape) -> list[Scalar]:
        """The sizes of the other axes."""
        slots = range(len(shape) - len(self.numbers))
        sizes = [whole(1) for _ in slots]
        for size, flag, place in zip(shape, self.flags, self._places(), strict=True):
            for slot in slots:
                goes = apply("and", apply("eq", flag, 0), apply("eq", place, slot))
                sizes[slot] = select(goes, whole(size), sizes[slot])
        return sizes

    def around(self, shape: Shape) -> list[Scalar]:
        """Ones on these axes, and `shape` on the others."""
        sizes = []
        for flag, place in zip(self.flags, self._places(), strict=True):
            size = whole(1)
            for slot, own in enumerate(shape):
                size = select(apply("eq", place, slot), whole(own), size)
            sizes.append(select(apply("eq", flag, 1), 1, size))
        return sizes

    def _places(self) -> list[Scalar]:
        """For each axis, how many of the others lie ahead of it."""
        return [axis - sum(self.flags[:axis], whole(0)) for axis in range(len(self.flags))]

    def read(self, sizes: Sequence[Scalar]) -> list[Expr]:
        found = sum(self.flags, whole(0)) - len(self.numbers)
        return self._node.read_sizes([*sizes, found], "axes")[:-1]


def split_by_axes(node: Node, x: Tensor, given: Tensor) -> tuple[Tensor, range, Shape]:
    """For a reduction: each axis of `x` as two, the second ones to reduce over, and the result's shape.

    One of each pair has a size of 1.
    """
    axes, ones = DataAxes(node, given, x.rank), [1] * x.rank
    kept, reduced = axes.either(ones, x.shape), axes.either(x.shape, ones)
    sizes = axes.read([*kept, *reduced, *([] if node.get("keepdims", 1) else axes.without(x.shape))])
    pairs = [size for pair in zip(sizes[: x.rank], sizes[x.rank :], strict=False) for size in pair]
    split = x.view(pairs, lambda index: map(Expr.__add__, index[::2], index[1::2]))
    shape = sizes[: x.rank] if node.get("keepdims", 1) else sizes[2 * x.rank :]
    return split, range(1, 2 * x.rank, 2), tuple(shape)


def fold_around(node: Node, x: Tensor, given: Tensor) -> Tensor:
    """`x` as [all ahead of the one axis `given`, that axis, all behind it]."""
    axes = DataAxes(node, given, x.rank)
    parts = (
        [
            select(apply(test, literal(n, DType.INT64), *axes.numbers), whole(s), 1)
            for n, s in enumerate(x.shape)
        ]
        for test in ("lt", "eq", "gt")
    )
    return x.reshape(axes.read([functools.reduce(Scalar.__mul__, part, whole(1)) for part in parts]))
