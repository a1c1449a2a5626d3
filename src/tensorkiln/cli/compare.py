"""`tensorkiln compare`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import console, options
from tensorkiln.engine.atomic import atomic_write
from tensorkiln.engine.errors import KilnError, ModelError, WriteError
from tensorkiln.engine.progress import KilnWarning, Progress
from tensorkiln.engine.protection import protecting

if TYPE_CHECKING:
    import onnx_ir as ir

    from tensorkiln.runtime.cuda import TaskTime
    from tensorkiln.runtime.engine import Engine
    from tensorkiln.vision.preprocess import Preprocess


def _setting(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{what} Default: as the engine was built.", show_default=False)


def compare(
    engine: options.EnginePath,
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The model that the engine was built from.")],
    data: Annotated[
        str,
        typer.Option("--data", metavar="DATA", help="A folder or list of images, or a .npy or .npz file."),
    ],
    weights: Annotated[str | None, typer.Option(metavar="FILE", help="Of a Caffe or Darknet model.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page with plots.")] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many layers to list; 0 for all.")] = 15,
    scale: Annotated[str | None, _setting("X", "Pixels are multiplied by this.")] = None,
    mean: Annotated[str | None, _setting("R,G,B", "Then this is subtracted.")] = None,
    std: Annotated[str | None, _setting("R,G,B", "Then they are divided by this.")] = None,
    bgr: Annotated[bool | None, typer.Option("--bgr/--rgb", help="The order of the channels.")] = None,
    resize: Annotated[str | None, _setting("HOW", "How images are resized.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure an engine against its FP32 model: error by output and by layer, and inputs out of range."""
    from tensorkiln.builder.loading import load
    from tensorkiln.runtime import range_check
    from tensorkiln.runtime.devices import DeviceChoice
    from tensorkiln.vision.preprocess import Preprocess

    given = {"scale": scale, "mean": mean, "std": std, "bgr": bgr, "resize": resize}
    choice = DeviceChoice.parse(device)
    simulated = choice.kind == "simulator" or (choice.kind == "auto" and not choice.wants_gpu())
    with (
        protecting((engine, model, weights, data), [html]),
        range_check.paused(),  # the result has a table of the inputs' ranges
        load(engine, "simulator" if simulated else device) as loaded,
        console.progress_display(quiet) as progress,
    ):
        settings = (loaded.preprocess or Preprocess()).to_dict()
        images = Preprocess.of(settings | {key: value for key, value in given.items() if value is not None})
        if loaded.inputs and any(given[key] is not None for key in ("scale", "mean", "std")):
            images.warn_of_mixed_units(loaded.inputs[0].dtype)
        progress("Reading the model", 0, None)
        result: dict[str, Any] = {"engine": engine.name, "model": Path(model).name, "simulated": simulated}
        result |= _measure(loaded, _source(loaded, model, weights), data, images, html is not None, progress)
    if html is not None:
        from tensorkiln.quantize.analysis.html_report import render_page

        with atomic_write(html) as file:
            file.write(render_page(result).encode(errors="replace"))
    if as_json:
        console.say_json(result)
    else:
        _say(result, top)


def _source(engine: Engine, model: str, weights: str | None) -> ir.Model:
    """The model, cut where the engine was."""
    from tensorkiln import frontends, graph
    from tensorkiln.graph.query import dims

    inputs, outputs = ([spec.name for spec in specs] for specs in (engine.inputs, engine.outputs))
    shapes = {spec.name: spec.range for spec in engine.inputs if spec.range}
    random = bool((engine.report.get("source") or {}).get("random_weights"))
    read = functools.partial(frontends.read_model, model, weights=weights, random_weights=random)
    hint = "Name the model that the engine was built from."
    try:
        source = read(shapes=shapes).model
    except WriteError:
        raise
    except KilnError:  # it may be readable only between the engine's ends
        source = None
    if source is None or _ends(source) != (inputs, outputs):
        try:
            source = read(inputs=inputs, outputs=outputs, shapes=shapes).model
        except KilnError as error:
            raise ModelError(error.message, hint=f"{error.hint} {hint}") from error
    source = graph.clean(source)
    for spec, value in zip(
        (*engine.inputs, *engine.outputs), (*source.graph.inputs, *source.graph.outputs), strict=False
    ):
        if _differ(spec.shape, dims(value)):
            raise ModelError(
                f"{spec.name!r} is {spec.shape} in the engine and {dims(value)} in {model}.", hint
            )
    return source


