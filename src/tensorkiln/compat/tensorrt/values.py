"""Shapes, weights, element types and serialized data."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self, SupportsInt, TypeVar

import numpy as np

from tensorkiln.compat.tensorrt.enums import DataType
from tensorkiln.engine.errors import ModelError
from tensorkiln.engine.weights import Array

T = TypeVar("T")
NUMPY_NAMES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.INT8: "int8",
    DataType.INT32: "int32",
    DataType.BOOL: "bool",
    DataType.UINT8: "uint8",
    DataType.INT64: "int64",
}


class Scoped:
    """Old scripts put every object in a `with` statement, and go on using some after it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def destroy(self) -> None:
        """Memory is freed when the last reference goes."""


class Flagged:
    """An object with a bit mask of flags."""

    flags = 0

    def set_flag(self, flag: SupportsInt) -> bool:
        self.flags |= 1 << int(flag)
        return True

    def clear_flag(self, flag: SupportsInt) -> bool:
        self.flags &= ~(1 << int(flag))
        return True

    def get_flag(self, flag: SupportsInt) -> bool:
        return bool(self.flags >> int(flag) & 1)


class Dims(list[int]):
    """A shape, which equals a tuple or list of the same sizes. A dynamic size is -1."""

    MAX_DIMS = 8

    def __init__(self, *sizes: Any) -> None:
        super().__init__(map(operator.index, sizes[0] if len(sizes) == 1 else sizes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return repr(tuple(self))


class DimsHW(Dims):
    @property
    def h(self) -> int:
        return int(self[-2])

    @property
    def w(self) -> int:
        return int(self[-1])


Dims2 = Dims3 = Dims4 = Permutation = Dims
DimsCHW = DimsNCHW = DimsHW
FallbackString = str


class Weights:
    """`Weights(array)`; `Weights()` or `Weights(type)` for none; `Weights(type, address, count)`."""

    def __init__(self, a: Any = DataType.FLOAT, ptr: int = 0, count: int = 0, *, type: Any = None) -> None:
        a = a if type is None else type
        if isinstance(a, DataType):
            dtype = np.dtype(nptype(a))
            a = np.frombuffer(ctypes.string_at(ptr, count * dtype.itemsize) if ptr else b"", dtype)
        self._array = weights_array(a)

    @property
    def dtype(self) -> DataType:
        return data_type(self._array.dtype.name)

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> Array:
        return self._array


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)


def weights_array(given: Any) -> Array:
    """Weights as a flat array, which is empty when there are none. Doubles become float32."""
    if isinstance(given, Weights):
        return given.numpy()
    array = np.asarray(np.empty(0, np.float32) if given is None else given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Weights must be a NumPy array of numbers, not {type(given).__name__}.")
    return (array.astype(np.float32) if array.dtype == np.float64 else array).reshape(-1)


def nptype(trt_type: DataType) -> Any:
    if trt_type not in NUMPY_NAMES:
        raise TypeError(f"{trt_type} has no NumPy type.")
    return np.dtype(NUMPY_NAMES[trt_type]).type


def data_type(numpy_name: str) -> DataType:
    for kind, name in (
        NUMPY_NAMES | {DataType.BF16: "bfloat16", DataType.FP8: "float8_e4m3fn", DataType.INT4: "int4"}
    ).items():
        if name == numpy_name:
            return kind
    raise ModelError(
        f"TensorRT's interface has no name for the type {numpy_name}.", hint="Use tensorkiln's own interface."
    )


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


def as_dims(shape: Iterable[object] | None) -> Dims:
    return Dims(size if isinstance(size, int) else -1 for size in shape or ())


def item(items: Sequence[T], index: int) -> T:
    """Indexing with the original bindings' error."""
    if not -len(items) <= index < len(items):
        raise IndexError(f"Index {index} is out of bounds: there are {len(items)}.")
    return items[index]
