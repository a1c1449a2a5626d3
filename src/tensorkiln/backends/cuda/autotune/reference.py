"""A NumPy interpreter of the kernel IR, which says what a step must store at a sample of its positions.

Every tactic is checked against it, so it shares no code with the code generators. It also takes none of their
short cuts: it reads a convolution's padding as the zero point, and uses neither `start` nor `sliding`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.backends.cuda.autotune import intervals
from tensorkiln.backends.cuda.autotune.intervals import Interval, exactly
from tensorkiln.backends.cuda.ir.index import Atom, Call, Dim, Expr, Var, expr, extent_of, lookups_in
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, literal, node, result, walk, within
from tensorkiln.backends.cuda.ir.steps import (
    QK,
    Attention,
    Chain,
    Depthwise,
    DotProduct,
    Gemm,
    Map,
    Procedure,
    Reduce,
    Separable,
    Step,
    Store,
)
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array

# Every array has these five axes, and is broadcast along those on which it does not depend.
_BATCH, _ROW, _COLUMN, _LOOP, _INNER_LOOP = range(5)
_USUAL_ELEMENTS, _MOST_ELEMENTS = 2**19, 2**21  # in one array
_CALLS = {"//": np.floor_divide, "%": np.mod, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Expected:
    """The elements of `target` at `offsets` must lie from `low` to `high`."""

    target: Stored
    offsets: Array
    low: Array
    high: Array

    def mismatch(self, found: Array) -> str | None:
        found = exactly(found).low
        wrong = np.flatnonzero(~((self.low <= found) & (found <= self.high)))
        if not wrong.size:
            return None
        at = wrong[0]
        return (
            f"{wrong.size} of {found.size} sampled values are wrong "
            f"(element {self.offsets[at]} is {found[at]}, not {self.low[at]} to {self.high[at]})"
        )


def evaluate(step: Step, dims: Mapping[str, int], data: Mapping[Stored, Array]) -> list[Expected] | None:
    """Each buffer starts as its flat array in `data`, repeated as often as needed.

    None for a step that cannot be evaluated: a procedure, an empty or huge loop, or a large step
    whose stores may collide. Those need every position, since any other could overwrite a sampled one.
    """
    if not isinstance(step, Chain):
        return _evaluate(step, dims, data, None)
    first = dataclasses.replace(
        step.first, stores=[each for each in step.first.stores if each in step.stores]
    )
    own, following = _evaluate(first, dims, data, None), _evaluate(step.second, dims, data, step)
    return None if own is None or following is None else own + following


def _evaluate(
    step: Step, dims: Mapping[str, int], data: Mapping[Stored, Array], chain: Chain | None
) -> list[Expected] | None:
    """`step` may be the second of a `chain`."""
    looked_up = lookups_in(at for store in step.stores for at in store.index)
    collides = bool(looked_up or (isinstance(step, Map) and step.atomic))
    if isinstance(step, Procedure) or (places := _positions(step, dims, every=collides)) is None:
        return None
    with np.errstate(all="ignore"):
        scope = _Scope(dims, data, places, step.row if isinstance(step, Map) else None)
        scope.values |= _chained(chain, scope) if chain else _loop_results(step, scope)
        if isinstance(step, Depthwise) and step.pooled is not None:
            scope.values[step.pooled.value] = _pooled(step, step.pooled.value, scope)
        found = [(store.target, *each) for store in step.stores for each in _stored(step, store, scope)]
        if collides and not all(np.all(placed) for *_, placed in found):
            return None
        return [
            _merged(step, target, [each[1:3] for each in found if each[0] is target], data)
            for target in step.writes()
        ]


def _positions(step: Step, dims: Mapping[str, int], *, every: bool) -> dict[Var, Array] | None:
    """A grid of batches by rows by columns, as large as the step's loop allows."""
    if isinstance(step, Gemm):
        groups = (step.batch, step.rows, step.columns)
    else:
        cut = -2 if isinstance(step, Attention) else 0
        groups = (step.axes[:cut], step.axes[cut:-1], step.axes[-1:])
    sizes = [extent_of(axes).evaluate(dims) for axes in groups]
    loops = [each.depth for each in step.products] if isinstance(step, Gemm) else [step.loop()]
    loop = max(extent_of(axes).evaluate(dims) for axes in loops)
    for side in (64, 32, 16, 8, 4, 2):
        whole_rows = isinstance(step, Map) and step.row is not None
        limits = (max(side // 16, 2), 2 * side, sizes[_COLUMN] if whole_rows else side)
        batch, rows, columns = counts = sizes if every else list(map(min, sizes, limits))
        elements = batch * loop * (max(rows, columns) if isinstance(step, Gemm) else rows * columns)
        if isinstance(step, Attention):
            elements = batch * max(loop, max(rows, columns) * step.key.extent.evaluate(dims))
        if elements * _repeats(step) <= _USUAL_ELEMENTS:
            break
    if not 0 < elements <= _MOST_ELEMENTS or 0 in sizes:
        return None
    return {
        axis: at
        for place, (axes, count) in enumerate(zip(groups, counts, strict=True))
        for axis, at in _sample(axes, dims, count, place).items()
    }


def _repeats(step: Step) -> int:
    """How many arrays it takes for one, where each value has a loop of its own."""
    if isinstance(step, Depthwise) and step.pooled is not None:
        return math.prod(step.pooled.value.detail)
    return math.prod(step.depthwise.taps) if isinstance(step, Separable) else 1


def _sample(axes: Sequence[Var], dims: Mapping[str, int], count: int | None, place: int) -> dict[Var, Array]:
    """All positions, or `count` of them: the first few, the last few, and random ones, often on an edge."""
    shape = [axis.extent.evaluate(dims) for axis in axes] or [1]
    size = math.prod(shape)
    if count is None or count >= size:
        flat = np.arange(size)
    else:
        random, ends = np.random.default_rng(size), np.arange(max(count // 8, 1))
        drawn = [random.integers(-(n // 8), n + n // 8, count - 2 * ends.size) for n in shape]
        flat = np.concatenate([ends, size - 1 - ends, np.ravel_multi_index(drawn, shape, mode="clip")])
    along = [-1 if axis == place else 1 for axis in range(5)]
    return {axis: at.reshape(along) for axis, at in zip(axes, np.unravel_index(flat, shape), strict=False)}


@dataclass
class _Scope:
    """Evaluates positions and values, with each variable at its `places`."""

    dims: Mapping[str, int]
    data: Mapping[Stored, Array]
    places: dict[Var, Array]
    row: Var | None = None
    values: dict[Scalar, Interval] = dataclasses.field(default_factory=dict)

    def inside(self, loop: Sequence[Var], place: int) -> _Scope:
        return _Scope(self.dims, self.data, self.places | _sample(loop, self.dims, None, place))

    def index(self, at: Expr) -> Array:
        """Positions wrap at 32 bits, as they do in a kernel."""
        terms = (factor * math.prod(map(self._atom, atoms)) for atoms, factor in at.terms)
        return np.asarray(sum(sorted(terms, key=np.size))).astype(np.int32).astype(np.int64)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Call):
            return _CALLS[atom.op](self.index(atom.left), self.index(atom.right))
        if isinstance(atom, Dim):
            return expr(atom).evaluate(self.dims)
        return self.places[atom] if isinstance(atom, Var) else self.value(atom.value).low.astype(np.int64)

    def is_certain(self, index: Sequence[Expr]) -> Any:
        """False where a position is computed from data, and correct kernels may round it differently."""
        lookups = (self.value(lookup.value) for lookup in lookups_in(index))
        return math.prod((each.known & each.is_point for each in lookups), start=np.True_)

    def holds(self, limits: Sequence[Expr]) -> Any:
        return math.prod((self.index(limit) >= 0 for limit in limits), start=np.True_)

    def locate(self, stored: Stored, index: Sequence[Array]) -> tuple[Array, Any]:
        """The offset of an element, and whether it lies in the buffer."""
        offset, inside = np.zeros((1,) * 5, np.int64), np.array(True)
        for axis in stored.order:
            size = stored.room[axis].evaluate(self.dims)
            offset, inside = offset * size + index[axis], inside & ((index[axis] >= 0) & (index[axis] < size))
        return offset, inside

    def value(self, root: Scalar) -> Interval:
        for value in () if root in self.values else walk(root):
            if value not in self.values:
                self.values[value] = self._compute(value).only_where(self.is_certain(value.index))
        return self.values[root]

    def spread(self, value: Scalar, along: Sequence[Var]) -> Interval:
        """The value at every position of the axes `along`, even if it does not vary with them."""
        x = self.value(value)
        shape = np.broadcast_shapes(
            (1,) * 5, x.low.shape, np.shape(x.known), *(self.places[a].shape for a in along)
        )
        return x.map(lambda array: np.broadcast_to(array, shape))

    def dot(self, product: DotProduct, place: int) -> Interval:
        inner = self.inside(product.depth, place)
        left, right = (inner.spread(x, product.depth) for x in (product.left, product.right))
        return intervals.dot(left, right, place, product.left.dtype)

    def _compute(self, value: Scalar) -> Interval:
        args, real = [self.values[arg] for arg in value.args], DType.FLOAT32
        match value.op:
            case "literal":
                return exactly(np.asarray(value.number, value.dtype))
            case "position":
                return exactly(self.index(value.index[0]).astype(np.int32))
            case "load":
                offset, inside = self.locate(value.stored, list(map(self.index, value.index)))
                data = self.data[value.stored]
                return exactly(data[offset % data.size]).only_where(inside)
            case "within":
                return intervals.select(exactly(self.holds(value.index)), *args)
            case "row" | "running":
                assert self.row is not None
                row = self.spread(value.args[0], [self.row])
                return intervals.reduce(value.detail, row, _COLUMN, value.dtype, running=value.op != "row")
            case "dequantize":
                level = intervals.apply("sub", real, args[0].rounded(real), exactly(value.detail.zero_point))
                return intervals.apply("mul", real, level, exactly(value.detail.scale))
            case "quantize":
                level = intervals.apply("div", real, args[0], exactly(value.detail.scale))
                if value.dtype.is_float:
                    return level.rounded(value.dtype)
                level = intervals.apply("add", real, level, exactly(value.detail.zero_point))
                return intervals.apply("saturate", value.dtype, level)
        return intervals.apply(value.op, value.dtype, *args)


def _pooled(step: Depthwise, value: Scalar, scope: _Scope) -> Interval:
    """The sum over the cell that each position lies in."""
    terms = []
    for shifts in itertools.product(*map(range, value.detail)):
        sides = zip(step.axes[1:3], value.detail, shifts, strict=True)
        places = {axis: scope.places[axis] // side * side + shift for axis, side, shift in sides}
        inner = _Scope(scope.dims, scope.data, scope.places | places)
        inner.values |= _loop_results(step, inner)
        inside = inner.holds([axis.extent - 1 - expr(axis) for axis in places])
        terms.append(intervals.select(exactly(inside), inner.spread(value.args[0], step.axes), exactly(0.0)))
    joined = (np.concatenate(np.broadcast_arrays(*parts), _LOOP) for parts in zip(*terms, strict=True))
    return intervals.reduce("add", Interval(*joined), _LOOP, value.dtype)


def _loop_results(step: Step, scope: _Scope) -> dict[Scalar, Interval]:
    if isinstance(step, Reduce):
        inner = scope.inside(step.window, _LOOP)
        return {
            name: intervals.reduce(step.op, inner.spread(body, step.window), _LOOP, body.dtype)
            for name, body in step.bodies.items()
        }
    if isinstance(step, Attention):
        return {result(DType.FLOAT32): _attention(step, scope)}
    return _sums(step, scope, _LOOP) if isinstance(step, Gemm) else {}


def _chained(step: Chain, scope: _Scope) -> dict[Scalar, Interval]:
    """The first GEMM's columns lie along the loop of the second."""
    first, main = step.first, step.second.main
    inner = scope.inside(main.depth, _LOOP)
    places = scope.places | {first.columns[0]: inner.places[main.depth[-1]]}
    earlier = _Scope(scope.dims, scope.data, places).inside(first.batch, _BATCH)
    earlier.values |= _sums(first, earlier, _INNER_LOOP)
    left = earlier.spread(cast(step.link.value, main.left.dtype), first.columns).rounded(main.left.dtype)
    sums = intervals.dot(left, inner.spread(main.right, main.depth), _LOOP, main.left.dtype)
    return {result(step.second.accumulator): sums}


def _sums(step: Gemm, scope: _Scope, place: int) -> dict[Scalar, Interval]:
    main, left = step.main, step.main.left
    if step.padding and left.op != "load":  # it is a plain 0 where every window lies wholly in the padding
        fill = literal(step.padding, left.dtype)
        main = dataclasses.replace(main, left=within(left.index, left.args[0], fill) if left.args else fill)
    dtype = step.accumulator
    sums = zip((result(dtype), node("side", dtype)), (main, step.side), strict=True)
    return {name: scope.dot(product, place) for name, product in sums if product is not None}


def _attention(step: Attention, scope: _Scope) -> Interval:
    keys = scope.inside([step.key], _LOOP)
    keys.values[QK] = keys.dot(step.qk, _INNER_LOOP)
    score = keys.spread(step.score, [step.key])
    low, high = (np.exp(end - score.high.max(_LOOP, keepdims=True)) for end in (score.low, score.high))
    weights = Interval(
        low / high.sum(_LOOP, keepdims=True), high / low.sum(_LOOP, keepdims=True), score.known
    )
    stored = step.value.dtype  # the weights are rounded to this type for the second GEMM
    weights = weights.widened(
        2 * intervals.APPROXIMATE + stored.epsilon / 2, stored.smallest_normal * stored.epsilon
    )
    return intervals.dot(weights, keys.spread(step.value, [step.key]), _LOOP, stored)


def _stored(step: Step, store: Store, scope: _Scope) -> Iterator[tuple[Array, Interval, Any]]:
    """The offsets that a store writes, the values there, and whether it is certain of those offsets."""
    target, index = store.target, list(map(scope.index, store.index))
    value = scope.spread(cast(store.value, target.dtype), step.axes)
    certain = scope.is_certain(store.index + store.limits)
    if value.is_float:  # room for a compiler that adds the bias into the accumulator, or flushes subnormals
        value = value.widened(2.0**-18, 1e-30).rounded(target.dtype)
    offset, written = scope.locate(target, index)
    for at, size in zip(index, target.shape, strict=True):
        written = written & (at < size.evaluate(scope.dims))
    offset, written, *parts = np.broadcast_arrays(
        offset, written & scope.holds(store.limits) & certain, *value
    )
    yield offset[written], Interval(*(part[written] for part in parts)), certain
    if target.needs_zeros and step.fills_padding(store):
        inner = target.order[-1]
        lanes = np.arange(target.shape[inner].evaluate(scope.dims), target.room[inner].evaluate(scope.dims))
        padding = np.unique((offset - index[inner])[written][:, None] + lanes)
        yield padding, exactly(np.zeros(padding.size, target.dtype)), certain


def _merged(
    step: Step, target: Stored, parts: Sequence[tuple[Array, Interval]], data: Mapping[Stored, Array]
) -> Expected:
    """Where plain stores collide any of them may come last. Atomic ones are combined with what was there."""
    offsets, slots = np.unique(np.concatenate([offset for offset, _ in parts]), return_inverse=True)
    low, high, known = map(np.concatenate, zip(*(value for _, value in parts), strict=True))
    joins: Sequence[np.ufunc] = (np.minimum, np.maximum)
    ends = [end[np.unique(slots, return_index=True)[1]] for end in (low, high)]
    if isinstance(step, Map) and step.atomic:
        joins = [intervals.COMBINE[step.atomic]] * 2
        start = exactly(data[target][offsets % data[target].size]).low
        ends = [start.copy(), start.copy()]
        if step.atomic == "add" and target.dtype.is_float:  # each addition rounds a sum of at most this size
            error = (abs(start) + np.bincount(slots, abs(high))) * np.bincount(slots) * 2.0**-23
            ends = [start - error, start + error]
    for join, end, values in zip(joins, ends, (low, high), strict=True):
        join.at(end, slots, values)
    checked = np.bincount(slots, ~known) == 0
    return Expected(target, offsets[checked], ends[0][checked], ends[1][checked])
