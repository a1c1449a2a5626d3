"""From ONNX nodes to steps. Importing this package fills the table of rules."""

from tensorkiln.backends.cuda.lowering import (
    gathering,
    movement,
    pointwise,
    pooling,
    products,
    reductions,
    resize,
)

__all__ = ["gathering", "movement", "pointwise", "pooling", "products", "reductions", "resize"]
