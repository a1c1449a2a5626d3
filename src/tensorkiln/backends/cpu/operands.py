"""The two sides of an integer product, and the choice of the weights' type."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import saturation
from tensorkiln.backends.cpu.editor import Editor, Grid
from tensorkiln.engine.weights import Array, Weight
from tensorkiln.graph.query import constant, dims, operand, producer

HALF_INT32 = 2**30  # one half is for the sum, and the other for the bias

# Below these, the test for saturation costs more than the faster kernel saves.
_FEWEST_CHANNELS = 16
_FEWEST_MACS = 4_000_000
_ASSUMED_SIZE = 32  # of a dynamic dimension


@dataclass(frozen=True)
class Activation:
    stored: ir.Value  # uint8
    scale: Array
    zero: Array

    @classmethod
    def of(cls, value: ir.Value | None) -> Activation | None:
        node = producer(value, "DequantizeLinear")
        grid = Grid.of(node, "DequantizeLinear")
        if node is None or grid is None or node.inputs[0] is None or grid.signed or not grid.per_tensor:
            return None
        return cls(node.inputs[0], grid.scale[0], grid.zero[0])


@dataclass(frozen=True)
class Filter:
    """A constant 8-bit operand with one zero point, and one scale for each output channel."""

    array: Array
    scales: Array
    zero: int  # as uint8

    @classmethod
    def of(cls, value: ir.Value | None, channel_axis: int) -> Filter | None:
        """None also when some input could take a sum beyond int32."""
        node = producer(value, "DequantizeLinear")
        grid, array = Grid.of(node, "DequantizeLinear"), constant(operand(node, 0) if node else None)
        if grid is None or array is None or array.ndim < 2 or not array.size or np.ptp(grid.zero):
            return None
        if not grid.per_tensor and grid.axis % array.ndim != channel_axis % array.ndim:
            return None
        channels = array.shape[channel_axis]
        found = cls(array, np.broadcast_to(grid.scale, channels).copy(), int(grid.zero[0]))
        if array.size // channels * 255 * 255 < HALF_INT32:
            return found
        return (
            found if max(map(found.largest_sum, np.moveaxis(array, channel_axis, 0))) < HALF_INT32 else None
        )

    def largest_sum(self, weights: Array) -> int:
        zero = self.zero - 128 * (self.array.dtype == np.int8)
        return int(np.abs(weights.astype(np.int32) - zero).sum(dtype=np.int64)) * 255

    def emit(
        self, edit: Editor, weight: Weight, shape: tuple[int, ...], signed: bool
    ) -> tuple[ir.Value, ir.Value]:
        """The initializers of `weight`, which is this filter rearranged to `shape`, and of its zero point."""
        if signed != (self.array.dtype == np.int8):
            weight = weight.then("toggle_sign")
        dtype = np.dtype(np.int8 if signed else np.uint8)
        return edit.weight(weight, shape, dtype), edit.constant(np.asarray(self.zero - 128 * signed, dtype))


def exact_product(
    edit: Editor,
    x: Activation,
    w: Filter,
    product: Callable[[bool], ir.Value],
    *,
    pixels: ir.Value,
    depth_axis: int,
    spatial_axes: int = 0,
) -> ir.Value:
    """`product(signed)` with the fastest type of weights that gives exact sums.

    `pixels` is the activation with its channels last, which meet `depth_axis` of the filter.
    """
    if edit.signed:
        return product(True)
    assert edit.anchor is not None
    depth, outputs = w.array.shape[depth_axis], len(w.scales)
    sizes = dims(edit.anchor.outputs[0]) or (None,) * 4
    results = math.prod(
        size if isinstance(size, int) else _ASSUMED_SIZE if axis else 1 for axis, size in enumerate(sizes)
    )
    if (
        depth % 2
        or min(depth, outputs) < _FEWEST_CHANNELS
        or results * w.array.size // outputs < _FEWEST_MACS
    ):
        return product(False)
    signed = w.array if w.array.dtype == np.int8 else (w.array ^ np.uint8(128)).view(np.int8)
    risks = saturation.risky_pairs(np.moveaxis(signed, depth_axis, -1))
    if not len(risks[0]):
        return product(True)
    peaks = saturation.channel_peaks(edit, pixels, depth, spatial_axes)
    return saturation.fast_when_exact(edit, risks, peaks, x.zero, product)
