"""Fused quantized operators, as ONNX Runtime's quantizer writes them, restated in a few standard ones.

With constant scales, an operator becomes its float form between DequantizeLinear and QuantizeLinear. With
scales that are found at run time, it becomes MatMulInteger and float arithmetic. One that does not fit stays
as it is, and runs on the CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array
from tensorkiln.graph.build import Builder
from tensorkiln.graph.fused_attention import packed_attention
from tensorkiln.graph.fused_operators import embedding
from tensorkiln.graph.query import QDQ, attribute, constant, operand, rank, required
from tensorkiln.graph.restating import CONTRIB, UnfitError, need, restate
from tensorkiln.graph.stored_weights import WEIGHT_TYPE
from tensorkiln.graph.sweep import Replacement

_FLOAT = int(ir.DataType.FLOAT)


def expand_quantized(node: ir.Node, b: Builder) -> Replacement:
    return restate(node, b, QUANTIZED_OPERATORS) if node.domain in ("", CONTRIB) else None


def _params(node: ir.Node, scale_slot: int, zero_slot: int, like: ir.Value) -> tuple[Any, Any]:
    """A constant scale and zero point of one shape. A zero point that is left out has the type of `like`."""
    scale, zero = constant(operand(node, scale_slot)), constant(operand(node, zero_slot))
    if operand(node, zero_slot) is None and like.dtype is not None:
        zero = np.zeros((), like.dtype.numpy())
    if scale is None or zero is None or scale.dtype != np.float32 or max(scale.ndim, zero.ndim) > 1:
        raise UnfitError
    need(scale.size == zero.size or 1 in (scale.size, zero.size))
    scale, zero = np.broadcast_arrays(scale.squeeze(), zero.squeeze())
    return scale, zero


def _real(node: ir.Node, b: Builder, slot: int, axis: int | None = None) -> ir.Value:
    """An input that its scale and zero point follow. They may vary only along `axis`."""
    need(operand(node, slot))
    scale, zero = _params(node, slot + 1, slot + 2, required(node, slot))
    need(axis is not None or not scale.ndim)
    integers = required(node, slot)
    if slot == 0 and attribute(node, "channels_last"):
        need(count := rank(integers) or 0)
        integers = b("Transpose", integers, perm=[0, count - 1, *range(1, count - 1)])
    return b("DequantizeLinear", integers, scale, zero, axis=axis)


def _rounded(node: ir.Node, b: Builder, value: ir.Value, slot: int, like: int = 0) -> ir.Value:
    y = b("QuantizeLinear", value, *_params(node, slot, slot + 1, required(node, like)))
    last = attribute(node, "channels_last")
    return b("Transpose", y, perm=[0, *range(2, rank(node.inputs[0]) or 0), 1]) if last else y


def _plain(node: ir.Node, b: Builder, inputs: Sequence[Any], kind: str = "", **changes: Any) -> ir.Value:
    """The float operator, under the name of the fused one."""
    attributes = {**node.attributes, "channels_last": None, **changes}
    return b.node(kind or node.op_type.removeprefix("QLinear"), inputs, attributes, name=node.name).outputs[0]


def _bias(node: ir.Node, b: Builder, slot: int) -> ir.Value | None:
    """It counts in units of the sum: the data's scale times the weights'."""
    if (bias := operand(node, slot)) is None:
        return None
    return b("Mul", b("Cast", bias, to=_FLOAT), b("Mul", node.inputs[1], node.inputs[4]))


def _unary(node: ir.Node, b: Builder) -> ir.Value:
    return _rounded(node, b, _plain(node, b, [_real(node, b, 0)]), 3)


def _binary(node: ir.Node, b: Builder) -> ir.Value:
    axis = -1 if node.op_type == "QLinearMatMul" else None
    return _rounded(node, b, _plain(node, b, [_real(node, b, 0), _real(node, b, 3, axis)]), 6)


def _conv(node: ir.Node, b: Builder) -> ir.Value:
    return _rounded(node, b, _plain(node, b, [_real(node, b, 0), _real(node, b, 3, 0), _bias(node, b, 8)]), 6)


def _gemm(node: ir.Node, b: Builder) -> ir.Value:
    inputs = _real(node, b, 0), _real(node, b, 3, 1 - attribute(node, "transB", 0)), _bias(node, b, 6)
    y = _plain(node, b, inputs, "Gemm", beta=attribute(node, "alpha"))
    return y if operand(node, 7) is None else _rounded(node, b, y, 7)


def _concat(node: ir.Node, b: Builder) -> ir.Value:
    parts = [_real(node, b, slot) for slot in range(2, len(node.inputs), 3)]
    return _rounded(node, b, _plain(node, b, parts), 0, like=2)


def _where(node: ir.Node, b: Builder) -> ir.Value:
    return _rounded(
        node, b, _plain(node, b, [node.inputs[0], _real(node, b, 1), _real(node, b, 4)]), 7, like=1
    )


def _reduce_mean(node: ir.Node, b: Builder) -> ir.Value:
    return _rounded(node, b, _plain(node, b, [_real(node, b, 0), attribute(node, "axes")], axes=None), 3)


def _softmax(node: ir.Node, b: Builder) -> ir.Value:
    """Before opset 13, Softmax takes all the axes from `axis` on as one.

    ONNX Runtime's kernel multiplies by the whole part of 1 / scale, where a Q would divide by the scale.
    """
    x, old = _real(node, b, 0), attribute(node, "opset", 13) < 13
    rows = b("Flatten", x, axis=attribute(node, "axis", -1)) if old else x
    y = _plain(node, b, [rows], opset=None, axis=-1 if old else attribute(node, "axis"))
    scale, zero = _params(node, 3, 4, required(node, 0))
    need(np.all((scale > 0) & (scale <= 1)))
    y = b("Reshape", y, b("Shape", x), allowzero=1) if old else y
    return b("QuantizeLinear", y, np.float32(1) / np.floor(np.float32(1) / scale), zero)


def _q_or_dq(node: ir.Node, b: Builder) -> Replacement:
    """ONNX Runtime's own are ONNX's."""
    return b.node(node.op_type, node.inputs, node.attributes) if node.domain else None


def _fields(packed: Array, rows: int, bits: int, count: int) -> Array:
    """The first `count` numbers of each row, which lie from the low bits of each byte up."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed.reshape(rows, -1, 1) >> shifts & (2**bits - 1)).reshape(rows, -1)
    need(numbers.shape[1] >= count)
    return np.asarray(numbers[:, :count], DType.UINT8 if bits == 8 else DType.UINT4)


