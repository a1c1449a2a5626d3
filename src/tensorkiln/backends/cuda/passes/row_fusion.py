"""Row fusion: a reduction along the rows that one elementwise step then scales runs in that step's kernel.

That makes one kernel of an RMSNorm, however it is spelled. It is legal where the step reads each row's own
result, and nothing else reads any.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cuda.ir.index import Var, expr
from tensorkiln.backends.cuda.ir.scalar import cast, loads, neutral, node, result, rewrite
from tensorkiln.backends.cuda.ir.steps import Map, Program, Reduce, fits_a_row
from tensorkiln.backends.cuda.passes.fusion import with_sole_reader
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType


def fuse_rows(program: Program, target: Target) -> None:
    for step, reader in with_sole_reader(program, Reduce):
        if _join(step, reader):
            program.steps.remove(step)


def _join(step: Reduce, reader: Map) -> bool:
    (store,), window = step.stores, [axis for axis in step.window if axis.extent != 1]
    links = [load for load in reader.loads() if load.stored is store.target]
    if step.side or len(window) != 1 or len(links) != 1:
        return False
    if step.op not in ("add", "max") or step.body.dtype != DType.FLOAT32 or not fits_a_row(window[0].extent):
        return False
    places = {
        own.atom: at for own, at in zip(store.index, links[0].index, strict=True) if isinstance(own.atom, Var)
    }
    outer = {expr(axis) for axis in reader.axes if axis.extent != 1}
    rows = [axis for axis in reader.axes if expr(axis) in outer.difference(places.values())]
    if len(rows) != 1 or rows[0].extent != window[0].extent or reader.size != step.size * rows[0].extent:
        return False
    if len(places) != len(outer) - 1 or places.keys() != {axis for axis in step.axes if axis.extent != 1}:
        return False
    body = rewrite(step.body, {**places, window[0]: expr(rows[0])})
    varying = [load for load in loads(body) if load.stored.recipe is None]
    if not {*varying} <= {*reader.loads()}:
        return False  # the step would read more than it does now
    if any(load.stored.offset(load.index).factor_of(rows[0]) != 1 for load in varying):
        return False
    if rows[0] != reader.axes[-1] and any(each.needs_zeros for each in reader.writes()):
        return False
    reduced = node("row", body.dtype, body, neutral(step.op, body.dtype), detail=step.op)
    value = cast(rewrite(store.value, places, {result(body.dtype): reduced}.get), links[0].dtype)
    reader.stores = [
        dataclasses.replace(each, value=rewrite(each.value, {}, {links[0]: value}.get))
        for each in reader.stores
    ]
    reader.axes, reader.row = (*(axis for axis in reader.axes if axis != rows[0]), rows[0]), rows[0]
    reader.layers = step.layers + reader.layers
    return True
