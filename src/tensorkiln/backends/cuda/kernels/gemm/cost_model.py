"""Compares the tactics of Hopper's GEMM kernels on large layers, by a model that was fitted to their times.

The logarithm of a time is that of a rough estimate, plus a weight for each trait of the tactic and the layer.
Each kernel has its own weights. `benchmarks.cost_model` measures, and fits them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.access import traffic_of
from tensorkiln.backends.cuda.kernels.gemm import sm90_persistent, sm90_split_k, sm90_tma, triton_gemm
from tensorkiln.backends.cuda.kernels.gemm.cost_weights import WEIGHTS
from tensorkiln.backends.cuda.kernels.gemm.tiling import Problem, rings_of
from tensorkiln.backends.cuda.kernels.gemm.wgmma import Tiling
from tensorkiln.backends.cuda.targets import Target

Tactic: TypeAlias = sm90_persistent.Tactic | sm90_split_k.Tactic | sm90_tma.Tactic | triton_gemm.Tactic
COMPARED = 7  # the first tactics of a layer. It has not been fitted to any that the kernels rank lower
_L2_BYTES, _MEMORY_BYTES, _EPILOGUE_INSTRUCTIONS = 40, 18, 100  # for an SM, in a cycle
_TILE_CYCLES, _CHUNK_CYCLES, _START_CYCLES = 200, 30, 3000


def reranked(tactics: list[Tactic], step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    def cost(place: int) -> float:
        kernel, estimate, traits = found[place]
        return estimate + sum(WEIGHTS[kernel].get(key, 0) * value for key, value in traits.items())

    found = describe(tactics[:COMPARED], step, target, dims)
    return [*(tactics[place] for place in sorted(range(len(found)), key=cost)), *tactics[COMPARED:]]


def describe(
    tactics: list[Tactic], step: Gemm, target: Target, dims: Mapping[str, int]
) -> list[tuple[str, float, dict[str, float]]]:
    """For each tactic: its kernel, the logarithm of the rough estimate, and its traits."""
    problem, found = Problem(step, dims), []
    itemsize, stored = step.main.left.dtype.itemsize, sum(each.dtype.itemsize for each in step.writes())
    memory = traffic_of(step).evaluate(dims) / target.processors / _MEMORY_BYTES
    for place, tactic in enumerate(tactics):
        tile, traits = _tile_of(tactic, itemsize)
        cycles = _cycles(tile, tactic, problem, target) | {"memory": memory, "start": _START_CYCLES}
        total, gathers = math.hypot(*cycles.values()), problem.has_window and not tile.halo
        traits |= {f"bound by {key}": (value / total) ** 2 for key, value in cycles.items()}
        traits |= {
            "place": place / COMPARED,
            "rows": math.log2(tile.m / 128),
            "columns": math.log2(tile.n / 64),
            "width": math.log2(tile.width / 128),
            "warpgroups": tile.groups - 2,
            "accumulators": tile.slabs * tile.n / 128,
            "halo": tile.halo,
            "gathers": gathers,
            "rows gathered": gathers * tile.m / 128,
            "narrow stores": (tile.n < problem.columns) * max(math.log2(128 / (tile.n * stored)), 0),
            "residual": problem.has_residual,
            "16 bits": itemsize - 1,
            "zero point": step.start is not None,
        }
        found.append((str(tactic).split()[0].replace("streamed", "split-k"), math.log(total), traits))
    return found


def _tile_of(tactic: Tactic, itemsize: int) -> tuple[Tiling, dict[str, float]]:
    """That of one block, and the traits that only its kernel has."""
    if isinstance(tactic, triton_gemm.Tactic):
        groups = max(min(tactic.warps // 4, tactic.m // 64), 1)
        tile = Tiling(groups, max(tactic.m // (64 * groups), 1), tactic.n, tactic.k * itemsize, halo=False)
        return tile, {"stages": math.log2(tactic.stages / 4)}
    if isinstance(tactic, sm90_tma.Tactic):
        tile = Tiling(
            1 if tactic.ping_pong else tactic.groups, tactic.slabs, tactic.n, tactic.width, halo=False
        )
        return tile, {"row cluster": tactic.row_blocks - 1, "column cluster": tactic.column_blocks - 1}
    if isinstance(tactic, sm90_split_k.Tactic):
        return tactic, {"split": math.log2(tactic.split)}
    return tactic, {"stages": math.log2(tactic.left_slots / 4), "resident": tactic.resident}


def _cycles(tile: Tiling, tactic: Tactic, problem: Problem, target: Target) -> dict[str, float]:
    """What each part of the work would take an SM by itself."""
    split = tactic.split if isinstance(tactic, sm90_split_k.Tactic) else 1
    waves, rings = math.ceil(problem.tiles(tile) * split / target.processors), rings_of(tile, problem.halo)
    chunks = problem.chunks(tile) / split
    depth = int(chunks * rings.taps * max(tile.width, 32))
    is_resident = isinstance(tactic, sm90_persistent.Tactic) and tactic.resident
    return {
        "MMAs": waves * tile.mma_cycles(depth),
        "inputs": waves * chunks * rings.left_bytes / _L2_BYTES,
        "weights": (1 if is_resident else waves) * depth * tile.n / _L2_BYTES,
        "epilogue": waves * tile.m * tile.n * (problem.epilogue_instructions + 3) / _EPILOGUE_INSTRUCTIONS,
        "loop": waves * (_TILE_CYCLES + chunks * _CHUNK_CYCLES),
    }
