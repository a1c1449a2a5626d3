"""Weights in BF16 or FP8, of four bits or in blocks. The file holds their bits, which are decoded at load."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu.builder import CpuBuilder
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.encoding import encode
from tensorkiln.graph.edit import remove, take_over
from tensorkiln.graph.query import (
    attribute,
    constant,
    is_float,
    is_read,
    op,
    operand,
    producer,
    rank,
    required,
)
from tensorkiln.graph.restating import CONTRIB
from tensorkiln.graph.stored_weights import (
    decoded,
    dequantized,
    is_compressed_weight,
    is_dequantized_weight,
    levels_type,
)

_BLOCKS = (16, 32, 64, 128, 256)  # those that MatMulNBits has kernels for


def rewrite(b: CpuBuilder) -> bool:
    """Returns whether the graph has changed."""
    changed = False
    for node in reversed(list(b.graph)):
        b.anchor = node
        if (value := _product_of_four_bits(b, node)) is not None:
            take_over(node.outputs[0], value)
            remove(node)
        elif node.graph is not None and (value := _weight(b, node)) is not None:
            node.outputs[0].replace_all_uses_with(value)
        changed |= value is not None
    return changed


def _weight(b: CpuBuilder, node: ir.Node) -> ir.Value | None:
    """In FP32, once. ONNX Runtime would compute a DequantizeLinear in each run."""
    if op(node) not in ("Cast", "DequantizeLinear") or (array := constant(node.inputs[0])) is None:
        return None
    if node.outputs[0].is_graph_output() or not any(map(_is_live, node.outputs[0].consumers())):
        return None
    if op(node) == "Cast" and array.dtype.name == DType.BFLOAT16 and is_float(node.outputs[0]):
        return b.weight(decoded(array, b.store), array.shape, DType.FLOAT32)
    if is_compressed_weight(node) or (is_dequantized_weight(node) and levels_type(node) == DType.FLOAT8):
        return b.weight(dequantized(node, b.store), array.shape, DType.FLOAT32)
    return None


def _is_live(node: ir.Node) -> bool:
    return any(map(is_read, node.outputs))


def _product_of_four_bits(b: CpuBuilder, node: ir.Node) -> ir.Value | None:
    """Weights that lie as MatMulNBits has them stay packed, for that kernel."""
    turn = producer(node.inputs[1], "Transpose") if op(node) == "MatMul" else None
    source = producer(turn.inputs[0], "DequantizeLinear") if turn else None
    if turn is None or source is None or not is_compressed_weight(source) or rank(source.inputs[0]) != 2:
        return None
    levels, scales, zeros = (constant(operand(source, slot)) for slot in range(3))
    block = attribute(source, "block_size", 0)
    if levels is None or zeros is None or levels_type(source) != DType.UINT4 or block not in _BLOCKS:
        return None
    (columns, depth), along_depth = levels.shape, attribute(source, "axis", 1) % 2 == 1
    if depth % block or not along_depth or attribute(turn, "perm", [1, 0]) != [1, 0] or scales is None:
        return None
    shape = (columns, depth // block, block // 2)
    packed = b.weight(b.store.add(levels).then("reshape", *shape), shape, DType.UINT8)
    pairs = encode(np.pad(zeros.astype(np.uint8), ((0, 0), (0, shape[1] % 2))).astype(DType.UINT4))
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": block}
    return b("MatMulNBits", required(node, 0), packed, scales, pairs, domain=CONTRIB, **sizes)
