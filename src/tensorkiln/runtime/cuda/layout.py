"""A segment's formulas, worked out for one set of input shapes."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.engine.cuda_plan import GpuSegment, Integer, Launch, Pointer, TensorMap, lay_out_arena
from tensorkiln.engine.errors import InputError, OutOfMemoryError
from tensorkiln.engine.memory import format_bytes
from tensorkiln.engine.sizes import evaluate
from tensorkiln.runtime.cuda.graph import Function, Node
from tensorkiln.runtime.cuda.tensor_map import MapShape

_INT32 = range(-(2**31), 2**31)


@dataclass(frozen=True)
class Output:
    """With `found`, as in its port, the shape is only the most that it can be."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    found: tuple[int, ...]


class Layout:
    """The sizes, places and launches for these shapes. Shapes that the segment cannot take are refused."""

    def __init__(self, segment: GpuSegment, shapes: Sequence[tuple[int, ...]]) -> None:
        self.segment = segment
        self.dims = dims = _bind(segment, shapes)
        pairs = zip(segment.inputs, shapes, strict=True)
        self._given = given = ", ".join(f"{port.name!r} {shape}" for port, shape in pairs)
        for condition in segment.conditions:
            if not evaluate(condition.holds, dims):
                raise InputError(f"The shapes {given} do not fit the engine.", hint=condition.message)
        self.outputs = []
        for port in segment.outputs:
            shape, dtype = tuple(evaluate(size, dims) for size in port.shape), np.dtype(port.dtype)
            if min(shape, default=0) < 0:
                raise InputError(
                    f"The shapes {given} are too small: {port.name!r} would have the shape {shape}.",
                    hint="Pass a larger input.",
                )
            self.outputs.append(
                Output(port.name, shape, dtype, math.prod(shape) * dtype.itemsize, port.found)
            )
        self.finds_sizes = bool(segment.late_conditions) or any(port.found for port in segment.outputs)
        self.offsets, self.arena_bytes = _arena(segment, dims)
        self.launches: list[Launch | None] = [
            next((launch for launch in task.launches if evaluate(launch.when, dims)), None)
            for task in segment.tasks
        ]
        self.part = self._largest_part()

    def _largest_part(self) -> int | None:
        """How many samples run at once, in parts of about one size. None where all fit in the workspace."""
        segment, ceiling = self.segment, self.segment.ceiling
        if ceiling is None or self.arena_bytes <= ceiling:
            return None

        def needs(rows: int) -> int:
            return _arena(segment, {**self.dims, segment.batch: rows})[1]

        batch = self.dims.get(segment.batch, 0)
        if most := bisect.bisect_right(range(1, batch), ceiling, key=needs):
            return math.ceil(batch / math.ceil(batch / most))
        least = needs(1) if batch else self.arena_bytes
        raise OutOfMemoryError(
            f"{least} bytes ({format_bytes(least)}) are needed for {self.arena_purpose()}, and the engine's "
            f"workspace is {format_bytes(ceiling)}.",
            hint="Pass a smaller input, or build the engine with a larger workspace.",
        )

    def rows(self, start: int, count: int) -> Iterator[tuple[int, tuple[int, ...], np.dtype[Any]]]:
        """For each port, the offset in bytes, the shape and the type of that part of the batch."""
        for port in (*self.segment.inputs, *self.segment.outputs):
            shape, dtype = tuple(evaluate(size, self.dims) for size in port.shape), np.dtype(port.dtype)
            if port.shape[:1] == (self.segment.batch,):
                yield start * math.prod(shape[1:]) * dtype.itemsize, (count, *shape[1:]), dtype
            else:
                yield 0, shape, dtype

    def found_shapes(self, sizes: Sequence[int]) -> dict[str, tuple[int, ...]]:
        """The real shapes of the outputs that depend on the data, given the segment's last output."""
        for size, message in zip(sizes, self.segment.late_conditions, strict=False):
            if size < 0:
                raise InputError(
                    "The sizes that this input gives rise to do not fit the model.", hint=message
                )
        return {
            output.name: tuple(
                most if place < 0 else min(max(sizes[place], 0), most)
                for most, place in zip(output.shape, output.found, strict=True)
            )
            for output in self.outputs
            if output.found
        }

    def nodes(
        self, functions: Sequence[Function], ports: Sequence[int], constants: Sequence[int], arena: int
    ) -> list[Node]:
        """One node for each task, given the addresses of the ports, the constants and the arena."""
        addresses = [*ports, *constants, *(arena + offset for offset in self.offsets)]
        nodes = []
        for task, launch in zip(self.segment.tasks, self.launches, strict=True):
            if launch is None:
                nodes.append(Node(functions[0], 0, (), task.after))
                continue
            args = [0] * len(launch.args)
            for position, arg in enumerate(launch.args):
                if isinstance(arg, Pointer):
                    args[position] = addresses[arg.buffer]
                elif isinstance(arg, Integer):
                    args[position] = self._int32(evaluate(arg.value, self.dims), task.layers)
            blocks = self._int32(max(evaluate(launch.blocks, self.dims), 0), task.layers)
            if launch.persistence is not None:
                blocks = launch.persistence.blocks(blocks, functions[launch.kernel].device.multiprocessors)
            maps = {
                at: MapShape.of(a, self.dims) for at, a in enumerate(launch.args) if isinstance(a, TensorMap)
            }
            nodes.append(Node(functions[launch.kernel], blocks, args, task.after, maps))
        return nodes

    def port_uses(self) -> list[list[tuple[int, int]]]:
        """For each input and output, the (node, position) of every argument that points to it."""
        uses: list[list[tuple[int, int]]] = [[] for _ in (*self.segment.inputs, *self.segment.outputs)]
        for index, launch in enumerate(self.launches):
            if launch is not None and evaluate(launch.blocks, self.dims) > 0:
                for position, arg in enumerate(launch.args):
                    if isinstance(arg, Pointer) and arg.buffer < len(uses):
                        uses[arg.buffer].append((index, position))
        return uses

    def arena_purpose(self) -> str:
        """What the arena is for, in words for an error: the shapes, and the layer with the largest tensor."""
        segment = self.segment
        first = len(segment.inputs) + len(segment.outputs) + len(segment.constants)
        sizes = [evaluate(part.nbytes, self.dims) for part in segment.scratch]
        largest = Pointer(first + sizes.index(max(sizes))) if sizes else None
        for task, launch in zip(segment.tasks, self.launches, strict=True):
            if launch is not None and task.layers and largest in launch.args:
                return f"the activations at {self._given}, the largest of them in {task.layers[0]!r}"
        return f"the activations at {self._given}"

    def _int32(self, value: int, layers: Sequence[str]) -> int:
        if value not in _INT32:
            raise InputError(
                f"The shapes {self._given} are too large: {', '.join(layers)} would count to {value:,}.",
                hint="Run the batch in smaller parts.",
            )
        return value


def _arena(segment: GpuSegment, dims: Mapping[str, int]) -> tuple[list[int], int]:
    return lay_out_arena((evaluate(part.nbytes, dims), part.above) for part in segment.scratch)


def _bind(segment: GpuSegment, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    dims: dict[str, int] = {}
    for port, shape in zip(segment.inputs, shapes, strict=True):
        if len(shape) != len(port.shape):
            raise InputError(
                f"{port.name!r} has the shape {shape}, but the engine takes {len(port.shape)} dimensions.",
                hint="Check for a missing or an extra batch dimension.",
            )
        for size, value in zip(port.shape, shape, strict=True):
            if isinstance(size, str):
                dims.setdefault(size, value)
    for port, shape in zip(segment.inputs, shapes, strict=True):
        if shape != (expected := tuple(evaluate(size, dims) for size in port.shape)):
            raise InputError(
                f"{port.name!r} has the shape {shape}, but the engine takes {expected} here.",
                hint="Dimensions that share a name in the model must have the same size in every input.",
            )
    return dims
