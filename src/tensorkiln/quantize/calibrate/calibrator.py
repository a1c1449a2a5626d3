"""Post-training quantization: from data, a cache or given ranges to activation ranges and INT8 weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tensorkiln.engine.errors import CalibrationError
from tensorkiln.engine.progress import Progress, warn
from tensorkiln.graph.branches import behind_gates
from tensorkiln.graph.quant_params import FP8_HEADROOM
from tensorkiln.graph.query import name
from tensorkiln.options import BuildOptions, Range
from tensorkiln.quantize.accuracy.judge import Judge
from tensorkiln.quantize.accuracy.metrics import Verdict
from tensorkiln.quantize.accuracy.output_parts import judged_tensors
from tensorkiln.quantize.calibrate import cache
from tensorkiln.quantize.calibrate.cache_formats import Table, format_cache, parse_table
from tensorkiln.quantize.calibrate.distributed import observing
from tensorkiln.quantize.calibrate.methods import choose_ranges
from tensorkiln.quantize.calibrate.observer import Watch
from tensorkiln.quantize.calibrate.statistics import Statistics
from tensorkiln.quantize.data.augmentation import zoomed_crops, zoomed_crops_per_sample
from tensorkiln.quantize.data.samples import Group, Sample, Samples, set_aside
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.optimize.channel_tracing import Family, find_families
from tensorkiln.quantize.optimize.equalization import Equalizer, recipes_for
from tensorkiln.quantize.optimize.gptq import LayerInputs, QuantizedWeights, quantize_weights
from tensorkiln.quantize.optimize.token_scales import normed_tensors, uneven_tensors
from tensorkiln.quantize.qdq.emit import emit
from tensorkiln.quantize.qdq.placement import place
from tensorkiln.quantize.qdq.scales import Quantization, Storage
from tensorkiln.quantize.runner import Runner

T = TypeVar("T")

_MOST_FOR_MOMENTS = 256  # samples. The patches are a fixed number, so more would each give only a few
_RECIPE_WORK, _FEWEST_FOR_RECIPES = 3e11, 16  # in measuring one recipe, and the samples that it still gets
_MOST_FOR_TOKENS, _WORTH_TOKENS = 8, 0.85  # samples, and the share of the noise that may remain


@dataclass(frozen=True)
class Calibration:
    """`ranges` and `extremes` are of the source model's values, whatever factors the plan has."""

    plan: Quantization
    ranges: dict[str, Range]
    extremes: dict[str, Range]
    report: dict[str, Any]
    unranged: dict[str, str] = field(default_factory=dict)  # layers whose data has no range, and why


