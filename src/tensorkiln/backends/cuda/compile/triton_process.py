"""Compiles one kernel's text with Triton. This runs in a worker, and needs no GPU."""

from __future__ import annotations

import linecache
import re
import tempfile
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource

from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.codegen.triton import device
from tensorkiln.engine.cuda_plan import Kernel

_TENSOR_MEMORY_COLUMNS = 512  # of an SM, on sm_100, sm_103 and sm_110
_PTX_OF_CUDA_12_0 = 80  # a driver compiles no PTX that is newer than itself

_assemble = CUDABackend.make_cubin

# LLVM pairs up small index arithmetic for sm_90. Where one half of a pair is unused, ptxas 12 can turn a
# constant operand into 0, so each half gets an instruction of its own.
_PAIRED = re.compile(r"\b((?:add|min|max)\.[su]16)x2\s+(%r\d+), ([^,;]+), ([^,;]+);")
_BY_HALVES = (
    r"{ .reg .b32 left, right; .reg .b16 a, b, c, d; mov.b32 left, \3; mov.b32 right, \4; "
    r"mov.b32 {a, b}, left; mov.b32 {c, d}, right; \1 a, a, c; \1 b, b, d; mov.b32 \2, {a, b}; }"
)
# There every atomic is relaxed, and PTX refuses the word, which Triton always writes. Only a barrier orders.
_BEFORE_SM_70 = {
    r"\.relaxed": "",
    r"fence\.acq_rel\.gpu": "membar.gl",
    r"ld\.acquire\.gpu([^;]*;)": r"ld.volatile\1 membar.gl;",
}


def _make_cubin(backend: Any, ptx: str, metadata: Any, options: Any, arch: int) -> Any:
    ptx = _PAIRED.sub(_BY_HALVES, ptx)
    for pattern, older in _BEFORE_SM_70.items() if arch < 70 else ():
        ptx = re.sub(pattern, older, ptx)
    return _assemble(backend, ptx, metadata, options, arch)


CUDABackend.make_cubin = _make_cubin


def answer(kernel: KernelText) -> Kernel:
    compiled = compile_text(kernel)
    facts = compiled.metadata
    if facts.global_scratch_size:
        raise ValueError("the kernel needs scratch memory of Triton's own")
    if (columns := facts.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        raise ValueError(f"it needs {columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
    code = compiled.asm["ptx"].encode() + b"\0" if kernel.ptx else compiled.asm["cubin"]
    waits = "griddepcontrol.wait" in compiled.asm["ptx"]
    return Kernel(facts.name, code, 32 * facts.num_warps, facts.shared, waits)


def compile_text(kernel: KernelText) -> Any:
    """Triton reads a function's source from its file, so the text is made to look like one."""
    path = "<tensorkiln kernel>"
    linecache.cache[path] = (len(kernel.text), None, kernel.text.splitlines(keepends=True), path)
    names = {**vars(device), "__name__": device.__name__}
    if kernel.arch < 72:
        names["saturate"] = device.saturate_singly
    exec(compile(kernel.text, path, "exec"), names)
    function = triton.jit(names[kernel.name])
    aligned = {
        (slot,): [["tt.divisibility", 16]] for slot, kind in enumerate(kernel.signature) if "*" in kind
    }
    source = ASTSource(function, dict(zip(function.arg_names, kernel.signature, strict=True)), {}, aligned)
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages, "enable_fp_fusion": True}
    if kernel.ptx:
        options["ptx_version"] = _PTX_OF_CUDA_12_0
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder, triton.knobs.nvidia.scope():
        if kernel.cuda_version < 13:  # Triton has a second ptxas for the newest GPUs, which may be CUDA 13's
            triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        triton.knobs.cache.dir = folder
        return triton.compile(source, target=GPUTarget("cuda", kernel.arch, 32), options=options)
