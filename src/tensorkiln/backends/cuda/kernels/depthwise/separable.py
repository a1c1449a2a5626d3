"""A depthwise convolution and the 1×1 convolution after it, as one C++ kernel: see `separable.cuh`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.backends.cuda.codegen.cxx.epilogue import Epilogue
from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, function
from tensorkiln.backends.cuda.codegen.cxx.operands import rows_of
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.cxx.vectors import piece
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, product
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, loads
from tensorkiln.backends.cuda.ir.steps import Separable
from tensorkiln.backends.cuda.ir.storage import lanes, round_up
from tensorkiln.backends.cuda.kernels.access import traffic_of
from tensorkiln.backends.cuda.kernels.depthwise.patch import ANY, Patch, patches, widths_of
from tensorkiln.backends.cuda.kernels.ranking import ranked
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_THREADS = (64, 128, 256, 512)
_OFFERED = 6
_OTHER_REGISTERS = 32  # for a warp's first tile of outputs, while it computes its patches


@dataclass(frozen=True)
class Tactic:
    """A block has so many `patches` of `tall` × `wide` pixels. A warp multiplies `n` columns at a time."""

    tall: int
    wide: int
    channels: int
    patches: int
    n: int

    def __str__(self) -> str:
        return f"separable {self.patches} of {self.tall}x{self.wide}x{self.channels} n{self.n}"


@dataclass(frozen=True)
class _Block:
    step: Separable
    patch: Patch
    tactic: Tactic

    @cached_property
    def warps(self) -> int:
        return math.ceil(self.tactic.patches * self.patch.runs / 32)

    @cached_property
    def depth_bytes(self) -> int:
        return round_up(self.step.depthwise.axes[-1].extent.usual * self.patch.dtype.itemsize, 32)

    @cached_property
    def rows(self) -> int:
        return round_up(self.tactic.patches * self.patch.area, 16)

    @cached_property
    def columns(self) -> int:
        return round_up(self.step.columns[0].extent.usual, self.tactic.n)

    @cached_property
    def shared_bytes(self) -> int:
        return (self.rows + self.columns) * (self.depth_bytes + 16) + 4 * self.rows

    def resident(self, target: Target) -> int:
        """How many fit on an SM."""
        warps = 512 // round_up(self.patch.registers + _OTHER_REGISTERS, 8) * 4
        return min(min(warps, 48) // self.warps, target.shared_bytes // (self.shared_bytes + 1024), 16)

    def cycles(self, target: Target, dims: Mapping[str, int], traffic: float) -> float:
        blocks = math.ceil(
            product(self.patch.counts).evaluate(dims) / self.tactic.patches / target.processors
        )
        tiles, n = self.rows // 16 * self.columns // self.tactic.n, self.tactic.n
        tile = 55 + 1.5 * n + self.depth_bytes * n / 256
        copies = self.columns * self.depth_bytes / (512 * self.warps)
        more = math.ceil(tiles / self.warps) * tile + 44 * copies
        return self.patch.cycles(blocks, self.warps, self.resident(target), traffic, more)


def _costs(step: Separable, target: Target, dims: Mapping[str, int]) -> dict[Tactic, float]:
    found, columns, traffic = (
        {},
        step.columns[0].extent.usual,
        traffic_of(step).evaluate(dims) / target.processors,
    )
    for patch in (
        each for each in patches(step.depthwise, widths_of(step.depthwise), dims) if not each.loops
    ):
        counts = {threads // patch.runs for threads in _THREADS} | {math.ceil(16 / patch.area)}
        for count, n in itertools.product(
            sorted(counts - {0}), (n for n in (16, 32, 64) if n < 2 * max(columns, 16))
        ):
            block = _Block(step, patch, Tactic(patch.tall, patch.wide, patch.channels, count, n))
            if 32 * block.warps <= _THREADS[-1] and block.resident(target):
                found[block.tactic] = block.cycles(target, dims, traffic)
    return found


def tactics(step: Separable, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    found = ranked(_costs(step, target, dims), lambda each: (each.tall, each.wide, each.channels), 0.1)
    return found[:_OFFERED]


def write(step: Separable, tactic: Tactic, target: Target) -> Candidate:
    patch = Patch(step.depthwise, tactic.tall, tactic.wide, tactic.channels)
    block, arguments = _Block(step, patch, tactic), Arguments()
    epilogue = Epilogue(step, rows_of(step, None), tactic.n // 4)
    constants = patch.constants | {
        "THREADS": 32 * block.warps,
        "PATCHES": tactic.patches,
        "PITCH": block.depth_bytes + 16,
        "V": epilogue.width,
        "COLUMN_TILES": block.columns // tactic.n,
        "CONSTANT_COLUMNS": epilogue.has_constant_columns,
    }
    blocks = ceil_div(product(patch.counts), tactic.patches)
    members = [
        *patch.members(arguments),
        *arguments.getters(tiles=blocks),
        *_activation(patch, arguments),
        _right(step, arguments),
        epilogue.text(arguments, block.columns),
    ]
    unit = Unit(
        "separable",
        patch.dtype,
        constants,
        members,
        block.warps,
        max(block.resident(target), 1),
        block.shared_bytes,
    )
    return unit.candidate(arguments, blocks, str(tactic), target)


def _right(step: Separable, arguments: Arguments) -> str:
    right = step.main.right
    element = Var("e", expr(lanes(right.dtype)))
    channel = expr(Var("lane", ANY)) * element.extent + expr(element)
    places = {step.columns[0]: expr(Var("n", ANY)), step.main.depth[-1]: channel}
    body = Body(arguments, places)
    ends = [size - 1 - at for size, at in zip(right.stored.shape, map(body.placed, right.index), strict=True)]
    found = piece(right, places, ends, element)
    address = body.address(found.stored, found.offset)
    return function(
        "Piece right(int n, int lane)", [f"return {{{address}, bool({body.test(found.limits)})}};"]
    )


def _activation(patch: Patch, arguments: Arguments) -> list[str]:
    """The epilogue of the depthwise layer. Its constants are read once, ahead of the inputs."""
    channel, value = patch.step.axes[-1], patch.step.values[0]
    names = {load: f"tables.t{number}[e]" for number, load in enumerate(loads(value))}
    reading = Body(arguments, {channel: patch.channel})
    filled = [f"{name} = {reading.value(load)};" for load, name in names.items()]

    def provided(value: Scalar) -> str | None:
        return "sums[e]" if value.op == "result" else names.get(value)

    body = Body(arguments, {channel: patch.channel}, provided)
    text = body.value(value.args[0] if value.op == "saturate" else cast(value, DType.FLOAT32))
    if patch.dtype.is_float and channel.extent % patch.channels != 0:
        text = f"{body.test([channel.extent - 1 - patch.channel])} ? {text} : 0.f"
    loop = "UNROLL for (int e = 0; e < CHANNELS; ++e) {"
    fields = " ".join(f"{load.dtype.cxx} t{number}[CHANNELS];" for number, load in enumerate(names))
    return [
        f"  struct Tables {{ {fields} }};",
        function("void tables(int run, Tables& tables)", [loop, *reading.lines, *filled, "}"]),
        function(
            "void activate(int run, const Sum* sums, const Tables& tables, float* values)",
            [loop, *body.lines, f"values[e] = {text};", "}"],
        ),
    ]
