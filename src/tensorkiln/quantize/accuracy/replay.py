"""One graph for all the trials of sensitivity analysis, whose inputs switch each layer's rounding on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import Builder, make_input, tidy
from tensorkiln.graph.edit import take_over_result
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.graph.query import name, op, required
from tensorkiln.quantize.data.sources import Feeds
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.qdq.emit import emit, quantize_by_token, round_trip, set_weights
from tensorkiln.quantize.qdq.placement import place
from tensorkiln.quantize.qdq.scales import Quantization, share_params


@dataclass(frozen=True)
class Replay:
    """Its Q/DQ nodes are to be run in float. `switches` names the input for each unit of layers."""

    model: ir.Model
    switches: dict[frozenset[str], str]

    def feeds(self, layers: frozenset[str]) -> Feeds:
        """The inputs with which just `layers` are quantized."""
        return {switch: np.array(unit <= layers) for unit, switch in self.switches.items()}


def make_replay(network: Network, plan: Quantization, units: Sequence[frozenset[str]]) -> Replay:
    """Each layer runs in float, and an If may then replace its result. A unit's layers read one tensor."""
    model = emit(network, plan, frozenset(), {})
    nodes = {name(node): node for node in model.graph}
    switches = {unit: make_input("tensorkiln/quantized", (), ir.DataType.BOOL) for unit in units}
    model.graph.inputs.extend(switches.values())
    for unit, switch in switches.items():
        if (data := name(network.layers[min(unit)].data)) in plan.storage.by_token:
            for key in unit:
                _switch_layer(nodes[key], switch, None, lambda copy: _quantize(copy, network, plan))
            continue
        placement = place(network, unit, plan.storage.ranges)
        params = share_params(network, placement, plan.storage.ranges)[data]
        for reader, slot in placement.readers[data]:
            if reader in unit:
                _switch_layer(nodes[reader], switch, params, lambda copy: _quantize(copy, network, plan))
            else:
                _switch_input(nodes[reader], slot, switch, params)
    tidy(model)
    return Replay(model, {unit: name(switch) for unit, switch in switches.items()})


def _quantize(node: ir.Node, network: Network, plan: Quantization) -> ir.Value:
    """A MatMul has no bias for the correction of its weights' mean error, so that gets an Add."""
    layer = network.layers[name(node)]
    set_weights(node, layer, plan, quantized=True)
    if op(node) != "MatMul":
        return node.outputs[0]
    factors = plan.storage.factors.get(name(layer.output), np.ones(1, np.float32)).reshape(-1)
    return Builder.after(node)(
        "Add", node.outputs[0], (plan.weights[layer.name].shift / factors).astype(np.float32)
    )


def _switch_layer(
    node: ir.Node, switch: ir.Value, params: QuantParams | None, quantize: Callable[[ir.Node], ir.Value]
) -> None:
    """Without `params`, each token has its own scale."""
    result, readers = node.outputs[0], list(node.outputs[0].uses())
    on = _branch(node, result)
    copy = Builder.before(on[0]).like(node, *node.inputs)
    on[-1].replace_input_with(0, quantize(copy))
    if params is None:
        quantize_by_token([copy])
    else:
        copy.replace_input_with(0, round_trip(copy, required(node, 0), params, name(node)))
    chosen = Builder.after(node)("If", switch, then_branch=on, else_branch=_branch(node, result))
    take_over_result(result, chosen, readers)


def _switch_input(node: ir.Node, slot: int, switch: ir.Value, params: QuantParams) -> None:
    """For another reader of the quantized tensor, such as a residual sum."""
    value = required(node, slot)
    on = _branch(node, value)
    on[-1].replace_input_with(0, round_trip(on[-1], value, params, name(node)))
    node.replace_input_with(
        slot, Builder.before(node)("If", switch, then_branch=on, else_branch=_branch(node, value))
    )


def _branch(beside: ir.Node, value: ir.Value) -> ir.Graph:
    """One that passes `value` on."""
    assert beside.graph is not None
    b = Builder(name(beside), beside.graph.opset_imports, strict=False)
    return ir.Graph([], [b("Identity", value)], nodes=b.nodes, opset_imports=dict(b.opsets), name="branch")
