"""A generator for each operator that has a GPU kernel. Each module enters its own in `LAYERS`."""

from tests.random_graphs.layers import (
    control_flow,
    conv_matmul,
    elementwise,
    indexing,
    integer_gemm,
    movement,
    random_numbers,
    recurrent,
    reductions,
    sampling,
    signals,
)
from tests.random_graphs.layers.table import LAYERS, add_layer, grow

__all__ = [
    "LAYERS",
    "add_layer",
    "control_flow",
    "conv_matmul",
    "elementwise",
    "grow",
    "indexing",
    "integer_gemm",
    "movement",
    "random_numbers",
    "recurrent",
    "reductions",
    "sampling",
    "signals",
]
