"""The number formats that NumPy lacks, as the unsigned integers in which an engine file holds their bits."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from tensorkiln.engine.dtypes import ENCODED, NIBBLES, DType

# For each format, the type that holds its bits, and the plain type that holds its values.
CODINGS = {
    DType.BFLOAT16.value: (DType.UINT16, DType.FLOAT32),
    DType.FLOAT8.value: (DType.UINT8, DType.FLOAT32),
    DType.INT4.value: (DType.UINT8, DType.INT8),
    DType.UINT4.value: (DType.UINT8, DType.UINT8),
}


def encode(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The bits of an array of an `ENCODED` type, and any other array as it is.

    Values of four bits go two to a byte in one flat run, the first in the low half, as in ONNX.
    """
    if array.dtype.name not in ENCODED:
        return array
    bits = array.view(CODINGS[array.dtype.name][0])
    if array.dtype.name not in NIBBLES:
        return bits
    halves = np.pad(bits.reshape(-1) & 15, (0, bits.size % 2))
    return np.asarray(halves[::2] | halves[1::2] << 4)


def decode(bits: npt.NDArray[Any], dtype: str) -> npt.NDArray[Any]:
    """The values, in a type that NumPy has. Those of four bits come as one flat run, two for each byte."""
    if dtype == DType.BFLOAT16:
        return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)
    if dtype == DType.FLOAT8:
        return np.asarray(_e4m3_values()[bits])
    flat = bits.reshape(-1)
    high_halves = np.stack([flat << 4, flat], axis=1).reshape(-1)
    return np.asarray(high_halves.view(CODINGS[dtype][1]) >> 4)


@functools.cache
def _e4m3_values() -> npt.NDArray[np.float32]:
    exponent, fraction = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fraction + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
