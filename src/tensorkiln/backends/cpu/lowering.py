"""From a portable graph to a CPU plan."""

from __future__ import annotations

import functools

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.backends.cpu import activations, products, steps
from tensorkiln.backends.cpu.editor import Editor
from tensorkiln.backends.portable import pack_graph
from tensorkiln.engine.cpu_plan import CpuPlan, Session
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph.query import constant, producer

# In order. A rewrite returns the original nodes that now work on integers.
_REWRITES = (
    activations.make_unsigned,
    activations.clamp_as_bytes,
    activations.move_as_bytes,
    products.integer_product,
)
_FIRST_OPSET = 18  # of the operators that the rewrites emit


def lower(model: ir.Model, store: TensorStore, *, integers: bool = True) -> CpuPlan:
    """Leaves `model` unchanged. Without `integers`, Q/DQ nodes keep their plain, floating-point meaning."""
    edit = Editor(model.clone(), store)
    graph = edit.model.graph
    layers = {node: _has_half_weights(node) for node in graph if _is_layer(node)}
    in_integers: set[ir.Node] = set()
    quantized = any(node.op_type == "DequantizeLinear" for node in graph)
    if integers and quantized and model.opset_imports.get("", 0) >= _FIRST_OPSET:
        for rewrite in _REWRITES:
            for node in list(graph):
                edit.anchor = node
                if node.graph is graph:
                    in_integers.update(rewrite(edit, node))
            edit.sweep()
    _forget_dimension_names(graph)
    return CpuPlan(
        steps=tuple(
            _session(edit, piece) if isinstance(piece, ir.Model) else piece
            for piece in steps.cut(edit.model, store)
        ),
        outputs=tuple(value.name or "" for value in graph.outputs),
        layers=tuple(_layer(node, node in in_integers, half) for node, half in layers.items()),
    )


def _is_layer(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return constant(node.inputs[0]) is None
    return node.op_type not in ("QuantizeLinear", "DequantizeLinear")


def _has_half_weights(node: ir.Node) -> bool:
    casts = (producer(value, "Cast") for value in node.inputs)
    weights = (constant(cast.inputs[0]) for cast in casts if cast is not None)
    return any(weight is not None and weight.dtype == np.float16 for weight in weights)


def _layer(node: ir.Node, integer: bool, half: bool) -> Layer:
    precision = "int8" if integer else "fp16" if half else "fp32"
    reason = "" if integer else node.metadata_props.get("tensorkiln.reason", "")
    return Layer(node.name or "", node.op_type, precision, "cpu", reason=reason)


def _forget_dimension_names(graph: ir.Graph) -> None:
    """ONNX Runtime shares buffers between tensors whose dimensions have the same names, true or not."""
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def _session(edit: Editor, piece: ir.Model) -> Session:
    unsigned = pack_graph(piece, edit.store, edit.byte_weights)
    toggled = edit.signed_weights.keys() & unsigned.weights.keys()
    if not toggled:
        return Session(unsigned)
    for name in toggled:
        piece.graph.initializers[name].type = ir.TensorType(ir.DataType.INT8)
    return Session(unsigned, pack_graph(piece, edit.store, unsigned.weights | edit.signed_weights), _probe())


@functools.cache
def _probe() -> bytes:
    """A model that tells whether sums of 255 × 127 come out whole, in a matrix product and a convolution."""
    text = """
        <ir_version: 9, opset_import: ["" : 18]>
        probe (uint8[1, 64, 4, 4] x) => (bool[] exact)
        <uint8 u0 = {0}, int8 s0 = {0}, float one = {1}, float step = {20726.4}, int32 sum = {129540}, int32 q = {100}>
        {
            sums = MatMulInteger(x, matrix)
            bytes = QLinearConv(x, one, u0, filter, one, s0, step, u0)
            least_sum = ReduceMin<keepdims = 0>(sums)
            wide = Cast<to = 6>(bytes)
            least_byte = ReduceMin<keepdims = 0>(wide)
            product_exact = Equal(least_sum, sum)
            conv_exact = Equal(least_byte, q)
            exact = And(product_exact, conv_exact)
        }
    """
    model = onnx.parser.parse_model(text)
    for name, shape in (("matrix", (4, 16)), ("filter", (16, 64, 1, 1))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(shape, 127, np.int8), name))
    return model.SerializeToString(deterministic=True)
