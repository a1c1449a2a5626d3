"""Small graphs that between them use every kernel family. Their sizes are ragged, so that masks matter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import PRECISIONS, DType
from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder, make_input


@dataclass(frozen=True, eq=False)
class Case:
    """`layers` gives the output for float inputs of these `shapes`."""

    name: str
    precision: str
    layers: Callable[..., ir.Value]
    shapes: Sequence[tuple[int, ...]]

    def feeds(self) -> dict[str, Array]:
        return {f"x{number}": _noise(shape, number) for number, shape in enumerate(self.shapes)}

    def model(self) -> ir.Model:
        b = Builder()
        inputs = [make_input(name, array.shape, ir.DataType.FLOAT) for name, array in self.feeds().items()]
        return b.model(inputs, {"y": self.layers(_Layers(b, PRECISIONS[self.precision]), *inputs)})


@dataclass(frozen=True)
class _Layers:
    b: Builder
    dtype: DType

    def activation(self, x: ir.Value, zero_point: int = 0) -> ir.Value:
        if self.dtype.bits > 8:
            return x
        grid = np.float32(1 / 32), np.array(0 if self.dtype.is_float else zero_point, self.dtype)
        return self.b("DequantizeLinear", self.b("QuantizeLinear", x, *grid), *grid)

    def weights(self, shape: tuple[int, ...], terms: int) -> ir.Value | Array:
        """A sum of so many `terms` keeps the variance of its input."""
        levels, scale = (_noise(shape, 7) * 32).clip(-127, 127).round(), np.float32(1 / 32 / math.sqrt(terms))
        return (
            self.b("DequantizeLinear", levels.astype(self.dtype), scale)
            if self.dtype.bits == 8
            else levels * scale
        )


def _noise(shape: tuple[int, ...], seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _convolution(make: _Layers, x: ir.Value) -> ir.Value:
    """Padding with a zero point, a bias, a residual and a ReLU."""
    b, x = make.b, make.activation(x, zero_point=-9)
    y = b("Conv", x, make.weights((64, 64, 3, 3), 576), _noise((64,), 1), pads=[1] * 4)
    return make.activation(b("Relu", b("Add", y, x)), zero_point=-128)


def _first_layer(make: _Layers, x: ir.Value) -> ir.Value:
    b, weights = make.b, make.weights((24, 3, 7, 7), 147)
    y = make.activation(b("Conv", make.activation(x), weights, strides=[2, 2], pads=[3] * 4))
    return make.activation(b("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))


def _chain(make: _Layers, x: ir.Value) -> ir.Value:
    """On Hopper, its two layers are one kernel."""
    b, x = make.b, make.activation(x)
    y = make.activation(b("Relu", b("Conv", x, make.weights((128, 32, 1, 1), 32))), zero_point=-128)
    return b("Conv", y, make.weights((24, 128, 1, 1), 128))


def _depthwise(make: _Layers, x: ir.Value) -> ir.Value:
    weights = make.weights((40, 1, 3, 3), 9)
    return make.activation(make.b("Conv", make.activation(x, 5), weights, group=40, pads=[1] * 4))


def _separable(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b("Conv", _depthwise(make, x), make.weights((24, 40, 1, 1), 40))


def _matmul(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b("Sigmoid", make.b("MatMul", make.activation(x), make.weights((1000, 136), 1000)))


def _attention(make: _Layers, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
    scores = make.b("MatMul", q, make.b("Transpose", k, perm=[0, 1, 3, 2]))
    return make.b("MatMul", make.b("Softmax", make.b("Mul", scores, 0.125)), v)


def _self_attention(make: _Layers, x: ir.Value) -> ir.Value:
    """Large enough for Hopper's TMA kernels, and with a causal mask."""
    b, x = make.b, make.activation(x)
    q, k, v = (b("MatMul", x, make.weights((256, 64), 256 * terms)) for terms in (8, 7, 1))
    scores = b(
        "Add",
        b("MatMul", q, b("Transpose", k, perm=[0, 2, 1])),
        np.triu(np.full((150, 150), -np.inf, np.float32), 1),
    )
    return b("MatMul", b("Softmax", scores), v)


def _normalization(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b("Softmax", make.b("LayerNormalization", make.b("Erf", x), _noise((200,), 1)))


def _reduction(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b("ReduceSumSquare", x, [1])


def _scatter(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b("ScatterElements", x, np.arange(300) % 7, make.b("Tanh", x), reduction="add")


def _top_k(make: _Layers, x: ir.Value) -> ir.Value:
    return make.b.several(2, "TopK", x, [10])[1]


def _suppression(make: _Layers, corners: ir.Value, scores: ir.Value) -> ir.Value:
    return make.b("NonMaxSuppression", corners, scores, [20], [0.3], [0.0])


def _recurrence(make: _Layers, x: ir.Value) -> ir.Value:
    """With so many units, the state passes between blocks."""
    w, r = make.weights((2, 400, 24), 24), make.weights((2, 400, 100), 100)
    return make.b("LSTM", x, w, r, hidden_size=100, direction="bidirectional")


CASES = (
    *(Case("convolution", each, _convolution, [(2, 64, 13, 15)]) for each in PRECISIONS),
    *(Case("first layer and pool", each, _first_layer, [(1, 3, 37, 41)]) for each in ("int8", "fp16")),
    *(Case("chained layers", each, _chain, [(2, 32, 13, 15)]) for each in ("int8", "fp16")),
    Case("depthwise convolution", "int8", _depthwise, [(2, 40, 9, 11)]),
    Case("separable convolution", "fp16", _separable, [(2, 40, 9, 11)]),
    *(Case("matrix product", each, _matmul, [(150, 1000)]) for each in ("int8", "fp8", "fp16", "bf16")),
    Case("attention", "fp16", _attention, [(1, 2, 70, 64), (1, 2, 90, 64), (1, 2, 90, 64)]),
    Case("self-attention", "fp16", _self_attention, [(19, 150, 256)]),
    Case("layer norm and softmax", "fp32", _normalization, [(9, 200)]),
    Case("long reduction", "fp32", _reduction, [(3, 40001)]),
    Case("atomic scatter", "fp32", _scatter, [(300,)]),
    *(Case("recurrent layer", each, _recurrence, [(3, 11, 24)]) for each in ("fp16", "fp32")),
    Case("top k", "fp32", _top_k, [(3, 500)]),
    Case("non-maximum suppression", "fp32", _suppression, [(1, 150, 4), (1, 2, 150)]),
)
