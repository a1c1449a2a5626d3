"""Warns when the first inputs of an engine are unlike its calibration data.

INT8 clips what lies outside the calibrated range, and rounds to nothing what fills a sliver of it. Either
gives wrong outputs with no error, and the usual cause is preprocessing that differs from the calibration's.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda import DeviceArray

_CALLS = 4
_BLANK_CALLS = 28  # more, for a program that warms up on zeros
_SAMPLED = 1 << 16  # values
_MARGIN = 0.25  # of the calibrated range, on each side
_FP16_MARGIN = 4.0  # FP16 clips nothing, so only another scale is worth a warning
_CLIPPED_SHARE = 0.02
_SLIVER = 0.01  # of the calibrated range: under three of INT8's steps
_FEW = 16  # so few values may lie close together by chance

_paused: ContextVar[bool] = ContextVar("paused", default=False)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For runs on inputs that we made up. They cause no warning, and do not count as first calls."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


class RangeCheck:
    """`pending` is false once there is nothing more to look at, so later calls pay for one attribute."""

    def __init__(self, report: Mapping[str, Any]) -> None:
        self._ranges: dict[str, tuple[float, float]] = {}
        with contextlib.suppress(KeyError, AttributeError, TypeError, ValueError, OverflowError):
            found = report["calibration"]["inputs"].items()  # an engine need not have been calibrated
            self._ranges = {name: (float(low), float(high)) for name, (low, high) in found}
        self._margin = _MARGIN
        if report.get("precision") in ("fp16", "bf16"):
            self._margin = _FP16_MARGIN
            self._ranges = {name: span for name, span in self._ranges.items() if span[0] < span[1]}
        self.pending = bool(self._ranges)
        self._calls = self._blank_calls = 0
        self._unsaid = iter([True])  # of several threads, one takes it

    def look(self, feeds: Mapping[str, Any], stream: Any, device: str) -> None:
        """Waits for GPU tensors, unless their stream is being captured."""
        if _paused.get():
            return
        on_gpu = [value for value in feeds.values() if isinstance(value, DeviceArray)]
        if any(array.device != device or array.in_capture(stream) for array in on_gpu):
            return
        blank = True
        for name, (low, high) in self._ranges.items():
            value = feeds.get(name)
            if not isinstance(value, np.ndarray | DeviceArray) or not value.size:
                continue
            if value.dtype.kind != "f" and value.dtype != np.uint8:
                continue  # indices and masks are not quantized
            array = value.numpy(stream) if isinstance(value, DeviceArray) else value
            least, most = float(array.min()), float(array.max())
            blank &= least == most
            if most == high == 0:
                continue  # an additive mask, in which any large negative number does the same
            if problem := _problem(array, least, most, low, high, self._margin * (high - low)):
                self.pending = False
                if next(self._unsaid, False):
                    warnings.warn(
                        f"Input {name!r} {problem}. The outputs may be wrong: check the preprocessing.",
                        KilnWarning,
                        stacklevel=3,
                    )
                return
        if blank and self._blank_calls < _BLANK_CALLS:
            self._blank_calls += 1
        else:
            self._calls += 1
        if self._calls >= _CALLS:
            self.pending = False


def _problem(array: Array, least: float, most: float, low: float, high: float, margin: float) -> str | None:
    if not (math.isfinite(least) and math.isfinite(most)):
        return "holds NaN" if math.isnan(most) else "holds an infinity"
    ranges = f"runs from {least:.4g} to {most:.4g}, but was calibrated from {low:.4g} to {high:.4g}"
    sample = array.reshape(-1)[:: array.size // _SAMPLED | 1].astype(np.float64)
    if (share := np.mean((sample < low - margin) | (sample > high + margin))) > _CLIPPED_SHARE:
        return f"{ranges}: {share:.0%} of it is far outside"
    extent = most - least if array.size >= _FEW else max(most, 0) - min(least, 0)
    if least < most and extent < _SLIVER * (high - low):
        return f"{ranges}: it fills under {_SLIVER:.0%} of that range"
    return None
