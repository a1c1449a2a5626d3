"""Times one engine in several TensorRT contexts, each on its own stream: python -m benchmarks.streams ENGINE

One thread makes all the calls. The engine must have fixed shapes, and run on the GPU alone.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import tensorkiln.compat.tensorrt as trt
from tensorkiln.runtime import cuda
from tensorkiln.runtime.cuda.streams import Stream


class Lane:
    """A context, with its stream, its own random inputs, and the outputs that they must give."""

    def __init__(self, engine, device, seed):
        self.context, self.stream = engine.create_execution_context(), Stream(device)
        random = np.random.default_rng(seed)
        feeds = {spec.name: random.random(spec.shape).astype(spec.dtype) for spec in engine.kiln.inputs}
        self.wanted = engine.kiln.run(feeds)
        arrays = feeds | {name: np.zeros_like(array) for name, array in self.wanted.items()}
        self.buffers = {name: cuda.Buffer.holding(device, array) for name, array in arrays.items()}
        for name, buffer in self.buffers.items():
            self.context.set_tensor_address(name, buffer.address)

    def check(self):
        for name, array in self.wanted.items():
            np.testing.assert_array_equal(self.buffers[name].download(array.shape, array.dtype), array)


def throughput(lanes, device, runs=600):
    calls = [(lane.context.execute_async_v3, int(lane.stream.handle)) for lane in lanes]
    start = time.perf_counter()
    for call, stream in calls * (runs // len(lanes)):
        assert call(stream)
    device.synchronize()
    return runs / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(parser.parse_args().engine.read_bytes())
    device = cuda.find_device(0)
    lanes = [Lane(engine, device, seed) for seed in range(3)]
    rounds = [[throughput(lanes[:count], device) for count in (1, 2, 3)] for _ in range(5)]
    for lane in lanes:
        lane.check()
    rates = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for count, rate in enumerate(rates, 1):
        print(f"{count} context(s): {rate:,.0f} runs a second, {rate / rates[0]:.2f} times one's")


if __name__ == "__main__":
    main()
