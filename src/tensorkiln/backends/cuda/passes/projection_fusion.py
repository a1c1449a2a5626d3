"""Projection fusion: linear layers that read the same tensor, such as Q, K and V, become one GEMM.

It is legal where each layer's epilogue is a scale and a bias for each column, and at most a scale for each
row that all share, and where the results lead to one attention step, directly or through elementwise steps.
Those then read their own columns of one buffer.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorkiln.backends.cuda.ir.index import Expr, Shape, Var, expr, exprs, flatten, product, total
from tensorkiln.backends.cuda.ir.scalar import (
    Scalar,
    cast,
    literal,
    load,
    node,
    result,
    rewrite,
    unproved,
    walk,
)
from tensorkiln.backends.cuda.ir.steps import (
    Attention,
    DotProduct,
    Gemm,
    Map,
    Program,
    Step,
    Store,
    readers_and_writers,
)
from tensorkiln.backends.cuda.ir.storage import Stored, constant, dense, inside, lanes
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.weights import Array

_Affine: TypeAlias = tuple[Array, Array]  # the accumulator's factor, and what is added


@dataclass(frozen=True)
class _Projection:
    """The axes `outer` of its result number the rows, and `inner` the columns."""

    step: Gemm
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    affine: _Affine
    row_scale: Scalar | None

    @property
    def target(self) -> Stored:
        return self.step.stores[0].target

    @property
    def rows(self) -> Shape:
        return tuple(self.target.shape[axis] for axis in self.outer)


def fuse_projections(program: Program, target: Target) -> None:
    readers, writers = readers_and_writers(program.steps)
    alike: dict[Hashable, list[_Projection]] = defaultdict(list)
    for step in program.steps:
        if isinstance(step, Gemm) and (found := _projection(step)) is not None:
            stored = found.target
            if len(writers[stored]) == 1 and all(_can_be_moved(each, stored) for each in readers[stored]):
                rounding = step.stores[0].value.op == "saturate"
                data = step.rows, step.main.left, step.main.depth, found.row_scale
                alike[data, found.rows, stored.dtype, rounding].append(found)
    for group in alike.values():
        # Cross-attention's keys and values are left to their own layers, or all would be held at once.
        uses = [{*readers[each.target]} for each in group]
        for members in _connected(group, uses, readers):
            if len(members) > 1:
                _join(members, readers)
                program.steps = [s for s in program.steps if all(s is not each.step for each in members[1:])]


def _connected(
    group: Sequence[_Projection], uses: Sequence[set[Step]], readers: Mapping[Stored, list[Step]]
) -> list[list[_Projection]]:
    """Those that lead to the same attention, directly or through elementwise steps."""
    found: dict[Step, list[_Projection]] = defaultdict(list)
    for each, steps in zip(group, uses, strict=True):
        while steps and not any(isinstance(step, Attention) for step in steps):
            steps = {
                s for step in steps if isinstance(step, Map) for out in step.writes() for s in readers[out]
            }
        if len(ends := [step for step in steps if isinstance(step, Attention)]) == 1:
            found[ends[0]].append(each)
    return list(found.values())


def _projection(step: Gemm) -> _Projection | None:
    (store, *others), column = step.stores, step.columns[0]
    stored = store.target
    if others or store.limits or stored.role != "scratch" or not step.is_linear_layer:
        return None
    axes = [axis for axis in stored.order if stored.shape[axis] != 1]
    outer = tuple(axis for axis in axes if column not in store.index[axis].leaves)
    inner = tuple(axes[len(outer) :])
    in_rows = flatten(exprs((*step.rows, column)), [axis.extent for axis in (*step.rows, column)])
    is_dense = stored.offset(store.index) == in_rows and product(stored.room) == step.size
    whole = (
        product(stored.shape[axis] for axis in inner) == column.extent
        and column.extent % lanes(stored.dtype) == 0
    )
    value, row_scale = _without_row_scale(store.value, column)
    affine = _affine(value.args[0] if value.op == "saturate" else value, column)
    return _Projection(step, outer, inner, affine, row_scale) if is_dense and whole and affine else None


def _without_row_scale(value: Scalar, column: Var) -> tuple[Scalar, Scalar | None]:
    """Takes out a load by row that multiplies the sums, if they are used only so."""
    for each in (each for each in walk(value) if each.op == "mul"):
        sums, scale = each.args
        by_row = scale.op == "load" and scale.stored.recipe is None and not scale.operands
        if by_row and all(column not in at.leaves for at in scale.index):
            plain, rest = _affine(sums, column), rewrite(value, {}, {each: literal(1)}.get)
            if plain and not plain[1].any() and all(other.op != "result" for other in walk(rest)):
                return rewrite(value, {}, {each: sums}.get), scale
    return value, None


def _affine(value: Scalar, column: Var) -> _Affine | None:
    zeros = np.zeros(column.extent.usual)
    if value.op == "result" or (
        (value.op, value.dtype) == ("cast", DType.FLOAT32) and value.args[0].op == "result"
    ):
        return zeros + 1, zeros
    if value.dtype != DType.FLOAT32:
        return None
    if value.number is not None:
        return zeros, zeros + value.number
    if value.op == "load":
        recipe, by_column = value.stored.recipe, value.stored.offset(value.index) == expr(column)
        return (
            (zeros, recipe.array.ravel())
            if recipe and by_column and recipe.array.size == zeros.size
            else None
        )
    if value.op not in ("add", "mul", "fma"):
        return None
    args = [found for arg in value.args if (found := _affine(arg, column)) is not None]
    if len(args) < len(value.args):
        return None
    if value.op != "add":
        (a, b), (c, d), *added = args
        if (a.any() and c.any()) or not np.isfinite([b, d]).all():
            return None
        args = [(a * d + c * b, b * d), *added]
    return sum((arg[0] for arg in args), zeros), sum((arg[1] for arg in args), zeros)


def _can_be_moved(reader: Step, stored: Stored) -> bool:
    links = [each for each in reader.loads() if each.stored is stored]
    in_bounds = not any(unproved(inside(link.index, stored.shape)) for link in links)
    return type(reader) in (Attention, Map) and in_bounds and not reader.places_by(stored)


def _join(members: Sequence[_Projection], readers: Mapping[Stored, list[Step]]) -> None:
    first, steps = members[0].step, [each.step for each in members]
    column = Var(first.columns[0].name, total(step.columns[0].extent for step in steps))
    joined, start = dense((*members[0].rows, column.extent), members[0].target.dtype), expr(0)
    for each in members:
        for reader in readers[each.target]:
            _redirect(reader, each, joined, start)
        start += each.step.columns[0].extent

    factors, shifts = (
        np.concatenate(parts).astype(np.float32) for parts in zip(*(m.affine for m in members), strict=True)
    )
    value, store = cast(result(first.accumulator), DType.FLOAT32), first.stores[0]
    value = value * load(constant(factors), [expr(column)]) if (factors != 1).any() else value
    value = value if members[0].row_scale is None else value * members[0].row_scale
    value = value + load(constant(shifts), [expr(column)]) if shifts.any() else value
    value = node("saturate", store.value.dtype, value) if store.value.op == "saturate" else value
    recipe, *rest = (recipe for step in steps if (recipe := step.main.right.stored.recipe))
    weights = constant(dataclasses.replace(recipe, rest=tuple(rest)))
    first.stores = [Store(joined, (*(store.index[axis] for axis in members[0].outer), expr(column)), value)]
    first.main = dataclasses.replace(first.main, right=load(weights, exprs((column, *first.main.depth))))
    first.axes = tuple(column if axis in first.columns else axis for axis in first.axes)
    first.columns, first.macs = (column,), total(step.macs for step in steps)
    first.layers = [layer for step in steps for layer in step.layers]


def _redirect(reader: Step, part: _Projection, joined: Stored, start: Expr) -> None:
    def rule(_: Scalar, value: Scalar) -> Scalar:
        if value.op != "load" or value.stored is not part.target:
            return value
        column = flatten(
            (value.index[axis] for axis in part.inner), (part.target.shape[a] for a in part.inner)
        )
        return load(joined, (*(value.index[axis] for axis in part.outer), start + column))

    def moved(value: Scalar) -> Scalar:
        return rewrite(value, {}, rule)

    reader.stores = [dataclasses.replace(store, value=moved(store.value)) for store in reader.stores]
    if isinstance(reader, Attention):
        reader.qk = DotProduct(reader.qk.depth, moved(reader.qk.left), moved(reader.qk.right))
        reader.score, reader.value = moved(reader.score), moved(reader.value)
