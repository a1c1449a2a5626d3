"""A tiled, software-pipelined GEMM in Triton, for any GPU and for operands of any form.

FP32 uses TF32x3: each operand is split into two TF32 parts, and three tensor-core GEMMs recover FP32's
accuracy (Ootomo and Yokota, 2022).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source, triton_type
from tensorkiln.backends.cuda.codegen.triton.tile import Side, Tile, loop_side, side
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Var,
    delinearize,
    extent_of,
    extents,
    power_of_two,
    tile_count,
)
from tensorkiln.backends.cuda.ir.scalar import literal, loads, node, result, walk
from tensorkiln.backends.cuda.ir.steps import DotProduct, Gemm
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_SHAPES = (
    *((16, n, 2) for n in (16, 32)),
    *((m, n, 4) for m, n in ((16, 64), (32, 32), (32, 64), (256, 16), (256, 32))),
    *((m, n, 4) for m in (64, 128) for n in (16, 32, 64, 128)),
    *((m, n, 8) for m, n in ((128, 64), (128, 128), (128, 256), (256, 64), (256, 128))),
)


@dataclass(frozen=True)
class Tactic:
    """With `early`, the epilogue's loads are issued before the main loop."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    early: bool

    def __str__(self) -> str:
        return f"triton {self.m}x{self.n}x{self.k} w{self.warps} s{self.stages}" + " early" * self.early


