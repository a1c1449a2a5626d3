"""Per-token quantization, in standard operators: each row of a linear layer's data has a scale of its own.

The row is divided by its largest magnitude ahead of an ordinary Q node, and its sums are multiplied by that.
"""

from __future__ import annotations

import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.graph import Builder
from tensorkiln.graph.edit import take_over_result
from tensorkiln.graph.precision import FP32_OUTPUTS, keep_fp32
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.graph.query import operand

UNIT_RANGE = QuantParams(DType.INT8, (1 / 127,), (0,))
_LEAST_PEAK = 1e-20  # for a row of zeros


def row_peaks(b: Builder, x: ir.Value, least: float = _LEAST_PEAK) -> ir.Value:
    magnitudes = b("Abs", x)
    keep_fp32(b.nodes[-1], "it finds the scale of each token", FP32_OUTPUTS)
    return b("Clip", b("ReduceMax", magnitudes, [-1]), least)


def rescale(layer: ir.Node, peaks: ir.Value) -> ir.Node:
    """Multiplies a MatMul's or a Gemm's sums, ahead of its bias. Returns the node that now has its result."""
    result, bias = layer.outputs[0], operand(layer, 2)
    b, readers = Builder.after(layer), list(result.uses())
    layer.resize_inputs(2)
    scaled = b("Mul", result, peaks)
    take_over_result(result, scaled if bias is None else b("Add", scaled, bias), readers)
    return b.nodes[-1]
