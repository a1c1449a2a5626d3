"""Reads trtexec's flags, which are written `--flag` or `--flag=value`."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tensorkiln.engine.errors import OptionError, did_you_mean

# Commas inside quotes belong to a name.
_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|[^,])+""")


def _switch(text: str) -> bool:
    return True


def _number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _whole(text: str) -> int:
    return int(_number(str(int(text))))


def _count(text: str) -> int:
    if not _whole(text):
        raise ValueError(text)
    return int(text)


def _items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM.findall(text)]


def _pairs(text: str) -> dict[str, str]:
    """`name:value,...`. A name with a colon is best quoted; otherwise the last colon ends it."""
    pairs = {}
    for item in _items(text):
        quoted = re.fullmatch(r"""(['"])(.*)\1:(.*)""", item)
        name, value = quoted.groups()[1:] if quoted else item.rsplit(":", 1)
        pairs[name] = value
    return pairs


def _shapes(text: str) -> dict[str, tuple[int, ...]]:
    return {
        name: () if shape == "scalar" else tuple(map(_whole, shape.lower().split("x")))
        for name, shape in _pairs(text).items()
    }


def _uff_input(text: str) -> dict[str, tuple[int, ...]]:
    name, first, *rest = _items(text)
    return {name.strip("'\""): tuple(map(_count, (first, *rest)))}


def _percentiles(text: str) -> list[float]:
    if max(numbers := [_number(item) for item in _items(text)]) > 100:
        raise ValueError(text)
    return numbers


def _pools(text: str) -> dict[str, int]:
    """Mebibytes, unless the number ends in B, K, M or G."""
    pools = {}
    for name, size in _pairs(text).items():
        found = re.fullmatch(r"(.*?)(?:([BKMG])(?:iB)?)?", size, re.IGNORECASE)
        assert found is not None
        pools[name] = int(_number(found[1]) * 1024 ** "BKMG".index((found[2] or "M").upper()))
    return pools


def _choice(*choices: str) -> Callable[[str], str]:
    return lambda text: choices[choices.index(text)]


# Each group of flags: how a value is read, and what the flags do.
_GROUPS: list[tuple[str, Callable[[str], Any], str]] = [
    ("onnx uff deploy model", str, "The model: ONNX, UFF, or Caffe's prototxt and weights"),
    ("output", _items, "The outputs of a Caffe or UFF model"),
    ("uffInput", _uff_input, "As name,C,H,W, once for each input"),
    ("uffNHWC", _switch, "The inputs are channels last, and --uffInput is name,H,W,C"),
    ("saveEngine loadEngine", str, "The engine's file"),
    ("fp16 bf16 int8 fp8 int4 best stronglyTyped", _switch, "The precision"),
    ("calib", str, "A calibration cache"),
    ("minShapes optShapes maxShapes shapes", _shapes, "As name:1x3x224x224,..., and a name may hold *"),
    ("profile", _whole, "Starts an optimization profile, to which the next shapes belong"),
    ("minShapesCalib optShapesCalib maxShapesCalib", _shapes, "The shape to calibrate at"),
    ("maxBatch batch", _count, "With the implicit batch of Caffe and UFF"),
    ("inputIOFormats outputIOFormats", _items, "As fp16:chw,..."),
    ("precisionConstraints", _choice("none", "prefer", "obey"), "none, prefer or obey"),
    ("layerPrecisions layerOutputTypes", _pairs, "As name:fp32,..."),
    ("builderOptimizationLevel", _whole, "0 takes each layer's first tactic"),
    (
        "hardwareCompatibilityLevel",
        _choice("none", "ampere+", "sameComputeCapability"),
        "ampere+ adds all targets",
    ),
    ("target", _items, "Ours alone: GPUs to compile for, such as sm_86"),
    ("refitFromOnnx", str, "A model whose weights replace those of a refittable engine"),
    ("markDebug", _items, "Tensors that --saveDebugTensors can write"),
    ("saveDebugTensors", _pairs, "As name:file,..., for raw bytes"),
    ("timeDeserialize timeRefit getPlanVersionOnly", _switch, "What to measure or tell of the engine itself"),
    ("refit strictTypes allowGPUFallback", _switch, "As the builder's flags"),
    ("useDLACore", int, "Only with --allowGPUFallback, and then every layer runs on the GPU"),
    ("buildOnly skipInference", _switch, "Stop after the build"),
    ("warmUp duration sleepTime idleTime", _number, "In ms, but the duration in s"),
    ("iterations", _whole, "The least number of runs"),
    ("avgRuns streams infStreams", _count, "Runs in each average; streams, each with its own arena"),
    ("percentile", _percentiles, "As 90,95,99"),
    ("device useProfile calibProfile", _whole, "The GPU, and the profile to run or to calibrate at"),
    ("loadInputs", _pairs, "As name:file,..., of raw bytes"),
    ("noDataTransfers includeDataTransfers", _switch, "Whether copies to and from the GPU are timed"),
    ("verbose dumpOutput dumpProfile dumpLayerInfo dumpRefit help", _switch, "What to print"),
    ("dumpOptimizationProfile", _switch, "Prints each profile's shapes"),
    ("dumpRawBindingsToFile", _switch, "Writes each input and output into the current folder"),
    ("exportTimes exportProfile exportOutput exportLayerInfo", str, "JSON files"),
    (
        "profilingVerbosity",
        _choice("layer_names_only", "detailed", "none", "default", "verbose"),
        "Of layer info",
    ),
    ("workspace", _number, "Always met, as our kernels take no workspace"),
    ("memPoolSize", _pools, "Always met too"),
]
# What is so in any case.
_ALWAYS = """explicitBatch noTF32 useCudaGraph useSpinWait separateProfileRun directIO versionCompatible
    excludeLeanRuntime useManagedMemory threads noSpinWait vc explicitPrecision nativeInstanceNorm ni std
    ignoreParsedPluginLibs asyncFileReader"""
