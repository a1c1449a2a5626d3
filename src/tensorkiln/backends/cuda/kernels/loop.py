"""A persistent kernel that runs a whole loop, with the Triton kernels of its steps as functions.

Every block that those kernels would launch, in every iteration, has a ticket. The kernel's own blocks draw
tickets in order from one counter, and before each they wait until a second counter says that all earlier
phases have ended. A ticket waits only for lower ones, which running blocks hold. So unlike a barrier across
the grid, this cannot deadlock when the GPU has no room for all the blocks (Merrill and Garland, "Single-pass
Parallel Prefix Scan with Decoupled Look-back", 2016).
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from tensorkiln.backends.cuda.codegen.kernel import Candidate, Tiles
from tensorkiln.backends.cuda.codegen.triton.source import Code, Source, as_function
from tensorkiln.backends.cuda.ir.counts import capacity
from tensorkiln.backends.cuda.ir.index import Expr, expr, maximum, minimum, total
from tensorkiln.backends.cuda.ir.loops import Loop
from tensorkiln.backends.cuda.ir.steps import Step
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.backends.cuda.kernels.gemm import triton_rnn
from tensorkiln.backends.cuda.targets import Target

Offers = Callable[[Step, Target, Mapping[str, int]], Iterator[Candidate]]
_WARPS = (4, 8)
_BLOCKS_FOR_EACH_SM = 4
_FINISHED = 16  # the place of the second counter


def candidates(step: Loop, target: Target, dims: Mapping[str, int], offers: Offers) -> Iterator[Candidate]:
    """A cell is one phase. Otherwise each step takes the first kernel in Triton that `offers` has for it."""
    if step.cell is not None:
        time_step = triton_rnn.write(
            step, step.cell, triton_rnn.tactic_for(step, step.cell, target, dims), target
        )
        yield _write(step, [[time_step]], target, time_step.tactic, time_step.kernel.stages)
    plain = target.triton_only
    phases = [
        [
            next(each for each in offers(inner, plain, dims) if each.kernel.language == "triton")
            for inner in phase
        ]
        for phase in _phases(step.body.steps)
    ]
    stages = min(
        (each.kernel.stages for phase in phases for each in phase if each.kernel.stages > 1), default=1
    )
    for count in dict.fromkeys([stages, min(stages, 2), 1]):  # fewer need less shared memory
        yield _write(step, phases, target, f"{len(phases)} phases", count)


def _phases(steps: Sequence[Step]) -> list[list[Step]]:
    """Runs of steps that do not depend on each other."""
    phases: list[list[Step]] = []
    written: set[Stored] = set()
    for step in steps:
        if not phases or not written.isdisjoint(step.reads() + step.writes()):
            phases.append([])
            written = set()
        phases[-1].append(step)
        written.update(step.writes())
    return phases


def _blocks(phases: Sequence[Sequence[Candidate]], target: Target) -> Expr:
    """Spare blocks hide the drawing of tickets, but two busy ones on an SM hold up their whole phase."""
    widths = [capacity(total(each.blocks for each in phase)) for phase in phases]
    widest = functools.reduce(maximum, widths, expr(target.processors))
    return minimum(total(widths) * 2, minimum(widest, target.processors * _BLOCKS_FOR_EACH_SM))


def _write(
    step: Loop, phases: Sequence[Sequence[Candidate]], target: Target, label: str, stages: int
) -> Candidate:
    source, functions = Source(target), {}
    tickets = total(each.blocks for phase in phases for each in phase)
    warps = min(max([_WARPS[0], *(each.kernel.warps for phase in phases for each in phase)]), _WARPS[1])
    source.grid(_blocks(phases, target))

    def number(size: Expr) -> Code:
        return source.assign("tl.full([], {}, tl.int32)", source.integer(size))

    counters, each = source.pointer(step.counters), number(tickets)
    draw = f'ticket = tl.atomic_add({counters}, 1, sem="relaxed")'
    source.act(draw)
    end = source.assign("{}.to(tl.int64) * {}", each, number(step.trips))
    with source.open_loop(f"while ticket < {end}", "iteration", expr(2**31 - 1)) as iteration:

        def argument(given: Stored | Tiles | Expr) -> str:
            assert not isinstance(given, Tiles)  # a body's kernels are Triton's
            if isinstance(given, Stored):
                return source.pointer(step.outside(given)).text
            return number(given.replace(lambda leaf: iteration if leaf == step.iteration else None)).text

        source.line(f"iteration = (ticket // {each}).to(tl.int32)")
        source.line(f"place = (ticket - iteration.to(tl.int64) * {each}).to(tl.int32)")
        source.line("ready = ticket - place")
        calls, start = [], expr(0)
        for phase in phases:
            if start != 0:
                first = number(start)
                source.line(f"ready = tl.where(place >= {first}, ticket - place + {first}, ready)")
            for inner in phase:
                name, functions[name] = as_function(inner.kernel)
                first, blocks = number(start), number(inner.blocks)
                arguments = ", ".join([f"place - {first}", blocks.text, *map(argument, inner.arguments)])
                start += inner.blocks
                calls += [f"if (place >= {first}) & (place < {number(start)}):", f"    {name}({arguments})"]
        finish = f"raise_counter({counters} + {_FINISHED})"
        source.line(f"wait_for_counter({counters} + {_FINISHED}, ready)")
        lines = [*calls, finish, draw]
        if step.limit is not None:  # a ticket past the end counts as finished, since later ones wait for it
            test = f"if iteration < tl.load({source.pointer(step.limit)}):"
            lines = [
                test,
                *(f"    {line}" for line in lines),
                "else:",
                f"    {finish}",
                f"    ticket = {end}",
            ]
        for line in lines:
            source.line(line)
    candidate = source.finish("loop", f"loop of {label} w{warps} s{stages}", warps, stages)
    text = "\n\n".join([*functions.values(), candidate.kernel.text])
    return dataclasses.replace(candidate, kernel=dataclasses.replace(candidate.kernel, text=text))
