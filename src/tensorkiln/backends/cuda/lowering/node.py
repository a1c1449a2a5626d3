"""What a lowering rule sees of one ONNX node, and the table of those rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.index import Expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, clip, literal, position
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.shape_values import elements_of, ratio_of, size_in
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnreadSizesError, UnsupportedError
from tensorkiln.engine.dtypes import NIBBLES, DType
from tensorkiln.graph.query import ELEMENTWISE, MOVES, SHAPE_READERS, attribute, is_read, operand, operands

_WIDE = (DType.UINT64, DType.FLOAT64)
# The rules that keep all the digits of those types. Others compute in FP32, or in int64.
_KEEP_WIDE = ((ELEMENTWISE | MOVES | SHAPE_READERS) - {"Mish", "Softplus", "Shrink"}) | frozenset(
    """BitCast CastLike CenterCropPad Compress ConstantOfShape CumProd CumSum EyeLike GatherElements
    GatherND If LogSoftmax Loop MeanVarianceNormalization NegativeLogLikelihoodLoss Pad Range ReduceL1
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Scan Softmax SoftmaxCrossEntropyLoss Trilu""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Node:
    """`operand_type` is the type in which the precision plan has it multiply, if it is a GEMM."""

    source: ir.Node
    outermost: ir.Node  # the If that it lies in, or else `source`
    builder: Builder
    operand_type: DType
    tensor_of: Callable[[ir.Value], Tensor]
    is_computed: Callable[[ir.Value], bool]  # in this segment
    outputs_of: Callable[..., list[Tensor]]  # of a graph, given `outermost` and then its inputs
    planned_type: Callable[[ir.Value], DType | None]
    sizes_read: Mapping[Hashable, list[Expr]]  # by the host, ahead of this segment

    @property
    def float_type(self) -> DType:
        """A GEMM of 8 bits that no such kernel fits is exact enough in FP32."""
        return DType.FLOAT32 if self.operand_type.bits == 8 else self.operand_type

    @property
    def op(self) -> str:
        return self.source.op_type

    @property
    def name(self) -> str:
        return self.source.name or ""

    @property
    def label(self) -> str:
        return f"{self.op} {self.source.name!r}"

    def __getitem__(self, slot: int) -> Tensor:
        tensor = self.optional(slot)
        if tensor is None:
            raise UnsupportedError(f"input {slot} is missing")
        return tensor

    def floats(self, slot: int) -> Tensor:
        if (tensor := self[slot]).dtype not in (DType.FLOAT32, DType.FLOAT64):
            raise UnsupportedError(f"no GPU kernel of {self.op} works on the type {tensor.dtype}")
        return tensor

    def optional(self, slot: int) -> Tensor | None:
        value = operand(self.source, slot)
        return None if value is None else self.tensor_of(value)

    def all(self) -> list[Tensor]:
        return [self[slot] for slot in range(len(self.source.inputs))]

    def wants(self, slot: int) -> bool:
        """Whether anything reads that output."""
        return any(map(is_read, self.source.outputs[slot : slot + 1]))

    def stored_type(self, slot: int) -> DType:
        """The type in which the precision plan has that output, which is made of floats."""
        dtype = self.planned_type(self.source.outputs[slot])
        return dtype if dtype is not None and dtype.is_float else DType.FLOAT32

    def call(self, op: str, *inputs: Tensor | float, **attributes: Any) -> Tensor:
        """Lowers another operator as a part of this one."""
        tensors = {
            ir.Value(): x if isinstance(x, Tensor) else Tensor((), lambda _, x=x: literal(x))  # type: ignore[misc]
            for x in inputs
        }
        source = ir.node(op, list(tensors), attributes, name=self.name)
        result = RULES[op](replace(self, source=source, tensor_of=tensors.__getitem__))
        return result if isinstance(result, Tensor) else result[0]

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.source, name, default)

    def axis(self, rank: int, default: int = 0) -> int:
        return int(self.get("axis", default)) % max(rank, 1)

    def sizes(self, slot: int) -> list[Expr] | None:
        """An input that holds sizes. Only those that follow from the input shapes may be negative."""
        tensor = self.optional(slot)
        return None if tensor is None else self._read(elements_of(tensor), self.source.inputs[slot])

    def read_sizes(self, values: Sequence[Scalar], name: str) -> list[Expr]:
        """Values as sizes, where nothing limits them. If one is data, the node waits for a later segment.

        `name` tells them from others that the same node asks for. A negative one is an error of the call.
        """
        return self._read(values, (self.source, name))

    def _read(self, values: Sequence[Scalar], key: Hashable) -> list[Expr]:
        if key in self.sizes_read:
            return list(self.sizes_read[key])
        sizes = [size for size in map(size_in, values) if size is not None]
        if len(sizes) == len(values):
            return sizes
        if self.source is not self.outermost:
            raise UnsupportedError("a size inside it depends on the data")
        raise UnreadSizesError(key, values)

    def size_between(self, value: Scalar, low: Expr, high: Expr) -> Expr:
        """A size that may be data. It is then moved into this range, outside which it must not matter."""
        try:
            return ratio_of(value).floor
        except UnsupportedError:
            ends = (cast(position(end), value.dtype) for end in (low, high))
            return self.builder.count(cast(clip(value, *ends), DType.INT32) - position(low), high - low) + low

    def integers(self, slot: int) -> list[int] | None:
        if (tensor := self.optional(slot)) is None:
            return None
        return [fixed(ratio_of(element).floor, f"input {slot}") for element in elements_of(tensor)]


def readers_of(value: ir.Value) -> int:
    """How many read its elements."""
    return sum(use.node.op_type not in SHAPE_READERS for use in value.uses()) + value.is_graph_output()


def fixed(size: Expr, what: str) -> int:
    if size.number is None:
        raise UnsupportedError(f"{what} is not known until it runs")
    return size.number


def kernel_type(given: ir.DataType | None) -> DType:
    if (dtype := DType.from_onnx(given)) is None or dtype in NIBBLES:
        raise UnsupportedError(
            f"no GPU kernel works on the type {given.name.lower() if given else 'unknown'}"
        )
    return dtype


def check_types(node: ir.Node) -> None:
    types = [kernel_type(value.dtype) for value in node.outputs if is_read(value)]
    for dtype in (*types, *(DType.from_onnx(value.dtype) for value in operands(node))):
        if dtype in _WIDE and node.op_type not in _KEEP_WIDE:
            raise UnsupportedError(f"no GPU kernel of {node.op_type} works on the type {dtype}")


Rule: TypeAlias = Callable[[Node], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def lowers(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
