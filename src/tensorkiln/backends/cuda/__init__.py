"""The GPU back end: generates kernels for a graph, and compiles them ahead of time."""

import importlib.util
from typing import TYPE_CHECKING, Any

from tensorkiln.backends.cuda.targets import TARGETS, find_target

if TYPE_CHECKING:
    from tensorkiln.backends.cuda.pipeline import compile_plan

__all__ = ["TARGETS", "compile_plan", "compiler_installed", "find_target"]


def compiler_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def __getattr__(name: str) -> Any:
    """The pipeline is imported late: compiling workers import this package, and need none of it."""
    if name != "compile_plan":
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.pipeline").compile_plan
