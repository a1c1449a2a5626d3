"""Unique: a stable sort, and a prefix sum over the places where the sorted value changes."""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.index import Index, expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, as_position, cast, literal, position, within
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.ops.gather_scatter import scatter
from tensorkiln.backends.cuda.lowering.ops.scans import nonzero_indices, prefix_sums
from tensorkiln.backends.cuda.lowering.ops.sorting import argsort
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.engine.dtypes import DType


@lowers("Unique")
def unique(node: Node) -> list[Tensor]:
    builder = node.builder
    if node.get("axis") is not None and node[0].rank > 1:
        raise UnsupportedError("no GPU kernel sorts whole slices")
    x = builder.cheap(node[0].reshape([node[0].size]))
    (length,), order = x.shape, argsort(builder, x, x.size, largest=False)
    ordered = _gathered(x, order)

    def is_first(index: Index) -> Scalar:
        differs = apply("xor", apply("eq", ordered.at(index), ordered.at((index[0] - 1,))), True)
        return cast(within([index[0] - 1], differs, literal(True, DType.BOOL)), DType.INT32)

    heads = builder.keep(Tensor(x.shape, is_first))
    count, start_of = nonzero_indices(builder, heads)
    starts = Tensor((count,), lambda index: position(*start_of(index[0])))
    ends = Tensor((count,), lambda at: within([count - 2 - at[0]], starts.at((at[0] + 1,)), position(length)))
    firsts, counts = _gathered(order, starts), node.call("Sub", ends, starts)
    inverse = _placed(node, prefix_sums(builder, heads).map(lambda seen: seen - 1), order)
    if not node.get("sorted", 1):
        by_place = argsort(builder, firsts, count, largest=False)
        firsts, counts = _gathered(firsts, by_place), _gathered(counts, by_place)
        inverse = _gathered(_placed(node, Tensor((count,), lambda at: position(at[0])), by_place), inverse)
    wide = (each.map(lambda value: cast(value, DType.INT64)) for each in (firsts, inverse, counts))
    return [_gathered(x, firsts), *wide]


def _gathered(x: Tensor, places: Tensor) -> Tensor:
    return x.view(places.shape, lambda index: (as_position(places.at(index)),))


def _placed(node: Node, x: Tensor, places: Tensor) -> Tensor:
    """The inverse of `_gathered`, where `places` is a permutation."""
    zeros = Tensor(x.shape, lambda _: position(expr(0)))
    return scatter(node, zeros, x, lambda index: (as_position(places.at(index)),))
