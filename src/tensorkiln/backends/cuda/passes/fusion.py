"""Epilogue fusion: an elementwise step moves into the step that computes its input, and saves a store."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from tensorkiln.backends.cuda.ir.index import Var, expr, recombine
from tensorkiln.backends.cuda.ir.scalar import cast, rewrite, unproved, walk
from tensorkiln.backends.cuda.ir.steps import Chain, Gemm, Map, Program, Step, Store, readers_and_writers
from tensorkiln.backends.cuda.ir.storage import Stored, inside
from tensorkiln.backends.cuda.passes.index_inversion import Inverse, invert
from tensorkiln.backends.cuda.targets import Target

S = TypeVar("S", bound=Step)

MOST_STORES = 4
MOST_VALUES = 600
LEAST_SHARE = 4  # a reader of less than a quarter of the elements would mostly compute for nothing


def fuse_epilogues(program: Program, target: Target) -> None:
    steps = drop_unused(program.steps)
    place = {step: float(number) for number, step in enumerate(steps)}
    reading, writers = readers_and_writers(steps)
    readers = defaultdict(set, {stored: set(found) for stored, found in reading.items()})

    for reader in steps:
        if not isinstance(reader, Map) or reader.row is not None or reader.overwrites:
            continue
        inputs = reader.reads()
        sources = {writer: stored for stored in inputs for writer in writers[stored]}
        # The producer that saves the most traffic comes first: with no other reader, its store vanishes.
        saved = {
            step: stored.nbytes.usual * (1 + (len(readers[stored]) == 1)) for step, stored in sources.items()
        }
        for writer in sorted(sources, key=lambda step: (-saved[step], -place[step])):
            waiting = {other for stored in writer.writes() for other in readers[stored]} - {reader}
            ready = max(place[source] for source in sources)
            if ready > place[writer] and any(place[other] <= ready for other in waiting):
                continue
            if any(len(writers[stored]) > 1 for stored in inputs if writer in writers[stored]):
                continue
            if (stores := moved_stores(reader, writer)) is None:
                continue
            for stored in inputs:
                readers[stored].discard(reader)
            for stored in reader.writes():
                writers[stored] = [writer if step is reader else step for step in writers[stored]]
            writer.stores = [store for store in writer.stores + stores if _is_needed(store, readers)]
            writer.layers += reader.layers
            if writer.macs == 0:
                writer.macs, writer.precision = reader.macs, reader.precision
            for stored in writer.reads():
                readers[stored].add(writer)
            if ready > place[writer]:
                place[writer] = (ready + min([place[reader], *(place[other] for other in waiting)])) / 2
            del place[reader]
            break
    program.steps = drop_unused(sorted(place, key=place.__getitem__))


def alternate_directions(program: Program, target: Target) -> None:
    """Each GEMM starts with the rows that were written last, while they are still in the L2 cache."""
    backwards: set[Stored] = set()
    for step in program.steps:
        if isinstance(gemm := step.first if isinstance(step, Chain) else step, Gemm):
            inputs = (stored for stored in step.reads() if stored.recipe is None)
            gemm.backwards = (
                max(inputs, key=lambda stored: stored.nbytes.usual, default=None) not in backwards
            )
            backwards.update(step.writes() if gemm.backwards else ())


def drop_unused(steps: list[Step]) -> list[Step]:
    read: set[Stored] = set()
    kept = []
    for step in reversed(steps):
        step.stores = [
            store for store in step.stores if store.target.role == "output" or store.target in read
        ]
        if step.stores:
            read.update(step.reads())
            kept.append(step)
    return kept[::-1]


def with_first_reader(program: Program, kind: type[S]) -> Iterator[tuple[S, Map, set[Stored]]]:
    """Each step of that kind whose results a plain elementwise step reads first, that step, and the results
    that others read too.

    The first could run as late as the second, since nothing that it reads is changed in place.
    """
    order = {step: number for number, step in enumerate(program.steps)}
    readers, writers = readers_and_writers(program.steps)
    for step in [each for each in program.steps if type(each) is kind]:
        results, earlier = step.writes(), (each for read in step.reads() for each in writers[read])
        reader = min(
            (each for stored in results for each in readers[stored]), key=order.__getitem__, default=None
        )
        if type(reader) is not Map or reader.row or reader.overwrites or any(map(reader.places_by, results)):
            continue
        is_plain = len(results) == len(step.stores) and not any(store.limits for store in step.stores)
        is_own = all(stored.role == "scratch" and writers[stored] == [step] for stored in results)
        can_wait = not any(isinstance(each, Map) and each.overwrites for each in earlier)
        if is_plain and is_own and can_wait and reader in program.steps:
            yield step, reader, {stored for stored in results if readers[stored] != [reader]}


def _is_needed(store: Store, readers: dict[Stored, set[Step]]) -> bool:
    return store.target.role == "output" or bool(readers[store.target])


def moved_stores(reader: Map, writer: Step) -> list[Store] | None:
    """The reader's stores in terms of the writer's axes, if it reads one element of the writer's for each."""
    written = {store.target: store for store in writer.stores}
    links = [load for load in reader.loads() if load.stored in written]
    if not links or len(written) != len(writer.stores) or len(writer.stores) >= MOST_STORES:
        return None
    if not writer.takes_epilogue or (isinstance(writer, Map) and writer.overwrites):
        return None
    source = written[links[0].stored]
    if reader.size.usual * LEAST_SHARE < writer.size.usual or reader.size.usual > writer.size.usual:
        return None
    if (inverse := invert(reader.axes, links[0].index, source.index)) is None:
        return None
    if reader.row is not None and (source.limits or not _has_same_rows(reader.row, writer, inverse)):
        return None
    for link in links:
        other = written[link.stored]
        if (link.index, other.index, other.limits) != (links[0].index, source.index, source.limits):
            return None
    if unproved(inside(links[0].index, source.target.shape)):
        return None  # some positions of the reader have no element to read, and must still store

    forwarded = {link: cast(written[link.stored].value, link.dtype) for link in links}
    stores = [
        Store(
            store.target,
            tuple(recombine(at.substitute(inverse.places)) for at in store.index),
            rewrite(store.value, inverse.places, forwarded.get),
            (*source.limits, *inverse.limits, *(limit.substitute(inverse.places) for limit in store.limits)),
        )
        for store in reader.stores
    ]
    if len(walk(*(store.value for store in writer.stores + stores))) > MOST_VALUES:
        return None
    padded = (store for store in stores if store.target.needs_zeros)
    return stores if all(map(writer.fills_padding, padded)) else None


def _has_same_rows(row: Var, writer: Step, inverse: Inverse) -> bool:
    """Whether a reduction along `row` is one along the whole of the writer's own row."""
    if not isinstance(writer, Map) or writer.row is None or inverse.limits:
        return False
    along = [axis for axis, at in inverse.places.items() if writer.row in at.leaves]
    return along == [row] and inverse.places[row] == expr(writer.row) and row.extent == writer.row.extent
