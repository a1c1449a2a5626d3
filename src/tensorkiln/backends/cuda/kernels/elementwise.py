"""Fused elementwise and indexing kernels, and row reductions that fit in a block (softmax, layer norm)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.triton.source import Source
from tensorkiln.backends.cuda.codegen.triton.tile import Tile, side
from tensorkiln.backends.cuda.ir.index import Var, expr, extent_of, extents, highest, power_of_two, tile_count
from tensorkiln.backends.cuda.ir.scalar import Scalar, loads, walk
from tensorkiln.backends.cuda.ir.steps import Map
from tensorkiln.backends.cuda.kernels.access import narrowest, offsets, run_together
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.kernels.ranking import interleaved
from tensorkiln.backends.cuda.kernels.unrolling import patches, unrolled
from tensorkiln.backends.cuda.targets import Target

_THREADS = 128  # of a block
_LARGEST_TILE = 16384
_MOST_EARLY_LOADS = 4
_WARP_ROW = 1024  # the longest that one warp reduces alone, with no barrier
_PATCH_VECTOR = 4  # with wider vectors the accumulators of a patch would not fit in registers
_PATCH_WORTH = 16384  # positions for each SM, below which patches leave too few threads


@dataclass(frozen=True)
class Tactic:
    m: int
    n: int
    warps: int
    patch: tuple[int, ...] = ()  # thread coarsening: see `unrolling.py`

    def __str__(self) -> str:
        patch = f" by {'x'.join(map(str, self.patch))}" if self.patch else ""
        return f"map {self.m}x{self.n} w{self.warps}{patch}"


@memoized_by_step
def _sides(step: Map) -> tuple[tuple[Var, ...], tuple[Var, ...], bool]:
    """The axes of the rows and of the columns, and whether something is contiguous along the rows."""
    accesses = offsets(step)
    padded = [stored.shape != stored.room for stored in step.writes()]
    cut = max(len(step.axes) - 1, 0)
    while cut and step.row is None and not any(padded) and run_together(step.axes[cut - 1 :], accesses):
        cut -= 1
    rows, columns = step.axes[:cut], step.axes[cut:]
    for offset in accesses:
        across = [axis for axis in rows if offset.factor_of(axis) == 1]
        if across and not offset.leaves.isdisjoint(columns):
            last = [axis for axis in rows if run_together((axis, across[0]), [offset]) and axis != across[0]]
            last = [axis for axis in last if axis in offset.leaves][:1] + across[:1]
            return (*(axis for axis in rows if axis not in last), *last), columns, True
    if rows[1:] and step.row is None and not any(padded) and _is_ragged(step, columns):
        return rows[:1], (*rows[1:], *columns), False
    return rows, columns, False


def _is_ragged(step: Map, columns: tuple[Var, ...]) -> bool:
    """Whether a row is whole vectors, but would be cut into tiles narrower than a cache line.

    A tile then runs on into the next row. That does not suit a window, which reads neighbouring rows too.
    """
    length, vector = extent_of(columns).number, 16 // narrowest(step)
    is_cut = length is not None and length % vector == 0 and length & -length < min(length, 4 * vector)
    varying = [load.stored for load in step.loads() if load.stored.recipe is None]
    return is_cut and len(varying) == len(set(varying))


def tactics(step: Map, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    # A small step is bound by the latency of one thread, so it is spread over enough to fill the GPU.
    spread = power_of_two(max(step.size.evaluate(dims) // (_THREADS * target.processors), 1))
    vector = min(16 // narrowest(step), spread)
    plain = _tiles(step, vector, target, dims)
    weighted = sum(load.stored.role == "constant" for load in step.loads()) > 4
    narrow = min(vector, _PATCH_VECTOR) if weighted else vector
    shared = [
        dataclasses.replace(_tiles(unrolled(step, patch), narrow, target, dims)[0], patch=patch)
        for patch in patches(step, dims)
    ]
    pays = weighted and step.size.evaluate(dims) >= target.processors * _PATCH_WORTH
    return interleaved(shared, plain) if pays else interleaved(plain, shared)


def _tiles(step: Map, vector: int, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    rows, columns, transposes = _sides(step)
    m, n = extents(dims, rows, columns)
    least = 16 if any(stored.shape != stored.room for stored in step.writes()) else 1
    # Then larger tiles keep more loads in flight, and small ones would end faster than the GPU starts them.
    is_large = m * n >= 16384 * target.processors
    if step.row is not None:
        width = max(power_of_two(int(highest(step.row.extent))), least)
        large = [4096, 8192, 2048, 1024] if width > 256 else [2048, 4096, 1024, 8192]
        areas = large if is_large else [1024, 2048, 4096, 512]
        if transposes:  # neighbouring rows are contiguous, so a tile needs many
            areas = [
                *(min(max(width * tall, 1024 + 3072 * is_large), _LARGEST_TILE) for tall in (32, 64, 16)),
                1024,
            ]
        shapes = [(max(area // width, 1), width) for area in areas]
        warps = [min(max(width // 512, tall * width // 2048 * transposes, 4), 16) for tall, _ in shapes]
        found = [Tactic(*shape, count) for shape, count in zip(shapes, warps, strict=True)]
        if 256 < width <= _WARP_ROW and not transposes:
            is_light = len(step.loads()) <= _MOST_EARLY_LOADS + 1
            found.insert(0 if is_light and not is_large else 1, Tactic(1, width, 1))
        return list(dict.fromkeys(found))
    costs = {}
    heavy = len(step.loads()) > 6
    gathers = any(
        not offset.leaves.isdisjoint(columns) and offset.factor_of(columns[-1]) != 1
        for offset in offsets(step)
    )
    ideal = 2 * vector if not heavy and (is_large or (gathers and n <= 32)) else vector
    for share in (vector, 2 * vector, 4 * vector, max(vector // 2, 1), max(vector // 4, 1), 1):
        area = _THREADS * share
        for width in (2**power for power in range(area.bit_length())):
            if not least <= width <= max(power_of_two(n), least) or area // width > power_of_two(m):
                continue
            tactic = Tactic(area // width, width, 4)
            blocks = math.ceil(m / tactic.m) * math.ceil(n / width)
            run = min(width, tactic.m * 2) if transposes else width
            cost = blocks * area / (m * n) * (1 + 2 / run) * (1 + 0.2 * vector / min(share, vector))
            cost *= (
                1
                + max(0, 1 - blocks / target.processors)
                + (0.3 if heavy or is_large else 0.02) * (max(share, vector) / ideal - 1) ** 2
            )
            costs[tactic] = cost
    best = {tactic.m * tactic.n: tactic for tactic in sorted(costs, key=costs.__getitem__, reverse=True)}
    smallest = Tactic(power_of_two(m), max(power_of_two(n), least), 1)
    return sorted(best.values(), key=costs.__getitem__) or [smallest]


def _early_loads(step: Map) -> list[Scalar]:
    """The constants of a row's step, such as a norm's scale, which load while the kernel before still runs.

    The compilers move no load ahead of a reduction, so its whole latency would come after that.
    """
    guarded = {value.args[0] for value in walk(*step.values) if value.op == "within"}
    found = [each for each in loads(*step.values) if each.stored.role == "constant" and not each.operands]
    return [each for each in found if each not in guarded][:_MOST_EARLY_LOADS]


@memoized_by_step
def write(step: Map, tactic: Tactic, target: Target) -> Candidate:
    source, step = Source(target), unrolled(step, tactic.patch) if tactic.patch else step
    rows, columns, _ = _sides(step)
    row_tile, column_tile = source.grid(tile_count(rows, tactic.m), tile_count(columns, tactic.n))
    down = side(source, "m", rows, row_tile, tactic.m, 0)
    tile = Tile(source, down, side(source, "n", columns, column_tile, tactic.n, 1))
    if step.row is not None:
        for load in _early_loads(step):
            tile.value(load)
        source.start_next_kernel()  # a norm ends too soon to hide the loads of the next GEMM's weights
    for store in step.stores:
        tile.value(store.value)  # every load comes ahead of the first store, so that they overlap
    for store in step.stores:
        code, row = tile.value(store.value), step.row
        if row is not None and store.limits == (-expr(row),) and "n" not in code.varies:  # one for each row
            once = Tile(source, down, side(source, "n0", (), expr(0), 1, 1), {row: expr(0)})
            once.provide(store.value, code)
            once.store(store, step.atomic)
        else:
            tile.store(store, step.atomic)
    return source.finish("elementwise", str(tactic), tactic.warps)
