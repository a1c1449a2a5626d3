"""For cross-layer equalization: finds the channels that must share a factor for the outputs not to change.

Dividing a channel by a positive factor is free when a layer's weights produce the channel and other weights
undo the factor. Between them may lie any operator that commutes with it: ReLU, pools, residual sums,
concatenation, shuffles. Each channel gets a number, and channels that must share a factor get the same one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.precision import is_fp32
from tensorkiln.graph.query import (
    ELEMENTWISE,
    NORMS,
    RESHAPES,
    SHAPE_READERS,
    attribute,
    constant,
    has_constant_parameters,
    integers,
    is_float,
    moved_inputs,
    name,
    op,
    operand,
    private_producer,
    producer,
    required,
    scalar,
    variables,
)
from tensorkiln.quantize.layers import is_normed_shortcut
from tensorkiln.quantize.network import Network

_COMMUTING = ("Relu", "LeakyRelu", "PRelu", "Abs", "Neg", "Identity")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxUnpool")
_IMAGE_CHANNELS = 4


@dataclass(frozen=True)
class Family:
    """Tensors that are linked by their channels. The channels are numbered from 0 within the family."""

    channels: dict[str, Array]  # by tensor: numbers that broadcast against it
    origins: Array  # by channel: the same number for those that one layer produces
    multiplied: list[str]  # tensors that no weights produce, which take their factors from a Mul


@dataclass
class _Tracer:
    network: Network
    ids: dict[str, Array] = field(default_factory=dict)
    parents: list[int] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    multiplied: set[str] = field(default_factory=set)

    def new(self, shape: tuple[int, ...]) -> Array:
        start, count = len(self.parents), math.prod(shape)
        self.parents += range(start, start + count)
        self.origins += [start] * count
        return np.arange(start, start + count).reshape(shape)

    def start(self, value: ir.Value, axis: int | None) -> None:
        shape = self.network.shapes[name(value)]
        kept = axis % len(shape) if axis is not None and shape else None
        self.ids[name(value)] = self.new(tuple(size if i == kept else 1 for i, size in enumerate(shape)))

    def root(self, channel: int) -> int:
        while self.parents[channel] != channel:
            self.parents[channel] = channel = self.parents[self.parents[channel]]
        return channel

    def tie(self, arrays: list[Array]) -> Array | None:
        if len({array.shape for array in arrays}) > 1:
            return None
        for other in arrays[1:]:
            for pair in zip(arrays[0].flat, other.flat, strict=True):
                first, second = sorted(self.root(int(channel)) for channel in pair)
                self.parents[second] = first
        return arrays[0]

    def family_of(self, tensor: str) -> str:
        while (parent := self.links.setdefault(tensor, tensor)) != tensor:
            self.links[tensor] = tensor = self.links[parent]
        return tensor

    def reads_scaled(self, node: ir.Node, value: ir.Value) -> bool:
        return name(value) in self.ids and not is_normed_shortcut(node, value)

    def visit(self, node: ir.Node) -> None:
        floats = [value for value in variables(node) if self.reads_scaled(node, value)]
        layer = self.network.layers.get(name(node))
        if layer is not None and layer.is_plain and name(layer.data) in self.ids:
            ids = self.ids[name(layer.data)]
            if not ids.ndim or ids.size != ids.shape[layer.channel_axis]:
                self.fixed.add(name(layer.data))
            self.start(layer.output, layer.channel_axis)
            return
        if op(node) in SHAPE_READERS:
            return
        if not self.network.unreached.isdisjoint(map(name, node.outputs)):
            self.fixed.update(map(name, floats))
            return
        carried = self.carried_inputs(node) if floats and not is_fp32(node) else []
        results = self.carry(node, [self.ids[name(value)] for value in carried]) if carried else None
        self.fixed.update(name(value) for value in floats if results is None or value not in carried)
        for index, value in enumerate(node.outputs):
            if not is_float(value) or not value.name:
                continue
            if results is not None:
                self.ids[name(value)] = results[index]
                for source in carried:
                    self.links[self.family_of(name(source))] = self.family_of(name(value))
                continue
            fusible = op(node) in ELEMENTWISE or op(node) in NORMS
            self.start(value, self.channel_axis(value, floats) if fusible else None)
            (self.multiplied if fusible else self.fixed).add(name(value))

    def channel_axis(self, value: ir.Value, sources: list[ir.Value]) -> int | None:
        for reader in value.consumers():
            if layer := self.network.layers.get(name(reader)):
                return layer.channel_axis
        for source in sources:
            if len(axes := _varying(self.ids[name(source)])) == 1 and _is_static(value, axes):
                return axes[0] - self.ids[name(source)].ndim
        return None

    def carried_inputs(self, node: ir.Node) -> list[ir.Value]:
        """The inputs whose factors the node may pass on to its outputs."""
        inputs, shapes = variables(node), self.network.shapes
        if op(node) in ("Add", "Sub", "Mul"):
            whole = [v for v in inputs if shapes.get(name(v)) == shapes.get(name(node.outputs[0]))]
            carried = whole if (len(whole) == 1 if op(node) == "Mul" else whole == inputs) else []
        elif op(node) == "Concat":
            carried = inputs if len(inputs) == len(node.inputs) else []
        elif op(node) in (*_COMMUTING, *_POOLS, "ReduceMean", "ReduceMax"):
            carried = inputs[:1] if inputs[0] is node.inputs[0] else []
        elif op(node) == "Resize":
            carried = [] if attribute(node, "extrapolation_value", 0) else [required(node, 0)]
        else:
            carried = moved_inputs(node)
        return carried if all(self.reads_scaled(node, value) for value in carried) else []

    def carry(self, node: ir.Node, ids: list[Array]) -> list[Array] | None:
        """The channel numbers of the node's outputs, or None if it mixes channels."""
        first, kind = ids[0], op(node)
        before = self.network.shapes.get(name(required(node, 0)), ())
        after = self.network.shapes.get(name(node.outputs[0]), ())
        result: Array | None = None
        if kind in (*_COMMUTING, "Mul", "Add", "Sub"):
            result = self.tie(ids)
        elif kind in _POOLS:
            result = first if _varying(first) in ([], [1]) else None
        elif kind == "Resize":
            result = first if all(before[axis] == after[axis] for axis in _varying(first)) else None
        elif kind == "Transpose":
            result = first.transpose(attribute(node, "perm", None))
        elif kind in RESHAPES and math.prod(before) == math.prod(after) > 0:
            result = _compressed(np.broadcast_to(first, before).reshape(after))
            result = result if _is_static(node.outputs[0], _varying(result)) else None
        elif kind == "Concat":
            result = self.joined(node, ids)
        elif kind == "Split":
            axis = attribute(node, "axis", 0)
            if first.shape[axis] == 1:
                return [first] * len(node.outputs)
            ends = np.cumsum([self.network.shapes[name(value)][axis] for value in node.outputs])
            return np.split(first, ends[:-1], axis) if has_constant_parameters(node) else None
        elif has_constant_parameters(node):
            result = self.selected(node, first, before)
        return None if result is None or result.ndim != len(after) or not result.size else [result]

    def joined(self, node: ir.Node, ids: list[Array]) -> Array | None:
        axis = attribute(node, "axis", 0) % ids[0].ndim
        if any(set(_varying(one)) - {axis} for one in ids):
            return self.tie(ids) if all(one.shape[axis] == 1 for one in ids) else None
        sizes = [self.network.shapes[name(value)][axis] for value in variables(node)]
        whole = [
            one.size == size and (size > 1 or _is_static(value, [axis]))
            for one, size, value in zip(ids, sizes, variables(node), strict=True)
        ]
        return np.concatenate(ids, axis) if all(whole) else None

    def selected(self, node: ir.Node, ids: Array, shape: tuple[int, ...]) -> Array | None:
        """Follows the operators that take constant positions."""
        if op(node) == "Gather":
            axis, indices = attribute(node, "axis", 0), np.asarray(constant(node.inputs[1]))
            return ids.take(indices if ids.shape[axis] > 1 else np.zeros((1,) * indices.ndim, int), axis)
        if op(node) == "Slice":
            starts, ends, axes, steps = (integers(operand(node, slot)) or [] for slot in range(1, 5))
            axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
            for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
                if ids.shape[axis] > 1:
                    ids = ids.take(np.arange(shape[axis])[start:end:step], axis)
            return ids
        if op(node) == "Pad":
            pads, axes = integers(node.inputs[1]) or [], integers(operand(node, 3)) or list(range(ids.ndim))
            for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
                if ids.shape[axis] > 1 and (before or after):
                    if min(before, after) < 0 or attribute(node, "mode", "constant") != "constant":
                        return None
                    edges = [self.new(ids.take([0] * size, axis).shape) for size in (before, after)]
                    ids = np.concatenate([edges[0], ids, edges[1]], axis)
            return ids
        if op(node) in ("ReduceMean", "ReduceMax"):
            axes = integers(operand(node, 1)) or []
            if axes and all(ids.shape[axis] == 1 for axis in axes):
                return ids if attribute(node, "keepdims", 1) else ids.squeeze(tuple(axes))
        return None


