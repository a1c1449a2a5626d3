"""From uint8 frames to the network's input: one upload and one kernel for a batch."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorkiln.engine.cuda_plan import InputLevels, aligned
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.vision.workspace import TRANSFER_BYTES, Workspace
from tensorkiln.vision.preprocess import ImageLayout, Preprocess
from tensorkiln.vision.resize import LETTERBOX_GREY, Placement
from tensorkiln.vision.taps import Rounding, Taps, taps_for
from tensorkiln.vision.views import DeviceFrame

_FRAME = struct.Struct("13q")  # `Frame` in resample.cu
_FRAMES = "the frames"


class _Source(NamedTuple):
    pixels: Array | DeviceFrame
    placement: Placement
    taps: Taps
    nbytes: int  # that are to be uploaded


class Preprocessor:
    """Gives what `Preprocess.prepare` does, to the last bit. With `quantized`, it gives its levels."""

    def __init__(
        self, preprocess: Preprocess, spec: TensorSpec, quantized: InputLevels | None = None
    ) -> None:
        self._preprocess, self._layout = preprocess, ImageLayout.of(spec)
        channels = self._layout.channels
        ramp = np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, channels)
        levels = preprocess.normalize(ramp, spec)
        if quantized:
            levels = _quantized(levels, quantized)
        self._levels = np.ascontiguousarray(
            levels.reshape(channels, 256) if self._layout.channels_first else levels.reshape(256, channels).T
        )
        self._rounding = Rounding.of(preprocess.interpolation)
        self.obstacle = ""  # why it cannot be used
        if channels == 4 and (preprocess.bgr or preprocess.interpolation != "opencv"):
            self.obstacle = "the input has an alpha channel"

    def run(
        self, workspace: Workspace, frames: Sequence[tuple[Array | DeviceFrame, Placement]], rows: int
    ) -> DeviceArray:
        """A batch of `rows`, in which the last frame repeats. It is valid while the workspace is held."""
        layout, levels, (width, height) = self._layout, self._levels, frames[0][1].input
        shape = (
            (layout.channels, height, width) if layout.channels_first else (height, width, layout.channels)
        )
        each = math.prod(shape) * levels.itemsize
        address, done = workspace.buffer("the input", rows * each), 0
        table = workspace.constant("the levels", levels)
        for sources in _parts([self._source(*frame) for frame in frames]):
            if done:
                workspace.wait()  # until the staging memory is free again
            count = len(sources) if done + len(sources) < len(frames) else rows - done
            workspace.launch(
                "resample",
                *(self._upload(workspace, sources, count), table, address + done * each),
                *(count, height, width, layout.channels, layout.channels_first, levels.itemsize),
                *(LETTERBOX_GREY, *self._rounding),
                threads=count * height * width,
            )
            done += count
        whole = (rows, *shape) if layout.batched else shape
        return DeviceArray(workspace.device, address, whole, levels.dtype, None, workspace.stream)

    def _source(self, pixels: Array | DeviceFrame, placement: Placement) -> _Source:
        """Grey spreads over three channels in the kernel. Pillow makes any other change of channels."""
        channels = self._layout.channels
        if pixels.shape[2] != channels and (pixels.shape[2], channels) != (1, 3):
            pixels = self._preprocess.with_channels(np.asarray(pixels), channels)
        on_device = isinstance(pixels, DeviceFrame)
        taps = taps_for(placement, self._preprocess.interpolation, on_device)
        return _Source(
            pixels, placement, taps, 0 if on_device else len(taps.rows) * math.prod(pixels.shape[1:])
        )

    def _upload(self, workspace: Workspace, sources: Sequence[_Source], count: int) -> int:
        """Gives the address of a table of `count` frames, which their taps and their pixels follow."""
        end, places = aligned(count * _FRAME.size), {}
        for taps in {source.taps for source in sources}:
            places[taps] = end, end + taps.across.nbytes
            end += aligned(taps.across.nbytes + taps.down.nbytes)
        nbytes = end + sum(aligned(source.nbytes) for source in sources)
        staged, address = workspace.staging(_FRAMES, nbytes), workspace.buffer(_FRAMES, nbytes)
        memory = staged.data
        for taps, starts in places.items():
            for table, start in zip((taps.across, taps.down), starts, strict=True):
                memory[start : start + table.nbytes] = table.data.cast("B")
        entries = []
        for pixels, placement, taps, size in sources:
            if isinstance(pixels, DeviceFrame):
                pixels.array._hold_back(workspace.stream)
                first, (down, across, step) = pixels.array.address + pixels.offset, pixels.strides
            else:
                offset, down, across, step = _gather(pixels, taps.rows, staged[end : end + size])
                first, end = address + end + offset, end + aligned(size)
            if pixels.shape[2] == 1:
                step = 0
            elif self._preprocess.bgr:
                first, step = first + 2 * step, -step
            left, top, right, bottom = placement.inner
            x = places[taps][0], len(taps.across), left, right - left
            y = places[taps][1], len(taps.down), top, bottom - top
            entries.append(_FRAME.pack(first, across, down, step, taps.rows_first, *x, *y))
        memory[: count * _FRAME.size] = b"".join(entries) + entries[-1] * (count - len(entries))
        workspace.upload(_FRAMES, nbytes)
        return address


preprocessor = functools.lru_cache(16)(Preprocessor)


def _quantized(values: Array, levels: InputLevels) -> Array:
    """FP64 holds the product of two floats whole, as a fused multiply-add does."""
    wide = values.astype(np.float64)
    scaled = wide / levels.factor if levels.divides else wide * levels.factor + levels.shift
    return np.asarray((np.rint(scaled.astype(np.float32)) + levels.after).clip(-128, 127), np.int8)


def _parts(sources: Sequence[_Source]) -> Iterator[Sequence[_Source]]:
    start = nbytes = 0
    for index, source in enumerate(sources):
        if nbytes and nbytes + source.nbytes > TRANSFER_BYTES:
            yield sources[start:index]
            start, nbytes = index, 0
        nbytes += source.nbytes
    yield sources[start:]


def _gather(pixels: Array, rows: Array, target: Array) -> tuple[int, int, int, int]:
    """Copies those rows in their memory's order. Gives the first value's offset, and the strides."""
    _, width, channels = pixels.shape
    if pixels.strides[2] < 0:  # a view of BGR
        _, down, across, step = _gather(pixels[..., ::-1], rows, target)
        return (channels - 1) * step, down, across, -step
    if pixels.flags.c_contiguous:
        pixels.take(rows, 0, target.reshape(-1, width, channels), "clip")
    elif (planes := pixels.transpose(2, 0, 1)).flags.c_contiguous:
        planes.take(rows, 1, target.reshape(channels, -1, width), "clip")
        return 0, width, 1, len(rows) * width
    else:
        target.reshape(-1, width, channels)[...] = pixels if len(rows) == len(pixels) else pixels[rows]
    return 0, width * channels, channels, 1
