"""From the forms in which users give calibration data to a stream of batches."""

from __future__ import annotations

import functools
import itertools
import mmap
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.errors import CalibrationError, InputError, KilnError, did_you_mean
from tensorkiln.engine.progress import warn
from tensorkiln.engine.protection import note_read
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.overlap import overlapped
from tensorkiln.vision.images import list_images
from tensorkiln.vision.preprocess import Preprocess

Feeds: TypeAlias = dict[str, Array]

_DAMAGE = (
    ValueError,
    EOFError,
    KeyError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_LARGE_MEMBER = 1 << 24
_MOST_THREADS = 16  # that decode images
_FORMS = (
    "Give a folder or list of images, a .npy or .npz file, an array, a mapping of input names to arrays, "
    "or an iterable of arrays or mappings."
)


@dataclass(frozen=True)
class Batch:
    """Arrays as the user gave them. `label` says where from, and `image` where to read them again."""

    label: str
    arrays: Feeds
    image: Path | None = None

    def release(self) -> None:
        """Hands back the pages of read-only mapped files, which would otherwise count as memory in use."""
        for array in self.arrays.values():
            owner: Any = array
            while isinstance(owner, np.ndarray) and not (isinstance(owner, np.memmap) and owner.mode != "r"):
                owner = owner.base
            if (
                isinstance(array, np.memmap)
                and isinstance(owner, mmap.mmap)
                and hasattr(mmap, "MADV_DONTNEED")
            ):
                owner.madvise(mmap.MADV_DONTNEED)


def read_batches(data: object, inputs: Sequence[TensorSpec], preprocess: Preprocess) -> Iterator[Batch]:
    """Goes through the data once. An image that cannot be decoded is skipped, and named in a warning."""
    skipped: list[str] = []
    for are_images, items in itertools.groupby(_items(data, inputs), lambda pair: isinstance(pair[1], Path)):
        if not are_images:  # never read ahead, since the source may fill the same array again
            yield from (Batch(label, _named_arrays(item, inputs, label)) for label, item in items)
            continue
        jobs = (functools.partial(_decode, Path(label), inputs, preprocess) for label, _ in items)
        for decoded in overlapped(jobs, decoding_threads()):
            if isinstance(decoded, Batch):
                yield decoded
            else:
                skipped.append(decoded)
    if skipped:
        more = f" And {len(skipped) - 5} more." if len(skipped) > 5 else ""
        count = "1 image was" if len(skipped) == 1 else f"{len(skipped)} images were"
        warn(f"{count} skipped. {' '.join(skipped[:5])}{more}")


def decoding_threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


def _decode(image: Path, inputs: Sequence[TensorSpec], preprocess: Preprocess) -> Batch | str:
    """The image as a batch, or why it cannot be decoded."""
    if len(inputs) != 1:
        raise CalibrationError(
            f"{image} is an image, but the model's inputs are {', '.join(repr(s.name) for s in inputs)}.",
            hint="Images fit a model with one input. Give a .npz file, or mappings of arrays.",
        )
    try:
        return Batch(str(image), {inputs[0].name: preprocess.apply(image, inputs[0])}, image)
    except InputError as error:
        if str(image) not in error.message:
            raise CalibrationError(error.message, error.hint) from error
        return error.message


def _items(data: object, inputs: Sequence[TensorSpec]) -> Iterator[tuple[str, object]]:
    if isinstance(data, str | os.PathLike):
        yield from _files(Path(data).expanduser(), inputs)
    elif isinstance(data, Mapping) or _is_array(data) or _is_one_array_per_input(data, inputs):
        yield "the calibration data", data
    else:
        for index, item in enumerate(_iterate(data)):
            if isinstance(item, str | os.PathLike) and os.path.exists(item):  # noqa: PTH110 - takes any text
                yield from _files(Path(item), inputs)
            else:
                yield str(item) if isinstance(item, Path) else f"batch {index}", item


def _is_one_array_per_input(data: object, inputs: Sequence[TensorSpec]) -> bool:
    return isinstance(data, tuple | list) and len(data) == len(inputs) > 1 and all(map(_is_array, data))


def _iterate(data: Any) -> Iterator[object]:
    """The source's own exception goes on as it is, with a note of the batch at which it came."""
    if callable(data) and not isinstance(data, Iterable):
        data = data()
    if isinstance(data, bytes | bytearray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        raise CalibrationError(f"The calibration data is of type {type(data).__name__}.", hint=_FORMS)
    index = 0
    try:
        for item in data:
            yield item
            index += 1
    except (KilnError, GeneratorExit):
        raise
    except BaseException as error:
        error.add_note(f"The calibration data raised this at batch {index}, counting from 0.")
        raise


def _files(path: Path, inputs: Sequence[TensorSpec]) -> Iterator[tuple[str, object]]:
    if not os.path.exists(path):  # noqa: PTH110 - takes any text
        raise CalibrationError(
            f"The calibration data {path} does not exist.", hint=f"Check the path. {_FORMS}"
        )
    if holds_arrays(path):
        yield str(path), _load_arrays(path, inputs)
        return
    try:
        images = list_images(path)
    except InputError as error:
        raise CalibrationError(error.message, error.hint) from error
    if path.is_dir() and not images:
        images = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in (".npy", ".npz"))
    for file in images:
        yield str(file), _load_arrays(file, inputs) if file.suffix.lower() in (".npy", ".npz") else file


def holds_arrays(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return path.suffix.lower() in (".npy", ".npz") or file.read(6).startswith(
                (b"\x93NUMPY", b"PK\3\4")
            )
    except OSError as error:
        raise CalibrationError(
            f"Cannot read {path}: {error.strerror}.", hint="Check its permissions."
        ) from error


def _load_arrays(path: Path, inputs: Sequence[TensorSpec]) -> object:
    note_read(path)
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            names = [spec.name for spec in inputs]
            if loaded.files == [f"arr_{index}" for index in range(len(names))]:
                return [_member(loaded, key) for key in loaded.files]
            return {
                key: _member(loaded, key)
                for key in (names if set(names) <= set(loaded.files) else loaded.files)
            }
    except OSError as error:
        raise CalibrationError(
            f"Cannot read {path}: {error.strerror or error}.",
            hint="Check the file. A large .npz also needs room in the temporary folder (TMPDIR).",
        ) from error
    except _DAMAGE as error:
        raise CalibrationError(
            f"Cannot read {path} as NumPy arrays: it is damaged, or holds Python objects.",
            hint="Save arrays of numbers with numpy.save or numpy.savez.",
        ) from error


def _member(archive: Any, key: str) -> Any:
    """A large array of a .npz file is unpacked and mapped, so that it is never all in memory."""
    if archive.zip.getinfo(f"{key}.npy").file_size < _LARGE_MEMBER or os.name != "posix":
        return archive[key]
    with archive.zip.open(f"{key}.npy") as packed, tempfile.NamedTemporaryFile() as file:
        shutil.copyfileobj(packed, file)
        file.flush()
        return np.load(file.name, mmap_mode="r", allow_pickle=False)


def _named_arrays(item: object, inputs: Sequence[TensorSpec], label: str) -> Feeds:
    """A sequence holds the inputs in order, and labels may follow them. A mapping may hold labels too."""
    names = [spec.name for spec in inputs]
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping):
        item = item[0]
    if isinstance(item, Mapping):
        if len(names) == len(item) == 1 and names[0] not in item and label.lower().endswith(".npz"):
            item = {names[0]: next(iter(item.values()))}
        if missing := [key for key in names if key not in item]:
            raise CalibrationError(
                f"{label} has no array for input {missing[0]!r}; it has {list(item)[:8]}.",
                hint=f"Name the arrays after the inputs. {did_you_mean(str(next(iter(item), '')), names)}",
            )
        return {key: _array(item[key], f"{label}, input {key!r},") for key in names}
    parts = list(item) if isinstance(item, tuple | list) and item and _is_array(item[0]) else [item]
    if len(parts) < len(names) and _is_array(parts[0]):
        raise CalibrationError(
            f"{label} has {len(parts)} of the {len(names)} arrays that the model takes.",
            hint=f"Give a mapping with the keys {', '.join(map(repr, names))}.",
        )
    if not _is_array(parts[0]):
        raise CalibrationError(f"{label} is of type {type(item).__name__}, not an array.", hint=_FORMS)
    return {key: _array(part, label) for key, part in zip(names, parts, strict=False)}


def _is_array(item: object) -> bool:
    return hasattr(item, "__array__") or hasattr(item, "__cuda_array_interface__")


def _array(item: Any, label: str) -> Array:
    if hasattr(item, "detach"):  # PyTorch, on any device
        item = item.detach().cpu()
        item = item.float() if "bfloat16" in str(item.dtype) else item
    elif hasattr(item, "__cuda_array_interface__") and hasattr(item, "get"):  # CuPy
        item = item.get()
    try:
        array = item if isinstance(item, np.memmap) else np.asarray(item)
    except (TypeError, ValueError) as error:
        raise CalibrationError(f"{label} cannot be read as an array: {error}", hint=_FORMS) from error
    if isinstance(array, np.memmap):
        note_read(array.filename)
    if array.dtype.kind not in "biuf":
        raise CalibrationError(
            f"{label} is a {type(item).__name__} of {array.dtype}, not of numbers.", _FORMS
        )
    return array
