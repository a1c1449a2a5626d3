"""The equations of LSTM, GRU and RNN, written once for the GPU's lowering and for its simulation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.build import Builder, make_input
from tensorkiln.graph.edit import detach, take_over
from tensorkiln.graph.query import attribute, is_read, operand, static_shape

T = TypeVar("T")
Write = Callable[..., T]  # applies an operator of ONNX, as a `Builder` does
# The slots of a recurrent node's inputs.
X, W, R, BIAS, LENGTHS, INITIAL, PEEPHOLES = 0, 1, 2, 3, 4, 5, 7

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each activation takes so many of the node's alphas and betas, and has these defaults for them.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
}


@dataclass(frozen=True)
class Activation:
    op: str
    parameters: tuple[float, ...]

    def apply(self, b: Write[T], x: T) -> T:
        if self.op == "Affine":
            return b("Add", b("Mul", x, self.parameters[0]), self.parameters[1])
        if self.op == "ScaledTanh":
            return b("Mul", b("Tanh", b("Mul", x, self.parameters[1])), self.parameters[0])
        return b(self.op, x, **dict(zip(("alpha", "beta"), self.parameters, strict=False)))


@dataclass(frozen=True)
class Equations:
    """Those of one direction of a node."""

    op: str
    activations: tuple[Activation, ...]
    clip: float | None
    coupled: bool  # an LSTM's forget gate is 1 less its input gate
    resets_first: bool  # a GRU resets its state ahead of the last gate's product, which then waits for it

    @property
    def gates(self) -> int:
        return _GATES[self.op]

    @property
    def states(self) -> int:
        return 2 if self.op == "LSTM" else 1

    def advance(
        self,
        b: Write[T],
        inputs: Sequence[T],
        state: Sequence[T],
        multiply: Callable[[T, range], Sequence[T]],
        peepholes: Sequence[T] = (),
        late_bias: T | None = None,
    ) -> list[T]:
        """The state after one time step, of which the first tensor is the output.

        `inputs` has each gate's product with the input, with its biases. `multiply` gives the products of a
        hidden state with the recurrent weights of some gates. `late_bias` is the one that a GRU resets.
        """

        def gate(activation: int, *terms: T) -> T:
            total = b("Sum", *terms)
            clipped = total if self.clip is None else b("Clip", total, -self.clip, self.clip)
            return self.activations[activation].apply(b, clipped)

        hidden = state[0]
        sums = multiply(hidden, range(2 if self.resets_first else self.gates))
        if self.op == "RNN":
            return [gate(0, inputs[0], sums[0])]
        if self.op == "GRU":
            update, reset = (gate(0, inputs[n], sums[n]) for n in range(2))
            if self.resets_first:
                (carried,) = multiply(b("Mul", reset, hidden), range(2, 3))
            else:
                carried = b("Mul", reset, sums[2] if late_bias is None else b("Add", sums[2], late_bias))
            new = gate(1, inputs[2], carried)
            return [b("Add", new, b("Mul", update, b("Sub", hidden, new)))]

        def peeping(n: int, cell: T) -> T:
            return gate(0, inputs[n], sums[n], *(b("Mul", each, cell) for each in peepholes[n : n + 1]))

        admit = peeping(0, state[1])
        forget = b("Sub", 1.0, admit) if self.coupled else peeping(2, state[1])
        cell = b("Add", b("Mul", forget, state[1]), b("Mul", admit, gate(1, inputs[3], sums[3])))
        return [b("Mul", peeping(1, cell), self.activations[2].apply(b, cell)), cell]

    @property
    def has_late_bias(self) -> bool:
        return self.op == "GRU" and not self.resets_first


def directions_of(node: ir.Node) -> list[bool]:
    """For each of the node's directions, whether it runs backwards."""
    return {"reverse": [True], "bidirectional": [False, True]}.get(attribute(node, "direction"), [False])


def equations_of(node: ir.Node) -> list[Equations] | None:
    """One for each direction. None if the node names too few activations, or one that ONNX does not have."""
    usual, count = _USUAL_ACTIVATIONS[node.op_type], len(directions_of(node))
    known = {name.lower(): name for name in _PARAMETERS}
    names = [name.lower() for name in attribute(node, "activations") or usual * count]
    if len(names) < len(usual) * count or not known.keys() >= {*names}:
        return None
    given = [iter(attribute(node, f"activation_{letter}", ())) for letter in ("alpha", "beta")]
    found = (Activation(known[name], tuple(map(next, given, _PARAMETERS[known[name]]))) for name in names)
    return [
        Equations(
            node.op_type,
            tuple(next(found) for _ in usual),
            attribute(node, "clip"),
            bool(attribute(node, "input_forget", 0)),
            node.op_type == "GRU" and not attribute(node, "linear_before_reset", 0),
        )
        for _ in range(count)
    ]


