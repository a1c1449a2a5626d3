"""`predict` and `stream` beside their limits and PyTorch: `python -m benchmarks.predict ENGINE`.

Frames are uint8 of `--size`, in ordinary memory, and come from one thread. The limit is the lower of the
network's rate and the best rate at which whole frames reach the GPU. The list and the iterators go round the
same 32 frames. Memory is the resident size after a
tenth of the frames, and after all of them.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import tensorkiln as tk
from tensorkiln.runtime.inputs import example_feeds

DISTINCT = 32  # frames, which at 1080p are more than a processor's cache holds


def rate(results):
    start = time.perf_counter()
    return sum(1 for _ in results) / (time.perf_counter() - start)


def make_frames(size, folder):
    if folder is None:
        return list(np.random.default_rng(0).integers(256, size=(DISTINCT, *size[::-1], 3), dtype=np.uint8))
    files = itertools.islice(itertools.cycle(sorted(Path(folder).iterdir())), DISTINCT)
    return [np.array(Image.open(file).convert("RGB").resize(size)) for file in files]


def many(frames, count):
    return itertools.islice(itertools.cycle(frames), count)


def camera(frames, count):
    """Writes only the top of each picture, so that the time is that of `predict`."""
    buffer = frames[0].copy()
    for frame in many(frames, count):
        buffer[:8] = frame[:8]
        yield buffer


def network_rate(engine, frame, runs):
    """Also prints the rate of `stream`."""
    spec, feeds = engine.inputs[0], example_feeds(engine.inputs)
    rows = len(feeds[spec.name])
    if engine.preprocess:
        feeds[spec.name] = engine.preprocess.prepare(frame, spec)[0].repeat(rows, axis=0)
    times = engine.benchmark(feeds, runs=runs)
    network = 1e3 * rows / (times["on_device_ms"] or times["host_to_host_ms"])["median"]
    print(f"network on {engine.device} at batch {rows}: {network:.1f} images a second")
    streamed = rows * rate(engine.stream([feeds] * runs))
    print(f"stream: {streamed:.1f} a second, {streamed / network:.0%} of the network's rate")
    return network, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--images", help="a folder of photographs to enlarge, in place of noise")
    parser.add_argument("--frames", type=int, default=10_000)
    parser.add_argument("--memory-frames", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=200, help="of the network alone, and of `stream`")
    parser.add_argument("--peer", help="the engine's YOLOv8 as ONNX, for the same job in PyTorch")
    given = parser.parse_args()

    engine = tk.load(given.engine, given.device)
    frames = make_frames(tuple(map(int, given.size.split("x"))), given.images)
    limit, rows = network_rate(engine, frames[0], given.runs)
    if given.peer:
        from benchmarks import predict_peers

        moved = predict_peers.upload_rate(frames)
        print(f"whole frames to the GPU: {moved:.1f} a second")
        limit = min(limit, moved)

    rate(engine.predict(list(many(frames, given.frames // 4))))
    rate(engine.predict(many(frames, given.frames // 4)))
    distinct = [frame.copy() for frame in many(frames, min(given.frames, 4 * DISTINCT))]
    sources = {
        "a list": lambda: engine.predict(list(many(frames, given.frames))),
        "an iterator, copy=False": lambda: engine.predict(many(frames, given.frames), copy=False),
        "an iterator": lambda: engine.predict(many(frames, given.frames)),
        "frames that never recur": lambda: engine.predict(iter(distinct)),
        "a camera that reuses its buffer": lambda: engine.predict(camera(frames, given.frames)),
    }
    rates = {name: rate(results()) for name, results in sources.items()}
    for name, predicted in rates.items():
        print(f"predict on {name}: {predicted:.1f} a second, {predicted / limit:.0%} of the limit")
    alone = [1e3 / rate(engine.predict(frame)) for frame in many(frames, 3 * DISTINCT)]
    median, slow = np.percentile(alone, (50, 90))
    print(f"one frame alone: {median:.2f} ms, and {slow:.2f} at the 90th percentile")

    if given.peer:
        predict_peers.compare(engine, given.peer, frames, rows, rates)

    if given.memory_frames:
        results = engine.predict(many(frames, given.memory_frames))
        rate(itertools.islice(results, given.memory_frames // 10))
        early = memory(engine)
        rate(itertools.islice(results, given.memory_frames * 9 // 10 - 1))
        print(f"memory: {early}, and then {memory(engine)}")


def memory(engine):
    host = f"{psutil.Process().memory_info().rss / 1e6:.1f} MB"
    if engine.device == "cpu":
        return host
    from tests.support.gpu import held_memory

    return f"{host} and {held_memory(engine.executor.device) / 1e6:.1f} MB on the GPU"


if __name__ == "__main__":
    main()
