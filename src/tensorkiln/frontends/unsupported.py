"""One error for all the layers that cannot be built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import onnx_ir as ir

from tensorkiln.engine.errors import ModelError, nearest
from tensorkiln.engine.text import printable
from tensorkiln.graph import OPSET
from tensorkiln.graph.infer import find_schema
from tensorkiln.graph.plugins import PLUGINS
from tensorkiln.graph.quantized_operators import QUANTIZED_OPERATORS
from tensorkiln.graph.query import attribute, is_op, operands
from tensorkiln.graph.restating import CONTRIB
from tensorkiln.graph.single_node import runtime_operators
from tensorkiln.graph.tensorrt_qdq import is_tensorrt_qdq
from tensorkiln.runtime.operators import find_operator

CUT_HINT = "Cut the graph ahead of them with --output."
REGISTER_HINT = (
    "Give each type a NumPy function with tensorkiln.register_operator(TYPE, function), "
    "or cut the graph ahead of them with --output."
)


def refuse(layers: Iterable[tuple[str, str]], hint: str, known: Collection[str] = ()) -> None:
    """Raise for `layers`, each a name and a description of its type, unless there are none.

    A type that is nearly one of `known` may only be misspelt.
    """
    by_type = defaultdict(list)
    for name, kind in layers:
        by_type[kind].append(repr(name))
    if not by_type:
        return
    count = sum(map(len, by_type.values()))
    lines = [f"  {printable(kind)}: {', '.join(names)}" for kind, names in by_type.items()]
    summary = "1 layer that is" if count == 1 else f"{count} layers that are"
    guesses = [f"For {kind!r}, did you mean {near!r}?" for kind in by_type if (near := nearest(kind, known))]
    hint = " ".join([*guesses[:3], hint])
    raise ModelError("\n".join([f"The model has {summary} not supported:", *lines]), hint=hint)


def check_operators(model: ir.Model) -> None:
    _refuse_fp4(model)
    opsets = {"": OPSET, **model.opset_imports}
    refuse(
        (
            (node.name or node.outputs[0].name or "", f"{node.op_type} ({_opset(node, opsets)})")
            for node in model.graph.all_nodes()
            if not _is_known(node, opsets)
        ),
        REGISTER_HINT,
    )


def _refuse_fp4(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        types = [value.dtype for value in (*operands(node), *node.outputs)]
        if node.domain == "":
            types += [attribute(node, "to"), attribute(node, "output_dtype")]
            types.append(getattr(attribute(node, "value"), "dtype", None))
        in_fp4 = ir.DataType.FLOAT4E2M1 in types or node.op_type.startswith("TRT_FP4")
        if in_fp4 and find_operator(node.domain, node.op_type) is None:
            raise ModelError(
                f"Layer {node.name!r} ({printable(node.op_type)}) is in FP4. There are no FP4 kernels.",
                hint="Export the model with FP8, INT8 or INT4 Q/DQ nodes, or build the float model in fp8.",
            )


def _opset(node: ir.Node, opsets: dict[str, int]) -> str:
    version = f"opset {opsets.get(node.domain, 1)}"
    return f"domain {node.domain}, {version}" if node.domain else version


def _is_known(node: ir.Node, opsets: dict[str, int]) -> bool:
    if (
        node.op_type in PLUGINS
        or is_tensorrt_qdq(node)
        or find_operator(node.domain, node.op_type) is not None
    ):
        return True
    if node.domain == CONTRIB and node.op_type in QUANTIZED_OPERATORS:
        return True
    schema: Any = find_schema("", node.op_type, max(opsets[""], OPSET)) if node.domain == "" else None
    if is_op(node, "Constant") or (schema and (schema.has_function or schema.has_context_dependent_function)):
        return True
    return (node.domain, node.op_type) in runtime_operators()
