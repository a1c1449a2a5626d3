"""One time step of a recurrent layer in Triton, for a loop's kernel: the gates are the epilogue of the GEMM.

A block has a tile of samples and units, and an accumulator for each gate.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source
from tensorkiln.backends.cuda.codegen.triton.tile import Tile, loop_side, side
from tensorkiln.backends.cuda.ir.index import ceil_div, expr, exprs, extents, power_of_two
from tensorkiln.backends.cuda.ir.loops import Cell, Loop, gate, state
from tensorkiln.backends.cuda.ir.scalar import cast, literal, load, loads
from tensorkiln.backends.cuda.ir.steps import Store
from tensorkiln.backends.cuda.kernels.gemm.triton_gemm import dot_instruction
from tensorkiln.backends.cuda.targets import Target

_LEAST = 16  # of each side of a `dot`
_STAGES = 3


def _tile(step: Loop, cell: Cell, target: Target, dims: Mapping[str, int]) -> tuple[int, int, int]:
    """A time step is short, so the smallest tile that leaves no more blocks than SMs ends first."""
    directions, samples, units = extents(dims, *([axis] for axis in step.axes))
    itemsize = cell.weights[0].dtype.itemsize
    for m, n in ((16, 16), (32, 16), (32, 32), (64, 32))[: 4 if itemsize == 2 else 3]:
        if (
            directions * math.ceil(samples / m) * math.ceil(units / n) <= target.processors
            or m >= 2 * samples
        ):
            break
    m, k = min(m, max(power_of_two(samples), _LEAST)), min(max(power_of_two(units), _LEAST), 256 // itemsize)
    while k > _LEAST and (
        target.arch < 80
        or _STAGES * k * (4 * m + len(cell.weights) * n * itemsize) > target.shared_bytes * 0.7
    ):
        k //= 2
    return m, n, k


def write(step: Loop, cell: Cell, target: Target, dims: Mapping[str, int]) -> Candidate:
    source, (m, n, k), dtype = Source(target), _tile(step, cell, target, dims), cell.weights[0].dtype
    (direction, sample, unit), at, time = step.axes, exprs(step.axes), expr(step.iteration)
    way, row_tile, column_tile = source.grid(
        direction.extent, ceil_div(sample.extent, m), ceil_div(unit.extent, n)
    )
    fixed = {direction: way, cell.time: time}
    rows, columns = (
        side(source, "m", (sample,), row_tile, m, 0),
        side(source, "n", (unit,), column_tile, n, 1),
    )
    output, zero = Tile(source, rows, columns, fixed), literal(0, dtype)
    stores = [
        Store(buffer, ((time + 1) % 2, *at), new)
        for buffer, new in zip(cell.buffers, cell.updates, strict=True)
    ]
    stores += cell.stores

    for number, buffer in enumerate(cell.buffers):
        output.provide(state(number), output.value(load(buffer, (time % 2, *at))))
    for early in loads(*(store.value for store in stores)):
        output.value(early)
    for number in range(len(cell.weights)):
        source.line(f"gate{number} = tl.full({output.shape}, 0, tl.float32)")
        output.provide(gate(number), Code(f"gate{number}", output.lanes))
    with source.loop(ceil_div(cell.depth.extent, k)) as chunk:
        across, down = (
            loop_side(source, name, (cell.depth,), chunk, k, way) for name, way in (("ka", 1), ("kb", 0))
        )
        hidden = cast(load(cell.buffers[0], (time % 2, *at[:2], expr(cell.depth))), dtype)
        left = Tile(source, rows, across, fixed).whole(hidden, zero)
        for number, weight in enumerate(cell.weights):
            right = Tile(source, down, columns, fixed).whole(weight, zero)
            source.line(
                f"gate{number} = " + dot_instruction(dtype, target, f"gate{number}").format(left, right)
            )
    for store in stores:
        output.store(store)
    return source.finish("time_step", f"rnn {m}x{n}x{k}", 4, _STAGES if target.arch >= 80 else 1)
