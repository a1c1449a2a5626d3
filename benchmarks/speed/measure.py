"""Checks and times one case."""

import dataclasses
import itertools
import statistics
import time
import traceback

import numpy as np
import torch

import tensorkiln as tk
from benchmarks.speed import checks
from benchmarks.speed.cases import UNTUNED
from benchmarks.speed.peers import Networks, OutOfTime
from benchmarks.speed.workloads import WORKLOADS

ROUNDS = 3
SECONDS = 0.05  # for each contender in each round
STREAMED = 10  # times the repeats, so that the start of a stream counts little
DISTINCT_BATCHES = 4
GRACE = 10  # seconds past the deadline, for a peer that compiles nothing
LARGEST_HOST_INPUT = 128 << 20


class Bench:
    """One case's contenders, all in this process."""

    def __init__(self, case):
        torch.set_grad_enabled(False)
        self.case, self.workload = case, WORKLOADS[case.name]
        self.results, self.timers, self.planned = {}, {}, {}
        if not case.sample.exists():  # written last, it shows that the model is whole
            self.workload.write(case.model, case.batch)
            np.save(case.sample, self.workload.inputs(self.workload.traced_batch(case.batch), 1).numpy())

    def add_peers(self, peers, deadline):
        self.x = self.workload.inputs(self.case.batch, 2, "cuda")
        networks = Networks(self.case, self.x)
        self.reference = networks.reference()
        for kind in peers if self.workload.peer else ():
            self._attempt(kind, self._add_peer, networks, deadline + GRACE * (kind != "compile"))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def run_plans(self, names):
        """Runs each engine's own plan on the CPU, with the GPU's roundings. Tuning changes none of those."""
        for precision, name in {name.removesuffix(UNTUNED): name for name in names}.items():
            with tk.load(self.case.engine(name), device="simulator") as plan:
                self.planned[precision] = [np.array(each) for each in plan.run(self.x.cpu().numpy()).values()]

    def measure(self, names, calls, profile):
        engines = {}
        self._time(self.timers, 1)  # the peers are on record should a kernel of ours spoil the context
        for name in names:
            self._attempt(name, self._add_engine, engines)
        self._time(self.timers, ROUNDS)
        for name, engine in engines.items():
            if calls:
                self._attempt(name, self._add_call_times, engine)
            if profile:
                self._attempt(name, self._add_profile, engine)
        return self.results

    def _attempt(self, name, step, *args):
        result = self.results.setdefault(name, {})
        try:
            step(name, result, *args)
        except (Exception, OutOfTime) as error:
            traceback.print_exc(limit=-6)
            result.setdefault("error", f"{type(error).__name__}: {str(error)[:300]}")

    def _add_peer(self, kind, result, networks, deadline):
        peer = networks.peer(kind, deadline)
        result |= checks.compare(self.workload, "fp16", peer.outputs, self.reference)
        self.timers[kind] = peer.samples

    def _add_engine(self, name, result, engines):
        start, precision = time.perf_counter(), name.removesuffix(UNTUNED)
        engine = tk.load(self.case.engine(name), device="cuda")
        report = engine.report
        result |= {
            "load_seconds": round(time.perf_counter() - start, 3),
            **{step: float(seconds) for step, seconds in engine.metadata.items()},
            "int8_mac_fraction": report["int8_mac_fraction"],
            **({"fp8_mac_fraction": report["fp8_mac_fraction"]} if precision == "fp8" else {}),
            "cpu_layers": sum(layer["device"] == "cpu" for layer in report["layers"]),
        }
        outputs = [each.numpy() for each in engine.run(self.x).values()]
        result |= checks.compare_with_plan(
            self.workload, precision, outputs, self.planned[precision], self.reference
        )
        feeds = {engine.inputs[0].name: self.x}
        if result["cpu_layers"]:  # no single graph to replay, and the copies must count
            self.timers[name] = lambda repeats: self._calls(engine, self.x, repeats)
        else:
            self.timers[name] = lambda repeats: engine.executor.samples(feeds, repeats=repeats, warmup=3)
        engines[name] = engine

    def _time(self, timers, rounds):
        """The contenders take turns, so that heat and clocks treat them alike."""
        samples = {name: [] for name in timers}

        def take_turn(name, result):
            repeats = _repeats(min(samples[name] or timers[name](1)))
            samples[name] += timers[name](repeats)
            result["microseconds"] = round(statistics.median(samples[name]), 1)

        for _ in range(rounds):
            for name in timers:
                self._attempt(name, take_turn)

    def _calls(self, engine, x, repeats):
        """The wall time of each call, until its outputs are complete."""
        times, wait = [], torch.cuda.current_stream().synchronize
        for _ in range(repeats + 2):
            start = time.perf_counter()
            outputs = engine.run(x)
            wait()
            times.append((time.perf_counter() - start) * 1e6)
            del outputs
        return times[2:]

    def _launches(self, engine, repeats):
        """The wall time of launching the bare graph and waiting for it: the least that a call can take."""
        program, wait = engine.executor.program, torch.cuda.current_stream().synchronize
        outputs = engine.run(self.x)
        graph, times = program.instance(0, (tuple(self.x.shape),)).graph, []
        with program.device:
            for _ in range(repeats):
                wait()
                start = time.perf_counter()
                graph.launch(0)
                wait()
                times.append((time.perf_counter() - start) * 1e6)
        del outputs
        return times

    def _add_call_times(self, _, result, engine):
        repeats = _repeats(result["microseconds"])
        result["call_microseconds"] = round(statistics.median(self._calls(engine, self.x, repeats)), 1)
        if self.workload.peer == "graph" and not result["cpu_layers"]:
            result["launch_microseconds"] = round(statistics.median(self._launches(engine, repeats)), 1)
        if self.x.nbytes > LARGEST_HOST_INPUT:
            return
        host = self.x.cpu().numpy()
        repeats = max(_repeats(self._calls(engine, host, 1)[0]), 8)
        result["host_microseconds"] = round(statistics.median(self._calls(engine, host, repeats)), 1)
        pinned = self.x.cpu().pin_memory().numpy()
        result["pinned_microseconds"] = round(statistics.median(self._calls(engine, pinned, repeats)), 1)
        inputs = [np.array(host) for _ in range(DISTINCT_BATCHES)]
        for count in (8, STREAMED * repeats):  # the first pass only warms up
            start = time.perf_counter()
            for _ in engine.stream(itertools.islice(itertools.cycle(inputs), count)):
                pass
        result["stream_microseconds"] = round((time.perf_counter() - start) * 1e6 / count, 1)

    def _add_profile(self, _, result, engine):
        rows = engine.profile(self.x)
        result["profile"] = [dataclasses.asdict(row) for row in rows]


def _repeats(microseconds):
    return max(3, min(100, int(SECONDS * 1e6 / max(microseconds, 1))))
