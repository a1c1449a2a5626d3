"""The GPU back end: generates Triton kernels for a graph, and compiles them ahead of time."""

import importlib.util

from tensorkiln.backends.cuda.pipeline import compile_plan
from tensorkiln.backends.cuda.targets import TARGETS

__all__ = ["TARGETS", "compile_plan", "compiler_installed"]


def compiler_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
