"""The time of each task, set against what the GPU can do."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorkiln.engine.sizes import evaluate
from tensorkiln.runtime.cuda.device import Device
from tensorkiln.runtime.cuda.graph import Graph, Node
from tensorkiln.runtime.cuda.layout import Layout
from tensorkiln.runtime.cuda.streams import Event

# Dense multiply-accumulates per multiprocessor and clock, in FP32 and in FP16. 8 bits double the latter.
_MACS_PER_CLOCK = {
    "sm_75": (64, 512),
    "sm_80": (64, 1024),
    "sm_86": (128, 512),
    "sm_87": (128, 1024),
    "sm_89": (128, 512),
    "sm_90": (128, 2048),
    "sm_100": (128, 4096),
    "sm_120": (128, 512),
    "sm_121": (128, 512),
}


@dataclass(frozen=True)
class TaskTime:
    """One kernel or CPU segment. A share is of the GPU's nominal limit, and None where that is unknown.

    `roofline_ratio` is its time over the least that the nearer of the two limits allows.
    """

    layers: tuple[str, ...]
    microseconds: float
    device: str = "cuda"
    precision: str = ""
    kernel: str = ""
    tactic: str = ""
    macs: int = 0
    traffic: int = 0
    arithmetic_share: float | None = None
    bandwidth_share: float | None = None
    roofline_ratio: float | None = None


def profile_tasks(device: Device, layout: Layout, nodes: Sequence[Node], repeats: int) -> list[TaskTime]:
    macs_limit, bytes_limit = _limits(device)
    rows = []
    times = _node_times(device, nodes, repeats)
    for task, launch, node, time in zip(layout.segment.tasks, layout.launches, nodes, times, strict=True):
        if launch is None or not node.blocks:
            continue
        macs, traffic = evaluate(task.macs, layout.dims), evaluate(task.traffic, layout.dims)
        shares = _share(macs, time, macs_limit.get(task.precision, 0)), _share(traffic, time, bytes_limit)
        nearer = max(filter(None, shares), default=None)
        rows.append(
            TaskTime(
                layers=task.layers,
                microseconds=time,
                precision=task.precision,
                kernel=node.function.kernel.name,
                tactic=launch.tactic,
                macs=macs,
                traffic=traffic,
                arithmetic_share=shares[0],
                bandwidth_share=shares[1],
                roofline_ratio=nearer and 1 / nearer,
            )
        )
    return rows


def _share(amount: int, microseconds: float, limit: float) -> float | None:
    return amount / microseconds / limit if microseconds and limit else None


def _limits(device: Device) -> tuple[dict[str, float], float]:
    """Multiply-accumulates by precision, and bytes, in a microsecond."""
    clocks = device.multiprocessors * device.attribute("CLOCK_RATE") / 1000
    single, half = _MACS_PER_CLOCK.get(device.target, (0, 0))
    transfers = 2 * device.attribute("MEMORY_CLOCK_RATE") / 1000
    rates = {"fp32": single, "fp16": half, "bf16": half, "int8": 2 * half, "fp8": 2 * half}
    macs = {precision: rate * clocks for precision, rate in rates.items()}
    return macs, transfers * device.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8


def _node_times(device: Device, nodes: Sequence[Node], repeats: int) -> list[float]:
    """Runs the nodes one at a time with an event between them, so each meets its real inputs and cache.

    The events take time too. The same chain without them shows how much, and that is taken off evenly.
    """
    live = sum(node.blocks > 0 for node in nodes)
    if not live:
        return [0.0] * len(nodes)
    chain = [replace(node, after=(index - 1,) if index else ()) for index, node in enumerate(nodes)]
    with contextlib.ExitStack() as stack:
        total = stack.enter_context(Graph(device, chain, early_start=False)).time(repeats)
        marks = [stack.enter_context(Event(device, timed=True)) for _ in range(len(nodes) + 1)]
        marked = stack.enter_context(Graph(device, chain, early_start=False, marks=marks))
        runs = []
        for _ in range(repeats):
            marked.run()
            runs.append([marks[index + 1].microseconds_since(marks[index]) for index in range(len(nodes))])
    times = [statistics.median(column) for column in zip(*runs, strict=True)]
    measured = sum(time for time, node in zip(times, nodes, strict=True) if node.blocks)
    overhead = max(measured - total, 0) / live
    return [max(time - overhead, time / 10) for time in times]
