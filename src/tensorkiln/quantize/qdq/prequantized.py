"""Models that bring their own quantization keep their scales, restated as the portable graph states them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import ENCODED, NIBBLES, DType
from tensorkiln.engine.weights import Array, by_element
from tensorkiln.graph import tidy
from tensorkiln.graph.edit import make_constant, set_constant_input
from tensorkiln.graph.precision import EXACT_DIVISION, REASON, PrecisionPlan, keep_fp32, plan_precision
from tensorkiln.graph.quant_params import BYTES, EIGHT_BITS, WORDS, QuantParams
from tensorkiln.graph.quantized_operators import QUANTIZED_OPERATORS
from tensorkiln.graph.query import (
    ELEMENTWISE,
    INTEGER_GEMMS,
    QDQ,
    WEIGHTED,
    attribute,
    constant,
    has_constant_parameters,
    is_weight,
    name,
    op,
    operand,
    operands,
    producer,
    required,
    upstream,
    weight_axis,
)
from tensorkiln.graph.stored_weights import WEIGHT_TYPE, blocks_of, levels_type, weight_type
from tensorkiln.graph.tensorrt_qdq import is_tensorrt_qdq
from tensorkiln.quantize.qdq.emit import set_integer_weights

_MARKS = {*QUANTIZED_OPERATORS, *INTEGER_GEMMS, "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}


def is_quantized(model: ir.Model) -> bool:
    return any(node.op_type in _MARKS or is_tensorrt_qdq(node) for node in model.graph.all_nodes())


def own_precision(model: ir.Model) -> str:
    """Of a clean, quantized model: "fp8" or "int8", or "fp16" if its formats only make weights smaller."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _MARKS]
    in_fp8 = [node for node in nodes if op(node) in QDQ and levels_type(node) == DType.FLOAT8]
    if not all(is_weight(node.outputs[0]) for node in in_fp8):
        return "fp8"

    def has_integers(node: ir.Node) -> bool:
        if op(node) not in QDQ:
            return node.op_type not in ("MatMulNBits", "GatherBlockQuantized")
        compressed = attribute(node, "block_size") and is_weight(node.outputs[0])
        return levels_type(node) in (*BYTES, *WORDS, DType.INT32) and not compressed

    return "int8" if any(map(has_integers, nodes)) else "fp16"


def restate(model: ir.Model) -> None:
    """Weights become constant integers, symmetric where that changes no value, and biases become float.

    What cannot be restated without changing a value stays as it is, and runs as float arithmetic.
    """
    layers = [node for node in model.graph if op(node) in WEIGHTED]
    for node in list(model.graph):
        _round_weights(node)
    for node in layers:
        if (bias := _stored(operand(node, 2))) is not None:
            set_constant_input(node, 2, bias[0].astype(np.float32) * bias[1])
        _restate_weights(node)
    tidy(model)
    plan = plan_precision(model, "int8")
    for node in layers:
        if plan.operands[node].bits != 8:
            node.metadata_props.setdefault(REASON, _why_float(node, plan))
    for node in model.graph.all_nodes():
        if op(node) == "QuantizeLinear" and not _follows_integer_gemm(required(node, 0), plan):
            node.metadata_props[EXACT_DIVISION] = "yes"


def protect_dynamic_scales(model: ir.Model) -> None:
    """Keeps in FP32 what leads to a DynamicQuantizeLinear.

    An error in a tensor's extreme changes its scale, and with that the rounding of every element.
    """
    plan = plan_precision(model, "int8")
    for node in upstream(required(node, 0) for node in model.graph if op(node) == "DynamicQuantizeLinear"):
        if plan.operands.get(node) != DType.INT8:
            keep_fp32(node, "it leads to dynamic quantization, whose integers FP16 would change")


def _why_float(node: ir.Node, plan: PrecisionPlan) -> str:
    data, weights = (plan.quantized.get(value) for value in operands(node)[:2])
    if any(params and params.dtype in WORDS for params in (data, weights)):
        return "the model quantizes it to 16 bits, which neither INT8 nor FP16 holds"
    if weights is None and (stored := weight_type(node, plan.operands[node])):
        return f"its {stored} weights are decoded at load, since tensor cores have no blocks and no four bits"
    if weights is None:
        return "the model does not quantize its weights to 8 bits with constant scales"
    if data is None or not data.per_tensor:
        return "the model does not quantize its input with one constant scale"
    if data.dtype.is_float != weights.dtype.is_float:
        return "the model quantizes one operand to FP8, and the other to integers"
    return "its weights are not one constant filter or matrix, with scales by output channel"


