"""Split reductions: a long one with few results becomes two steps, so that the first can fill the GPU.

The first step reduces parts of the window, and the second reduces their results. The parts follow from the
shapes alone and there are no atomics, so every run gives the same bits.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Call, Expr, Var, ceil_div, delinearize, expr, exprs, extent_of
from tensorkiln.backends.cuda.ir.scalar import Scalar, load, loads, neutral, rewrite, within
from tensorkiln.backends.cuda.ir.steps import Program, Reduce, Store
from tensorkiln.backends.cuda.ir.storage import dense
from tensorkiln.backends.cuda.targets import Target

_ENOUGH_BLOCKS = 3  # for each SM, with which a reduction stays whole
_WANTED_BLOCKS = 6
_SHORTEST = 16384  # elements that one block reads in the time of another launch
_SMALLEST_PART = 8192
_NARROW, _WIDE = 32, 128  # neighbouring results in a block, where those are contiguous in memory
_ALIGNMENT = 16


def split_reductions(program: Program, target: Target) -> None:
    program.steps = [
        each for step in program.steps for each in (_split(step, target) if type(step) is Reduce else [step])
    ]


def _split(step: Reduce, target: Target) -> list[Reduce]:
    if not step.window or is_counted(step.size, extent_of(step.window)) or not loads(step.body):
        return [step]
    whole = _in_memory_order(step)
    first, places = _with_contiguous_results(whole)
    across = bool(first.axes) and _offset(first).factor_of(first.axes[-1]) == 1
    inner = first.axes[-1].extent.usual if across else 1
    count, length = max(first.size.usual, 1), extent_of(first.window).usual
    narrow, wide = min(inner, _NARROW), min(inner, _WIDE)
    fills = count / narrow >= (_ENOUGH_BLOCKS if across else _WANTED_BLOCKS) * target.processors
    if length * narrow <= _SHORTEST or (fills and first is whole):
        return [whole]
    wanted = min(_WANTED_BLOCKS * target.processors * wide / count, length * min(wide, 64) / _SMALLEST_PART)
    part, position = _parts(extent_of(first.window), max(math.ceil(wanted), 1), 1 if across else _ALIGNMENT)

    flat = expr(part) * position.extent + expr(position)
    limits = [extent_of(first.window) - 1 - flat]
    cut = len(first.axes) - across
    axes = (*first.axes[:cut], part, *first.axes[cut:])
    bodies, stores = [], []
    for name, body in first.bodies.items():
        bodies.append(
            within(limits, rewrite(body, delinearize(first.window, flat)), neutral(step.op, body.dtype))
        )
        stores.append(Store(dense(exprs(axis.extent for axis in axes), body.dtype), exprs(axes), name))
    index = tuple(places.get(axis, expr(axis)) for axis in axes)
    rest = whole.window[len(first.window) :]
    return [
        Reduce(
            axes=axes,
            stores=stores,
            window=(position,),
            op=step.op,
            layers=step.layers[:1],
            precision=step.precision,
            macs=step.macs,
            **_as_fields(bodies),
        ),
        dataclasses.replace(
            whole, window=(part, *rest), macs=expr(0), **_as_fields([load(s.target, index) for s in stores])
        ),
    ]


def _as_fields(bodies: list[Scalar]) -> dict[str, Any]:
    return dict(zip(("body", "side"), bodies, strict=False))


def _offset(step: Reduce) -> Expr:
    """In the largest tensor that it reads."""
    largest = max(loads(step.body), key=lambda each: each.stored.nbytes.usual)
    return largest.stored.offset(largest.index)


def _moved(step: Reduce, places: dict[Var, Expr], axes: tuple[Var, ...], window: tuple[Var, ...]) -> Reduce:
    bodies = _as_fields([rewrite(body, places) for body in step.bodies.values()])
    return dataclasses.replace(step, axes=axes, window=window, **bodies)


def _in_memory_order(step: Reduce) -> Reduce:
    """Undoes a reshape that has merged axes of the window which lie apart, as channels and pixels do."""
    offset = _offset(step)
    for call in (atom for atom in offset.atoms() if isinstance(atom, Call) and atom.op in ("//", "%")):
        axis = call.left.atom
        if isinstance(axis, Var) and axis in step.window and axis.extent % call.right == 0:
            halves = Var(f"{axis.name}h", axis.extent // call.right), Var(f"{axis.name}l", call.right)
            places = {axis: expr(halves[0]) * call.right + expr(halves[1])}
            offset = offset.substitute(places)
            window = [*(other for other in step.window if other != axis), *halves]
            window.sort(key=lambda each: -abs(offset.factor_of(each).usual) or -math.inf)
            return _in_memory_order(_moved(step, places, step.axes, tuple(window)))
    return step


def _with_contiguous_results(step: Reduce) -> tuple[Reduce, dict[Var, Expr]]:
    """A short run of the window, such as a group's channels, joins the axis that continues it in memory.

    It then stays for the second step to reduce, and the first reads whole vectors. Also gives the new axis.
    """
    offset, run = _offset(step), step.window[-1]
    if len(step.window) < 2 or not step.axes or offset.factor_of(run) != 1 or run.extent.usual >= _WIDE:
        return step, {}
    for axis in (axis for axis in step.axes if offset.factor_of(axis) == run.extent):
        joined = Var("joined", axis.extent * run.extent)
        axes = (*(other for other in step.axes if other != axis), joined)
        moved = _moved(step, delinearize((axis, run), expr(joined)), axes, step.window[:-1])
        return moved, {joined: expr(axis) * run.extent + expr(run)}
    return step, {}


def _parts(length: Expr, wanted: int, alignment: int) -> tuple[Var, Var]:
    """The part, and the position in it. Equal parts need no mask, so a divisor near `wanted` is preferred."""
    near = sorted(range(max(wanted // 2, 1), 2 * wanted + 1), key=lambda count: abs(math.log(count / wanted)))
    even = (count for count in near if length.number and length.number % (count * alignment) == 0)
    count = next(even, wanted)
    return Var("part", expr(count)), Var("position", ceil_div(length, count * alignment) * alignment)
