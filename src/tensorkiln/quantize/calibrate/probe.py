"""The graph that calibration runs: the FP32 model, which also reduces each tensor to its extremes."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.branches import behind_gates
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import activations, name, rank, static_shape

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
class Probe:
    """A tensor that is in neither table is an input or an output."""

    model: ir.Model
    extremes: dict[str, list[ir.Value]]  # the minimum and the maximum of the whole tensor
    by_channel: dict[str, Digest]


def make_probe(model: ir.Model, channels: Mapping[str, tuple[int, ...]], whole: Collection[str]) -> Probe:
    """Little leaves a run but the tensors in `whole`. Each of `channels` broadcasts against its tensor."""
    probe = Probe(with_outputs(model, whole), {}, {})
    graph, takes_axes = probe.model.graph, model.opset_imports.get("", 0) >= _AXES_AS_INPUTS
    gated = behind_gates(graph)  # where a branch is not taken, its tensors may have any rank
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
    tidy(probe.model)
    return probe


def _reduced_axes(value: ir.Value, channels: tuple[int, ...]) -> list[int]:
    """All but the samples' and the channels'."""
    count = rank(value) or 0
    return [axis for axis in range(1, count) if math.prod(channels) == 1 or channels[axis] == 1]
