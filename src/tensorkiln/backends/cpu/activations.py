"""Rewrites around quantized activations. Each gives exactly the integers that the original gives."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu.editor import Editor, Grid
from tensorkiln.graph.query import constant, operand, producer, sole_reader

_MOVES = frozenset(
    """Concat DepthToSpace Expand Flatten Gather MaxPool Reshape Resize Slice Split Squeeze Tile Transpose
    Unsqueeze""".split()  # noqa: SIM905
)


def make_unsigned(edit: Editor, node: ir.Node) -> list[ir.Node]:
    """A per-tensor DQ of int8 activations reads uint8 instead, which the integer kernels need."""
    grid, stored = Grid.of(node, "DequantizeLinear"), operand(node, 0)
    if (
        grid is None
        or stored is None
        or not grid.signed
        or not grid.per_tensor
        or constant(stored) is not None
    ):
        return []
    quantize = producer(stored, "QuantizeLinear")
    source = Grid.of(quantize, "QuantizeLinear")
    if quantize is not None and source is not None and source.per_tensor:
        edit.anchor = quantize
        unsigned = edit.op("QuantizeLinear", quantize.inputs[0], source.scale[0], source.zero[0])
    else:
        wrapped = edit.op("Cast", edit.op("Cast", stored, to=ir.DataType.INT32), to=ir.DataType.UINT8)
        unsigned = edit.op("BitwiseXor", wrapped, np.asarray(128, np.uint8))
    unsigned.dtype, unsigned.shape = ir.DataType.UINT8, stored.shape
    for reader in stored.consumers():
        own = Grid.of(reader, "DequantizeLinear")
        if own is not None and own.per_tensor and reader.graph is node.graph and reader.outputs[0].name:
            edit.anchor = reader
            edit.replace(reader.outputs[0], edit.op("DequantizeLinear", unsigned, own.scale[0], own.zero[0]))
            edit.model.graph.remove(reader, safe=True)
    return []


def clamp_as_bytes(edit: Editor, node: ir.Node) -> list[ir.Node]:
    """Q(Relu(x)) and Q(Clip(x)) clamp after rounding, or not at all where Q saturates at the same bounds."""
    grid, clamp = Grid.of(node, "QuantizeLinear"), producer(operand(node, 0), "Relu", "Clip")
    if grid is None or clamp is None or grid.signed or not grid.per_tensor:
        return []
    if sole_reader(clamp.outputs[0]) is not node:
        return []
    bounds = [0.0 if clamp.op_type == "Relu" else -np.inf, np.inf]
    for index, given in enumerate(clamp.inputs[1:]):
        if (bound := constant(given)) is not None:
            bounds[index] = bound.item()
        elif given is not None:
            return []
    if np.isnan(bounds).any():
        return []
    with np.errstate(over="ignore"):
        steps = np.rint(np.array(bounds, np.float32) / grid.scale)
    low, high = np.clip(steps + grid.zero, 0, 255).astype(np.uint8)
    result = edit.op("QuantizeLinear", clamp.inputs[0], grid.scale[0], grid.zero[0])
    if (low, high) != (0, 255):
        result = edit.op("Clip", result, low, high)
    edit.replace(node.outputs[0], result)
    return [clamp]


def move_as_bytes(edit: Editor, node: ir.Node) -> list[ir.Node]:
    """An operator that only selects values, between a DQ and a Q of one grid, works on the bytes."""
    if node.domain != "" or node.op_type not in _MOVES or not _only_selects(node):
        return []
    count = len(node.inputs) if node.op_type == "Concat" else 1
    sources = [producer(value, "DequantizeLinear") for value in node.inputs[:count]]
    readers = [sole_reader(value) for value in node.outputs]
    grids = [Grid.of(source, "DequantizeLinear") for source in sources]
    grids += [Grid.of(reader, "QuantizeLinear") for reader in readers]
    if not all(
        grid is not None and grid.per_tensor and not grid.signed and grid.same_as(grids[0]) for grid in grids
    ):
        return []
    for index, source in enumerate(sources):
        assert source is not None
        node.replace_input_with(index, source.inputs[0])
    for value, reader in zip(node.outputs, readers, strict=True):
        assert reader is not None
        edit.replace(reader.outputs[0], value)
        value.type = ir.TensorType(ir.DataType.UINT8)
    return [node]


def _only_selects(node: ir.Node) -> bool:
    if node.op_type == "Resize":
        cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
        return node.attributes.get_string("mode", "nearest") == "nearest" and not cropping
    return node.op_type != "MaxPool" or len(node.outputs) == 1
