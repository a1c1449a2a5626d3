"""Finds the masks in attention's scores, so that a kernel can skip the tiles of keys that they hide."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.ir.folding import folded
from tensorkiln.backends.cuda.ir.index import Expr, Var, expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, literal, loads, rewrite, select, walk, within
from tensorkiln.backends.cuda.ir.steps import QK, Attention
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step
from tensorkiln.engine.dtypes import DType

MASKED = -10000.0  # a bias of this or less is a mask. BERT's first code used it, and later models go lower
_NEVER = literal(False, DType.BOOL)


@dataclass(frozen=True)
class Masks:
    """A row sees only its band of keys, which is a causal mask or a window. There the score is `inner`.

    The band starts at the largest of `firsts` and ends at the smallest of `lasts`. Neither falls as the row
    rises. `padding` is true of a key that no row sees.
    """

    firsts: tuple[Expr, ...]
    lasts: tuple[Expr, ...]
    inner: Scalar
    padding: Scalar


@memoized_by_step
def masks_of(step: Attention) -> Masks:
    row, key = step.axes[-2], step.key
    firsts: list[Expr] = []
    lasts: list[Expr] = []
    inside = {}
    for limit in dict.fromkeys(
        at for value in walk(step.score) if value.op == "within" for at in value.index
    ):
        sign = limit.factor_of(key).number
        edge = expr(key) - limit * (sign or 0)
        if sign not in (1, -1) or not (edge.is_size or (edge - expr(row)).is_size):
            continue
        for holds in (True, False):
            if _hidden(_assuming(step.score, {limit: not holds}), row).number:
                (firsts if (sign == 1) == holds else lasts).append(edge if holds else edge - sign)
                inside[limit] = holds
                break
    inner = _assuming(step.score, inside)
    return Masks(tuple(firsts), tuple(lasts), inner, _hidden(inner, row))


def key_terms(step: Attention, *scores: Scalar) -> list[Scalar]:
    """The largest parts of `scores` that are read from memory, and are the same for every row."""
    found: dict[Scalar, None] = {}

    def visit(value: Scalar) -> None:
        is_exact_as_float = value.dtype in (DType.FLOAT32, DType.BOOL)
        if is_exact_as_float and not varies_with(value, step.axes[-2]) and loads(value):
            found[value] = None
        elif value.op != "load":
            for arg in value.args:
                visit(arg)

    for score in scores:
        visit(score)
    return list(found)


def varies_with(value: Scalar, axis: Var) -> bool:
    return any(each is QK or any(axis in at.leaves for at in each.index) for each in walk(value))


def _assuming(score: Scalar, holds: Mapping[Expr, bool]) -> Scalar:
    def rule(_: Scalar, value: Scalar) -> Scalar:
        if value.op != "within":
            return folded(value)
        if not all(holds.get(limit, True) for limit in value.index):
            return value.args[1]
        return within((limit for limit in value.index if limit not in holds), value.args[0], value.args[1])

    return rewrite(score, {}, rule)


def _hidden(score: Scalar, row: Var) -> Scalar:
    """Where this is true, a mask is in the score of every row."""
    if not varies_with(score, row):
        return folded(apply("le", score, MASKED))
    if score.op == "add":
        return folded(apply("or", *(_hidden(arg, row) for arg in score.args)))
    if score.op == "select":
        chosen, other = (_hidden(arg, row) for arg in score.args[1:])
        if varies_with(score.args[0], row):
            return folded(apply("and", chosen, other))
        return folded(select(score.args[0], chosen, other))
    return _hidden(score.args[0], row) if score.op == "cast" and score.args[0].dtype.is_float else _NEVER
