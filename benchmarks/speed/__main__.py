"""Checks outputs, then times engines against PyTorch's FP16 on the same weights and the same GPU."""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import tensorkiln as tk
from benchmarks.speed.cases import BATCHES, UNTUNED, Case
from benchmarks.speed.child import Child, ChildError
from tensorkiln.runtime.cuda import find_device

START = time.monotonic()
MEASURING_SECONDS = 40
PLAN_SECONDS = 600  # past the deadline, since no engine is timed without its check
PEERS = ("cudnn", "compile")
# With so many processes at once, pools of a thread for each core would only fight.
THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "3"}


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="WORKLOAD[:BATCH,...]", help=f"default: all of {', '.join(BATCHES)}")
    add("--precision", nargs="*", default=["int8", "fp16"], choices=["int8", "fp8", "fp16", "bf16", "fp32"])
    add("--peers", nargs="*", default=PEERS, choices=PEERS, help="none after the flag skips them")
    add("--untuned", action="store_true", help="take each layer's first tactic")
    add("--also-untuned", action="store_true", help="time those engines beside the tuned ones")
    add("--tuners", type=int, default=1, help="how many builds may time their tactics at once")
    add("--device-only", action="store_true", help="leave out the times of calls from the host")
    add("--profile", action="store_true", help="also time each kernel")
    add("--patience", type=float, default=3600, help="seconds after which only what is ready gets timed")
    add("--folder", type=Path, help="keeps the models and engines; those there are not built again")
    add("--json", type=Path, help="a file for the results, written again after each case")
    options = parser.parse_args()
    endings = [UNTUNED] if options.untuned else ["", UNTUNED] if options.also_untuned else [""]
    options.engines = [precision + ending for precision in options.precision for ending in endings]
    options.selection = []
    for text in options.cases or BATCHES:
        name, _, batches = text.partition(":")
        if name not in BATCHES or (batches and not all(part.isdigit() for part in batches.split(","))):
            parser.error(f"{text!r} is not a workload with batch sizes, such as resnet50:1,8")
        sizes = map(int, batches.split(",")) if batches else BATCHES[name]
        options.selection += [(name, size) for size in sizes]
    return options


def log(message):
    print(f"[{time.monotonic() - START:4.0f} s] {message}", file=sys.stderr, flush=True)


class Run:
    """Prepares all cases side by side, and then times them one at a time on a quiet GPU.

    A case has two processes: one with PyTorch, which writes the model and later times everything, and one
    that builds the engines.
    """

    def __init__(self, options, stack):
        self.options, self.stack = options, stack
        self.deadline = START + options.patience
        self.tuning = threading.Semaphore(options.tuners)
        self.errors = {}

    def prepare(self, case, cores):
        """Gives the child that holds the case's peers, or None when it could not be made."""
        bench, written = self.stack.enter_context(Child()), Future()
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(self._build, case, cores, written)
            written.set_result(self._step(bench, case, "model", ("benchmarks.speed.measure", "Bench"), case))
            ready = written.result() and self._step(
                bench, case, "peers", "add_peers", self.options.peers, self.deadline, grace=20
            )
            building.result()
        ready = ready and self._step(bench, case, "plans", "run_plans", self._built(case), grace=PLAN_SECONDS)
        return bench if ready else None

    def _built(self, case):
        return [each for each in self.options.engines if case.engine(each).exists()]

    def measure(self, case, child):
        results = {}
        if child:
            try:
                with child:
                    deadline = time.monotonic() + MEASURING_SECONDS
                    wanted = not self.options.device_only, self.options.profile
                    results = child.call(deadline, "measure", self._built(case), *wanted)
            except ChildError as error:
                self._fail(case, "timing", error)
        for name, error in self.errors.get(case, {}).items():
            results.setdefault(name, {})["error"] = error
        return _with_ratios(results)

    def _build(self, case, cores, written):
        wanted = [each for each in self.options.engines if not case.engine(each).exists()]
        calibrate = any(name.startswith(("int8", "fp8")) for name in wanted)
        with Child() as child:
            if not (
                wanted
                and self._step(child, case, "builder", ("benchmarks.speed.build", "Engines"), cores)
                and written.result()
                and self._step(child, case, "ranges", "read", case.model, case.sample, case.batch, calibrate)
            ):
                return
            for name in wanted:
                precision = name.removesuffix(UNTUNED)
                with self.tuning if name == precision else contextlib.nullcontext():
                    self._step(child, case, name, "build", case.engine(name), precision, name == precision)

    def _step(self, child, case, name, function, *args, grace=0):
        try:
            child.call(self.deadline + grace, function, *args)
        except ChildError as error:
            return self._fail(case, name, error)
        log(f"{case} {name} done")
        return True

    def _fail(self, case, name, error):
        log(f"{case} {name} FAILED: {error}")
        self.errors.setdefault(case, {})[name] = str(error)


