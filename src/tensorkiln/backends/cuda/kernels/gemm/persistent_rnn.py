"""A recurrent layer whose weights stay in registers and shared memory: see `persistent_rnn.cuh`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tensorkiln.backends.cuda.codegen.cxx.expressions import Arguments, Body, InexpressibleError, function
from tensorkiln.backends.cuda.codegen.cxx.unit import Unit
from tensorkiln.backends.cuda.codegen.kernel import Candidate
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.ir.counts import is_counted
from tensorkiln.backends.cuda.ir.index import Var, ceil_div, expr, exprs, extents
from tensorkiln.backends.cuda.ir.loops import Cell, Loop, state
from tensorkiln.backends.cuda.ir.scalar import Scalar, load, loads, node
from tensorkiln.backends.cuda.ir.steps import Store
from tensorkiln.backends.cuda.ir.storage import round_up
from tensorkiln.backends.cuda.targets import Target
from tensorkiln.engine.dtypes import HALVES, DType

_SAMPLES = _UNITS = 8  # of a warp
_MOST_WARPS = 20
_WORKING_REGISTERS = 96  # of a thread, for all but the weights
_FEWEST_SMS = 64  # a smaller GPU may have no group of SMs that holds a whole cluster
_OUTPUT = node("output", DType.FLOAT32)


@dataclass(frozen=True)
class Tactic:
    """`held` chunks of 32 columns of the weights are in registers."""

    cluster: int
    warps: int
    held: int

    @property
    def chunks(self) -> int:
        return self.cluster * self.warps // 4

    def shared_bytes(self, gates: int) -> int:
        return 2 * self.chunks * 512 + 16 + (self.chunks - self.held) * gates * self.warps * 512

    def __str__(self) -> str:
        return f"persistent rnn {self.cluster}x{self.warps * _UNITS}"


def tactics(step: Loop, target: Target, dims: Mapping[str, int]) -> list[Tactic]:
    cell = step.cell
    if cell is None or cell.weight.dtype not in HALVES or is_counted(step.trips, step.size):
        return []
    if (
        target.arch < (75 if cell.weight.dtype == DType.FLOAT16 else 80)
        or target.ptx
        or not nvrtc.serves(target)
    ):
        return []
    directions, samples, units = extents(dims, *([axis] for axis in step.axes))
    gates, costs = cell.gates, {}
    for cluster in (1, 2, 4, 8) if target.arch >= 90 and target.processors >= _FEWEST_SMS else (1,):
        warps = round_up(math.ceil(units / _UNITS / cluster), max(4 // cluster, 1))
        registers = min(512 // math.ceil(warps / 4) // 8 * 8, 255)
        held = min((registers - _WORKING_REGISTERS) // (4 * gates), cluster * warps // 4)
        tactic = Tactic(cluster, warps, held)
        if warps <= _MOST_WARPS and tactic.shared_bytes(gates) <= target.shared_bytes:
            blocks = directions * math.ceil(samples / _SAMPLES) * cluster
            costs[tactic] = _cycles(tactic, gates, math.ceil(blocks / target.processors))
    ranking = sorted(costs, key=costs.__getitem__)
    try:
        for tactic in ranking[:1]:
            write(step, tactic, target)
    except InexpressibleError:
        return []
    return ranking


def _cycles(tactic: Tactic, gates: int, each: int) -> float:
    """Of one time step, where an SM has `each` blocks. Four warps run at once."""
    loads = tactic.chunks + (tactic.chunks - tactic.held) * gates
    work = math.ceil(tactic.warps / 4) * (16 * loads + 8 * tactic.chunks * math.ceil(gates / 2) + 50 * gates)
    return (400 if tactic.cluster > 1 else 100) + each * work


def write(step: Loop, tactic: Tactic, target: Target) -> Candidate:
    cell, arguments = step.cell, Arguments()
    assert cell is not None
    directions, samples, units = (axis.extent for axis in step.axes)
    members = [*arguments.getters(samples=samples, steps=step.trips), *_members(step, cell, arguments)]
    constants = {
        "CLUSTER": tactic.cluster,
        "WARPS": tactic.warps,
        "HELD": tactic.held,
        "DIRECTIONS": directions.usual,
        "UNITS": units.usual,
        "GATES": cell.gates,
        "STATES": len(cell.updates),
        "CONSTANT_WEIGHTS": cell.weight.stored.role == "constant",
    }
    shared = tactic.shared_bytes(cell.gates)
    unit = Unit(
        "persistent_rnn", cell.weight.dtype, constants, members, tactic.warps, 1, shared, tactic.cluster
    )
    blocks = ceil_div(samples, _SAMPLES) * directions * tactic.cluster
    return unit.candidate(arguments, blocks, str(tactic), target)


def _members(step: Loop, cell: Cell, arguments: Arguments) -> list[str]:
    """What a thread does for one unit of one sample. All that a time step loads is fetched ahead of it."""
    names = ("direction", "sample", "unit")
    places = {axis: expr(Var(name, axis.extent)) for axis, name in zip(step.axes, names, strict=True)}
    at = ", ".join(f"int {name}" for name in names)
    outputs = [store.value for store in cell.stores]
    fetched = {each: f"fetched.x{n}" for n, each in enumerate(loads(*cell.updates, *outputs))}

    def held(value: Scalar) -> str | None:
        own = {"gate": f"gates[{value.detail}]", "state": f"state[{value.detail}]", "output": "output"}
        return own.get(value.op) or fetched.get(value)

    def assigning(header: str, targets: Iterable[str], values: Iterable[Scalar], body: Body) -> str:
        lines = [f"{target} {body.value(value)};" for target, value in zip(targets, values, strict=True)]
        return function(header, [*body.lines, *lines])

    def storing(header: str, stores: Iterable[tuple[Store, Scalar]]) -> str:
        body = Body(arguments, places, held)
        lines = [
            f"write({body.address(store.target, body.placed(store.target.offset(store.index)))}, "
            f"{body.value(value)});"
            for store, value in stores
        ]
        return function(header, [*body.lines, *lines])

    body, states = Body(arguments, places), [f"state[{n}] =" for n in range(len(cell.updates))]
    initial = [load(buffer, exprs([0, *step.axes])) for buffer in cell.buffers]
    last = [
        Store(buffer, exprs([step.trips % 2, *step.axes]), state(n)) for n, buffer in enumerate(cell.buffers)
    ]
    row = body.address(cell.weight.stored, body.placed(cell.weight.stored.offset(cell.weight.index)))
    fields = " ".join(f"{each.dtype.cxx} {name.removeprefix('fetched.')};" for each, name in fetched.items())
    return [
        f"  struct Fetched {{ {fields} }};",
        function(
            "const void* weights(int direction, int unit, int gate, int depth)",
            [f"return {row};"],
        ),
        assigning(f"void start({at}, float* state)", states, initial, Body(arguments, places)),
        assigning(
            f"void fetch({at}, int time, Fetched& fetched)",
            (f"{name} =" for name in fetched.values()),
            fetched,
            Body(arguments, places),
        ),
        assigning(
            f"float update({at}, int time, const Fetched& fetched, const float* gates, float* state)",
            [*states, "return"],
            [*cell.updates, (outputs or cell.updates)[0]],
            Body(arguments, places, held),
        ),
        storing(f"void put({at}, int time, float output)", ((store, _OUTPUT) for store in cell.stores)),
        storing(f"void finish({at}, const float* state)", ((store, store.value) for store in last)),
    ]
