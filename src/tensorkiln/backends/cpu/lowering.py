"""From a portable graph to a CPU plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.backends.cpu import (
    activations,
    custom_operators,
    encoded_weights,
    gemm,
    integer_operators,
    prelu,
    saturation,
)
from tensorkiln.backends.cpu.builder import CpuBuilder
from tensorkiln.backends.portable import pack_graph
from tensorkiln.engine.cpu_plan import CpuPlan, OperatorCall, Session
from tensorkiln.engine.dtypes import HALVES, DType
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.weights import Array, TensorStore
from tensorkiln.graph import tidy
from tensorkiln.graph.branches import close_branches, open_branches, with_branches
from tensorkiln.graph.build import Builder
from tensorkiln.graph.edit import remove
from tensorkiln.graph.pipeline import for_onnx_runtime
from tensorkiln.graph.precision import REASON, PrecisionPlan, plan_precision
from tensorkiln.graph.query import constant, is_op, producer
from tensorkiln.graph.stored_weights import weight_type
from tensorkiln.runtime.cpu import CpuProgram, signed_weights_are_exact

Run: TypeAlias = Callable[[Mapping[str, Array]], dict[str, Array]]
_Rewrite: TypeAlias = Callable[[CpuBuilder, ir.Node], list[ir.Node]]
# In order. A rewrite returns the original nodes that now work on integers.
_REWRITES = (
    activations.make_unsigned,
    activations.clamp_as_bytes,
    activations.move_as_bytes,
    gemm.integer_gemm,
)
_FIRST_OPSET = 18  # of the operators that the rewrites emit


def lower(model: ir.Model, store: TensorStore, *, integers: bool = True) -> CpuPlan:
    """Leaves `model` unchanged. Without `integers`, Q/DQ nodes keep their plain, floating-point meaning."""
    rewrites = _rewrites(model, integers)
    lowered = for_onnx_runtime(model)
    notes = {
        node.name: node.metadata_props for node in lowered.graph.all_nodes()
    }  # a rewrite may add a reason
    found, in_integers, has_weights = _lower(lowered, store, rewrites, signed=False)
    if has_weights:
        signed = _lower(for_onnx_runtime(model), store, rewrites, signed=True)[0]
        found = [
            Session(step.graph, other.graph, saturation.probe())
            if isinstance(step, Session) and isinstance(other, Session)
            else step
            for step, other in zip(found, signed, strict=True)
        ]
    plan = plan_precision(model, "fp32")
    return CpuPlan(
        steps=tuple(found),
        outputs=tuple(value.name or "" for value in model.graph.outputs),
        layers=tuple(
            _layer(node, node.name in in_integers, notes.get(node.name, {}), plan)
            for outer in model.graph
            for node in with_branches(outer)
            if _is_layer(node)
        ),
    )


def compile_model(
    model: ir.Model, *, integers: bool = True, threads: int | None = None, keeps_memory: bool = False
) -> Run:
    """A function that runs `model`, for the measurements and checks of a build."""
    store, signed = TensorStore(), signed_weights_are_exact(saturation.probe())
    steps = _lower(for_onnx_runtime(model), store, _rewrites(model, integers), signed)[0]
    plan = CpuPlan(tuple(steps), tuple(value.name or "" for value in model.graph.outputs), ())
    return CpuProgram(plan, store, threads, transient=True, keeps_memory=keeps_memory).run


def _rewrites(model: ir.Model, integers: bool) -> Sequence[_Rewrite]:
    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())
    return _REWRITES if integers and quantized and model.opset_imports.get("", 0) >= _FIRST_OPSET else ()


def _lower(
    model: ir.Model, store: TensorStore, rewrites: Sequence[_Rewrite], signed: bool
) -> tuple[list[Session | OperatorCall], set[str | None], bool]:
    """The steps, the nodes that now work on integers, and whether any has weights whose type was chosen."""
    b, in_integers = CpuBuilder(model, store, signed), set[str | None]()
    own = list(filter(integer_operators.multiplies_integers, model.graph.all_nodes()))
    for node in own:
        integer_operators.unsign_weights(b, node)
        in_integers.add(node.name)
    if rewrites:
        open_branches(model)
    for rewrite in rewrites:
        for node in list(model.graph):
            if node.graph is model.graph:
                b.anchor = node
                in_integers.update(each.name for each in rewrite(b, node))
        for node in reversed(list(model.graph)):
            remove(node)
    has_weights = bool(b.recipes)
    is_current = model.opset_imports.get("", 0) >= _FIRST_OPSET
    restated = is_current and any([encoded_weights.rewrite(b), prelu.rewrite(b)])
    if _unshare_dequantizers(model.graph) or rewrites or own or restated:
        tidy(model)
    recipes = {value.name or "": recipe for value, recipe in b.recipes.items()}
    model = close_branches(model)
    _forget_dimension_names(model.graph)
    pieces = custom_operators.cut(model, store)
    steps = [
        Session(pack_graph(each, store, recipes)) if isinstance(each, ir.Model) else each for each in pieces
    ]
    return steps, in_integers, has_weights


def _unshare_dequantizers(graph: ir.Graph) -> bool:
    """ONNX Runtime moves a Transpose through a DQ for the sake of one reader, which misleads the others."""
    nodes = (node for node in graph.all_nodes() if is_op(node, "DequantizeLinear"))
    shared = [
        (node, use)
        for node in nodes
        for y in node.outputs
        for use in list(y.uses())[not y.is_graph_output() :]
    ]
    for node, (reader, slot) in shared:
        reader.replace_input_with(slot, Builder.after(node).like(node, *node.inputs).outputs[0])
    return bool(shared)


def _is_layer(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return constant(node.inputs[0]) is None
    return node.op_type not in ("QuantizeLinear", "DequantizeLinear")


def _float_type(node: ir.Node) -> DType:
    """That of its weights, where they are stored in half precision."""
    casts = (producer(value, "Cast") for value in node.inputs)
    weights = (constant(cast.inputs[0]) for cast in casts if cast is not None)
    types = {weight.dtype.name for weight in weights if weight is not None}
    return next(filter(types.__contains__, HALVES), DType.FLOAT32)


def _layer(node: ir.Node, integer: bool, notes: Mapping[str, str], plan: PrecisionPlan) -> Layer:
    """FP8 is simulated: its values are exact in FP32, and so are their products."""
    in_fp8 = plan.operands.get(node) == DType.FLOAT8
    dtype = DType.INT8 if integer else DType.FLOAT8 if in_fp8 else _float_type(node)
    reason = "" if dtype.bits == 8 else notes.get(REASON, "")
    weights = weight_type(node, dtype)
    return Layer(node.name or "", node.op_type, dtype.label, "cpu", reason=reason, weight_type=weights)


def _forget_dimension_names(graph: ir.Graph) -> None:
    """ONNX Runtime shares buffers between tensors whose dimensions have the same names, true or not."""
    for value in (*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
