"""A head as an engine keeps it: the name of a row of the table, its settings, and the classes' names."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.engine.codec import plain
from tensorkiln.engine.errors import OptionError, did_you_mean
from tensorkiln.engine.weights import Array
from tensorkiln.vision.heads import custom
from tensorkiln.vision.heads.layout import Layout, Signature, describe
from tensorkiln.vision.heads.table import ALIASES, HEADS
from tensorkiln.vision.labels import read_names
from tensorkiln.vision.resize import Placement, Size
from tensorkiln.vision.results import Result

CUSTOM = "custom"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_list(value: Any, is_item: Callable[[Any], bool], *lengths: int) -> bool:
    return isinstance(value, list) and all(map(is_item, value)) and (not lengths or len(value) in lengths)


_FRACTION = ("a number from 0 to 1", lambda x: _is_number(x) and 0 <= x <= 1)
_COUNT = ("a whole number from 1 up", _is_count)
_FLAG = ("True or False", lambda x: isinstance(x, int) and x in (0, 1))
_SETTINGS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("score", "iou"), _FRACTION),
    **dict.fromkeys(("max_boxes", "top"), _COUNT),
    **dict.fromkeys(("multi_label", "agnostic", "clip", "background", "y_first", "tile"), _FLAG),
    "keypoints": (
        "the number of points, and 2 or 3 values for each, as [17,3]",
        lambda x: _is_list(x, _is_count, 0, 2) and x[1:] in ([], [2], [3]),
    ),
    "range": (
        "the values of black and of white, as [0,255]",
        lambda x: _is_list(x, _is_number, 0, 2) and len(set(x)) == len(x),
    ),
    "strides": ("whole numbers, as [8,16]", lambda x: _is_list(x, _is_count) and bool(x)),
    "sizes": (
        "a list for each stride, as [[10,16],[32]]",
        lambda x: _is_list(x, lambda sides: _is_list(sides, _is_number)),
    ),
    "variances": ("two numbers, as [0.1,0.2]", lambda x: _is_list(x, _is_number, 2)),
}


@dataclass(frozen=True)
class Head:
    """How outputs become results. All but `function`, which is a user's own head, is saved with an engine."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # those that differ from the table's
    names: Mapping[int, str] = field(default_factory=dict)
    function: custom.Function | None = None

    def __post_init__(self) -> None:
        if self.name != CUSTOM and self.name not in HEADS:
            near = did_you_mean(self.name, [*HEADS, *ALIASES])
            hint = f"{near} " * near.startswith("Did") + f"The heads are {', '.join(HEADS)}."
            raise OptionError(f"There is no head {self.name!r}.", hint)
        object.__setattr__(self, "settings", plain(self.settings))
        known = self.layout.defaults
        for key, value in self.settings.items():
            if key not in known:
                hint = did_you_mean(key, known) if known else "It has no settings."
                raise OptionError(f"The head {self.name} has no setting {key!r}.", hint)
            wanted, is_valid = _SETTINGS[key]
            if not is_valid(value):
                raise OptionError(f"{key} is {value!r}.", hint=f"Give {wanted}.")

    @classmethod
    def of(cls, value: object) -> Head:
        """From a name, text such as "yolov8:iou=0.5", a function, or a mapping as `to_dict` gives it."""
        if isinstance(value, Head):
            return value
        if callable(value):
            return cls(CUSTOM, function=value)
        if isinstance(value, str):
            return cls(*_parse(value))
        if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
            raise OptionError(
                f"head is {value!r:.200}.",
                hint='Give a name such as "yolov8", a dict with "name" and settings, or a function.',
            )
        if isinstance(value.get("names"), str):  # an engine's file must not be able to name another
            raise OptionError("A head's names are text.", hint="Give a list, or name a file with `labels`.")
        settings = {key: item for key, item in value.items() if key not in ("name", "names")}
        return cls.of(value["name"]).with_settings(**settings).with_names(value.get("names"))

    def to_dict(self) -> dict[str, Any]:
        names = {"names": plain(self.names)} if self.names else {}
        return {"name": self.name, **self.settings, **names}

    def with_settings(self, /, **settings: Any) -> Head:
        """A setting that is None stays as it was."""
        given = {key: value for key, value in settings.items() if value is not None}
        return dataclasses.replace(self, settings={**self.settings, **given}) if given else self

    def over(self, other: Head | None) -> Head:
        """This head, with the names of `other` if it has none, and its settings if it is the same head."""
        if other is None:
            return self
        settings = {**other.settings, **self.settings} if other.name == self.name else self.settings
        return dataclasses.replace(self, settings=settings, names=self.names or other.names)

    def with_names(self, names: object) -> Head:
        """`names` is a list from class 0, a mapping from class numbers, or a file. None changes nothing."""
        if names is None:
            return self
        return dataclasses.replace(self, names=read_names(names, self.layout.category_ids))

    @property
    def layout(self) -> Layout:
        return custom.layout(self.function) if self.name == CUSTOM else HEADS[self.name]

    @property
    def task(self) -> str:
        """ "classification", "detection", "segmentation", "image-to-image", or "custom"."""
        return self.layout.task

    @property
    def all_settings(self) -> dict[str, Any]:
        return {**self.layout.defaults, **self.settings}

    def setting(self, key: str) -> Any:
        return self.settings.get(key, self.layout.defaults.get(key))

    def require_fit(self, model: Signature) -> None:
        if not self.layout.fits(model):
            raise OptionError(
                f"The head {self.name} reads {self.layout.outputs}, and the model gives {model}.",
                hint=choices_hint(model),
            )

    def decode(
        self, outputs: Mapping[str, Array], images: Sequence[Placement | Size], batch: int | None = None
    ) -> list[Result]:
        """A result for each of the first `len(images)` images of a batch, whose size may be given to check.

        Each is given by where it lay in the input, or by the input's (width, height), for results in the
        input's own pixels.
        """
        whole, layout, settings, results = self.check(outputs, batch), self.layout, self.all_settings, []
        arrays = {name: _widened(array) for name, array in outputs.items()}
        for index, image in enumerate(images):
            placement = image if isinstance(image, Placement) else Placement.stretch(image, image)
            own = arrays if whole else {name: array[index : index + 1] for name, array in arrays.items()}
            with self._reading(own):
                result = layout.decode(own, placement, settings)
            results.append(dataclasses.replace(result, size=placement.source, names=self.names))
        return results

    def check(self, outputs: Mapping[str, Any], batch: int | None) -> bool:
        """Requires outputs that it can read. Says whether they are all one image's."""
        model = Signature((), describe(outputs))
        self.require_fit(model)
        whole = batch == 1 or not self.layout.batched
        if batch and not whole and any(shape[:1] != (batch,) for shape in model.shapes):
            hint = "Use a batch of 1."
            raise OptionError(f"The outputs {model} do not have a row for each of {batch} images.", hint)
        return whole

    def locate(self, outputs: Mapping[str, Array], size: Size) -> Any:
        """What `Layout.locate` gives for one image's outputs."""
        assert self.layout.locate is not None
        with self._reading(outputs):
            return self.layout.locate(outputs, size, self.all_settings)

    @contextlib.contextmanager
    def _reading(self, outputs: Mapping[str, Array]) -> Iterator[None]:
        """Shapes that fit a layout may still be at odds with its settings, or with each other."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (ValueError, IndexError, TypeError) as error:
            if self.function is not None:
                raise
            raise OptionError(
                f"The head {self} cannot read the outputs {Signature((), describe(outputs))}: {error}.",
                hint=f"It reads {self.layout.outputs}. Check its settings, or choose another head.",
            ) from error

    def __str__(self) -> str:
        settings = ",".join(f"{key}={value}".replace(" ", "") for key, value in self.settings.items())
        return f"{self.name}:{settings}" if settings else self.name


def tell_head(model: Signature) -> Head | None:
    """The model's head, with the names in its metadata, or None unless exactly one is certain."""
    if model.layout is None or not model.outputs:
        return None
    told = {name: layout.tell(model) for name, layout in HEADS.items() if layout.fits(model)}
    certain = [Head(name, settings, model.names) for name, settings in told.items() if settings is not None]
    return certain[0] if len(certain) == 1 else None


