"""Tactic selection: picks a compiled kernel for each step, and for each range of batch sizes and lengths."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorkiln.backends.cuda.autotune.finalists import Group, finalists_of, winners
from tensorkiln.backends.cuda.autotune.sizes import length_of, sizes_to_tune
from tensorkiln.backends.cuda.autotune.tuner import Autotuner, tensors_of
from tensorkiln.backends.cuda.codegen.kernel import Candidate, KernelText
from tensorkiln.backends.cuda.compile import compiler
from tensorkiln.backends.cuda.compile.disk_space import require_disk_space
from tensorkiln.backends.cuda.ir.index import Dim, Expr
from tensorkiln.backends.cuda.ir.steps import Gemm, Program, Step
from tensorkiln.backends.cuda.kernels.families import candidates
from tensorkiln.backends.cuda.passes.memory_planning import Arena
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.errors import BuildError
from tensorkiln.engine.progress import Progress

_TIMED = {True: 18, False: 4}  # tactics that are timed, for a GEMM and for any other step
# Many distinct GEMMs share this number of tactics, down to 5 each. Those after them gain about 1% together.
_ALL_TIMED, _FEWEST_TIMED = 200, 5
_FALLBACKS = 8
_WAVE = 2  # steps that are tuned between two looks at the deadline


@dataclass(frozen=True)
class Choice:
    """A run takes the first choice of a step for which no size in `up_to` is above its limit."""

    candidate: Candidate
    kernel: Kernel
    up_to: Mapping[Expr, int]


@dataclass
class _TuningTask:
    """A step at one set of sizes. `offered` generates its candidates lazily, best first."""

    step: Step
    dims: Mapping[str, int]
    offered: Iterator[Candidate]
    shortlist: list[Candidate] = field(default_factory=list)
    chosen: tuple[Candidate, Kernel] | None = None
    failure: str = "no tactic fits"

    def runs_within(self, dims: Mapping[str, int]) -> bool:
        """Whether it is at those sizes. A tensor of its may have a dimension that its own size lacks."""
        sizes = (stored.nbytes for stored in tensors_of(self.shortlist[0]))
        return self.dims.items() <= dims.items() and all(
            n.evaluate(self.dims) <= n.evaluate(dims) for n in sizes
        )

    def write(self, count: int) -> list[KernelText]:
        """Fills the shortlist up to `count` candidates, and returns their source."""
        self.shortlist += itertools.islice(self.offered, count - len(self.shortlist))
        return [candidate.kernel for candidate in self.shortlist]


_Alike: TypeAlias = dict[str, list[_TuningTask]]  # by the key of their timings
_Times: TypeAlias = dict[str, dict[str, float] | None]  # of the tactics that passed; None if none was tried


def select(
    steps: Sequence[Step],
    arenas: Mapping[Program, Arena],
    batches: Sequence[Dim],
    target: Target,
    autotuner: Autotuner | None,
    progress: Progress,
) -> dict[Step, list[Choice]]:
    tasks = [
        _TuningTask(step, dims, candidates(step, target, dims))
        for step in steps
        for dims in sizes_to_tune(step, batches)
    ]
    if autotuner is not None:
        _tune(tasks, arenas, target, autotuner, progress)
    for _ in range(_FALLBACKS):
        undecided = [task for task in tasks if task.chosen is None]
        for task in undecided:
            task.shortlist = []
        kernels = compiler.compile_kernels((text for task in undecided for text in task.write(1)), progress)
        for task in undecided:
            task.chosen = next(iter(_usable(task, kernels, target)), None)
    choices: dict[Step, list[Choice]] = {step: [] for step in steps}
    for task in tasks:
        if task.chosen is None:
            require_disk_space(task.failure)
            raise BuildError(
                f"No kernel for {task.step.label} could be made for {target.name}: {task.failure}",
                hint="Try a newer Triton, or build for the CPU. Please report this.",
            )
    for step, own in itertools.groupby(tasks, key=lambda task: task.step):
        for length, same_length in _ranges(list(own), length_of(step)):
            for size, (task, *_) in _ranges(same_length, step.size):
                assert task.chosen is not None
                choices[step].append(Choice(*task.chosen, length | size))
    return choices


def _ranges(tasks: list[_TuningTask], size: Expr) -> Iterator[tuple[dict[Expr, int], list[_TuningTask]]]:
    """The tasks for each value of a rising `size`, with the limit up to which that value is the nearest.

    A value is left out if the next has chosen the same one kernel.
    """
    groups = [(at, list(own)) for at, own in itertools.groupby(tasks, lambda task: size.evaluate(task.dims))]
    for (at, own), (following, later) in itertools.pairwise(groups):
        if len({task.chosen[0].kernel for task in own + later if task.chosen}) > 1:
            yield {size: math.isqrt(at * following)}, own
    yield {}, groups[-1][1]


def _usable(
    task: _TuningTask, kernels: Mapping[KernelText, Kernel | str], target: Target
) -> list[tuple[Candidate, Kernel]]:
    usable = []
    for candidate in task.shortlist:
        kernel = kernels[candidate.kernel]
        task.failure = (reason := unusable(kernel, target)) or task.failure
        if isinstance(kernel, Kernel) and not reason:
            usable.append((candidate, kernel))
    return usable


def unusable(compiled: Kernel | str, target: Target) -> str:
    """Why the result of a compilation cannot run on the target. Empty if it can."""
    if isinstance(compiled, str):
        return compiled
    fits = compiled.shared_bytes <= target.shared_bytes
    return "" if fits else f"it needs {compiled.shared_bytes} bytes of shared memory"


def _tune(
    tasks: Sequence[_TuningTask],
    arenas: Mapping[Program, Arena],
    target: Target,
    autotuner: Autotuner,
    progress: Progress,
) -> None:
    """Puts each task's candidates in the order of their times."""
    alike, times = _time(tasks, target, autotuner, progress)
    leaders: dict[str, str] = {}
    for dims in _whole_sizes(tasks):
        groups = _groups(alike, times, dims, target, progress)
        for program, arena in arenas.items():
            progress("Timing the whole graph", 0, None)
            leaders = winners(program, arena, dims, groups, autotuner) | leaders
    for key, group in alike.items():
        for task in group:
            if (measured := times[key]) is None:
                task.offered = itertools.chain(task.shortlist, task.offered)
            else:
                task.failure = "every tactic failed on the GPU"
                order = sorted(measured, key=lambda tactic: (tactic != leaders.get(key), measured[tactic]))
                task.offered = _named(task, task.shortlist, order, target)


