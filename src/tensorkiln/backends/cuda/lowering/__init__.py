"""From ONNX nodes to steps. Importing this package fills the table of rules."""

from tensorkiln.backends.cuda.lowering import (
    branches,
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
    "branches",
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
