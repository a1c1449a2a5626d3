"""From frames to results: preprocessing, batches, the network, and its head.

`Predictor.predict` is the whole job for a group of frames. Its steps before and after the network are
described by plain data: a `Placement` for each frame, the `Preprocess`, and the `Head`. They run in NumPy, or
as the kernels of `GpuSteps`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.errors import InputError, OptionError
from tensorkiln.engine.progress import warn
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.vision import GpuSteps
from tensorkiln.runtime.overlap import overlapped
from tensorkiln.vision import tiles
from tensorkiln.vision.heads import Head, Signature, choices_hint, tell_head
from tensorkiln.vision.images import read_image
from tensorkiln.vision.ownership import BorrowedPixels
from tensorkiln.vision.preprocess import ImageLayout, Preprocess
from tensorkiln.vision.resize import Placement
from tensorkiln.vision.results import Result
from tensorkiln.vision.sources import Frame, Hold, is_one_image, is_video, on_host, read_frames
from tensorkiln.vision.taps import spaced_rows
from tensorkiln.vision.views import DeviceFrame

Pixels: TypeAlias = Array | DeviceFrame
Fields: TypeAlias = dict[str, Any]  # some of a result's

_PIXEL_MASK = "pixel_mask"  # transformers' second input, which marks the pixels that are not padding
_MOST_THREADS = 8
_FRAMES_IN_FLIGHT = 128  # beyond which large batches get fewer threads
# On a GPU, a job costs the host more than a small batch costs the GPU, so batches that are at hand share one.
_FRAMES_IN_JOB = 16
_PIXELS_IN_JOB = 8 << 20  # of the input
_SECONDS_TO_FILL = 0.005  # a camera is slower than this, so its frames wait for no others


def settle_head(model: Signature, kept: Head | None, given: object = None) -> Head:
    """The head that was given, over the engine's, or else one that the shapes alone make certain."""
    ImageLayout.of(_image_input(model.inputs))
    head = (kept or tell_head(model)) if given is None else Head.of(given).over(kept)
    if head is None:
        raise OptionError(f"No head can be told from the outputs {model}.", choices_hint(model))
    return head


def _image_input(inputs: Sequence[TensorSpec]) -> TensorSpec:
    if not inputs or any(spec.name != _PIXEL_MASK for spec in inputs[1:]):
        raise InputError(
            f"The engine takes the inputs {[spec.name for spec in inputs]}, and not one image.",
            hint="Use `run`, or cut the model so that an image is its only input.",
        )
    return inputs[0]


