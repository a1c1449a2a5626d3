"""FP16 and BF16: weights in half precision, and FP32 for whatever half precision cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.dtypes import DType
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.branches import close_branches
from tensorkiln.graph.precision import FP32_OPERANDS, FP32_OUTPUTS, GEMMS, is_fp32, keep_fp32, plan_precision
from tensorkiln.graph.query import (
    ELEMENTWISE,
    INTEGER_GEMMS,
    MOVES,
    QDQ,
    SHAPE_READERS,
    WEIGHTED,
    ancestors,
    attribute,
    constant,
    is_float,
    is_weight,
    name,
    op,
    producer,
    required,
    variables,
)
from tensorkiln.options import Range

_GUARDED = {
    FP32_OUTPUTS: "the accuracy guard keeps its result in FP32",
    FP32_OPERANDS: "the accuracy guard keeps its operands in FP32",
}
_SAFE = 0.5  # of the largest value: unseen data may go further than calibration did
_LARGE_WEIGHTS = 1024
_GROWING = ("Exp", "Cosh", "Sinh", "ReduceSum", "ReduceProd", "ReduceSumSquare", "ReduceL1", "CumSum")
_BOUNDING = ("Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Sqrt", "Log")
_CARRYING = (
    ELEMENTWISE | MOVES | {"ReduceMean", "ReduceMax", "ReduceMin", "AveragePool", "GlobalAveragePool"}
) - {*_BOUNDING}
_EXACT_READERS = ("Floor", "Ceil", "Round", "Mod", "Sin", "Cos", "NonMaxSuppression", "Range")


@dataclass(frozen=True)
class Rounding:
    """A place where the precision plan rounds to 16 bits: a node's outputs, or a GEMM's operands."""

    node: str
    mark: str


def roundings(model: ir.Model) -> dict[str, Rounding]:
    """Those of a portable graph that the guard can undo. A GEMM's has its name, and so counts its work."""
    plan, found = plan_precision(model, "fp16"), {}
    for value, rounds in plan.half.items():
        if rounds and (node := value.producer()) and any(op(each) not in GEMMS for each in value.consumers()):
            found[f"{name(node)} (outputs)"] = Rounding(name(node), FP32_OUTPUTS)
    for node in model.graph.all_nodes():
        has_half_table = op(node) == "Gather" and is_weight(table := required(node, 0)) and table.producer()
        if plan.operands.get(node) == plan.half_type or has_half_table:
            found[name(node)] = Rounding(name(node), FP32_OPERANDS)
    return found


def use_half(
    model: ir.Model,
    extremes: Mapping[str, Range],
    undone: Iterable[Rounding] = (),
    half: DType = DType.FLOAT16,
) -> ir.Model:
    """Marks what must stay in FP32, and stores the large weights of the rest in the type `half`.

    It edits `model`, and returns it as a portable graph, whose branches are closed.
    """
    for node, reason in unsafe_nodes(model.graph, extremes, half).items():
        keep_fp32(node, reason)
    nodes = {name(node): node for node in model.graph.all_nodes()}
    for rounding in (each for each in undone if each.node in nodes):
        keep_fp32(nodes[rounding.node], _GUARDED[rounding.mark], rounding.mark)
    halves: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        if op(node) not in (*WEIGHTED, "Gather") or is_fp32(node, FP32_OPERANDS):
            continue
        for slot, value in enumerate(node.inputs[:2]):
            array = constant(value)
            if value is None or array is None or not is_float(value) or array.size < _LARGE_WEIGHTS:
                continue
            if value not in halves:
                b = Builder.before(node, name(value))
                halves[value] = b("Cast", array.astype(half), to=DType.FLOAT32.onnx)
            node.replace_input_with(slot, halves[value])
    tidy(model)
    return close_branches(model)


def unsafe_nodes(
    graph: ir.Graph, extremes: Mapping[str, Range], half: DType = DType.FLOAT16
) -> dict[ir.Node, str]:
    """The nodes that make or read a value which half precision may not hold, each with the reason.

    A tensor's measured extremes decide where there are any. Otherwise squares, exponentials, sums and what
    follows from a constant that does not fit are suspect, until an operator brings them back to size.
    """
    wide: dict[ir.Value, str] = {}
    unsafe: dict[ir.Node, str] = {}
    for value in graph.inputs:
        if reason := _measured(value, extremes, half):
            wide[value] = reason
    for node in graph:
        inherited = next((wide[value] for value in variables(node) if value in wide), "")
        own, tiny = _misfit_constant(node, half, large=True), _misfit_constant(node, half, large=False)
        for value in filter(is_float, node.outputs):
            reason = _measured(value, extremes, half) or _whole_numbers(node, extremes.get(name(value)), half)
            if name(value) not in extremes and not _is_ratio(node, wide) and not _is_fraction(node):
                grows = _may_grow(node) if half == DType.FLOAT16 else ""  # BF16 has the range of FP32
                reason = reason or grows or ((own or inherited) if op(node) in _CARRYING else "")
            if reason:
                wide[value] = own = own or reason
        if (own or inherited or tiny) and op(node) not in QDQ | SHAPE_READERS and not _runs_in_integers(node):
            unsafe[node] = own or tiny or inherited
    return _positions(graph, half) | unsafe


