"""The kernels of `predict`, in CUDA C++. Sizes and settings are arguments, so they serve any model.

`runtime/cuda/vision/` launches them. Engines keep their machine code, so a kernel whose arguments change
needs a new name.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.resources

from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile import compiler, nvrtc
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.errors import BuildError
from tensorkiln.engine.progress import silent

_FILES = ("common.cu", "resample.cu", "select.cu", "paint.cu")
_THREADS = {
    "resample": 256,
    "threshold": 64,
    "classify": 256,
    "select_best": 512,
    "paint_mask": 256,
    "find_logits": 256,
    "paint_labels": 256,
    "paint_image": 256,
}
_OLDEST_ARCH_OF_CUDA_13 = 75


@functools.cache
def source() -> str:
    return "\n".join((importlib.resources.files(__name__) / name).read_text() for name in _FILES)


def compile_for(target: Target, plan_version: int) -> tuple[Kernel, ...]:
    """If it can, with the version of CUDA that the plan needs anyway. Empty if no NVRTC has the target."""
    newest = 12 if target.arch < _OLDEST_ARCH_OF_CUDA_13 else target.cuda_version
    version = next(filter(nvrtc.find, (max(min(plan_version, newest), target.oldest_cuda), newest)), None)
    if version is None or not nvrtc.serves(dataclasses.replace(target, cuda_version=version)):
        return ()
    text = KernelText("vision", source(), (), 1, 1, target.arch, "c++", cuda_version=version, ptx=target.ptx)
    module = compiler.compile_kernels([text], silent)[text]
    if isinstance(module, str):
        raise BuildError(f"The kernels of `predict` do not compile for {target.name}: {module}")
    return tuple(
        dataclasses.replace(module, name=name, threads=threads, early_start=False)
        for name, threads in _THREADS.items()
    )
