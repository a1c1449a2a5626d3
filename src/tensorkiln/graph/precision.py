"""The precision plan: the type in which each tensor is stored, and in which each GEMM multiplies.

The plan follows from a portable graph alone: from its Q/DQ nodes, and from the nodes that are marked to stay
in FP32. The GPU back end obeys it exactly, whatever it fuses. `simulate` spells it out for the CPU, which is
how the accuracy guard measures the arithmetic that ships.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.build import Builder
from tensorkiln.graph.edit import take_over
from tensorkiln.graph.quant_params import EIGHT_BITS, WORDS, QuantParams
from tensorkiln.graph.query import (
    ELEMENTWISE,
    INTEGER_GEMMS,
    NORMS,
    QDQ,
    RECURRENT,
    RESHAPES,
    SHAPE_READERS,
    WEIGHTED,
    constant,
    dims,
    is_float,
    is_weight,
    moved_inputs,
    op,
    operands,
    producer,
    required,
    subgraphs,
    weight_axis,
)
from tensorkiln.graph.recurrence import write_as_scans
from tensorkiln.graph.tidy import tidy

# Marks in a node's metadata. They are stored with the engine's graph, so these texts never change.
FP32_LAYER = "tensorkiln.precision"  # all that the node reads, multiplies and writes
FP32_OUTPUTS = "tensorkiln.outputs"
FP32_OPERANDS = "tensorkiln.operands"  # of a GEMM, or the table of a Gather
REASON = "tensorkiln.reason"
EXACT_DIVISION = "tensorkiln.divides"  # a Q node that must not multiply by the reciprocal of its scale

GEMMS = WEIGHTED | RECURRENT | {"Einsum", "DeformConv"}
_VIEWS = RESHAPES | {"Transpose", "DepthToSpace", "SpaceToDepth"}  # an epilogue can store through these
_FUSED = ELEMENTWISE | _VIEWS | QDQ
_INDICES = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_SAMPLERS = ("RoiAlign", "MaxRoiPool", "GridSample", "Resize")  # all inputs but the first are coordinates
_ROW_READERS = (*NORMS, "Softmax", "LogSoftmax")


def keep_fp32(node: ir.Node, reason: str, mark: str = FP32_LAYER) -> None:
    if not is_fp32(node, mark):
        node.metadata_props.update({mark: "fp32", REASON: reason})


def is_fp32(node: ir.Node, mark: str = FP32_LAYER) -> bool:
    return "fp32" in (node.metadata_props.get(FP32_LAYER), node.metadata_props.get(mark))


@dataclass(frozen=True)
class PrecisionPlan:
    """Whatever is not listed is FP32. Arithmetic other than a GEMM's multiplications is always FP32."""

    operands: dict[ir.Node, DType] = field(default_factory=dict)  # of each GEMM
    quantized: dict[ir.Value, QuantParams] = field(default_factory=dict)
    half: dict[ir.Value, bool] = field(
        default_factory=dict
    )  # True where the rounding to half precision takes place
    half_type: DType = DType.FLOAT16

    def stored(self, value: ir.Value) -> DType | None:
        if value in self.quantized:
            return self.quantized[value].dtype
        return self.half_type if value in self.half else DType.from_onnx(value.dtype)


def half_type(precision: str) -> DType:
    """The 16-bit type of an engine's floats. INT8 and FP8 engines have FP16 beside their 8 bits."""
    return DType.BFLOAT16 if precision == "bf16" else DType.FLOAT16


def plan_precision(model: ir.Model, precision: str) -> PrecisionPlan:
    """Unless `precision` is FP32, a tensor has 16 bits where it passes between kernels towards a GEMM.

    It stays in FP32 inside an epilogue, and after the last GEMM, where boxes and scores need the digits.
    """
    plan = PrecisionPlan(half_type=half_type(precision))
    _plan_graph(plan, model.graph, precision != "fp32", set())
    return plan


