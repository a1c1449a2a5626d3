"""The forms in which exporters write attention, as the one that needs the fewest kernels."""

from __future__ import annotations

import math

import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import is_weight, operands, private_producer, rank, required
from tensorkiln.graph.rules.activations import number
from tensorkiln.graph.sweep import Replacement


def scale_the_scores(node: ir.Node, b: Builder) -> Replacement:
    """(q * s) @ (k * t) -> (q @ k) * (s * t), so that queries and keys are read as their GEMM wrote them."""
    if any(is_weight(x) or (rank(x) or 0) < 3 or x.dtype != ir.DataType.FLOAT for x in operands(node)):
        return None
    sides, factors = [], []
    for x in operands(node):
        scaled = private_producer(x, "Mul")
        factor = None if scaled is None else number(scaled)
        is_tame = factor is not None and 2**-10 <= factor <= 1
        sides.append(required(scaled, 0) if scaled and is_tame else x)
        factors += [factor] if factor and is_tame else []
    return b("Mul", b.like(node, *sides).outputs[0], math.prod(factors)) if factors else None
