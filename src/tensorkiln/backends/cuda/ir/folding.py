"""Simplifies the logic that masks are made of: operations on literals, and comparisons of positions."""

from __future__ import annotations

import operator

from tensorkiln.backends.cuda.ir.index import Expr, expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, literal, select, within
from tensorkiln.engine.dtypes import DType

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_ON_LITERALS = {
    **_ARITHMETIC,
    **{op: getattr(operator, op) for op in ("lt", "le", "gt", "ge", "eq", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
}
_LIMITS = {"lt": (-1, -1), "le": (-1, 0), "gt": (1, -1), "ge": (1, 0)}  # a × (left − right) + b ≥ 0


def folded(value: Scalar) -> Scalar:
    """The same value, given that its operands are folded. A comparison of positions becomes a `within`."""
    numbers = [arg.number for arg in value.args]
    if value.op in _ON_LITERALS and None not in numbers and (value.dtype.is_float or _are_small(numbers)):
        return literal(_ON_LITERALS[value.op](*numbers), value.dtype)
    if value.op == "select":
        return value.args[1] if value.args[1] is value.args[2] else select(*value.args)
    if value.op in ("and", "or") and value.dtype == DType.BOOL:
        for known, other in (value.args, value.args[::-1]):
            if known.number is not None:
                return other if known.number == (value.op == "and") else known
    if value.op == "add" and 0 in numbers:
        return value.args[0] + value.args[1]
    if value.op in _LIMITS:
        left, right = map(as_index, value.args)
        if left is not None and right is not None:
            sign, shift = _LIMITS[value.op]
            return within([(left - right) * sign + shift], literal(1, DType.BOOL), literal(0, DType.BOOL))
    return value


def as_index(value: Scalar) -> Expr | None:
    """An integer that is computed from positions and sizes alone, as an index."""
    if value.dtype not in (DType.INT32, DType.INT64):
        return None
    if value.op in ("position", "literal"):
        return value.index[0] if value.index else expr(value.number) if _are_small([value.number]) else None
    if value.op != "cast" and value.op not in _ARITHMETIC:
        return None
    args = [index for arg in value.args if (index := as_index(arg)) is not None]
    if len(args) < len(value.args):
        return None
    return args[0] if value.op == "cast" else expr(_ARITHMETIC[value.op](*args))


def _are_small(numbers: list[float]) -> bool:
    return all(isinstance(number, float) or abs(number) < 2**30 for number in numbers)
