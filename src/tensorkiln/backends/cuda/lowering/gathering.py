"""Operators whose positions are data. One that points outside the tensor reads 0 and writes nothing."""

from __future__ import annotations

from collections.abc import Callable

from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.node import Node, fixed, lowers
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read, replaced
from tensorkiln.backends.cuda.program.index import Expr, Index, expr, exprs
from tensorkiln.backends.cuda.program.scalar import Scalar, apply, as_position, cast, position, select
from tensorkiln.backends.cuda.program.steps import Map, Store
from tensorkiln.backends.cuda.program.storage import dense


def _place(given: Scalar, size: Expr) -> Expr:
    """A negative position counts from the end."""
    if given.number is not None:
        return size + given.number if given.number < 0 else expr(given.number)
    at = cast(given, "int32")
    return as_position(select(apply("lt", at, 0), at + position(size), at))


@lowers("Gather")
def gather(node: Node) -> Tensor:
    x, places = node[0], node.builder.cheap(node[1])
    x = x if places.size == 1 else node.builder.cheap(x)
    axis = node.axis(x.rank)
    end = axis + places.rank
    return x.view(
        replaced(x.shape, axis, *places.shape),
        lambda index: (*index[:axis], _place(places.at(index[axis:end]), x.shape[axis]), *index[end:]),
    )


@lowers("GatherElements")
def gather_elements(node: Node) -> Tensor:
    x, places = node.builder.cheap(node[0]), node[1]
    axis = node.axis(x.rank)
    return x.view(places.shape, lambda index: replaced(index, axis, _place(places.at(index), x.shape[axis])))


def _coordinates(x: Tensor, places: Tensor, batch: int) -> Callable[[Index], Index]:
    """For the ND operators: where in `x` the element of the gathered tensor, or of the updates, is."""
    depth, lead = fixed(places.shape[-1], "the length of an index"), places.rank - 1

    def source(index: Index) -> Index:
        named = (_place(places.at((*index[:lead], expr(k))), x.shape[batch + k]) for k in range(depth))
        return (*index[:batch], *named, *index[lead:])

    return source


@lowers("GatherND")
def gather_nd(node: Node) -> Tensor:
    x, places, batch = node.builder.cheap(node[0]), node.builder.cheap(node[1]), node.get("batch_dims", 0)
    source = _coordinates(x, places, batch)
    return x.view((*places.shape[:-1], *x.shape[batch + places.shape[-1].usual :]), source)


def scatter(builder: Builder, x: Tensor, updates: Tensor, place: Callable[[Index], Index]) -> Tensor:
    target = dense(x.shape, builder.storage_type(x.dtype), "scratch")
    builder.write(x, target)
    store = Store(target, place(exprs(updates.axes)), updates.element)
    builder.add(Map(axes=updates.axes, stores=[store], overwrites=True))
    return read(target)


@lowers("ScatterND", "ScatterElements")
def scatter_into(node: Node) -> Tensor:
    if node.get("reduction", "none") != "none":
        raise UnsupportedError("it combines the values that meet")
    x, places = node[0], node.builder.cheap(node[1])
    if node.op == "ScatterND":
        return scatter(node.builder, x, node[2], _coordinates(x, places, 0))
    axis = node.axis(x.rank)
    return scatter(
        node.builder, x, node[2], lambda at: replaced(at, axis, _place(places.at(at), x.shape[axis]))
    )
