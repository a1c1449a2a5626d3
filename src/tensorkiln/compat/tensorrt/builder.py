"""The builder: a network and a configuration become the arguments of `tensorkiln.build`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tensorkiln as tk
from tensorkiln.compat.memory import Memory, device_memory
from tensorkiln.compat.tensorrt import enums, formats, refit
from tensorkiln.compat.tensorrt.calibrators import Calibration
from tensorkiln.compat.tensorrt.callbacks import IStreamWriter
from tensorkiln.compat.tensorrt.compose import Composition, compose
from tensorkiln.compat.tensorrt.config import IBuilderConfig, IOptimizationProfile
from tensorkiln.compat.tensorrt.definition import INetworkDefinition
from tensorkiln.compat.tensorrt.engine import ICudaEngine
from tensorkiln.compat.tensorrt.enums import BuilderFlag
from tensorkiln.compat.tensorrt.generation import release_number
from tensorkiln.compat.tensorrt.logger import ILogger, Logged, fails_with
from tensorkiln.compat.tensorrt.monitor import Monitor
from tensorkiln.compat.tensorrt.network import Network
from tensorkiln.compat.tensorrt.notes import Notes
from tensorkiln.compat.tensorrt.python_plugins.nodes import write_recipes
from tensorkiln.compat.tensorrt.refusals import check_request
from tensorkiln.compat.tensorrt.registry import IPluginRegistry, get_plugin_registry
from tensorkiln.compat.tensorrt.values import IHostMemory, as_dims, nptype, volume
from tensorkiln.engine.errors import CalibrationError, OptionError, WriteError, require_inputs
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.quantize.calibrate.cache_formats import format_cache
from tensorkiln.quantize.qdq.prequantized import is_quantized
from tensorkiln.runtime.engine import Engine

_OLD_SWITCHES = {
    "fp16_mode": BuilderFlag.FP16,
    "half2_mode": BuilderFlag.FP16,
    "int8_mode": BuilderFlag.INT8,
    "strict_type_constraints": BuilderFlag.STRICT_TYPES,
    "refittable": BuilderFlag.REFIT,
}
_REFIT = {BuilderFlag.REFIT, BuilderFlag.REFIT_IDENTICAL, BuilderFlag.REFIT_INDIVIDUAL}


class Builder(Logged):
    """The attributes from `max_batch_size` on are generation 7's way to configure a build."""

    platform_has_fast_fp16 = platform_has_fast_int8 = platform_has_tf32 = True
    num_DLA_cores = max_DLA_batch_size = 0

    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self.max_threads = 1
        self.gpu_allocator: Any = None
        self.max_workspace_size = 0
        self.int8_calibrator: Any = None
        self.fp16_mode = self.half2_mode = self.int8_mode = False
        self.strict_type_constraints = self.refittable = self.debug_sync = False
        self.min_find_iterations = self.average_find_iterations = 1
        self._max_batch_size: int | None = None

    @property
    def max_batch_size(self) -> int:
        return self._max_batch_size or 1

    @max_batch_size.setter
    def max_batch_size(self, size: int) -> None:
        if size < 1:
            raise ValueError(f"max_batch_size must be 1 or more, not {size}.")
        self._max_batch_size = int(size)

    def reset(self) -> None:
        Builder.__init__(self, self.logger)

    def create_network(self, flags: int = 0) -> INetworkDefinition:
        return self._sharing_recorder(INetworkDefinition(self.logger, int(flags), self))

    def create_builder_config(self) -> IBuilderConfig:
        return IBuilderConfig(self.logger)

    def create_optimization_profile(self) -> IOptimizationProfile:
        return IOptimizationProfile()

    def get_plugin_registry(self) -> IPluginRegistry:
        return get_plugin_registry()

    def build_cuda_engine(self, network: Network) -> ICudaEngine | None:
        return self.build_engine(network, self.create_builder_config())

    @fails_with(None)
    def build_engine(self, network: Network, config: IBuilderConfig) -> ICudaEngine:
        return self._sharing_recorder(ICudaEngine(self.logger, self._build(network, config)))

    build_engine_with_config = build_engine

    @fails_with(None)
    def build_serialized_network(self, network: Network, config: IBuilderConfig) -> IHostMemory:
        with self._build(network, config) as engine:
            return IHostMemory(engine.to_bytes())

    @fails_with(False)
    def build_serialized_network_to_stream(
        self, network: Network, config: IBuilderConfig, writer: IStreamWriter
    ) -> bool:
        with self._build(network, config) as engine:
            content = engine.to_bytes()
        if (written := writer.write(content)) != len(content):
            raise WriteError(
                f"{type(writer).__name__}.write() returned {written!r} for {len(content):,} bytes.",
                hint="Write them all, and return their number.",
            )
        return True

    @fails_with(False)
    def is_network_supported(self, network: Network, config: IBuilderConfig) -> bool:
        self._checked_flags(network, config)
        compose(network)
        return True

    def _checked_flags(self, network: Network, config: IBuilderConfig) -> set[BuilderFlag]:
        flags = config._flags | {flag for name, flag in _OLD_SWITCHES.items() if getattr(self, name)}
        check_request(self, network, config, flags, self.gpu_allocator)
        if self.max_workspace_size or config._limits:
            self._inform("The workspace limit is met: it bounds kernels' scratch memory, and ours take none.")
        return flags

    def _build(self, network: Network, config: IBuilderConfig) -> Engine:
        if not isinstance(network, Network) or not isinstance(config, IBuilderConfig):
            raise TypeError("A build takes a network and a builder config.")
        if self._max_batch_size is not None and not config._profiles:
            network._set_implicit(True)
        flags = self._checked_flags(network, config)
        profiles = self._profiles(network, config)
        shape_inputs = _shape_inputs(network)
        calibrated = self._calibrated_precision(config, flags)
        network._quantizing = calibrated is not None
        with self._logging_warnings(), Monitor(self, config.progress_monitor) as progress:
            composition = compose(network)
            write_recipes(composition.model, _covering(profiles))
            options: dict[str, Any] = {
                "shapes": _covering(profiles),
                "device": device_memory().device,
                "targets": _targets(config),
                "tune": config.builder_optimization_level > 0,
                "progress": progress,
            }
            floats = _float_precision(flags, composition if network._strongly_typed else None)
            if is_quantized(composition.model):
                only_bf16 = floats == "bf16" and flags.isdisjoint({BuilderFlag.INT8, BuilderFlag.FP8})
                engine = tk.build(composition.model, precision=floats if only_bf16 else None, **options)
            elif calibrated:
                options["precision"] = calibrated
                engine = self._build_calibrated(network, config, composition, profiles[0], options)
            else:
                for flag in filter(flags.__contains__, (BuilderFlag.FP8, BuilderFlag.INT4)):
                    self._warn(f"BuilderFlag.{flag.name} has no effect: the network has no Q/DQ layers.")
                engine = tk.build(composition.model, precision=floats, **options)
        marked = {tensor.name for tensor in (*network._inputs, *network._outputs)}
        Notes(
            network.name,
            self.max_batch_size * network._batch_axes,
            profiles,
            config.profiling_verbosity.name,
            refit.record(composition) if flags & _REFIT else None,
            config.hardware_compatibility_level.name,
            composition.formats,
            shape_inputs,
            [profile._values for profile in config._profiles],
            [spec.name for spec in engine.outputs if spec.name not in marked],
            [tensor.name for tensor in network._debug],
            composition.assertions,
        ).store(engine)
        return engine

    def _profiles(self, network: Network, config: IBuilderConfig) -> list[dict[str, ShapeRange]]:
        """For each profile, the range of every input, with the batch axis even where it is implicit."""
        if not network._batch_axes:
            return [_ranges(network, profile) for profile in config._profiles or [IOptimizationProfile()]]
        ranges = _ranges(network, IOptimizationProfile())
        sizes = (1, self.max_batch_size, self.max_batch_size)
        return [{name: ShapeRange(*((size, *span.opt) for size in sizes)) for name, span in ranges.items()}]

    def _calibration_memory(self) -> Memory:
        """What a calibrator's pointers point into."""
        return device_memory()

    def _calibrated_precision(self, config: IBuilderConfig, flags: set[BuilderFlag]) -> str | None:
        """TensorRT's FP8 is only for Q/DQ layers. Ours also takes a calibrator."""
        if BuilderFlag.INT8 in flags:
            return "int8"
        has_calibrator = config.int8_calibrator is not None or self.int8_calibrator is not None
        return "fp8" if BuilderFlag.FP8 in flags and has_calibrator else None

    def _build_calibrated(
        self,
        network: Network,
        config: IBuilderConfig,
        composition: Composition,
        profile: Mapping[str, ShapeRange],
        options: dict[str, Any],
    ) -> Engine:
        """A cache replaces the data, as in TensorRT. One that does not fit gives way to the data."""
        options = options | {"ranges": composition.ranges}
        calibrator = config.int8_calibrator if config.int8_calibrator is not None else self.int8_calibrator
        if calibrator is None:
            if not composition.ranges:
                raise CalibrationError(
                    "INT8 needs a calibrator, dynamic ranges, or a model with Q/DQ nodes.",
                    hint="Set config.int8_calibrator, or build in FP16, which needs no data.",
                )
            return tk.build(composition.model, **options)
        calibration, unfit = Calibration(calibrator, self._calibration_memory()), None
        if cache := calibration.read_cache():
            try:
                engine = tk.build(composition.model, cache=cache, **options)
            except CalibrationError as error:
                self._warn(f"The calibration cache is not used. {error.message}")
                unfit = error
            else:
                counts = engine.report["calibration"]["coverage"]
                self._warn(
                    f"The calibration cache is used in place of the calibrator's data. Its "
                    f"{counts['entries']} entries cover {counts['found']} of the {counts['needed']} tensors "
                    f"that {options['precision'].upper()} needs."
                )
                return engine

        if config._calibration_profile is not None and not network._batch_axes:
            profile = _ranges(network, config._calibration_profile)
        rows = [calibration.batch_size()] if network._batch_axes else []
        inputs = {
            tensor.name: ((*rows, *profile[tensor.name].opt[len(rows) :]), np.dtype(nptype(tensor.dtype)))
            for tensor in network._inputs
        }
        method, header = calibration.algorithm()
        engine = tk.build(
            composition.model, calibration=calibration.batches(inputs, unfit), method=method, **options
        )
        if ranges := (engine.report["calibration"] or {}).get("ranges"):
            body = format_cache(ranges, method).partition(b"\n")[2]
            calibration.write_cache(f"TRT-{release_number()}-{header}\n".encode() + body)
        return engine


