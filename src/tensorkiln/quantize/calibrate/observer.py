"""Runs the FP32 model on the samples and gathers statistics."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run, compile_model
from tensorkiln.engine.errors import CalibrationError, InputError
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import activations, name, static_shape
from tensorkiln.quantize.calibrate.patches import Windows, as_patches, take
from tensorkiln.quantize.calibrate.probe import Probe, make_probe
from tensorkiln.quantize.calibrate.statistics import Histogram, Moments, Peaks, Statistics
from tensorkiln.quantize.data.samples import Group, Sample
from tensorkiln.quantize.layers import WeightedLayer
from tensorkiln.quantize.runner import Runner

_PENDING_RUNS, _PENDING_BYTES = 64, 64 << 20  # whose results wait to be taken in together
_PROBE_WORK = 3  # times the network's own, since it reads each tensor again for every reduction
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
    rows: int = 1  # of a run, where the model's batch is fixed


class _Ends(NamedTuple):
    """A tensor's minima and maxima in one run, as [sample, channel]. One row may stand for all samples."""

    lows: Array
    highs: Array
    size: int


@dataclass
class _Seen:
    """What is kept of one run."""

    samples: Sequence[Sample]
    extremes: Array  # [tensor, end], of those that the probe reduces as a whole
    statistics: Statistics
    ends: dict[str, _Ends] = field(default_factory=dict)
    patches: dict[str, Array] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for a in (*self.patches.values(), *(ends.lows for ends in self.ends.values())))


@contextlib.contextmanager
def observing_here(model: ir.Model, watch: Watch, runner: Runner, runs: int) -> Iterator[Observer]:
    """An observer for about `runs` groups in all."""
    found = (WeightedLayer.of(node) for node in model.graph if name(node) in watch.layers)
    layers = [layer for layer in found if isinstance(layer, WeightedLayer)]
    probe = make_probe(
        model,
        {key: watch.channels.get(key, (1,)) for key in watch.tensors},
        watch.tensors if watch.histograms else [],
        [(layer, _patch_count(layer, watch, watch.rows)) for layer in layers],
    )
    probing = dataclasses.replace(runner, work=_PROBE_WORK * runner.work)
    with probing.running(probe.model, runs) as run:
        yield Observer(model, watch, {layer.name: layer for layer in layers}, probe, run, runner)


