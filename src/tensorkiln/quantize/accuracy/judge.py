"""Measures engines against the FP32 model, without labels, on samples that it chooses."""

from __future__ import annotations

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run
from tensorkiln.engine.errors import OptionError
from tensorkiln.engine.progress import warn
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import name
from tensorkiln.quantize.accuracy.detections import ap50, count_objects, detect, parts_by_head
from tensorkiln.quantize.accuracy.metrics import Finding, Tally, Verdict
from tensorkiln.quantize.accuracy.output_parts import find_parts, guess_task, judged_tensors
from tensorkiln.quantize.calibrate.observer import run_group
from tensorkiln.quantize.data.samples import Group, Sample, Samples, set_aside
from tensorkiln.quantize.data.sources import Feeds
from tensorkiln.quantize.runner import Runner
from tensorkiln.vision.heads import Head
from tensorkiln.vision.results import Result

Results: TypeAlias = Mapping[str, Array]

_MOST_VALUES = 1 << 20  # of one tensor in one run; a larger one is thinned
_FEWEST_JUDGED = 16
_RECORD_HOLDERS = 4
_JUDGING_WORK = 1e11  # up to which samples join the held-out ones
_FEWEST_OBJECTS = 20  # for AP50 to say more than chance
_ENOUGH_OBJECTS = 100
_STABLE_AP50 = 0.95  # of FP32 with only its outputs rounded. Below it, ties decide the detections
_MOST_SEARCHED = 96  # samples, for objects
_SEARCHING_WORK = 5e11


