"""Kinds of operator, and the small questions and edits that every step of this layer needs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import attribute, constant, operand

PRECISION = "tensorkiln.precision"
REASON = "tensorkiln.reason"


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


RESHAPES = _ops("Reshape Flatten Squeeze Unsqueeze Identity")
MOVES = RESHAPES | _ops("Transpose Slice Split Concat Gather DepthToSpace SpaceToDepth Expand Tile")
SHAPE_READERS = _ops("Shape Size")
QDQ = _ops("QuantizeLinear DequantizeLinear")


def op(node: ir.Node | None) -> str:
    """The operator's name if it is a standard one, so that a custom `Conv` is not taken for ONNX's."""
    return node.op_type if node is not None and node.domain in ("", "ai.onnx") else ""


def name(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def node_names(node: ir.Node) -> list[str]:
    """Its own, and those of its results."""
    return [name(node), *map(name, node.outputs)]


def required(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None, f"{node.name} lacks input {slot}"
    return value


def variables(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not constants."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def activations(graph: ir.Graph) -> Iterator[ir.Value]:
    """The float32 inputs and results of the graph, in order, leaving out those of its subgraphs."""
    yield from (value for value in graph.inputs if is_float(value) and value.const_value is None)
    yield from (value for node in graph for value in node.outputs if is_float(value) and value.name)


def moved_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values the node only moves or selects, so that it works on their integers too."""
    kind = op(node)
    if kind == "Concat":
        return variables(node)
    if kind == "Pad":
        fill = operand(node, 2)
        moves = fill is None or ((number := constant(fill)) is not None and not number.any())
    elif kind == "Resize":
        cropping = attribute(node, "coordinate_transformation_mode", "") == "tf_crop_and_resize"
        moves = attribute(node, "mode", "nearest") == "nearest" and not cropping
    elif kind == "MaxPool":
        moves = not any(indices.uses() or indices.is_graph_output() for indices in node.outputs[1:])
    else:
        moves = kind in MOVES
    return [required(node, 0)] if moves and constant(node.inputs[0]) is None else []


def upstream(values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes whose results, and not just their shapes, go into `values`."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and op(node) not in SHAPE_READERS:
            found.add(node)
            pending += variables(node)
    return found


def pin_fp32(node: ir.Node, reason: str) -> None:
    if node.metadata_props.get(PRECISION) != "fp32":
        node.metadata_props.update({PRECISION: "fp32", REASON: reason})


class Editor:
    """Adds to a graph under names that are new. `finish` drops the constants that are no longer read."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        graphs = [graph, *graph.subgraphs()]
        self._taken = {name(v) for g in graphs for v in (*g.inputs, *g.initializers.values())}
        self._taken.update(one for g in graphs for node in g for one in node_names(node))

    def fresh(self, wanted: str) -> str:
        chosen, count = wanted, 1
        while chosen in self._taken:
            count += 1
            chosen = f"{wanted}_{count}"
        self._taken.add(chosen)
        return chosen

    def constant(self, wanted: str, array: Array) -> ir.Value:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=self.fresh(wanted))
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        result: str,
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        **attributes: Any,
    ) -> ir.Value:
        """Adds a node whose one result has the shape of its first input."""
        shape = inputs[0].shape if inputs[0] is not None else None
        value = ir.val(self.fresh(result), dtype, shape.copy() if shape is not None else None)
        node_name = self.fresh(re.sub(r"/[a-z0-9]+$", "", result) + f"/{op_type}")
        self.graph.insert_before(
            before, ir.node(op_type, inputs, attributes, outputs=[value], name=node_name)
        )
        return value

    def set_input(self, node: ir.Node, slot: int, value: ir.Value | None) -> None:
        if slot >= len(node.inputs):
            node.resize_inputs(slot + 1)
        node.replace_input_with(slot, value)

    def finish(self) -> None:
        for node in reversed(list(self.graph)):
            if op(node) in (*QDQ, "Cast") and not any(v.uses() or v.is_graph_output() for v in node.outputs):
                self.graph.remove(node, safe=True)
        for key, value in list(self.graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del self.graph.initializers[key]


def with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy of the model, sharing its weights, that also returns the named tensors."""
    copy = model.clone()
    values = {name(value): value for node in copy.graph for value in node.outputs}
    for wanted in names:
        if wanted in values and not values[wanted].is_graph_output():
            copy.graph.outputs.append(values[wanted])
    return copy
