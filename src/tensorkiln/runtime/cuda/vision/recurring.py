"""Frames whose memory an iterator gives again and again, which the bus can read with no copy on the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.engine.errors import DeviceError
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.device import Device
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.memory import Pool
from tensorkiln.runtime.cuda.streams import Stream
from tensorkiln.vision.ownership import BorrowedPixels, owner_of, sample_of
from tensorkiln.vision.views import DeviceFrame

FEWEST_BYTES = 512 << 10  # a smaller frame is copied sooner than the bus answers
_MOST_PINNED_BYTES = 1 << 30
_MOST_REMEMBERED = 1024
_SHARE_OF_GPU = 16  # one part in so many may hold frames


@dataclass
class _Seen:
    owner: weakref.ref[Array]
    samples: dict[tuple[int, int], bytes] = field(default_factory=dict)  # by a frame's address and size
    is_pinned: bool | None = None  # None until it is tried


class RecurringFrames:
    """For one source, in the thread that reads it. `rows_of(width, height)` has the rows that have weight.

    Those rows are on the GPU before the source is asked for its next frame, so no result depends on what it
    writes afterwards. `plot` needs all the rows, and so all are sent once a source is seen to write over a
    frame. Results hold those, up to a share of the GPU's memory.
    """

    def __init__(self, device: Device, pool: Pool, rows_of: Callable[[int, int], range]) -> None:
        self._device, self._pool, self._rows_of = device, pool, rows_of
        self._seen: dict[int, _Seen] = {}
        self._pinned: list[Array] = []  # held, so that the pages stay theirs
        self._stream: Stream | None = None
        self._sent: weakref.WeakSet[DeviceArray] = weakref.WeakSet()
        self._overwrites = False
        self._first: tuple[int, Array | None] | None = None  # an address, and its picture until it recurs

    def upload(self, frame: object) -> DeviceFrame | None:
        """None if the frame must be copied instead."""
        if type(frame) is not np.ndarray or frame.nbytes < FEWEST_BYTES:
            return None
        is_plain = frame.dtype == np.uint8 and frame.shape[2:] == (3,) and frame.flags.c_contiguous
        if not is_plain or (owner := owner_of(frame)) is None:
            return None
        seen, place = self._remembered(owner), (frame.ctypes.data, frame.nbytes)
        has_room = len(self._sent) * frame.nbytes <= self._device.total_memory // _SHARE_OF_GPU
        if place in seen.samples and has_room:
            with self._device:
                if seen.is_pinned is None:
                    seen.is_pinned = self._pin(owner)
                if seen.is_pinned:
                    return self._sent_frame(frame, place[0], seen.samples[place])
        if place not in seen.samples:
            seen.samples[place] = sample_of(frame)
        self._first = self._first or (place[0], frame.copy())
        return None

    def _sent_frame(self, frame: Array, address: int, sample: bytes) -> DeviceFrame:
        """The frame is looked at while the bus reads it."""
        stream = self._stream = self._stream or Stream(self._device)
        try:
            if not self._overwrites:
                sent = self._send(frame, address, stream.handle, BorrowedPixels(frame, frame, sample))
                self._overwrites = sample_of(frame) != sample or self._first_has_changed(frame, address)
            return self._send(frame, address, stream.handle, None) if self._overwrites else sent
        finally:
            check(cu.cuStreamSynchronize, stream.handle)

    def _first_has_changed(self, frame: Array, address: int) -> bool:
        """A sample can miss a small change, so one frame is compared in full."""
        if self._first and self._first[0] == address and (picture := self._first[1]) is not None:
            self._first = address, None
            return not np.array_equal(picture, frame)
        return False

    def _remembered(self, owner: Array) -> _Seen:
        seen = self._seen.get(id(owner))
        if seen is None or seen.owner() is not owner:
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen = {key: each for key, each in self._seen.items() if each.is_pinned}
            seen = self._seen[id(owner)] = _Seen(weakref.ref(owner))
        if len(seen.samples) > _MOST_REMEMBERED:
            seen.samples.clear()
        return seen

    def _pin(self, owner: Array) -> bool:
        """The driver may lack the means or the room, or another stream of frames may have pinned it."""
        if sum(each.nbytes for each in (*self._pinned, owner)) > _MOST_PINNED_BYTES:
            return False
        try:
            check(cu.cuMemHostRegister, owner.ctypes.data, owner.nbytes, 0)
        except DeviceError:
            return False
        self._pinned.append(owner)
        return True

    def _send(self, frame: Array, address: int, stream: Any, borrowed: BorrowedPixels | None) -> DeviceFrame:
        """The frame's stride is a fraction of a stored row, such that each row that was sent is in place."""
        height, width, _ = frame.shape
        rows, length = self._rows_of(width, height) if borrowed else range(height), 3 * width
        stride = -(-length // rows.step)
        shape = len(rows), stride * rows.step
        block = self._pool.take(shape[0] * shape[1], int(stream), "the rows of a frame")
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType, copy.srcHost = (
            cu.CUmemorytype.CU_MEMORYTYPE_HOST,
            address + rows.start * length,
        )
        copy.dstMemoryType, copy.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, block.address
        copy.srcPitch, copy.dstPitch = length * rows.step, shape[1]
        copy.WidthInBytes, copy.Height = length, len(rows)
        check(cu.cuMemcpy2DAsync, copy, stream)
        block.streams.clear()  # each use has ended by the time that the frame is dropped
        array = DeviceArray(self._device, block.address, shape, frame.dtype, [block])
        self._sent.add(array)
        weakref.finalize(array, self._pool.give, block).atexit = False
        return DeviceFrame(array, -rows.start * stride, (height, width, 3), (stride, 3, 1), borrowed)

    def close(self) -> None:
        if self._stream:
            self._device.release(cu.cuStreamSynchronize, self._stream.handle)
            self._stream.close()
        while self._pinned:
            self._device.release(cu.cuMemHostUnregister, self._pinned[-1].ctypes.data)
            self._pinned.pop()