def _ranges(network: Network, profile: IOptimizationProfile) -> dict[str, ShapeRange]:
    inputs = {tensor.name: as_dims(tensor._dims) for tensor in network._inputs}
    require_inputs(profile._ranges | profile._values, inputs, "A profile names")
    for name, (low, _, _) in profile._values.items():
        if -1 not in inputs[name] and len(low) != volume(inputs[name]):
            raise OptionError(
                f"Input {name!r} holds {volume(inputs[name])} numbers, but its profile gives {len(low)}.",
                hint="set_shape_input takes the input's values, and not its shape.",
            )
    ranges = {}
    for name, shape in inputs.items():
        if -1 in shape and name not in profile._ranges:
            raise OptionError(
                f"Input {name!r} has the dynamic shape {shape}, and no optimization profile gives its range.",
                hint="Call profile.set_shape(name, min, opt, max), and add the profile to the config.",
            )
        span = ranges[name] = profile._ranges.get(name) or ShapeRange(*[tuple(shape)] * 3)
        sizes = zip(shape, span.min, span.max, strict=False)
        if len(shape) != len(span.min) or any(
            size != -1 and not size == low == high for size, low, high in sizes
        ):
            raise OptionError(
                f"Input {name!r} has the shape {shape}, but its profile runs from {span.min} to {span.max}.",
                hint="Only a dimension of -1 can vary. To make one so, set network.get_input(i).shape.",
            )
    for tensor in network._inputs:
        if (format := tensor._format()) not in (None, enums.TensorFormat.LINEAR):
            ends = dataclasses.astuple(ranges[tensor.name])
            ranges[tensor.name] = ShapeRange(*(formats.stored(end, format.name) for end in ends))
    return ranges