def _shares_of_cores(count):
    """Each build compiles on a few cores. They overlap, so that one which ends early leaves none idle."""
    cores = sorted(os.sched_getaffinity(0))
    width = min(len(cores), max(2, 2 * len(cores) // count))
    return [
        {cores[(index * len(cores) // count + k) % len(cores)] for k in range(width)}
        for index in range(count)
    ]


def _with_ratios(results):
    """The faster of the peers counts, even if its outputs were off."""
    times = [results[kind]["microseconds"] for kind in PEERS if "microseconds" in results.get(kind, {})]
    for name, result in results.items():
        if times and name not in PEERS and "microseconds" in result:
            result["speedup"] = round(min(times) / result["microseconds"], 2)
    return results


def describe(case, name, result):
    parts = [f"{case!s:18} {name:12}"]
    if microseconds := result.get("microseconds"):
        parts.append(f"{microseconds:9.1f} µs {case.batch / microseconds * 1e6:7.0f}/s")
    words = {
        "speedup": "{:.2f}×",
        "snr_db": "{} dB",
        "snr_db_against_plan": "{} dB from its plan",
        "boxes_found": "{:.0%} of boxes",
        "boxes_found_against_plan": "{:.0%} of its plan's",
        "int8_mac_fraction": "{:.0%} INT8",
        "fp8_mac_fraction": "{:.0%} FP8",
        "cpu_layers": "{} layers on the CPU",
        "launch_microseconds": "launch {:.0f}",
        "call_microseconds": "call {:.0f}",
        "host_microseconds": "host {:.0f}",
        "pinned_microseconds": "pinned {:.0f}",
        "stream_microseconds": "stream {:.0f}",
        "error": "FAILED: {}",
    }
    parts += [text.format(result[key]) for key, text in words.items() if result.get(key)]
    parts += ["WRONG"] * (result.get("passed") is False)
    return "  ".join(parts)


def main():
    options = parse()
    os.environ.update(THREADS)
    try:
        device = find_device(0)
    except tk.KilnError as error:
        sys.exit(str(error))
    document = {
        "card": device.name,
        "torch": metadata.version("torch"),
        "tensorkiln": tk.__version__,
        "cases": {},
    }
    print(f"{device.name}, PyTorch {document['torch']}", flush=True)
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        cases = [Case(name, batch, folder) for name, batch in dict.fromkeys(options.selection)]
        run = Run(options, stack)
        with ThreadPoolExecutor(len(cases)) as pool:
            children = list(pool.map(run.prepare, cases, _shares_of_cores(len(cases))))
        for case, child in zip(cases, children, strict=True):
            results = document["cases"][str(case)] = run.measure(case, child)
            print("\n".join(describe(case, *item) for item in results.items()), flush=True)
            if options.json:
                options.json.write_text(json.dumps(document, indent=1))
    results = [result for case in document["cases"].values() for result in case.values()]
    sys.exit(any("error" in result or not result.get("passed") for result in results))


if __name__ == "__main__":
    main()
