"""Finds the layers that this GPU runs faster in FP16 than quantized, by timing both engines."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.progress import warn
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.worker import WorkerError
from tensorkiln.options import BuildOptions
from tensorkiln.quantize.accuracy.guard import Layers
from tensorkiln.quantize.background_tuning import BackgroundTuner, Tuned
from tensorkiln.quantize.fp16 import use_half
from tensorkiln.runtime.cuda import CudaExecutor
from tensorkiln.runtime.inputs import example_feeds

# A gain is believed if it passes both this share of the time and these microseconds.
# Layers are chosen by noisy times, and another engine has to be tuned to try them, so they must gain more.
_ENGINE_MARGIN, _MIXED_MARGIN, _LAYER_MARGIN = (0.02, 1.0), (0.05, 1.0), (0.1, 0.3)
_ROUNDS, _RUNS = 3, 15


@dataclass(frozen=True)
class Timing:
    """In microseconds. A kernel that computes several layers is shared evenly among those that may move."""

    total: float
    layers: Mapping[str, float]

    def of(self, layers: Layers) -> float:
        return sum(self.layers.get(key, 0.0) for key in layers)


def checks_speed(options: BuildOptions, inputs: Sequence[TensorSpec]) -> bool:
    """Times say nothing of another target, nor of shapes that nobody has called usual."""
    sized = all(
        spec.range or (spec.shape is not None and all(isinstance(d, int) for d in spec.shape))
        for spec in inputs
    )
    return sized and len(options.targets) == 1 and not options.force_precision


class SpeedCheck:
    """It starts to tune the FP16 engine of `model` as soon as it is made."""

    def __init__(
        self, model: ir.Model, precision: str, inputs: Sequence[TensorSpec], tuner: BackgroundTuner
    ) -> None:
        self._precision, self._inputs, self._tuner = precision, inputs, tuner
        self._half = tuner.submit(use_half(model.clone(), {}), "fp16")

    def slower_layers(self, units: Sequence[Layers], tune: Callable[[Layers], Future[Tuned]]) -> Layers:
        """Those of `units` to move to FP16. `tune` starts on the engine in which some have moved."""
        time = functools.partial(self._time, movable=frozenset[str]().union(*units))
        try:
            return choose_slower(units, lambda moved: time(tune(moved)), time(self._half))
        except (KilnError, WorkerError) as error:
            label = self._precision.upper()
            warn(f"{label} was not timed against FP16, so no layer is moved for speed. {error}")
            return frozenset()

    def _time(self, job: Future[Tuned], movable: Layers) -> Timing:
        self._tuner.wait()
        tuned, feeds = job.result(), example_feeds(self._inputs)
        with contextlib.closing(CudaExecutor(tuned.plan, tuned.tensors, self._tuner.gpu)) as executor:
            total = min(statistics.median(executor.samples(feeds, repeats=_RUNS)) for _ in range(_ROUNDS))
            tasks = executor.profile(feeds, repeats=_RUNS)
        layers: dict[str, float] = collections.defaultdict(float)
        for task in tasks:
            for key in (own := movable.intersection(task.layers)):
                layers[key] += task.microseconds / len(own)
        return Timing(total, layers)


def choose_slower(units: Sequence[Layers], timed: Callable[[Layers], Timing], half: Timing) -> Layers:
    """No unit, those whose own kernels are slower, or all: whichever gives the fastest engine.

    A move changes the kernels beside it too, so only the time of a whole engine decides.
    """
    quantized = timed(frozenset())
    slower = frozenset[str]().union(
        *(unit for unit in units if _gains(quantized.of(unit), half.of(unit), _LAYER_MARGIN))
    )
    best, moved, layers = quantized.total, frozenset[str](), frozenset[str]().union(*units)
    hoped = best - quantized.of(slower) + half.of(slower)
    if slower != layers and _gains(best, hoped, _MIXED_MARGIN):
        mixed = timed(slower).total
        best, moved = (mixed, slower) if _gains(best, mixed, _MIXED_MARGIN) else (best, moved)
    return layers if _gains(best, half.total, _ENGINE_MARGIN) else moved


def _gains(before: float, after: float, margin: tuple[float, float]) -> bool:
    return before - after > max(margin[0] * before, margin[1])
