"""Calibration samples that can be read many times, in an order that depends only on their content."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run
from tensorkiln.engine.errors import CalibrationError, InputError, WriteError
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.schema import ShapeRange, TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import name, op
from tensorkiln.quantize.data.sources import Batch, Feeds, decoding_threads, read_batches
from tensorkiln.runtime.overlap import overlapped
from tensorkiln.vision.preprocess import Preprocess

_RUN_BYTES = 1 << 16  # samples smaller than this share a run, where the batch is dynamic
_MOST_IN_A_RUN = 64
_SPOOLED_IMAGE_BYTES = 1 << 30  # images past this are decoded again whenever they are needed


@dataclass(frozen=True, order=True)
class Sample:
    """One sample, kept at `offset` in the spool, or else only in its image file."""

    shapes: tuple[tuple[int, ...], ...]
    digest: bytes
    label: str = field(compare=False)
    nbytes: int = field(compare=False)
    offset: int | None = field(compare=False)
    image: Path | None = field(compare=False)


@dataclass(frozen=True)
class Group:
    """The samples of one run. Where the model's batch is fixed, repeats fill the `rows` that are left."""

    samples: Sequence[Sample]
    feeds: Feeds
    rows: int

    @property
    def seed(self) -> int:
        return int.from_bytes(self.samples[0].digest[:8])

    def real(self, array: Array) -> Array:
        """A result of this run without the rows that only fill the batch."""
        padded = self.rows > len(self.samples) and array.shape[:1] == (self.rows,)
        return array[: len(self.samples)] if padded else array


def input_specs(model: ir.Model, shapes: Mapping[str, ShapeRange]) -> list[TensorSpec]:
    return [
        TensorSpec(
            name(value),
            np.dtype((value.dtype or ir.DataType.FLOAT).numpy()).name,
            None if value.shape is None else tuple(d if isinstance(d, int) else str(d) for d in value.shape),
            shapes.get(name(value)),
        )
        for value in model.graph.inputs
        if value.const_value is None
    ]


