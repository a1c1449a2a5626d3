"""Operators that sample an image between its pixels, at coordinates that are data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.backends.cuda.ir.index import Expr, Index, clamp, expr, product, unflatten
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, as_position, cast, clip, literal, real, select
from tensorkiln.backends.cuda.lowering.implicit_gemm import convolve
from tensorkiln.backends.cuda.lowering.node import Node, fixed, lowers
from tensorkiln.backends.cuda.lowering.ops.conv_matmul import batched, with_bias
from tensorkiln.backends.cuda.lowering.ops.resize import cubic_weight
from tensorkiln.backends.cuda.lowering.tensor import Tensor
from tensorkiln.backends.cuda.lowering.weights import weights_of
from tensorkiln.backends.cuda.lowering.window import over_window, pointwise, slides_of, sources
from tensorkiln.engine.dtypes import DType

_Taps: TypeAlias = list[tuple[Expr, Scalar]]  # the places on one axis, each with its weight

_LONGEST_GRID = 2**15  # samples across one bin, whose square a kernel must be able to count
_MOST_UNROLLED_RATIO = 2


def _weighted(x: Tensor, lead: Index, taps: Sequence[_Taps]) -> list[Scalar]:
    terms = []
    for corner in itertools.product(*taps):
        weight = functools.reduce(Scalar.__mul__, (weight for _, weight in corner))
        terms.append(x.at((*lead, *(place for place, _ in corner))) * weight)
    return terms


def _between(value: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return apply("and", apply("ge", value, low), apply("le", value, high))


@lowers("RoiAlign")
def roi_align(node: Node) -> Tensor:
    """He et al., "Mask R-CNN", 2017."""
    builder, x = node.builder, node.builder.cheap(node.floats(0))
    regions, images = builder.cheap(node[1]), builder.cheap(node[2])
    bins = (node.get("output_height", 1), node.get("output_width", 1))
    ratio, scale, op = node.get("sampling_ratio", 0), node.get("spatial_scale", 1.0), node.get("mode", "avg")
    shifted = node.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    shape = (regions.shape[0], x.shape[1], *map(expr, bins))

    def measures(region: Expr, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Where the region starts, the length of a bin, and the samples across it."""
        start, end = (regions.at((region, expr(k - axis))) * scale - 0.5 * shifted for k in (1, 3))
        step = (end - start if shifted else apply("max", end - start, 1)) / bins[axis]
        return start, step, literal(ratio) if ratio > 0 else apply("max", apply("ceil", step), 0)

    def taps(region: Expr, axis: int, number: Expr, sample: Expr) -> _Taps:
        (start, step, samples), last = measures(region, axis), x.shape[2 + axis] - 1
        at = start + real(number) * step + (real(sample) + 0.5) * step / samples
        seen, at = _between(at, -1, real(last + 1)), clip(at, 0, real(last))
        low = apply("floor", at)
        weights = select(seen, 1.0 - (at - low), 0), select(seen, at - low, 0)
        return [(clamp(as_position(low) + side, 0, last), weights[side]) for side in (0, 1)]

    def body(index: Index, sample: Index) -> Scalar:
        lead = (as_position(images.at(index[:1])), index[1])
        terms = _weighted(x, lead, [taps(index[0], axis, index[2 + axis], sample[axis]) for axis in (0, 1)])
        value = functools.reduce(functools.partial(apply, "max" if op == "max" else "add"), terms)
        for axis in (0, 1) if ratio <= 0 else ():
            needed = apply("lt", real(sample[axis]), measures(index[0], axis)[2])
            value = select(needed, value, -float("inf") if op == "max" else 0)
        return value

    def most_samples(axis: int) -> Expr:
        top = builder.reduce("max", (), shape[:1], lambda _, at: _finite(measures(at[0], axis)[2]))
        return builder.count(top.element, expr(_LONGEST_GRID), usual=2)

    if 0 < ratio <= _MOST_UNROLLED_RATIO:
        y = over_window(builder, "max" if op == "max" else "add", shape, [ratio, ratio], body)
    else:
        window = (expr(ratio), expr(ratio)) if ratio > 0 else (most_samples(0), most_samples(1))
        y = builder.reduce("max" if op == "max" else "add", shape, window, body)

    def at(index: Index) -> Scalar:
        if ratio > 0:
            return y.at(index) * (1 if op == "max" else 1 / ratio**2)
        samples = measures(index[0], 0)[2] * measures(index[0], 1)[2]
        return select(apply("gt", samples, 0), y.at(index) if op == "max" else y.at(index) / samples, 0)

    return Tensor(shape, at)