class Predictor:
    """`run` is the engine's. An engine that keeps no preprocessing gets that of the head's makers."""

    def __init__(
        self,
        run: Callable[..., Mapping[str, Any]],
        inputs: Sequence[TensorSpec],
        preprocess: Preprocess | None,
        head: Head,
        batch: int | None = None,
        gpu: GpuSteps | None = None,
    ) -> None:
        self._gpu = gpu if gpu and gpu.load() else None
        self._run, self._inputs, self._spec = run, inputs, _image_input(inputs)
        self._layout = ImageLayout.of(self._spec)
        self._preprocess = preprocess or Preprocess.of(head.layout.preprocess)
        self._place = functools.lru_cache(64)(functools.partial(self._preprocess.place, spec=self._spec))
        if head.task == "image-to-image" and not head.setting("range"):
            head = head.with_settings(range=self._preprocess.value_range(self._spec.dtype))
        self._head = head
        self._fewest, self.batch = self._batch_sizes(batch)
        stacks = self._gpu and self._gpu.can_stack(self._preprocess, self._spec, head)
        self._frames_in_job = (
            max(_FRAMES_IN_JOB // self.batch if stacks and self.batch >= self._fewest else 1, 1) * self.batch
        )

    def _batch_sizes(self, wanted: int | None) -> tuple[int, int]:
        """The fewest rows that the engine takes, and the frames in a batch."""
        spec, most = self._spec, None
        if not self._layout.batched or not self._head.layout.batched:
            fewest = usual = most = 1
        elif spec.range:
            fewest, usual, most = (max(end[0], 1) for end in (spec.range.min, spec.range.opt, spec.range.max))
        elif spec.shape and isinstance(spec.shape[0], int):
            fewest = usual = most = spec.shape[0]
        else:
            fewest = usual = 1
        if wanted is None:
            return fewest, usual
        if isinstance(wanted, bool) or not isinstance(wanted, numbers.Integral) or wanted < 1:
            raise OptionError(f"batch is {wanted!r}.", hint="Give a whole number from 1 up.")
        if most is not None and wanted > most:
            raise OptionError(
                f"batch is {wanted}, and the engine takes at most {most} at a time.",
                hint="Use a smaller batch, or build with a range of shapes (--shape NAME=MIN:OPT:MAX).",
            )
        return fewest, int(wanted)

    def stream(
        self,
        source: Any,
        bgr: bool,
        copy: bool,
        on_error: Callable[[InputError], object] | None,
        on_gpu: bool,
    ) -> Generator[Result, None, None]:
        """One image runs in the calling thread. On the CPU, the network itself takes all the cores."""
        resources = contextlib.ExitStack()
        frames = read_frames(source, bgr, copy, self._holder(resources))
        jobs = (functools.partial(self.predict, each) for each in self._jobs(frames))
        if is_one_image(source):
            return _delivered((job() for job in jobs), on_error or _fail, resources)
        threads = min(usable_cores(), _MOST_THREADS, _FRAMES_IN_FLIGHT // self._frames_in_job)
        one_file = isinstance(source, str | os.PathLike) and is_video(source)
        groups = overlapped(jobs, max(threads, 2) if on_gpu else 2)
        return _delivered(groups, on_error or (_fail if one_file else _skip), resources)

    def _holder(self, resources: contextlib.ExitStack) -> Hold:
        """Some rows of a frame are enough, unless the host is to change its channels or cut it into tiles."""
        if (gpu := self._gpu) is None:
            return on_host
        if self._layout.channels != 3 or self._head.task == "image-to-image":
            return gpu.hold

        @functools.lru_cache(64)
        def rows_of(width: int, height: int) -> range:
            return spaced_rows(self._place(width, height), self._preprocess.interpolation)

        recurring = resources.enter_context(contextlib.closing(gpu.recurring_frames(rows_of)))
        return lambda frame, copy: (copy and recurring.upload(frame)) or gpu.hold(frame, copy)

    def _jobs(self, frames: Iterable[Frame]) -> Iterator[list[Frame]]:
        """Files are decoded by their job's thread, and so are spread over as many as there can be."""

        def is_ready(job: list[Frame]) -> bool:
            late = job[-1].source is not None or time.perf_counter() > deadline
            return late and len(job) % self.batch == 0

        deadline = time.perf_counter() + _SECONDS_TO_FILL
        for job in _groups(frames, self._frames_in_job, is_ready):
            yield job
            deadline = time.perf_counter() + _SECONDS_TO_FILL

    def predict(self, frames: Sequence[Frame]) -> list[Result | InputError]:
        """For each frame, its result, or why it could not be read. Safe from any thread."""
        read = list(map(self._read, frames))
        images = [each[0] for each in read if not isinstance(each, InputError)]
        found = map(self._transform, images) if self._head.task == "image-to-image" else self._find(images)
        results: list[Result | InputError] = []
        for frame, each in zip(frames, read, strict=True):
            if isinstance(each, InputError):
                results.append(each)
                continue
            fields: Fields = next(found) | {"size": each[0].shape[1::-1], "names": self._head.names}
            fields.update(source=frame.source, frame=frame.number, time=frame.time, original=each[1])
            results.append(Result(**fields))
        return results

    def _read(self, frame: Frame) -> tuple[Pixels, Pixels | BorrowedPixels | str] | InputError:
        """The pixels, and what a result keeps of them: of a file, only its path."""
        try:
            given = frame.read()
            if isinstance(given, np.ndarray):
                return given, given
            if isinstance(given, DeviceFrame):
                return given, given.on_host or given
            image = read_image(given) if isinstance(given, bytes) else given
            pixels = self._preprocess.pixels(image, max(self._layout.channels, 3))
        except InputError as error:
            return error
        return pixels, os.path.abspath(given) if isinstance(given, str) else pixels  # noqa: PTH100

    def _find(self, images: Iterable[Pixels]) -> Iterator[Fields]:
        """Neighbours of one shape share a run."""
        placed = ((pixels, self._place(pixels.shape[1], pixels.shape[0])) for pixels in images)
        for (width, height), alike in itertools.groupby(placed, lambda each: each[1].input):
            batches = min(self._frames_in_job, _PIXELS_IN_JOB // (width * height)) // self.batch
            for group in _groups(alike, max(batches, 1) * self.batch):
                yield from self._infer(group, len(group) == batches * self.batch)

    def _infer(self, frames: Sequence[tuple[Pixels, Placement]], is_full: bool) -> list[Fields]:
        """A batch that is too short repeats its last image. Only a full group is worth a graph of its own."""
        placements = [placement for _, placement in frames]
        sizes = [max(min(left, self.batch), self._fewest) for left in range(len(frames), 0, -self.batch)]
        rows = sum(sizes)
        feeds: dict[str, Any] = {}
        for spec in self._inputs[1:]:
            shape = rows, *placements[0].input[::-1]
            pairs = zip(spec.shape or shape, shape, strict=True)
            feeds[spec.name] = np.ones([a if isinstance(a, int) else b for a, b in pairs], spec.dtype)
        if self._gpu is None:
            outputs = self._run(feeds | {self._spec.name: self._prepare_on_host(frames, rows)})
            return [vars(result) for result in self._head.decode(outputs, placements, rows)]
        with self._gpu.workspace() as workspace:
            tensor = self._gpu.prepare(workspace, self._preprocess, self._spec, frames, rows)
            feeds[self._spec.name] = self._prepare_on_host(frames, rows) if tensor is None else tensor
            is_quantized = tensor is not None and tensor.dtype != self._spec.dtype
            run: Callable[..., Mapping[str, Any]] = self._gpu.run_quantized if is_quantized else self._run
            if tensor is not None and len(sizes) > 1:
                at_once = is_full and self._gpu.run_repeats(workspace, tensor, len(sizes))
                outputs = at_once or self._gpu.stacker.run(workspace, run, tensor, sizes)
            else:
                outputs = run(tensor if is_quantized else feeds, stream=workspace.stream)
            return self._gpu.decode(workspace, self._head, outputs, placements, rows)

    def _prepare_on_host(self, frames: Sequence[tuple[Pixels, Placement]], rows: int) -> Array:
        tensors = [self._preprocess.prepare(np.asarray(pixels), self._spec)[0] for pixels, _ in frames]
        return np.concatenate(tensors + tensors[-1:] * (rows - len(tensors))) if rows > 1 else tensors[0]

    def _transform(self, given: Pixels) -> Fields:
        """An image-to-image network sees the source unscaled, in tiles, unless `resize` says otherwise."""
        pixels = np.asarray(given)
        source = pixels.shape[1], pixels.shape[0]
        placement = self._place(*source)
        if self._head.setting("tile") and self._preprocess.resize == "stretch":
            parts = self._find(tiles.cut(pixels, placement.input))
            image = tiles.join((part["image"] for part in parts), source, placement.input)
            seen = pixels
        else:
            image = next(self._find([pixels]))["image"]
            scale = np.divide(image.shape[1::-1], placement.input)
            left, top, right, bottom = np.rint(placement.inner * np.tile(scale, 2)).astype(int)
            image = image[top:bottom, left:right]
            left, top, right, bottom = map(round, placement.window)
            seen = pixels[top : max(bottom, top + 1), left : max(right, left + 1)]
        if image.shape[2] == 3:
            image = np.ascontiguousarray(image[..., ::-1] if self._preprocess.bgr else image)
        elif self._layout.channels == 1 and pixels.shape[2] > 1:
            image = tiles.with_colour(image, seen[..., :3])
        else:
            image = image.repeat(3, axis=2)
        return {"image": image}


def _groups(
    items: Iterable[Any], size: int, is_ready: Callable[[list[Any]], bool] = lambda group: False
) -> Iterator[list[Any]]:
    """What was read ahead of an error is still given."""
    group = []
    try:
        for item in items:
            group.append(item)
            if len(group) == size or is_ready(group):
                yield group
                group = []
    except Exception:
        if group:
            yield group
        raise
    if group:
        yield group


def _delivered(
    groups: Generator[list[Result | InputError], None, None],
    on_error: Callable[[InputError], object],
    resources: contextlib.ExitStack,
) -> Generator[Result, None, None]:
    with resources, contextlib.closing(groups):
        for result in itertools.chain.from_iterable(groups):
            if isinstance(result, InputError):
                on_error(result)
            else:
                yield result


def _fail(error: InputError) -> None:
    raise error


def _skip(error: InputError) -> None:
    warn(f"{error.message} It is skipped.")
