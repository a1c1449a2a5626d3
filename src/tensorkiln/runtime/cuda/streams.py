"""Streams and events. A stream is passed around as its handle, an integer."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorkiln.engine.errors import OptionError
from tensorkiln.runtime.cuda.device import Device, Resource
from tensorkiln.runtime.cuda.driver import call_as_of_cuda_12, check, cu, failure

DEFAULT_STREAM = 0
LEGACY_STREAM = 1  # the default stream, as DLPack and __cuda_array_interface__ number it
PER_THREAD_STREAM = 2
_MAX_IN_FLIGHT = 64
# This setting of cuda-bindings gives each thread a default stream of its own.
_ONE_DEFAULT_STREAM = "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM" not in os.environ


def stream_handle(stream: Any) -> int:
    """The handle of a stream of PyTorch, CuPy, PyCUDA, Numba or cuda-bindings, or of one given by number."""
    handle = stream
    if not isinstance(stream, int):
        if protocol := getattr(stream, "__cuda_stream__", None):
            handle = (protocol() if callable(protocol) else protocol)[1]
        elif hasattr(stream, "getPtr"):
            handle = int(stream)
        else:
            names = [name for name in ("cuda_stream", "ptr", "handle") if hasattr(stream, name)]
            handle = getattr(stream, names[0]) if names else stream
            if isinstance(handle, ctypes.c_void_p):
                handle = handle.value or 0
    # Any other small number is no address, and the driver would follow it.
    if not isinstance(handle, int) or not (0 <= handle <= PER_THREAD_STREAM or 4096 <= handle < 2**64):
        raise OptionError(
            f"{stream!r} is not a CUDA stream.",
            hint="Pass a stream of PyTorch, CuPy or cuda-bindings, or its handle as an integer.",
        )
    return DEFAULT_STREAM if handle == LEGACY_STREAM else int(handle)


def is_capturing(stream: int) -> bool:
    """Whether the caller is recording this stream into a CUDA graph of their own."""
    return stream != DEFAULT_STREAM and bool(check(cu.cuStreamIsCapturing, stream))


class Stream(Resource):
    """A stream that does not wait for the default one."""

    def __init__(self, device: Device) -> None:
        flags = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        super().__init__(device, cu.cuStreamDestroy, cu.cuStreamCreate, flags)


class Event(Resource):
    """A point in a stream. The methods need the device's context to be current."""

    def __init__(self, device: Device, *, timed: bool = False) -> None:
        flags = 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        super().__init__(device, cu.cuEventDestroy, cu.cuEventCreate, flags)

    def record(self, stream: int) -> None:
        check(cu.cuEventRecord, self.handle, stream)

    def hold_back(self, stream: int) -> None:
        """Makes later work in `stream` wait for this event."""
        check(cu.cuStreamWaitEvent, stream, self.handle, 0)

    def synchronize(self) -> None:
        check(cu.cuEventSynchronize, self.handle)

    def passed(self) -> bool:
        (status,) = cu.cuEventQuery(self.handle)
        if status and status != cu.CUresult.CUDA_ERROR_NOT_READY:
            raise failure("cuEventQuery", status)
        return not status

    def microseconds_since(self, start: Event) -> float:
        if self.device.driver_version < 12080:
            milliseconds = ctypes.c_float()
            events = (ctypes.c_void_p(int(event.handle)) for event in (start, self))
            call_as_of_cuda_12("cuEventElapsedTime", ctypes.byref(milliseconds), *events)
            return milliseconds.value * 1000
        return float(check(cu.cuEventElapsedTime, start.handle, self.handle)) * 1000


def time_repeats(device: Device, work: Callable[[], object], stream: int, count: int) -> list[float]:
    """Queues `work` `count` times, back to back, and gives the microseconds that the GPU took for each."""
    with device, contextlib.ExitStack() as stack:
        events = [stack.enter_context(Event(device, timed=True)) for _ in range(count + 1)]
        events[0].record(stream)
        for event in events[1:]:
            work()
            event.record(stream)
        events[-1].synchronize()
        return [events[index + 1].microseconds_since(events[index]) for index in range(count)]


class Timeline:
    """Puts work from any streams into one order, and keeps what it uses alive until it has run.

    Each turn lies between `begin` and `end`. The owner lets one thread in at a time.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: deque[tuple[Event, object]] = deque()
        self._spare: list[Event] = []
        self._last_stream: int | None = None

    def begin(self, stream: int) -> None:
        if not self._spare:
            self._spare.append(Event(self._device))
        if self._pending and stream != self._last_stream:
            self._pending[-1][0].hold_back(stream)

    def end(self, stream: int, keep: object, lasting: bool = False) -> Event:
        """Gives an event that passes no sooner than this turn ends. A later turn may record it again."""
        pending, event = self._pending, self._spare[-1]
        event.record(stream)
        # Only a stream that lasts is known by its handle: another's may be freed and used again.
        self._last_stream = stream if lasting or (stream == DEFAULT_STREAM and _ONE_DEFAULT_STREAM) else None
        pending.append((self._spare.pop(), keep))
        if len(pending) > _MAX_IN_FLIGHT:
            pending[0][0].synchronize()
        while len(pending) > 1 and pending[0][0].passed():
            self._spare.append(pending.popleft()[0])
        return event

    def drain(self) -> None:
        if self._pending:
            self._pending[-1][0].synchronize()

    def close(self) -> None:
        """Each event is destroyed when the last array that points to it goes."""
        if self._pending:
            self._device.release(cu.cuEventSynchronize, self._pending[-1][0].handle)
        self._pending.clear()
        self._spare.clear()
