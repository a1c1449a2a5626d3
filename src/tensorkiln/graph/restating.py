"""What the restatements of ONNX Runtime's own operators share. One that does not fit declines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import dims, is_read
from tensorkiln.graph.sweep import Replacement
from tensorkiln.runtime.operators import find_operator

CONTRIB = "com.microsoft"
Restatement: TypeAlias = Callable[[ir.Node, Builder], Replacement]


class UnfitError(Exception):
    pass


def need(condition: object) -> None:
    if not condition:
        raise UnfitError


def restate(node: ir.Node, b: Builder, table: Mapping[str, Restatement]) -> Replacement:
    """The user's own operator of the same name comes first."""
    if node.op_type not in table or find_operator(node.domain, node.op_type):
        return None
    try:
        return table[node.op_type](node, b)
    except UnfitError:
        return None


def plus(b: Builder, x: ir.Value, other: ir.Value | None) -> ir.Value:
    return x if other is None else b("Add", x, other)


def reads_only(node: ir.Node, *slots: int) -> None:
    need(not any(is_read(value) for slot, value in enumerate(node.outputs) if slot not in slots))


def width_of(value: ir.Value) -> int:
    size = (dims(value) or [None])[-1]
    if not isinstance(size, int):
        raise UnfitError
    return size


def positions(b: Builder, x: ir.Value, axis: int = 1) -> ir.Value:
    return b("Range", 0, b("Gather", b("Shape", x), axis), 1)
