"""Pools, unpooling and local response normalization."""

from __future__ import annotations

import itertools
import math

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Shape,
    ceil_div,
    clamp,
    expr,
    exprs,
    flatten,
    product,
    unflatten,
)
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    literal,
    neutral,
    position,
    real,
    select,
    widen,
    within,
)
from tensorkiln.backends.cuda.ir.storage import inside
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.ops.gather_scatter import scatter
from tensorkiln.backends.cuda.lowering.ops.reductions import p_norm
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, replaced
from tensorkiln.backends.cuda.lowering.window import (
    MOST_UNROLLED,
    Slide,
    over_window,
    padded,
    pointwise,
    slides_of,
    sources,
)
from tensorkiln.engine.dtypes import HALVES, DType
from tensorkiln.graph.query import attribute, dims, producer


def _pool(node: Node, op: str, x: Tensor, slides: list[Slide]) -> Tensor:
    """A large window is separable, and is pooled one axis at a time."""
    taps, x = [slide.taps for slide in slides], node.builder.cheap(x)
    overlaps = any(slide.stride < slide.taps for slide in slides)
    if overlaps and math.prod(taps) > 16 and sum(count > 1 for count in taps) > 1:
        stored = x.stored_type
        for axis, slide in enumerate(slides):
            still = pointwise(x.shape[2:])
            x = _pool(node, op, x, [*still[:axis], slide, *still[axis + 1 :]])
            if (
                op == "max" and stored in HALVES
            ):  # a maximum is one of the values, so it is stored as they are
                x = x.map(lambda value: widen(cast(value, stored)))
        return x
    shape, fill = (*x.shape[:2], *(slide.outputs for slide in slides)), neutral(op, x.dtype)
    return over_window(
        node.builder, op, shape, taps, lambda at, tap: padded(x, at[:2], sources(slides, at[2:], tap), fill)
    )


@lowers("MaxPool")
def max_pool(node: Node) -> list[Tensor]:
    x = node.builder.cheap(node[0])
    slides, params = slides_of(node, x.shape[2:], node.get("kernel_shape")), x.params
    x = x if params is None else x.integers()
    if x.dtype == DType.FLOAT8:  # it has no arithmetic of its own
        x = x.map(lambda level: cast(level, DType.FLOAT32))
    y = _pool(node, "max", x, slides)
    y = node.builder.cheap(y if params is None else y.map(lambda level: cast(level, params.dtype)))
    indices = [_argmax(node, x, y, slides)] if node.wants(1) else []
    return [y if params is None else y.dequantized(params), *indices]


def _argmax(node: Node, x: Tensor, maxima: Tensor, slides: list[Slide]) -> Tensor:
    """The index of each window's first maximum. It is found again, since `maxima` may have been rounded."""
    taps = [exprs(tap) for tap in itertools.product(*(range(slide.taps) for slide in slides))]
    if len(taps) > MOST_UNROLLED:
        raise UnsupportedError("it gives the indices of the maxima of a large window")
    turn = -1 if node.get("storage_order", 0) else 1

    def at(index: Index) -> Scalar:
        best, found = neutral("max", x.dtype), literal(-1, DType.INT32)
        for tap in reversed(taps):
            source = sources(slides, index[2:], tap)
            value = padded(x, index[:2], source, neutral("max", x.dtype))
            wins = within(inside(source, x.shape[2:]), apply("ge", value, best), literal(False, DType.BOOL))
            flat = flatten((*index[:2], *source[::turn]), (*x.shape[:2], *x.shape[2:][::turn]))
            best, found = select(wins, value, best), select(wins, position(flat), found)
        return found

    return node.builder.keep(Tensor(maxima.shape, at)).map(lambda offset: cast(offset, DType.INT64))


