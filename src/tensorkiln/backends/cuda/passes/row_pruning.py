"""Row pruning: a step computes only the rows that later steps read.

A classifier reads one token of its last transformer layer. So that layer's attention needs one query, and its
GEMMs and norms one row, for each sequence. A tensor keeps its shape, and its other rows are never written.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Call, Expr, Var, bound, expr, never_negative, recombine
from tensorkiln.backends.cuda.ir.scalar import rewrite, unproved
from tensorkiln.backends.cuda.ir.steps import (
    Attention,
    DotProduct,
    Gemm,
    Map,
    Program,
    Reduce,
    Step,
    Store,
    readers_and_writers,
)
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.targets import Target

_Span: TypeAlias = tuple[Expr, Expr]  # the first and the last position


def prune_rows(program: Program, target: Target) -> None:
    readers, _ = readers_and_writers(program.steps)
    for step in reversed(program.steps):
        for axis in _rows(step):
            span = _covering(_written(store, axis) or _read(store, axis, readers) for store in step.stores)
            if span is not None and _pays(span, axis):
                _narrow(step, axis, span)


def _is_plain(step: Step) -> bool:
    """Whether its loads are all that it reads, at the places that they name."""
    if type(step) is Gemm:
        return step.sliding is None and step.start is None
    return not step.overwrites if type(step) is Map else type(step) in (Attention, Reduce)


def _rows(step: Step) -> Sequence[Var]:
    if not _is_plain(step) or is_counted(step.size):
        return ()
    rows = step.rows if isinstance(step, Gemm | Attention) else step.axes[:-1] if type(step) is Map else ()
    return [axis for axis in rows if axis.extent != 1]


def _written(store: Store, axis: Var) -> _Span | None:
    """The positions of `axis` that the store's limits leave, as they do where a slice was fused into it."""
    lows = [low for limit in store.limits if (low := expr(axis) - limit).is_size]
    highs = [high for limit in store.limits if (high := expr(axis) + limit).is_size]
    return ((*lows, expr(0))[0], (*highs, axis.extent - 1)[0]) if lows or highs else None


def _read(store: Store, axis: Var, readers: Mapping[Stored, list[Step]]) -> _Span | None:
    """The positions of `axis` at which the store writes something that is read."""
    stored = store.target
    if stored.role != "scratch" or not all(map(_is_plain, readers[stored])):
        return None
    indices = [load.index for step in readers[stored] for load in step.loads() if load.stored is stored]
    for place in (place for place in stored.order[:-1] if axis in store.index[place].leaves):
        read = _covering(_range_of(index[place]) for index in indices)
        span = read and _solve(store.index[place], axis, read)
        if span and span[1] - span[0] + 1 != axis.extent:
            return span
    return None


def _range_of(value: Expr) -> _Span | None:
    low, high = bound(value, upper=False), bound(value, upper=True)
    return None if low is None or high is None else (low, high)


def _covering(spans: Iterable[_Span | None]) -> _Span | None:
    """The one that provably holds all the others."""
    known = list(dict.fromkeys(spans))
    found = [span for span in known if span is not None]
    for low, high in found if len(found) == len(known) else ():
        if all(never_negative(first - low) and never_negative(high - last) for first, last in found):
            return low, high
    return None


def _solve(at: Expr, axis: Var, span: _Span) -> _Span | None:
    """The positions of `axis` that can bring `at` into the span. A reshape may have split or merged it."""
    (low, high), call = span, at.atom
    if isinstance(call, Call) and call.op == "//" and call.left.atom == axis and call.right.is_size:
        return low * call.right, (high + 1) * call.right - 1
    stride = at.factor_of(axis)
    rest = at - stride * expr(axis)
    if axis in rest.leaves or not stride.is_size or not never_negative(stride - 1):
        return None
    is_digit = never_negative(rest) and never_negative(stride - 1 - rest)
    return (low // stride, high // stride) if is_digit else None


def _pays(span: _Span, axis: Var) -> bool:
    """Fewer rows may no longer lie evenly in memory, so at least half must go."""
    (low, high), count = span, span[1] - span[0] + 1
    inside = all(map(never_negative, (low, count - 1, axis.extent - 1 - high)))
    return inside and not is_counted(low, high) and (count == 1 or 2 * count.usual <= axis.extent.usual)


def _narrow(step: Step, axis: Var, span: _Span) -> None:
    fewer = Var(axis.name, span[1] - span[0] + 1)
    places = {axis: expr(fewer) + span[0]}

    def renamed(axes: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(fewer if each == axis else each for each in axes)

    def moved(index: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(recombine(at.substitute(places)) for at in index)

    def product(dot: DotProduct) -> DotProduct:
        return dataclasses.replace(dot, left=rewrite(dot.left, places), right=rewrite(dot.right, places))

    step.axes, step.macs = renamed(step.axes), step.macs // axis.extent * fewer.extent
    step.stores = [
        Store(each.target, moved(each.index), rewrite(each.value, places), unproved(moved(each.limits)))
        for each in step.stores
    ]
    if isinstance(step, Gemm):
        step.rows, step.main, step.side = (
            renamed(step.rows),
            product(step.main),
            step.side and product(step.side),
        )
    elif isinstance(step, Attention):
        step.qk, step.score = product(step.qk), rewrite(step.score, places)
