"""The most common call, with the least Python ahead of its launch, since the GPU is idle until then."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorkiln.engine.cuda_plan import CudaPlan, GpuSegment
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.call import KERNEL_ALIGNMENT, can_write, result_in
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.program import QUANTIZED, Instance, Program
from tensorkiln.runtime.cuda.small_call import MOST_BYTES, SmallCall
from tensorkiln.runtime.cuda.staging import Lanes, mapped_address
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM, Event, is_capturing

_MOST_REPEATED_NODES = 4096  # a longer graph is slow to make, and its network does not wait for the host


class FastPath:
    """Does what `Call` does, for a plan of one segment whose inputs lie in one place and fit as they are."""

    def __init__(self, program: Program, segment: GpuSegment, order: tuple[str, ...], index: int) -> None:
        self._program, self._index = program, index
        self._inputs = [(port.name, np.dtype(port.dtype)) for port in segment.inputs]
        self._order = order

    @classmethod
    def of(cls, program: Program, plan: CudaPlan, quantized: bool = False) -> FastPath | None:
        segment = plan.segments[0] if len(plan.segments) == 1 else None
        if quantized and isinstance(segment, GpuSegment):
            segment = segment.from_quantized_input()
        if not isinstance(segment, GpuSegment) or not segment.inputs:
            return None
        same_outputs = sorted(port.name for port in segment.outputs) == sorted(plan.outputs)
        return cls(program, segment, plan.outputs, QUANTIZED if quantized else 0) if same_outputs else None

    def run(
        self, feeds: Mapping[str, Any], stream: int | None, out: Mapping[str, Any] | None, lanes: Lanes
    ) -> dict[str, Any] | None:
        """None when the call needs more than this. Needs the device's context to be current."""
        if type(feeds.get(self._inputs[0][0])) is not np.ndarray:
            return self._on_device(feeds, stream, out)
        is_plain = stream is None and not out and not self._program.device.integrated
        return self._from_host(feeds, lanes) if is_plain else None

    def run_one(self, array: DeviceArray, stream: int) -> dict[str, DeviceArray] | None:
        """For a plan with one input, which is copied first if it is not aligned."""
        if not array.address % KERNEL_ALIGNMENT:
            return self._on_device({self._inputs[0][0]: array}, stream, None)
        block = self._program.pool.take(array.nbytes, stream, "an aligned input")
        try:
            array._hold_back(stream)
            check(cu.cuMemcpyDtoDAsync, block.address, array.address, array.nbytes, stream)
            return self.run_one(
                DeviceArray(array._device, block.address, array.shape, array.dtype, block), stream
            )
        finally:
            self._program.pool.give(block)

    def run_repeats(
        self, batch: DeviceArray, repeats: int, allocate: Callable[[str, int], int], stream: int
    ) -> dict[str, DeviceArray] | None:
        """See `CudaExecutor.run_repeats`."""
        shape = batch.shape[0] // repeats, *batch.shape[1:]
        instance = self._program.instance(self._index, (shape,), repeats)
        layout, each = instance.layout, batch.nbytes // repeats
        sizes = [each, *(output.nbytes for output in layout.outputs)]
        is_aligned = all(nbytes and nbytes % KERNEL_ALIGNMENT == 0 for nbytes in sizes)
        if layout.part or not is_aligned or repeats * len(layout.launches) > _MOST_REPEATED_NODES:
            return None
        results, spans = {}, [(batch.address, each)]
        for output in layout.outputs:
            address, whole = (
                allocate(output.name, repeats * output.nbytes),
                (batch.shape[0], *output.shape[1:]),
            )
            results[output.name] = DeviceArray(batch._device, address, whole, output.dtype, None, stream)
            spans.append((address, output.nbytes))
        self._program.launch_repeats(instance, spans, stream)
        return {name: results[name] for name in self._order}

    def _from_host(self, feeds: Mapping[str, Any], lanes: Lanes) -> dict[str, Any] | None:
        arrays = []
        for name, dtype in self._inputs:
            array = feeds.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or array.nbytes > MOST_BYTES:
                return None
            if not _is_numpys(array) and mapped_address(array):
                return None  # it can go to the bus with no copy
            arrays.append(array)
        shapes = tuple([array.shape for array in arrays])
        instance = self._program.instance(self._index, shapes)
        lane = lanes.take()
        try:
            call: SmallCall | None = lane.small_calls.get(instance)
            if call is None:
                layout = instance.layout
                nbytes = sum(array.nbytes for array in arrays) + sum(port.nbytes for port in layout.outputs)
                if nbytes > MOST_BYTES or layout.finds_sizes or layout.part:
                    return None
                call = lane.small_calls[instance] = SmallCall(self._program, instance, lane, arrays)
            return call.run(instance, arrays, self._order)
        finally:
            lanes.give(lane)

    def _on_device(
        self, feeds: Mapping[str, Any], stream: int | None, out: Mapping[str, Any] | None
    ) -> dict[str, DeviceArray] | None:
        program = self._program
        device, pool = program.device, program.pool
        arrays, shapes, ports = [], [], []
        for name, dtype in self._inputs:
            array = feeds.get(name)
            if type(array) is not DeviceArray or array.dtype != dtype or array._device is not device:
                return None
            if array.address % KERNEL_ALIGNMENT:
                return None
            arrays.append(array)
            shapes.append(array.shape)
            ports.append(array.address)
        if stream is None:
            stream = arrays[0]._stream or DEFAULT_STREAM
        instance = program.instance(self._index, tuple(shapes))
        if instance.layout.finds_sizes or instance.layout.part or is_capturing(stream):
            return None
        if out:
            return self._into(out, instance, arrays, stream)
        for array in arrays:
            array._hold_back(stream)
        blocks = [pool.take(output.nbytes, stream, output.name) for output in instance.layout.outputs]
        for block in blocks:
            ports.append(block.address)
        ready = self._launch(instance, ports, stream, arrays)

        results: dict[str, Any] = dict.fromkeys(self._order)
        for output, block in zip(instance.layout.outputs, blocks, strict=True):
            array = DeviceArray(device, block.address, output.shape, output.dtype, block, stream, ready)
            weakref.finalize(array, pool.give, block).atexit = False
            results[output.name] = array
        return results

    def _into(
        self, out: Mapping[str, Any], instance: Instance, inputs: list[DeviceArray], stream: int
    ) -> dict[str, DeviceArray] | None:
        """For a call that gives every output an array which its kernels can write."""
        targets = []
        for output in instance.layout.outputs:
            array = out.get(output.name)
            if type(array) is not DeviceArray or array._device is not self._program.device:
                return None
            if array.shape != output.shape or array.dtype != output.dtype:
                return None
            targets.append(array)
        arrays = inputs + targets
        if len(out) != len(targets) or not all(can_write(array, arrays) for array in targets):
            return None
        for array in arrays:
            array._hold_back(stream)
        ready = self._launch(instance, [array.address for array in arrays], stream, arrays)
        for array in targets:
            array._rewrite(stream, ready)
        return {name: result_in(out[name], stream, ready) for name in self._order}

    def _launch(self, instance: Instance, ports: list[int], stream: int, arrays: list[DeviceArray]) -> Event:
        try:
            ready = self._program.launch(instance, ports, stream, arrays)
            for array in arrays:
                array._give_back(stream, ready)
        except BaseException:
            cu.cuStreamSynchronize(stream)  # nothing else keeps alive what was queued
            raise
        return ready


def _is_numpys(array: Array) -> bool:
    """Whether NumPy allocated its memory, which spares asking the driver whether that is pinned."""
    base = array.base
    return base is None or (type(base) is np.ndarray and base.base is None)
