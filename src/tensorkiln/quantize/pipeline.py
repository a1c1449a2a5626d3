"""The steps from a clean model to a portable graph in the precision that was asked for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorkiln.backends.cpu import compile_model
from tensorkiln.engine.atomic import require_writable
from tensorkiln.engine.dtypes import PRECISIONS, QUANTIZED_PRECISIONS, DType
from tensorkiln.engine.errors import BuildError, CalibrationError, InputError, ModelError
from tensorkiln.engine.progress import warn
from tensorkiln.graph.branches import behind_gates, close_branches, open_branches
from tensorkiln.graph.precision import half_type
from tensorkiln.graph.query import name
from tensorkiln.options import BuildOptions, Range
from tensorkiln.quantize.accuracy.budget import allowed_drop, checked_metric, enforce
from tensorkiln.quantize.accuracy.guard import Guard, Layers, Metric
from tensorkiln.quantize.accuracy.judge import Judge
from tensorkiln.quantize.accuracy.replay import make_replay
from tensorkiln.quantize.background_tuning import BackgroundTuner, Tuned
from tensorkiln.quantize.calibrate import cache
from tensorkiln.quantize.calibrate.cache_formats import format_cache
from tensorkiln.quantize.calibrate.calibrator import Calibrator, counted
from tensorkiln.quantize.calibrate.observer import Watch, observing_here, run_group
from tensorkiln.quantize.data.samples import Samples, set_aside
from tensorkiln.quantize.data.sources import Feeds
from tensorkiln.quantize.fp16 import Rounding, roundings, use_half
from tensorkiln.quantize.network import UNREACHED, Network, pin_layers, survey
from tensorkiln.quantize.optimize.bias_correction import correct_biases
from tensorkiln.quantize.qdq.attention import score_products, with_fp8_scores
from tensorkiln.quantize.qdq.emit import emit
from tensorkiln.quantize.qdq.prequantized import is_quantized, own_precision, protect_dynamic_scales, restate
from tensorkiln.quantize.runner import Runner
from tensorkiln.quantize.speed_check import SpeedCheck, checks_speed
from tensorkiln.runtime.cuda import Device
from tensorkiln.vision.preprocess import Preprocess

_FEW_SAMPLES = 10
_HALF_SHARE = 0.5  # of an aim: what the FP16 tensors of an INT8 engine may take
_FP16_SCORES = "FP8 queries and keys need data, and ample room in the accuracy budget"
_MOVED = "the accuracy guard moved it to float"
_SLOWER = "this GPU runs it faster in FP16"


@dataclasses.dataclass(frozen=True)
class PrecisionResult:
    """The portable graph, and the `accuracy` and `calibration` parts of the engine's report."""

    model: ir.Model
    precision: str
    report: dict[str, Any]
    sample: Feeds | None = None  # a real input, for checking the engine
    used_images: bool = False
    new_cache: tuple[Path, bytes] | None = None  # to write once the build has succeeded


def apply_precision(
    source: ir.Model, model: ir.Model, options: BuildOptions, metric: Metric | None, gpu: Device | None
) -> PrecisionResult:
    """`model` is `source` after cleaning. Both are left unchanged."""
    model = model.clone()
    pin_layers(model, options.keep_float)
    quantized = is_quantized(model)
    precision = _choose_precision(options, own_precision(model) if quantized else None)
    if precision != "fp32" or quantized:
        open_branches(model)
    cache.require_tensors(model.graph, options.ranges)
    calibrates = precision in QUANTIZED_PRECISIONS and not quantized
    with contextlib.ExitStack() as stack:
        samples = Samples(model, options.shapes, options.preprocess or Preprocess())
        stack.callback(samples.close)
        tuner = speed = None
        if calibrates and gpu and options.tune and options.tune_seconds is None:
            stack.callback((tuner := BackgroundTuner(options, gpu)).close)
            if checks_speed(options, samples.inputs):
                speed = SpeedCheck(model, precision, samples.inputs, tuner)
        if options.calibration is not None:
            samples.read(options.calibration, options.progress)
            samples.fit_to(lambda feeds: compile_model(model)(feeds))
        job = _Job(
            model,
            options,
            checked_metric(metric) if metric else None,
            samples,
            Runner(gpu=gpu, shapes=options.shapes),
            tuner,
            speed,
        )
        with _owning_failures(source, samples):
            result = job.calibrated(precision) if calibrates else job.as_given(precision, quantized)
        if tuner:
            tuner.wait()
        used_images = any(sample.image for sample in samples.all)
        return dataclasses.replace(result, sample=samples.first_feeds(), used_images=used_images)


def _choose_precision(options: BuildOptions, own: str | None) -> str:
    """`own` is that of a model which is quantized already."""
    if own and options.precision in QUANTIZED_PRECISIONS and options.precision != own:
        warn(f"The model keeps its own quantization, so the engine is {own}, and not {options.precision}.")
        return own
    has_ranges = options.calibration is not None or options.cache is not None or bool(options.ranges)
    return options.precision or own or ("int8" if has_ranges else "fp32")


