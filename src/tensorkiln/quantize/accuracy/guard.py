"""The accuracy guard: raises the precision of the fewest and cheapest layers that will meet the budget.

This is sensitivity analysis followed by a greedy search, as in NNCF's accuracy control. The same search
moves INT8 layers to float, and FP16 tensors and GEMMs to FP32.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.engine.dtypes import QUANTIZED_PRECISIONS
from tensorkiln.engine.progress import Progress
from tensorkiln.graph.precision import simulate
from tensorkiln.graph.query import name, producer, required
from tensorkiln.quantize.accuracy.judge import Judge
from tensorkiln.quantize.accuracy.metrics import Verdict
from tensorkiln.quantize.accuracy.replay import Replay
from tensorkiln.quantize.network import Network

Layers: TypeAlias = frozenset[str]
Metric: TypeAlias = Callable[[ir.Model], float]  # the user's score of a portable graph; higher is better

_SEARCH_WORK = 3e12  # multiply-accumulates that ranking may spend; counted, not timed, so that builds repeat
_PROBE_SAMPLES, _FEWEST_FOR_RARE = 8, 4
_FEWEST_TRIALS, _FEWEST_OPENED = 16, 2
_WORTH_MOVING = 0.85  # of the noise before
_HARMLESS = 1.1  # times the noise before
_ALLOWANCE, _SMALLER_ALLOWANCE = 0.15, 0.1  # of the arithmetic in INT8, and of the time that INT8 saves
_NEGLIGIBLE = 0.005  # of the noise that is left
_LEAST_COST = 0.25  # of an average unit's: what a move costs that is tiny, or of no layer
_SLOW_TRIAL, _NOT_WORTH_A_TRIAL = 3e11, 0.03  # its work, and the share of INT8's gain that it might save
_RESTORING_WORK = 1e12
_RESTORING_FAILURES = 8
_EVEN_ODDS = 0.1  # the weight of all units alike, where the search expects its answer


@dataclass(frozen=True)
class Guard:
    """Tries engines in which some `units` are moved to a higher precision. That set keys its records.

    `make` writes the portable graph with the given layers in low precision, and `polish` may improve one at
    more cost. `replay` writes one graph for all the units. `metric` is the user's.
    Every trial is measured with the GPU's arithmetic.
    """

    network: Network
    precision: str
    units: list[Layers]  # layers that move together
    make: Callable[[Layers], ir.Model]
    polish: Callable[[ir.Model, Layers], ir.Model | None]
    judge: Judge | None
    metric: Metric | None
    max_drop: float | None  # of the judge's measures
    progress: Progress
    replay: Callable[[], Replay] | None = None
    verdicts: dict[Layers, Verdict] = field(default_factory=dict)
    scores: dict[Layers, float] = field(default_factory=dict)
    _polished: dict[Layers, ir.Model | None] = field(default_factory=dict)

    @functools.cached_property
    def layers(self) -> Layers:
        return frozenset().union(*self.units)

    @functools.cached_property
    def baseline(self) -> float:
        """The user's metric of the FP32 model."""
        assert self.metric is not None
        return self.metric(self.network.model)

    def model(self, moved: Layers) -> ir.Model:
        return self._polished.get(moved) or self.make(self.layers - moved)

    def verdict(self, moved: Layers) -> Verdict:
        if moved not in self.verdicts:
            self.verdicts[moved] = self._measure(self.model(moved))
        return self.verdicts[moved]

    def score(self, moved: Layers) -> float:
        assert self.metric is not None
        if moved not in self.scores:
            self.progress("Applying the metric", len(self.scores), None)
            self.scores[moved] = self.metric(simulate(self.model(moved), self.precision))
        return self.scores[moved]

    def refine(self, moved: Layers) -> None:
        """Takes the polished engine in place of the plain one, if it measures better."""
        if moved in self._polished or self.judge is None:
            return
        plain, self._polished[moved] = self.verdict(moved), None
        if self.network.is_large and plain.is_ample:
            return
        if (model := self.polish(self.model(moved), self.layers - moved)) is None:
            return
        verdict = self._measure(model)
        if verdict.noise >= plain.noise or (plain.within_limits and not verdict.within_limits):
            return
        if self.metric is not None and moved in self.scores:
            if (score := self.metric(simulate(model, self.precision))) < self.scores[moved]:
                return
            self.scores[moved] = score
        self._polished[moved], self.verdicts[moved] = model, verdict

    def adopt(self, moved: Layers, model: ir.Model, least_score: float | None) -> None:
        """Takes a faster `model` in place of that engine, if the budget has room for it.

        With a metric it must reach `least_score`. Otherwise it must meet the user's max_drop, or else be well
        inside our aims and add little noise, since it saves little time.
        """
        verdict = self._measure(model) if self.judge else None
        if self.metric is not None and least_score is not None:
            if (score := self.metric(simulate(model, self.precision))) < least_score:
                return
            self.scores[moved] = score
        elif verdict is None or not self._has_room(verdict, moved):
            return
        self._polished[moved] = model
        self.verdicts.update({moved: verdict} if verdict else {})

    def _has_room(self, verdict: Verdict, moved: Layers) -> bool:
        if self.max_drop is not None:
            return verdict.within_limits
        return verdict.is_ample and verdict.noise <= _HARMLESS * self.verdict(moved).noise

    def meet(self, good: Callable[[Layers], bool]) -> Layers:
        """The layers to move for `good` to hold. All of them, if nothing less will do."""
        self.refine(frozenset())
        if good(frozenset()) or not self.layers:
            return frozenset()
        return self._fewest([unit for unit, _ in self._ranking], frozenset(), good)

    def approach(self, moved: Layers) -> Layers:
        """Adds to `moved` for the sake of the aims, as far as the allowance goes.

        Where that falls short of them, the layers move only if they take away a good part of the error.
        """
        if self.verdict(moved).on_aim:
            return moved
        units = self._affordable(moved, _ALLOWANCE)
        self.refine(tried := moved.union(*units))
        verdict = self.verdict(tried)
        if verdict.on_aim and verdict.is_coarse:
            # A search for fewer would stop wherever chance flatters it, so there is one more trial at most.
            if not verdict.has_ap50_to_spare:
                return tried
            fewer = moved.union(*self._affordable(moved, _SMALLER_ALLOWANCE))
            return fewer if self.verdict(fewer).on_aim else tried
        if verdict.on_aim:
            return self._fewest(units, moved, lambda layers: self.verdict(layers).on_aim)
        pays = verdict.within_limits and verdict.noise < _WORTH_MOVING * self.verdict(moved).noise
        return tried if pays else moved

    def _measure(self, model: ir.Model) -> Verdict:
        assert self.judge is not None
        self.progress("Measuring accuracy", len(self.verdicts), None)
        return self.judge.measure(simulate(model, self.precision)).against(self.max_drop)

    def _affordable(self, moved: Layers, allowance: float) -> list[Layers]:
        """In the ranking's order, the units that fit, and that cause more than their share of the noise."""

        def fits(layers: Layers) -> bool:
            arithmetic = 1 - self.network.share(self.layers - layers - self._stranded(layers))
            return (
                self.precision not in QUANTIZED_PRECISIONS
                or max(arithmetic, self.network.time_share(layers)) <= allowance
            )

        if not any(fits(moved | unit) for unit in self.units if not unit <= moved):
            return []
        ranking = [(unit, noise) for unit, noise in self._ranking if not unit <= moved]
        left, chosen = sum(noise for _, noise in ranking), []
        for unit, noise in ranking:
            if noise > max(_NEGLIGIBLE, self.network.time_share(unit)) * left and fits(moved | unit):
                chosen.append(unit)
                moved, left = moved | unit, left - noise
        return chosen

    def _stranded(self, moved: Layers) -> Layers:
        """Depthwise convolutions that feed a moved layer. The CPU then runs them in float too."""
        found = set()
        for key in moved if self.precision == "int8" else ():
            data = self.network.layers[key].data
            clamp = producer(data, "Relu", "Clip")
            node = (required(clamp, 0) if clamp else data).producer()
            if node is not None and name(node) in self.layers and self.network.layers[name(node)].groups > 1:
                found.add(name(node))
        return frozenset(found)

    def _fewest(self, units: list[Layers], base: Layers, good: Callable[[Layers], bool]) -> Layers:
        """The shortest run of `units` that will do, less those that turn out not to be needed."""
        noises = dict(self._ranking)
        trial = self.network.making + self.network.work * (len(self.judge.judged) if self.judge else 1)
        costs = [self.network.time_share(unit) for unit in units]
        least = _NOT_WORTH_A_TRIAL if trial > _SLOW_TRIAL else -math.inf
        count = _first_good(
            [noises[unit] for unit in units],
            lambda n: good(base.union(*units[:n])),
            lambda low, high: sum(costs[low:high]) < least,
        )
        moved = base.union(*units[:count])
        tries, failures = int(_RESTORING_WORK // trial), 0
        if self.metric is not None:  # its work is unknown
            tries = min(tries, _RESTORING_FAILURES)
        if good(moved):
            earlier = (unit for unit, cost in zip(units[: count - 1], costs, strict=False) if cost >= least)
            for unit in sorted(earlier, key=self.network.time_share, reverse=True)[:tries]:
                if good(moved - unit):
                    moved -= unit
                elif (failures := failures + 1) == _RESTORING_FAILURES:
                    break
        return moved

    @functools.cached_property
    def _ranking(self) -> list[tuple[Layers, float]]:
        """Each unit with the noise that it alone causes in low precision, most noise for its cost first.

        A large model is measured in blocks of units, and then the noisiest blocks unit by unit.
        """
        units, run = self.units, self.network.work
        replay = self.replay() if self.replay and self.judge else None
        making = 0 if replay else self.network.making
        affordable = int(max((_SEARCH_WORK / len(units) - making) // run, 1))
        samples, order = min(affordable, _PROBE_SAMPLES), []
        if self.judge is not None and (verdict := self.verdict(frozenset())).loses_rare_values:
            samples, order = (
                min(max(affordable, _FEWEST_FOR_RARE), len(self.judge.judged)),
                verdict.runs_by_loss,
            )
        runs = self.judge.first_runs(samples, order) if self.judge else []
        trials = max(int(_SEARCH_WORK // (making + samples * run)), _FEWEST_TRIALS)
        size = -(-len(units) // trials)
        blocks = {frozenset().union(*(some := units[n : n + size])): some for n in range(0, len(units), size)}
        noises = self._measured(list(blocks), runs, replay)
        if size > 1:
            loudest = sorted(blocks, key=noises.__getitem__, reverse=True)[
                : max(trials // size, _FEWEST_OPENED)
            ]
            noises = {block: noise for block, noise in noises.items() if block not in loudest}
            noises |= self._measured([unit for block in loudest for unit in blocks[block]], runs, replay)
        least = _LEAST_COST / len(noises)
        return sorted(
            noises.items(), key=lambda item: -item[1] / max(self.network.time_share(item[0]), least)
        )

    def _measured(self, units: list[Layers], runs: list[int], replay: Replay | None) -> dict[Layers, float]:
        noises: dict[Layers, float] = {}
        self.progress("Finding sensitive layers", 0, len(units))
        for unit, noise in zip(units, self._noises(units, runs, replay), strict=True):
            noises[unit] = noise
            self.progress("Finding sensitive layers", len(noises), len(units))
        return noises

    def _noises(self, units: list[Layers], runs: list[int], replay: Replay | None) -> Iterator[float]:
        """In INT8 they leave out FP16's roundings, which would only add the same noise to each."""
        if self.judge is None:
            return (self.score(self.layers) - self.score(self.layers - unit) for unit in units)
        if replay is not None:
            verdicts = self.judge.replay(replay.model, list(map(replay.feeds, units)), runs)
        else:
            models = (
                m if self.precision in QUANTIZED_PRECISIONS else simulate(m, self.precision)
                for m in map(self.make, units)
            )
            verdicts = map(functools.partial(self.judge.measure, runs=runs), models)
        return (verdict.noise for verdict in verdicts)


def _first_good(
    noises: Sequence[float], good: Callable[[int], bool], is_near: Callable[[int, int], bool] = operator.eq
) -> int:
    """The least count of units, from 1, that is good, or else all of them.

    The answer tends to lie where the noise does, so each trial halves that and not the count. The search
    ends early once the least count that may be good `is_near` one that is.
    """
    shares = [max(noise, 0.0) if math.isfinite(noise) else 0.0 for noise in noises]
    total = sum(shares) or 1
    odds = [0.0, *itertools.accumulate(share / total + _EVEN_ODDS / len(shares) for share in shares)]
    low, high = 1, len(noises)
    while low < high and not is_near(low, high):
        tried = bisect.bisect_left(odds, (odds[low - 1] + odds[high]) / 2, low, high - 1)
        low, high = (low, tried) if good(tried) else (tried + 1, high)
    return high