class Samples:
    """Samples go to an unnamed temporary file, the spool, so that memory does not grow."""

    def __init__(self, model: ir.Model, shapes: Mapping[str, ShapeRange], preprocess: Preprocess) -> None:
        self.inputs = input_specs(model, shapes)
        self.all: list[Sample] = []
        self._preprocess = preprocess
        self._by_row = _has_batch_axis(model, self.inputs)
        self._most_rows = _MOST_IN_A_RUN
        self._spool: IO[bytes] | None = None

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def read(self, data: object, progress: Progress) -> None:
        batches = read_batches(data, self.inputs, self._preprocess)
        for are_images, alike in itertools.groupby(batches, lambda batch: batch.image is not None):
            if are_images:
                jobs = (functools.partial(list[tuple[Sample, Feeds]], self._digested(each)) for each in alike)
                found: Iterable[Iterable[tuple[Sample, Feeds]]] = overlapped(jobs, decoding_threads())
            else:  # never read ahead, since the source may fill the same array again
                found = map(self._digested, alike)
            for sample, feeds in itertools.chain.from_iterable(found):
                is_full = self._spool is not None and self._spool.tell() >= _SPOOLED_IMAGE_BYTES
                offset = None if sample.image and is_full else self._write(feeds.values())
                self.all.append(dataclasses.replace(sample, offset=offset))
                progress("Reading calibration data", len(self.all), None)
        if not self.all:
            where = f" {data}" if isinstance(data, str | Path) else ""
            raise CalibrationError(
                f"The calibration data{where} has 0 samples.",
                hint="Give some inputs like those that the model will see; a hundred or more is best. "
                "A generator can be read only once.",
            )
        progress("Reading calibration data", len(self.all), len(self.all))
        self.all.sort()

    def fit_to(self, run: Run) -> None:
        """Stops samples from sharing a run if the model fails on that: many are dynamic only in name."""
        fewest, most = self._rows_in_a_run(self.all[0])
        if most > fewest:
            try:
                run(next(self.groups(self.all)).feeds)
            except InputError:
                self._most_rows = 1

    def first_feeds(self) -> Feeds | None:
        return next((group.feeds for group in self.groups(self.all)), None)

    def groups(self, samples: Sequence[Sample], smallest: bool = False) -> Iterator[Group]:
        """With `smallest`, samples share a run only to fill the model's batch."""
        for _, alike in itertools.groupby(samples, key=lambda sample: sample.shapes):
            pending = list(alike)
            fewest, most = self._rows_in_a_run(pending[0])
            most = fewest if smallest else most
            stream = self._loaded(pending)
            for start in range(0, len(pending), most):
                members = pending[start : start + most]
                loaded = list(itertools.islice(stream, len(members)))
                loaded += [loaded[-1]] * (fewest - len(loaded))
                feeds = loaded[0]
                if len(loaded) > 1:
                    feeds = {key: np.concatenate([one[key] for one in loaded]) for key in feeds}
                yield Group(members, feeds, len(loaded))

    def runs(self, samples: Sequence[Sample]) -> int:
        """The number of their groups."""
        alike = (list(each) for _, each in itertools.groupby(samples, key=lambda sample: sample.shapes))
        return sum(-(-len(each) // self._rows_in_a_run(each[0])[1]) for each in alike)

    def _rows_in_a_run(self, sample: Sample) -> tuple[int, int]:
        if not self._by_row or any(shape[0] != 1 for shape in sample.shapes):
            return 1, 1
        spec = self.inputs[0]
        if spec.shape and isinstance(spec.shape[0], int):
            return spec.shape[0], spec.shape[0]
        spans = [spec.range for spec in self.inputs if spec.range]
        fewest = max([1, *(span.min[0] for span in spans)])
        most = min((span.max[0] for span in spans), default=_MOST_IN_A_RUN)
        return fewest, max(fewest, min(most, self._most_rows, _RUN_BYTES // max(sample.nbytes, 1)))

    def _split(self, batch: Batch) -> Iterator[tuple[str, Feeds]]:
        stacks = {spec.name: self._stack(spec, batch.arrays[spec.name], batch.label) for spec in self.inputs}
        counts = {key: len(stack) for key, stack in stacks.items()}
        count = max(counts.values(), default=0)
        names = {spec.shape[0] for spec in self.inputs if spec.shape}
        if self._by_row and len(set(counts.values())) > 1 and len(names) > 1:
            # The first axes count different things, such as images and regions, so the batch is one sample.
            whole = {
                spec.name: _converted(spec, stacks[spec.name][:, 0], batch.label) for spec in self.inputs
            }
            yield batch.label, whole
            return
        if set(counts.values()) - {count} - (set() if self._by_row else {1}):
            found = ", ".join(f"{number} for {key!r}" for key, number in counts.items())
            raise CalibrationError(
                f"{batch.label} has different numbers of samples for its inputs: {found}.",
                hint="Give each input the same number of samples along axis 0.",
            )
        for index in range(count):
            label = batch.label if count == 1 else f"sample {index} of {batch.label}"
            yield label, {
                spec.name: _converted(spec, stacks[spec.name][index % counts[spec.name], ...], label)
                for spec in self.inputs
            }  # fmt: skip

    def _stack(self, spec: TensorSpec, array: Array, label: str) -> Array:
        """The array with a new first axis that counts samples, each of which has the rank of the input."""
        if spec.shape is None:
            return array[None]
        rank = len(spec.shape)
        wanted = (1, *spec.shape[1:]) if self._by_row else spec.shape
        if self._by_row and rank - 1 <= array.ndim <= rank + 1:
            tail = array.shape[array.ndim - rank + 1 :]
            stack = array.reshape(int(np.prod(array.shape[: array.ndim - rank + 1])), 1, *tail)
        elif (
            array.ndim == rank
            and rank
            and isinstance(size := wanted[0], int)
            and len(array) % (size or 1) == 0
        ):
            stack = array.reshape(len(array) // size if size else 1, size, *array.shape[1:])
        else:
            stack = array.reshape((1,) * (rank + 1 - array.ndim) + array.shape)
        if _fits(stack.shape[1:], wanted):
            return stack
        hint = "Resize the data to the model's shape, with samples along axis 0."
        if stack.ndim >= 4 and _fits(np.moveaxis(stack, -1, -3).shape[1:], wanted):
            hint = "The data looks channels-last. Transpose it to NCHW."
        elif stack.ndim >= 4 and _fits(np.moveaxis(stack, -3, -1).shape[1:], wanted):
            hint = "The data looks channels-first. Transpose it to NHWC."
        raise CalibrationError(
            f"{label}: input {spec.name!r} has shape {array.shape}, but the model takes {spec.shape}.", hint
        )

    def _digested(self, batch: Batch) -> Iterator[tuple[Sample, Feeds]]:
        for label, feeds in self._split(batch):
            digest = hashlib.sha256()
            for array in feeds.values():
                digest.update(_bytes_of(array))
            shapes, nbytes = tuple(a.shape for a in feeds.values()), sum(a.nbytes for a in feeds.values())
            yield Sample(shapes, digest.digest(), label, nbytes, None, batch.image), feeds
            batch.release()

    def _write(self, arrays: Iterable[Array]) -> int:
        try:
            self._spool = self._spool or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - see `close`
            offset = self._spool.seek(0, 2)
            for array in arrays:
                rest = _bytes_of(array)
                while rest:
                    rest = rest[self._spool.write(rest) :]
        except OSError as error:
            raise WriteError(
                f"Cannot keep the calibration data in the temporary folder: {error.strerror}.",
                hint="Set TMPDIR to a folder with room for a copy of the data, or give fewer samples.",
            ) from error
        return offset

    def _loaded(self, samples: Sequence[Sample]) -> Iterator[Feeds]:
        """Images that the spool had no room for are decoded ahead, on all cores."""
        jobs = (functools.partial(self._decode, sample) for sample in samples if sample.offset is None)
        with contextlib.closing(overlapped(jobs, decoding_threads())) as decoded:
            for sample in samples:
                yield next(decoded) if sample.offset is None else self._read(sample, sample.offset)

    def _decode(self, sample: Sample) -> Feeds:
        assert sample.image is not None
        spec = self.inputs[0]
        return {spec.name: self._preprocess.apply(sample.image, spec).reshape(sample.shapes[0])}

    def _read(self, sample: Sample, offset: int) -> Feeds:
        assert self._spool is not None
        self._spool.seek(offset)
        return {
            spec.name: np.fromfile(self._spool, spec.dtype, int(np.prod(shape))).reshape(shape)
            for spec, shape in zip(self.inputs, sample.shapes, strict=True)
        }


def set_aside(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Splits into (fitted, held out) by content: a quarter is held out, up to 32. Under 4 serve as both."""
    if len(samples) < 4:
        return list(samples), list(samples)
    ranked = sorted(samples, key=lambda sample: sample.digest)
    count = min(len(samples) // 4, 32)
    return sorted(ranked[count:]), sorted(ranked[:count])


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _has_batch_axis(model: ir.Model, inputs: Sequence[TensorSpec]) -> bool:
    """Whether rows along axis 0 are samples. They are not in a bare CHW image or a time-major sequence."""
    if not inputs or not all(spec.shape for spec in inputs):
        return False
    shapes = [spec.shape or () for spec in inputs]
    sizes = {shape[0] if isinstance(shape[0], int) else None for shape in shapes}
    if len(sizes) > 1 or 0 in sizes:
        return False
    size = sizes.pop()
    if size == 1 or any(len(shape) >= 4 for shape in shapes):
        return True
    readers = {op(reader) for value in model.graph.inputs for reader in value.consumers()}
    if readers & {"LSTM", "GRU", "RNN"} or (size == 3 and any(len(shape) == 3 for shape in shapes)):
        return False
    firsts = [value.shape[0] if value.shape else 0 for value in model.graph.outputs]
    return all(first == size if size else not isinstance(first, int) for first in firsts)


def _fits(shape: tuple[int, ...], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        got == size for got, size in zip(shape, wanted, strict=True) if isinstance(size, int)
    )


def _converted(spec: TensorSpec, array: Array, label: str) -> Array:
    """Converts by value within a kind. Integers for a float input are most often unscaled pixels."""
    wanted = np.dtype(spec.dtype)
    with np.errstate(all="ignore"):
        converted = np.asarray(array, wanted)
    if wanted.kind == array.dtype.kind == "f":
        if np.isfinite(converted).all():
            return converted
        if converted.max() == 0:  # an additive mask, in which the lowest number does what -inf does
            return np.asarray(np.maximum(converted, np.finfo(wanted).min))
        raise CalibrationError(
            f"{label}: input {spec.name!r} holds {'NaN' if np.isnan(converted).any() else 'an infinity'}.",
            hint="Remove that sample, or mend the preprocessing that made it.",
        )
    if "f" in (wanted.kind, array.dtype.kind) or not np.array_equal(converted, array):
        raise CalibrationError(
            f"{label}: input {spec.name!r} is {array.dtype}, but the model takes {wanted}.",
            hint=f"Preprocess the data as the model expects, and convert it to {wanted}.",
        )
    return converted
