"""From trtexec's flags to a serialized engine."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.compat import tensorrt as trt
from tensorkiln.compat.tensorrt.config import IBuilderConfig
from tensorkiln.compat.tensorrt.enums import BuilderFlag, DataType, TensorFormat
from tensorkiln.compat.tensorrt.layers.base import ITensor
from tensorkiln.compat.tensorrt.network import Network
from tensorkiln.compat.tools import Calibrator, Job
from tensorkiln.compat.trtexec.flags import BOUNDS, files, for_inputs, matches
from tensorkiln.compat.trtexec.inference import random_input, use_device
from tensorkiln.engine.errors import CalibrationError, OptionError, did_you_mean, require_inputs
from tensorkiln.engine.progress import KilnWarning, Progress
from tensorkiln.engine.protection import protecting
from tensorkiln.engine.weights import Array

Flags = Mapping[str, Any]
_TYPES = {"fp32": DataType.FLOAT, "fp16": DataType.HALF, "bf16": DataType.BF16}
_TYPES |= {name: DataType[name.upper()] for name in ("int8", "fp8", "uint8", "int32", "int64", "bool")}
_FORMATS = {"chw": TensorFormat.LINEAR, "hwc": TensorFormat.HWC, "dhwc": TensorFormat.DHWC}
_SWITCHES = {
    "fp16": BuilderFlag.FP16,
    "bf16": BuilderFlag.BF16,
    "fp8": BuilderFlag.FP8,
    "int4": BuilderFlag.INT4,
    "best": BuilderFlag.FP16,
    "refit": BuilderFlag.REFIT,
    "strictTypes": BuilderFlag.STRICT_TYPES,
    "allowGPUFallback": BuilderFlag.GPU_FALLBACK,
}
_NOISE_BATCHES = 10
_REMEDY = "Give a cache with --calib, or calibrate on real data with `tensorkiln build --calib`."


def build(flags: Flags, version: str, progress: Progress) -> bytes:
    trt.use_version(version)
    explicit = "onnx" in flags or "explicitBatch" in flags
    strongly_typed = ("stronglyTyped" in flags) << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    with protecting(*files(flags)), use_device(flags):
        job = Job(progress, explicit | strongly_typed)
        _parse(job, flags)
        _configure(job.config, flags)
        _set_formats(job.network._inputs, flags.get("inputIOFormats"))
        _set_formats(job.network._outputs, flags.get("outputIOFormats"))
        _set_layer_types(job.network, flags)
        _set_profiles(job, flags)
        for tensor in job.tensors(flags.get("markDebug", ())):
            job.network.mark_debug(tensor)
        if (flags.get("int8") or flags.get("best")) and not job.is_quantized:
            _set_int8(job, flags)
        elif "fp8" in flags and "calib" in flags and not job.is_quantized:
            _set_calibrator(job, flags)
        return job.serialize()


def _parse(job: Job, flags: Flags) -> None:
    max_batch = flags.get("maxBatch", flags.get("batch", 1))
    if "uff" in flags:
        job.parse_uff(
            flags["uff"], flags.get("uffInput", {}), flags.get("output", ()), nhwc="uffNHWC" in flags
        )
        job.builder.max_batch_size = max_batch
        return
    if "onnx" in flags:
        job.parse_onnx(flags["onnx"])
        if max_batch > 1:
            raise OptionError("--batch and --maxBatch are not for ONNX models.", hint="Use --shapes.")
    else:
        job.require(trt.CaffeParser().parse(flags["deploy"], flags.get("model"), job.network))
        job.builder.max_batch_size = max_batch
        assert job.network._parsed is not None
        job.network._outputs = list(job.network._parsed.outputs)
    if "output" in flags:
        job.mark_outputs(flags["output"])


def _configure(config: IBuilderConfig, flags: Flags) -> None:
    for name in flags.keys() & _SWITCHES.keys():
        config.set_flag(_SWITCHES[name])
    if (constraints := flags.get("precisionConstraints", "none")) != "none":
        config.set_flag(BuilderFlag[f"{constraints.upper()}_PRECISION_CONSTRAINTS"])
    if flags.get("useDLACore", -1) >= 0:
        config.default_device_type = trt.DeviceType.DLA
    if flags.get("hardwareCompatibilityLevel") == "ampere+":
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
    config.builder_optimization_level = flags.get("builderOptimizationLevel", 3)
    config.profiling_verbosity = trt.ProfilingVerbosity[flags.get("profilingVerbosity", "default").upper()]
    config._targets = flags.get("target", ())


def _type(name: str) -> DataType:
    if name not in _TYPES:
        raise OptionError(f"There is no type {name!r}.", hint=did_you_mean(name, _TYPES))
    return _TYPES[name]


def _set_formats(tensors: Sequence[ITensor], formats: Sequence[str] | None) -> None:
    if not formats:
        return
    if len(formats) not in (1, len(tensors)):
        raise OptionError(
            f"{len(formats)} I/O formats were given for {len(tensors)} tensors.", "Give one, or all."
        )
    for tensor, text in zip(tensors, list(formats) * len(tensors), strict=False):
        name, _, layouts = text.rpartition(":")
        if not (known := _FORMATS.keys() & layouts.split("+")):
            hint = f"Use one of {', '.join(_FORMATS)}."
            raise OptionError(f"The format {layouts!r} of {tensor.name!r} is not supported.", hint)
        tensor.allowed_formats = sum(1 << _FORMATS[layout] for layout in known)
        if name:
            tensor.dtype = _type(name)


def _set_layer_types(network: Network, flags: Flags) -> None:
    """An exact name beats a pattern, and a later pattern an earlier one."""
    for flag in ("layerPrecisions", "layerOutputTypes"):
        for pattern, name in sorted(flags.get(flag, {}).items(), key=lambda pair: "*" not in pair[0]):
            layers = [each for each in network if matches(pattern, each.name)]
            if not layers:
                hint = did_you_mean(pattern, (each.name for each in network))
                raise OptionError(f"--{flag} names {pattern!r}, and there is no such layer.", hint)
            for layer in layers:
                if flag == "layerPrecisions":
                    layer.precision = _type(name)
                else:
                    layer.set_output_type(0, _type(name.partition("+")[0]))


def _set_profiles(job: Job, flags: Flags) -> None:
    profiles = flags.get("profile", {0: {"optShapes": flags.get("shapes", {}), **flags}})
    if sorted(profiles) != list(range(len(profiles))) or ("profile" in flags and flags.keys() & set(BOUNDS)):
        raise OptionError(
            "The profiles are not numbered from 0 up, or some shapes come before the first.",
            hint="Write --profile=0 and its shapes, then --profile=1 and its shapes.",
        )
    if (chosen := flags.get("calibProfile", 0)) not in profiles:
        raise OptionError(f"--calibProfile is {chosen}, and there is no such profile.", "Count from 0.")
    for index in range(len(profiles)):
        if index:  # the job adds the last one itself
            job.config.add_optimization_profile(job.profile)
            job.profile = job.builder.create_optimization_profile()
        _set_shapes(job, profiles[index])
        if index == chosen:
            job.config.set_calibration_profile(job.profile)


def _set_shapes(job: Job, flags: Flags) -> None:
    """A bound that is left out is copied from another, as trtexec does."""
    inputs = {tensor.name: tensor for tensor in job.network._inputs}
    low, usual, high = given = [for_inputs(flags.get(flag, {}), inputs) for flag in BOUNDS]
    require_inputs(low | usual | high, inputs)
    for name, tensor in inputs.items():
        shape, opt = tensor.shape, (low | high | usual).get(name)
        if opt is None:
            opt = tuple(1 if size < 0 else size for size in shape)
            if -1 in shape:
                _warn(f"Input {name!r} is dynamic, and no shape was given. It becomes {_spelled(opt)}.")
        elif name in low | high:
            for flag in (flag for flag, shapes in zip(BOUNDS, given, strict=True) if name not in shapes):
                _warn(f"--{flag} does not name {name!r}, and is taken to be {_spelled(opt)}.")
        span = low.get(name, opt), opt, high.get(name, opt)
        if name in low | usual | high and tensor.is_shape_tensor:
            job.set_shape(name, span, hint="Correct the values.", values=True)
            span = shape, shape, shape
        job.set_shape(name, span, hint="Correct the shapes.")


def _spelled(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _set_int8(job: Job, flags: Flags) -> None:
    if "int8" not in flags and "calib" not in flags and "saveEngine" in flags:
        _warn(f"--best builds in FP16, since INT8 has no calibration. {_REMEDY}")
    else:
        _set_calibrator(job, flags)
        job.config.set_flag(BuilderFlag.INT8)


def _set_calibrator(job: Job, flags: Flags) -> None:
    """Without scales, INT8 is calibrated on noise, which is good for timing only, and so is never saved."""
    if "calib" in flags and Path(flags["calib"]).is_file():
        job.config.int8_calibrator = Calibrator(cache=Path(flags["calib"]).read_bytes())
    elif "calib" in flags:
        raise CalibrationError(f"The calibration cache {flags['calib']} does not exist.", _REMEDY)
    elif "saveEngine" not in flags:
        _warn(
            "INT8 has no calibration cache, so it is calibrated on noise. The times hold; the outputs do not."
        )
        job.config.int8_calibrator = Calibrator(batches=_noise(job))
    else:
        raise CalibrationError(
            "An INT8 engine with no calibration gives wrong results, and is not saved.", _REMEDY
        )


def _noise(job: Job) -> Iterator[list[Array]]:
    random, profile = np.random.default_rng(0), job.config.get_calibration_profile()
    assert profile is not None

    def made_up(x: ITensor) -> Array:
        if values := profile.get_shape_input(x.name):
            return np.array(values[1], trt.nptype(x.dtype))
        return random_input(random, profile.get_shape(x.name)[1], trt.nptype(x.dtype))

    for _ in range(_NOISE_BATCHES):
        yield list(map(made_up, job.network._inputs))


def _warn(message: str) -> None:
    warnings.warn(message, KilnWarning, stacklevel=2)
