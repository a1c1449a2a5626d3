"""What a row of the table of heads is made of, and what it is shown of a model."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln.engine.errors import InputError
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.vision.preprocess import ImageLayout
from tensorkiln.vision.resize import Placement, Size
from tensorkiln.vision.results import Result

Shape: TypeAlias = tuple[int | None, ...]
"""None stands for a size that is not known until the model runs."""


@dataclass(frozen=True)
class Signature:
    """A model's inputs and outputs, and its exporter's metadata, such as an ONNX file's `metadata_props`.

    `endings` has, for each output, the operators that compute its values: one for each part of a
    concatenation, and none that only moves data. It is empty where the graph is not at hand.
    """

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    metadata: Mapping[str, str] = field(default_factory=dict)
    endings: Sequence[tuple[str, ...]] = ()

    def ending(self, output: int = 0) -> tuple[str, ...]:
        return self.endings[output] if self.endings else ()

    @property
    def shapes(self) -> list[Shape]:
        return [_shape(spec) for spec in self.outputs]

    @property
    def ranks(self) -> list[int]:
        return [len(shape) for shape in self.shapes]

    @property
    def layout(self) -> ImageLayout | None:
        """That of the first input, if it takes images."""
        try:
            return ImageLayout.of(self.inputs[0]) if self.inputs else None
        except InputError:
            return None

    @property
    def size(self) -> Size | None:
        """The input's width and height, if they are fixed."""
        if (layout := self.layout) is None:
            return None
        height, width = _shape(self.inputs[0])[layout.height_axis :][:2]
        return (width, height) if width and height else None

    def stated(self, key: str) -> Any:
        """An entry of the metadata. Ultralytics writes Python's literals, and plain words."""
        text = self.metadata.get(key)
        try:
            return None if text is None else ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text

    @property
    def names(self) -> dict[int, str]:
        stated = self.stated("names")
        names = dict(enumerate(stated)) if isinstance(stated, list) else stated
        if not isinstance(names, dict) or not all(isinstance(key, int) for key in names):
            return {}
        return {key: str(name) for key, name in names.items()}

    def __str__(self) -> str:
        return ", ".join(f"{spec.name!r} [{', '.join(map(str, spec.shape or ()))}]" for spec in self.outputs)


def describe(arrays: Mapping[str, Array]) -> list[TensorSpec]:
    return [
        TensorSpec(name, array.dtype.name, array.shape)
        if hasattr(array, "dtype")
        else TensorSpec(name, "", None)
        for name, array in arrays.items()
    ]


def _shape(spec: TensorSpec) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in spec.shape or ())


Settings: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """One way in which models lay out their outputs.

    `fits` says whether outputs can be read in this way. `tell` gives the head's settings if it is certain
    that they should be, and None otherwise. `decode` reads the outputs for one image, which keep their batch
    axis. `defaults` has every setting.

    A head with `locate` can run on a GPU. It looks at no value of the outputs, and gives views of them: a
    detector's `Columns`, a classifier's scores, or planes of [channels, height, width].
    """

    task: str
    outputs: str  # in words, for error messages
    fits: Callable[[Signature], bool]
    decode: Callable[[Mapping[str, Array], Placement, Settings], Result]
    defaults: Settings
    tell: Callable[[Signature], Settings | None] = lambda model: None
    preprocess: Settings = field(default_factory=dict)  # how its makers prepare images
    category_ids: bool = False  # whether its labels are by custom a data set's ids, and not counted from 0
    batched: bool = True  # if not, the outputs are those of one image and have no batch axis
    locate: Callable[[Mapping[str, Array], Size, Settings], Any] | None = None
