"""A tensor that is not computed yet: a rule that gives the value at any position."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Shape,
    Var,
    expr,
    exprs,
    flatten,
    never_negative,
    product,
    unflatten,
    variables,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, dequantize, load, quantize, walk, widen, within
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.dtypes import HALVES, DType
from tensorkiln.graph.quant_params import QuantParams

_FREE = frozenset({"load", "literal", "position", "cast", "flip", "dequantize", "within"})


class UnsupportedError(Exception):
    """The node has no GPU kernel in this form, and will run on the CPU. The text says why."""


class UnsettledError(UnsupportedError):
    """The node can run in a later segment, once the host has read the counts in its inputs' shapes."""


class UnreadSizesError(UnsupportedError):
    """The node can run in a later segment, once the host has read these values as sizes."""

    def __init__(self, key: Hashable, values: Sequence[Scalar]) -> None:
        super().__init__("a size depends on the data")
        self.key, self.values = key, values


@dataclass(frozen=True, eq=False)
class Tensor:
    shape: Shape
    at: Callable[[Index], Scalar]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return product(self.shape)

    @cached_property
    def axes(self) -> tuple[Var, ...]:
        return variables("i", self.shape)

    @cached_property
    def element(self) -> Scalar:
        """The value at the position `axes`."""
        return self.at(exprs(self.axes))

    @property
    def dtype(self) -> DType:
        return self.element.dtype

    @property
    def params(self) -> QuantParams | None:
        """Its scale and zero point, when it is made of int8 or FP8 values."""
        return self.element.detail if self.element.op == "dequantize" else None

    @property
    def stored_type(self) -> DType:
        """The narrowest float type that changes none of its values, or else its own type."""
        value = self.element
        widened = value.op == "cast" and value.args[0].dtype in HALVES and value.dtype == DType.FLOAT32
        return value.args[0].dtype if widened else value.dtype

    @cached_property
    def values(self) -> list[Scalar]:
        return walk(self.element)

    @property
    def sources(self) -> list[Stored]:
        """What it reads that is not constant, once for each load."""
        return [value.stored for value in self.values if value.op == "load" and value.stored.recipe is None]

    @property
    def is_cheap(self) -> bool:
        """Whether computing it again costs no more than reading it."""
        return not self.sources or (
            len(self.sources) == 1 and all(value.op in _FREE for value in self.values)
        )

    def map(self, function: Callable[[Scalar], Scalar]) -> Tensor:
        return Tensor(self.shape, lambda index: function(self.at(index)))

    def view(self, shape: Iterable[Expr | int], source: Callable[[Index], Iterable[Expr]]) -> Tensor:
        return Tensor(exprs(shape), lambda index: self.at(tuple(source(index))))

    def integers(self) -> Tensor:
        """The int8 or FP8 values of a tensor that has `params`."""
        params = self.params
        assert params is not None
        return self.map(lambda value: quantize(value, params))

    def dequantized(self, params: QuantParams) -> Tensor:
        return self.map(lambda value: dequantize(value, params))

    def transpose(self, order: Sequence[int]) -> Tensor:
        back = [list(order).index(axis) for axis in range(self.rank)]
        return self.view((self.shape[axis] for axis in order), lambda index: (index[axis] for axis in back))

    def move_axis(self, old: int, new: int) -> Tensor:
        order = [axis for axis in range(self.rank) if axis != old % self.rank]
        order.insert(new % self.rank, old % self.rank)
        return self.transpose(order)

    def reshape(self, sizes: Iterable[Expr | int]) -> Tensor:
        """Axes are matched in the smallest groups of equal size, so that the others keep their positions."""
        shape = exprs(sizes)
        groups, old, new = [], 0, 0
        while old < self.rank or new < len(shape):
            start = old, new
            while (old, new) == start or product(self.shape[start[0] : old]) != product(
                shape[start[1] : new]
            ):
                behind = product(self.shape[start[0] : old]).usual <= product(shape[start[1] : new]).usual
                if old < self.rank and (behind or new == len(shape)):
                    old += 1
                elif new < len(shape):
                    new += 1
                else:
                    break
            groups.append((slice(start[0], old), slice(start[1], new)))
        return self.view(
            shape,
            lambda index: (
                at for a, b in groups for at in unflatten(flatten(index[b], shape[b]), self.shape[a])
            ),
        )

    def narrow(self, axis: int, start: Expr | int, length: Expr | int, step: int = 1) -> Tensor:
        return self.view(
            replaced(self.shape, axis, expr(length)),
            lambda index: replaced(index, axis, index[axis] * step + start),
        )


def replaced(items: tuple[Expr, ...], axis: int, *new: Expr) -> tuple[Expr, ...]:
    axis %= len(items)
    return (*items[:axis], *new, *items[axis + 1 :])


def read(stored: Stored) -> Tensor:
    return Tensor(stored.shape, lambda index: widen(load(stored, index)))


def concatenate(parts: Sequence[Tensor], axis: int, *, seams: bool = True) -> Tensor:
    starts = [expr(0)]
    for part in parts:
        starts.append(starts[-1] + part.shape[axis])

    def at(index: Index, first: int = 0, last: int = len(parts)) -> Scalar:
        if last - first == 1:
            return parts[first].at(replaced(index, axis, index[axis] - starts[first]))
        middle = (first + last) // 2
        before = starts[middle] - 1 - index[axis]
        if never_negative(before):
            return at(index, first, middle)
        if never_negative(-1 - before):
            return at(index, middle, last)
        return within([before], at(index, first, middle), at(index, middle, last), seam=seams)

    return Tensor(replaced(parts[0].shape, axis, starts[-1]), at)
