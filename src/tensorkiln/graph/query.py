"""Questions about nodes and values. Nothing here changes a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from tensorkiln.engine.weights import Array

Dim: TypeAlias = int | str | None  # a size, the name of a size, or nothing known

WEIGHTED = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
INTEGER_GEMMS = frozenset({"ConvInteger", "MatMulInteger"})
RECURRENT = frozenset({"LSTM", "GRU", "RNN"})
POOLS = frozenset({"AveragePool", "LpPool", "MaxPool"})
UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
)
BROADCASTING = frozenset(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual Less LessOrEqual
    Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor""".split()  # noqa: SIM905
)
ELEMENTWISE = UNARY | BROADCASTING
RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
MOVES = RESHAPES | frozenset(
    "Transpose Slice Split Concat Gather DepthToSpace SpaceToDepth Expand Tile".split()  # noqa: SIM905
)
NORMS = ("LayerNormalization", "RMSNormalization")
SHAPE_READERS = frozenset({"Shape", "Size"})
QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether `node` is one of these operators of ONNX's default domain."""
    return op(node) in op_types


def operand(node: ir.Node, slot: int) -> ir.Value | None:
    """An input that may be left out."""
    return node.inputs[slot] if slot < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute as a number, a string, a list, a tensor or a graph."""
    if name not in node.attributes:
        return default
    value = node.attributes[name].value
    return list(value) if isinstance(value, tuple | list) else value


def constant(value: ir.Value | None) -> Array | None:
    """The contents of a constant, else None. Never write to the array: models share it."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element, else None."""
    array = constant(value)
    if array is None or array.size != 1 or array.dtype.kind in "OSUc":
        return None
    return float(array.reshape(()))


def integers(value: ir.Value | None) -> list[int] | None:
    """The elements of an integer constant, else None."""
    array = constant(value)
    return array.reshape(-1).tolist() if array is not None and array.dtype.kind in "iu" else None


def dims(value: ir.Value | None) -> tuple[Dim, ...] | None:
    """The shape, or None when not even the rank is known. Equal names are equal sizes."""
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)


def rank(value: ir.Value | None) -> int | None:
    shape = dims(value)
    return None if shape is None else len(shape)


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape when every dimension is a number, else None."""
    shape = dims(value)
    if shape is None:
        return None
    sizes = tuple(dim for dim in shape if isinstance(dim, int))
    return sizes if len(sizes) == len(shape) else None


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that computes `value`, when it is one of these operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def argument(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """x, when `value` is `op_type`(x, ...)."""
    node = producer(value, op_type)
    return None if node is None else node.inputs[0]


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads `value`: None when there are more, or the value leaves its graph."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output():
        return None
    source = value.producer()
    return readers[0] if source is None or source.graph is readers[0].graph else None


def private_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Like `producer`, but only when one node reads `value`, so that the two can be merged."""
    node = producer(value, *op_types)
    return node if node is not None and value is not None and sole_reader(value) is not None else None


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    """The branches or the body of a control-flow node."""
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


def has_subgraphs(node: ir.Node) -> bool:
    return next(subgraphs(node), None) is not None


def names(value: ir.Value) -> list[str]:
    """The name of `value`, then those of the source model's tensors that had the same elements."""
    return [value.name or "", *(name for name in value.meta.get("aliases", ()) if name != value.name)]


def channel_values(array: Array, *, rank: int, axis: int = 1) -> Array | None:
    """`array` as a vector, when it varies only along `axis` of a tensor of `rank` that it is broadcast to."""
    if array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    return array.reshape(-1) if shape[axis] == array.size else None


def _ones_for_unknown(value: ir.Value) -> Sequence[int]:
    return [dim if isinstance(dim, int) else 1 for dim in dims(value) or ()]


def macs(node: ir.Node, shape_of: Callable[[ir.Value], Sequence[int]] = _ones_for_unknown) -> int:
    """The multiply-accumulates of a node. By default a dynamic dimension counts as 1."""
    if is_op(node, "Conv", "ConvInteger", "QLinearConv", "ConvTranspose", "DeformConv"):
        weight = node.inputs[3 if node.op_type == "QLinearConv" else 1]
        counted = node.inputs[0] if node.op_type == "ConvTranspose" else node.outputs[0]
        assert weight is not None and counted is not None
        return math.prod(shape_of(counted)) * math.prod(shape_of(weight)[1:])
    if is_op(node, "Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"):
        left, right = (shape_of(value) for value in _factors(node))
        from_left = left[0 if attribute(node, "transA", 0) else -1] if left else 1
        from_right = right[-1 if attribute(node, "transB", 0) or len(right) == 1 else -2] if right else 1
        return math.prod(shape_of(node.outputs[0])) * max(from_left, from_right)
    if is_op(node, "Einsum") and len(node.inputs) == 2:
        terms, _, kept = attribute(node, "equation").replace(" ", "").partition("->")
        (first, second), shape = terms.split(","), shape_of(required(node, 0))
        letters = first.replace("...", "." * (len(shape) - len(first) + 3))
        sizes = dict(zip(letters, shape, strict=False))
        summed = [size for key, size in sizes.items() if key in second and key not in f"{kept}."]
        return math.prod(shape_of(node.outputs[0])) * math.prod(summed) if summed else 0
    if is_op(node, *RECURRENT) or node.op_type in ("DynamicQuantizeLSTM", "QAttention"):
        matrices = operands(node)[1 : 2 if node.op_type == "QAttention" else 3]
        return math.prod(shape_of(required(node, 0))[:2]) * sum(math.prod(shape_of(w)) for w in matrices)
    if node.op_type == "MatMulNBits":
        return math.prod(shape_of(required(node, 0))) * int(attribute(node, "N", 0))
    return 0


