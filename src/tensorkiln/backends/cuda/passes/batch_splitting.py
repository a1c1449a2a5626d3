"""Proves that a program treats each sample of a batch by itself, so that the batch can run in parts."""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Dim, Expr, Index, Var, expr, lookups_in, recombine
from tensorkiln.backends.cuda.ir.scalar import walk
from tensorkiln.backends.cuda.ir.steps import Map, Procedure, Program, Step
from tensorkiln.backends.cuda.ir.storage import Stored


def runs_in_parts(program: Program, batch: Dim) -> bool:
    """False where that cannot be proved."""
    ports = [*program.inputs, *program.outputs]
    if any(batch in limit.leaves for limit in program.conditions):
        return False
    for port in ports:
        along = [axis for axis, size in enumerate(port.shape) if batch in size.leaves]
        whole = not along and port.role == "input"
        if is_counted(*port.shape) or not (whole or (along == [0] and port.shape[0].atom == batch)):
            return False
    strides: dict[Stored, Expr] = {port: expr(1) for port in ports}
    return all(_keeps_apart(step, batch, strides) for step in program.steps)


def _keeps_apart(step: Step, batch: Dim, strides: dict[Stored, Expr]) -> bool:
    """The batch may be merged into a longer axis. `strides` says how far apart its samples lie there."""
    varying = [axis for axis in step.axes if batch in axis.extent.leaves]
    if (
        isinstance(step, Procedure)
        or len(varying) > 1
        or any(batch in axis.extent.leaves for axis in step.loop())
    ):
        return False
    if isinstance(step, Map) and step.row in varying:
        return False
    sample = Var("sample", expr(batch))
    splits: list[dict[Var, Expr]] = [{}]
    for axis in varying:
        each = axis.extent.factor_of(batch)
        if each * expr(batch) != axis.extent or batch in each.leaves:
            return False
        rest = expr(Var("rest", each))
        splits = [{axis: expr(sample) * each + rest}, {axis: rest * expr(batch) + expr(sample)}]
    for places in splits:
        if (found := _strides(step, places, sample, strides)) is not None:
            strides.update(found)
            return True
    return False


def _strides(
    step: Step, places: dict[Var, Expr], sample: Var, known: dict[Stored, Expr]
) -> dict[Stored, Expr] | None:
    """Those of the tensors that the step touches, if one sample's positions touch that sample alone."""
    batch, own = sample.extent, {sample, *sample.extent.leaves}
    found: dict[Stored, Expr] = {}

    def placed(index: Index) -> Index:
        return tuple(recombine(at.substitute(places)) for at in index)

    def stays(stored: Stored, index: Index) -> bool:
        along = [axis for axis, size in enumerate(stored.shape) if not own.isdisjoint(size.leaves)]
        if any(not own.isdisjoint(at.leaves) for axis, at in enumerate(index) if axis not in along[:1]):
            return False
        if not along:
            return True
        stride, each = index[along[0]].factor_of(sample), stored.shape[along[0]] // batch
        rest = index[along[0]] - stride * expr(sample)
        leads = stride == each and rest % each == rest and own.isdisjoint(rest.leaves)
        trails = stride == 1 and rest % batch == 0 and own.isdisjoint((rest // batch).leaves)
        agreed = found.setdefault(stored, known.get(stored, stride)) == stride
        return len(along) == 1 and (leads or trails) and agreed

    limits = [limit for store in step.stores for limit in store.limits]
    lookups = lookups_in(at for store in step.stores for at in store.index + store.limits)
    for value in walk(*step.operands(), *step.values, *(lookup.value for lookup in lookups)):
        if value.op == "load" and not stays(value.stored, placed(value.index)):
            return None
        limits += value.index if value.op != "load" else ()
    if any(not own.isdisjoint(limit.leaves) for limit in placed(tuple(limits))):
        return None
    for store in step.stores:
        if not stays(store.target, placed(store.index)) or (places and store.target not in found):
            return None
    return found
