"""TMA GEMM for sm_90, for large matrix products and 1×1 convolutions: see `sm90_tma.cuh`."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import InexpressibleError, function
from tensorkiln.backends.cuda.codegen.cxx.operands import rows_of
from tensorkiln.backends.cuda.codegen.cxx.tensor_maps import Matrix, matrix_of
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import Expr, Var, delinearize, expr, exprs, extent_of
from tensorkiln.backends.cuda.ir.scalar import Scalar
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, Tiled
from tensorkiln.backends.cuda.kernels.gemm.wgmma import instruction, registers
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

WIDTH = 128  # bytes of K in a stage
_RESERVED = 1280  # to align the ring buffer, and for its barriers
_MOST_SLOTS = 8
# Consumer warpgroups, each one's slabs of 64 rows, its columns, and whether two take turns.
_SHAPES = (
    *((2, *tile, True) for tile in ((2, 128), (2, 192), (3, 128), (1, 256), (1, 192), (1, 128), (2, 64))),
    *((2, 1, n, False) for n in (256, 192, 128)),
    (3, 1, 192, False),
)


@dataclass(frozen=True)
class Tactic:
    """A cluster has `row_blocks` tiles one above the other, or `column_blocks` side by side."""

    groups: int
    slabs: int
    n: int
    ping_pong: bool
    row_blocks: int = 1
    column_blocks: int = 1
    width: int = WIDTH
    halo: bool = False

    @property
    def rows(self) -> int:
        """Of one block's tile."""
        return 64 * self.slabs * (1 if self.ping_pong else self.groups)

    @property
    def m(self) -> int:
        return self.rows * self.row_blocks

    def __str__(self) -> str:
        kind = "ping-pong" if self.ping_pong else f"g{self.groups}"
        return f"tma {self.rows}x{self.n} {kind} c{self.row_blocks}x{self.column_blocks}"


@memoized_by_step
def matrices_of(step: Gemm) -> list[Matrix]:
    """The left operand, and the right one of each product."""
    if extent_of(step.batch) != 1 or len({(each.left, each.depth) for each in step.products}) > 1:
        raise InexpressibleError("there is more than one left operand")
    k, found = Var("k", extent_of(step.main.depth)), []
    for operand, axes in (
        (step.main.left, step.rows),
        *((each.right, step.columns) for each in step.products),
    ):
        row = Var("row", _rows_held(operand, axes))
        places = {**delinearize(step.main.depth, expr(k)), **delinearize(axes, expr(row))}
        found.append(matrix_of(operand, places, row, k))
    return found


def _rows_held(operand: Scalar, axes: tuple[Var, ...]) -> Expr:
    """Weights may be padded with rows of zeros, to fill the last group of columns."""
    is_weights = operand.op == "load" and operand.stored.recipe and operand.index[:1] == exprs(axes)
    return operand.stored.shape[0] if is_weights else extent_of(axes)


