"""Copies between NumPy arrays and the device, through pinned memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import queue
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tensorkiln.engine.cuda_plan import aligned
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.device import Device, Resource
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.host_copy import copy, copy_workers
from tensorkiln.runtime.cuda.memory import Buffer, locate, size_class
from tensorkiln.runtime.cuda.streams import Stream

__all__ = ["HostPool", "Lane", "Lanes", "Pinned", "copy_workers", "mapped_address"]

_LANES = 3  # one call uploads, one computes and one downloads
_LARGE = 512 << 10
_IDLE_BYTES = 256 << 20
_WINDOW = 64 << 20  # the most pinned memory that one lane holds


class Pinned(Resource):
    """Host memory that the bus reaches directly."""

    def __init__(self, device: Device, nbytes: int) -> None:
        super().__init__(device, cu.cuMemFreeHost, cu.cuMemHostAlloc, nbytes, 0)
        self.address = int(self.handle)
        self.nbytes = nbytes


class HostPool:
    """Large host arrays. Their memory is used again once dropped, since new pages cost more than a copy.

    With `device` it is pinned. Results are not, since a forked process could not read them.
    """

    def __init__(self, device: Device | None = None) -> None:
        self._device = device
        self._idle: deque[Array | Pinned] = deque(maxlen=16)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if not _LARGE <= nbytes <= _IDLE_BYTES:
            return np.empty(shape, dtype)
        storage = self._reuse(size_class(nbytes))
        address = storage.address if isinstance(storage, Pinned) else storage.ctypes.data
        lease = (ctypes.c_char * storage.nbytes).from_address(address)  # every view of the array holds it
        weakref.finalize(lease, self._give, storage).atexit = False
        return np.frombuffer(memoryview(lease)[:nbytes], dtype).reshape(shape)

    def _reuse(self, nbytes: int) -> Array | Pinned:
        with contextlib.suppress(IndexError):  # another thread took the last one
            for _ in range(len(self._idle)):
                if (storage := self._idle.popleft()).nbytes == nbytes:
                    return storage
                self._idle.append(storage)
        return Pinned(self._device, nbytes) if self._device else np.empty(nbytes, np.uint8)

    def _give(self, storage: Array | Pinned) -> None:
        self._idle.append(storage)
        with contextlib.suppress(IndexError):
            while sum(each.nbytes for each in self._idle.copy()) > _IDLE_BYTES:
                self._idle.popleft()

    def close(self) -> None:
        self._idle = deque(maxlen=0)


class Lane:
    """A stream and pinned memory for one call at a time. Its copies overlap other calls' kernels.

    The methods need the device's context to be current. A call uses one stream throughout, and ends with
    `download` or `reset`.
    """

    def __init__(self, device: Device, workers: ThreadPoolExecutor) -> None:
        self._device = device
        self._workers = workers
        self._stream = Stream(device)
        self.stream = int(self._stream.handle)
        self._pinned: Pinned | None = None
        self._twins: tuple[Buffer, Buffer] | None = None
        self.small_calls: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._used = 0
        self._arrivals: list[tuple[int, int, int]] = []  # host address, pinned address, bytes
        self._arrays: list[Array] = []  # alive until their copies have ended

    def upload(self, address: int, array: Array, stream: int) -> None:
        array = np.asarray(array, order="C")
        source = array.ctypes.data
        if _is_pinned(source, array.nbytes):
            self._arrays.append(array)
            check(cu.cuMemcpyHtoDAsync, address, source, array.nbytes, stream)
            return
        for start, staged, nbytes in self._windows(array.nbytes, stream):
            send = functools.partial(_send, address + start, staged, stream)
            copy(self._workers, staged, source + start, nbytes, send)

    def download(self, copies: Sequence[tuple[Array, int]], stream: int) -> None:
        """Fills each dense array from its device address, and waits for the stream."""
        for array, address in copies:
            target = array.ctypes.data
            self._arrays.append(array)
            if _is_pinned(target, array.nbytes):
                check(cu.cuMemcpyDtoHAsync, target, address, array.nbytes, stream)
                continue
            for start, staged, nbytes in self._windows(array.nbytes, stream):
                check(cu.cuMemcpyDtoHAsync, staged, address + start, nbytes, stream)
                self._arrivals.append((target + start, staged, nbytes))
        self._flush(stream)
        self._arrays.clear()

    def write_mapped(self, address: int, array: Array) -> None:
        """`upload`, to mapped memory that no queued work uses."""
        array = np.asarray(array, order="C")
        copy(self._workers, address, array.ctypes.data, array.nbytes)

    def read_mapped(self, copies: Sequence[tuple[Array, int]], stream: int) -> None:
        """`download`, from mapped memory."""
        self._flush(stream)
        for array, address in copies:
            copy(self._workers, array.ctypes.data, address, array.nbytes)

    def twin_buffers(self, nbytes: int) -> tuple[int, int]:
        """The addresses of mapped and of device memory. When they move, `small_calls` is emptied."""
        if self._twins is None or self._twins[0].nbytes < nbytes:
            self._drop_twins()
            size, purpose = max(1 << (nbytes - 1).bit_length(), 1 << 16), "a call's inputs and outputs"
            self._twins = (
                Buffer(self._device, size, purpose, mapped=True),
                Buffer(self._device, size, purpose),
            )
        return self._twins[0].address, self._twins[1].address

    def _drop_twins(self) -> None:
        twins, self._twins = self._twins, None
        self.small_calls.clear()
        for buffer in twins or ():
            buffer.close()

    def reset(self) -> None:
        """Forgets the copies of a call that failed, once its stream is idle."""
        self._arrivals.clear()
        self._arrays.clear()
        self._used = 0

    def close(self) -> None:
        self._stream.close()
        self._drop_twins()
        if self._pinned:
            self._pinned.close()

    def _flush(self, stream: int) -> None:
        check(cu.cuStreamSynchronize, stream)
        while self._arrivals:
            copy(self._workers, *self._arrivals.pop())
        self._used = 0

    def _windows(self, total: int, stream: int) -> Iterator[tuple[int, int, int]]:
        """Stages `total` bytes in as few parts as fit. Gives the offset, pinned address and size of each."""
        for start in range(0, total, _WINDOW):
            nbytes = min(total - start, _WINDOW)
            needed = self._used + nbytes
            if self._pinned is None or needed > self._pinned.nbytes:
                self._flush(stream)
                self._pinned = self._grown(min(1 << needed.bit_length(), _WINDOW))
            staged = self._pinned.address + self._used
            self._used += aligned(nbytes)
            yield start, staged, nbytes

    def _grown(self, nbytes: int) -> Pinned:
        old, self._pinned = self._pinned, None
        if old and old.nbytes >= nbytes:
            return old
        if old:
            old.close()
        return Pinned(self._device, max(nbytes, 1 << 16))


class Lanes:
    """Lends lanes, and makes a caller wait when all are out. The latest is lent first: its memory is warm."""

    def __init__(self, device: Device, workers: ThreadPoolExecutor) -> None:
        self._new = functools.partial(Lane, device, workers)
        self._idle: deque[Lane] = deque()
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_LANES):
            self._turns.put(None)

    def take(self) -> Lane:
        self._turns.get()
        try:
            try:
                return self._idle.pop()
            except IndexError:
                return self._new()
        except BaseException:
            self._turns.put(None)
            raise

    def give(self, lane: Lane) -> None:
        self._idle.append(lane)
        self._turns.put(None)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _send(target: int, source: int, stream: int, offset: int, nbytes: int) -> None:
    check(cu.cuMemcpyHtoDAsync, target + offset, source + offset, nbytes, stream)


def mapped_address(array: Array) -> int | None:
    """Where kernels can read a dense array that lies in pinned memory. None for any other array."""
    if not array.flags.c_contiguous or not _is_pinned(array.ctypes.data, array.nbytes):
        return None
    status, *address = cu.cuMemHostGetDevicePointer(array.ctypes.data, 0)
    return None if status else int(address[0])


def _is_pinned(address: int, nbytes: int) -> bool:
    """Whether the bus can reach this host memory directly. Small copies are not worth the question."""
    found = locate(address) if nbytes >= 1 << 17 else None
    return found is not None and found.on_host and found.remaining >= nbytes
