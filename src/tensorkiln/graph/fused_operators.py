"""The fused operators that ONNX Runtime's optimizers leave, restated in standard ones.

The GPU back end then fuses them in its own way. One that does not fit, such as attention with a cache of past
keys, stays as it is, and runs on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import attribute, dims, is_read, operand, rank, required
from tensorkiln.graph.sweep import Replacement
from tensorkiln.runtime.operators import find_operator

CONTRIB = "com.microsoft"
Restatement: TypeAlias = Callable[[ir.Node, Builder], Replacement]
_LOWEST = np.finfo(np.float32).min


class UnfitError(Exception):
    pass


def need(condition: object) -> None:
    if not condition:
        raise UnfitError


def restate(node: ir.Node, b: Builder, table: Mapping[str, Restatement]) -> Replacement:
    """The user's own operator of the same name comes first."""
    if node.op_type not in table or find_operator(node.domain, node.op_type):
        return None
    try:
        return table[node.op_type](node, b)
    except UnfitError:
        return None


def expand_fused(node: ir.Node, b: Builder) -> Replacement:
    """Of these, ONNX Runtime put only SimplifiedLayerNormalization in ONNX's own domain."""
    own = node.domain == ("" if node.op_type == "SimplifiedLayerNormalization" else CONTRIB)
    in_floats = all(v is None or v.dtype not in (None, ir.DataType.DOUBLE) for v in node.inputs)
    return restate(node, b, FUSED_OPERATORS) if own and in_floats else None


def _plus(b: Builder, x: ir.Value, other: ir.Value | None) -> ir.Value:
    return x if other is None else b("Add", x, other)


def _reads_only(node: ir.Node, *slots: int) -> None:
    need(not any(is_read(value) for slot, value in enumerate(node.outputs) if slot not in slots))


def _width(value: ir.Value) -> int:
    size = (dims(value) or [None])[-1]
    if not isinstance(size, int):
        raise UnfitError
    return size


def positions(b: Builder, x: ir.Value, axis: int = 1) -> ir.Value:
    return b("Range", 0, b("Gather", b("Shape", x), axis), 1)


