"""Picks the kernel family for a step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorkiln.backends.cuda.kernels import dot, elementwise, reduction
from tensorkiln.backends.cuda.kernels.source import Candidate
from tensorkiln.backends.cuda.program.steps import Dot, Map, Reduce, Step
from tensorkiln.backends.cuda.targets import Target

_FAMILIES = {Dot: dot, Map: elementwise, Reduce: reduction}


def candidates(step: Step, target: Target, dims: Mapping[str, int]) -> Iterator[Candidate]:
    """Ways to run `step`, the best guess for `dims` first. Each is right for every size."""
    family = _FAMILIES[type(step)]
    for tactic in family.tactics(step, target, dims):
        yield family.write(step, tactic, target)
