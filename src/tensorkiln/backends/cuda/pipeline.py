"""From a portable graph to a plan for one GPU architecture."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from tensorkiln.backends import cpu
from tensorkiln.backends.cuda.assembly import Assembler, precision_of
from tensorkiln.backends.cuda.autotune.selection import Choice, select
from tensorkiln.backends.cuda.autotune.tuner import Autotuner
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.compile.compiler import cuda_version_of
from tensorkiln.backends.cuda.ir.loops import with_bodies
from tensorkiln.backends.cuda.ir.printer import format_program
from tensorkiln.backends.cuda.ir.scalar import walk
from tensorkiln.backends.cuda.ir.steps import Gemm, Program, Step
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.partition import CpuPart, GpuPart, extract, partition
from tensorkiln.backends.cuda.lowering.walker import is_layer
from tensorkiln.backends.cuda.passes.copy_elision import elide_copies
from tensorkiln.backends.cuda.passes.depthwise_fusion import fuse_depthwise
from tensorkiln.backends.cuda.passes.dual_gemm import fuse_dual_gemms
from tensorkiln.backends.cuda.passes.epilogue_folding import fold_epilogues
from tensorkiln.backends.cuda.passes.fusion import alternate_directions, fuse_epilogues
from tensorkiln.backends.cuda.passes.gemm_chaining import chain_gemms
from tensorkiln.backends.cuda.passes.memory_planning import Arena, fit_arena, refusal
from tensorkiln.backends.cuda.passes.pair_fusion import fuse_pairs
from tensorkiln.backends.cuda.passes.projection_fusion import fuse_projections
from tensorkiln.backends.cuda.passes.quantized_input import find_quantized_reader
from tensorkiln.backends.cuda.passes.reduction_splitting import split_reductions
from tensorkiln.backends.cuda.passes.row_fusion import fuse_rows
from tensorkiln.backends.cuda.passes.row_ordering import order_rows
from tensorkiln.backends.cuda.passes.row_pruning import prune_rows
from tensorkiln.backends.cuda.passes.sibling_fusion import fuse_sibling_reductions, fuse_siblings
from tensorkiln.backends.cuda.targets import Target, find_target, require_formats
from tensorkiln.backends.dump import Dump
from tensorkiln.engine.cuda_plan import CpuSegment, CudaPlan, GpuSegment, Kernel
from tensorkiln.engine.dtypes import PRECISIONS, DType
from tensorkiln.engine.errors import BuildError, OutOfMemoryError
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.progress import warn
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph.branches import with_branches
from tensorkiln.graph.precision import FP32_OUTPUTS, GEMMS, REASON, PrecisionPlan, is_fp32, plan_precision
from tensorkiln.graph.query import INTEGER_GEMMS, name
from tensorkiln.graph.stored_weights import weight_type
from tensorkiln.options import BuildOptions

# The passes over the kernel IR, in their order. Each changes a program in place.
PASSES: tuple[Callable[[Program, Target], None], ...] = (
    elide_copies,
    fuse_sibling_reductions,  # ahead of fusion, so that what reads both results can join them
    fuse_epilogues,
    fuse_rows,  # after fusion, which leaves a reduction with its whole formula
    fuse_siblings,  # after fusion, so that it takes only the steps that are left
    fuse_pairs,  # after sibling fusion, which joins the two halves of a rotary embedding
    fuse_dual_gemms,  # after fusion, which brings the sum of the two into one's epilogue
    fold_epilogues,  # late, since it hides the scales and zero points that the others look for
    fuse_projections,  # after folding, which leaves each layer a scale and a bias
    prune_rows,  # after projection fusion, which needs as many queries as keys
    fuse_depthwise,
    split_reductions,
    order_rows,
    chain_gemms,
    alternate_directions,
)
_PRECISIONS = {DType.UINT8: DType.INT8} | {dtype: dtype for dtype in PRECISIONS.values()}


@dataclasses.dataclass(frozen=True)
class _Lowered:
    dimensions: Dimensions
    parts: list[GpuPart | CpuPart]
    arenas: dict[Program, Arena]

    def refusal(self) -> OutOfMemoryError | None:
        return next(filter(None, (refusal(*each, self.dimensions) for each in self.arenas.items())), None)


def compile_plan(
    model: ir.Model,
    store: TensorStore,
    target: str,
    options: BuildOptions,
    *,
    tune_on: int | None = None,
    for_predict: bool = False,
) -> CudaPlan:
    """Leaves `model` unchanged. Tactics are timed on the GPU numbered `tune_on`, and else guessed.

    A plan `for_predict` also takes its input quantized, where it can.
    """
    gpu = find_target(target, options.cuda_version or nvrtc.default_cuda_version(target))
    plan = plan_precision(model, options.precision or "fp32")
    options.progress(f"Fusing layers: {target}", 0, None)
    lowered = _lower(model, plan, gpu, options, any_batch=False)
    if lowered.refusal():  # fused siblings hold their results at the same time
        lowered = _lower(model, plan, gpu, options, any_batch=False, frugal=True)
    if error := lowered.refusal():  # a fixed batch may fit in the workspace if it can run in parts
        lowered = _lower(model, plan, gpu, options, any_batch=True, frugal=True)
        if error := lowered.refusal() if all(arena.batch for arena in lowered.arenas.values()) else error:
            raise error
    dimensions, parts, arenas = lowered.dimensions, lowered.parts, lowered.arenas
    if options.strict:
        _refuse_cpu_layers(parts)
    steps = [step for program in arenas for step in program.steps]
    require_formats(gpu, (value.dtype for step in steps for value in walk(*step.roots())))
    on_tensor_cores = any(isinstance(step, Gemm) and step.precision != DType.FLOAT32 for step in steps)
    if on_tensor_cores and (missing := nvrtc.missing_nvrtc(gpu)):
        warn(missing)
    reader = None
    if for_predict and len(parts) == len(arenas) == 1 and options.workspace is None:
        reader = find_quantized_reader(*arenas)
    steps += [reader.step] if reader else []

    with contextlib.ExitStack() as stack:
        autotuner = None
        if tune_on is not None:
            autotuner = stack.enter_context(contextlib.closing(Autotuner(tune_on, options.tune_seconds)))
            gpu = dataclasses.replace(gpu, processors=autotuner.processors)
        choices = select(steps, arenas, dimensions.batches, gpu, autotuner, options.progress)
    _dump_kernels(Dump(options.dump, f"{target}/kernels"), steps, choices)
    assembler = Assembler(choices, dimensions, store)

    segments: list[GpuSegment | CpuSegment] = []
    layers: dict[str, Layer] = {}
    for part in parts:
        if isinstance(part, CpuPart):
            segments.append(segment := _cpu_segment(piece := extract(model, part.reasons), store))
            layers |= _cpu_layers(part, piece, segment)
        else:
            layers |= _gpu_layers(part, plan)
            if part.program.outputs:
                segments.append(assembler.segment(part.program, arenas[part.program], reader))
    if passed := [value for value in model.graph.outputs if value.is_initializer()]:
        segments.append(_cpu_segment(extract(model, [], passed), store))
    ordered = [
        layers[key] for node in model.graph for each in with_branches(node) if (key := name(each)) in layers
    ]
    ordered += (
        Layer(name(value), "Constant", "fp32", "cpu", reason="it is a constant output") for value in passed
    )
    weights = {stored: stored.nbytes.usual for step in steps for stored in step.reads() if stored.recipe}
    return CudaPlan(
        target,
        tuple(assembler.kernels),
        tuple(segments),
        tuple(value.name or "" for value in model.graph.outputs),
        tuple(ordered),
        {
            "weights": sum(weights.values()),
            "arena": max((arena.usual_bytes for arena in arenas.values()), default=0),
        },
        "" if autotuner is None else autotuner.gpu_name,
        _cuda_version(assembler.kernels, gpu),
    )


def steps_of(model: ir.Model, precision: str, gpu: Target) -> list[Step]:
    """The kernel IR of a model with fixed shapes, as `compile_plan` has it when it selects tactics."""
    lowered = _lower(model, plan_precision(model, precision), gpu, BuildOptions(), any_batch=False)
    return [step for program in lowered.arenas for step in program.steps]


def _cuda_version(kernels: Iterable[Kernel], gpu: Target) -> int:
    needed = max(map(cuda_version_of, kernels), default=gpu.oldest_cuda)
    if needed > gpu.cuda_version:
        raise BuildError(
            f"The code for {gpu.name} must load on a CUDA {gpu.cuda_version} driver, but Triton's ptxas is "
            f"that of CUDA {needed}.",
            hint=f"Set TRITON_PTXAS_PATH to a ptxas of CUDA {gpu.cuda_version}, or unset it.",
        )
    return needed


def _lower(
    model: ir.Model,
    plan: PrecisionPlan,
    gpu: Target,
    options: BuildOptions,
    any_batch: bool,
    frugal: bool = False,
) -> _Lowered:
    """Lowers the graph to the kernel IR, runs the passes, and plans the memory."""
    dimensions = Dimensions(model.graph, options.shapes, any_batch=any_batch)
    parts = partition(model, plan, dimensions, fuses_attention=gpu.arch >= 80)
    programs, dump = (
        [part.program for part in parts if isinstance(part, GpuPart)],
        Dump(options.dump, gpu.name),
    )

    def text() -> str:
        return "\n".join(map(format_program, programs))

    dump.stage("lower.ir.txt", text)
    for run_pass in (each for each in PASSES if not (frugal and each is fuse_siblings)):
        for program in [each for outer in programs for each in with_bodies(outer)]:
            run_pass(program, gpu if program in programs else gpu.triton_only)
        dump.stage(f"{run_pass.__name__}.ir.txt", text)
    return _Lowered(
        dimensions, parts, {each: fit_arena(each, dimensions, options.workspace) for each in programs}
    )


def _dump_kernels(dump: Dump, steps: Sequence[Step], choices: Mapping[Step, list[Choice]]) -> None:
    """A file is named for its step's number, and its tactic."""
    for number, step in enumerate(steps):
        for candidate in (choice.candidate for choice in choices[step]):
            suffix = "py" if candidate.kernel.language == "triton" else "cu"
            dump.file(
                f"{number:03}-{candidate.tactic.replace(' ', '-')}.{suffix}", candidate.kernel.text.strip
            )