@contextlib.contextmanager
def _owning_failures(source: ir.Model, samples: Samples) -> Iterator[None]:
    """When a graph that we derived fails to run, the data is blamed only if the source fails on it too."""
    try:
        yield
    except (CalibrationError, InputError, ModelError) as error:
        failure = error.__cause__ if isinstance(error, CalibrationError) else error
        in_metric = hasattr(error, "__notes__")
        if not isinstance(failure, InputError | ModelError) or in_metric or not samples.all:
            raise
        run = compile_model(source, integers=False)
        for group in samples.groups(samples.all):
            run_group(run, group)
        cause = failure.message.partition(": ")[2] or failure.message
        raise BuildError(
            f"The source model runs on every sample, but a graph that was derived from it does not: {cause}",
            hint="This is a fault of tensorkiln's, not of your data. Please report it, with the traceback "
            "that TENSORKILN_DEBUG=1 prints. A fixed --shape or another --method may avoid it.",
        ) from error


@dataclasses.dataclass(frozen=True)
class _Job:
    model: ir.Model
    options: BuildOptions
    metric: Metric | None
    samples: Samples
    runner: Runner
    tuner: BackgroundTuner | None
    speed: SpeedCheck | None

    def as_given(self, precision: str, quantized: bool) -> PrecisionResult:
        """FP32, FP16, BF16, and models with their own scales: there are no ranges to choose."""
        options, model = self.options, self.model.clone()
        if quantized:
            restate(model)
        if precision == "int8":
            protect_dynamic_scales(model)
        if quantized and (options.calibration is not None or options.cache is not None or options.ranges):
            warn("The model is quantized already and keeps its own scales. Data only serves to measure it.")
        elif options.cache is not None:
            warn(f"{cache.describe(options.cache)} is neither read nor written: it is for INT8 and FP8.")
        if precision == "fp32":
            return PrecisionResult(
                close_branches(model), precision, {"accuracy": {"measured": False}, "calibration": None}
            )
        extremes: dict[str, Range] = {}
        network, judge = survey(self.model, self.samples.first_feeds()), None
        if self.samples.all:
            groups = counted(self.samples, self.samples.all, self.options.progress, 0)
            runner, runs = self.runner.sized_for(network), self.samples.runs(self.samples.all)
            with observing_here(self.model, Watch(), runner, runs) as observer:
                extremes = observer.observe(groups, runs).extremes
            # FP16 is held to the scores' own aim.
            head = options.head if precision in QUANTIZED_PRECISIONS else None
            judge = Judge.choosing(self.model, self.samples, runner, (), options.task, head)
        guard, places = self._half_guard(network, model, extremes, judge, half := half_type(precision))
        moved, accuracy = enforce(guard, options.max_drop)
        if accuracy["measured"]:
            accuracy["kept_in_fp32"] = _nodes_of(place for key, place in places.items() if key in moved)
        if moved and moved == guard.layers:
            warn(
                f"Nothing runs in {half.label.upper()}: no layer met the accuracy budget, so all are in FP32."
            )
        calibration = self._ranges_report(extremes, extremes) | {"source": "data"} if extremes else None
        return PrecisionResult(
            guard.model(moved), precision, {"accuracy": accuracy, "calibration": calibration}
        )

    def calibrated(self, precision: str) -> PrecisionResult:
        """INT8 and FP8."""
        options, samples, label = self.options, self.samples, precision.upper()
        table = cache.read_table(options.cache)
        if not samples.all and table is None and not options.ranges:
            lacking = (
                f" {cache.describe(options.cache)} is absent or empty." if options.cache is not None else ""
            )
            raise CalibrationError(
                f"{label} needs calibration data, a calibration cache or a model with Q/DQ nodes.{lacking}",
                hint="Give sample inputs with calibration= (--calib), or build in fp16, which needs none.",
            )
        cache_path = None
        if table is None and samples.all and isinstance(options.cache, str | os.PathLike):
            require_writable(cache_path := Path(options.cache).expanduser())
        fitted = samples.groups(set_aside(samples.all)[0]) if samples.all else None
        network = survey(self.model, samples.first_feeds(), fitted, PRECISIONS[precision])
        if missed := [key for key, reason in network.stays_float.items() if reason == UNREACHED]:
            warn(
                f"Calibration never takes the branch of an If that holds {missed[0]!r}, so {len(missed)} "
                "layer(s) stay in float. Add samples that take it, if that branch matters."
            )
        calibrator = Calibrator(network, options, table, self.runner.sized_for(network))
        if 0 < len(samples.all) < _FEW_SAMPLES:
            count = f"{len(samples.all)} sample{'s' * (len(samples.all) > 1)}"
            warn(f"Calibrating on only {count}. Other inputs may be clipped; a hundred or more is best.")
        calibration, judge = calibrator.from_data(samples) if samples.all else (calibrator.from_table(), None)
        layers = frozenset(network.candidates).difference(calibration.unranged)

        scores = [name(node) for node in score_products(self.model.graph) if precision == "fp8"]

        def make(integers: Layers) -> ir.Model:
            reasons = dict.fromkeys(sorted(layers - integers), _MOVED) | dict.fromkeys(
                slower - integers, _SLOWER
            )
            reasons |= network.stays_float | calibration.unranged | dict.fromkeys(scores, _FP16_SCORES)
            return use_half(emit(network, calibration.plan, integers, reasons), calibration.extremes, undone)

        def tune(moved: Layers) -> Future[Tuned]:
            assert self.tuner is not None
            if moved not in tuned:
                tuned[moved] = self.tuner.submit(guard.model(moved), precision)
            return tuned[moved]

        def for_speed(moved: Layers) -> Layers:
            units = [unit for unit in guard.units if not unit <= moved]
            if self.speed and units:
                slower.update(self.speed.slower_layers(units, lambda more: tune(moved | more)))
            return moved | slower

        tuned: dict[Layers, Future[Tuned]] = {}
        undone: list[Rounding] = []
        slower: set[str] = set()
        guard = self._guard(network, precision, network.by_input(layers), make, judge)
        if not behind_gates(self.model.graph):  # a branch has to be put back whole, with no If added to it
            replay = functools.partial(make_replay, network, calibration.plan, guard.units)
            guard = dataclasses.replace(guard, replay=replay)

        def within(share: float, measuring: Guard, moved: Layers) -> bool:
            if judge:
                return measuring.verdict(moved).distance <= share
            return share * allowed_drop(guard, options.max_drop) >= guard.baseline - measuring.score(moved)

        if (judge or self.metric) and self.tuner:
            tune(frozenset())  # beside the guard, which will change few of its kernels
        if (judge or self.metric) and not within(1, guard, frozenset()):
            # Moving layers to float cannot mend what FP16 itself loses, so that is dealt with first.
            floats = emit(network, calibration.plan, frozenset(), {})
            half, places = self._half_guard(network, floats, calibration.extremes, judge)
            moved = half.meet(lambda tried: within(_HALF_SHARE, half, tried))
            if undone := [place for key, place in places.items() if key in moved]:
                guard.verdicts.clear()
                guard.scores.clear()
                tuned.clear()
        fp8_scores = functools.partial(with_fp8_scores, extremes=calibration.extremes)
        moved, accuracy = enforce(guard, options.max_drop, for_speed, fp8_scores if scores else None)
        accuracy["moved_to_float"] = [key for key in network.layers if key in moved and key not in slower]
        accuracy["moved_for_speed"] = [key for key in network.layers if key in moved and key in slower]
        accuracy["kept_in_fp32"] = _nodes_of(undone)
        if moved == layers:
            why = "none met the accuracy budget" if layers else "the model has none that can"
            why = "this GPU runs the model faster in FP16, which force_precision overrules" if slower else why
            warn(f"No layer runs in {label}: {why}. The engine's layers are in float.")
        report = {"method": options.method if judge else table and table.method, **calibration.report}
        report |= self._ranges_report(calibration.ranges, calibration.extremes)
        content = format_cache(report["ranges"], options.method, report["inputs"])
        return PrecisionResult(
            guard.model(moved),
            precision,
            {"accuracy": accuracy, "calibration": report},
            new_cache=(cache_path, content) if cache_path else None,
        )

    def _half_guard(
        self,
        network: Network,
        model: ir.Model,
        extremes: Mapping[str, Range],
        judge: Judge | None,
        half: DType = DType.FLOAT16,
    ) -> tuple[Guard, dict[str, Rounding]]:
        """A guard over the places where `model` would be rounded to 16 bits, and those places."""
        plain = use_half(model.clone(), extremes, half=half)
        places = roundings(plain)

        def make(rounded: Layers) -> ir.Model:
            undone = [place for key, place in places.items() if key not in rounded]
            return use_half(model.clone(), extremes, undone, half) if undone else plain

        return self._guard(network, half.label, [frozenset([key]) for key in places], make, judge), places

    def _guard(
        self,
        network: Network,
        precision: str,
        units: list[Layers],
        make: Callable[[Layers], ir.Model],
        judge: Judge | None,
    ) -> Guard:
        def polish(model: ir.Model, integers: Layers) -> ir.Model | None:
            if precision not in QUANTIZED_PRECISIONS or self.options.method != "auto":
                return None
            runner = self.runner.sized_for(network)
            return correct_biases(network, model, integers, self.samples, runner, self.options.progress)

        max_drop = None if self.metric else self.options.max_drop
        return Guard(
            network, precision, units, make, polish, judge, self.metric, max_drop, self.options.progress
        )

    def _ranges_report(self, ranges: Mapping[str, Range], extremes: Mapping[str, Range]) -> dict[str, Any]:
        graph = self.model.graph
        finite = {key: pair for key, pair in ranges.items() if math.isfinite(pair[1] - pair[0])}
        return {
            "devices": sorted(self.runner.devices),
            "inputs": {
                name(value): list(extremes[name(value)]) for value in graph.inputs if name(value) in extremes
            },
            "ranges": {key: list(pair) for key, pair in cache.source_names(graph, finite).items()},
        }


def _nodes_of(places: Iterable[Rounding]) -> list[str]:
    return list(dict.fromkeys(place.node for place in places))
