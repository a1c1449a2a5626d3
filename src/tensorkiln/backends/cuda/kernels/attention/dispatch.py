"""Merges the tactics of the attention kernels that suit a target."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.steps import Attention
from tensorkiln.backends.cuda.kernels.attention import sm90_flash, triton_flash
from tensorkiln.backends.cuda.kernels.native import native_tactics
from tensorkiln.backends.cuda.kernels.ranking import interleaved
from tensorkiln.backends.cuda.targets import Target

Tactic: TypeAlias = sm90_flash.Tactic | triton_flash.Tactic


def tactics(step: Attention, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    own = native_tactics(sm90_flash, step, target, dims) if target.native == "hopper" else []
    return interleaved(own[::3], own[1::3], own[2::3], triton_flash.tactics(step, target, dims))


def write(step: Attention, tactic: Tactic, target: Target) -> Candidate:
    if isinstance(tactic, sm90_flash.Tactic):
        return sm90_flash.write(step, tactic, target)
    return triton_flash.write(step, tactic, target)
