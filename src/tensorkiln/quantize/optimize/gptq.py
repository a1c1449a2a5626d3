"""GPTQ (Frantar et al. 2022): rounds a layer's weights so that its outputs, not its weights, change least.

Unlike the paper, it uses the inputs' covariance, in diagonal blocks, and corrects the mean error in the bias.
It factors the covariance, not its inverse, which is the form called LDLQ (Chee et al. 2023).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array
from tensorkiln.quantize.calibrate.statistics import Moments
from tensorkiln.quantize.layers import WeightedLayer

_SMALLEST_SCALE = 1e-30
_PANEL = 64
_MOST_SCALES = 32
_SCALE_STEP = 0.004
_SEARCHED_WEIGHTS = 1 << 18  # of one layer, over all the scales that it tries


@dataclass(frozen=True)
class QuantizedWeights:
    """`scales` has one entry for each output channel, and so has `shift`, which the bias must gain."""

    integers: Array
    scales: Array
    shift: Array


@dataclass(frozen=True)
class LayerInputs:
    """A layer's inputs: the mean, and the covariance factored as L · diag(residual) · Lᵀ."""

    mean: Array  # [group, column]
    variance: Array | None = None  # [group, column]
    residual: Array | None = None  # [group, column]: the variance that earlier columns do not explain
    lower: Array | None = None  # [group, block, column, column]

    @classmethod
    def of(cls, moments: Moments) -> Self:
        """The fewer patches there were, the more the covariance is pulled towards its diagonal."""
        if moments.gram is None:
            return cls(moments.mean)
        covariance = moments.covariance().astype(np.float64)
        groups, _, width, _ = covariance.shape
        if not np.isfinite(covariance).all():
            return cls(moments.mean)
        diagonal = np.einsum("...ii->...i", covariance)
        variance = np.maximum(diagonal, 0)
        floor = 1e-4 * variance.mean(axis=(1, 2), keepdims=True) + 1e-30
        diagonal[...] = variance * (1.001 + 0.25 * width / moments.count) + floor
        try:
            lower = np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError:
            return cls(moments.mean)
        pivots = np.einsum("...ii->...i", lower)
        columns = moments.mean.shape[1]
        variance, residual = (part.reshape(groups, -1)[:, :columns] for part in (variance, pivots**2))
        return cls(moments.mean, variance, residual, (lower / pivots[..., None, :]).astype(np.float32))


def weight_scales(matrix: Array, dtype: DType = DType.INT8) -> Array:
    """[group, output channel, 1]. A filter of zeros is exact at any scale, and takes the layer's largest."""
    scales = np.abs(matrix).max(axis=2, keepdims=True) / np.float32(dtype.range[1])
    live = scales > _SMALLEST_SCALE
    return np.where(live, scales, scales.max() if live.any() else np.float32(2**-16))


def quantize_weights(
    layer: WeightedLayer,
    factors: Array,
    offsets: Array,
    inputs: LayerInputs | None,
    dtype: DType = DType.INT8,
) -> QuantizedWeights:
    """For data stored as (value − offset) / factor. Without `inputs`, each weight goes to the nearest."""
    columns = layer.per_column(factors).astype(np.float32)
    matrix = layer.matrix() * columns
    scales = weight_scales(matrix, dtype)
    if inputs is None or inputs.lower is None or inputs.residual is None:
        integers = _nearest(matrix / scales, dtype)
    else:
        factors = np.broadcast_to(columns, (len(matrix), 1, matrix.shape[2]))
        integers, scales = _round_best(matrix, scales, factors, inputs.lower, inputs.residual, dtype)
    exact = matrix / scales
    shift = np.zeros(scales.size, np.float32)
    if inputs is not None:
        means = ((inputs.mean[:, None] - layer.per_column(offsets)) / columns).astype(np.float32)
        shift = ((exact - integers) @ means.swapaxes(1, 2) * scales).reshape(-1)
    return QuantizedWeights(layer.from_matrix(integers.astype(dtype)), scales.reshape(-1), shift)


def _nearest(levels: Array, dtype: DType) -> Array:
    """The nearest values of INT8 or FP8, still as floats."""
    if dtype.is_float:
        return dtype.convert(levels).astype(levels.dtype)
    return np.asarray(np.minimum(np.maximum(np.rint(levels), -127), 127))


def _round_best(
    matrix: Array, scales: Array, factors: Array, lower: Array, residual: Array, dtype: DType
) -> tuple[Array, Array]:
    """Rounds each filter at several scales, and returns the integers and the scale that change it least.

    The error of a short filter is a sum of few terms, so it varies widely from one scale to the next.
    """
    groups, rows, columns = matrix.shape
    count = min(max(_SEARCHED_WEIGHTS // matrix.size, 1), _MOST_SCALES)
    steps = np.arange(count, dtype=np.float32)
    tried = scales[:, None] * (1 + _SCALE_STEP * np.ceil(steps / 2) * (-1) ** steps)[:, None, None]
    exact = (matrix[:, None] / tried).reshape(groups, -1, columns)
    integers, misses = (
        part.reshape(groups, count, rows, -1) for part in _compensate(exact, factors, lower, dtype)
    )
    errors = (
        np.square(misses) @ (residual[:, None] / factors**2)[..., None] * np.square(tried, dtype=np.float64)
    )
    best = errors.argmin(axis=1, keepdims=True)
    return np.take_along_axis(integers, best, 1)[:, 0], np.take_along_axis(tried, best, 1)[:, 0]


def _compensate(exact: Array, factors: Array, lower: Array, dtype: DType) -> tuple[Array, Array]:
    """Rounds the columns from last to first. Each makes up for the errors of those correlated with it.

    Returns the integers, and how far each lies from the number that it was rounded from.
    """
    groups, blocks, width, _ = lower.shape

    def by_block(matrix: Array, fill: float) -> Array:
        padded = np.pad(matrix, ((0, 0), (0, 0), (0, blocks * width - matrix.shape[2])), constant_values=fill)
        return np.ascontiguousarray(padded.reshape(groups, -1, blocks, width).transpose(0, 2, 3, 1))

    def by_row(matrix: Array) -> Array:
        return matrix.transpose(0, 3, 1, 2).reshape(groups, -1, blocks * width)[:, :, : exact.shape[2]]

    weights, columns = by_block(exact, 0), by_block(factors, 1)
    carry = lower.swapaxes(2, 3) * columns / columns.swapaxes(2, 3)  # [to, from]
    errors, integers, misses = (np.zeros_like(weights) for _ in range(3))
    for end in range(width, 0, -_PANEL):
        start = max(end - _PANEL, 0)
        wanted = weights[:, :, start:end] + carry[:, :, start:end, end:] @ errors[:, :, end:]
        for column in range(end - 1, start - 1, -1):
            here, later = slice(column, column + 1), slice(column + 1, end)
            target = carry[:, :, here, later] @ errors[:, :, later]
            target += wanted[:, :, column - start, None]
            integers[:, :, here] = _nearest(target, dtype)
            np.subtract(weights[:, :, here], integers[:, :, here], out=errors[:, :, here])
            np.subtract(target, integers[:, :, here], out=misses[:, :, here])
    return by_row(integers), by_row(misses)
