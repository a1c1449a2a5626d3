"""Writes a quantization into a copy of the model, as standard Q/DQ nodes."""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.edit import make_constant, set_constant_input
from tensorkiln.graph.precision import REASON
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.graph.query import activations, constant, name, op, operand, required
from tensorkiln.quantize.layers import WeightedLayer, is_normed_shortcut
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.optimize.channel_tracing import ceiling
from tensorkiln.quantize.qdq.per_token import UNIT_RANGE, rescale, row_peaks
from tensorkiln.quantize.qdq.placement import Placement, place
from tensorkiln.quantize.qdq.scales import Quantization, Storage, share_params

_FACTORS = "tensorkiln.factors"
_ONE = np.ones(1, np.float32)
_ZERO = np.zeros((), np.float32)


def emit(
    network: Network, plan: Quantization, layers: frozenset[str], reasons: Mapping[str, str]
) -> ir.Model:
    """The model with `layers` in integers. `reasons` says why others are not."""
    by_token = frozenset(key for key in layers if name(network.layers[key].data) in plan.storage.by_token)
    placement = place(network, layers - by_token, plan.storage.ranges)
    params = share_params(network, placement, plan.storage.ranges)
    model = network.model.clone()
    nodes = {name(node): node for node in model.graph}
    values = {name(value): value for value in activations(model.graph)}
    for key, reason in reasons.items():
        nodes[key].metadata_props.setdefault(REASON, reason)
    plan = dataclasses.replace(plan, storage=_ahead_of_clips(network, plan.storage, placement, params))
    _scale_channels(model.graph, plan, values)
    for key, layer in network.layers.items():
        set_weights(nodes[key], layer, plan, quantized=key in layers)
    order = {key: index for index, key in enumerate(nodes)}
    for key, readers in placement.readers.items():
        if readers:
            first = nodes[min((reader for reader, _ in readers), key=order.__getitem__)]
            restored = round_trip(first, values[key], params[key], key)
            for reader, slot in readers:
                nodes[reader].replace_input_with(slot, restored)
    for unit in network.by_input(by_token):
        quantize_by_token([nodes[key] for key in sorted(unit, key=order.__getitem__)])
    tidy(model)
    return model


def quantize_by_token(layers: Sequence[ir.Node]) -> None:
    """They read one tensor, and come in the graph's order."""
    data = required(layers[0], 0)
    b = Builder.before(layers[0], f"{name(data)}/tokens")
    peaks = row_peaks(b, data)
    restored = round_trip(layers[0], b("Mul", data, b("Reciprocal", peaks)), UNIT_RANGE, b.scope)
    for layer in layers:
        layer.replace_input_with(0, restored)
        last = rescale(layer, peaks)
        if record := layer.metadata_props.pop(f"{_FACTORS}.0", None):
            last.metadata_props[f"{_FACTORS}.0"] = record


def round_trip(before: ir.Node, value: ir.Value, params: QuantParams, stem: str) -> ir.Value:
    """Adds QuantizeLinear and DequantizeLinear, and returns the result of the second."""
    b, (scale, zero) = Builder.before(before, stem), params.arrays()
    given = make_constant(scale, f"{stem}/scale"), make_constant(zero, f"{stem}/zero")
    return b("DequantizeLinear", b("QuantizeLinear", value, *given), *given)


def set_integer_weights(node: ir.Node, integers: Array, scales: Array, axis: int) -> None:
    b, zeros = Builder.before(node, f"{name(node)}/weight"), np.zeros(len(scales), integers.dtype)
    node.replace_input_with(1, b("DequantizeLinear", integers, scales.astype(np.float32), zeros, axis=axis))


def stored_form(value: ir.Value) -> tuple[Array, Array] | None:
    """The factors and offsets, if any, that turn a portable graph's tensor into the source model's."""
    producer = value.producer()
    record = producer.metadata_props.get(f"{_FACTORS}.{value.index()}") if producer else None
    if record is None:
        return None
    shape, factors, offsets = json.loads(record)
    shift = np.frombuffer(base64.b64decode(offsets), "<f4").reshape(shape) if offsets else _ZERO
    return np.frombuffer(base64.b64decode(factors), "<f2").astype(np.float32).reshape(shape), shift


