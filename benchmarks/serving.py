"""`tensorkiln serve` beside calls in one process: `python -m benchmarks.serving ENGINE`.

Each client is a thread that sends one sample at a time, with NVIDIA's tritonclient and binary tensors, and
checks the answer. They are spread over `--processes`, since one interpreter sends too little for a GPU.
As many threads of one process call `Engine.run` for half the time before the server, and half after it.
With `--ray`, the server is Ray Serve on a cluster of one node. CPU time is summed over all the processes.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import tritonclient.http as triton

import tensorkiln as tk
from tensorkiln.runtime.inputs import example_feeds
from tensorkiln.serve import ray_server
from tensorkiln.serve.replica import Settings
from tests.support.ray_cluster import confined, descendants, server
from tests.support.samples import decibels


def cpu_seconds():
    """So far, by kind, of this process and all that it started."""
    spent = Counter()
    for process in descendants(os.getpid()):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            ours = process.ppid() == os.getpid() and "spawn_main" in line
            replica = "spawn_main" in line or "ServeReplica" in line
            kind = "clients" if ours or process.pid == os.getpid() else "replicas" if replica else "others"
            spent["Ray's proxy" if "Proxy" in line else kind] += sum(process.cpu_times()[:2])
    return spent


def load(call, cases, clients, seconds):
    """The time of every call, the failures, and how long it all took."""
    start = time.perf_counter()

    def client(number):
        times, failures = [], []
        for feeds, expected in itertools.islice(itertools.cycle(cases), number, None):
            if (sent := time.perf_counter()) > start + seconds:
                break
            try:
                found = call(feeds)
                times.append(time.perf_counter() - sent)
                if min(decibels(found[name], array) for name, array in expected.items()) < 60:
                    failures.append("a wrong answer")
            except Exception as error:
                failures.append(repr(error))
        return times, failures

    with ThreadPoolExecutor(clients) as pool:
        times, failures = zip(*pool.map(client, range(clients)), strict=True)
    return [*itertools.chain(*times)], [*itertools.chain(*failures)], time.perf_counter() - start


def in_process(engine, cases, clients, seconds):
    before = time.process_time()
    return (*load(engine.run, cases, clients, seconds), Counter(engine=time.process_time() - before))


def send(about, outputs, cases, clients, seconds):
    return load(over_http(about, outputs), cases, clients, seconds)


def through_server(about, outputs, cases, given):
    count = min(given.processes, given.clients)
    shares = [len(range(number, given.clients, count)) for number in range(count)]
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        for seconds in (0.5, given.seconds):  # the first pass starts the processes, and warms the server up
            before = cpu_seconds()
            jobs = [pool.submit(send, about, outputs, cases, share, seconds) for share in shares]
            times, failures, spans = zip(*(job.result() for job in jobs), strict=True)
        return [*itertools.chain(*times)], [*itertools.chain(*failures)], max(spans), cpu_seconds() - before


def over_http(about, outputs):
    local = threading.local()

    def call(feeds):
        if not hasattr(local, "client"):
            local.client = triton.InferenceServerClient(about["url"].removeprefix("http://"))
        given = [
            triton.InferInput(name, x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in feeds.items()
        ]
        result = local.client.infer(about["model"], given)
        return {spec.name: result.as_numpy(spec.name) for spec in outputs}

    return call


@contextlib.contextmanager
def on_ray(path, device, replicas):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = Settings("model", "127.0.0.1", port, "local", device, replicas, 32, 0, 64 << 20, False)
    with confined(), ray_server.serving(Path(path).read_bytes(), settings) as (about, _):
        yield None, about


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--processes", type=int, default=1, help="over which the clients are spread")
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--ray", action="store_true")
    given = parser.parse_args()

    engine = tk.load(given.engine, given.device)
    example = example_feeds(engine.inputs)
    inputs = [
        {name: (x * part).astype(x.dtype) for name, x in example.items()} for part in np.linspace(0.2, 1, 16)
    ]
    cases = [(feeds, engine.run(feeds)) for feeds in inputs]

    before = in_process(engine, cases, given.clients, given.seconds / 2)
    options = ["--device", given.device, *(["--replicas", str(given.replicas)] if given.replicas else [])]
    serving = (
        on_ray(given.engine, given.device, given.replicas) if given.ray else server(given.engine, *options)
    )
    with serving as (_, about):
        served = through_server(about, engine.outputs, cases, given)
    after = in_process(engine, cases, given.clients, given.seconds / 2)

    direct = [first + second for first, second in zip(before, after, strict=True)]
    for name, (times, failures, seconds, cpu) in (("in process", direct), ("served", served)):
        median, tail = 1e3 * np.percentile(times, [50, 99])
        print(
            f"{name}: {len(times)} calls, {len(failures)} errors, {len(times) / seconds:.1f} a second, "
            f"median {median:.1f} ms, p99 {tail:.1f} ms"
        )
        parts = ", ".join(f"{kind} {1e3 * spent / len(times):.2f}" for kind, spent in cpu.most_common())
        print(f"  CPU time for a call: {1e3 * cpu.total() / len(times):.2f} ms ({parts})")
    print(f"served over in process: {len(served[0]) / served[2] / (len(direct[0]) / direct[2]):.0%}")
    if served[1]:
        raise SystemExit(f"The first error: {served[1][0]}")


if __name__ == "__main__":
    main()
