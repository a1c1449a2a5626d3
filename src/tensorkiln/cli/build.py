"""`tensorkiln build`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from tensorkiln.builder.supervision import STALL_SECONDS, supervised
from tensorkiln.cli import console, options, ray_options
from tensorkiln.cli.summary import say_summary
from tensorkiln.engine.errors import KilnError

if TYPE_CHECKING:
    from tensorkiln.runtime.engine import Engine


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, case_sensitive=False)


def build(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A model's file, hf://owner/repo/file, or hf://owner/repo.")
    ],
    engine: Annotated[
        str | None,
        _option(
            "-o", "--engine", metavar="ENGINE", help="The file to write. Default: MODEL's name, as .kiln."
        ),
    ] = None,
    weights: Annotated[
        str | None, _option(metavar="FILE", help="The weights of a Caffe or Darknet model.")
    ] = None,
    random_weights: Annotated[
        bool, _option("--random-weights", help="Build a prototxt or cfg without weights, for timing.")
    ] = False,
    inputs: Annotated[
        list[str] | None, _option("--input", metavar="NAME", help="Start at this tensor.")
    ] = None,
    outputs: Annotated[
        list[str] | None, _option("--output", metavar="NAME", help="End at this tensor.")
    ] = None,
    shape: Annotated[
        list[str] | None, _option(metavar="NAME=SHAPE", help="x=1x3x224x224, or a range as x=MIN:OPT:MAX.")
    ] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8", "fp8"] | None,
        _option(help="Default: int8 given data or a cache, a quantized model's own, else fp32."),
    ] = None,
    calib: Annotated[
        str | None,
        _option(metavar="DATA", help="A folder or list of images, a .npy or .npz file, or lines of text."),
    ] = None,
    scale: Annotated[
        str | None, _option(metavar="X", help="Pixels are multiplied by this. Default: 1/255.")
    ] = None,
    mean: Annotated[
        str | None, _option(metavar="R,G,B", help="Then this is subtracted. A Caffe mean file will do.")
    ] = None,
    std: Annotated[str | None, _option(metavar="R,G,B", help="Then they are divided by this.")] = None,
    bgr: Annotated[
        bool | None, _option("--bgr/--rgb", help="The model takes blue first; so do --mean and --std.")
    ] = None,
    resize: Annotated[
        str | None,
        _option(
            metavar="HOW",
            help="stretch (default), crop, letterbox, a short side as 256, or a size as 480x640.",
        ),
    ] = None,
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "opencv"] | None,
        _option(help="Pillow's bilinear (default) or bicubic, or OpenCV's bilinear."),
    ] = None,
    head: options.Head = None,
    labels: options.Labels = None,
    method: Annotated[
        Literal["auto", "minmax", "entropy", "percentile", "mse"],
        _option(help="How ranges are chosen. Default: auto."),
    ] = "auto",
    cache: Annotated[
        str | None,
        _option(metavar="FILE", help="A TensorRT calibration cache: read, or written when absent."),
    ] = None,
    task: Annotated[
        str | None,
        _option(
            metavar="NAME",
            help="classification, detection, segmentation, image-to-image, embedding, sequence "
            "or regression.",
        ),
    ] = None,
    truth: Annotated[
        str | None, _option(metavar="PATH", help="Labels, as for `eval`, whose metric the guard then keeps.")
    ] = None,
    truth_images: Annotated[
        str | None,
        _option(metavar="IMAGES", help="The images that --truth labels. Default: those of --calib."),
    ] = None,
    classes: options.Classes = None,
    ignore: options.Ignore = None,
    max_drop: Annotated[float | None, _option(metavar="X", help="How much accuracy may be lost.")] = None,
    keep_float: Annotated[list[str] | None, _option(metavar="LAYER", help="Keep this layer in FP32.")] = None,
    force_precision: Annotated[
        bool, _option("--force-precision", help="Keep layers in INT8 or FP8 even where FP16 is faster.")
    ] = False,
    device: options.Device = "auto",
    target: Annotated[
        list[str] | None, _option(metavar="sm_NN", help="Compile for this GPU architecture, present or not.")
    ] = None,
    cuda_version: Annotated[
        int | None, _option(metavar="N", help="12 for code that also loads on drivers from 525 to 575.")
    ] = None,
    workspace: Annotated[
        str | None, _option(metavar="SIZE", help="A ceiling on device memory, as 2GiB.")
    ] = None,
    strict: Annotated[bool, _option("--strict", help="Refuse a layer that has no GPU kernel.")] = False,
    tune: Annotated[bool, _option(help="Time the kernels' tactics on the GPU. Default: yes.")] = True,
    tune_seconds: Annotated[
        float | None, _option(metavar="SECONDS", help="A budget for that timing.")
    ] = None,
    check: Annotated[bool, _option(help="Compare the engine with the source model. Default: yes.")] = True,
    dump: Annotated[
        str | None,
        _option(metavar="DIR", help="Write each stage's graph, the kernel IR and the source here."),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, metavar="SECONDS", help="Stop a build that shows no progress for this long."),
    ] = STALL_SECONDS,
    ray: ray_options.Address = None,
    workers: ray_options.Workers = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Build an engine from a model."""
    if misplaced := [name for name in outputs or () if name.endswith(".kiln")]:
        raise typer.BadParameter(
            f"it names a tensor. To name the file, write -o {misplaced[0]}", param_hint="--output"
        )
    ray_options.require_ray(ray, workers)
    path = engine if engine is not None else f"{Path(model).stem or 'model'}.kiln"
    images = {
        "scale": scale,
        "mean": mean,
        "std": std,
        "bgr": bgr,
        "resize": resize,
        "interpolation": interpolation,
    }
    labelled = {"truth": truth, "images": truth_images, "classes": classes, "ignore": ignore}
    if truth is None and any(labelled.values()):
        raise typer.BadParameter("--truth-images, --classes and --ignore need --truth.")
    job = functools.partial(
        build_to_report,
        model,
        weights=weights,
        inputs=inputs or None,
        outputs=outputs or None,
        shapes=options.named_shapes(shape),
        random_weights=random_weights,
        precision=precision,
        calibration=calib,
        preprocess={name: value for name, value in images.items() if value is not None} or None,
        head=head,
        labels=labels,
        method=method,
        cache=cache,
        task=task,
        truth={name: value for name, value in labelled.items() if value} or None,
        max_drop=max_drop,
        keep_float=keep_float or (),
        force_precision=force_precision,
        device=device,
        targets=target,
        cuda_version=cuda_version,
        workspace=workspace,
        strict=strict,
        tune=tune,
        tune_seconds=tune_seconds,
        check=check,
        dump=dump,
        save_to=path,
        ray=None if ray is None else (ray, workers),
        timed=check and not as_json,
    )
    with console.progress_display(quiet) as progress:
        report, speed = supervised(job, progress, timeout)
    if as_json:
        console.say_json(report)
    else:
        say_summary(Path(path), report, speed)


