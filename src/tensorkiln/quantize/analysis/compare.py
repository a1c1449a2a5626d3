"""Where an engine differs from its source model: at the outputs, along the layers, and in its ranges."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu import Run, compile_model
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.weights import Array
from tensorkiln.graph.edit import with_outputs
from tensorkiln.graph.precision import REASON, PrecisionPlan, plan_precision, simulate
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.graph.query import WEIGHTED, activations, name, op, required, variables
from tensorkiln.graph.stored_weights import levels_type
from tensorkiln.options import Range
from tensorkiln.quantize.accuracy.judge import Judge
from tensorkiln.quantize.accuracy.metrics import ErrorSums
from tensorkiln.quantize.calibrate.observer import run_group
from tensorkiln.quantize.data.samples import Sample, Samples
from tensorkiln.quantize.network import measure_shapes
from tensorkiln.quantize.qdq.emit import stored_form
from tensorkiln.quantize.qdq.export import activation_params
from tensorkiln.quantize.runner import Runner
from tensorkiln.vision.heads import Head

_LAYER_SAMPLES = 16
_JUDGED_SAMPLES = 32
_MOST_VALUES = 1 << 27  # of all layers in one run; past it, only layers with weights are compared
_BINS = 48
_MARGIN = 0.25  # of a range's width, shown on each side of it
_OUTSIDE = 0.01  # share of an input's values
_UNUSED = 1 / 8  # share of an input's range


@dataclass
class _Distribution:
    """How a tensor's values lie against a range. The outer bins also count all that is beyond them."""

    span: Range
    slack: float = 0.0
    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    outside: int = 0
    seen: Range = (math.inf, -math.inf)

    @property
    def window(self) -> Range:
        margin = _MARGIN * (self.span[1] - self.span[0]) or 1.0
        return self.span[0] - margin, self.span[1] + margin

    def add(self, array: Array) -> None:
        if array.size:
            start, end = self.window
            self.counts += np.histogram(np.clip(array.astype(np.float64), start, end), _BINS, (start, end))[0]
            self.outside += int(
                ((array < self.span[0] - self.slack) | (array > self.span[1] + self.slack)).sum()
            )
            self.seen = min(self.seen[0], float(array.min())), max(self.seen[1], float(array.max()))

    def report(self) -> dict[str, Any]:
        return {
            "range": list(self.span),
            "seen": list(self.seen if self.counts.any() else (0.0, 0.0)),
            "outside": self.outside / max(int(self.counts.sum()), 1),
            "histogram": {"window": list(self.window), "counts": self.counts.tolist()},
        }