def simulate(model: ir.Model, precision: str) -> ir.Model:
    """A copy of a portable graph that rounds to 16 bits wherever the GPU does. Tensors keep their names."""
    model = model.clone()
    plan = plan_precision(model, precision)
    half = plan.half_type.onnx
    for node in (node for node, dtype in plan.operands.items() if dtype == plan.half_type):
        for slot, value in enumerate(operands(node)[: 3 if op(node) in RECURRENT else 2]):
            half_weights = (cast := producer(value, "Cast")) and required(cast, 0).dtype == half
            if is_float(value) and value not in plan.half and not half_weights:
                node.replace_input_with(slot, _rounded(Builder.before(node), value, half))
    for value in (value for value, rounds in plan.half.items() if rounds):
        readers, source = list(value.uses()), value.producer()
        assert source is not None
        take_over(value, _rounded(Builder.after(source), value, half), readers)
    for node, dtype in plan.operands.items():
        if op(node) in RECURRENT and dtype == plan.half_type:  # the hidden state is an operand too
            write_as_scans(node, lambda b, value: _rounded(b, value, half))
    tidy(model)
    return model


def _rounded(b: Builder, value: ir.Value, half: int) -> ir.Value:
    return b("Cast", b("Cast", value, to=half), to=DType.FLOAT32.onnx)


def _plan_graph(plan: PrecisionPlan, graph: ir.Graph, uses_half: bool, kept: set[ir.Value]) -> None:
    """`kept` gathers the tensors that hold values of a node which is marked to stay in FP32."""
    for node in graph:
        _plan_integers(plan, node, uses_half)
    wanted = _worth_rounding(plan, graph) if uses_half else {}
    unstored: set[ir.Value] = set()  # computed from a kernel's result that is still in its registers
    for node in graph:
        for branch in subgraphs(node):
            _plan_graph(
                plan, branch, uses_half and op(node) == "If" and not is_fp32(node, FP32_OPERANDS), kept
            )
        sources = [value for value in moved_inputs(node) if not is_weight(value)]
        computes = not sources and op(node) not in _FUSED
        in_registers = computes or not unstored.isdisjoint(operands(node))
        # A move of one stored tensor is read where that lies, so rounding it would save nothing.
        is_new = in_registers or len(sources) != 1
        for value in filter(is_float, node.outputs):
            if is_fp32(node, FP32_OUTPUTS) or not kept.isdisjoint(sources):
                kept.add(value)
            elif value in plan.quantized:
                continue
            elif sources and all(source in plan.half for source in sources):
                plan.half[value] = False
            elif value in wanted and is_new and (in_registers or wanted[value]):
                plan.half[value] = True
            elif in_registers:
                unstored.add(value)


def _plan_integers(plan: PrecisionPlan, node: ir.Node, uses_half: bool) -> None:
    """Notes which of the node's results are quantized and, for a GEMM, the type of its operands."""
    given = {plan.quantized.get(value) for value in moved_inputs(node)}
    if op(node) == "DequantizeLinear":
        given = {QuantParams.of(node, (*EIGHT_BITS, *WORDS))}
    if len(given) == 1 and (params := given.pop()) is not None:
        plan.quantized.update(dict.fromkeys(filter(is_float, node.outputs), params))
    if op(node) in GEMMS:
        types = {plan.stored(value) for value in operands(node)[:2]}
        half = uses_half and not is_fp32(node, FP32_OPERANDS) and types.isdisjoint(WORDS)  # FP16 has 11 bits
        plan.operands[node] = _quantized_operands(plan, node) or (plan.half_type if half else DType.FLOAT32)
    elif op(node) in INTEGER_GEMMS:
        plan.operands[node] = DType.INT8


def _quantized_operands(plan: PrecisionPlan, node: ir.Node) -> DType | None:
    """INT8 or FP8, if the data has one scale, and constant weights at most one for each output channel.

    FP8 has no zero points to correct for, so it also multiplies two activations that have one scale each.
    """
    if op(node) not in WEIGHTED:
        return None
    data, weights = (plan.quantized.get(value) for value in operands(node)[:2])
    if data is None or weights is None or not data.per_tensor:
        return None
    dtype = data.signed.dtype
    if dtype != weights.signed.dtype or dtype not in EIGHT_BITS:
        return None
    if dtype.is_float and op(node) == "MatMul" and not is_weight(required(node, 1)):
        return dtype if weights.per_tensor else None
    source = producer(node.inputs[1], "DequantizeLinear")
    levels = constant(source.inputs[0]) if source else None
    if levels is None or (op(node) == "MatMul" and levels.ndim != 2):
        return None
    return dtype if weights.is_per_channel(weight_axis(node), levels.ndim) else None


