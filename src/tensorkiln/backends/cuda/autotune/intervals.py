"""Interval arithmetic (Moore, 1966) on the kernel IR's operations: bounds on what a correct kernel computes.

Kernels differ in summation order and FMA contraction, and use approximate `ex2` and `rcp`. An interval covers
all of those, so one tolerance need not suit every layer. Integer results stay exact, unless they come from
rounding a float whose interval holds a tie.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array

_UNIT = 2.0**-24  # FP32's unit roundoff
APPROXIMATE = 2.0**-15  # the relative error allowed to exp and its kin, whose argument is rounded first
_QUICK_TANH = 2.0**-11  # the relative error that PTX allows `tanh.approx`
_FLUSHED = 1e-35  # approximate instructions flush subnormal numbers to zero
_FP8_STEP = 2.0**-13  # of a running sum of FP8 products: Ada's and Hopper's tensor cores keep 14 bits of it
_NEAR_TIE = 1e-3  # in int8 levels

COMBINE: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_EXACT: dict[str, Callable[..., Any]] = {
    **COMBINE,
    **{op: getattr(np, op) for op in ("abs", "floor", "ceil", "rint", "sqrt")},
    **{op: getattr(np, f"bitwise_{op}") for op in ("and", "or", "xor")},
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "sub": np.subtract,
    "rem": np.fmod,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "max3": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "flip": lambda x: x.astype(np.int16) ^ 128,
}
_APPROXIMATED: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("exp", "expm1", "log", "pow", "sin", "cos", "tan", "sinh", "cosh")},
    **{op: getattr(np, op) for op in ("tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "quick_exp2": np.exp2,
    "quick_tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}
_WAVY = ("sin", "cos", "mish")  # they turn inside an interval, but with a slope of about 1 at most
_ERRATIC = ("tan", "rem", "and", "or", "xor", "shl", "shr")  # the ends of an interval say nothing


class Interval(NamedTuple):
    """Floats are held as float64. Where not `known`, the result is NaN or undefined, and anything passes."""

    low: Array
    high: Array
    known: Any = True

    @property
    def is_float(self) -> bool:
        return self.low.dtype.kind == "f"

    @property
    def is_point(self) -> Any:
        return self.low == self.high

    def only_where(self, known: Any) -> Interval:
        return Interval(self.low, self.high, self.known & known)

    def map(self, function: Callable[[Any], Any]) -> Interval:
        """The same change of shape for all three arrays."""
        return Interval(*map(function, np.broadcast_arrays(*self)))

    def widened(self, relative: Any = 0.0, absolute: Any = 0.0) -> Interval:
        low = self.low * (1 - relative * np.sign(self.low)) - absolute
        return Interval(low, self.high * (1 + relative * np.sign(self.high)) + absolute, self.known)

    def rounded(self, dtype: DType) -> Interval:
        low, high = (exactly(dtype.convert(end)).low for end in (self.low, self.high))
        return Interval(low, high, self.known & ((low == high) | np.isfinite(1.0 * high - low)))


def exactly(value: Any) -> Interval:
    array = np.asarray(value)
    array = array.astype(np.float64) if "float" in array.dtype.name else array
    return Interval(array, array, array == array)


def _corners(function: Callable[..., Any], *args: Interval) -> Interval:
    """Bounds a function that is monotonic in each operand on either side of zero."""
    points = (
        [x.low] if x.is_point.all() else [x.low, x.high, np.clip(np.zeros_like(x.low), x.low, x.high)]
        for x in args
    )
    values = [np.asarray(function(*point)) for point in itertools.product(*points)]
    known = functools.reduce(np.logical_and, (x.known for x in args))
    return Interval(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values), known)


def apply(op: str, dtype: DType, *args: Interval) -> Interval:
    """An elementwise operation of `ir/scalar.py`, whose result has the type `dtype`."""
    if op == "fma":
        return apply("add", dtype, apply("mul", dtype, *args[:2]), args[2])
    if op == "select":
        return select(*args)
    if op in ("eq", "ne"):
        equal = apply("min", dtype, apply("le", dtype, *args), apply("ge", dtype, *args))
        return equal if op == "eq" else _corners(np.logical_not, equal)
    if op == "saturate":
        return _corners(lambda x: np.rint(x).clip(-128, 127), args[0].widened(0, _NEAR_TIE)).rounded(dtype)
    if op == "bits":
        kind = f"float{dtype.bits}" if args[0].is_float else args[0].low.dtype
        return exactly(args[0].low.astype(kind).view(dtype)).only_where(args[0].known & args[0].is_point)
    if op == "cast":
        return _cast(args[0], dtype)
    value = _corners(_EXACT.get(op) or _APPROXIMATED[op], *args)
    if op in _ERRATIC and dtype != DType.BOOL:
        value = value.only_where(args[0].is_point & args[-1].is_point)
    if op in ("div", "rem"):
        value = value.only_where((args[1].low > 0) | (args[1].high < 0))
    if op in ("shl", "shr"):
        value = value.only_where((args[1].low >= 0) & (args[1].high < dtype.bits))
    if op in _APPROXIMATED:
        turn = args[0].high - args[0].low if op in _WAVY else 0
        error = _QUICK_TANH if op == "quick_tanh" else APPROXIMATE
        value = value.widened(error, _FLUSHED + turn).only_where(np.isfinite(value.high - value.low))
    elif dtype.is_float and op in ("mul", "div"):  # an FMA does not round its product
        value = value.widened(4 * _UNIT * ~(value.is_point & (value.low == value.low.astype(dtype))))
    return value.rounded(dtype)


def select(condition: Interval, chosen: Interval, other: Interval) -> Interval:
    first, last = (
        Interval(*(np.where(test, a, b) for a, b in zip(chosen, other, strict=True)))
        for test in (condition.low, condition.high)
    )
    return _hull(first, last).only_where(condition.known)


def _hull(a: Interval, b: Interval) -> Interval:
    return Interval(np.minimum(a.low, b.low), np.maximum(a.high, b.high), a.known & b.known)


def _cast(x: Interval, dtype: DType) -> Interval:
    if dtype == DType.BOOL:
        return _corners(lambda value: value != 0, x)
    if dtype.is_float:  # a compiler may contract FP16 arithmetic too, and so skip this rounding
        return _hull(x.rounded(dtype), x) if x.is_float else x.rounded(dtype)
    fits = (x.low >= dtype.range[0]) & (x.high <= dtype.range[1])
    return x.rounded(dtype).only_where(fits if x.is_float else fits | x.is_point)


def _sum_error(count: int) -> float:
    """The error of an FP32 sum in any order, as a share of the sum of its terms' magnitudes.

    It grows as the root of the length (Higham and Mary, 2019). The constant covers TF32x3, whose terms are
    each off by up to 20 units. FP16 terms are exact.
    """
    return _UNIT * (64 + 16 * math.sqrt(count))


def reduce(op: str, x: Interval, axis: int, dtype: DType, *, running: bool = False) -> Interval:
    """`op` is a key of `COMBINE`. The axis is kept, and with `running` it has the result of each prefix."""

    def along(function: np.ufunc, array: Array) -> Any:
        return function.accumulate(array, axis) if running else function.reduce(array, axis, keepdims=True)

    function, count = COMBINE[op], x.low.shape[axis]
    known = along(np.logical_and, x.known & (x.is_point | (op != "mul")))
    value = Interval(along(function, x.low), along(function, x.high), known)
    if x.is_float and function is np.add:
        value = value.widened(0, _sum_error(count) * along(np.add, np.maximum(-x.low, x.high)))
    elif x.is_float and op == "mul":
        value = value.widened(2 * _UNIT * count, _FLUSHED)
    return value.rounded(dtype)


def dot(left: Interval, right: Interval, axis: int, dtype: DType | None = None) -> Interval:
    """The sum of products of `dtype` along `axis`, in int32 for integers and else in FP32."""

    def total(a: Array, b: Array) -> Any:
        return np.expand_dims(np.vecdot(np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)), axis)

    (a, a_radius), (b, b_radius) = (
        ((0.5 * x.high + 0.5 * x.low), 0.5 * x.high - 0.5 * x.low) for x in (left, right)
    )
    middle, known = total(a, b), left.known.all(axis, keepdims=True) & right.known.all(axis, keepdims=True)
    most, error = total(abs(a) + a_radius, abs(b) + b_radius), left.is_float * _sum_error(a.shape[axis])
    radius = most * (1 + error) - total(abs(a), abs(b))
    if dtype == DType.FLOAT8:
        # Each term is cut towards zero, at the step of the running sum, and so is that sum after every 32.
        # Terms of opposite signs lose amounts that cancel, as a random walk does.
        count, running = a.shape[axis], abs(middle) + 2 * np.sqrt(total(a * a, b * b))
        steps = 3 * math.sqrt(count) + abs(total(np.sign(a), np.sign(b))) + count / 32
        radius = radius + _FP8_STEP * running * steps
    sums = Interval(middle - radius, middle + radius, known)
    return sums.rounded(DType.FLOAT32 if left.is_float else DType.INT32)
