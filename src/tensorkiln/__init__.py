"""Builds FP32, FP16, BF16, INT8 and FP8 engines, and runs them on NVIDIA GPUs or the CPU.

The names in `__all__` are the public surface. Each is imported on first use, so that a program which only
runs an engine never loads the builder.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorkiln.engine.errors import (
    AccuracyError,
    BuildError,
    CalibrationError,
    DeviceError,
    EngineFileError,
    InputError,
    KilnError,
    MissingDependencyError,
    ModelError,
    OptionError,
    OutOfMemoryError,
    WriteError,
)
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.release import RELEASE

if TYPE_CHECKING:
    from tensorkiln.builder.loading import load
    from tensorkiln.builder.pipeline import build
    from tensorkiln.runtime.cuda import DeviceArray
    from tensorkiln.runtime.engine import Engine
    from tensorkiln.runtime.operators import register_operator
    from tensorkiln.serve.workers import RayWorkers
    from tensorkiln.vision.evaluation import evaluate
    from tensorkiln.vision.preprocess import Preprocess
    from tensorkiln.vision.results import Result

__version__ = RELEASE

__all__ = [
    "AccuracyError",
    "BuildError",
    "CalibrationError",
    "DeviceArray",
    "DeviceError",
    "Engine",
    "EngineFileError",
    "InputError",
    "KilnError",
    "KilnWarning",
    "MissingDependencyError",
    "ModelError",
    "OptionError",
    "OutOfMemoryError",
    "Preprocess",
    "RayWorkers",
    "Result",
    "WriteError",
    "__version__",
    "build",
    "evaluate",
    "load",
    "register_operator",
]

_HOMES = {
    "DeviceArray": "runtime.cuda",
    "Engine": "runtime.engine",
    "Preprocess": "vision.preprocess",
    "RayWorkers": "serve.workers",
    "Result": "vision.results",
    "build": "builder.pipeline",
    "evaluate": "vision.evaluation",
    "load": "builder.loading",
    "register_operator": "runtime.operators",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"tensorkiln.{name} needs the full package, and {error.name} is not installed.",
            hint="If this is the slim tensorkiln-runtime, uninstall it. Then run `pip install tensorkiln`.",
        ) from error
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
