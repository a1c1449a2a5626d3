"""The memory behind a script's "device pointers": the GPU's, or without one a heap on the host."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from typing import Any

import numpy as np

from tensorkiln.engine.errors import InputError
from tensorkiln.engine.memory import require_host_memory
from tensorkiln.engine.weights import Array
from tensorkiln.runtime import cuda
from tensorkiln.runtime.cuda.device import current_index
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.foreign import from_pointer, too_small

BYTE = np.dtype(np.uint8)


class Memory:
    """The host's heap. A pointer is followed only if `allocate` made it, and it has not been freed."""

    on_gpu = False

    def __init__(self) -> None:
        self._blocks: dict[int, Any] = {}

    @property
    def device(self) -> str:
        return "cpu"

    def allocate(self, nbytes: int) -> int:
        require_host_memory(nbytes, "The allocation")
        block = np.zeros(max(nbytes, 1), BYTE)[:nbytes]
        self._blocks[block.ctypes.data] = block
        return int(block.ctypes.data)

    def free(self, address: int) -> bool:
        return self._blocks.pop(address, None) is not None

    def synchronize(self) -> None:
        """Waits for all work on the device."""

    def read(self, address: int, nbytes: int) -> Array:
        self.synchronize()
        return np.array(self._at(address, (nbytes,), BYTE))

    def write(self, address: int, data: Array) -> None:
        self._at(address, data.shape, data.dtype)[...] = data

    def tensor(self, given: Any, shape: tuple[int, ...], dtype: np.dtype[Any], label: str) -> Any:
        """What a pointer, an allocation or an array holds, without a copy. `label` names it in errors."""
        try:
            if type(given) is int:
                return self._at(address_of(given), shape, dtype)
            array = cuda.as_device_array(given, writable=True) if self.on_gpu else None
            if array is None and (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
                given = given.detach().cpu().numpy()
            if array is None and not isinstance(given, np.ndarray):
                return self._at(address_of(given), shape, dtype)
            return _front(given if array is None else array, shape, dtype)
        except InputError as error:
            raise InputError(f"{label}: {error.message}", error.hint) from error

    def _at(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return np.empty(shape, dtype)
        for start, block in list(self._blocks.items()):
            if start <= address < start + block.nbytes:
                if (remaining := start + block.nbytes - address) < nbytes:
                    raise too_small(remaining, shape, dtype)
                return block[address - start :][:nbytes].view(dtype).reshape(shape)
        raise InputError(
            f"The address {address:#x} is not in device memory: it is a host pointer, or was freed.",
            hint="Keep the allocation alive while it is in use. This machine has no GPU, so either run the "
            "script with `tensorkiln compat`, which stands in for pycuda and cudart, or pass NumPy arrays.",
        )


class GpuMemory(Memory):
    """The memory of this thread's GPU. The driver vouches for each pointer, whoever allocated it."""

    on_gpu = True

    @property
    def gpu(self) -> cuda.Device:
        return cuda.find_device(current_index() or 0)

    @property
    def device(self) -> str:
        return f"cuda:{self.gpu.index}"

    def allocate(self, nbytes: int) -> int:
        buffer = cuda.Buffer(self.gpu, nbytes)
        self._blocks[buffer.address] = buffer
        return buffer.address

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def write(self, address: int, data: Array) -> None:
        data = np.asarray(data, order="C")
        self._at(address, data.shape, data.dtype)
        with self.gpu:
            self.synchronize()
            if data.nbytes:
                check(cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.nbytes, 0)
            self.synchronize()

    def _at(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return from_pointer(address, shape, dtype)


_HOST, _GPU = Memory(), GpuMemory()


def device_memory() -> Memory:
    return _GPU if cuda.available() else _HOST


def address_of(given: Any) -> int:
    """The address in an integer, a ctypes pointer, or an allocation of PyCUDA or cuda-bindings."""
    given = given.ptr if hasattr(given, "ptr") else getattr(given, "value", given)
    if given is not None and (isinstance(given, float) or not hasattr(given, "__int__")):
        raise InputError(
            f"A {type(given).__name__} is not a device pointer.",
            hint="Pass the address as an integer, such as int(allocation) or tensor.data_ptr().",
        )
    address = 0 if given is None else int(given)
    if not 0 <= address < 2**63:
        raise InputError(f"{address} is not an address.", hint="Pass what the allocation gave.")
    return address


def few_from_host(address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A few numbers at a host pointer. They pass through a pipe, so that a bad pointer is an error."""
    nbytes = math.prod(shape) * dtype.itemsize
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source:
        try:
            os.write(writing, (ctypes.c_char * nbytes).from_address(address))
        except OSError as error:
            hint = "Pass the address of an array that is still alive."
            raise InputError(f"Nothing can be read at the address {address:#x}.", hint) from error
        finally:
            os.close(writing)
        return np.frombuffer(source.read(), dtype).reshape(shape)


def _front(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """The first elements of an array, in this shape."""
    if array.dtype != dtype:
        raise InputError(
            f"The array is {array.dtype}, but {dtype} is needed.", hint=f"Convert it to {dtype}."
        )
    if array.size < math.prod(shape):
        raise too_small(array.nbytes, shape, dtype)
    if isinstance(array, cuda.DeviceArray):
        return cuda.DeviceArray(
            array._device, array.address, shape, dtype, array._owner, array._stream, array._ready
        )
    if not array.flags.c_contiguous:
        raise InputError("The array is strided.", hint="Pass numpy.ascontiguousarray(array).")
    return array.reshape(-1)[: math.prod(shape)].reshape(shape)