def _refuse_cpu_layers(parts: Sequence[GpuPart | CpuPart]) -> None:
    reasons = [item for part in parts if isinstance(part, CpuPart) for item in part.reasons.items()]
    if reasons:
        lines = [f"  {node.name} ({node.op_type}): {reason}" for node, reason in reasons]
        more = [f"  and {len(lines) - 20} more"] if len(lines) > 20 else []
        raise BuildError(
            "\n".join(["These layers cannot run on the GPU:", *lines[:20], *more]),
            hint="Without --strict they run on the CPU. --output cuts the model ahead of them.",
        )


def _cpu_segment(model: ir.Model, store: TensorStore) -> CpuSegment:
    inputs, outputs = (
        tuple(value.name or "" for value in ends) for ends in (model.graph.inputs, model.graph.outputs)
    )
    return CpuSegment(inputs, outputs, cpu.lower(model, store))


def _cpu_layers(part: CpuPart, piece: ir.Model, segment: CpuSegment) -> dict[str, Layer]:
    """Every node of the segment, with the Q/DQ nodes and weights that are no layers of a CPU plan."""
    reasons = {name(each): reason for node, reason in part.reasons.items() for each in with_branches(node)}
    precisions = {layer.name: layer.precision for layer in segment.plan.layers}
    layers = {}
    for node in (each for outer in piece.graph for each in with_branches(outer)):
        reason = reasons.get(key := name(node), "it makes a weight of a layer on the CPU")
        layers[key] = Layer(key, node.op_type, precisions.get(key, "fp32"), "cpu", reason=reason)
    return layers


def _gpu_layers(part: GpuPart, plan: PrecisionPlan) -> dict[str, Layer]:
    """A GEMM has the precision of its operands, and another layer that of the kernel that computes it."""
    steps = {key: step for step in part.program.steps for key in step.layers}
    layers = {}
    for node in (each for outer in part.nodes for each in with_branches(outer) if is_layer(each)):
        key, stored, macs = name(node), plan.stored(node.outputs[0]) or DType.FLOAT32, 0
        precision = precision_of(steps[key]) if key in steps else _PRECISIONS.get(stored, DType.FLOAT32)
        if node.op_type in GEMMS | INTEGER_GEMMS and key in part.program.gemms:
            precision, macs = part.program.gemms[key]
        elif is_fp32(node, FP32_OUTPUTS):
            precision = DType.FLOAT32
        unexplained = precision.bits == 8 and not is_fp32(node, FP32_OUTPUTS)
        reason = "" if unexplained else node.metadata_props.get(REASON, "")
        weights = weight_type(node, precision)
        layers[key] = Layer(key, node.op_type, precision.label, "cuda", macs, reason, stored.label, weights)
    return layers
