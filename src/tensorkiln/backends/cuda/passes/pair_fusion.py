"""Pair fusion: a step that combines two columns of a GEMM's result moves into that GEMM's epilogue.

That covers rotary embeddings, and gates such as SwiGLU whose two halves come from one matrix. The GEMM
becomes a dual one of half the columns, so that a thread holds both. It is legal where the step reads each
element once, and nothing else reads any. Only Hopper's TMA kernel loads the left operand once for both.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cuda.ir.index import Var, expr, exprs, recombine
from tensorkiln.backends.cuda.ir.scalar import (
    cast,
    load,
    node,
    result,
    rewrite,
    unproved,
    walk,
)
from tensorkiln.backends.cuda.ir.steps import Gemm, Map, Program, Store
from tensorkiln.backends.cuda.ir.storage import Stored, constant, inside
from tensorkiln.backends.cuda.passes.fusion import with_first_reader
from tensorkiln.backends.cuda.passes.index_inversion import invert
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

_LEAST_DISTANCE = 16  # between the two columns, so that stores are whole vectors
_MOST_VALUES = 100


def fuse_pairs(program: Program, target: Target) -> None:
    if target.native != "hopper":
        return
    for step, reader, shared in with_first_reader(program, Gemm):
        if len(step.stores) == 1 and not shared and _join(step, reader):
            program.steps.remove(step)
            program.steps[program.steps.index(reader)] = step


def _join(step: Gemm, reader: Map) -> bool:
    store, stored = step.stores[0], step.stores[0].target
    links = [each for each in reader.loads() if each.stored is stored]
    if len(links) != 2 or not step.is_linear_layer:
        return False
    if reader.size * 2 != step.size or step.main.left.dtype == DType.FLOAT32:
        return False
    if any(each.needs_zeros for each in reader.writes()) or len(walk(*reader.values)) > _MOST_VALUES:
        return False
    links.sort(key=lambda link: stored.offset(link.index).usual)
    distance, (column,) = (stored.offset(links[1].index) - stored.offset(links[0].index)).number, step.columns
    if not distance or distance % _LEAST_DISTANCE or column.extent % (2 * distance) != 0:
        return False
    half = Var(column.name, column.extent // 2)
    first = expr(half) // distance * (2 * distance) + expr(half) % distance
    sides = [{column: first}, {column: first + distance}]
    elements = [tuple(at.substitute(side) for at in store.index) for side in sides]
    if (inverse := invert(reader.axes, links[0].index, elements[0])) is None or inverse.limits:
        return False
    found = recombine(stored.offset(links[1].index).substitute(inverse.places))
    if found != stored.offset(elements[1]) or unproved(inside(links[1].index, stored.shape)):
        return False

    second = {result(step.accumulator): node("side", step.accumulator)}
    values = rewrite(store.value, sides[0]), rewrite(store.value, sides[1], second.get)
    forwarded = {link: cast(value, link.dtype) for link, value in zip(links, values, strict=True)}
    step.stores = [
        Store(
            each.target,
            tuple(recombine(at.substitute(inverse.places)) for at in each.index),
            rewrite(each.value, inverse.places, forwarded.get),
            tuple(limit.substitute(inverse.places) for limit in each.limits),
        )
        for each in reader.stores
    ]
    halves = _halves(step.main.right.stored, distance)
    rights = (load(weights, exprs((half, *step.main.depth))) for weights in halves)
    step.main, step.side = (dataclasses.replace(step.main, right=right) for right in rights)
    step.axes, step.columns = tuple(half if axis == column else axis for axis in step.axes), (half,)
    step.layers += reader.layers
    return True


def _halves(weights: Stored, distance: int) -> list[Stored]:
    """The rows of the first column of each pair, and those of the second."""
    assert weights.recipe is not None
    rows, *depth = (size.usual for size in weights.shape)
    pairs = weights.recipe.then("reshape", rows // (2 * distance), 2, distance, *depth)
    return [
        constant(
            each.then("crop", rows // (2 * distance), 1, distance, *depth).then("reshape", rows // 2, *depth)
        )
        for each in (pairs, pairs.then("flip", 1))
    ]
