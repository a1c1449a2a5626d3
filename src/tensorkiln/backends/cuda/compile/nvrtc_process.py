"""Compiles one kernel's CUDA C++ with NVRTC. This runs in a worker, and needs no GPU."""

from __future__ import annotations

from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.engine.cuda_plan import Kernel


def answer(kernel: KernelText, library: nvrtc.Nvrtc | None = None) -> Kernel:
    """Finding the `library` takes longer than a compilation, so the parent does it for all its workers."""
    cubin, log = compile_text(kernel, library)
    if "setmaxnreg' ignored" in log:
        raise ValueError(log)
    return Kernel(kernel.name, cubin, 32 * kernel.warps, kernel.shared_bytes, early_start=kernel.arch >= 90)


def compile_text(kernel: KernelText, library: nvrtc.Nvrtc | None = None) -> tuple[bytes, str]:
    """The cubin, and the compiler's log."""
    if (library := library or nvrtc.find(kernel.cuda_version)) is None:
        raise ValueError(f"NVRTC for CUDA {kernel.cuda_version} is not installed")
    arch = f"compute_{kernel.arch}" if kernel.ptx else f"sm_{kernel.arch}" + "a" * (kernel.arch == 90)
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v", "-diag-suppress=177"]
    return library.compile(kernel.text, nvrtc.headers(), options, "PTX" if kernel.ptx else "CUBIN")