class Observer:
    """Tensors are reduced inside the graph, so they are never all in memory, and need not leave a GPU.

    A run leaves hundreds of small arrays. Those of many runs are taken in at once, or else Python would limit
    the rate. How many does not depend on the lanes, so sums always round alike.
    """

    def __init__(
        self,
        model: ir.Model,
        watch: Watch,
        layers: Mapping[str, WeightedLayer],
        probe: Probe,
        run: Run,
        runner: Runner,
    ) -> None:
        self._model, self._watch, self._layers = model, watch, layers
        self._probe, self._run, self._runner = probe, run, runner
        self._tensors = [name(value) for value in activations(model.graph)]
        self._watched = frozenset(watch.tensors)
        self._extremes = [name(end) for ends in probe.extremes.values() for end in ends]
        self._sums = [name(digest.total) for digest in probe.by_channel.values()]

    def observe(self, groups: Iterable[Group], count: int, moments: bool = True) -> Statistics:
        """There are about `count` groups."""
        statistics, pending, nbytes = Statistics(), [], 0
        if not count:
            return statistics
        cases = ((group, self._draw(group) if moments else None) for group in groups)
        with contextlib.closing(self._runner.map(lambda case: self._look(*case), cases)) as runs:
            for seen in runs:
                statistics.merge(seen.statistics)
                pending.append(dataclasses.replace(seen, statistics=Statistics()))
                if (nbytes := nbytes + seen.nbytes) >= _PENDING_BYTES or len(pending) == _PENDING_RUNS:
                    self._take_in(statistics, pending)
                    pending, nbytes = [], 0
        if pending:
            self._take_in(statistics, pending)
        return statistics

    def _draw(self, group: Group) -> list[Array]:
        """The index for each of the probe's draws. It leaves out the rows that only fill the batch."""
        real, indices = len(group.samples), []
        for windows, count in self._probe.draws:
            rows = windows.rows * real // group.rows if windows.rows % group.rows == 0 else windows.rows
            share = max(count * real // group.rows, 1)
            indices.append(dataclasses.replace(windows, rows=rows).draw(share, group.seed))
        return indices

    def _look(self, group: Group, indices: list[Array] | None) -> _Seen:
        """Runs in a lane. Without `indices` it keeps no patches."""
        draws = self._probe.draws.values()
        feeds = {name(draw.index): np.zeros(static_shape(draw.index) or (), np.int64) for draw in draws}
        for feed, index in zip(feeds.values(), indices or (), strict=False):
            feed[:, : index.shape[1]] = np.maximum(index, 0)
        results = {**group.feeds, **run_group(lambda given: self._run({**given, **feeds}), group)}
        extremes = np.array([results[key] for key in self._extremes], np.float64).reshape(-1, 2)
        seen = _Seen(group.samples, extremes, Statistics(samples=len(group.samples)))
        if self._sums and not np.isfinite(np.concatenate([results[key] for key in self._sums], None)).all():
            self._require_finite(group)
        for key in self._tensors:
            if key not in self._probe.extremes and (ends := self._ends(key, results, group)):
                seen.ends[key] = ends
                if key in group.feeds and key in self._watch.channels:
                    seen.statistics.exact_scales[key] = _exact_scales(group.real(results[key]), ends)
        for key in self._watch.tensors if self._watch.histograms else ():
            seen.statistics.histograms[key] = _histogram(group.real(results[key]))
        if indices is not None:
            seen.patches = self._patches(results, group, indices)
        return seen

    def _ends(self, key: str, results: Mapping[str, Array], group: Group) -> _Ends | None:
        """None for an empty tensor."""
        channels, rows = self._watch.channels.get(key, (1,)), len(group.samples)
        if digest := self._probe.by_channel.get(key):
            if not (size := digest.count(results)):
                return None
            lows, highs = results[name(digest.lows)], results[name(digest.highs)]
            size = size // len(lows) * len(group.real(lows))
            return _Ends(*_by_sample(group.real(lows), group.real(highs), channels, rows), size)
        if not (array := group.real(results[key])).size:
            return None
        ends = _Ends(*_by_sample(array, array, channels, rows), array.size)
        low, high = float(ends.lows.min()), float(ends.highs.max())
        if math.isnan(high) or (key in self._watched and math.isinf(high - low)):
            self._require_finite(group)
        return ends

    def _patches(self, results: Mapping[str, Array], group: Group, indices: list[Array]) -> dict[str, Array]:
        patches = {
            key: as_patches(self._layers[key], results[name(taken)], index)
            for draw, index in zip(self._probe.draws.values(), indices, strict=True)
            for key, taken in draw.taken.items()
        }
        drawn: dict[tuple[Windows, int], Array] = {}
        for key, layer in self._layers.items():
            if key not in patches and (data := group.real(results[name(layer.data)])).size:
                kind = Windows.of(layer, data.shape), _patch_count(layer, self._watch, len(group.samples))
                if kind not in drawn:
                    drawn[kind] = kind[0].draw(kind[1], group.seed)
                patches[key] = as_patches(layer, take(layer, data, drawn[kind]), drawn[kind])
        return patches

    def _take_in(self, statistics: Statistics, runs: list[_Seen]) -> None:
        extremes = np.stack([seen.extremes for seen in runs])
        lows, highs = np.fmin.reduce(extremes[..., 0]).tolist(), np.fmax.reduce(extremes[..., 1]).tolist()
        whole = dict(zip(self._probe.extremes, zip(lows, highs, strict=True), strict=True))
        found = Statistics()
        for key in self._tensors:
            if key in whole and not whole[key][0] > whole[key][1]:  # it is for an empty tensor
                found.extremes[key] = whole[key]
            elif having := [seen for seen in runs if key in seen.ends]:
                self._add_tensor(found, key, having)
        statistics.merge(found)

        def add(key: str) -> Moments:
            patches = np.concatenate([seen.patches[key] for seen in runs if key in seen.patches], axis=2)
            moments = statistics.moments.get(key) or Moments.around(patches, self._watch.covariances)
            moments.add(patches)
            return moments

        keys = [key for key in self._layers if any(key in seen.patches for seen in runs)]
        statistics.moments.update(zip(keys, list(self._runner.map(add, keys)), strict=True))

    def _add_tensor(self, statistics: Statistics, key: str, runs: list[_Seen]) -> None:
        ends = [seen.ends[key] for seen in runs]
        lows, highs = (
            np.concatenate([each.lows for each in ends]),
            np.concatenate([each.highs for each in ends]),
        )
        statistics.extremes[key] = float(lows.min()), float(highs.max())
        if key in self._watched:
            owners = [one.digest for seen in runs for one in seen.samples[: len(seen.ends[key].lows)]]
            peaks = np.maximum(highs, -lows).max(axis=1).tolist()
            if (record := max(zip(peaks, owners, strict=True)))[0] > 0:
                statistics.records[key] = record
        if key in self._watch.channels:
            statistics.peaks[key] = Peaks.of(lows, highs, sum(each.size for each in ends) // lows.shape[1])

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


def _patch_count(layer: WeightedLayer, watch: Watch, samples: int) -> int:
    """The share of some samples in the layer's patches."""
    columns = layer.weight.size // layer.weight.shape[layer.weight_axis] * layer.groups
    total = min(max((1 << 23) // columns, 8192), 65536) if watch.covariances else 4096
    return max(total * samples // watch.samples, 4)


def _by_sample(lows: Array, highs: Array, channels: tuple[int, ...], rows: int) -> tuple[Array, Array]:
    """The minima and the maxima as [sample, channel]. `channels` broadcasts against the arrays."""
    count = math.prod(channels)
    channels = channels if count > 1 else (1,) * lows.ndim
    by_row = rows > 1 and lows.shape[:1] == (rows,) and channels[0] == 1
    if lows.size > count * (rows if by_row else 1):
        axes = tuple(axis for axis, size in enumerate(channels) if size == 1 and (axis or not by_row))
        lows, highs = lows.min(axes), highs.max(axes)
    return lows.reshape(-1, count), highs.reshape(-1, count)


def _exact_scales(array: Array, ends: _Ends) -> frozenset[float]:
    """The scales for which the values are whole numbers from 0 to 255, which INT8 can hold exactly."""
    low, high = ends.lows.min(), ends.highs.max()
    return frozenset(
        scale
        for scale in _PIXEL_SCALES
        if low >= 0 and high < 255.001 * scale and np.abs(array / scale - np.rint(array / scale)).max() < 1e-3
    )
