"""What one batch of frames borrows on its way through the GPU."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.device import Device
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.graph import Function
from tensorkiln.runtime.cuda.memory import Buffer
from tensorkiln.runtime.cuda.staging import Pinned
from tensorkiln.runtime.cuda.streams import Stream

TRANSFER_BYTES = 32 << 20  # beyond which a batch's frames or masks cross the bus in parts
_MOST_BLOCKS = 1 << 16  # the kernels loop over what is left
_CODES = {int: "q", bool: "q", float: "d"}


class Workspace:
    """A stream, and buffers that grow to fit. The methods need the device's context to be current."""

    def __init__(self, device: Device, functions: Mapping[str, Function]) -> None:
        self.device = device
        self._functions = functions
        self._stream = Stream(device)
        self.stream = int(self._stream.handle)
        self._buffers: dict[str, Buffer] = {}
        self._pinned: dict[str, tuple[Pinned, Array]] = {}
        self._constants: dict[str, Array] = {}

    def buffer(self, purpose: str, nbytes: int) -> int:
        """The address of device memory. It may move, and lose its content, when more is asked for."""
        held = self._buffers.get(purpose)
        if held is None or held.nbytes < nbytes:
            if self._buffers.pop(purpose, None) and held:
                self.wait()
                held.close()
            held = self._buffers[purpose] = Buffer(self.device, _with_room(nbytes), purpose)
        return held.address

    def constant(self, purpose: str, array: Array) -> int:
        """The address of a copy, which is made only when the array is another than last time."""
        if self._constants.get(purpose) is not array:
            self._constants.pop(purpose, None)
            self.staging(purpose, array.nbytes)[:] = array.reshape(-1).view(np.uint8)
            self.upload(purpose, array.nbytes)
            self._constants[purpose] = array
        return self._buffers[purpose].address

    def staging(self, purpose: str, nbytes: int) -> Array:
        """Pinned bytes. They are valid until the next call for this purpose, and must not be given away."""
        if purpose not in self._pinned or self._pinned[purpose][0].nbytes < nbytes:
            if held := self._pinned.pop(purpose, None):
                self.wait()
                held[0].close()
            memory = Pinned(self.device, _with_room(nbytes))
            content = (ctypes.c_char * memory.nbytes).from_address(memory.address)
            self._pinned[purpose] = memory, np.frombuffer(memoryview(content), np.uint8)
        return self._pinned[purpose][1][:nbytes]

    def upload(self, purpose: str, nbytes: int) -> None:
        """From `staging` to `buffer`."""
        source = self._pinned[purpose][0].address
        check(cu.cuMemcpyHtoDAsync, self.buffer(purpose, nbytes), source, nbytes, self.stream)

    def download(self, purpose: str, nbytes: int) -> Array:
        """From `buffer` to `staging`, once all that is queued has run."""
        staged = self.staging(purpose, nbytes)
        ends = self._pinned[purpose][0].address, self._buffers[purpose].address
        check(cu.cuMemcpyDtoHAsync, *ends, nbytes, self.stream)
        self.wait()
        return staged

    def zeros(self, purpose: str, nbytes: int) -> int:
        address = self.buffer(purpose, nbytes)
        check(cu.cuMemsetD8Async, address, 0, nbytes, self.stream)
        return address

    def launch(self, name: str, *fields: float, threads: int = 0, blocks: int = 0) -> None:
        """`fields` are those of the kernel's struct: an int for an int64 or a pointer, or a float."""
        function = self._functions[name]
        size = function.kernel.threads
        job = struct.pack("".join([_CODES[type(field)] for field in fields]), *fields)
        table = ctypes.c_char_p(job)
        blocks = blocks or min(-(-threads // size), _MOST_BLOCKS)
        sizes = blocks, 1, 1, size, 1, 1, 0
        check(cu.cuLaunchKernel, function.entry, *sizes, self.stream, ctypes.addressof(table), 0)

    def wait(self) -> None:
        check(cu.cuStreamSynchronize, self.stream)

    def close(self) -> None:
        """Waits first, since a batch that failed may have left work behind."""
        self.device.release(cu.cuStreamSynchronize, self.stream)
        for resource in (*self._buffers.values(), *(held[0] for held in self._pinned.values()), self._stream):
            resource.close()


def _with_room(nbytes: int) -> int:
    """An allocation stalls the whole GPU, so a slightly larger batch should not need another."""
    return nbytes + nbytes // 4 + 256
