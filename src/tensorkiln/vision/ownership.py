"""Who else can write to a frame's memory, which decides whether a frame that is read ahead needs a copy."""

from __future__ import annotations

import functools
import random
import sys
import weakref
from dataclasses import dataclass

import numpy as np

from tensorkiln.engine.errors import InputError
from tensorkiln.engine.weights import Array

_SAMPLED_BYTES = 512


def owner_of(array: Array) -> Array | None:
    """The array that frees this one's memory. None if that memory is another library's."""
    owner = array if array.base is None else array.base
    return owner if type(owner) is np.ndarray and owner.flags.owndata else None


def may_change(frame: object, is_held_elsewhere: bool) -> bool:
    """It cannot if its memory is a `bytes` object, or if nothing but the caller's reference leads there."""
    if type(frame) is not np.ndarray:
        return True
    base, of_one_name = frame.base, object()
    if is_held_elsewhere or weakref.getweakrefcount(frame) or owner_of(frame) is None:
        return not isinstance(getattr(base, "base", base), bytes)
    if base is None:
        return False
    return sys.getrefcount(base) > sys.getrefcount(of_one_name) + 1 or weakref.getweakrefcount(base) > 0


def sample_of(array: Array) -> bytes:
    """A few bytes from all over a dense array. Another picture would differ in them."""
    return array.take(_sampled_places(array.size)).tobytes()


@functools.lru_cache(16)
def _sampled_places(size: int) -> Array:
    """At random, since even steps would meet only a few columns."""
    return np.sort(random.Random(0).choices(range(size), k=_SAMPLED_BYTES))


@dataclass(frozen=True, eq=False)
class BorrowedPixels:
    """`pixels` is a view of the source's own `memory`, which had this `sample` when the frame came."""

    pixels: Array
    memory: Array
    sample: bytes

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        if sample_of(self.memory) != self.sample:
            raise InputError(
                "The frame's memory now holds another picture, so there is nothing to draw on.",
                hint="Have the source yield `frame.copy()`.",
            )
        return self.pixels.copy() if copy else self.pixels
