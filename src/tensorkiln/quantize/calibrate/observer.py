"""Runs the FP32 model on the samples and gathers statistics."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run, compile_model
from tensorkiln.engine.errors import CalibrationError, InputError
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import activations, name
from tensorkiln.quantize.calibrate.probe import Probe, make_probe
from tensorkiln.quantize.calibrate.statistics import Histogram, Moments, Peaks, Statistics
from tensorkiln.quantize.data.samples import Group
from tensorkiln.quantize.layers import WeightedLayer
from tensorkiln.quantize.runner import Runner

_PIXEL_SCALES = (1 / 255, 1.0)


@dataclass(frozen=True)
class Watch:
    """What to gather besides the extremes of every tensor."""

    tensors: list[str] = field(default_factory=list)  # these must be finite
    histograms: bool = False  # of `tensors`
    channels: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # peaks, by this broadcast shape
    layers: list[str] = field(default_factory=list)  # the moments of their inputs
    covariances: bool = False  # of `layers`; else only means
    samples: int = 1  # how many there will be, so that each gives its share of patches


class Observer:
    """Tensors are reduced inside the graph, so they are never all in memory, and need not leave a GPU."""

    def __init__(self, model: ir.Model, watch: Watch, runner: Runner) -> None:
        self._model, self._watch, self._runner = model, watch, runner
        found = (WeightedLayer.of(node) for node in model.graph if name(node) in watch.layers)
        self._layers = [layer for layer in found if isinstance(layer, WeightedLayer)]
        self._tensors = [name(value) for value in activations(model.graph)]
        self._watched = {key: watch.channels.get(key, (1,)) for key in watch.tensors}

    def observe(self, groups: Iterable[Group], count: int, moments: bool = True) -> Statistics:
        """There are about `count` groups."""
        statistics, layers = Statistics(), self._layers if moments else []
        if not count:
            return statistics
        whole = self._watch.tensors if self._watch.histograms else [name(layer.data) for layer in layers]
        probe = make_probe(self._model, self._watched, whole)
        with self._runner.running(probe.model, count) as run:

            def in_a_lane(group: Group) -> tuple[Group, dict[str, Array], dict[str, Histogram]]:
                results = {**group.feeds, **run_group(run, group)}
                counted = self._watch.tensors if self._watch.histograms else ()
                return group, results, {key: _histogram(group.real(results[key])) for key in counted}

            def look(
                group: Group, results: dict[str, Array], histograms: dict[str, Histogram]
            ) -> dict[str, Array]:
                statistics.merge(self._statistics(probe, results, group))
                statistics.merge(Statistics(histograms=histograms))
                arrays = ((layer, group.real(results[name(layer.data)])) for layer in layers)
                return {each.name: self._patches(each, data, group) for each, data in arrays if data.size}

            with contextlib.closing(self._runner.map(in_a_lane, groups)) as seen:
                while wave := [look(*each) for each in itertools.islice(seen, self._runner.lanes)]:
                    self._add_moments(statistics, wave)
        return statistics

    def _statistics(self, probe: Probe, results: Mapping[str, Array], group: Group) -> Statistics:
        statistics = Statistics(samples=len(group.samples))
        for key in self._tensors:
            if key in probe.extremes:
                low, high = (float(results[name(end)]) for end in probe.extremes[key])
                if not low > high:  # it is for an empty tensor
                    statistics.extremes[key] = low, high
            elif digest := probe.by_channel.get(key):
                lows, highs, sums = (
                    results[name(each)] for each in (digest.lows, digest.highs, digest.total)
                )
                if np.isnan(sums).any():
                    self._require_finite(group)
                if size := digest.count(results):
                    ends = group.real(np.concatenate([lows, highs], axis=digest.axis))
                    self._add_tensor(statistics, key, ends, size // len(lows) * len(ends), group)
            elif (array := group.real(results[key])).size:
                self._add_tensor(statistics, key, array, array.size, group)
        return statistics

    def _add_tensor(self, statistics: Statistics, key: str, array: Array, size: int, group: Group) -> None:
        """`array` has the same extremes in each sample and channel as the tensor, which has `size` values."""
        low, high = float(array.min()), float(array.max())
        watched = key in self._watched
        if math.isnan(high) or (watched and math.isinf(high - low)):
            self._require_finite(group)
        statistics.extremes[key] = low, high
        if watched and (peak := max(high, -low)) > 0:
            by_row = array.shape[:1] == (len(group.samples),) and len(array) > 1
            row = int(np.abs(array).reshape(len(array), -1).max(axis=1).argmax()) if by_row else 0
            statistics.records[key] = peak, group.samples[row].digest
        if (channels := self._watch.channels.get(key)) is not None:
            channels = channels if math.prod(channels) > 1 else (1,) * array.ndim
            statistics.peaks[key] = peaks = Peaks.of(array, channels, len(group.samples))
            peaks.values = size // math.prod(channels)
            if key in group.feeds:
                statistics.exact_scales[key] = _exact_scales(array, low, high)

    def _patches(self, layer: WeightedLayer, data: Array, group: Group) -> Array:
        columns = layer.weight.size // layer.weight.shape[layer.weight_axis] * layer.groups
        total = min(max((1 << 23) // columns, 8192), 65536) if self._watch.covariances else 4096
        count = max(total * len(group.samples) // self._watch.samples, 4)
        return layer.patches(data, count, np.random.default_rng(group.seed))

    def _add_moments(self, statistics: Statistics, wave: list[dict[str, Array]]) -> None:
        """Layers go side by side. Each takes its samples in order, so that its sums always round alike."""

        def add(key: str) -> Moments | None:
            moments = statistics.moments.get(key)
            for patches in (each[key] for each in wave if key in each):
                moments = moments or Moments.around(patches, self._watch.covariances)
                moments.add(patches)
            return moments

        keys = list(dict.fromkeys(key for each in wave for key in each))
        statistics.moments.update(zip(keys, filter(None, list(self._runner.map(add, keys))), strict=True))

    def _require_finite(self, group: Group) -> None:
        """Names the first tensor that is not finite, and the sample that made it so."""
        names = self._tensors
        results = {**group.feeds, **compile_model(with_outputs(self._model, names))(group.feeds)}
        if (key := next((key for key in names if not np.isfinite(results[key]).all()), None)) is None:
            return
        array, row = results[key], 0
        if array.shape[:1] == (group.rows,):
            row = int(np.isfinite(array).reshape(group.rows, -1).all(axis=1).argmin())
        what = "NaN" if np.isnan(array).any() else "infinite"
        raise CalibrationError(
            f"{group.samples[row].label} makes tensor {key!r} {what} in the FP32 model.",
            hint="Check the preprocessing and the model's weights, or remove that sample.",
        )


def run_group(run: Run, group: Group) -> Mapping[str, Array]:
    try:
        return run(group.feeds)
    except InputError as error:
        raise CalibrationError(f"{group.samples[0].label}: {error.message}", error.hint) from error


def _histogram(array: Array) -> Histogram:
    """Empty if the values are not all finite, which is reported with their extremes."""
    histogram, peak = Histogram(), float(np.maximum(array.max(initial=0), -array.min(initial=0)))
    if math.isfinite(peak):
        histogram.add(array, peak)
    return histogram


def _exact_scales(array: Array, low: float, high: float) -> frozenset[float]:
    """The scales for which the values are whole numbers from 0 to 255, which INT8 can hold exactly."""
    return frozenset(
        scale
        for scale in _PIXEL_SCALES
        if low >= 0 and high < 255.001 * scale and np.abs(array / scale - np.rint(array / scale)).max() < 1e-3
    )
