"""The step of the kernel IR that repeats other steps, for Loop, Scan and the recurrent layers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensorkiln.backends.cuda.ir.index import Dim, Expr, Var
from tensorkiln.backends.cuda.ir.scalar import Scalar, node
from tensorkiln.backends.cuda.ir.steps import Procedure, Program, Store
from tensorkiln.backends.cuda.ir.storage import Stored, holders
from tensorkiln.engine.dtypes import DType


def gate(number: int) -> Scalar:
    """In a `Cell`: the product of the whole hidden state with this unit's weights for that gate."""
    return node("gate", DType.FLOAT32, detail=number)


def state(number: int) -> Scalar:
    """In a `Cell`: a value that this unit has carried over. The first is the hidden state."""
    return node("state", DType.FLOAT32, detail=number)


@dataclass(frozen=True)
class Cell:
    """A loop as each unit of a recurrent layer sees it, which lets a kernel keep the state in registers.

    The loop's axes are the direction, the sample and the unit. `weight` is a load for any `gate`, along
    `depth` in whole vectors. At each `time`, `stores` are made and `updates` become the state. Each of
    `buffers` has two places for a state: the first starts with it, and that of `trips % 2` ends with it.
    `operand` is such a buffer of the hidden state in the type of the weights.
    """

    time: Var
    depth: Var
    gate: Var
    weight: Scalar
    buffers: tuple[Stored, ...]
    operand: Stored
    updates: tuple[Scalar, ...]
    stores: tuple[Store, ...]

    @property
    def gates(self) -> int:
        return self.gate.extent.usual


@dataclass(eq=False, kw_only=True)
class Loop(Procedure):
    """Runs `body` for each `iteration` below `trips`, and below the number in `limit`, which it may lower.

    The body knows each buffer that outlives an iteration by `ports`: an input to read it and an output to
    write it, so that passes can treat the body as any other program. `counters` must start as zeros.
    `cell` says the same as the body, where it can.
    """

    iteration: Dim
    trips: Expr
    body: Program
    ports: dict[Stored, Stored]
    counters: Stored
    limit: Stored | None = None
    cell: Cell | None = None

    def outside(self, stored: Stored) -> Stored:
        return self.ports.get(stored, stored)

    def operands(self) -> tuple[Scalar, ...]:
        """The cell's, which may read what the body has folded or has computed ahead."""
        if (cell := self.cell) is None:
            return ()
        return (cell.weight, *cell.updates, *(store.value for store in cell.stores))

    def loads(self) -> list[Scalar]:
        return [*super().loads(), *(load for step in self.body.steps for load in step.loads())]

    def reads(self) -> list[Stored]:
        own = {stored for step in self.body.steps for stored in step.writes()}
        given = (stored for step in self.body.steps for stored in step.reads() if stored not in own)
        loaded = (load.stored for load in super().loads())
        return list(
            dict.fromkeys([*map(self.outside, given), *loaded, *self.updates, *holders([self.trips])])
        )

    def writes(self) -> list[Stored]:
        written = (self.outside(stored) for step in self.body.steps for stored in step.writes())
        return list(dict.fromkeys([*self.outputs, *written, self.counters]))


def with_bodies(program: Program) -> Iterator[Program]:
    """The bodies of the program's loops, innermost first, and then the program."""
    for step in program.steps:
        if isinstance(step, Loop):
            yield from with_bodies(step.body)
    yield program
