"""The text that fits `hopper.cuh` to a step."""

from __future__ import annotations

import dataclasses
import math

from tensorkiln.backends.cuda.kernels.native.code import Arguments, function
from tensorkiln.backends.cuda.kernels.native.epilogue import Epilogue
from tensorkiln.backends.cuda.kernels.native.hopper_tactics import (
    KEPT_BYTES,
    Tactic,
    reserved_bytes,
    rings_of,
    tactics,
)
from tensorkiln.backends.cuda.kernels.native.rows import Halo, halo_of, operand_functions, rows_of
from tensorkiln.backends.cuda.kernels.native.unit import Unit
from tensorkiln.backends.cuda.kernels.source import Candidate
from tensorkiln.backends.cuda.kernels.tile import extent_of
from tensorkiln.backends.cuda.program.index import ceil_div, count_calls, expr, recombine, total
from tensorkiln.backends.cuda.program.scalar import Scalar, loads
from tensorkiln.backends.cuda.program.steps import Dot
from tensorkiln.backends.cuda.program.storage import round_up
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Persistence

__all__ = ["Tactic", "tactics", "write"]

# Registers of a thread that copies and of one that multiplies, by the number of groups. A thread that gathers
# a window holds the place of each of its rows.
_REGISTERS = {1: (56, 200), 2: (56, 224), 3: (56, 152)}
_GATHERING_REGISTERS = {1: (80, 176), 2: (104, 200), 3: (80, 144)}


def write(step: Dot, tactic: Tactic, target: Target) -> Candidate:
    arguments, halo = Arguments(), halo_of(step) if tactic.halo else None
    rows, rings = rows_of(step, halo), rings_of(tactic, halo)
    epilogue = Epilogue.widest(step, rows, tactic.n)
    chunks, operands = operand_functions(arguments, step, halo, tactic.width, tactic.n)
    row_tiles = ceil_div(rows.count, tactic.m)
    column_tiles = math.ceil(extent_of(step.columns).usual / tactic.n)
    tiles = extent_of(step.batch) * row_tiles * column_tiles
    # A block keeps the same columns when the blocks are a multiple of the column tiles. That may idle a few.
    idle = target.processors * tactic.blocks % column_tiles / (target.processors * tactic.blocks)
    same_columns = tactic.resident or (extent_of(step.batch) == 1 and idle < 0.02)
    kept_bytes = (round_up(max(4 * epilogue.words(by_row=False), 1), 16) + 16) // epilogue.width
    gathers = not tactic.halo and any(_gathers(step, each.left) for each in step.products)
    copying, multiplying = (_GATHERING_REGISTERS if gathers else _REGISTERS)[tactic.groups]
    fetched = epilogue.words(by_row=True) * tactic.slabs * tactic.n // (2 * epilogue.width)
    spare = multiplying - len(chunks) * tactic.slabs * tactic.n // 2 - epilogue.words(by_row=False) - 24
    constants = {
        "GROUPS": tactic.groups,
        "SLABS": tactic.slabs,
        "M": tactic.m,
        "N": tactic.n,
        "V": epilogue.width,
        "TAPS": rings.taps,
        "PRODUCTS": len(chunks),
        "MAIN_CHUNKS": chunks[0].usual,
        "RESIDENT": tactic.resident,
        "BATCHED": extent_of(step.batch) != 1,
        "COLUMN_TILES": column_tiles,
        "PADDING": step.padding,
        "AHEAD": 0 < fetched <= spare,
        "KEEPS_COLUMNS": same_columns and epilogue.has_constant_columns and kept_bytes <= KEPT_BYTES,
        "LEFT_WIDTH": tactic.width,
        "LEFT_ROWS": rings.left_rows,
        "LEFT_BYTES": rings.left_bytes,
        "LEFT_SLOTS": tactic.left_slots,
        "LEFT_UNROLL": 4 if tactic.halo else 32,
        "RIGHT_WIDTH": max(tactic.width, 32),
        "RIGHT_BYTES": rings.right_bytes,
        "RIGHT_SLOTS": tactic.right_slots,
        "COPY_REGISTERS": copying,
        "PRODUCT_REGISTERS": multiplying,
    }
    members = [
        operands,
        epilogue.text(arguments, column_tiles * tactic.n),
        *_window(halo, tactic.width),
        _instruction(step.main.left.dtype, tactic.n),
        *arguments.getters(tiles=tiles, row_tiles=row_tiles, chunks=total(chunks)),
        function(
            "bool backwards()", [f"return {arguments.integer(expr(int(step.backwards)), 'backwards')};"]
        ),
    ]
    shared = (
        reserved_bytes(tactic) + tactic.left_slots * rings.left_bytes + tactic.right_slots * rings.right_bytes
    )
    unit = Unit(
        "hopper", step.main.left.dtype, constants, members, 4 * (tactic.groups + 1), tactic.blocks, shared
    )
    persistence = Persistence(tactic.blocks, column_tiles if same_columns else 1)
    candidate = unit.candidate(arguments, tiles, str(tactic), target.arch)
    return dataclasses.replace(candidate, persistence=persistence)


def _gathers(step: Dot, left: Scalar) -> bool:
    load, places = loads(left)[0], rows_of(step, None).places
    return (
        left.op == "within" or count_calls(recombine(load.stored.offset(load.index).substitute(places))) > 0
    )


def _window(halo: Halo | None, width: int) -> list[str]:
    """The first row of each tap. Rows of 16 bytes fill half a product, so those taps go in pairs."""
    first = f"tap / {halo.wide} * {halo.down} + tap % {halo.wide} * {halo.across}" if halo else "0"
    shift, gap = "first(tap)", "16"
    if halo is not None and width == 16:
        shift, gap = (
            "first(2 * tap)",
            f"2 * tap + 1 < {halo.taps} ? 16 * (first(2 * tap + 1) - shift(tap)) : 16",
        )
    bodies = {"first": first, "shift": shift, "gap": gap}
    return [f"  static INLINE int {name}(int tap) {{ return {body}; }}" for name, body in bodies.items()]


def _instruction(dtype: str, n: int) -> str:
    count = n // 2
    shape, options, kind = (
        ("k32.s32.s8.s8", "", "r") if dtype == "int8" else ("k16.f32.f16.f16", ", 1, 1, 0, 0", "f")
    )
    places = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+{kind}"(d[{i}])' for i in range(count))
    return f"""  static INLINE void multiply(Sum (&d)[N / 2], uint64 left, uint64 right, int add) {{
    asm volatile("{{ .reg .pred add; setp.ne.u32 add, %{count + 2}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{n}{shape} "
                 "{{{places}}}, %{count}, %{count + 1}, add{options}; }}"
                 : {sums} : "l"(left), "l"(right), "r"(add));
  }}"""
