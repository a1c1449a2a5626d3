"""Sorting and TopK, for any length and any K.

The sort is a multiway merge sort that merges by ranking. An int64 key holds a value in its high half and the
index in its low half. So no two keys are equal, and the number of larger keys is where a key belongs.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, ceil_div, expr, exprs, highest, minimum
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    literal,
    position,
    result,
    select,
    within,
)
from tensorkiln.backends.cuda.ir.scalar import node as scalar_node
from tensorkiln.backends.cuda.ir.steps import Reduce, Store
from tensorkiln.backends.cuda.ir.storage import dense
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.shape_values import elements_of
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read, replaced
from tensorkiln.engine.dtypes import DType

_TOP = 2**31 - 1
_ONE_PASS = 1024  # keys that are simply compared each with each
_FIRST_RUN, _MERGED_AT_ONCE, _MERGED_AT_LAST = 128, 32, 128
_SHORT_LIST = 8192
_FEW_KEYS = 2**14  # in all rows: for more, one more pass costs less than searching many runs


def key_of(value: Scalar, place: Expr, *, largest: bool = True) -> Scalar:
    """For values of up to 32 bits. Among equal ones the first index wins. NaN is larger than all else."""
    if value.dtype == DType.FLOAT32:
        bits = scalar_node("bits", DType.INT32, value)
        rank = select(apply("lt", bits, 0), -apply("and", bits, _TOP), bits)
        rank = select(apply("eq", value, value), rank, _TOP)
    elif value.dtype == DType.UINT32:
        rank = apply("xor", cast(value, DType.INT32), -(2**31))
    else:
        rank = cast(value, DType.INT32)
    rank = rank if largest else apply("xor", rank, -1)
    return cast(rank, DType.INT64) * 2**32 + cast(position(_TOP - place), DType.INT64)


def losing_key(number: Expr) -> Scalar:
    """A padding key, smaller than any real one and distinct for each `number`."""
    return cast(position(number), DType.INT64) + -(2**63)


def index_in(key: Scalar) -> Expr:
    return as_position(_TOP - cast(key, DType.INT32))


def sort(builder: Builder, keys: Tensor, wanted: Expr) -> Tensor:
    """The `wanted` largest keys along the last axis, in order. Each pass merges sorted runs."""
    keys, length, run = builder.cheap(keys), keys.shape[-1], 1
    at_last = _MERGED_AT_LAST if keys.size.usual <= _FEW_KEYS else _MERGED_AT_ONCE
    while highest(length) > _ONE_PASS if run == 1 else length.usual > run * at_last:
        runs = _FIRST_RUN if run == 1 else _MERGED_AT_ONCE
        start = expr(keys.axes[-1]) // (run * runs) * (run * runs)
        keys, run = (
            _merge(builder, keys, run, start, minimum(runs, ceil_div(length, run)), length),
            run * runs,
        )
    return _merge(builder, keys, run, expr(0), ceil_div(length, run), wanted)


def _merge(builder: Builder, keys: Tensor, run: int, start: Expr, runs: Expr, wanted: Expr) -> Tensor:
    """Puts each key where it belongs among the runs from `start` on, by a binary search in each."""
    lead, which, larger = exprs(keys.axes[:-1]), Var("run", runs), literal(0, DType.INT32)
    for stride in [*(run >> shift for shift in range(1, run.bit_length())), 1]:
        probe = start + expr(which) * run + as_position(larger) + stride - 1
        other = within([keys.shape[-1] - 1 - probe], keys.at((*lead, probe)), literal(-(2**63), DType.INT64))
        larger += select(apply("gt", other, keys.element), literal(stride, DType.INT32), 0)
    target = dense(replaced(keys.shape, -1, wanted), DType.INT64)
    store = Store(target, (*lead, start + as_position(result(DType.INT32))), keys.element)
    builder.add(Reduce(axes=keys.axes, stores=[store], window=(which,), body=larger, op="add"))
    return read(target)


def largest_keys(
    builder: Builder, keys: Tensor, wanted: Expr, slot_of: Callable[[Scalar], Expr] = index_in
) -> Tensor:
    """As `sort`. The K largest keys lie in the K groups with the largest maxima, so only those are sorted.

    The members of a group lie far apart, so that neighbouring groups are read together.
    """
    length, few = keys.shape[-1], max(wanted.usual, 1)
    ratio, most = length.usual / few, max(_SHORT_LIST / few, 4)
    if length.usual <= 2 * _SHORT_LIST or ratio < 16:
        return sort(builder, keys, wanted)
    levels = max(math.ceil(math.log(ratio, 2 * min(most, 128))), 2)
    members = 2 ** round(math.log2(ratio) / levels)
    groups = ceil_div(length, members)

    def member(index: Index, group: Expr, number: Expr) -> Scalar:
        slot = number * groups + group
        return within([length - 1 - slot], keys.at(replaced(index, -1, slot)), losing_key(index[-1]))

    def group_of(key: Scalar) -> Expr:
        return slot_of(key) % groups

    shape = replaced(keys.shape, -1, groups)
    maxima = builder.reduce("max", shape, exprs([members]), lambda at, number: member(at, at[-1], *number))
    best = largest_keys(builder, maxima, minimum(wanted, groups), group_of)

    def candidate(index: Index) -> Scalar:
        return member(
            index, group_of(best.at(replaced(index, -1, index[-1] // members))), index[-1] % members
        )

    return sort(builder, Tensor(replaced(keys.shape, -1, best.shape[-1] * members), candidate), wanted)


def sort_rows(builder: Builder, keys: Tensor, lengths: Tensor, usual: int | None = None) -> Tensor:
    """Sorts the first `lengths` keys of each row. The work follows the longest row, not the room for it."""
    most = builder.reduce("max", (), lengths.shape, lambda _, row: lengths.at(row))
    longest = builder.count(most.element, keys.shape[-1], usual)

    def padded(index: Index) -> Scalar:
        real = as_position(lengths.at(index[:-1])) - 1 - index[-1]
        return within([real], keys.at(index), losing_key(index[-1]))

    return sort(builder, Tensor((*lengths.shape, longest), padded), longest)


def argsort(builder: Builder, x: Tensor, wanted: Expr, *, largest: bool) -> Tensor:
    """The places of the first `wanted` along the last axis. The sort is stable, so int64 takes two."""
    if x.dtype != DType.INT64:
        keys = Tensor(x.shape, lambda index: key_of(x.at(index), index[-1], largest=largest))
        return largest_keys(builder, keys, wanted).map(lambda key: position(index_in(key)))

    def gathered(y: Tensor, places: Tensor) -> Tensor:
        return y.view(places.shape, lambda index: replaced(index, -1, as_position(places.at(index))))

    by_low = argsort(builder, x.map(lambda value: cast(value, DType.UINT32)), x.shape[-1], largest=largest)
    high = gathered(x, by_low).map(lambda value: cast(apply("shr", value, 32), DType.INT32))
    return gathered(by_low, argsort(builder, high, wanted, largest=largest))


@lowers("TopK")
def top_k(node: Node) -> list[Tensor]:
    axis, largest = node.axis(node[0].rank, -1), bool(node.get("largest", 1))
    x = node.builder.cheap(node[0]).move_axis(axis, -1)
    wanted = node.size_between(elements_of(node[1])[0], expr(0), x.shape[-1] + 1)
    node.builder.require(x.shape[-1] - wanted, f"{node.label} asks for more elements than there are.")
    best = argsort(node.builder, x, wanted, largest=largest)
    values = x.view(best.shape, lambda index: replaced(index, -1, as_position(best.at(index))))
    return [values.move_axis(-1, axis), best.map(lambda at: cast(at, DType.INT64)).move_axis(-1, axis)]
