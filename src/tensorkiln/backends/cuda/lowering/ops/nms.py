"""Greedy non-maximum suppression: threshold the scores, sort them, and walk down each list in one block.

A list holds one class of one image, or all its classes if only the image's best boxes are read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.counts import capacity, is_counted
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Var,
    clamp,
    expr,
    highest,
    maximum,
    minimum,
    product,
)
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    clip,
    literal,
    load,
    position,
    select,
    within,
)
from tensorkiln.backends.cuda.ir.steps import Routine
from tensorkiln.backends.cuda.ir.storage import Stored, dense
from tensorkiln.backends.cuda.kernels.routines import library
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.ops.scans import compact, coordinates, nonzero_indices
from tensorkiln.backends.cuda.lowering.ops.shortlists import Shortlists
from tensorkiln.backends.cuda.lowering.ops.sorting import key_of, sort, sort_rows
from tensorkiln.backends.cuda.lowering.shape_values import elements_of
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.query import attribute, integers, is_op, operand, subgraphs
from tensorkiln.graph.recipes import BEST_OF_IMAGE

_ALL = 2**31 - 1
_FEW = 512  # boxes kept for an image: for more, a block for each class is faster


@lowers("NonMaxSuppression")
def non_max_suppression(node: Node) -> Tensor:
    builder, scores = node.builder, node[1]
    images, classes, count = scores.shape
    for size, wanted in zip(node[0].shape, (images, count, expr(4)), strict=True):
        builder.require_equal(size, wanted, f"{node.label} needs one box of 4 numbers for each score.")
    boxes = _corners(node, node[0].view((images, count, 4), lambda index: index))
    scores, floor = builder.cheap(scores), _setting(node, 4)
    together = classes == 1 or BEST_OF_IMAGE in node.source.metadata_props
    most, room = _most_kept(node, classes * count)
    together = together and floor is not None and highest(room) <= _FEW and not is_counted(*scores.shape)
    if not together:
        most, room = _most_kept(node, count)
    settings = (Tensor((), lambda _: _setting(node, 3) or literal(0)), Tensor((), lambda _: most))
    walk = _Walk(builder, builder.dense(boxes), tuple(map(builder.dense, settings)), count, room)
    if together:
        assert floor is not None
        winners, totals = _best_first(walk, Shortlists(builder, scores, floor), most)
    else:
        kept, totals = walk.over(*_candidates(node, scores))
        winners = read(kept)
    found, place = _filled_slots(builder, totals, room)

    def at(index: Index) -> Scalar:
        image, group, _ = slot = place(index[0])
        winner = as_position(winners.at(slot))
        divisor = maximum(count, 1)
        named = (winner // divisor, winner % divisor) if together and classes != 1 else (group, winner)
        return coordinates((image, *named), index[1])

    return Tensor((found, expr(3)), at)


@dataclass(frozen=True)
class _Walk:
    """The greedy walk down sorted candidates. `settings` are the overlap, and the most boxes to keep."""

    builder: Builder
    boxes: Stored
    settings: tuple[Stored, ...]
    count: Expr
    room: Expr

    def over(self, keys: Tensor, lengths: Tensor) -> tuple[Stored, Stored]:
        """For each of the [images, groups] lists of keys, the indices that it keeps, and how many."""
        (images, groups), builder = lengths.shape, self.builder
        kept, totals = dense((images, groups, self.room), DType.INT32), dense(lengths.shape, DType.INT32)
        outputs = (kept, dense((*kept.shape, expr(4)), DType.FLOAT32), totals)
        inputs = (builder.dense(keys), builder.dense(lengths), self.boxes, *self.settings)
        row = Var("row", images * groups)
        sizes = (expr(row), expr(row) // groups, keys.shape[-1], self.count, self.room)
        builder.add(
            Routine(
                axes=(row,),
                library=library("nms"),
                function="suppress",
                arguments=(*inputs, *outputs, *sizes),
                outputs=outputs,
                warps=16 if row.extent.usual <= 128 else 4,
            )
        )
        return kept, totals


def _best_first(walk: _Walk, lists: Shortlists, most: Scalar) -> tuple[Tensor, Stored]:
    """Walks all classes of an image together, which ends as soon as the image has its boxes.

    That is nearly always within the best few candidates. An image for which it is not is walked again with
    all of them, so the result is exact either way.
    """
    if lists.all_are_few:
        kept, totals = walk.over(*lists.everything())
        return read(kept), totals
    keys, lengths, partial = lists.best()
    kept, totals = walk.over(keys, lengths)
    lacking = Tensor(totals.shape, lambda at: select(partial.at(at), apply("lt", load(totals, at), most), 0))
    again = walk.builder.keep(lacking)
    all_kept, all_totals = walk.over(*lists.everything(only=again))

    def either(second: Stored, first: Stored) -> Tensor:
        return Tensor(first.shape, lambda at: select(again.at(at[:2]), load(second, at), load(first, at)))

    return either(all_kept, kept), walk.builder.dense(either(all_totals, totals))


def _filled_slots(builder: Builder, totals: Stored, room: Expr) -> tuple[Expr, Callable[[Expr], Index]]:
    """How many boxes were kept in all, and the image, the class and the slot of the n-th."""
    if product(totals.shape) == 1:
        return builder.count_in(totals, room), lambda n: (expr(0), expr(0), n)
    filled = Tensor((*totals.shape, room), lambda at: apply("lt", position(at[2]), read(totals).at(at[:2])))
    return nonzero_indices(builder, filled)


def _setting(node: Node, slot: int) -> Scalar | None:
    given = node.optional(slot)
    return None if given is None or given.size == 0 else elements_of(given)[0]


def _corners(node: Node, boxes: Tensor) -> Tensor:
    """Each box as its lower two coordinates, and then its higher two."""
    boxes = node.builder.cheap(boxes)

    def at(index: Index) -> Scalar:
        first, second = (boxes.at((*index[:2], index[2] % 2 + shift)) for shift in (0, 2))
        if node.get("center_point_box", 0):
            return within([1 - index[2]], first - second * 0.5, first + second * 0.5)
        return within([1 - index[2]], apply("min", first, second), apply("max", first, second))

    return Tensor(boxes.shape, at)


def _most_kept(node: Node, count: Expr) -> tuple[Scalar, Expr]:
    """How many boxes a class may keep, and a size that this never passes."""
    given = _setting(node, 2) or literal(0, DType.INT64)
    read_rows = _rows_read(node.source.outputs[0], node.outermost)
    if given.number is not None:
        most = clamp(expr(given.number), 0, read_rows)
        return position(most), minimum(capacity(count), most)
    return cast(clip(given, 0, read_rows), DType.INT32), minimum(capacity(count), read_rows)


def _rows_read(value: ir.Value, outermost: ir.Node) -> int:
    """Exporters ask for every box and then slice off the first few, so the walk can end early."""
    uses = list(value.uses())
    if value.is_graph_output():
        if uses or value.graph is None or value.graph not in list(subgraphs(outermost)):
            return _ALL
        pairs = zip(value.graph.outputs, outermost.outputs, strict=True)
        return max(_rows_read(outer, outermost) for inner, outer in pairs if inner is value)
    return max((_rows_read_by(use.node, outermost) if use.idx == 0 else _ALL for use in uses), default=_ALL)


def _rows_read_by(reader: ir.Node, outermost: ir.Node) -> int:
    if is_op(reader, "Slice"):
        starts, ends, axes, steps = (integers(operand(reader, slot)) for slot in range(1, 5))
        plain = operand(reader, 3) is None or list(axes or ()) == [0]
        forwards = operand(reader, 4) is None or list(steps or ()) == [1]
        if starts and ends and plain and forwards and starts[0] >= 0 and ends[0] >= 0:
            return min(ends[0], _ALL)
    squeezed = integers(operand(reader, 1)) if is_op(reader, "Squeeze") else None
    keeps_rows = (is_op(reader, "Gather") and attribute(reader, "axis", 0) > 0) or is_op(reader, "Cast")
    return (
        _rows_read(reader.outputs[0], outermost) if keeps_rows or (squeezed and min(squeezed) > 0) else _ALL
    )


def _candidates(node: Node, scores: Tensor) -> tuple[Tensor, Tensor]:
    """The sorted keys of the scores that pass the threshold, and how many those are in each class."""
    builder, lead, floor = node.builder, scores.shape[:2], _setting(node, 4)
    keys = Tensor(scores.shape, lambda index: key_of(scores.at(index), index[2]))
    if floor is None:
        return sort(builder, keys, keys.shape[2]), Tensor(lead, lambda _: position(keys.shape[2]))
    packed, lengths = map(
        read, compact(builder, scores.map(lambda score: apply("gt", score, floor)), keys.at)
    )
    return sort_rows(builder, packed, lengths), lengths
