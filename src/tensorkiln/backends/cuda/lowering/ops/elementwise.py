"""Operators that work element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    cast,
    clip,
    dequantize,
    flip,
    gelu,
    literal,
    quantize,
    select,
    widen,
)
from tensorkiln.backends.cuda.ir.scalar import node as scalar_node
from tensorkiln.backends.cuda.ir.storage import constant
from tensorkiln.backends.cuda.lowering.broadcast import along, combine
from tensorkiln.backends.cuda.lowering.node import Node, kernel_type, lowers
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read, replaced
from tensorkiln.backends.cuda.lowering.weights import decompressed
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.precision import EXACT_DIVISION
from tensorkiln.graph.quant_params import EIGHT_BITS, WORDS, QuantParams
from tensorkiln.graph.query import required
from tensorkiln.graph.stored_weights import is_compressed_weight

_PLAIN = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Mish Sigmoid Sin Sinh"
_UNARY = {op: op.lower() for op in f"{_PLAIN} Softplus Sqrt Tan Tanh".split()} | {"Round": "rint"}
_FOLDED = {
    **{op: op.lower() for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Xor")},
    **{f"Bitwise{op}": op.lower() for op in ("And", "Or", "Xor")},
    "Sum": "add",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}


def _if_positive(x: Scalar, chosen: Scalar | float, other: Scalar | float) -> Scalar:
    return select(apply("gt", x, 0), chosen, other)


def _leaky(x: Scalar, slope: float) -> Scalar:
    return apply("max", x, x * slope) if 0 < slope < 1 else _if_positive(x, x, x * slope)


def _gelu(x: Scalar, node: Node) -> Scalar:
    if node.get("approximate", "none") == "tanh":
        return x * apply("sigmoid", x * (x * x * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi)))
    return gelu(x)


def _shrink(x: Scalar, node: Node) -> Scalar:
    limit, bias, y = node.get("lambd", 0.5), node.get("bias", 0.0), cast(x, DType.FLOAT32)
    return cast(select(apply("lt", y, -limit), y + bias, select(apply("gt", y, limit), y - bias, 0)), x.dtype)


def _is_infinite(x: Scalar, node: Node) -> Scalar:
    up = apply("eq", x, math.inf if node.get("detect_positive", 1) else math.nan)
    return apply("or", up, apply("eq", x, -math.inf if node.get("detect_negative", 1) else math.nan))


_FORMULAS: dict[str, Callable[[Scalar, Node], Scalar]] = {
    "Identity": lambda x, _: x,
    "Abs": lambda x, _: apply("abs", x),
    "Neg": lambda x, _: -x,
    "Reciprocal": lambda x, _: 1.0 / x,
    "Relu": lambda x, _: apply("max", x, 0),
    "LeakyRelu": lambda x, node: _leaky(x, node.get("alpha", 0.01)),
    "HardSigmoid": lambda x, node: clip(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1),
    "HardSwish": lambda x, _: x * clip(x * (1 / 6) + 0.5, 0, 1),
    "Swish": lambda x, node: x * apply("sigmoid", x * node.get("alpha", 1.0)),
    "Softsign": lambda x, _: x / (apply("abs", x) + 1),
    "Elu": lambda x, node: _if_positive(x, x, apply("expm1", x) * node.get("alpha", 1.0)),
    "Celu": lambda x, node: _if_positive(
        x, x, apply("expm1", x / node.get("alpha", 1.0)) * node.get("alpha", 1.0)
    ),
    "Selu": lambda x, node: (
        _if_positive(x, x, apply("expm1", x) * node.get("alpha", 1.6732632423543772))
        * node.get("gamma", 1.0507009873554805)
    ),
    "ThresholdedRelu": lambda x, node: select(apply("gt", x, node.get("alpha", 1.0)), x, 0),
    "Sign": lambda x, _: _if_positive(x, literal(1, x.dtype), select(apply("lt", x, 0), -1, x)),
    "Not": lambda x, _: apply("xor", x, True),
    "BitwiseNot": lambda x, _: apply("xor", x, -1),
    "IsNaN": lambda x, _: apply("xor", apply("eq", x, x), True),
    "IsInf": _is_infinite,
    "Gelu": _gelu,
    "Shrink": _shrink,
}


@lowers(*_UNARY)
def unary(node: Node) -> Tensor:
    y = node.floats(0).map(lambda x: apply(_UNARY[node.op], x))
    # The table of a rotary embedding reads no tensor, but is too dear to compute again for each head.
    return node.builder.keep(y) if node.op in ("Sin", "Cos") and not y.sources else y


@lowers(*_FORMULAS)
def formula(node: Node) -> Tensor:
    return node[0].map(lambda x: _FORMULAS[node.op](x, node))


def _modulo(node: Node, x: Scalar, y: Scalar) -> Scalar:
    rest = apply("rem", x, y)
    if node.get("fmod", 0):
        return rest
    opposed = apply("xor", apply("lt", rest, 0), apply("lt", y, 0))
    return select(apply("and", apply("ne", rest, 0), opposed), rest + y, rest)


def _shift(node: Node, x: Scalar, by: Scalar) -> Scalar:
    """A shift by a negative number, or by all the bits or more, leaves only the sign's bits, if any."""
    op, last = "shl" if node.get("direction") == "LEFT" else "shr", x.dtype.bits - 1
    beyond = apply("shr", x, last) if op == "shr" and x.dtype.startswith("int") else 0
    return select(apply("and", apply("ge", by, 0), apply("le", by, last)), apply(op, x, by), beyond)


