"""Sibling fusion, also called horizontal: elementwise steps that read the same tensor share one kernel."""

from __future__ import annotations

from tensorkiln.backends.cuda.ir.scalar import walk
from tensorkiln.backends.cuda.ir.steps import Map, Program, Step, readers_and_writers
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
