"""The layers that can run in integers, each seen as a matrix of weights for every group of channels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import (
    NORMS,
    attribute,
    constant,
    is_float,
    name,
    op,
    operand,
    producer,
    required,
    weight_axis,
)


@dataclass(frozen=True)
class WeightedLayer:
    """A Conv, ConvTranspose, Gemm or MatMul with constant weights."""

    node: ir.Node
    weight: Array

    @classmethod
    def of(cls, node: ir.Node) -> WeightedLayer | str:
        """The layer, or the reason why this node cannot run in integers."""
        weight = constant(node.inputs[1])
        if weight is None:
            return "its weights are not constant"
        if not is_float(node.inputs[1]):
            return f"the model computes it in {weight.dtype}"
        if constant(node.inputs[0]) is not None or attribute(node, "transA", 0):
            return "its data is constant or transposed"
        if (op(node) == "MatMul" and weight.ndim != 2) or not weight.size:
            return "its weights are not a matrix"
        return cls(node, weight) if np.isfinite(weight).all() else "its weights are not all finite"

    @property
    def name(self) -> str:
        return name(self.node)

    @property
    def data(self) -> ir.Value:
        return required(self.node, 0)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_convolution(self) -> bool:
        return op(self.node) in ("Conv", "ConvTranspose")

    @property
    def channel_axis(self) -> int:
        """Of the data and of the output."""
        return 1 if self.is_convolution else -1

    @property
    def weight_axis(self) -> int:
        return weight_axis(self.node)

    @property
    def groups(self) -> int:
        """A grouped ConvTranspose counts as one group, since ONNX makes its groups share their scales."""
        return int(attribute(self.node, "group", 1)) if op(self.node) == "Conv" else 1

    @property
    def taps(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def is_plain(self) -> bool:
        """Whether its channels can be scaled, and its bias changed, through constants alone."""
        if op(self.node) == "ConvTranspose" and attribute(self.node, "group", 1) != 1:
            return False
        if attribute(self.node, "alpha", 1.0) != 1 or attribute(self.node, "beta", 1.0) != 1:
            return False
        if operand(self.node, 2) is None:
            return True
        bias = constant(self.node.inputs[2])
        return bias is not None and math.prod(bias.shape[:-1]) == 1

    def takes_offsets(self, reading: bool) -> bool:
        """Whether its bias can make up for a constant added to each channel of its output, or of its data."""
        if not self.is_plain or op(self.node) not in ("Conv", "Gemm"):
            return False
        same = attribute(self.node, "auto_pad", "NOTSET").startswith("SAME") and self.taps > 1
        return not (reading and (same or any(attribute(self.node, "pads", ()))))

    def bias(self) -> Array:
        """One number for each output channel. Only for a plain layer."""
        bias = constant(operand(self.node, 2))
        channels = self.weight.shape[self.weight_axis]
        return np.zeros(channels, np.float32) + (0 if bias is None else bias.reshape(-1))

    def matrix(self) -> Array:
        """The weights as [group, output channel, input channel and tap]."""
        weight = np.moveaxis(self.weight, self.weight_axis, 0)
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def from_matrix(self, matrix: Array) -> Array:
        shape = np.moveaxis(self.weight, self.weight_axis, 0).shape
        return np.moveaxis(matrix.reshape(shape), 0, self.weight_axis)

    def per_column(self, per_channel: Array) -> Array:
        """A number for each input channel, laid out to broadcast against `matrix`."""
        if per_channel.size == 1:
            return per_channel.reshape(1, 1, 1)
        return np.repeat(per_channel.reshape(self.groups, 1, -1), self.taps, axis=2)


def is_normed_shortcut(node: ir.Node, value: ir.Value) -> bool:
    """Whether `node` adds a norm's result to something, as the residual of a transformer does.

    Such a sum reads it in float, and unscaled. That leaves the layers free to take its outlier channels
    into their weights (SmoothQuant), and keeps their rounding out of the residual stream.
    """
    return op(node) == "Add" and producer(value, *NORMS) is not None
