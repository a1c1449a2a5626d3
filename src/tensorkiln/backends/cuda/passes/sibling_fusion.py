"""Sibling fusion, also called horizontal: steps that read the same tensor share one kernel."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from tensorkiln.backends.cuda.ir.scalar import loads, rewrite, walk
from tensorkiln.backends.cuda.ir.steps import Map, Program, Reduce, Step, fits_a_row, readers_and_writers
from tensorkiln.backends.cuda.passes.fusion import MOST_STORES, MOST_VALUES
from tensorkiln.backends.cuda.targets import Target


def fuse_siblings(program: Program, target: Target) -> None:
    """A step moves up into an earlier one with the same axes, if that reads all the tensors that it reads."""
    readers, writers = readers_and_writers(program.steps)
    place = {step: number for number, step in enumerate(program.steps)}
    for step in filter(_is_plain, program.steps):
        inputs = [stored for stored in step.reads() if stored.recipe is None]
        ready = max((place.get(writer, -1) for stored in inputs for writer in writers[stored]), default=-1)
        if not inputs or any(_is_scattered(writers[stored]) for stored in step.writes()):
            continue
        for first in readers[inputs[0]]:
            if (
                ready < place.get(first, -1) < place[step]
                and {*inputs} <= {*first.reads()}
                and _fits(first, step)
            ):
                first.stores = first.stores + step.stores
                first.layers += [layer for layer in step.layers if layer not in first.layers]
                for stored in step.writes():
                    writers[stored] = [first if writer is step else writer for writer in writers[stored]]
                del place[step]
                break
    program.steps = list(place)


def fuse_sibling_reductions(program: Program, target: Target) -> None:
    """Two reductions of the same tensors over the same window, such as Σx and Σx², share one loop."""
    waiting: dict[Hashable, Reduce] = {}
    _, writers = readers_and_writers(program.steps)
    for step in [step for step in program.steps if type(step) is Reduce and step.side is None]:
        inputs = frozenset(stored for stored in step.reads() if stored.recipe is None)
        if (
            step.macs != 0
            or _is_along_rows(step)
            or any(len(writers[stored]) > 1 for stored in step.writes())
        ):
            continue
        key = (step.axes, step.window, step.op, step.body.dtype, inputs)
        if (first := waiting.pop(key, None)) is None:
            waiting[key] = step
            continue
        first.side = step.body
        main, side = first.bodies
        renamed = {main: side}
        first.stores += [replace(each, value=rewrite(each.value, {}, renamed.get)) for each in step.stores]
        first.layers += [layer for layer in step.layers if layer not in first.layers]
        program.steps.remove(step)


def _is_along_rows(step: Reduce) -> bool:
    """Row fusion may move it into its reader, which saves more."""
    window = [axis for axis in step.window if axis.extent != 1]
    offsets = (load.stored.offset(load.index) for load in loads(step.body))
    return (
        len(window) == 1
        and fits_a_row(window[0].extent)
        and any(at.factor_of(window[0]) == 1 for at in offsets)
    )


def _is_plain(step: Step) -> bool:
    return isinstance(step, Map) and step.row is None and not step.overwrites


def _is_scattered(writers: list[Step]) -> bool:
    return any(isinstance(writer, Map) and writer.overwrites for writer in writers)


def _fits(first: Step, second: Step) -> bool:
    """Two depthwise convolutions stay apart, since a step has one count of its work."""
    if not _is_plain(first) or first.axes != second.axes or second.macs != 0:
        return False
    stores = first.stores + second.stores
    return len(stores) <= MOST_STORES and len(walk(*(store.value for store in stores))) <= MOST_VALUES