def _finite(samples: Scalar) -> Scalar:
    """A region that is NaN or infinite must not decide how long the others take."""
    return select(apply("lt", samples, float("inf")), samples, 0)


@lowers("MaxRoiPool")
def max_roi_pool(node: Node) -> Tensor:
    builder, x, regions = node.builder, node.builder.cheap(node.floats(0)), node.builder.cheap(node[1])
    bins, scale = node.get("pooled_shape"), node.get("spatial_scale", 1.0)
    shape = (regions.shape[0], x.shape[1], *map(expr, bins))

    def span(index: Index, axis: int) -> tuple[Scalar, Scalar]:
        """The first pixel of a bin, and how many it has."""
        start, end = (_rounded(regions.at((index[0], expr(k - axis))) * scale) for k in (2, 4))
        step, number = apply("max", end - start + 1, 1) / bins[axis], real(index[2 + axis])
        ends = apply("floor", number * step), apply("ceil", (number + 1) * step)
        first, last = (clip(each + start, 0, real(x.shape[2 + axis])) for each in ends)
        return first, last - first

    def body(index: Index, place: Index) -> Scalar:
        spans = [span(index, axis) for axis in (0, 1)]
        pixel = (as_position(first) + at for (first, _), at in zip(spans, place, strict=True))
        value = x.at((as_position(regions.at((index[0], expr(0)))), index[1], *pixel))
        for (_, length), at in zip(spans, place, strict=True):
            value = select(apply("lt", real(at), length), value, -float("inf"))
        return value

    def longest(axis: int) -> Expr:
        top = builder.reduce(
            "max", (), (shape[0], shape[2 + axis]), lambda _, at: span((at[0], *at[1:] * 3), axis)[1]
        )
        return builder.count(top.element, x.shape[2 + axis], usual=1)

    y = builder.reduce("max", shape, (longest(0), longest(1)), body)
    return Tensor(shape, lambda at: select(apply("gt", span(at, 0)[1] * span(at, 1)[1], 0), y.at(at), 0))


def _rounded(value: Scalar) -> Scalar:
    """Halves go away from zero."""
    return select(apply("lt", value, 0), apply("ceil", value - 0.5), apply("floor", value + 0.5))


