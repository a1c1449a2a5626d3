"""Row fusion: a reduction along the rows that one elementwise step then scales runs in that step's kernel.

That makes one kernel of an RMSNorm, however it is spelled, and of a norm with the scales of its tokens. It is
legal where the step reads each row's own result, and is the first to read any.
"""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cuda.ir.index import Var, expr
from tensorkiln.backends.cuda.ir.scalar import cast, loads, neutral, node, result, rewrite
from tensorkiln.backends.cuda.ir.steps import (
    Map,
    Program,
    Reduce,
    Store,
    fits_a_row,
    readers_and_writers,
)
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.passes.fusion import moved_stores, with_first_reader
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType


def fuse_rows(program: Program, target: Target) -> None:
    joined = []
    for step, reader, shared in with_first_reader(program, Reduce):
        if _join(step, reader, shared):
            program.steps.remove(step)
            joined.append(reader)
    if joined:
        _move_into_norms(program, joined)


def _move_into_norms(program: Program, steps: list[Map]) -> None:
    """Each of `steps` joins the step that writes all it reads, if that has the same rows."""
    readers, writers = readers_and_writers(program.steps)
    for step in steps:
        sources = [
            each for stored in step.reads() if stored.recipe is None for each in writers[stored] or [step]
        ]
        is_alone = all(writers[stored] == [step] for stored in step.writes())
        if len(sources) != 1 or not is_alone or (norm := sources[0]) not in program.steps:
            continue
        if (stores := moved_stores(step, norm)) is not None:
            kept = (s for s in norm.stores if s.target.role != "scratch" or readers[s.target] != [step])
            norm.stores, norm.layers = [*kept, *stores], norm.layers + step.layers
            program.steps.remove(step)


def _join(step: Reduce, reader: Map, shared: set[Stored]) -> bool:
    """The results in `shared` are still stored, for later steps."""
    store, window = step.stores[0], [axis for axis in step.window if axis.extent != 1]
    written = {each.target: each for each in step.stores}
    links = [load for load in reader.loads() if load.stored in written]
    if step.side or len(window) != 1 or len({link.index for link in links}) != 1:
        return False
    if any(each.index != store.index for each in step.stores) or any(each.needs_zeros for each in shared):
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
    values = {
        stored: rewrite(each.value, places, {result(body.dtype): reduced}.get)
        for stored, each in written.items()
    }
    forwarded = {link: cast(values[link.stored], link.dtype) for link in links}
    reader.stores = [
        dataclasses.replace(each, value=rewrite(each.value, {}, forwarded.get)) for each in reader.stores
    ]
    first = (-expr(rows[0]),)
    reader.stores += [
        Store(stored, links[0].index, values[stored], first) for stored in written if stored in shared
    ]
    reader.axes, reader.row = (*(axis for axis in reader.axes if axis != rows[0]), rows[0]), rows[0]
    reader.layers = step.layers + reader.layers
    return True