def _round_weights(node: ir.Node) -> None:
    """A Q of a constant becomes its levels, where those are FP8, of four bits or in blocks."""
    if (
        op(node) != "QuantizeLinear"
        or not has_constant_parameters(node)
        or not attribute(node, "saturate", 1)
    ):
        return
    (values, scales, zeros), dtype = (constant(operand(node, slot)) for slot in range(3)), levels_type(node)
    if (
        values is None
        or scales is None
        or dtype is None
        or not values.ndim
        or node.outputs[0].is_graph_output()
    ):
        return
    if dtype in ENCODED or attribute(node, "block_size"):
        shape = values.shape
        levels = values / by_element(*blocks_of(node, scales.astype(np.float32), shape), shape)
        if not dtype.is_float:
            shift = (
                0 if zeros is None else by_element(*blocks_of(node, zeros.astype(np.float32), shape), shape)
            )
            levels = np.clip(np.rint(levels) + shift, *dtype.range)
        node.outputs[0].replace_all_uses_with(make_constant(dtype.convert(levels), name(node.outputs[0])))


def _stored(value: ir.Value | None) -> tuple[Array, Array] | None:
    """Of a dequantized constant: its levels less the zero point, and scales that broadcast against them."""
    node = producer(value, "DequantizeLinear")
    if node is None or (params := QuantParams.of(node, (*EIGHT_BITS, *NIBBLES, DType.INT32))) is None:
        return None
    integers, rounding = constant(node.inputs[0]), producer(node.inputs[0], "QuantizeLinear")
    if rounding and (own := QuantParams.of(rounding)) and (exact := constant(rounding.inputs[0])) is not None:
        integers = own.quantize(exact)
    if integers is None:
        return None
    scales, zero_points = params.arrays(integers.ndim)
    wide = np.float32 if params.dtype.is_float else np.int64
    return integers.astype(wide) - zero_points.astype(wide), scales


def _follows_integer_gemm(value: ir.Value, plan: PrecisionPlan) -> bool:
    """ONNX does not say in which order such sums are scaled, so their ties have no exact answer."""
    pending = {value.producer()}
    seen = set()
    while pending and (node := pending.pop()):
        if plan.operands.get(node) in (DType.INT8, DType.FLOAT8):
            return True
        seen.add(node)
        if op(node) in ELEMENTWISE:
            pending |= {source for each in operands(node) if (source := each.producer())} - seen
    return False


def _restate_weights(node: ir.Node) -> None:
    turn, axis = producer(node.inputs[1], "Transpose"), weight_axis(node)
    weights = node.inputs[1] if turn is None else turn.inputs[0]
    source = producer(weights, "DequantizeLinear")
    if source is None or (stored := _stored(weights)) is None:
        return
    centred, scale = (array if turn is None else array.transpose(attribute(turn, "perm")) for array in stored)
    if (dtype := levels_type(source)) in NIBBLES:
        if producer(node.inputs[0], "DequantizeLinear") is None:
            return  # with floats for its data, bytes would only make the file larger
        node.metadata_props[WEIGHT_TYPE] = dtype.label
    if centred.ndim < 2 or not centred.size or (op(node) == "MatMul" and centred.ndim != 2):
        return
    in_fp8 = dtype == DType.FLOAT8
    if (in_fp8 or (centred.min() >= -128 and centred.max() <= 127)) and scale.size == scale.shape[axis]:
        steps = np.broadcast_to(scale.reshape(-1), centred.shape[axis])
        set_integer_weights(node, centred.astype(DType.FLOAT8 if in_fp8 else DType.INT8), steps, axis)
    elif turn is None and constant(source.inputs[0]) is None and (params := QuantParams.of(source)):
        set_constant_input(source, 0, (centred + params.arrays(centred.ndim)[1]).astype(params.dtype))
