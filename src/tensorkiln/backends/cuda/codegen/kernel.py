"""A generated kernel: its source, and how it is launched."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tensorkiln.backends.cuda.ir.index import Expr, expr
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.cuda_plan import Persistence

_NUMBERS = re.compile(r"-?\d+\.\d+|(?:(?<=PADDING = )|(?<=acc = acc \* ))-?[1-9]\d*")


@dataclass(frozen=True)
class KernelText:
    """All that decides a kernel's machine code. `signature` has Triton's name for each argument's type."""

    name: str
    text: str
    signature: tuple[str, ...]
    warps: int
    stages: int
    arch: int
    language: Literal["triton", "c++"] = "triton"
    shared_bytes: int = 0  # Triton works this out itself
    cuda_version: int = 13  # of the newest tools that may compile it
    ptx: bool = False  # whether to stop at PTX

    @property
    def outline(self) -> KernelText:
        """Without the zero points and other numbers that change what it computes, but not how fast."""
        return replace(self, text=_NUMBERS.sub("#", self.text))

    @property
    def nulls(self) -> int:
        """Triton adds two pointers to scratch memory of its own, which these kernels never use."""
        return 2 if self.language == "triton" else 0


@dataclass(frozen=True)
class Tiles:
    """A tensor as TMA reads it. The other fields are those of a plan's `TensorMap`."""

    stored: Stored
    sizes: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Candidate:
    """One way to run a step."""

    kernel: KernelText
    arguments: tuple[Stored | Tiles | Expr, ...]
    blocks: Expr
    tactic: str
    persistence: Persistence | None = None


class Parameters:
    """A kernel's pointers and then its int32 values, each in the order in which its text first needs them."""

    def __init__(self) -> None:
        self._pointers: dict[Stored | Tiles, str] = {}
        self._integers: dict[object, tuple[str, Expr]] = {}

    def pointer(self, stored: Stored | Tiles) -> str:
        return self._pointers.setdefault(stored, f"p{len(self._pointers)}")

    def integer(self, value: Expr, key: object = None) -> str:
        return self._integers.setdefault(key or value, (f"s{len(self._integers)}", value))[0]

    def float_bits(self, number: float) -> str:
        return self.integer(expr(int(np.float32(number).view(np.int32))))

    @property
    def by_name(self) -> dict[str, Stored | Tiles | Expr]:
        return {**{name: stored for stored, name in self._pointers.items()}, **dict(self._integers.values())}


def is_inlined(number: float) -> bool:
    """Other floats are parameters, so that layers that differ only in their scales share a kernel."""
    return math.isfinite(number) and number * 16 % 1 == 0
