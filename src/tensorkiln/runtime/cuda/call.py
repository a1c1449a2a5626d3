"""The state of one call: where each tensor lies, and what was borrowed for it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.errors import InputError
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.layout import Layout
from tensorkiln.runtime.cuda.memory import Block
from tensorkiln.runtime.cuda.program import Instance, Program
from tensorkiln.runtime.cuda.staging import Lane, mapped_address
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM, Event, is_capturing

Tensor: TypeAlias = Array | DeviceArray
KERNEL_ALIGNMENT = 16


class Call:
    """Moves tensors to where each segment needs them, all in one stream. Needs a current context."""

    def __init__(
        self,
        program: Program,
        feeds: Mapping[str, Tensor],
        out: Mapping[str, Tensor],
        stream: int | None,
        borrow_lane: Callable[[], Lane],
    ) -> None:
        self._program = program
        self._borrow_lane = borrow_lane
        self._out = out
        self._device = {name: value for name, value in feeds.items() if isinstance(value, DeviceArray)}
        self._host = {name: value for name, value in feeds.items() if not isinstance(value, DeviceArray)}
        self._blocks: dict[str, Block] = {}
        self._ready: Event | None = None  # passes when all that is queued so far has run
        self.lane: Lane | None = None
        self._returns_device = bool(self._device)
        self._borrowed = [*self._device.values(), *(a for a in out.values() if isinstance(a, DeviceArray))]
        if stream is None and self._borrowed:
            stream = self._borrowed[0]._stream or DEFAULT_STREAM
        self._capturing = stream is not None and is_capturing(stream)
        # An integrated GPU shares the host's memory. A call that returns only after its kernels have ended
        # can keep its inputs and outputs where both reach them.
        self._mapped = program.device.integrated and not self._borrowed and not self._capturing
        self._pool = program.mapped_pool if self._mapped else program.pool
        self.stream: int = self._lane().stream if stream is None else stream

    def start(self) -> None:
        """Puts the call after whatever makes or still uses the caller's GPU tensors."""
        for array in self._borrowed:
            if array._device.index != self._program.device.index and array.size:
                raise InputError(
                    f"A tensor is on {array.device}, but the engine is on {self._program.device}.",
                    hint=f'Move the tensor, or load the engine with device="{array.device}".',
                )
            if not self._capturing and array.size:
                array._hold_back(self.stream)

    def prepare(self, index: int, segment: GpuSegment) -> tuple[Instance, list[int]]:
        """Brings a segment's inputs to the device and allocates its outputs. Gives their addresses."""
        shapes = []
        for port in segment.inputs:
            value = self._value(port.name)
            if value.dtype != port.dtype:
                raise InputError(
                    f"{port.name!r} has the type {value.dtype}, but the engine takes {port.dtype}.",
                    hint=f"Convert it to {port.dtype}.",
                )
            shapes.append(value.shape)
        instance = self._program.instance(index, tuple(shapes))
        ports = [self._on_device(port.name).address for port in segment.inputs]
        for output in instance.layout.outputs:
            array = None if output.found else self._out.get(output.name)
            if array is not None:
                _check_out(output.name, array, output.shape, output.dtype)
            if isinstance(array, DeviceArray) and can_write(array, self._borrowed):
                self._device[output.name] = array
            else:
                array = self._allocate(output.name, output.shape, output.dtype, output.nbytes)
            ports.append(array.address)
        return instance, ports

    def parts(self, instance: Instance, ports: Sequence[int]) -> Iterator[tuple[Instance, Sequence[int]]]:
        """What to launch, in turn: the segment itself, or under a ceiling each part of its batch."""
        layout = instance.layout
        if layout.part is None:
            yield instance, ports
            return
        batch, inputs = layout.dims[layout.segment.batch], len(layout.segment.inputs)
        for start in range(0, batch, layout.part):
            rows = min(layout.part, batch - start)
            windows = [
                DeviceArray(self._program.device, address + offset, shape, dtype)
                for address, (offset, shape, dtype) in zip(ports, layout.rows(start, rows), strict=True)
            ]
            used = [self._aligned(window, (instance.index, n, rows)) for n, window in enumerate(windows)]
            for array, window in zip(used[:inputs], windows, strict=False):
                self._copy(array, window)
            part = self._program.instance(instance.index, tuple(array.shape for array in used[:inputs]))
            yield part, [array.address for array in used]
            for window, array in zip(windows[inputs:], used[inputs:], strict=True):
                self._copy(window, array)

    def _aligned(self, array: DeviceArray, key: object) -> DeviceArray:
        """The array, or a buffer like it with the alignment that kernels need."""
        if array.address % KERNEL_ALIGNMENT == 0:
            return array
        if (name := f"a part of the batch {key}") not in self._device:
            self._allocate(name, array.shape, array.dtype, array.nbytes)
        return self._device[name]

    def launch(self, instance: Instance, ports: Sequence[int]) -> None:
        if self._capturing:
            self._program.capture(instance, ports, self.stream)
        else:
            self._ready = self._program.launch(instance, ports, self.stream, self._borrowed)
        if instance.layout.finds_sizes:
            self._trim(instance.layout)

    def _trim(self, layout: Layout) -> None:
        """Waits for the sizes that depend on the data. The outputs are dense at those sizes already."""
        (sizes,) = self.fetch([layout.outputs[-1].name]).values()
        for name, shape in layout.found_shapes(sizes.tolist()).items():
            self._device[name].shape = shape

    def fetch(self, names: Sequence[str]) -> dict[str, Array]:
        """These tensors as NumPy arrays."""
        copies = []
        for name in names:
            if name not in self._host:
                array = self._value(name)
                assert isinstance(array, DeviceArray)
                self._host[name] = self._program.results.empty(array.shape, array.dtype)
                copies.append((self._host[name], array.address))
        if copies:
            self._download(copies)
        return {name: self._host[name] for name in names}

    def store(self, arrays: Mapping[str, Array]) -> None:
        self._host.update(arrays)

    def finish(self, names: Sequence[str], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs, none of which shares memory with an input or with the engine."""
        results: dict[str, Tensor] = {}
        copies: list[tuple[Array, int]] = []
        for name in names:
            value, target = self._value(name), self._out.get(name)
            if not _is_numbers(value):
                results[name] = copy.deepcopy(value)
                continue
            if target is not None:
                _check_out(name, target, value.shape, value.dtype)
            if isinstance(target, DeviceArray) or (target is None and self._returns_device):
                results[name] = self._deliver(name, target)
            elif isinstance(value, DeviceArray):
                array = self._program.results.empty(value.shape, value.dtype) if target is None else target
                copies.append((array, value.address))
                results[name] = array
            elif target is not None:
                np.copyto(target, value)
                results[name] = target
            else:
                results[name] = value.copy() if name in inputs else value
        if copies or self.lane:
            self._download(copies)
            for block in self._blocks.values():
                block.streams.clear()
        elif self._ready is None and not self._capturing:
            self._ready = self._program.fence(self.stream, self._borrowed)
        if self.lane is None and self._ready is not None:
            for borrowed in self._borrowed:
                borrowed._give_back(self.stream, self._ready)
        return {
            name: self._hand_over(name, value) if isinstance(value, DeviceArray) else value
            for name, value in results.items()
        }

    def abandon(self) -> None:
        """After a failure, waits for what was queued, since nothing else keeps its memory alive."""
        if not self._capturing:
            cu.cuStreamSynchronize(self.stream)
        if self.lane is not None:
            self.lane.reset()

    def release(self) -> None:
        """Returns the borrowed blocks, last first, so that the next call gets the same addresses."""
        while self._blocks:
            block = self._blocks.popitem()[1]
            if self._capturing:
                self._program.pin(block)
            else:
                self._pool.give(block)

    def _value(self, name: str) -> Tensor:
        if name not in self._host and name not in self._device:
            raise InputError(f"The input {name!r} is missing.", hint="Pass every input of the engine.")
        return self._host[name] if name in self._host else self._device[name]

    def _lane(self) -> Lane:
        if self.lane is None:
            if self._capturing:
                raise InputError(
                    "A call that passes data through the host cannot be captured into a CUDA graph.",
                    hint="Pass only GPU tensors, to an engine with no layer on the CPU and no output whose "
                    "size depends on the data.",
                )
            self.lane = self._borrow_lane()
        return self.lane

    def _download(self, copies: Sequence[tuple[Array, int]]) -> None:
        lane = self._lane()
        (lane.read_mapped if self._mapped else lane.download)(copies, self.stream)

    def _map(self, name: str, value: Array) -> DeviceArray:
        """The caller's own memory if it is pinned, and else a copy that the host makes."""
        lane, address = self._lane(), mapped_address(value)  # with a lane, the call waits for its kernels
        if address is None or address % KERNEL_ALIGNMENT:
            array = self._allocate(name, value.shape, value.dtype, value.nbytes)
            lane.write_mapped(array.address, value)
        else:
            array = self._device[name] = DeviceArray(self._program.device, address, value.shape, value.dtype)
        return array

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> DeviceArray:
        block = self._blocks[name] = self._pool.take(nbytes, self.stream, name)
        array = self._device[name] = DeviceArray(self._program.device, block.address, shape, dtype, block)
        return array

    def _on_device(self, name: str) -> DeviceArray:
        array = self._device.get(name)
        if array is None and self._mapped:
            array = self._map(name, np.asarray(self._host[name]))
        elif array is None:
            value = self._host[name]
            array = self._allocate(name, value.shape, value.dtype, value.nbytes)
            self._lane().upload(array.address, value, self.stream)
        elif array.address % KERNEL_ALIGNMENT:
            array = self._copy(self._allocate(name, array.shape, array.dtype, array.nbytes), array)
        return array

    def _copy(self, target: DeviceArray, source: DeviceArray) -> DeviceArray:
        if source.nbytes and target.address != source.address:
            check(cu.cuMemcpyDtoDAsync, target.address, source.address, source.nbytes, self.stream)
            self._ready = None
        return target

    def _deliver(self, name: str, target: DeviceArray | None) -> DeviceArray:
        array = self._on_device(name)
        if target is not None:
            return self._copy(target, array)
        if name in self._blocks:
            return array
        return self._copy(self._allocate(name, array.shape, array.dtype, array.nbytes), array)

    def _hand_over(self, name: str, array: DeviceArray) -> DeviceArray:
        """Marks an output with the point at which it is complete. Its block, if it has one, goes with it."""
        if name in self._out:
            if self.lane is None and self._ready is not None:
                array._rewrite(self.stream, self._ready)
            array = result_in(array)
        elif not self._capturing:
            weakref.finalize(array, self._program.pool.give, self._blocks.pop(name)).atexit = False
        if self.lane is None:
            array._stream, array._ready = self.stream, self._ready
        return array


def can_write(array: DeviceArray, borrowed: Sequence[DeviceArray]) -> bool:
    """Whether kernels may store into one of the caller's arrays: it is aligned, and overlaps no other."""
    start, end = array.address, array.address + array.nbytes
    sharers = sum(each.address < end and start < each.address + each.nbytes for each in borrowed)
    return start % KERNEL_ALIGNMENT == 0 and sharers <= 1


def result_in(out: DeviceArray, stream: int | None = None, ready: Event | None = None) -> DeviceArray:
    """A loop may give each result as the next `out`, which must not make a chain of owners."""
    owner = out._owner if isinstance(out._owner, DeviceArray) else out
    return DeviceArray(out._device, out.address, out.shape, out.dtype, owner, stream, ready)


def _is_numbers(value: object) -> bool:
    """A CPU segment may also give text, a sequence or nothing, which stay on the host."""
    return isinstance(value, DeviceArray | np.ndarray | np.generic) and value.dtype.kind not in "OSU"


def _check_out(name: str, array: Tensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise InputError(
            f"The array given for the output {name!r} is {array.dtype} of shape {array.shape}, "
            f"but the output is {dtype} of shape {shape}.",
            hint="Pass an array of exactly that type and shape, or leave `out` out.",
        )
    if isinstance(array, np.ndarray) and not (array.flags.c_contiguous and array.flags.writeable):
        raise InputError(
            f"The array given for the output {name!r} is strided or read-only.",
            hint="Pass a contiguous array that can be written.",
        )
