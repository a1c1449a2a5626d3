"""Integer-only convolutions and GEMMs (Jacob et al. 2018), accumulated in int32.

A convolution that ends in a Q is one QLinearConv. Any other is im2col followed by MatMulIntegerToFloat, so
that a residual or an activation sees the sum before any rounding. Both work channels-last; ONNX Runtime
cancels the transposes between neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import windows
from tensorkiln.backends.cpu.builder import CpuBuilder, ints
from tensorkiln.backends.cpu.operands import HALF_INT32, Activation, Filter, exact_gemm
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array, Weight
from tensorkiln.graph.edit import take_over
from tensorkiln.graph.precision import REASON
from tensorkiln.graph.quant_params import QuantParams, per_tensor_params
from tensorkiln.graph.query import WEIGHTED, constant, dims, op, operand, sole_reader
from tensorkiln.graph.restating import CONTRIB

_THIN_GROUP = 8  # input channels; below this, ONNX Runtime's grouped ConvInteger is far slower than float


def integer_gemm(b: CpuBuilder, node: ir.Node) -> list[ir.Node]:
    if op(node) not in WEIGHTED or (x := Activation.of(operand(node, 0))) is None:
        return []
    if node.op_type == "Conv":
        if (w := Filter.of(node.inputs[1], channel_axis=0)) is None:
            return []
        if _conv_to_bytes(b, node, x, w):
            return [node]
        grouped = node.attributes.get_int("group", 1) > 1
        result = _grouped_to_float(b, node, x, w) if grouped else _conv_to_float(b, node, x, w)
    else:
        result = _conv_transpose(b, node, x) if node.op_type == "ConvTranspose" else _gemm(b, node, x)
    if result is None:
        return []
    take_over(node.outputs[0], result)
    return [node]


def _multiplier(
    b: CpuBuilder,
    rows: ir.Value,
    x: Activation,
    w: Filter,
    matrix: tuple[Weight, tuple[int, ...]],
    scales: Array,
    bias: ir.Value | None = None,
    rank: int | None = None,
) -> Callable[[bool], ir.Value]:
    def multiply(signed: bool) -> ir.Value:
        weight, zero = w.emit(b, *matrix, signed)
        result = b("MatMulIntegerToFloat", rows, weight, x.scale, scales, x.zero, zero, bias, domain=CONTRIB)
        result.type = ir.TensorType(ir.DataType.FLOAT)
        result.shape = None if rank is None else ir.Shape([*[None] * (rank - 1), matrix[1][-1]])
        return result

    return multiply


def _channels_last(b: CpuBuilder, value: ir.Value, rank: int) -> ir.Value:
    return b("Transpose", value, perm=[0, *range(2, rank), 1])


def _channels_first(b: CpuBuilder, value: ir.Value, rank: int) -> ir.Value:
    return b("Transpose", value, perm=[0, rank - 1, *range(1, rank - 1)])


def _conv_to_bytes(b: CpuBuilder, node: ir.Node, x: Activation, w: Filter) -> bool:
    quantize = sole_reader(node.outputs[0])
    params = per_tensor_params(quantize, "QuantizeLinear", DType.UINT8)
    bias = constant(operand(node, 2)) if operand(node, 2) is not None else np.zeros(len(w.array))
    if quantize is None or params is None or bias is None or not w.has_one_zero:
        return False
    if (whole := _integer_bias(bias.astype(np.float64), x, w, params)) is None:
        return False
    rank, stored, (steps, scales) = w.array.ndim, b.store.add(w.array), whole
    pixels = _channels_last(b, x.stored, rank)

    def convolve(signed: bool) -> ir.Value:
        weight, zero = w.emit(b, stored, w.array.shape, signed)
        operands = (pixels, x.scale, x.zero, weight, scales, zero, *params.arrays(), steps)
        result = b("QLinearConv", *operands, domain=CONTRIB, channels_last=1, **node.attributes)
        result.type = ir.TensorType(ir.DataType.UINT8)
        result.shape = ir.Shape([*[None] * (rank - 1), len(steps)])
        return result

    if node.attributes.get_int("group", 1) > 1:
        result = convolve(b.signed)
    else:
        result = exact_gemm(b, x, w, convolve, pixels=pixels, depth_axis=1, spatial_axes=rank - 2)
    take_over(quantize.outputs[0], _channels_first(b, result, rank))
    return True


def _integer_bias(bias: Array, x: Activation, w: Filter, output: QuantParams) -> tuple[Array, Array] | None:
    """The bias in units of the sum, and the filter's scales. None if that would change more than a rare tie.

    A dead channel has weights so small that its bias overflows int32. When no input can change its output,
    it gets a coarser scale and the bias of that very output.
    """
    step, zero = output.scale, output.zero_point
    unit = w.scales.astype(np.float64) * x.scale
    for channel in np.flatnonzero(~(np.abs(bias / unit) < HALF_INT32)):
        reach = w.largest_sum(w.array[channel])
        ends = (bias[channel] + np.array([-reach, reach]) * unit[channel]) / step
        low, high = np.clip(np.rint(ends), -zero, 255 - zero)
        if low != high or (reach + 1) * abs(low) >= HALF_INT32 / 4:
            return None
        bias[channel], unit[channel] = low * step, step / (4 * reach + 4)
    steps = np.rint(bias / unit)
    if np.abs(steps * unit - bias).max() > step / 32:
        return None
    return steps.astype(np.int32), (unit / x.scale).astype(np.float32)


def _conv_to_float(b: CpuBuilder, node: ir.Node, x: Activation, w: Filter) -> ir.Value:
    channels, depth, *kernel = w.array.shape
    rank, shape = w.array.ndim, (w.array.size // channels, channels)
    matrix = b.store.add(w.array).then("transpose", *range(2, rank), 1, 0).then("reshape", *shape)
    pixels = _channels_last(b, x.stored, rank)
    rows = windows.gather_rows(b, node, pixels, x.zero, tuple(kernel), depth)
    multiply = _multiplier(b, rows, x, w, (matrix, shape), w.scales, operand(node, 2), rank)
    result = exact_gemm(b, x, w, multiply, pixels=pixels, depth_axis=1, spatial_axes=rank - 2)
    return _channels_first(b, result, rank)


def _grouped_to_float(b: CpuBuilder, node: ir.Node, x: Activation, w: Filter) -> ir.Value | None:
    if w.array.shape[1] < _THIN_GROUP:
        reason = "On the CPU, a depthwise convolution whose result stays in float is faster in FP32."
        node.metadata_props[REASON] = reason
        return None
    if not w.has_one_zero:
        return None
    weight, zero = w.emit(b, b.store.add(w.array), w.array.shape, signed=False)
    sums = b("ConvInteger", x.stored, weight, x.zero, zero, domain="", **node.attributes)
    scales = (w.scales * x.scale).reshape(-1, *[1] * (w.array.ndim - 2))
    result = b("Mul", b("Cast", sums, to=ir.DataType.FLOAT), scales)
    return _add_channel_bias(b, result, operand(node, 2), w.array.ndim)


def _conv_transpose(b: CpuBuilder, node: ir.Node, x: Activation) -> ir.Value | None:
    """Each input pixel times the filter gives a patch, and the patches are added where they overlap."""
    w = Filter.of(node.inputs[1], channel_axis=1)
    if (
        w is None
        or not w.has_one_zero
        or node.attributes.get_int("group", 1) > 1
        or not windows.can_scatter(node, w.array.ndim - 2)
    ):
        return None
    depth, _, *kernel = w.array.shape
    rank, shape = w.array.ndim, (depth, w.array.size // depth)
    matrix = b.store.add(w.array).then("reshape", *shape)
    pixels = _channels_last(b, x.stored, rank)
    multiply = _multiplier(
        b, pixels, x, w, (matrix, shape), np.repeat(w.scales, math.prod(kernel)), None, rank
    )
    patches = exact_gemm(b, x, w, multiply, pixels=pixels, depth_axis=0, spatial_axes=rank - 2)
    result = windows.scatter_patches(b, node, patches, pixels, tuple(kernel), shape[1])
    return _add_channel_bias(b, result, operand(node, 2), rank)


def _add_channel_bias(b: CpuBuilder, value: ir.Value, bias: ir.Value | None, rank: int) -> ir.Value:
    return value if bias is None else b("Add", value, b("Reshape", bias, ints(-1, *[1] * (rank - 2))))


def _gemm(b: CpuBuilder, node: ir.Node, x: Activation) -> ir.Value | None:
    """Also for MatMul, which has no attributes and no bias."""
    rows = b("Transpose", x.stored, perm=[1, 0]) if node.attributes.get_int("transA", 0) else x.stored
    if (result := _matrix_multiply(b, node, rows, x, bool(node.attributes.get_int("transB", 0)))) is None:
        return None
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        result = b("Mul", result, np.asarray(alpha, np.float32))
    if (bias := operand(node, 2)) is not None and (beta := node.attributes.get_float("beta", 1.0)):
        result = b("Add", result, bias if beta == 1 else b("Mul", bias, np.asarray(beta, np.float32)))
    return result


def _matrix_multiply(
    b: CpuBuilder, node: ir.Node, rows: ir.Value, x: Activation, transposed: bool
) -> ir.Value | None:
    if (w := Filter.of(node.inputs[1], channel_axis=0 if transposed else -1)) is not None:
        stored = b.store.add(w.array)
        matrix = (stored.then("transpose", 1, 0), w.array.T.shape) if transposed else (stored, w.array.shape)
        if w.array.ndim > 2 and not w.has_one_zero:
            return None
        if w.array.ndim > 2:
            return b("Mul", _multiplier(b, rows, x, w, matrix, np.ones((), np.float32))(False), w.scales)
        multiply = _multiplier(
            b, rows, x, w, matrix, w.scales, None, len(dims(node.outputs[0]) or ()) or None
        )
        return exact_gemm(b, x, w, multiply, pixels=rows, depth_axis=int(transposed))
    if (other := Activation.of(node.inputs[1])) is None:
        return None
    columns = b("Transpose", other.stored, perm=[1, 0]) if transposed else other.stored
    return b("MatMulIntegerToFloat", rows, columns, x.scale, other.scale, x.zero, other.zero, domain=CONTRIB)
