"""Conv, ConvTranspose, Gemm and MatMul."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Shape,
    Var,
    expr,
    exprs,
    flatten,
    product,
    unflatten,
    variables,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, literal, result, within
from tensorkiln.backends.cuda.ir.steps import DotProduct, Gemm, Store
from tensorkiln.backends.cuda.ir.storage import Recipe, Stored, inside
from tensorkiln.backends.cuda.lowering.broadcast import along, combine, common_shape, stretch
from tensorkiln.backends.cuda.lowering.implicit_gemm import convolve
from tensorkiln.backends.cuda.lowering.node import Node, fixed, lowers
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read
from tensorkiln.backends.cuda.lowering.weights import Weights, weights_of
from tensorkiln.backends.cuda.lowering.window import Slide, pointwise, slides_of, sources
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array


def with_bias(node: Node, y: Tensor, slot: int = 2) -> Tensor:
    bias = node.optional(slot)
    return y if bias is None else combine(node, Scalar.__add__, y, along(bias, 1, y.rank))


@lowers("Conv")
def conv(node: Node) -> Tensor:
    x, weights = node.floats(0), weights_of(node.source.inputs[1])
    if weights is None:
        slides = slides_of(node, x.shape[2:], _taps(node))
        sizes = tuple(slide.outputs for slide in slides)
        return _with_computed_weights(node, node[1], sizes, lambda at, tap: (sources(slides, at, tap), ()))
    slides = slides_of(node, x.shape[2:], weights.shape[2:])
    return with_bias(node, convolve(node, x, weights, slides, node.get("group", 1)))


def _taps(node: Node) -> list[int]:
    return [fixed(size, "the size of the window") for size in node[1].shape[2:]]


def _with_computed_weights(
    node: Node, weights: Tensor, sizes: Shape, source: Callable[[Index, Index], tuple[Index, Index]]
) -> Tensor:
    """Im2col as a view, and a batched GEMM. `source` gives a tap's pixel, and its limits."""
    x, groups, window = node.builder.cheap(node[0]), node.get("group", 1), weights.shape[1:]
    node.builder.require_equal(x.shape[1], window[0] * groups, f"{node.label} takes other channels.")

    def at(index: Index) -> Scalar:
        channel, *tap = unflatten(index[2], window)
        pixel, limits = source(unflatten(index[3], sizes), tuple(tap))
        value = x.at((index[0], index[1] * window[0] + channel, *pixel))
        return within((*limits, *inside(pixel, x.shape[2:])), value, literal(0))

    windows = Tensor((x.shape[0], expr(groups), product(window), product(sizes)), at)
    y = batched(node, weights.reshape([groups, weights.shape[0] // groups, product(window)]), windows)
    return with_bias(node, y.reshape([x.shape[0], weights.shape[0], *sizes]))


@lowers("ConvTranspose")
def conv_transpose(node: Node) -> Tensor:
    """Sub-pixel convolution (Shi et al., 2016): a channel for each phase, and then depth-to-space."""
    x, weights, groups = node.floats(0), weights_of(node.source.inputs[1]), node.get("group", 1)
    rank, kernel = x.rank - 2, _taps(node) if weights is None else weights.shape[2:]
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
    befores, sizes = zip(
        *(_transposed_extent(node, axis, strides[axis], spans[axis]) for axis in range(rank)), strict=True
    )
    if weights is None:
        return _transposed_with_computed_weights(node, sizes, befores, strides, dilations)
    slides, skips, outputs = [], [], weights.shape[1]
    for stride, span, before, size in zip(strides, spans, befores, sizes, strict=True):
        taps, first = math.ceil(span / stride), before // stride
        slides.append(Slide(taps, 1, 1, taps - 1 - first, (size - 1 + before) // stride + 1 - first))
        skips.append(before - first * stride)
    phases = math.prod(strides)
    by_phase = outputs % 16 == 0  # whole vectors of channels stay together; others run along the image
    y = convolve(node, x, _phase_weights(weights, groups, strides, dilations, by_phase), slides, groups)

    def source(index: Index) -> Index:
        places = list(map(Expr.__add__, index[2:], skips))
        phase = flatten(map(Expr.__mod__, places, strides), strides)
        group, channel = index[1] // outputs, index[1] % outputs
        inner = phase * outputs + channel if by_phase else channel * phases + phase
        return (index[0], group * (outputs * phases) + inner, *map(Expr.__floordiv__, places, strides))

    return with_bias(node, y.view((x.shape[0], outputs * groups, *sizes), source))


def _transposed_with_computed_weights(
    node: Node, sizes: Shape, befores: Index, strides: list[int], dilations: list[int]
) -> Tensor:
    def source(at: Index, tap: Index) -> tuple[Index, Index]:
        places = [at[i] + befores[i] - tap[i] * dilations[i] for i in range(len(at))]
        misses = map(Expr.__mod__, places, strides)
        return tuple(map(Expr.__floordiv__, places, strides)), tuple(-miss for miss in misses)

    groups, (channels, outputs, *taps) = node.get("group", 1), node[1].shape
    grouped = node[1].reshape([groups, channels // groups, outputs, *taps]).move_axis(1, 2)
    return _with_computed_weights(
        node, grouped.reshape([outputs * groups, channels // groups, *taps]), sizes, source
    )


def _transposed_extent(node: Node, axis: int, stride: int, span: int) -> tuple[Expr, Expr]:
    """How much is cut from the start of one axis, and the size that is left."""
    size, rank, padding = node[0].shape[2 + axis], node[0].rank - 2, node.get("auto_pad", "NOTSET")
    whole = (size - 1) * stride + span + node.get("output_padding", [0] * rank)[axis]
    if (shape := node.get("output_shape")) is None and not padding.startswith("SAME"):
        pads = node.get("pads", [0] * 2 * rank)
        return expr(pads[axis]), whole - pads[axis] - pads[rank + axis]
    wanted = size * stride if shape is None else expr(shape[axis - rank])
    cut = max(fixed(whole - wanted, "the padding"), 0)
    return expr(cut // 2 if padding == "SAME_UPPER" else cut - cut // 2), wanted


def _phase_weights(
    weights: Weights, groups: int, strides: list[int], dilations: list[int], by_phase: bool
) -> Weights:
    """From [channels, outputs of a group, *taps] to a convolution's, with a channel for each phase."""
    channels, outputs, *taps = weights.shape
    rank, phases, scales = len(taps), math.prod(strides), weights.scales
    by_group = channels == groups and scales is not None and scales.size == groups
    if scales is not None and scales.size != scales.shape[1] and not by_group:
        weights = weights.as_floats()
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    left = [math.ceil(span / stride) for span, stride in zip(spans, strides, strict=True)]
    lead, phase_axes = (groups, channels // groups, outputs), range(4, 3 + 2 * rank, 2)
    outer = (*phase_axes, 2) if by_phase else (2, *phase_axes)

    def rearranged(recipe: Recipe) -> Recipe:
        return (
            recipe.then("reshape", *lead, *_pairs(taps, [1] * rank))
            .then("pad", *lead, *_pairs(taps, dilations))
            .then("reshape", *lead, *map(int.__mul__, taps, dilations))
            .then("crop", *lead, *spans)
            .then("pad", *lead, *map(int.__mul__, left, strides))
            .then("reshape", *lead, *_pairs(left, strides))
            .then("transpose", 0, *outer, 1, *range(3, 3 + 2 * rank, 2))
            .then("reshape", groups * outputs * phases, lead[1], *left)
            .then("flip", *range(2, 2 + rank))
        )

    def by_channel(given: Array) -> Array:
        table = np.broadcast_to(given.reshape(*given.shape[:2], 1), (groups, outputs, phases))
        return (table.transpose(0, 2, 1) if by_phase else table).reshape(-1)

    packed = dataclasses.replace(weights.with_tables(by_channel), recipe=rearranged(weights.recipe))
    if packed.zero_points is None:
        return packed
    # The gaps between the taps must hold the zero point, which stands for no weight.
    filled = rearranged(Recipe(weights.centred())).array + packed.zero_points.reshape(-1, *[1] * (rank + 1))
    return dataclasses.replace(packed, recipe=Recipe(filled.astype(np.int8)))


def _pairs(first: list[int], second: list[int]) -> list[int]:
    return list(itertools.chain(*zip(first, second, strict=True)))


@lowers("Gemm")
def gemm(node: Node) -> Tensor:
    a = node.floats(0).transpose((1, 0)) if node.get("transA", 0) else node.floats(0)
    turned = bool(node.get("transB", 0))
    if (weights := weights_of(node.source.inputs[1])) is not None:
        y = linear(node, a, weights if turned else weights.transpose(1, 0))
    else:
        y = batched(node, a, node[1].transpose((1, 0)) if turned else node[1])
    y, c = y.map(lambda value: value * node.get("alpha", 1.0)), node.optional(2)
    return y if c is None else combine(node, lambda y, c: y + c * node.get("beta", 1.0), y, c)


def matmul(node: Node) -> Tensor:
    a = node.floats(0) if node[0].rank > 1 else node.floats(0).reshape([1, node[0].size])
    weights = weights_of(node.source.inputs[1])
    if weights is not None and len(weights.shape) == 2:
        y = linear(node, a, weights.transpose(1, 0))
    else:
        y = batched(node, a, node[1] if node[1].rank > 1 else node[1].reshape([node[1].size, 1]))
    kept = [*y.shape[:-2], *y.shape[-2:-1] * (node[0].rank > 1), *y.shape[-1:] * (node[1].rank > 1)]
    return y.reshape(kept)


def linear(node: Node, x: Tensor, weights: Weights) -> Tensor:
    """`x` times the transpose of `weights`, as a convolution with one tap."""
    weights = weights.by_output()
    slides = pointwise(x.shape[1:-1])
    one_tap = weights.then("reshape", *weights.shape, *[1] * len(slides))
    return convolve(node, x.move_axis(-1, 1), one_tap, slides).move_axis(1, -1)


def batched(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """A batched GEMM of two computed tensors, which are read in place."""
    builder = node.builder
    builder.require_equal(a.shape[-1], b.shape[-2], f"The inner sizes of {node.label} must agree.")
    lead = common_shape(node, [a.shape[:-2], b.shape[:-2]])
    a, b = (stretch(node, builder.cheap(side), (*lead, *side.shape[-2:])) for side in (a, b))
    batch, row, column = variables("batch", lead), Var("row", a.shape[-2]), Var("column", b.shape[-1])
    inner, at = Var("inner", a.shape[-1]), exprs(batch)
    dtype, wide = (DType.INT8, DType.INT32) if a.dtype == DType.INT8 else (node.float_type, DType.FLOAT32)
    scale = 1.0
    if node.operand_type == DType.FLOAT8 and a.params and b.params:
        scale, dtype, a, b = a.params.scale * b.params.scale, DType.FLOAT8, a.integers(), b.integers()
    left = cast(a.at((*at, expr(row), expr(inner))), dtype)
    right = cast(b.at((*at, expr(inner), expr(column))), dtype)
    shape = (*lead, row.extent, column.extent)
    target = Stored(shape, wide, tuple(range(len(shape))), padded=column.extent.usual >= 16)
    store = Store(target, (*at, expr(row), expr(column)), result(wide))
    main = DotProduct((inner,), left, right)
    builder.add(Gemm(axes=(*batch, row, column), stores=[store], rows=(row,), columns=(column,), main=main))
    builder.credit(node.name, dtype, product(shape) * inner.extent)
    return read(target).map(lambda sums: sums * scale)
