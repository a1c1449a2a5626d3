"""The last round of autotuning: the best tactics of short steps compete within the whole graph.

A step that takes a few microseconds is faster or slower by its neighbours. Its blocks may keep theirs from
starting early, and its weights are not in L2, as they are when it is timed alone.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.autotune.graph_search import Schedule, Slot
from tensorkiln.backends.cuda.autotune.tuner import Autotuner, tensors_of
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.scalar import walk
from tensorkiln.backends.cuda.ir.steps import Procedure, Program, Step
from tensorkiln.backends.cuda.ir.storage import Stored, holders
from tensorkiln.backends.cuda.passes.memory_planning import Arena
from tensorkiln.engine.cuda_plan import Kernel, aligned, lay_out_arena

_MOST_FINALISTS = 12
_NEAR, _SHORT = 1.5, 20.0  # a finalist's time over the best, and the most microseconds of that
_FEWEST_STEPS, _LONGEST_GRAPH = 4, 2000.0  # the second in microseconds


@dataclass(frozen=True)
class Group:
    """Steps that are alike, each with its first candidate.

    `finalists` are those of the step whose first candidate is `pattern`, at its `dims`. They serve the others
    too, on their own tensors. `microseconds` is the time of the first by itself, or 0 if it was not timed.
    """

    key: str
    members: Mapping[Step, Candidate]
    pattern: Candidate
    dims: Mapping[str, int]
    finalists: Sequence[tuple[Candidate, Kernel]]
    microseconds: float


def finalists_of(times: Mapping[str, float]) -> list[str]:
    """Fastest first."""
    ordered = sorted(times, key=times.__getitem__)[:_MOST_FINALISTS]
    best = times[ordered[0]]
    return [name for name in ordered if times[name] <= _NEAR * best] if best <= _SHORT else ordered[:1]


def winners(
    program: Program, arena: Arena, dims: Mapping[str, int], groups: Sequence[Group], autotuner: Autotuner
) -> dict[str, str]:
    """The tactic for each group's key, if the program is one that this round can speed up."""
    if all(len(group.finalists) <= 1 for group in groups):
        return {}
    runnable = {step for step in program.steps if _runs_on_zeros(step)}
    counts = collections.Counter({group.key: len(runnable & group.members.keys()) for group in groups})
    own = [group for group in groups if counts[group.key] and group.finalists]
    own.sort(key=lambda group: -counts[group.key] * group.microseconds)
    is_short = sum(counts[group.key] * group.microseconds for group in own) <= _LONGEST_GRAPH
    if not is_short or counts.total() < _FEWEST_STEPS or all(len(group.finalists) == 1 for group in own):
        return {}
    keys = {step: group.key for group in own for step in group.members}
    names = [[candidate.tactic for candidate, _ in group.finalists] for group in own]
    schedule = functools.partial(_schedule, program, arena, dims, own, runnable, autotuner)
    choice = autotuner.search([[keys.get(step) for step in program.steps], arena.after, names], schedule)
    return {group.key: tactics[number] for group, tactics, number in zip(own, names, choice, strict=False)}


def _runs_on_zeros(step: Step) -> bool:
    """A loop might never end on them, and a size that depends on the data would be 0."""
    return not isinstance(step, Procedure) and not holders(step.sizes(walk(*step.roots())))


def _schedule(
    program: Program,
    arena: Arena,
    dims: Mapping[str, int],
    groups: Sequence[Group],
    runnable: set[Step],
    autotuner: Autotuner,
) -> Schedule:
    """Steps that have no group, or cannot run, are left out. Those after them wait for those before."""
    sizes = (stored.nbytes.evaluate(dims) for stored in arena.tensors)
    offsets, end = lay_out_arena(zip(sizes, arena.above, strict=True))
    numbers = {stored: number for number, stored in enumerate(arena.tensors)}

    def number_of(stored: Stored) -> int:
        nonlocal end
        if stored not in numbers:
            numbers[stored] = len(offsets)
            offsets.append(end)
            end += aligned(stored.nbytes.evaluate(dims))
        return numbers[stored]

    def slot(step: Step, number: int, after: tuple[int, ...]) -> Slot:
        group = groups[number]
        own = dict(zip(tensors_of(group.pattern), tensors_of(group.members[step]), strict=True))
        trials = (
            autotuner.trial(*each, group.dims, lambda stored: number_of(own.get(stored, stored)))
            for each in group.finalists
        )
        return Slot(number, tuple(trials), after)

    group_of = {step: number for number, group in enumerate(groups) for step in group.members}
    slots: list[Slot] = []
    stands_for: list[set[int]] = []
    for step, after in zip(program.steps, arena.after, strict=True):
        sources = {source for earlier in after for source in stands_for[earlier]}
        runs = step in runnable and step in group_of
        stands_for.append({len(slots)} if runs else sources)
        slots += [slot(step, group_of[step], tuple(sorted(sources)))] if runs else []
    return Schedule(slots, offsets, end)
