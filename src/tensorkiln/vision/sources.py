"""What `predict` reads: files, folders, lists, video, and arrays of pixels."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tensorkiln.engine.errors import InputError
from tensorkiln.engine.protection import note_read
from tensorkiln.engine.weights import Array
from tensorkiln.vision import video
from tensorkiln.vision.images import CHANNEL_MODES, IMAGE_SUFFIXES, host_array, is_image, list_images
from tensorkiln.vision.ownership import may_change
from tensorkiln.vision.views import DeviceFrame, offset_in, stand_in

Hold: TypeAlias = Callable[[Any, bool], Any]
"""Gives any library's array as NumPy's or as a `DeviceArray`.

With True it gives what the source cannot change: a copy, or a `DeviceFrame`.
"""

_STREAM = re.compile(r"[a-z][a-z0-9+]+://|/dev/video\d+$", re.IGNORECASE)
_SOURCES = "Pass an image, a video, a folder, a list file, a frame of uint8, or any iterable of those."


@dataclass(frozen=True)
class Frame:
    """One image of a source. `read` may be called from any thread.

    It gives uint8 of [height, width, channels] with red first, on the host or as a `DeviceFrame`; a PIL
    image; or the path or bytes of a file.
    """

    read: Callable[[], Any]
    source: str | None = None
    number: int | None = None  # in a video, or among the frames of an iterable
    time: float | None = None  # in a video, in seconds


def is_stream(source: object) -> bool:
    return isinstance(source, str) and _STREAM.match(source) is not None


def is_video(source: str | os.PathLike[str]) -> bool:
    return is_stream(source) or Path(source).suffix.lower() in video.SUFFIXES


def list_sources(source: str | os.PathLike[str]) -> list[str]:
    """The images and videos that a path names. One that is absent is listed, and fails when it is read."""
    if is_stream(source):
        return [os.fspath(source)]
    path, suffixes = Path(os.path.expanduser(source)), IMAGE_SUFFIXES | video.SUFFIXES  # noqa: PTH111
    if path.suffix.lower() in suffixes and not path.is_dir():
        note_read(path)
        return [str(path)]
    if not (found := list_images(path, suffixes, missing_ok=True)):
        raise InputError(f"There are no images or videos in {path}.", _SOURCES)
    return list(map(str, found))


def is_one_image(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir() and not is_stream(source)
    return isinstance(source, bytes) or is_image(source) or getattr(source, "ndim", 0) in (2, 3)


def on_host(frame: Any, copy: bool, copier: Callable[[Array], Array] = np.copy) -> Array:
    array = host_array(frame, "A frame")
    return copier(array) if copy else array


def read_frames(source: Any, bgr: bool = False, copy: bool = True, hold: Hold = on_host) -> Iterator[Frame]:
    """`bgr` is the order of the channels in arrays. A path is listed at once, and the rest is read lazily.

    Frames are read ahead, and a generator may write its next one over the last. `copy` guards against that.
    """
    if isinstance(source, str | os.PathLike):
        return _of_files(list_sources(source))
    if is_one_image(source):
        return iter([Frame(_giving(image)) for image in _images(source, bgr, False, hold)])
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or _is_array(source)):
        raise InputError(f"The source is a {type(source).__name__}.", _SOURCES)
    items = [source] if _is_array(source) else source
    return _of_items(items, bgr, copy and not isinstance(items, Sequence), hold)


def _of_files(names: Sequence[str]) -> Iterator[Frame]:
    for name in names:
        if not is_video(name):
            yield Frame(functools.partial(str, name), name)
            continue
        shown = video.without_password(name)
        try:
            for number, (read, time) in enumerate(video.read_video(name)):
                yield Frame(read, shown, number, time)
        except InputError as error:
            yield Frame(functools.partial(_fail, error), shown)


def _fail(error: InputError) -> NoReturn:
    raise error


def _of_items(items: Iterable[Any], bgr: bool, copy: bool, hold: Hold) -> Iterator[Frame]:
    number, of_one_name = 0, object()
    for item in items:
        if isinstance(item, str | os.PathLike):
            yield from _of_files(list_sources(item))
            continue
        is_held_elsewhere = sys.getrefcount(item) > sys.getrefcount(of_one_name)
        for image in _images(item, bgr, copy and may_change(item, is_held_elsewhere), hold):
            yield Frame(_giving(image), number=number)
            number += 1


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _giving(image: Any) -> Callable[[], Any]:
    return lambda: image


def _images(item: Any, bgr: bool, copy: bool, hold: Hold) -> list[Any]:
    """One image, or those of a batch."""
    if isinstance(item, bytes):
        return [item]
    if not _is_array(item):
        if not is_image(item):
            raise InputError(f"A frame is a {type(item).__name__}.", _SOURCES)
        return [item.copy() if copy else item]
    held = hold(item, copy)
    if isinstance(held, DeviceFrame):
        return [held.with_channels_reversed() if bgr else held]
    whole = held if isinstance(held, np.ndarray) else stand_in(held.shape, held.dtype)
    views = [_pixels(each, bgr) for each in (whole if whole.ndim == 4 else [whole])]
    if whole is held:
        return views
    if views and views[0].shape[2] == 4:  # Pillow lays it over a background
        return _images(held.numpy(), bgr, False, on_host)
    return [DeviceFrame(held, offset_in(whole, view) or 0, view.shape, view.strides) for view in views]


def _pixels(given: Array, bgr: bool) -> Array:
    pixels = given
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and pixels.shape[2] not in CHANNEL_MODES:
        pixels = pixels.transpose(1, 2, 0)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim != 3
        or pixels.shape[2] not in CHANNEL_MODES
        or not pixels.size
    ):
        raise InputError(
            f"A frame is {given.dtype} of shape {given.shape}.",
            hint="Pass uint8 of [height, width, 3]. A tensor that is already preprocessed goes to `run`.",
        )
    if not bgr or pixels.shape[2] == 1:
        return pixels
    return pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., [2, 1, 0, 3]]
