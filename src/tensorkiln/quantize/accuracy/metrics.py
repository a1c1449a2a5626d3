"""The measures of an engine's error against the FP32 model, in the terms of its task, and their budgets."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.quantize.accuracy.output_parts import Part

_TOP_SCORES = 48  # in each sample
_BEST_DB = 200.0
_CONFIDENT = 0.9
_TIE = 2**-10  # the relative step of FP16
_AMPLE = 0.5  # of an aim


@dataclass(frozen=True)
class Budget:
    """The guard spends some speed to bring a measure under `aim`, and any to keep it under `limit`."""

    measure: str
    aim: float
    limit: float


_BACKSTOP = Budget("relative error", 0.3, 0.4)  # beside a better measure, which flat outputs could fool
_CONFIDENCE = Budget("confidence lost", 0.04, 0.04)
_PEAK = Budget("peak lost", 0.15, 0.15)  # a rare high value, such as the logit of the one object in sight
_DETECTIONS = Budget("AP50 lost", 0.02, 0.15)
_TIED_DETECTIONS = Budget("AP50 lost", 1.0, 1.0)
_REPORTED_SCORES = Budget("score error", 1.0, 1.0)  # where AP50 is measured
_TYPICAL_SCORES = Budget("typical score error", 0.5, 0.5)
# Those that max_drop does not set.
_NEVER_THE_USERS = (_BACKSTOP, _CONFIDENCE, _PEAK, _DETECTIONS, _TIED_DETECTIONS, _TYPICAL_SCORES)
_BUDGETS = {
    "values": Budget("relative error", 0.05, 0.1),
    "boxes": Budget("relative error", 0.1, 0.2),
    "scores": Budget("score error", 0.025, 0.35),
    "classes": Budget("class drift", 0.005, 0.015),
    "labels": Budget("labels changed", 0.015, 0.025),
    "image": Budget("image error", 0.005, 0.02),
    "directions": Budget("cosine distance", 0.002, 0.005),
}


@dataclass(frozen=True)
class Finding:
    part: str
    budget: Budget
    value: float
    snr_db: float
    noise: float  # grows with the variance of the error, and is 1 at the aim
    typical: float = 0.0  # the value, but for a single large error


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding]
    runs: Sequence[Verdict] = ()  # of each run of samples by itself

    @property
    def noise(self) -> float:
        """Roughly the sum of what each quantized layer adds, so it serves to rank choices."""
        return sum(finding.noise for finding in self.findings)

    @property
    def on_aim(self) -> bool:
        return all(finding.value <= finding.budget.aim for finding in self.findings)

    @property
    def distance(self) -> float:
        """The worst measure, as a multiple of its aim."""
        return max((finding.value / max(finding.budget.aim, 1e-30) for finding in self.findings), default=0.0)

    @property
    def is_ample(self) -> bool:
        """Whether every measure is so far inside its aim that costly refinements are not worth their time."""
        return self.distance <= _AMPLE

    @property
    def within_limits(self) -> bool:
        return all(finding.value <= finding.budget.limit for finding in self.findings)

    @property
    def is_coarse(self) -> bool:
        """Whether it rests on AP50, which moves in steps that are much like chance."""
        return any(finding.budget == _DETECTIONS for finding in self.findings)

    @property
    def has_ap50_to_spare(self) -> bool:
        return any(f.budget == _DETECTIONS and f.value <= _AMPLE * f.budget.aim for f in self.findings)

    @property
    def loses_rare_values(self) -> bool:
        """Such a loss may show in just one of the samples."""
        return any(f.budget in (_CONFIDENCE, _PEAK) and f.value > f.budget.limit for f in self.findings)

    @property
    def runs_by_loss(self) -> list[int]:
        """The numbers of the runs, from the one that loses most of such values."""
        losses = [sum(f.noise for f in run.findings if f.budget in (_CONFIDENCE, _PEAK)) for run in self.runs]
        return sorted(range(len(losses)), key=lambda number: -losses[number])

    def with_ap50(self, ap50: float, objects: int) -> Verdict:
        """Adds the detections' measure. Most scores and boxes are of none, so theirs become backstops.

        That bounds the scores' typical error. The largest grows with the number of samples, and is often that
        of a class in a cell with no object.
        If scores and boxes meet their own aims, only ties can have changed a detection, and that is no loss.
        Among objects so few that one is more than the aim, AP50 cannot show it met, so both keep theirs.
        """
        snr = min((finding.snr_db for finding in self.findings), default=_BEST_DB)
        lost = Finding("detections", _TIED_DETECTIONS if self.on_aim else _DETECTIONS, 1 - ap50, snr, 0.0)
        scores, boxes = _REPORTED_SCORES, dataclasses.replace(_BUDGETS["boxes"], aim=_BUDGETS["boxes"].limit)
        if objects * _DETECTIONS.aim < 1:
            scores, boxes = dataclasses.replace(scores, aim=_BUDGETS["scores"].aim), _BUDGETS["boxes"]
        findings = []
        for finding in self.findings:
            if finding.budget == _BUDGETS["scores"]:
                findings.append(dataclasses.replace(finding, budget=scores))
                findings.append(Finding(finding.part, _TYPICAL_SCORES, finding.typical, finding.snr_db, 0.0))
            elif finding.budget == _BUDGETS["boxes"]:
                findings.append(dataclasses.replace(finding, budget=boxes))
            else:
                findings.append(finding)
        return Verdict([*findings, lost], self.runs)

    def against(self, max_drop: float | None) -> Verdict:
        """With the user's budget, if there is one, in place of ours for each part's own measure."""
        if max_drop is None:
            return self
        own = (f for f in self.findings if f.budget not in _NEVER_THE_USERS)
        return Verdict(
            [dataclasses.replace(f, budget=Budget(f.budget.measure, max_drop, max_drop)) for f in own],
            self.runs,
        )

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


@dataclass
class ErrorSums:
    """Sums of squares of FP32's values and of an engine's errors. What is not finite in FP32 counts as 0."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0

    @property
    def snr_db(self) -> float:
        """Kept within ±200, so that it is always a number."""
        if self.noise == 0:
            return _BEST_DB
        ratio = self.signal / self.noise
        return min(max(10 * math.log10(ratio), -_BEST_DB), _BEST_DB) if ratio > 0 else -_BEST_DB

    def add(self, truth: Array, result: Array) -> tuple[Array, Array]:
        """Returns the values and the errors that were counted."""
        finite = np.isfinite(truth)
        truth, result = (np.where(finite, array, 0).astype(np.float64) for array in (truth, result))
        difference = np.clip(np.nan_to_num(result, nan=1e30) - truth, -1e30, 1e30)
        self.signal += float(np.square(truth).sum())
        self.noise += float(np.square(difference).sum())
        self.largest = max(self.largest, float(np.abs(difference).max(initial=0)))
        return truth, difference


