"""Draws im2col patches from a layer's data at random output positions, on the host or inside the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder
from tensorkiln.graph.query import attribute, op
from tensorkiln.quantize.layers import WeightedLayer


@dataclass(frozen=True)
class _Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    auto_pad: str
    transposed: bool

    @functools.cached_property
    def sources(self) -> Array:
        """[tap, output position]: the input position that is read, or -1 for padding."""
        size, stride, (before, after) = self.size, self.stride, self.pads
        span, taps = self.dilation * (self.kernel - 1) + 1, np.arange(self.kernel)[:, None] * self.dilation
        if self.auto_pad.startswith("SAME"):
            total = max(
                span - stride if self.transposed else (-(-size // stride) - 1) * stride + span - size, 0
            )
            before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        if self.transposed:
            spread = np.arange(max((size - 1) * stride + span - before - after, 1)) + before - taps
            read = np.where(spread % stride == 0, spread // stride, -1)
        else:
            read = np.arange(max((size + before + after - span) // stride + 1, 1)) * stride - before + taps
        return np.where((read >= 0) & (read < size), read, -1)


@dataclass(frozen=True)
class Windows:
    """Where a layer reads data of one shape, whatever its channels. A matrix product has only rows."""

    rows: int
    axes: tuple[_Axis, ...]

    @classmethod
    def of(cls, layer: WeightedLayer, shape: Sequence[int]) -> Windows:
        if not layer.is_convolution:
            return cls(math.prod(shape[:-1]), ())
        node, rank = layer.node, len(shape) - 2
        strides, dilations = (attribute(node, key, [1] * rank) for key in ("strides", "dilations"))
        pads = attribute(node, "pads", [0] * 2 * rank)
        kind = attribute(node, "auto_pad", "NOTSET"), op(node) == "ConvTranspose"
        ends = zip(pads[:rank], pads[rank:], strict=True)
        axes = zip(shape[2:], layer.weight.shape[2:], strides, dilations, ends, strict=True)
        return cls(shape[0], tuple(_Axis(*axis, *kind) for axis in axes))

    @property
    def extents(self) -> tuple[int, ...]:
        return self.rows, *(axis.sources.shape[1] for axis in self.axes)

    def draw(self, count: int, seed: int) -> Array:
        """[tap, position], at up to `count` positions: an index into a channel, or -1 for padding."""
        total, rng = math.prod(self.extents), np.random.default_rng(seed)
        chosen = np.arange(total) if total <= count else np.sort(rng.choice(total, count, replace=False))
        row, *positions = np.unravel_index(chosen, self.extents)
        index, inside = row[None], np.ones((1, len(row)), bool)
        for axis, position in zip(self.axes, positions, strict=True):
            read = axis.sources[:, position]
            index = (index[:, None] * axis.size + read).reshape(-1, len(row))
            inside = (inside[:, None] & (read >= 0)).reshape(-1, len(row))
        return np.where(inside, index, -1)


def gather(b: Builder, layer: WeightedLayer, data: ir.Value, channels: int, index: ir.Value) -> ir.Value:
    """What `take` does, as nodes."""
    if not layer.is_convolution:
        return b("Gather", b("Reshape", data, [-1, channels]), index, axis=0)
    planes = b("Transpose", b("Reshape", data, [0, channels, -1]), perm=[1, 0, 2])
    return b("Gather", b("Reshape", planes, [channels, -1]), index, axis=1)


def take(layer: WeightedLayer, data: Array, index: Array) -> Array:
    if not layer.is_convolution:
        return data.reshape(-1, data.shape[-1]).take(index, axis=0)
    return np.moveaxis(data, 0, 1).reshape(data.shape[1], -1).take(index, axis=1)


def as_patches(layer: WeightedLayer, taken: Array, index: Array) -> Array:
    """[group, column of the layer's matrix, position]. Positions past those of `index` are dropped."""
    count = index.shape[1]
    if not layer.is_convolution:
        return taken[:, :count].swapaxes(1, 2)
    return np.asarray(taken[..., :count] * (index >= 0)).reshape(layer.groups, -1, count)
