"""Reads off the values that follow from the input shapes alone, such as the target of a Reshape."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction

from tensorkiln.backends.cuda.ir.index import Expr, clamp, expr, exprs, maximum, minimum, product
from tensorkiln.backends.cuda.ir.scalar import COMPARISONS, Scalar, literal
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.engine.dtypes import DType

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


def ratio_of(value: Scalar) -> Ratio:
    one = expr(1)
    if value.number is not None and abs(value.number) != float("inf") and value.number == value.number:
        fraction = Fraction(value.number)
        return Ratio(expr(fraction.numerator), expr(fraction.denominator))
    if value.op == "position" and value.index[0].is_size:
        return Ratio(value.index[0], one)
    if value.op == "select":
        return _chosen(flag_of(value.args[0]), *value.args[1:])
    if value.op == "within" and all(limit.is_size for limit in value.index):
        return _chosen(product(clamp(limit + 1, 0, 1) for limit in value.index), *value.args)
    if value.op == "cast" and value.args[0].dtype == DType.BOOL:
        return Ratio(flag_of(value.args[0]), one)
    if value.op not in ("cast", "floor", "ceil", "add", "sub", "mul", "div", "rem", "min", "max"):
        raise UnsupportedError("a size depends on the data")
    a, b = ratio_of(value.args[0]), ratio_of(value.args[-1])
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    match value.op:
        case "cast" if value.dtype.is_float:
            return a
        case "cast" if value.dtype in (DType.INT32, DType.INT64):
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
            return Ratio(left, right) if value.dtype.is_float else Ratio(_truncated(left, right), one)
        case "rem" if right.usual > 0:
            return Ratio(left - _truncated(left, right) * right, bottom)
    raise UnsupportedError("a size cannot be worked out from the input shapes")


def size_in(value: Scalar) -> Expr | None:
    """None if it does not follow from the input shapes."""
    try:
        return ratio_of(value).floor
    except UnsupportedError:
        return None


def _chosen(flag: Expr, *sides: Scalar) -> Ratio:
    if flag.number is not None:
        return ratio_of(sides[1 - flag.number])
    a, b = map(ratio_of, sides)
    return Ratio(a.top * b.bottom * flag + b.top * a.bottom * (1 - flag), a.bottom * b.bottom)


def _truncated(top: Expr, bottom: Expr) -> Expr:
    return maximum(top, 0) // bottom - maximum(-top, 0) // bottom if bottom != 1 else top


def flag_of(test: Scalar) -> Expr:
    """1 where a test of sizes holds, and else 0."""
    if test.number is not None:
        return expr(int(bool(test.number)))
    if test.op in ("and", "or", "xor"):
        first, second = map(flag_of, test.args)
        both, either = minimum(first, second), maximum(first, second)
        return {"and": both, "or": either, "xor": either - both}[test.op]
    if test.op not in COMPARISONS and test.op != "cast":
        raise UnsupportedError("a size depends on the data")
    a, b = map(ratio_of, test.args if test.op != "cast" else (test.args[0], literal(0)))
    gap = a.top * b.bottom - b.top * a.bottom
    above, below = clamp(gap, 0, 1), clamp(-gap, 0, 1)
    differs = maximum(above, below)
    return {"eq": 1 - differs, "lt": below, "le": 1 - above, "gt": above, "ge": 1 - below}.get(
        test.op, differs
    )
