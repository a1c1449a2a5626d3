"""Tensor maps: the kernel arguments through which Hopper's tensor memory accelerator (TMA) reads memory."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.engine.cuda_plan import TensorMap
from tensorkiln.engine.sizes import evaluate
from tensorkiln.runtime.cuda.driver import call_as_of_cuda_12

_BYTES, _ALIGNMENT = 128, 64
_UINT8, _NOT_INTERLEAVED, _L2_128_BYTES, _ZERO_FILL = 0, 0, 2, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}


@dataclass(frozen=True)
class MapShape:
    """A plan's `TensorMap` at one set of sizes."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def of(cls, arg: TensorMap, dims: Mapping[str, int]) -> MapShape:
        sizes, strides = (tuple(evaluate(size, dims) for size in each) for each in (arg.sizes, arg.strides))
        return cls(sizes, strides, arg.box)


class EncodedMap:
    """The bytes that the driver makes of a shape and a buffer. They lie at `address`, in host memory."""

    def __init__(self, shape: MapShape) -> None:
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        self.address = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        self._rank = rank = len(shape.sizes)
        self._layout = (
            (ctypes.c_uint64 * rank)(*shape.sizes),
            (ctypes.c_uint64 * rank)(*shape.strides),
            (ctypes.c_uint32 * rank)(*shape.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            *(_NOT_INTERLEAVED, _SWIZZLES[shape.box[0]], _L2_128_BYTES, _ZERO_FILL),
        )

    def point_at(self, buffer: int) -> None:
        ends = ctypes.c_void_p(self.address), _UINT8, self._rank, ctypes.c_void_p(buffer)
        call_as_of_cuda_12("cuTensorMapEncodeTiled", *ends, *self._layout)
