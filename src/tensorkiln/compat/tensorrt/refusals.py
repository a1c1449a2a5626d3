"""What a script can ask of TensorRT and not of us. Each is refused, or said to have no effect, by name."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.compat.tensorrt import enums
from tensorkiln.compat.tensorrt.config import IBuilderConfig
from tensorkiln.compat.tensorrt.enums import BuilderFlag, DataType, DeviceType
from tensorkiln.compat.tensorrt.logger import Logged
from tensorkiln.compat.tensorrt.network import Network
from tensorkiln.engine.errors import OptionError

_REFUSED_FLAGS = ("SAFETY_SCOPE", "STRIP_PLAN")
_IDLE_FLAGS = {
    "WEIGHT_STREAMING": "no weights can be streamed, so all of them stay in device memory",
    "SPARSE_WEIGHTS": "all kernels are dense",
    "DISABLE_TIMING_CACHE": "timings are always kept, in the folder that TENSORKILN_CACHE names",
    "ERROR_ON_TIMING_CACHE_MISS": "a tactic that has no timing is timed",
    "EDITABLE_TIMING_CACHE": "timings are not kept in the timing cache object",
}


def check_request(
    log: Logged, network: Network, config: IBuilderConfig, flags: set[BuilderFlag], allocator: object
) -> None:
    if BuilderFlag.FP4 in flags:
        raise OptionError(
            "tensorkiln cannot honour BuilderFlag.FP4: it has no FP4 kernels.",
            hint="Use FP8, or INT4 weights.",
        )
    if refused := list(_refused(network, config, flags, allocator)):
        raise OptionError(f"tensorkiln cannot honour {', '.join(refused)}.", hint="Build without it.")
    for name, reason in _IDLE_FLAGS.items():
        if BuilderFlag[name] in flags:
            log._warn(f"BuilderFlag.{name} has no effect: {reason}.")
    if _wants_dla(config):
        log._warn("DLA is not supported, so by GPU_FALLBACK every layer runs on the GPU.")


def _wants_dla(config: IBuilderConfig) -> bool:
    return DeviceType.DLA in (config.default_device_type, *config._device_types.values())


def _refused(
    network: Network, config: IBuilderConfig, flags: set[BuilderFlag], allocator: object
) -> Iterator[str]:
    yield from (f"BuilderFlag.{name}" for name in _REFUSED_FLAGS if BuilderFlag[name] in flags)
    asked = {
        "DLA as the device, without GPU_FALLBACK": _wants_dla(config)
        and BuilderFlag.GPU_FALLBACK not in flags,
        str(config.engine_capability): config.engine_capability is not enums.EngineCapability.STANDARD,
        str(config.runtime_platform): config.runtime_platform is not enums.RuntimePlatform.SAME_AS_BUILD,
        "an algorithm_selector": config.algorithm_selector is not None,
        "a gpu_allocator": allocator is not None,
        "plugins_to_serialize": bool(config.plugins_to_serialize),
        "remote_auto_tuning_config": bool(config.remote_auto_tuning_config),
    }
    yield from (what for what, present in asked.items() if present)
    for tensor in (*network._inputs, *network._outputs):
        if tensor._format() is None:
            yield f"a format other than HWC, DHWC or LINEAR for {tensor.name!r}"
        if tensor.location is not enums.TensorLocation.DEVICE and not tensor.is_shape_tensor:
            yield f"the location HOST for {tensor.name!r}"
        if tensor.broadcast_across_batch:
            yield f"broadcast_across_batch for {tensor.name!r}"
    if BuilderFlag.OBEY_PRECISION_CONSTRAINTS in flags:
        allowed = {DataType.HALF: BuilderFlag.FP16, DataType.BF16: BuilderFlag.BF16}
        allowed |= {DataType.INT8: BuilderFlag.INT8, DataType.FP8: BuilderFlag.FP8}
        for layer in network:
            if layer.precision in allowed and allowed[layer.precision] not in flags:
                yield f"the precision {layer.precision.name} of {layer.name!r}, which the flags do not allow"
