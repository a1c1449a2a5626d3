"""Operators that only move elements. They are views: their readers compute the positions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    ceil_div,
    clamp,
    expr,
    exprs,
    maximum,
    minimum,
    never_negative,
    product,
)
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    clip,
    literal,
    position,
    select,
    unproved,
    widen,
    within,
)
from tensorkiln.backends.cuda.ir.storage import inside
from tensorkiln.backends.cuda.lowering.axes import DataAxes, is_data, whole
from tensorkiln.backends.cuda.lowering.broadcast import common_shape, stretch
from tensorkiln.backends.cuda.lowering.node import Node, fixed, kernel_type, lowers
from tensorkiln.backends.cuda.lowering.shape_values import elements_of, ratio_of, size_in
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, concatenate, replaced
from tensorkiln.engine.dtypes import DType

_FAR = 2**31 - 1  # exporters write "to the end" as a number at least this large


def sizes_tensor(sizes: Sequence[Expr]) -> Tensor:
    parts = [Tensor(exprs([1]), lambda _, size=size: cast(position(size), DType.INT64)) for size in sizes]  # type: ignore[misc]
    return concatenate(parts, 0) if parts else Tensor(exprs([0]), lambda _: literal(0, DType.INT64))


@lowers("Shape")
def shape_of(node: Node) -> Tensor:
    return sizes_tensor(node[0].shape[node.get("start", 0) : node.get("end")])


@lowers("Size")
def size_of(node: Node) -> Tensor:
    return sizes_tensor([node[0].size]).reshape([])


@lowers("ConstantOfShape")
def constant_of_shape(node: Node) -> Tensor:
    given = node.get("value")
    value = literal(0) if given is None else widen(literal(given.numpy().item(), kernel_type(given.dtype)))
    return Tensor(tuple(node.sizes(0) or ()), lambda _: value)


@lowers("Range")
def arange(node: Node) -> Tensor:
    start, limit, delta = (elements_of(node[slot])[0] for slot in range(3))
    try:
        span, step = ratio_of(limit - start), ratio_of(delta)
        sign = 1 if fixed(step.top, "the step") > 0 else -1
        count = maximum(ceil_div(span.top * step.bottom * sign, span.bottom * step.top * sign), 0)
    except UnsupportedError:
        first, last, stride = (cast(each, DType.FLOAT64) for each in (start, limit, delta))
        steps = clip(apply("ceil", (last - first) / stride), 0, 2**32)
        (count,) = node.read_sizes([select(apply("eq", stride, 0), -1, steps)], "count")
    return Tensor((count,), lambda index: cast(position(index[0]), start.dtype) * delta + start)


@lowers("Reshape")
def reshape(node: Node) -> Tensor:
    x, shape = node[0], _data_shape(node) if is_data(node[1]) else node.sizes(1) or []
    if not node.get("allowzero", 0):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    rest = product(size for size in shape if size != -1)
    shape = [x.size // rest if size == -1 else size for size in shape]
    node.builder.require_equal(product(shape), x.size, f"{node.label} cannot take a tensor of this size.")
    return x.reshape(shape)


def _data_shape(node: Node) -> list[Expr]:
    """The GPU works out what a 0 or a -1 stands for, where those are data."""
    x, given = node[0], elements_of(node[1])
    sizes = [
        size
        if node.get("allowzero", 0) or axis >= x.rank
        else select(apply("eq", size, 0), whole(x.shape[axis]), size)
        for axis, size in enumerate(given)
    ]
    rest = functools.reduce(Scalar.__mul__, (select(apply("eq", size, -1), 1, size) for size in sizes))
    meant = (select(apply("eq", size, -1), whole(x.size) / apply("max", rest, 1), size) for size in sizes)
    return node.read_sizes(
        [b if size_in(a) is None else a for a, b in zip(given, meant, strict=True)], "shape"
    )


@lowers("Flatten")
def flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    return x.reshape([product(x.shape[:axis]), product(x.shape[axis:])])


@lowers("Squeeze")
def squeeze(node: Node) -> Tensor:
    if is_data(node.optional(1)):
        x, given = node[0], DataAxes(node, node[1], node[0].rank)
        shape = given.read(given.without(x.shape))
        node.builder.require_equal(product(shape), x.size, f"{node.label} needs a size of 1 on its axes.")
        return x.reshape(shape)
    x, axes = node[0], node.integers(1)
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if fixed(size, "the rank") == 1]
    gone = {axis % x.rank for axis in axes}
    for axis in gone:
        node.builder.require_equal(x.shape[axis], expr(1), f"{node.label} needs a size of 1 on axis {axis}.")
        x = x.narrow(axis, 0, 1)
    return x.reshape(size for axis, size in enumerate(x.shape) if axis not in gone)


@lowers("Unsqueeze")
def unsqueeze(node: Node) -> Tensor:
    if is_data(node[1]):
        given = DataAxes(node, node[1], node[0].rank + node[1].size.usual)
        return node[0].reshape(given.read(given.around(node[0].shape)))
    x, axes = node[0], node.integers(1) or []
    shape = list(x.shape)
    for axis in sorted(axis % (x.rank + len(axes)) for axis in axes):
        shape.insert(axis, expr(1))
    return x.reshape(shape)


@lowers("Transpose")
def transpose(node: Node) -> Tensor:
    return node[0].transpose(node.get("perm", range(node[0].rank)[::-1]))


@lowers("Expand")
def expand(node: Node) -> Tensor:
    return stretch(node, node[0], common_shape(node, [node[0].shape, tuple(node.sizes(1) or ())]))


@lowers("Tile")
def tile(node: Node) -> Tensor:
    x = node.builder.cheap(node[0])
    shape = (size * repeats for size, repeats in zip(x.shape, node.sizes(1) or (), strict=True))
    return x.view(shape, lambda index: map(Expr.__mod__, index, x.shape))


@lowers("Concat")
def concat(node: Node) -> Tensor:
    parts = [part for part in node.all() if part.size != 0] or node.all()
    axis = node.axis(parts[0].rank)
    for part in parts[1:]:
        for size, first in zip(replaced(part.shape, axis), replaced(parts[0].shape, axis), strict=True):
            node.builder.require_equal(
                size, first, f"The inputs of {node.label} must agree on the other axes."
            )
    return concatenate(parts, axis)


@lowers("Split")
def split(node: Node) -> list[Tensor]:
    x, count = node.builder.cheap(node[0]), len(node.source.outputs)
    axis, sizes = node.axis(x.rank), node.sizes(1)
    if sizes is None:
        each = ceil_div(x.shape[axis], count)
        sizes = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    parts, start = [], expr(0)
    for size in sizes:
        parts.append(x.narrow(axis, start, size))
        start += size
    node.builder.require_equal(start, x.shape[axis], f"The parts of {node.label} must add up to its input.")
    return parts


@lowers("Slice")
def slice_of(node: Node) -> Tensor:
    x, starts, ends = node[0], elements_of(node[1]), elements_of(node[2])
    if is_data(node.optional(3)) or is_data(node.optional(4)):
        return _slice_by_data(node)
    axes, steps = node.integers(3) or range(len(starts)), node.integers(4) or [1] * len(starts)
    for axis, step, *given in zip(axes, steps, starts, ends, strict=True):
        size, back = x.shape[axis], int(step < 0)
        start, end = (node.size_between(value, -size - 1, size) for value in given)
        first, last = _slice_end(start, size, 0, size - back), _slice_end(end, size, -back, size - back)
        stride = min(abs(step), _FAR // 2)
        length = maximum(ceil_div(first - last if back else last - first, stride), 0)
        x = x.narrow(axis, first, length, -stride if back else stride)
    return x


def _slice_by_data(node: Node) -> Tensor:
    """Where the axes or the steps are data. Only the lengths go to the host."""
    x, count = node.builder.cheap(node[0]), node[1].size
    axes = DataAxes(node, node.optional(3) or Tensor((count,), lambda at: whole(at[0])), x.rank)
    given = (node[1], node[2], node.optional(4) or Tensor((count,), lambda _: whole(1)))
    lists = [[cast(each, DType.INT64) for each in elements_of(tensor)] for tensor in given]
    walks, lengths = [], []
    for axis, size in enumerate(map(whole, x.shape)):
        start, end, step = map(axes.pick, [axis] * 3, lists, [whole(0), size, whole(1)])
        step, back = clip(step, -_FAR, _FAR), cast(apply("lt", step, 0), DType.INT64)
        start, end = (select(apply("lt", at, 0), at + size, at) for at in (start, end))
        first, last, stride = clip(start, 0, size - back), clip(end, -back, size - back), apply("abs", step)
        span = apply("max", (last - first) * (1 - back * 2), 0)
        lengths.append(select(apply("eq", step, 0), -1, (span + stride - 1) / apply("max", stride, 1)))
        walks.append((as_position(first), as_position(step)))
    return x.view(
        axes.read(lengths),
        lambda index: (first + at * step for at, (first, step) in zip(index, walks, strict=True)),
    )


def _slice_end(given: Expr, size: Expr, low: int, high: Expr) -> Expr:
    if given.number is not None and abs(given.number) >= _FAR:
        return high if given.number > 0 else expr(low)
    negative = 0 if never_negative(given) else clamp(-given, 0, 1)
    return clamp(given + size * negative, low, high)


@lowers("Pad")
def pad(node: Node) -> Tensor:
    x, mode, given = node.builder.cheap(node[0]), node.get("mode", "constant"), node.optional(2)
    before, after, shape = _pads(node)
    for size in shape:
        node.builder.require(size, f"{node.label} cuts off more than there is.")
    if mode != "constant":  # what is cut off is not repeated
        for axis, (lead, trail) in enumerate(zip(before, after, strict=True)):
            x = x.narrow(axis, maximum(-lead, 0), x.shape[axis] + minimum(lead, 0) + minimum(trail, 0))
        before = [maximum(lead, 0) for lead in before]
    fill = elements_of(given)[0] if given is not None and given.size == 1 else literal(0, x.dtype)

    def folded(at: Expr, size: Expr) -> Expr:
        if mode == "edge":
            return clamp(at, 0, size - 1)
        if mode == "wrap":
            return at % maximum(size, 1)
        period = maximum(size * 2 - 2, 1)
        return minimum(at % period, period - at % period) if unproved(inside((at,), (size,))) else at

    def at(index: Index) -> Scalar:
        source = tuple(map(Expr.__sub__, index, before))
        if mode == "constant":
            return within(inside(source, x.shape), x.at(source), fill)
        return x.at(tuple(map(folded, source, x.shape)))

    return Tensor(tuple(shape), at)


def _pads(node: Node) -> tuple[list[Expr], list[Expr], list[Expr]]:
    """For each axis: what is added ahead, what is added behind, and its size with both."""
    x, given = node[0], elements_of(node.builder.cheap(node[1]))
    ends = (given[: len(given) // 2], given[len(given) // 2 :])
    if is_data(node.optional(3)):
        axes = DataAxes(node, node[3], x.rank)
        sides = [[axes.pick(axis, end, whole(0)) for axis in range(x.rank)] for end in ends]
        read_sizes = axes.read
    else:
        named = [axis % x.rank for axis in node.integers(3) or range(x.rank)]
        sides = [
            [end[named.index(axis)] if axis in named else whole(0) for axis in range(x.rank)] for end in ends
        ]
        read_sizes = functools.partial(node.read_sizes, name="shape")
    shape = read_sizes(
        [whole(size) + lead + trail for size, lead, trail in zip(x.shape, *sides, strict=True)]
    )
    before, after = ([size_in(amount) or as_position(amount) for amount in side] for side in sides)
    return before, after, shape


@lowers("CenterCropPad")
def center_crop_pad(node: Node) -> Tensor:
    x, shape = node.builder.cheap(node[0]), list(node[0].shape)
    for axis, size in zip(node.get("axes", range(x.rank)), node.sizes(1) or (), strict=True):
        shape[axis] = size
    shifts = [
        maximum(old - new, 0) // 2 - maximum(new - old, 0) // 2
        for old, new in zip(x.shape, shape, strict=True)
    ]

    def at(index: Index) -> Scalar:
        source = tuple(map(Expr.__add__, index, shifts))
        return within(inside(source, x.shape), x.at(source), literal(0, x.dtype))

    return Tensor(tuple(shape), at)


@lowers("DepthToSpace")
def depth_to_space(node: Node) -> Tensor:
    x, block = node[0], node.get("blocksize")
    batch, channels, height, width = x.shape[0], x.shape[1] // block**2, *x.shape[2:]

    def source(index: Index) -> Index:
        n, c, h, w = index
        phase = h % block * block + w % block
        deep = phase * channels + c if node.get("mode", "DCR") == "DCR" else c * block**2 + phase
        return n, deep, h // block, w // block

    return x.view((batch, channels, height * block, width * block), source)


@lowers("SpaceToDepth")
def space_to_depth(node: Node) -> Tensor:
    x, block = node[0], node.get("blocksize")
    batch, channels, height, width = x.shape
    for size in (height, width):
        node.builder.require(-(size % block), f"{node.label} needs sizes that divide by {block}.")

    def source(index: Index) -> Index:
        n, deep, h, w = index
        by_phase = node.get("mode", "DCR") == "DCR"
        phase, c = (deep // channels, deep % channels) if by_phase else (deep % block**2, deep // block**2)
        return n, c, h * block + phase // block, w * block + phase % block

    return x.view((batch, channels * block**2, height // block, width // block), source)


@lowers("EyeLike")
def eye(node: Node) -> Tensor:
    one, zero = (widen(literal(value, kernel_type(node.source.outputs[0].dtype))) for value in (1, 0))
    k = node.get("k", 0)
    return Tensor(node[0].shape, lambda at: within([at[1] - at[0] - k, at[0] + k - at[1]], one, zero))


@lowers("ReverseSequence")
def reverse_sequences(node: Node) -> Tensor:
    x, lengths, time = node.builder.cheap(node[0]), node[1], node.get("time_axis", 0)

    def at(index: Index) -> Scalar:
        mirrored = as_position(lengths.at((index[node.get("batch_axis", 1)],))) - 1 - index[time]
        return within([mirrored], x.at(replaced(index, time, mirrored)), x.at(index))

    return Tensor(x.shape, at)


@lowers("Trilu")
def triangle(node: Node) -> Tensor:
    x, given, sign = node[0], node.optional(1), 1 if node.get("upper", 1) else -1
    diagonal = expr(0) if given is None else as_position(elements_of(given)[0])
    zero = literal(0, x.dtype)
    return Tensor(x.shape, lambda at: within([(at[-1] - at[-2] - diagonal) * sign], x.at(at), zero))
