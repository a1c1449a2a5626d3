"""trtexec's summary lines and JSON exports, which scripts read."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorkiln.compat.tensorrt.generation import generation
from tensorkiln.compat.trtexec.inference import Run
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda import TaskTime


def percentile(times: Sequence[float], share: float) -> float:
    return sorted(times)[max(len(times) - 1 - math.floor((1 - share / 100) * len(times)), 0)]


def _columns(runs: Sequence[Run]) -> dict[str, list[float]]:
    def spans(part: str) -> list[float]:
        return [getattr(run, part)[1] - getattr(run, part)[0] for run in runs]

    parts = {"H2D Latency": spans("h2d"), "GPU Compute Time": spans("compute"), "D2H Latency": spans("d2h")}
    latency = [sum(times) for times in zip(*parts.values(), strict=True)]
    return {"Latency": latency, "Enqueue Time": spans("enqueue"), **parts}


def _statistics(times: Sequence[float]) -> dict[str, float]:
    return {
        "min": min(times),
        "max": max(times),
        "mean": statistics.mean(times),
        "median": statistics.median(times),
    }


def summary(runs: Sequence[Run], warm: int, flags: Mapping[str, Any], batch: int) -> Iterator[str]:
    columns, group = _columns(runs), flags.get("avgRuns", 10)
    seconds = max(runs[-1].d2h[1] - runs[0].h2d[0], 1e-9) / 1000
    throughput, busy = len(runs) * batch / seconds, sum(columns["GPU Compute Time"]) / 1000
    yield f"Warmup completed {warm} queries over {flags.get('warmUp', 200):g} ms"
    yield f"Timing trace has {len(runs)} queries over {seconds:g} s"
    yield "=== Trace details ==="
    yield f"Trace averages of {group} runs:"
    for start in range(0, len(runs) - group + 1, group):
        gpu, host, enqueue = (
            sum(columns[name][start : start + group]) / group
            for name in ("GPU Compute Time", "Latency", "Enqueue Time")
        )
        latencies = f"GPU latency: {gpu:g} ms - Host latency: {host:g} ms"
        yield f"Average on {group} runs - {latencies} (enqueue {enqueue:g} ms)"
    if generation() < 8:
        share = flags.get("percentile", [99])[-1]
        for heading, name in (
            ("Host Latency", "Latency"),
            ("Enqueue Time",) * 2,
            ("GPU Compute", "GPU Compute Time"),
        ):
            yield heading
            yield from (f"{key}: {value:g} ms" for key, value in _statistics(columns[name]).items())
            yield f"percentile: {percentile(columns[name], share):g} ms at {share:g}%"
            if name == "Latency":
                yield from (f"throughput: {throughput:g} qps", f"walltime: {seconds:g} s")
        yield f"total compute time: {busy:g} s"
        return
    yield "=== Performance summary ==="
    yield f"Throughput: {throughput:g} qps"
    for name, times in columns.items():
        shares = {
            f"percentile({each:g}%)": percentile(times, each)
            for each in flags.get("percentile", (90, 95, 99))
        }
        yield f"{name}: " + ", ".join(
            f"{key} = {value:g} ms" for key, value in (_statistics(times) | shares).items()
        )
    yield f"Total Host Walltime: {seconds:g} s"
    yield f"Total GPU Compute Time: {busy:g} s"


def times_export(runs: Sequence[Run]) -> list[dict[str, float]]:
    old = generation() < 8
    rows = []
    for run in runs:
        parts = {"In" if old else "H2d": run.h2d, "Compute": run.compute, "Out" if old else "D2h": run.d2h}
        row = {
            f"{edge}{name}Ms": moment
            for name, span in ({"Enq": run.enqueue} | parts).items()
            for edge, moment in zip(("start", "end"), span, strict=True)
        }
        lengths = {f"{name.lower()}Ms": end - start for name, (start, end) in parts.items()}
        row |= lengths | {"latencyMs": sum(lengths.values())}
        rows.append(row | {"endToEndMs": run.d2h[1] - run.h2d[0]} if old else row)
    return rows


def profile_export(tasks: Sequence[TaskTime], count: int) -> list[dict[str, Any]]:
    """Each kernel's median stands for its average too."""
    total = sum(task.microseconds for task in tasks) or 1
    rows = [
        {
            "name": " + ".join(task.layers) or task.kernel,
            "timeMs": task.microseconds / 1000 * count,
            "averageMs": task.microseconds / 1000,
            "medianMs": task.microseconds / 1000,
            "percentage": 100 * task.microseconds / total,
        }
        for task in tasks
    ]
    return [{"count": count}, *rows]


def profile_lines(export: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    head, *rows = export
    yield f"=== Profile ({head['count']} iterations ) ==="
    yield f"{'Time(ms)':>12}{'Avg.(ms)':>12}{'Median(ms)':>12}{'Time(%)':>10}   Layer"
    total = {key: sum(row[key] for row in rows) for key in ("timeMs", "averageMs", "medianMs", "percentage")}
    for row in (*rows, {**total, "name": "Total"}):
        times = f"{row['timeMs']:12.2f}{row['averageMs']:12.4f}{row['medianMs']:12.4f}"
        yield f"{times}{row['percentage']:10.1f}   {row['name']}"


def output_export(outputs: Mapping[str, Array]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dimensions": "x".join(map(str, array.shape)), "values": array.reshape(-1).tolist()}
        for name, array in outputs.items()
    ]