class Judge:
    """Keeps FP32's results on the judged samples.

    On the CPU, Q/DQ nodes run in float. That is as close to the GPU's exact sums as the CPU's integer kernels
    are, and rewriting a graph for those takes longer than they save on a few samples.

    With a detector's `head`, it judges the detections too. While those are few, the samples in `spare`
    that have any join the judged ones.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Samples,
        runner: Runner,
        judged: Sequence[Sample],
        task: str | None,
        head: Head | None = None,
        spare: Sequence[Sample] = (),
    ) -> None:
        self._samples, self._runner = samples, runner
        self._outputs = list(map(name, model.graph.outputs))
        self._head = head if head and head.task == "detection" and task in (None, "detection") else None
        self.tensors = judged_tensors(model.graph)
        self.judged: list[Sample] = []
        self._runs: list[Sequence[Sample]] = []
        self._truth: list[Results] = []
        self._objects: list[Result] = []
        feeds = next(samples.groups(judged)).feeds
        # With `keeps_memory`, the results that are kept would hold on to it all.
        with self._running(model, samples.runs(judged), keeps_memory=False) as run:
            if task is None and self._head is None:
                first = run(feeds)
                task = guess_task(model.graph, feeds, {key: first[key] for key in self.tensors})
            rounded = self._record(run, judged, spare if self._head else ())
            known = parts_by_head(self._head, feeds, self._outputs_of(run(feeds))) if self._head else {}
        self.task = task or "detection"
        if count_objects(self._objects) < _FEWEST_OBJECTS or ap50(self._objects, rounded) < _STABLE_AP50:
            self._head = None
        guessed = find_parts(model.graph, self.task, feeds, self._truth)
        self.parts = list(dict.fromkeys(known.get(part.tensor, part) for part in guessed))

    @classmethod
    def choosing(
        cls,
        model: ir.Model,
        samples: Samples,
        runner: Runner,
        records: Sequence[bytes],
        task: str | None,
        head: Head | None,
    ) -> Judge:
        """Judges the held-out samples and, as far as the work of a run allows, some of the others.

        Those are the samples that set most `records`, since clipping harms them first, and then enough to
        tell an error from chance.
        """
        fitted, held_out = set_aside(samples.all)
        holders = [digest for digest, _ in collections.Counter(records).most_common(_RECORD_HOLDERS)]
        others = [sample for sample in fitted if sample not in held_out]
        others.sort(key=lambda sample: sample.digest not in holders)
        wanted = max(sum(sample.digest in holders for sample in others), _FEWEST_JUDGED - len(held_out))
        count = int(min(wanted, _JUDGING_WORK // runner.work))
        spare = others[count:][: int(min(_MOST_SEARCHED, _SEARCHING_WORK // runner.work))]
        return cls(model, samples, runner, held_out + others[:count], task, head, spare)

    def first_runs(self, samples: int, order: Sequence[int] = ()) -> list[int]:
        """The numbers of the runs that hold so many samples. They come in `order`, or else in their own."""
        numbers = list(order or range(len(self._runs)))
        ends = list(itertools.accumulate(len(self._runs[number]) for number in numbers))
        return numbers[: 1 + bisect.bisect_left(ends, samples)]

    def measure(self, model: ir.Model, runs: Sequence[int] | None = None) -> Verdict:
        """Judges a portable graph. In just some `runs`, there are too few detections to judge."""
        (verdict,) = self._verdicts(model, [{}], runs)
        return verdict

    def replay(self, model: ir.Model, trials: Sequence[Feeds], runs: Sequence[int]) -> Iterator[Verdict]:
        """Judges a graph that has more inputs, once for each of their settings."""
        return self._verdicts(model, trials, runs)

    def _verdicts(
        self, model: ir.Model, trials: Sequence[Feeds], some: Sequence[int] | None
    ) -> Iterator[Verdict]:
        head, runs = None if some else self._head, some or range(len(self._runs))
        objects = count_objects(self._objects)
        cases = (
            (trial, next(self._samples.groups(self._runs[number])), self._truth[number])
            for trial in trials
            for number in runs
        )
        with self._running(model, len(trials) * len(runs), keeps_memory=True) as run:

            def errors(case: tuple[Feeds, Group, Results]) -> tuple[list[Tally], Group, Results]:
                (trial, group, truth), own = case, [Tally(part) for part in self.parts]
                tensors, outputs = self._results(lambda feeds: run({**feeds, **trial}), group)
                for tally in own:
                    tally.add(truth[tally.part.tensor], tensors[tally.part.tensor])
                return own, group, outputs

            with contextlib.closing(self._runner.map(errors, cases)) as found:
                for _ in trials:
                    tallies, detections, singly = [Tally(part) for part in self.parts], [], []
                    for own, group, outputs in itertools.islice(found, len(runs)):
                        detections += detect(head, group, outputs)
                        singly.append(Verdict(_findings(own)))
                        for tally, more in zip(tallies, own, strict=True):
                            tally.merge(more)
                    verdict = Verdict(_findings(tallies), singly)
                    yield verdict.with_ap50(ap50(self._objects, detections), objects) if head else verdict

    def _record(self, run: Run, judged: Sequence[Sample], spare: Sequence[Sample]) -> list[Result]:
        """Keeps FP32's results. Returns the detections that they give once they are rounded to FP16."""
        rounded: list[Result] = []
        groups = itertools.chain(self._samples.groups(judged), self._samples.groups(spare, smallest=True))
        with contextlib.closing(self._runner.map(lambda g: (g, *self._results(run, g)), groups)) as results:
            for group, tensors, outputs in results:
                is_spare = len(self.judged) >= len(judged)
                if is_spare and (not self._head or count_objects(self._objects) >= _ENOUGH_OBJECTS):
                    break
                found = self._true_detections(group, outputs)
                if count_objects(found) or not is_spare:
                    self.judged += group.samples
                    self._runs.append(group.samples)
                    self._truth.append(tensors)
                    self._objects += found
                    rounded += detect(self._head, group, outputs, in_half=True)
        return rounded

    def _true_detections(self, group: Group, outputs: Results) -> list[Result]:
        """A head that was told from shapes may be wrong, which must not fail the build."""
        try:
            return detect(self._head, group, outputs)
        except OptionError as error:
            warn(f"{error.message} The guard measures the outputs, and no detections.")
            self._head, self._objects = None, []
            return []

    def _running(self, model: ir.Model, runs: int, keeps_memory: bool) -> AbstractContextManager[Run]:
        if set(self.tensors).difference(self._outputs):
            model = with_outputs(model, self.tensors)
        return self._runner.running(model, runs, keeps_memory=keeps_memory)

    def _results(self, run: Run, group: Group) -> tuple[dict[str, Array], dict[str, Array]]:
        """The judged tensors, and the model's outputs."""
        results = run_group(run, group)
        tensors = {key: _thinned(group.real(results[key])) for key in self.tensors}
        return tensors, self._outputs_of(results)

    def _outputs_of(self, results: Results) -> dict[str, Array]:
        return {key: results[key] for key in self._outputs}


def _findings(tallies: Sequence[Tally]) -> list[Finding]:
    return [finding for tally in tallies for finding in tally.findings()]


def _thinned(array: Array) -> Array:
    """A fixed random choice along the longest axis: even steps may meet one phase of a pixel shuffle."""
    if array.size <= _MOST_VALUES:
        return array
    axis = int(np.argmax(array.shape))
    size = array.shape[axis]
    kept = np.random.default_rng(0).choice(size, max(size * _MOST_VALUES // array.size, 1), replace=False)
    return array.take(np.sort(kept), axis)
