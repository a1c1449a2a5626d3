"""ONNX Runtime's attention operators and its rotary embedding, restated in standard operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import attribute, dims, is_read, operand, rank, required
from tensorkiln.graph.restating import (
    need,
    plus,
    positions,
    reads_only,
    width_of,
)
from tensorkiln.graph.sweep import Replacement

_LOWEST = np.finfo(np.float32).min
_GROUP_QUERY_ATTRIBUTES = {
    *("num_heads", "kv_num_heads", "scale", "softcap"),
    *("causal", "local_window_size", "do_rotary", "rotary_interleaved"),
}


def _heads(b: Builder, x: ir.Value, count: int) -> ir.Value:
    """From [batch, length, heads × depth] to [batch, heads, length, depth]."""
    return b("Transpose", b("Reshape", x, [0, 0, count, width_of(x) // count]), perm=[0, 2, 1, 3])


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


def _scores(node: ir.Node, b: Builder, query: ir.Value, key: ir.Value) -> ir.Value:
    scores = b("MatMul", query, b("Transpose", key, perm=[0, 1, 3, 2]))
    return b("Mul", scores, attribute(node, "scale") or width_of(query) ** -0.5)


def _weighted(node: ir.Node, b: Builder, scores: ir.Value, value: ir.Value) -> ir.Value:
    y = b("Transpose", b("MatMul", b("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
    return b("Reshape", y, [0, 0, attribute(node, "num_heads") * width_of(value)])


def _attend(
    node: ir.Node,
    b: Builder,
    heads: Sequence[ir.Value],
    mask: ir.Value | None,
    bias: ir.Value | None,
    past: Sequence[ir.Value] = (),
) -> list[ir.Value]:
    """The result, and the keys and the values after those of the `past`."""
    query, key, value = heads
    if is_causal := attribute(node, "unidirectional"):
        need((dims(query) or ())[2:3] == (dims(key) or ())[2:3])
    if past:
        key, value = (b("Concat", old, new, axis=2) for old, new in zip(past, (key, value), strict=True))
    scores = plus(b, _scores(node, b, query, key), bias)
    scores = scores if mask is None else _masked(node, b, scores, mask, query)
    if is_causal:
        rows = plus(b, b("Unsqueeze", positions(b, query, 2), [1]), _length(b, past[0]) if past else None)
        scores = b("Where", b("LessOrEqual", positions(b, key, 2), rows), scores, _LOWEST)
    return [_weighted(node, b, scores, value), key, value]


def _length(b: Builder, heads: ir.Value) -> ir.Value:
    return b("Gather", b("Shape", heads), 2)


def packed_attention(
    node: ir.Node,
    b: Builder,
    packed: ir.Value,
    mask: ir.Value | None,
    bias: ir.Value | None = None,
    past: ir.Value | None = None,
) -> list[ir.Value]:
    """Self-attention, given Q, K and V side by side. A cache holds the keys and then the values."""
    need(not attribute(node, "do_rotary") and not attribute(node, "past_present_share_buffer"))
    sizes = attribute(node, "qkv_hidden_sizes") or [width_of(packed) // 3] * 3
    parts = b.several(3, "Split", packed, list(sizes), axis=2)
    heads = [_heads(b, part, attribute(node, "num_heads")) for part in parts]
    y, *present = _attend(node, b, heads, mask, bias, [b("Gather", past, n) for n in (0, 1)] if past else ())
    if not any(map(is_read, node.outputs[1:])):
        return [y]
    return [y, b("Concat", *(b("Unsqueeze", each, [0]) for each in present), axis=0)]


def attention(node: ir.Node, b: Builder) -> Replacement:
    x, weights, bias, mask, past, score_bias = (operand(node, slot) for slot in range(6))
    return packed_attention(node, b, plus(b, b("MatMul", x, weights), bias), mask, score_bias, past)


def multi_head_attention(node: ir.Node, b: Builder) -> Replacement:
    """Keys and values of rank 4 are in heads already, and have their bias."""
    query, key, value, bias, mask, score_bias = (operand(node, slot) for slot in range(6))
    past = [each for each in node.inputs[6:8] if each is not None]
    reads_only(node, 0, 1, 2)
    need(not any(node.inputs[8:]) and len(past) != 1)
    need((rank(query), rank(key), rank(value)) in ((3, 3, 3), (3, 4, 4))[: 1 if past else 2])
    heads, start = [], 0
    for x in (required(node, slot) for slot in range(3)):
        own = (
            None
            if bias is None or rank(x) == 4
            else b("Slice", bias, [start], [start := start + width_of(x)])
        )
        heads.append(x if rank(x) == 4 else _heads(b, plus(b, x, own), attribute(node, "num_heads")))
    return _attend(node, b, heads, mask, score_bias, past)


def group_query_attention(node: ir.Node, b: Builder) -> Replacement:
    """Each sequence has its own length, and ends with its new tokens. A first prompt may end in padding."""
    reads_only(node, 0, 1, 2)
    others = (attribute(node, key) for key in node.attributes.keys() - _GROUP_QUERY_ATTRIBUTES)
    need(not any(node.inputs[11:]) and all(each in (0, -1, "NONE") for each in others))
    count, shared = attribute(node, "num_heads"), attribute(node, "kv_num_heads")
    parts = [operand(node, slot) for slot in range(3)]
    if operand(node, 1) is None:
        depth = width_of(required(node, 0)) // (count + 2 * shared)
        parts = [*b.several(3, "Split", parts[0], [n * depth for n in (count, shared, shared)], axis=2)]
    query, key, value = (_heads(b, x, n) for x, n in zip(parts, (count, shared, shared), strict=True) if x)
    last = b("Reshape", b.cast(required(node, 5), ir.DataType.INT64), [-1, 1])
    total = b("Reshape", b.cast(required(node, 6), ir.DataType.INT64), [1])
    rows, start = b("Unsqueeze", positions(b, query, 2), [0]), None
    if (past := operand(node, 3)) is not None and (dims(past) or ())[2:3] != (0,):
        start = b(
            "Where", b("Equal", total, _length(b, query)), 0, b("Sub", b("Add", last, 1), _length(b, query))
        )
        rows = b("Add", rows, start)
    if attribute(node, "do_rotary"):
        need(operand(node, 9) is None)
        tables, interleaved = (required(node, 7), required(node, 8)), attribute(node, "rotary_interleaved")
        query, key = (_rotated(b, x, rows, tables, interleaved) for x in (query, key))
    if start is not None:
        key, value = (_cached(b, required(node, 3 + n), x, start, total) for n, x in enumerate((key, value)))

    scores = _scores(node, b, query, _repeated(b, key, shared, count))
    if cap := attribute(node, "softcap"):
        scores = b("Mul", b("Tanh", b("Div", scores, cap)), cap)
    scores, keys = plus(b, scores, operand(node, 10)), positions(b, key, 2)
    rows = b("Unsqueeze", rows, [1, 3])
    seen = b("LessOrEqual", keys, rows if attribute(node, "causal", 1) else b("Unsqueeze", last, [1, 3]))
    if (window := attribute(node, "local_window_size", -1)) > 0:
        seen = b("And", seen, b("Greater", keys, b("Sub", rows, window)))
    return [
        _weighted(node, b, b("Where", seen, scores, _LOWEST), _repeated(b, value, shared, count)),
        key,
        value,
    ]


def _cached(b: Builder, past: ir.Value, new: ir.Value, start: ir.Value, total: ir.Value) -> ir.Value:
    """The cache with the new tokens from each sequence's `start` on, and then zeros. It grows to `total`."""
    both, room = b("Concat", past, new, axis=2), _length(b, past)
    places = positions(b, both, 2)
    sources = b("Where", b("Less", places, start), places, b("Add", b("Sub", places, start), room))
    is_filled = b("Unsqueeze", b("Less", sources, _length(b, both)), [1, 3])
    sources = b("Expand", b("Where", is_filled, b("Unsqueeze", sources, [1, 3]), 0), b("Shape", both))
    filled = b("Where", is_filled, b("GatherElements", both, sources, axis=2), 0.0)
    return b("Slice", filled, [0], b("Max", total, room), [2])