def _ends(model: ir.Model) -> tuple[list[str | None], ...]:
    given = [value.name for value in model.graph.inputs if value.const_value is None]
    return given, [value.name for value in model.graph.outputs]


def _differ(first: Sequence[object] | None, second: Sequence[object] | None) -> bool:
    if first is None or second is None:
        return False
    fixed = (pair for pair in zip(first, second, strict=False) if all(isinstance(size, int) for size in pair))
    return len(first) != len(second) or any(one != other for one, other in fixed)


def _measure(
    engine: Engine, source: ir.Model, data: str, images: Preprocess, timed: bool, progress: Progress
) -> dict[str, Any]:
    from tensorkiln.backends.portable import unpack_graph
    from tensorkiln.quantize.analysis.compare import Comparison
    from tensorkiln.quantize.data.samples import Samples
    from tensorkiln.quantize.data.texts import tokenized

    portable, report = unpack_graph(engine.data.graph, engine.data.tensors), engine.report
    shapes = {spec.name: spec.range for spec in engine.inputs if spec.range}
    with contextlib.closing(Samples(portable, shapes, images)) as samples:
        samples.read(tokenized(data, engine.data.tokenizer, engine.inputs), progress)
        samples.fit_to(engine.run)
        result = Comparison(source, portable, engine.run, report, samples, progress, engine.head).report()
        try:
            times = engine.profile(next(samples.groups(samples.all)).feeds) if timed else []
        except KilnError:
            warnings.warn(
                "The layers could not be timed, so the page has no times.", KilnWarning, stacklevel=2
            )
            times = []
    facts = {
        "precision": engine.precision,
        "device": engine.device,
        "int8_mac_fraction": report["int8_mac_fraction"],
        "fp8_mac_fraction": report.get("fp8_mac_fraction", 0.0),
    }
    return facts | result | {"times": _by_layer(times)}


def _by_layer(times: Sequence[TaskTime]) -> list[dict[str, Any]]:
    """A layer may run as several kernels."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for task in times:
        empty = {"layers": list(task.layers), "precision": task.precision, "microseconds": 0.0}
        rows.setdefault(task.layers, empty)["microseconds"] += task.microseconds
    return list(rows.values())


def _say(result: Mapping[str, Any], top: int) -> None:
    where = "the GPU's arithmetic, simulated on the CPU" if result["simulated"] else result["device"]
    console.say(f"{result['engine']} ({result['precision']}, {where}) on {result['samples']} samples")
    layers = result["layers"][: top or None]
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("output", "SNR, dB", "largest error", ""): [
            (
                row["name"],
                f"{row['snr_db']:.1f}",
                f"{row['max_error']:.4g}",
                _other_shapes(row["other_shapes"]),
            )
            for row in result["outputs"]
        ],
        ("part", "value", "default limit", f"measure ({result['task']})"): [
            (row["output"], f"{row['value']:.3g}", row["limit"], row["measure"]) for row in result["measures"]
        ],
        (
            f"layer (worst {len(layers)} of {len(result['layers'])})",
            "SNR, dB",
            "lost, dB",
            "precision",
            "op",
        ): [
            (row["name"], f"{row['snr_db']:.1f}", _decibels(row["lost_db"]), row["precision"], row["op"])
            for row in layers
        ],
        ("input", "calibrated range", "this data", "outside"): [
            (row["name"], _span(row["range"]), _span(row["seen"]), f"{row['outside']:.2%}")
            for row in result["inputs"]
        ],
    }
    for header, rows in tables.items():
        if rows:
            console.say()
            console.say_table([header, *rows], right=(1, 2))
    for warning in result["warnings"]:
        console.say()
        console.say(warning)


def _other_shapes(count: int) -> str:
    return f"{count} runs gave another shape, and are left out" if count else ""


def _decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _span(ends: list[float]) -> str:
    return f"{ends[0]:.4g} to {ends[1]:.4g}"
