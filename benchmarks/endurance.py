"""Many calls from many threads on one GPU engine, then many loads: every answer right, and memory flat.

python -m benchmarks.endurance [--calls 100000] [--threads 8] [--loads 1000]
"""

import argparse
import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser

import tensorkiln as tk
from tensorkiln.runtime.cuda import Buffer, DeviceArray, find_device
from tensorkiln.runtime.cuda.streams import Stream

MODEL = """<ir_version: 10, opset_import: ["": 18]>
branches (float[n, 16, 8, 8] x) => (float[n, 16, 8, 8] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, wa)
    r = Relu(a)
    b = Conv(x, wb)
    c = Conv(r, wc)
    y = Add(b, c)
}"""
PARTS = 5  # memory is read after each, and must be flat from the first on
SLACK = 8 << 20


def model():
    """Small integers as weights, as in `images`, so that every sum is exact."""
    proto, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, size in (("wa", 3), ("wb", 1), ("wc", 1)):
        weight = random.integers(-1, 2, (16, 16, size, size)).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return proto


def images(count, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, (count, 16, 8, 8)).astype(np.float32)


class Caller:
    """One thread's own inputs, of three batch sizes, passed in turn from the host and from the GPU."""

    def __init__(self, seed, reference):
        device = find_device(0)
        self.stream = Stream(device)
        self.cases = []
        for batch in (1, 2, 3):
            x = images(batch, 3 * seed + batch)
            buffer, y = Buffer.holding(device, x), reference.run(x)["y"]
            self.cases += [(x, y), (DeviceArray(device, buffer.address, x.shape, x.dtype, buffer), y)]

    def wrong_answers(self, engine, count):
        wrong = 0
        for step in range(count):
            x, y = self.cases[step % len(self.cases)]
            stream = self.stream.handle if isinstance(x, DeviceArray) else None
            wrong += not np.array_equal(engine.run(x, stream=stream)["y"], y)
        return wrong


def memory():
    """Bytes in use on the host and on the GPU."""
    gc.collect()
    pages, device = int(Path("/proc/self/statm").read_text().split()[1]), find_device(0)
    return np.array([pages * os.sysconf("SC_PAGE_SIZE"), device.total_memory - device.free_memory()])


def endure(title, part):
    start, wrong, readings = time.perf_counter(), 0, []
    for _ in range(PARTS):
        wrong += part()
        readings.append(memory())
    host, gpu = readings[-1] - readings[0]
    print(
        f"{title}: {wrong} wrong in {time.perf_counter() - start:.1f} s. After the first fifth, memory "
        f"grew by {host / 2**20:.1f} MiB on the host and {gpu / 2**20:.1f} MiB on the GPU.",
        flush=True,
    )
    return not wrong and max(host, gpu) < SLACK


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("calls", 100_000), ("threads", 8), ("loads", 1000)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    engine = tk.build(model(), device="cuda", tune=False)
    content = engine.to_bytes()
    callers = [Caller(seed, tk.load(content, device="cpu")) for seed in range(options.threads)]
    share = -(-options.calls // (PARTS * options.threads))

    def load_and_close():
        with tk.load(content, device="cuda") as loaded:
            return callers[0].wrong_answers(loaded, 2)

    with engine, ThreadPoolExecutor(options.threads) as pool:
        passed = endure(
            f"{options.calls:,} calls from {options.threads} threads",
            lambda: sum(pool.map(lambda caller: caller.wrong_answers(engine, share), callers)),
        )
    passed &= endure(
        f"{options.loads:,} loads", lambda: sum(load_and_close() for _ in range(options.loads // PARTS))
    )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
