"""Matrix products on tensor cores. A convolution is one whose left side is read straight from the picture.

Triton serves every GPU from sm_80 on. CUDA C++ is faster on Hopper, and reaches Turing's tensor cores.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

from tensorkiln.backends.cuda.kernels import native, triton_dot
from tensorkiln.backends.cuda.kernels.native import burst, hopper, turing
from tensorkiln.backends.cuda.kernels.native.code import InexpressibleError
from tensorkiln.backends.cuda.kernels.source import Candidate
from tensorkiln.backends.cuda.kernels.tile import extent_of
from tensorkiln.backends.cuda.program.steps import Dot
from tensorkiln.backends.cuda.targets import Target

Tactic: TypeAlias = triton_dot.Tactic | burst.Tactic | hopper.Tactic | turing.Tactic
_NATIVE = {"hopper": hopper, "turing": turing}
_WRITERS = {module.Tactic: module for module in (triton_dot, burst, hopper, turing)}


def tactics(step: Dot, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """The kinds take turns, since their estimates cannot be compared closely."""
    own = _native(_NATIVE[target.native], step, target, dims) if target.native else []
    if own and target.native == "turing":
        return own
    others = triton_dot.tactics(step, target, dims)
    bursts = burst.tactics(step, target, dims) if own else []
    # Where there is little to do, one copying warpgroup is too slow a start unless it has a halo to copy.
    small = step.size.evaluate(dims) < 4096 * target.processors
    if small and not bursts and not (own and isinstance(own[0], hopper.Tactic) and own[0].halo):
        return _in_turn([others, own])
    kinds: list[Sequence[Tactic]] = [bursts[::3], own[::2], bursts[1::3], own[1::2], bursts[2::3], others]
    return _in_turn(kinds if small else [kinds[1], kinds[0], *kinds[2:]])


def _in_turn(kinds: Sequence[Sequence[Tactic]]) -> list[Tactic]:
    return [tactic for turn in itertools.zip_longest(*kinds) for tactic in turn if tactic is not None]


def _native(family: ModuleType, step: Dot, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    fixed = all(extent_of(axes).number for axes in (step.columns, step.loop()))
    if not fixed or step.main.left.dtype == "float32" or native.compiler_version() is None:
        return []
    found: list[Tactic] = family.tactics(step, target, dims)
    try:
        for tactic in found[:1]:
            write(step, tactic, target)
    except InexpressibleError:
        return []
    return found


def write(step: Dot, tactic: Tactic, target: Target) -> Candidate:
    candidate: Candidate = _WRITERS[type(tactic)].write(step, tactic, target)
    return candidate
