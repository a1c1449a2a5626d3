"""Lowers nodes one after another into one program."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.node import RULES, Node, type_name
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read
from tensorkiln.backends.cuda.program.steps import Map, Program
from tensorkiln.backends.cuda.program.storage import Stored, constant, dense

_MOST_VALUES = 200
_SHAPE_READERS = ("Shape", "Size")


class Walker:
    """`half` holds the nodes that multiply in FP16, and `stores_half` those whose results are kept so.

    A tensor that needs no memory, such as a shape, goes into `free`, which all programs of a plan share.
    """

    def __init__(
        self,
        dimensions: Dimensions,
        free: dict[ir.Value, Tensor],
        half: set[ir.Node],
        stores_half: set[ir.Node],
    ) -> None:
        self._dimensions, self._free, self._half, self._stores_half = dimensions, free, half, stores_half
        self._builder = Builder()
        self._tensors: dict[ir.Value, Tensor] = {}
        self._unplaced: dict[ir.Value, list[str]] = {}  # layers that no step has computed yet
        self.nodes: list[ir.Node] = []

    def lower(self, node: ir.Node) -> None:
        """Raises `UnsupportedError`, and then leaves the program as good as it was."""
        builder, program = self._builder, self._builder.program
        steps, conditions = len(program.steps), dict(program.conditions)
        try:
            results = self._results(node)
        except UnsupportedError:
            program.conditions = conditions
            raise
        layers = [name for value in node.inputs if value for name in self._unplaced.get(value, [])]
        layers = list(dict.fromkeys([*layers, *[node.name or ""] * is_layer(node)]))
        for value, tensor in results.items():
            readers = (
                sum(use.node.op_type not in _SHAPE_READERS for use in value.uses()) + value.is_graph_output()
            )
            if len(tensor.values) > _MOST_VALUES:
                tensor = builder.keep(tensor)
            self._tensors[value] = tensor = builder.cheap(tensor) if readers > 1 else tensor
            self._dimensions.learn(value, tensor.shape)
            if not tensor.sources:
                self._free[value] = tensor
        for step in program.steps[steps:]:
            prepares = isinstance(step, Map) and step is not program.steps[-1] and layers[:-1]
            step.layers = layers[:-1] if prepares else layers[-1:] if step.macs != 0 else layers[:]
        self._unplaced.update(dict.fromkeys(results, [] if len(program.steps) > steps else layers))
        self.nodes.append(node)

    def _results(self, node: ir.Node) -> dict[ir.Value, Tensor]:
        rule = RULES.get(node.op_type) if node.domain in ("", "ai.onnx") else None
        if rule is None:
            raise UnsupportedError(f"{node.op_type} has no GPU kernel")
        used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        for value in used:
            type_name(value.dtype)
        self._builder.floats = "float16" if node in self._stores_half else "float32"
        given = rule(
            Node(node, self._builder, "float16" if node in self._half else "float32", self.tensor_of)
        )
        results = dict(zip(node.outputs, [given] if isinstance(given, Tensor) else given, strict=False))
        if any(value not in results for value in used):
            raise UnsupportedError(f"the GPU kernel of {node.op_type} does not give all its outputs")
        for tensor in results.values():
            _ = tensor.element  # a rule may refuse only when it is asked for a value
        return {value: results[value] for value in used}

    def tensor_of(self, value: ir.Value) -> Tensor:
        if value in self._tensors or value in self._free:
            return self._tensors.get(value) or self._free[value]
        dtype = type_name(value.dtype if value.const_value is None else value.const_value.dtype)
        producer = value.producer()
        if value.const_value is not None:
            self._free[value] = read(constant(value.const_value.numpy()))
        elif producer is not None and is_constant(producer):
            floats = self._builder.floats
            self._free.update(self._results(producer))
            self._builder.floats = floats
        else:
            self._tensors[value] = read(self._port(value, dtype))
        return self.tensor_of(value)

    def _port(self, value: ir.Value, dtype: str) -> Stored:
        stored = dense(self._dimensions.shape_of(value), dtype, "input", value.name or "")
        self._builder.program.inputs.append(stored)
        return stored

    def finish(self, outputs: Iterable[ir.Value]) -> Program:
        program = self._builder.program
        for value in outputs:
            tensor, steps = self.tensor_of(value), len(program.steps)
            program.outputs.append(dense(tensor.shape, type_name(value.dtype), "output", value.name or ""))
            self._builder.write(tensor, program.outputs[-1])
            for step in program.steps[steps:]:
                step.layers = self._unplaced.get(value, [])[:]
        return program


def is_constant(node: ir.Node) -> bool:
    """Whether the node only gives a weight its real value. Each segment that needs it has its own copy."""
    if node.domain or node.op_type not in ("Cast", "DequantizeLinear", "QuantizeLinear", "Transpose"):
        return False
    sources = [(value, value.producer()) for value in node.inputs if value is not None]
    return not node.outputs[0].is_graph_output() and all(
        value.const_value is not None or (source is not None and is_constant(source))
        for value, source in sources
    )


def is_layer(node: ir.Node) -> bool:
    return node.op_type not in ("QuantizeLinear", "DequantizeLinear") and not is_constant(node)
