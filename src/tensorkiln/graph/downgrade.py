"""Brings a model of a newer opset down to the opset of cleaned models, as far as its nodes allow.

Runtimes lag behind the standard, and an engine should load on an older install than the one that built it.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from tensorkiln.graph.build import OPSET, Builder
from tensorkiln.graph.control import copy_nodes
from tensorkiln.graph.infer import find_schema, fits
from tensorkiln.graph.query import POOLS, attribute, has_subgraphs, operand, operands, rank
from tensorkiln.graph.sweep import Replacement

# Up to this opset, the only changes of meaning that a node's types and attributes do not show are handled
# here.
_REVIEWED = 29
_REDEFINED = {"MeanVarianceNormalization": 29, "HammingWindow": 29}


def expand_newer(node: ir.Node, b: Builder) -> Replacement:
    """An operator that is newer than our opset becomes the older ones by which ONNX defines it."""
    version = b.opsets[""]
    if version == OPSET or node.domain != "":
        return None
    if node.op_type == "Gemm" and version >= 29:
        return _general_gemm(node, b)
    is_new = find_schema("", node.op_type, OPSET) is None or version >= _REDEFINED.get(
        node.op_type, version + 1
    )
    schema = find_schema("", node.op_type, version)
    if schema is None or not is_new or (definition := _definition(node, schema)) is None:
        return None
    results = list(definition.output)  # an optional one that the node leaves out is not computed
    del definition.output[:]
    function = ir.serde.deserialize_function(definition)
    computed = {value.name: value for inner in function for value in inner.outputs}
    given = {
        name: ir.serde.deserialize_attribute(attr.default_value)
        for name, attr in schema.attributes.items()
        if attr.default_value.name
    }
    given |= node.attributes
    for inner in function.all_nodes():
        for name, attr in list(inner.attributes.items()):
            if attr.ref_attr_name is not None:
                del inner.attributes[name]
                if attr.ref_attr_name in given:
                    inner.attributes[name] = ir.Attr(name, attr.type, given[attr.ref_attr_name].value)
        written_in = function.opset_imports.get("", version)
        inner.name, inner.version = f"{node.name}/{inner.op_type}", written_in if written_in < OPSET else None
        for value in inner.outputs:
            value.name, value.meta["made_up"] = value.name and f"{node.name}/{value.name}", True
    values = {formal: operand(node, slot) for slot, formal in enumerate(function.inputs)}
    b.nodes += copy_nodes(function.graph, values)  # type: ignore[arg-type]
    return [values[computed[name]] if name in computed else None for name in results]


def _definition(node: ir.Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto | None:
    if schema.has_function:  # type: ignore[attr-defined]
        return schema.function_body
    if not schema.has_context_dependent_function or any(value.type is None for value in operands(node)):  # type: ignore[attr-defined]
        return None
    types = [onnx.TypeProto() for _ in node.inputs]
    for kind, value in zip(types, node.inputs, strict=True):
        if value is not None and value.type is not None:
            ir.serde.serialize_type_into(kind, value.type)
            if value.shape is not None:
                ir.serde.serialize_shape_into(kind, value.shape)
    arguments = (
        ir.serde.serialize_node(node).SerializeToString(),
        [kind.SerializeToString() for kind in types],
    )
    try:
        definition = onnx.FunctionProto.FromString(schema.get_context_dependent_function(*arguments))  # type: ignore[attr-defined]
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError):
        return None
    return definition if definition.node else None


def _general_gemm(node: ir.Node, b: Builder) -> Replacement:
    """Since opset 29 its first operand may have any rank."""
    (x, weight, *bias), length = operands(node), rank(node.inputs[0])
    if length in (2, None) or x.dtype is None or not x.dtype.is_floating_point():
        return None
    if attribute(node, "transA", 0) and length > 1:
        x = b("Transpose", x, perm=[*range(length - 2), length - 1, length - 2])
    alpha, beta = (b("CastLike", attribute(node, name, 1.0), x) for name in ("alpha", "beta"))
    y = b("Mul", b("MatMul", x, b("Transpose", weight) if attribute(node, "transB", 0) else weight), alpha)
    return b("Add", y, b("Mul", bias[0], beta)) if bias and attribute(node, "beta", 1.0) else y


def lower_opset(model: ir.Model) -> None:
    """Relabel the model with the oldest opset in which every node means the same."""
    opsets, nodes = model.opset_imports, [node for node in model.graph.all_nodes() if node.domain == ""]
    own, lowest = opsets[""], OPSET
    if own == OPSET:
        return
    for node in nodes:
        while lowest < own and not _means_the_same(node, opsets, lowest):
            lowest += 1
    opsets[""] = lowest
    for node in nodes:
        for name in _idle_attributes(node, own, lowest):
            del node.attributes[name]


def _idle_attributes(node: ir.Node, own: int, version: int) -> list[str]:
    """Those that the older opset lacks, and that are set to their defaults."""
    new, old = find_schema("", node.op_type, own), find_schema("", node.op_type, version)
    if new is None or old is None or new.since_version == old.since_version:
        return []
    added = {name: attr.default_value for name, attr in new.attributes.items() if name not in old.attributes}
    return [
        name
        for name, default in added.items()
        if default.name and attribute(node, name) == ir.serde.deserialize_attribute(default).value
    ]


def _means_the_same(node: ir.Node, opsets: Mapping[str, int], version: int) -> bool:
    new, old = find_schema("", node.op_type, opsets[""]), find_schema("", node.op_type, version)
    if new is None or (old is not None and new.since_version == old.since_version):
        return True
    if old is None or new.since_version > _REVIEWED or node.op_type in _REDEFINED:
        return False
    if (
        node.op_type == "Mod"
        and not attribute(node, "fmod", 0)
        and not (node.outputs[0].dtype or ir.DataType.FLOAT).is_integer()
    ):
        return False
    if node.op_type in ("ScatterElements", "ScatterND") and attribute(node, "reduction") == "mean":
        return False
    if node.op_type in POOLS and attribute(node, "ceil_mode", 0) and version < 22:
        return False
    return has_subgraphs(node) or fits(
        node, old, {**opsets, "": version}, _idle_attributes(node, opsets[""], version)
    )
