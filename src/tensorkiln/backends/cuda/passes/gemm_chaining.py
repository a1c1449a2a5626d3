"""GEMM chaining: a pointwise layer runs in the kernel before it, and reads its input from registers.

It needs Hopper's C++ kernel, and comes after epilogue folding, since a chain takes no further epilogue.
"""

from __future__ import annotations

import math

from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import expr, extent_of
from tensorkiln.backends.cuda.ir.scalar import load, loads
from tensorkiln.backends.cuda.ir.steps import Chain, Gemm, Program, Step, Store, readers_and_writers
from tensorkiln.backends.cuda.kernels.gemm import sm90_chain
from tensorkiln.backends.cuda.kernels.native import native_tactics
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

# Measured on an H200. With more arithmetic for each byte saved, the tensor cores are the limit, and two
# kernels use them better. Every block loads all the weights, which pays for heavy ones only on many rows.
MOST_MACS_A_BYTE = 256
LIGHT_WEIGHT_BYTES = 48 << 10


def chain_gemms(program: Program, target: Target) -> None:
    """A layer joins one chain at most, and those that save the most traffic come first."""
    if target.native != "hopper":
        return
    readers, writers = readers_and_writers(program.steps)
    place, found = {step: number for number, step in enumerate(program.steps)}, []
    for second in filter(_is_plain, program.steps):
        assert isinstance(second, Gemm)
        if second.main.left.op != "load" or len(writers[stored := second.main.left.stored]) != 1:
            continue
        (first,) = writers[stored]
        others = (writer for each in second.reads() if each is not stored for writer in writers[each])
        if not _is_plain(first) or any(place[other] >= place[first] for other in others):
            continue
        assert isinstance(first, Gemm)
        keeps = len(readers[stored]) > 1 or stored.role != "scratch"
        saved = stored.nbytes.usual * (1 if keeps else 2)
        chain = (link := _link(first, second)) and _joined(first, second, link, keeps)
        if chain and _pays(chain, saved, target):
            found.append((saved, chain))
    for _, chain in sorted(found, key=lambda each: -each[0]):
        is_free = chain.first in program.steps and chain.second in program.steps
        if is_free and native_tactics(sm90_chain, chain, target, {}):
            program.steps[program.steps.index(chain.first)] = chain
            program.steps.remove(chain.second)


def _pays(chain: Chain, saved: int, target: Target) -> bool:
    rights = loads(*(each.right for gemm in (chain.first, chain.second) for each in gemm.products))
    weights = sum(each.stored.nbytes.usual for each in rights)
    is_light = weights <= max(LIGHT_WEIGHT_BYTES, 2 * saved // target.processors)
    return is_light and chain.macs.usual <= MOST_MACS_A_BYTE * saved


def _is_plain(step: Step) -> bool:
    """Whether it is a GEMM on tensor cores with one set of weights, of a fixed size."""
    if type(step) is not Gemm or len(step.columns) != 1 or extent_of(step.batch) != 1:
        return False
    rights = loads(*(each.right for each in step.products))
    is_fixed = extent_of(step.columns + step.loop()).number is not None and not is_counted(step.size)
    return is_fixed and step.main.left.dtype != DType.FLOAT32 and all(each.stored.recipe for each in rights)


def _link(first: Gemm, second: Gemm) -> Store | None:
    """The store that is the second's left operand, row for row, if they have no other tensor in common."""
    left, (*taps, depth), (column,) = second.main.left, second.main.depth, first.columns
    links = [store for store in first.stores if store.target is left.stored]
    if len(links) != 1 or links[0].limits or left.dtype != first.main.left.dtype or second.side:
        return None
    is_pointwise = math.prod(tap.extent.usual for tap in taps) == 1 and depth.extent == column.extent
    read = load(left.stored, (at.substitute({column: expr(depth)}) for at in links[0].index))
    touched = {each.stored for each in loads(*second.values)}.union(second.writes())
    is_apart = touched.isdisjoint(first.writes())
    return links[0] if first.rows == second.rows and is_pointwise and left is read and is_apart else None


def _joined(first: Gemm, second: Gemm, link: Store, keeps: bool) -> Chain:
    return Chain(
        axes=first.axes,
        stores=[store for store in first.stores if keeps or store is not link] + second.stores,
        layers=first.layers + second.layers,
        precision=first.precision,
        macs=first.macs + second.macs,
        first=first,
        second=second,
        link=link,
    )
