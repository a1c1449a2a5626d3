"""Finds attention at its second MatMul. The steps that made and normalized the scores then have no reader."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.index import Var, expr, exprs, highest, product, variables
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, loads, result, rewrite, select
from tensorkiln.backends.cuda.ir.steps import QK, Attention, DotProduct, Gemm, Store
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.lowering.attention_masks import with_masks_inlined
from tensorkiln.backends.cuda.lowering.broadcast import combine, common_shape, stretch
from tensorkiln.backends.cuda.lowering.node import Node, lowers, readers_of
from tensorkiln.backends.cuda.lowering.ops import conv_matmul
from tensorkiln.backends.cuda.lowering.tensor import Tensor, read
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.query import attribute, integers, is_op, operand, producer, scalar

_WIDEST = {DType.FLOAT16: 256, DType.BFLOAT16: 256, DType.FLOAT32: 128}


@dataclass
class _Weights:
    """How the left side of a MatMul comes from a softmax. Rows that `blank` marks are zeros."""

    softmax: ir.Node
    blank: ir.Value | None = None
    empty_is_zero: bool = False


@lowers("MatMul")
def matmul(node: Node) -> Tensor | Sequence[Tensor]:
    weights = _weights(node.source.inputs[0]) if node.builder.fuses_attention else None
    return (weights and _attention(node, weights)) or conv_matmul.matmul(node)


def _weights(value: ir.Value | None) -> _Weights | None:
    source = None if value is None else value.producer()
    if value is None or source is None or readers_of(value) != 1:
        return None
    if is_op(source, "Softmax"):
        return _Weights(source)
    if is_op(source, "Reshape") or (
        is_op(source, "Cast") and attribute(source, "to", 0) == ir.DataType.FLOAT
    ):
        inner = _weights(source.inputs[0])
        return inner if inner and (inner.blank is None or is_op(source, "Cast")) else None
    if not is_op(source, "Where") or scalar(source.inputs[1]) != 0:
        return None
    test, given, nan = source.inputs[0], source.inputs[2], producer(source.inputs[0], "IsNaN")
    if given is not None and nan is not None and nan.inputs[0] is given and readers_of(given) == 2:
        softmax = producer(given, "Softmax")
        return None if softmax is None else _Weights(softmax, empty_is_zero=True)
    inner = _weights(given)
    if inner and inner.blank is None and _marks_empty_rows(test, inner.softmax):
        return _Weights(inner.softmax, empty_is_zero=True)
    return _Weights(inner.softmax, test, inner.empty_is_zero) if inner and inner.blank is None else None


def _marks_empty_rows(test: ir.Value | None, softmax: ir.Node) -> bool:
    """Whether it is true where the bias of the scores is −∞ for every key, as in ONNX's own Attention."""
    equal, scores = producer(test, "Equal"), producer(softmax.inputs[0], "Add")
    largest = None if equal is None else producer(equal.inputs[0], "ReduceMax")
    if equal is None or scores is None or largest is None or scalar(equal.inputs[1]) != -math.inf:
        return False
    along_keys = integers(operand(largest, 1)) == [-1] and attribute(largest, "keepdims", 1)
    return bool(along_keys) and largest.inputs[0] in scores.inputs


def _attention(node: Node, weights: _Weights) -> Tensor | None:
    builder, left, values = node.builder, node[0], node[1]
    given, normalized = weights.softmax.inputs[0], weights.softmax.outputs[0]
    if given is None or not all(map(node.is_computed, (given, normalized))):
        return None
    if min(left.rank, values.rank) < 2 or highest(values.shape[-1]) > _WIDEST[node.float_type]:
        return None
    scores = node.tensor_of(given)
    along_last = attribute(weights.softmax, "axis", -1) % scores.rank == scores.rank - 1
    if not along_last or scores.shape[-1] != left.shape[-1]:
        return None
    blank = None if weights.blank is None else node.tensor_of(weights.blank)
    lead = common_shape(node, [left.shape[:-2], values.shape[:-2]])
    if lead != left.shape[:-2] or scores.size != left.size or (blank and blank.shape[-1:] not in ((), (1,))):
        return None
    batch, row, key = variables("batch", lead), Var("row", left.shape[-2]), Var("key", left.shape[-1])
    at, column = exprs(batch), Var("column", values.shape[-1])
    found = _query_key_gemm(node, scores.reshape(left.shape).at((*at, expr(row), expr(key))), row, key)
    if found is None:
        return None

    first, qk, score = found
    builder.require_equal(key.extent, values.shape[-2], f"The inner sizes of {node.label} must agree.")
    values = stretch(node, builder.cheap(values), (*lead, *values.shape[-2:]))
    shape = (*lead, row.extent, column.extent)
    target = Stored(shape, DType.FLOAT32, tuple(range(len(shape))))
    step = Attention(
        axes=(*batch, row, column),
        stores=[Store(target, (*at, expr(row), expr(column)), result(DType.FLOAT32))],
        layers=[*first.layers, weights.softmax.name or ""],
        key=key,
        qk=qk,
        score=with_masks_inlined(builder, score, row, key),
        value=cast(values.at((*at, expr(key), expr(column))), node.float_type),
        empty_is_zero=weights.empty_is_zero,
    )
    builder.add(step)
    builder.credit(node.name, node.float_type, product(shape) * key.extent)
    step.macs += first.macs
    return read(target) if blank is None else combine(node, lambda b, y: select(b, 0, y), blank, read(target))


def _query_key_gemm(node: Node, score: Scalar, row: Var, key: Var) -> tuple[Gemm, DotProduct, Scalar] | None:
    """The GEMM of queries and keys, its dot product at (`row`, `key`), and `score` in those terms."""
    for link in loads(score):
        dot = node.builder.writer_of(link.stored)
        if not isinstance(dot, Gemm) or len(dot.main.depth) != 1:
            continue
        if dot.main.left.dtype not in (node.float_type, DType.FLOAT8):
            continue
        plain = dot.stores[0].index == exprs(dot.axes) and dot.stores[0].value is result(DType.FLOAT32)
        if not plain or highest(dot.main.depth[0].extent) > _WIDEST[node.float_type]:
            continue
        in_batch = {leaf for at in link.index[:-2] for leaf in at.leaves}
        if link.index[-2:] != exprs((row, key)) or in_batch & {row, key}:
            continue
        places = dict(zip(dot.axes, link.index, strict=True))
        qk = DotProduct(dot.main.depth, *(rewrite(side, places) for side in (dot.main.left, dot.main.right)))
        return dot, qk, rewrite(score, {}, {link: QK}.get)
    return None