@dataclass(frozen=True)
class Comparison:
    """`run` is the engine on its device, and `portable` its graph, whose layers are simulated."""

    source: ir.Model
    portable: ir.Model
    run: Run
    engine_report: Mapping[str, Any]
    samples: Samples
    progress: Progress
    head: Head | None = None

    def report(self) -> dict[str, Any]:
        """Outputs and layers come worst first; a layer's `position` is its place in the network."""
        outputs, inputs = self._outputs_and_inputs()
        layers, tensors = self._layers(_evenly_spaced(self.samples.all, _LAYER_SAMPLES))
        judged = _evenly_spaced(self.samples.all, _JUDGED_SAMPLES)
        task = (self.engine_report.get("accuracy") or {}).get("task")
        judge = Judge(self.source, self.samples, Runner(), judged, task, self.head)
        comparable = set(judge.tensors) <= {name(value) for value in activations(self.portable.graph)}
        return {
            "samples": len(self.samples.all),
            "task": judge.task,
            "warnings": [warning for entry in inputs if (warning := _mismatch(entry))],
            "inputs": inputs,
            "outputs": sorted(outputs, key=lambda entry: entry["snr_db"]),
            "measures": judge.measure(self._simulated).report() if comparable else [],
            "layers": sorted(layers, key=lambda entry: entry["snr_db"]),
            "tensors": sorted(tensors, key=lambda entry: -entry["outside"]),
        }

    @functools.cached_property
    def _simulated(self) -> ir.Model:
        return simulate(self.portable, self.engine_report["precision"])

    @functools.cached_property
    def _quantized(self) -> dict[str, QuantParams]:
        quantizers = activation_params(self.portable.graph)
        return {name(required(node, 0)): params for node, params in quantizers.items()}

    def _outputs_and_inputs(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        calibrated = (self.engine_report.get("calibration") or {}).get("inputs") or {}
        quantized = {key: params.span for key, params in self._quantized.items()}
        spans = {
            spec.name: calibrated.get(spec.name) or quantized.get(spec.name) for spec in self.samples.inputs
        }
        distributions = {
            key: _Distribution((span[0], span[1]), (span[1] - span[0]) / 510)
            for key, span in spans.items()
            if span
        }
        errors = {name(value): ErrorSums() for value in self.source.graph.outputs}
        other_shapes = dict.fromkeys(errors, 0)
        reference, done = compile_model(self.source, integers=False), 0
        for group in self.samples.groups(self.samples.all):
            truth, results = run_group(reference, group), run_group(self.run, group)
            for key, error in errors.items():
                exact, found = (group.real(np.asarray(each[key])) for each in (truth, results))
                if exact.shape == found.shape:
                    error.add(exact, found)
                else:
                    other_shapes[key] += 1
            for key, distribution in distributions.items():
                distribution.add(group.real(group.feeds[key]))
            done += len(group.samples)
            self.progress("Comparing outputs", done, len(self.samples.all))
        return (
            [
                {"name": key, **_error_report(error), "other_shapes": other_shapes[key]}
                for key, error in errors.items()
            ],
            [{"name": key, **distribution.report()} for key, distribution in distributions.items()],
        )

    def _layers(self, some: Sequence[Sample]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        shapes = measure_shapes(self.source, next(self.samples.groups(some)).feeds)
        nodes = [node for node in self.portable.graph if node.outputs and name(node.outputs[0]) in shapes]
        nodes = [node for node in nodes if node.outputs[0].dtype == ir.DataType.FLOAT]
        if sum(math.prod(shape) for shape in shapes.values()) > _MOST_VALUES:
            nodes = [node for node in nodes if op(node) in WEIGHTED]
        errors = {name(node.outputs[0]): ErrorSums() for node in nodes}
        forms = {name(node.outputs[0]): stored_form(node.outputs[0]) or (1, 0) for node in nodes}
        distributions = {
            key: _Distribution(params.span, params.scale / 2) for key, params in self._quantized.items()
        }
        reference = compile_model(with_outputs(self.source, errors), integers=False)
        engine = compile_model(with_outputs(self._simulated, [*errors, *distributions]), integers=False)
        for done, group in enumerate(self.samples.groups(some)):
            self.progress("Comparing layers", done, len(some))
            truth, results = reference(group.feeds), {**group.feeds, **engine(group.feeds)}
            for key, error in errors.items():
                if truth[key].shape == results[key].shape:
                    error.add(
                        group.real(truth[key]), group.real(results[key] * forms[key][0] + forms[key][1])
                    )
            for key, distribution in distributions.items():
                distribution.add(group.real(results[key]))
        built = {layer["name"]: layer for layer in self.engine_report.get("layers", ())}
        if not self.engine_report.get("targets"):  # the report is of the CPU's plan, which is not what ran
            built = self._planned(nodes)
        layers = []
        for position, node in enumerate(nodes):
            error = errors[name(node.outputs[0])]
            if error.signal or error.noise:
                known = {key: built.get(name(node), {}).get(key, "") for key in ("precision", "reason")}
                entry = {
                    "name": name(node),
                    "op": node.op_type,
                    "position": position,
                    **known,
                    **_error_report(error),
                }
                before = _input_snr(node, errors)
                layers.append(
                    entry | {"lost_db": None if before is None else round(before - entry["snr_db"], 2)}
                )
        return layers, [{"name": key, **distribution.report()} for key, distribution in distributions.items()]

    def _planned(self, nodes: Sequence[ir.Node]) -> dict[str, dict[str, str]]:
        plan = plan_precision(self.portable, self.engine_report["precision"])
        return {
            name(node): {
                "precision": (plan.operands.get(node) or _stored(plan, node.outputs[0])).label,
                "reason": node.metadata_props.get(REASON, ""),
            }
            for node in nodes
        }


def _stored(plan: PrecisionPlan, value: ir.Value) -> DType:
    """A result that only goes to Q nodes is never stored as floats."""
    types = {levels_type(reader) if op(reader) == "QuantizeLinear" else None for reader in value.consumers()}
    dtype = (
        plan.stored(value)
        if len(types) != 1 or value.is_graph_output()
        else types.pop() or plan.stored(value)
    )
    return DType.INT8 if dtype == DType.UINT8 else dtype or DType.FLOAT32


def _error_report(error: ErrorSums) -> dict[str, float]:
    return {"snr_db": round(error.snr_db, 2), "max_error": error.largest}


def _input_snr(node: ir.Node, errors: Mapping[str, ErrorSums]) -> float | None:
    """Of the worst input, before that was quantized. None if the inputs are exact."""
    found = []
    for value in variables(node):
        while name(value) not in errors and (source := value.producer()) is not None and variables(source):
            value = variables(source)[0]
        if (error := errors.get(name(value))) is not None and error.noise:
            found.append(error.snr_db)
    return min(found, default=None)


def _evenly_spaced(samples: Sequence[Sample], count: int) -> list[Sample]:
    return list(samples[:: -(-len(samples) // count)])


def _mismatch(entry: Mapping[str, Any]) -> str:
    (low, high), (least, most) = entry["range"], entry["seen"]
    ranges = f"Input {entry['name']!r} was calibrated on {low:.4g} to {high:.4g}, "
    ranges += f"and this data spans {least:.4g} to {most:.4g}"
    hint = "Check that both are preprocessed alike."
    outside = f"{entry['outside']:.1%} of its values lie outside"
    if most - least < _UNUSED * (high - low):
        return f"{ranges}, a small part of that; {outside}. {hint}"
    return f"{ranges}: {outside}. {hint}" if entry["outside"] > _OUTSIDE else ""
