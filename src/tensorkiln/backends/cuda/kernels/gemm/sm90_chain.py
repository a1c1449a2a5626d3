"""Back-to-back GEMMs for sm_90, of which the second reads the first from registers: see `sm90_chain.cuh`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import InexpressibleError
from tensorkiln.backends.cuda.codegen.cxx.operands import halo_of, operands_of, rows_of
from tensorkiln.backends.cuda.codegen.cxx.pieces import piece_functions, right_function
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit, constant_members
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import extent_of
from tensorkiln.backends.cuda.ir.steps import Chain
from tensorkiln.backends.cuda.ir.storage import lanes, round_up
from tensorkiln.backends.cuda.kernels.gemm.sm90_persistent import registers_of
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, Tiled, rings_of
from tensorkiln.backends.cuda.kernels.gemm.wgmma import Tiling, instruction
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

_RESERVED = 1280  # to align the operands, and for the barriers
_RUN_BYTES = 64  # of the first layer's result in one row, which four threads hold
_MOST_SLOTS, _MOST_COLUMNS = 6, 256
_OTHER_REGISTERS = 8
_ENOUGH_AHEAD = 32  # registers with reads in flight, which keep the memory busy


@dataclass(frozen=True)
class Tactic(Tiling):
    """The first epilogue reads what it adds so many tiles of columns `ahead`."""

    slots: int
    ahead: int

    def __str__(self) -> str:
        return f"chain {self.m}x{self.n}x{self.width} s{self.slots} a{self.ahead}" + " halo" * self.halo


@dataclass(frozen=True)
class _Epilogues:
    first: Epilogue
    second: Epilogue
    n: int  # the columns of the second layer's one tile
    kept_bytes: int


@memoized_by_step
def _epilogues(step: Chain) -> _Epilogues:
    first, second = step.first, step.second
    rows, columns = rows_of(first, halo_of(first)), extent_of(second.columns).usual
    n = round_up(columns, 32 if columns > 16 else 16)
    own = Epilogue(first, rows, lanes(step.link.target.dtype), step.link, step.link in step.stores)
    following = Epilogue.widest(second, rows, math.gcd(n, 64))
    if n > _MOST_COLUMNS or not (own.can_pass_on and own.has_constant_columns):
        raise InexpressibleError("the first result cannot stay in registers")
    if not following.has_constant_columns:
        raise InexpressibleError("the second epilogue's columns are computed")
    kept = extent_of(first.columns).usual // own.width * own.kept_bytes
    return _Epilogues(own, following, n, kept + n // following.width * following.kept_bytes)


def tactics(step: Chain, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """Those that leave the fewest SMs idle come first, and then those with the most columns in their MMAs."""
    problem, epilogues, found = Problem(step.first, dims), _epilogues(step), []
    halo, itemsize = problem.halo is not None, step.link.target.dtype.itemsize
    sizes = [n for n in (128, 64, 32) if problem.columns % n == 0 and n * itemsize % _RUN_BYTES == 0]
    for groups, n in itertools.product((3, 2, 1), sizes):
        tilings = (Tiling(groups, 1, n, width, halo) for width in problem.widths(halo))
        tiling = min(tilings, key=lambda each: problem.chunks(each) * each.width)
        fixed, slot = _shared_bytes(tiling, problem, epilogues)
        tiles = problem.tiles(tiling) * n // problem.columns
        slots = min((target.shared_bytes - fixed) // slot, _MOST_SLOTS)
        held = (problem.products * n + epilogues.n) // 2 + n * itemsize // 8
        spare = registers_of(groups, not halo and problem.has_window)[1] - held - _OTHER_REGISTERS
        spare -= epilogues.first.words(by_row=False)
        each = epilogues.first.words(by_row=True) * n // (2 * epilogues.first.width)
        ahead = [a for a in (1, 2, 3, 4) if problem.columns // n % a == 0 and a * each <= spare]
        if slots >= 2 and ahead and (groups > 1 or tiles <= target.processors):
            enough = next((a for a in ahead if not 0 < a * each < _ENOUGH_AHEAD), ahead[-1])
            slots = min(slots, max(math.ceil(tiles / target.processors), 2))
            idle = max(target.processors - tiles, 0)
            found.append(((idle, -n * groups), Tactic(**vars(tiling), slots=slots, ahead=enough)))
    return [tactic for _, tactic in sorted(found, key=lambda each: each[0])]


def _shared_bytes(tiling: Tiling, problem: Problem, epilogues: _Epilogues) -> tuple[int, int]:
    """Those that a block always needs, and those of one more slot for the left operand."""
    rings, chunks = rings_of(tiling, problem.halo), problem.chunks(tiling)
    weights = problem.columns // tiling.n * chunks * rings.taps * rings.right_bytes
    following = problem.columns // epilogues.first.width * 16 * epilogues.n
    return _RESERVED + weights + following + epilogues.kept_bytes, chunks * rings.left_bytes


def write(step: Chain, tactic: Tactic, target: Target) -> Candidate:
    first, second, epilogues = step.first, step.second, _epilogues(step)
    tiled, problem = Tiled(first, tactic, tactic.n, epilogue=epilogues.first), Problem(first, {})
    arguments, dtype = tiled.arguments, first.main.left.dtype
    copying, multiplying = registers_of(tactic.groups, tiled.gathers and problem.has_window)
    constants = tiled.constants | {
        "GROUPS": tactic.groups,
        "SLABS": 1,
        "CHUNKS": problem.chunks(tactic),
        "AHEAD": tactic.ahead,
        "LEFT_SLOTS": tactic.slots,
        "LEFT_UNROLL": 4,
        "KEPT_BYTES": epilogues.kept_bytes,
        "COPY_REGISTERS": copying,
        "PRODUCT_REGISTERS": multiplying,
    }
    members = [*tiled.members, *piece_functions(arguments, tiled.operands), instruction(dtype, tactic.n)]
    following = [
        *constant_members({"N": epilogues.n, "V": epilogues.second.width, "SLABS": 1, "PRODUCTS": 1}),
        epilogues.second.text(arguments, epilogues.n),
        right_function(arguments, [operands_of(second, second.main, None, _RUN_BYTES, epilogues.n)]),
        instruction(dtype, epilogues.n, from_registers=True),
    ]
    fixed, slot = _shared_bytes(tactic, problem, epilogues)
    warps, shared = 4 * (tactic.groups + 1), fixed + tactic.slots * slot
    unit = Unit(
        "sm90_chain", dtype, constants, members, warps, 1 + (tactic.groups == 1), shared, 1, following
    )
    candidate = unit.candidate(arguments, tiled.tiles, str(tactic), target)
    return dataclasses.replace(candidate, persistence=Persistence(1, 1))
