"""Turns tensors into steps, and decides how they lie in memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from tensorkiln.backends.cuda.ir.counts import Count, capacity
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Shape,
    Var,
    expr,
    exprs,
    highest,
    lookups_in,
    never_negative,
    product,
    variables,
)
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    cast,
    clip,
    flip,
    literal,
    load,
    loads,
    position,
    result,
    unproved,
    widen,
)
from tensorkiln.backends.cuda.ir.steps import Map, Program, Reduce, Step, Store
from tensorkiln.backends.cuda.ir.storage import Stored, constant, dense, inside, lanes, round_up
from tensorkiln.backends.cuda.lowering.tensor import Tensor, concatenate, read, replaced
from tensorkiln.engine.dtypes import DType

_SMALL = 8192  # elements: below this, one more launch costs more than any waste inside a kernel


class Builder:
    """Storing a tensor never changes its values. Only the precision plan rounds, through `round_to_half`."""

    def __init__(self, count_names: Iterator[str], *, fuses_attention: bool) -> None:
        self.fuses_attention = fuses_attention
        self.program = Program()
        self._count_names = count_names
        self._writers: dict[Stored, list[Step]] = defaultdict(list)
        self._copies: dict[Hashable, Stored] = {}

    def require(self, limit: Expr, message: str) -> None:
        """Refuses, at run time, the input shapes for which `limit` is negative."""
        if not never_negative(limit):
            self.program.conditions.setdefault(limit, message)

    def require_equal(self, left: Expr, right: Expr, message: str) -> None:
        self.require(left - right, message)
        self.require(right - left, message)

    def add(self, step: Step) -> None:
        self.program.steps.append(step)
        for stored in step.writes():
            self._writers[stored].append(step)

    def new_name(self) -> str:
        """For a dimension."""
        return next(self._count_names)

    def remembered(self) -> set[Hashable]:
        """Stands for the tensors that are in memory by now, and would not be computed again."""
        return set(self._copies)

    def forget_all_but(self, remembered: set[Hashable]) -> None:
        self._copies = {key: stored for key, stored in self._copies.items() if key in remembered}

    def writer_of(self, stored: Stored) -> Step | None:
        """None unless there is exactly one."""
        return self._writers[stored][0] if len(self._writers[stored]) == 1 else None

    def credit(self, layer: str, dtype: DType, macs: Expr) -> None:
        """Says what the last step has multiplied."""
        self.program.gemms[layer] = (dtype, macs.usual)
        if self.program.steps:
            self.program.steps[-1].precision, self.program.steps[-1].macs = dtype, macs

    def cheap(self, tensor: Tensor) -> Tensor:
        """The same values, for a reader that asks for each of them more than once."""
        return tensor if tensor.is_cheap else self.keep(tensor)

    def round_to_half(self, tensor: Tensor, dtype: DType) -> Tensor:
        """What still waits in FP32 scratch memory is stored at once, so that fusion can drop that buffer."""
        tensor = tensor.map(lambda value: widen(cast(value, dtype)))
        wide = (each for each in tensor.sources if each.role == "scratch" and each.dtype == DType.FLOAT32)
        return tensor if all(map(self._is_table, wide)) else self.keep(tensor)

    def _is_table(self, stored: Stored) -> bool:
        """Whether it is computed from positions and constants alone."""
        return all(read.recipe for step in self._writers[stored] for read in step.reads())

    def keep(self, tensor: Tensor) -> Tensor:
        """Computes the tensor into memory, laid out like the largest thing that it reads."""
        if (params := tensor.params) is not None:
            return self.keep(tensor.integers()).dequantized(params)
        if tensor.element.op == "flip":
            return self.keep(tensor.map(flip)).map(flip)
        target = layout_like(tensor.element, tensor.axes, tensor.stored_type)
        key = (tensor.element, tensor.shape, target.dtype)
        if key not in self._copies:
            self._copies[key] = target
            self.write(tensor, target)
        return read(self._copies[key])

    def dense(self, tensor: Tensor, dtype: DType | None = None) -> Stored:
        """The tensor in memory, in row-major order and with no padding."""
        target = dense(tensor.shape, dtype or tensor.dtype)
        value = cast(tensor.element, target.dtype)
        if tensor.size == 1 and value.number is not None:
            return constant(np.full([1] * tensor.rank, value.number, value.dtype))
        in_place = value.op == "load" and value.stored.offset(value.index) == target.offset(
            exprs(tensor.axes)
        )
        if in_place and product(value.stored.room) == tensor.size:
            return value.stored
        self.write(tensor, target)
        return target

    def count(self, value: Scalar, limit: Expr, usual: int | None = None) -> Expr:
        """A computed number as a size. It is cut off at 0 and at `limit`."""
        holder = dense((), DType.INT32)
        value = cast(value, DType.INT32) if value.dtype == DType.BOOL else value
        held = cast(clip(value, 0, cast(position(limit), value.dtype)), DType.INT32)
        self.add(Map(axes=(), stores=[Store(holder, (), held)], overwrites=True))
        return self.count_in(holder, limit, usual)

    def count_in(self, holder: Stored, limit: Expr, usual: int | None = None) -> Expr:
        """The size that a step has written into `holder`. That step must take no reader into its kernel."""
        most = capacity(limit)
        usual = min(limit.usual, most.usual) if usual is None else usual
        return expr(Count(self.new_name(), 0, highest(most), usual, limit=most, holder=holder))

    def write(self, tensor: Tensor, target: Stored, origin: Index | None = None) -> None:
        """Each part of a concatenation gets a step of its own, which can then join that part's producer."""
        origin = origin or exprs([0] * tensor.rank)
        seam = None if target.needs_zeros else _seam(tensor, target)
        if seam is not None:
            axis, cut = seam
            self.write(tensor.narrow(axis, 0, cut), target, origin)
            rest = tensor.narrow(axis, cut, tensor.shape[axis] - cut)
            self.write(rest, target, replaced(origin, axis, origin[axis] + cut))
            return
        index = tuple(expr(axis) + start for axis, start in zip(tensor.axes, origin, strict=True))
        self.add(Map(axes=_in_order(tensor.axes, target), stores=[Store(target, index, tensor.element)]))

    def reduce(self, op: str, shape: Shape, window: Shape, body: Callable[[Index, Index], Scalar]) -> Tensor:
        """At each position of `shape`, `body(position, place in the window)` combined over the window."""
        axes, places = variables("i", shape), variables("r", window)
        value = body(exprs(axes), exprs(places))
        dtype = value.dtype
        if dtype in (DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16):
            value = cast(value, DType.INT32)
        target = layout_like(value, axes, dtype)  # a sum stays in FP32: it is small, and may not fit in half
        strides = strides_of(value, places)
        found = result(value.dtype)
        store = Store(
            target, exprs(axes), apply("gt", found, 0) if dtype == DType.BOOL else cast(found, dtype)
        )
        window_axes = tuple(sorted(places, key=lambda place: -strides[place]))
        self.add(Reduce(axes=_in_order(axes, target), stores=[store], window=window_axes, body=value, op=op))
        return read(target)

    def along_rows(self, tensor: Tensor, axis: int) -> Tensor:
        """Computes a tensor whose values hold sums or maxima along `axis`."""
        target = layout_like(tensor.element, tensor.axes, tensor.dtype)
        row = tensor.axes[axis]
        axes = (*(other for other in _in_order(tensor.axes, target) if other != row), row)
        self.add(Map(axes=axes, stores=[Store(target, exprs(tensor.axes), tensor.element)], row=row))
        return read(target)

    def operand(self, tensor: Tensor, axis: int, dtype: DType) -> Tensor:
        """The tensor as tensor cores read it: in memory as `dtype`, in whole aligned vectors along `axis`.

        That axis comes back filled up to whole vectors: with zeros for floats, and with anything for int8.
        """
        if (direct := self._as_operand(tensor, axis, dtype)) is not None:
            return direct
        if tensor.shape[axis] == 1:  # an axis of one has no variable along which a kernel could fill it up
            zero = tensor.map(lambda value: literal(0, value.dtype)).narrow(axis, 0, lanes(dtype) - 1)
            tensor = concatenate([tensor, zero], axis, seams=False)
        order = (*(other for other in range(tensor.rank) if other != axis), axis)
        key = (tensor.element, tensor.shape, dtype, order)
        if key not in self._copies:
            self._copies[key] = Stored(
                tensor.shape, dtype, order, padded=True, zero_padded=dtype != DType.INT8
            )
            self.write(tensor, self._copies[key])
        stored = self._copies[key]
        return Tensor(stored.room, lambda index: load(stored, index))

    def _as_operand(self, tensor: Tensor, axis: int, dtype: DType) -> Tensor | None:
        value = cast(tensor.element, dtype)
        if value.op != "load" or not value.index or unproved(inside(value.index, value.stored.shape)):
            return None
        stored, channel, width = value.stored, tensor.axes[axis], lanes(dtype)
        offset = stored.offset(value.index)
        rest = offset - expr(channel)
        if channel in rest.leaves or rest % width != 0 or loads(value) != [value]:
            return None
        if channel.extent % width == 0:
            return tensor.map(lambda element: cast(element, dtype))
        inner = stored.order[-1]
        start = value.index[inner] - expr(channel)
        filled = expr(round_up(channel.extent.usual, width))
        if not start.is_size or not never_negative(stored.room[inner] - start - filled):
            return None
        if dtype != DType.INT8:
            writers = self._writers[stored]
            if len(writers) != 1 or not writers[0].fills_padding(writers[0].stores[0]):
                return None
            if start + channel.extent != stored.shape[inner]:
                return None
            stored.zero_padded = True
        return Tensor(
            replaced(tensor.shape, axis, filled),
            lambda index: load(
                stored, (at.substitute(dict(zip(tensor.axes, index, strict=True))) for at in value.index)
            ),
        )