@lowers("DeformConv")
def deformable_convolution(node: Node) -> Tensor:
    """Deformable im2col (Dai et al., 2017): each tap's samples become channels of a 1×1 convolution."""
    x, weights = node.builder.cheap(node.floats(0)), weights_of(node.source.inputs[1])
    offsets, mask = node.builder.cheap(node[2]), node.optional(4)
    mask = mask and node.builder.cheap(mask)
    outputs, channels, *kernel = (fixed(size, "the shape of the weights") for size in node[1].shape)
    slides, groups, count = slides_of(node, x.shape[2:], kernel), node.get("group", 1), math.prod(kernel)

    def at(index: Index) -> Scalar:
        group, tap, channel = unflatten(index[1], (groups, count, channels))
        channel += group * channels
        shift = channel // (channels * groups // node.get("offset_group", 1)) * count + tap
        taps = []
        for axis, regular in enumerate(sources(slides, index[2:], unflatten(tap, kernel))):
            place = real(regular) + offsets.at((index[0], shift * len(kernel) + axis, *index[2:]))
            low, last = apply("floor", place), x.shape[2 + axis] - 1
            sides = ((low, 1.0 - (place - low)), (low + 1, place - low))
            taps.append(
                [(clamp(as_position(p), 0, last), select(_between(p, 0, real(last)), w, 0)) for p, w in sides]
            )
        value = functools.reduce(Scalar.__add__, _weighted(x, (index[0], channel), taps))
        return value if mask is None else value * mask.at((index[0], shift, *index[2:]))

    samples = Tensor((x.shape[0], expr(groups * count * channels), *(slide.outputs for slide in slides)), at)
    if weights is None:
        filters = node[1].move_axis(1, -1).reshape([groups, outputs // groups, count * channels])
        columns = samples.reshape([x.shape[0], groups, count * channels, product(samples.shape[2:])])
        return with_bias(
            node, batched(node, filters, columns).reshape([x.shape[0], outputs, *samples.shape[2:]]), 3
        )
    by_tap = weights.as_floats().transpose(0, *range(2, x.rank), 1)
    flat = by_tap.then("reshape", outputs, count * channels, *[1] * len(kernel))
    return with_bias(node, convolve(node, samples, flat, pointwise(samples.shape[2:]), groups), 3)


@lowers("AffineGrid")
def affine_grid(node: Node) -> Tensor:
    matrices, sizes = node.builder.cheap(node[0]), (node.sizes(1) or [])[2:]
    rank, margin = len(sizes), 0.0 if node.get("align_corners", 0) else 0.5

    def at(index: Index) -> Scalar:
        total = matrices.at((index[0], index[-1], expr(rank)))
        for axis, size in enumerate(sizes):
            share = (real(index[1 + axis]) + margin) / apply("max", real(size - 1) + 2 * margin, 1)
            total += matrices.at((index[0], index[-1], expr(rank - 1 - axis))) * (share * 2 - 1)
        return total

    return Tensor((matrices.shape[0], *sizes, expr(rank)), at)


@lowers("GridSample")
def grid_sample(node: Node) -> Tensor:
    x, grid = node.builder.cheap(node.floats(0)), node.builder.cheap(node[1])
    rank = fixed(grid.shape[-1], "the number of coordinates")

    def at(index: Index) -> Scalar:
        given = (grid.at((index[0], *index[2:], expr(rank - 1 - axis))) for axis in range(rank))
        taps = [_grid_taps(node, value, size) for value, size in zip(given, x.shape[2:], strict=True)]
        return functools.reduce(Scalar.__add__, _weighted(x, index[:2], taps))

    node.builder.require_equal(x.shape[0], grid.shape[0], f"{node.label} needs a grid for each image.")
    return Tensor((*x.shape[:2], *grid.shape[1:-1]), at)


def _grid_taps(node: Node, given: Scalar, size: Expr) -> _Taps:
    mode, padding, last = node.get("mode", "linear"), node.get("padding_mode", "zeros"), real(size - 1)
    margin = 0.0 if node.get("align_corners", 0) else 0.5
    span = last + 2 * margin
    at = (given + 1) * span * 0.5 - margin

    def tap(place: Scalar, weight: Scalar) -> tuple[Expr, Scalar]:
        if padding == "zeros":
            weight = select(_between(place, 0, last), weight, 0)
        elif padding == "reflection":
            period = apply("max", span * 2, 1)
            folded = apply("rem", apply("abs", place + margin), period)
            place = apply("min", folded, period - folded) - margin
        return clamp(as_position(cast(clip(place, 0, last), DType.INT32)), 0, size - 1), weight

    if mode == "nearest":
        return [tap(apply("rint", at), literal(1))]
    low = apply("floor", at)
    if "cubic" in mode:
        return [tap(low + k, cubic_weight(at - low - k, -0.75)) for k in (-1, 0, 1, 2)]
    return [tap(low, 1.0 - (at - low)), tap(low + 1, at - low)]
