"""Orders a program's steps, and lays its scratch tensors out in one arena."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.program.steps import Step
from tensorkiln.backends.cuda.program.storage import Stored, round_up

_ALIGNMENT = 256


@dataclass(frozen=True)
class Arena:
    """Each tensor starts where the last of the earlier ones in its `above` ends, whatever their sizes."""

    tensors: list[Stored]
    above: list[tuple[int, ...]]
    after: list[tuple[int, ...]]  # for each step, the steps that must end first

    def nbytes(self, dims: Mapping[str, int]) -> int:
        ends: list[int] = []
        for stored, above in zip(self.tensors, self.above, strict=True):
            start = max((ends[index] for index in above), default=0)
            ends.append(start + round_up(stored.nbytes.evaluate(dims), _ALIGNMENT))
        return max(ends, default=0)


def plan_arena(steps: Sequence[Step], *, side_by_side: bool) -> Arena:
    """Two tensors share memory only if every use of one must end before the other is written.

    With `side_by_side`, a step waits only for its inputs. Without, steps run in turn, which needs less room.
    """
    writers: dict[Stored, list[int]] = defaultdict(list)
    users: dict[Stored, int] = defaultdict(int)  # this and `ancestors` are sets of steps, as bits
    ancestors: list[int] = []
    after = []
    for number, step in enumerate(steps):
        reads = step.reads()
        parents = {writer for stored in reads for writer in writers[stored]}
        if number and not side_by_side:
            parents |= {number - 1}
        implied = 0
        for parent in parents:
            implied |= ancestors[parent]
        after.append(tuple(sorted(parent for parent in parents if not implied >> parent & 1)))
        ancestors.append(implied | sum(1 << parent for parent in parents))
        for stored in step.writes():
            writers[stored].append(number)
        for stored in (*reads, *step.writes()):
            users[stored] |= 1 << number

    def ends_before(first: Stored, second: Stored) -> bool:
        return all(not users[first] & ~ancestors[writer] for writer in writers[second])

    sizes = {
        stored: round_up(stored.nbytes.usual, _ALIGNMENT) for stored in users if stored.role == "scratch"
    }
    starts: dict[Stored, int] = {}
    rivals: dict[Stored, list[Stored]] = defaultdict(list)
    for stored in sorted(sizes, key=lambda stored: -sizes[stored]):
        start = 0
        placed = [
            other for other in starts if not ends_before(other, stored) and not ends_before(stored, other)
        ]
        for other in sorted(placed, key=starts.__getitem__):
            if starts[other] < start + sizes[stored]:
                start = max(start, starts[other] + sizes[other])
            rivals[other].append(stored)
        starts[stored], rivals[stored] = start, placed
    tensors = sorted(starts, key=starts.__getitem__)
    numbers = {stored: number for number, stored in enumerate(tensors)}
    above = [
        tuple(sorted(numbers[o] for o in rivals[stored] if numbers[o] < numbers[stored]))
        for stored in tensors
    ]
    return Arena(tensors, above, after)
