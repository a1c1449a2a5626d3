"""The fused operators that ONNX Runtime's optimizers leave, restated in standard ones.

The GPU back end then fuses them in its own way. One that does not fit, such as attention with a quantized
cache, stays as it is, and runs on the CPU.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from tensorkiln.graph import fused_attention
from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import attribute, operand, rank, required
from tensorkiln.graph.restating import (
    CONTRIB,
    Restatement,
    need,
    plus,
    positions,
    reads_only,
    restate,
)
from tensorkiln.graph.sweep import Replacement


def expand_fused(node: ir.Node, b: Builder) -> Replacement:
    """Of these, ONNX Runtime put only SimplifiedLayerNormalization in ONNX's own domain."""
    own = node.domain == ("" if node.op_type == "SimplifiedLayerNormalization" else CONTRIB)
    in_floats = all(v is None or v.dtype not in (None, ir.DataType.DOUBLE) for v in node.inputs)
    return restate(node, b, FUSED_OPERATORS) if own and in_floats else None


def _rms_norm(b: Builder, x: ir.Value, scale: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    deviation = b("Sqrt", b("Add", b("ReduceMean", b("Mul", x, x), axes), epsilon))
    return b("Mul", b("Mul", x, b("Reciprocal", deviation)), scale)


def _simplified_layer_norm(node: ir.Node, b: Builder) -> Replacement:
    reads_only(node, 0)
    need(count := rank(node.inputs[0]) or 0)
    axes = list(range(attribute(node, "axis", -1) % count, count))
    return [_rms_norm(b, required(node, 0), required(node, 1), axes, attribute(node, "epsilon", 1e-5))]


def _skip_layer_norm(node: ir.Node, b: Builder) -> Replacement:
    reads_only(node, 0, 3)
    simplified, epsilon = "Simplified" in node.op_type, attribute(node, "epsilon", 1e-12)
    total = b("Add", plus(b, required(node, 0), operand(node, 3 if simplified else 4)), node.inputs[1])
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
    x = plus(b, required(node, 0), operand(node, 1))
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
    y, kind = plus(b, y, operand(node, 3)), attribute(node, "activation", "Identity")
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
    "Attention": fused_attention.attention,
    "MultiHeadAttention": fused_attention.multi_head_attention,
    "GroupQueryAttention": fused_attention.group_query_attention,
    "RotaryEmbedding": fused_attention.rotary_embedding,
    "SimplifiedLayerNormalization": _simplified_layer_norm,
    "EmbedLayerNormalization": _embed_layer_norm,
    "QuickGelu": _quick_gelu,
    "FusedMatMul": _fused_matmul,
}
