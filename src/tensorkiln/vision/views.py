"""Views of memory that the host cannot read: NumPy slices a stand-in, and the GPU gets the strides."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array


@functools.lru_cache(32)
def stand_in(shape: tuple[int, ...], dtype: np.dtype[Any], name: str = "") -> Array:
    """An array that is never read or written, and so takes up addresses but no pages."""
    return np.empty(shape, dtype)


def offset_in(whole: Array, view: Array) -> int | None:
    """The bytes from the start of a dense array to the first element of `view`, if it is a view of it."""
    offset = view.ctypes.data - whole.ctypes.data
    return offset if 0 <= offset < whole.nbytes else None


@dataclass(frozen=True, eq=False)
class DeviceFrame:
    """Pixels of [height, width, channels] within `array`, a dense `DeviceArray` of uint8."""

    array: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return np.ndarray(self.shape, np.uint8, self.array.numpy(), self.offset, self.strides)
