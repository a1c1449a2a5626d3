"""The element types that engines store and kernels compute on."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
import numpy.typing as npt


class DType(str, enum.Enum):
    """An element type. Its value is NumPy's name for it, which is also its name in an engine file.

    The `ENCODED` types have those names from ml_dtypes. Only the builder needs it: a file holds their bits.
    """

    bits: int
    label: str  # in options and reports
    onnx: int  # TensorProto.DataType
    triton: str  # in a kernel's signature
    cxx: str  # in a register. Kernels compute on narrower floats as floats

    BOOL = "bool", 8, "bool", 9, "u8", "bool"
    INT8 = "int8", 8, "int8", 3, "i8", "int8"
    UINT8 = "uint8", 8, "uint8", 2, "u8", "uint8"
    INT16 = "int16", 16, "int16", 5, "i16", "int16"
    UINT16 = "uint16", 16, "uint16", 4, "u16", "uint16"
    INT32 = "int32", 32, "int32", 6, "i32", "int32"
    UINT32 = "uint32", 32, "uint32", 12, "u32", "uint32"
    INT64 = "int64", 64, "int64", 7, "i64", "int64"
    UINT64 = "uint64", 64, "uint64", 13, "u64", "uint64"
    INT4 = "int4", 4, "int4", 22, "", ""
    UINT4 = "uint4", 4, "uint4", 21, "", ""
    FLOAT8 = "float8_e4m3fn", 8, "fp8", 17, "fp8e4nv", "float"
    BFLOAT16 = "bfloat16", 16, "bf16", 16, "bf16", "float"
    FLOAT16 = "float16", 16, "fp16", 10, "fp16", "float"
    FLOAT32 = "float32", 32, "fp32", 1, "fp32", "float"
    FLOAT64 = "float64", 64, "fp64", 11, "fp64", "double"

    def __new__(cls, name: str, *columns: int | str) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        vars(member).update(zip(("bits", "label", "onnx", "triton", "cxx"), columns, strict=True))
        return member

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def from_onnx(cls, number: int | None) -> DType | None:
        return next((dtype for dtype in cls if dtype.onnx == number), None)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def range(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        if self.is_float:
            return -float(self._facts.max), float(self._facts.max)
        return self._facts.min, self._facts.max

    @property
    def epsilon(self) -> float:
        """Of a float type: the distance from 1 to the next value."""
        return float(self._facts.eps)

    @property
    def smallest_normal(self) -> float:
        return float(self._facts.smallest_normal)

    @property
    def _facts(self) -> Any:
        library: Any = np
        if self in ENCODED:
            import ml_dtypes as library
        return (library.finfo if self.is_float else library.iinfo)(np.dtype(self))

    def convert(self, values: npt.ArrayLike) -> npt.NDArray[Any]:
        """As a kernel converts to this type. FP8 has no infinity, so it saturates."""
        return np.asarray(np.clip(values, *self.range) if self == DType.FLOAT8 else values).astype(self)


HALVES = (DType.FLOAT16, DType.BFLOAT16)
NIBBLES = (DType.INT4, DType.UINT4)
ENCODED = (DType.BFLOAT16, DType.FLOAT8, *NIBBLES)  # NumPy lacks these
STORED_DTYPES = frozenset(DType).difference(ENCODED)

# The precisions of an engine, each with the type that its GEMMs aim to multiply.
PRECISIONS = {
    dtype.label: dtype for dtype in (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.INT8, DType.FLOAT8)
}
QUANTIZED_PRECISIONS = ("int8", "fp8")
