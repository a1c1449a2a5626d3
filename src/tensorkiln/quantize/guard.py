"""The accuracy guard: moves the fewest and cheapest layers to float, until the engine is within its budget."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.engine.progress import Progress
from tensorkiln.quantize.judge import Judge, Verdict
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.nodes import name

Layers: TypeAlias = frozenset[str]

_SEARCH_WORK = 3e12  # multiply-accumulates that ranking may spend; counted, not timed, so that builds repeat
_WORK_PER_WEIGHT = 2000  # making an engine costs about as much as this many for each weight
_PROBE_SAMPLES = 8
_WORTH_MOVING = 0.02  # of the noise that is left
_RESTORING_TRIES = 8


@dataclass(frozen=True)
class Guard:
    """`make` writes the portable graph with the given layers in integers. `metric` is the user's."""

    network: Network
    layers: Layers
    make: Callable[[Layers], ir.Model]
    judge: Judge | None
    metric: Callable[[ir.Model], float] | None
    progress: Progress
    verdicts: dict[Layers, Verdict] = field(default_factory=dict)  # by the layers that were moved
    scores: dict[Layers, float] = field(default_factory=dict)

    def verdict(self, moved: Layers) -> Verdict:
        assert self.judge is not None
        if moved not in self.verdicts:
            self.progress("Measuring accuracy", len(self.verdicts), None)
            self.verdicts[moved] = self.judge.measure(self.make(self.layers - moved))
        return self.verdicts[moved]

    def score(self, moved: Layers) -> float:
        assert self.metric is not None
        if moved not in self.scores:
            self.progress("Applying the metric", len(self.scores), None)
            self.scores[moved] = self.metric(self.make(self.layers - moved))
        return self.scores[moved]

    def meet(self, good: Callable[[Layers], bool]) -> Layers:
        """The layers to move for `good` to hold. All of them, if nothing less will do."""
        if good(frozenset()) or not self.layers:
            return frozenset()
        return self._fewest([unit for unit, _ in self._ranking], frozenset(), good)

    def approach(self, moved: Layers, allowance: float) -> Layers:
        """Adds to `moved` what brings the engine nearer its aims, while floats stay under `allowance` of the work."""
        spare = allowance - (1 - self.network.share(self.layers - moved))
        cheapest = min((self.network.share(unit) for unit in self._units() if not unit <= moved), default=1.0)
        if cheapest > spare or self.verdict(moved).on_aim:
            return moved
        ranking = [(unit, noise) for unit, noise in self._ranking if not unit <= moved]
        left, affordable = sum(noise for _, noise in ranking), []
        for unit, noise in ranking:
            cost = self.network.share(unit)
            if cost <= spare and noise > max(_WORTH_MOVING / 4, 2 * cost) * left:
                affordable.append(unit)
                spare, left = spare - cost, left - noise
        everything = moved.union(*affordable)
        if self.verdict(everything).on_aim:
            return self._fewest(affordable, moved, lambda layers: self.verdict(layers).on_aim)
        verdict = self.verdict(everything)
        better = verdict.noise < (1 - _WORTH_MOVING) * self.verdict(moved).noise
        return everything if better and verdict.within_limits else moved

    def _fewest(self, units: list[Layers], base: Layers, good: Callable[[Layers], bool]) -> Layers:
        """The shortest run of `units` that will do, less those that turn out not to be needed."""
        count = bisect.bisect_left(range(len(units)), True, lo=1, key=lambda n: good(base.union(*units[:n])))
        moved = base.union(*units[:count])
        if good(moved):
            for unit in sorted(units[: count - 1], key=self.network.share, reverse=True)[:_RESTORING_TRIES]:
                if good(moved - unit):
                    moved -= unit
        return moved

    def _units(self) -> list[Layers]:
        """Layers that read the same tensor move together, so that it is stored in only one form."""
        readers: dict[str, list[str]] = {}
        for key, layer in self.network.layers.items():
            if key in self.layers:
                readers.setdefault(name(layer.data), []).append(key)
        return [frozenset(keys) for keys in readers.values()]

    @functools.cached_property
    def _ranking(self) -> list[tuple[Layers, float]]:
        """Each unit with the noise that it causes when it alone is rounded, most noise for its cost first."""
        units, run = self._units(), sum(self.network.macs.values())
        making = _WORK_PER_WEIGHT * sum(layer.weight.size for layer in self.network.layers.values())
        samples = int(min(max((_SEARCH_WORK / len(units) - making) // run, 1), _PROBE_SAMPLES))
        size = -(-len(units) // max(int(_SEARCH_WORK // (making + samples * run)), 16))
        units = [frozenset().union(*units[start : start + size]) for start in range(0, len(units), size)]
        ranking = []
        for done, unit in enumerate(units):
            self.progress("Finding sensitive layers", done, len(units))
            if self.judge is not None:
                noise = self.judge.measure(self.make(unit), samples).noise
            else:
                noise = self.score(self.layers) - self.score(self.layers - unit)
            ranking.append((unit, noise))
        self.progress("Finding sensitive layers", len(units), len(units))
        overhead = 0.25 / len(units)  # a float layer also costs wider tensors
        return sorted(ranking, key=lambda item: -item[1] / (self.network.share(item[0]) + overhead))
