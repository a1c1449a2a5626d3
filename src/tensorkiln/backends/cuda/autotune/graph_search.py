"""Times a whole graph with one tactic changed at a time. This runs in the timing worker."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.autotune.timing_process import Trial, release
from tensorkiln.runtime.cuda import Buffer, Function, Graph, Node, find_device

_REPLAYS = 8
_LEAST_GAIN, _LEAST_SHARE = 0.15, 0.002  # in microseconds, and of the graph's time. A gain must pass both
_SWEEPS = 2


@dataclass(frozen=True)
class Slot:
    """A step, with a trial for each finalist of its group. Steps of one group take the same tactic."""

    group: int
    trials: tuple[Trial, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """A program whose tensors lie at `offsets` in one buffer. The groups are numbered from the heaviest."""

    slots: Sequence[Slot]
    offsets: Sequence[int]
    nbytes: int


def answer(index: int, schedule: Schedule, seconds: float) -> list[int]:
    """The finalist that each group should take. All data is zero, which changes no small kernel's time."""
    device, deadline = find_device(index), time.monotonic() + seconds
    release()
    with contextlib.ExitStack() as stack:
        buffer = stack.enter_context(Buffer(device, schedule.nbytes))
        buffer.fill(0)
        addresses = [buffer.address + offset for offset in schedule.offsets]
        kernels = dict.fromkeys(trial.kernel for slot in schedule.slots for trial in slot.trials)
        functions = {kernel: stack.enter_context(Function(device, kernel)) for kernel in kernels}

        def node(slot: Slot, trial: Trial) -> Node:
            return Node(
                functions[trial.kernel], trial.blocks, trial.arguments(addresses), slot.after, trial.maps
            )

        nodes = [(slot.group, [node(slot, trial) for trial in slot.trials]) for slot in schedule.slots]

        def microseconds(choice: Sequence[int]) -> float:
            with Graph(device, [own[choice[group]] for group, own in nodes]) as graph:
                return sorted(graph.samples(_REPLAYS))[_REPLAYS // 4]

        counts = {group: len(own) for group, own in nodes}
        return descend(
            [counts[n] for n in range(len(counts))], microseconds, lambda: time.monotonic() > deadline
        )


def descend(
    counts: Sequence[int], microseconds: Callable[[Sequence[int]], float], is_late: Callable[[], bool]
) -> list[int]:
    """Coordinate descent from the first of each group's `counts` choices.

    A gain must show twice, since the GPU's clock drifts and others may share it.
    """
    choice = [0] * len(counts)
    best, changes = microseconds(choice), [(g, n) for g, count in enumerate(counts) for n in range(count)]
    since_gain = 0
    for group, number in changes * _SWEEPS:
        if (since_gain := since_gain + 1) > len(changes) or is_late():
            break
        tried = [*choice[:group], number, *choice[group + 1 :]]
        if tried != choice and _gains(best, microseconds(tried)):
            best, again = microseconds(choice), microseconds(tried)
            if _gains(best, again):
                choice, best, since_gain = tried, again, 0
    return choice


def _gains(before: float, after: float) -> bool:
    return before - after > max(_LEAST_GAIN, _LEAST_SHARE * before)