def _matmul_nbits(node: ir.Node, b: Builder) -> ir.Value:
    """Each column's weights lie in blocks along K. Without zero points, they count from the middle level."""
    depth, columns, block, bits = (attribute(node, key, 4) for key in ("K", "N", "block_size", "bits"))
    packed, scales, zeros, order = (constant(operand(node, slot)) for slot in range(1, 5))
    need(all(value is None or value.const_value is not None for value in node.inputs[1:5]))
    need(bits in (2, 4, 8) and min(depth, columns, block) > 0)
    need(order is None or np.array_equal(order, np.arange(depth) // block))
    blocks = -(-depth // block)
    if packed is None or scales is None or scales.size != columns * blocks:
        raise UnfitError
    need(
        all(each is None or (each.dtype == np.uint8 and not each.size % columns) for each in (packed, zeros))
    )
    levels = _fields(packed, columns, bits, depth)
    middle = np.full((columns, blocks), 2 ** (bits - 1), levels.dtype)
    tables = (
        scales.reshape(columns, blocks),
        middle if zeros is None else _fields(zeros, columns, bits, blocks),
    )
    weights = b("Transpose", b("DequantizeLinear", levels, *tables, axis=1, block_size=block), perm=[1, 0])
    product = b.node("MatMul", [node.inputs[0], weights], name=node.name)
    product.metadata_props[WEIGHT_TYPE] = f"uint{bits}"
    return product.outputs[0] if operand(node, 5) is None else b("Add", product.outputs[0], node.inputs[5])


def _gather_blocks(node: ir.Node, b: Builder) -> ir.Value:
    """Rows of a table in blocks. One of bytes is packed along its last axis, as MatMulNBits has it."""
    levels, scales, zeros = (constant(operand(node, slot)) for slot in (0, 2, 3))
    axis, block = attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128)
    if levels is None or scales is None or (zeros is None and operand(node, 3) is not None):
        raise UnfitError
    if levels.dtype == np.uint8:
        bits, (*lead, count) = attribute(node, "bits", 4), scales.shape
        need(bits in (2, 4, 8) and axis % levels.ndim == len(lead) and levels.size)
        rows = math.prod(lead)
        levels = _fields(levels, rows, bits, levels.shape[-1] * 8 // bits).reshape(*lead, -1)
        middle = np.full(scales.shape, 2 ** (bits - 1), levels.dtype)
        zeros = middle if zeros is None else _fields(zeros, rows, bits, count).reshape(scales.shape)
    table = b("DequantizeLinear", levels, scales, zeros, axis=axis, block_size=block)
    attributes = {"axis": attribute(node, "gather_axis", 0)}
    return b.node("Gather", [table, node.inputs[1]], attributes, name=node.name).outputs[0]


def _scaled_matmul(node: ir.Node, b: Builder, *inputs: ir.Value | None) -> ir.Value:
    """`inputs` are those of MatMulIntegerToFloat."""
    left, right, left_scale, right_scale, left_zero, right_zero, bias = inputs
    need(left_scale and left_scale.dtype == ir.DataType.FLOAT)
    sums = b.node("MatMulInteger", [left, right, left_zero, right_zero], name=node.name).outputs[0]
    y = b("Mul", b("Cast", sums, to=_FLOAT), b("Mul", left_scale, right_scale))
    return y if bias is None else b("Add", y, bias)


def _matmul_to_float(node: ir.Node, b: Builder) -> ir.Value:
    return _scaled_matmul(node, b, *(operand(node, slot) for slot in range(7)))


def _dynamic_matmul(node: ir.Node, b: Builder) -> ir.Value:
    x, weights, weight_scale, weight_zero, bias = (operand(node, slot) for slot in range(5))
    levels, scale, zero = b.node("DynamicQuantizeLinear", [x], outputs=3).outputs
    return _scaled_matmul(node, b, levels, weights, scale, weight_scale, zero, weight_zero, bias)


def _attention(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    """Self-attention with no cache. The mask is a length for each sequence, or a flag for each key."""
    x, weights, bias, scale, weight_scale, mask, zero, weight_zero, past = (
        operand(node, n) for n in range(9)
    )
    need(past is None)
    packed = _scaled_matmul(node, b, x, weights, scale, weight_scale, zero, weight_zero, bias)
    return packed_attention(node, b, packed, mask)


def _embedding(node: ir.Node, b: Builder) -> Sequence[ir.Value]:
    def table(slot: int, rows: ir.Value | None) -> ir.Value:
        levels = required(node, slot) if rows is None else b("Gather", node.inputs[slot], rows)
        return b("DequantizeLinear", levels, *_params(node, slot + 6, slot + 11, required(node, slot)))

    return embedding(node, b, table)


QUANTIZED_OPERATORS: dict[str, Callable[[ir.Node, Builder], Replacement]] = {
    **dict.fromkeys(QDQ, _q_or_dq),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearMatMul"), _binary),
    **dict.fromkeys(
        ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool"), _unary
    ),
    "QLinearConv": _conv,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QLinearReduceMean": _reduce_mean,
    "QLinearSoftmax": _softmax,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulNBits": _matmul_nbits,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
}
