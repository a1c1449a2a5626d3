"""The register-tiled depthwise convolution in CUDA C++: see `depthwise.cuh`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, function
from tensorkiln.backends.cuda.codegen.cxx.operands import Rows
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, product
from tensorkiln.backends.cuda.ir.scalar import loads
from tensorkiln.backends.cuda.ir.steps import Depthwise
from tensorkiln.backends.cuda.kernels.access import traffic_of
from tensorkiln.backends.cuda.kernels.depthwise import patch as patching
from tensorkiln.backends.cuda.kernels.depthwise.patch import ANY, Patch, patches, widths_of
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target

_THREADS = 128  # a warp for each of an SM's schedulers


@dataclass(frozen=True)
class Tactic:
    """The patch of one thread: its lines, its pixels on a line, and its channels."""

    tall: int
    wide: int
    channels: int

    def __str__(self) -> str:
        return f"depthwise {self.tall}x{self.wide}x{self.channels}"


def tactics(step: Depthwise, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """A pooled cell must be a thread's patch."""
    widths = widths_of(step) if patching.serves(target) else []
    offered = list(patches(step, widths, dims))
    if step.pooled is not None:
        cell = step.pooled.value.detail
        offered = [each for each in offered if (each.tall, each.wide) == cell] or [
            Patch(step, cell[0], cell[1], widths[0])
        ]
    costs, traffic = {}, traffic_of(step).evaluate(dims) / target.processors
    for each in offered:
        blocks = math.ceil(product(each.counts).evaluate(dims) * each.runs / (_THREADS * target.processors))
        costs[Tactic(each.tall, each.wide, each.channels)] = each.cycles(
            blocks, _THREADS // 32, each.warps_at_once, traffic
        )
    return ranked(costs, lambda tactic: (tactic.channels, tactic.tall * tactic.wide), 0.05)


def write(step: Depthwise, tactic: Tactic, target: Target) -> Candidate:
    patch, arguments = Patch(step, tactic.tall, tactic.wide, tactic.channels), Arguments()
    _, line, pixel, _ = step.axes
    m, pooled = expr(Var("m", ANY)), step.pooled
    ragged = pixel.extent % (tactic.wide * step.dilations[1]) != 0
    plain = dataclasses.replace(step, stores=[store for store in step.stores if store is not pooled])
    epilogue = Epilogue(
        plain, Rows(pixel.extent, {pixel: m}, {}, (pixel.extent - 1 - m,) * ragged), patch.channels
    )
    same_in_every_line = all(
        all(at.leaves.isdisjoint(step.batch) for at in load.index)
        for load in loads(*step.values)
        if pixel not in load.stored.offset(load.index).leaves
    )
    constants = patch.constants | {
        "THREADS": _THREADS,
        "V": patch.channels,
        "LOOPS": patch.loops,
        "RAGGED": line.extent % (tactic.tall * step.dilations[0]) != 0,
        "KEEPS_COLUMNS": same_in_every_line and epilogue.has_constant_columns,
        "POOLS": pooled is not None,
    }
    blocks = ceil_div(product(patch.counts) * patch.runs, _THREADS)
    members = [
        *patch.members(arguments),
        *arguments.getters(tiles=blocks),
        epilogue.text(arguments, patch.runs * patch.channels),
    ]
    if pooled is not None:
        address = f"{arguments.pointer(pooled.target)} + patch * {pooled.target.room[-1]} + run * V"
        members.append(epilogue.summing("pool", arguments, pooled.value.args[0]))
        members.append(function("float* partial_sums(int patch, int run)", [f"return {address};"]))
    unit = Unit("depthwise", patch.dtype, constants, members, _THREADS // 32, patch.warps_at_once, 0)
    return unit.candidate(arguments, blocks, str(tactic), target)