def build_to_report(
    model: object, ray: tuple[str, int | None] | None, timed: bool, **keywords: Any
) -> tuple[dict[str, Any], str]:
    """The report, and the summary's line on speed. The report holds no time, so that builds repeat."""
    from tensorkiln.builder.pipeline import build as build_engine

    if ray is not None:
        from tensorkiln.serve.workers import RayWorkers

        keywords["workers"] = RayWorkers(*ray)
    with build_engine(model, **keywords) as engine:
        if not timed:
            return engine.report, ""
        keywords["progress"]("Timing the engine", 0, None)
        return engine.report, _speed(engine)


def _speed(engine: Engine) -> str:
    from tensorkiln.runtime.inputs import example_shapes

    on_gpu = engine.device.startswith("cuda")
    if engine.report["targets"] and not on_gpu:
        return "not timed without a GPU. Run `tensorkiln bench` on the target."
    try:
        times = engine.benchmark(runs=20 if on_gpu else 3, warmup=1)
    except KilnError as error:
        return f"not timed. {error.message} Give `tensorkiln bench` real inputs."
    shapes = ", ".join(
        "x".join(map(str, shape)) or "a scalar" for shape in example_shapes(engine.inputs, {}).values()
    )
    whole, on_device = times["host_to_host_ms"], times["on_device_ms"]
    copies = f", or {whole['median']:,.3f} ms with the copies" if on_device else ""
    return f"{(on_device or whole)['median']:,.3f} ms on {engine.device} for {shapes or 'a call'}{copies}"
