"""Constant folding in epilogues: arithmetic moves from each element into the kernel's constants.

Scale, bias, a residual's own scale and both zero points become one multiply-add for each term, and SiLU
becomes one approximate tanh. That changes the last digits, so it is done only ahead of a rounding to 8 bits.
Ahead of any rounding to 16 bits or fewer, GELU takes one exponential in place of `erf`.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable

import numpy as np

from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, gelu, literal, load, node, rewrite, walk
from tensorkiln.backends.cuda.ir.steps import Program, Store
from tensorkiln.backends.cuda.ir.storage import Stored, constant
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import HALVES, DType
from tensorkiln.graph.quant_params import QuantParams

ROUNDER = 12582912.0  # adding 1.5 × 2²³ leaves no bit for a fraction, so it rounds to nearest even
_INEXACT = ("quick_exp2", "quick_tanh", "mish")
# A minimax fit of log2 Φ(−x) from 0 to 6, constant term first. It leaves GELU within 1e-6 of its value.
_LOG_TAIL = (-1.0000062, -1.1509934, -0.45957241, -0.052187278, 0.0072190919, -0.00049130692)
_FOLDS = {"add": np.add, "mul": np.multiply, "div": np.divide}


def fold_epilogues(program: Program, target: Target) -> None:
    for step in program.steps:
        folder = _Folder(target, all_int8=all(value.op == "quantize" for value in step.values))
        if all(store.target.dtype.itemsize <= 2 for store in step.stores):
            step.stores = [
                dataclasses.replace(s, value=rewrite(s.value, {}, _quick_gelu)) for s in step.stores
            ]
        step.stores = [dataclasses.replace(store, value=folder.fold(store.value)) for store in step.stores]
        step.stores = [dataclasses.replace(store, value=_unrounded(store)) for store in step.stores]


def _quick_gelu(_: Scalar, value: Scalar) -> Scalar:
    """x × Φ(x) is max(x, 0) − |x| × Φ(−|x|)."""
    if (value.op, value.dtype) != ("mul", DType.FLOAT32) or value is not gelu(x := value.args[0]):
        return value
    size = apply("min", apply("abs", x), 6)
    power = literal(_LOG_TAIL[-1])
    for coefficient in _LOG_TAIL[-2::-1]:
        power = apply("fma", power, size, coefficient)
    return apply("fma", -size, apply("quick_exp2", power), apply("max", x, 0))


def _unrounded(store: Store) -> Scalar:
    """A store into a narrow float rounds by itself, so that rounding just ahead of it can go."""
    if store.target.dtype not in (*HALVES, DType.FLOAT8):
        return store.value
    narrow = cast(store.value, store.target.dtype)
    return narrow.args[0] if narrow.op == "cast" and narrow.args[0].dtype == DType.FLOAT32 else store.value


class _Folder:
    """What lies ahead of an activation is folded only if `all_int8`: a float store would compute it again."""

    def __init__(self, target: Target, all_int8: bool) -> None:
        self._packed_maxima = target.arch >= 90  # it has a SIMD maximum of int8 values
        self._all_int8, self._quick_silu = all_int8, all_int8 and target.arch >= 75
        self._tables: dict[Hashable, Stored] = {}
        self._uses: Counter[Scalar] = Counter()

    def fold(self, root: Scalar) -> Scalar:
        root = rewrite(root, {}, lambda _, value: _recognise(value, self._quick_silu))
        uses = Counter(arg for value in walk(root) for arg in value.args)

        def rule(old: Scalar, new: Scalar) -> Scalar:
            if self._packed_maxima and new.dtype == DType.INT8 and new.op == "max" == new.args[0].op:
                return apply("max3", *new.args[0].args, new.args[1])
            if new.op == "silu":
                half = self._affine(new.args[0], 0.5, 0)
                new = apply("fma", half, apply("quick_tanh", half), half)
            elif self._all_int8 and uses[old] > 1 and _is_sum_with_accumulator(new):  # ahead of a leaky ReLU
                new = self._affine(new, 1, 0)
            self._uses[new] = uses[old]
            return self._round(new.args[0], new.detail) if new.op == "quantize" else new

        return rewrite(root, {}, rule)

    def _round(self, value: Scalar, params: QuantParams) -> Scalar:
        if params.dtype.is_float:
            return cast(self._scaled(value, 1 / params.scale, 0, params.dtype.range), params.dtype)
        # An odd number added ahead of the rounding would turn ties the other way. Inexact values have none.
        odd = 0 if any(each.op in _INEXACT for each in walk(value)) else params.zero_point % 2
        level = self._scaled(value, 1 / params.scale, params.zero_point - odd, (-128 - odd, 127 - odd))
        return node("saturate", DType.INT8, level + ROUNDER - (ROUNDER - 1) if odd else level)

    def _scaled(self, value: Scalar, factor: float, shift: float, ends: tuple[float, float]) -> Scalar:
        """`value × factor + shift`, for a result that will be clamped to `ends`."""
        if value.op in ("max", "min") and value.args[1].number is not None and self._uses[value] < 2:
            inner = self._scaled(value.args[0], factor, shift, ends)
            limit = value.args[1].number * factor + shift
            implied = limit < ends[0] + 0.49 if value.op == "max" else limit > ends[1] - 0.49
            return inner if implied else apply(value.op, inner, limit)
        return self._affine(value, factor, shift)

    def _affine(self, value: Scalar, factor: float, shift: float) -> Scalar:
        terms: list[tuple[Scalar, Scalar]] = []
        level = self._combine("add", self._expand(value, literal(factor), terms), literal(shift))
        for term, weight in terms:
            level = term + level if weight.number == 1 else apply("fma", term, weight, level)
        return level

    def _expand(self, value: Scalar, weight: Scalar, terms: list[tuple[Scalar, Scalar]]) -> Scalar:
        """Adds the varying terms of `value × weight` to `terms`, and returns the constant one."""
        if _is_constant(value):
            return self._combine("mul", value, weight)
        if value.op == "dequantize":
            weight = self._combine("mul", weight, literal(value.detail.scale))
            terms.append((cast(value.args[0], DType.FLOAT32), weight))
            return self._combine("mul", weight, literal(-value.detail.zero_point))
        if self._uses[value] < 2 and value.op in ("add", "sub", "mul", "div"):
            left, right = value.args
            if value.op in ("add", "sub"):
                signed = weight if value.op == "add" else self._combine("mul", weight, literal(-1))
                return self._combine(
                    "add", self._expand(left, weight, terms), self._expand(right, signed, terms)
                )
            if _is_constant(right) and _is_tame(right, divisor=value.op == "div"):
                return self._expand(left, self._combine(value.op, weight, right), terms)
            if _is_constant(left) and _is_tame(left, divisor=False) and value.op == "mul":
                return self._expand(right, self._combine("mul", weight, left), terms)
        terms.append((value, weight))
        return literal(0)

    def _combine(self, op: str, left: Scalar, right: Scalar) -> Scalar:
        """`op` of two constants: worked out now, where they vary in the same way."""
        if op == "mul" and 0 in (left.number, right.number):
            return literal(0)
        if right.number == (0 if op == "add" else 1):
            return left
        tables = [side for side in (left, right) if side.number is None]
        if not all(_is_constant(side) for side in tables):
            return apply(op, left, right)
        if len({(side.index, side.stored.shape) for side in tables}) > 1:
            return apply(op, left, right)
        with np.errstate(all="ignore"):
            values = _FOLDS[op](_values(left), _values(right)).astype(np.float32)
        if not tables:
            return literal(values)
        return load(self._tables.setdefault((op, left, right), constant(values)), tables[0].index)


def _is_sum_with_accumulator(value: Scalar) -> bool:
    is_sum = (value.op, value.dtype) == ("add", DType.FLOAT32)
    return is_sum and any(each.op == "result" and each.dtype == DType.INT32 for each in walk(value))


def _is_constant(value: Scalar) -> bool:
    if value.op == "load":
        return value.stored.recipe is not None and value.stored.recipe.array.size <= 65536
    return value.number is not None


def _values(value: Scalar) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
    recipe = value.stored.recipe if value.op == "load" else None
    return np.asarray(value.number if recipe is None else recipe.array, np.float64)


def _is_tame(value: Scalar, *, divisor: bool) -> bool:
    values = _values(value)
    return bool(np.isfinite(values).all() and (not divisor or values.all()))


def _recognise(value: Scalar, silu: bool) -> Scalar:
    """Finds Mish and SiLU written out, which have shorter forms. SiLU of 2h is h + h × tanh(h)."""
    if value.op == "mul":
        for x, gate in (value.args, value.args[::-1]):
            if gate.op == "tanh" and gate.args[0].op == "softplus" and gate.args[0].args[0] is x:
                return apply("mish", x)
            if silu and gate.op == "sigmoid" and gate.args[0] is x:
                return apply("silu", x)
    return value
