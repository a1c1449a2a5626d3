"""Replaces calls of the model's own functions by their bodies."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from tensorkiln.engine.errors import ModelError
from tensorkiln.runtime.operators import find_operator


def inline_functions(model: ir.Model) -> None:
    """A function stays a node of its own when the user has registered an operator of its name."""
    for key in [key for key in model.functions if find_operator(key[0], key[1]) is not None]:
        del model.functions[key]
    if not model.functions:
        return
    try:
        InlinePass()(model)
    except (ValueError, AssertionError, IndexError, RuntimeError) as error:
        raise ModelError(
            f"The model's functions cannot be inlined: {error}", hint="Export the model again."
        ) from error
    model.functions.clear()
