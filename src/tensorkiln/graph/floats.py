"""A model stored in half or double precision computes in float32 inside.

Its inputs and outputs keep their types.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.edit import made_up
from tensorkiln.graph.query import attribute, is_op, operands

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")
_LAYERS = (
    "Conv",
    "ConvTranspose",
    "AveragePool",
    "GlobalAveragePool",
    "BatchNormalization",
    "Resize",
    "LSTM",
    "GRU",
    "RNN",
)


def to_float32(model: ir.Model) -> None:
    """Doubles are narrowed only in a network: elsewhere they tend to hold large integers or exact sums."""
    main = model.graph
    nodes = list(main.all_nodes())
    graphs = [main, *main.subgraphs()]
    values = dict.fromkeys(value for node in nodes for value in (*operands(node), *node.outputs))
    values.update(dict.fromkeys(value for graph in graphs for value in (*graph.inputs, *graph.outputs)))
    foreign = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
    if any(map(_is_double_layer, nodes)):
        foreign.add(ir.DataType.DOUBLE)
    affected = [value for value in values if value.dtype in foreign]
    stored = (attribute(node, "value") for node in nodes if is_op(node, "Constant"))
    if not affected and not any(getattr(tensor, "dtype", None) in foreign for tensor in stored):
        return
    if any(is_op(node, "BitCast") for node in nodes):
        return
    if not all(isinstance(value.type, ir.TensorType) for value in affected):
        return
    promised = [value.dtype for value in main.outputs]
    for node in nodes:
        _convert_attributes(node, foreign)
    for value in affected:
        if value in main.inputs:
            _cast_input(main, value)
            continue
        value.type = ir.TensorType(ir.DataType.FLOAT)
        if value.const_value is not None:
            value.const_value = _converted(value.const_value)
    for slot, dtype in enumerate(promised):
        if dtype is not None and dtype != main.outputs[slot].dtype:
            cast = _cast(main.outputs[slot], dtype)
            main.append(cast)
            main.outputs[slot] = cast.outputs[0]


def _is_double_layer(node: ir.Node) -> bool:
    weighted = is_op(node, "Gemm", "MatMul") and any(
        value.const_value is not None for value in operands(node)
    )
    return (weighted or is_op(node, *_LAYERS)) and any(
        value.dtype == ir.DataType.DOUBLE for value in operands(node)
    )


def _converted(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    with np.errstate(over="ignore"):
        return ir.Tensor(tensor.numpy().astype(np.float32))


def _convert_attributes(node: ir.Node, foreign: set[ir.DataType]) -> None:
    for name, attr in list(node.attributes.items()):
        if node.domain == "" and name in _TYPE_ATTRIBUTES and attribute(node, name) in tuple(foreign):
            node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
        elif attr.type == ir.AttributeType.TENSOR and attr.as_tensor().dtype in foreign:
            node.attributes[name] = ir.AttrTensor(name, _converted(attr.as_tensor()))


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    cast = ir.node("Cast", [value], {"to": int(dtype)}, name=f"{value.name}/Cast")
    made_up(cast.outputs[0], f"{value.name}/{dtype.name.lower()}").type = ir.TensorType(dtype)
    return cast


def _cast_input(graph: ir.Graph, value: ir.Value) -> None:
    readers = value.uses()
    if readers:
        cast = _cast(value, ir.DataType.FLOAT)
        graph.insert_before(graph[0], cast)
        for reader, slot in readers:
            reader.replace_input_with(slot, cast.outputs[0])
