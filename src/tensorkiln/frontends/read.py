"""Tells the format, runs its reader, and applies the options that all formats share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx

from tensorkiln.engine.schema import ShapeRange
from tensorkiln.frontends import boundary, onnx_file
from tensorkiln.frontends.locate import Origin
from tensorkiln.frontends.source import SourceModel


def read_model(
    source: object,
    *,
    weights: str | os.PathLike[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeRange] | None = None,
    example_inputs: object = None,
    random_weights: bool = False,
) -> SourceModel:
    model = (
        onnx_file.read_message(source)
        if isinstance(source, onnx.ModelProto)
        else onnx_file.read_file(Origin(source))
    )
    boundary.cut(model, inputs or (), outputs or ())
    boundary.set_shapes(model, shapes or {})
    boundary.require_typed_inputs(model)
    return SourceModel(model, "onnx")