def write_as_scans(node: ir.Node, rounded: Callable[[Builder, ir.Value], ir.Value]) -> None:
    """Replaces the node with a Scan for each direction, which applies `rounded` to what R multiplies."""
    if (equations := equations_of(node)) is None:
        return
    b, batch_first = Builder.before(node), attribute(node, "layout", 0)
    given = {slot: operand(node, slot) for slot in range(PEEPHOLES + 1)}
    for slot in (X, INITIAL, INITIAL + 1) if batch_first else ():
        given[slot] = given[slot] and b("Transpose", given[slot], perm=[1, 0, 2])
    scans = []
    for direction, (each, backwards) in enumerate(zip(equations, directions_of(node), strict=True)):
        own = {
            slot: value if slot in (X, LENGTHS) else b("Gather", value, direction)
            for slot, value in given.items()
            if value is not None
        }
        hidden = attribute(node, "hidden_size") or (static_shape(given[R]) or [0])[-1]
        scans.append(_scan(b, each, own, hidden, backwards, rounded))
    for slot, old in enumerate(node.outputs):
        if is_read(old):
            axis = int(slot == 0)
            new = b("Concat", *(b("Unsqueeze", scan[slot], [axis]) for scan in scans), axis=axis)
            order = [1, 0, 2] if slot else [2, 0, 1, 3]
            take_over(old, b("Transpose", new, perm=order) if batch_first else new)
    assert node.graph is not None
    detach(node)
    node.graph.remove(node)


def _scan(
    b: Builder,
    equations: Equations,
    given: dict[int, ir.Value],
    hidden: int,
    backwards: bool,
    rounded: Callable[[Builder, ir.Value], ir.Value],
) -> list[ir.Value]:
    """The outputs at every time step, and then the last state."""

    def by_gate(b: Builder, x: ir.Value, count: int) -> list[ir.Value]:
        return b.several(count, "Split", x, [hidden] * count, axis=-1)

    x, late_bias, width = given[X], None, hidden * equations.gates
    inputs = b("MatMul", x, b("Transpose", given[W]))
    if BIAS in given:
        first, second = b.several(2, "Split", given[BIAS], [width, width])
        if equations.has_late_bias:
            early, late_bias = b.several(2, "Split", second, [2 * hidden, hidden])
            second = b("Pad", early, [0, hidden])
        inputs = b("Add", inputs, b("Add", first, second))
    peepholes = by_gate(b, given[PEEPHOLES], 3) if PEEPHOLES in given else []
    zeros = b("ConstantOfShape", b("Concat", b("Shape", x, start=1, end=2), [hidden], axis=0))
    initial = [given.get(INITIAL + n, zeros) for n in range(equations.states)]
    scanned = [inputs]
    if LENGTHS in given:
        times = b("Unsqueeze", b("Range", 0, b("Gather", b("Shape", x), 0), 1), [1, 2])
        lengths = b("Unsqueeze", b("Cast", given[LENGTHS], to=ir.DataType.INT64), [1])
        scanned.append(b("Less", times, lengths))

    inner = Builder(f"{b.scope}/body", b.opsets, strict=False)
    state = [make_input(f"{inner.scope}/state{n}", [None, hidden]) for n in range(equations.states)]
    rows = [make_input(f"{inner.scope}/inputs", [None, width])]
    rows += [make_input(f"{inner.scope}/active", [None, 1], ir.DataType.BOOL)] * (LENGTHS in given)

    def multiply(h: ir.Value, gates: range) -> list[ir.Value]:
        weights = b("Transpose", b("Slice", given[R], [gates.start * hidden], [gates.stop * hidden]))
        return by_gate(inner, inner("MatMul", rounded(inner, h), weights), len(gates))

    gates = by_gate(inner, rows[0], equations.gates)
    new = equations.advance(inner, gates, state, multiply, peepholes, late_bias)
    output = inner("Where", rows[1], new[0], 0.0) if LENGTHS in given else inner("Identity", new[0])
    if LENGTHS in given:
        new = [inner("Where", rows[1], *pair) for pair in zip(new, state, strict=True)]
    *last, outputs = b.several(
        len(state) + 1,
        "Scan",
        *initial,
        *scanned,
        body=ir.Graph([*state, *rows], [*new, output], nodes=inner.nodes, name="body"),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(backwards)] * len(scanned),
        scan_output_directions=[int(backwards)],
    )
    if LENGTHS in given:
        last = [b("Where", b("Greater", lengths, np.int64(0)), each, 0.0) for each in last]
    return [outputs, *last]
