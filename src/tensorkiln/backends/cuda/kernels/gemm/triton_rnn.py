"""One time step of a recurrent layer in Triton, for a loop's kernel: the gates are the epilogue of the GEMM.

A block has a tile of samples and units. The gates of a unit are neighbouring columns of its accumulator.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source
from tensorkiln.backends.cuda.codegen.triton.tile import Tile, loop_side, side
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, exprs, extents, power_of_two
from tensorkiln.backends.cuda.ir.loops import Cell, Loop, gate, state
from tensorkiln.backends.cuda.ir.scalar import literal, load, loads, rewrite, within
from tensorkiln.backends.cuda.ir.steps import Store
from tensorkiln.backends.cuda.kernels.gemm.triton_gemm import dot_instruction
from tensorkiln.backends.cuda.targets import Target

_LEAST = 16  # of each side of a `dot`
_TILES = ((16, 32), (16, 64), (32, 64), (64, 64), (64, 128))


@dataclass(frozen=True)
class Tactic:
    """`n` counts the columns of all gates."""

    m: int
    n: int
    k: int
    stages: int

    def __str__(self) -> str:
        return f"rnn {self.m}x{self.n}x{self.k}"


def tactic_for(step: Loop, cell: Cell, target: Target, dims: Mapping[str, int]) -> Tactic:
    """A time step is short, so the smallest tile that leaves no more blocks than SMs ends first."""
    directions, samples, units = extents(dims, *([axis] for axis in step.axes))
    itemsize, columns = cell.weight.dtype.itemsize, units * power_of_two(cell.gates)
    tiles = [(min(m, max(power_of_two(samples), _LEAST)), n) for m, n in _TILES[: 5 if itemsize == 2 else 4]]
    m, n = min(
        tiles,
        key=lambda tile: max(
            directions * math.ceil(samples / tile[0]) * math.ceil(columns / tile[1]), target.processors
        ),
    )
    if target.arch < 80:
        return Tactic(m, n, _LEAST, 1)
    k = min(max(power_of_two(units), _LEAST), 256 // itemsize)
    return Tactic(m, n, k, max(min(int(0.45 * target.shared_bytes) // (k * (m + n) * itemsize), 4), 2))


def write(step: Loop, cell: Cell, tactic: Tactic, target: Target) -> Candidate:
    source, zero = Source(target), literal(0, cell.weight.dtype)
    (direction, sample, unit), at, time = step.axes, exprs(step.axes), expr(step.iteration)
    slot = Var("slot", expr(power_of_two(cell.gates)))
    width = tactic.n // slot.extent.usual
    counts = (direction.extent, ceil_div(sample.extent, tactic.m), ceil_div(unit.extent, width))
    way, row_tile, column_tile = source.grid(*counts)
    fixed, rows = {direction: way, cell.time: time}, side(source, "m", (sample,), row_tile, tactic.m, 0)
    columns = side(source, "g", (unit, slot), column_tile, tactic.n, 1)
    output = Tile(source, rows, side(source, "n", (unit,), column_tile, width, 1), fixed)
    carried = {cell.operand: cell.updates[0]} | dict(zip(cell.buffers, cell.updates, strict=True))
    stores = [*(Store(to, ((time + 1) % 2, *at), new) for to, new in carried.items()), *cell.stores]

    for number, buffer in enumerate(cell.buffers):
        output.provide(state(number), output.value(load(buffer, (time % 2, *at))))
    for early in loads(*(store.value for store in stores)):
        output.value(early)
    hidden = load(cell.operand, (time % 2, *at[:2], expr(cell.depth)))
    weight = within([cell.gates - 1 - expr(slot)], rewrite(cell.weight, {cell.gate: expr(slot)}), zero)
    source.line(f"acc = tl.full({tactic.m, tactic.n}, 0, tl.float32)")
    with source.loop(ceil_div(cell.depth.extent, tactic.k)) as chunk:
        across = loop_side(source, "ka", (cell.depth,), chunk, tactic.k, 1)
        down = loop_side(source, "kb", (cell.depth,), chunk, tactic.k, 0)
        left = Tile(source, rows, across, fixed).whole(hidden, zero)
        right = Tile(source, down, columns, fixed).whole(weight, zero)
        source.line("acc = " + dot_instruction(zero.dtype, target).format(left, right))
    if cell.gates == 1:
        source.line("gate0 = acc")
    else:
        source.line(f"even, odd = tl.split(tl.reshape(acc, {*output.shape, 2, 2}))")
        source.line("gate0, gate2 = tl.split(even)")
        source.line("gate1, gate3 = tl.split(odd)")
    for number in range(cell.gates):
        output.provide(gate(number), Code(f"gate{number}", output.lanes))
    for store in stores:
        output.store(store)
    return source.finish("time_step", str(tactic), 4, tactic.stages)
