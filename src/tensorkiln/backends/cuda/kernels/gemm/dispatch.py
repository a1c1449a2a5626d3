"""Merges the tactics of the GEMM kernels that suit a target. A convolution is an implicit GEMM.

Triton reaches the tensor cores from sm_80 on. CUDA C++ is faster there, and also reaches Turing's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.index import extent_of
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm import (
    cost_model,
    mma_sync,
    sm90_persistent,
    sm90_split_k,
    sm90_tma,
    sm90_tma_split,
    triton_gemm,
)
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.kernels.native import native_tactics
from tensorkiln.backends.cuda.kernels.ranking import interleaved
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

Tactic: TypeAlias = (
    triton_gemm.Tactic
    | sm90_split_k.Tactic
    | sm90_persistent.Tactic
    | sm90_tma.Tactic
    | sm90_tma_split.Tactic
    | mma_sync.Tactic
)
_DEEP_BYTES = 384  # of K. From here on the TMA kernels win, and few other tactics are worth compiling
_NATIVE = {"hopper": sm90_persistent, "ampere": mma_sync, "turing": mma_sync}
_WRITERS = {
    module.Tactic: module
    for module in (triton_gemm, sm90_split_k, sm90_persistent, sm90_tma, sm90_tma_split, mma_sync)
}


def tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """Best first. On Hopper, a fitted model compares the kernels where a layer fills the GPU."""
    offered = interleaved_tactics(step, target, dims)
    return [*cost_model.reranked(own, step, target, dims)] if (own := comparable(offered)) else offered


def comparable(offered: list[Tactic]) -> list[cost_model.Tactic]:
    """The same tactics, or none if the fitted model does not know such a layer."""
    is_large = bool(offered) and isinstance(offered[0], sm90_persistent.Tactic | sm90_tma.Tactic)
    return [each for each in offered if not isinstance(each, mma_sync.Tactic)] if is_large else []


def interleaved_tactics(step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    """The kernels' own rankings take turns, since their estimates cannot be compared closely."""
    own = _native(_NATIVE[target.native], step, target, dims) if target.native else []
    if own and target.native == "turing":
        return own
    others = triton_gemm.tactics(step, target, dims)
    if target.native == "ampere":
        return interleaved(own[::3], own[1::3], own[2::3], others)
    tma = _native(sm90_tma, step, target, dims) if own else []
    split_k = sm90_split_k.tactics(step, target, dims) if own else []
    if tma and extent_of(step.loop()).usual * step.main.left.dtype.itemsize >= _DEEP_BYTES:
        streamed = _native(sm90_tma_split, step, target, dims)
        # Whole operands load soonest, but only while they leave room for the kernel before to run.
        is_light = bool(split_k) and 2 * split_k[0].shared_bytes(None) <= target.shared_bytes
        streams = streamed[:9:2], streamed[1:9:2]
        in_one_wave = (split_k[:5], *streams) if is_light else (*streams, split_k[: 3 if streamed else 0])
        if any(in_one_wave):
            return [*interleaved(*in_one_wave, tma[:2]), *own[:1], *others[:1]]
        return [*tma[:5], *own[:1], *split_k[:1], *tma[5:8], *others[:1]]
    # On a small layer, the persistent kernel's one producer warpgroup starts too slowly, unless with a halo.
    small = step.size.evaluate(dims) < 4096 * target.processors
    if small and not split_k and not (own and isinstance(own[0], sm90_persistent.Tactic) and own[0].halo):
        return interleaved(others, own)
    kinds: list[Sequence[Tactic]] = [split_k[::3], own[::2], split_k[1::3], own[1::2], split_k[2::3], others]
    return interleaved(*kinds) if small else interleaved(kinds[1], tma, kinds[0], *kinds[2:])


def _native(family: ModuleType, step: Gemm, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    fixed = all(extent_of(axes).number for axes in (step.columns, step.loop()))
    return (
        native_tactics(family, step, target, dims) if fixed and step.main.left.dtype != DType.FLOAT32 else []
    )


@memoized_by_step
def write(step: Gemm, tactic: Tactic, target: Target) -> Candidate:
    candidate: Candidate = _WRITERS[type(tactic)].write(step, tactic, target)
    return candidate
