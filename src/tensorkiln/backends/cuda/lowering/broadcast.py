"""NumPy's broadcasting, over sizes that may be dynamic."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.backends.cuda.ir.index import (
    Call,
    Dim,
    Expr,
    Shape,
    expr,
    maximum,
    minimum,
    never_negative,
    product,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar
from tensorkiln.backends.cuda.lowering.node import Node
from tensorkiln.backends.cuda.lowering.tensor import Tensor

_SHORT = 12


def common_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    shape = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = list(dict.fromkeys(s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1))
        message = f"The inputs of {node.label} must have the same size on axis {axis}, or a size of 1."
        for size in list(sizes):
            if (whole := _before_the_cut(size)) in sizes:
                node.builder.require_equal(size, whole, message)
                sizes.remove(size)
        likely = max(sizes, key=lambda size: (_is_never_one(size), size.usual), default=expr(1))
        firm = sorted(
            (size for size in sizes if not _may_stretch(size, likely)), key=lambda size: size.number is None
        )
        extent = firm[0] if firm else sizes[0] if sizes else expr(1)
        for size in [] if firm else sizes[1:]:
            extent = maximum(extent, size) * minimum(extent * size, 1)
        for size in sizes:
            node.builder.require_equal(
                (size - extent) * (size - 1 if _may_stretch(size, extent) else 1), expr(0), message
            )
        shape.append(extent)
    return tuple(shape)


def _before_the_cut(size: Expr) -> Expr:
    """n, for min(n, 512): the first n rows of a table, such as a transformer's positions. Else 1."""
    if isinstance(atom := size.atom, Call) and atom.op == "min":
        for whole, table in ((atom.left, atom.right), (atom.right, atom.left)):
            if (table.number or 0) > 1:
                return whole
    return expr(1)


def _is_never_one(size: Expr) -> bool:
    return size.number is not None or never_negative(size - 2)


def _may_stretch(size: Expr, extent: Expr) -> bool:
    """A free dimension may turn out to be 1, and so may a slice of one row or a choice with such a size.

    Any other size that equals `extent` at the usual shapes is held to do so always, which keeps its indices
    linear.
    """
    if _is_never_one(size):
        return False
    if size.usual != extent.usual or not size.usual:
        return True
    atom = size.atom
    choices = (atom.left, atom.right) if isinstance(atom, Call) and atom.op == "max" else ()
    return isinstance(atom, Dim) or any(
        part.number is None and never_negative(1 - part) for part in (size, *choices)
    )


def stretch(node: Node, tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    # Computing a short formula of the inputs again costs less than a launch, and it has no producer to join.
    short = len(tensor.values) <= _SHORT and all(stored.role == "input" for stored in tensor.sources)
    if product(shape).usual > tensor.size.usual and not short:
        tensor = node.builder.cheap(tensor)
    lead = len(shape) - tensor.rank

    def place(at: Expr, size: Expr, extent: Expr) -> Expr:
        if size == 1:
            return expr(0)
        return minimum(at, size - 1) if size != extent and _may_stretch(size, extent) else at

    return tensor.view(shape, lambda index: map(place, index[lead:], tensor.shape, shape[lead:]))


def combine(node: Node, function: Callable[..., Scalar], *tensors: Tensor) -> Tensor:
    shape = common_shape(node, [tensor.shape for tensor in tensors])
    operands = [stretch(node, tensor, shape) for tensor in tensors]
    return Tensor(shape, lambda index: function(*(operand.at(index) for operand in operands)))


def along(tensor: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis` of a tensor of that rank."""
    return tensor.reshape([tensor.size, *[1] * (rank - axis - 1)]) if tensor.rank == 1 and rank else tensor
