"""The scales and zero points of a quantized tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import QDQ, attribute, constant, op, operand, required

BYTES = (DType.INT8, DType.UINT8)
WORDS = (DType.INT16, DType.UINT16)
EIGHT_BITS = (*BYTES, DType.FLOAT8)
FP8_HEADROOM = 2  # over a measured range, for values that calibration did not see. It costs no digits
_EMPTY_RANGE = 1e-20


@dataclass(frozen=True)
class QuantParams:
    """The level q stands for (q − zero point) × scale. There is one pair, or one for each entry of `axis`.

    Calibration, a cache and a model's own Q/DQ nodes all end as these. A level is an integer, or an FP8
    number, whose zero point is 0.
    """

    dtype: DType
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0

    @classmethod
    def of(cls, node: ir.Node | None, dtypes: tuple[DType, ...] = BYTES) -> QuantParams | None:
        """Those of a Q or DQ node, if they are constant and it converts between float32 and `dtypes`."""
        if node is None or op(node) not in QDQ or attribute(node, "block_size"):
            return None
        real, integers = (required(node, 0), node.outputs[0])[:: 1 if op(node) == "QuantizeLinear" else -1]
        scale, zero = constant(operand(node, 1)), constant(operand(node, 2))
        if scale is None or (zero is None and operand(node, 2) is not None):
            return None
        dtype = DType.from_onnx(integers.dtype if zero is None else ir.DataType.from_numpy(zero.dtype))
        if dtype not in dtypes or scale.dtype != np.float32 or real.dtype not in (None, ir.DataType.FLOAT):
            return None
        if dtype is None or not np.all((scale > 0) & np.isfinite(scale)):
            return None
        zeros = np.broadcast_to(0 if zero is None else zero.reshape(-1), scale.size)
        if dtype.is_float and (zeros.any() or not attribute(node, "saturate", 1)):
            return None
        axis = attribute(node, "axis", 1) if scale.size > 1 else 0
        return cls(dtype, tuple(scale.reshape(-1).tolist()), tuple(zeros.astype(int).tolist()), axis)

    @classmethod
    def covering(cls, low: float, high: float, dtype: DType = DType.INT8) -> QuantParams:
        """INT8 is uint8 for a range that is never negative; else its zero point is even, for the GPU."""
        low, high = min(low, 0.0), max(high, 0.0)
        if dtype.is_float:
            return cls(dtype, ((max(-low, high) if high - low > _EMPTY_RANGE else 1) / dtype.range[1],), (0,))
        if high - low < _EMPTY_RANGE:
            return cls(DType.UINT8, (1 / 255,), (0,))
        if -low < high / 1024:
            return cls(DType.UINT8, (high / 255,), (0,))
        zero_points = np.arange(-126, 127, 2)
        scales = np.maximum(high / (127 - zero_points), low / (-128 - zero_points))
        return cls(DType.INT8, (float(scales.min()),), (int(zero_points[scales.argmin()]),))

    @property
    def per_tensor(self) -> bool:
        return len(self.scales) == 1

    @property
    def scale(self) -> float:
        (scale,) = self.scales
        return scale

    @property
    def zero_point(self) -> int:
        (zero_point,) = self.zero_points
        return zero_point

    @property
    def span(self) -> tuple[float, float]:
        """The lowest and the highest real value."""
        low, high = ((end - self.zero_point) * self.scale for end in self.dtype.range)
        return low, high

    @property
    def is_symmetric(self) -> bool:
        return not any(self.signed.zero_points)

    @property
    def signed(self) -> QuantParams:
        """As tensor cores read 8 bits: uint8 becomes int8."""
        return self.as_type(DType.INT8) if self.dtype == DType.UINT8 else self

    def as_type(self, dtype: DType) -> QuantParams:
        """The same real values, in the signed or the unsigned type of the same width."""
        shift = int(dtype.range[0] - self.dtype.range[0])
        return QuantParams(dtype, self.scales, tuple(zero + shift for zero in self.zero_points), self.axis)

    def is_per_channel(self, axis: int, rank: int) -> bool:
        """Whether the parameters vary along that axis alone, or not at all."""
        return self.per_tensor or self.axis % rank == axis % rank

    def arrays(self, rank: int = 0) -> tuple[Array, Array]:
        """The scales and the zero points, shaped to broadcast against a tensor of `rank`."""
        shape = [-1 if axis == self.axis % rank else 1 for axis in range(rank)]
        scales, zero_points = np.array(self.scales, np.float32), np.array(self.zero_points, self.dtype)
        return scales.reshape(shape), zero_points.reshape(shape)

    def quantize(self, values: Array) -> Array:
        scales, zero_points = self.arrays(values.ndim)
        if self.dtype.is_float:
            return self.dtype.convert(values / scales)
        return np.asarray(np.clip(np.rint(values / scales) + zero_points, *self.dtype.range), self.dtype)


def per_tensor_params(node: ir.Node | None, op_type: str, *dtypes: DType) -> QuantParams | None:
    """Those of a node of `op_type`, Q or DQ, that has one scale."""
    params = QuantParams.of(node, dtypes or BYTES) if op(node) == op_type else None
    return params if params and params.per_tensor else None
