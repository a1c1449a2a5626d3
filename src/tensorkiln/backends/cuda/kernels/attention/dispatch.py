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
    others = triton_flash.tactics(step, target, dims)
    # Triton's kernel is far slower on Hopper, unless reading a bias takes much of the time.
    return interleaved(own, others) if own and sm90_flash.reads_bias(step) else [*own, *others]


def write(step: Attention, tactic: Tactic, target: Target) -> Candidate:
    if isinstance(tactic, sm90_flash.Tactic):
        return sm90_flash.write(step, tactic, target)
    return triton_flash.write(step, tactic, target)
