"""What is judged of a model's results: which tensors, in which parts, and as what kind of thing."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.query import (
    ELEMENTWISE,
    MOVES,
    QDQ,
    SHAPE_READERS,
    WEIGHTED,
    ancestors,
    attribute,
    dims,
    is_float,
    name,
    op,
    variables,
    with_subgraphs,
)
from tensorkiln.vision.heads.columns import activated

Kind: TypeAlias = Literal["values", "boxes", "scores", "classes", "labels", "image", "directions"]

_CHOOSING = (
    "NonMaxSuppression",
    "TopK",
    "ArgMax",
    "ArgMin",
    "NonZero",
    "Compress",
    "Unique",
    "Loop",
    "Hardmax",
)
_SQUASHING = ("Sigmoid", "Softmax", "HardSigmoid")
_RECURRENT = {"LSTM", "GRU", "RNN"}
_JUMP = 16  # between the sizes of neighbouring entries that must be different things


@dataclass(frozen=True)
class Part:
    """Entries `start` to `stop` along `axis` of a tensor. For classes and labels, that is the class axis."""

    tensor: str
    kind: Kind
    axis: int = 0
    start: int | None = None
    stop: int | None = None
    chances: bool = False  # whether its values are probabilities
    activation: str = ""  # "sigmoid" or "softmax", which a detector's head applies to make them so

    @property
    def label(self) -> str:
        if self.start is None:
            return self.tensor
        return f"{self.tensor}[{':, ' * self.axis}{self.start}:{self.stop}]"

    def of(self, array: Array) -> Array:
        if self.activation:
            return activated(array, self.activation)
        return (
            array
            if self.start is None
            else array[(slice(None),) * self.axis + (slice(self.start, self.stop),)]
        )


def judged_tensors(graph: ir.Graph) -> list[str]:
    """The float outputs. For one that depends on a choice, as of boxes to keep, what is chosen from.

    After a choice, two good results need not line up row by row, so they cannot be subtracted.
    """
    computed: set[ir.Value] = set()  # from the result of a layer with weights
    chosen: set[ir.Value] = set()
    judged: dict[ir.Value, None] = {}
    for node in graph:
        inputs = [value for each in with_subgraphs(node) for value in variables(each) if value in computed]
        if op(node) in SHAPE_READERS and not chosen.intersection(inputs):
            continue
        if inputs or op(node) in WEIGHTED:
            computed.update(node.outputs)
        if chosen.intersection(inputs) or (inputs and op(node) in _CHOOSING):
            chosen.update(node.outputs)
            judged.update({value: None for value in inputs if is_float(value) and value not in chosen})
    plain = [value for value in graph.outputs if value.dtype and value.dtype.is_floating_point()]
    found = [value for value in plain if value not in chosen] + list(judged)
    return list(dict.fromkeys(map(name, found or graph.outputs)))


def guess_task(graph: ir.Graph, feeds: Mapping[str, Array], results: Mapping[str, Array]) -> str:
    operators = {op(node) for node in graph.all_nodes()}
    images = [array for array in feeds.values() if array.ndim >= 3]
    if "NonMaxSuppression" in operators:
        return "detection"
    first = next(iter(results.values()))
    is_picture = any(array.ndim == 4 for array in images)
    if len(results) == 1 and first.ndim == 2 and _has_unit_rows(first):
        return "embedding"
    if (
        len(results) == 1
        and first.ndim == 3
        and (_is_distribution(first) or (is_picture and operators & _RECURRENT))
    ):
        return "sequence"
    if len(results) == 1 and first.ndim > 1 and 1 < max(first.shape[1:]) == first.size // max(len(first), 1):
        return "classification" if images or operators & {"Softmax", "LogSoftmax", "ArgMax"} else "regression"
    if not images:
        return "regression"
    if first.ndim == 4:
        axis = _class_axis(first, images[0])
        pixels = first.size // max(first.shape[axis], 1)
        if pixels * 16 >= images[0].size // max(min(images[0].shape[1:]), 1):
            decides = operators & {"Softmax", "LogSoftmax", "ArgMax"}
            if first.shape[axis] in (1, 3) and not decides:
                return "image-to-image"
            return "segmentation" if decides or _has_regions(first, axis) else "regression"
    return "detection" if any(array.ndim > 2 for array in results.values()) else "regression"


def find_parts(
    graph: ir.Graph, task: str, feeds: Mapping[str, Array], results: Sequence[Mapping[str, Array]]
) -> list[Part]:
    values = {name(value): value for node in graph for value in node.outputs}
    parts = []
    for key, example in results[0].items():
        arrays = [result[key] for result in results if result[key].size]
        is_one_thing = task in ("embedding", "sequence")
        pieces = _pieces(values[key], arrays) if key in values and arrays and not is_one_thing else []
        for piece in pieces or [Part(key, "values")]:
            chances = (
                key in values and _is_squashed(values[key]) and _in_unit_range([piece.of(a) for a in arrays])
            )
            kind: Kind = "scores" if chances else "boxes" if task == "detection" else "values"
            axis, whole = piece.axis, piece.start is None
            if whole and task == "classification" and example.ndim > 1 and max(example.shape[1:]) > 1:
                kind, axis = "classes", 1 + int(np.argmax(example.shape[1:]))
            elif whole and task == "segmentation" and example.ndim > 2:
                kind, axis = "labels", _class_axis(example, next(iter(feeds.values())))
            elif whole and task == "sequence" and example.ndim > 1:
                kind, axis = "classes", example.ndim - 1
                parts.append(Part(key, "labels", axis, chances=chances))
            elif whole and task == "embedding" and example.ndim > 1:
                kind, axis = "directions", example.ndim - 1
            elif task == "image-to-image":
                kind = "image"
            parts.append(Part(key, kind, axis, piece.start, piece.stop, chances))
    return parts


def _has_unit_rows(array: Array) -> bool:
    """A confident classifier's probabilities have a length of 1 too, but none is negative."""
    return bool(array.min(initial=0) < 0 and np.allclose(np.linalg.norm(array, axis=-1), 1, atol=1e-3))


