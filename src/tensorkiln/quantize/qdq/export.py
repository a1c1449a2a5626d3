"""Restates a portable graph as the Q/DQ model that another runtime wants."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.errors import OptionError
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.branches import close_branches, open_branches
from tensorkiln.graph.edit import make_constant, set_constant_input
from tensorkiln.graph.quant_params import BYTES, WORDS, QuantParams, per_tensor_params
from tensorkiln.graph.query import (
    QDQ,
    WEIGHTED,
    attribute,
    constant,
    moved_inputs,
    name,
    op,
    operand,
    producer,
    required,
    sole_reader,
    upstream,
)
from tensorkiln.graph.stored_weights import levels_type
from tensorkiln.options import Range
from tensorkiln.quantize.qdq.emit import round_trip, stored_form

_HEADROOM = 1.25
_NOT_IN_TENSORRT = ("ConvInteger", "MatMulInteger", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def for_tensorrt(portable: ir.Model) -> ir.Model:
    """Symmetric int8 or FP8 with no zero point, and weights as float, Q, DQ.

    A tensor that is never negative loses half of its levels, since TensorRT has no unsigned type.
    """
    model = portable.clone()
    open_branches(model)
    quantizers = activation_params(model.graph)
    reaches = {node: _symmetric_scale(params) for node, params in quantizers.items()}
    for members in _sharing(model.graph, quantizers):
        reaches.update(dict.fromkeys(members, max(reaches[member] for member in members)))
    for node, params in quantizers.items():
        source = required(node, 0)
        if params.span[0] == 0 and op(source.producer()) in (*WEIGHTED, "Add"):
            # Quantizers drop a ReLU that an unsigned type implies.
            node.replace_input_with(0, Builder.before(node, name(source))("Relu", source))
        _set_params(node, QuantParams(DType.INT8, (reaches[node],), (0,)))
    for node in _integer_weights(model.graph, (DType.INT8, DType.FLOAT8)):
        integers, scale = (np.asarray(constant(value), np.float32) for value in node.inputs[:2])
        axis, stem = attribute(node, "axis", 1), name(required(node, 0))
        weights = integers * scale.reshape([-1 if i == axis else 1 for i in range(integers.ndim)])
        node.replace_input_with(
            0, Builder.before(node, stem)("QuantizeLinear", weights, *node.inputs[1:], axis=axis)
        )
    model = _finish(model)
    for node in model.graph.all_nodes():
        if node.op_type in _NOT_IN_TENSORRT or (op(node) in QDQ and not _suits_tensorrt(node)):
            raise OptionError(
                f"TensorRT cannot take {name(node)!r} ({node.op_type}), of the model's own quantization.",
                hint="Build the engine from the float model with calibration data, and export that.",
            )
    return model


def _suits_tensorrt(node: ir.Node) -> bool:
    """A signed type, with no zero point or one of 0."""
    zeros = np.zeros(1) if operand(node, 2) is None else constant(node.inputs[2])
    symmetric = zeros is not None and not zeros.astype(np.float32).any()
    return symmetric and levels_type(node) in (DType.INT8, DType.FLOAT8, DType.INT4)


def for_onnxruntime(portable: ir.Model, ranges: Mapping[str, Range]) -> ir.Model:
    """uint8 throughout, whose GEMMs are exact on every x86 processor, and a Q after each convolution.

    ONNX Runtime runs a convolution in integers only if a Q follows, so the sums ahead of a residual or a
    smooth activation are quantized once more than in the engine. `ranges` are of the source model's tensors.
    """
    model = portable.clone()
    open_branches(model)
    quantizers = activation_params(model.graph)
    feeding = upstream(required(node, 0) for node in quantizers)
    for node, following in itertools.pairwise(list(model.graph)):
        if (
            op(node) == "Conv"
            and node in feeding
            and all(
                QuantParams.of(producer(v, "DequantizeLinear"), (*BYTES, *WORDS)) for v in node.inputs[:2]
            )
        ):
            _quantize_result(node, following, quantizers, ranges)
    for node, params in activation_params(model.graph).items():
        _set_params(node, params.as_type(DType.UINT8))
    for node in _integer_weights(model.graph):
        for slot in (0, 2):
            set_constant_input(
                node, slot, np.asarray(constant(node.inputs[slot])).view(np.uint8) ^ np.uint8(128)
            )
    for node in model.graph:
        if op(node) == "QuantizeLinear" and levels_type(node) == DType.FLOAT8:
            node.resize_inputs(2)  # see `graph/corrections.py`
            node.attributes["output_dtype"] = ir.AttrInt64("output_dtype", DType.FLOAT8.onnx)
    return _finish(model)


def activation_params(graph: ir.Graph) -> dict[ir.Node, QuantParams]:
    """The Q nodes of activations that have one constant scale, and that only DQ nodes of that scale read."""
    quantizers = {}
    for node in graph:
        if (params := per_tensor_params(node, "QuantizeLinear")) and constant(node.inputs[0]) is None:
            result = node.outputs[0]
            restored = (
                per_tensor_params(reader, "DequantizeLinear") == params for reader in result.consumers()
            )
            if all(restored) and not result.is_graph_output():
                quantizers[node] = params
    return quantizers


def _symmetric_scale(params: QuantParams) -> float:
    low, high = params.span
    return params.scale if params.dtype == DType.INT8 and params.is_symmetric else max(-low / 128, high / 127)


def _sharing(graph: ir.Graph, quantizers: Mapping[ir.Node, QuantParams]) -> list[set[ir.Node]]:
    """The Q nodes on both sides of operators that only move values, which TensorRT wants at one scale."""
    groups = {node: {node} for node in quantizers}
    for node in graph:
        restoring = (producer(value, "DequantizeLinear") for value in moved_inputs(node))
        near = [required(one, 0).producer() for one in restoring if one is not None]
        near += [reader for value in node.outputs for reader in value.consumers()] if near else []
        joined = set[ir.Node]().union(*(groups[one] for one in near if one in groups))
        groups.update(dict.fromkeys(joined, joined))
    return list({id(group): group for group in groups.values()}.values())


def _set_params(quantize: ir.Node, params: QuantParams) -> None:
    stored = quantize.outputs[0]
    for node in (quantize, *stored.consumers()):
        for slot, array in enumerate(params.arrays(), start=1):
            set_constant_input(node, slot, array)
    quantize.attributes.pop("output_dtype", None)
    stored.type = ir.TensorType(ir.DataType(params.dtype.onnx))


def _integer_weights(graph: ir.Graph, dtypes: tuple[DType, ...] = (DType.INT8,)) -> list[ir.Node]:
    found = []
    for node in graph:
        if op(node) == "DequantizeLinear" and not attribute(node, "block_size", 0):
            integers, scale, zero = (constant(operand(node, slot)) for slot in range(3))
            if integers is not None and scale is not None and zero is not None:
                found += [node] if integers.dtype.name in dtypes and not zero.any() else []
    return found


def _quantize_result(
    conv: ir.Node,
    following: ir.Node,
    quantizers: Mapping[ir.Node, QuantParams],
    ranges: Mapping[str, Range],
) -> None:
    result = conv.outputs[0]
    if result.is_graph_output() or _next_params(result, quantizers) is not None:
        return
    add = sole_reader(result)
    skips = (
        producer(value, "DequantizeLinear") for value in (add.inputs if add and op(add) == "Add" else ())
    )
    skip = next((per_tensor_params(one, "DequantizeLinear") for one in skips if one is not None), None)
    if (
        add is not None
        and skip is not None
        and (total := _next_params(add.outputs[0], quantizers)) is not None
    ):
        params = QuantParams.covering(total.span[0] - skip.span[1], total.span[1] - skip.span[0])
    elif name(result) in ranges and stored_form(result) is None:
        low, high = ranges[name(result)]
        params = QuantParams.covering(_HEADROOM * low, _HEADROOM * high)
    else:
        return
    readers = list(result.uses())
    restored = round_trip(following, result, params, name(result))
    for reader, slot in readers:
        reader.replace_input_with(slot, restored)


def _next_params(value: ir.Value, quantizers: Mapping[ir.Node, QuantParams]) -> QuantParams | None:
    """The parameters that the value is quantized with at once, or after a clamp."""
    reader = sole_reader(value)
    if reader is not None and op(reader) in ("Relu", "Clip"):
        reader = sole_reader(reader.outputs[0])
    return None if reader is None else quantizers.get(reader)


def _finish(model: ir.Model) -> ir.Model:
    """Weights stored in half precision become float32 again, and our notes on the nodes go."""
    for node in list(model.graph):
        half = constant(node.inputs[0]) if op(node) == "Cast" else None
        result = node.outputs[0]
        if half is not None and result.dtype == ir.DataType.FLOAT and not result.is_graph_output():
            result.replace_all_uses_with(make_constant(half.astype(np.float32), name(result)))
    tidy(model)
    model = close_branches(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()
    return model
