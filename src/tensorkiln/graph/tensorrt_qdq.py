"""The Q/DQ operators of TensorRT's own domain, as ModelOpt and Transformer Engine export them, in ONNX's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.build import Builder
from tensorkiln.graph.infer import misfit
from tensorkiln.graph.query import QDQ, attribute, constant, operand
from tensorkiln.graph.sweep import Replacement
from tensorkiln.runtime.operators import find_operator

_OPERATORS = {
    f"TRT_{dtype.label.upper()}{kind}": (kind, dtype) for kind in QDQ for dtype in (DType.FLOAT8, DType.INT4)
}


def is_tensorrt_qdq(node: ir.Node) -> bool:
    """Any domain will do, as in TensorRT. The user's own operator of the same name comes first."""
    return node.op_type in _OPERATORS and find_operator(node.domain, node.op_type) is None


def expand_tensorrt_qdq(node: ir.Node, b: Builder) -> Replacement:
    """They have no zero point, and exporters declare their levels as uint8, for want of the true type."""
    if not is_tensorrt_qdq(node):
        return None
    (kind, dtype), x, scale = _OPERATORS[node.op_type], operand(node, 0), operand(node, 1)
    if x is None or (scales := constant(scale)) is None:
        raise misfit(node, "it needs an input, and a constant scale")
    scales = scales.reshape(()) if scales.size == 1 else scales
    bits = constant(x) if (kind, dtype) == ("DequantizeLinear", DType.FLOAT8) else None
    levels = bits.view(dtype) if bits is not None and bits.dtype.itemsize == 1 else x
    attributes = {key: attribute(node, key) for key in ("axis", "block_size")}
    return b.node(kind, [levels, scales, np.zeros(scales.shape, dtype)], attributes, name=node.name)
