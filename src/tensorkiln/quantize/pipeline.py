"""The steps from a clean model to a portable graph in the precision that was asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.errors import AccuracyError, CalibrationError, OptionError
from tensorkiln.engine.progress import KilnWarning, Progress, silent
from tensorkiln.quantize import cache
from tensorkiln.quantize.calibrate import Calibrator, counted
from tensorkiln.quantize.drift import correct_drift
from tensorkiln.quantize.emit import emit
from tensorkiln.quantize.guard import Guard, Layers
from tensorkiln.quantize.half import use_half
from tensorkiln.quantize.judge import Judge, choose_judged
from tensorkiln.quantize.network import Network, pin_layers, survey
from tensorkiln.quantize.nodes import name
from tensorkiln.quantize.observe import Observer, Watch
from tensorkiln.quantize.options import Evaluator, PrecisionOptions, PrecisionResult, Range
from tensorkiln.quantize.prequantized import is_quantized, restate
from tensorkiln.quantize.samples import Samples
from tensorkiln.quantize.tables import format_cache

_FEW_SAMPLES = 10
_METRIC_DROP = 0.01  # of FP32's score, when the user gives a metric and no max_drop
# The share of the work that may be in float for the sake of an aim. Scores need more than most.
_ALLOWANCES = {"detection": (0.24, 0.49)}
_USUAL_ALLOWANCE = (0.095,)
_MOVED = "the accuracy guard moved it to float"


def apply_precision(
    model: ir.Model, options: PrecisionOptions, evaluate: Evaluator, progress: Progress = silent
) -> PrecisionResult:
    """Leaves `model` unchanged."""
    model = model.clone()
    pin_layers(model, options.keep_float)
    cache.require_tensors(model.graph, options.ranges)
    quantized = is_quantized(model)
    has_ranges = options.calibration is not None or options.cache is not None or bool(options.ranges)
    precision = options.precision or ("int8" if has_ranges or quantized else "fp32")
    with contextlib.closing(Samples(model, options.shapes, options.read_picture)) as samples:
        if options.calibration is not None:
            samples.read(options.calibration, progress)
        job = _Job(model, options, evaluate, progress, samples)
        result = job.int8() if precision == "int8" and not quantized else job.as_given(precision, quantized)
        return dataclasses.replace(
            result,
            samples=[group.feeds for group in itertools.islice(samples.groups(samples.all), 2)],
            used_pictures=any(sample.picture for sample in samples.all),
        )


@dataclasses.dataclass(frozen=True)
class _Job:
    model: ir.Model
    options: PrecisionOptions
    evaluate: Evaluator
    progress: Progress
    samples: Samples

    def as_given(self, precision: str, quantized: bool) -> PrecisionResult:
        """FP32, FP16, and models with their own scales: there is nothing to choose, only to measure."""
        options, model = self.options, self.model.clone()
        if quantized:
            restate(model)
        if quantized and (options.calibration is not None or options.cache is not None or options.ranges):
            _warn("The model is quantized already and keeps its own scales. Data only serves to measure it.")
        if precision == "fp32":
            return PrecisionResult(model, precision, {"accuracy": {"measured": False}, "calibration": None})
        extremes: dict[str, Range] = {}
        network, judge = self._survey(), None
        if self.samples.all:
            groups = counted(self.samples, self.samples.all, self.progress, 0)
            extremes = Observer(self.model, Watch(), self.evaluate.compile).observe(groups).extremes
            judged = choose_judged(self.samples.all, network.work, ())
            judge = Judge(self.model, self.evaluate.compile, self.samples, judged, options.task)
        use_half(model, extremes)
        guard = self._guard(network, frozenset(), lambda _: model, judge, corrects=False)
        accuracy = self._enforce(guard)[1]
        calibration = self._ranges_report(extremes, extremes) | {"source": "data"} if extremes else None
        return PrecisionResult(model, precision, {"accuracy": accuracy, "calibration": calibration})

    def int8(self) -> PrecisionResult:
        options, samples = self.options, self.samples
        table = cache.read_table(options.cache)
        if not samples.all and table is None and not options.ranges:
            absent = (
                f" {cache.describe(options.cache)} is absent or empty." if options.cache is not None else ""
            )
            raise CalibrationError(
                f"INT8 needs calibration data, a calibration cache or a model with Q/DQ nodes.{absent}",
                hint="Give sample inputs with calibration= (--calib), or build in fp16, which needs none.",
            )
        network = self._survey()
        calibrator = Calibrator(network, options, table, self.evaluate.compile, self.progress)
        if 0 < len(samples.all) < _FEW_SAMPLES:
            count = f"{len(samples.all)} sample{'s' * (len(samples.all) > 1)}"
            _warn(f"Calibrating on only {count}. Other inputs may be clipped; a hundred or more is best.")
        calibration, judge = calibrator.from_data(samples) if samples.all else (calibrator.from_table(), None)
        layers = frozenset(network.candidates).difference(calibration.unranged)

        def make(integers: Layers) -> ir.Model:
            reasons = (
                network.stays_float | calibration.unranged | dict.fromkeys(sorted(layers - integers), _MOVED)
            )
            model = emit(network, calibration.plan, integers, reasons)
            use_half(model, calibration.extremes)
            return model

        guard = self._guard(network, layers, make, judge, corrects=options.method == "auto")
        moved, accuracy = self._enforce(guard)
        accuracy["moved_to_float"] = [key for key in network.layers if key in moved]
        if moved == layers:
            why = "none met the accuracy budget" if layers else "the model has none that can"
            _warn(f"No layer runs in INT8: {why}. The engine's layers are in float.")
        report = {"method": options.method if judge else table and table.method, **calibration.report}
        report |= self._ranges_report(calibration.ranges, calibration.extremes)
        new_cache = None
        if judge and table is None and options.cache is not None and not isinstance(options.cache, bytes):
            new_cache = Path(options.cache).expanduser(), format_cache(report["ranges"], options.method)
        report_ = {"accuracy": accuracy, "calibration": report}
        return PrecisionResult(guard.model(moved), "int8", report_, new_cache=new_cache)

    def _survey(self) -> Network:
        first = next(self.samples.groups(self.samples.all), None)
        return survey(self.model, self.evaluate.compile, first.feeds if first else None)

    def _guard(
        self,
        network: Network,
        layers: Layers,
        make: Callable[[Layers], ir.Model],
        judge: Judge | None,
        corrects: bool,
    ) -> Guard:
        def polish(model: ir.Model, integers: Layers) -> ir.Model | None:
            if not corrects:
                return None
            return correct_drift(network, model, integers, self.samples, self.evaluate.compile, self.progress)

        metric = self._metric()
        max_drop = None if metric else self.options.max_drop
        return Guard(network, layers, make, polish, judge, metric, max_drop, self.progress)

    def _metric(self) -> Callable[[ir.Model], float] | None:
        metric = self.evaluate.metric

        def checked(model: ir.Model) -> float:
            assert metric is not None
            score: Any = metric(model)
            if isinstance(score, str) or not hasattr(score, "__float__") or np.size(score) != 1:
                raise OptionError(f"The metric returned a {type(score).__name__}.", hint="Return one number.")
            number = float(score.item() if hasattr(score, "item") else score)
            return -math.inf if math.isnan(number) else number

        return None if metric is None else checked

    def _enforce(self, guard: Guard) -> tuple[Layers, dict[str, Any]]:
        """The layers to move to float, and the report. A budget that the user set must be met with some in INT8."""
        max_drop, judge = self.options.max_drop, guard.judge
        report: dict[str, Any] = {"measured": bool(judge or guard.metric)}
        moved: Layers = frozenset()
        if guard.metric is not None:
            baseline = guard.metric(self.model)
            if not math.isfinite(baseline):
                raise OptionError(f"The metric gives {baseline} for FP32.", hint="Return a finite number.")
            allowed = _METRIC_DROP * abs(baseline) if max_drop is None else max_drop

            def is_good(layers: Layers) -> bool:
                return baseline - guard.score(layers) <= allowed + 1e-12 * abs(baseline)

            moved = guard.meet(is_good)
            if not is_good(moved) or (moved and moved == guard.layers):
                best = max(
                    guard.score(layers) for layers in guard.scores if not layers or layers != guard.layers
                )
                raise _missed(
                    f"the metric reached {best:.6g}, against {baseline:.6g} in FP32 and a max_drop of {allowed:.6g}"
                )
            report["metric"] = {"fp32": baseline, "engine": guard.score(moved), "max_drop": allowed}
        elif judge is not None:
            moved = guard.meet(lambda layers: guard.verdict(layers).within_limits)
            met = guard.verdict(moved).within_limits
            if max_drop is not None and (not met or (moved and moved == guard.layers)):
                tried = (
                    guard.verdict(layers) for layers in guard.verdicts if not layers or layers != guard.layers
                )
                raise _missed(f"at best, the {min(tried, key=lambda verdict: verdict.noise).describe()}")
            if not met:
                raise _missed(f"even in float, the {guard.verdict(moved).describe()}")
            moved = guard.approach(moved, _ALLOWANCES.get(judge.task, _USUAL_ALLOWANCE))
            guard.refine(moved)
        elif max_drop is not None:
            raise OptionError(
                "max_drop needs something to measure.", hint="Give calibration data, or a metric."
            )
        if judge is not None:
            verdict = guard.verdict(moved)
            snr = min((finding.snr_db for finding in verdict.findings), default=0.0)
            report |= {"task": judge.task, "samples": len(judge.judged), "snr_db": round(snr, 2)}
            report["outputs"] = verdict.report()
        return moved, report

    def _ranges_report(self, ranges: Mapping[str, Range], extremes: Mapping[str, Range]) -> dict[str, Any]:
        graph = self.model.graph
        finite = {key: pair for key, pair in ranges.items() if math.isfinite(pair[1] - pair[0])}
        return {
            "inputs": {
                name(value): list(extremes[name(value)]) for value in graph.inputs if name(value) in extremes
            },
            "ranges": {key: list(pair) for key, pair in cache.source_names(graph, finite).items()},
        }


def _missed(reached: str) -> AccuracyError:
    return AccuracyError(
        f"The accuracy budget cannot be met: {reached}.",
        hint="Raise max_drop, calibrate on data more like the real inputs, or build in a higher precision.",
    )


def _warn(message: str) -> None:
    warnings.warn(message, KilnWarning, stacklevel=3)
