"""Builds one engine. It imports no PyTorch, so its process starts quickly."""

import time
import warnings

import numpy as np
import onnx

import tensorkiln as tk


def build(model, calibration, path, batch, precision, target):
    """Needs no GPU, so many can run at once. The outputs are checked later, on the GPU."""
    samples = np.load(calibration)
    name = onnx.load(model, load_external_data=False).graph.input[0].name
    options = {"shapes": {name: (batch, *samples.shape[1:])}, "precision": precision, "check": False}
    if precision == "int8":
        # Random weights have no accuracy to guard, and no layer may leave INT8 for its sake.
        options |= {"calibration": samples, "method": "minmax", "max_drop": 1.0}
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
        engine = tk.build(model, device="cpu", targets=[target], **options)
    _save(engine, path, "build_seconds", start)


def tune(path):
    """Compiles the engine's graph again, this time timing its tactics."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
        engine = tk.load(path, device="cuda", recompile=True)
    _save(engine, path, "tuning_seconds", start)


def _save(engine, path, step, start):
    with engine:
        engine.metadata[step] = f"{time.perf_counter() - start:.1f}"
        engine.save(path)