def _measured(value: ir.Value, extremes: Mapping[str, Range], half: DType) -> str:
    low, high = extremes.get(name(value), (0.0, 0.0))
    peak, largest, label = max(-low, high), half.range[1], half.label.upper()
    if not peak <= _SAFE * largest:
        return f"tensor {name(value)!r} reaches {peak:.3g}, and {label} ends at {largest:.5g}"
    tiny = 0 < peak < half.smallest_normal
    return f"tensor {name(value)!r} stays under {peak:.3g}, too small for {label}" if tiny else ""


def _misfit_constant(node: ir.Node, half: DType, large: bool) -> str:
    if op(node) in QDQ or op(node) == "Resize":
        return ""
    for slot, value in enumerate(node.inputs):
        if value is not None and is_float(value) and (array := constant(value)) is not None and array.size:
            peak = max(float(array.max()), -float(array.min()))
            harmless = op(node) == "Clip" or (op(node) in WEIGHTED and slot == 2 and peak < 1)
            if not harmless and (not peak <= half.range[1] if large else 0 < peak < half.smallest_normal):
                return (
                    f"its constant {name(value)!r} reaches {peak:.3g}, which {half.label.upper()} cannot hold"
                )
    return ""


def _may_grow(node: ir.Node) -> str:
    exponent = constant(node.inputs[1]) if op(node) == "Pow" else None
    power = op(node) == "Pow" and (exponent is None or bool((np.abs(exponent) > 1).any()))
    square = op(node) == "Mul" and node.inputs[0] is node.inputs[1]
    if power or square or op(node) in _GROWING:
        return f"the result of {name(node)!r} ({node.op_type}) may overflow FP16"
    return ""


def _whole_numbers(node: ir.Node, extremes: Range | None, half: DType) -> str:
    most, label = round(2 / half.epsilon), half.label.upper()
    if extremes is not None and max(map(abs, extremes)) <= most / 2:
        return ""
    source = node.inputs[0] if op(node) == "Cast" else None
    counts = op(node) == "Range" or (
        source is not None and source.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    )
    return f"{name(node)!r} gives whole numbers, which {label} holds only up to {most}" if counts else ""


def _is_ratio(node: ir.Node, wide: Mapping[ir.Value, str]) -> bool:
    """Whether it divides by something large, or gives the sums of an integer GEMM their scale."""
    casts = (producer(value, "Cast") for value in node.inputs if op(node) == "Mul")
    rescales = any(cast and producer(cast.inputs[0], *INTEGER_GEMMS) for cast in casts)
    return rescales or (op(node) == "Div" and node.inputs[1] in wide)


def _is_fraction(node: ir.Node) -> bool:
    """Whether it is the distance from a position to a whole number beside it, as interpolation weighs by."""
    return op(node) == "Sub" and any(
        (rounding := producer(whole, "Floor", "Ceil", "Round")) and rounding.inputs[0] is position
        for position, whole in (node.inputs, node.inputs[::-1])
    )


def _runs_in_integers(node: ir.Node) -> bool:
    return op(node) in WEIGHTED and all(producer(value, "DequantizeLinear") for value in node.inputs[:2])


def _positions(graph: ir.Graph, half: DType) -> dict[ir.Node, str]:
    """The arithmetic that leads to an index, a phase or a box to suppress, where 16 bits are too few."""
    found: dict[ir.Node, str] = {}

    def arithmetic_inputs(node: ir.Node) -> list[ir.Value]:
        sources = variables(node)[:1] if op(node) == "NonMaxSuppression" else variables(node)
        return [
            v
            for v in sources
            if is_float(v) and v.producer() not in found and producer(v, *ELEMENTWISE, *MOVES)
        ]

    for node in graph:
        to_integer = op(node) == "Cast" and attribute(node, "to", 0) in (ir.DataType.INT32, ir.DataType.INT64)
        if not (to_integer or op(node) in _EXACT_READERS) or not is_float(node.inputs[0]):
            continue
        reason = (
            f"it computes positions for {name(node)!r}, which need more digits than {half.label.upper()} has"
        )
        found.update(dict.fromkeys(ancestors(node.outputs, arithmetic_inputs), reason))
    return found
