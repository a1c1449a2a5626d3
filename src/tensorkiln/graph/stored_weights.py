"""Quantized weights in any layout: by tensor, by channel or in blocks, and of eight bits or four."""

from __future__ import annotations

import onnx_ir as ir

from tensorkiln.engine.dtypes import ENCODED, NIBBLES, DType
from tensorkiln.engine.encoding import CODINGS
from tensorkiln.engine.weights import Array, TensorStore, Weight
from tensorkiln.graph.query import (
    WEIGHTED,
    attribute,
    constant,
    has_constant_parameters,
    op,
    operand,
    producer,
)

# A mark in a layer's metadata, where its weights are held in a wider type than the model gave them.
WEIGHT_TYPE = "tensorkiln.weights"


def is_dequantized_weight(node: ir.Node | None) -> bool:
    """Whether it is a DQ of a constant that `dequantized` can decode."""
    if node is None or op(node) != "DequantizeLinear" or not has_constant_parameters(node):
        return False
    levels, result = constant(node.inputs[0]), node.outputs[0]
    known = levels is not None and levels.ndim > 0 and DType.from_onnx(ir.DataType.from_numpy(levels.dtype))
    return bool(known) and result.dtype == ir.DataType.FLOAT


def is_compressed_weight(node: ir.Node | None) -> bool:
    """Whether it is such a DQ in blocks or of four bits. Tensor cores multiply neither."""
    if node is None or not is_dequantized_weight(node):
        return False
    return bool(attribute(node, "block_size")) or levels_type(node) in NIBBLES


def levels_type(node: ir.Node) -> DType | None:
    """The type that a Q node gives, or that a DQ node reads."""
    levels = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    return None if levels is None else DType.from_onnx(levels.dtype)


def weight_type(node: ir.Node, multiplied: DType) -> str:
    """The type that the model gives a layer's quantized weights or table, unless it multiplies that type."""
    weights = operand(node, int(op(node) != "Gather")) if op(node) in WEIGHTED | {"Gather"} else None
    while view := producer(weights, "Transpose", "Reshape"):
        weights = view.inputs[0]
    source = producer(weights, "DequantizeLinear")
    dtype = levels_type(source) if source and is_dequantized_weight(source) else None
    same = dtype is None or dtype == multiplied or (dtype, multiplied) == (DType.UINT8, DType.INT8)
    return node.metadata_props.get(WEIGHT_TYPE) or ("" if dtype is None or same else dtype.label)


def blocks_of(node: ir.Node, table: Array, shape: tuple[int, ...]) -> tuple[Array, list[int]]:
    """A Q or DQ node's scales or zero points with the rank of `shape`, and the block that each serves."""
    axis, block = attribute(node, "axis", 1) % len(shape), attribute(node, "block_size", 0)
    if block and table.size > 1:
        return table, [block if each == axis else 1 for each in range(len(shape))]
    table = table.reshape([-1 if each == axis else 1 for each in range(len(shape))])
    return table, [max(size, 1) if count == 1 else 1 for size, count in zip(shape, table.shape, strict=True)]


def decoded(array: Array, store: TensorStore) -> Weight:
    """The recipe for an array's values in FP32."""
    recipe, dtype = store.add(array), array.dtype.name
    recipe = recipe.then("decode", dtype=dtype) if dtype in ENCODED else recipe
    recipe = recipe.then("crop", array.size).then("reshape", *array.shape) if dtype in NIBBLES else recipe
    return recipe.then("cast", dtype="float32")


def dequantized(node: ir.Node, store: TensorStore) -> Weight:
    """The recipe for the result of a DQ of a constant, so that a file holds only its levels and tables."""
    levels, scales, zeros = (constant(operand(node, slot)) for slot in range(3))
    assert levels is not None and scales is not None
    recipe = decoded(levels, store)
    if zeros is not None and (zeros := _plain(zeros)).any():
        table, block = blocks_of(node, zeros, levels.shape)
        recipe = recipe.then("subtract", *block, table=store.add(table).source)
    table, block = blocks_of(
        node, scales if scales.dtype.isbuiltin == 1 else scales.astype("float32"), levels.shape
    )
    return recipe.then("multiply", *block, table=store.add(table).source)


def _plain(table: Array) -> Array:
    return table.astype(CODINGS[table.dtype.name][1]) if table.dtype.name in ENCODED else table
