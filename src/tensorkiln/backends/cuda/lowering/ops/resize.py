"""Resize, in every mode of ONNX, as a separable filter: one axis after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.backends.cuda.ir.index import Expr, Index, Shape, ceil_div, clamp, expr, maximum
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, as_position, cast, literal, real, select
from tensorkiln.backends.cuda.lowering.axes import whole
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.shape_values import Ratio, elements_of, ratio_of, size_in
from tensorkiln.backends.cuda.lowering.tensor import Tensor, replaced
from tensorkiln.backends.cuda.lowering.window import MOST_UNROLLED, over_window
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.quant_params import BYTES


@dataclass(frozen=True)
class _Axis:
    number: int
    size: Expr
    outputs: Expr
    scale: Scalar
    ratio: Ratio | None  # the scale, unless it is data
    region: tuple[Scalar, Scalar]


@lowers("Resize")
def resize(node: Node) -> Tensor:
    """Interpolated bytes, as in a QOperator model, are truncated, since ONNX Runtime does so."""
    x, mode = node[0], node.get("mode", "nearest")
    if x.dtype in BYTES and mode == "linear" and not node.get("antialias", 0):
        y = _resized(node, x.map(lambda value: cast(value, DType.FLOAT32)), mode)
        return y.map(lambda value: cast(value, x.dtype))
    return _resized(node, x if mode == "nearest" else node.floats(0), mode)


def _resized(node: Node, x: Tensor, mode: str) -> Tensor:
    crops = node.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    axes = [axis for axis in _axes(node) if crops or not axis.ratio or axis.ratio.top != axis.ratio.bottom]
    y, taps = node.builder.cheap(x), 1
    for axis in axes:
        if mode == "nearest":
            y = _nearest(node, y, axis)
            continue
        radius = _radius(node, axis)
        width = 2 * (radius.number or MOST_UNROLLED)
        if taps * width > 16:
            y, taps = node.builder.cheap(y), 1
        y, taps = _interpolated(node, y, axis, radius), taps * width
    if not crops:
        return y

    def at(index: Index) -> Scalar:
        value = y.at(index)
        for axis in axes:
            source = _source(node, axis, index[axis.number])
            outside = apply("or", apply("lt", source, 0), apply("gt", source, real(axis.size - 1)))
            value = select(outside, node.get("extrapolation_value", 0.0), value)
        return value

    return Tensor(y.shape, at)


def _axes(node: Node) -> list[_Axis]:
    x, region, scales = node[0], node.optional(1), node.optional(2)
    numbers = [axis % x.rank for axis in node.get("axes", range(x.rank))]
    sizes = [x.shape[axis] for axis in numbers]
    if scales is not None and scales.size != 0:
        factors = elements_of(scales)
        ratios = [None if size_in(factor) is None else ratio_of(factor) for factor in factors]
        scaled = (
            apply("floor", real(size) * factor) if ratio is None else whole(_scaled(size, ratio))
            for size, factor, ratio in zip(sizes, factors, ratios, strict=True)
        )
        outputs = node.read_sizes(list(scaled), "outputs")
    else:
        outputs = node.sizes(3) or []
        ratios = list(map(Ratio, outputs, sizes))
        if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            chosen = _extreme(list(map(Ratio, outputs, sizes)), -1 if policy == "not_larger" else 1)
            ratios = [chosen] * len(sizes)
            outputs = [(size * chosen.top * 2 + chosen.bottom) // (chosen.bottom * 2) for size in sizes]
        factors = [literal(1)] * len(sizes)
    factors = [
        factor if ratio is None else _quotient(ratio) for factor, ratio in zip(factors, ratios, strict=True)
    ]
    ends = [literal(0)] * len(sizes) + [literal(1)] * len(sizes)
    if region is not None and region.size != 0:
        ends = elements_of(region)
    return list(
        map(_Axis, numbers, sizes, outputs, factors, ratios, zip(ends, ends[len(sizes) :], strict=False))
    )


def _scaled(size: Expr, scale: Ratio) -> Expr:
    """The product is rounded to float32 first, as other runtimes do, so that 10 × 0.7 is 7."""
    if None not in (size.number, scale.top.number, scale.bottom.number):
        return expr(math.floor(literal(size.usual * scale.top.usual / scale.bottom.usual).number))
    if scale.top.number is not None and scale.bottom.number is not None:
        meant = Fraction(scale.top.number, scale.bottom.number).limit_denominator(4096)
        return size * meant.numerator // meant.denominator
    return size * scale.top // scale.bottom


def _extreme(ratios: list[Ratio], sign: int) -> Ratio:
    """The largest, or with a `sign` of -1 the smallest."""
    best = ratios[0]
    for other in ratios[1:]:
        wins = clamp((other.top * best.bottom - best.top * other.bottom) * sign, 0, 1)
        best = Ratio(
            best.top + (other.top - best.top) * wins, best.bottom + (other.bottom - best.bottom) * wins
        )
    return best


def _quotient(ratio: Ratio) -> Scalar:
    top, bottom = ratio.top, ratio.bottom
    return (
        real(top) / real(bottom) if None in (top.number, bottom.number) else literal(top.usual / bottom.usual)
    )


def _unscaled(at: Scalar, scale: Scalar) -> Scalar:
    """The reciprocal of a power of two is exact, and spares each output a division."""
    return at * (1 / scale.number) if scale.number and math.frexp(scale.number)[0] == 0.5 else at / scale


def _source(node: Node, axis: _Axis, output: Expr) -> Scalar:
    """Where an output lies on the input's axis."""
    at, scale, last = real(output), axis.scale, real(axis.size - 1)
    several, steps = apply("gt", real(axis.outputs), 1), real(axis.outputs - 1)
    centred = _unscaled(at + 0.5, scale) - 0.5
    match node.get("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return _unscaled(at, scale)
        case "align_corners":
            return select(several, at * last / steps, 0)
        case "pytorch_half_pixel":
            return select(several, centred, 0)
        case "half_pixel_symmetric":
            size = real(axis.size)
            return size * 0.5 * (1.0 - real(axis.outputs) / (size * scale)) + centred
        case "tf_half_pixel_for_nn":
            return _unscaled(at + 0.5, scale)
        case "tf_crop_and_resize":
            start, end = axis.region
            return select(
                several, start * last + at * (end - start) * last / steps, (start + end) * 0.5 * last
            )
    return centred


def _clamped(pixel: Scalar, axis: _Axis) -> Expr:
    return clamp(as_position(pixel), 0, axis.size - 1)


def _nearest(node: Node, x: Tensor, axis: _Axis) -> Tensor:
    rounding = node.get("nearest_mode", "round_prefer_floor")
    transform = node.get("coordinate_transformation_mode", "half_pixel")
    ratio = axis.ratio or Ratio(expr(1), expr(2))
    factor = ratio.floor
    if transform in ("asymmetric", "tf_half_pixel_for_nn"):
        repeats = rounding == "floor"
    else:
        repeats = "half_pixel" in transform and rounding.startswith("round")
    repeats = repeats and factor.number is not None and factor * ratio.bottom == ratio.top

    def pixel(output: Expr) -> Expr:
        if repeats:
            return output // factor
        source = _source(node, axis, output)
        op, shift = {"round_prefer_floor": ("ceil", -0.5), "round_prefer_ceil": ("floor", 0.5)}.get(
            rounding, (rounding, 0)
        )
        return _clamped(apply(op, source + shift), axis)

    shape = replaced(x.shape, axis.number, axis.outputs)
    return x.view(shape, lambda index: replaced(index, axis.number, pixel(index[axis.number])))


def _shrink(node: Node, axis: _Axis) -> Scalar:
    """By how much antialiasing narrows the filter's argument."""
    if not node.get("antialias", 0):
        return literal(1)
    return apply("min", axis.scale, 1) if axis.scale.number is None else literal(min(axis.scale.number, 1))


def _radius(node: Node, axis: _Axis) -> Expr:
    reach, ratio = 2 if node.get("mode") == "cubic" else 1, axis.ratio
    if not node.get("antialias", 0):
        return expr(reach)
    if ratio is None:  # an axis with any outputs has a scale of at least 1 / size
        return node.builder.count(apply("ceil", reach / _shrink(node, axis)), axis.size * reach, reach)
    return maximum(ceil_div(ratio.bottom * reach, ratio.top), reach)


def _weight(node: Node, distance: Scalar) -> Scalar:
    if node.get("mode") == "cubic":
        return cubic_weight(distance, node.get("cubic_coeff_a", -0.75))
    return apply("max", 1.0 - apply("abs", distance), 0)


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    """The kernel of Keys, "Cubic Convolution Interpolation for Digital Image Processing", 1981."""
    d = apply("abs", distance)
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return select(apply("le", d, 1), near, select(apply("lt", d, 2), far, 0))


def _interpolated(node: Node, x: Tensor, axis: _Axis, radius: Expr) -> Tensor:
    """A filter that is long, or whose length is not known yet, is a loop."""
    shrink, excludes = _shrink(node, axis), node.get("exclude_outside", 0)
    shape = replaced(x.shape, axis.number, axis.outputs)

    def pixel_and_weight(output: Expr, tap: Expr) -> tuple[Scalar, Scalar]:
        source = _source(node, axis, output)
        pixel = apply("floor", source) + real(tap + 1 - radius)
        weight = _weight(node, (pixel - source) * shrink)
        if excludes:
            inside = apply("and", apply("ge", pixel, 0), apply("lt", pixel, real(axis.size)))
            weight = select(inside, weight, 0)
        return pixel, weight

    def term(index: Index, tap: Index) -> Scalar:
        pixel, weight = pixel_and_weight(index[axis.number], *tap)
        return x.at(replaced(index, axis.number, _clamped(pixel, axis))) * weight

    def summed(over: Shape, body: Callable[[Index, Index], Scalar]) -> Tensor:
        if radius.number is None:
            return node.builder.reduce("add", over, (radius * 2,), body)
        return over_window(node.builder, "add", over, [2 * radius.number], body)

    totals = summed(shape, term)
    if not excludes and shrink.number == 1:
        return totals
    weights = summed((axis.outputs,), lambda at, tap: pixel_and_weight(*at, *tap)[1])
    return Tensor(shape, lambda index: totals.at(index) * (1.0 / weights.at((index[axis.number],))))