def layout_like(value: Scalar, axes: tuple[Var, ...], dtype: DType) -> Stored:
    strides = strides_of(value, axes)
    order = tuple(sorted(range(len(axes)), key=lambda axis: -strides[axes[axis]]))
    model, padded = _largest_load(value), False
    if model is not None and model.stored.padded and axes:
        inner, last = model.stored.order[-1], axes[order[-1]]
        alike = last.extent == model.stored.shape[inner] or last.extent.usual >= 16
        padded = alike and last in model.index[inner].leaves and last.extent.number is not None
    return Stored(exprs(axis.extent for axis in axes), dtype, order, padded=padded)


def _in_order(axes: tuple[Var, ...], target: Stored) -> tuple[Var, ...]:
    return tuple(axes[axis] for axis in target.order)


def _largest_load(value: Scalar) -> Scalar | None:
    """Constants count only where they are gathered from, as embeddings are, and then their indices do not."""
    found = loads(value)
    places = set(loads(*(lookup.value for load in found for lookup in lookups_in(load.index))))
    varying = (x for x in found if x not in places and (x.stored.recipe is None or lookups_in(x.index)))
    return max(varying, key=lambda load: product(load.stored.shape).usual, default=None)


def strides_of(value: Scalar, axes: tuple[Var, ...]) -> dict[Var, float]:
    """How far the largest load moves for one step on each axis. One that it ignores counts as outermost."""
    strides = dict.fromkeys(axes, math.inf)
    if (model := _largest_load(value)) is not None:
        offset = model.stored.offset(model.index)
        for axis in axes:
            if axis in offset.leaves:
                # In a concatenation, the load is meant for only a part of the axis.
                ends = max(axis.extent.usual - 1, 1), *[axis.extent.usual // 4] * (axis.extent.usual >= 16)
                moves = (abs(offset.substitute({axis: expr(end)}).usual - offset.usual) / end for end in ends)
                strides[axis] = min(move or math.inf for move in moves)
    return strides


def _seam(tensor: Tensor, target: Stored) -> tuple[int, Expr] | None:
    """An axis, and a place on it where two parts of a concatenation meet, if cutting there pays."""
    seams = [value for value in tensor.values if value.op == "within" and value.detail]
    for seam in reversed(seams):
        for axis, variable in enumerate(tensor.axes):
            cut = seam.index[0] + expr(variable) + 1
            if variable.extent == 1 or not cut.is_size or unproved([cut, variable.extent - cut]):
                continue
            # Parts that end inside a vector would be stored value by value.
            shortest = 8 if cut % 4 == 0 else 16
            narrow = axis == target.order[-1] and variable.extent.usual < shortest * (len(seams) + 1)
            if len(seams) > 8 or not (narrow or tensor.size.usual < _SMALL):
                return axis, cut
    return None