def _is_distribution(array: Array) -> bool:
    """Whether the last axis holds probabilities, or their logarithms."""
    chances = np.exp(array) if array.max(initial=0) <= 0 else array
    return bool(
        array.shape[-1] > 1 and chances.min(initial=0) >= 0 and np.allclose(chances.sum(-1), 1, atol=1e-3)
    )


def _class_axis(array: Array, image: Array) -> int:
    """The last axis if the input is channels-last and the result does not look otherwise."""
    channels_last = image.ndim > 2 and image.shape[-1] <= 4 < image.shape[1]
    return array.ndim - 1 if channels_last and array.shape[-1] <= array.shape[1] else 1


def _has_regions(array: Array, axis: int) -> bool:
    """Neighbouring pixels mostly share their best class. In a map of features, they do not."""
    return bool(array.size) and bool(
        (np.diff(array.argmax(axis)) != 0).sum() * array.shape[axis] < array.size / 20
    )


def _in_unit_range(arrays: Sequence[Array]) -> bool:
    return all(array.min(initial=0) >= 0 and array.max(initial=0) <= 1.0001 for array in arrays)


def _tail(value: ir.Value) -> list[ir.Node]:
    """The nodes that lead to the value from the last layers with weights, nearest first."""
    return ancestors([value], lambda node: variables(node) if op(node) in ELEMENTWISE | MOVES | QDQ else ())


def _is_squashed(value: ir.Value) -> bool:
    return any(op(node) in _SQUASHING for node in _tail(value))


def _pieces(value: ir.Value, arrays: Sequence[Array]) -> list[Part]:
    """Cuts where a Concat joined things of different kinds, or else where the size of the entries jumps."""
    shape = arrays[0].shape
    axes = [a for a in range(1, len(shape)) if all(array.shape[a] == shape[a] for array in arrays)]
    for node in _tail(value):
        if op(node) != "Concat":
            continue
        sizes = [(dims(one) or (None,) * 8)[attribute(node, "axis", 0)] for one in node.inputs]
        numbers = [size for size in sizes if isinstance(size, int)]
        fitting = [axis for axis in axes if shape[axis] == sum(numbers)]
        if len(numbers) == len(sizes) and fitting and len(numbers) <= 8:
            own = attribute(node, "axis", 0) % len(shape)
            axis, ends = own if own in fitting else fitting[-1], np.cumsum([0, *numbers]).tolist()
            pieces = [Part(name(value), "values", axis, a, b) for a, b in itertools.pairwise(ends) if b > a]
            if len({_in_unit_range([piece.of(array) for array in arrays]) for piece in pieces}) > 1:
                return pieces
            if len({_is_squashed(one) for one in variables(node)}) > 1 or shape[axis] <= 128:
                return pieces
    for axis in sorted(axes, key=shape.__getitem__):
        others = tuple(other for other in range(len(shape)) if other != axis)
        peaks = np.max([np.abs(array).max(others) for array in arrays], axis=0)
        large = peaks > 1.0001
        cuts = [0, *(np.flatnonzero(np.diff(large)) + 1).tolist(), len(peaks)]
        if 2 < len(cuts) <= 4 and peaks[large].min() > _JUMP:
            return [
                Part(name(value), "values", axis, start, stop) for start, stop in itertools.pairwise(cuts)
            ]
    return []
