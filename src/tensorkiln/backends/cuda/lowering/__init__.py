"""From ONNX nodes to steps. Importing this package fills the table of rules."""

from tensorkiln.backends.cuda.lowering import (
    attention,
    branches,
    einsum,
    gathering,
    movement,
    pointwise,
    pooling,
    products,
    reductions,
    resize,
    sampling,
    scans,
    sorting,
    suppression,
)

__all__ = [
    "attention",
    "branches",
    "einsum",
    "gathering",
    "movement",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "resize",
    "sampling",
    "scans",
    "sorting",
    "suppression",
]