def _power(node: Node, x: Scalar, y: Scalar) -> Scalar:
    if y.number in (1, 2, 3, 4):
        return functools.reduce(Scalar.__mul__, [x] * int(y.number))
    if not x.dtype.is_float:
        power = apply("pow", cast(x, DType.FLOAT64), cast(y, DType.FLOAT64))
        nearest = apply("rint", power)  # a whole result may come out one rounding too small
        return cast(
            select(apply("le", apply("abs", power - nearest), apply("abs", power) * 2**-50), nearest, power),
            x.dtype,
        )
    return apply("sqrt", x) if y.number == 0.5 else apply("pow", x, cast(y, x.dtype))


def _fold(node: Node, *xs: Scalar) -> Scalar:
    return functools.reduce(functools.partial(apply, _FOLDED[node.op]), xs)


_BROADCASTING: dict[str, Callable[..., Scalar]] = {
    **dict.fromkeys(_FOLDED, _fold),
    "Mean": lambda _, *xs: sum(xs[1:], xs[0]) / len(xs),
    "Mod": _modulo,
    "BitShift": _shift,
    "Pow": _power,
    "PRelu": lambda _, x, slope: _if_positive(x, x, x * slope),
    "Where": lambda _, *xs: select(*xs),
}


@lowers(*_BROADCASTING)
def broadcasting(node: Node) -> Tensor:
    return combine(node, functools.partial(_BROADCASTING[node.op], node), *node.all())


@lowers("Clip")
def clip_between(node: Node) -> Tensor:
    x = node[0]
    for slot, op in ((1, "max"), (2, "min")):
        if (limit := node.optional(slot)) is not None:
            x = combine(node, functools.partial(apply, op), x, limit.reshape([]))
    return x


@lowers("Cast", "CastLike")
def convert(node: Node) -> Tensor:
    dtype = kernel_type(node.source.outputs[0].dtype)
    x = node[0]
    if DType.FLOAT8 in (x.dtype, dtype):  # it converts only to and from FP32
        x = x.map(lambda value: cast(value, DType.FLOAT32))
        x = x.map(_nan_past_fp8) if dtype == DType.FLOAT8 and not node.get("saturate", 1) else x
    return x.map(lambda value: widen(cast(value, dtype)))


