"""Chooses between the C++ kernel of a depthwise convolution and Triton's generic ones."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TypeAlias

from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.ir.scalar import result, rewrite
from tensorkiln.backends.cuda.ir.steps import Depthwise, Map
from tensorkiln.backends.cuda.kernels import elementwise, reduction
from tensorkiln.backends.cuda.kernels.depthwise import direct
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.backends.cuda.kernels.native import native_tactics
from tensorkiln.backends.cuda.lowering.window import MOST_UNROLLED
from tensorkiln.backends.cuda.targets import Target

Tactic: TypeAlias = direct.Tactic | elementwise.Tactic | reduction.Tactic


def tactics(step: Depthwise, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    if own := native_tactics(direct, step, target, dims):
        return [*own]
    if math.prod(step.taps) > MOST_UNROLLED:
        return [*reduction.tactics(step, target, dims)]
    return [*elementwise.tactics(_unrolled(step), target, dims)]


def write(step: Depthwise, tactic: Tactic, target: Target) -> Candidate:
    if isinstance(tactic, direct.Tactic):
        return direct.write(step, tactic, target)
    if isinstance(tactic, reduction.Tactic):
        return reduction.write(step, tactic, target)
    return elementwise.write(_unrolled(step), tactic, target)


@memoized_by_step
def _unrolled(step: Depthwise) -> Map:
    """The same step, with its sum written out."""
    sums = {result(step.body.dtype): step.unrolled_sum}
    stores = [dataclasses.replace(store, value=rewrite(store.value, {}, sums.get)) for store in step.stores]
    return Map(axes=step.axes, stores=stores)
