"""If, Loop and Scan.

A CUDA graph cannot skip a kernel, so both branches of an If run and each output picks one (predication). A
loop is one step, with the steps of its body inside.
"""

from __future__ import annotations

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.index import Expr, expr, exprs, maximum, minimum, never_negative
from tensorkiln.backends.cuda.ir.scalar import cast, clip, literal, position, select, within
from tensorkiln.backends.cuda.ir.storage import dense
from tensorkiln.backends.cuda.lowering.loops import LoopBuilder, row_of
from tensorkiln.backends.cuda.lowering.node import Node, lowers
from tensorkiln.backends.cuda.lowering.shape_values import elements_of, flag_of, size_in
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.query import argument, rank, scalar

_FAR = 2**30
_MOST_TRIPS = 2**31 - 1
_MOST_ROWS = 2**16


@lowers("If")
def branch(node: Node) -> list[Tensor]:
    test = elements_of(node.builder.cheap(node[0]))[0]
    try:
        flag = flag_of(test)
    except UnsupportedError:
        flag = node.builder.count(test, expr(1))
    if flag.number is not None:
        return node.outputs_of(node.get("then_branch" if flag.number else "else_branch"), node.outermost)
    pairs = zip(_guarded(node, "then_branch", flag), _guarded(node, "else_branch", 1 - flag), strict=True)
    return [_chosen(flag, first, second) for first, second in pairs]


def _guarded(node: Node, name: str, taken: Expr) -> list[Tensor]:
    """What a branch requires of the shapes counts only when it is taken."""
    program = node.builder.program
    before, first = dict(program.conditions), len(program.steps)
    outputs = node.outputs_of(node.get(name), node.outermost)
    sizes = [axis.extent for step in program.steps[first:] for axis in step.axes]
    if not all(map(never_negative, [*sizes, *(size for output in outputs for size in output.shape)])):
        raise UnsupportedError("a branch cannot run on every input that the other takes")
    added, program.conditions = program.conditions.items() - before.items(), before
    for limit, message in sorted(added, key=repr):
        node.builder.require(limit * taken, message)
    return outputs


def _chosen(flag: Expr, first: Tensor, second: Tensor) -> Tensor:
    if first.rank != second.rank:
        raise UnsupportedError("its branches give tensors of different ranks")
    shape = tuple(
        a if a == b else maximum(minimum(a, flag * _FAR), minimum(b, (1 - flag) * _FAR))
        for a, b in zip(first.shape, second.shape, strict=True)
    )
    if first.size == 0 or second.size == 0:
        return (second if first.size == 0 else first).view(shape, lambda index: index)
    return Tensor(shape, lambda index: within([flag - 1], first.at(index), second.at(index)))


@lowers("Loop")
def loop(node: Node) -> list[Tensor]:
    body, limit, condition = node.get("body"), node.optional(0), node.optional(1)
    initial = [node[slot] for slot in range(2, len(node.source.inputs))]
    most = literal(_MOST_TRIPS, DType.INT64) if limit is None else clip(elements_of(limit)[0], 0, _MOST_TRIPS)
    if condition is not None:
        most = select(elements_of(condition)[0], most, 0)
    stacks = any(map(node.wants, range(len(initial), len(node.source.outputs))))
    may_stop, known = not _always_goes_on(body), size_in(most)
    if stacks and may_stop:  # the limit is the room for the rows, and is often far more than is meant
        known = None if limit is None else size_in(elements_of(limit)[0])
        if known is None or known.usual > _MOST_ROWS:
            raise UnsupportedError("it stacks its results, and has no limit to its number of iterations")
        known = maximum(known, 0)
    elif stacks:
        (known,) = node.read_sizes([most], "trips")
    at_most = cast(most, DType.INT32) if may_stop or known is None else None
    steps = LoopBuilder(node.builder, expr(_MOST_TRIPS) if known is None else known, initial, at_most)
    given = (cast(position(steps.iteration), DType.INT64), literal(True, DType.BOOL))
    counters = (
        Tensor(exprs([1] * (rank(value) or 0)), lambda _, each=each: each)  # type: ignore[misc]
        for value, each in zip(body.inputs, given, strict=False)
    )
    going, *results = node.outputs_of(body, node.outermost, *counters, *steps.state)
    if may_stop:
        steps.stop_unless(elements_of(going)[0])
    return _finished(node, steps, results, [False] * len(results))


def _always_goes_on(body: ir.Graph) -> bool:
    going = body.outputs[0]
    while (source := argument(going, "Identity")) is not None:
        going = source
    return going is body.inputs[1] or bool(scalar(going))


@lowers("Scan")
def scan(node: Node) -> list[Tensor]:
    count = node.get("num_scan_inputs")
    initial, scanned = node.all()[:-count], map(node.builder.cheap, node.all()[-count:])
    inputs = [
        x.move_axis(axis, 0)
        for x, axis in zip(scanned, node.get("scan_input_axes", [0] * count), strict=True)
    ]
    trips, stacked = inputs[0].shape[0], len(node.source.outputs) - len(initial)
    for x in inputs:
        node.builder.require_equal(x.shape[0], trips, f"The inputs of {node.label} must be of one length.")
    steps = LoopBuilder(node.builder, trips, initial)
    backwards = node.get("scan_input_directions", [0] * count)
    rows = (row_of(x, steps.place(bool(way))) for x, way in zip(inputs, backwards, strict=True))
    results = node.outputs_of(node.get("body"), node.outermost, *steps.state, *rows)
    outputs = _finished(node, steps, results, node.get("scan_output_directions", [0] * stacked))
    axes = node.get("scan_output_axes", [0] * stacked)
    moved = (y.move_axis(0, axis) for y, axis in zip(outputs[len(initial) :], axes, strict=True))
    return [*outputs[: len(initial)], *moved]


def _finished(node: Node, steps: LoopBuilder, results: list[Tensor], backwards: list[bool]) -> list[Tensor]:
    """The last state, and then the stack of each other result. One that nothing reads stays empty."""
    kept, stacks = len(steps.state), []
    steps.carry(results[:kept])
    for slot, (row, way) in enumerate(zip(results[kept:], backwards, strict=False), kept):
        stacks.append(dense((steps.trips, *row.shape), row.dtype))
        if node.wants(slot):
            steps.store(row, stacks[-1], steps.place(bool(way)))
    _, ran, last = steps.finish()
    return [*last, *(read(stack).narrow(0, 0, ran) for stack in stacks)]