@lowers("BitCast")
def reinterpret(node: Node) -> Tensor:
    old, new = kernel_type(required(node.source, 0).dtype), kernel_type(node.source.outputs[0].dtype)
    if DType.BOOL in (old, new):
        return node[0].map(lambda x: cast(x, new))
    return node[0].map(lambda x: widen(scalar_node("bits", new, cast(x, old))))


@lowers("BatchNormalization")
def batch_normalization(node: Node) -> Tensor:
    if node.get("training_mode", 0):
        raise UnsupportedError("it is in training mode")
    x, epsilon = node[0], node.get("epsilon", 1e-5)
    scale, bias, mean, variance = (along(node[slot], 1, x.rank) for slot in range(1, 5))
    factor = combine(node, lambda s, v: s * apply("rsqrt", v + epsilon), scale, variance)
    return combine(node, lambda x, m, f, b: (x - m) * f + b, x, mean, factor, bias)


def _params(node: Node) -> QuantParams | None:
    """Those of a Q or DQ node that has one constant scale, for the form in which kernels hold 8 bits."""
    params = QuantParams.of(node.source, EIGHT_BITS)
    return params.signed if params and params.per_tensor and 1e-30 < params.scale < 1e30 else None


def _parameters(node: Node) -> list[Tensor]:
    """The input of a Q or DQ node, and its scales and zero points so that they broadcast against it."""
    x, axis, block = node[0], node.axis(node[0].rank, 1), node.get("block_size", 0)

    def spread(table: Tensor) -> Tensor:
        if table.size == 1 or not block:
            return table.reshape([]) if table.size == 1 else along(table, axis, x.rank)
        shape = replaced(table.shape, axis, x.shape[axis])
        return table.view(shape, lambda index: replaced(index, axis, index[axis] // block))

    return [x, spread(node[1]), spread(node.optional(2) or node[1].map(lambda _: literal(0)))]


def _divided(node: Node, dtype: DType) -> Tensor:
    """The levels of a Q node, before they saturate. Those of FP8 are not yet rounded."""

    def level(x: Scalar, scale: Scalar, zero: Scalar) -> Scalar:
        ratio = cast(x, DType.FLOAT32) / scale
        if dtype.is_float:
            return ratio if node.get("saturate", 1) else _nan_past_fp8(ratio)
        return apply("rint", ratio) + cast(zero, DType.FLOAT32)

    return combine(node, level, *_parameters(node))


def _nan_past_fp8(x: Scalar) -> Scalar:
    """What ONNX asks for where FP8 must not saturate. Up to 464, a number rounds to the largest, 448."""
    return select(apply("gt", apply("abs", x), 464), math.nan, x)


@lowers("QuantizeLinear")
def quantize_linear(node: Node) -> Tensor:
    dtype = kernel_type(node.source.outputs[0].dtype)
    if dtype not in (*EIGHT_BITS, *WORDS):
        raise UnsupportedError(f"no GPU kernel quantizes to {dtype}")
    if dtype in WORDS:
        return node.builder.cheap(
            _divided(node, dtype).map(lambda value: cast(clip(value, *dtype.range), dtype))
        )
    x = node[0].map(lambda value: cast(value, DType.FLOAT32))
    params = _params(node)
    if params is None or (EXACT_DIVISION in node.source.metadata_props and params != x.params):
        x, params = _divided(node, dtype), QuantParams(dtype, (1.0,), (0,)).signed
    integers = x.map(lambda value: quantize(value, params))
    if any(stored.role != "input" for stored in integers.sources):
        integers = node.builder.cheap(integers)  # an input waits for the layout that its reader wants
    return integers.map(flip) if dtype == DType.UINT8 else integers


@lowers("DequantizeLinear")
def dequantize_linear(node: Node) -> Tensor:
    if is_compressed_weight(node.source):
        return read(constant(decompressed(node.source)))
    x = node[0]
    if (params := _params(node)) is None:
        return combine(
            node, lambda q, s, z: (cast(q, DType.FLOAT32) - cast(z, DType.FLOAT32)) * s, *_parameters(node)
        )
    return x.map(lambda q: dequantize(flip(q) if q.dtype == DType.UINT8 else q, params))
