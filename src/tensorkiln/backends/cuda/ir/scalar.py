"""The value of one element, as a graph of operations. Equal values are the same object.

Floats are computed in float32. Quantized values are FP8 or int8: a uint8 one is the `flip` of an int8 one.
A cast to FP8 saturates.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Index,
    Leaf,
    Lookup,
    Var,
    expr,
    lookups_in,
    never_negative,
    recombine,
)
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.dtypes import HALVES, STORED_DTYPES, DType
from tensorkiln.graph.quant_params import QuantParams

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})


@dataclass(frozen=True, eq=False)
class Scalar:
    """`index` holds the position of a load, the value of a `position`, or the limits of a `within`."""

    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    index: Index
    detail: Any
    serial: int

    @property
    def stored(self) -> Stored:
        assert isinstance(self.detail, Stored)
        return self.detail

    @property
    def number(self) -> Any:
        """The value of a literal, and otherwise None."""
        return self.detail[0] if self.op == "literal" else None

    @cached_property
    def operands(self) -> tuple[Scalar, ...]:
        """Its arguments, and the values that its index looks up."""
        return (*self.args, *(lookup.value for lookup in lookups_in(self.index)))

    def __add__(self, other: Scalar | float) -> Scalar:
        if _is(other, 0):
            return self
        return other if _is(self, 0) and isinstance(other, Scalar) else apply("add", self, other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self if _is(other, 0) else apply("sub", self, other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self if _is(other, 1) else apply("mul", self, other)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self if _is(other, 1) else apply("div", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return apply("sub", other, self)

    def __rtruediv__(self, other: float) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__


_known: weakref.WeakValueDictionary[Hashable, Scalar] = weakref.WeakValueDictionary()
_serials = itertools.count()


def _is(value: Scalar | float, number: int) -> bool:
    return bool((value.number if isinstance(value, Scalar) else value) == number)


def node(op: str, dtype: DType, *args: Scalar, index: Index = (), detail: Hashable = None) -> Scalar:
    key = (op, dtype, args, index, detail)
    return _known.get(key) or _known.setdefault(key, Scalar(*key, next(_serials)))


def literal(value: Any, dtype: DType = DType.FLOAT32) -> Scalar:
    with np.errstate(all="ignore"):
        number = dtype.convert(value).item()
    return node("literal", dtype, detail=(number, repr(number)))  # the text tells 0.0 from -0.0


def neutral(op: str, dtype: DType) -> Scalar:
    """The value that changes nothing when `op` combines it with another."""
    if op in ("add", "mul"):
        return literal(op == "mul", dtype)
    low, high = (-np.inf, np.inf) if dtype in (DType.FLOAT32, DType.FLOAT64) else dtype.range
    return literal(low if op == "max" else high, dtype)


def result(dtype: DType) -> Scalar:
    """What a step's own loop has computed."""
    return node("result", dtype)


def position(value: Expr) -> Scalar:
    if value.number is not None:
        return literal(value.number, DType.INT32 if abs(value.number) < 2**31 else DType.INT64)
    return node("position", DType.INT32, index=(value,))


def real(value: Expr) -> Scalar:
    return cast(position(value), DType.FLOAT32)


def as_position(value: Scalar) -> Expr:
    """A computed integer, for use in an index."""
    if value.number is not None:
        return expr(int(value.number))
    value = cast(value, DType.INT32)
    return value.index[0] if value.op == "position" else expr(Lookup(f"t{value.serial:09}", value))


def load(stored: Stored, index: Iterable[Expr]) -> Scalar:
    """An element of `stored`. Outside it nothing is read, and the value is 0."""
    index = tuple(map(recombine, index))
    if stored.recipe is not None and all(at.number is not None for at in index):
        where = tuple(at.usual for at in index)
        held = all(0 <= at < extent.usual for at, extent in zip(where, stored.shape, strict=True))
        return literal(stored.recipe.array[where] if held else 0, stored.dtype)
    return node("load", stored.dtype, index=index, detail=stored)


