"""`tensorkiln.build`: the steps from a model to an engine."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorkiln import frontends, graph
from tensorkiln.backends.dump import Dump
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.builder import head_step, plans, precision_step, specs, verify
from tensorkiln.builder.loading import add_plan
from tensorkiln.builder.report import with_report
from tensorkiln.engine.atomic import require_writable
from tensorkiln.engine.memory import out_of_memory_as_error
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.protection import note_read, note_write, protecting
from tensorkiln.graph.precision import simulate
from tensorkiln.options import BuildOptions, Workers
from tensorkiln.quantize.data.texts import tokenized
from tensorkiln.runtime import range_check
from tensorkiln.runtime.cuda import Device
from tensorkiln.runtime.devices import DeviceChoice
from tensorkiln.runtime.engine import Engine
from tensorkiln.vision.preprocess import Preprocess


def build(
    model: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    shapes: Mapping[str, Any] | None = None,
    example_inputs: Any = None,
    random_weights: bool = False,
    precision: str | None = None,
    calibration: Any = None,
    preprocess: Preprocess | Mapping[str, Any] | None = None,
    head: str | Mapping[str, Any] | Callable[..., Any] | None = None,
    labels: str | os.PathLike[str] | Sequence[str] | Mapping[int, str] | None = None,
    method: str = "auto",
    cache: str | os.PathLike[str] | bytes | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    workers: Workers | None = None,
    task: str | None = None,
    metric: Callable[[Engine], float] | None = None,
    truth: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    max_drop: float | None = None,
    keep_float: str | Sequence[str] = (),
    force_precision: bool = False,
    device: str = "auto",
    targets: str | Sequence[str] | None = None,
    cuda_version: int | None = None,
    workspace: int | str | None = None,
    strict: bool = False,
    tune: bool = True,
    tune_seconds: float | None = None,
    check: bool = True,
    dump: str | os.PathLike[str] | None = None,
    save_to: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Builds an engine, and returns it loaded on `device`.

    Args:
        model: A path, `hf://owner/repo/file`, an `onnx.ModelProto` or a `torch.nn.Module`. Or a transformers
            or timm model, as `hf://owner/repo` or its folder.
        weights: The second file of a Caffe or Darknet model. By default it is looked for beside the first.
        inputs: Names of tensors at which the engine starts, if not at the model's inputs.
        outputs: Names of tensors at which it ends.
        shapes: For each input's name, one shape or (min, opt, max). Other dynamic sizes accept any value.
        example_inputs: What to trace a PyTorch module with. By default, the first calibration batch.
        random_weights: Build a Caffe or Darknet model without its weights, for timing.
        precision: "fp32", "fp16", "bf16", "int8" or "fp8". By default "int8" given data or a cache, a
            quantized model's own, and else "fp32".
        calibration: A folder or list file of images, a .npy or .npz file, an array of samples, a mapping
            of such arrays, or any iterable of batches. With a tokenizer, texts or a file of them.
        preprocess: How images become inputs. The engine keeps it, and repeats it when run on an image.
        head: How outputs become results, such as "yolov8". By default it is told from the model, if certain.
        labels: The classes' names: a list, or a file with one name a line.
        method: "auto", "minmax", "entropy", "percentile" or "mse".
        cache: A calibration cache in TensorRT's format: read when it fits, and written when it is absent.
        ranges: (low, high) by tensor name, in place of what calibration finds.
        workers: A `RayWorkers`, whose processes share the calibration samples.
        task: What the accuracy guard judges by. By default it is guessed from the outputs.
        metric: The guard's measure instead: a function of an engine, where higher is better.
        truth: Labels of the calibration images, by which the guard uses `evaluate` as its metric. Or a dict
            of that function's arguments.
        max_drop: How much accuracy may be lost.
        keep_float: Layers that stay in FP32.
        force_precision: Keep layers in INT8 or FP8 even where a tuned build finds FP16 faster.
        device: Where to tune and run: "auto", "cpu", "simulator", "cuda" or "cuda:N".
        targets: GPU architectures to compile for, such as "sm_86". They need no GPU.
        cuda_version: 12 for code that also loads on CUDA 12 drivers. By default, target and driver decide.
        workspace: A ceiling on device memory, in bytes or as text such as "2GiB".
        strict: Refuse a layer that has no GPU kernel, instead of running it on the CPU.
        tune: Time the kernels' tactics on the GPU. Otherwise each takes its first.
        tune_seconds: A budget for that timing. Past it, layers take their cached or first tactic.
        check: Run the engine beside the source model, and fail if they disagree.
        dump: A folder for the graph after each stage, the kernel IR after each pass, and the kernels' source.
        save_to: A file to save the engine in. If that fails, the next build still reuses the calibration.
        progress: Called with (stage, done, total or None) as the work advances.
    """
    keywords = {name: value for name, value in locals().items() if name != "model"}
    with protecting(reads=(model, weights, calibration)):
        options = BuildOptions(**keywords | {"preprocess": _with_mean_file(preprocess)})
        Preprocess.of(options.preprocess)
        options, gpu = plans.choose_gpu(options)
        _note_files(options)
        with out_of_memory_as_error("The build"):
            return _build(model, options, gpu)


