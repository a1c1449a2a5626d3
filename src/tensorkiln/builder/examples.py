"""What a PyTorch module is traced with when the user gives calibration data and no example."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import sys
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_ROWS = 2  # PyTorch takes a size of 1 for a constant


def example_from_calibration(model: object, calibration: Any) -> tuple[Any, Any]:
    """The first samples, or None; and the calibration data, whole although some of it was read."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module) or calibration is None:
        return None, calibration
    parameters = inspect.signature(model.forward).parameters
    required = [p for p in parameters.values() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    count, first = max(len(required), 1), calibration
    if isinstance(calibration, str | os.PathLike):
        first = _stored(Path(calibration))
    elif isinstance(calibration, Iterable) and not _is_batch(calibration, count):
        batches = iter(calibration)
        seen = list(itertools.islice(batches, 1))
        first = seen[0] if seen else None
        if isinstance(calibration, Iterator):
            calibration = itertools.chain(seen, batches)
    if isinstance(first, Mapping):
        arrays = {name: item[:_ROWS] for name, item in first.items() if _is_array(item)}
        named = {name: array for name, array in arrays.items() if name in parameters}
        return named or tuple(arrays.values())[:count] or None, calibration
    parts = first[:count] if isinstance(first, tuple | list) else [first]  # labels may follow the inputs
    return tuple(part[:_ROWS] for part in parts) if all(map(_is_array, parts)) else None, calibration


def _is_array(value: object) -> bool:
    return bool(getattr(value, "shape", ()))


def _is_batch(data: object, inputs: int) -> bool:
    one_for_each = isinstance(data, tuple | list) and len(data) == inputs > 1 and all(map(_is_array, data))
    return one_for_each or isinstance(data, Mapping) or _is_array(data)


def _stored(path: Path) -> Any:
    """None for pictures, which have no size of their own, and for a file that calibration will refuse."""
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        loaded = np.load(path, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return np.array(loaded[:_ROWS]) if loaded.ndim else None
        with loaded:
            return dict(loaded)
    return None
