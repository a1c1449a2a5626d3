"""From a portable graph to an engine's data: the plan for the CPU, and one for each GPU target."""

from __future__ import annotations

import dataclasses
import sys
import warnings
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from tensorkiln.backends import cpu
from tensorkiln.backends.cuda.targets import cuda_version_for, find_target, nearest_target, require_formats
from tensorkiln.backends.portable import pack_graph, unpack_graph
from tensorkiln.builder import specs
from tensorkiln.builder.report import cpu_fallback, with_report
from tensorkiln.engine.checks import tensors_in_use
from tensorkiln.engine.cuda_plan import CudaPlan
from tensorkiln.engine.dtypes import PRECISIONS
from tensorkiln.engine.errors import KilnError, MissingDependencyError, OptionError
from tensorkiln.engine.progress import KilnWarning, Progress, silent
from tensorkiln.engine.schema import EngineData, ShapeRange
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph.precision import simulate
from tensorkiln.options import BuildOptions
from tensorkiln.runtime import cuda
from tensorkiln.runtime.devices import DeviceChoice
from tensorkiln.vision.heads import Signature
from tensorkiln.vision.preprocess import Preprocess


def choose_gpu(options: BuildOptions) -> tuple[BuildOptions, cuda.Device | None]:
    """The GPU to tune and run on, and the options with its target. "auto" adds no target to those named."""
    choice, targets = DeviceChoice.parse(options.device), options.targets
    require_compiler(targets)
    _require_precision(options, targets)
    if not choice.wants_gpu():
        return options, None
    try:
        gpu = cuda.find_device(choice.index)
        target = target_of(gpu)
        if choice.kind == "auto" and targets and target not in targets:
            raise OptionError(
                f"{gpu.name} is {target}, and the build is for {', '.join(targets)}, so it is not tuned.",
                hint=f"Add --target {target} to run it here, or --device cpu to say that this is meant.",
            )
        require_compiler([target])
    except KilnError as error:
        if choice.kind != "auto":
            raise
        warnings.warn(f"The GPU is not used. {error}", KilnWarning, stacklevel=3)
        return options, None
    _require_precision(options, [target])
    return dataclasses.replace(options, targets=(*targets, target)), gpu


def _require_precision(options: BuildOptions, targets: Sequence[str]) -> None:
    for target in targets:
        require_formats(find_target(target), [PRECISIONS[options.precision or "fp32"]])


def target_of(gpu: cuda.Device) -> str:
    return nearest_target(gpu.target, gpu.cuda_version)


def require_compiler(targets: Sequence[str]) -> None:
    if not targets:
        return
    from tensorkiln.backends import cuda as backend

    for target in targets:
        backend.find_target(target)
    if not backend.compiler_installed():
        raise MissingDependencyError(
            "Compiling for a GPU needs Triton, which is not installed.",
            hint="Install tensorkiln with its `cuda` extra, or `cuda12` for a driver before release 580."
            if sys.platform == "linux"
            else "Triton is published for Linux alone. Build there or in WSL, and copy the engine here.",
        )


def cpu_engine(
    model: ir.Model, precision: str, ranges: Mapping[str, ShapeRange], preprocess: Preprocess | None
) -> EngineData:
    store = TensorStore()
    inputs = specs.describe(model.graph.inputs, ranges)
    portable, plan, cost = pack_graph(model, store), cpu.lower(model, store), specs.measure(model, inputs)
    layers = tuple(dataclasses.replace(layer, macs=cost.macs.get(layer.name, 0)) for layer in plan.layers)
    plan = dataclasses.replace(plan, layers=layers, arena=cost.peak_bytes)
    outputs = specs.describe(model.graph.outputs, {})
    data = EngineData(
        inputs,
        outputs,
        precision,
        portable,
        store,
        plan,
        (),
        {},
        preprocess.to_dict() if preprocess else None,
    )
    return with_report(dataclasses.replace(data, tensors=tensors_in_use(data)))


