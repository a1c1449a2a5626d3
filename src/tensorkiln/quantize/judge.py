"""Measures an engine against the FP32 model, without labels, in the terms of the model's task."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.quantize.nodes import with_outputs
from tensorkiln.quantize.observe import run_group
from tensorkiln.quantize.options import Compile, Run
from tensorkiln.quantize.parts import Part, find_parts, guess_task, judged_tensors
from tensorkiln.quantize.samples import Sample, Samples

_MOST_VALUES = 1 << 20  # of one tensor in one run; a larger one is thinned
_TOP_SCORES = 16  # in each sample
_BEST_DB = 200.0


@dataclass(frozen=True)
class Budget:
    """The guard spends a little speed to bring a measure under `aim`, and any amount to keep it under `limit`."""

    measure: str
    aim: float
    limit: float


_NOISE = Budget("relative error", 0.1, 0.2)
_BACKSTOP = Budget("relative error", 0.3, 0.4)  # beside a better measure, which flat outputs could fool
_BUDGETS = {
    "values": _NOISE,
    "scores": Budget("score error", 0.04, 0.25),
    "classes": Budget("class drift", 0.005, 0.015),
    "labels": Budget("labels changed", 0.015, 0.03),
    "image": Budget("image error", 0.005, 0.02),
}


@dataclass(frozen=True)
class Finding:
    part: str
    budget: Budget
    value: float
    snr_db: float
    noise: float  # grows with the variance of the error, and is 1 at the aim


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]

    @property
    def noise(self) -> float:
        """Roughly the sum of what each rounded layer adds, so it serves to rank choices."""
        return sum(finding.noise for finding in self.findings)

    @property
    def on_aim(self) -> bool:
        return all(finding.value <= finding.budget.aim for finding in self.findings)

    @property
    def within_limits(self) -> bool:
        return all(finding.value <= finding.budget.limit for finding in self.findings)

    def describe(self) -> str:
        worst = max(self.findings, key=lambda finding: finding.value / max(finding.budget.limit, 1e-30))
        return (
            f"{worst.budget.measure} of {worst.part!r} is {worst.value:.3g}, against {worst.budget.limit:.3g}"
        )

    def report(self) -> list[dict[str, Any]]:
        return [
            {
                "output": finding.part,
                "measure": finding.budget.measure,
                "value": float(f"{min(finding.value, 1e30):.4g}"),
                "limit": finding.budget.limit,
                "snr_db": round(finding.snr_db, 2),
            }
            for finding in self.findings
        ]


class Judge:
    """Keeps FP32's results on the held-out samples. `max_drop` replaces the budget of each part's own measure."""

    def __init__(
        self,
        model: ir.Model,
        compile_graph: Compile,
        samples: Samples,
        held_out: Sequence[Sample],
        task: str | None = None,
        max_drop: float | None = None,
    ) -> None:
        self._compile, self._samples, self._max_drop = compile_graph, samples, max_drop
        self.held_out = held_out
        self.tensors = judged_tensors(model.graph)
        feeds = next(samples.groups(held_out)).feeds
        run = compile_graph(with_outputs(model, self.tensors))
        first = run(feeds)
        self.task = task or guess_task(model.graph, feeds, {key: first[key] for key in self.tensors})
        self._truth = list(self._results(run, len(held_out)))
        self.parts = find_parts(model.graph, self.task, feeds, self._truth)

    def measure(self, model: ir.Model, samples: int | None = None) -> Verdict:
        """Judges a portable graph on the first `samples` of the held-out samples, or on all."""
        run = self._compile(with_outputs(model, self.tensors))
        tallies = [_Tally(part) for part in self.parts]
        for results, truth in zip(
            self._results(run, samples or len(self.held_out)), self._truth, strict=False
        ):
            for tally in tallies:
                tally.add(truth[tally.part.tensor], results[tally.part.tensor])
        return Verdict([finding for tally in tallies for finding in tally.findings(self._max_drop)])

    def _results(self, run: Run, samples: int) -> Iterator[Mapping[str, Array]]:
        for group in self._samples.groups(self.held_out):
            if samples <= 0:
                return
            results = run_group(run, group)
            samples -= len(group.samples)
            yield {key: _thinned(group.real(results[key])) for key in self.tensors}


def snr_db(signal: float, noise: float) -> float:
    """From sums of squares, kept within ±200 so that it is always a number."""
    if noise == 0:
        return _BEST_DB
    ratio = signal / noise
    return min(max(10 * math.log10(ratio), -_BEST_DB), _BEST_DB) if ratio > 0 else -_BEST_DB


def _thinned(array: Array) -> Array:
    """A fixed random choice along the longest axis: even steps would meet only one phase of a pixel shuffle."""
    if array.size <= _MOST_VALUES:
        return array
    axis = int(np.argmax(array.shape))
    size = array.shape[axis]
    kept = np.random.default_rng(0).choice(size, max(size * _MOST_VALUES // array.size, 1), replace=False)
    return array.take(np.sort(kept), axis)


class _Tally:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.signal = self.error = self.peak = self.worst = 0.0
        self.own, self.own_count, self.count = 0.0, 0, 0

    def add(self, truth: Array, result: Array) -> None:
        if truth.shape != result.shape:
            result = np.zeros_like(truth)
        truth, result = (self.part.of(array).astype(np.float64) for array in (truth, result))
        finite = np.isfinite(truth)
        truth, result = np.where(finite, truth, 0), np.nan_to_num(np.where(finite, result, 0), nan=1e30)
        if not truth.size:
            return
        difference = np.clip(result - truth, -1e30, 1e30)
        self.signal += float(np.square(truth).sum())
        self.error += float(np.square(difference).sum())
        self.count += truth.size
        self.peak = max(self.peak, float(np.abs(truth).max()))
        self.worst = max(self.worst, float(np.abs(difference).max()))
        if self.part.kind in _OWN_MEASURES:
            terms = _OWN_MEASURES[self.part.kind](truth, truth + difference, self.part.axis)
            self.own += float(terms.sum())
            self.own_count += terms.size

    def findings(self, max_drop: float | None) -> Iterator[Finding]:
        kind, own = self.part.kind, self.own / max(self.own_count, 1)
        relative = math.sqrt(self.error / self.signal) if self.signal else self.worst
        value = steady = {
            "values": relative,
            "scores": 3 * math.sqrt(own) / 4,
            "image": math.sqrt(self.error / max(self.count, 1)) / (self.peak or 1),
        }.get(kind, own)
        if kind == "scores":
            value = max(value, self.worst)
        budget, snr = _BUDGETS[kind], snr_db(self.signal, self.error)
        noise = (relative / _BACKSTOP.aim) ** 2 + (steady / budget.aim) ** (1 if kind == "classes" else 2)
        if max_drop is not None:
            budget = Budget(budget.measure, max_drop, max_drop)
        yield Finding(self.part.label, budget, value, snr, noise)
        if kind == "classes" and max_drop is None:
            yield Finding(self.part.label, _BACKSTOP, relative, snr, 0.0)


def _class_drift(truth: Array, result: Array, axis: int) -> Array:
    """The squared Hellinger distance between the class probabilities. Like a loss of top-1, it is second order."""
    given = truth.min() >= 0 and np.allclose(truth.sum(axis), 1, atol=1e-2)

    def roots(array: Array) -> Array:
        chances = np.maximum(array, 1e-300) if given else np.exp(array - array.max(axis, keepdims=True))
        return np.asarray(np.sqrt(chances / chances.sum(axis, keepdims=True)))

    return np.asarray(np.square(roots(truth) - roots(result)).sum(axis) / 2)


def _labels_changed(truth: Array, result: Array, axis: int) -> Array:
    if truth.shape[axis] > 1:
        return np.asarray(truth.argmax(axis) != result.argmax(axis))
    threshold = 0.5 if truth.min() >= 0 and truth.max() <= 1 else 0.0
    return np.asarray((truth > threshold) != (result > threshold))


def _logit_errors(truth: Array, result: Array, axis: int) -> Array:
    """Squared errors in the logits of the highest scores. A quarter of one is its effect on a score near 0.5,
    so they tell how a confident score would fare even when the samples hold none."""
    count = min(_TOP_SCORES * (len(truth) if truth.ndim else 1), truth.size)
    contested = np.minimum(truth, 1 - truth).reshape(-1)
    top = np.argpartition(contested, -count)[-count:]
    before, after = (np.clip(array.reshape(-1)[top], 1e-4, 1 - 1e-4) for array in (truth, result))
    return np.asarray(np.square(np.log(before / (1 - before)) - np.log(after / (1 - after))))


_OWN_MEASURES: dict[str, Callable[[Array, Array, int], Array]] = {
    "classes": _class_drift,
    "labels": _labels_changed,
    "scores": _logit_errors,
}