class Tally:
    """Gathers the errors of one part over the samples."""

    def __init__(self, part: Part) -> None:
        self.part = part
        self.sums, self.peak = ErrorSums(), 0.0
        self.own, self.own_count, self.count = 0.0, 0, 0
        self.lost, self.confident = 0.0, 0
        self.top, self.bottom = (-math.inf, 0.0), math.inf  # the highest value with its error, and the lowest

    def add(self, truth: Array, result: Array) -> None:
        if truth.shape != result.shape:
            result = np.zeros_like(truth)
        truth, difference = self.sums.add(self.part.of(truth), self.part.of(result))
        if not truth.size:
            return
        self.count += truth.size
        self.peak = max(self.peak, float(np.abs(truth).max()))
        self.top = max(self.top, (float(truth.max()), float(difference.flat[truth.argmax()])))
        self.bottom = min(self.bottom, float(truth.min()))
        if self.part.chances:
            self.lost -= float(difference[truth > _CONFIDENT].sum())
            self.confident += int((truth > _CONFIDENT).sum())
        if self.part.kind in _OWN_MEASURES:
            terms = _OWN_MEASURES[self.part.kind](truth, truth + difference, self.part.axis)
            self.own += float(terms.sum())
            self.own_count += terms.size

    def merge(self, other: Tally) -> None:
        """Takes in the errors of other samples."""
        mine, theirs = self.sums, other.sums
        largest = max(mine.largest, theirs.largest)
        self.sums = ErrorSums(mine.signal + theirs.signal, mine.noise + theirs.noise, largest)
        self.peak, self.top = max(self.peak, other.peak), max(self.top, other.top)
        self.bottom = min(self.bottom, other.bottom)
        for total in ("own", "own_count", "count", "lost", "confident"):
            setattr(self, total, getattr(self, total) + getattr(other, total))

    def findings(self) -> Iterator[Finding]:
        kind, sums, own = self.part.kind, self.sums, self.own / max(self.own_count, 1)
        relative = math.sqrt(sums.noise / sums.signal) if sums.signal else sums.largest
        value = steady = {
            "values": relative,
            "boxes": relative,
            "scores": 3 * math.sqrt(own) / 4,
            "image": math.sqrt(sums.noise / max(self.count, 1)) / (self.peak or 1),
        }.get(kind, own)
        if kind == "scores":
            value = max(value, sums.largest)
        budget, snr = _BUDGETS[kind], sums.snr_db
        noise = (relative / _BACKSTOP.aim) ** 2 + (steady / budget.aim) ** (1 if kind in _SQUARED else 2)
        yield Finding(self.part.label, budget, value, snr, noise, steady)
        if kind in _SQUARED:
            yield Finding(self.part.label, _BACKSTOP, relative, snr, 0.0)
        if not self.part.chances and self.top[0] - self.bottom > _TIE * self.peak:
            lost = max(0.0, -self.top[1] / (self.top[0] - self.bottom))
            yield Finding(self.part.label, _PEAK, lost, snr, (lost / _PEAK.aim) ** 4)
        if self.confident:
            lost = max(self.lost / self.confident, 0.0)
            yield Finding(self.part.label, _CONFIDENCE, lost, snr, (lost / _CONFIDENCE.aim) ** 4)