# What has no counterpart, and changes no result.
IDLE = """sparsity timingCacheFile noBuilderCache noCompilationCache tacticSources avgTiming minTiming
    heuristic preview maxAuxStreams maxTactics noCudaGraph exposeDMA nvtxMode persistentCacheRatio
    tilingOptimizationLevel allocationStrategy errorOnTimingCacheMiss tempdir tempfileControls useRuntime
    monitorMemory pluginInstanceNorm pi enablePluginOverride adjustForDLA reportCapabilityDLA leanDLLPath
    uint8AsymmetricQuantizationDLA decomposableAttentions distributiveIndependence l2LimitForTiling
    allowWeightStreaming weightStreamingBudget"""
_REFUSED = """plugins staticPlugins dynamicPlugins setPluginsToSerialize safe
    consistency restricted stripWeights stripAllWeights weightless layerDeviceTypes runtimePlatform
    buildDLAStandalone serialized cpuOnly dumpKernelText remoteAutoTuningConfig safetyPlugins
    markUnfusedTensorsAsDebugTensors saveAllDebugTensors"""
BOUNDS = ("minShapes", "optShapes", "maxShapes")
_READERS = {name: reader for names, reader, _ in _GROUPS for name in names.split()}
_READERS |= dict.fromkeys([*_ALWAYS.split(), *IDLE.split()], _switch)


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    """The values of the flags that were given. Those that hold lists add up when they are repeated.

    `profile` gives a dict for each number, with the BOUNDS that follow it.
    """
    flags: dict[str, Any] = {}
    profile = flags
    for argument in arguments:
        name, equals, text = ("--help" if argument == "-h" else argument).removeprefix("--").partition("=")
        if name in _REFUSED.split():
            raise OptionError(f"--{name} is not supported.", hint="See `tensorkiln trtexec --help`.")
        if not argument.startswith("-") or name not in _READERS:
            hint = f"Write --{name}=VALUE." if name in _READERS else did_you_mean(name, _READERS)
            raise OptionError(f"Unknown option: {argument}", hint)
        if _READERS[name] is not _switch and not (equals and text):
            raise OptionError(f"--{name} has no value.", hint=f"Write --{name}=VALUE.")
        try:
            value = _READERS[name](text)
        except (ValueError, OverflowError) as error:
            meaning = next(words for names, _, words in _GROUPS if name in names.split())
            raise OptionError(f"Cannot read {argument}.", hint=f"{meaning}.") from error
        if name == "profile":
            profile = flags.setdefault(name, {}).setdefault(value, {})
            continue
        owner = profile if name in BOUNDS else flags
        if isinstance(value, dict) or name in ("output", "target", "markDebug"):
            value = owner.get(name, {}) | value if isinstance(value, dict) else owner.get(name, []) + value
        owner[name] = value
    return flags


def matches(pattern: str, name: str) -> bool:
    """Only * is special."""
    return fnmatch.fnmatchcase(name, re.sub(r"[?\[]", r"[\g<0>]", pattern))


def for_inputs(given: Mapping[str, Any], inputs: Iterable[str]) -> dict[str, Any]:
    """Spells out the names with *. An exact name beats a pattern, and a later pattern an earlier one."""
    names, found = list(inputs), dict[str, Any]()
    for pattern, value in sorted(given.items(), key=lambda pair: pair[0] in names):
        found |= dict.fromkeys([name for name in names if matches(pattern, name)] or [pattern], value)
    return found


def files(flags: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The files that the flags name for reading, and those for writing."""
    reads = [
        flags[name] for name in ("onnx", "uff", "deploy", "model", "calib", "loadEngine") if name in flags
    ]
    writes = [flags[name] for name in flags if name == "saveEngine" or name.startswith("export")]
    reads += [*flags.get("loadInputs", {}).values(), *filter(None, [flags.get("refitFromOnnx")])]
    return reads, [*writes, *flags.get("saveDebugTensors", {}).values()]


def usage() -> str:
    def listed(names: str) -> str:
        return " ".join(f"--{name}" for name in names.split())

    lines = [f"  {listed(names)}\n      {meaning}" for names, _, meaning in _GROUPS]
    rest = {"Accepted, and so in any case": _ALWAYS, "Accepted with a warning": IDLE, "Refused": _REFUSED}
    lines += [f"\n{heading}: {listed(names)}" for heading, names in rest.items()]
    return "\n".join(["Usage: tensorkiln trtexec --flag[=value] ...", "", *lines])
