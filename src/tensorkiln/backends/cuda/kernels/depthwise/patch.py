"""What one thread of a depthwise kernel computes, what that costs, and its C++: see `patch.cuh`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, InexpressibleError, function
from tensorkiln.backends.cuda.codegen.cxx.vectors import piece
from tensorkiln.backends.cuda.ir.index import Expr, Var, ceil_div, expr, memoized
from tensorkiln.backends.cuda.ir.scalar import Scalar, walk
from tensorkiln.backends.cuda.ir.steps import Depthwise
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, lanes, round_up
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

ANY = expr(MOST_ELEMENTS)
_SIDES = (1, 2, 4, 7, 8)
_MOST_REGISTERS = 208
_MOST_HELD_WEIGHTS = 80  # registers
_CROWDED = 1.35  # with more, the compiler unpacks them again for each line
_MOST_INSTRUCTIONS = 5000
_WORDS_AHEAD = 20  # of loads that a thread has in flight


def serves(target: Target) -> bool:
    return bool(target.native)


@dataclass(frozen=True)
class Patch:
    """`tall` lines of `wide` pixels, for so many `channels`."""

    step: Depthwise
    tall: int
    wide: int
    channels: int

    @cached_property
    def dtype(self) -> DType:
        return self.step.source.dtype

    @cached_property
    def area(self) -> int:
        return self.tall * self.wide

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """The lines that it reads, and the pixels of each."""
        sides = zip((self.tall, self.wide), self.step.strides, self.step.taps, strict=True)
        return tuple((side - 1) * min(stride, taps) + taps for side, stride, taps in sides)

    @cached_property
    def words(self) -> int:
        """In the channels of one pixel."""
        return self.channels * self.dtype.itemsize // 4

    @cached_property
    def groups(self) -> int:
        """The multiplications for one line of a window."""
        return math.ceil(self.step.taps[1] / (4 if self.dtype == DType.INT8 else 1))

    @cached_property
    def has_many_weights(self) -> bool:
        return self.step.taps[0] * self.groups * self.channels > _MOST_HELD_WEIGHTS

    @cached_property
    def loops(self) -> bool:
        return self.tall == 1 and self.has_many_weights

    @cached_property
    def ahead(self) -> int:
        return min(max(_WORDS_AHEAD // (self.inputs[1] * self.words), 1), self.inputs[0])

    @cached_property
    def registers(self) -> int:
        open_lines = min(self.tall, math.ceil(self.step.taps[0] / self.step.strides[0]))
        weights = (1 if self.loops else self.step.taps[0]) * self.groups * self.channels
        loaded = (1 if self.loops else min(self.ahead + 1, self.inputs[0])) * self.inputs[1] * self.words
        return weights + (open_lines * self.wide + 4) * self.channels + loaded + 20

    @cached_property
    def warps_at_once(self) -> int:
        """On one scheduler. The compiler is held to that, or it takes registers to load further ahead."""
        return min(max(512 // (self.registers + 12), 3), 8)

    @cached_property
    def instructions(self) -> float:
        weights = self.step.taps[0] * self.groups
        unpacking = self.channels * (self.dtype != DType.FLOAT32)
        reading = math.prod(self.inputs) * (2 + self.words + unpacking)
        each = 3 + self.channels * (weights + _epilogue_length(self.step))
        return reading + weights * (1 + unpacking * self.dtype.is_float) + self.area * each + 70

    @cached_property
    def runs(self) -> int:
        """The threads that share a pixel. They cover the padding lanes where those must hold zeros."""
        zeroed = [lanes(stored.dtype) for stored in self.step.writes() if stored.needs_zeros]
        return round_up(self.step.axes[-1].extent.usual, max([self.channels, *zeroed])) // self.channels

    @cached_property
    def counts(self) -> tuple[Expr, ...]:
        """The images, and the patches down and across each."""
        sides = zip(self.step.axes[1:3], (self.tall, self.wide), self.step.dilations, strict=True)
        patches = (ceil_div(axis.extent, side * dilation) * dilation for axis, side, dilation in sides)
        return (self.step.axes[0].extent, *patches)

    def cycles(self, blocks: int, warps: int, resident: int, traffic: float, more: float = 0) -> float:
        """An SM's time for its `blocks` and its bytes of `traffic`, with `more` instructions in each thread.

        It is bound by issuing instructions, by the L1 cache, by the latency of a block, and by memory. The
        factors were fitted to layers of 3×3 to 7×7 on an H200.
        """
        lines = max(self.words, min(math.ceil(32 / self.runs), 8))  # of the cache, in one access by a warp
        weights = self.step.taps[0] * self.groups * (self.words if self.dtype.is_float else self.channels)
        accesses = (math.prod(self.inputs) + self.area) * lines + weights
        spilled = max(self.registers + self.inputs[1] * self.channels / 2 - 512 / self.warps_at_once, 0)
        instructions = (self.instructions + more) * (1 + spilled / 250)
        if self.has_many_weights and not self.loops:
            instructions *= _CROWDED
        latency = (
            140 * (self.step.taps[0] if self.loops else self.inputs[0] / self.ahead) + 1.45 * instructions
        )
        busy = (blocks * warps * each for each in (0.4 * instructions, 0.64 * accesses))
        return math.hypot(*busy, math.ceil(blocks / resident) * latency, traffic / 14) + 50 * blocks

    @cached_property
    def constants(self) -> dict[str, int]:
        step = self.step
        return {
            "CHANNELS": self.channels,
            "RUNS": self.runs,
            "TALL": self.tall,
            "WIDE": self.wide,
            **dict(zip(("TAPS_Y", "TAPS_X"), step.taps, strict=True)),
            **dict(zip(("STRIDE_Y", "STRIDE_X"), step.strides, strict=True)),
            **dict(zip(("DILATION_Y", "DILATION_X"), step.dilations, strict=True)),
            "AHEAD": self.ahead,
        }

    def members(self, arguments: Arguments) -> list[str]:
        """Those of `struct Problem` that give the sizes, and find the input and the weights."""
        images, down, across = self.counts
        height, width = (axis.extent for axis in self.step.axes[1:3])
        return [
            *arguments.getters(images=images, height=height, width=width),
            *arguments.getters(patches_down=down, patches_across=across),
            *self._source(arguments),
            self._weights(arguments),
        ]

    @cached_property
    def channel(self) -> Expr:
        """That of element `e` in the thread's `run`."""
        return expr(Var("run", expr(self.runs))) * self.channels + expr(Var("e", expr(self.channels)))

    def _source(self, arguments: Arguments) -> list[str]:
        step, body = self.step, Body(arguments, {})
        source, limits, padding = step.source, step.source.index[:0], "0"
        if source.op == "within":
            source, fill, limits = *source.args, source.index
            if self.dtype == DType.INT8:
                word = int.from_bytes(bytes([fill.number % 256] * 4), signed=True)
                padding = arguments.integer(expr(word), "padding")
        if source.op != "load":
            raise InexpressibleError("every window lies in the padding")
        found = piece(source, {step.axes[-1]: self.channel}, limits, Var("e", expr(self.channels)))
        shifts = (expr(Var(name, ANY)) for name in ("down", "across"))
        moved = {at: expr(at) + shift for at, shift in zip(step.pixel, shifts, strict=True)}
        distance = found.offset.substitute(moved) - found.offset  # a constant, which the instruction can hold
        address = f"{body.address(found.stored, found.offset)} + {body.integer(distance)}"
        inside = body.test(limit.substitute(moved) for limit in found.limits)
        place = ", ".join(f"int {axis.name}" for axis in (step.axes[0], *step.pixel))
        return [
            function("uint32 padding()", [f"return {padding};"]),
            function(
                f"Piece source({place}, int run, int down, int across)",
                [f"return {{{address}, bool({inside})}};"],
            ),
        ]

    def _weights(self, arguments: Arguments) -> str:
        step, stored = self.step, self.step.weights.stored
        tap = expr(Var("group", expr(self.groups))) * (1 if self.dtype.is_float else 4)
        places = {step.axes[-1]: expr(Var("run", expr(self.runs))) * self.channels, step.window[1]: tap}
        address = Body(arguments, {}).address(stored, stored.offset(step.weights.index).substitute(places))
        return function(
            f"const Operand* weights(int {step.window[0].name}, int group, int run)", [f"return {address};"]
        )


