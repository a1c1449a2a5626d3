"""Reductions, and the normalizations that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln.backends.cuda.ir.index import Index, expr, product
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    literal,
    neutral,
    position,
    select,
)
from tensorkiln.backends.cuda.ir.scalar import node as scalar_node
from tensorkiln.backends.cuda.ir.steps import fits_a_row
from tensorkiln.backends.cuda.lowering.axes import is_data, split_by_axes
from tensorkiln.backends.cuda.lowering.broadcast import combine
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.tensor import Tensor, replaced
from tensorkiln.backends.cuda.lowering.window import over_window
from tensorkiln.engine.dtypes import DType

_SHORT = 8

Reducer: TypeAlias = Callable[[str, Tensor], Tensor]


def reduce(node: Node, op: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """`x` combined over `axes`, which are left with a size of 1."""
    shape = tuple(expr(1) if axis in axes else size for axis, size in enumerate(x.shape))
    window = tuple(x.shape[axis] for axis in axes)

    def body(index: Index, place: Index) -> Scalar:
        moved = dict(zip(axes, place, strict=True))
        return x.at(tuple(moved.get(axis, at) for axis, at in enumerate(index)))

    count = product(window).number
    if count is not None and 0 < count <= _SHORT and x.dtype != DType.BOOL:
        return over_window(node.builder, op, shape, [size.usual for size in window], body)
    return node.builder.reduce(op, shape, window, body)


def _count(x: Tensor, axes: Sequence[int]) -> Scalar:
    return cast(position(product(x.shape[axis] for axis in axes)), x.dtype)


def _mean(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce(node, "add", x, axes).map(lambda total: total / _count(x, axes))


def _real(x: Scalar) -> Scalar:
    return x if x.dtype.is_float else cast(x, DType.FLOAT32)


def _in_floats(op: str, x: Scalar) -> Scalar:
    return cast(apply(op, _real(x)), x.dtype)


_REDUCTIONS: dict[str, tuple[str, Callable[[Scalar], Scalar], str]] = {
    "ReduceSum": ("add", lambda x: x, ""),
    "ReduceMax": ("max", lambda x: x, ""),
    "ReduceMin": ("min", lambda x: x, ""),
    "ReduceProd": ("mul", lambda x: x, ""),
    "ReduceL1": ("add", lambda x: apply("abs", x), ""),
    "ReduceL2": ("add", lambda x: x * x, "sqrt"),
    "ReduceSumSquare": ("add", lambda x: x * x, ""),
    "ReduceLogSum": ("add", lambda x: x, "log"),
}


@lowers(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def reduction(node: Node) -> Tensor:
    if is_data(node.optional(1)):
        x, pairs, shape = split_by_axes(node, node[0], node[1])
        return _reduced(node, x, pairs).reshape(shape)
    x, given = node[0], node.integers(1)
    everything = [] if node.get("noop_with_empty_axes", 0) else list(range(x.rank))
    axes = sorted({axis % x.rank for axis in given}) if given else everything
    return _kept(node, _reduced(node, x, axes), axes)


def _reduced(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    if node.op == "ReduceMean":
        y = _mean(node, x, axes)
    elif node.op == "ReduceLogSumExp":
        y = _log_sum_exp(node, node.builder.cheap(x.map(_real)), axes).map(lambda y: cast(y, x.dtype))
    else:
        op, before, after = _REDUCTIONS[node.op]
        y = reduce(node, op, x.map(before), axes).map(
            lambda value: _in_floats(after, value) if after else value
        )
    return y


def _kept(node: Node, y: Tensor, axes: Sequence[int]) -> Tensor:
    return (
        y if node.get("keepdims", 1) else y.reshape(s for axis, s in enumerate(y.shape) if axis not in axes)
    )


def _log_sum_exp(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    top = reduce(node, "max", x, axes).map(
        lambda top: select(apply("lt", apply("abs", top), math.inf), top, 0)
    )
    sums = reduce(node, "add", combine(node, lambda x, top: apply("exp", x - top), x, top), axes)
    return combine(node, lambda total, top: apply("log", total) + top, sums, top)


@lowers("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(node: Node) -> Tensor:
    x, axes = node[0], range(2, node[0].rank)
    if node.op == "GlobalLpPool":
        return p_norm(node, lambda powers: reduce(node, "add", powers, axes))
    return _mean(node, x, axes) if node.op == "GlobalAveragePool" else reduce(node, "max", x, axes)


def p_norm(node: Node, summed: Callable[[Tensor], Tensor]) -> Tensor:
    power = float(node.get("p", 2))
    sums = summed(node[0].map(lambda value: apply("pow", apply("abs", value), power)))
    return sums.map(lambda total: apply("pow", total, 1 / power))


def with_statistics(
    node: Node, x: Tensor, axes: Sequence[int], formula: Callable[[Tensor, Reducer], Tensor]
) -> Tensor:
    """Evaluates a formula that uses reductions of `x`: in one kernel when a row fits in a block."""
    if len(axes) == 1 and fits_a_row(x.shape[axes[0]]):

        def in_row(op: str, y: Tensor) -> Tensor:
            return y.map(
                lambda value: scalar_node("row", value.dtype, value, neutral(op, value.dtype), detail=op)
            )

        return node.builder.along_rows(formula(x, in_row), axes[0])

    def apart(op: str, y: Tensor) -> Tensor:
        reduced = node.builder.cheap(reduce(node, op, y, axes))
        return reduced.view(
            x.shape, lambda index: (expr(0) if i in axes else at for i, at in enumerate(index))
        )

    return formula(node.builder.cheap(x), apart)


@lowers("Softmax", "LogSoftmax")
def softmax(node: Node) -> Tensor:
    return _softmax(node, node.axis(node[0].rank, -1))


def _softmax(node: Node, axis: int) -> Tensor:
    def formula(x: Tensor, over: Reducer) -> Tensor:
        shifted = combine(node, Scalar.__sub__, x, over("max", x))
        powers = shifted.map(lambda value: apply("exp", value))
        if node.op == "Softmax":
            return combine(node, lambda power, total: power * (1.0 / total), powers, over("add", powers))
        return combine(node, lambda value, total: value - apply("log", total), shifted, over("add", powers))

    return with_statistics(node, node[0], [axis], formula)


@lowers("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(node: Node) -> list[Tensor]:
    logs = node[0] if node.op == "NegativeLogLikelihoodLoss" else _softmax(node, 1)
    labels, table, ignored = node.builder.cheap(node[1]), node.optional(2), node.get("ignore_index")

    def counted(index: Index, value: Scalar) -> Scalar:
        label = labels.at(index)
        value = value if table is None else value * table.at((as_position(label),))
        return value if ignored is None else select(apply("eq", label, ignored), 0, value)

    def each(index: Index) -> Scalar:
        return counted(index, -logs.at((index[0], as_position(labels.at(index)), *index[1:])))

    y, axes, how = Tensor(labels.shape, each), range(labels.rank), node.get("reduction", "mean")
    if how != "none":
        y = reduce(node, "add", y, axes).reshape([])
    if how == "mean":
        weights = reduce(
            node, "add", Tensor(labels.shape, lambda index: counted(index, literal(1, logs.dtype))), axes
        )
        y = combine(node, Scalar.__truediv__, y, weights.reshape([]))
    return [y, logs]


@lowers("ArgMax", "ArgMin", "Hardmax")
def arg_extreme(node: Node) -> Tensor:
    x = node[0].map(lambda value: value if value.dtype == DType.FLOAT32 else cast(value, DType.INT64))
    axis, last = node.axis(x.rank, -1 if node.op == "Hardmax" else 0), node.get("select_last_index", 0)
    x = node.builder.cheap(x)
    best = node.builder.cheap(reduce(node, "min" if node.op == "ArgMin" else "max", x, [axis]))

    def place(index: Index) -> Scalar:
        value = x.at(index)
        wins = apply(
            "or", apply("eq", value, best.at(replaced(index, axis, expr(0)))), apply("ne", value, value)
        )
        return select(wins, position(index[axis]), position(expr(0) if last else x.shape[axis] - 1))

    found = reduce(node, "max" if last else "min", Tensor(x.shape, place), [axis])
    if node.op == "Hardmax":
        places = Tensor(x.shape, lambda index: position(index[axis]))
        return combine(node, lambda place, best: cast(apply("eq", place, best), DType.FLOAT32), places, found)
    return _kept(node, found.map(lambda value: cast(value, DType.INT64)), [axis])


def normalized(node: Node, x: Tensor, axes: Sequence[int], *, centred: bool = True) -> Tensor:
    share, epsilon = 1.0 / _count(x, axes), node.get("epsilon", 1e-5)

    def formula(x: Tensor, over: Reducer) -> Tensor:
        y = combine(node, lambda value, total: value - total * share, x, over("add", x)) if centred else x
        squares = over("add", y.map(lambda value: value * value))
        return combine(node, lambda value, total: value * apply("rsqrt", total * share + epsilon), y, squares)

    return with_statistics(node, x, axes, formula)


@lowers("LayerNormalization", "RMSNormalization")
def layer_normalization(node: Node) -> list[Tensor]:
    x, bias, axes = node[0], node.optional(2), range(node.axis(node[0].rank, -1), node[0].rank)
    y = combine(
        node, Scalar.__mul__, normalized(node, x, axes, centred=node.op == "LayerNormalization"), node[1]
    )
    y = y if bias is None else combine(node, Scalar.__add__, y, bias)
    if not (node.wants(1) or node.wants(2)):
        return [y]
    mean, variance = _moments(node, x, axes)
    return [y, mean, variance.map(lambda value: apply("rsqrt", value + node.get("epsilon", 1e-5)))]


def _moments(node: Node, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean = node.builder.cheap(_mean(node, x, axes))
    return mean, _mean(
        node, combine(node, lambda value, mean: (value - mean) * (value - mean), x, mean), axes
    )


@lowers("MeanVarianceNormalization")
def mean_variance_normalization(node: Node) -> Tensor:
    x = node.builder.cheap(node[0])
    moments = _moments(node, x, sorted(axis % x.rank for axis in node.get("axes", (0, 2, 3))))
    return combine(
        node, lambda value, mean, variance: (value - mean) / (apply("sqrt", variance) + 1e-9), x, *moments
    )


@lowers("LpNormalization")
def lp_normalization(node: Node) -> Tensor:
    def formula(x: Tensor, over: Reducer) -> Tensor:
        if node.get("p", 2) == 1:
            norm = over("add", x.map(lambda value: apply("abs", value)))
        else:
            norm = over("add", x.map(lambda value: value * value)).map(lambda total: apply("sqrt", total))
        return combine(node, lambda value, norm: select(apply("eq", norm, 0), 0, value / norm), x, norm)

    return with_statistics(node, node[0], [node.axis(node[0].rank, -1)], formula)
