"""The schema of a plan for the CPU."""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.engine.weights import Weight


@dataclass(frozen=True)
class OnnxGraph:
    """A serialized ONNX model whose large initializers are external, and are found by name in `weights`."""

    model: bytes
    weights: dict[str, Weight]


@dataclass(frozen=True)
class CpuPlan:
    graph: OnnxGraph
