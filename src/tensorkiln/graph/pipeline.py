"""Turns a model as it was exported into the plain form that the rest of the builder expects."""

from __future__ import annotations

import re

import onnx
import onnx_ir as ir

from tensorkiln.graph import control
from tensorkiln.graph.build import IR_VERSION, OPSET
from tensorkiln.graph.corrections import correct, needs_correction
from tensorkiln.graph.downgrade import expand_newer, lower_opset
from tensorkiln.graph.edit import remove, shape_of
from tensorkiln.graph.floats import to_float32
from tensorkiln.graph.fold import fold, in_memory, lift_constant
from tensorkiln.graph.foreign import type_foreign
from tensorkiln.graph.functions import inline_functions
from tensorkiln.graph.fused_operators import expand_fused
from tensorkiln.graph.plugins import PLUGINS, expand_plugin, is_plugin
from tensorkiln.graph.quantized_operators import expand_quantized
from tensorkiln.graph.query import dims, is_op, is_read, rank
from tensorkiln.graph.rules import RULES
from tensorkiln.graph.rules.noops import scalar_arguments
from tensorkiln.graph.sizes import OPAQUE
from tensorkiln.graph.sweep import Sweep
from tensorkiln.graph.tensorrt_qdq import expand_tensorrt_qdq, is_tensorrt_qdq
from tensorkiln.graph.tidy import compute_outputs, sort, tidy
from tensorkiln.graph.transposes import cancel_transposes
from tensorkiln.graph.upgrade import upgrade

_MOST_ROUNDS = 6


def clean(model: ir.Model) -> ir.Model:
    """Clean `model` in place, and return it. Its inputs and outputs keep their names, order and types."""
    graph = model.graph
    promised = [(value.name or "", rank(value)) for value in graph.outputs]
    _prepare(model)
    to_float32(model)
    opsets = model.opset_imports
    sweep = Sweep(
        opsets,
        prepare=(
            lift_constant,
            upgrade,
            expand_plugin,
            expand_tensorrt_qdq,
            expand_quantized,
            expand_fused,
            scalar_arguments,
        ),
        general=(type_foreign, expand_newer, fold),
        rules=RULES,
        enter=control.enter,
    )
    # One sweep does nearly everything. More are for what its removals uncover, such as a layer whose
    # second reader was a Shape.
    for _ in range(_MOST_ROUNDS):
        if not (sweep.run(graph) | cancel_transposes(graph, opsets)):
            break
    else:
        sweep.run(graph)
    tidy(model, [name for name, _ in promised])
    for value, (_, length) in zip(graph.outputs, promised, strict=True):
        if value.shape is None and length is not None:
            value.shape = ir.Shape([None] * length)
    lower_opset(model)
    used = {"", *(node.domain for node in graph.all_nodes())}
    for domain in set(opsets) - used:
        del opsets[domain]
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    model.ir_version = max(IR_VERSION, onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))
    return model


def for_onnx_runtime(model: ir.Model) -> ir.Model:
    """A copy that ONNX Runtime runs as the specification says.

    Beside the faults in `corrections.py`, it fills in no Dropout mask before opset 12. It has none of
    TensorRT's plugins and Q/DQ operators.
    """
    model = model.clone()
    nodes, is_old = list(model.graph.all_nodes()), model.opset_imports.get("", OPSET) < 12
    masks = (mask for node in nodes if is_old and is_op(node, "Dropout") for mask in node.outputs[1:])
    restated = any(needs_correction(node) or is_plugin(node) or is_tensorrt_qdq(node) for node in nodes)
    if restated or any(map(is_read, masks)):
        names = [value.name or "" for value in model.graph.outputs]
        _prepare(model)
        sweep = Sweep(
            model.opset_imports,
            prepare=(lift_constant, upgrade, expand_plugin, expand_tensorrt_qdq),
            general=(correct,),
            rules={},
            enter=control.enter,
        )
        sweep.run(model.graph, strict=False)
        tidy(model, names)
        model.ir_version = max(model.ir_version, IR_VERSION)
    return model


def _prepare(model: ir.Model) -> None:
    """Inline and sort, free the constants from their graphs, and forget shapes that may be stale."""
    main = model.graph
    inline_functions(model)
    sort(model)
    version = model.opset_imports.get("", OPSET)
    model.opset_imports[""] = max(version, OPSET)
    for graph in [main, *main.subgraphs()]:
        for value in list(graph.initializers.values()):
            if value.const_value is not None:
                value.const_value = tensor = in_memory(value.const_value)
                value.type, value.shape = ir.TensorType(tensor.dtype), shape_of(tensor)
        variable = [value for value in graph.inputs if value.const_value is None]
        graph.inputs[:] = variable
        compute_outputs(graph)
        graph.initializers.clear()
    for node in reversed(list(main.all_nodes())):
        remove(node)
    for node in main.all_nodes():
        node.name = node.name or (node.outputs[0].name if node.outputs else None)
        node.version = version if node.domain == "" and version < OPSET else None
        node.doc_string = None
        for key in [key for key in node.metadata_props if not key.startswith("tensorkiln.")]:
            del node.metadata_props[key]
        for value in node.outputs:
            value.const_value = None
            value.meta.pop("contents", None)
            value.metadata_props.clear()
            if node.domain in ("", "ai.onnx.ml") or node.op_type in PLUGINS:
                value.shape = None
            elif (shape := dims(value)) is not None:
                value.shape = ir.Shape(
                    [None if isinstance(size, str) and OPAQUE in size else size for size in shape]
                )
    name_input_sizes(main)


def name_input_sizes(graph: ir.Graph) -> None:
    """Give each dynamic dimension of the inputs a name that is an identifier.

    Inputs that share a name share the size. Within one input a repeated name is taken for a placeholder.
    """
    renamed: dict[str, str] = {}
    taken = {size for value in graph.inputs for size in dims(value) or () if isinstance(size, str)}

    def unused(stem: str) -> str:
        name = re.sub(r"\W+", "_", stem, flags=re.ASCII).replace(OPAQUE, "Size").strip("_")
        name = name if name.isidentifier() else f"d{name}"
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    for value in graph.inputs:
        if (shape := dims(value)) is None:
            continue
        result: list[int | str] = []
        for axis, size in enumerate(shape):
            if isinstance(size, int) and size >= 0:
                result.append(size)
            elif not isinstance(size, str) or size in ("", "?", "None", "-1") or size in shape[:axis]:
                result.append(
                    unused("batch" if axis == 0 and len(graph.inputs) == 1 else f"{value.name}_{axis}")
                )
            elif size.isascii() and size.isidentifier() and OPAQUE not in size:
                result.append(size)
            else:
                result.append(renamed[size] if size in renamed else renamed.setdefault(size, unused(size)))
        value.shape = ir.Shape(result)