def _factors(node: ir.Node) -> tuple[ir.Value, ir.Value]:
    present = operands(node)
    return present[0], present[3 if node.op_type == "QLinearMatMul" else 1]


def op(node: ir.Node | None) -> str:
    """The operator's name if it is a standard one, so that a custom `Conv` is not taken for ONNX's."""
    return node.op_type if node is not None and node.domain == "" else ""


def name(item: ir.Value | ir.Node) -> str:
    return item.name or ""


def required(node: ir.Node, slot: int) -> ir.Value:
    value = node.inputs[slot]
    assert value is not None, f"{node.name} lacks input {slot}"
    return value


def variables(node: ir.Node) -> list[ir.Value]:
    """The inputs that are not constants."""
    return [value for value in node.inputs if value is not None and value.const_value is None]


def has_constant_parameters(node: ir.Node) -> bool:
    """Whether every input after the first is a constant, or is left out."""
    return all(value is None or value.const_value is not None for value in node.inputs[1:])


def clip_bounds(node: ir.Node) -> tuple[float | None, float | None]:
    """The bounds of a Clip or a Relu. None stands for one that is computed."""
    if node.op_type == "Relu":
        return 0, math.inf
    low, high = operand(node, 1), operand(node, 2)
    return -math.inf if low is None else scalar(low), math.inf if high is None else scalar(high)


def kernel_shape(node: ir.Node) -> list[int] | None:
    """The window of a convolution or a pool, when its sizes are known."""
    sizes = attribute(node, "kernel_shape") or list((dims(operand(node, 1)) or ())[2:])
    return sizes if sizes and all(isinstance(size, int) for size in sizes) else None


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.FLOAT


def activations(graph: ir.Graph) -> Iterator[ir.Value]:
    """The float32 inputs and results of the graph, in order, leaving out those of its subgraphs."""
    yield from (value for value in graph.inputs if is_float(value) and value.const_value is None)
    yield from (value for node in graph for value in node.outputs if is_float(value) and value.name)


def moved_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose values the node only moves or selects, so that it works on their integers too."""
    kind = op(node)
    if kind == "Concat":
        return variables(node)
    if kind == "Pad":
        fill = operand(node, 2)
        moves = fill is None or ((number := constant(fill)) is not None and not number.any())
    elif kind == "Resize":
        cropping = attribute(node, "coordinate_transformation_mode", "") == "tf_crop_and_resize"
        moves = attribute(node, "mode", "nearest") == "nearest" and not cropping
    elif kind == "MaxPool":
        moves = not any(map(is_read, node.outputs[1:]))
    else:
        moves = kind in MOVES
    return [required(node, 0)] if moves and constant(node.inputs[0]) is None else []


def ancestors(values: Iterable[ir.Value], follow: Callable[[ir.Node], Iterable[ir.Value]]) -> list[ir.Node]:
    """The producers of `values`, then those of `follow(node)` for each node found, nearest first."""
    found: dict[ir.Node, None] = {}
    pending = list(values)
    for value in pending:
        if (node := value.producer()) is not None and node not in found:
            found[node] = None
            pending += follow(node)
    return list(found)


def upstream(values: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes whose results, and not just their shapes, go into `values`."""
    nodes = ancestors(values, lambda node: () if op(node) in SHAPE_READERS else variables(node))
    return {node for node in nodes if op(node) not in SHAPE_READERS}


def is_weight(value: ir.Value) -> bool:
    """Whether `value` is a constant, or one that nodes only give its real type and layout."""
    source = producer(value, "Cast", "Transpose", *QDQ)
    return value.const_value is not None or (source is not None and all(map(is_weight, operands(source))))


def outer_inputs(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and what its subgraphs take from the graph around them."""
    given = (value for each in with_subgraphs(node) for value in operands(each))
    return [value for value in given if value.graph is node.graph]


def with_subgraphs(node: ir.Node) -> list[ir.Node]:
    """The node, and those inside it."""
    return [node, *(each for graph in subgraphs(node) for each in graph.all_nodes())]


def weight_axis(node: ir.Node) -> int:
    """The axis of the node's weights that counts output channels."""
    return 0 if op(node) == "Conv" or attribute(node, "transB", 0) else 1
