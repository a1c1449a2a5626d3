"""`tensorkiln doctor`."""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib.metadata
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.builder.supervision import supervised
from tensorkiln.cli import console, options
from tensorkiln.engine.errors import BuildError, InputError, KilnError
from tensorkiln.engine.folders import cache_folder
from tensorkiln.engine.memory import available_host_memory, format_bytes
from tensorkiln.engine.progress import KilnWarning, Progress, silent
from tensorkiln.engine.release import RELEASE

if TYPE_CHECKING:
    from tensorkiln.runtime.cuda import Device

# Each package, with the extra that installs it and what it is for.
_PACKAGES = {
    "numpy": ("", "everything"),
    "onnx": ("", "building"),
    "onnx-ir": ("", "building"),
    "onnxruntime": ("", "building, and running on the CPU"),
    "pillow": ("", "images"),
    "cuda-bindings": ("cuda-runtime", "running on a GPU"),
    "triton": ("cuda", "compiling for a GPU"),
    "nvidia-cuda-nvrtc": ("cuda", "the CUDA C++ kernels"),
    "nvidia-cuda-nvrtc-cu12": ("cuda12", "those kernels on drivers before release 580"),
    "torch": ("torch", "PyTorch models"),
    "onnxscript": ("torch", "PyTorch models"),
    "tensorflow": ("tensorflow", "TensorFlow models"),
    "tf2onnx": ("tensorflow", "TensorFlow models"),
}
_TEST_SECONDS = 300
# What is published for some systems alone, by `sys.platform`.
_SYSTEMS = {"cuda": ("linux",), "cuda12": ("linux",), "cuda-runtime": ("linux", "win32")}


def doctor(
    engine: Annotated[
        Path | None,
        typer.Argument(metavar="[ENGINE]", help="Also tell whether this engine runs here.", readable=False),
    ] = None,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also check every kernel family on each GPU.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the driver, GPUs and libraries, and test each device.

    The exit status is 1 when a test fails or, given an engine, when it runs on no device here.
    With --self-test it is also 1 when there is no GPU to test.
    """
    machine, problem = _attempt(_survey)
    found: dict[str, Any] = {
        "tensorkiln": RELEASE,
        "python": platform.python_version(),
        "system": platform.platform(),
        "host_memory": available_host_memory(),
        "cache": str(cache_folder("")),
        "packages": {name: _version(name) for name in _PACKAGES},
        **(machine or {"driver": None, "gpus": [], "no_gpu": problem, "remedies": []}),
    }
    devices = ["cpu", *(gpu["device"] for gpu in found["gpus"])]
    found["self_test"] = {device: _verdict(functools.partial(_self_test, device)) for device in devices}
    found["ok"] = all(verdict["ok"] for verdict in found["self_test"].values())
    if engine is not None:
        found["engine"] = {
            device: _verdict(functools.partial(_try_engine, engine, device)) for device in devices
        }
        found["ok"] = any(verdict["ok"] for verdict in found["engine"].values())
    if self_test:
        found["kernels"] = {device: _kernel_verdict(device) for device in devices[1:]}
        passed = [verdict["ok"] for verdict in found["kernels"].values()]
        found["ok"] = found["ok"] and bool(passed) and all(passed)
    if as_json:
        console.say_json(found)
    else:
        _say(found)
    raise typer.Exit(0 if found["ok"] else 1)


def _version(package: str) -> str | None:
    for name in (package, f"{package}-cpu", f"{package}-gpu"):
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _attempt(job: Callable[..., Any], progress: Progress = silent) -> tuple[Any, str]:
    """The job's result, or what went wrong. A broken driver or library may crash, so it runs in a child."""
    try:
        return supervised(job, progress, _TEST_SECONDS), ""
    except Exception as error:
        return None, " ".join(str(error).split())


def _verdict(job: Callable[..., str]) -> dict[str, Any]:
    detail, problem = _attempt(job)
    return {"ok": not problem, "detail": problem or detail}


def _kernel_verdict(device: str) -> dict[str, Any]:
    with console.progress_display() as progress:
        results, problem = _attempt(functools.partial(_check_kernels, device), progress)
    counts = collections.Counter(result["status"] for result in results or ())
    detail = problem or f"{counts['ok']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    return {"ok": not problem and not counts["failed"], "detail": detail, "results": results or []}


def _check_kernels(device: str, progress: Progress) -> list[dict[str, str]]:
    from tensorkiln.backends.cuda.self_test.checks import check_kernels, check_predict
    from tensorkiln.builder.plans import require_compiler, target_of
    from tensorkiln.runtime import cuda

    gpu = cuda.find_device(int(device.removeprefix("cuda:")))
    require_compiler([target_of(gpu)])
    return list(map(dataclasses.asdict, check_predict(gpu, progress) + check_kernels(gpu, progress)))


def _survey(progress: Progress) -> dict[str, Any]:
    from tensorkiln.runtime import cuda

    progress("Asking the driver", 0, None)
    try:
        gpus = [cuda.find_device(index) for index in range(max(cuda.device_count(), 1))]
    except KilnError as error:
        if cuda.why_unusable() is None:
            raise
        return {"driver": None, "gpus": [], "no_gpu": error.message, "remedies": [error.hint]}
    described = [
        {
            "device": f"cuda:{gpu.index}",
            "name": gpu.name,
            "target": gpu.target,
            "memory": gpu.total_memory,
            "free_memory": gpu.free_memory(),
            "shares_host_memory": gpu.integrated,
        }
        for gpu in gpus
    ]
    remedies = list(dict.fromkeys(remedy for gpu in gpus for remedy in _remedies(gpu)))
    return {"driver": cuda.driver_version(), "gpus": described, "no_gpu": None, "remedies": remedies}


def _remedies(gpu: Device) -> Iterator[str]:
    """What would let this machine compile better code for a GPU that works, or keep the GPU working."""
    from tensorkiln.backends.cuda import find_target
    from tensorkiln.backends.cuda.compile.nvrtc import missing_nvrtc
    from tensorkiln.builder.plans import require_compiler, target_of

    try:
        require_compiler([name := target_of(gpu)])
    except KilnError as error:
        yield f"{error.message} {error.hint}"
        return
    target = find_target(name, gpu.cuda_version)
    if missing := missing_nvrtc(target):
        yield missing
    if target.ptx:
        yield (
            f"The compiler has no target {gpu.target} here, so the driver compiles {gpu.name}'s kernels from "
            "PTX at first load. A newer tensorkiln, Triton or driver may give faster ones."
        )
    if target.arch <= 70:
        yield f"Keep the driver at release 580 or earlier: no later one supports {gpu.name}."


def _self_test(device: str, progress: Progress) -> str:
    """Builds a convolution of the largest bytes in each precision. The sums are known exactly."""
    import numpy as np
    import onnx

    from tensorkiln.backends.cuda import compiler_installed
    from tensorkiln.builder.pipeline import build
    from tensorkiln.runtime import cuda

    if device != "cpu" and not compiler_installed():
        with cuda.Buffer.holding(cuda.find_device(int(device[5:])), np.arange(256)) as buffer:
            if buffer.download((256,), np.arange(256).dtype).sum() != 255 * 128:
                raise BuildError("Data came back changed from the GPU.", hint="Check the GPU and its driver.")
        return "memory works; no kernel was tested, since the compiler is not installed"

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> '
        "test (float[1, 32, 8, 8] x) => (float[1, 32, 8, 8] y) { y = Conv(x, w) }"
    )
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.full((32, 32, 1, 1), 127 / 128, np.float32), "w")
    )
    x = np.random.default_rng(0).choice(np.array([0, 255, 255], np.float32), (16, 32, 8, 8))
    expected = x[:1].sum(axis=1, keepdims=True) * 127 / 128
    for precision in ("fp32", "fp16", "int8"):
        settings: dict[str, Any] = {"calibration": x, "method": "minmax"} if precision == "int8" else {}
        with (
            warnings.catch_warnings(action="ignore", category=KilnWarning),
            build(
                model, precision=precision, device=device, tune=False, progress=progress, **settings
            ) as engine,
        ):
            if not np.allclose(engine.run(x[:1])["y"], expected, rtol=1e-2):
                raise BuildError(
                    f"A convolution in {precision} gave wrong sums.", "Please report this output."
                )
    return "fp32, fp16 and int8 give the right sums"


