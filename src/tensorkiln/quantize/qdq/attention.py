"""FP8 attention: Q/DQ nodes on the queries and keys, whose product then runs in FP8.

The probabilities and the values stay in FP16. A fused kernel never holds the normalized probabilities, so it
could not round them as a Q node says.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.graph import tidy
from tensorkiln.graph.precision import is_fp32
from tensorkiln.graph.quant_params import FP8_HEADROOM, QuantParams
from tensorkiln.graph.query import ELEMENTWISE, RESHAPES, ancestors, is_float, is_weight, name, op, operands
from tensorkiln.options import Range
from tensorkiln.quantize.qdq.emit import round_trip


def score_products(graph: ir.Graph) -> list[ir.Node]:
    """The products of two activations that a softmax reads, through scales, biases and masks."""
    scores = [operands(node)[0] for node in graph if op(node) == "Softmax"]
    near = set(ancestors(scores, lambda node: operands(node) if op(node) in ELEMENTWISE | RESHAPES else ()))
    products = (node for node in graph if node in near and op(node) == "MatMul")
    return [node for node in products if all(is_float(x) and not is_weight(x) for x in operands(node))]


def with_fp8_scores(model: ir.Model, extremes: Mapping[str, Range]) -> ir.Model | None:
    """A copy of a portable graph whose queries and keys are FP8. None if it has none with known extremes."""
    model, changed = model.clone(), False
    for node in score_products(model.graph):
        spans = [extremes.get(name(value), (0, math.inf)) for value in operands(node)]
        if not is_fp32(node) and all(math.isfinite(high - low) for low, high in spans):
            for slot, (value, (low, high)) in enumerate(zip(operands(node), spans, strict=True)):
                params = QuantParams.covering(FP8_HEADROOM * low, FP8_HEADROOM * high, DType.FLOAT8)
                node.replace_input_with(slot, round_trip(node, value, params, name(value)))
            changed = True
    tidy(model)
    return model if changed else None
