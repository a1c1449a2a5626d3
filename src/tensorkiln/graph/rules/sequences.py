"""Lists of tensors whose length is known become plain tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.edit import make_constant
from tensorkiln.graph.query import attribute, constant, dims, operand, operands, producer, scalar
from tensorkiln.graph.sweep import Replacement

_LONGEST = 1024


def _items(node: ir.Node) -> list[ir.Value] | None:
    source = producer(node.inputs[0], "SequenceConstruct", "SequenceEmpty")
    return None if source is None else operands(source)


def length(node: ir.Node, b: Builder) -> Replacement:
    items = _items(node)
    return None if items is None else make_constant(np.int64(len(items)))


def element(node: ir.Node, b: Builder) -> Replacement:
    items, position = _items(node), scalar(node.inputs[1])
    if items is None or position is None or not -len(items) <= position < len(items):
        return None
    return items[int(position)]


def insert(node: ir.Node, b: Builder) -> Replacement:
    items = _items(node)
    if items is None or len(items) >= _LONGEST:
        return None
    position = len(items) if operand(node, 2) is None else scalar(node.inputs[2])
    if position is None or abs(position) > len(items):
        return None
    items.insert(int(position), operands(node)[1])
    return b("SequenceConstruct", *items)


def concat(node: ir.Node, b: Builder) -> Replacement:
    items, axis = _items(node), attribute(node, "axis")
    if not items:
        return None
    if attribute(node, "new_axis", 0):
        items = [b("Unsqueeze", item, [axis]) for item in items]
    return b("Concat", *items, axis=axis)


def split(node: ir.Node, b: Builder) -> Replacement:
    x, axis, given = operands(node)[0], attribute(node, "axis", 0), operand(node, 1)
    shape, step = dims(x), np.array(1) if given is None else constant(given)
    if shape is None or step is None or not -len(shape) <= axis < len(shape):
        return None
    size = shape[axis]
    if step.ndim == 1:
        lengths = step.tolist()
    elif isinstance(size, int) and 0 < size <= int(step) * _LONGEST:
        lengths = [min(int(step), size - start) for start in range(0, size, int(step))]
    else:
        return None
    parts = list(b.node("Split", [x, lengths], {"axis": axis}, outputs=len(lengths)).outputs)
    if given is None and not attribute(node, "keepdims", 1):
        parts = [b("Squeeze", part, [axis]) for part in parts]
    return b("SequenceConstruct", *parts)