def _shape_inputs(network: Network) -> list[str]:
    shape_tensors = network._shape_tensors()
    return [tensor.name for tensor in network._inputs if tensor in shape_tensors]


def _covering(profiles: Sequence[Mapping[str, ShapeRange]]) -> dict[str, ShapeRange]:
    """One range for each input that holds all its profiles, tuned for the first."""
    return {
        name: ShapeRange(
            tuple(map(min, zip(*(profile[name].min for profile in profiles), strict=True))),
            first.opt,
            tuple(map(max, zip(*(profile[name].max for profile in profiles), strict=True))),
        )
        for name, first in profiles[0].items()
    }


def _targets(config: IBuilderConfig) -> list[str]:
    if config.hardware_compatibility_level is not enums.HardwareCompatibilityLevel.AMPERE_PLUS:
        return list(config._targets)
    return ["sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_120", "ptx"]  # the last for all others


def _float_precision(flags: set[BuilderFlag], strongly_typed: Composition | None) -> str:
    """Where both are allowed, FP16: it is as fast as BF16, with more digits, and overflows stay in FP32."""
    types = set()
    if strongly_typed is not None:
        main = strongly_typed.model.graph
        values = (
            *main.inputs,
            *main.initializers.values(),
            *(each for node in main for each in node.outputs),
        )
        types = {value.dtype.name for value in values if value.dtype is not None}
    if BuilderFlag.FP16 in flags or "FLOAT16" in types:
        return "fp16"
    return "bf16" if BuilderFlag.BF16 in flags or "BFLOAT16" in types else "fp32"
