"""Split-K GEMM for sm_90 that loads through TMA, for linear layers of few rows: see `sm90_tma_split.cuh`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm import sm90_split_k
from tensorkiln.backends.cuda.kernels.gemm.sm90_tma import WIDTH, map_functions, matrices_of
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, Tiled
from tensorkiln.backends.cuda.kernels.gemm.wgmma import instruction
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target

_RESERVED = 1536  # to align the ring buffer, and for the barriers
_MOST_SLOTS = 16


@dataclass(frozen=True)
class Tactic(sm90_split_k.Tactic):
    slots: int

    def bytes_for(self, products: int) -> int:
        return _RESERVED + self.inbox_bytes + self.slots * (self.m + products * self.n) * WIDTH

    def __str__(self) -> str:
        return f"streamed {self.m}x{self.n} k{self.split} s{self.slots}"


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """Only tactics that give each block an SM are offered."""
    matrices_of(step)
    problem, costs = Problem(step, dims), {}
    products, depth = problem.products, math.ceil(problem.depths[False][0] / WIDTH)
    splits = [split for split in ((1, 2, 3, 4, 6, 8) if products == 1 else (1,)) if depth % split == 0]
    if not problem.has_weights or problem.columns % 64:
        return []
    for groups, n, split, share in itertools.product((1, 2), (32, 64, 96, 128), splits, (1, 2, 3)):
        bare = Tactic(groups, 1, n, WIDTH, False, split, depth // split, 0)
        room = (target.shared_bytes + 1024) // share - 1024 - bare.bytes_for(products)
        slots = min(room // ((bare.m + products * n) * WIDTH), bare.chunks, _MOST_SLOTS)
        blocks = problem.tiles(bare) * split
        most = target.processors * (
            0.85 if split >= 4 else 1
        )  # large clusters leave some SMs of a group idle
        if slots >= min(3, bare.chunks) and blocks <= most and products * n <= 128:
            tactic = dataclasses.replace(bare, slots=slots)
            costs[tactic] = _cycles(tactic, problem, blocks)
    return ranked(costs, lambda tactic: (tactic.m, tactic.n, tactic.split), 0.05)


def _cycles(tactic: Tactic, problem: Problem, blocks: int) -> float:
    """Fitted on an H200, within transformers. SMs that a kernel leaves free let the next one start early."""
    copies = 80 * tactic.chunks * tactic.groups + 960 * (tactic.chunks / tactic.slots - 1)
    epilogue = 2.2 * tactic.n * (problem.epilogue_instructions + 1)
    return 1500 + copies + tactic.inbox_bytes / 55 + 18 * blocks + epilogue


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    tiled, dtype = Tiled(step, tactic, math.gcd(tactic.n, 64), tactic.split), step.main.left.dtype
    constants = tiled.constants | {
        "GROUPS": tactic.groups,
        "SLABS": 1,
        "SPLIT": tactic.split,
        "CHUNKS": tactic.chunks,
        "SLOTS": tactic.slots,
        "INBOX_BYTES": tactic.inbox_bytes,
        "CONSTANT_COLUMNS": tiled.epilogue.has_constant_columns,
    }
    members = [*tiled.members, *map_functions(step, tiled, tactic.m, tactic.n), instruction(dtype, tactic.n)]
    shared = tactic.bytes_for(len(step.products))
    unit = Unit("sm90_tma_split", dtype, constants, members, 4 * tactic.groups + 1, 1, shared, tactic.split)
    return unit.candidate(tiled.arguments, tiled.tiles, str(tactic), target)
