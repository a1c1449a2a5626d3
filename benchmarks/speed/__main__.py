"""Checks outputs, then times engines against PyTorch's FP16 on the same weights and the same GPU."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tensorkiln as tk
from benchmarks.speed.build import build, tune
from benchmarks.speed.child import Child, ChildError
from benchmarks.speed.measure import Bench
from benchmarks.speed.peers import PEERS
from benchmarks.speed.workloads import WORKLOADS, Case
from tensorkiln.runtime.cuda import find_device

START = time.monotonic()
MEASURING_SECONDS = 90


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="WORKLOAD[:BATCH,...]", help=f"default: all of {', '.join(WORKLOADS)}")
    add("--precision", nargs="*", default=["int8", "fp16"], choices=["int8", "fp16", "fp32"])
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="none after the flag skips them")
    add("--untuned", action="store_true", help="take each layer's first tactic")
    add("--profile", action="store_true", help="also time each kernel")
    add("--patience", type=float, default=3600, help="seconds after which only what is ready gets timed")
    add("--folder", type=Path, help="keeps the models and engines; those there are not built again")
    add("--json", type=Path, help="a file for the results, written again after each case")
    options = parser.parse_args()
    options.selection = []
    for text in options.cases or WORKLOADS:
        name, _, batches = text.partition(":")
        if name not in WORKLOADS or (batches and not all(part.isdigit() for part in batches.split(","))):
            parser.error(f"{text!r} is not a workload with batch sizes, such as resnet50:1,8")
        sizes = map(int, batches.split(",")) if batches else WORKLOADS[name].batches
        options.selection += [(name, size) for size in sizes]
    return options


def log(message):
    print(f"[{time.monotonic() - START:4.0f} s] {message}", file=sys.stderr, flush=True)


class Run:
    """Prepares all cases side by side, and then times them one at a time on a quiet GPU."""

    def __init__(self, options, target, stack):
        self.options, self.target, self.stack = options, target, stack
        self.deadline = START + options.patience
        self.tuning = threading.Lock()
        self.building = threading.Semaphore(max(1, (os.cpu_count() or 1) // 3))
        self.errors = {}

    def prepare(self, case):
        """Gives the child that holds the case's peers, or None when it could not be made."""
        if not case.calibration.exists():
            with Child() as child:
                if not self._step(child, case, "model", Case.write, case):
                    return None
        with ThreadPoolExecutor() as pool:
            for precision in self.options.precision:
                pool.submit(self._build, case, precision)
            return self._start_bench(case, self.options.peers, self.deadline)

    def measure(self, case, child):
        if child is None and case.calibration.exists():  # most likely torch.compile ran out of time
            peers = [kind for kind in self.options.peers if kind != "compile"]
            child = self._start_bench(case, peers, time.monotonic() + MEASURING_SECONDS)
        precisions = [each for each in self.options.precision if case.engine(each).exists()]
        results = {}
        if child:
            try:
                with child:
                    deadline = time.monotonic() + MEASURING_SECONDS
                    results = child.call(deadline, "measure", precisions, self.options.profile)
            except ChildError as error:
                self._fail(case, "timing", error)
        for name, error in self.errors.get(case, {}).items():
            results.setdefault(name, {})["error"] = error
        return _with_ratios(results)

    def _start_bench(self, case, peers, deadline):
        child = self.stack.enter_context(Child())
        try:
            child.call(deadline, Bench, case, peers)
        except ChildError as error:
            child.close()
            return self._fail(case, "peers", error)
        log(f"{case} peers ready")
        return child

    def _build(self, case, precision):
        path = case.engine(precision)
        job = (case.model, case.calibration, path, case.batch, precision, self.target)
        with Child() as child:
            with self.building:
                built = path.exists() or self._step(child, case, precision, build, *job)
            if built and not self.options.untuned:
                with self.tuning:
                    self._step(child, case, f"{precision} tuning", tune, path)

    def _step(self, child, case, name, function, *args):
        try:
            child.call(self.deadline, function, *args)
        except ChildError as error:
            return self._fail(case, name, error)
        log(f"{case} {name} done")
        return True

    def _fail(self, case, name, error):
        log(f"{case} {name} FAILED: {error}")
        self.errors.setdefault(case, {})[name] = str(error)


def _with_ratios(results):
    """The faster of the peers counts, even if its outputs were off."""
    times = [results[kind]["microseconds"] for kind in PEERS if "microseconds" in results.get(kind, {})]
    for name, result in results.items():
        if times and name not in PEERS and "microseconds" in result:
            result["speedup"] = round(min(times) / result["microseconds"], 2)
    return results


def describe(case, name, result):
    parts = [f"{case!s:18} {name:8}"]
    if microseconds := result.get("microseconds"):
        parts.append(f"{microseconds:9.1f} µs {case.batch / microseconds * 1e6:7.0f}/s")
    words = {
        "speedup": "{:.2f}×",
        "snr_db": "{} dB",
        "boxes_found": "{:.0%} of boxes",
        "int8_mac_fraction": "{:.0%} INT8",
        "cpu_layers": "{} layers on the CPU",
        "call_microseconds": "call {:.0f}",
        "host_microseconds": "host {:.0f}",
        "pipelined_microseconds": "pipelined {:.0f}",
        "error": "FAILED: {}",
    }
    parts += [text.format(result[key]) for key, text in words.items() if result.get(key)]
    parts += ["untuned"] * (result.get("tuned") is False) + ["WRONG"] * (result.get("passed") is False)
    return "  ".join(parts)


def main():
    options = parse()
    try:
        device = find_device(0)
    except tk.KilnError as error:
        sys.exit(str(error))
    document = {"card": device.name, "torch": torch.__version__, "tensorkiln": tk.__version__, "cases": {}}
    print(f"{device.name}, PyTorch {torch.__version__}", flush=True)
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        cases = [Case(name, batch, folder) for name, batch in dict.fromkeys(options.selection)]
        run = Run(options, device.target, stack)
        with ThreadPoolExecutor(len(cases)) as pool:
            children = list(pool.map(run.prepare, cases))
        for case, child in zip(cases, children, strict=True):
            results = document["cases"][str(case)] = run.measure(case, child)
            print("\n".join(describe(case, *item) for item in results.items()), flush=True)
            if options.json:
                options.json.write_text(json.dumps(document, indent=1))
    results = [result for case in document["cases"].values() for result in case.values()]
    sys.exit(any("error" in result or not result.get("passed") for result in results))


if __name__ == "__main__":
    main()
