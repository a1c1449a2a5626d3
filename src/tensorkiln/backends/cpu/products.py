"""Convolutions and matrix products of quantized operands, summed in int32.

A convolution that ends in a Q is one QLinearConv. Any other gathers its windows into rows and multiplies
them with MatMulIntegerToFloat, so that a residual or an activation sees the sum before any rounding.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import windows
from tensorkiln.backends.cpu.editor import CONTRIB, Editor, Grid, ints
from tensorkiln.engine.weights import Array, Weight
from tensorkiln.graph.query import constant, operand, producer, sole_reader

_THIN_GROUP = 8  # input channels; below this, ONNX Runtime's grouped ConvInteger is far slower than float


@dataclass(frozen=True)
class _Activation:
    stored: ir.Value  # uint8
    scale: Array
    zero: Array

    @classmethod
    def of(cls, value: ir.Value | None) -> _Activation | None:
        node = producer(value, "DequantizeLinear")
        grid = Grid.of(node, "DequantizeLinear")
        if node is None or grid is None or node.inputs[0] is None or grid.signed or not grid.per_tensor:
            return None
        return cls(node.inputs[0], grid.scale[0], grid.zero[0])


@dataclass(frozen=True)
class _Filter:
    """A constant 8-bit operand with one zero point, and one scale for each output channel."""

    array: Array
    scales: Array
    zero: int  # as uint8

    @classmethod
    def of(cls, value: ir.Value | None, channel_axis: int) -> _Filter | None:
        node = producer(value, "DequantizeLinear")
        grid, array = Grid.of(node, "DequantizeLinear"), constant(operand(node, 0) if node else None)
        if grid is None or array is None or array.ndim < 2 or not array.size or np.ptp(grid.zero):
            return None
        if not grid.per_tensor and grid.axis % array.ndim != channel_axis % array.ndim:
            return None
        found = cls(array, np.broadcast_to(grid.scale, array.shape[channel_axis]).copy(), int(grid.zero[0]))
        return found if found._sums_fit(channel_axis) else None

    def _sums_fit(self, channel_axis: int) -> bool:
        """Whether no input can take a sum beyond int32."""
        channels = self.array.shape[channel_axis]
        if self.array.size // channels * 255 * 255 < 2**30:
            return True
        rows = np.moveaxis(self.array, channel_axis, 0).reshape(channels, -1)
        zero = self.zero - 128 * (self.array.dtype == np.int8)
        return all(int(np.abs(row.astype(np.int32) - zero).sum(dtype=np.int64)) * 255 < 2**30 for row in rows)

    def emit(self, edit: Editor, weight: Weight, shape: tuple[int, ...]) -> tuple[ir.Value, ir.Value]:
        """The initializers of `weight`, which is this filter rearranged to `shape`, and of its zero point."""
        zero = edit.store.add(np.asarray(self.zero, np.uint8))
        return edit.byte_weight(weight, shape, self.array.dtype == np.int8), edit.byte_weight(zero, (), False)


def integer_product(edit: Editor, node: ir.Node) -> list[ir.Node]:
    rewrite = {"Conv": _conv, "ConvTranspose": _conv_transpose, "Gemm": _gemm, "MatMul": _matmul}.get(
        node.op_type
    )
    x = _Activation.of(operand(node, 0))
    if node.domain != "" or rewrite is None or x is None:
        return []
    return [node] if rewrite(edit, node, x) else []


def _multiply(
    edit: Editor,
    rows: ir.Value,
    x: _Activation,
    w: tuple[ir.Value, ir.Value],
    scales: Array,
    bias: ir.Value | None,
) -> ir.Value:
    return edit.op("MatMulIntegerToFloat", rows, w[0], x.scale, scales, x.zero, w[1], bias, domain=CONTRIB)


def _conv(edit: Editor, node: ir.Node, x: _Activation) -> bool:
    if (w := _Filter.of(node.inputs[1], channel_axis=0)) is None:
        return False
    return _conv_to_bytes(edit, node, x, w) or _conv_to_float(edit, node, x, w)


def _conv_to_bytes(edit: Editor, node: ir.Node, x: _Activation, w: _Filter) -> bool:
    """Declines when an int32 bias would overflow, or would be off by more than a sliver of an output step."""
    quantize = sole_reader(node.outputs[0])
    grid = Grid.of(quantize, "QuantizeLinear")
    bias = constant(operand(node, 2)) if operand(node, 2) is not None else np.zeros(len(w.array))
    if quantize is None or grid is None or bias is None or grid.signed or not grid.per_tensor:
        return False
    unit = w.scales.astype(np.float64) * x.scale
    steps = np.rint(bias / unit)
    if not (np.all(np.abs(steps) < 2**30) and np.abs(steps * unit - bias).max() < grid.scale[0] / 32):
        return False
    weight, zero = w.emit(edit, edit.store.add(w.array), w.array.shape)
    operands = (x.stored, x.scale, x.zero, weight, w.scales, zero, grid.scale[0], grid.zero[0])
    result = edit.op("QLinearConv", *operands, steps.astype(np.int32), **node.attributes)
    edit.replace(quantize.outputs[0], result)
    return True


def _conv_to_float(edit: Editor, node: ir.Node, x: _Activation, w: _Filter) -> bool:
    channels, depth, *kernel = w.array.shape
    rank, bias, stored = w.array.ndim, operand(node, 2), edit.store.add(w.array)
    if node.attributes.get_int("group", 1) > 1:
        if depth < _THIN_GROUP:
            node.metadata_props["tensorkiln.reason"] = (
                "On the CPU, a depthwise convolution whose result stays in float is faster in FP32."
            )
            return False
        weight, zero = w.emit(edit, stored, w.array.shape)
        sums = edit.op("ConvInteger", x.stored, weight, x.zero, zero, **node.attributes)
        del edit.signed_weights[weight.name or ""], edit.signed_weights[zero.name or ""]
        scales = (w.scales * x.scale).reshape(-1, *[1] * len(kernel))
        result = edit.op("Mul", edit.op("Cast", sums, to=ir.DataType.FLOAT), scales)
        edit.replace(node.outputs[0], _add_channel_bias(edit, result, bias, rank))
        return True
    shape = (w.array.size // channels, channels)
    matrix = w.emit(edit, stored.then("transpose", *range(2, rank), 1, 0).then("reshape", *shape), shape)
    rows = windows.gather_rows(edit, node, x.stored, x.zero, tuple(kernel), depth)
    result = _multiply(edit, rows, x, matrix, w.scales, bias)
    edit.replace(node.outputs[0], edit.op("Transpose", result, perm=[0, rank - 1, *range(1, rank - 1)]))
    return True


def _conv_transpose(edit: Editor, node: ir.Node, x: _Activation) -> bool:
    """Each input pixel times the filter gives a patch, and the patches are added where they overlap."""
    w = _Filter.of(node.inputs[1], channel_axis=1)
    if (
        w is None
        or node.attributes.get_int("group", 1) > 1
        or not windows.can_scatter(node, w.array.ndim - 2)
    ):
        return False
    depth, _, *kernel = w.array.shape
    shape = (depth, w.array.size // depth)
    matrix = w.emit(edit, edit.store.add(w.array).then("reshape", *shape), shape)
    pixels = edit.op("Transpose", x.stored, perm=[0, *range(2, w.array.ndim), 1])
    patches = _multiply(edit, pixels, x, matrix, np.repeat(w.scales, math.prod(kernel)), None)
    result = windows.scatter_patches(edit, node, patches, x.stored, tuple(kernel), shape[1])
    edit.replace(node.outputs[0], _add_channel_bias(edit, result, operand(node, 2), w.array.ndim))
    return True


def _add_channel_bias(edit: Editor, value: ir.Value, bias: ir.Value | None, rank: int) -> ir.Value:
    return (
        value
        if bias is None
        else edit.op("Add", value, edit.op("Reshape", bias, ints(-1, *[1] * (rank - 2))))
    )


def _matmul(edit: Editor, node: ir.Node, x: _Activation) -> bool:
    if (result := _matrix_product(edit, x.stored, x, node.inputs[1], transposed=False)) is not None:
        edit.replace(node.outputs[0], result)
    return result is not None


def _gemm(edit: Editor, node: ir.Node, x: _Activation) -> bool:
    rows = edit.op("Transpose", x.stored, perm=[1, 0]) if node.attributes.get_int("transA", 0) else x.stored
    result = _matrix_product(edit, rows, x, node.inputs[1], bool(node.attributes.get_int("transB", 0)))
    if result is None:
        return False
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        result = edit.op("Mul", result, np.asarray(alpha, np.float32))
    if (bias := operand(node, 2)) is not None and (beta := node.attributes.get_float("beta", 1.0)):
        result = edit.op(
            "Add", result, bias if beta == 1 else edit.op("Mul", bias, np.asarray(beta, np.float32))
        )
    edit.replace(node.outputs[0], result)
    return True


def _matrix_product(
    edit: Editor, rows: ir.Value, x: _Activation, right: ir.Value | None, transposed: bool
) -> ir.Value | None:
    if (w := _Filter.of(right, channel_axis=0 if transposed else -1)) is not None:
        stored = edit.store.add(w.array)
        weight, shape = (
            (stored.then("transpose", 1, 0), w.array.T.shape) if transposed else (stored, w.array.shape)
        )
        matrix = w.emit(edit, weight, shape)
        if w.array.ndim == 2:
            return _multiply(edit, rows, x, matrix, w.scales, None)
        return edit.op("Mul", _multiply(edit, rows, x, matrix, np.ones((), np.float32), None), w.scales)
    if (other := _Activation.of(right)) is None:
        return None
    columns = edit.op("Transpose", other.stored, perm=[1, 0]) if transposed else other.stored
    return edit.op(
        "MatMulIntegerToFloat", rows, columns, x.scale, other.scale, x.zero, other.zero, domain=CONTRIB
    )
