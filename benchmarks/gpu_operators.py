"""Runs ONNX's own operator test cases on the GPU, and reports the share that needs no CPU segment.

    python -m benchmarks.gpu_operators [--only REGEX] [--every N] [--interpret] [--json FILE]

Many cases pass a shape, an axis or a scale as an input, where an exported model has a constant. Each is
counted twice: as written, and with those inputs made constant. The exit status is 1 if any answer is wrong
where ONNX Runtime's is right.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk
from tests.support import conformance

# For each operator, the first of the inputs that describe its output's shape or its layout.
SETTINGS_FROM = {
    **dict.fromkeys(
        ["Reshape", "Slice", "Pad", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "Resize", "Upsample"],
        1,
    ),
    **dict.fromkeys(["CumSum", "OneHot", "AffineGrid", "CenterCropPad", "Col2Im", "DFT"], 1),
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
    "MaxUnpool": 2,
}
_cases = []  # the workers inherit it


def with_constant_settings(case):
    """None when the case has no such inputs."""
    graph, settings = case.model.graph, set()
    for node in graph.node:
        first = 1 if node.op_type.startswith("Reduce") else SETTINGS_FROM.get(node.op_type, len(node.input))
        settings.update(node.input[first:])
    inputs, outputs = case.data_sets[0]
    given = dict(zip((entry.name for entry in graph.input), inputs, strict=False))
    fixed = {name for name in settings & given.keys() if isinstance(given[name], np.ndarray | np.generic)}
    if not fixed or fixed == given.keys():
        return None
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    del model.graph.input[:]
    model.graph.input.extend(entry for entry in graph.input if entry.name not in fixed)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(given[name]), name) for name in fixed
    )
    left = [value for name, value in given.items() if name not in fixed]
    return dataclasses.replace(case, model=model, data_sets=[(left, outputs)])


def attempt(case):
    """The verdict, and why a layer ran on the CPU, if one did."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            tk.build(case.model, precision="fp32", device="cuda", tune=False, check=False) as engine,
        ):
            reasons = [layer["reason"] for layer in engine.report["layers"] if layer["device"] == "cpu"]
            verdict = conformance._verdict(lambda feeds: engine.run(feeds).values(), case)
    except tk.KilnError as error:
        return {"verdict": "refused", "cpu": error.message[:200]}
    except Exception as error:
        return {"verdict": "crashed", "cpu": repr(error)[:200]}
    return {"verdict": verdict, "cpu": (reasons[0] or "no kernel") if reasons else ""}


def judge(number):
    case = _cases[number]
    row = {"name": case.name, "peer": conformance.on_onnx_runtime(case), "written": attempt(case)}
    easier = with_constant_settings(case)
    return {**row, "constant": row["written"] if easier is None else attempt(easier)}


def start_worker(cores, interpret, _held=contextlib.ExitStack()):  # noqa: B008
    """With one core, a worker starts only one compiler."""
    os.sched_setaffinity(0, {cores.get()})
    if interpret:
        from tests.support.interpreter import interpreted_gpu

        _held.enter_context(interpreted_gpu())


def report(rows):
    """Prints the figures, and returns the names of the cases that are at fault."""
    for form, title in (("written", "As written"), ("constant", "With constant settings")):
        ran = [row[form] for row in rows if row[form]["verdict"] != "refused"]
        whole = sum(not result["cpu"] for result in ran)
        verdicts = dict(collections.Counter(row[form]["verdict"] for row in rows))
        print(
            f"{title}: {whole} of {len(ran)} ({whole / max(len(ran), 1):.1%}) need no CPU segment. {verdicts}"
        )
    reasons = (row["constant"]["cpu"] for row in rows if row["constant"]["verdict"] != "refused")
    for reason, count in collections.Counter(filter(None, reasons)).most_common(25):
        print(f"{count:5}  {reason}")
    faults = []
    for row in rows:
        for result in (row["written"], row["constant"]):
            if result["verdict"] in ("wrong", "crashed"):
                print(f"{row['name']}: {result['verdict']}; ONNX Runtime: {row['peer']}. {result['cpu']}")
                faults += [row["name"]] * (row["peer"] != result["verdict"])
                break
    return faults


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="the cases whose names match")
    parser.add_argument("--every", type=int, default=1, help="take every N-th case")
    parser.add_argument("--interpret", action="store_true", help="use Triton's interpreter, and no GPU")
    parser.add_argument("--json", type=Path, help="write every verdict here")
    options = parser.parse_args()
    _cases[:] = [case for case in conformance.cases() if re.search(options.only, case.name)][:: options.every]
    context, cores = multiprocessing.get_context("fork"), os.sched_getaffinity(0)
    free = context.SimpleQueue()
    for core in cores:
        free.put(core)
    with ProcessPoolExecutor(len(cores), context, start_worker, (free, options.interpret)) as pool:
        rows = list(pool.map(judge, range(len(_cases)), chunksize=4))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(bool(report(rows)))


if __name__ == "__main__":
    sys.exit(main())
