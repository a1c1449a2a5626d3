"""The graph that calibration runs: the FP32 model, which also reduces tensors to extremes and patches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder, make_input, tidy
from tensorkiln.graph.branches import behind_gates
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import activations, name, rank, required, static_shape
from tensorkiln.quantize.calibrate.patches import Windows, gather
from tensorkiln.quantize.layers import WeightedLayer

_AXES_AS_INPUTS = 18  # the opset from which reductions take them so
_ENDS = ("ReduceMin", "ReduceMax")


@dataclass(frozen=True)
class Digest:
    """Where a run's results have a tensor's minima and maxima, by sample and channel, and its size."""

    lows: ir.Value
    highs: ir.Value
    total: ir.Value  # shows a NaN, which the CPU's maxima may lose
    size: ir.Value | int
    axis: int  # one of those that were reduced

    def count(self, results: Mapping[str, Array]) -> int:
        return self.size if isinstance(self.size, int) else int(results[name(self.size)])


@dataclass(frozen=True)
class Draw:
    """Patches that the graph gathers, for all the layers whose windows are the same."""

    index: ir.Value  # an input, as `Windows.draw` gives it
    taken: dict[str, ir.Value]  # by layer


@dataclass(frozen=True)
class Probe:
    """Whatever these tables lack of the tensors and the layers' data is an input or an output."""

    model: ir.Model
    extremes: dict[str, list[ir.Value]]  # the minimum and the maximum of the whole tensor
    by_channel: dict[str, Digest]
    draws: dict[tuple[Windows, int], Draw]  # by the windows, and the patches that are asked of them


def make_probe(
    model: ir.Model,
    channels: Mapping[str, tuple[int, ...]],
    whole: Sequence[str],
    layers: Sequence[tuple[WeightedLayer, int]],
) -> Probe:
    """Little leaves a run but the tensors in `whole`. Each of `channels` broadcasts against its tensor.

    Each of `layers` comes with the most patches that a run gives. Where they lie must be known before the
    run, so data of a dynamic shape leaves it whole.
    """
    inside = behind_gates(model.graph)
    fixed = {
        layer.name: shape
        for layer, _ in layers
        if (shape := static_shape(layer.data)) and all(shape) and layer.node not in inside
    }
    whole = [*whole, *(name(layer.data) for layer, _ in layers if layer.name not in fixed)]
    probe = Probe(with_outputs(model, whole), {}, {}, {})
    graph, takes_axes = probe.model.graph, model.opset_imports.get("", 0) >= _AXES_AS_INPUTS
    gated = behind_gates(graph)  # where a branch is not taken, its tensors may have any rank
    nodes = {name(node): node for node in graph}
    for value in list(activations(graph)):
        key, producer = name(value), value.producer()
        if producer is None or (value.is_graph_output() and key not in channels):
            continue
        b = Builder.after(producer, key)
        if key not in channels:
            probe.extremes[key] = [b(kind, value, keepdims=0) for kind in _ENDS]
            graph.outputs.extend(probe.extremes[key])
        elif takes_axes and producer not in gated and (axes := _reduced_axes(value, channels[key])):
            size = b("Size", value) if (shape := static_shape(value)) is None else math.prod(shape)
            lows, highs, sums = (b(kind, value, axes) for kind in (*_ENDS, "ReduceSum"))
            probe.by_channel[key] = Digest(lows, highs, sums, size, axes[0])
            graph.outputs.extend(each for each in (lows, highs, sums, size) if isinstance(each, ir.Value))
        elif not value.is_graph_output():
            graph.outputs.append(value)
    for layer, count in layers:
        if shape := fixed.get(layer.name):
            _add_draw(probe, layer, nodes[layer.name], shape, count)
    tidy(probe.model)
    return probe


def _add_draw(probe: Probe, layer: WeightedLayer, node: ir.Node, shape: Sequence[int], count: int) -> None:
    graph, windows = probe.model.graph, Windows.of(layer, shape)
    if (windows, count) not in probe.draws:
        sizes = layer.taps, min(count, math.prod(windows.extents))
        graph.inputs.append(index := make_input("tensorkiln/patches", sizes, ir.DataType.INT64))
        probe.draws[windows, count] = Draw(index, {})
    draw, b = probe.draws[windows, count], Builder.before(node)
    draw.taken[layer.name] = gather(b, layer, required(node, 0), shape[layer.channel_axis], draw.index)
    graph.outputs.append(draw.taken[layer.name])


def _reduced_axes(value: ir.Value, channels: tuple[int, ...]) -> list[int]:
    """All but the samples' and the channels'."""
    count = rank(value) or 0
    return [axis for axis in range(1, count) if math.prod(channels) == 1 or channels[axis] == 1]
