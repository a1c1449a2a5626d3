"""Finds the constant weights of a convolution or a GEMM, as the model stores them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cuda.ir.storage import Recipe
from tensorkiln.engine.dtypes import HALVES, DType
from tensorkiln.engine.weights import Array, TensorStore, TransformKind
from tensorkiln.graph.quant_params import EIGHT_BITS, WORDS, QuantParams
from tensorkiln.graph.query import static_shape
from tensorkiln.graph.stored_weights import dequantized, is_compressed_weight

_WEIGHT_TYPES = (DType.FLOAT32, *HALVES, *EIGHT_BITS, *WORDS)


@dataclass(frozen=True)
class Weights:
    """Floats, or FP8 or int8 with `scales` and, unless they are symmetric, `zero_points` of that shape."""

    recipe: Recipe
    scales: Array | None = None
    zero_points: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.recipe.array.shape)

    @property
    def dtype(self) -> DType:
        return DType(self.recipe.array.dtype.name)

    def then(self, kind: TransformKind, *numbers: int) -> Weights:
        """A step that keeps each weight with its scale, or comes after `by_output`."""
        return dataclasses.replace(self, recipe=self.recipe.then(kind, *numbers))

    def with_tables(self, change: Callable[[Array], Array]) -> Weights:
        """With `change` applied to the scales and to the zero points."""
        tables = (None if table is None else change(table) for table in (self.scales, self.zero_points))
        return Weights(self.recipe, *tables)

    def transpose(self, *order: int) -> Weights:
        return self.then("transpose", *order).with_tables(lambda table: table.transpose(order))

    def centred(self) -> Array:
        """The integers less their zero points."""
        zeros = 0 if self.zero_points is None else self._aligned(self.zero_points).astype(np.int16)
        return self.recipe.array.astype(np.int16) - zeros

    def _aligned(self, table: Array) -> Array:
        return table.reshape(-1, *[1] * (len(self.shape) - 1)) if table.ndim == 1 else table

    def as_floats(self) -> Weights:
        if self.scales is None:
            return self
        levels = self.recipe.array.astype(np.float32) if self.dtype.is_float else self.centred()
        return Weights(Recipe(levels * self._aligned(self.scales).astype(np.float32)))

    def by_output(self) -> Weights:
        """With one scale for each entry of the first axis. Scales along another axis leave only floats."""
        if self.scales is not None and self.scales.size != self.scales.shape[0]:
            return self.as_floats()
        return self.with_tables(lambda table: np.broadcast_to(table.reshape(-1), self.shape[:1]))


def weights_of(value: ir.Value | None) -> Weights | None:
    if value is None:
        return None
    if value.const_value is not None:
        array = value.const_value.numpy()
        return Weights(Recipe(array)) if array.dtype.name in _WEIGHT_TYPES else None
    node = value.producer()
    if (
        node is None
        or node.domain
        or node.op_type not in ("Cast", "Transpose", "Reshape", "DequantizeLinear")
    ):
        return None
    if is_compressed_weight(node):
        return Weights(decompressed(node))
    if (inner := weights_of(node.inputs[0])) is None:
        return None
    if node.op_type == "Transpose":
        return inner.transpose(*node.attributes.get_ints("perm", range(len(inner.shape))[::-1]))
    if node.op_type == "Reshape":
        shape = static_shape(value)
        return inner.then("reshape", *shape) if shape and inner.scales is None else None
    if node.op_type == "Cast":
        return inner if value.dtype == ir.DataType.FLOAT and inner.dtype.is_float else None
    return _dequantized(node, inner)


def decompressed(node: ir.Node) -> Recipe:
    """Weights in blocks or of four bits become floats at load, so that they take the fastest GEMMs."""
    weight = dequantized(node, tables := TensorStore())
    return Recipe(tables[weight.source], weight.steps, tables)


def _dequantized(node: ir.Node, integers: Weights) -> Weights | None:
    array = integers.recipe.array
    if (params := QuantParams.of(node, (*EIGHT_BITS, *WORDS))) is None:
        return None
    if params.dtype in WORDS:
        scales, zero_points = params.arrays(array.ndim)
        return Weights(Recipe((array.astype(np.int32) - zero_points).astype(np.float32) * scales))
    scales, zero_points = params.signed.arrays(array.ndim)
    recipe = integers.recipe.then("toggle_sign") if array.dtype == np.uint8 else integers.recipe
    return Weights(recipe, scales, None if params.is_symmetric else zero_points)
