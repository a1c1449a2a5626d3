"""Device memory: single buffers, and a pool that reuses them in stream order."""

from __future__ import annotations

import functools
import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorkiln.engine.cuda_plan import ALIGNMENT
from tensorkiln.engine.errors import DeviceError, OutOfMemoryError
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.device import Device, Resource
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM, PER_THREAD_STREAM

UNKNOWN_STREAM = -1
_IDLE_BYTES = 256 << 20
_BUSY_BLOCKS = 4


class Buffer(Resource):
    """Device memory. The methods work in the default stream, and have finished when they return.

    With `mapped` it is pinned host memory instead, which kernels reach at the same address as the host.
    """

    def __init__(self, device: Device, nbytes: int, purpose: str = "a buffer", mapped: bool = False) -> None:
        free = device.free_memory()
        if nbytes > free:
            raise OutOfMemoryError(
                f"{device} has {free:,} bytes free, but {nbytes:,} are needed for {purpose}.",
                hint="Use a smaller batch, build with a `workspace` ceiling, or free memory on the GPU.",
            )
        if mapped:
            flags = cu.CU_MEMHOSTALLOC_DEVICEMAP
            super().__init__(device, cu.cuMemFreeHost, cu.cuMemHostAlloc, max(nbytes, 1), flags)
        else:
            super().__init__(device, cu.cuMemFree, cu.cuMemAlloc, max(nbytes, 1))
        self.address = int(self.handle)
        self.nbytes = nbytes

    @classmethod
    def holding(cls, device: Device, array: Array) -> Buffer:
        buffer = cls(device, array.nbytes)
        buffer.upload(array)
        return buffer

    def upload(self, array: Array, offset: int = 0) -> None:
        array = np.asarray(array, order="C")
        self._transfer(
            cu.cuMemcpyHtoDAsync, self._span(offset, array.nbytes), array.ctypes.data, array.nbytes
        )

    def download(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike, offset: int = 0) -> Array:
        array = np.empty(shape, dtype)
        self._transfer(
            cu.cuMemcpyDtoHAsync, array.ctypes.data, self._span(offset, array.nbytes), array.nbytes
        )
        return array

    def fill(self, byte: int) -> None:
        self._transfer(cu.cuMemsetD8Async, self._span(0, self.nbytes), byte, self.nbytes)

    def _span(self, offset: int, nbytes: int) -> int:
        if self.closed or offset < 0 or offset + nbytes > self.nbytes:
            raise DeviceError(f"Bytes {offset} to {offset + nbytes} lie outside a live device buffer.")
        return self.address + offset

    def _transfer(self, function: Any, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            with self.device:
                check(function, target, source, nbytes, DEFAULT_STREAM)
                check(cu.cuStreamSynchronize, DEFAULT_STREAM)


@dataclass(frozen=True)
class Allocation:
    """What the driver knows of an address."""

    device: int
    on_host: bool  # pinned host memory
    remaining: int  # the bytes from the address to the end of its allocation


def locate(address: int) -> Allocation | None:
    """The allocation that holds `address`. None for ordinary host memory and for freed memory."""
    keys = _pointer_attributes()
    kind, device, start, size = map(int, check(cu.cuPointerGetAttributes, len(keys), keys, address))
    if not kind:
        return None
    return Allocation(device, kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST, start + size - address)


@functools.cache
def _pointer_attributes() -> list[Any]:
    names = ("MEMORY_TYPE", "DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE")
    return [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


class Block(Buffer):
    """A pool's buffer. `streams` are those in which work on it may still be queued."""

    streams: set[int]


@functools.lru_cache(1024)
def size_class(nbytes: int) -> int:
    """At most an eighth more, so that shapes which differ a little share their blocks."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Buffers for the inputs and outputs of calls, so that a steady loop allocates nothing."""

    def __init__(self, device: Device, mapped: bool = False) -> None:
        self._device, self._mapped = device, mapped
        self._lock = threading.Lock()
        self._idle: dict[int, list[Block]] = {}
        self._returned: deque[Block] = deque()
        self._closed = False

    def take(self, nbytes: int, stream: int, purpose: str) -> Block:
        """A block that work queued in `stream` from now on may overwrite."""
        size = size_class(nbytes)
        streams = {UNKNOWN_STREAM if stream == PER_THREAD_STREAM else stream}
        with self._lock:
            while self._returned:
                block = self._returned.popleft()
                self._idle.setdefault(block.nbytes, []).append(block)
            block = self._reuse(size, stream) or self._allocate(size, purpose)
        block.streams = streams
        return block

    def give(self, block: Block) -> None:
        """Takes no lock and calls no driver function, since the garbage collector calls it at any moment."""
        if not self._closed:
            self._returned.append(block)

    def trim(self) -> None:
        """Frees every block that is not in use."""
        with self._lock:
            self._free_idle()

    def close(self) -> None:
        """A block that is still in use is freed when its last user drops it."""
        self._closed = True
        self.trim()

    def _reuse(self, size: int, stream: int) -> Block | None:
        blocks = self._idle.get(size, [])
        for index in range(len(blocks) - 1, -1, -1):
            if blocks[index].streams <= {stream}:
                return blocks.pop(index)
        if len(blocks) < _BUSY_BLOCKS:
            return None
        # The other streams may be gone by now, so they cannot be asked one by one.
        self._device.synchronize()
        for block in blocks:
            block.streams.clear()
        return blocks.pop()

    def _allocate(self, size: int, purpose: str) -> Block:
        unlike = sum(other * len(blocks) for other, blocks in self._idle.items() if other != size)
        if unlike > max(_IDLE_BYTES, 4 * size):
            self._free_idle()
        try:
            return Block(self._device, size, purpose, self._mapped)
        except OutOfMemoryError:
            if not self._free_idle():
                raise
        return Block(self._device, size, purpose, self._mapped)

    def _free_idle(self) -> bool:
        blocks = [block for same in self._idle.values() for block in same]
        self._idle.clear()
        while self._returned:
            blocks.append(self._returned.pop())
        if any(block.streams for block in blocks):
            self._device.release(cu.cuCtxSynchronize)
        for block in blocks:
            block.close()
        return bool(blocks)
