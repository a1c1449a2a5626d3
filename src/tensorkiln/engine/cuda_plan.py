"""The schema of a plan for one GPU architecture."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from tensorkiln.engine.cpu_plan import CpuPlan
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.sizes import Size
from tensorkiln.engine.weights import Weight

ALIGNMENT = 256  # of every buffer, in bytes
PTX_TARGET = "ptx"  # its kernels are PTX, which the driver compiles for any GPU from `PTX_ARCH` on
PTX_ARCH = 86


@dataclass(frozen=True)
class Kernel:
    """Machine code, and what the driver needs to start it."""

    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    early_start: bool = False  # it waits for its predecessors itself, so it may start before they end


@dataclass(frozen=True)
class Port:
    """An input or output of a segment: dense, row-major, and in memory that the caller chooses.

    Where an output's shape depends on the data, `shape` is the most that it can be. `found` then says, for
    each axis, which element of the segment's last output holds the real size, or has -1 if `shape` does.
    """

    name: str
    dtype: str
    shape: tuple[Size, ...]
    found: tuple[int, ...] = ()


@dataclass(frozen=True)
class Scratch:
    """A part of the arena. It starts where the last of the earlier parts in `above` ends."""

    nbytes: Size
    above: tuple[int, ...]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lay_out_arena(parts: Iterable[tuple[int, Iterable[int]]]) -> tuple[list[int], int]:
    """The offset of each part and the size of the whole, from the `nbytes` and `above` of each."""
    offsets: list[int] = []
    ends: list[int] = []
    for nbytes, above in parts:
        offsets.append(max((ends[index] for index in above), default=0))
        ends.append(offsets[-1] + aligned(max(nbytes, 0)))
    return offsets, max(ends, default=0)


@dataclass(frozen=True)
class Pointer:
    """The address of a buffer. Buffers are numbered through inputs, outputs, constants and scratch."""

    tag: ClassVar[str] = "Pointer"
    buffer: int


@dataclass(frozen=True)
class TensorMap(Pointer):
    """A buffer as an array of bytes, for Hopper's TMA to read in tiles of the shape `box`.

    The contiguous axis is first, and `strides` are those of the others. A tile's width sets its swizzle.
    """

    tag: ClassVar[str] = "TensorMap"
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Integer:
    """A 32-bit argument."""

    tag: ClassVar[str] = "Integer"
    value: Size


@dataclass(frozen=True)
class Null:
    """A null pointer."""

    tag: ClassVar[str] = "Null"


@dataclass(frozen=True)
class Persistence:
    """Blocks that loop over the work: as many as the GPU holds, in multiples of `step`."""

    per_processor: int
    step: int

    def blocks(self, wanted: int, processors: int) -> int:
        step = max(self.step, 1)
        return min(wanted, max(processors * self.per_processor // step, 1) * step)


@dataclass(frozen=True)
class Launch:
    kernel: int
    blocks: Size
    args: tuple[Pointer | TensorMap | Integer | Null, ...]
    tactic: str = ""
    when: Size = 1
    persistence: Persistence | None = None


@dataclass(frozen=True)
class Task:
    """One fused group of layers. The first of `launches` whose `when` is not zero does the work."""

    layers: tuple[str, ...]
    launches: tuple[Launch, ...]
    after: tuple[int, ...]  # earlier tasks that must end first
    macs: Size = 0
    traffic: Size = 0  # the least number of bytes that it reads and writes
    precision: str = "fp32"


@dataclass(frozen=True)
class Condition:
    """What the input shapes must satisfy."""

    holds: Size
    message: str


@dataclass(frozen=True)
class InputLevels:
    """A value's int8 level is `rint(value × factor + shift) + after`, by one fused multiply-add, clamped.

    With `divides`, as for a model's own Q node, it is `rint(value / factor) + after`.
    """

    factor: float
    shift: float
    after: int
    divides: bool = False

    @property
    def is_sane(self) -> bool:
        return abs(self.factor) < 2**60 and abs(self.shift) < 2**60 and abs(self.after) < 256


@dataclass(frozen=True)
class QuantizedInput:
    """With `task` in place of the one at `index`, a segment takes its only input as int8."""

    levels: InputLevels
    index: int
    task: Task


@dataclass(frozen=True)
class GpuSegment:
    """Tasks that run as one CUDA graph. A name in an input's shape takes that dimension's value."""

    tag: ClassVar[str] = "GpuSegment"
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[Weight, ...]
    scratch: tuple[Scratch, ...]
    tasks: tuple[Task, ...]
    conditions: tuple[Condition, ...]
    late_conditions: tuple[str, ...] = ()  # each is broken if that element of the last output is negative
    ceiling: int | None = None  # the most bytes that its arena may take
    batch: str = ""  # a dimension that may be run in parts. A port that has it has it first
    quantized_input: QuantizedInput | None = None

    def from_quantized_input(self) -> GpuSegment | None:
        if (form := self.quantized_input) is None:
            return None
        tasks = (*self.tasks[: form.index], form.task, *self.tasks[form.index + 1 :])
        return replace(
            self, inputs=(replace(self.inputs[0], dtype="int8"),), tasks=tasks, quantized_input=None
        )


@dataclass(frozen=True)
class CpuSegment:
    """Operators that have no GPU kernel."""

    tag: ClassVar[str] = "CpuSegment"
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    plan: CpuPlan


@dataclass(frozen=True)
class CudaPlan:
    target: str
    kernels: tuple[Kernel, ...]
    segments: tuple[GpuSegment | CpuSegment, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]
    memory: dict[str, int]  # bytes of "weights" and "arena" at the tuned shape
    tuned_on: str = ""  # the GPU on which the tactics were timed, if they were
    cuda_version: int = 13  # the major version of CUDA that the driver must have to load the kernels
    vision: tuple[Kernel, ...] = ()  # those of `predict`, where the input is an image
