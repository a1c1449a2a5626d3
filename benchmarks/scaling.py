"""How an INT8 build grows with ten times the layers or the samples: `python -m benchmarks.scaling`.

Each build has a process of its own. Time is that process's CPU time in `tensorkiln.build`, without imports.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CHANNELS, SIDE = 16, 32


def residual_network(layers):
    from tensorkiln import graph

    random, b = np.random.default_rng(0), graph.Builder()
    x = y = graph.make_input("x", ["batch", CHANNELS, SIDE, SIDE])

    def convolved(value, gain):
        weights = random.normal(0, gain / (9 * CHANNELS) ** 0.5, (CHANNELS, CHANNELS, 3, 3))
        return b("Conv", value, weights.astype(np.float32), pads=[1] * 4)

    for _ in range(layers // 2):
        y = b("Relu", b("Add", convolved(b("Relu", convolved(y, 1.4)), layers**-0.5), y))
    return b.model([x], {"y": y})


def measure(layers, samples, method):
    from tensorkiln import build

    def batches(count):
        random = np.random.default_rng(1)
        return (random.random((1, CHANNELS, SIDE, SIDE), np.float32) for _ in range(count))

    build(residual_network(2), calibration=batches(32), method=method, device="cpu")
    model, start = residual_network(layers), time.process_time()
    engine = build(model, calibration=batches(samples), method=method, device="cpu")
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return seconds, peak, engine.report["int8_mac_fraction"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--method", default="auto")
    given = parser.parse_args()
    base = None
    for layers, samples in [
        (given.layers * more, given.samples * also) for more, also in ((1, 1), (10, 1), (1, 10))
    ]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak, share = pool.submit(measure, layers, samples, given.method).result()
        base = base or (seconds, peak)
        print(
            f"{layers:4} layers, {samples:5} samples: {seconds:6.1f} s ({seconds / base[0]:4.1f}x), "
            f"peak {peak:.0f} MiB ({peak / base[1]:.2f}x), {share:.0%} in INT8",
            flush=True,
        )


if __name__ == "__main__":
    main()