@dataclass(frozen=True)
class _Problem:
    batch: int
    m: int
    n: int
    k: int
    run: int  # the length of the innermost axis of K
    itemsize: int


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    batch, m, n = extents(dims, step.batch, step.rows, step.columns)
    k, run = extents(dims, step.main.depth, step.main.depth[-1:])
    problem = _Problem(batch, m, n, k, run, step.main.left.dtype.itemsize)
    if target.arch < 80:
        return [Tactic(*tile, 16, 4, 1, early=False) for tile in _plain_tiles(problem, target)]
    least = max(32 // problem.itemsize, 16)
    depths = [size for size in (16, 32, 64, 128, 256, 512) if least <= size <= max(power_of_two(k), least)]
    costs = {}
    for (rows, columns, warps), depth, stages in itertools.product(_SHAPES, depths, (2, 3, 4, 6)):
        if columns > max(power_of_two(n), 16) or depth * problem.itemsize > (512 if rows < 64 else 256):
            continue
        if rows * columns * len(step.products) > 4096 * warps:
            continue
        early = rows * columns <= 1024 * warps
        tactic = Tactic(rows, columns, depth, warps, min(stages, math.ceil(k / depth)), early)
        if _shared_bytes(problem, tactic) <= target.shared_bytes - 8192:
            costs[tactic] = _cycles(problem, tactic, target)
    return ranked(costs, lambda tactic: (tactic.m, tactic.n, tactic.warps), 0.15)


def _plain_tiles(problem: _Problem, target: Target) -> list[tuple[int, int]]:
    """With no tensor cores: the largest tile that still gives every SM work, and then the others."""
    tiles = [
        (m, n) for m, n in ((128, 64), (64, 64), (64, 32), (64, 16), (32, 16)) if n < max(2 * problem.n, 17)
    ]
    work = problem.batch * problem.m * problem.n / target.processors
    return sorted(tiles, key=lambda tile: max(tile[0] * tile[1] - work, 0))


def _shared_bytes(problem: _Problem, tactic: Tactic) -> int:
    copies = 2 if problem.itemsize == 4 else 1  # FP32 is split into two TF32 parts
    return (tactic.stages + copies - 1) * tactic.k * (tactic.m + tactic.n) * problem.itemsize


def _cycles(problem: _Problem, tactic: Tactic, target: Target) -> float:
    blocks = problem.batch * math.ceil(problem.m / tactic.m) * math.ceil(problem.n / tactic.n)
    passes = math.ceil(problem.k / tactic.k)
    depth_bytes = passes * tactic.k * problem.itemsize
    area, threads = tactic.m * tactic.n, 32 * tactic.warps
    registers = area / threads * (2 if problem.itemsize == 4 else 1) + 48
    resident = max(
        1, min(target.shared_bytes // _shared_bytes(problem, tactic), 65536 // (registers * threads))
    )
    mma = area * depth_bytes * (3 if problem.itemsize == 4 else 1) / target.int8_macs
    copies = (tactic.m + tactic.n) * depth_bytes / 48
    addresses = passes * (20 if problem.run % tactic.k == 0 else 40)
    loop = max(mma * (2 if tactic.m < 64 else 1), copies) + addresses
    busy = loop + area / 16 + 150
    alone = 1500 + loop + passes * (40 + 300 / max(tactic.stages - 1, 1)) + area * 12 / threads
    each = math.ceil(blocks / target.processors)
    # A block alone on its SM hides no latency, and only tiles of 64 rows or more get the fastest MMAs.
    penalty = (
        (1 + (registers > 255)) * (1.3 if resident < 2 and each > 1 else 1) * (1.1 if tactic.m < 64 else 1)
    )
    penalty *= 1.1 if tactic.stages == 2 < passes else 1
    return (max(each * busy, math.ceil(each / resident) * alone) + each * busy / 4) * penalty


def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    source = Source(target)
    counts = (extent_of(step.batch), tile_count(step.rows, tactic.m), tile_count(step.columns, tactic.n))
    batch, row_tile, column_tile = source.grid(*counts)
    fixed = delinearize(step.batch, batch)
    rows = side(source, "m", step.rows, row_tile, tactic.m, 0)
    columns = side(source, "n", step.columns, column_tile, tactic.n, 1)
    output = Tile(source, rows, columns, fixed)
    dtype = step.accumulator

    zeros = f"tl.full({output.shape}, 0, {triton_type(dtype)})"
    source.line(f"acc = {zeros}")
    if step.side is not None:
        width = max(min(tactic.k, power_of_two(extent_of(step.side.depth).usual)), 32)
        _accumulate(source, target, step.side, "i", width, rows, columns, fixed)
        source.line(f"side, acc = acc, {zeros}")
        output.provide(node("side", dtype), Code("side", output.lanes))
    if step.start is not None:
        width = extent_of(step.start.depth).usual
        _accumulate(source, target, step.start, "j", min(width & -width, 128), rows, columns, fixed)
        source.line(f"acc = acc * {int(step.padding)}")
    if tactic.early:
        for load in sorted(loads(*step.values), key=lambda load: load.stored.role != "constant"):
            if not any(value.op in ("result", "side") for value in walk(load)):
                output.value(load)
    _accumulate(source, target, step.main, "k", tactic.k, rows, columns, fixed)
    output.provide(result(dtype), Code("acc", output.lanes))
    for store in step.stores:
        output.store(store)
    return source.finish(f"gemm_{step.main.left.dtype}", str(tactic), tactic.warps, tactic.stages)


def _accumulate(
    source: Source,
    target: Target,
    product: DotProduct,
    name: str,
    width: int,
    rows: Side,
    columns: Side,
    fixed: dict[Var, Expr],
) -> None:
    dtype = product.left.dtype
    zero = literal(0, dtype)
    with source.loop(tile_count(product.depth, width)) as step:
        across = loop_side(source, f"{name}a", product.depth, step, width, 1)
        down = loop_side(source, f"{name}b", product.depth, step, width, 0)
        left = Tile(source, rows, across, fixed).whole(product.left, zero)
        right = Tile(source, down, columns, fixed).whole(product.right, zero)
        source.line("acc = " + dot_instruction(dtype, target).format(left, right))


def dot_instruction(dtype: DType, target: Target) -> str:
    """`acc` plus a product, with a field for each operand."""
    if target.arch >= 80:
        option = {DType.INT8: "out_dtype=tl.int32", DType.FLOAT32: 'input_precision="tf32x3"'}.get(dtype, "")
        return f"tl.dot({{}}, {{}}, acc, {option})"
    # Triton has no tensor cores here, and no integer `dot`. The sums of one K step are exact in FP32.
    product = 'tl.dot({}.to(tl.float32), {}.to(tl.float32), input_precision="ieee")'
    return f"acc + {product}.to(acc.dtype)"