def _whole_sizes(tasks: Sequence[_TuningTask]) -> list[dict[str, int]]:
    """The sizes of the tasks that have the most dynamic dimensions, the usual ones first."""
    most = max((len(task.dims) for task in tasks), default=0)
    whole = [task for task in tasks if len(task.dims) == most]
    whole.sort(key=lambda task: task.step.size.evaluate(task.dims) != task.step.size.usual)
    return [dict(each) for each in dict.fromkeys(tuple(task.dims.items()) for task in whole)]


def _groups(
    alike: _Alike, times: _Times, dims: Mapping[str, int], target: Target, progress: Progress
) -> list[Group]:
    """The tasks at those sizes, with the tactics that are worth trying beside the other steps'."""
    found = []
    for key, tasks in alike.items():
        first, measured = tasks[0], times[key]
        members = {task.step: task.shortlist[0] for task in tasks if task.runs_within(dims)}
        if members and measured != {}:
            names = finalists_of(measured) if measured else [first.shortlist[0].tactic]
            found.append((key, members, first, list(_named(first, first.shortlist, names, target))))
    kernels = compiler.compile_kernels((each.kernel for *_, own in found for each in own), progress)
    return [
        Group(
            key,
            members,
            first.shortlist[0],
            first.dims,
            _usable(dataclasses.replace(first, shortlist=own), kernels, target),
            min((times[key] or {}).values(), default=0.0),
        )
        for key, members, first, own in found
    ]


def _time(
    tasks: Sequence[_TuningTask], target: Target, autotuner: Autotuner, progress: Progress
) -> tuple[_Alike, _Times]:
    """Steps with alike first candidates are timed once, and the timings are cached for later builds."""
    alike: _Alike = defaultdict(list)
    times: _Times = {}

    def find_untuned() -> Iterator[str]:
        """Fills `alike` and `times`, and yields each key with no cached timings as soon as it is met."""
        for task in tasks:
            if not task.write(1):
                continue
            alike[key := autotuner.key(task.shortlist[0], task.dims)].append(task)
            if key not in times:
                times[key] = autotuner.recall(key)
                if not times[key]:
                    yield key

    def shortlists(keys: Iterable[str]) -> Iterator[KernelText]:
        untuned = {}
        for key in keys:
            untuned[key] = task = alike[key][0]
            yield from task.write(min(_TIMED[isinstance(task.step, Gemm)], _FEWEST_TIMED))
        gemms = [task for task in untuned.values() if isinstance(task.step, Gemm)]
        are_few = len({task.step for task in gemms}) * _TIMED[True] <= _ALL_TIMED  # one's sizes share kernels
        for task in gemms:
            count = _ALL_TIMED if are_few else max(_ALL_TIMED // len(gemms), _FEWEST_TIMED)
            yield from task.write(min(_TIMED[True], count))
        for key, task in untuned.items():
            if len(task.shortlist) > 1:
                progress("Generating kernels", 0, None)
                autotuner.prepare(key, task.step, task.dims)

    def compile_tactics(keys: Iterable[str]) -> dict[KernelText, Kernel | str]:
        return compiler.compile_kernels(shortlists(keys), progress)

    # Compiling everything at once, while it is written, keeps all cores busy. Timing waits for idle cores.
    # Under a deadline, the heaviest steps go first, and are compiled a few at a time.
    if autotuner.deadline is None:
        kernels = compile_tactics(find_untuned())
        untuned = [key for key in alike if not times[key]]
    else:
        kernels, untuned = {}, sorted(find_untuned(), key=lambda key: -sum(map(_weight, alike[key])))
    for done, key in enumerate(untuned):
        if autotuner.deadline is not None and done % _WAVE == 0:
            if time.monotonic() > autotuner.deadline:
                break
            kernels = compile_tactics(untuned[done : done + _WAVE])
        task = alike[key][0]
        progress(f"Timing tactics: {task.step.label}", done + 1, len(untuned))
        if len(usable := _usable(task, kernels, target)) > 1:
            times[key] = autotuner.measure(key, task.step, usable, task.dims)
    return alike, times


def _weight(task: _TuningTask) -> int:
    """A rough estimate of its run time, in multiply-accumulates."""
    return (task.step.macs + task.step.size * 500).evaluate(task.dims)


def _named(
    task: _TuningTask, written: list[Candidate], tactics: Iterable[str], target: Target
) -> Iterator[Candidate]:
    for tactic in tactics:
        known = [candidate for candidate in written if candidate.tactic == tactic]
        yield from known or candidates(task.step, target, task.dims, tactic)
