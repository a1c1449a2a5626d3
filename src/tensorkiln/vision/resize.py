"""Where an image lies in a network's input, and the resampling to and from there.

Sizes are (width, height). A pixel's centre is at its index plus a half.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.images import pillow, to_image

Size: TypeAlias = tuple[int, int]

INTERPOLATIONS = ("bilinear", "bicubic", "opencv")
LETTERBOX_GREY = 114
OPENCV_ONE = 1 << 11  # in the fixed point of OpenCV's weights


@dataclass(frozen=True)
class Placement:
    """The `window` of a source is resized onto the part `inner` of the input. Both are x1, y1, x2, y2."""

    source: Size
    input: Size
    window: tuple[float, float, float, float]
    inner: tuple[int, int, int, int]

    @classmethod
    def stretch(cls, source: Size, size: Size) -> Placement:
        return cls(source, size, (0, 0, *source), (0, 0, *size))

    @classmethod
    def letterbox(cls, source: Size, size: Size) -> Placement:
        ratio = min(size[0] / source[0], size[1] / source[1])
        width, height = (max(1, round(side * ratio)) for side in source)
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return cls(source, size, (0, 0, *source), (left, top, left + width, top + height))

    @classmethod
    def crop(cls, source: Size, size: Size, short_side: int = 0) -> Placement:
        """The centre of the image, once it covers the input and its short side is at least `short_side`."""
        ratio = _covering_ratio(source, size, short_side)
        across, down = min(size[0] / ratio, source[0]), min(size[1] / ratio, source[1])
        left, top = (source[0] - across) / 2, (source[1] - down) / 2
        window = (left, top, min(left + across, source[0]), min(top + down, source[1]))
        return cls(source, size, window, (0, 0, *size))

    @classmethod
    def resize_then_crop(cls, source: Size, size: Size, short_side: int, mode: str) -> Placement:
        """As `crop`, but on whole pixels of the resized image, as the training libraries cut it.

        An odd margin is halved to the even number, or downward in the mode "transformers". The mode "stretch"
        first gives the image the input's proportions.
        """
        shape = size if mode == "stretch" else source
        ratio = _covering_ratio(shape, size, short_side)
        edges = []
        for axis in (0, 1):
            resized = int(shape[axis] * ratio + 1e-6)
            margin = resized - size[axis]
            start = margin // 2 if mode == "transformers" else round(margin / 2)
            edges.append([edge * source[axis] / resized for edge in (start, start + size[axis])])
        (left, right), (top, bottom) = edges
        return cls(source, size, (left, top, right, bottom), (0, 0, *size))

    @functools.cached_property
    def gain(self) -> Array:
        """The input's pixels for one of the source's, along x and y."""
        return np.asarray(
            np.subtract(self.inner[2:], self.inner[:2]) / np.subtract(self.window[2:], self.window[:2])
        )

    @functools.cached_property
    def _corners(self) -> tuple[Array, Array]:
        return np.array(self.inner[:2], np.float64), np.array(self.window[:2], np.float64)

    def to_source(self, points: Array) -> Array:
        """From the input's pixels to the source's. The last axis holds pairs of x and y."""
        pairs = points.reshape(*points.shape[:-1], points.shape[-1] // 2, 2)
        inner, window = self._corners
        moved = (pairs - inner) / self.gain + window
        return np.asarray(moved.reshape(points.shape), np.float32)

    def grid(self, size: Size) -> tuple[Array, Array]:
        """Where the source's columns and rows have their centres, in a map of `size` over the input."""
        x, y = (
            ((np.arange(self.source[axis]) + 0.5 - self.window[axis]) * self.gain[axis] + self.inner[axis])
            * (size[axis] / self.input[axis])
            for axis in (0, 1)
        )
        return x, y


def _covering_ratio(source: Size, size: Size, short_side: int) -> float:
    """The least scale at which `source` covers `size` and has at least that short side."""
    return max(short_side / min(source), size[0] / source[0], size[1] / source[1])


def resize(pixels: Array, placement: Placement, interpolation: str) -> Array:
    """An image of [height, width, channels] as the input sees it. What it leaves free is grey."""
    left, top, right, bottom = placement.inner
    size, channels = (right - left, bottom - top), pixels.shape[2]
    if size == placement.source and placement.window == (0, 0, *size):
        inner = pixels
    elif interpolation == "opencv":
        inner = _opencv_bilinear(pixels, size, placement.window)
    else:
        method = pillow().Resampling[interpolation.upper()]
        inner = np.asarray(to_image(pixels).resize(size, method, placement.window))
        inner = inner.reshape(size[1], size[0], channels)
    if size == placement.input:
        return inner
    canvas = np.full((placement.input[1], placement.input[0], channels), LETTERBOX_GREY, np.uint8)
    canvas[top:bottom, left:right] = inner
    return canvas


def _neighbours(centres: Array, length: int) -> tuple[Array, Array, Array]:
    """The two pixels around each place, and the weight of the second. The edge's pixel repeats beyond it."""
    places = (centres - 0.5).astype(np.float32)
    first = np.floor(places)
    index = first.astype(np.intp)
    return index.clip(0, length - 1), (index + 1).clip(0, length - 1), places - first


def opencv_neighbours(window: tuple[float, ...], length: int, size: int) -> tuple[Array, Array, Array]:
    """Those of `length` pixels across a window of `size` pixels, with weights in fixed point."""
    centres = (np.arange(length) + 0.5) * ((window[1] - window[0]) / length) + window[0]
    first, second, weight = _neighbours(centres, size)
    return first, second, np.rint(weight * OPENCV_ONE).astype(np.int32)


def _opencv_bilinear(pixels: Array, size: Size, window: tuple[float, float, float, float]) -> Array:
    """What `cv2.resize` gives for uint8 with INTER_LINEAR: 11-bit weights, and its roundings."""
    if pixels.strides[2] < 0:  # a view of BGR, whose rows are far quicker to read in their own order
        return _opencv_bilinear(pixels[..., ::-1], size, window)[..., ::-1]
    height, width, channels = pixels.shape
    left, right, across = opencv_neighbours(window[0::2], size[0], width)
    upper, lower, down = opencv_neighbours(window[1::2], size[1], height)
    left, right = ((side[:, None] * channels + np.arange(channels)).ravel() for side in (left, right))
    across, down = across.repeat(channels), down[:, None]

    def term(rows: Array, weights: Array) -> Array:
        lines = pixels[rows].reshape(len(rows), -1)
        mixed = lines.take(left, axis=1) * (OPENCV_ONE - across)
        if across.any():
            mixed += lines.take(right, axis=1) * across
        mixed >>= 4
        mixed *= weights
        mixed >>= 16
        return np.asarray(mixed)

    total = term(upper, OPENCV_ONE - down)
    if down.any():  # an odd whole ratio, as from 1920 to 640, lands on the pixels' centres
        total += term(lower, down)
    total += 2
    total >>= 2
    return np.asarray(total.astype(np.uint8).reshape(size[1], size[0], channels))


def sample(plane: Array, x: Array, y: Array) -> Array:
    """A map of [height, width] at the columns `x` and the rows `y`, by bilinear interpolation."""
    left, right, across = _neighbours(x, plane.shape[1])
    upper, lower, down = _neighbours(y, plane.shape[0])
    rows = plane[upper] * (1 - down[:, None]) + plane[lower] * down[:, None]
    return np.asarray(rows.take(left, axis=1) * (1 - across) + rows.take(right, axis=1) * across)
