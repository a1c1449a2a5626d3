"""Weights in BF16, FP8 or four bits. The file holds their bits, and they become FP32 once, at load."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu.builder import CpuBuilder
from tensorkiln.engine.dtypes import ENCODED, NIBBLES, DType
from tensorkiln.engine.encoding import CODINGS
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import take_over
from tensorkiln.graph.query import attribute, constant, has_constant_parameters, is_float, op, operand


def is_encoded_weight(node: ir.Node) -> bool:
    if op(node) not in ("Cast", "DequantizeLinear") or not has_constant_parameters(node):
        return False
    array, result = constant(node.inputs[0]), node.outputs[0]
    plain = is_float(result) and not result.is_graph_output()
    return plain and array is not None and array.ndim > 0 and array.dtype.name in ENCODED


def decode_weight(b: CpuBuilder, node: ir.Node) -> None:
    """ONNX Runtime folds this arithmetic at load, where it would compute a DequantizeLinear in each run."""
    b.anchor, (levels, scale, zero) = node, (constant(operand(node, slot)) for slot in range(3))
    assert levels is not None
    value = _decoded(b, levels)
    if zero is not None and zero.astype(np.float32).any():
        value = b("Sub", value, _spread(b, node, zero.astype(CODINGS[zero.dtype.name][1]), levels.shape))
    if scale is not None:
        value = b("Mul", value, _spread(b, node, scale, levels.shape))
    take_over(node.outputs[0], value)


def _decoded(b: CpuBuilder, array: Array) -> ir.Value:
    recipe = b.store.add(array).then("decode", dtype=array.dtype.name)
    if array.dtype.name in NIBBLES:
        recipe = recipe.then("crop", array.size).then("reshape", *array.shape).then("cast", dtype="float32")
    return b.weight(recipe, array.shape, DType.FLOAT32)


def _spread(b: CpuBuilder, node: ir.Node, table: Array, shape: tuple[int, ...]) -> ir.Value:
    """A DQ's scales or zero points as floats that broadcast against its weights."""
    axis, block = attribute(node, "axis", 1) % len(shape), attribute(node, "block_size", 0)
    if block and table.size > 1:
        value = b("Gather", table, np.arange(shape[axis]) // block, axis=axis)
    else:
        value = b("Identity", table.reshape(-1, *[1] * (len(shape) - 1 - axis)))
    return b("Cast", value, to=DType.FLOAT32.onnx)
