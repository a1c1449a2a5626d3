"""An engine's report, as the few lines that `build` ends with and `inspect` starts with."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tensorkiln.cli import console
from tensorkiln.engine.memory import format_bytes

Report: TypeAlias = Mapping[str, Any]
Line: TypeAlias = tuple[str, str]  # a heading and its text

_MOST_REASONS = 3


@dataclass(frozen=True)
class LayerGroup:
    precision: str
    device: str
    reason: str
    names: list[str]
    share: float  # of the multiply-accumulates


def layer_groups(report: Report) -> list[LayerGroup]:
    """The layers by precision, device and reason, with the most work first."""
    grouped = collections.defaultdict(list)
    for layer in report["layers"]:
        grouped[layer["precision"], layer["device"], layer["reason"]].append(layer)
    total = _macs(report["layers"]) or 1
    groups = [
        LayerGroup(*key, [layer["name"] for layer in layers], _macs(layers) / total)
        for key, layers in grouped.items()
    ]
    return sorted(groups, key=lambda group: (-group.share, -len(group.names)))


def say_summary(path: Path, report: Report, speed: str = "") -> None:
    size = f", {format_bytes(path.stat().st_size)}" if path.is_file() else ""
    console.say_table(
        [
            ("Engine", f"{path}{size}"),
            *_interface(report),
            *_plans(report),
            *_precision(report),
            *([("Speed", speed)] if speed else []),
            *_accuracy(report),
        ]
    )


def _interface(report: Report) -> Iterator[Line]:
    for side in ("input", "output"):
        for tensor in report[f"{side}s"]:
            span = "".join(f", {end} {_shape(shape)}" for end, shape in (tensor.get("range") or {}).items())
            yield side.title(), f"{tensor['name']}: {tensor['dtype']} {_shape(tensor.get('shape'))}{span}"
    if report.get("preprocess"):
        yield "Images", _pairs(report["preprocess"])
    if report.get("head"):
        yield "Head", _pairs(report["head"]).removeprefix("name ")
    accuracy = report.get("accuracy") or {}
    if accuracy.get("measured") and "kept_in_fp32" not in accuracy:
        yield "Note", "An earlier release measured the accuracy without FP16's rounding. Use `compare`."
    for note in (report.get("source") or {}).get("notes", ()):
        yield "Note", note


def _plans(report: Report) -> Iterator[Line]:
    tuned, check = report["tuned_on"], report.get("check") or {}
    targets = [f"{name} (tuned on {tuned[name]})" if name in tuned else name for name in report["targets"]]
    yield "Runs on", ", ".join([*targets, "cpu"])
    if versions := report.get("cuda_versions"):
        yield "Driver", ", ".join(f"CUDA {version} or later for {name}" for name, version in versions.items())
    checked = check.get("plans") or {}
    plans = {"cpu": "not run"} | dict.fromkeys(report["targets"], "compiled only") | checked
    if checked or not check:  # an older engine does not say which plan its check ran
        yield "Plans", ", ".join(f"{name} {state}" for name, state in plans.items())
    if check:
        inputs = {"calibration": " on a calibration sample", "made up": " on made-up inputs"}
        found = f"{check.get('status')}{inputs.get(str(check.get('data')), '')}"
        yield "Check", f"{found}. {check['reason']}" if check.get("reason") else found
    if round_trips := report.get("round_trips"):
        yield "Round trips", f"{round_trips} from the GPU to the host and back"
    if conversions := report.get("conversions"):
        yield "Conversions", f"{conversions} kernel(s) only change a type or a layout"
    yield "Memory", ", ".join(f"{part} {format_bytes(count)}" for part, count in report["memory"].items())


def _precision(report: Report) -> Iterator[Line]:
    asked = report["precision"]
    if text := _pairs(report.get("calibration") or {}):
        yield "Calibration", text
    share = report.get(f"{asked}_mac_fraction")
    yield (
        "Precision",
        asked + ("" if share is None else f", {share:.1%} of multiply-accumulates in {asked.upper()}"),
    )
    stored = collections.Counter(filter(None, (layer.get("weight_type") for layer in report["layers"])))
    if stored:
        yield "Weights", ", ".join(f"{dtype} in {count} layer(s)" for dtype, count in stored.most_common())
    others = [
        group for group in layer_groups(report) if group.precision != asked and group.share and group.reason
    ]
    for group in others[:_MOST_REASONS]:
        more = f" and {len(group.names) - 1} more" if len(group.names) > 1 else ""
        yield (
            f"In {group.precision}",
            f"{group.share:.1%} of the work, {group.names[0]}{more}: {group.reason}",
        )
    if rest := others[_MOST_REASONS:]:
        work = sum(group.share for group in rest)
        yield "", f"{work:.1%} more, for other reasons. `tensorkiln inspect` lists them."


def _accuracy(report: Report) -> Iterator[Line]:
    accuracy, asked = report.get("accuracy") or {}, report["precision"]
    if not accuracy.get("measured"):
        if asked != "fp32":
            yield "Accuracy", "not measured. Build with sample data (--calib), or run `tensorkiln compare`."
        return
    if metric := accuracy.get("metric"):
        engine, fp32, drop = (_text(metric.get(key)) for key in ("engine", "fp32", "max_drop"))
        yield "Accuracy", f"your metric is {engine}, against {fp32} in FP32. It may fall by {drop}."
    if findings := accuracy.get("outputs"):
        snr, samples, task = (_text(accuracy.get(key)) for key in ("snr_db", "samples", "task"))
        yield (
            "Accuracy",
            f"{snr} dB of signal to noise against FP32, on {samples} sample(s), judged as {task}",
        )
        yield "", ", ".join(_worst_of_each_measure(findings))
    if accuracy.get("moved_for_speed"):
        yield "Trade-off", f"--force-precision keeps in {asked.upper()} the layers that are faster in FP16."
    if accuracy.get("moved_to_float") or accuracy.get("kept_in_fp32"):
        yield (
            "Trade-off",
            f"A larger --max-drop keeps more in {asked.upper()}. A smaller one is more accurate.",
        )
    else:
        yield (
            "Trade-off",
            f"The guard moved nothing out of {asked.upper()}. A small --max-drop makes it do so.",
        )


def _worst_of_each_measure(findings: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    worst: dict[str, Mapping[str, Any]] = {}
    for finding in sorted(findings, key=lambda finding: -(finding.get("value") or 0)):
        worst.setdefault(finding["measure"], finding)
    for measure, finding in worst.items():
        yield f"{measure} {_text(finding.get('value'))} (limit {_text(finding.get('limit'))})"


def _macs(layers: Iterable[Mapping[str, Any]]) -> int:
    return sum(layer["macs"] for layer in layers)


def _shape(shape: list[int | str] | None) -> str:
    return "of any shape" if shape is None else f"({', '.join(map(str, shape))})"


def _text(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _pairs(entries: Mapping[str, Any]) -> str:
    """The short entries. `--json` has the rest."""
    return ", ".join(
        f"{key.replace('_', ' ')} {text}"
        for key, value in entries.items()
        if value not in (None, [], "")
        and (("{" not in (text := _text(value)) and len(text) < 60) or isinstance(value, str))
    )
