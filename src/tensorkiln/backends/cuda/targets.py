"""The GPU architectures that kernels are compiled for, with what choosing a tactic needs to know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tensorkiln.engine.errors import OptionError, did_you_mean


@dataclass(frozen=True)
class Target:
    """`processors` and `int8_macs` (for one processor and clock) are those of a typical card."""

    arch: int
    shared_bytes: int
    processors: int
    int8_macs: int
    native: Literal["", "hopper", "turing"] = ""  # the matrix products that it has in CUDA C++

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def early_start(self) -> bool:
        """Whether a kernel can start while the one before it still runs."""
        return self.arch >= 90


_KIB = 1024
_TARGETS = {
    target.name: target
    for target in (
        Target(75, 64 * _KIB, 40, 1024, "turing"),
        Target(80, 163 * _KIB, 108, 2048),
        Target(86, 99 * _KIB, 68, 1024),
        Target(87, 163 * _KIB, 16, 2048),
        Target(89, 99 * _KIB, 76, 1024),
        Target(90, 227 * _KIB, 132, 4096, "hopper"),
        Target(100, 227 * _KIB, 148, 8192),
        Target(120, 99 * _KIB, 84, 1024),
    )
}
TARGETS = tuple(_TARGETS)


def find_target(name: str) -> Target:
    if name not in _TARGETS:
        raise OptionError(f"There are no kernels for the target {name!r}.", hint=did_you_mean(name, TARGETS))
    return _TARGETS[name]
