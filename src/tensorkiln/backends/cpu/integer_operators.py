"""Makes the sums of a model's own integer operators exact: uint8 × int8 can saturate on x86 without VNNI."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu.builder import CpuBuilder
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.edit import make_constant
from tensorkiln.graph.query import constant, operand, required
from tensorkiln.graph.restating import CONTRIB

# The slots of the weights and their zero point, for each operator whose first input is its data.
_SLOTS = {
    "MatMulInteger": [(1, 3)],
    "ConvInteger": [(1, 3)],
    "QLinearConv": [(3, 5)],
    "QLinearMatMul": [(3, 5)],
    "QGemm": [(3, 5)],
    "MatMulIntegerToFloat": [(1, 5)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "QAttention": [(1, 7)],
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
}


def multiplies_integers(node: ir.Node) -> bool:
    return node.op_type in _SLOTS and node.domain in ("", CONTRIB)


def unsign_weights(b: CpuBuilder, node: ir.Node) -> None:
    """Adds 128 to int8 weights and their zero point, unless the plan is for a processor that is exact."""
    if b.signed or _is_signed(node, 0, 2):
        return
    for weight_slot, zero_slot in _SLOTS[node.op_type]:
        if _is_signed(node, weight_slot, zero_slot):
            b.anchor, zero = node, operand(node, zero_slot)
            node.resize_inputs(max(len(node.inputs), zero_slot + 1))
            node.replace_input_with(weight_slot, _unsigned(b, required(node, weight_slot)))
            node.replace_input_with(zero_slot, _unsigned(b, zero) if zero else make_constant(np.uint8(128)))


def _is_signed(node: ir.Node, *slots: int) -> bool:
    """Of a tensor and its zero point, a model as it was exported may state the type of only one."""
    return any(value.dtype == ir.DataType.INT8 for slot in slots if (value := operand(node, slot)))


def _unsigned(b: CpuBuilder, value: ir.Value) -> ir.Value:
    if (array := constant(value)) is not None and array.ndim < 2:
        return make_constant(np.asarray(array.view(np.uint8) ^ np.uint8(128)))
    if array is not None:
        return b.weight(b.store.add(array).then("toggle_sign"), array.shape, DType.UINT8)
    return b("Cast", b("Add", b("Cast", value, to=ir.DataType.INT32), np.int32(128)), to=ir.DataType.UINT8)
