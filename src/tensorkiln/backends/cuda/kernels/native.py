"""What the kernels in CUDA C++ share. A `.cuh` header holds a main loop, for a generated `struct Problem`."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tensorkiln.backends.cuda.codegen.cxx.expressions import InexpressibleError
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.ir.steps import Step
from tensorkiln.backends.cuda.targets import Target


def native_tactics(family: ModuleType, step: Step, target: Target, dims: Mapping[str, int]) -> list[Any]:
    """The family's tactics, or none if it cannot express the step."""
    if not nvrtc.serves(target):
        return []
    try:
        found: list[Any] = family.tactics(step, target, dims)
        for tactic in found[:1]:
            family.write(step, tactic, target)
    except InexpressibleError:
        return []
    return found