@dataclass(frozen=True)
class Calibrator:
    network: Network
    options: BuildOptions
    table: Table | None
    runner: Runner

    def from_table(self) -> Calibration:
        """With no data: the ranges are those given, and each weight goes to its nearest integer."""
        graph = self.network.model.graph
        given = self._table_ranges(strict=True) | cache.match(graph, self.options.ranges)
        ranges = cache.complete(graph, given)
        unranged = {key: data for key, data in self._needed().items() if data not in ranges}
        for tensor in dict.fromkeys(unranged.values()):
            warn(
                f"Missing scale and zero-point for tensor {tensor}, so the layers that read it stay in float."
            )
        if unranged and len(unranged) == len(self._needed()):
            raise CalibrationError(
                "No layer's input has a usable range, so nothing can be quantized.",
                hint="Give calibration data, or ranges for the tensors that the layers read.",
            )
        reasons = {key: f"tensor {tensor!r} has no usable range" for key, tensor in unranged.items()}
        report = {"source": "cache" if self.table else "ranges", **self._coverage(given)}
        return Calibration(self._plan(Storage(ranges), {}), given, ranges, report, reasons)

    def from_data(self, samples: Samples) -> tuple[Calibration, Judge]:
        network, method, graph = self.network, self.options.method, self.network.model.graph
        cached = self._table_ranges(strict=False)
        given = cache.match(graph, self.options.ranges)
        placement = place(network, frozenset(network.candidates))
        equalizes = method == "auto" and not network.dtype.is_float  # FP8's error does not depend on a scale
        families = find_families(network, {*given, *judged_tensors(graph)}) if equalizes else []
        fitted, held = self._observe(samples, list(placement.readers), families)
        inputs = self._by_layer(lambda key: LayerInputs.of(fitted.moments.pop(key)), list(fitted.moments))
        everything = Statistics(
            extremes=dict(fitted.extremes), histograms=fitted.histograms, records=fitted.records
        )
        everything.merge(Statistics(extremes=held.extremes, histograms=held.histograms, records=held.records))
        records = [digest for _, digest in everything.records.values()]
        judge = Judge.choosing(
            network.model, samples, self.runner, records, self.options.task, self.options.head
        )
        ranges = dict.fromkeys(placement.readers, (0.0, 0.0)) | choose_ranges(everything, method) | given
        report: dict[str, Any] = {"source": "data", "samples": len(samples.all)}
        stale = self._replaces_data(cached, ranges)
        if stale:
            ranges = ranges | cached | given
            report |= {"source": "cache", **self._coverage(cached)}
        if method != "auto" and self.options.cache is not None:
            # The engine is then what its cache says, so that a build from the cache alone gives the same one.
            content = format_cache(ranges, method, map(name, graph.inputs))
            written = parse_table(content, "the new cache").ranges
            storage = Storage(ranges | cache.complete(graph, written | given))
            plan = self._plan(storage, {})
        elif method != "auto" or stale:
            plan = self._plan(Storage(ranges | cache.complete(graph, ranges)), inputs)
        elif not equalizes:
            roomy = {key: (FP8_HEADROOM * low, FP8_HEADROOM * high) for key, (low, high) in ranges.items()}
            plan = self._plan(Storage(roomy | given), inputs)
        else:
            equalizer = Equalizer(network, placement, families, inputs)
            recipes = recipes_for(judge.task, len(samples.all))

            def plan_from(recipe: str) -> Quantization:
                storage = equalizer.tune(fitted, recipes[recipe])
                unscaled = {key: span for key, span in ranges.items() if key not in storage.factors}
                return self._plan(
                    dataclasses.replace(storage, ranges=unscaled | storage.ranges | given), inputs
                )

            some = None if network.is_large else max(int(_RECIPE_WORK // network.work), _FEWEST_FOR_RECIPES)

            def measure(plan: Quantization) -> Verdict:
                return judge.measure(
                    emit(network, plan, placement.layers, {}), judge.first_runs(some) if some else None
                )

            report["recipe"], verdict = self._best_recipe(list(recipes), lambda key: measure(plan_from(key)))
            fitted.merge(Statistics(held.samples, peaks=held.peaks, exact_scales=held.exact_scales))
            plan = plan_from(report["recipe"])
            if verdict is None or not verdict.against(self.options.max_drop).on_aim:
                groups = samples.groups(judge.judged[:_MOST_FOR_TOKENS])
                plan = self._with_token_scales(plan, normed_tensors(network, given), groups, measure)
            report["scaled_by_token"] = sorted(plan.storage.by_token)
        report["always_zero"] = [key for key in placement.readers if everything.extremes.get(key) == (0, 0)]
        # A tensor that was empty in every sample, such as a decoder's first cache, has no known range.
        unseen = [
            key
            for key in placement.readers
            if not any(key in known for known in (everything.extremes, cached, given))
        ]
        ranges, stored = (
            {key: span for key, span in spans.items() if key not in unseen}
            for spans in (ranges, plan.storage.ranges)
        )
        plan = dataclasses.replace(plan, storage=dataclasses.replace(plan.storage, ranges=stored))
        unranged = {
            key: f"tensor {data!r} was empty in every sample"
            for key, data in self._needed().items()
            if data in unseen
        }
        for reason in dict.fromkeys(unranged.values()):
            warn(f"Some layers stay in float, since {reason}. Calibrate on samples that fill it too.")
        return Calibration(plan, ranges, everything.extremes, report, unranged), judge

    def _best_recipe(
        self, recipes: list[str], measure: Callable[[str], Verdict]
    ) -> tuple[str, Verdict | None]:
        """The one of least noise. For a large network, the first that is well within the aims will do."""
        verdicts: dict[str, Verdict] = {}
        for done, recipe in enumerate(recipes if len(recipes) > 1 else ()):
            self.options.progress("Choosing ranges", done, len(recipes))
            verdicts[recipe] = verdict = measure(recipe)
            if self.network.is_large and verdict.is_ample:
                return recipe, verdict
        return min(verdicts.items(), key=lambda item: item[1].noise, default=(recipes[0], None))

    def _with_token_scales(
        self,
        plan: Quantization,
        tensors: list[str],
        groups: Iterator[Group],
        measure: Callable[[Quantization], Verdict],
    ) -> Quantization:
        """They cost a little time, so they stay only if they take away a good part of the error."""
        if not tensors:
            return plan
        uneven = uneven_tensors(self.network, plan.storage, tensors, list(groups), self.runner)
        tried = dataclasses.replace(plan, storage=dataclasses.replace(plan.storage, by_token=uneven))
        return tried if uneven and measure(tried).noise < _WORTH_TOKENS * measure(plan).noise else plan

    def _observe(
        self, samples: Samples, tensors: list[str], families: list[Family]
    ) -> tuple[Statistics, Statistics]:
        """Statistics of the fitted samples, and of the held-out ones, which weights are never fitted to."""
        network, auto = self.network, self.options.method == "auto"
        fitted, held = set_aside(samples.all)
        held = [] if held == fitted else held
        ranked = sorted(fitted, key=lambda sample: sample.digest)
        sampled, rest = sorted(ranked[:_MOST_FOR_MOMENTS]), sorted(ranked[_MOST_FOR_MOMENTS:])
        shapes = {key: ids.shape for family in families for key, ids in family.channels.items()}
        watch = Watch(
            tensors=tensors,
            histograms=self.options.method not in ("auto", "minmax"),
            channels={key: shapes.get(key, (1,)) for key in tensors} if auto else {},
            layers=[key for key in network.candidates if _is_ungrouped_or_conv(network, key)],
            covariances=auto,
            samples=len(sampled),
            rows=next(samples.groups(sampled)).rows,
        )
        crops = zoomed_crops_per_sample(len(samples.all), network.work) if auto else 0
        runs = samples.runs(samples.all) * (1 + crops)
        with observing(network.model, watch, self.options.workers, self.runner, runs) as observer:

            def observe(some: list[Sample], done: int, moments: bool) -> Statistics:
                return observer.observe(
                    counted(samples, some, self.options.progress, done), samples.runs(some), moments
                )

            first = observe(sampled, 0, moments=True)
            first.merge(observe(rest, len(sampled), moments=False))
            second = observe(held, len(fitted), moments=False)
            for statistics, some in ((first, fitted), (second, held)):
                seen = observer.observe(
                    zoomed_crops(samples.groups(some), crops), samples.runs(some) * crops, moments=False
                )
                statistics.merge(Statistics(peaks=seen.peaks))
        return first, second

    def _plan(self, storage: Storage, inputs: Mapping[str, LayerInputs]) -> Quantization:
        def rounded(key: str) -> QuantizedWeights:
            layer = self.network.layers[key]
            factors = storage.factors.get(name(layer.data), np.ones(1, np.float32))
            offsets = storage.offsets.get(name(layer.data), np.zeros(1, np.float32))
            return quantize_weights(layer, factors, offsets, inputs.get(key), self.network.dtype)

        return Quantization(storage, self._by_layer(rounded, self.network.candidates))

    def _by_layer(self, function: Callable[[str], T], keys: list[str]) -> dict[str, T]:
        runner = self.runner if self.network.is_large else dataclasses.replace(self.runner, lanes=1)
        return dict(zip(keys, runner.map(function, keys), strict=True))

    def _needed(self) -> dict[str, str]:
        return {key: name(self.network.layers[key].data) for key in self.network.candidates}

    def _table_ranges(self, strict: bool) -> dict[str, Range]:
        """Refuses a cache that lacks tensors; with data to fill the gaps, only one that lacks most."""
        if (table := self.table) is None or self.options.cache is None:
            return {}
        graph = self.network.model.graph
        optional = {name(node) for node in behind_gates(graph)}  # the data may never have taken a branch
        needed = list(dict.fromkeys(data for key, data in self._needed().items() if key not in optional))
        listed = cache.match(
            graph, table.ranges | dict.fromkeys(table.unusable, (-1.0, 1.0)) | dict(self.options.ranges)
        )
        known = cache.complete(graph, listed)
        missing = [tensor for tensor in needed if tensor not in known]
        if not listed or len(missing) > (0 if strict else len(needed) // 2):
            raise CalibrationError(
                f"{cache.describe(self.options.cache)} lacks {len(missing)} of the {len(needed)} tensors "
                f"that {self.network.dtype.label.upper()} needs: {_some(missing)}. "
                f"It has {_some([*table.ranges, *table.unusable])}.",
                hint="It seems to be of another model. Remove it and build with calibration data, or name "
                "the layers that read those tensors in keep_float.",
            )
        return cache.match(graph, table.ranges)

    def _replaces_data(self, cached: Mapping[str, Range], measured: Mapping[str, Range]) -> bool:
        """Whether the cache differs from the data and is to be believed. Any difference draws a warning."""
        if self.table is None or self.options.cache is None:
            return False
        where, method = cache.describe(self.options.cache), self.options.method
        if method != "auto" and self.table.method not in (
            None,
            "minmax" if method == "minmax" else "entropy",
        ):
            warn(
                f"{where} was made by {self.table.method}, not {method}, so it is neither used nor replaced."
            )
            return False
        sizes = {
            key: (_magnitude(cached[key]), _magnitude(measured[key])) for key in cached if key in measured
        }
        differing = [key for key, (old, new) in sizes.items() if abs(old - new) > 1e-3 * new and new > 1e-30]
        if differing:
            old, new = sizes[differing[0]]
            warn(
                f"{where} is used in place of the data's own ranges, from which {len(differing)} of its "
                f"{len(sizes)} differ: {differing[0]!r} reaches {old:.4g} in the cache and {new:.4g} in "
                "the data. Remove the cache to calibrate anew."
            )
        return bool(differing)

    def _coverage(self, matched: Mapping[str, Range]) -> dict[str, Any]:
        needed, known = set(self._needed().values()), cache.complete(self.network.model.graph, matched)
        entries = (
            len(self.table.ranges) + len(self.table.unusable) if self.table else len(self.options.ranges)
        )
        found = len(needed & known.keys())
        return {
            "coverage": {"entries": entries, "matched": len(matched), "needed": len(needed), "found": found}
        }


def counted(samples: Samples, some: Sequence[Sample], progress: Progress, done: int) -> Iterator[Group]:
    for group in samples.groups(some):
        yield group
        done += len(group.samples)
        progress("Calibrating", done, len(samples.all))


def _is_ungrouped_or_conv(network: Network, key: str) -> bool:
    layer = network.layers[key]
    return layer.node.attributes.get_int("group", 1) == layer.groups


def _magnitude(pair: Range) -> float:
    return max(-pair[0], pair[1])


def _some(names: Sequence[str]) -> str:
    return ", ".join(repr(one[:80]) for one in names[:3]) + (", ..." if len(names) > 3 else "")