def find_families(network: Network, unscaled: set[str]) -> list[Family]:
    """The families that can be scaled. Outputs, and the tensors in `unscaled`, keep their true values."""
    graph, tracer = network.model.graph, _Tracer(network)
    for value in filter(is_float, graph.inputs):
        tracer.start(value, tracer.channel_axis(value, []))
        is_image = tracer.ids[name(value)].size <= _IMAGE_CHANNELS and len(network.shapes[name(value)]) > 2
        (tracer.fixed if is_image else tracer.multiplied).add(name(value))
    for node in graph:
        tracer.visit(node)
    captured = {name(value) for inner in graph.subgraphs() for node in inner for value in variables(node)}
    fixed = {
        tracer.family_of(key) for key in (*tracer.fixed, *unscaled, *captured, *map(name, graph.outputs))
    }
    members: dict[str, list[str]] = {}
    for key in tracer.ids:
        if tracer.family_of(key) not in fixed:
            members.setdefault(tracer.family_of(key), []).append(key)
    roots = np.array([tracer.root(channel) for channel in range(len(tracer.parents))], np.intp)
    origins, families = np.array(tracer.origins), []
    for keys in members.values():
        used = np.unique(np.concatenate([roots[tracer.ids[key].reshape(-1)] for key in keys]))
        channels = {key: np.searchsorted(used, roots[tracer.ids[key]]) for key in keys}
        families.append(Family(channels, origins[used], [key for key in keys if key in tracer.multiplied]))
    return families


