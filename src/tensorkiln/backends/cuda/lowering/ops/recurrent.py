"""LSTM, GRU and RNN: one GEMM multiplies the inputs of all time steps, and a loop does the rest."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tensorkiln.backends.cuda.ir.index import Expr, Index, Var, expr, exprs, product
from tensorkiln.backends.cuda.ir.loops import Cell, gate, state
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, literal, position, select, widen
from tensorkiln.backends.cuda.ir.steps import Store
from tensorkiln.backends.cuda.ir.storage import Stored, constant, lanes, round_up
from tensorkiln.backends.cuda.lowering.loops import LoopBuilder
from tensorkiln.backends.cuda.lowering.node import Node, fixed, lowers
from tensorkiln.backends.cuda.lowering.ops.conv_matmul import batched, linear
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, concatenate, read
from tensorkiln.backends.cuda.lowering.weights import weights_of
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.query import RECURRENT
from tensorkiln.graph.recurrence import (
    BIAS,
    INITIAL,
    LENGTHS,
    PEEPHOLES,
    Equations,
    R,
    W,
    X,
    directions_of,
    equations_of,
)


@lowers(*RECURRENT)
def recurrent(node: Node) -> list[Tensor]:
    """Both directions share one loop, unless their activations differ."""
    if (equations := equations_of(node.source)) is None:
        raise UnsupportedError("its activations are not those that ONNX describes")
    layer = _Layer(node, equations[0])
    if len(set(equations)) == 1:
        y, *last = layer.run(equations[0], range(len(equations)))
    else:
        first, second = (layer.run(each, range(n, n + 1)) for n, each in enumerate(equations))
        y, *last = (concatenate(pair, pair[0].rank - 3) for pair in zip(first, second, strict=True))
    macs = product([layer.steps, layer.batch]) * (node[W].size + node[R].size)
    node.builder.program.gemms[node.name] = (node.float_type, macs.usual)
    if node.get("layout", 0):
        return [y.move_axis(2, 0), *(each.move_axis(1, 0) for each in last)]
    return [y, *last]


class _Layer:
    """A node's inputs, checked, and its products with the input. A state is [direction, sample, unit]."""

    def __init__(self, node: Node, equations: Equations) -> None:
        self.node, self.backwards = node, directions_of(node.source)
        self.hidden = hidden = node.get("hidden_size") or fixed(node[R].shape[-1], "the hidden size")
        if (x := self._time_first(node.floats(X))).rank != 3:
            raise UnsupportedError("its input does not have three axes")
        self.steps, self.batch, features = x.shape
        ways, width = len(self.backwards), equations.gates * hidden
        self._checked(W, ways, width, features)
        self._checked(R, ways, width, hidden)
        self.bias = self._checked(BIAS, ways, 2 * width)
        self.lengths = self._checked(LENGTHS, self.batch)
        self.peepholes = self._checked(PEEPHOLES, ways, 3 * hidden)
        self.initial = [self._checked(INITIAL + n, ways, self.batch, hidden) for n in range(equations.states)]
        self.inputs = self._projected(x, equations).reshape([self.steps, self.batch, ways, width])

    def _time_first(self, tensor: Tensor) -> Tensor:
        return tensor.move_axis(1, 0) if self.node.get("layout", 0) and tensor.rank == 3 else tensor

    def _checked(self, slot: int, *shape: Expr | int) -> Tensor | None:
        node = self.node
        if (tensor := node.optional(slot)) is None:
            return None
        if tensor.rank != len(shape):
            raise UnsupportedError(f"input {slot} does not have {len(shape)} axes")
        tensor = self._time_first(tensor) if slot in (INITIAL, INITIAL + 1) else tensor
        for size, wanted in zip(tensor.shape, exprs(shape), strict=True):
            node.builder.require_equal(size, wanted, f"Input {slot} of {node.label} has the wrong shape.")
        return tensor.view(shape, lambda index: index)

    def _projected(self, x: Tensor, equations: Equations) -> Tensor:
        """The input times the weights of every direction and gate, with the biases."""
        node, width = self.node, equations.gates * self.hidden
        columns = len(self.backwards) * width
        if (weights := weights_of(node.source.inputs[W])) is None:
            y = batched(node, x, node.floats(W).reshape([columns, node[W].shape[-1]]).transpose((1, 0)))
        else:
            y = linear(node, x, weights.as_floats().then("reshape", columns, weights.shape[-1]))
        if (bias := self.bias) is None:
            return y
        first, second = (bias.narrow(1, start, width) for start in (0, width))
        if equations.has_late_bias:
            zeros = Tensor((bias.shape[0], expr(self.hidden)), lambda _: literal(0))
            second = concatenate([second.narrow(1, 0, 2 * self.hidden), zeros], 1, seams=False)
        both = node.call("Add", first, second).reshape([columns])
        return node.builder.keep(node.call("Add", y, both))

    def _weights(self) -> Tensor:
        """R as tensor cores read it, with its last axis filled up to whole vectors."""
        node, dtype = self.node, self.node.float_type
        if (weights := weights_of(node.source.inputs[R])) is None:
            return node.builder.operand(node.floats(R), 2, dtype).map(widen)
        shape = (*weights.shape[:2], round_up(self.hidden, lanes(dtype)))
        return read(constant(weights.as_floats().recipe.then("pad", *shape).then("cast", dtype=dtype)))

    def run(self, equations: Equations, ways: range) -> list[Tensor]:
        """The outputs and the last state of the directions `ways`."""
        node, hidden = self.node, self.hidden
        shape = exprs([len(ways), self.batch, hidden])
        weights = self._weights().narrow(0, ways.start, len(ways))
        zeros = Tensor(shape, lambda _: literal(0))
        initial = [zeros if each is None else each.narrow(0, ways.start, len(ways)) for each in self.initial]
        y = Stored((self.steps, *shape), node.stored_type(0), (0, 2, 1, 3))

        def multiply(h: Tensor, gates: range) -> list[Tensor]:
            own = weights.narrow(1, gates.start * hidden, len(gates) * hidden).narrow(2, 0, hidden)
            sums = batched(node, operand if h is before[0] else h, own.transpose((0, 2, 1)))
            return [sums.narrow(2, n * hidden, hidden) for n in range(len(gates))]

        def with_operand(states: list[Tensor]) -> list[Tensor]:
            """A second copy of the hidden state, if tensor cores read it in another type."""
            narrow = states[0].map(lambda value: cast(value, node.float_type))
            return states if node.float_type == DType.FLOAT32 else [*states, narrow]

        loop = LoopBuilder(node.builder, self.steps, with_operand(initial))
        before = loop.state[: equations.states]
        operand = (loop.state[equations.states :] or before)[0]
        output, *new = self._advance(equations, ways, loop.iteration, before, multiply)
        loop.carry(with_operand(new))
        if node.wants(0):
            loop.store(output, y, self._time(ways, loop.iteration, expr(output.axes[0])))
        step, _, last = loop.finish(shape)
        if not equations.resets_first:
            cell = self._cell(equations, ways, exprs(step.axes), weights, loop.buffers, y)
            step.cell = cell if node.wants(0) else dataclasses.replace(cell, stores=())
        return [
            read(y),
            *(
                self._if_active(expr(0), each, zeros, ways, at_start=True)
                for each in last[: equations.states]
            ),
        ]

    def _cell(
        self, equations: Equations, ways: range, at: Index, weights: Tensor, buffers: list[Stored], y: Stored
    ) -> Cell:
        time, depth, shape = Var("time", self.steps), Var("depth", weights.shape[2]), y.shape[1:]

        def everywhere(value: Scalar) -> Tensor:
            return Tensor(shape, lambda _: value)

        def multiply(_: Tensor, gates: range) -> list[Tensor]:
            return [everywhere(gate(n)) for n in gates]

        before = [everywhere(state(n)) for n in range(equations.states)]
        output, *new = self._advance(equations, ways, expr(time), before, multiply)
        which = Var("gate", expr(equations.gates))
        return Cell(
            time,
            depth,
            which,
            cast(weights.at((at[0], expr(which) * self.hidden + at[2], expr(depth))), self.node.float_type),
            tuple(buffers[: equations.states]),
            (buffers[equations.states :] or buffers)[0],
            tuple(each.at(at) for each in new),
            (Store(y, (self._time(ways, expr(time), at[0]), *at), output.at(at)),),
        )

    def _time(self, ways: range, iteration: Expr, way: Expr) -> Expr:
        backwards = way if len(ways) == 2 else int(self.backwards[ways.start])
        return iteration + (self.steps - 1 - iteration * 2) * backwards

    def _advance(
        self,
        equations: Equations,
        ways: range,
        iteration: Expr,
        before: Sequence[Tensor],
        multiply: Callable[[Tensor, range], Sequence[Tensor]],
    ) -> list[Tensor]:
        """The output of one iteration, and then the state after it."""
        shape, hidden = before[0].shape, self.hidden

        def inputs(n: int) -> Tensor:
            return self.inputs.view(
                shape,
                lambda at: (
                    self._time(ways, iteration, at[0]),
                    at[1],
                    at[0] + ways.start,
                    at[2] + n * hidden,
                ),
            )

        def part(table: Tensor, n: int) -> Tensor:
            return table.view(shape, lambda at: (at[0] + ways.start, at[2] + n * hidden))

        peepholes = [] if self.peepholes is None else [part(self.peepholes, n) for n in range(3)]
        late_bias = part(self.bias, 5) if self.bias is not None and equations.has_late_bias else None
        gates = list(map(inputs, range(equations.gates)))
        new = equations.advance(self._apply, gates, before, multiply, peepholes, late_bias)
        pairs = zip([new[0], *new], [Tensor(shape, lambda _: literal(0)), *before], strict=True)
        return [self._if_active(iteration, *pair, ways) for pair in pairs]

    def _apply(self, op: str, *inputs: Tensor | float, **attributes: Any) -> Tensor:
        """Beside products in half precision, tanh need not be exact near 0, and takes half the time."""
        if op != "Tanh" or self.node.float_type == DType.FLOAT32:
            return self.node.call(op, *inputs, **attributes)
        return self.node.call("Mul", *inputs, 2.0).map(lambda x: apply("sigmoid", x) * 2.0 - 1.0)

    def _if_active(
        self, iteration: Expr, chosen: Tensor, other: Tensor, ways: range, *, at_start: bool = False
    ) -> Tensor:
        """`other` for the samples whose sequence ends before the time of that iteration, or is empty."""
        if (lengths := self.lengths) is None:
            return chosen

        def at(index: Index) -> Scalar:
            time = expr(0) if at_start else self._time(ways, iteration, index[0])
            active = apply("lt", position(time), cast(lengths.at(index[1:2]), DType.INT32))
            return select(active, chosen.at(index), other.at(index))

        return Tensor(chosen.shape, at)
