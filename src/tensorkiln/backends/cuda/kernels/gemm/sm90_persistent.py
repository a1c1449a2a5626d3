"""Persistent warp-specialized GEMM for sm_90, for large layers: see `sm90_persistent.cuh`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import extent_of
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, rings_of
from tensorkiln.backends.cuda.kernels.gemm.wgmma import Tiling, for_warpgroups, tilings
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

_RESERVED = 1536  # to align the ring buffers, and for their barriers
_KEPT_BYTES = 20  # for the scales and biases of one column
# The registers of a producer thread and of a consumer thread, by the number of consumer warpgroups.
# A producer that gathers a convolution's window needs more, for the address of each of its rows.
_REGISTERS = {1: (56, 200), 2: (56, 224), 3: (56, 152)}
_GATHERING_REGISTERS = {1: (80, 176), 2: (104, 200), 3: (80, 144)}


@dataclass(frozen=True)
class Tactic(Tiling):
    """With `resident`, a block keeps its weights in shared memory. Slots are the pipeline's stages.

    Blocks with one consumer warpgroup run two to an SM.
    """

    resident: bool
    left_slots: int = 0
    right_slots: int = 0

    @property
    def blocks(self) -> int:
        return 2 if self.groups == 1 else 1

    def __str__(self) -> str:
        kinds = " halo" * self.halo + " resident" * self.resident
        return f"persistent {self.m}x{self.n}x{self.width} g{self.groups} s{self.left_slots}{kinds}"


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    problem, costs = Problem(step, dims), {}
    can_stay = problem.has_weights and extent_of(step.batch) == 1
    for tiling in tilings(problem, groups=(1, 2, 3), slabs=(1, 2, 4)):
        # ptxas wants the accumulators of one `wgmma` to fit in an even share of the registers.
        too_many = len(step.products) * tiling.slabs * tiling.n > (128 if tiling.groups == 3 else 256)
        if too_many or (tiling.n == 256 and tiling.groups != 2):
            continue
        fits = can_stay and problem.columns <= tiling.n * target.processors
        for resident in (False, True) if fits else (False,):
            if (
                tactic := _with_slots(Tactic(**vars(tiling), resident=resident), problem, target)
            ) is not None:
                costs[tactic] = _cycles(tactic, problem, target)
    return ranked(costs, lambda tactic: (tactic.m, tactic.n, tactic.groups, tactic.halo), 0.2)


def _with_slots(tactic: Tactic, problem: Problem, target: Target) -> Tactic | None:
    """As many pipeline stages as can be used. Spare shared memory lets the next kernel start early."""
    rings, chunks, tiles = rings_of(tactic, problem.halo), problem.chunks(tactic), problem.tiles(tactic)
    room = (target.shared_bytes + 1024) // tactic.blocks - 1024 - _reserved_bytes(tactic)
    if tactic.resident:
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


def registers_of(groups: int, gathers: bool) -> tuple[int, int]:
    return (_GATHERING_REGISTERS if gathers else _REGISTERS)[groups]


def _reserved_bytes(tactic: Tactic) -> int:
    return _RESERVED + tactic.n * _KEPT_BYTES


def _cycles(tactic: Tactic, problem: Problem, target: Target) -> float:
    """Loads, MMAs and epilogues overlap, so a tile costs the longest and a little of the rest."""
    rings, chunks = rings_of(tactic, problem.halo), problem.chunks(tactic)
    passes, depth = chunks * rings.taps, chunks * rings.taps * max(tactic.width, 32)
    mma = tactic.mma_cycles(depth) + passes * 30
    left, right = chunks * rings.left_rows * tactic.width, depth * tactic.n
    gathering = 1.3 if tactic.halo else 1.8 if problem.has_window else 1
    copies = (left * gathering + right * (not tactic.resident)) / 36 * (1.15 if tactic.width < 128 else 1)
    instructions = tactic.m * tactic.n * problem.epilogue_instructions
    epilogue = instructions / 128 * (1.3 if tactic.groups < 3 else 1.1) + 200
    each = max(mma + 0.6 * epilogue, copies, epilogue) + 0.15 * copies
    start = 1500 + (right / 80 if tactic.resident else 0) + epilogue / 2
    return math.ceil(problem.tiles(tactic) / target.processors) * each + start


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    tiled = for_warpgroups(step, tactic)
    epilogue, rings, column_tiles = tiled.epilogue, tiled.rings, tiled.column_tiles
    same_columns = tactic.resident or tiled.keeps_columns(target.processors * tactic.blocks)
    kept_bytes = epilogue.kept_bytes // epilogue.width
    copying, multiplying = registers_of(tactic.groups, tiled.gathers)
    fetched = epilogue.words(by_row=True) * tactic.slabs * tactic.n // (2 * epilogue.width)
    spare = (
        multiplying - len(step.products) * tactic.slabs * tactic.n // 2 - epilogue.words(by_row=False) - 24
    )
    constants = tiled.constants | {
        "RESIDENT": tactic.resident,
        "AHEAD": 0 < fetched <= spare,
        "KEEPS_COLUMNS": same_columns and epilogue.has_constant_columns and kept_bytes <= _KEPT_BYTES,
        "LEFT_SLOTS": tactic.left_slots,
        "LEFT_UNROLL": 4 if tactic.halo else 32,
        "RIGHT_SLOTS": tactic.right_slots,
        "COPY_REGISTERS": copying,
        "PRODUCT_REGISTERS": multiplying,
    }
    ring_bytes = tactic.left_slots * rings.left_bytes + tactic.right_slots * rings.right_bytes
    shared, warps = _reserved_bytes(tactic) + ring_bytes, 4 * (tactic.groups + 1)
    unit = Unit(
        "sm90_persistent", step.main.left.dtype, constants, tiled.members, warps, tactic.blocks, shared
    )
    persistence = Persistence(tactic.blocks, column_tiles if same_columns else 1)
    candidate = unit.candidate(tiled.arguments, tiled.tiles, str(tactic), target)
    return dataclasses.replace(candidate, persistence=persistence)
