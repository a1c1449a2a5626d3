"""A resize as tables of integers, from which one kernel computes both Pillow's and OpenCV's to the last bit.

A pixel of the result is a weighted sum along one axis, which is rounded, and then one along the other.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.resize import OPENCV_ONE, Placement, opencv_neighbours

_PILLOW_BITS = 22


class Rounding(NamedTuple):
    """The first pass gives `(sum + first_half) >> first_shift`, from 0 to `first_most`.

    The second shifts each of its terms by `term_shift`, and gives `(sum + last_half) >> last_shift`.
    """

    first_half: int
    first_shift: int
    first_most: int
    term_shift: int
    last_half: int
    last_shift: int

    @classmethod
    def of(cls, interpolation: str) -> Rounding:
        if interpolation == "opencv":
            return cls(0, 4, 255 * OPENCV_ONE, 16, 2, 2)
        half = 1 << (_PILLOW_BITS - 1)
        return cls(half, _PILLOW_BITS, 255, 0, half, _PILLOW_BITS)


@dataclass(frozen=True, eq=False)
class Taps:
    """`across` and `down` are int32 of [taps, the result's pixels, 2]: a pixel's index, and its weight."""

    across: Array
    down: Array
    rows: Array  # the source's rows that `down` counts in
    rows_first: bool  # whether the first pass is along the rows


@functools.lru_cache(64)
def taps_for(placement: Placement, interpolation: str, all_rows: bool) -> Taps:
    """Without `all_rows`, rows that have no weight are left out, as most are when OpenCV shrinks by much."""
    across, down = (_along(placement, axis, interpolation) for axis in (0, 1))
    rows = np.arange(placement.source[1]) if all_rows else np.unique(down[..., 0])
    down[..., 0] = np.searchsorted(rows, down[..., 0])
    lost = np.subtract(placement.source, (across.shape[1], down.shape[1]))
    columns_first = interpolation != "opencv" and lost[1] > max(2 * lost[0], 0)  # as in Pillow 13
    return Taps(across, down, rows, not columns_first)


def spaced_rows(placement: Placement, interpolation: str) -> range:
    """Evenly spaced rows, among which are all that have weight."""
    rows = taps_for(placement, interpolation, False).rows
    return range(rows[0], rows[-1] + 1, np.gcd.reduce(np.diff(rows)) or 1)


def _along(placement: Placement, axis: int, interpolation: str) -> Array:
    window, length = placement.window[axis::2], placement.inner[axis + 2] - placement.inner[axis]
    if interpolation == "opencv":
        first, second, weight = opencv_neighbours(window, length, placement.source[axis])
        indices, weights = np.stack([first, second]), np.stack([OPENCV_ONE - weight, weight])
    else:
        indices, weights = _pillow(window, length, placement.source[axis], interpolation == "bicubic")
    heaviest = np.take_along_axis(indices, weights.argmax(axis=0)[None], axis=0)
    taps = np.stack([np.where(weights == 0, heaviest, indices), weights], axis=-1)
    return np.ascontiguousarray(taps[weights.any(axis=1)], np.int32)


def _pillow(window: tuple[float, ...], length: int, size: int, is_cubic: bool) -> tuple[Array, Array]:
    """The filter widens as the image shrinks, which smooths it."""
    start, end = np.float32(window[0]), np.float32(window[1])
    step = float(end - start) / length
    width = max(step, 1.0)
    reach, centres = width * (1 + is_cubic), float(start) + (np.arange(length) + 0.5) * step
    first, last = (np.floor(centres + side + 0.5).astype(np.intp).clip(0, size) for side in (-reach, reach))
    indices = first + np.arange((last - first).max())[:, None]
    x = np.abs((indices - centres + 0.5) * (1 / width))
    if is_cubic:
        weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5) * (x < 2)
    else:
        weights = np.maximum(1 - x, 0)
    weights = weights * (indices < last)
    total = weights.cumsum(axis=0)[-1]  # in order, as Pillow adds them
    scaled = weights / np.where(total == 0, 1, total) * (1 << _PILLOW_BITS)
    return indices, np.trunc(scaled + np.copysign(0.5, scaled))
