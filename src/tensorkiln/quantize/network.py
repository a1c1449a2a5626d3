"""A model with what is known of it before any range is: sizes, costs, and the layers that may be integers."""

from __future__ import annotations

import collections
import fnmatch
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.backends.cpu import compile_model
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.errors import OptionError, did_you_mean
from tensorkiln.graph import Builder, tidy
from tensorkiln.graph.branches import behind_gates
from tensorkiln.graph.precision import is_fp32, keep_fp32
from tensorkiln.graph.query import (
    ELEMENTWISE,
    NORMS,
    RESHAPES,
    WEIGHTED,
    activations,
    attribute,
    constant,
    macs,
    name,
    names,
    op,
    variables,
)
from tensorkiln.quantize.data.samples import Group
from tensorkiln.quantize.data.sources import Feeds
from tensorkiln.quantize.layers import WeightedLayer

UNREACHED = "calibration never takes its branch of an If"
_SMALL_SHARE = 0.01
_MANY_WEIGHTS = 5_000_000
_HALF_MACS_PER_BYTE = 100  # about what NVIDIA's cards compute in FP16 while they move one byte
_WORK_PER_VALUE = 80
_WORK_PER_WEIGHT = 2000
_WORK_PER_NODE = 100_000_000


@dataclass(frozen=True)
class Network:
    model: ir.Model
    shapes: dict[str, tuple[int, ...]]  # on one sample; without one, 1 stands for a dynamic size
    layers: dict[str, WeightedLayer]  # in the graph's order
    macs: dict[str, int]  # of every weighted node
    stays_float: dict[str, str]  # weighted nodes that are not to run in integers, and why
    unreached: frozenset[str]  # tensors in a branch of an If that no sample takes
    dtype: DType = DType.INT8  # that its layers are quantized to: INT8 or FP8

    @property
    def candidates(self) -> list[str]:
        return [key for key in self.layers if key not in self.stays_float]

    @functools.cached_property
    def work(self) -> int:
        """The cost of one run on the CPU, in multiply-accumulates. Searches count it, not time."""
        return sum(self.macs.values()) + _WORK_PER_VALUE * sum(map(math.prod, self.shapes.values())) + 1

    @functools.cached_property
    def making(self) -> int:
        """The cost of making an engine, in the same unit."""
        weights = sum(layer.weight.size for layer in self.layers.values())
        return _WORK_PER_WEIGHT * weights + _WORK_PER_NODE * len(self.model.graph)

    @functools.cached_property
    def _all_macs(self) -> int:
        return max(sum(self.macs.values()), 1)

    @functools.cached_property
    def is_large(self) -> bool:
        """Whether it takes seconds to round its weights."""
        return sum(layer.weight.size for layer in self.layers.values()) > _MANY_WEIGHTS

    @functools.cached_property
    def _savings(self) -> dict[str, float]:
        """The time that each layer saves in INT8 over FP16, in the time that a GPU takes to move a byte.

        That is half of its arithmetic, a byte for each value that it reads, and its part of a byte for each
        of those that is written. Conversions happen in the epilogue before it, and cost nothing more.
        """
        readers = collections.Counter(layer.data for layer in self.layers.values())
        return {
            key: self.macs[key] / (2 * _HALF_MACS_PER_BYTE)
            + math.prod(self.shapes.get(name(layer.data), ())) * (1 + 1 / readers[layer.data])
            for key, layer in self.layers.items()
        }

    def time_share(self, layers: frozenset[str]) -> float:
        """Their part of all the time that INT8 saves on a GPU."""
        return math.fsum(self._savings.get(key, 0) for key in layers) / (sum(self._savings.values()) or 1)

    def by_input(self, layers: frozenset[str]) -> list[frozenset[str]]:
        """Layers that read the same tensor change precision together, so that it is stored in one form."""
        readers: dict[str, list[str]] = {}
        for key in filter(layers.__contains__, self.layers):
            readers.setdefault(name(self.layers[key].data), []).append(key)
        return [frozenset(keys) for keys in readers.values()]

    def share(self, layers: Sequence[str] | frozenset[str]) -> float:
        """Their part of all multiply-accumulates."""
        return sum(self.macs.get(key, 0) for key in layers) / self._all_macs


def pin_layers(model: ir.Model, patterns: Sequence[str]) -> None:
    """Marks as FP32 the nodes that `keep_float` names, by their own name or that of a result."""
    nodes = list(model.graph.all_nodes())
    spellings = {node: [name(node), *(one for v in node.outputs for one in names(v))] for node in nodes}
    known = {one for each in spellings.values() for one in each}
    for pattern in (part.strip() for one in patterns for part in ([one] if one in known else one.split(","))):
        exact = [node for node in nodes if pattern in spellings[node]]
        found = exact or [node for node in nodes if fnmatch.filter(spellings[node], pattern)]
        if not found:
            raise OptionError(
                f"keep_float names {pattern!r}, and the model has no such layer.",
                hint=did_you_mean(pattern, map(name, nodes))
                + " `tensorkiln inspect` lists an engine's layers.",
            )
        for node in found:
            keep_fp32(node, "named in keep_float")


