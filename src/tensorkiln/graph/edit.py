"""Small edits. They may leave constants unregistered and names repeated: call `tidy` after the last one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.query import is_read, names, subgraphs


def made_up(value: ir.Value, name: str) -> ir.Value:
    """Name `value`, marking the name as ours, so that it yields to a name from the source model."""
    value.name = name
    value.meta["made_up"] = True
    return value


def make_constant(data: Any, name: str = "constant") -> ir.Value:
    """A new constant. Python's floats become float32, and its integers int64."""
    array = np.asarray(data)
    if not isinstance(data, np.ndarray | np.generic) and array.dtype == np.float64:
        array = array.astype(np.float32 if array.size else np.int64)
    tensor: ir.TensorProtocol
    if array.dtype.kind in "OSU":
        encoded = [text.encode() if isinstance(text, str) else text for text in array.reshape(-1).tolist()]
        tensor = ir.StringTensor(encoded, shape=ir.Shape(array.shape))
    else:
        tensor = ir.Tensor(np.asarray(array, order="C"))
    return made_up(constant_of(tensor), name)


def constant_of(tensor: ir.TensorProtocol) -> ir.Value:
    return ir.Value(type=ir.TensorType(tensor.dtype), shape=shape_of(tensor), const_value=tensor)


def shape_of(tensor: ir.TensorProtocol) -> ir.Shape:
    return ir.Shape(tensor.shape.numpy())


def set_constant_input(node: ir.Node, slot: int, data: Any) -> ir.Value:
    """Give `node` a constant of its own. Other readers of the old input are not affected."""
    if slot >= len(node.inputs):
        node.resize_inputs(slot + 1)
    value = make_constant(data, f"{node.name}/input{slot}")
    node.replace_input_with(slot, value)
    return value


def add_aliases(value: ir.Value, same_as: ir.Value) -> None:
    """Record that `value` holds the elements of `same_as`, so that a range cached under either name fits."""
    inherited = names(same_as)[1:] if same_as.meta.get("made_up") else names(same_as)
    if inherited:
        # A dictionary is an ordered set. The bound keeps a long chain of copies from costing its square.
        known = dict.fromkeys([*value.meta.get("aliases", ()), *inherited])
        value.meta["aliases"] = tuple(known)[:64]


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make everything that reads `old` read `new`."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def detach(node: ir.Node) -> list[ir.Node]:
    """Make `node`, and the nodes inside it, read nothing. Returns the producers of what they read."""
    sources = []
    inner = [inside for graph in subgraphs(node) for inside in graph.all_nodes()]
    for reader in (node, *inner):
        sources += [source for value in reader.inputs if value is not None and (source := value.producer())]
        reader.resize_inputs(0)
    return sources


def is_dead(node: ir.Node) -> bool:
    return not any(map(is_read, node.outputs))


def remove(node: ir.Node) -> None:
    """Remove a node that nothing reads, and then whatever only it needed."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is not None and is_dead(node):
            pending += detach(node)
            node.graph.remove(node)


def take_over(old: ir.Value, new: ir.Value, readers: Iterable[tuple[ir.Node, int]] | None = None) -> None:
    """`new`, which is fresh, gets the name and type of `old`, and `readers` of it: by default, all."""
    new.name, new.meta["made_up"] = old.name, old.meta.get("made_up", False)
    new.type, new.shape = old.type, old.shape
    made_up(old, f"{old.name}/before")
    if readers is None:
        redirect(old, new)
    for reader, slot in readers or ():
        reader.replace_input_with(slot, new)


def take_over_result(old: ir.Value, new: ir.Value, readers: Iterable[tuple[ir.Node, int]]) -> None:
    """As `take_over`, for a `new` that is computed from `old`. It also takes its place as an output."""
    take_over(old, new, readers)
    assert old.graph is not None
    outputs = old.graph.outputs
    for slot in [slot for slot, output in enumerate(outputs) if output is old]:
        outputs[slot] = new


def with_outputs(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy of the model, sharing its weights, that also returns the named tensors."""
    copy = model.clone()
    values = {value.name: value for node in copy.graph for value in node.outputs}
    for wanted in names:
        if wanted in values and not values[wanted].is_graph_output():
            copy.graph.outputs.append(values[wanted])
    return copy
