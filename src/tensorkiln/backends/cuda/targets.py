"""The GPU architectures that kernels are compiled for, with what choosing a tactic needs to know."""

from __future__ import annotations

import functools
import importlib.metadata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.engine.cuda_plan import PTX_ARCH, PTX_TARGET
from tensorkiln.engine.dtypes import PRECISIONS, DType
from tensorkiln.engine.errors import MissingDependencyError, OptionError

NEWEST_CUDA = 13
_TRITONS = ("triton", "pytorch-triton", "triton-windows")  # the distributions that hold it
_FIRST_ARCH = {DType.BFLOAT16: 80, DType.FLOAT8: 89}  # that has the format


@dataclass(frozen=True)
class Target:
    """`processors` and `int8_macs` (for one processor and clock) are those of a typical GPU."""

    arch: int
    shared_bytes: int
    processors: int
    int8_macs: int
    native: Literal["", "hopper", "ampere", "turing"] = ""  # the GEMMs that it has in CUDA C++
    ptx: bool = False  # whether kernels stay PTX, for the driver to compile
    oldest_cuda: int = 12  # the first major version of CUDA that it is compiled with
    oldest_triton: tuple[int, int] = (3, 5)  # the first release whose ptxas has it
    cuda_version: int = NEWEST_CUDA  # the newest major version of CUDA whose tools may compile for it

    @property
    def name(self) -> str:
        return PTX_TARGET if self.ptx else f"sm_{self.arch}"

    @property
    def triton_only(self) -> Target:
        """For the body of a loop, whose kernels become functions of one in Triton."""
        return replace(self, native="")

    @property
    def early_start(self) -> bool:
        """Whether a kernel can start while the one before it still runs."""
        return self.arch >= 90

    def has(self, dtype: DType) -> bool:
        return self.arch >= _FIRST_ARCH.get(dtype, 0)


_KIB = 1024
_TARGETS = {
    target.name: target
    for target in (
        Target(60, 48 * _KIB, 56, 64),
        Target(61, 48 * _KIB, 20, 128),
        Target(70, 96 * _KIB, 80, 64),
        Target(72, 96 * _KIB, 8, 64),
        Target(75, 64 * _KIB, 40, 1024, "turing"),
        Target(80, 163 * _KIB, 108, 2048, "ampere"),
        Target(86, 99 * _KIB, 68, 1024, "ampere"),
        Target(87, 163 * _KIB, 16, 2048, "ampere"),
        Target(89, 99 * _KIB, 76, 1024, "ampere"),
        Target(90, 227 * _KIB, 132, 4096, "hopper"),
        Target(100, 227 * _KIB, 148, 8192),
        # On the next two, Triton multiplies INT8 with mma.sync.
        Target(103, 227 * _KIB, 148, 1024, oldest_cuda=13, oldest_triton=(3, 6)),
        Target(110, 227 * _KIB, 20, 1024, oldest_cuda=13, oldest_triton=(3, 7)),
        Target(120, 99 * _KIB, 84, 1024, "ampere"),
        Target(121, 99 * _KIB, 48, 1024, "ampere", oldest_cuda=13, oldest_triton=(3, 6)),
        Target(PTX_ARCH, 99 * _KIB, 84, 1024, ptx=True),  # no later GPU has less shared memory
    )
}
TARGETS = tuple(_TARGETS)

_REFUSED = {
    **dict.fromkeys(
        ("sm_53", "sm_62"),
        "A Jetson Nano, TX1 or TX2 cannot run GPU engines: its last CUDA is 10.2, and 12.0 is needed.",
    ),
    **dict.fromkeys(
        ("sm_50", "sm_52"), "Maxwell GPUs cannot run GPU engines: Triton does not compile for them."
    ),
}


def find_target(name: str, cuda_version: int | None = None) -> Target:
    """With `cuda_version`, its code must load on a driver of that major version, if the GPU has one."""
    if name in _REFUSED:
        raise OptionError(_REFUSED[name], hint="The same engine runs on its CPU: use --device cpu.")
    if name not in _TARGETS:
        raise OptionError(
            f"The compiler has no target {name!r}.",
            hint=f"The choices are {', '.join(TARGETS)}. The last runs on any GPU from sm_{PTX_ARCH} on.",
        )
    target = _TARGETS[name]
    if not _triton_has(target):
        raise MissingDependencyError(
            "Compiling for {} needs Triton {}.{} or later, ".format(name, *target.oldest_triton)
            + f"and {triton_versions()[0]} is installed.",
            hint=f"Upgrade Triton. If PyTorch pins it, use --target {PTX_TARGET}, which that GPU runs too.",
        )
    newest = min(cuda_version or NEWEST_CUDA, NEWEST_CUDA)
    return replace(target, cuda_version=max(newest, target.oldest_cuda))


def require_formats(target: Target, dtypes: Iterable[DType]) -> None:
    lacking = {dtype for dtype in _FIRST_ARCH if not target.has(dtype)}
    if lacking and (dtype := next(filter(lacking.__contains__, dtypes), None)):
        *others, last = (key for key, each in PRECISIONS.items() if each not in lacking)
        raise OptionError(
            f"{target.name} has no {dtype.label.upper()}, which needs sm_{_FIRST_ARCH[dtype]} or later.",
            hint=f"For this target, build the float model with --precision {', '.join(others)} or {last}. "
            f"Or use --device cpu, which simulates {dtype.label.upper()}.",
        )


def cuda_version_for(driver: int, asked: int | None) -> int | None:
    """An older driver decides, whatever was asked for."""
    return driver if driver < NEWEST_CUDA else asked


def nearest_target(name: str, cuda_version: int = NEWEST_CUDA) -> str:
    """The target for a GPU of this architecture, whose driver has that major version of CUDA.

    Triton's machine code for a recent GPU suits no other, so one that the tools do not know gets PTX.
    """
    target = _TARGETS.get(name)
    known = target is not None and target.oldest_cuda <= cuda_version and _triton_has(target)
    return name if known or int(name.removeprefix("sm_")) <= PTX_ARCH else PTX_TARGET


@functools.cache
def triton_versions() -> list[str]:
    return [each.version for name in _TRITONS for each in importlib.metadata.distributions(name=name)]


def _triton_has(target: Target) -> bool:
    releases = (tuple(map(int, version.split(".")[:2])) for version in triton_versions())
    return next(releases, target.oldest_triton) >= target.oldest_triton
