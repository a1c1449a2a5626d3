"""Runs and times one tactic on the GPU. This runs in a worker, since a fault there ends a CUDA context."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda import Buffer, Device, Function, Graph, Node, find_device
from tensorkiln.runtime.cuda.tensor_map import MapShape

_GAP_BYTES = 1 << 18  # copying this much takes about as long as starting another copy
_UPLOAD_ELEMENTS = 1 << 20
_CHAIN = 12
_CHAIN_MICROSECONDS = 400


@dataclass(frozen=True)
class Operand:
    """A buffer of `count` elements. One that the step reads is filled with repeats of `pattern`."""

    pattern: Array
    count: int
    is_read: bool
    sampled: Array | None  # for one that the step writes, the offsets to read back, in rising order


@dataclass(frozen=True)
class Trial:
    """`args` has an operand's number for each pointer, and `(value,)` for each integer."""

    kernel: Kernel
    blocks: int
    args: tuple[int | tuple[int], ...]
    maps: dict[int, MapShape] = dataclasses.field(default_factory=dict)

    def arguments(self, addresses: Sequence[int]) -> list[int]:
        return [addresses[arg] if isinstance(arg, int) else arg[0] for arg in self.args]


@dataclass(frozen=True)
class Outcome:
    microseconds: float
    samples: dict[int, Array]  # by the number of the operand


_held = contextlib.ExitStack()
_buffers: list[tuple[Operand, Buffer]] = []
_pace: list[float] = []  # how long the first tactic for these buffers took


def answer(index: int, operands: list[Operand] | None, trial: Trial) -> Outcome:
    """Without `operands`, those of the last call serve again."""
    device = find_device(index)
    if operands is not None:
        _allocate(device, operands)
    for operand, buffer in _buffers:
        if operands is not None or operand.sampled is not None:
            _fill(operand, buffer)
    args = trial.arguments([buffer.address for _, buffer in _buffers])
    with Function(device, trial.kernel) as function:
        node = Node(function, trial.blocks, args, maps=trial.maps)
        with Graph(device, [node]) as once:
            once.run()
        samples = {
            number: _sample(buffer, operand.pattern.dtype, operand.sampled)
            for number, (operand, buffer) in enumerate(_buffers)
            if operand.sampled is not None
        }
        if not _pace:
            _pace.append(_time(node, 2, repeats=1))
        length = int(np.clip(_CHAIN_MICROSECONDS / _pace[0], 2, _CHAIN))
        return Outcome(_time(node, length, repeats=5), samples)


def _time(node: Node, length: int, repeats: int) -> float:
    """A chain hides the graph's launch cost, and uses programmatic dependent launch as an engine does.

    The fastest replay counts, since calibration or another build may take the GPU during some.
    """
    chain = [dataclasses.replace(node, after=[step - 1] if step else []) for step in range(length)]
    with Graph(node.function.device, chain) as graph:
        return max(min(graph.samples(repeats=repeats, warmup=1)) / length, 0.01)


def release() -> None:
    """Frees the operands of the last call."""
    _held.close()
    _pace.clear()


def _allocate(device: Device, operands: list[Operand]) -> None:
    release()
    sizes = (max(operand.count * operand.pattern.itemsize, 16) for operand in operands)
    _buffers[:] = zip(operands, [_held.enter_context(Buffer(device, size)) for size in sizes], strict=True)


def _fill(operand: Operand, buffer: Buffer) -> None:
    if not operand.is_read:
        buffer.fill(0x5A)
        return
    repeats = np.tile(operand.pattern, min(operand.count, _UPLOAD_ELEMENTS) // operand.pattern.size or 1)
    for start in range(0, operand.count, repeats.size):
        buffer.upload(repeats[: operand.count - start], start * repeats.itemsize)


def _sample(buffer: Buffer, dtype: np.dtype[np.generic], offsets: Array) -> Array:
    runs = np.split(offsets, np.flatnonzero(np.diff(offsets) * dtype.itemsize > _GAP_BYTES) + 1)
    parts = (
        buffer.download(int(run[-1] - run[0]) + 1, dtype, int(run[0]) * dtype.itemsize)[run - run[0]]
        for run in runs
        if run.size
    )
    return np.concatenate([np.empty(0, dtype), *parts])
