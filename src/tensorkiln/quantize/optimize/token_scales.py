"""Chooses the tensors that get a scale for each token, where one scale and SmoothQuant are not enough.

A few tokens of a transformer may be far larger than the rest. No factor by channel mends that, and one scale
for the tensor leaves the other tokens few levels. Only a norm's result is considered, since the norm's kernel
can find the scales. Elsewhere they would take a kernel of their own, and with it most of what INT8 saves.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.branches import behind_gates
from tensorkiln.graph.query import ELEMENTWISE, NORMS, RESHAPES, activations, name, op, producer, variables
from tensorkiln.quantize.calibrate.observer import run_group
from tensorkiln.quantize.data.samples import Group
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.qdq.per_token import row_peaks
from tensorkiln.quantize.qdq.scales import Storage
from tensorkiln.quantize.runner import Runner

_LEAST_GAIN = 1.4  # the step of the tensor's own range, over that of a typical token
_EMPTY_ROW = 2**-12  # of the range


def normed_tensors(network: Network, fixed: Container[str]) -> list[str]:
    """The norms' results that only linear layers quantize. Those in `fixed` keep their ranges."""
    if network.model.opset_imports.get("", 0) < 18:  # from which ReduceMax takes its axes as an input
        return []
    gated, found = behind_gates(network.model.graph), []
    for unit in network.by_input(frozenset(network.candidates)):
        layers = [network.layers[key] for key in unit]
        is_linear = all(
            each.is_plain and not each.is_convolution and each.node not in gated for each in layers
        )
        if is_linear and name(data := layers[0].data) not in fixed and _follows_norm(data):
            found.append(name(data))
    return found


def uneven_tensors(
    network: Network, storage: Storage, tensors: Sequence[str], groups: Sequence[Group], runner: Runner
) -> frozenset[str]:
    """Those that gain enough. A typical token has the geometric mean of the tokens' largest magnitudes."""
    widths = {key: high - low for key, (low, high) in storage.ranges.items() if key in tensors and high > low}
    probe, means = network.model.clone(), {}
    for value in [value for value in activations(probe.graph) if name(value) in widths]:
        key, source = name(value), value.producer()
        assert source is not None
        b = Builder.after(source, key)
        stored = b("Div", value, storage.factors[key]) if key in storage.factors else value
        means[key] = b("ReduceMean", b("Log", row_peaks(b, stored, _EMPTY_ROW * widths[key])), keepdims=0)
    probe.graph.outputs.extend(means.values())
    tidy(probe)
    with runner.running(probe, len(groups)) as run:

        def logs(group: Group) -> list[float]:
            results = run_group(run, group)
            return [float(results[name(mean)]) for mean in means.values()]

        peaks = dict(zip(means, np.exp(np.mean(list(runner.map(logs, groups)), axis=0)), strict=True))
    return frozenset(key for key, peak in peaks.items() if widths[key] >= _LEAST_GAIN * 2 * peak)


def _follows_norm(value: ir.Value) -> bool:
    """Through elementwise operators. A norm may be spelled out, and then applies the mean of each row."""
    while node := producer(value, *ELEMENTWISE, *RESHAPES):
        if any(map(_is_row_statistic, inputs := variables(node))):
            return True
        if len(inputs) != 1:
            return False
        value = inputs[0]
    return producer(value, *NORMS) is not None


def _is_row_statistic(value: ir.Value) -> bool:
    while (node := producer(value, *ELEMENTWISE)) and len(inputs := variables(node)) == 1:
        value = inputs[0]
    return op(value.producer()) == "ReduceMean"
