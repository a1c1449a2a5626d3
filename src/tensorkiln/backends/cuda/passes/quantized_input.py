"""A second form of the step that reads an image, for `predict`, whose own kernel can quantize the pixels.

It is legal where one elementwise step reads the input, and uses each value only by way of one rounding.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.scalar import Scalar, load, rewrite
from tensorkiln.backends.cuda.ir.steps import Map, Program, Step
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.passes.epilogue_folding import ROUNDER
from tensorkiln.engine.cuda_plan import InputLevels
from tensorkiln.engine.dtypes import DType


class QuantizedReader(NamedTuple):
    """`step` does the work of `replaced`, from `source`, which holds the input as `levels` rounds it."""

    replaced: Step
    step: Step
    source: Stored
    levels: InputLevels


def find_quantized_reader(program: Program) -> QuantizedReader | None:
    """After `fold_epilogues`, so that the rounding is the very one that the kernel would make."""
    if len(program.inputs) != 1 or (given := program.inputs[0]).dtype != DType.FLOAT32:
        return None
    sizes = [*program.conditions, *(size for output in program.outputs for size in output.shape)]
    readers = [step for step in program.steps if given in step.reads()]
    if is_counted(*sizes) or len(readers) != 1 or not isinstance(reader := readers[0], Map):
        return None
    source, found = dataclasses.replace(given, dtype=DType.INT8), set()

    def rule(old: Scalar, new: Scalar) -> Scalar:
        if new.op != "saturate":
            return new
        value, levels = _rounded(new.args[0])
        if value.op != "load" or value.stored is not given or not levels.is_sane:
            return new
        found.add(levels)
        return load(source, value.index)

    stores = [dataclasses.replace(store, value=rewrite(store.value, {}, rule)) for store in reader.stores]
    step = dataclasses.replace(reader, stores=stores)
    if given in step.reads() or len(found) != 1:
        return None
    return QuantizedReader(reader, step, source, found.pop())


def _rounded(level: Scalar) -> tuple[Scalar, InputLevels]:
    """What is rounded, and how."""
    after = 0
    if level.op == "sub" and level.args[1].number == ROUNDER - 1 and _addend(level.args[0]) == ROUNDER:
        level, after = level.args[0].args[0], 1
    factor, shift = 1.0, 0.0
    if level.op == "fma" and None not in (level.args[1].number, level.args[2].number):
        level, factor, shift = level.args[0], level.args[1].number, level.args[2].number
    elif (addend := _addend(level)) is not None:
        level, shift = level.args[0], addend
    if level.op != "rint" or factor != 1 or not shift.is_integer():
        return level, InputLevels(factor, shift, after)
    ratio = level.args[0]
    if ratio.op == "div" and ratio.args[1].number is not None:
        ratio, factor = ratio.args[0], ratio.args[1].number
    return ratio, InputLevels(factor, 0.0, after + int(shift), divides=True)


def _addend(value: Scalar) -> float | None:
    return value.args[1].number if value.op == "add" else None
