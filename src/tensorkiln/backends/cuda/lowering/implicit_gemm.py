"""Implicit GEMM (Chetlur et al., 2014): a convolution's pixels are M, its outputs N, and its taps K."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cuda.ir.index import Expr, Index, Shape, Var, expr, exprs, product, variables
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, literal, load, result, unproved
from tensorkiln.backends.cuda.ir.steps import DotProduct, Gemm, Sliding, Store
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, Recipe, Stored, constant, lanes, round_up
from tensorkiln.backends.cuda.lowering import depthwise, pixel_packing, zero_point_padding
from tensorkiln.backends.cuda.lowering.node import Node
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read, replaced
from tensorkiln.backends.cuda.lowering.weights import Weights
from tensorkiln.backends.cuda.lowering.window import Slide, over_window, padded, sources
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.quant_params import QuantParams

_TMA_COLUMNS = 64  # Hopper's tensor memory accelerator reads the weights of so many together


@dataclass(frozen=True)
class Convolution:
    """`x` is [batch, channels, *sizes], and `weights` are [outputs, channels of a group, *taps].

    With `params`, both hold int8 or FP8. The result is then their sums, unless the weights have scales.
    """

    x: Tensor
    weights: Weights
    slides: list[Slide]
    groups: int
    dtype: DType
    params: QuantParams | None

    @property
    def shape(self) -> Shape:
        return (self.x.shape[0], expr(self.weights.shape[0]), *(slide.outputs for slide in self.slides))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weights.shape[1] == 1

    @property
    def real_zero(self) -> Scalar:
        return literal(0) if self.params is None else literal(self.params.zero_point, self.dtype)

    @property
    def accumulator(self) -> DType:
        return DType.FLOAT32 if self.dtype.is_float else DType.INT32


def convolve(node: Node, x: Tensor, weights: Weights, slides: list[Slide], groups: int = 1) -> Tensor:
    weights, x = weights.by_output(), _checked(node, x, weights.shape[1] * groups)
    if node.operand_type.bits != 8 or x.params is None or weights.scales is None or not _sums_fit(weights):
        return _credited(node, Convolution(x, weights.as_floats(), slides, groups, node.float_type, None))
    conv = Convolution(x.integers(), weights, slides, groups, node.operand_type, x.params)
    if weights.zero_points is None:
        return _credited(node, conv)
    sums = convolve_integers(node, conv.x, conv.real_zero, weights, slides, groups)
    scales = constant((weights.scales.astype(np.float64) * x.params.scale).astype(np.float32))
    return Tensor(sums.shape, lambda index: cast(sums.at(index), DType.FLOAT32) * load(scales, index[1:2]))


def convolve_integers(
    node: Node, x: Tensor, zero: Scalar, weights: Weights, slides: list[Slide], groups: int = 1
) -> Tensor:
    """The exact Σ(x − zx)(w − zw) of int8 operands, as Σxw − zx·Σ(w − zw) − zw·Σx (Jacob et al., 2018).

    Σx is the same convolution with one filter of ones for each group, and the epilogue does the rest. A
    kernel pads with a constant, so a `zero` that is found at run time is written around the image instead.
    """
    x = _checked(node, x, weights.shape[1] * groups)
    if zero.number is None and any(map(_leaves_image, slides, x.shape[2:])):
        x = pixel_packing.pack_input(x, slides, [1] * len(slides), zero)
        slides = [pixel_packing.packed_slide(slide, 1) for slide in slides]
    params = QuantParams(DType.INT8, (1.0,), (zero.number or 0,))
    conv = Convolution(x, Weights(weights.recipe), slides, groups, DType.INT8, params)
    centred, outputs, window = weights.centred(), weights.shape[0], None
    if weights.zero_points is not None and conv.is_depthwise:  # with no tensor cores, any width will do
        conv = dataclasses.replace(conv, weights=Weights(Recipe(centred)))
    elif weights.zero_points is not None:
        ones = Weights(Recipe(np.ones((groups, *weights.shape[1:]), np.int8)))
        window = _multiply(node, dataclasses.replace(conv, weights=ones))
    sums, totals = _credited(node, conv), constant(centred.reshape(outputs, -1).sum(1, np.int32))
    zero_points = constant(np.asarray(0 if weights.zero_points is None else weights.zero_points, np.int32))

    def at(index: Index) -> Scalar:
        value = sums.at(index)
        if zero.number != 0:
            value -= load(totals, index[1:2]) * cast(zero, DType.INT32)
        if window is not None:
            group = index[1] // (outputs // groups)
            value -= load(zero_points, index[1:2]) * window.at(replaced(index, 1, group))
        return value

    return Tensor(conv.shape, at)


def _checked(node: Node, x: Tensor, channels: int) -> Tensor:
    node.builder.require_equal(x.shape[1], expr(channels), f"{node.label} takes {channels} channels.")
    return x.narrow(1, 0, channels)


def _leaves_image(slide: Slide, size: Expr) -> bool:
    return bool(unproved([-slide.before, size - 1 - slide.source(slide.outputs - 1, slide.taps - 1)]))


def _multiply(node: Node, conv: Convolution) -> Tensor:
    if conv.is_depthwise:
        return _depthwise(node, conv)
    return _on_tensor_cores(node, _bundle_groups(conv) if conv.groups > 1 else _space_to_depth(node, conv))


def _credited(node: Node, conv: Convolution) -> Tensor:
    """The layer's own GEMM, whose work the report counts."""
    y = _multiply(node, conv)
    node.builder.credit(node.name, conv.dtype, product(conv.shape) * math.prod(conv.weights.shape[1:]))
    return y


