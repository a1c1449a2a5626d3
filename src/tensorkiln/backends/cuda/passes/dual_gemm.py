"""Dual GEMM: a GEMM that is only added to another, such as a projection shortcut, runs in that kernel."""

from __future__ import annotations

import dataclasses

from tensorkiln.backends.cuda.ir.index import extent_of
from tensorkiln.backends.cuda.ir.scalar import cast, loads, node, result, rewrite
from tensorkiln.backends.cuda.ir.steps import Gemm, Program, readers_and_writers
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import DType

# Only the C++ kernels have the registers for two accumulators. Those halve the tile, which pays only where
# memory is the limit, and on Ampere only while the weights fit in shared memory. Hopper's TMA kernel
# loads the left operand of a gate such as SwiGLU once for both, so there any depth pays.
MOST_DEPTH_BYTES = {"hopper": 768, "ampere": 256}


def fuse_dual_gemms(program: Program, target: Target) -> None:
    if target.native not in MOST_DEPTH_BYTES:
        return
    readers, writers = readers_and_writers(program.steps)
    for step in list(program.steps):
        for stored in step.reads():
            if stored.role != "scratch" or not len(readers[stored]) == len(writers[stored]) == 1:
                continue
            (other,) = writers[stored]
            if isinstance(step, Gemm) and isinstance(other, Gemm) and _can_join(step, other, target):
                _join(step, other)
                program.steps.remove(other)


def _can_join(step: Gemm, other: Gemm, target: Target) -> bool:
    store, dtype = other.stores[0], step.main.left.dtype
    alike = (step.axes, step.rows, step.columns) == (other.axes, other.rows, other.columns)
    if not alike or dtype != other.main.left.dtype or dtype == DType.FLOAT32:
        return False
    if len(other.stores) > 1 or store.limits or any(g.side or g.start or g.sliding for g in (step, other)):
        return False
    depth = sum(extent_of(each.main.depth).usual for each in (step, other))
    links = {load for load in step.loads() if load.stored is store.target}
    in_values = set(loads(*step.values)) - set(loads(*step.operands()))
    aligned = all(link.index == store.index for link in links) and links <= in_values
    is_gate = target.native == "hopper" and step.main.left is other.main.left and other.is_linear_layer
    return aligned and (is_gate or depth * dtype.itemsize <= MOST_DEPTH_BYTES[target.native])


def _join(step: Gemm, other: Gemm) -> None:
    store, dtype = other.stores[0], other.accumulator
    value = rewrite(store.value, {}, {result(dtype): node("side", dtype)}.get)
    links = {load: cast(value, load.dtype) for load in step.loads() if load.stored is store.target}
    step.stores = [
        dataclasses.replace(each, value=rewrite(each.value, {}, links.get)) for each in step.stores
    ]
    step.side, step.layers, step.macs = other.main, step.layers + other.layers, step.macs + other.macs
