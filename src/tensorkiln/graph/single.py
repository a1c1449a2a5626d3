"""ONNX Runtime's answers about one node, for what neither NumPy nor ONNX's own rules cover."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from tensorkiln.graph.build import IR_VERSION
from tensorkiln.runtime.cpu import onnx_runtime


def session_for(node: ir.Node, opsets: Mapping[str, int]) -> Any:
    """A session of `node` alone, with outputs o0, o1 and so on. None when ONNX Runtime cannot run it."""
    inputs = [
        None if value is None else ir.Value(name=f"i{slot}", type=value.type, shape=value.shape)
        for slot, value in enumerate(node.inputs)
    ]
    for old, new in zip(node.inputs, inputs, strict=True):
        if old is not None and new is not None:
            new.const_value = old.const_value
    copy = ir.Node(
        node.domain, node.op_type, inputs, list(node.attributes.values()), num_outputs=len(node.outputs)
    )
    for slot, (old, new) in enumerate(zip(node.outputs, copy.outputs, strict=True)):
        new.name = f"o{slot}" if old.name != "" else ""
    given = [value for value in inputs if value is not None]
    graph = ir.Graph(
        [value for value in given if value.const_value is None],
        [value for value in copy.outputs if value.name],
        nodes=[copy],
        initializers=[value for value in given if value.const_value is not None],
        opset_imports={"": opsets[""], node.domain: opsets.get(node.domain, 1)},
        name="single",
    )
    ort = onnx_runtime()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        model = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception:  # ONNX Runtime's errors have no common base
        return None
