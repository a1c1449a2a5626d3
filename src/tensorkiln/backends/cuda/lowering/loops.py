"""Gathers the steps of one iteration into a `Loop`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from tensorkiln.backends.cuda.ir.counts import capacity, counts_in
from tensorkiln.backends.cuda.ir.index import Dim, Expr, Shape, expr, exprs, highest, total, variables
from tensorkiln.backends.cuda.ir.loops import Loop
from tensorkiln.backends.cuda.ir.scalar import Scalar, as_position, cast, literal, position, walk
from tensorkiln.backends.cuda.ir.steps import Map, Program, Routine, Step, Store
from tensorkiln.backends.cuda.ir.storage import Stored, dense
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError, read
from tensorkiln.engine.dtypes import DType

_COUNTERS = 32  # two are used, each in a cache line of its own


class LoopBuilder:
    """Every step that `builder` gets from now until `finish` belongs to an iteration, if it depends on one.

    A carried tensor has two places, which take turns at being read and written. With `at_most`, the loop
    ends after so many iterations, or after one in which `stop_unless` gets False.
    """

    def __init__(
        self, builder: Builder, trips: Expr, initial: Sequence[Tensor], at_most: Scalar | None = None
    ) -> None:
        self._builder, self.trips = builder, trips
        self._dim = Dim(builder.new_name(), 0, max(highest(trips) - 1, 0), 0)
        self.iteration = expr(self._dim)
        self._ports: dict[Stored, Stored] = {}
        self._counters = dense(exprs([_COUNTERS]), DType.INT64)
        builder.write(Tensor(self._counters.shape, lambda _: literal(0, DType.INT64)), self._counters)
        self._limit = None if at_most is None else dense((), DType.INT32)
        if self._limit is not None and at_most is not None:
            builder.add(Map(axes=(), stores=[Store(self._limit, (), at_most)], overwrites=True))
        self.buffers = [dense((expr(2), *tensor.shape), tensor.dtype) for tensor in initial]
        for tensor, buffer in zip(initial, self.buffers, strict=True):
            builder.write(tensor.reshape([1, *tensor.shape]), buffer)
        self.state = [
            row_of(read(self._port(buffer, "input")), self.iteration % 2) for buffer in self.buffers
        ]
        self._first, self._conditions = len(builder.program.steps), set(builder.program.conditions)
        self._copies = builder.remembered()

    def _port(self, stored: Stored, role: str) -> Stored:
        port = dataclasses.replace(stored, role="input" if role == "input" else "output")
        self._ports[port] = stored
        return port

    def place(self, backwards: bool) -> Expr:
        return self.trips - 1 - self.iteration if backwards else self.iteration

    def carry(self, tensors: Sequence[Tensor]) -> None:
        """Gives the next iteration its state."""
        for tensor, buffer in zip(tensors, self.buffers, strict=True):
            if tensor.rank + 1 != len(buffer.shape):
                raise UnsupportedError("a tensor changes its rank from one iteration to the next")
            for size, first in zip(tensor.shape, buffer.shape[1:], strict=True):
                if size.usual != first.usual:
                    raise UnsupportedError("a tensor changes its shape from one iteration to the next")
                self._builder.require_equal(size, first, "A loop's state must keep its shape.")
            self.store(tensor.view(buffer.shape[1:], lambda index: index), buffer, (self.iteration + 1) % 2)

    def store(self, tensor: Tensor, target: Stored, row: Expr) -> None:
        """Writes `target[row]`. The row may depend on the axes of `tensor`."""
        store = Store(self._port(target, "output"), (row, *exprs(tensor.axes)), tensor.element)
        axes = tuple(tensor.axes[axis - 1] for axis in target.order if axis)
        self._builder.add(Map(axes=axes, stores=[store]))

    def stop_unless(self, going: Scalar) -> None:
        assert self._limit is not None
        stops = -as_position(cast(going, DType.INT32))
        store = Store(self._port(self._limit, "output"), (), position(self.iteration + 1), (stops,))
        self._builder.add(Map(axes=(), stores=[store], overwrites=True))

    def finish(self, shape: Shape = ()) -> tuple[Loop, Expr, list[Tensor]]:
        """The step, which has axes of that shape, the number of iterations that ran, and the last state."""
        program = self._builder.program
        steps = program.steps[self._first :]
        varying = self._varying(steps)
        body = [step for step in steps if not varying.isdisjoint(step.writes())]
        self._check(body, varying)
        program.steps[self._first :] = [step for step in steps if step not in body]
        self._builder.forget_all_but(self._copies)
        inputs, outputs = (
            [port for port in self._ports if port.role == role] for role in ("input", "output")
        )
        loop = Loop(
            axes=variables("i", shape),
            outputs=tuple(dict.fromkeys(self._ports.values())),
            updates=(*self.buffers, self._counters, *filter(None, [self._limit])),
            iteration=self._dim,
            trips=self.trips,
            body=Program(inputs, outputs, body),
            ports=self._ports,
            counters=self._counters,
            limit=self._limit,
            macs=total(step.macs for step in body) * (self.trips if self._limit is None else 1),
            precision=next((step.precision for step in body if step.macs != 0), DType.FLOAT32),
        )
        self._builder.add(loop)
        ran = self.trips if self._limit is None else self._builder.count_in(self._limit, self.trips)
        return loop, ran, [row_of(read(buffer), ran % 2) for buffer in self.buffers]

    def _varying(self, steps: Sequence[Step]) -> set[Stored]:
        """The buffers that depend on the iteration. Steps that write none run once, ahead of the loop."""
        varying = set(self._ports)
        varying.update(*(step.writes() for step in steps if _is_random(step) or self._counts(_sizes(step))))
        while more := {
            stored
            for step in steps
            if not varying.isdisjoint(step.reads() + step.writes())
            for stored in step.writes()
            if stored not in varying
        }:
            varying |= more
        return varying

    def _counts(self, sizes: Iterable[Expr]) -> bool:
        return any(self._dim in size.leaves for size in sizes)

    def _check(self, body: Sequence[Step], varying: set[Stored]) -> None:
        """The host lays memory out and checks sizes once, so neither can follow the iteration."""
        conditions = [limit for limit in self._builder.program.conditions if limit not in self._conditions]
        lasting = [*conditions, *(size for port in self._ports for size in port.shape)]
        sizes = [axis.extent for step in body for axis in step.axes + step.loop()]
        sizes += [size for stored in varying for size in stored.shape]
        if self._counts([*lasting, *sizes, *map(capacity, sizes)]) or any(
            count.holder in varying for count in counts_in(lasting)
        ):
            raise UnsupportedError("a size changes from one iteration to the next")
        if any(isinstance(step, Routine) and "program_id" in step.library for step in body):
            raise UnsupportedError("its body has a kernel that needs a launch of its own")


def row_of(x: Tensor, row: Expr) -> Tensor:
    return x.view(x.shape[1:], lambda index: (row, *index))


def _is_random(step: Step) -> bool:
    inner = step.body.steps if isinstance(step, Loop) else ()
    return (isinstance(step, Routine) and step.is_random) or any(map(_is_random, inner))


def _sizes(step: Step) -> Iterator[Expr]:
    """Every size and index that the step uses."""
    yield from step.sizes(walk(*step.roots()))
    if isinstance(step, Routine):
        yield from (each for each in step.arguments if isinstance(each, Expr))
    if isinstance(step, Loop):
        yield step.trips
        yield from (size for inner in step.body.steps for size in _sizes(inner))
