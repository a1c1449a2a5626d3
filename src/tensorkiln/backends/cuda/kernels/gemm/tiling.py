"""What the GEMMs in CUDA C++ share: tile and stage sizes, and the members of their `struct Problem`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, function
from tensorkiln.backends.cuda.codegen.cxx.operands import Halo, halo_of, operands_of, rows_of
from tensorkiln.backends.cuda.ir.index import (
    ceil_div,
    count_calls,
    expr,
    extent_of,
    power_of_two,
    recombine,
    total,
)
from tensorkiln.backends.cuda.ir.scalar import Scalar, loads, walk
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.ir.storage import round_up


class Tile(Protocol):
    """A block multiplies `m` rows by `n` columns, `width` bytes of K at once."""

    @property
    def m(self) -> int: ...
    @property
    def n(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def halo(self) -> bool: ...


@dataclass(frozen=True)
class Rings:
    """The size of one ring buffer slot for each operand, and how many right slots go with one left slot."""

    left_rows: int
    left_bytes: int
    right_bytes: int
    taps: int


def rings_of(tiling: Tile, halo: Halo | None) -> Rings:
    taps, reach = (halo.taps, halo.reach) if halo is not None and tiling.halo else (1, 0)
    rows = round_up(tiling.m + reach + (tiling.width == 16), 2048 // tiling.width)
    taps = math.ceil(taps / 2) if tiling.width == 16 else taps
    return Rings(rows, rows * tiling.width, round_up(tiling.n * max(tiling.width, 32), 1024), taps)


class Problem:
    """A GEMM at one set of sizes, as the cost models see it. A halo changes its K, and adds rows."""

    def __init__(self, step: Gemm, dims: Mapping[str, int]) -> None:
        self.halo, itemsize = halo_of(step), step.main.left.dtype.itemsize
        self._batch, self.columns = extent_of(step.batch).evaluate(dims), extent_of(step.columns).usual
        self._rows = [rows_of(step, halo).count.evaluate(dims) for halo in (None, self.halo)]
        self.depths = {  # the bytes of K of each GEMM, by whether the tactic uses a halo
            slides: [extent_of(each.depth[2 * slides :]).usual * itemsize for each in step.products]
            for slides in (False, True)[: 1 + (self.halo is not None)]
        }
        self.products = len(step.products)
        self.stores_bytes = any(stored.dtype.itemsize == 1 for stored in step.writes())
        self.has_window = extent_of(step.main.depth[:-1]).usual > 1
        # Constant right operands can be read before the inputs are ready.
        rights = loads(*(each.right for each in step.products))
        self.has_weights = all(load.stored.role == "constant" for load in rights)
        self.has_residual = any(load.stored.role != "constant" for load in loads(*step.values))
        ops = [value.op for value in walk(*step.values) if value.op not in ("load", "literal")]
        self.epilogue_instructions = sum(
            4 if op in ("sigmoid", "mish", "quick_exp2", "quick_tanh") else 1 for op in ops
        )

    def widths(self, halo: bool) -> list[int]:
        if (depth := min(self.depths[halo])) <= 64:
            return [max(power_of_two(depth), 16 if halo else 32)]
        return [128, 64, 32] if halo and depth % 64 == 32 else [128, 64]

    def tiles(self, tiling: Tile) -> int:
        rows = self._rows[tiling.halo]
        return self._batch * math.ceil(rows / tiling.m) * math.ceil(self.columns / tiling.n)

    def chunks(self, tiling: Tile) -> int:
        return sum(math.ceil(depth / tiling.width) for depth in self.depths[tiling.halo])


class Tiled:
    """A step cut into tiles, each of which takes `split` blocks. A warp has `warp_n` columns.

    Each kernel adds to `members` the functions that find its `operands`. Given the `epilogue` of a chain's
    first layer, a tile has all the columns.
    """

    def __init__(
        self, step: Gemm, tiling: Tile, warp_n: int, split: int = 1, epilogue: Epilogue | None = None
    ) -> None:
        self.arguments, halo = Arguments(), halo_of(step) if tiling.halo else None
        rows, self.rings = rows_of(step, halo), rings_of(tiling, halo)
        self.epilogue = epilogue or Epilogue.widest(step, rows, warp_n)
        self.operands = [operands_of(step, each, halo, tiling.width, tiling.n) for each in step.products]
        chunks = [each.chunks for each in self.operands]
        row_tiles = ceil_div(rows.count, tiling.m)
        self.column_tiles = math.ceil(extent_of(step.columns).usual / tiling.n)
        self.tiles = extent_of(step.batch) * row_tiles * (1 if epilogue else self.column_tiles * split)
        self.gathers = not tiling.halo and any(_gathers(step, each.left) for each in step.products)
        self.constants = {
            "M": tiling.m,
            "N": tiling.n,
            "V": self.epilogue.width,
            "TAPS": self.rings.taps,
            "PRODUCTS": len(chunks),
            "MAIN_CHUNKS": chunks[0].usual,
            "BATCHED": extent_of(step.batch) != 1,
            "COLUMN_TILES": self.column_tiles,
            "PADDING": step.padding,
            "LEFT_WIDTH": tiling.width,
            "LEFT_ROWS": self.rings.left_rows,
            "LEFT_BYTES": self.rings.left_bytes,
            "RIGHT_WIDTH": max(tiling.width, 32),
            "RIGHT_BYTES": self.rings.right_bytes,
        }
        backwards = expr(int(step.backwards))
        self.members = [
            self.epilogue.text(self.arguments, self.column_tiles * tiling.n),
            *_window(halo, tiling.width),
            *self.arguments.getters(tiles=self.tiles, row_tiles=row_tiles, chunks=total(chunks)),
            function("bool backwards()", [f"return {self.arguments.integer(backwards, 'backwards')};"]),
        ]

    def keeps_columns(self, blocks: int) -> bool:
        """Whether each of so many persistent blocks can keep one tile of columns. That may idle a few."""
        return not self.constants["BATCHED"] and blocks % self.column_tiles / blocks < 0.02


def _gathers(step: Gemm, left: Scalar) -> bool:
    load, places = loads(left)[0], rows_of(step, None).places
    return (
        left.op == "within" or count_calls(recombine(load.stored.offset(load.index).substitute(places))) > 0
    )


def _window(halo: Halo | None, width: int) -> list[str]:
    """The first row of each tap. Rows of 16 bytes fill half an MMA, so those taps go in pairs."""
    first = f"tap / {halo.wide} * {halo.down} + tap % {halo.wide} * {halo.across}" if halo else "0"
    shift, gap = "first(tap)", "16"
    if halo is not None and width == 16:
        shift, gap = (
            "first(2 * tap)",
            f"2 * tap + 1 < {halo.taps} ? 16 * (first(2 * tap + 1) - shift(tap)) : 16",
        )
    bodies = {"first": first, "shift": shift, "gap": gap}
    return [f"  static INLINE int {name}(int tap) {{ return {body}; }}" for name, body in bodies.items()]