def head_for_task(model: Signature, task: str | None) -> Head | None:
    """The head of a task that has only one, if it fits the model."""
    names = [name for name, layout in HEADS.items() if layout.task == task]
    if model.layout is None or len(names) != 1 or not HEADS[names[0]].fits(model):
        return None
    return Head(names[0], HEADS[names[0]].tell(model) or {}, model.names)


def choices_hint(model: Signature) -> str:
    fitting = [name for name, layout in HEADS.items() if layout.fits(model)]
    shortlist = f"Such outputs fit {', '.join(fitting)}. " if fitting else ""
    return (
        f"{shortlist}Name a head with --head (`head=`), or in Python pass a function. "
        f"The heads are {', '.join(HEADS)}."
    )


def _widened(array: Array) -> Array:
    narrow = isinstance(array, np.ndarray) and array.dtype.name in ("float16", "bfloat16")
    return array.astype(np.float32) if narrow else array


def _parse(text: str) -> tuple[str, dict[str, Any]]:
    """NAME, or NAME:KEY=VALUE,KEY=VALUE with Python's literals as values."""
    name, _, rest = (part.strip() for part in text.partition(":"))
    known = {re.sub(r"[-_ ]", "", each): each for each in (*HEADS, *ALIASES)}
    name = known.get(re.sub(r"[-_ ]", "", name.lower()), name)
    name, settings = _parse(ALIASES[name]) if name in ALIASES else (name, {})
    try:
        literals = re.sub(r"(?i)\b(true|false)\b", lambda word: word[0].title(), rest)
        call = ast.parse(f"settings({literals})", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError("a value has no key")
        return name, settings | {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        hint = "Write a head's settings after its name, as in yolov8:iou=0.5,keypoints=[17,3]."
        raise OptionError(f"head is {text!r:.200}.", hint) from error
