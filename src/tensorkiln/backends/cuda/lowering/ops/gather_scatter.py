"""Gathers and scatters. An index that points outside the tensor reads 0 and writes nothing."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    expr,
    exprs,
    flatten,
    minimum,
    never_negative,
    product,
    unflatten,
)
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    as_position,
    cast,
    literal,
    position,
    select,
    within,
)
from tensorkiln.backends.cuda.ir.steps import Map, Store
from tensorkiln.backends.cuda.ir.storage import Stored, inside
from tensorkiln.backends.cuda.lowering.builder import layout_like
from tensorkiln.backends.cuda.lowering.node import Node, fixed, lowers
from tensorkiln.backends.cuda.lowering.shape_values import elements_of
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read, replaced
from tensorkiln.backends.cuda.lowering.window import over_window
from tensorkiln.engine.dtypes import DType


def _wrapped(given: Scalar, size: Expr) -> Expr:
    """A negative index counts from the end."""
    if given.number is not None:
        return size + given.number if given.number < 0 else expr(given.number)
    at = cast(given, DType.INT32)
    if at.op == "position" and never_negative(at.index[0]):
        return at.index[0]
    return as_position(select(apply("lt", at, 0), at + position(size), at))


@lowers("Gather")
def gather(node: Node) -> Tensor:
    x, indices = node[0], node.builder.cheap(node[1])
    x = x if indices.size == 1 else node.builder.cheap(x)
    axis = node.axis(x.rank)
    end = axis + indices.rank
    return x.view(
        replaced(x.shape, axis, *indices.shape),
        lambda index: (*index[:axis], _wrapped(indices.at(index[axis:end]), x.shape[axis]), *index[end:]),
    )


@lowers("GatherElements")
def gather_elements(node: Node) -> Tensor:
    x, indices = node.builder.cheap(node[0]), node[1]
    axis = node.axis(x.rank)
    return x.view(
        indices.shape, lambda index: replaced(index, axis, _wrapped(indices.at(index), x.shape[axis]))
    )


def _coordinates(x: Tensor, indices: Tensor, batch: int) -> Callable[[Index], Index]:
    """For the ND operators: where in `x` the element of the gathered tensor, or of the updates, is."""
    depth, lead = fixed(indices.shape[-1], "the length of an index"), indices.rank - 1

    def source(index: Index) -> Index:
        named = (_wrapped(indices.at((*index[:lead], expr(k))), x.shape[batch + k]) for k in range(depth))
        return (*index[:batch], *named, *index[lead:])

    return source


@lowers("GatherND")
def gather_nd(node: Node) -> Tensor:
    x, indices, batch = node.builder.cheap(node[0]), node.builder.cheap(node[1]), node.get("batch_dims", 0)
    source = _coordinates(x, indices, batch)
    return x.view((*indices.shape[:-1], *x.shape[batch + indices.shape[-1].usual :]), source)


def scatter(
    node: Node, x: Tensor, updates: Tensor, destination: Callable[[Index], Index], op: str = ""
) -> Tensor:
    """Writes into a copy of `x`. With `op`, the values that meet at one index are combined."""
    builder, axes = node.builder, updates.axes
    alike = x.stored_type == updates.stored_type or x.element.number == 0
    dtype = updates.stored_type if alike and not op else x.dtype
    like = layout_like(updates.element, axes, dtype)
    target = Stored(x.shape, dtype, like.order if updates.rank == x.rank else tuple(range(x.rank)))
    builder.write(x, target)
    store = Store(target, destination(exprs(axes)), updates.element)
    in_order = tuple(axes[axis] for axis in like.order)
    builder.add(Map(axes=in_order, stores=[store], overwrites=True, atomic=op))
    return read(target)


@lowers("ScatterND", "ScatterElements")
def scatter_into(node: Node) -> Tensor:
    x, indices, op = node[0], node.builder.cheap(node[1]), node.get("reduction", "none").replace("none", "")
    if op and (op == "mul" or x.dtype not in (DType.FLOAT32, DType.INT32, DType.INT64)):
        raise UnsupportedError(f"no atomic instruction does {op} on {x.dtype}")
    axis = node.axis(x.rank)

    def along_axis(at: Index) -> Index:
        return replaced(at, axis, _wrapped(indices.at(at), x.shape[axis]))

    destination = _coordinates(x, indices, 0) if node.op == "ScatterND" else along_axis
    if op != "mean":
        return scatter(node, x, node[2], destination, op)
    if not x.dtype.is_float:
        raise UnsupportedError("no GPU kernel takes the mean of integers")
    own, given = (each.map(lambda _: literal(1)) for each in (x, node[2]))
    counts = scatter(node, own, given, destination, "add")
    return node.call("Div", scatter(node, x, node[2], destination, "add"), counts)


@lowers("TensorScatter")
def tensor_scatter(node: Node) -> Tensor:
    """Each element of the cache looks for its own update, so that it is one pass with no copy."""
    cache, updates, starts = node[0], node.builder.cheap(node[1]), node.optional(2)
    axis = node.axis(cache.rank, -2)
    for size, other in zip(replaced(cache.shape, axis), replaced(updates.shape, axis), strict=True):
        node.builder.require_equal(size, other, f"The inputs of {node.label} must agree on the other axes.")
    node.builder.require(cache.shape[axis] - updates.shape[axis], f"The cache of {node.label} is too short.")

    def at(index: Index) -> Scalar:
        place = index[axis] - (0 if starts is None else as_position(starts.at(index[:1])))
        place = place % cache.shape[axis] if node.get("mode") == "circular" else place
        limits = [place, updates.shape[axis] - 1 - place]
        return within(limits, updates.at(replaced(index, axis, place)), cache.at(index))

    return Tensor(cache.shape, at)


@lowers("Col2Im")
def columns_to_image(node: Node) -> Tensor:
    """Each pixel gathers from the blocks that cover it."""
    x, image, block = node.builder.cheap(node.floats(0)), node.sizes(1) or [], node.sizes(2) or []
    rank, message = len(image), f"The input of {node.label} does not fit its image and its blocks."
    strides, dilations = (node.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.get("pads", [0] * 2 * rank)
    counts = [
        (image[n] + pads[n] + pads[rank + n] - (block[n] - 1) * dilations[n] - 1) // strides[n] + 1
        for n in range(rank)
    ]
    shape = (x.shape[0], x.shape[1] // product(block), *image)
    node.builder.require_equal(x.shape[2], product(counts), message)
    node.builder.require_equal(x.shape[1], shape[1] * product(block), message)

    def term(index: Index, tap: Index) -> Scalar:
        places = [index[2 + n] + pads[n] - tap[n] * dilations[n] for n in range(rank)]
        blocks = tuple(map(Expr.__floordiv__, places, strides))
        value = x.at((index[0], flatten((index[1], *tap), (shape[1], *block)), flatten(blocks, counts)))
        misses = (-(place % stride) for place, stride in zip(places, strides, strict=True))
        return within((*misses, *inside(blocks, tuple(counts))), value, literal(0))

    if product(block).number is None:
        taps = minimum(product(block), x.shape[1])  # the bound keeps a guess at their number small
        return node.builder.reduce("add", shape, (taps,), lambda at, tap: term(at, unflatten(tap[0], block)))
    return over_window(node.builder, "add", shape, [size.usual for size in block], term)


@lowers("OneHot")
def one_hot(node: Node) -> Tensor:
    indices, (off, on) = node.builder.cheap(node[0]), elements_of(node[2])
    axis, (depth,) = node.axis(indices.rank + 1, -1), node.sizes(1) or [expr(0)]

    def at(index: Index) -> Scalar:
        named = _wrapped(cast(indices.at(replaced(index, axis)), DType.INT64), depth)
        return select(apply("eq", position(named), position(index[axis])), on, off)

    return Tensor((*indices.shape[:axis], depth, *indices.shape[axis:]), at)
