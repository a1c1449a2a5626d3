"""Cuts a model into runs of nodes for the GPU, and runs for the CPU where there is no kernel."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.steps import Program
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsettledError, UnsupportedError
from tensorkiln.backends.cuda.lowering.walker import Walker, is_constant
from tensorkiln.backends.subgraph import leaving, piece_of
from tensorkiln.graph.precision import PrecisionPlan
from tensorkiln.graph.query import INTEGER_GEMMS, RECURRENT, WEIGHTED, outer_inputs

_TAIL = "it follows a layer on the CPU, and too little work is left to go back to the GPU"


@dataclass
class GpuPart:
    nodes: list[ir.Node]
    program: Program


@dataclass
class CpuPart:
    reasons: dict[ir.Node, str] = field(default_factory=dict)


def partition(
    model: ir.Model, plan: PrecisionPlan, dimensions: Dimensions, *, fuses_attention: bool = True
) -> list[GpuPart | CpuPart]:
    """Each part takes every node that is ready for it, so that there are as few parts as can be."""
    pending = [node for node in model.graph if not is_constant(node)]
    free: dict[ir.Value, Tensor] = {}
    runs: list[Walker | CpuPart] = []
    while pending:
        walker = Walker(dimensions, free, plan, fuses_attention=fuses_attention)
        refused, waiting = {}, {}
        for node in pending:
            if any(
                value.producer() in refused or value.producer() in waiting for value in outer_inputs(node)
            ):
                waiting[node] = _TAIL
                continue
            try:
                walker.lower(node)
            except UnsettledError:
                waiting[node] = _TAIL
            except UnsupportedError as error:
                refused[node] = str(error)
        if not walker.is_empty:
            runs.append(walker)
        if refused and not any(node.op_type in WEIGHTED | INTEGER_GEMMS | RECURRENT for node in waiting):
            refused, waiting = {**refused, **waiting}, {}
        if refused:
            runs += [] if runs and isinstance(runs[-1], CpuPart) else [CpuPart()]
            assert isinstance(runs[-1], CpuPart)
            runs[-1].reasons.update(refused)
        pending = list(waiting)

    on_cpu = {node for run in runs if isinstance(run, CpuPart) for node in run.reasons}
    read_on_cpu = {value for node in on_cpu for value in outer_inputs(node)}
    parts: list[GpuPart | CpuPart] = []
    for run in runs:
        if isinstance(run, CpuPart):
            parts.append(run)
            continue
        outputs = [
            value
            for value in leaving(run.nodes)
            if value.is_graph_output() or value in read_on_cpu or value not in free
        ]
        last = not any(isinstance(other, Walker) for other in runs[len(parts) + 1 :])
        parts.append(GpuPart(run.nodes, run.finish(outputs, last=last)))
    return parts


def extract(model: ir.Model, nodes: Iterable[ir.Node], passed: Iterable[ir.Value] = ()) -> ir.Model:
    """A model of `nodes` and the weights that they read. It also gives the constants `passed`."""
    own = set(nodes)
    stack = list(own)
    while stack:
        sources = {value.producer() for value in outer_inputs(stack.pop())} - own
        stack += (found := [source for source in sources if source is not None and is_constant(source)])
        own.update(found)
    outputs = leaving([node for node in model.graph if node in own and not is_constant(node)])
    return piece_of(model, [node for node in model.graph if node in own], [*passed, *outputs])
