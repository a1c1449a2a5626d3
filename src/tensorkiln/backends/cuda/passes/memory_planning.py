"""Orders a program's steps, and lays its scratch tensors out in one arena.

Offsets are assigned greedily by size (Pisarchyk and Lee, "Efficient Memory Management for Deep Neural Net
Inference", 2020).
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensorkiln.backends.cuda.ir.steps import Program, Step
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.passes.batch_splitting import runs_in_parts
from tensorkiln.engine.cuda_plan import aligned, lay_out_arena
from tensorkiln.engine.errors import OutOfMemoryError
from tensorkiln.engine.memory import format_bytes


@dataclass(frozen=True)
class Arena:
    """Each tensor starts where the last of the earlier ones in its `above` ends, whatever their sizes."""

    tensors: list[Stored]
    above: list[tuple[int, ...]]
    after: list[tuple[int, ...]]  # for each step, the steps that must end first
    ceiling: int | None = None
    batch: str = ""  # the dimension that runs in parts when the whole would pass the ceiling

    def nbytes(self, dims: Mapping[str, int]) -> int:
        sizes = (stored.nbytes.evaluate(dims) for stored in self.tensors)
        return lay_out_arena(zip(sizes, self.above, strict=True))[1]

    @property
    def usual_bytes(self) -> int:
        return self.nbytes({}) if self.ceiling is None else min(self.nbytes({}), self.ceiling)


def fit_arena(program: Program, dimensions: Dimensions, ceiling: int | None) -> Arena:
    """The fastest arena that stays under the ceiling at the largest shapes, or else the smallest."""
    arena = plan_arena(program.steps, side_by_side=True)
    if ceiling is None:
        return arena
    if arena.nbytes(dimensions.largest()) > ceiling:
        arena = plan_arena(program.steps, side_by_side=False)
    batch = next((dim.name for dim in dimensions.batches if runs_in_parts(program, dim)), "")
    return dataclasses.replace(arena, ceiling=ceiling, batch=batch)


def refusal(program: Program, arena: Arena, dimensions: Dimensions) -> OutOfMemoryError | None:
    """The error for an arena that passes its ceiling even with one sample at a time."""
    dims = {**dimensions.largest(), arena.batch: 1}
    if arena.ceiling is None or (needed := arena.nbytes(dims)) <= arena.ceiling:
        return None

    def own(step: Step) -> int:
        tensors = {*step.reads(), *step.writes()}
        return sum(stored.nbytes.evaluate(dims) for stored in tensors if stored.role == "scratch")

    worst = max(program.steps, key=own)
    return OutOfMemoryError(
        f"The engine needs {needed} bytes ({format_bytes(needed)}) of workspace"
        f"{' for one sample' * bool(arena.batch)}, and the ceiling is {format_bytes(arena.ceiling)}. "
        f"The layer {(worst.layers or ['input'])[0]!r} alone needs {format_bytes(own(worst))}.",
        hint="Raise --workspace, or use a smaller batch or input.",
    )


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

    # The steps that may not have ended when a tensor is first written.
    running = {
        stored: ~functools.reduce(operator.and_, (ancestors[writer] for writer in writers[stored]), -1)
        for stored in users
    }
    sizes = {stored: aligned(stored.nbytes.usual) for stored in users if stored.role == "scratch"}
    starts: dict[Stored, int] = {}
    rivals: dict[Stored, list[Stored]] = defaultdict(list)
    for stored in sorted(sizes, key=lambda stored: -sizes[stored]):
        start = 0
        own, open_steps = users[stored], running[stored]
        placed = [other for other in starts if users[other] & open_steps and own & running[other]]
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
