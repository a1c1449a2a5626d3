"""Replaces calls of the model's own functions by their bodies."""

from __future__ import annotations

import graphlib

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from tensorkiln.engine.errors import ModelError
from tensorkiln.graph.infer import find_schema
from tensorkiln.runtime.operators import find_operator

_MOST_NODES = 1_000_000


def inline_functions(model: ir.Model) -> None:
    """A function stays a node of its own when the user has registered an operator of its name."""
    for key in [key for key in model.functions if find_operator(key[0], key[1]) is not None]:
        del model.functions[key]
    if not model.functions:
        return
    _require_bounded(model)
    _share_opsets(model)
    try:
        InlinePass()(model)
    except (ValueError, AssertionError, IndexError, RuntimeError) as error:
        raise ModelError(
            f"The model's functions cannot be inlined: {error}", hint="Export the model again."
        ) from error
    model.functions.clear()


def _share_opsets(model: ir.Model) -> None:
    """A function may import another version than the model, if each of its operators is the same in both."""
    for function in model.functions.values():
        nodes = [node for node in function.all_nodes() if node.op_identifier() not in model.functions]
        for domain, own in list(function.opset_imports.items()):
            shared = model.opset_imports.setdefault(domain, own)
            if all(_is_same(node, own, shared) for node in nodes if node.domain == domain):
                function.opset_imports[domain] = shared


def _is_same(node: ir.Node, *versions: int) -> bool:
    first, second = (find_schema(node.domain, node.op_type, version) for version in versions)
    return first is not None and second is not None and first.since_version == second.since_version


def _require_bounded(model: ir.Model) -> None:
    """Functions that call one another can stand for more nodes than any memory holds."""
    calls = {
        key: [node.op_identifier() for node in function.all_nodes()]
        for key, function in model.functions.items()
    }
    sizes: dict[ir.OperatorIdentifier, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes[callee] for callee in calls[key]) if key in calls else 1
    except graphlib.CycleError as error:
        raise ModelError(
            "The model's functions call one another without end.", hint="Export the model again."
        ) from error
    if sum(sizes.get(node.op_identifier(), 0) for node in model.graph.all_nodes()) > _MOST_NODES:
        raise ModelError(
            f"The model's functions stand for more than {_MOST_NODES:,} nodes.",
            hint="Write repetition as a Loop.",
        )
