"""From a portable graph to a plan for one GPU architecture."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tensorkiln.backends import cpu
from tensorkiln.backends.cuda.assembly import Assembler, precision_of
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.walker import is_layer
from tensorkiln.backends.cuda.memory import Arena, plan_arena
from tensorkiln.backends.cuda.partition import CpuPart, GpuPart, extract, partition
from tensorkiln.backends.cuda.program.folding import fold
from tensorkiln.backends.cuda.program.fusion import fuse
from tensorkiln.backends.cuda.program.steps import Program
from tensorkiln.backends.cuda.targets import find_target
from tensorkiln.backends.cuda.tuning.race import Referee
from tensorkiln.backends.cuda.tuning.selection import select
from tensorkiln.engine.cuda_plan import CpuSegment, CudaPlan, GpuSegment
from tensorkiln.engine.errors import BuildError, OutOfMemoryError
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.memory import format_bytes
from tensorkiln.engine.progress import Progress, silent
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph import WEIGHTED


def compile_plan(
    model: ir.Model,
    store: TensorStore,
    *,
    target: str,
    precision: str,
    ranges: Mapping[str, ShapeRange],
    tune_on: int | None = None,
    workspace: int | None = None,
    strict: bool = False,
    progress: Progress = silent,
) -> CudaPlan:
    """Leaves `model` unchanged. Tactics are timed on the GPU numbered `tune_on`, and else guessed."""
    card = find_target(target)
    progress(f"Fusing layers: {target}", 0, None)
    dimensions = Dimensions(model.graph, ranges)
    parts = partition(model, precision, dimensions)
    if strict:
        _refuse_cpu_layers(parts)
    programs = [part.program for part in parts if isinstance(part, GpuPart)]
    for program in programs:
        fuse(program)
    steps = [step for program in programs for step in program.steps]
    for step in steps:
        fold(step, packed_maxima=card.arch >= 90)
    arenas = [_arena(program, workspace) for program in programs]

    with contextlib.ExitStack() as stack:
        referee = None if tune_on is None else stack.enter_context(contextlib.closing(Referee(tune_on)))
        card = card if referee is None else dataclasses.replace(card, processors=referee.processors)
        assembler = Assembler(select(steps, dimensions.batches, card, referee, progress), dimensions, store)

    segments: list[GpuSegment | CpuSegment] = []
    layers: dict[str, Layer] = {}
    for part in parts:
        if isinstance(part, CpuPart):
            segments.append(segment := _cpu_segment(extract(model, part.reasons), store))
            reasons = {node.name: reason for node, reason in part.reasons.items()}
            found = (layer for layer in segment.plan.layers if layer.name in reasons)
            layers |= {layer.name: dataclasses.replace(layer, reason=reasons[layer.name]) for layer in found}
        else:
            layers |= _gpu_layers(part)
            if part.program.outputs:
                segments.append(assembler.segment(part.program, arenas[programs.index(part.program)]))
    if passed := [value for value in model.graph.outputs if value.is_initializer()]:
        segments.append(_cpu_segment(extract(model, [], passed), store))
    weights = {stored: stored.nbytes.usual for step in steps for stored in step.reads() if stored.recipe}
    return CudaPlan(
        target,
        tuple(assembler.kernels),
        tuple(segments),
        tuple(value.name or "" for value in model.graph.outputs),
        tuple(layers[node.name] for node in model.graph if node.name is not None and node.name in layers),
        {"weights": sum(weights.values()), "arena": max((arena.nbytes({}) for arena in arenas), default=0)},
        "" if referee is None else referee.card,
    )


def _refuse_cpu_layers(parts: Sequence[GpuPart | CpuPart]) -> None:
    reasons = [item for part in parts if isinstance(part, CpuPart) for item in part.reasons.items()]
    if reasons:
        lines = [f"  {node.name} ({node.op_type}): {reason}" for node, reason in reasons if is_layer(node)]
        more = [f"  and {len(lines) - 20} more"] if len(lines) > 20 else []
        raise BuildError(
            "\n".join(["These layers cannot run on the GPU:", *lines[:20], *more]),
            hint="Without --strict they run on the CPU. --output cuts the model ahead of them.",
        )


def _arena(program: Program, workspace: int | None) -> Arena:
    arena = plan_arena(program.steps, side_by_side=True)
    if workspace is not None and arena.nbytes({}) > workspace:
        arena = plan_arena(program.steps, side_by_side=False)
    if workspace is None or arena.nbytes({}) <= workspace:
        return arena
    needs = {
        step: sum(
            stored.nbytes.usual for stored in {*step.reads(), *step.writes()} if stored.role == "scratch"
        )
        for step in program.steps
    }
    worst = max(needs, key=needs.__getitem__)
    raise OutOfMemoryError(
        f"The engine needs {arena.nbytes({})} bytes ({format_bytes(arena.nbytes({}))}) of workspace, and the "
        f"ceiling is {format_bytes(workspace)}. The layer {(worst.layers or ['input'])[0]!r} alone needs "
        f"{format_bytes(needs[worst])}.",
        hint="Raise --workspace, or use a smaller batch or input.",
    )


def _cpu_segment(model: ir.Model, store: TensorStore) -> CpuSegment:
    inputs, outputs = (
        tuple(value.name or "" for value in ends) for ends in (model.graph.inputs, model.graph.outputs)
    )
    return CpuSegment(inputs, outputs, cpu.lower(model, store))


def _gpu_layers(part: GpuPart) -> dict[str, Layer]:
    """A layer has the precision of the kernel that it is fused into."""
    steps = {name: step for step in part.program.steps for name in step.layers}
    layers = {}
    for node in filter(is_layer, part.nodes):
        name, reason = node.name or "", node.metadata_props.get("tensorkiln.reason", "")
        precision, macs = (
            precision_of(steps[name]) if name in steps else "fp16" if node in part.half else "fp32",
            0,
        )
        if node.op_type in WEIGHTED and name in part.program.products:
            precision, macs = part.program.products[name]
        layers[name] = Layer(
            name, node.op_type, precision, "cuda", macs, "" if precision == "int8" else reason
        )
    return layers
