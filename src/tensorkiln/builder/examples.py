"""Inputs for the build's check when there is no data, and what they reveal of given INT8 ranges."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import compile_model
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.query import name, required
from tensorkiln.options import Range
from tensorkiln.quantize.network import measure_shapes
from tensorkiln.quantize.qdq.export import activation_params
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.inputs import example_feeds, example_shapes

# Lengths for the dimensions that nothing states, after the usual guess: those of classifiers, text
# recognisers, detectors and speech models.
_OTHER_SIZES = (224, 48, 32, 64, 640, 1)
_AUDIO_SIZES = (512, 3000, 16000)
_MOST_GUESSED = 1 << 26  # elements of an input. The side of an image would give a volume far more
_MOST_VALUES = 1 << 27  # of the tensors that are looked at
_CLIPPED = 0.05  # of a tensor's energy
_CLIPPED_BY_ENTROPY = 0.3  # that method clips much even of its own data
_COVERED = 0.55  # the least share of the preprocessing's range that the calibrated one must cover
_MISFIT = 4  # how many times wider the calibrated one may be


def examples(engine: Engine) -> Iterator[dict[str, Array]]:
    """Seeded inputs at one size after another, since a model may reject some, and with likely values."""
    usual = example_shapes(engine.inputs, _small_batches(engine))
    stated = {dim for spec in engine.inputs for dim in (spec.shape or ())[: None if spec.range else 1]}
    free = {dim for spec in engine.inputs for dim in spec.shape or () if isinstance(dim, str)} - stated
    sizes = [*_OTHER_SIZES, *_AUDIO_SIZES * (len(free) == 1)] if free else []
    for size in (0, *sizes):
        shapes = {
            spec.name: tuple(
                size if dim in free else n for dim, n in zip(spec.shape, usual[spec.name], strict=True)
            )
            for spec in engine.inputs
            if size and spec.shape
        }
        if any(math.prod(shape) > _MOST_GUESSED for shape in shapes.values()):
            continue
        feeds = example_feeds(engine.inputs, usual | shapes)
        yield {key: _likely(engine, key, array) for key, array in feeds.items()}


def _small_batches(engine: Engine) -> dict[str, tuple[int, ...]]:
    """The tuned shapes, with a batch that the CPU runs quickly."""
    inner = {size for spec in engine.inputs for size in (spec.shape or ())[1:] if isinstance(size, str)}
    spans = {
        spec.name: spec.range
        for spec in engine.inputs
        if spec.range and spec.shape and spec.shape[0] not in inner
    }
    return {name: (max(span.min[0], min(span.opt[0], 2)), *span.opt[1:]) for name, span in spans.items()}


def _likely(engine: Engine, key: str, uniform: Array) -> Array:
    """Noise of moderate contrast, within what the preprocessing gives, or else the calibrated range."""
    low, high = _pixel_range(engine, key) or _calibrated(engine).get(key) or (None, None)
    if low is None or high is None or uniform.dtype.kind != "f":
        return uniform
    noise = np.random.default_rng(0).normal((low + high) / 2, (high - low) / 8, uniform.shape)
    return np.asarray(np.clip(noise, low, high), uniform.dtype)


def _calibrated(engine: Engine) -> dict[str, Range]:
    return dict((engine.data.report.get("calibration") or {}).get("inputs") or {})


def _pixel_range(engine: Engine, key: str) -> Range | None:
    """The values of an image, as the engine's preprocessing gives them to its first input."""
    settings, spec = engine.preprocess, engine.inputs[0]
    if (
        settings is None
        or key != spec.name
        or len(spec.shape or ()) not in (3, 4)
        or "float" not in spec.dtype
    ):
        return None
    ends = (np.array([[0], [255 * (settings.scale or 1 / 255)]]) - settings.mean) / settings.std
    return float(ends.min()), float(ends.max())


def misfit(engine: Engine, cleaned: ir.Model, portable: ir.Model, feeds: Mapping[str, Array]) -> str:
    """Describes the first tensor whose values are at odds with the range that a cache or `ranges` gave it."""
    for key, (low, high) in _calibrated(engine).items():
        if pixels := _pixel_range(engine, key):
            covered = (min(high, pixels[1]) - max(low, pixels[0])) / (pixels[1] - pixels[0])
            if covered < _COVERED or max(map(abs, pixels)) * _MISFIT < max(-low, high):
                return (
                    f"The range of input {key!r} is {low:.3g} to {high:.3g}, but the preprocessing gives "
                    f"values from {pixels[0]:.3g} to {pixels[1]:.3g}."
                )
    spans = {
        name(required(node, 0)): params.span for node, params in activation_params(portable.graph).items()
    }
    keys, room = [], _MOST_VALUES
    for key, shape in measure_shapes(cleaned, dict(feeds)).items():
        if key in spans and (room := room - math.prod(shape)) > 0:
            keys.append(key)
    by_entropy = engine.data.report["calibration"].get("method") == "entropy"
    allowed = _CLIPPED_BY_ENTROPY if by_entropy else _CLIPPED
    results = {**feeds, **compile_model(with_outputs(cleaned, keys))(feeds)}
    for key in keys:
        values, (low, high) = np.nan_to_num(results[key].astype(np.float64), posinf=0, neginf=0), spans[key]
        if np.square(values - values.clip(low, high)).sum() > allowed * np.square(values).sum():
            return (
                f"The range of tensor {key!r} is {low:.3g} to {high:.3g}, but on a made-up input its values "
                f"run from {values.min():.3g} to {values.max():.3g}."
            )
    return ""