def _sums_fit(weights: Weights) -> bool:
    if weights.dtype.is_float or math.prod(weights.shape[1:]) < 2**15:
        return True
    return bool(np.abs(weights.centred()).reshape(weights.shape[0], -1).sum(1, np.int64).max() < 2**23)


def _real(conv: Convolution, sums: Scalar, channel: Expr) -> Scalar:
    """The real value of an accumulator, in which padding has counted as the zero point."""
    if conv.params is None or conv.weights.scales is None:
        return sums
    scales = conv.weights.scales.astype(np.float64) * conv.params.scale
    value = cast(sums, DType.FLOAT32) * load(constant(scales.astype(np.float32)), [channel])
    if not conv.params.zero_point:
        return value
    totals = conv.weights.recipe.array.reshape(len(scales), -1).sum(1, np.int64)
    return value + load(constant((totals * scales * -conv.params.zero_point).astype(np.float32)), [channel])


def _space_to_depth(node: Node, conv: Convolution) -> Convolution:
    """Few channels would leave the tensor cores idle, so neighbouring pixels are packed in as channels."""
    folds = pixel_packing.choose(conv.weights.shape[1], conv.slides, lanes(conv.dtype))
    if folds is None:
        return conv
    x = conv.x if all(stored.role == "input" for stored in conv.x.sources) else node.builder.cheap(conv.x)
    return dataclasses.replace(
        conv,
        x=pixel_packing.pack_input(x, conv.slides, folds, conv.real_zero),
        weights=pixel_packing.pack_weights(conv.weights, folds),
        slides=list(map(pixel_packing.packed_slide, conv.slides, folds)),
    )


