"""Makes an edited model valid again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from tensorkiln.engine.errors import ModelError
from tensorkiln.graph.edit import add_aliases, made_up, remove
from tensorkiln.graph.query import operands


def tidy(model: ir.Model, output_names: Sequence[str] | None = None) -> None:
    """Drop dead nodes, make the constants in use the main graph's initializers, and make names unique.

    `output_names` are given back to the outputs, for when edits have put other values in their place.
    """
    main = model.graph
    for node in reversed(list(main.all_nodes())):
        remove(node)
    graphs = [main, *main.subgraphs()]
    for graph in graphs:
        graph.initializers.clear()
        compute_outputs(graph, output_names if graph is main else None)
    nodes = list(main.all_nodes())
    read = [value for node in nodes for value in operands(node)]
    constants = list(dict.fromkeys(v for v in read if v.const_value is not None and v.producer() is None))
    inner_inputs = [value for graph in graphs[1:] for value in graph.inputs]
    computed = [value for node in nodes for value in node.outputs if value.name != "" or value.uses()]
    others = sorted([*computed, *inner_inputs, *constants], key=lambda value: bool(value.meta.get("made_up")))
    _name_uniquely(dict.fromkeys([*main.inputs, *main.outputs, *others]), "value")
    for node in nodes:
        node.name = node.name or node.op_type
    _name_uniquely(nodes, "node")
    for value in constants:
        assert value.const_value is not None
        value.const_value.name = value.name
        main.register_initializer(value)


def sort(model: ir.Model) -> None:
    try:
        model.graph.sort()
    except ValueError as error:
        raise ModelError("The model's nodes form a cycle.", hint="Export the model again.") from error


def compute_outputs(graph: ir.Graph, wanted: Sequence[str] | None = None) -> None:
    """Have each output computed by a node of its own graph, as runtimes require."""
    seen = set()
    for slot, value in enumerate(graph.outputs):
        source = value.producer()
        if wanted is not None and value.is_graph_input() and value.name == wanted[slot]:
            continue
        if source is None or source.graph is not graph or value in seen:
            copy = ir.node("Identity", [value], name=f"{value.name}/Identity")
            graph.append(copy)
            copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
            graph.outputs[slot] = value = made_up(copy.outputs[0], f"{value.name}/copy")
        seen.add(value)
        if wanted is not None and value.name != wanted[slot]:
            add_aliases(value, same_as=value)
            value.name = wanted[slot]
            value.meta.pop("made_up", None)


def _name_uniquely(things: Iterable[ir.Value] | Iterable[ir.Node], default: str) -> None:
    """The first to bear a name keeps it."""
    taken: set[str] = set()
    clashing: list[ir.Value | ir.Node] = []
    for thing in things:
        if thing.name and thing.name not in taken:
            taken.add(thing.name)
        else:
            clashing.append(thing)
    counts: Counter[str] = Counter()
    for thing in clashing:
        name = stem = thing.name or default
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        thing.name = name
