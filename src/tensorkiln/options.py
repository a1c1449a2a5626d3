"""The options of a build, as the one object that every stage is given. All are checked at once."""

from __future__ import annotations

import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tensorkiln.engine.dtypes import PRECISIONS
from tensorkiln.engine.errors import OptionError, did_you_mean, require_bool
from tensorkiln.engine.memory import parse_bytes
from tensorkiln.engine.progress import Progress, silent
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.runtime.engine import Engine
from tensorkiln.vision.heads import Head

METHODS = ("auto", "minmax", "entropy", "percentile", "mse")
TASKS = (
    "classification",
    "detection",
    "segmentation",
    "image-to-image",
    "embedding",
    "sequence",
    "regression",
)

Range: TypeAlias = tuple[float, float]

_CHECKS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("max_drop", "Give a number from 0 up, such as 0.01.", lambda x: _is_finite(x) and x >= 0),
    (
        "tune_seconds",
        "Give a number of seconds, from 0 up.",
        lambda x: _is_number(x) and x >= 0,
    ),
    ("workers", "Pass a tensorkiln.RayWorkers.", lambda x: hasattr(x, "_pool")),
    ("weights", "Give the path of a file.", lambda x: isinstance(x, str | os.PathLike)),
    ("cache", "Give the path of a file.", lambda x: isinstance(x, str | os.PathLike | bytes)),
    ("dump", "Give the path of a folder.", lambda x: isinstance(x, str | os.PathLike)),
    ("cuda_version", "Give 12 or 13.", lambda x: type(x) is int and x in (12, 13)),
    ("metric", "Pass a function.", callable),
    ("progress", "Pass a function.", callable),
)
_SHAPE_HINT = "Give a shape such as 1x3x224x224 or (1, 3, 224, 224), or three of them: MIN:OPT:MAX."
_LARGEST_SIZE = 2**31 - 1


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many calls run at once."""

    def map(self, function: Callable[..., Any], items: Iterable[Any], /) -> Iterator[Any]:
        """`function(item, threads=...)` for each item, in order. It reads only a few items ahead."""


class Workers(Protocol):
    """Other processes that share the calibration samples."""

    def _pool(self) -> AbstractContextManager[Pool]: ...


@dataclass(frozen=True)
class BuildOptions:
    """The keywords of `tensorkiln.build`, which documents them. Each may have any form that it takes."""

    weights: str | os.PathLike[str] | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, ShapeRange] = field(default_factory=dict)
    example_inputs: Any = None
    random_weights: bool = False
    precision: str | None = None
    calibration: Any = None
    preprocess: Any = None  # once the model has been read, a `Preprocess` or None
    head: Any = None  # likewise, a `Head` or None
    labels: Any = None
    tokenizer: bytes | None = None  # the model's own, once it has been read
    method: str = "auto"
    cache: str | os.PathLike[str] | bytes | None = None
    ranges: Mapping[str, Range] = field(default_factory=dict)
    workers: Workers | None = None
    task: str | None = None
    metric: Callable[[Engine], float] | None = None
    truth: Any = None
    max_drop: float | None = None
    keep_float: Sequence[str] = ()
    force_precision: bool = False
    device: str = "auto"
    targets: Sequence[str] = ()
    cuda_version: int | None = None
    workspace: int | None = None
    strict: bool = False
    tune: bool = True
    tune_seconds: float | None = None
    check: bool = True
    dump: str | os.PathLike[str] | None = None
    save_to: str | os.PathLike[str] | None = None
    progress: Progress = silent

    def __post_init__(self) -> None:
        vars(self).update(
            inputs=_parse_names(self.inputs, "inputs"),
            outputs=_parse_names(self.outputs, "outputs"),
            shapes=parse_shapes(self.shapes),
            precision=_choice("precision", self.precision, list(PRECISIONS)),
            head=None if self.head is None else Head.of(self.head),
            method=_choice("method", self.method, METHODS) or "auto",
            ranges=_parse_ranges(self.ranges),
            task=_choice("task", self.task, TASKS),
            keep_float=tuple(sorted(_parse_names(self.keep_float or (), "keep_float") or ())),
            targets=parse_targets(self.targets),
            workspace=None if self.workspace is None else parse_bytes(self.workspace, "workspace"),
            progress=self.progress or silent,
        )
        for name in ("random_weights", "force_precision", "strict", "tune", "check"):
            vars(self)[name] = require_bool(name, getattr(self, name))
        for name, hint, is_valid in _CHECKS:
            if (value := getattr(self, name)) is not None and not is_valid(value):
                raise OptionError(f"{name} is {value!r}.", hint)


def _one_or_many(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _parse_names(given: object, option: str) -> tuple[str, ...] | None:
    """One name, or any collection of them."""
    if given is None:
        return None
    names = _one_or_many(given)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(f"{option} is {given!r}.", hint="Give a name, or a list of names.")
    return tuple(dict.fromkeys(map(str, names)))


def parse_targets(given: object) -> tuple[str, ...]:
    """Takes "sm_86", and the other spellings of a compute capability: "sm86", "8.6", 86."""
    items = () if given is None else _one_or_many(given)
    texts = (text for item in items for text in re.split(r"[\s,;]+", str(item).lower()) if text)
    return tuple(
        dict.fromkeys(re.sub(r"^(?:sm_?|compute_)?(\d+)\.?(\d)a?$", r"sm_\1\2", text) for text in texts)
    )


def parse_shapes(given: object) -> dict[str, ShapeRange]:
    if given is not None and not isinstance(given, Mapping):
        raise OptionError(
            f"shapes is {given!r}.", hint="Map each input's name to a shape, or to (min, opt, max)."
        )
    return {str(name): parse_range(str(name), shape) for name, shape in (given or {}).items()}


def parse_range(name: str, given: Any) -> ShapeRange:
    if isinstance(given, ShapeRange):
        given = (given.min, given.opt, given.max)
    try:
        if isinstance(given, str):
            parts: list[Any] = given.split(":")
        else:
            parts = list(given) if any(isinstance(item, Iterable) for item in given) else [given]
        shapes = [_shape(part) for part in parts]
    except (TypeError, ValueError):
        shapes = []
    if len(shapes) not in (1, 3):
        raise OptionError(f"The shape of {name!r} is {given!r}.", _SHAPE_HINT)
    low, usual, high = shapes * 3 if len(shapes) == 1 else shapes
    if not all(0 <= size <= _LARGEST_SIZE for shape in shapes for size in shape):
        raise OptionError(
            f"The shape of {name!r} is {given!r}, but a size must be from 1 to {_LARGEST_SIZE}, "
            "or 0 for an empty axis.",
            hint="For a dynamic dimension, give three shapes: MIN:OPT:MAX.",
        )
    same_rank = len(low) == len(usual) == len(high)
    if not same_rank or not all(a <= b <= c for a, b, c in zip(low, usual, high, strict=True)):
        raise OptionError(
            f"The range of {name!r} has min {low}, opt {usual} and max {high}.",
            hint="The three need one rank, and min <= opt <= max in every dimension.",
        )
    return ShapeRange(low, usual, high)


def _shape(given: Any) -> tuple[int, ...]:
    if isinstance(given, str):
        return tuple(map(int, re.split(r"\s*[xX×*,]\s*|\s+", given.strip("()[] ,"))))
    return tuple(int(operator.index(size)) for size in given)


def _choice(name: str, value: object, choices: Sequence[str]) -> str | None:
    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    if value is None:
        return None
    for choice in choices:
        if letters(choice) == letters(str(value)):
            return choice
    raise OptionError(f"There is no {name} {value!r}.", hint=did_you_mean(str(value), choices))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return _is_number(value) and math.isfinite(value)


def _parse_ranges(given: object) -> dict[str, Range]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise OptionError(f"ranges is {given!r:.200}.", hint="Map each tensor's name to (low, high).")
    return {name: _range(name, pair) for name, pair in given.items()}


def _range(name: str, given: object) -> Range:
    pair = tuple(given) if isinstance(given, Iterable) else ()
    if len(pair) != 2 or not all(map(_is_finite, pair)) or pair[0] > pair[1]:
        raise OptionError(
            f"The range of {name!r} is {given!r}.", hint="Give two finite numbers, the lower first."
        )
    return float(pair[0]), float(pair[1])