def survey(
    model: ir.Model, feeds: Feeds | None, data: Iterable[Group] | None = None, dtype: DType = DType.INT8
) -> Network:
    """With `data`, a branch of an If has the shapes of the first sample that takes it."""
    shapes = measure_shapes(model, feeds)
    unreached = frozenset() if data is None else _measure_branches(model, data, shapes)
    weighted = [node for node in model.graph if op(node) in WEIGHTED]
    network = Network(
        model, shapes, {}, {name(node): _macs(node, shapes) for node in weighted}, {}, unreached, dtype
    )
    pooled: set[ir.Value] = set()
    for node in model.graph:
        small = op(node) in WEIGHTED and network.share([name(node)]) < _SMALL_SHARE
        follows = small or op(node) in ELEMENTWISE | RESHAPES or op(node) in NORMS
        if _is_global_pool(node, shapes) or (follows and pooled.issuperset(variables(node))):
            pooled.update(node.outputs)
        if op(node) not in WEIGHTED:
            continue
        layer = "named in keep_float" if is_fp32(node) else WeightedLayer.of(node)
        layer = UNREACHED if name(node.outputs[0]) in unreached else layer
        if isinstance(layer, str):
            network.stays_float[name(node)] = layer
            continue
        network.layers[layer.name] = layer
        if layer.output in pooled:
            network.stays_float[layer.name] = (
                f"it follows a global pool, and is too small to gain from {dtype.label.upper()}"
            )
        elif dtype.is_float and layer.groups > 1 and layer.weight.shape[1] == 1:
            network.stays_float[layer.name] = "it is depthwise, so it has no GEMM for FP8 to speed up"
    return network


def measure_shapes(model: ir.Model, feeds: Feeds | None) -> dict[str, tuple[int, ...]]:
    """The shape of every activation. The model is run only for those that do not follow from the inputs'."""
    sizes: dict[object, int] = {}
    for value in model.graph.inputs:
        if feeds and value.shape is not None and name(value) in feeds:
            sizes.update(zip(map(str, value.shape), feeds[name(value)].shape, strict=True))
    sizes.pop("None", None)
    shapes, unknown = {}, []
    for value in activations(model.graph):
        dims = [d if isinstance(d, int) else sizes.get(str(d)) for d in value.shape or ()]
        shapes[name(value)] = tuple(1 if size is None else size for size in dims)
        if value.shape is None or None in dims:
            unknown.append(name(value))
    if feeds and unknown:
        shapes.update(_shape_probe(model, unknown)(feeds))
    return shapes


def _measure_branches(
    model: ir.Model, data: Iterable[Group], shapes: dict[str, tuple[int, ...]]
) -> frozenset[str]:
    """Corrects `shapes` for the tensors in branches, and returns those that are empty for every sample."""
    inside = behind_gates(model.graph)
    missing = [name(value) for value in activations(model.graph) if value.producer() in inside]
    if missing:
        probe = _shape_probe(model, missing)
        for group in data:
            found = probe(group.feeds)
            shapes.update({key: found[key] for key in missing if math.prod(found[key])})
            if not (missing := [key for key in missing if not math.prod(found[key])]):
                break
    return frozenset(missing)


def _shape_probe(model: ir.Model, tensors: list[str]) -> Callable[[Feeds], dict[str, tuple[int, ...]]]:
    probe = model.clone()
    values = {name(value): value for value in activations(probe.graph)}
    b = Builder.after(probe.graph[-1], "shapes")
    asked = {key: b("Shape", values[key]) for key in tensors}
    probe.graph.outputs.extend(asked.values())
    tidy(probe)
    run = compile_model(probe)

    def shapes_on(feeds: Feeds) -> dict[str, tuple[int, ...]]:
        results = run(feeds)
        return {key: tuple(results[name(result)].tolist()) for key, result in asked.items()}

    return shapes_on


def _shape(value: ir.Value | None, shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    if (array := constant(value)) is not None:
        return array.shape
    return shapes.get(name(value), ()) if value is not None else ()


def _macs(node: ir.Node, shapes: dict[str, tuple[int, ...]]) -> int:
    """At least one for each weight, since a dynamic size may be unknown or 0 on the sample."""
    return max(macs(node, lambda value: _shape(value, shapes)), math.prod(_shape(node.inputs[1], shapes)), 1)


def _is_global_pool(node: ir.Node, shapes: dict[str, tuple[int, ...]]) -> bool:
    """A transformer's pool is often to take one token."""
    if op(node) in ("GlobalAveragePool", "GlobalMaxPool"):
        return True
    if op(node) == "Gather" and (index := constant(node.inputs[1])) is not None and index.size == 1:
        return len(_shape(node.inputs[0], shapes)) == 3 and attribute(node, "axis", 0) in (1, -2)
    if op(node) not in ("AveragePool", "ReduceMean"):
        return False
    data, output = _shape(node.inputs[0], shapes), _shape(node.outputs[0], shapes)
    known = node.outputs[0].shape is not None and all(isinstance(d, int) for d in node.outputs[0].shape[1:])
    return known and len(data) > 2 and math.prod(output[1:]) in (data[1], data[-1])
