"""The heads that give a value for each pixel: instance masks, label maps and images."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.vision.outputs import View
from tensorkiln.runtime.cuda.vision.workspace import TRANSFER_BYTES, Workspace
from tensorkiln.vision.heads.dense import reading_of
from tensorkiln.vision.heads.detection import mask_bounds
from tensorkiln.vision.heads.layout import Settings
from tensorkiln.vision.resize import Placement

_READINGS = ("foreground", "interpolated", "nearest")  # as in paint.cu
_PIXELS = "the painted pixels"


class Masks:
    """Only the part of a mask that lies in its box is computed and copied."""

    def __init__(self, prototypes: Array, stand_ins: Mapping[str, Array]) -> None:
        self._prototypes, self._shape = View.of(prototypes, stand_ins), prototypes.shape

    def run(
        self,
        workspace: Workspace,
        outputs: Mapping[str, DeviceArray],
        image: int,
        placement: Placement,
        boxes: Array,
        weights: Sequence[int],
    ) -> Array:
        """`boxes` are in the input's pixels, and `weights` has the address of each one's coefficients."""
        width, height = placement.source
        masks = np.zeros((len(boxes), height, width), bool)
        planes = *self._prototypes.within(outputs), image, self._shape[0]
        room = max(min(masks.size, TRANSFER_BYTES), width * height)
        address, used = workspace.buffer(_PIXELS, room), 0
        waiting: list[tuple[Array, int]] = []
        for mask, bounds, own in zip(masks, mask_bounds(boxes, placement), weights, strict=True):
            left, top, right, bottom = bounds
            if not (part := mask[top:bottom, left:right]).size:
                continue
            if used + part.size > room:
                _paste(workspace.download(_PIXELS, used), waiting)
                used, waiting = 0, []
            grid = _grid(placement, self._shape, bounds)
            workspace.launch("paint_mask", *planes, *grid, own, address + used, threads=part.size)
            waiting.append((part, used))
            used += part.size
        if waiting:
            _paste(workspace.download(_PIXELS, used), waiting)
        return masks


def _paste(painted: Array, parts: Sequence[tuple[Array, int]]) -> None:
    for part, start in parts:
        part[...] = painted[start : start + part.size].view(bool).reshape(part.shape)


class Segmenter:
    def __init__(self, planes: Array, stand_ins: Mapping[str, Array], settings: Settings) -> None:
        self._planes, self._stand_in = View.of(planes, stand_ins), planes

    def run(
        self, workspace: Workspace, outputs: Mapping[str, DeviceArray], placements: Sequence[Placement]
    ) -> Iterator[dict[str, Any]]:
        shape = self._stand_in.shape
        for image, placement in enumerate(placements):
            reading, (width, height) = reading_of(self._stand_in, placement.input), placement.source
            job = (
                *(*self._planes.within(outputs), image, shape[0]),
                *_grid(placement, shape, (0, 0, width, height)),
                *(_READINGS.index(reading), workspace.zeros("the counts", 4)),
                workspace.buffer(_PIXELS, 2 * width * height),
            )
            if reading == "foreground":
                workspace.launch("find_logits", *job, threads=shape[1] * shape[2])
            workspace.launch("paint_labels", *job, threads=width * height)
            labels = workspace.download(_PIXELS, 2 * width * height).view(np.int16)
            yield {"label_map": labels.reshape(height, width).copy()}


class ImageToImage:
    def __init__(self, planes: Array, stand_ins: Mapping[str, Array], settings: Settings) -> None:
        self._planes, self._shape = View.of(planes, stand_ins), planes.shape
        black, white = settings["range"] or (0, 1)
        self._range = float(black), float(white - black)

    def run(
        self, workspace: Workspace, outputs: Mapping[str, DeviceArray], placements: Sequence[Placement]
    ) -> Iterator[dict[str, Any]]:
        images, (channels, height, width) = len(placements), self._shape
        pixels = images * height * width
        job = *self._planes.within(outputs), images, *self._shape, *self._range
        workspace.launch("paint_image", *job, workspace.buffer(_PIXELS, pixels * channels), threads=pixels)
        for image in workspace.download(_PIXELS, pixels * channels).reshape(images, height, width, channels):
            yield {"image": image.copy()}


def _grid(placement: Placement, planes: Sequence[int], bounds: Sequence[int]) -> Iterator[float]:
    """`Grid` in paint.cu, along x and then y."""
    for axis, size in enumerate((planes[2], planes[1])):
        yield from (bounds[axis], bounds[axis + 2] - bounds[axis], size)
        window, gain, inner = placement.window[axis], placement.gain[axis], placement.inner[axis]
        yield from map(float, (window, gain, inner, size / placement.input[axis]))
