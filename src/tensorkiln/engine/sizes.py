"""Sizes that depend on the input shapes: small trees of plain data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

Operator: TypeAlias = Literal["+", "*", "//", "%", "min", "max", "<=", "=="]


@dataclass(frozen=True)
class Formula:
    """An operator applied to sizes. Division rounds down, and a comparison gives 0 or 1."""

    op: Operator
    args: tuple[Size, ...]


Size: TypeAlias = int | str | Formula
"""A number, the name of a dynamic dimension, or a formula."""

_OPERATORS: dict[Operator, Callable[[Sequence[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda args: args[0] // args[1] if args[1] else 0,
    "%": lambda args: args[0] % args[1] if args[1] else 0,
    "min": min,
    "max": max,
    "<=": lambda args: int(args[0] <= args[1]),
    "==": lambda args: int(args[0] == args[1]),
}


def evaluate(size: Size, dims: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return dims[size]
    return calculate(size.op, [evaluate(arg, dims) for arg in size.args])


def calculate(op: Operator, args: Sequence[int]) -> int:
    return _OPERATORS[op](args)
