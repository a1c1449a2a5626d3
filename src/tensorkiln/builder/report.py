"""The report: what the engine is, and how it really runs."""

from __future__ import annotations

import dataclasses
from typing import Any

from tensorkiln.engine.codec import plain
from tensorkiln.engine.cuda_plan import CudaPlan, GpuSegment
from tensorkiln.engine.dtypes import QUANTIZED_PRECISIONS
from tensorkiln.engine.layers import Layer
from tensorkiln.engine.release import FORMAT_VERSION, RELEASE
from tensorkiln.engine.schema import EngineData, TensorSpec

_WHY_NOT = {
    "fp32": "",
    "fp16": "It has no FP16 weights, and the CPU keeps activations in FP32.",
    "bf16": "It has no BF16 weights, and the CPU keeps activations in FP32.",
    "fp8": "Only convolutions, GEMMs and data movement on quantized tensors run in FP8.",
    "int8": "Only convolutions, GEMMs and data movement on quantized tensors run in INT8.",
}


def with_report(data: EngineData, **entries: Any) -> EngineData:
    """Brings the report up to date with the plans, and adds `entries` to it."""
    first = data.cuda[0] if data.cuda else None
    layers = first.layers if first else data.cpu.layers
    total = sum(layer.macs for layer in layers)
    stored = sum(array.nbytes for array in data.tensors.values())
    current = {
        "format_version": FORMAT_VERSION,
        "release": RELEASE,
        "precision": data.precision,
        "inputs": list(map(_tensor, data.inputs)),
        "outputs": list(map(_tensor, data.outputs)),
        "preprocess": data.preprocess,
        "targets": [plan.target for plan in data.cuda],
        "tuned_on": {plan.target: plan.tuned_on for plan in data.cuda if plan.tuned_on},
        "cuda_versions": {plan.target: plan.cuda_version for plan in data.cuda},
        "predict_kernels": [plan.target for plan in data.cuda if plan.vision],
        **{
            f"{each}_mac_fraction": sum(layer.macs for layer in layers if layer.precision == each)
            / (total or 1)
            for each in QUANTIZED_PRECISIONS
        },
        "macs": total,
        "conversions": _conversions(first) if first else None,
        "round_trips": _round_trips(first) if first else None,
        "memory": first.memory if first else {"weights": stored, "arena": data.cpu.arena},
        "layers": [_layer(layer, data.precision) for layer in layers],
    }
    return dataclasses.replace(data, report=plain(current | data.report | current | entries))


def cpu_fallback(plan: CudaPlan) -> str:
    """A warning about all that a GPU plan leaves to the CPU. Empty if that is nothing."""
    layers = [layer for layer in plan.layers if layer.device == "cpu"]
    if not layers:
        return ""
    share = sum(layer.macs for layer in layers) / (sum(layer.macs for layer in plan.layers) or 1)
    causes: dict[str, str] = {}
    for layer in sorted(layers, key=lambda layer: -layer.macs):
        causes.setdefault(layer.reason, f"{layer.name!r} ({layer.op}): {layer.reason}")
    return (
        f"The plan for {plan.target} runs {len(layers)} of its {len(plan.layers)} layers on the CPU, with "
        f"{share:.1%} of the multiply-accumulates, and makes {_round_trips(plan)} round trip(s) from the GPU "
        f"to the host and back. {'; '.join(list(causes.values())[:3])}. `tensorkiln inspect` lists them all."
    )


def _round_trips(plan: CudaPlan) -> int:
    return max(sum(isinstance(segment, GpuSegment) for segment in plan.segments) - 1, 0)


def _conversions(plan: CudaPlan) -> int:
    """The kernels that compute no layer of their own: they change a type or a layout for a GEMM."""
    tasks = [task for segment in plan.segments if isinstance(segment, GpuSegment) for task in segment.tasks]
    gemms = {layer for task in tasks if task.macs != 0 for layer in task.layers}
    return sum(task.macs == 0 and gemms.issuperset(task.layers) for task in tasks)


def _tensor(spec: TensorSpec) -> dict[str, Any]:
    return {key: value for key, value in dataclasses.asdict(spec).items() if key != "range" or value}


def _layer(layer: Layer, asked: str) -> dict[str, Any]:
    fallback = (
        _WHY_NOT[asked]
        if layer.precision != asked and (layer.device == "cpu" or asked in QUANTIZED_PRECISIONS)
        else ""
    )
    return dataclasses.asdict(layer) | {"reason": layer.reason or fallback}
