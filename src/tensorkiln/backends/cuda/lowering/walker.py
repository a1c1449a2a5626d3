"""Lowers nodes one after another into one program."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.counts import Count, capacity, counts_in, is_counted, settled
from tensorkiln.backends.cuda.ir.index import Expr, expr, exprs, never_negative, product
from tensorkiln.backends.cuda.ir.scalar import Scalar, apply, cast, rebuild, rewrite
from tensorkiln.backends.cuda.ir.steps import Map, Program, Store
from tensorkiln.backends.cuda.ir.storage import MOST_ELEMENTS, Stored, constant, dense
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions, count_port
from tensorkiln.backends.cuda.lowering.node import RULES, Node, check_types, kernel_type, readers_of
from tensorkiln.backends.cuda.lowering.ops.custom import call_kernel
from tensorkiln.backends.cuda.lowering.ops.movement import sizes_tensor
from tensorkiln.backends.cuda.lowering.shape_values import size_in
from tensorkiln.backends.cuda.lowering.tensor import (
    Tensor,
    UnreadSizesError,
    UnsettledError,
    UnsupportedError,
    read,
)
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.precision import PrecisionPlan
from tensorkiln.graph.query import QDQ, is_read, is_weight, outer_inputs
from tensorkiln.runtime.operators import find_operator

_MOST_VALUES = 200
_USUAL_ELEMENTS = 2**22  # of a tensor whose whole shape is data
_MOST_SPARE_ELEMENTS = 2**29


class Walker:
    """A tensor that needs no memory, such as a shape, goes into `free`, which a plan's programs share."""

    def __init__(
        self,
        dimensions: Dimensions,
        free: dict[ir.Value, Tensor],
        plan: PrecisionPlan,
        *,
        fuses_attention: bool,
    ) -> None:
        self._dimensions, self._free, self._plan = dimensions, free, plan
        self._builder = Builder(dimensions.count_names, fuses_attention=fuses_attention)
        self._tensors: dict[ir.Value, Tensor] = {}
        self._computed: set[ir.Value] = set()
        self._unplaced: dict[ir.Value, list[str]] = {}  # layers that no step has computed yet
        self._counts: dict[Count, None] = {}  # those that a later segment may ask for
        self._sent: dict[Scalar, Expr] = {}
        self._sizes_read = dict(dimensions.sizes_read)
        self.nodes: list[ir.Node] = []

    def lower(self, node: ir.Node) -> None:
        """Raises `UnsupportedError`, and then leaves the program as good as it was."""
        program = self._builder.program
        steps, conditions = len(program.steps), dict(program.conditions)
        try:
            results = self._results(node, node)
            self._check_room(node, results.values(), steps)
        except UnsupportedError as error:
            program.conditions = conditions
            if not isinstance(error, UnreadSizesError):
                raise
            self._send_to_host(node, error)
            raise UnsettledError from None
        layers = [name for value in node.inputs if value for name in self._unplaced.get(value, [])]
        layers = list(dict.fromkeys([*layers, *[node.name or ""] * is_layer(node)]))
        for value, tensor in results.items():
            tensor = self._remember(value, tensor)
            self._dimensions.learn(value, tensor.shape)
            self._counts.update(dict.fromkeys(counts := counts_in(_sizes_of(tensor))))
            if not tensor.sources:
                self._free[value] = _settled(tensor) if counts else tensor
        for step in program.steps[steps:]:
            prepares = isinstance(step, Map) and step is not program.steps[-1] and layers[:-1]
            step.layers += layers[:-1] if prepares else layers[-1:] if step.macs != 0 else layers[:]
        self._unplaced.update(dict.fromkeys(results, [] if len(program.steps) > steps else layers))
        self.nodes.append(node)

    @property
    def is_empty(self) -> bool:
        return not (self.nodes or self._counts)

    def _send_to_host(self, node: ir.Node, wanted: UnreadSizesError) -> None:
        """Makes a count of each value that is data, for the host to read when this segment ends."""
        if wanted.key in self._dimensions.sizes_read:
            return
        sizes, message = [], f"{node.op_type} {node.name!r} is given a size or an axis that it cannot have."
        usual = round(_USUAL_ELEMENTS ** (1 / len(wanted.values)))
        for value in wanted.values:
            if (size := size_in(value)) is None:
                value = cast(value, DType.INT64)
                if value not in self._sent:
                    self._sent[value] = self._builder.count(value, expr(MOST_ELEMENTS), usual)
                    wrong = apply("or", apply("lt", value, 0), apply("gt", value, MOST_ELEMENTS))
                    self._builder.require(-self._builder.count(wrong, expr(1)), message)
                size = self._sent[value]
            self._counts.update(dict.fromkeys(counts_in([size])))
            sizes.append(settled(size))
        self._dimensions.sizes_read[wanted.key] = sizes

    def _remember(self, value: ir.Value, tensor: Tensor) -> Tensor:
        if len(tensor.values) > _MOST_VALUES:
            tensor = self._builder.keep(tensor)
        self._computed.add(value)
        self._tensors[value] = self._builder.cheap(tensor) if readers_of(value) > 1 else tensor
        return self._tensors[value]

    def _check_room(self, node: ir.Node, results: Iterable[Tensor], first_step: int) -> None:
        """Kernels cannot wait for a check of a count, and a buffer must hold the most that it can be."""
        given = (self._tensors[value] for value in outer_inputs(node) if value in self._tensors)
        shapes = [tensor.shape for tensor in results]
        shapes += [
            stored.room for step in self._builder.program.steps[first_step:] for stored in step.writes()
        ]
        for shape in (shape for shape in shapes if is_counted(*shape)):
            safe = all(never_negative(size) for size in shape if is_counted(size))
            if safe and capacity(product(shape)).usual <= _MOST_SPARE_ELEMENTS:
                continue
            if any(counts_in(_sizes_of(tensor)) for tensor in given):
                raise UnsettledError
            if not safe:
                raise UnsupportedError("a size depends on the data")

    def _outputs_of(self, graph: ir.Graph, outermost: ir.Node, *inputs: Tensor) -> list[Tensor]:
        self._tensors.update(zip(graph.inputs, inputs, strict=True))
        for node in graph:
            for value, tensor in self._results(node, outermost).items():
                self._remember(value, tensor)
        return [self.tensor_of(value) for value in graph.outputs]

    def _results(self, node: ir.Node, outermost: ir.Node) -> dict[ir.Value, Tensor]:
        rule = RULES.get(node.op_type) if node.domain in ("", "ai.onnx") else None
        if (operator := find_operator(node.domain, node.op_type)) is not None:
            rule = functools.partial(call_kernel, operator)
        if rule is None:
            raise UnsupportedError(f"{node.op_type} has no GPU kernel")
        used = list(filter(is_read, node.outputs))
        check_types(node)
        operands = self._plan.operands.get(node, DType.FLOAT32)
        readers = self.tensor_of, self._computed.__contains__, self._outputs_of, self._plan.stored
        given = rule(Node(node, outermost, self._builder, operands, *readers, self._sizes_read))
        results = dict(zip(node.outputs, [given] if isinstance(given, Tensor) else given, strict=False))
        if any(value not in results for value in used):
            raise UnsupportedError(f"the GPU kernel of {node.op_type} does not give all its outputs")
        for tensor in results.values():
            _ = tensor.element  # a rule may refuse only when it is asked for a value
        return {value: self._as_planned(value, results[value]) for value in used}

    def _as_planned(self, value: ir.Value, tensor: Tensor) -> Tensor:
        return (
            self._builder.round_to_half(tensor, self._plan.half_type) if value in self._plan.half else tensor
        )

    def tensor_of(self, value: ir.Value) -> Tensor:
        if value in self._tensors or value in self._free:
            return self._tensors.get(value) or self._free[value]
        dtype = kernel_type(value.dtype if value.const_value is None else value.const_value.dtype)
        producer = value.producer()
        if value.const_value is not None:
            self._free[value] = read(constant(value.const_value.numpy()))
        elif producer is not None and is_constant(producer):
            self._free.update(self._results(producer, producer))
        else:
            self._tensors[value] = self._as_planned(value, read(self._port(value, dtype)))
        return self.tensor_of(value)

    def _port(self, value: ir.Value, dtype: DType) -> Stored:
        stored = dense(self._dimensions.shape_of(value), dtype, "input", value.name or "")
        self._builder.program.inputs.append(stored)
        return stored

    def finish(self, outputs: Iterable[ir.Value], *, last: bool) -> Program:
        program = self._builder.program
        for value in outputs:
            tensor, steps = self.tensor_of(value), len(program.steps)
            program.outputs.append(dense(tensor.shape, kernel_type(value.dtype), "output", value.name or ""))
            self._builder.write(tensor, program.outputs[-1])
            for step in program.steps[steps:]:
                step.layers = self._unplaced.get(value, [])[:]
        program.outputs += [] if last else [count_port(count, "output") for count in self._counts]
        if program.outputs and (sizes := found_sizes(program)):
            found, name = sizes_tensor(sizes), f"__sizes:{program.outputs[0].name}"
            program.outputs.append(port := dense(found.shape, DType.INT32, "output", name))
            self._builder.add(Map(axes=found.axes, stores=[Store(port, exprs(found.axes), found.element)]))
        return program


def found_sizes(program: Program) -> list[Expr]:
    """What the host reads after a run: the conditions on counts, then the outputs' sizes that have counts."""
    sizes = [*program.conditions, *(size for stored in program.outputs for size in stored.shape)]
    return list(filter(is_counted, dict.fromkeys(sizes)))


def _sizes_of(tensor: Tensor) -> list[Expr]:
    """Its shape and, where it needs no memory, the sizes in its values."""
    return [*tensor.shape, *(at for value in ([] if tensor.sources else tensor.values) for at in value.index)]


def _settled(tensor: Tensor) -> Tensor:
    def rule(_: Scalar, value: Scalar) -> Scalar:
        return rebuild(value, list(value.args), tuple(map(settled, value.index)))

    return Tensor(tuple(map(settled, tensor.shape)), lambda index: rewrite(tensor.at(index), {}, rule))


def is_constant(node: ir.Node) -> bool:
    """Whether the node only gives a weight its real value. Each segment that needs it has its own copy."""
    return is_weight(node.outputs[0]) and not node.outputs[0].is_graph_output()


def is_layer(node: ir.Node) -> bool:
    return node.op_type not in QDQ and not is_constant(node)
