"""The pseudo-random inputs on which a step's tactics are timed, and the outputs that they must give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorkiln.backends.cuda.autotune import reference
from tensorkiln.backends.cuda.autotune.timing_process import Operand
from tensorkiln.backends.cuda.ir.counts import counts_in
from tensorkiln.backends.cuda.ir.index import product
from tensorkiln.backends.cuda.ir.scalar import walk
from tensorkiln.backends.cuda.ir.steps import Step
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array

# Inputs repeat after a prime number of elements or rows, so that no likely error in an address goes unseen.
_PERIOD, _PERIOD_IN_ROWS = 65521, 251
# The ranges of int8 inputs, tried in turn until most outputs do not saturate. A ReLU leaves the second.
_LEVELS = ((-128, 128), (-128, -104), (-12, 12))
_MOST_SATURATED = 0.6
_FP8_SPREAD = 16  # a calibrated tensor's levels end at 448, far above most of them


@dataclass(frozen=True)
class Workload:
    dims: Mapping[str, int]
    operands: dict[Stored, Operand]
    expected: list[reference.Expected]

    def mismatch(self, samples: Mapping[int, Array]) -> str | None:
        found = (each.mismatch(samples[list(self.operands).index(each.target)]) for each in self.expected)
        return next(filter(None, found), None)


def workload_for(step: Step, dims: Mapping[str, int]) -> Workload | None:
    """None if the reference cannot evaluate the step, or if no sampled value is defined on such inputs."""
    found = counts_in(step.sizes(walk(*step.roots())))
    counts = {count: min(count.usual, count.limit.evaluate(dims)) for count in found}
    dims = {**dims, **{count.name: size for count, size in counts.items()}}
    reads, tried = step.reads(), []
    for levels in _LEVELS:
        buffers = enumerate(dict.fromkeys(reads + step.writes()))
        data = {stored: _pattern(stored, dims, seed, levels) for seed, stored in buffers}
        data |= {s: np.array([n], np.int32) for count, n in counts.items() for s in data if s is count.holder}
        expected = reference.evaluate(step, dims, data)
        if expected is None or not any(each.offsets.size for each in expected):
            return None
        outputs = [np.isin(each.low, (-128, 127)) for each in expected if each.target.dtype == DType.INT8]
        tried.append((max((each.mean() for each in outputs if each.size), default=0), data, expected))
        if tried[-1][0] <= _MOST_SATURATED or all(s.dtype != DType.INT8 or s.recipe for s in reads):
            break
    _, data, expected = min(tried, key=lambda each: each[0])
    sampled = {each.target: each.offsets for each in expected}
    operands = {
        stored: Operand(pattern, product(stored.room).evaluate(dims), stored in reads, sampled.get(stored))
        for stored, pattern in data.items()
    }
    return Workload(dims, operands, expected)


def _pattern(stored: Stored, dims: Mapping[str, int], seed: int, levels: tuple[int, int]) -> Array:
    if stored.recipe is not None and stored.recipe.array.size:
        return stored.recipe.array.ravel()
    used = row = 1
    if stored.needs_zeros:
        used, row = (max(shape[stored.order[-1]].evaluate(dims), 1) for shape in (stored.shape, stored.room))
    rows = min(product(stored.room).evaluate(dims) // row, _PERIOD if row == 1 else _PERIOD_IN_ROWS)
    random, shape = np.random.default_rng(seed), (max(rows, 1), row)
    # Other integers are mostly indices, so they are small.
    low, high = {DType.INT8: levels, DType.UINT8: (0, 256), DType.BOOL: (0, 2)}.get(stored.dtype, (0, 4))
    values = random.standard_normal(shape) if stored.dtype.is_float else random.integers(low, high, shape)
    values *= _FP8_SPREAD if stored.dtype == DType.FLOAT8 else 1
    values[:, used:] = 0
    return values.astype(stored.dtype).ravel()
