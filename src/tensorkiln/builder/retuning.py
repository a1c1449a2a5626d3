"""Tunes a built engine on the GPU where it is deployed. Its graph, scales and other plans are kept."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from tensorkiln.backends.portable import unpack_graph
from tensorkiln.builder import plans, verify
from tensorkiln.builder.loading import add_plan
from tensorkiln.engine.errors import OptionError
from tensorkiln.engine.file import read_engine, write_engine
from tensorkiln.engine.memory import out_of_memory_as_error
from tensorkiln.engine.progress import Progress, silent
from tensorkiln.engine.protection import protecting
from tensorkiln.runtime import cuda, range_check
from tensorkiln.runtime.devices import DeviceChoice
from tensorkiln.runtime.engine import Engine

_UNCHECKED: dict[str, Any] = {
    "status": "skipped",
    "reason": "The build did not compare the engine with its source model.",
}


def tune_engine(
    source: str | os.PathLike[str],
    save_to: str | os.PathLike[str],
    device: str = "cuda",
    tune_seconds: float | None = None,
    check: bool = True,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Writes the engine with a plan that is timed on this GPU, and returns its report."""
    if (choice := DeviceChoice.parse(device)).kind not in ("auto", "cuda"):
        raise OptionError(f"Only a GPU has tactics to tune, and the device is {device!r}.", "Give cuda:N.")
    with protecting([source], [save_to]), out_of_memory_as_error("Tuning"):
        progress("Reading the engine", 0, None)
        data, gpu = read_engine(source), cuda.find_device(choice.index)
        plans.require_compiler([target := plans.target_of(gpu)])
        data = plans.with_plan_for(data, gpu, tune_seconds, progress)
        (plan,) = (plan for plan in data.cuda if plan.target == target)

        progress("Loading the engine", 0, None)
        with Engine(dataclasses.replace(data, cuda=(plan,)), f"cuda:{gpu.index}", add_plan) as engine:
            progress("Checking the new plan against the engine's graph", 0, None)
            with range_check.paused():
                ran = check and verify.check_against_graph(engine, unpack_graph(data.graph, data.tensors))
        if ran:
            entry = data.report.get("check") or _UNCHECKED
            entry = entry | {"plans": (entry.get("plans") or {}) | {target: "run"}}
            data = dataclasses.replace(data, report=data.report | {"check": entry})

        progress("Saving the engine", 0, None)
        write_engine(data, save_to)
    return data.report