def _repeated(b: Builder, heads: ir.Value, shared: int, count: int) -> ir.Value:
    """Each of `shared` heads serves its part of `count`."""
    if shared == count:
        return heads
    copies = b("Expand", b("Unsqueeze", heads, [2]), [1, 1, count // shared, 1, 1])
    batch, rest = (b("Slice", b("Shape", heads), [first], [end]) for first, end in ((0, 1), (2, 4)))
    return b("Reshape", copies, b("Concat", batch, [count], rest, axis=0))


def rotary_embedding(node: ir.Node, b: Builder) -> Replacement:
    """The positions are given for each token, or as the first one."""
    x, places, *tables = (required(node, slot) for slot in range(4))
    need(
        rank(x) in (3, 4) and attribute(node, "scale", 1.0) == 1 and not attribute(node, "is_packed_batching")
    )
    if rank(places) != 2:
        places = b("Unsqueeze", b("Add", positions(b, x, -2), places), [0])
    count = attribute(node, "num_heads", 0) or width_of(x) // (2 * width_of(tables[0]))
    y = _rotated(
        b, x if rank(x) == 4 else _heads(b, x, count), places, tables, attribute(node, "interleaved")
    )
    return y if rank(x) == 4 else b("Reshape", b("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, width_of(x)])


def _rotated(
    b: Builder, heads: ir.Value, places: ir.Value, tables: Sequence[ir.Value], interleaved: bool
) -> ir.Value:
    half = width_of(tables[0])
    cos, sin = (b("Unsqueeze", b("Gather", table, places), [1]) for table in tables)
    if interleaved:
        first, second = (b("Slice", heads, [start], [2 * half], [3], [2]) for start in (0, 1))
    else:
        first, second = (b("Slice", heads, [start], [start + half], [3]) for start in (0, half))
    parts = [
        b("Sub", b("Mul", first, cos), b("Mul", second, sin)),
        b("Add", b("Mul", second, cos), b("Mul", first, sin)),
    ]
    if interleaved:
        pairs = b("Concat", *(b("Unsqueeze", part, [4]) for part in parts), axis=4)
        parts = [b("Reshape", pairs, [0, 0, 0, 2 * half])]
    return b("Concat", *parts, b("Slice", heads, [2 * half], [width_of(heads)], [3]), axis=3)
