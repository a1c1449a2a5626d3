"""Bias correction (Nagel et al. 2019): takes the error of each convolution's mean output out of its bias.

This is the empirical form, measured on calibration data in the quantized network. Quantization errors average
to zero, but an activation turns them into a shift, which deep narrow networks pile up. A layer's shift
depends on the corrections ahead of it, so the network runs one layer at a time, on all the samples at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.subgraph import piece_of
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.weights import Array
from tensorkiln.graph import tidy
from tensorkiln.graph.edit import set_constant_input, with_outputs
from tensorkiln.graph.query import constant, name, op, operand, outer_inputs
from tensorkiln.graph.stored_weights import levels_type
from tensorkiln.quantize.data.samples import Samples, set_aside
from tensorkiln.quantize.network import Network
from tensorkiln.quantize.qdq.emit import stored_form
from tensorkiln.quantize.runner import Runner

_MOST_SAMPLES = 24
_FEWEST_SAMPLES = 4
_MEMORY = 1 << 27  # bytes of the largest tensor, over all samples
_WORK = 3e11
_FEWEST_VALUES = 256  # in a channel, for its mean to say more than its noise


def correct_biases(
    network: Network,
    model: ir.Model,
    layers: frozenset[str],
    samples: Samples,
    runner: Runner,
    progress: Progress,
) -> ir.Model | None:
    """A copy of the portable graph `model` with new biases. None if too few samples fit in memory."""
    fitted = set_aside(samples.all)[0]
    largest = 4 * max(map(math.prod, network.shapes.values()), default=1) or 1
    count = int(min(len(fitted), _MOST_SAMPLES, _MEMORY // largest, _WORK // network.work))
    outer = layers.intersection(map(name, model.graph))  # a branch of an If cannot run by itself
    chosen = [layer for key, layer in network.layers.items() if key in outer and layer.is_plain]
    outputs = {
        name(layer.output)
        for layer in chosen
        if layer.is_convolution
        and count * math.prod(network.shapes[name(layer.output)][2:]) >= _FEWEST_VALUES
    }
    if count < _FEWEST_SAMPLES or not outputs:
        return None
    some = sorted(sorted(fitted, key=lambda sample: sample.digest)[:count])
    states = [dict(group.feeds) for group in samples.groups(some)]
    wanted = _true_means(network.model, outputs, states, runner)
    model = model.clone()
    shifts = {}
    for done, (piece, last, kept) in enumerate(_pieces(model, outputs)):
        progress("Correcting biases", done, len(outputs))
        key = name(last.outputs[0])
        for index, results in enumerate(runner.map(runner.on_cpu(piece, len(states)), states)):
            states[index] = {k: v for k, v in (states[index] | results).items() if k in kept or k == key}
        factors, offsets = stored_form(last.outputs[0]) or (np.ones(1), np.zeros(1))
        found = np.mean([_means(state[key]) for state in states], axis=0)
        shift = (wanted[key] - offsets.reshape(-1)) / factors.reshape(-1) - found
        shifts[last] = shift = np.nan_to_num(shift, posinf=0, neginf=0).astype(np.float32)
        for state in states:
            state[key] = state[key] + shift.reshape(-1, *[1] * (state[key].ndim - 2))
    for node, shift in shifts.items():
        bias = constant(operand(node, 2))
        set_constant_input(node, 2, shift if bias is None else bias + shift)
    tidy(model)
    return model


def _means(array: Array) -> Array:
    return np.asarray(
        array.sum((0, *range(2, array.ndim))) * (array.shape[1] / max(array.size, 1)), np.float64
    )


def _true_means(
    source: ir.Model, outputs: set[str], feeds: list[dict[str, Array]], runner: Runner
) -> dict[str, Array]:
    run = runner.on_cpu(with_outputs(source, sorted(outputs)), len(feeds))
    means = list(runner.map(lambda one: {k: _means(v) for k, v in run(one).items() if k in outputs}, feeds))
    return {key: np.mean([each[key] for each in means], axis=0) for key in outputs}


def _pieces(model: ir.Model, ends: set[str]) -> Iterator[tuple[ir.Model, ir.Node, set[str]]]:
    """Cuts after each tensor in `ends`. Yields the piece, its last node, and what later pieces read.

    A DQ of integers is repeated in every piece that reads it, so tensors cross the cuts as integers.
    """
    repeated = {
        node for node in model.graph if op(node) == "DequantizeLinear" and levels_type(node) != DType.FLOAT8
    }

    def sources(node: ir.Node) -> list[ir.Node]:
        return [one for value in outer_inputs(node) if (one := value.producer()) and one in repeated]

    nodes = [node for node in model.graph if node not in repeated]
    last_read = {
        value: index
        for index, node in enumerate(nodes)
        for one in (node, *sources(node))
        for value in outer_inputs(one)
    }
    cuts = [index + 1 for index, node in enumerate(nodes) if name(node.outputs[0]) in ends]
    live: set[ir.Value] = set(model.graph.inputs)
    for start, stop in itertools.pairwise([0, *cuts]):
        members = list(dict.fromkeys(one for node in nodes[start:stop] for one in (*sources(node), node)))
        results = [
            v
            for node in nodes[start:stop]
            for v in node.outputs
            if last_read.get(v, 0) >= stop or v is members[-1].outputs[-1]
        ]
        live = {value for value in (*live, *results) if last_read.get(value, 0) >= stop}
        yield piece_of(model, members, results), members[-1], set(map(name, live))
