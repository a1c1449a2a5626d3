"""Prefix sums, and the stream compaction that NonZero and Compress build on them.

A long axis is scanned by reduce-then-scan (Merrill and Grimshaw, "Parallel Scan for Stream Architectures",
2009): the total of each chunk, a scan of those totals, and a scan inside each chunk.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    ceil_div,
    expr,
    exprs,
    highest,
    maximum,
    minimum,
    unflatten,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, as_position, cast, neutral, position, within
from tensorkiln.backends.cuda.ir.scalar import node as scalar_node
from tensorkiln.backends.cuda.ir.steps import Map, Store
from tensorkiln.backends.cuda.ir.storage import Stored, dense
from tensorkiln.backends.cuda.lowering.axes import fold_around, is_data
from tensorkiln.backends.cuda.lowering.builder import Builder, strides_of
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read, replaced
from tensorkiln.engine.dtypes import DType

_ONE_BLOCK = 8192
_CHUNK, _STRIDED_CHUNK = 1024, 256  # short chunks leave room in a tile for the rows that lie between
_FEW_CHUNKS = 32


def _in_chunks(x: Tensor, op: str = "add") -> Tensor:
    """[..., length] as [..., chunks, width], filled up with neutral values. One block scans one chunk."""
    length, zero = x.shape[-1], neutral(op, x.dtype)
    if highest(length) <= _ONE_BLOCK:
        width, chunks = max(int(highest(length)), 2), expr(1)
    else:
        contiguous = strides_of(x.element, x.axes)[x.axes[-1]] == 1
        width = _CHUNK if contiguous or x.size == length else _STRIDED_CHUNK
        chunks = maximum(ceil_div(length, width), 1)

    def at(index: Index) -> Scalar:
        place = index[-2] * width + index[-1]
        return within([length - 1 - place], x.at((*index[:-2], place)), zero)

    return Tensor((*x.shape[:-1], chunks, expr(width)), at)


def _inclusive_scan(builder: Builder, chunked: Tensor, op: str = "add") -> Scalar:
    """At the position `chunked.axes`, the sum up to and with it. A step must have the last axis as a row."""
    zero, (*lead, chunk, _) = neutral(op, chunked.dtype), exprs(chunked.axes)
    own = scalar_node("running", chunked.dtype, chunked.element, zero, detail=op)
    shape = chunked.shape[:-1]
    if shape[-1] == 1:
        return own
    totals = builder.reduce(op, shape, chunked.shape[-1:], lambda at, lane: chunked.at((*at, *lane)))
    if shape[-1].usual > _FEW_CHUNKS:
        return apply(
            op, own, within([chunk - 1], prefix_sums(builder, totals, op).at((*lead, chunk - 1)), zero)
        )

    def earlier(at: Index, other: Index) -> Scalar:
        return within([at[-1] - 1 - other[0]], totals.at((*at[:-1], *other)), zero)

    return apply(op, own, builder.reduce(op, shape, shape[-1:], earlier).at((*lead, chunk)))


def prefix_sums(builder: Builder, x: Tensor, op: str = "add") -> Tensor:
    """Along the last axis. With the op "mul", they are products."""
    chunked, target = _in_chunks(x, op), dense(x.shape, x.dtype)
    *lead, chunk, lane = exprs(chunked.axes)
    store = Store(target, (*lead, chunk * chunked.shape[-1] + lane), _inclusive_scan(builder, chunked, op))
    builder.add(Map(axes=chunked.axes, stores=[store], row=chunked.axes[-1]))
    return read(target)


def compact(builder: Builder, chosen: Tensor, value: Callable[[Index], Scalar]) -> tuple[Stored, Stored]:
    """Stream compaction along the last axis: `value` at each chosen position, and how many those are."""
    chunked = _in_chunks(chosen.map(lambda flag: cast(cast(flag, DType.BOOL), DType.INT32)))
    *lead, chunk, lane = exprs(chunked.axes)
    place, seen = chunk * chunked.shape[-1] + lane, _inclusive_scan(builder, chunked)
    item, last = value((*lead, place)), chunked.shape[-2] * chunked.shape[-1] - 1
    packed, lengths = dense(chosen.shape, item.dtype), dense(chosen.shape[:-1], DType.INT32)
    stores = [
        Store(packed, (*lead, as_position(seen) - 1), item, (as_position(chunked.element) - 1,)),
        Store(lengths, tuple(lead), seen, (place - last,)),
    ]
    builder.add(Map(axes=chunked.axes, stores=stores, row=chunked.axes[-1], overwrites=True))
    return packed, lengths


def nonzero_indices(builder: Builder, chosen: Tensor) -> tuple[Expr, Callable[[Expr], Index]]:
    """How many elements are not zero, and where the n-th of them is."""
    flat = chosen.reshape([chosen.size])
    packed, length = compact(builder, flat, lambda index: position(index[0]))
    places = read(packed)
    return builder.count_in(length, chosen.size), lambda n: unflatten(
        as_position(places.at((n,))), chosen.shape
    )


def coordinates(index: Index, which: Expr) -> Scalar:
    """`index[which]`, as an int64."""
    found = position(index[-1])
    for axis in reversed(range(len(index) - 1)):
        found = within([axis - which], position(index[axis]), found)
    return cast(found, DType.INT64)


@lowers("NonZero")
def non_zero(node: Node) -> Tensor:
    x = node[0] if node[0].rank else node[0].reshape([1])
    count, place = nonzero_indices(node.builder, x)
    return Tensor((expr(x.rank), count), lambda index: coordinates(place(index[1]), index[0]))


@lowers("Compress")
def compress(node: Node) -> Tensor:
    x = node.builder.cheap(node[0].reshape([node[0].size]) if node.get("axis") is None else node[0])
    axis = node.axis(x.rank)
    count, place = nonzero_indices(node.builder, node[1].narrow(0, 0, minimum(node[1].size, x.shape[axis])))
    return x.view(replaced(x.shape, axis, count), lambda index: replaced(index, axis, *place(index[axis])))


@lowers("CumSum", "CumProd")
def cumulative_sum(node: Node) -> Tensor:
    op = "add" if node.op == "CumSum" else "mul"
    x, (axis,) = (
        (fold_around(node, node[0], node[1]), [1]) if is_data(node[1]) else (node[0], node.integers(1) or [0])
    )
    x, zero = x.move_axis(axis, -1), neutral(op, x.dtype)

    def turned(y: Tensor) -> Tensor:
        return y.narrow(-1, y.shape[-1] - 1, y.shape[-1], -1) if node.get("reverse", 0) else y

    sums = prefix_sums(node.builder, turned(x), op)
    earlier = Tensor(x.shape, lambda at: within([at[-1] - 1], sums.at((*at[:-1], at[-1] - 1)), zero))
    return turned(earlier if node.get("exclusive", 0) else sums).move_axis(-1, axis).reshape(node[0].shape)
