"""Precision: calibration, rounding, the accuracy guard, and the portable graph that they produce."""

from tensorkiln.quantize.options import (
    METHODS,
    PRECISIONS,
    TASKS,
    Evaluator,
    PrecisionOptions,
    PrecisionResult,
    Workers,
)
from tensorkiln.quantize.pipeline import apply_precision

__all__ = [
    "METHODS",
    "PRECISIONS",
    "TASKS",
    "Evaluator",
    "PrecisionOptions",
    "PrecisionResult",
    "Workers",
    "apply_precision",
]
