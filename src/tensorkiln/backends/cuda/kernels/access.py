"""Memory access analysis: along which axes a step's loads and stores are contiguous."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkiln.backends.cuda.ir.index import (
    Expr,
    Var,
    delinearize,
    expr,
    extent_of,
    lookups_in,
    recombine,
    total,
)
from tensorkiln.backends.cuda.ir.steps import Procedure, Step
from tensorkiln.backends.cuda.kernels.memo import memoized_by_step


@memoized_by_step
def offsets(step: Step) -> list[Expr]:
    """The offsets of the stores, and then of the loads, the largest tensor first."""
    loads = sorted(step.loads(), key=lambda load: (load.stored.role == "constant", -load.stored.nbytes.usual))
    written = [store.target.offset(store.index) for store in step.stores]
    return written + [load.stored.offset(load.index) for load in loads]


@memoized_by_step
def traffic_of(step: Step) -> Expr:
    """The bytes that it must read and write: each tensor once, or as much of it as the step reaches."""
    tensors = dict.fromkeys(step.reads() + step.writes())
    if isinstance(step, Procedure):
        return total(stored.nbytes for stored in tensors)
    axes, reached = step.axes + step.loop(), dict.fromkeys(tensors, expr(0))
    accesses = [(load.stored, load.index) for load in step.loads()]
    for stored, index in accesses + [(store.target, store.index) for store in step.stores]:
        used = (
            axis
            for axis in dict.fromkeys(axes)
            if lookups_in(index) or any(axis in at.leaves for at in index)
        )
        reached[stored] += extent_of(used) * stored.dtype.itemsize
    return total(
        part if 0 < part.usual < stored.nbytes.usual else stored.nbytes for stored, part in reached.items()
    )


def narrowest(step: Step) -> int:
    """The bytes in the smallest element that the step reads or writes."""
    tensors = [stored for stored in step.reads() + step.writes() if stored.role != "constant"]
    return min(stored.dtype.itemsize for stored in tensors)


def run_together(axes: Sequence[Var], accesses: Iterable[Expr]) -> bool:
    """Whether `axes` can be collapsed into one, with every access staying linear in it."""
    flat = Var("flat", extent_of(axes))
    places = delinearize(axes, expr(flat))
    for offset in accesses:
        moved = recombine(offset.substitute(places))
        if flat in (moved - moved.factor_of(flat) * expr(flat)).leaves:
            return False
    return True
