"""GroupNorm and InstanceNorm: one pass for each channel's moments, and then a scale and a shift."""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.index import Expr, Index, Shape, expr, exprs, product
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, position, real, select
from tensorkiln.backends.cuda.ir.steps import fits_a_row
from tensorkiln.backends.cuda.lowering.broadcast import combine
from tensorkiln.backends.cuda.lowering.builder import strides_of
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.ops.reductions import (
    Reducer,
    normalized,
    reduce,
    with_statistics,
)
from tensorkiln.backends.cuda.lowering.tensor import Tensor
from tensorkiln.graph.query import producer


@lowers("InstanceNormalization", "GroupNormalization")
def group_normalization(node: Node) -> Tensor:
    given = node[0]
    groups = expr(node.get("num_groups", given.shape[1]))
    x = given.reshape(_before_grouping(node, given.shape))
    images, each, ones = x.shape[0], x.shape[1] // groups, [1] * (x.rank - 2)
    scale, bias = (_by_channel(node, node[slot], groups, each) for slot in (1, 2))
    if _is_short_and_contiguous(rows := x.reshape([images, groups, each * product(x.shape[2:])])):
        y = normalized(node, rows, [2]).reshape(x.shape)
        tables = [table.reshape([x.shape[1], *ones]) for table in (scale, bias)]
    else:
        y = node.builder.cheap(x)
        mean, variance = (moment.reshape([images, groups, each]) for moment in _moments(node, y))
        tables = [
            table.reshape([*x.shape[:2], *ones]) for table in _tables(node, mean, variance, scale, bias)
        ]
    return combine(node, lambda y, factor, shift: y * factor + shift, y, *tables).reshape(given.shape)


def _before_grouping(node: Node, shape: Shape) -> Shape:
    """PyTorch writes GroupNorm as an InstanceNorm between reshapes, which hide where the channels are."""
    reshape = producer(node.source.inputs[0], "Reshape")
    if node.op != "InstanceNormalization" or reshape is None or (source := reshape.inputs[0]) is None:
        return shape
    before = node.tensor_of(source).shape if node.is_computed(source) else ()
    return before if len(before) > 2 and before[0] == shape[0] and before[1] % shape[1] == 0 else shape


def _by_channel(node: Node, table: Tensor, groups: Expr, each: Expr) -> Tensor:
    """[groups, channels of each], from a value for each channel or for each group."""
    if table.size == groups:
        return table.reshape([groups]).view((groups, each), lambda index: index[:1])
    node.builder.require_equal(table.size, groups * each, f"{node.label} takes {table.size} channels.")
    return table.reshape([table.size]).view((groups, each), lambda index: [index[0] * each + index[1]])


def _is_short_and_contiguous(rows: Tensor) -> bool:
    along = rows.axes[2]
    return fits_a_row(along.extent) and strides_of(rows.element, (along,))[along] == 1


def _moments(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel, from Σd and Σd² for the distances d from one of its values.

    Sums of the values themselves would cancel where the mean is large. That value is the median of three, so
    that a single outlier cannot be it.
    """
    sizes, axes = x.shape[2:], range(2, x.rank)

    def sample(quarters: int) -> Tensor:
        pixel = tuple(size * quarters // 4 for size in sizes)
        return x.view((*x.shape[:2], *[1] * len(sizes)), lambda index: (*index[:2], *pixel))

    def median(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        return apply("max", apply("min", a, b), apply("min", apply("max", a, b), c))

    centre, share = combine(node, median, *map(sample, (1, 2, 3))), 1.0 / real(product(sizes))
    distances = Tensor(x.shape, lambda at: x.at(at) - centre.at((*at[:2], *exprs([0] * len(sizes)))))
    first, second = (
        reduce(node, "add", terms, axes).map(lambda total: total * share)
        for terms in (distances, distances.map(lambda value: value * value))
    )
    variance = combine(node, lambda first, second: apply("max", second - first * first, 0), first, second)
    return combine(node, Scalar.__add__, centre, first), variance


def _tables(node: Node, mean: Tensor, variance: Tensor, scale: Tensor, bias: Tensor) -> list[Tensor]:
    """The factor and the shift of each channel, from its moments. Those are [images, groups, channels]."""
    epsilon, each = node.get("epsilon", 1e-5), mean.shape[2]

    def affine(mean: Tensor, variance: Tensor) -> list[Tensor]:
        factor = combine(
            node, lambda variance, scale: apply("rsqrt", variance + epsilon) * scale, variance, scale
        )
        return [factor, combine(node, lambda mean, factor, bias: bias - mean * factor, mean, factor, bias)]

    if each == 1:
        return [node.builder.keep(table) for table in affine(mean, variance)]

    def formula(means: Tensor, over: Reducer) -> Tensor:
        """The variance of a group is the mean of its channels', and that of their means."""
        shared = over("add", means).map(lambda total: total / real(each))
        spread = combine(node, lambda own, a, b: own + (a - b) * (a - b), variance, means, shared)
        factor, shift = affine(shared, over("add", spread).map(lambda total: total / real(each)))

        def either(index: Index) -> Scalar:
            place = (expr(0), *index[1:])
            return select(apply("eq", position(index[0]), 0), factor.at(place), shift.at(place))

        return Tensor((expr(2), *means.shape[1:]), either)

    both = node.builder.cheap(with_statistics(node, mean.reshape([1, *mean.shape]), [3], formula))
    return [both.narrow(0, place, 1) for place in (0, 1)]
