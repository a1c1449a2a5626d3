"""Joins a graph's many small outputs into a few, since on a GPU each costs more than its kernel does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.query import name, static_shape

_SMALL = 4096  # values
_JOINED = 32  # in one output. A longer concatenation takes more time to lower than it saves


@dataclass(frozen=True)
class Bundle:
    """`places` gives the joined output, the slice of it and the shape of each that `model` lacks."""

    model: ir.Model
    places: dict[str, tuple[str, slice, tuple[int, ...]]]

    @classmethod
    def of(cls, model: ir.Model) -> Bundle:
        """Leaves `model` unchanged."""
        if sum(map(_is_small, model.graph.outputs)) < _JOINED:
            return cls(model, {})
        graph = (model := model.clone()).graph
        small, places = list(dict.fromkeys(filter(_is_small, graph.outputs))), {}
        outputs = [value for value in graph.outputs if not _is_small(value)]
        for first in range(0, len(small), _JOINED):
            b, members = Builder.after(graph[-1], "tensorkiln/bundle"), small[first : first + _JOINED]
            outputs.append(joined := b("Concat", *(b("Reshape", value, [-1]) for value in members), axis=0))
            end = 0
            for value in members:
                shape = tuple(static_shape(value) or ())
                places[name(value)] = joined, slice(end, end := end + math.prod(shape)), shape
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        tidy(model)
        return cls(model, {key: (name(own), at, shape) for key, (own, at, shape) in places.items()})

    def unpack(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """The results of the graph that was given, beside the joined ones."""
        parts = {key: results[joined][at].reshape(shape) for key, (joined, at, shape) in self.places.items()}
        return {**results, **parts}


def _is_small(value: ir.Value) -> bool:
    shape = static_shape(value)
    return value.dtype == ir.DataType.FLOAT and shape is not None and 0 < math.prod(shape) <= _SMALL
