"""The ways to tile a product for `hopper.cuh`, and what each is likely to cost."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cuda.kernels.native.rows import Halo, halo_of, rows_of
from tensorkiln.backends.cuda.kernels.tile import extent_of, power_of_two
from tensorkiln.backends.cuda.program.scalar import loads, walk
from tensorkiln.backends.cuda.program.steps import Dot
from tensorkiln.backends.cuda.program.storage import round_up
from tensorkiln.backends.cuda.targets import Target

_RESERVED = 1536  # to align the rings, and for their barriers
KEPT_BYTES = 20  # for the scales and biases of one column


@dataclass(frozen=True)
class Tactic:
    """`groups` warpgroups each multiply `slabs` × 64 rows by `n` columns, `width` bytes of depth at a time.

    With `resident`, a block keeps all the weights of its columns. A block of one group shares its processor.
    """

    groups: int
    slabs: int
    n: int
    width: int
    halo: bool
    resident: bool
    left_slots: int = 0
    right_slots: int = 0

    @property
    def m(self) -> int:
        return self.groups * self.slabs * 64

    @property
    def blocks(self) -> int:
        return 2 if self.groups == 1 else 1

    def __str__(self) -> str:
        kinds = " halo" * self.halo + " resident" * self.resident
        return f"hopper {self.m}x{self.n}x{self.width} g{self.groups} s{self.left_slots}{kinds}"


@dataclass(frozen=True)
class Rings:
    """The sizes of one slot of each ring, and how many right slots go with one left slot."""

    left_rows: int
    left_bytes: int
    right_bytes: int
    taps: int


def rings_of(tactic: Tactic, halo: Halo | None) -> Rings:
    taps, reach = (halo.taps, halo.reach) if halo is not None and tactic.halo else (1, 0)
    rows = round_up(tactic.m + reach + (tactic.width == 16), 2048 // tactic.width)
    taps = math.ceil(taps / 2) if tactic.width == 16 else taps
    return Rings(rows, rows * tactic.width, round_up(tactic.n * max(tactic.width, 32), 1024), taps)


def tactics(step: Dot, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    columns, halo, costs = extent_of(step.columns).usual, halo_of(step), {}
    estimate = _Estimate(step, halo, target, dims)
    for tactic in _shapes(step, halo, columns):
        if (fitted := _with_slots(step, tactic, halo, target, estimate.tiles(tactic))) is not None:
            costs[fitted] = estimate.cycles(fitted)
    seen: dict[tuple[int, ...], int] = {}
    for tactic in sorted(costs, key=costs.__getitem__):
        shape = (tactic.m, tactic.n, tactic.groups, tactic.halo)
        seen[shape] = seen.get(shape, -1) + 1
        costs[tactic] *= 1 + 0.2 * seen[shape]
    return sorted(costs, key=costs.__getitem__)


def _depths(step: Dot, halo: bool) -> list[int]:
    """The bytes of depth that each product takes in chunks."""
    itemsize = np.dtype(step.main.left.dtype).itemsize
    return [extent_of(each.depth[2 * halo :]).usual * itemsize for each in step.products]


def _chunks(depths: list[int], tactic: Tactic) -> int:
    return sum(math.ceil(depth / tactic.width) for depth in depths)


def _shapes(step: Dot, halo: Halo | None, columns: int) -> Iterator[Tactic]:
    sizes = [n for n in (8, 16, 32, 64, 128, 256) if min(columns, 16) <= n <= max(power_of_two(columns), 8)]
    for groups, slabs, n, slides in itertools.product((1, 2, 3), (1, 2, 4), sizes, {False, halo is not None}):
        # The assembler wants one instruction's sums to fit in an even share of the registers.
        if len(step.products) * slabs * n <= (128 if groups == 3 else 256) and (n < 256 or groups == 2):
            for width in _widths(min(_depths(step, slides)), slides):
                yield Tactic(groups, slabs, n, width, slides, resident=False)
                yield Tactic(groups, slabs, n, width, slides, resident=True)


def _widths(depth: int, halo: bool) -> list[int]:
    if depth <= 64:
        return [max(power_of_two(depth), 16 if halo else 32)]
    return [128, 64, 32] if halo and depth % 64 == 32 else [128, 64]


def _with_slots(step: Dot, tactic: Tactic, halo: Halo | None, target: Target, tiles: int) -> Tactic | None:
    """Gives the rings the shared memory that `tiles` can use. The rest lets the next kernel start early."""
    rings, room = (
        rings_of(tactic, halo),
        (target.shared_bytes + 1024) // tactic.blocks - 1024 - reserved_bytes(tactic),
    )
    chunks = _chunks(_depths(step, tactic.halo), tactic)
    if tactic.resident:
        fixed = all(load.stored.role == "constant" for load in loads(*(each.right for each in step.products)))
        if (
            not fixed
            or extent_of(step.batch) != 1
            or extent_of(step.columns).usual > tactic.n * target.processors
        ):
            return None
        right = chunks * rings.taps
        left = min(
            (room - right * rings.right_bytes) // rings.left_bytes, 8, max(98304 // rings.left_bytes, 3)
        )
    elif tactic.halo:
        left = 3 if room - 3 * rings.left_bytes >= 5 * rings.right_bytes else 2
        right = min((room - left * rings.left_bytes) // rings.right_bytes, 12)
    else:
        left = right = min(room // (rings.left_bytes + rings.right_bytes), 8)
    if left < (2 if tactic.halo else 3) or (right < 3 and not tactic.resident):
        return None
    left = min(left, max(chunks * math.ceil(tiles / (target.processors * tactic.blocks)), 2))
    return dataclasses.replace(
        tactic, left_slots=left, right_slots=right if tactic.resident or tactic.halo else left
    )


def reserved_bytes(tactic: Tactic) -> int:
    return _RESERVED + tactic.n * KEPT_BYTES


class _Estimate:
    """Copies, products and epilogues overlap, so a tile costs the longest and a little of the rest."""

    def __init__(self, step: Dot, halo: Halo | None, target: Target, dims: Mapping[str, int]) -> None:
        self._halo, self._target = halo, target
        self._rows = {
            slides: rows_of(step, halo if slides else None).count.evaluate(dims) for slides in (False, True)
        }
        self._depth = {slides: _depths(step, slides and halo is not None) for slides in (False, True)}
        self._batch, self._columns = extent_of(step.batch).evaluate(dims), extent_of(step.columns).usual
        self._window = extent_of(step.main.depth[:-1]).usual > 1
        values = walk(*(store.value for store in step.stores))
        self._work = sum(
            4 if value.op in ("sigmoid", "mish") else value.op not in ("load", "literal") for value in values
        )

    def tiles(self, tactic: Tactic) -> int:
        return (
            self._batch * math.ceil(self._rows[tactic.halo] / tactic.m) * math.ceil(self._columns / tactic.n)
        )

    def cycles(self, tactic: Tactic) -> float:
        rings = rings_of(tactic, self._halo)
        chunks = _chunks(self._depth[tactic.halo], tactic)
        passes, depth = chunks * rings.taps, chunks * rings.taps * max(tactic.width, 32)
        products = tactic.m / 64 * depth / 32 * max(tactic.n / 2, 16 + tactic.n / 4) + passes * 30
        left, right = chunks * rings.left_rows * tactic.width, depth * tactic.n
        copies = (
            left * (1.3 if tactic.halo else 1.8 if self._window else 1) + right * (not tactic.resident)
        ) / 36
        copies *= 1.15 if tactic.width < 128 else 1
        epilogue = tactic.m * tactic.n * self._work / 128 * (1.3 if tactic.groups < 3 else 1.1) + 200
        each = max(products + 0.6 * epilogue, copies, epilogue) + 0.15 * copies
        start = 1500 + (right / 80 if tactic.resident else 0) + epilogue / 2
        return math.ceil(self.tiles(tactic) / self._target.processors) * each + start
