"""Puts a mask's formula into attention's scores, in place of the square tensor that the model makes of it."""

from __future__ import annotations

import numpy as np

from tensorkiln.backends.cuda.ir.folding import folded
from tensorkiln.backends.cuda.ir.index import Var, expr, product
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, literal, loads, rewrite, unproved, walk, within
from tensorkiln.backends.cuda.ir.steps import Map
from tensorkiln.backends.cuda.ir.storage import inside
from tensorkiln.backends.cuda.lowering.builder import Builder

_MOST_VALUES = 24  # that a mask may compute for each score
_CHEAP = frozenset({"load", "within", "select", "cast", "and", "or", "xor", "add", "sub", "mul", "eq", "ne"})


def with_masks_inlined(builder: Builder, score: Scalar, row: Var, key: Var) -> Scalar:
    """Padding is then read once for each key, and a causal mask or a window is a comparison of positions."""

    def is_square(value: Scalar) -> bool:
        return {row, key} <= {leaf for each in walk(value) for at in each.index for leaf in at.leaves}

    def rule(_: Scalar, value: Scalar) -> Scalar:
        if value.op != "load" or not is_square(value) or unproved(inside(value.index, value.stored.shape)):
            return folded(value)
        if value.stored.recipe is not None:
            return _as_bands(value, row, key) or value
        if (formula := _formula(builder, value)) is None:
            return value
        formula = rewrite(formula, {}, rule)
        read = sum(each.stored.nbytes.usual for each in loads(formula) if is_square(each))
        ops = [each.op for each in walk(formula) if is_square(each)]
        is_short = len(ops) <= _MOST_VALUES and _CHEAP.issuperset(ops)
        return formula if is_short and read < value.stored.nbytes.usual else value

    return rewrite(score, {}, rule)


def _formula(builder: Builder, link: Scalar) -> Scalar | None:
    """What an elementwise step has stored at the place that `link` reads."""
    step = builder.writer_of(link.stored)
    if type(step) is not Map or step.row is not None or step.overwrites or len(step.stores) > 1:
        return None
    store, axes = step.stores[0], {expr(axis): axis for axis in step.axes}
    if store.limits or step.size != product(link.stored.shape) or not axes.keys() >= set(store.index):
        return None
    places = {axes[own]: at for own, at in zip(store.index, link.index, strict=True)}
    return cast(rewrite(store.value, places), link.dtype)


def _as_bands(link: Scalar, row: Var, key: Var) -> Scalar | None:
    """A constant that is made of at most three diagonal bands, the same for each head and each sample."""
    assert link.stored.recipe is not None
    array = link.stored.recipe.array
    if link.index[-2:] != (expr(row), expr(key)) or not array.size:
        return None
    square = array[(0,) * (array.ndim - 2)]
    if not (array == square).all() or not (square[1:, 1:] == square[:-1, :-1]).all():
        return None
    diagonals = np.concatenate([square[:0:-1, 0], square[0]])
    starts = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if len(starts) > 2:
        return None
    value = literal(diagonals[0], link.dtype)
    for start in map(int, starts):
        limit = expr(key) - expr(row) + (len(square) - 1 - start)
        value = within([limit], literal(diagonals[start], link.dtype), value)
    return value
