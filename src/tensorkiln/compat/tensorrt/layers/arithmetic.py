"""Layers that compute new values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.compat.tensorrt import enums
from tensorkiln.compat.tensorrt.enums import DataType, MatrixOperation, ScaleMode, WeightsRole
from tensorkiln.compat.tensorrt.layers.base import Defaulted, ILayer, Sizes, Writer
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array
from tensorkiln.graph import query, recipes

# The operator of each activation, and its names for alpha and beta with their defaults.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "RELU": ("Relu", {}),
    "SIGMOID": ("Sigmoid", {}),
    "TANH": ("Tanh", {}),
    "SOFTSIGN": ("Softsign", {}),
    "LEAKY_RELU": ("LeakyRelu", {"alpha": 0.01}),
    "ELU": ("Elu", {"alpha": 1.0}),
    "THRESHOLDED_RELU": ("ThresholdedRelu", {"alpha": 1.0}),
    "SELU": ("Selu", {"alpha": 1.6732632, "gamma": 1.050701}),
    "HARD_SIGMOID": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
}
_BINARY = {"SUM": "Add", "PROD": "Mul", "FLOOR_DIV": "Div"}
_UNARY = {"RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}


class IActivationLayer(ILayer):
    _operation: enums.ActivationType
    alpha: Any = Defaulted(lambda layer: layer._usual()[0])
    beta: Any = Defaulted(lambda layer: layer._usual()[1])

    def _usual(self) -> Sequence[float]:
        kind = self._operation.name
        if kind in _ACTIVATIONS:
            return [*_ACTIVATIONS[kind][1].values(), 0.0, 0.0]
        return (-math.inf, math.inf) if kind == "CLIP" else (1.0, 1.0)

    def _emit(self, b: Writer, x: ir.Value, *_: Any) -> ir.Value:
        kind = self._operation.name
        if kind in _ACTIVATIONS:
            op, names = _ACTIVATIONS[kind]
            return b(op, x, **dict(zip(names, (float(self.alpha), float(self.beta)), strict=False)))
        if kind == "CLIP":
            return b(
                "Clip", x, *(None if math.isinf(end) else b.number(end, x) for end in (self.alpha, self.beta))
            )
        if kind.startswith("GELU"):
            return b("Gelu", x, approximate="tanh" if kind == "GELU_TANH" else "none")

        def times(value: ir.Value, factor: float) -> ir.Value:
            return value if factor == 1 else b("Mul", value, b.number(factor, x))

        return times(b("Softplus" if kind == "SOFTPLUS" else "Tanh", times(x, self.beta)), self.alpha)


class IElementWiseLayer(ILayer):
    op: enums.ElementWiseOperation

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        x, y = b.alike(*inputs)
        if self.op is enums.ElementWiseOperation.FLOOR_DIV:
            if x.dtype is not None and x.dtype.is_floating_point():
                return b("Floor", b("Div", x, y))
            x = b("Sub", x, b("Mod", x, y))
        return b(_BINARY.get(self.op.name, self.op.name.capitalize()), x, y)


class IUnaryLayer(ILayer):
    op: enums.UnaryOperation

    def _emit(self, b: Writer, x: ir.Value, *_: Any) -> ir.Value:
        return b(_UNARY.get(self.op.name, self.op.name.capitalize()), x)


class IScaleLayer(ILayer):
    """(x × scale + shift) ^ power."""

    mode: ScaleMode
    shift: Array
    scale: Array
    power: Array
    channel_axis: Any = Defaulted(ILayer._channel_axis)

    def _emit(self, b: Writer, x: ir.Value, *_: Any) -> ir.Value:
        rank = len(b.shape(x))
        given = vars(self)["channel_axis"]
        axis = b.channel_axis(x) if given is None else b.axis(given) % rank
        shape: Sequence[int] = ()
        if self.mode is ScaleMode.CHANNEL:
            shape = (b.size(x, axis), *[1] * (rank - axis - 1))
        elif self.mode is ScaleMode.ELEMENTWISE:
            shape = [b.size(x, later) for later in range(axis, rank)]
        if self.scale.size:
            x = b("Mul", x, b.weight(WeightsRole.SCALE, self.scale, shape, x))
        if self.shift.size:
            x = b("Add", x, b.weight(WeightsRole.SHIFT, self.shift, shape, x))
        if (self.power != 1).any():
            x = b("Pow", x, b.weight(WeightsRole.ANY, self.power, shape, x))
        return x


class IParametricReLULayer(ILayer):
    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        return b("PRelu", *b.alike(*inputs))


class ISelectLayer(ILayer):
    def _emit(self, b: Writer, condition: ir.Value, *choices: Any) -> ir.Value:
        return b("Where", condition, *b.alike(*choices))


class IFullyConnectedLayer(ILayer):
    """Flattens the last three dimensions, and gives (outputs, 1, 1) in their place."""

    _KIND = "Fully Connected"

    num_output_channels: int
    kernel: Array
    bias: Array

    def _emit(self, b: Writer, x: ir.Value, kernel: Any = None, *_: Any) -> ir.Value:
        outer, count = len(b.shape(x)) - 3, self.num_output_channels
        if outer < 1:
            raise b.wrong("the input needs three dimensions beside the batch.")
        inner = math.prod(b.size(x, axis) for axis in range(outer, outer + 3))
        if kernel is None:
            kernel = b.weight(WeightsRole.KERNEL, self.kernel, (count, inner), x)
        bias = b.weight(WeightsRole.BIAS, self.bias, (count,), x) if self.bias.size else None
        rows = b("Reshape", x, [*[0] * outer, inner])
        if outer == 1:
            y = b("Gemm", rows, kernel, bias, transB=1)
        else:
            y = b("MatMul", rows, b("Transpose", kernel))
            y = y if bias is None else b("Add", y, bias)
        return b("Unsqueeze", y, [outer + 1, outer + 2])


class IMatrixMultiplyLayer(ILayer):
    _KIND = "Matrix Multiply"

    op0: MatrixOperation
    op1: MatrixOperation

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        operands, added = [], []
        for x, op, axis in zip(inputs, (self.op0, self.op1), (-2, -1), strict=True):
            rank = len(b.shape(x))
            if op is MatrixOperation.VECTOR:
                x = b("Unsqueeze", x, [axis])
                added.append(axis)
            elif op is MatrixOperation.TRANSPOSE:
                x = b("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
            operands.append(x)
        y = b("MatMul", *b.alike(*operands))
        return b("Squeeze", y, added) if added else y


class IEinsumLayer(ILayer):
    equation: str

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        b.explicit_only("einsum")
        return b("Einsum", *inputs, equation=self.equation)


class IReduceLayer(ILayer):
    op: enums.ReduceOperation
    axes: int
    keep_dims: bool

    def _emit(self, b: Writer, x: ir.Value, *_: Any) -> ir.Value:
        if self.op is enums.ReduceOperation.NONE:
            raise b.wrong("the operation NONE reduces nothing.")
        op = "Mean" if self.op is enums.ReduceOperation.AVG else self.op.name.capitalize()
        return b(f"Reduce{op}", x, b.axes(x, self.axes), keepdims=int(self.keep_dims))


class ICumulativeLayer(ILayer):
    op: enums.CumulativeOperation
    exclusive: bool
    reverse: bool

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        return b("CumSum", *inputs, exclusive=int(self.exclusive), reverse=int(self.reverse))


class ISoftMaxLayer(ILayer):
    _KIND = "Softmax"

    axes: Any = Defaulted(lambda layer: 1 << layer._channel_axis())

    def _emit(self, b: Writer, x: ir.Value, *_: Any) -> ir.Value:
        given = vars(self)["axes"]
        return b("Softmax", x, axis=b.channel_axis(x) if given is None else b.axes(x, given, one=True)[0])


class IRaggedSoftMaxLayer(ILayer):
    """A softmax over the start of each row, whose length the second input gives. The rest is 0."""

    _KIND = "Ragged Softmax"

    def _emit(self, b: Writer, x: ir.Value, bounds: Any = None, *_: Any) -> ir.Value:
        if len(b.shape(bounds)) != len(b.shape(x)) or b.shape(bounds)[-1] != 1:
            raise b.wrong("the bounds need the input's rank, and one number for each row.")
        places = b("Range", 0, b("Gather", b("Shape", x), -1), 1)
        inside = b("Less", places, b.indices(bounds))
        scores = b("Softmax", b("Where", inside, x, b.number(-math.inf, x)), axis=-1)
        return b("Where", inside, scores, b.number(0, x))


class ITopKLayer(ILayer):
    _OUTPUTS = 2
    _SHAPE_SLOTS = (1,)

    op: enums.TopKOperation
    k: int
    axes: int
    indices_type: DataType = DataType.INT32

    def _emit(self, b: Writer, x: ir.Value, k: Any = None, *_: Any) -> Sequence[ir.Value]:
        count = [self.k] if k is None else b("Reshape", b.indices(k), [1])
        how = {"axis": b.axes(x, self.axes, one=True)[0], "largest": int(self.op is enums.TopKOperation.MAX)}
        values, indices = b.several(2, "TopK", x, count, **how)
        return values, b.cast(indices, b.index_type(self.indices_type))


class INormalizationLayer(ILayer):
    axes: int
    epsilon: float = 1e-5
    num_groups: int = 1
    compute_precision: DataType = DataType.FLOAT
    is_v2: bool = False

    def _emit(self, b: Writer, *inputs: Any) -> ir.Value:
        x, scale, bias = b.alike(*inputs)
        axes, rank, epsilon = b.axes(x, self.axes), len(b.shape(x)), float(self.epsilon)
        if self.num_groups == 1:
            if axes == list(range(axes[0], rank)) and set(b.shape(scale)[: axes[0]]) <= {1}:
                tail = [b.size(x, axis) for axis in axes]
                scale, bias = (b("Reshape", b("Expand", each, tail), tail) for each in (scale, bias))
                return b("LayerNormalization", x, scale, bias, axis=axes[0], epsilon=epsilon)
            return b("Add", b("Mul", recipes.standardize(b, x, axes, b.number(epsilon, x)), scale), bias)
        grouped = recipes.standardize(b, b("Reshape", x, [0, self.num_groups, -1]), [2], b.number(epsilon, x))
        if b.shape(scale)[1] == self.num_groups:  # one scale for each group, and not for each channel
            scale, bias = (b("Reshape", each, [1, -1, 1]) for each in (scale, bias))
            return b("Reshape", b("Add", b("Mul", grouped, scale), bias), b("Shape", x))
        return b("Add", b("Mul", b("Reshape", grouped, b("Shape", x)), scale), bias)


class _Quantization(ILayer):
    to_type: DataType
    axis: int = -1
    block_shape: Sizes = ()

    def _convert(
        self, b: Writer, op: str, x: ir.Value, scale: ir.Value, zero_point: ir.Value | None, dtype: DType
    ) -> ir.Value:
        b.explicit_only("quantization by layers")
        if self.block_shape:
            raise b.wrong(
                "quantization in blocks is not supported.", "Use one scale, or one for each channel."
            )
        scales, zeros = query.constant(scale), query.constant(zero_point)
        if scales is None or (zero_point is not None and (zeros is None or zeros.any())):
            raise b.wrong("the scale must be a constant, and the zero point absent or 0.")
        scales = scales.reshape(-1 if scales.size > 1 else ())
        return b(op, x, scales, np.zeros(scales.shape, dtype), axis=self.axis if scales.ndim else None)


class IQuantizeLayer(_Quantization):
    def _emit(self, b: Writer, x: ir.Value, scale: Any = None, zero_point: Any = None, *_: Any) -> ir.Value:
        levels = {DataType.INT8: DType.INT8, DataType.FP8: DType.FLOAT8}
        if self.to_type not in levels:
            raise b.wrong(f"quantization to {self.to_type} is not supported.", "Use INT8 or FP8.")
        return self._convert(b, "QuantizeLinear", x, scale, zero_point, levels[self.to_type])


class IDequantizeLayer(_Quantization):
    def _emit(self, b: Writer, x: ir.Value, scale: Any = None, zero_point: Any = None, *_: Any) -> ir.Value:
        dtype = DType.FLOAT8 if x.dtype == ir.DataType.FLOAT8E4M3FN else DType.INT8
        return self._convert(b, "DequantizeLinear", x, scale, zero_point, dtype)
