"""Writes a program, its arena and its chosen kernels down as the plain data of a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tensorkiln.backends.cuda.autotune.selection import Choice
from tensorkiln.backends.cuda.codegen.kernel import Tiles
from tensorkiln.backends.cuda.ir.counts import capacity, is_counted
from tensorkiln.backends.cuda.ir.index import Atom, Call, Dim, Expr, never_negative, product
from tensorkiln.backends.cuda.ir.steps import Program, Step
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, Stored
from tensorkiln.backends.cuda.kernels.access import traffic_of
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.walker import found_sizes
from tensorkiln.backends.cuda.passes.memory_planning import Arena
from tensorkiln.backends.cuda.passes.quantized_input import QuantizedReader
from tensorkiln.engine.cuda_plan import (
    Condition,
    GpuSegment,
    Integer,
    Kernel,
    Launch,
    Null,
    Pointer,
    Port,
    QuantizedInput,
    Scratch,
    Task,
    TensorMap,
)
from tensorkiln.engine.dtypes import ENCODED, HALVES, DType
from tensorkiln.engine.errors import BuildError
from tensorkiln.engine.sizes import Formula, Operator, Size
from tensorkiln.engine.weights import TensorStore


class Assembler:
    """Numbers the kernels across all segments of one plan."""

    def __init__(
        self, choices: Mapping[Step, list[Choice]], dimensions: Dimensions, store: TensorStore
    ) -> None:
        self._choices, self._dimensions, self._store = choices, dimensions, store
        self._used: dict[Dim, None] = {}
        self.kernels: dict[Kernel, int] = {}

    def segment(self, program: Program, arena: Arena, reader: QuantizedReader | None = None) -> GpuSegment:
        self._used = {}
        read = dict.fromkeys(stored for step in program.steps for stored in step.reads())
        constants = [stored for stored in read if stored.recipe is not None]
        found = found_sizes(program)
        outputs = tuple(self._port(stored, found) for stored in program.outputs)
        scratch = tuple(map(Scratch, (self._size(stored.nbytes) for stored in arena.tensors), arena.above))
        conditions = tuple(
            Condition(Formula("<=", (0, self._size(limit))), message)
            for limit, message in _limits(program).items()
            if not is_counted(limit)
        )
        for step in program.steps:
            self._task(step, (), defaultdict(int))
        inputs = self._with_owners([stored for stored in program.inputs if stored in read])
        numbers = {
            stored: n for n, stored in enumerate((*inputs, *program.outputs, *constants, *arena.tensors))
        }
        quantized = None
        if reader:
            index = program.steps.index(reader.replaced)
            task = self._task(reader.step, arena.after[index], numbers | {reader.source: 0})
            quantized = QuantizedInput(reader.levels, index, task)
        return GpuSegment(
            tuple(map(self._port, inputs)),
            outputs,
            tuple(stored.recipe.keep_in(self._store) for stored in constants if stored.recipe),
            scratch,
            tuple(
                self._task(step, after, numbers)
                for step, after in zip(program.steps, arena.after, strict=True)
            ),
            conditions,
            tuple(message for limit, message in program.conditions.items() if is_counted(limit)),
            arena.ceiling,
            arena.batch,
            quantized,
        )

    def _with_owners(self, inputs: list[Stored]) -> list[Stored]:
        """A segment learns each dimension from one of its own inputs, so one is added where none has it."""
        while True:
            for stored in inputs:
                self._port(stored)
            bound = {size.atom for stored in inputs for size in stored.shape}
            if (dim := next((dim for dim in self._used if dim not in bound), None)) is None:
                return inputs
            inputs = [*inputs, self._dimensions.owner(dim)]

    def _port(self, stored: Stored, found: Sequence[Expr] = ()) -> Port:
        if stored.dtype in ENCODED:
            raise BuildError(
                f"Tensor {stored.name!r} would pass between the GPU and the CPU as {stored.dtype}.",
                hint="--strict names the layers that have no GPU kernel. Cut the model there.",
            )
        places = tuple(found.index(size) if is_counted(size) else -1 for size in stored.shape)
        shape = tuple(map(self._size, stored.shape))
        return Port(stored.name, stored.dtype, shape, places if is_counted(*stored.shape) else ())

    def _task(self, step: Step, after: tuple[int, ...], numbers: Mapping[Stored, int]) -> Task:
        launches = []
        for choice in self._choices[step]:
            args = [self._argument(arg, numbers) for arg in choice.candidate.arguments]
            limits = [Formula("<=", (self._size(size), most)) for size, most in choice.up_to.items()]
            launches.append(
                Launch(
                    self.kernels.setdefault(choice.kernel, len(self.kernels)),
                    self._size(choice.candidate.blocks),
                    (*args, *[Null()] * choice.candidate.kernel.nulls),
                    choice.candidate.tactic,
                    _joined("*", limits or [1]),
                    choice.candidate.persistence,
                )
            )
        layers = tuple(dict.fromkeys(step.layers))
        return Task(
            layers,
            tuple(launches),
            after,
            self._size(step.macs),
            self._size(traffic_of(step)),
            precision_of(step).label,
        )

    def _argument(self, arg: Stored | Tiles | Expr, numbers: Mapping[Stored, int]) -> Pointer | Integer:
        if isinstance(arg, Tiles):
            sizes, strides = (tuple(map(self._size, each)) for each in (arg.sizes, arg.strides))
            return TensorMap(numbers[arg.stored], sizes, strides, arg.box)
        return Pointer(numbers[arg]) if isinstance(arg, Stored) else Integer(self._size(arg))

    def _size(self, size: Expr) -> Size:
        terms = [
            _joined("*", [*map(self._atom, atoms), *[factor] * (factor != 1 or not atoms)])
            for atoms, factor in capacity(size).terms
        ]
        return _joined("+", terms or [0])

    def _atom(self, atom: Atom) -> Size:
        if isinstance(atom, Call):
            return Formula(atom.op, (self._size(atom.left), self._size(atom.right)))
        assert isinstance(atom, Dim)
        self._used[atom] = None
        return atom.name


def _joined(op: Operator, sizes: Iterable[Size]) -> Size:
    args = tuple(sizes)
    return args[0] if len(args) == 1 else Formula(op, args)


def precision_of(step: Step) -> DType:
    """That of its products, or else of the widest tensor that it reads."""
    if step.macs != 0:
        return step.precision
    types = {stored.dtype for stored in step.reads() if stored.recipe is None}
    if types in ({DType.INT8}, {DType.FLOAT8}):
        return types.pop()
    return next(filter(types.__contains__, HALVES), DType.FLOAT32)


def _limits(program: Program) -> dict[Expr, str]:
    limits = dict(program.conditions)
    for step in program.steps:
        where = f"at the layer {step.layers[0]!r} " if step.layers else ""
        sizes = (step.size, *(product(stored.room) for stored in step.reads() + step.writes()))
        for count in map(capacity, sizes):
            if not never_negative(MOST_ELEMENTS - count):
                message = f"A tensor {where}would have over 2³¹ elements. Use a smaller batch or input."
                limits.setdefault(MOST_ELEMENTS - count, message)
    for limit, message in limits.items():
        if never_negative(-1 - limit):
            raise BuildError(message, hint="No input of the given shapes could run. Check --shape.")
    return limits
