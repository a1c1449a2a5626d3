"""NVRTC, called through ctypes, since cuda-bindings loads one version and a build may need another."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.resources
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln.backends.cuda.targets import Target

_DISTRIBUTIONS = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
_OLDEST = (12, 6)
_FIRST_WITH_BLACKWELL = (12, 8)


@dataclass(frozen=True)
class Nvrtc:
    version: tuple[int, ...]
    path: Path

    @property
    def _library(self) -> ctypes.CDLL:
        return _loaded(self)

    def compile(
        self, text: str, headers: Mapping[str, bytes], options: Sequence[str], part: str = "CUBIN"
    ) -> tuple[bytes, str]:
        """The cubin or the PTX, and the compiler's log. A failure is a `ValueError` with the log's start."""
        program = ctypes.c_void_p()
        included = len(headers), _strings(list(headers.values())), _strings([*map(str.encode, headers)])
        self._call("nvrtcCreateProgram", ctypes.byref(program), text.encode(), b"kernel.cu", *included)
        try:
            failed = self._library.nvrtcCompileProgram(
                program, len(options), _strings([*map(str.encode, options)])
            )
            log = self._read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
            if failed:
                raise ValueError(log[:1500] or f"NVRTC failed with status {failed}")
            return self._read(program, part), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, part: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{part}", program, content)
        return content.raw

    def _call(self, function: str, *args: object) -> None:
        if status := getattr(self._library, function)(*args):
            raise ValueError(f"{function} failed with status {status}")


@functools.cache
def _loaded(library: Nvrtc) -> ctypes.CDLL:
    builtins = library.path.with_name("libnvrtc-builtins.so.{}.{}".format(*library.version))
    if builtins.exists():  # NVRTC opens it by name, and does not always look beside itself
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(library.path))


@functools.cache
def headers() -> dict[str, bytes]:
    """Those of the kernels, by the names with which they include each other."""
    files = sorted(Path(str(importlib.resources.files("tensorkiln.backends.cuda"))).rglob("*.cuh"))
    return {file.name: file.read_bytes() for file in files}


def find(cuda_version: int) -> Nvrtc | None:
    """The newest whose code loads on a driver of that major version."""
    return next((library for library in installed() if library.version[0] <= cuda_version), None)


def serves(target: Target) -> bool:
    library = find(target.cuda_version)
    return library is not None and (target.arch < 100 or library.version >= _FIRST_WITH_BLACKWELL)


def default_cuda_version(name: str) -> int | None:
    """Code for Ampere and Ada loads on older drivers too, if that costs no kernel. An Orin's always does."""
    return 12 if name == "sm_87" or (name in ("sm_80", "sm_86", "sm_89") and find(12)) else None


def missing_nvrtc(target: Target) -> str:
    """What the target loses for want of NVRTC, and the remedy. Empty if it loses nothing."""
    if not target.native or serves(target):
        return ""
    loss = "use no tensor cores" if target.native == "turing" else "are slower"
    if find(target.cuda_version):
        return f"NVRTC before 12.8 has no {target.name}, so the GEMMs {loss}. Upgrade nvidia-cuda-nvrtc-cu12."
    return (
        f"NVRTC for CUDA {target.cuda_version} is not installed, so the GEMMs for {target.name} {loss}. "
        f"Install tensorkiln with its `{'cuda12' if target.cuda_version == 12 else 'cuda'}` extra."
    )


@functools.cache
def installed() -> list[Nvrtc]:
    """Newest first."""
    libraries = [library for library in (*_in_wheels(), *_by_default()) if library.version >= _OLDEST]
    return sorted(libraries, key=lambda library: library.version[:2], reverse=True)


def _in_wheels() -> Iterator[Nvrtc]:
    for wheel in (each for name in _DISTRIBUTIONS for each in importlib.metadata.distributions(name=name)):
        version = tuple(map(int, wheel.version.split(".")[:3]))
        for file in wheel.files or ():
            if file.name == f"libnvrtc.so.{version[0]}":
                yield Nvrtc(version, Path(file.locate()))


def _by_default() -> Iterator[Nvrtc]:
    """The one that cuda-bindings uses, which may be a toolkit's or conda's."""
    with contextlib.suppress(ImportError, OSError, RuntimeError):
        from cuda.bindings.nvrtc import nvrtcVersion
        from cuda.pathfinder import load_nvidia_dynamic_lib

        yield Nvrtc(tuple(nvrtcVersion()[1:]), Path(load_nvidia_dynamic_lib("nvrtc").abs_path))


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)