def with_gpu_plans(
    data: EngineData, model: ir.Model, options: BuildOptions, gpu: cuda.Device | None
) -> EngineData:
    """A new plan takes the place of an old one for the same target."""
    if not options.targets:
        return data
    from tensorkiln.backends import cuda as backend

    store = TensorStore(data.tensors)
    options = dataclasses.replace(options, precision=data.precision, shapes=_ranges(data))
    if gpu:
        version = cuda_version_for(gpu.cuda_version, options.cuda_version)
        options = dataclasses.replace(options, cuda_version=version)
    tuned = {target_of(gpu): gpu.index} if gpu and options.tune else {}
    takes_images = Signature(data.inputs, ()).layout is not None
    plans = [
        backend.compile_plan(model, store, name, options, tune_on=tuned.get(name), for_predict=takes_images)
        for name in options.targets
    ]
    plans = [_with_cpu_work(plan, data) for plan in plans]
    if takes_images:
        plans = [_with_vision_kernels(plan, options) for plan in plans]
    if message := next(filter(None, map(cpu_fallback, plans)), ""):
        warnings.warn(message, KilnWarning, stacklevel=4)
    by_target = {plan.target: plan for plan in (*data.cuda, *plans)}
    report = dict(data.report)
    if (check := report.get("check")) and check.get("plans"):  # it ran none of the new plans
        report["check"] = check | {"plans": check["plans"] | dict.fromkeys(options.targets, "compiled only")}
    data = dataclasses.replace(data, cuda=tuple(by_target.values()), tensors=store, report=report)
    return with_report(dataclasses.replace(data, tensors=tensors_in_use(data)))


def _with_vision_kernels(plan: CudaPlan, options: BuildOptions) -> CudaPlan:
    from tensorkiln.backends.cuda.kernels import vision

    target = find_target(plan.target, options.cuda_version)
    return dataclasses.replace(plan, vision=vision.compile_for(target, plan.cuda_version))


def _with_cpu_work(plan: CudaPlan, data: EngineData) -> CudaPlan:
    """The layers that it leaves to the CPU get the multiply-accumulates that the CPU's plan counts."""
    macs = {layer.name: layer.macs for layer in data.cpu.layers}
    layers = (
        dataclasses.replace(layer, macs=macs.get(layer.name, 0)) if layer.device == "cpu" else layer
        for layer in plan.layers
    )
    return dataclasses.replace(plan, layers=tuple(layers))


def with_plan_for(
    data: EngineData, gpu: cuda.Device, tune_seconds: float | None = None, progress: Progress = silent
) -> EngineData:
    """Compiles and tunes a plan for this GPU and its driver, under the limits that the build was given."""
    limits = data.report.get("limits") or {}
    options = BuildOptions(
        targets=[target_of(gpu)],
        cuda_version=limits.get("cuda_version"),
        workspace=limits.get("workspace"),
        strict=limits.get("strict", False),
        tune_seconds=tune_seconds,
        progress=progress,
    )
    return with_gpu_plans(data, unpack_graph(data.graph, data.tensors), options, gpu)


def with_simulator_plan(data: EngineData) -> EngineData:
    """With a CPU plan that has the GPU's arithmetic."""
    store, model = TensorStore(data.tensors), simulate(unpack_graph(data.graph, data.tensors), data.precision)
    return dataclasses.replace(data, cpu=cpu.lower(model, store), tensors=store)


def _ranges(data: EngineData) -> dict[str, ShapeRange]:
    return {spec.name: spec.range for spec in data.inputs if spec.range}


def from_graph_alone(data: EngineData) -> EngineData:
    """The same engine, with none of its stored plans."""
    fresh = cpu_engine(unpack_graph(data.graph, data.tensors), data.precision, _ranges(data), None)
    report = dict(data.report)
    if (check := report.get("check")) and "plans" in check:
        report["check"] = check | {"plans": {"cpu": "not run"}}  # those that the check ran are gone
    return with_report(
        dataclasses.replace(fresh, report=report, preprocess=data.preprocess, metadata=data.metadata)
    )
