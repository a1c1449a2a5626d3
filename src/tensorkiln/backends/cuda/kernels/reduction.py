"""Looped reductions of any length: global pools, Reduce operators, and windows too large to unroll."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.codegen.operators import spelling
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source, triton_type
from tensorkiln.backends.cuda.codegen.triton.tile import Tile, loop_side, side
from tensorkiln.backends.cuda.ir.index import delinearize, expr, extents, power_of_two, tile_count
from tensorkiln.backends.cuda.ir.scalar import loads, neutral
from tensorkiln.backends.cuda.ir.steps import Reduce
from tensorkiln.backends.cuda.kernels.access import narrowest
from tensorkiln.backends.cuda.targets import Target


@dataclass(frozen=True)
class Tactic:
    """How many outputs a block makes, and how much of the window it takes in one pass.

    The tile's rows are outputs when the window is contiguous (`along`), and else its columns are. With a
    window of 1 both are, and there are `rows` × `outputs` of them.
    """

    outputs: int
    window: int
    along: bool
    rows: int = 1

    def __str__(self) -> str:
        return f"reduce {self.rows}x{self.outputs} by {self.window}" + " along" * self.along


def tactics(step: Reduce, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    count, inner, window = extents(dims, step.axes, step.axes[-1:], step.window)
    read = sorted(loads(step.body), key=lambda load: -load.stored.nbytes.usual)[:1]
    offsets = [load.stored.offset(load.index) for load in read]
    across = bool(step.axes) and any(offset.factor_of(step.axes[-1]) == 1 for offset in offsets)
    vector = 16 // narrowest(step)
    found = []
    along = bool(step.window) and any(offset.factor_of(step.window[-1]) == 1 for offset in offsets)
    if count >= 128 * vector * target.processors and (across or window <= (8 if along else 64)):
        width = min(power_of_two(inner), 128)
        found.append(Tactic(width, 1, False, max(128 * vector // width, 1)))
    areas = [128 * vector, 256 * vector, 512 * vector]
    fit = power_of_two(max(count // target.processors, 1))
    beside = min(power_of_two(inner), max(min(fit, 8 * vector), 2 * vector))  # outputs, where they are across
    is_large = count * window >= 32 * target.processors * areas[-1]
    is_aligned = all(at.substitute(dict.fromkeys(step.window, expr(0))) % vector == 0 for at in offsets)
    if not across and window <= areas[0] and count * window >= 8 * target.processors * areas[-1]:
        areas.reverse()  # small tiles of short windows end faster than the GPU can start them
    elif window * (beside if across else 1) >= areas[-1] and (is_large if across else is_aligned):
        areas.insert(0, areas.pop(1))  # a block waits for memory once in each pass
    for area in areas:
        if across:
            found.append(Tactic(beside, min(max(area // beside, 2), max(power_of_two(window), 2)), False))
        else:
            width = min(max(power_of_two(window), 2), area)
            found.append(Tactic(min(area // width, power_of_two(count)), width, True))
    if window > 64 and count < 8 * 128 * vector * target.processors and found[0].window == 1:
        found.append(found.pop(0))  # so few threads would have too few loads in flight
    return list(dict.fromkeys(found))


def write(step: Reduce, tactic: Tactic, target: Target) -> Candidate:
    source = Source(target)
    outer, inner = ((), step.axes) if tactic.along else (step.axes[:-1], step.axes[-1:])
    outer_tile, inner_tile = source.grid(tile_count(outer, tactic.rows), tile_count(inner, tactic.outputs))
    dtype, out = step.body.dtype, int(not tactic.along)
    outputs = side(source, "n", inner, inner_tile, tactic.outputs, out)
    serial = tactic.window == 1
    others = side(
        source, "m", outer if serial else (), outer_tile if serial else expr(0), tactic.rows, 1 - out
    )
    fixed = {} if serial else delinearize(outer, outer_tile)
    final = Tile(source, *((outputs, others) if tactic.along else (others, outputs)), fixed)

    fill = neutral(step.op, dtype)
    shape = final.shape if serial else (tactic.outputs, tactic.window)[:: 1 if tactic.along else -1]
    for name in step.bodies:
        source.line(f"{name.op} = tl.full({shape}, 0, {triton_type(dtype)}) + {final.value(fill)}")
    with source.loop(tile_count(step.window, tactic.window)) as number:
        if serial:
            tile = Tile(source, others, outputs, delinearize(step.window, number))
        else:
            window = loop_side(source, "r", step.window, number, tactic.window, 1 - out)
            tile = Tile(source, *((outputs, window) if tactic.along else (window, outputs)), fixed)
        for name, body in step.bodies.items():
            source.line(
                f"{name.op} = " + spelling(step.op, dtype).triton.format(name.op, tile.whole(body, fill))
            )
    for name in step.bodies:
        if not serial:
            source.line(f"all_{name.op} = combine_{step.op}({name.op}, {1 - out}).to({triton_type(dtype)})")
        final.provide(name, Code(name.op if serial else f"all_{name.op}", final.lanes))
    for store in step.stores:
        final.store(store)
    return source.finish("reduce", str(tactic), 4)
