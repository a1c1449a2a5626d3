"""From a network's layers to one ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.compat.tensorrt.enums import DataType, WeightsRole
from tensorkiln.compat.tensorrt.layers.base import ILayer, ITensor, Writer, onnx_type
from tensorkiln.compat.tensorrt.parsed import NodeLayer, pin
from tensorkiln.engine.errors import ModelError

if TYPE_CHECKING:
    from tensorkiln.compat.tensorrt.network import Network

_ROLES = {1: WeightsRole.KERNEL, 2: WeightsRole.BIAS}


class Trace:
    """Writes the layers that a tensor needs, each once. `start` gives inputs and parsed tensors."""

    def __init__(self, network: Network, writer: Writer, start: Callable[[ITensor], ir.Value]) -> None:
        self._network, self._writer, self._start = network, writer, start
        self.values: dict[ITensor, ir.Value] = {}
        self.read: set[ITensor] = set()

    def value(self, wanted: ITensor) -> ir.Value:
        stack, waiting = [wanted], set()
        while stack:
            tensor = stack[-1]
            layer = tensor._producer
            if tensor in self.values:
                stack.pop()
            elif layer is None or isinstance(layer, NodeLayer):
                self.values[tensor] = self._start(tensor)
            elif not (missing := [x for x in layer._inputs if x is not None and x not in self.values]):
                self._write(layer)
            elif layer in waiting:
                raise ModelError(
                    f"Layer {layer.name!r} reads its own output.", "Check the calls of set_input."
                )
            else:
                waiting.add(layer)
                stack += missing
        return self.values[wanted]

    def _write(self, layer: ILayer) -> None:
        b = self._writer
        b.scope, first = layer.name, len(b.nodes)
        inputs = [None if tensor is None else self.values[tensor] for tensor in layer._inputs]
        self.read.update(tensor for tensor in layer._inputs if tensor is not None)
        try:
            result = layer._emit(b, *inputs)
        except (ValueError, IndexError, TypeError) as error:
            raise b.wrong(f"its inputs or attributes do not fit together ({error}).") from error
        for tensor, value in zip(
            layer._outputs, [result] if isinstance(result, ir.Value) else result, strict=True
        ):
            self.values[tensor] = graph.named(b("Identity", value) if value in inputs else value, tensor.name)
        if nodes := b.nodes[first:]:
            next((node for node in nodes if node.op_type in graph.WEIGHTED), nodes[-1]).name = layer.name
            pin(layer, nodes, self._network)


def entry(
    b: Writer, network: Network, tensor: ITensor, inner: ir.DataType | None
) -> tuple[ir.Value, ir.Value]:
    """An input as the caller passes it, and as layers read it: of the type `inner`, or else the usual one."""
    outer = graph.make_input(tensor.name, network._input_dims(tensor), onnx_type(tensor.dtype))
    b.scope = tensor.name
    if inner is None:
        widen = tensor.dtype in (DataType.HALF, DataType.INT8) and not b.strongly_typed
        inner = ir.DataType.FLOAT if widen else outer.dtype
    value = b.cast(outer, inner)
    if tensor.dtype is DataType.INT8 and value is not outer:
        value = b("Mul", value, b.number(_step(tensor), value))
    return outer, value


def _exit(b: Writer, tensor: ITensor, value: ir.Value) -> ir.Value:
    b.scope, wanted = tensor.name, onnx_type(tensor._dtype or tensor._network._end_type(value.dtype))
    if wanted == ir.DataType.INT8 and value.dtype is not None and value.dtype.is_floating_point():
        steps = b("Round", b("Div", value, b.number(_step(tensor), value)))
        value = b("Clip", steps, b.number(-128, value), b.number(127, value))
    return b.cast(value, wanted)


def _step(tensor: ITensor) -> float:
    if not tensor.get_dynamic_range():
        raise ModelError(
            f"{tensor.name!r} is to cross the engine's boundary as INT8, but has no scale.",
            hint="Set its dynamic_range, or leave its type as FP32.",
        )
    return tensor.get_dynamic_range() / 127


@dataclass(frozen=True)
class Composition:
    model: ir.Model
    ranges: dict[str, tuple[float, float]]  # as the script set them
    weights: dict[str, str]  # from the names that a refit uses to those of the model's initializers
    roles: list[tuple[str, str, str]]  # layer, role, and the name that a refit uses


def compose(network: Network) -> Composition:
    """A parsed model stays as it was read, unless layers or conversions must be joined to it."""
    if not network._outputs:
        raise ModelError(
            "The network has no outputs.", hint="Call network.mark_output on at least one tensor."
        )
    names = [tensor.name for tensor in dict.fromkeys([*network._inputs, *network._outputs])]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ModelError(f"Two inputs or outputs are named {repeated.pop()!r}.", "Give each its own name.")
    parsed = network._parsed
    if parsed and len(parsed.layers) == len(network._layers) and parsed.inputs == network._inputs:
        model, _ = parsed.edited(network._outputs, rewire=True)
        ends = zip(
            [*network._inputs, *network._outputs], [*model.graph.inputs, *model.graph.outputs], strict=True
        )
        if all(_keeps_type(network, tensor, value) for tensor, value in ends):
            return _as_parsed(network, model)
    return _joined(network)


def _keeps_type(network: Network, tensor: ITensor, value: ir.Value) -> bool:
    dtype = value.dtype or network._describe(tensor).dtype
    return onnx_type(tensor._dtype or network._end_type(dtype)) == dtype


def _as_parsed(network: Network, model: ir.Model) -> Composition:
    initializers = model.graph.initializers
    weights = {
        name: name for name, value in initializers.items() if value.dtype and value.dtype.is_floating_point()
    }
    roles = [
        (node.name or "", role.name, value.name)
        for node in model.graph
        for slot, role in _ROLES.items()
        if node.op_type in graph.WEIGHTED and (value := graph.operand(node, slot)) and value.name in weights
    ]
    return Composition(model, _ranges(network, {}), weights, roles)


def _joined(network: Network) -> Composition:
    parsed = network._parsed
    model, entries, starts = graph.Builder().model([], {}), list[ITensor](), dict[ITensor, ir.Value]()
    if parsed:
        added = (layer for layer in network._layers if not isinstance(layer, NodeLayer))
        read = dict.fromkeys([*network._outputs, *(tensor for layer in added for tensor in layer._inputs)])
        if wanted := [tensor for tensor in read if tensor in parsed and tensor and tensor._producer]:
            model, entries = parsed.edited(wanted, rewire=True)
            starts = dict(zip(wanted, graph.clean(model).graph.outputs, strict=True))
    main = model.graph
    placeholders = dict(zip(entries, main.inputs, strict=True))
    b = Writer(network._batch_axes, network._strongly_typed, model.opset_imports)
    inputs = []
    for tensor in network._inputs:
        outer, starts[tensor] = entry(
            b, network, tensor, placeholders[tensor].dtype if tensor in placeholders else None
        )
        inputs.append(outer)
    trace = Trace(network, b, starts.__getitem__)
    outputs = [_exit(b, tensor, trace.value(tensor)) for tensor in network._outputs]
    sources = {tensor: trace.value(tensor) for tensor in placeholders}
    main.extend(b.nodes)
    main.outputs.clear()
    main.outputs.extend(outputs)
    for tensor, placeholder in placeholders.items():
        graph.redirect(placeholder, sources[tensor])
    main.inputs.clear()
    main.inputs.extend(inputs)
    model.opset_imports.update({node.domain: 1 for node in b.nodes if node.domain})
    main.sort()
    graph.tidy(model, [tensor.name for tensor in network._outputs])

    used = {key: value for key, value in b.weights.items() if value.is_initializer()}
    labels = {key: network._weights_name(value) or f"{key[0]} {key[1].name}" for key, value in used.items()}
    weights = {labels[key]: value.name or "" for key, value in used.items()}
    roles = [(layer, role.name, label) for (layer, role), label in labels.items()]
    return Composition(model, _ranges(network, starts | trace.values), weights, roles)


def _ranges(network: Network, values: Mapping[ITensor, ir.Value]) -> dict[str, tuple[float, float]]:
    """TensorRT's ranges are symmetric: the larger magnitude counts."""
    tensors = [*network._inputs, *(tensor for layer in network._layers for tensor in layer._outputs)]
    magnitudes = {tensor: float(np.float32(tensor.get_dynamic_range())) for tensor in tensors}
    return {
        (values[tensor].name or "" if tensor in values else tensor.name): (-magnitude, magnitude)
        for tensor, magnitude in magnitudes.items()
        if magnitude
    }
