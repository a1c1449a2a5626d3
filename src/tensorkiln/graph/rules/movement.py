"""Operators that only move elements: dropped when they move none, merged, and given constant arguments."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import sizes
from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import (
    Dim,
    attribute,
    constant,
    dims,
    integers,
    operand,
    operands,
    private_producer,
    producer,
    rank,
)
from tensorkiln.graph.sweep import Replacement

_VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def same_shape(node: ir.Node, b: Builder) -> Replacement:
    return node.inputs[0] if sizes.same_shape(dims(node.inputs[0]), dims(node.outputs[0])) else None


def whole_slice(node: ir.Node, b: Builder) -> Replacement:
    steps = [1] if operand(node, 4) is None else integers(node.inputs[4])
    return same_shape(node, b) if steps is not None and all(step > 0 for step in steps) else None


def no_padding(node: ir.Node, b: Builder) -> Replacement:
    pads = integers(node.inputs[1])
    return node.inputs[0] if pads is not None and not any(pads) else None


def concat(node: ir.Node, b: Builder) -> Replacement:
    """Empty parts are dropped, and a single part is the result."""
    axis = attribute(node, "axis")
    parts = [part for part in operands(node) if not (shape := dims(part)) or shape[axis % len(shape)] != 0]
    if len(parts) == 1:
        return parts[0]
    return b.like(node, *parts) if 0 < len(parts) < len(node.inputs) else None


def _target(source: tuple[Dim, ...] | None, result: tuple[Dim, ...] | None) -> list[int] | None:
    """A constant shape for Reshape, with 0 for "as in the source" and -1 for "the rest"."""
    if result is None or 0 in result:
        return None
    source = source or ()
    target = [
        size
        if isinstance(size, int)
        else 0
        if size is not None and source[axis : axis + 1] == (size,)
        else -1
        for axis, size in enumerate(result)
    ]
    # "The rest" has no meaning beside a size of zero, which a count of detections may be.
    may_be_empty = any(
        entry == 0 and not sizes.follows_inputs(size) for entry, size in zip(target, result, strict=True)
    )
    return None if target.count(-1) > (0 if may_be_empty else 1) else target


def constant_reshape(node: ir.Node, b: Builder) -> Replacement:
    known = integers(node.inputs[1])
    if known is not None and (0 in known or not attribute(node, "allowzero", 0)):
        return None
    target = _target(dims(node.inputs[0]), dims(node.outputs[0])) if known is None else known
    return None if target is None else b.like(node, node.inputs[0], target, allowzero=None)


def _view(value: ir.Value | None) -> ir.Node | None:
    """The node that gave `value` its shape while keeping the elements in their order."""
    node = producer(value, "Transpose")
    if node is None:
        return producer(value, *_VIEWS)
    shape = dims(node.inputs[0])
    long_axes = [axis for axis in permutation(node) or () if shape is None or shape[axis] != 1]
    return node if shape is not None and long_axes == sorted(long_axes) else None


def merge_views(node: ir.Node, b: Builder) -> Replacement:
    earlier = _view(node.inputs[0])
    if earlier is None:
        return None
    source = operands(earlier)[0]
    if sizes.same_shape(dims(source), dims(node.outputs[0])):
        return source
    target = _target(dims(source), dims(node.outputs[0]))
    return None if target is None else b("Reshape", source, target)


def constant_expand(node: ir.Node, b: Builder) -> Replacement:
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    if constant(node.inputs[1]) is not None or source is None or result is None:
        return None
    pairs = list(zip((1,) * (len(result) - len(source)) + source, result, strict=True))
    if not all(isinstance(new, int) or (new is not None and new == old) for old, new in pairs):
        return None
    return b.like(node, node.inputs[0], [new if isinstance(new, int) else 1 for _, new in pairs])


def constant_resize(node: ir.Node, b: Builder) -> Replacement:
    """Computed sizes become constant scales when they are whole multiples, or else constant sizes."""
    x, target = operands(node)[0], operand(node, 3)
    source, result = dims(x), dims(node.outputs[0])
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if operand(node, 1) is not None:
        return b.like(node, x, None, *node.inputs[2:])  # only that mode reads the region
    if target is None or source is None or result is None:
        return None
    factors = [sizes.quotient(new, old) for old, new in zip(source, result, strict=True)]
    if all(isinstance(factor, int) and factor > 0 for factor in factors):
        return x if set(factors) == {1} else b.like(node, x, None, np.array(factors, np.float32), axes=None)
    axes = [axis for axis, factor in enumerate(factors) if factor != 1]
    if constant(target) is not None or not all(isinstance(result[axis], int) for axis in axes):
        return None
    return b.like(node, x, None, None, [result[axis] for axis in axes], axes=axes)


def permutation(node: ir.Node) -> list[int] | None:
    length = rank(node.inputs[0])
    order: list[int] | None = attribute(node, "perm", None if length is None else list(range(length))[::-1])
    return order


def transpose(node: ir.Node, b: Builder) -> Replacement:
    """Two in a row become one, and one that keeps the order becomes none."""
    order, earlier = permutation(node), producer(node.inputs[0], "Transpose")
    if order is None:
        return None
    if order == sorted(order):
        return node.inputs[0]
    if earlier is not None and (first := permutation(earlier)) is not None and len(first) == len(order):
        return b.like(node, earlier.inputs[0], perm=[first[axis] for axis in order])
    return None if "perm" in node.attributes else b.like(node, node.inputs[0], perm=order)


def pixel_shuffle(node: ir.Node, b: Builder) -> Replacement:
    """Reshape to six axes, Transpose, Reshape to four: DepthToSpace in either order, or SpaceToDepth."""
    middle = private_producer(node.inputs[0], "Transpose")
    first = None if middle is None else private_producer(middle.inputs[0], "Reshape")
    if middle is None or first is None:
        return None
    x = operands(first)[0]
    source, split, result = dims(x), dims(first.outputs[0]), dims(node.outputs[0])
    if (
        source is None
        or split is None
        or result is None
        or (len(source), len(split), len(result)) != (4, 6, 4)
    ):
        return None
    # With three of four sizes in agreement, the number of elements settles the batch.
    _, channels, height, width = source
    for order, mode, (depth, rows, columns) in (
        ([0, 1, 4, 2, 5, 3], "CRD", (1, 2, 3)),
        ([0, 3, 4, 1, 5, 2], "DCR", (3, 1, 2)),
    ):
        block = split[rows]
        if permutation(middle) != order or not isinstance(block, int) or block != split[columns]:
            continue
        grown = (split[depth], sizes.product([height, block]), sizes.product([width, block]))
        fits = sizes.same_shape((sizes.product(split[1:4]), *split[4:]), (channels, height, width))
        if fits and sizes.same_shape(result[1:], grown):
            return b("DepthToSpace", x, blocksize=block, mode=mode)
    block = split[3]
    if permutation(middle) != [0, 3, 5, 1, 2, 4] or not isinstance(block, int) or block != split[5]:
        return None
    fits = sizes.same_shape((split[1], sizes.product(split[2:4]), sizes.product(split[4:])), source[1:])
    shrunk = (sizes.product([channels, block, block]), split[2], split[4])
    return b("SpaceToDepth", x, blocksize=block) if fits and sizes.same_shape(result[1:], shrunk) else None
