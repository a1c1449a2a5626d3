"""The batches and lengths for which a step with dynamic shapes gets tactics of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from tensorkiln.backends.cuda.ir.index import Dim, Expr, expr
from tensorkiln.backends.cuda.ir.steps import Attention, Step
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, Stored

_BATCHES = (1, 8, 64)
_APART = 4  # the factor from one size that has its own tactic to the next
# Near the usual length there are more. With long ones, how the tiles fill the last wave decides the tactic.
_COMMON_LENGTHS, _LENGTHS_APART = (16, 32, 64, *(n << shift for shift in range(7) for n in (128, 192))), 1.25


def length_of(step: Step) -> Expr:
    """Attention's best tile depends on its number of keys. For the others, only the size counts."""
    return step.key.extent if isinstance(step, Attention) else expr(0)


def sizes_to_tune(step: Step, batches: Sequence[Dim]) -> list[dict[str, int]]:
    """The usual dimensions, batches and lengths far from those, and common lengths near them, smallest first.

    A sequence's length is a step's only other dynamic dimension, if it has a range.
    """
    dynamic = {leaf for leaf in (step.size * (length_of(step) + 1)).leaves if type(leaf) is Dim}
    batch, others = next((dim for dim in batches if dim in dynamic), None), dynamic.difference(batches)
    wanted = {} if batch is None else {batch: [batch.usual, *_BATCHES]}
    finer: list[dict[str, int]] = []
    if len(others) == 1 and math.isfinite((length := others.pop()).high):
        usual = {dim.name: dim.usual for dim in wanted}
        low, high = max(length.low, length.usual / _APART), min(length.high, length.usual * _APART)
        finer = [{length.name: size, **usual} for size in _COMMON_LENGTHS if low <= size <= high]
        wanted = {length: [int(length.usual * _APART**power) for power in (0, -1, 1, -2, 2)], **wanted}
    tensors: list[Stored] = step.reads() + step.writes()

    def is_near(dims: Mapping[str, int], other: Mapping[str, int], apart: float) -> bool:
        pairs = (sorted((size.evaluate(dims), size.evaluate(other))) for size in (step.size, length_of(step)))
        return all(high < apart * low or high == low for low, high in pairs)

    coarse = [
        {dim.name: int(min(max(n, dim.low), dim.high)) for dim, n in zip(wanted, sizes, strict=True)}
        for sizes in itertools.product(*wanted.values())
    ]
    found: list[dict[str, int]] = []
    for dims, apart in (*((each, _APART) for each in coarse), *((each, _LENGTHS_APART) for each in finer)):
        fits = all(stored.nbytes.evaluate(dims) < MOST_ELEMENTS // 4 for stored in tensors)
        if not found or (fits and not any(is_near(dims, other, apart) for other in found)):
            found.append(dims)
    return sorted(found, key=lambda dims: (length_of(step).evaluate(dims), step.size.evaluate(dims)))
