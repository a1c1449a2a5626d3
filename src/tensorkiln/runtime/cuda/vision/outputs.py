"""A network's outputs as the kernels of a head read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.vision.views import offset_in

_TYPES = {
    "float32": 0,
    "float16": 1,
    "uint8": 2,
    "bool": 2,
    "int8": 3,
    "int32": 4,
    "int64": 5,
}  # as in common.cu


class UnreadableError(Exception):
    """The kernels cannot read these outputs. The message says why."""


class View(NamedTuple):
    """A part of each image's share of an output. With no `output` it is absent."""

    output: str | None = None
    offset: int = 0
    layout: tuple[int, ...] = (0,) * 5  # the fields of `View` in common.cu that follow the address

    @classmethod
    def of(cls, part: Array | None, stand_ins: Mapping[str, Array]) -> View:
        """From a view of one of the stand-ins for an image's outputs."""
        if part is None:
            return cls()
        if part.dtype.name not in _TYPES:
            raise UnreadableError(f"an output is {part.dtype}")
        for name, whole in stand_ins.items():
            if part.size and (offset := offset_in(whole, part)) is not None:
                return cls(name, offset, (_TYPES[part.dtype.name], whole.nbytes, *(*part.strides, 0, 0)[:3]))
        raise UnreadableError("an output is empty")

    def within(self, outputs: Mapping[str, DeviceArray]) -> tuple[int, ...]:
        return (0 if self.output is None else outputs[self.output].address + self.offset, *self.layout)
