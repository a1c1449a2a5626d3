"""What trtexec and tao-converter share: building through the TensorRT interface, in a child process."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

from tensorkiln.compat.tensorrt.calibrators import IInt8EntropyCalibrator2
from tensorkiln.compat.tensorrt.callbacks import IProgressMonitor
from tensorkiln.compat.tensorrt.logger import ILogger, Severity
from tensorkiln.compat.tensorrt.network import Network
from tensorkiln.engine.errors import BuildError, OptionError, did_you_mean
from tensorkiln.engine.progress import KilnWarning, Progress

T = TypeVar("T")


class Relay(ILogger, IProgressMonitor):
    """Turns the interface's log and phases back into a supervised job's errors, warnings and progress."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._errors: list[str] = []
        self._warnings: list[str] = []

    def log(self, severity: Any, msg: str) -> None:
        if severity <= Severity.WARNING:
            (self._warnings if severity is Severity.WARNING else self._errors).append(msg)

    def step_complete(self, phase_name: str, step: int) -> bool:
        self._progress(phase_name, step, None)
        return True

    def require(self, result: T | None) -> T:
        """`result`, unless it is the interface's way to say that a call failed."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), KilnWarning, stacklevel=2)
        if result is None or result is False:
            raise BuildError(" ".join(self._errors))
        return result


class CacheCalibrator(IInt8EntropyCalibrator2):
    """Has a cache, and no data."""

    def __init__(self, cache: bytes) -> None:
        self._cache = cache

    def read_calibration_cache(self) -> bytes:
        return self._cache


def mark_outputs(network: Network, names: Sequence[str]) -> None:
    """Makes these tensors the network's only outputs."""
    tensors = {tensor.name: tensor for layer in network for tensor in layer._outputs}
    for name in names:
        if name not in tensors and f"{name}:0" not in tensors:
            raise OptionError(f"The model has no tensor {name!r}.", hint=did_you_mean(name, tensors))
    network._outputs = list(dict.fromkeys(tensors.get(name) or tensors[f"{name}:0"] for name in names))
