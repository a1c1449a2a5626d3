"""Holds an engine to the accuracy budget, ours or the user's, and reports what was measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.errors import AccuracyError, OptionError
from tensorkiln.quantize.accuracy.guard import Guard, Layers, Metric

_METRIC_DROP = 0.01  # of FP32's score, when the user gives a metric and no max_drop


def checked_metric(metric: Callable[[ir.Model], Any]) -> Metric:
    def checked(model: ir.Model) -> float:
        score = metric(model)
        if not hasattr(score, "__float__") or np.prod(getattr(score, "shape", ())) != 1:
            raise OptionError(f"The metric returned a {type(score).__name__}.", hint="Return one number.")
        number = float(score.item() if hasattr(score, "item") else score)
        return -math.inf if math.isnan(number) else number

    return checked


def allowed_drop(guard: Guard, max_drop: float | None) -> float:
    """How far the user's metric may fall below FP32's."""
    if not math.isfinite(guard.baseline):
        raise OptionError("The metric is not finite for the FP32 engine.", hint="Return a finite number.")
    return _METRIC_DROP * abs(guard.baseline) if max_drop is None else max_drop


def enforce(
    guard: Guard,
    max_drop: float | None,
    for_speed: Callable[[Layers], Layers] = frozenset,
    faster_form: Callable[[ir.Model], ir.Model | None] | None = None,
) -> tuple[Layers, dict[str, Any]]:
    """The layers to move up, and the report. The user's budget must be met with some in low precision.

    `for_speed` may add to the layers that accuracy moves. That stands if the budget is still met, and so does
    the `faster_form` of the engine that results.
    """
    report: dict[str, Any] = {"measured": bool(guard.judge or guard.metric)}
    moved: Layers = frozenset()
    if guard.metric is not None:
        baseline, allowed = guard.baseline, allowed_drop(guard, max_drop)
        moved = _by_metric(guard, baseline, allowed, for_speed)
    elif guard.judge is not None:
        guard.refine(faster := for_speed(moved := _by_judge(guard)))
        moved = faster if guard.verdict(faster).within_limits else moved
    elif max_drop is not None:
        raise OptionError("max_drop needs something to measure.", hint="Give calibration data, or a metric.")
    else:
        moved = for_speed(moved)
    if (
        faster_form
        and report["measured"]
        and moved != guard.layers
        and (model := faster_form(guard.model(moved)))
    ):
        guard.adopt(moved, model, baseline - allowed if guard.metric else None)
    if guard.metric is not None:
        report["metric"] = {"fp32": baseline, "engine": guard.score(moved), "max_drop": allowed}
    if guard.judge is not None:
        verdict = guard.verdict(moved)
        snr = min((finding.snr_db for finding in verdict.findings), default=0.0)
        report |= {"task": guard.judge.task, "samples": len(guard.judge.judged), "snr_db": round(snr, 2)}
        report["outputs"] = verdict.report()
    return moved, report


def _by_metric(
    guard: Guard, baseline: float, allowed: float, for_speed: Callable[[Layers], Layers]
) -> Layers:
    def is_good(moved: Layers) -> bool:
        return baseline - guard.score(moved) <= allowed + 1e-12 * abs(baseline)

    moved = guard.meet(is_good)
    if is_good(moved) and _with_low_precision(guard, [moved]):
        return faster if is_good(faster := for_speed(moved)) else moved
    best = max(map(guard.score, _with_low_precision(guard, guard.scores)))
    raise _missed(
        f"the metric reached {best:.6g}, against {baseline:.6g} in FP32 and a max_drop of {allowed:g}"
    )


def _by_judge(guard: Guard) -> Layers:
    moved = guard.meet(lambda layers: guard.verdict(layers).within_limits)
    met = guard.verdict(moved).within_limits
    if guard.max_drop is not None and not (met and _with_low_precision(guard, [moved])):
        tried = map(guard.verdict, _with_low_precision(guard, guard.verdicts))
        raise _missed(f"at best, the {min(tried, key=lambda verdict: verdict.distance).describe()}")
    if not met:
        raise _missed(f"even with every layer in float, the {guard.verdict(moved).describe()}")
    moved = guard.approach(moved)
    guard.refine(moved)
    return moved


def _with_low_precision(guard: Guard, choices: Iterable[Layers]) -> list[Layers]:
    """Leaves out the choice that moves every layer."""
    return [moved for moved in choices if not moved or moved != guard.layers]


def _missed(reached: str) -> AccuracyError:
    return AccuracyError(
        f"The accuracy budget cannot be met: {reached}.",
        hint="Raise max_drop, calibrate on data more like the real inputs, or build in a higher precision.",
    )
