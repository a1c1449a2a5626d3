"""What a lowering rule sees of one ONNX node, and the table of those rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from tensorkiln.backends.cuda.ir.index import Expr
from tensorkiln.backends.cuda.ir.scalar import Scalar, cast, clip, position
from tensorkiln.backends.cuda.lowering.builder import Builder
from tensorkiln.backends.cuda.lowering.shape_values import elements_of, ratio_of
from tensorkiln.backends.cuda.lowering.tensor import Tensor, UnsupportedError
from tensorkiln.engine.dtypes import NIBBLES, DType
from tensorkiln.graph.query import SHAPE_READERS, attribute, is_read, operand

_NO_KERNELS = (DType.UINT64, DType.FLOAT64, *NIBBLES)


@dataclass(frozen=True)
class Node:
    """`operand_type` is the type in which the precision plan has it multiply, if it is a GEMM."""

    source: ir.Node
    outermost: ir.Node  # the If that it lies in, or else `source`
    builder: Builder
    operand_type: DType
    tensor_of: Callable[[ir.Value], Tensor]
    is_computed: Callable[[ir.Value], bool]  # in this segment
    outputs_of: Callable[[ir.Graph, ir.Node], list[Tensor]]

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
        if (tensor := self[slot]).dtype != DType.FLOAT32:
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

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.source, name, default)

    def axis(self, rank: int, default: int = 0) -> int:
        return int(self.get("axis", default)) % max(rank, 1)

    def sizes(self, slot: int) -> list[Expr] | None:
        """An input that holds sizes, which must follow from the shapes of the model's inputs."""
        tensor = self.optional(slot)
        return None if tensor is None else [ratio_of(element).floor for element in elements_of(tensor)]

    def size_between(self, value: Scalar, low: Expr, high: Expr) -> Expr:
        """A size that may be data. It is then moved into this range, outside which it must not matter."""
        try:
            return ratio_of(value).floor
        except UnsupportedError:
            ends = (cast(position(end), value.dtype) for end in (low, high))
            return self.builder.count(cast(clip(value, *ends), DType.INT32) - position(low), high - low) + low

    def integers(self, slot: int) -> list[int] | None:
        sizes = self.sizes(slot)
        return None if sizes is None else [fixed(size, f"input {slot}") for size in sizes]


def readers_of(value: ir.Value) -> int:
    """How many read its elements."""
    return sum(use.node.op_type not in SHAPE_READERS for use in value.uses()) + value.is_graph_output()


def fixed(size: Expr, what: str) -> int:
    if size.number is None:
        raise UnsupportedError(f"{what} is not known until it runs")
    return size.number


def kernel_type(given: ir.DataType | None) -> DType:
    if (dtype := DType.from_onnx(given)) is None or dtype in _NO_KERNELS:
        raise UnsupportedError(
            f"no GPU kernel works on the type {given.name.lower() if given else 'unknown'}"
        )
    return dtype


Rule: TypeAlias = Callable[[Node], Tensor | Sequence[Tensor]]
RULES: dict[str, Rule] = {}


def lowers(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register