@memoized_by_step
def _epilogue(step: Gemm) -> Epilogue:
    return Epilogue.widest(step, rows_of(step, None), 64)


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    matrices_of(step)
    problem, epilogue, costs = Problem(step, dims), _epilogue(step), {}
    if problem.depths[False][0] < WIDTH:
        return []
    for (groups, slabs, n, ping_pong), cluster in itertools.product(_SHAPES, ((1, 1), (2, 1), (1, 2))):
        tactic = Tactic(groups, slabs, n // problem.products, ping_pong, *cluster)
        in_pairs = math.ceil(problem.columns / tactic.n) % tactic.column_blocks == 0
        in_groups = tactic.n // tactic.row_blocks % (4 * epilogue.width) == 0
        if in_pairs and in_groups and tactic.n < 2 * problem.columns and _ahead(tactic, step) > 0:
            costs[tactic] = _cycles(tactic, step, problem, target)
    return ranked(costs, lambda tactic: (tactic.rows, tactic.n, tactic.ping_pong), 0.03)


def _ahead(tactic: Tactic, step: Gemm) -> int:
    """How many runs of a residual the registers hold beside the accumulators. Under 1, they would spill."""
    epilogue, sums = _epilogue(step), len(step.products) * tactic.slabs * tactic.n // 2
    spare = registers(tactic.groups)[1] - sums - epilogue.words(by_row=False) - 22
    each = epilogue.words(by_row=True) * 2 * tactic.slabs
    return spare // each if each else int(spare >= 0)


def _cycles(tactic: Tactic, step: Gemm, problem: Problem, target: Target) -> float:
    """Fitted to the layers of transformers and of ResNet-50 on an H200."""
    chunks, columns = problem.chunks(tactic) / problem.products, tactic.n * problem.products
    loaded = tactic.rows / tactic.column_blocks + columns / tactic.row_blocks
    loop = chunks * max(tactic.rows * columns / 32 + 150, loaded * WIDTH / 49)
    fetched = 4 * _epilogue(step).words(by_row=True) / _epilogue(step).width
    moved = fetched + sum(stored.dtype.itemsize for stored in step.writes())
    epilogue = tactic.rows * tactic.n * (0.005 * problem.epilogue_instructions + 0.046 * moved)
    waves = math.ceil(problem.tiles(tactic) * tactic.row_blocks / target.processors)
    start = 2300 + 300 * (tactic.column_blocks - 1) + 900 * (tactic.row_blocks - 1)
    if tactic.ping_pong:
        return start + waves * max(loop + epilogue / 2, loop / 2 + epilogue) + 1.5 * epilogue
    return start + waves * (loop + epilogue) * (1.06 if tactic.groups == 3 else 1)


def map_functions(step: Gemm, tiled: Tiled, rows: int, columns: int) -> list[str]:
    """The members that give the tensor maps, for copies of so many rows of each operand."""
    (left, *rights), arguments = matrices_of(step), tiled.arguments
    left_map = arguments.pointer(left.tiles(rows, WIDTH))
    maps = [arguments.pointer(right.permuted_tiles(columns, WIDTH, tiled.epilogue.width)) for right in rights]
    return [
        function("auto left_map()", [f"return {left_map};"]),
        function("auto right_map(int product)", [f"return product ? {maps[-1]} : {maps[0]};"]),
        *arguments.getters(left_start=left.start),
    ]


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    tiled = Tiled(step, tactic, 64, tactic.row_blocks)
    box = tactic.rows // tactic.column_blocks, tactic.n // tactic.row_blocks
    members = [*tiled.members, *map_functions(step, tiled, *box), instruction(step.main.left.dtype, tactic.n)]
    epilogue, arguments, dtype = tiled.epilogue, tiled.arguments, step.main.left.dtype
    kept = 2 * tactic.n // epilogue.width * epilogue.kept_bytes
    slot_bytes = (tactic.rows + len(step.products) * tactic.n) * WIDTH
    slots = min((target.shared_bytes - _RESERVED - kept) // slot_bytes, _MOST_SLOTS)
    copying, multiplying = registers(tactic.groups)
    constants = tiled.constants | {
        "GROUPS": tactic.groups,
        "SLABS": tactic.slabs,
        "PING_PONG": tactic.ping_pong,
        "ROW_BLOCKS": tactic.row_blocks,
        "COLUMN_BLOCKS": tactic.column_blocks,
        "SLOTS": slots,
        "KEPT_BYTES": kept,
        "CONSTANT_COLUMNS": epilogue.has_constant_columns,
        "AHEAD": _ahead(tactic, step),
        "COPY_REGISTERS": copying,
        "PRODUCT_REGISTERS": multiplying,
    }
    cluster, shared = tactic.row_blocks * tactic.column_blocks, _RESERVED + kept + slots * slot_bytes
    unit = Unit("sm90_tma", dtype, constants, members, 4 * (tactic.groups + 1), 1, shared, cluster)
    candidate = unit.candidate(arguments, tiled.tiles, str(tactic), target)
    return dataclasses.replace(candidate, persistence=Persistence(1, cluster))
