"""Reads off the values that follow from the input shapes alone, such as the target of a Reshape."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.backends.cuda.program.index import Expr, expr, exprs, maximum, minimum, never_negative
from tensorkiln.backends.cuda.program.scalar import Scalar

_MOST = 4096


@dataclass(frozen=True)
class Ratio:
    """`top / bottom`, where `bottom` is positive."""

    top: Expr
    bottom: Expr

    @property
    def floor(self) -> Expr:
        return self.top // self.bottom


def elements_of(tensor: Tensor) -> list[Scalar]:
    if tensor.size.number is None or tensor.size.number > _MOST:
        raise UnsupportedError("a size depends on the data")
    return [tensor.at(exprs(at)) for at in itertools.product(*(range(size.usual) for size in tensor.shape))]


def sizes_in(tensor: Tensor) -> list[Expr]:
    return [ratio_of(element).floor for element in elements_of(tensor)]


def ratio_of(value: Scalar) -> Ratio:
    one = expr(1)
    if value.number is not None and abs(value.number) != float("inf") and value.number == value.number:
        fraction = Fraction(value.number)
        return Ratio(expr(fraction.numerator), expr(fraction.denominator))
    if value.op == "position" and value.index[0].is_size:
        return Ratio(value.index[0], one)
    if value.op == "select":
        return ratio_of(value.args[1 if _decide(value.args[0]) else 2])
    if value.op not in ("cast", "floor", "ceil", "add", "sub", "mul", "div", "rem", "min", "max"):
        raise UnsupportedError("a size depends on the data")
    a, b = ratio_of(value.args[0]), ratio_of(value.args[-1])
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    match value.op:
        case "cast" if value.dtype.startswith("float"):
            return a
        case "cast" if value.dtype in ("int32", "int64"):
            return Ratio(_truncated(a.top, a.bottom), one)
        case "floor":
            return Ratio(a.floor, one)
        case "ceil":
            return Ratio((a.top + a.bottom - 1) // a.bottom, one)
        case "add" | "sub":
            return Ratio(left + right if value.op == "add" else left - right, bottom)
        case "mul":
            return Ratio(a.top * b.top, bottom)
        case "min" | "max":
            return Ratio((minimum if value.op == "min" else maximum)(left, right), bottom)
        case "div" if right.usual > 0:
            return Ratio(left, right) if value.dtype == "float32" else Ratio(_truncated(left, right), one)
        case "rem" if right.usual > 0:
            return Ratio(left - _truncated(left, right) * right, bottom)
    raise UnsupportedError("a size cannot be worked out from the input shapes")


def _truncated(top: Expr, bottom: Expr) -> Expr:
    return maximum(top, 0) // bottom - maximum(-top, 0) // bottom if bottom != 1 else top


def _decide(test: Scalar) -> bool:
    if test.number is not None:
        return bool(test.number)
    if test.op in ("and", "or", "xor"):
        first, second = map(_decide, test.args)
        return {"and": first and second, "or": first or second, "xor": first != second}[test.op]
    if test.op in ("eq", "ne", "lt", "le", "gt", "ge"):
        a, b = map(ratio_of, test.args)
        gap = a.top * b.bottom - b.top * a.bottom
        signs = {-1, 0, 1}
        for proof, possible in ((gap, {0, 1}), (gap - 1, {1}), (-gap, {-1, 0}), (-gap - 1, {-1})):
            signs &= possible if never_negative(proof) else signs
        holds = {"eq": {0}, "ne": {-1, 1}, "lt": {-1}, "le": {-1, 0}, "gt": {1}, "ge": {0, 1}}[test.op]
        if signs <= holds or signs.isdisjoint(holds):
            return signs <= holds
    raise UnsupportedError("a size depends on a test that the input shapes do not settle")