def _note_files(options: BuildOptions) -> None:
    if isinstance(options.calibration, str | os.PathLike) and os.path.isdir(options.calibration):  # noqa: PTH112
        note_read(*Path(options.calibration).rglob("*.np[yz]"))  # which a resumed build does not open
    if isinstance(options.cache, str | os.PathLike):
        cache = os.path.expanduser(options.cache)  # noqa: PTH111 - these take any text
        is_there = os.path.isfile(cache) and Path(cache).stat().st_size  # noqa: PTH113
        (note_read if is_there else note_write)(cache)
    if options.dump is not None and not os.path.isdir(options.dump):  # noqa: PTH112
        note_write(options.dump)
    if options.save_to is not None:
        note_write(options.save_to)
        require_writable(options.save_to)


def _build(model: Any, options: BuildOptions, gpu: Device | None) -> Engine:
    step, dump = options.progress, Dump(options.dump, "graph")

    step("Reading the model", 0, None)
    example_inputs, calibration = frontends.example_for(model, options.example_inputs, options.calibration)
    source = frontends.read_model(
        model,
        weights=options.weights,
        inputs=options.inputs,
        outputs=options.outputs,
        shapes=options.shapes,
        example_inputs=example_inputs,
        random_weights=options.random_weights,
    )
    dump.stage("read.onnx.txt", lambda: source.model)

    step("Cleaning the graph", 0, None)
    cleaned = graph.clean(source.model.clone())
    specs.require_room(cleaned, options.shapes, runs_on_host=gpu is None or calibration is not None)
    dump.stage("clean.onnx.txt", lambda: cleaned)
    head = head_step.choose_head(source, cleaned, options)
    preprocess = head_step.choose_preprocess(source, head, options.preprocess)
    run_stretches = head_step.run_stretches(options, preprocess)
    calibration = tokenized(
        calibration, source.tokenizer, specs.describe(cleaned.graph.inputs, options.shapes)
    )
    options = dataclasses.replace(options, calibration=calibration, preprocess=preprocess, head=head)
    options = head_step.with_truth(options)
    options = dataclasses.replace(options, task=options.task or source.task, tokenizer=source.tokenizer)

    outcome = precision_step.settle(source.model, cleaned, options, gpu)
    portable = unpack_graph(outcome.data.graph, outcome.data.tensors)
    dump.stage("quantize.onnx.txt", lambda: portable)
    dump.stage("simulate.onnx.txt", lambda: simulate(portable, outcome.data.precision))

    data = with_report(
        plans.with_gpu_plans(outcome.data, portable, options, gpu),
        source={"format": source.format, "notes": source.notes, "random_weights": source.random_weights},
        run_stretches=run_stretches,
        limits={
            "workspace": options.workspace,
            "strict": options.strict,
            "cuda_version": options.cuda_version,
        },
    )

    step("Loading the engine", 0, None)
    device = "cpu" if gpu is None and DeviceChoice.parse(options.device).kind == "auto" else options.device
    engine = Engine(data, f"cuda:{gpu.index}" if gpu else device, add_plan, copy_device=options.device)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(engine.close)
        engine.head = head
        step("Checking the engine against the source model", 0, None)
        models = source.model, cleaned, portable
        with range_check.paused():
            check = verify.check_against_source(engine, *models, outcome.sample) if options.check else None
        engine.update_report(check=check)
        outcome.write_cache()
        if options.save_to is not None:
            step("Saving the engine", 0, None)
            engine.save(options.save_to)
        outcome.forget()
        on_failure.pop_all()
    return engine


def _with_mean_file(preprocess: Any) -> Any:
    """A mean that names a Caffe mean file becomes its channels' means, which are of BGR pixels up to 255."""
    mean = preprocess.get("mean") if isinstance(preprocess, Mapping) else None
    if not isinstance(mean, os.PathLike) and not (
        isinstance(mean, str) and re.search(r"\.[A-Za-z]{2,}$", mean)
    ):
        return preprocess
    means = frontends.read_mean(mean).mean(axis=(1, 2))
    return {"scale": 1, "bgr": True, **preprocess, "mean": means}