def _worth_rounding(plan: PrecisionPlan, graph: ir.Graph) -> dict[ir.Value, bool]:
    """The tensors that a later kernel reads on the way to a GEMM, and that no reader needs in FP32.

    One that only reductions read is listed as False, since they can compute it from their inputs instead.
    """
    kernels = _kernels(plan, graph)
    wanted: dict[ir.Value, bool] = {}
    ahead_of_gemm: set[ir.Value] = set()
    exact: set[ir.Value] = set()
    for node in reversed(graph):
        kind, result = op(node), node.outputs[0]
        for slot, value in enumerate(node.inputs):
            if value is None or value not in kernels or kind in SHAPE_READERS:
                continue
            needs_digits = (slot > 0 and kind in _SAMPLERS) or kind in ("DynamicQuantizeLinear", "Sin", "Cos")
            needs_digits |= slot > 2 and kind in RECURRENT  # biases and initial states
            if is_fp32(node) or needs_digits or (kind in _VIEWS and result in exact):
                exact.add(value)
            leads_on = not (needs_digits or value.dtype in _INDICES or ahead_of_gemm.isdisjoint(node.outputs))
            if kind in GEMMS or leads_on:
                ahead_of_gemm.add(value)
            if kind in _VIEWS and result in wanted:
                wanted[value] = wanted.get(value) or wanted[result]
            elif kind not in _VIEWS and _reads_from_memory(plan, node, value, kernels):
                wanted[value] = wanted.get(value) or not (kind.startswith("Reduce") or kind in _ROW_READERS)
    chosen = ahead_of_gemm.difference(exact, graph.outputs)
    return {value: always for value, always in wanted.items() if value in chosen}


def _reads_from_memory(
    plan: PrecisionPlan, node: ir.Node, value: ir.Value, kernels: dict[ir.Value, _Kernel]
) -> bool:
    if op(node) in GEMMS:
        return plan.operands[node] == plan.half_type
    if op(node) in ELEMENTWISE:
        return not _is_broadcast(value, node) and kernels[value] != kernels.get(node.outputs[0])
    if op(node) == "Concat":
        return any(op(reader) != "QuantizeLinear" for reader in node.outputs[0].consumers())
    if op(node) == "Softmax" and op(source := kernels[value].first) == "MatMul":
        return is_weight(required(source, 1))  # flash attention never stores its scores
    return op(node) not in QDQ


@dataclass(frozen=True, order=True)
class _Kernel:
    position: int
    first: ir.Node = field(compare=False)


def _kernels(plan: PrecisionPlan, graph: ir.Graph) -> dict[ir.Value, _Kernel]:
    """Predicts fusion: an elementwise operator joins the kernel that computes the last of its inputs.

    A quantized input is in memory in any case, so the operator prefers the kernel of any other.
    """
    kernels: dict[ir.Value, _Kernel] = {}
    for position, node in enumerate(graph):
        joined = operands(node) if op(node) in _FUSED else []
        whole = [value for value in joined if value in kernels and not _is_broadcast(value, node)]
        sources = map(kernels.__getitem__, [value for value in whole if value not in plan.quantized] or whole)
        if not is_weight(node.outputs[0]):
            kernels.update(dict.fromkeys(node.outputs, max(sources, default=_Kernel(position, node))))
    return kernels


def _is_broadcast(value: ir.Value, node: ir.Node) -> bool:
    own, result = dims(value), dims(node.outputs[0])
    if op(node) not in ELEMENTWISE or own is None or result is None:
        return False
    return any(a == 1 != b for a, b in zip((1,) * (len(result) - len(own)) + own, result, strict=False))