def _bundle_groups(conv: Convolution) -> Convolution:
    """Joins narrow groups into ones that fill a tile, with zeros for the weights between them."""
    outputs, channels, *taps = conv.weights.shape
    each, width = outputs // conv.groups, lanes(conv.dtype)
    fits = (n for n in range(1, conv.groups) if conv.groups % n == 0 and n * channels % width == 0)
    size = next((n for n in fits if n * min(each, channels) >= 32), conv.groups)
    lead = (conv.groups // size, each, channels, math.prod(taps))
    weights = (
        conv.weights.then("reshape", lead[0], size, *lead[1:])
        .then("transpose", 0, 2, 3, 4, 1)
        .then("reshape", *lead, size, 1)
        .then("pad", *lead, size, size + 1)  # rows one too long put entry i on the diagonal of a square
        .then("reshape", *lead, size * (size + 1))
        .then("crop", *lead, size * size)
        .then("reshape", *lead, size, size)
        .then("transpose", 0, 4, 1, 5, 2, 3)
        .then("reshape", outputs, size * channels, *taps)
    )
    return dataclasses.replace(conv, weights=weights if size > 1 else conv.weights, groups=lead[0])


def _on_tensor_cores(node: Node, conv: Convolution) -> Tensor:
    x = node.builder.operand(conv.x, 1, conv.dtype)
    outputs, _, *kernel = conv.weights.shape
    depth, rank = x.shape[1].usual // conv.groups, len(kernel)
    by_tap = conv.weights.recipe.then("transpose", 0, *range(2, rank + 2), 1)
    is_wide_matrix = conv.groups == math.prod(kernel) == 1 and outputs > 2 * _TMA_COLUMNS
    filters = round_up(outputs, _TMA_COLUMNS if is_wide_matrix else 1)
    packed = constant(by_tap.then("pad", filters, *kernel, depth).then("cast", dtype=conv.dtype))

    image, group = Var("image", x.shape[0]), Var("group", expr(conv.groups))
    column, channel = Var("column", expr(outputs // conv.groups)), Var("channel", expr(depth))
    pixel, taps = variables("pixel", conv.shape[2:]), variables("tap", kernel)
    output = expr(group) * column.extent + expr(column)
    source = sources(conv.slides, exprs(pixel), exprs(taps))
    lead = (expr(image), expr(group) * depth + expr(channel))
    left = padded(x, lead, source, literal(0, conv.dtype))
    slides = rank >= 2 and math.prod(kernel[-2:]) > 1 and all(each.stride == 1 for each in conv.slides[-2:])
    window = (*taps[-2:], *taps[:-2]) if slides else taps
    main = DotProduct((*window, channel), left, load(packed, (output, *exprs(taps), expr(channel))))

    value = _real(conv, result(conv.accumulator), output)
    target = Stored(conv.shape, value.dtype, (0, *range(2, rank + 2), 1), padded=True)
    step = Gemm(
        axes=(group, image, *pixel, column),
        stores=[Store(target, (expr(image), output, *exprs(pixel)), value)],
        rows=(image, *pixel),
        columns=(column,),
        main=main,
    )
    if conv.params is not None and conv.params.zero_point:
        step.start = zero_point_padding.outside_sums(
            conv.weights.recipe.array, conv.slides, x.shape[2:], exprs(pixel), output
        )
        step.padding = 0 if step.start is None else conv.params.zero_point
    if slides:
        step.sliding = _sliding(x, conv.slides[-2:], lead, source[:-2])
    node.builder.add(step)
    return read(target)


def _sliding(x: Tensor, slides: list[Slide], lead: Index, plane: Index) -> Sliding:
    """Over the last two axes. In a volume, `plane` is where the window lies along the others."""
    pixel = variables("padded", [MOST_ELEMENTS] * len(slides))
    source = sources(slides, exprs(pixel), exprs([0] * len(slides)))
    shared = []
    for slide, size in zip(slides, x.shape[-2:], strict=True):
        after = slide.source(slide.outputs - 1, slide.taps - 1) - size + 1
        shared.append(max(min(slide.before.number or 0, after.number or 0, slide.span - 1), 0))
    value = padded(x, lead, (*plane, *source), literal(0, x.dtype))
    return Sliding(pixel, value, tuple(slide.dilation for slide in slides), tuple(shared))


def _depthwise(node: Node, conv: Convolution) -> Tensor:
    """Each output reads one channel, so there is no GEMM to make."""
    outputs, _, *kernel = conv.weights.shape
    recipe = conv.weights.recipe.then("reshape", outputs, *kernel).then(
        "transpose", *range(1, len(kernel) + 1), 0
    )
    weights = constant(recipe if conv.params else recipe.then("cast", dtype=conv.dtype))
    wide = conv.accumulator
    plain = outputs == conv.groups and weights.dtype == conv.dtype and len(kernel) <= 2
    if plain and outputs >= depthwise.FEWEST_CHANNELS and math.prod(kernel) > 1:
        finish = functools.partial(_real, conv)
        return depthwise.convolve(node.builder, conv.x, weights, conv.slides, conv.real_zero, finish)
    x = node.builder.cheap(conv.x)

    def term(index: Index, tap: Index) -> Scalar:
        lead = (index[0], index[1] // (outputs // conv.groups))
        value = padded(x, lead, sources(conv.slides, index[2:], tap), conv.real_zero)
        return cast(cast(value, conv.dtype), wide) * cast(load(weights, (*tap, index[1])), wide)

    sums = over_window(node.builder, "add", conv.shape, kernel, term)
    return node.builder.keep(Tensor(conv.shape, lambda index: _real(conv, sums.at(index), index[1])))
