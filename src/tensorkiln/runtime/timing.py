"""How long an engine takes, as a whole and layer by layer."""

from __future__ import annotations

import collections
import json
import re
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cpu import CpuProgram
from tensorkiln.runtime.cuda import CudaExecutor, TaskTime
from tensorkiln.runtime.engine import Engine

_CONTAINERS = ("If", "Loop", "Scan")  # the nodes inside them are timed too
# ONNX Runtime 1.30 does not escape the names in its trace, so that is not always JSON.
_KERNEL_EVENT = re.compile(
    r'"dur" ?: ?(\d+).*?"name" ?: ?"(.*)_kernel_time", ?"args".*?"op_name" ?: ?"([^"]*)"'
)
_PROFILED_RUNS = 5
_FEWEST_RUNS, _MOST_RUNS, _SECONDS = 5, 1000, 2.0


def time_engine(
    engine: Engine, feeds: Mapping[str, Array], runs: int | None = None, warmup: int = 3
) -> dict[str, Any]:
    """Milliseconds from host to host and, on a GPU, on the device alone. By default it takes about 2 s."""
    for _ in range(warmup):
        engine.run(feeds)
    times: list[float] = []
    while len(times) < (runs or _MOST_RUNS) and (runs or len(times) < _FEWEST_RUNS or sum(times) < _SECONDS):
        start = time.perf_counter()
        engine.run(feeds)
        times.append(time.perf_counter() - start)
    result = {"runs": len(times), "host_to_host_ms": _summary(times, 1e3), "on_device_ms": None}
    if isinstance(engine._executor, CudaExecutor):
        result["on_device_ms"] = _summary(
            engine._executor.samples(engine._checker.feeds(feeds), repeats=len(times)), 1e-3
        )
    return result


def _summary(times: Sequence[float], to_milliseconds: float) -> dict[str, float]:
    figures = np.percentile(times, [0, 50, 99]) * to_milliseconds
    return dict(zip(("min", "median", "p99"), figures.tolist(), strict=True))


def _unescaped(name: str) -> str:
    try:
        return str(json.loads(f'"{name}"'))
    except json.JSONDecodeError:
        return name


def profile_engine(engine: Engine, feeds: Mapping[str, Array], threads: int | None = None) -> list[TaskTime]:
    feeds = engine._checker.feeds(feeds)
    if isinstance(engine._executor, CudaExecutor):
        return engine._executor.profile(feeds)
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        program = CpuProgram(engine._data.cpu, engine._data.tensors, threads, trace=Path(folder))
        for _ in range(_PROFILED_RUNS):
            program.run(feeds)
        del program
        trace = "".join(path.read_text(errors="replace") for path in sorted(Path(folder).iterdir()))

    durations = collections.defaultdict(list)
    for microseconds, node, op in _KERNEL_EVENT.findall(trace):
        if op not in _CONTAINERS:
            durations[_unescaped(node), op].append(int(microseconds))
    layers = {layer.name: layer for layer in engine._data.cpu.layers}
    rows = []
    for (node, op), times in durations.items():
        name = re.sub(r" \(tensorkiln\.cpu\.\d+\).*|_nchwc$|_token_\d+$", "", node)
        precision = layers[name].precision if name in layers else ""
        total = statistics.median(times) * len(times) / _PROFILED_RUNS  # a loop's body runs many times
        rows.append(TaskTime((name,), total, device="cpu", precision=precision, kernel=op))
    return rows
