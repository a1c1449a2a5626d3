"""`pycuda.driver`: memory, copies, streams and events. It compiles and launches no kernels."""

from __future__ import annotations

import math
import time
import weakref
from typing import Any, Self

import numpy as np

from tensorkiln.compat.memory import BYTE, GpuMemory, address_of, device_memory
from tensorkiln.engine.errors import InputError, KilnError
from tensorkiln.engine.memory import available_host_memory
from tensorkiln.engine.weights import Array

Error = LogicError = KilnError


class DeviceAllocation:
    """Freed by `free`, or when the last reference goes, as PyCUDA's are."""

    def __init__(self, nbytes: int) -> None:
        memory = device_memory()
        self._address = memory.allocate(int(nbytes))
        self.free = weakref.finalize(self, memory.free, self._address)
        self.free.atexit = False

    def __int__(self) -> int:
        return self._address

    __index__ = __int__


mem_alloc = DeviceAllocation


class Stream:
    handle = 0

    def __init__(self, flags: int = 0) -> None:
        """All stand for the default stream."""

    def synchronize(self) -> None:
        device_memory().synchronize()

    def is_done(self) -> bool:
        self.synchronize()
        return True

    def wait_for_event(self, event: Event) -> None:
        """An event has passed once it is recorded."""


class Event:
    handle = 0

    def __init__(self, flags: int = 0) -> None:
        self._seconds = 0.0

    def record(self, stream: Stream | None = None) -> Self:
        device_memory().synchronize()
        self._seconds = time.perf_counter()
        return self

    def synchronize(self) -> Self:
        return self

    def query(self) -> bool:
        return True

    def time_since(self, start: Event) -> float:
        return (self._seconds - start._seconds) * 1000

    def time_till(self, end: Event) -> float:
        return end.time_since(self)


class Context:
    """The engine makes its context current by itself, so there is nothing to push or pop."""

    @staticmethod
    def push() -> None:
        return None

    pop = detach = push

    @staticmethod
    def synchronize() -> None:
        device_memory().synchronize()

    @staticmethod
    def get_current() -> Context:
        return Context()

    attach = get_current

    @staticmethod
    def get_device() -> Device:
        return Device(0)


class Device:
    def __init__(self, number: int) -> None:
        if number != 0:
            raise InputError(
                f"The stand-in for PyCUDA has no device {number}.", "Choose with CUDA_VISIBLE_DEVICES."
            )

    @staticmethod
    def count() -> int:
        return 1

    def name(self) -> str:
        return memory.gpu.name if isinstance(memory := device_memory(), GpuMemory) else "CPU"

    def total_memory(self) -> int:
        return mem_get_info()[1]

    def make_context(self, flags: int = 0) -> Context:
        return Context()

    retain_primary_context = make_context


def init(flags: int = 0) -> None:
    """There is nothing to start."""


def mem_get_info() -> tuple[int, int]:
    if isinstance(memory := device_memory(), GpuMemory):
        return memory.gpu.free_memory(), memory.gpu.total_memory
    free = available_host_memory() or 0
    return free, free


def pagelocked_empty(shape: Any, dtype: Any, order: Any = "C", mem_flags: int = 0) -> Array:
    return np.zeros(shape, dtype, order)


def pagelocked_empty_like(array: Array, mem_flags: int = 0) -> Array:
    return np.zeros_like(array)


pagelocked_zeros, pagelocked_zeros_like = pagelocked_empty, pagelocked_empty_like


def register_host_memory(ary: Array, flags: int = 0) -> Array:
    return ary


def _bytes_of(host: Any) -> Array:
    """As in PyCUDA, an array gives its bytes in the order in which they lie."""
    if not isinstance(host, np.ndarray):
        return np.frombuffer(host, BYTE)
    if not (host.flags.c_contiguous or host.flags.f_contiguous):
        raise ValueError("ndarray is not contiguous")
    return host.reshape(-1, order="A").view(BYTE)


def memcpy_htod(dest: Any, src: Any, stream: Stream | None = None) -> None:
    device_memory().write(address_of(dest), _bytes_of(src))


def memcpy_dtoh(dest: Any, src: Any, stream: Stream | None = None) -> None:
    target = _bytes_of(dest)
    target[:] = device_memory().read(address_of(src), target.size)


def memcpy_dtod(dest: Any, src: Any, size: int, stream: Stream | None = None) -> None:
    memcpy_htod(dest, device_memory().read(address_of(src), size))


def memset_d8(dest: Any, data: int, count: int, stream: Stream | None = None) -> None:
    memcpy_htod(dest, np.full(count, data, np.uint8))


def memset_d32(dest: Any, data: int, count: int, stream: Stream | None = None) -> None:
    memcpy_htod(dest, np.full(count, data, np.uint32))


memcpy_htod_async, memcpy_dtoh_async, memcpy_dtod_async = memcpy_htod, memcpy_dtoh, memcpy_dtod
memset_d8_async, memset_d32_async = memset_d8, memset_d32


def to_device(buffer: Any) -> DeviceAllocation:
    allocation = mem_alloc(_bytes_of(buffer).size)
    memcpy_htod(allocation, buffer)
    return allocation


def from_device(devptr: Any, shape: Any, dtype: Any, order: Any = "C") -> Array:
    array = np.empty(shape, dtype, order)
    memcpy_dtoh(array, devptr)
    return array


class GPUArray:
    """`pycuda.gpuarray`'s array, as storage only."""

    def __init__(self, shape: Any, dtype: Any = np.float32) -> None:
        self.shape = tuple(map(int, np.atleast_1d(shape)))
        self.dtype = np.dtype(dtype)
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize
        self.gpudata = to_device(bytes(self.nbytes))
        self.ptr = int(self.gpudata)

    @classmethod
    def holding(cls, ary: Array, stream: Stream | None = None) -> GPUArray:
        array = cls(ary.shape, ary.dtype)
        array.set(ary)
        return array

    def set(self, ary: Array, stream: Stream | None = None) -> None:
        if (ary.size, ary.dtype) != (self.size, self.dtype):
            raise ValueError("ary and self must have the same size and dtype")
        memcpy_htod(self.gpudata, np.ascontiguousarray(ary))

    def get(self, ary: Array | None = None, stream: Stream | None = None) -> Array:
        ary = np.empty(self.shape, self.dtype) if ary is None else ary
        memcpy_dtoh(ary, self.gpudata)
        return ary

    set_async, get_async = set, get
