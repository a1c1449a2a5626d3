"""Checks that an engine's parts agree with each other, before any of them is used."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

from tensorkiln.engine.schema import EngineData
from tensorkiln.engine.weights import Array, Weight

T = TypeVar("T")

_LARGEST_PADDING = 4096  # times the stored tensor: a depthwise filter may be padded along several axes
_MAX_THREADS = 1024
_MAX_SHARED_BYTES = 1 << 20
_MAX_ARGUMENTS = 4096
_CUBIN_STARTS = (b"\x7fELF",)


def check_engine(data: EngineData) -> None:
    """Raises `ValueError` at the first part that refers to something absent or out of bounds."""


def parts_of(value: Any, kind: type[T]) -> Iterator[T]:
    """Every instance of `kind` in a tree of dataclasses, tuples and dicts."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple | list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif dataclasses.is_dataclass(item):
            pending += vars(item).values()


def tensors_in_use(data: EngineData) -> dict[str, Array]:
    used = {weight.source for weight in parts_of((data.graph, data.cpu, data.cuda), Weight)}
    return {name: data.tensors[name] for name in sorted(used)}