def apply(op: str, *operands: Scalar | float) -> Scalar:
    """An operation on values of one type. A plain number takes the type of the others."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    args = [x if isinstance(x, Scalar) else literal(x, dtype) for x in operands]
    return node(op, DType.BOOL if op in COMPARISONS else dtype, *args)


def select(condition: Scalar, chosen: Scalar | float, other: Scalar | float) -> Scalar:
    pair = apply("select", chosen, other)
    if condition.number is not None:
        return pair.args[0 if condition.number else 1]
    return node("select", pair.dtype, condition, *pair.args)


def clip(value: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return apply("min", apply("max", value, low), high)


def gelu(x: Scalar) -> Scalar:
    return x * (apply("erf", x * 0.5**0.5) * 0.5 + 0.5)


def cast(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype == dtype:
        return value
    if value.number is not None:
        return literal(value.number, dtype)
    widened = value.op == "cast" and value.args[0].dtype == dtype and value.dtype in STORED_DTYPES
    if widened and np.can_cast(dtype, value.dtype):
        return value.args[0]
    return node("cast", dtype, value)


def widen(value: Scalar) -> Scalar:
    return cast(value, DType.FLOAT32) if value.dtype in HALVES else value


def flip(value: Scalar) -> Scalar:
    """uint8 to int8 by taking 128 away, or back."""
    dtype = DType.INT8 if value.dtype == DType.UINT8 else DType.UINT8
    if value.number is not None:
        return literal(value.number + (128 if dtype == DType.UINT8 else -128), dtype)
    return value.args[0] if value.op == "flip" else node("flip", dtype, value)


def dequantize(value: Scalar, params: QuantParams) -> Scalar:
    return node("dequantize", DType.FLOAT32, value, detail=params)


def quantize(value: Scalar, params: QuantParams) -> Scalar:
    if value.op == "dequantize" and value.detail == params:
        return value.args[0]
    if value.number is not None:
        return literal(params.quantize(np.array(value.number, np.float32)), params.dtype)
    if value.op == "within":
        chosen, other = (quantize(arg, params) for arg in value.args)
        return within(value.index, chosen, other, value.detail)
    return node("quantize", params.dtype, value, detail=params)


def unproved(limits: Iterable[Expr]) -> Index:
    return tuple(dict.fromkeys(limit for limit in limits if not never_negative(limit)))


def within(limits: Iterable[Expr], value: Scalar, other: Scalar, seam: bool = False) -> Scalar:
    """`value` where no limit is negative, and `other` elsewhere. A seam is where a concatenation joins."""
    limits = unproved(limits)
    if any(never_negative(-1 - limit) for limit in limits):
        return other
    if not limits or value is other:
        return value
    if value.op == "dequantize":  # choose among the integers, so that a convolution still sees them
        if other.op == "dequantize" and other.detail == value.detail:
            return dequantize(within(limits, value.args[0], other.args[0], seam), value.detail)
        if other.number == 0:
            zero = literal(value.detail.zero_point, value.detail.dtype)
            return dequantize(within(limits, value.args[0], zero, seam), value.detail)
    if value.op == "cast" and value.args[0].dtype in HALVES and other.number in (0, -np.inf):
        return cast(
            within(limits, value.args[0], literal(other.number, value.args[0].dtype), seam), value.dtype
        )
    return node("within", value.dtype, value, other, index=limits, detail=seam)


def walk(*roots: Scalar) -> list[Scalar]:
    """Every value under `roots`, each after its operands."""
    seen: dict[Scalar, None] = {}
    stack = list(reversed(roots))
    while stack:
        for operand in stack[-1].operands:
            if operand not in seen:
                stack.append(operand)
                break
        else:
            seen[stack.pop()] = None
    return list(seen)


def loads(*roots: Scalar) -> list[Scalar]:
    return [value for value in walk(*roots) if value.op == "load"]


def rebuild(value: Scalar, args: list[Scalar], index: Index) -> Scalar:
    """`value` with other operands, simplified again."""
    match value.op:
        case "load":
            return load(value.stored, index)
        case "position":
            return position(index[0])
        case "within":
            return within(index, args[0], args[1], value.detail)
        case "cast":
            return cast(args[0], value.dtype)
        case "flip":
            return flip(args[0])
        case "quantize":
            return quantize(args[0], value.detail)
    return node(value.op, value.dtype, *args, index=index, detail=value.detail)


def rewrite(
    root: Scalar,
    places: Mapping[Var, Expr],
    rule: Callable[[Scalar, Scalar], Scalar] = lambda old, new: new,
) -> Scalar:
    """Puts `places` for the variables, and then `rule(as it was, as it is now)` for each value.

    With `swaps.get` as the rule, each key of `swaps` is replaced by its value.
    """
    done: dict[object, Scalar] = {}

    def moved(leaf: Leaf) -> Expr | None:
        if isinstance(leaf, Lookup):
            return as_position(done[leaf.value])
        return places.get(leaf) if isinstance(leaf, Var) else None

    for value in walk(root):
        args = [done[arg] for arg in value.args]
        index = tuple(at.replace(moved) for at in value.index)
        same = index == value.index and tuple(args) == value.args
        done[value] = rule(value, value if same else rebuild(value, args, index))
    return done[root]
