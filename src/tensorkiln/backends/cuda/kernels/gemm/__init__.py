"""GEMM kernels: in Triton for every GPU, and in CUDA C++ for the tensor cores' full speed.

Each `.cuh` header holds a main loop. A generated `struct Problem` gives it the operands and the epilogue.
"""

import functools
import importlib.resources


@functools.cache
def headers() -> dict[str, bytes]:
    files = sorted(importlib.resources.files(__name__).iterdir(), key=lambda file: file.name)
    return {file.name: file.read_bytes() for file in files if file.name.endswith(".cuh")}