def ceiling(network: Network, value: ir.Value) -> float | None:
    """The bound of the Clip from 0 that makes `value`, if that alone reads a plain convolution."""
    clip = producer(value, "Clip")
    source = private_producer(clip.inputs[0], "Conv") if clip and not is_fp32(clip) else None
    layer = network.layers.get(name(source)) if source else None
    if clip is None or layer is None or not layer.is_plain or scalar(operand(clip, 1)) != 0:
        return None
    return scalar(operand(clip, 2))


def find_centrable(network: Network, families: list[Family]) -> list[str]:
    """Tensors whose channels can be shifted too: one layer's bias takes the shift, and the readers' undo it.

    Padding would have to hold the shift as well, so no reader may pad.
    """
    found = []
    for layer in network.layers.values():
        readers = [network.layers.get(name(reader)) for reader in layer.output.consumers()]
        if layer.takes_offsets(reading=False) and all(
            one and one.takes_offsets(reading=True) for one in readers
        ):
            found.append(name(layer.output))
    scalable = {key for family in families for key in family.channels}
    return [key for key in found if key in scalable]


def _varying(ids: Array) -> list[int]:
    return [axis for axis, size in enumerate(ids.shape) if size > 1]


def _compressed(ids: Array) -> Array:
    for axis in range(ids.ndim):
        if (ids == (first := ids.take([0], axis))).all():
            ids = first
    return ids


def _is_static(value: ir.Value, axes: list[int]) -> bool:
    shape = value.shape
    return all(shape is not None and axis < len(shape) and isinstance(shape[axis], int) for axis in axes)
