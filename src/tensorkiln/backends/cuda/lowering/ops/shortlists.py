"""Each image's candidates for suppression, found with one pass over the scores.

That pass takes each box's best score. The rest reads only those maxima, and the few boxes that they name.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Var,
    ceil_div,
    expr,
    exprs,
    highest,
    power_of_two,
    total,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, literal, load, select, within
from tensorkiln.backends.cuda.ir.steps import Routine
from tensorkiln.backends.cuda.ir.storage import Stored, dense
from tensorkiln.backends.cuda.kernels.routines import library
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.ops.sorting import index_in, key_of, sort, sort_rows
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read
from tensorkiln.engine.dtypes import DType

_ROOM = 8192  # for the best candidates of an image
_BUCKETS, _RANK = 1024, 768  # about 1,400 boxes reach the 768th of 1,024 buckets' maxima
_BOXES_AT_ONCE, _BOXES_READ, _CLASSES_READ = 256, 8, 128


class Shortlists:
    """`scores` is [images, classes, boxes], and a candidate's is above `floor`.

    A list is sorted keys, [images, 1, longest], with their number for each image, [images, 1]. A key's index
    is class * boxes + box.
    """

    def __init__(self, builder: Builder, scores: Tensor, floor: Scalar) -> None:
        self._builder = builder
        images, self._classes, self._count = scores.shape
        self._rows = (images, expr(1))
        self._scores, self._strides = _strided(builder, scores)
        self._floor = builder.dense(Tensor((), lambda _: floor))
        self.all_are_few = highest(self._classes * self._count) <= _ROOM

        def passing(at: Index, label: Index) -> Scalar:
            score = scores.at((at[0], *label, at[1]))
            return select(apply("gt", score, floor), score, -math.inf)

        self._maxima = builder.dense(builder.reduce("max", (images, self._count), (self._classes,), passing))

    def best(self) -> tuple[Tensor, Tensor, Tensor]:
        """A list of the candidates above some score, and for each image whether that leaves any out."""
        bar = self._builder.dense(self._bar())
        keys, found = self._collect(bar, expr(_ROOM))
        overflows = found.map(lambda number: apply("gt", number, _ROOM))  # so many have equal scores
        lengths = Tensor(self._rows, lambda at: select(overflows.at(at), 0, found.at(at)))
        partial = Tensor(
            self._rows, lambda at: apply("or", overflows.at(at), apply("gt", load(bar, at), -math.inf))
        )
        return sort_rows(self._builder, keys, lengths, 2 * _BUCKETS), lengths, partial

    def everything(self, only: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A list of all candidates. It is empty for an image where `only` is false."""
        bar = Tensor(
            self._rows, lambda at: select(only.at(at) if only else literal(1), literal(-math.inf), math.nan)
        )
        keys, lengths = self._collect(self._builder.dense(bar), self._classes * self._count)
        return sort_rows(self._builder, keys, lengths), lengths

    def _bar(self) -> Tensor:
        """A score that `_RANK` boxes reach at least, or -inf if there may be fewer candidates."""
        builder, shape = self._builder, (self._rows[0], expr(_BUCKETS))

        def member(at: Index, number: Index) -> Scalar:
            box = number[0] * _BUCKETS + at[1]
            return within([self._count - 1 - box], load(self._maxima, (at[0], box)), literal(-math.inf))

        buckets = builder.reduce("max", shape, (ceil_div(self._count, _BUCKETS),), member)
        ranked = sort(builder, Tensor(shape, lambda at: key_of(buckets.at(at), at[1])), expr(_RANK))
        return buckets.view(self._rows, lambda at: (at[0], index_in(ranked.at((at[0], expr(_RANK - 1))))))

    def _collect(self, bar: Stored, room: Expr) -> tuple[Tensor, Tensor]:
        """The keys of the candidates that reach `bar`, unsorted, and their number, which may pass `room`."""
        keys, found = dense((*self._rows, room), DType.INT64), dense(self._rows, DType.INT32)
        self._builder.write(Tensor(self._rows, lambda _: literal(0, DType.INT32)), found)
        tiles = ceil_div(self._count, _BOXES_AT_ONCE)
        block = Var("tile", self._rows[0] * tiles)
        sizes = (expr(block), tiles, self._classes, self._count, room, *self._strides)
        tile = (_BOXES_AT_ONCE, _BOXES_READ, min(max(power_of_two(self._classes.usual), 2), _CLASSES_READ))
        self._builder.add(
            Routine(
                axes=(block,),
                library=library("shortlist"),
                function="collect",
                arguments=(self._scores, self._maxima, self._floor, bar, keys, found, *sizes, *tile),
                outputs=(keys, found),
                updates=(found,),
            )
        )
        return read(keys), read(found)


def _strided(builder: Builder, tensor: Tensor) -> tuple[Stored, tuple[Expr, ...]]:
    """The tensor in memory, where it lies already if strides describe that, and those strides."""
    value, axes = tensor.element, exprs(tensor.axes)
    if value.op == "load":
        offset = value.stored.offset(value.index)
        strides = tuple(map(offset.factor_of, tensor.axes))
        linear = total(stride * axis for stride, axis in zip(strides, axes, strict=True))
        if linear == offset and all(stride.is_size for stride in strides):
            return value.stored, strides
    _, classes, count = tensor.shape
    return builder.dense(tensor), (classes * count, count, expr(1))
