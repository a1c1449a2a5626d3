"""A graph as an engine stores it: ONNX, with its large initializers in the engine's table of tensors."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorkiln.engine.cpu_plan import OnnxGraph
from tensorkiln.engine.dtypes import ENCODED, NIBBLES, STORED_DTYPES
from tensorkiln.engine.encoding import CODINGS, decode
from tensorkiln.engine.errors import EngineFileError
from tensorkiln.engine.weights import Array, TensorStore, Weight

# Shape inference reads small constants, and lists of sizes in particular, from the model itself.
_INLINE_BYTES = 256
_INLINE_INT64_BYTES = 1 << 16


def pack_graph(model: ir.Model, store: TensorStore, recipes: Mapping[str, Weight] | None = None) -> OnnxGraph:
    """Leaves `model` unchanged. An initializer named in `recipes` takes its value from that recipe.

    A graph with `recipes` is for ONNX Runtime, which is given no format that NumPy lacks from outside.
    """
    model, kept = model.clone(), STORED_DTYPES.union(ENCODED if recipes is None else ())
    for node in model.graph.all_nodes():
        while node.inputs and node.inputs[-1] is None:  # these crash a rewrite of ONNX Runtime's
            node.resize_inputs(len(node.inputs) - 1)
    weights: dict[str, Weight] = {}
    for name, value in list(model.graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del model.graph.initializers[name]
            continue
        if recipes and name in recipes:
            weights[name] = recipes[name]
        elif (
            value.const_value is not None
            and _is_large(value.const_value, kept)
            and not value.is_graph_output()
        ):
            weights[name] = store.add(value.const_value.numpy())
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        else:
            continue
        assert value.dtype is not None and value.shape is not None
        value.const_value = ir.ExternalTensor("engine", 0, None, value.dtype, shape=value.shape, name=name)
    return OnnxGraph(ir.to_proto(model).SerializeToString(deterministic=True), weights)


def _is_large(tensor: ir.TensorProtocol, kept: Container[str]) -> bool:
    if tensor.dtype == ir.DataType.STRING or tensor.dtype.numpy().name not in kept:
        return False
    return tensor.nbytes > (_INLINE_INT64_BYTES if tensor.dtype == ir.DataType.INT64 else _INLINE_BYTES)


def _typed(array: Array, value: ir.Value) -> Array:
    """An initializer's values, of which `array` may be the bits."""
    if value.dtype is None or value.shape is None or (dtype := value.dtype.numpy()).name not in ENCODED:
        return array
    if array.dtype.name != CODINGS[dtype.name][0]:
        raise ValueError(f"{value.name!r} is {dtype}, and is stored as {array.dtype}")
    if dtype.name not in NIBBLES:
        return array.view(dtype)
    shape = value.shape.numpy()
    return decode(array, dtype.name)[: math.prod(shape)].reshape(shape).astype(dtype)


def unpack_graph(graph: OnnxGraph, tensors: Mapping[str, Array]) -> ir.Model:
    """The inverse of `pack_graph`. It reads no file, whatever the graph says."""
    try:
        model: ir.Model = ir.from_proto(onnx.ModelProto.FromString(graph.model))
        for name, weight in graph.weights.items():
            value, array = model.graph.initializers[name], weight.resolve(tensors)
            value.const_value = ir.Tensor(_typed(array, value), name=name)
    except (DecodeError, KeyError, ValueError, ir.serde.SerdeError) as error:
        raise EngineFileError(f"The engine's graph is damaged: {error}", "Build the engine again.") from error
    held = [value.const_value for each in model.graphs() for value in each.initializers.values()]
    inner = (node for function in model.functions.values() for node in function.all_nodes())
    for node in (*model.graph.all_nodes(), *inner):
        held += [attribute.value for attribute in node.attributes.values()]
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in held):
        raise EngineFileError("The engine's graph refers to a file outside it.", "Build the engine again.")
    return model