def _try_engine(path: Path, device: str, progress: Progress) -> str:
    from tensorkiln.builder.loading import load

    progress("Loading the engine", 0, None)
    with warnings.catch_warnings(record=True, action="always", category=KilnWarning) as caught:
        engine = load(path, device)
    notes = "".join(f" {item.message}" for item in caught or () if item.category is KilnWarning)
    with engine:
        progress("Running the engine", 0, None)
        try:
            engine.warm_up({})
        except InputError as error:
            return f"loads, but did not run on random inputs: {error.message}{notes}"
    return f"runs.{notes}"


def _say(found: dict[str, Any]) -> None:
    rows = [("tensorkiln", found["tensorkiln"]), ("Python", found["python"]), ("System", found["system"])]
    if found["host_memory"] is not None:
        rows.append(("Host memory", f"{format_bytes(found['host_memory'])} available"))
    rows.append(("Cache", found["cache"]))
    for name, (extra, purpose) in _PACKAGES.items():
        remedy = f"install tensorkiln's `{extra}` extra" if extra else f"run `pip install {name}`"
        if sys.platform not in _SYSTEMS.get(extra, [sys.platform]):
            remedy = "use Linux, since it is not supported on this system"
        rows.append((name, found["packages"][name] or f"absent: for {purpose}, {remedy}"))
    if found["driver"]:
        rows.append(("Driver", f"CUDA {found['driver']}"))
    else:
        rows.append(("GPU", f"{'present, and NOT USED' if found['remedies'] else 'none'}. {found['no_gpu']}"))
    for gpu in found["gpus"]:
        memory = f"{format_bytes(gpu['free_memory'])} free of {format_bytes(gpu['memory'])}"
        rows.append((gpu["device"], f"{gpu['name']}, {gpu['target']}, {memory}"))
    rows += (("To do", remedy) for remedy in found["remedies"])
    if found.get("kernels") == {}:
        rows.append(("Kernels", "NOT TESTED: there is no GPU to run them on"))
    for heading, key in (("Self-test", "self_test"), ("Engine", "engine"), ("Kernels", "kernels")):
        for device, verdict in found.get(key, {}).items():
            rows.append(
                (f"{heading} on {device}", f"{'ok' if verdict['ok'] else 'FAILED'}: {verdict['detail']}")
            )
    console.say_table(rows)
    for device, verdict in found.get("kernels", {}).items():
        console.say()
        console.say_table((device, *result.values()) for result in verdict["results"])
