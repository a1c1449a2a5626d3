"""Low-latency split-K GEMM for sm_90, for layers too small to fill the GPU: see `sm90_split_k.cuh`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.operands import Halo, halo_of
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, rings_of
from tensorkiln.backends.cuda.kernels.gemm.wgmma import Tiling, for_warpgroups, tilings
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target

_RESERVED = 1536  # to align the operands, and for the barriers
_START = 6  # cycles for the GPU to start one more block
_MOST_BLOCKS = 4  # on one SM
_MOST_COPIES = 32  # for one thread, which holds the address of each


@dataclass(frozen=True)
class Tactic(Tiling):
    """A cluster of `split` blocks shares a tile, and each takes `chunks` of K."""

    split: int
    chunks: int

    @property
    def inbox_bytes(self) -> int:
        return math.ceil(4 * self.groups / self.split) * (self.split - 1) * 64 * self.n

    def shared_bytes(self, halo: Halo | None) -> int:
        rings = rings_of(self, halo)
        return (
            _RESERVED + self.inbox_bytes + self.chunks * (rings.left_bytes + rings.taps * rings.right_bytes)
        )

    def __str__(self) -> str:
        return f"split-k {self.m}x{self.n}x{self.width} k{self.split}" + " halo" * self.halo


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """Only tactics that run in a single wave are offered."""
    problem, costs = Problem(step, dims), {}
    if not problem.has_weights:
        return []
    for tactic in _shapes(problem, len(step.products)):
        tiles = problem.tiles(tactic)
        each = max(math.ceil(tiles * tactic.split / target.processors), 1)
        taken = each * (tactic.shared_bytes(problem.halo) + 1024) / (target.shared_bytes + 1024)
        if taken <= 1 and each * tactic.groups <= _MOST_BLOCKS:
            costs[tactic] = _cycles(tactic, problem, each, taken) + _START * tiles * tactic.split
    return ranked(costs, lambda tactic: (tactic.m, tactic.n, tactic.split), 0.2)


def _shapes(problem: Problem, gemms: int) -> Iterator[Tactic]:
    splits = (1, 2, 3, 4, 8) if gemms == 1 else (1,)
    for tiling, split in itertools.product(tilings(problem, groups=(1, 2), slabs=(1,)), splits):
        chunks, rest = divmod(problem.chunks(tiling), split)
        passes = math.ceil(rings_of(tiling, problem.halo).left_bytes / (2048 * tiling.groups))
        if not rest and chunks * passes <= _MOST_COPIES and gemms * tiling.n <= 128:
            yield Tactic(**vars(tiling), split=split, chunks=chunks)


def _cycles(tactic: Tactic, problem: Problem, each: int, taken: float) -> float:
    """An SM runs `each` blocks, which use the share `taken` of its shared memory.

    With enough to spare, the weights load while the kernel before still runs.
    """
    rings = rings_of(tactic, problem.halo)
    depth = tactic.chunks * rings.taps * max(tactic.width, 32)
    copies = each * tactic.chunks * rings.left_bytes / 48 + 30 * tactic.chunks + 150 * (tactic.width < 128)
    mma = each * tactic.mma_cycles(depth)
    weights = each * depth * tactic.n / 48 * (0.4 if taken > 0.5 else 0.05)
    exchange = 250 + 100 * tactic.split + each * tactic.inbox_bytes / 28 if tactic.split > 1 else 0
    epilogue = tactic.n / 2 * problem.epilogue_instructions * (1 + each * tactic.groups / tactic.split)
    return 2000 + copies + 0.6 * mma + weights + exchange + 0.5 * epilogue


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    tiled = for_warpgroups(step, tactic, tactic.split)
    shared = tactic.shared_bytes(halo_of(step))
    constants = tiled.constants | {
        "SPLIT": tactic.split,
        "CHUNKS": tactic.chunks,
        "INBOX_BYTES": tactic.inbox_bytes,
        "CONSTANT_COLUMNS": tiled.epilogue.has_constant_columns,
    }
    warps = 4 * tactic.groups
    unit = Unit(
        "sm90_split_k", step.main.left.dtype, constants, tiled.members, warps, 1, shared, tactic.split
    )
    return unit.candidate(tiled.arguments, tiled.tiles, str(tactic), target)
