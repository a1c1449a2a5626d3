"""Q/DQ placement: which tensors are quantized, and who reads them so. It decides what a back end can fuse."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.graph.precision import is_fp32
from tensorkiln.graph.query import (
    ELEMENTWISE,
    SHAPE_READERS,
    WEIGHTED,
    activations,
    is_float,
    moved_inputs,
    name,
    op,
    upstream,
    variables,
)
from tensorkiln.quantize.layers import is_normed_shortcut
from tensorkiln.quantize.network import Network


@dataclass(frozen=True)
class Placement:
    layers: frozenset[str]  # those that run in integers
    readers: dict[str, list[tuple[str, int]]]  # by quantized tensor, in order: (node, slot) reading its DQ
    moved_from: dict[str, list[str]]  # quantized tensors that hold only values of other quantized tensors


def place(network: Network, layers: frozenset[str], ranged: Container[str] | None = None) -> Placement:
    """Quantizes the data of `layers`, as early as costs no accuracy. Only tensors in `ranged` have a range.

    Nothing is quantized inside a run of elementwise operators, nor on the way to a float output. FP8 has too
    few digits for a residual or an average, so only its layers read it, and operators that move values.
    """
    coarse = network.dtype.is_float
    graph = network.model.graph
    nodes = {network.layers[key].node for key in layers}
    feeding = upstream(network.layers[key].data for key in layers)
    quantized = {network.layers[key].data for key in layers}

    def has_range(value: ir.Value) -> bool:
        return ranged is None or name(value) in ranged

    def passes_on(node: ir.Node, value: ir.Value) -> bool:
        averages = op(node) in ("AveragePool", "Resize") and node.inputs[0] is value and not coarse
        results = [result for result in node.outputs if result.uses() or result.is_graph_output()]
        moves = averages or value in moved_inputs(node)
        return moves and node.graph is graph and not is_fp32(node) and quantized.issuperset(results)

    def reads_quantized(node: ir.Node, slot: int, value: ir.Value) -> bool:
        if op(node) in WEIGHTED or is_fp32(node) or node.graph is not graph:
            return node in nodes and slot == 0
        if passes_on(node, value) or op(node) in SHAPE_READERS:
            return True
        if is_normed_shortcut(node, value):
            return False
        if coarse or value.is_graph_input() or (op(node) == "MaxPool" and not moved_inputs(node)):
            return False
        return node in feeding or op(node) == "Add"

    values, sharing = list(activations(graph)), SHAPE_READERS.union(() if coarse else ["Add"])
    for value in reversed(values):
        readers = value.consumers()
        passing = [reader for reader in readers if passes_on(reader, value)]
        others = {op(reader) for reader in readers if reader not in passing}
        if passing and others <= sharing and not value.is_graph_output() and has_range(value):
            quantized.add(value)
    moved_from = {}
    for node in graph:
        sources = moved_inputs(node)
        whole = op(node) != "Concat" or (len(sources) == len(node.inputs) and node.outputs[0] in quantized)
        if (
            sources
            and whole
            and node in feeding
            and all(s in quantized and reads_quantized(node, 0, s) for s in sources)
        ):
            for result in filter(is_float, node.outputs):
                quantized.add(result)
                moved_from[name(result)] = [name(source) for source in sources]
    quantized.update(filter(has_range, () if coarse else _shortcuts(network, nodes, feeding, quantized)))
    readers_of = {
        name(value): [(name(node), slot) for node, slot in value.uses() if reads_quantized(node, slot, value)]
        for value in values
        if value in quantized
    }
    return Placement(layers, readers_of, moved_from)


def _shortcuts(
    network: Network, layers: set[ir.Node], feeding: set[ir.Node], quantized: set[ir.Value]
) -> Iterator[ir.Value]:
    """An Add of two integer layers fuses with only one. The shallower is stored, so it is quantized."""
    depth: dict[ir.Value, int] = {}
    fused_with: dict[ir.Value, ir.Node] = {}
    for node in network.model.graph:
        inputs = variables(node)
        level = max((depth.get(value, 0) for value in inputs), default=0) + (op(node) in WEIGHTED)
        depth.update(dict.fromkeys(node.outputs, level))
        open_runs = sorted(
            (v for v in inputs if v in fused_with and v not in quantized), key=depth.__getitem__
        )
        if node in layers:
            fused_with[node.outputs[0]] = node
        elif op(node) in ELEMENTWISE and open_runs and not is_fp32(node):
            fused_with[node.outputs[0]] = fused_with[open_runs[-1]]
            stored, fused = open_runs[0], open_runs[-1]
            alike = network.shapes.get(name(stored)) == network.shapes.get(name(fused))
            alone = len(stored.uses()) == 1 and not stored.is_graph_output()
            if (
                op(node) == "Add"
                and node in feeding
                and fused_with[stored] is not fused_with[fused]
                and alike
                and alone
            ):
                yield stored
