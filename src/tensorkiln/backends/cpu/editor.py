"""Adding nodes and weights to the graph that is being lowered, and reading its Q/DQ nodes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array, TensorStore, Weight
from tensorkiln.graph.query import attribute, constant, operand

CONTRIB = "com.microsoft"
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class Grid:
    """The constant scales and zero points of an 8-bit Q or DQ node. The zero points are for uint8."""

    scale: Array
    zero: Array
    signed: bool  # the node itself works on int8
    axis: int

    @classmethod
    def of(cls, node: ir.Node | None, op: str) -> Grid | None:
        if node is None or (node.domain, node.op_type) != ("", op) or attribute(node, "block_size"):
            return None
        real, stored = (node.inputs[0], node.outputs[0])[:: 1 if op == "QuantizeLinear" else -1]
        scale, zero = constant(operand(node, 1)), constant(operand(node, 2))
        if real is None or stored is None or scale is None or (zero is None and operand(node, 2) is not None):
            return None
        dtype = stored.dtype if zero is None else ir.DataType.from_numpy(zero.dtype)
        if dtype not in _BYTES or scale.dtype != np.float32 or real.dtype not in (None, ir.DataType.FLOAT):
            return None
        if not np.all((scale > 0) & np.isfinite(scale)):
            return None
        signed = dtype == ir.DataType.INT8
        zero = np.zeros(scale.size, np.int32) if zero is None else zero.astype(np.int32)
        unsigned = (zero.reshape(-1) + 128 * signed).astype(np.uint8)
        return cls(scale.reshape(-1), unsigned, signed, node.attributes.get_int("axis", 1))

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    def same_as(self, other: Grid | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero, other.zero)
        )


class Editor:
    """New nodes go just ahead of `anchor`. What a rewrite leaves unread is removed by `sweep`."""

    def __init__(self, model: ir.Model, store: TensorStore, signed: bool) -> None:
        self.model = model
        self.store = store
        self.anchor: ir.Node | None = None
        self.signed = signed  # the plan is for processors that multiply uint8 by int8 exactly
        self.recipes: dict[str, Weight] = {}
        self._numbers = itertools.count()

    def _name(self) -> str:
        return f"tensorkiln.cpu.{next(self._numbers)}"

    def op(
        self, op_type: str, *inputs: ir.Value | Array | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Adds a node with one output. Arrays among the inputs become initializers."""
        values = [
            item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs
        ]
        assert self.anchor is not None
        name = self._name()
        node = ir.node(op_type, values, attributes, domain=domain, name=f"{self.anchor.name} ({name})")
        node.outputs[0].name = name
        self.model.graph.insert_before(self.anchor, node)
        self.model.opset_imports.setdefault(domain, 1)
        return node.outputs[0]

    def constant(self, array: Array) -> ir.Value:
        tensor = ir.Tensor(np.asarray(array), name=self._name())
        value = ir.Value(
            name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor
        )
        self.model.graph.register_initializer(value)
        return value

    def weight(self, recipe: Weight, shape: tuple[int, ...], dtype: np.dtype[Any]) -> ir.Value:
        """An initializer whose value is made from a stored tensor at load."""
        value = self.constant(np.broadcast_to(np.zeros((), dtype), shape))
        self.recipes[value.name or ""] = recipe
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, which is fresh, takes over the name, type and readers of `old`."""
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def sweep(self) -> None:
        graph = self.model.graph
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                graph.remove(node, safe=True)


def ints(*numbers: int) -> Array:
    return np.array(numbers, np.int64)