def _heads(b: Builder, x: ir.Value, count: int) -> ir.Value:
    """From [batch, length, heads × depth] to [batch, heads, length, depth]."""
    return b("Transpose", b("Reshape", x, [0, 0, count, _width(x) // count]), perm=[0, 2, 1, 3])


def _masked(node: ir.Node, b: Builder, scores: ir.Value, mask: ir.Value, query: ir.Value) -> ir.Value:
    """The mask is a length for each sequence, or a flag for each key or for each query and key."""
    need(rank(mask) in (2, 3) or dims(mask) == (dims(query) or ())[:1])
    mask = b("Cast", mask, to=int(ir.DataType.INT64))
    if rank(mask) == 1:
        seen = b("Less", positions(b, scores, 3), b("Unsqueeze", mask, [1]))
    else:
        seen = b("Greater", mask, 0)
    penalty = b("Where", seen, 0.0, attribute(node, "mask_filter_value", -10000.0))
    return b("Add", scores, b("Unsqueeze", penalty, [1] if rank(mask) == 3 else [1, 2]))


def _attend(
    node: ir.Node, b: Builder, heads: Sequence[ir.Value], mask: ir.Value | None, bias: ir.Value | None
) -> list[ir.Value]:
    _reads_only(node, 0)
    query, key, value = heads
    scores = b("MatMul", query, b("Transpose", key, perm=[0, 1, 3, 2]))
    scores = _plus(b, b("Mul", scores, attribute(node, "scale") or _width(query) ** -0.5), bias)
    scores = scores if mask is None else _masked(node, b, scores, mask, query)
    if attribute(node, "unidirectional"):
        need((dims(query) or ())[2:3] == (dims(key) or ())[2:3])
        rows = b("Unsqueeze", positions(b, query, 2), [1])
        scores = b("Where", b("LessOrEqual", positions(b, key, 2), rows), scores, _LOWEST)
    y = b("Transpose", b("MatMul", b("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
    return [b("Reshape", y, [0, 0, attribute(node, "num_heads") * _width(value)])]


def packed_attention(
    node: ir.Node, b: Builder, packed: ir.Value, mask: ir.Value | None, bias: ir.Value | None = None
) -> list[ir.Value]:
    """Self-attention, given Q, K and V side by side."""
    need(not attribute(node, "do_rotary"))
    sizes = attribute(node, "qkv_hidden_sizes") or [_width(packed) // 3] * 3
    parts = b.several(3, "Split", packed, list(sizes), axis=2)
    return _attend(node, b, [_heads(b, part, attribute(node, "num_heads")) for part in parts], mask, bias)


def _attention(node: ir.Node, b: Builder) -> Replacement:
    x, weights, bias, mask, past, score_bias = (operand(node, slot) for slot in range(6))
    need(past is None)
    return packed_attention(node, b, _plus(b, b("MatMul", x, weights), bias), mask, score_bias)


def _multi_head_attention(node: ir.Node, b: Builder) -> Replacement:
    """Keys and values of rank 4 are in heads already, and have their bias."""
    query, key, value, bias, mask, score_bias = (operand(node, slot) for slot in range(6))
    need(not any(node.inputs[6:]) and (rank(query), rank(key), rank(value)) in ((3, 3, 3), (3, 4, 4)))
    heads, start = [], 0
    for x in (required(node, slot) for slot in range(3)):
        own = (
            None if bias is None or rank(x) == 4 else b("Slice", bias, [start], [start := start + _width(x)])
        )
        heads.append(x if rank(x) == 4 else _heads(b, _plus(b, x, own), attribute(node, "num_heads")))
    return _attend(node, b, heads, mask, score_bias)


def _rotary_embedding(node: ir.Node, b: Builder) -> Replacement:
    """The positions are given for each token, or as the first one."""
    x, places, *tables = (required(node, slot) for slot in range(4))
    half, count = _width(tables[0]), attribute(node, "num_heads", 0)
    need(
        rank(x) in (3, 4) and attribute(node, "scale", 1.0) == 1 and not attribute(node, "is_packed_batching")
    )
    if rank(places) != 2:
        places = b("Unsqueeze", b("Add", positions(b, x, -2), places), [0])
    cos, sin = (b("Unsqueeze", b("Gather", table, places), [1]) for table in tables)
    heads = x if rank(x) == 4 else _heads(b, x, count or _width(x) // (2 * half))
    if attribute(node, "interleaved"):
        first, second = (b("Slice", heads, [start], [2 * half], [3], [2]) for start in (0, 1))
    else:
        first, second = (b("Slice", heads, [start], [start + half], [3]) for start in (0, half))
    parts = [
        b("Sub", b("Mul", first, cos), b("Mul", second, sin)),
        b("Add", b("Mul", second, cos), b("Mul", first, sin)),
    ]
    if attribute(node, "interleaved"):
        pairs = b("Concat", *(b("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [b("Reshape", pairs, [0, 0, 0, 2 * half])]
    y = b("Concat", *parts, b("Slice", heads, [2 * half], [_width(heads)], [3]), axis=3)
    return y if rank(x) == 4 else b("Reshape", b("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, _width(x)])


def _rms_norm(b: Builder, x: ir.Value, scale: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    deviation = b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), axes), epsilon))
    return b("Mul", b("Mul", x, b("Reciprocal", deviation)), scale)


def _simplified_layer_norm(node: ir.Node, b: Builder) -> Replacement:
    _reads_only(node, 0)
    need(count := rank(node.inputs[0]) or 0)
    axes = list(range(attribute(node, "axis", -1) % count, count))
    return [_rms_norm(b, required(node, 0), required(node, 1), axes, attribute(node, "epsilon", 1e-5))]


def _skip_layer_norm(node: ir.Node, b: Builder) -> Replacement:
    _reads_only(node, 0, 3)
    simplified, epsilon = "Simplified" in node.op_type, attribute(node, "epsilon", 1e-12)
    total = b("Add", _plus(b, required(node, 0), operand(node, 3 if simplified else 4)), node.inputs[1])
    if simplified:
        return [_rms_norm(b, total, required(node, 2), [-1], epsilon), None, None, total]
    return [
        b("LayerNormalization", total, node.inputs[2], operand(node, 3), epsilon=epsilon),
        None,
        None,
        total,
    ]


def embedding(
    node: ir.Node,
    b: Builder,
    table: Callable[[int, ir.Value | None], ir.Value],
    places: ir.Value | None = None,
) -> list[ir.Value]:
    """The normalized sum of the embeddings of word, position and segment; each sequence's length; the sum.

    `table` gives some rows of an input, or all of it.
    """
    words, segments, mask = required(node, 0), operand(node, 1), operand(node, 7)
    total = b("Add", table(2, words), table(3, places or positions(b, words)))
    total = total if segments is None else b("Add", total, table(4, segments))
    epsilon = attribute(node, "epsilon", 1e-12)
    y = b("LayerNormalization", total, table(5, None), table(6, None), epsilon=epsilon)
    return [y, b("ReduceSum", b("Sub", words, words) if mask is None else mask, [1], keepdims=0), total]


def _embed_layer_norm(node: ir.Node, b: Builder) -> Replacement:
    def table(slot: int, rows: ir.Value | None) -> ir.Value:
        return required(node, slot) if rows is None else b("Gather", node.inputs[slot], rows)

    return embedding(node, b, table, operand(node, 8))


def _gelu(node: ir.Node, b: Builder) -> ir.Value:
    x = _plus(b, required(node, 0), operand(node, 1))
    return b("Gelu", x, approximate="tanh" if "Fast" in node.op_type else None)


def _quick_gelu(node: ir.Node, b: Builder) -> ir.Value:
    x = required(node, 0)
    return b("Mul", x, b("Sigmoid", b("Mul", x, attribute(node, "alpha", 1.702))))


def _fused_matmul(node: ir.Node, b: Builder) -> ir.Value:
    sides = []
    for slot, side in enumerate("AB"):
        need(count := rank(x := required(node, slot)) or 0)
        order = list(range(count))
        if attribute(node, f"transBatch{side}"):
            order = [*order[1:-1], order[0], order[-1]]
        if attribute(node, f"trans{side}"):
            order[-2:] = order[-2:][::-1]
        sides.append(b("Transpose", x, perm=order))
    return b("Mul", b("MatMul", *sides), attribute(node, "alpha", 1.0))


def _with_activation(node: ir.Node, b: Builder) -> ir.Value:
    """FusedConv, which may add a residual, and FusedGemm."""
    own = {name: attr for name, attr in node.attributes.items() if not name.startswith("activation")}
    y = b.node(node.op_type.removeprefix("Fused"), node.inputs[:3], own, name=node.name).outputs[0]
    y, kind = _plus(b, y, operand(node, 3)), attribute(node, "activation", "Identity")
    given = attribute(node, "activation_params") or [
        attribute(node, f"activation_{n}") for n in ("alpha", "beta")
    ]
    if kind == "Clip":
        return b(kind, y, *given)
    counts = {"Identity": 0, "Relu": 0, "Sigmoid": 0, "Tanh": 0, "LeakyRelu": 1, "HardSigmoid": 2}
    need(kind in counts)
    return b(kind, y, **dict(zip(("alpha", "beta")[: counts[kind]], given, strict=False)))


FUSED_OPERATORS: dict[str, Restatement] = {
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_layer_norm),
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(("FusedConv", "FusedGemm"), _with_activation),
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "RotaryEmbedding": _rotary_embedding,
    "SimplifiedLayerNormalization": _simplified_layer_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _fused_matmul,
}
