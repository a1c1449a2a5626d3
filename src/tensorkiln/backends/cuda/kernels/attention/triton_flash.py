"""Flash attention in Triton (Dao et al., 2022, with the loop order of FlashAttention-2: Dao, 2023).

A block takes a tile of queries, and passes over the keys once with an online softmax: the accumulator is
rescaled whenever the running maximum rises. FP32 operands use TF32x3.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source, triton_type
from tensorkiln.backends.cuda.codegen.triton.tile import Tile, loop_side, side
from tensorkiln.backends.cuda.ir.index import (
    Expr,
    ceil_div,
    delinearize,
    expr,
    extent_of,
    extents,
    highest,
    power_of_two,
)
from tensorkiln.backends.cuda.ir.scalar import literal, neutral, result
from tensorkiln.backends.cuda.ir.steps import QK, Attention
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_LOG2_E = 1.4426950408889634


@dataclass(frozen=True)
class Tactic:
    rows: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"attention {self.rows}x{self.keys} w{self.warps} s{self.stages}"


def _width(size: Expr) -> int:
    return max(power_of_two(int(highest(size))), 16)


def tactics(step: Attention, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    batch, rows, keys = extents(dims, step.axes[:-2], step.axes[-2:-1], [step.key])
    depth, columns = _width(extent_of(step.qk.depth)), _width(step.axes[-1].extent)
    itemsize = step.value.dtype.itemsize * (2 if step.value.dtype == DType.FLOAT32 else 1)
    costs = {}
    for (m, warps), n in itertools.product(
        ((128, 8), (128, 4), (64, 4), (32, 2), (16, 2)), (16, 32, 64, 128)
    ):
        stages = min(3, math.ceil(keys / n))
        shared = (m * depth + stages * n * (depth + columns)) * itemsize
        registers = m * (n + columns) * itemsize / (64 * warps)
        if (shared > target.shared_bytes * 0.7 or registers > 160) and (m, n) != (16, 16):
            continue
        blocks = batch * math.ceil(rows / m)
        work = (m + 32) * (math.ceil(keys / n) * (n + 12) + 32) * (1 + (m < 64) + registers / 400)
        costs[Tactic(m, n, warps, stages)] = math.ceil(blocks / target.processors) * work
    return sorted(costs, key=costs.__getitem__)


def write(step: Attention, tactic: Tactic, target: Target) -> Candidate:
    source, dtype = Source(target), step.value.dtype
    *batch, row, column = step.axes
    number, row_tile = source.grid(extent_of(batch), ceil_div(row.extent, tactic.rows))
    fixed, zero, depth = delinearize(batch, number), literal(0, dtype), step.qk.depth
    rows = side(source, "m", (row,), row_tile, tactic.rows, 0)
    columns = side(source, "n", (column,), expr(0), _width(column.extent), 1)
    qk_zero, depth_width = (
        literal(0, step.qk.left.dtype),
        max(_width(extent_of(depth)), 32 // step.qk.left.dtype.itemsize),
    )
    across, down = (
        side(source, name, depth, expr(0), depth_width, way) for name, way in (("da", 1), ("db", 0))
    )
    option = 'input_precision="tf32x3"' if dtype == DType.FLOAT32 else ""
    output = Tile(source, rows, columns, fixed)

    query = Tile(source, rows, across, fixed).whole(step.qk.left, qk_zero)
    source.line(f'top = tl.full(({tactic.rows}, 1), float("-inf"), tl.float32)')
    source.line(f"total = tl.full(({tactic.rows}, 1), 0, tl.float32)")
    source.line(f"acc = tl.full({output.shape}, 0, tl.float32)")
    with source.loop(ceil_div(step.key.extent, tactic.keys)) as turn:
        keys_across = loop_side(source, "ka", (step.key,), turn, tactic.keys, 1)
        keys_down = loop_side(source, "kb", (step.key,), turn, tactic.keys, 0)
        keys = Tile(source, down, keys_across, fixed).whole(step.qk.right, qk_zero)
        values = Tile(source, keys_down, columns, fixed).whole(step.value, zero)
        scores = Tile(source, rows, keys_across, fixed)
        qk = source.assign(f"tl.dot({{}}, {{}}, {option * (step.qk.left.dtype == dtype)})", query, keys)
        scores.provide(QK, Code(qk.text, qk.varies - {across.name, down.name}))
        score = scores.whole(step.score, neutral("max", DType.FLOAT32))
        for line in (
            f"higher = tl.maximum(top, combine_max({score}, 1))",
            'base = tl.where(higher == float("-inf"), 0.0, higher)',
            f"weights = quick_exp2(({score} - base) * {_LOG2_E})",
            f"fade = quick_exp2((top - base) * {_LOG2_E})",
            "top = higher",
            "total = total * fade + combine_add(weights, 1)",
            f"acc = tl.dot(weights.to({triton_type(dtype)}), {values}, acc * fade, {option})",
        ):
            source.line(line)
    mean = "acc * (1.0 / total)"
    source.line(f"mean = tl.where(total > 0, {mean}, 0.0)" if step.empty_is_zero else f"mean = {mean}")
    output.provide(result(DType.FLOAT32), Code("mean", output.lanes))
    for store in step.stores:
        output.store(store)
    return source.finish(f"attention_{dtype}", str(tactic), tactic.warps, tactic.stages)