def _ahead_of_clips(
    network: Network, storage: Storage, placement: Placement, params: Mapping[str, QuantParams]
) -> Storage:
    """Lets weights apply the factors of a ReLU6, which is the same where Q saturates at its bound."""
    factors, multiplied = dict(storage.factors), set(storage.multiplied)
    for value in activations(network.model.graph):
        key, clip = name(value), value.producer()
        if clip and key in multiplied and key in params and len(placement.readers[key]) == len(value.uses()):
            fits = math.isclose(params[key].span[1], ceiling(network, value) or 0, rel_tol=1e-6)
            if fits and factors[key].size == factors[key].shape[1]:
                factors[name(required(clip, 0))] = factors[key]
                multiplied.remove(key)
    return dataclasses.replace(storage, factors=factors, multiplied=frozenset(multiplied))


def _scale_channels(graph: ir.Graph, plan: Quantization, values: dict[str, ir.Value]) -> None:
    """Gives tensors their factors, except where weights do. `values` then has the scaled tensors."""
    for key, factors in plan.storage.factors.items():
        value, producer = values[key], values[key].producer()
        if key in plan.storage.multiplied:
            if readers := [use for use in value.uses() if not is_normed_shortcut(use.node, value)]:
                b = Builder.after(producer, key) if producer else Builder.before(graph[0], key)
                values[key] = b("Mul", value, 1 / factors)
                for reader, slot in readers:
                    reader.replace_input_with(slot, values[key])
            continue
        assert producer is not None
        arrays = factors.astype("<f2"), plan.storage.offsets.get(key, np.zeros(0)).astype("<f4")
        record = [factors.shape, *(base64.b64encode(array.tobytes()).decode() for array in arrays)]
        producer.metadata_props[f"{_FACTORS}.{value.index()}"] = json.dumps(record)
        for slot, addend in enumerate(producer.inputs if op(producer) in ("Add", "Sub") else ()):
            if (array := constant(addend)) is not None:
                scaled = array / (factors.reshape(-1) if factors.shape[-1:] == (factors.size,) else factors)
                set_constant_input(producer, slot, scaled)


def set_weights(node: ir.Node, layer: WeightedLayer, plan: Quantization, quantized: bool) -> None:
    into, out = (
        plan.storage.factors.get(name(value), _ONE).reshape(-1) for value in (layer.data, layer.output)
    )
    scaled = (into != 1).any() or (out != 1).any()
    shift = np.zeros(1, np.float32)
    if quantized:
        weights = plan.weights[layer.name]
        set_integer_weights(node, weights.integers, weights.scales / out, layer.weight_axis)
        shift = weights.shift
    elif scaled:
        matrix = layer.matrix() * layer.per_column(into)
        matrix = matrix.reshape(-1, matrix.shape[2]) / out[:, None]
        set_constant_input(node, 1, layer.from_matrix(matrix))
    if not layer.is_plain:
        return
    if (offsets := plan.storage.offsets.get(name(layer.data))) is not None:
        shift = shift + (layer.matrix() * layer.per_column(offsets)).sum(axis=2).reshape(-1)
    shift = shift - plan.storage.offsets.get(name(layer.output), _ZERO)
    if op(node) == "MatMul":
        _shift_following_bias(node, shift / out)
    elif shift.any() or (scaled and operand(node, 2) is not None):
        set_constant_input(node, 2, (layer.bias() + shift) / out)


def _shift_following_bias(matmul: ir.Node, shift: Array) -> None:
    """A MatMul has no bias of its own, so it is corrected only where an Add of a constant follows."""
    result = matmul.outputs[0]
    if shift.any() and len(result.uses()) == 1 and not result.is_graph_output():
        add, slot = next(iter(result.uses()))
        if op(add) == "Add" and add.graph is matmul.graph:
            bias = required(add, 1 - slot)
            if (array := constant(bias)) is not None:
                set_constant_input(add, 1 - slot, array + shift)
