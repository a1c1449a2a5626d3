"""`tensorkiln serve` beside calls in one process: `python -m benchmarks.serving ENGINE`.

Each client is a thread that sends one sample at a time, with NVIDIA's tritonclient and binary tensors, and
checks the answer. The same threads call `Engine.run` for half the time before the server, and half after it.
"""

import argparse
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.http as triton

import tensorkiln as tk
from tensorkiln.runtime.inputs import example_feeds
from tests.support.ray_cluster import server
from tests.support.samples import decibels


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=60)
    given = parser.parse_args()

    engine = tk.load(given.engine, given.device)
    example = example_feeds(engine.inputs)
    inputs = [
        {name: (x * part).astype(x.dtype) for name, x in example.items()} for part in np.linspace(0.2, 1, 16)
    ]
    cases = [(feeds, engine.run(feeds)) for feeds in inputs]

    before = load(engine.run, cases, given.clients, given.seconds / 2)
    with server(given.engine, "--device", given.device) as (_, about):
        served = load(over_http(about, engine.outputs), cases, given.clients, given.seconds)
    after = load(engine.run, cases, given.clients, given.seconds / 2)

    direct = [first + second for first, second in zip(before, after, strict=True)]
    for name, (times, failures, seconds) in (("in process", direct), ("served", served)):
        median, tail = 1e3 * np.percentile(times, [50, 99])
        print(
            f"{name}: {len(times)} calls, {len(failures)} errors, {len(times) / seconds:.1f} a second, "
            f"median {median:.0f} ms, p99 {tail:.0f} ms"
        )
    if served[1]:
        raise SystemExit(f"The first error: {served[1][0]}")


if __name__ == "__main__":
    main()