@lowers("AveragePool")
def average_pool(node: Node) -> Tensor:
    x = node[0]
    slides = slides_of(node, x.shape[2:], node.get("kernel_shape"))
    sums = _pool(node, "add", x, slides)
    pads = node.get("pads", [0] * 2 * len(slides))[len(slides) :]

    def count(slide: Slide, size: Expr, after: int, at: Expr) -> Expr:
        low, high = expr(0), size
        if node.get("count_include_pad", 0):
            if not node.get("ceil_mode", 0) or node.get("auto_pad", "").startswith("SAME"):
                return expr(slide.taps)
            low, high = -slide.before, size + after
        first, end = (
            clamp(ceil_div(edge - slide.source(at, 0), slide.dilation), 0, slide.taps) for edge in (low, high)
        )
        return end - first

    def at(index: Index) -> Scalar:
        return sums.at(index) / real(product(map(count, slides, x.shape[2:], pads, index[2:])))

    return node.builder.cheap(Tensor(sums.shape, at))


@lowers("LpPool")
def lp_pool(node: Node) -> Tensor:
    slides = slides_of(node, node[0].shape[2:], node.get("kernel_shape"))
    return p_norm(node, lambda powers: _pool(node, "add", powers, slides))


@lowers("MaxUnpool")
def max_unpool(node: Node) -> Tensor:
    x, indices, kernel = node[0], node[1], node.get("kernel_shape")
    rank = len(kernel)
    strides, pads = node.get("strides", [1] * rank), node.get("pads", [0] * 2 * rank)
    sizes = [(x.shape[2 + i] - 1) * strides[i] + kernel[i] - pads[i] - pads[rank + i] for i in range(rank)]
    shape = tuple(node.sizes(2) or (*x.shape[:2], *sizes))
    if x.shape == indices.shape and (window := _disjoint_window(node)):
        return _unpool_by_gathering(node, x, indices, shape, window)
    zeros = Tensor(shape, lambda _: literal(0, x.dtype))
    return scatter(node, zeros, x, lambda at: unflatten(as_position(indices.at(at)), shape))


def _disjoint_window(node: Node) -> list[int] | None:
    """The window of the MaxPool that gave the indices, if its windows tile a tensor like this result."""
    pool = producer(node.source.inputs[1], "MaxPool")
    if pool is None or attribute(pool, "storage_order", 0) or any(attribute(pool, "pads", ())):
        return None
    window, pooled = list(attribute(pool, "kernel_shape")), dims(pool.inputs[0])
    plain = max(attribute(pool, "dilations", [1])) == 1 and attribute(pool, "auto_pad", "NOTSET") == "NOTSET"
    alike = pooled is not None and None not in pooled[1:] and pooled == dims(node.source.outputs[0])
    return (
        window if plain and alike and list(attribute(pool, "strides", [1] * len(window))) == window else None
    )


def _unpool_by_gathering(node: Node, x: Tensor, indices: Tensor, shape: Shape, window: list[int]) -> Tensor:
    """Only one value can land on each position, so nothing has to be cleared first."""
    x, indices = node.builder.cheap(x), node.builder.cheap(indices)
    dtype = x.stored_type

    def at(index: Index) -> Scalar:
        source = (*index[:2], *(place // size for place, size in zip(index[2:], window, strict=True)))
        here = apply("eq", cast(indices.at(source), DType.INT32), position(flatten(index, shape)))
        value = select(here, cast(x.at(source), dtype), literal(0, dtype))
        return widen(within(inside(source, x.shape), value, literal(0, dtype)))

    return node.builder.keep(Tensor(shape, at))


@lowers("LRN")
def local_response_normalization(node: Node) -> Tensor:
    x, size = node.builder.cheap(node[0]), node.get("size")
    alpha, beta, bias = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0)

    def square(index: Index, tap: Index) -> Scalar:
        channel = index[1] + tap[0] - (size - 1) // 2
        value = within(inside((channel,), x.shape[1:2]), x.at(replaced(index, 1, channel)), literal(0))
        return value * value

    sums = over_window(node.builder, "add", x.shape, [size], square)
    return Tensor(x.shape, lambda at: x.at(at) * apply("pow", sums.at(at) * (alpha / size) + bias, -beta))
