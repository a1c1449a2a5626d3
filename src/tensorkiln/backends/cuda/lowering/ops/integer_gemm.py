"""Dynamic quantization: DynamicQuantizeLinear, and MatMulInteger and ConvInteger with exact int32 sums."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    apply,
    cast,
    clip,
    flip,
    literal,
    position,
    quantize,
    select,
)
from tensorkiln.backends.cuda.ir.storage import Recipe
from tensorkiln.backends.cuda.lowering.broadcast import along, combine
from tensorkiln.backends.cuda.lowering.implicit_gemm import convolve_integers
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.ops.conv_matmul import batched
from tensorkiln.backends.cuda.lowering.ops.reductions import reduce
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.backends.cuda.lowering.weights import Weights
from tensorkiln.backends.cuda.lowering.window import pointwise, slides_of
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.graph.query import constant, operand

_UINT8 = QuantParams(DType.UINT8, (1.0,), (0,)).as_type(DType.INT8)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Tensor]:
    """As in ONNX Runtime, a tensor of zeros gets a scale of 1."""
    x = node.builder.cheap(node.floats(0))
    low, high = _extreme(node, "min", x), _extreme(node, "max", x)
    scale = node.builder.keep(
        combine(node, lambda low, high: select(apply("eq", low, high), 1.0, (high - low) / 255), low, high)
    )
    zero = node.builder.keep(combine(node, lambda low, s: apply("rint", clip(-low / s, 0, 255)), low, scale))
    integers = combine(node, lambda x, s, z: flip(quantize(apply("rint", x / s) + z, _UINT8)), x, scale, zero)
    return [integers, scale.reshape([]), zero.reshape([]).map(lambda z: cast(z, DType.UINT8))]


def _extreme(node: Node, op: str, x: Tensor) -> Tensor:
    """Of all the elements and 0. The first pass leaves one for each row, so that it fills the GPU."""
    rows = sorted({0, max(x.rank - 2, 0)}) if x.rank else []
    for axes in filter(None, ([axis for axis in range(x.rank) if axis not in rows], rows)):
        x = reduce(node, op, x, axes)
    return x.map(lambda value: apply(op, value, 0))


def _signed(node: Node, slot: int) -> tuple[Tensor, Tensor]:
    """An operand and its zero point, both moved to int8."""
    x = node[slot]
    zero = node.optional(slot + 2) or Tensor((), lambda _: literal(0, x.dtype))
    return (x.map(flip), zero.map(flip)) if x.dtype == DType.UINT8 else (x, zero)


def _weights(node: Node, *, transposed: bool) -> Weights | None:
    """With the output channels first. None unless they and their zero points are constant."""
    given = operand(node.source, 3)
    array, zero = constant(node.source.inputs[1]), np.zeros(1) if given is None else constant(given)
    if array is None or zero is None or not array.size:
        return None
    recipe, unsigned = Recipe(array), array.dtype == np.uint8
    recipe = recipe.then("toggle_sign") if unsigned else recipe
    recipe = recipe.then("transpose", 1, 0) if transposed else recipe
    zeros = np.broadcast_to(zero.reshape(-1).astype(np.int32) - 128 * unsigned, recipe.array.shape[:1])
    return Weights(recipe, None, zeros if zeros.any() else None)


@lowers("ConvInteger")
def conv_integer(node: Node) -> Tensor:
    x, zero = _signed(node, 0)
    if (weights := _weights(node, transposed=False)) is None:
        raise UnsupportedError("its weights are not constant")
    slides = slides_of(node, x.shape[2:], weights.shape[2:])
    return convolve_integers(node, x, zero.reshape([]).element, weights, slides, node.get("group", 1))


@lowers("MatMulInteger")
def matmul_integer(node: Node) -> Tensor:
    a, zero = _signed(node, 0)
    rows = a if a.rank > 1 else a.reshape([1, a.size])
    if node[1].rank == 2 and zero.size == 1 and (weights := _weights(node, transposed=True)):
        slides = pointwise(rows.shape[1:-1])
        one_tap = weights.then("reshape", *weights.shape, *[1] * len(slides))
        y = convolve_integers(node, rows.move_axis(-1, 1), zero.reshape([]).element, one_tap, slides)
        y = y.move_axis(1, -1)
    else:
        y = _of_two_activations(node, rows, along(zero, 0, 2))
    return y.reshape([*y.shape[:-2], *y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (node[1].rank > 1)])


@lowers("QLinearMatMul")
def quantized_matmul(node: Node) -> Tensor:
    """Cleaning has expanded those whose scales are constant."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.all()
    sums = node.call("MatMulInteger", a, b, a_zero, b_zero)

    def requantized(total: Scalar, first: Scalar, second: Scalar, last: Scalar, shift: Scalar) -> Scalar:
        level = apply("rint", cast(total, DType.FLOAT32) * (first * second / last))
        return cast(clip(level + cast(shift, DType.FLOAT32), *shift.dtype.range), shift.dtype)

    a_scale, scale, zero = (
        each.reshape([]) if each.size == 1 else along(each, 0, 2) for each in (a_scale, scale, zero)
    )
    return combine(
        node, requantized, sums, a_scale, b_scale.reshape([]) if b_scale.size == 1 else b_scale, scale, zero
    )


def _of_two_activations(node: Node, a: Tensor, a_zero: Tensor) -> Tensor:
    """Σ(a − za)(b − zb) = Σab − za·Σb − zb·(Σa − K·za) (Jacob et al., 2018, equation 7)."""
    b, b_zero = _signed(node, 1)
    a, b = node.builder.cheap(a), node.builder.cheap(b if b.rank > 1 else b.reshape([b.size, 1]))
    rows, columns = reduce(node, "add", _wide(a), [a.rank - 1]), reduce(node, "add", _wide(b), [b.rank - 2])

    def centred(sums: Scalar, row: Scalar, column: Scalar, za: Scalar, zb: Scalar) -> Scalar:
        return sums - za * column - zb * (row - position(a.shape[-1]) * za)

    return combine(node, centred, batched(node, a, b), rows, columns, _wide(a_zero), _wide(b_zero))


def _wide(x: Tensor) -> Tensor:
    return x.map(lambda value: cast(value, DType.INT32))
