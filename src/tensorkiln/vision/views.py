"""Views of memory that the host cannot read: NumPy slices a stand-in, and the GPU gets the strides."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.ownership import BorrowedPixels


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
    """Pixels of [height, width, channels] within `array`, a dense `DeviceArray` of uint8.

    With `on_host`, it has only the rows that the resize reads.
    """

    array: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    on_host: BorrowedPixels | None = None

    def with_channels_reversed(self) -> DeviceFrame:
        *others, step = self.strides
        on_host = self.on_host and replace(self.on_host, pixels=self.on_host.pixels[..., ::-1])
        first = self.offset + (self.shape[2] - 1) * step
        return DeviceFrame(self.array, first, self.shape, (*others, -step), on_host)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return np.ndarray(self.shape, np.uint8, self.array.numpy(), self.offset, self.strides)