def _class_drift(truth: Array, result: Array, axis: int) -> Array:
    """The squared Hellinger distance of the class probabilities: second order, like a loss of top-1."""
    given = truth.min() >= 0 and np.allclose(truth.sum(axis), 1, atol=1e-2)

    def roots(array: Array) -> Array:
        chances = np.maximum(array, 1e-300) if given else np.exp(array - array.max(axis, keepdims=True))
        return np.asarray(np.sqrt(chances / chances.sum(axis, keepdims=True)))

    return np.asarray(np.square(roots(truth) - roots(result)).sum(axis) / 2)


def _labels_changed(truth: Array, result: Array, axis: int) -> Array:
    """Where FP32's best classes tie, as on a border filled with one value, any of them is right."""
    if truth.shape[axis] > 1:
        best, chosen = truth.max(axis), np.take_along_axis(truth, result.argmax(axis, keepdims=True), axis)
        return np.asarray(best - chosen.squeeze(axis) > _TIE * np.abs(best))
    threshold = 0.5 if truth.min() >= 0 and truth.max() <= 1 else 0.0
    return np.asarray((truth > threshold) != (result > threshold))


def _cosine_distance(truth: Array, result: Array, axis: int) -> Array:
    """Half the squared distance of the unit vectors, which is 1 − cosine, and 0 where both are zero."""
    before, after = (
        x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-300) for x in (truth, result)
    )
    return np.asarray(np.square(before - after).sum(axis) / 2)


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
    "directions": _cosine_distance,
}
_SQUARED = ("classes", "directions")  # measures that grow with the square of the error, and ignore its scale
