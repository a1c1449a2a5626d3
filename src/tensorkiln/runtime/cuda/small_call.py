"""A call with small NumPy arrays, all worked out ahead: for these, Python would cost more than the copies."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from tensorkiln.engine.cuda_plan import aligned
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.program import Instance, Program
from tensorkiln.runtime.cuda.staging import Lane

MOST_BYTES = 2 << 20  # of all inputs and outputs. One thread copies this much as fast as several
_CHUNK = 300 << 10  # the bus takes one while the host copies the next
_WRITTEN_IN_PLACE = 16 << 10  # a kernel stores so little across the bus sooner than a copy starts


class SmallCall:
    """One set of shapes in one lane. A tensor has the same offset in the lane's host and device buffers."""

    def __init__(self, program: Program, instance: Instance, lane: Lane, inputs: Sequence[Array]) -> None:
        self._program, self._stream = program, lane.stream
        self._handle = cu.CUstream(lane.stream)  # the bindings would wrap an integer anew in each call
        outputs = instance.layout.outputs
        sizes = [array.nbytes for array in inputs] + [output.nbytes for output in outputs]
        *offsets, total = accumulate((aligned(max(size, 1)) for size in sizes), initial=0)
        host, device = lane.twin_buffers(total)
        memory = np.frombuffer(memoryview((ctypes.c_char * total).from_address(host)), np.uint8)
        self._ports = [device + offset for offset in offsets]

        self._uploads: list[list[tuple[slice, Array, Any, int, int]]] = []
        for array, offset in zip(inputs, offsets, strict=False):
            flat, chunks = memory[offset : offset + array.nbytes].view(array.dtype), []
            step = math.ceil(array.size / max(round(array.nbytes / _CHUNK), 1)) or 1
            for start in range(0, array.size, step):
                part, at = slice(start, start + step), offset + start * array.itemsize
                chunks.append((part, flat[part], cu.CUdeviceptr(device + at), host + at, flat[part].nbytes))
            self._uploads.append(chunks)

        self._downloads: list[tuple[int, int, int]] = []
        self._results: dict[str, Array] = {}
        for port, output in enumerate(outputs, len(inputs)):
            offset, nbytes = offsets[port], output.nbytes
            self._results[output.name] = (
                memory[offset : offset + nbytes].view(output.dtype).reshape(output.shape)
            )
            if nbytes <= _WRITTEN_IN_PLACE and len(instance.uses[port]) <= 1:  # no other kernel reads it
                self._ports[port] = host + offset
            elif nbytes:
                self._downloads.append((host + offset, device + offset, nbytes))

    def run(self, instance: Instance, inputs: Sequence[Array], order: Sequence[str]) -> dict[str, Any]:
        """Needs the device's context to be current."""
        stream = self._handle
        try:
            for array, chunks in zip(inputs, self._uploads, strict=True):
                flat = array.reshape(-1)
                for part, staged, target, source, nbytes in chunks:
                    staged[...] = flat[part]
                    check(cu.cuMemcpyHtoDAsync, target, source, nbytes, stream)
            self._program.launch(instance, self._ports, self._stream, None, lasting=True)
            for target, source, nbytes in self._downloads:
                check(cu.cuMemcpyDtoHAsync, target, source, nbytes, stream)
            check(cu.cuStreamSynchronize, stream)
        except BaseException:
            cu.cuStreamSynchronize(stream)  # the lane's next call must find its buffers idle
            raise
        return {name: self._results[name].copy() for name in order}