def patches(step: Depthwise, widths: Iterable[int], dims: Mapping[str, int]) -> Iterator[Patch]:
    """Those that suit the image and fit in registers, with any of those numbers of channels."""
    height, width = (max(axis.extent.evaluate(dims), 1) for axis in step.axes[1:3])
    for patch in itertools.starmap(Patch, itertools.product([step], _SIDES, (*_SIDES, 14), widths)):
        fits = patch.registers <= _MOST_REGISTERS and (
            patch.loops or patch.instructions <= _MOST_INSTRUCTIONS
        )
        if fits and patch.tall < 2 * height and patch.wide < 2 * width and (patch.wide <= 8 or patch.loops):
            yield patch


def widths_of(step: Depthwise) -> list[int]:
    """The numbers of channels that a thread can read as one vector, and store in whole words."""
    narrowest = min(stored.dtype.itemsize for stored in (*step.writes(), step.weights.stored))
    widths = []
    for width in (2, 4, 8):
        if width * narrowest >= 4 and width * step.source.dtype.itemsize <= 16:
            try:
                Patch(step, 1, 1, width).members(Arguments())
            except InexpressibleError:
                break
            widths.append(width)
    return widths


def _epilogue_length(step: Depthwise) -> float:
    return 0.7 * _operations(*step.values)


@memoized
def _operations(*values: Scalar) -> int:
    return sum(bool(value.args) for value in walk(*values))
