"""Multistage `mma.sync` GEMM for Turing, Ampere, Ada and sm_120: see `mma_sync.cuh`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.pieces import hoisted_piece_functions
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import extent_of, power_of_two
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.ir.storage import round_up
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, Rings, Tiled, rings_of
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

# The tile of a block, that of each of its warps, and how many sets of warps split K.
_SHAPES = (
    *(
        (rows * m, n, m, 64, 1)
        for m in (32, 48, 64, 80)
        for rows, n in ((4, 128), (2, 256), (2, 128), (4, 64), (8, 64))
    ),
    *((m, n, 112, 32, 1) for m, n in ((224, 128), (448, 64), (112, 128), (224, 64))),
    *((4 * m, n, m, n, 1) for m in (32, 64) for n in (16, 32)),
    (64, 64, 32, 32, 1),
    (64, 32, 16, 32, 1),
    (64, 64, 32, 32, 2),
    (64, 32, 32, 32, 4),
    (32, 32, 16, 32, 4),
    (16, 32, 16, 32, 4),
    (32, 16, 32, 16, 4),
)
_SYSTEM_BYTES = 1024  # of shared memory, which the driver takes for each block from sm_80 on
_KEPT_BYTES = 8  # for the scale and bias of one column, in each product
_MOST_STAGES = 5
_MOST_TAPS = 16  # in one stage, whose MMAs are unrolled
_MOST_PASSES = 16  # of a copy, in each of which a thread keeps the address of a row
_OTHER_REGISTERS = 28  # of a thread, for addresses and counters


@dataclass(frozen=True)
class Tactic:
    """`blocks` share an SM. A stage has `taps` of a halo. With `resident`, a block keeps all its weights."""

    m: int
    n: int
    warp_m: int
    warp_n: int
    slices: int
    width: int
    halo: bool
    taps: int = 1
    resident: bool = False
    blocks: int = 1
    stages: int = 2

    @property
    def warps(self) -> int:
        return self.m // self.warp_m * self.n // self.warp_n * self.slices

    @property
    def registers(self) -> int:
        """The most that a thread may have."""
        return min(2048 // (self.warps * self.blocks) // 8 * 8, 255)

    @property
    def inbox_bytes(self) -> int:
        return (self.slices - 1) * self.m * self.n * 4

    def slots(self, rings: Rings, chunks: int) -> tuple[int, int]:
        """Of the left operand, which serves all the stages of its chunk, and of the right."""
        left = 1 + math.ceil((self.stages - 1) * self.taps / rings.taps)
        return left, chunks if self.resident else self.stages

    def shared_bytes(self, problem: Problem) -> int:
        rings = rings_of(self, problem.halo)
        left, right = self.slots(rings, problem.chunks(self))
        operands = left * rings.left_bytes + right * self.taps * rings.right_bytes
        return operands + self.inbox_bytes + self.n * _KEPT_BYTES * problem.products

    def __str__(self) -> str:
        tiles = f"{self.m}x{self.n}x{self.width} by {self.warp_m}x{self.warp_n}"
        kinds = f" halo t{self.taps}" * self.halo + " resident" * self.resident
        return f"mma {tiles} b{self.blocks} s{self.stages}{kinds}" + f" split k{self.slices}" * (
            self.slices > 1
        )


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    problem, costs = Problem(step, dims), {}
    can_stay = problem.has_weights and extent_of(step.batch) == 1
    for shape, blocks in itertools.product(_shapes(problem, can_stay), (1, 2, 3, 4)):
        tactic = _with_stages(dataclasses.replace(shape, blocks=blocks), problem, target)
        residual = problem.has_residual * shape.warp_m * shape.warp_n // 128  # its registers
        if tactic is None or _spare_registers(tactic, problem, target) < residual:
            continue
        too_wide = tactic.resident and problem.columns > tactic.n * target.processors
        if not too_wide and (blocks == 1 or problem.tiles(tactic) > (blocks - 1) * target.processors):
            costs[tactic] = _cycles(tactic, problem, target)
    return ranked(costs, lambda tactic: (tactic.m, tactic.n, tactic.warps, tactic.halo), 0.06)


def _shapes(problem: Problem, can_stay: bool) -> Iterator[Tactic]:
    for (m, n, warp_m, warp_n, slices), halo in itertools.product(_SHAPES, problem.depths):
        if n > max(power_of_two(problem.columns), 16) or (slices > 1 and problem.products > 1):
            continue
        widths = problem.widths(halo)
        if slices > 1:
            widths = [width for width in (32 * slices, 64 * slices) if width <= min(problem.depths[halo])]
        elif halo and min(widths) == 64:
            widths = [*widths, 32]
        for width in widths:
            shape = Tactic(m, n, warp_m, warp_n, slices, width, halo)
            every = rings_of(shape, problem.halo).taps
            if rings_of(shape, problem.halo).left_bytes * problem.products > _MOST_PASSES * 512 * shape.warps:
                continue
            line = problem.halo.wide if problem.halo else 1
            for taps in sorted({1, line, every}):
                if every % taps == 0 and taps <= _MOST_TAPS:
                    yield dataclasses.replace(shape, taps=taps)
            if can_stay and every <= _MOST_TAPS:
                yield dataclasses.replace(shape, taps=every, resident=True)


def _with_stages(tactic: Tactic, problem: Problem, target: Target) -> Tactic | None:
    """As many stages as fit, and as a block can use."""
    rings, chunks = rings_of(tactic, problem.halo), problem.chunks(tactic)
    system = 0 if target.native == "turing" else _SYSTEM_BYTES
    room = (target.shared_bytes + system) // tactic.blocks - system
    tiles = max(math.ceil(problem.tiles(tactic) / (target.processors * tactic.blocks)), 1)
    if problem.has_residual:  # it is prefetched with a tile's first stage, which must not be too soon
        tiles = min(tiles, 2)
    useful = tiles * chunks * rings.taps // tactic.taps + 1
    most = 2 if target.native == "turing" else min(_MOST_STAGES, useful)
    deepest_first = (dataclasses.replace(tactic, stages=stages) for stages in range(most, 1, -1))
    return next((each for each in deepest_first if each.shared_bytes(problem) <= room), None)


def _spare_registers(tactic: Tactic, problem: Problem, target: Target) -> int:
    sums = problem.products * tactic.warp_m * tactic.warp_n // 32
    operands, columns = (tactic.warp_m + tactic.warp_n) // 4, problem.products * tactic.warp_n * 9 // 16
    if target.native == "turing":  # a stage passes through registers
        rings = rings_of(tactic, problem.halo)
        stage = rings.left_bytes + tactic.taps * rings.right_bytes * (not tactic.resident)
        operands += stage // (128 * tactic.warps) + _OTHER_REGISTERS
    return tactic.registers - sums - max(operands, columns) - _OTHER_REGISTERS


def _cycles(tactic: Tactic, problem: Problem, target: Target) -> float:
    """An SM's time. Other instructions hardly overlap with MMAs, but blocks hide each other's waits."""
    rings, chunks = rings_of(tactic, problem.halo), problem.chunks(tactic)
    stages, depth = chunks * rings.taps // tactic.taps, chunks * rings.taps * max(tactic.width, 32)
    area, each = tactic.m * tactic.n, max(math.ceil(problem.tiles(tactic) / target.processors), 1)
    left, right = chunks * rings.left_bytes, depth * tactic.n * (not tactic.resident)
    together, gathers = min(tactic.blocks, each), problem.has_window and not tactic.halo
    mma = area * depth / min(target.int8_macs, 2560)
    fragments = area * depth * (1 / tactic.warp_m + 1 / tactic.warp_n) / 1000
    addresses = (left * (2.5 if gathers else 1) + right) / 350 + stages * tactic.warps * 10
    epilogue = area * problem.epilogue_instructions / 120 + tactic.inbox_bytes / 32
    busy = mma + fragments + addresses + epilogue + (100 * stages + epilogue / 2) / together**2
    copies = (left + right) / 24 * (1.15 if tactic.width < 128 else 1)
    latency = stages * 700 / ((tactic.stages - 1) * together)
    start = 3000 + depth * tactic.n * tactic.resident * together / 40
    return each * (max(busy, copies, latency) + 0.15 * (copies + latency)) + start


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    tiled, problem = Tiled(step, tactic, tactic.warp_n), Problem(step, {})
    epilogue, chunks = tiled.epilogue, problem.chunks(tactic)
    same_columns = tactic.resident or tiled.keeps_columns(target.processors * tactic.blocks)
    columns = epilogue.words(by_row=False)
    can_keep = (
        epilogue.has_constant_columns
        and 0 < round_up(4 * columns, 16) <= _KEPT_BYTES * problem.products * epilogue.width
    )
    fetched = epilogue.words(by_row=True) * tactic.warp_m * tactic.warp_n // (32 * epilogue.width)
    left_slots, right_slots = tactic.slots(tiled.rings, chunks)
    constants = tiled.constants | {
        "TURING": target.native == "turing",
        "WARP_M": tactic.warp_m,
        "WARP_N": tactic.warp_n,
        "SLICES": tactic.slices,
        "STAGES": tactic.stages,
        "STAGE_TAPS": tactic.taps,
        "LEFT_BLOCK": math.gcd(extent_of(step.main.depth[-1:]).usual * step.main.left.dtype.itemsize, 256),
        "PREFETCH": fetched > 0,
        "LEFT_SLOTS": left_slots,
        "RIGHT_SLOTS": right_slots,
        "INBOX_BYTES": tactic.inbox_bytes,
        "RESIDENT": tactic.resident,
        "AHEAD": 0 < fetched <= _spare_registers(tactic, problem, target),
        "KEEPS_COLUMNS": same_columns and can_keep,
    }
    shared = tactic.shared_bytes(problem)
    members = [*tiled.members, *hoisted_piece_functions(tiled.arguments, tiled.operands)]
    unit = Unit("mma_sync", step.main.left.dtype, constants, members, tactic.warps, tactic.blocks, shared)
    candidate = unit.candidate(tiled.arguments, tiled.tiles, str(tactic), target)
    persistence = Persistence(tactic.blocks, tiled.column_tiles if same_columns else 1)
    return dataclasses.replace(candidate, persistence=persistence)
