"""Lowers a depthwise convolution in one or two dimensions, with one filter for each channel, to its step."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, expr, exprs, variables
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, load, loads, result, unproved
from tensorkiln.backends.cuda.ir.steps import Depthwise, Store
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, Stored, constant, inside, round_up
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read
from tensorkiln.backends.cuda.lowering.window import Slide, padded, pointwise, sources
from tensorkiln.engine.dtypes import DType

FEWEST_CHANNELS = 8  # with fewer, such as a blur of an image's colours, channels last would not pay
_RUN = 4  # neighbouring channels, which a thread reads together
_WIDEST_RUN = 16


def convolve(
    builder: Builder,
    x: Tensor,
    weights: Stored,
    slides: list[Slide],
    fill: Scalar,
    finish: Callable[[Scalar, Expr], Scalar],
) -> Tensor:
    """`weights` are [*taps, channels]. `finish` gives the value that is stored for a sum and its channel."""
    dtype, rank, channel = weights.dtype, len(slides), Var("channel", weights.shape[-1])
    wide = DType.INT32 if dtype == DType.INT8 else DType.FLOAT32
    x = x.map(lambda value: cast(value, dtype)) if _is_in_runs(x, dtype) else builder.operand(x, 1, dtype)
    plane = [*pointwise(exprs([1] * (2 - rank))), *slides]
    image, outputs = Var("image", x.shape[0]), variables("pixel", (slide.outputs for slide in plane))
    taps, anywhere = (
        variables("tap", (slide.taps for slide in plane)),
        variables("padded", [MOST_ELEMENTS] * 2),
    )

    def source(pixel: Index) -> Scalar:
        return padded(x, exprs((image, channel)), pixel[-rank:], cast(fill, dtype))

    weight = load(weights, exprs((*taps[-rank:], channel)))
    value = finish(result(wide), expr(channel))
    index = (image, channel, *outputs[-rank:])
    shape = tuple(axis.extent for axis in index)
    target = Stored(shape, value.dtype, (0, *range(2, rank + 2), 1), padded=True)
    step = Depthwise(
        axes=(image, *outputs, channel),
        stores=[Store(target, exprs(index), value)],
        window=taps,
        body=cast(source(sources(plane, exprs(outputs), exprs(taps))), wide) * cast(weight, wide),
        op="add",
        pixel=anywhere,
        source=source(tuple(expr(at) - slide.before for at, slide in zip(anywhere, plane, strict=True))),
        weights=_packed(weights, taps, channel),
        strides=tuple(slide.stride for slide in plane),
        dilations=tuple(slide.dilation for slide in plane),
    )
    builder.add(step)
    return read(target)


def _is_in_runs(x: Tensor, dtype: DType) -> bool:
    """Whether it lies in memory with its channels last, and each pixel starts at a whole run."""
    value, channel = cast(x.element, dtype), x.axes[1]
    if value.op != "load" or loads(value) != [value] or unproved(inside(value.index, value.stored.shape)):
        return False
    rest = value.stored.offset(value.index) - expr(channel)
    return channel not in rest.leaves and rest % _RUN == 0


def _packed(weights: Stored, taps: tuple[Var, ...], channel: Var) -> Scalar:
    assert weights.recipe is not None
    tall, wide, channels = (axis.extent.usual for axis in (*taps, channel))
    recipe, room = weights.recipe.then("reshape", tall, wide, channels), round_up(channels, _WIDEST_RUN)
    if weights.dtype != DType.INT8:
        return load(constant(recipe.then("pad", tall, wide, room)), exprs((*taps, channel)))
    words = round_up(wide, 4) // 4
    recipe = recipe.then("pad", tall, 4 * words, room).then("reshape", tall, words, 4, room)
    line, tap = exprs(taps)
    return load(constant(recipe.then("transpose", 0, 1, 3, 2)), (line, tap // 4, expr(channel), tap % 4))
