"""Weights are stored once. A plan that needs one in another form holds a recipe, applied at load."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from tensorkiln.engine.encoding import decode, encode

Array: TypeAlias = npt.NDArray[Any]
TransformKind: TypeAlias = Literal[
    "reshape", "transpose", "pad", "crop", "flip", "cast", "toggle_sign", "decode", "subtract", "multiply"
]


@dataclass(frozen=True)
class Transform:
    """One step of a recipe.

    `numbers` is the new shape for reshape, pad (zeros at the far end) and crop (from the origin), and the
    axes for transpose and flip. `toggle_sign` moves int8 to uint8 by adding 128, or back. `decode` gives
    the values of the format `dtype`, from its bits. `subtract` and `multiply` combine FP32 values with the
    stored tensor `table`, each entry of which serves a block of the shape `numbers`.
    """

    kind: TransformKind
    numbers: tuple[int, ...] = ()
    dtype: str = ""
    table: str = ""

    def apply(self, array: Array, tensors: Mapping[str, Array]) -> Array:
        match self.kind:
            case "reshape":
                return array.reshape(self.numbers)
            case "transpose":
                return array.transpose(self.numbers)
            case "pad":
                if self.numbers == array.shape:
                    return array
                padded = np.zeros(self.numbers, array.dtype)
                padded[tuple(map(slice, array.shape))] = array
                return padded
            case "crop":
                return array[tuple(map(slice, self.numbers))]
            case "flip":
                return np.flip(array, self.numbers)
            case "cast":
                return array.astype(self.dtype, copy=False)
            case "toggle_sign":
                toggled = np.asarray(array.view(np.uint8) ^ np.uint8(128))
                return toggled if array.dtype == np.int8 else toggled.view(np.int8)
            case "decode":
                return decode(array, self.dtype)
            case "subtract" | "multiply":
                table = by_element(tensors[self.table].astype(np.float32), self.numbers, array.shape)
                return np.asarray(array - table if self.kind == "subtract" else array * table)


def by_element(table: Array, block: Sequence[int], shape: Sequence[int]) -> Array:
    """A table with an entry for each block, so that it broadcasts against an array of `shape`."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True)):
        if 1 < size < length:
            table = table.take(np.arange(length) // size, axis)
    return table


@dataclass(frozen=True)
class Weight:
    """The stored tensor `source`, after `steps`, and then joined with the `rest` along its first axis."""

    source: str
    steps: tuple[Transform, ...] = ()
    rest: tuple[Weight, ...] = ()

    def then(self, kind: TransformKind, *numbers: int, dtype: str = "", table: str = "") -> Weight:
        return Weight(self.source, (*self.steps, Transform(kind, tuple(map(int, numbers)), dtype, table)))

    @property
    def tensors(self) -> list[str]:
        """The stored tensors that it reads."""
        return [self.source, *(step.table for step in self.steps if step.table)]

    def resolve(self, tensors: Mapping[str, Array]) -> Array:
        array = tensors[self.source]
        for step in self.steps:
            array = step.apply(array, tensors)
        if self.rest:
            array = np.concatenate([array, *(part.resolve(tensors) for part in self.rest)])
        return np.asarray(array, order="C")


class TensorStore(dict[str, Array]):
    """An engine's tensors, named by their content, so that equal ones are kept once."""

    def add(self, array: Array) -> Weight:
        """A format that NumPy lacks is kept as its bits."""
        array = np.asarray(encode(array), order="C")
        digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        name = digest.hexdigest()[:24]
        self.setdefault(name, array)
        return Weight(name)
