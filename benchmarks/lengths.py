"""BERT-base built for lengths of 16 to 512, beside builds for one length each. Its weights are seeded.

python -m benchmarks.lengths [--batch 8] [--precision fp16 int8] [--folder DIR]
"""

import argparse
import statistics
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.speed.build import at_shape, extremes
from tensorkiln.frontends import read_model

SPAN, LENGTHS = (16, 128, 512), (32, 128, 384)
MOST_SLOWER, LEAST_DECIBELS = 1.1, 15
_ROUNDS, _RUNS = 3, 30


def export(path):
    import torch

    from benchmarks.speed.workloads import WORKLOADS

    workload = WORKLOADS["bert-base"]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        axes = {"x": {0: "batch", 1: "length"}}
        names = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": 18, "dynamo": False}
        torch.onnx.export(workload.module(), (workload.inputs(1, 0),), path, **names)


def tokens(batch, length):
    return np.random.default_rng(length).integers(30522, size=(batch, length))


def build(model, precision, shape, ranges, options):
    """`shape` may be a range. Without a GPU, the engine is only compiled."""
    if (path := model.with_name(f"lengths-{precision}-{'-'.join(map(str, np.ravel(shape)))}.kiln")).exists():
        return tk.load(path, options.device)
    known = {"ranges": ranges} if precision in ("int8", "fp8") else {}
    placed = {"device": options.device, "targets": options.target, "strict": True, "force_precision": True}
    with warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
        return tk.build(
            model, precision=precision, shapes={"x": shape}, check=False, save_to=path, **known, **placed
        )


def compare(ranged, fixed, x):
    """The microseconds of each, and how far the first's output is from the second's in dB."""
    rounds = [
        [statistics.median(each.executor.samples({"x": x}, repeats=_RUNS)) for each in (ranged, fixed)]
        for _ in range(_ROUNDS)
    ]
    found, wanted = (next(iter(each.run(x).values())).astype(np.float64) for each in (ranged, fixed))
    decibels = 10 * np.log10(np.square(wanted).sum() / max(np.square(found - wanted).sum(), 1e-9))
    return *map(min, zip(*rounds, strict=True)), decibels


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--precision", nargs="+", default=["fp16", "int8"])
    parser.add_argument(
        "--folder", type=Path, help="keeps the model and the engines, and does not build them again"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--target", help="a GPU architecture to compile for, where the device is not one")
    options, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as temporary:
        if not (model := (options.folder or Path(temporary)) / "bert-base-lengths.onnx").exists():
            export(model)
        sample = tokens(1, SPAN[1])
        ranges = extremes(at_shape(read_model(model).model, sample.shape), sample)
        for precision in options.precision:
            with build(model, precision, [(options.batch, each) for each in SPAN], ranges, options) as ranged:
                for length in LENGTHS if ranged.device != "cpu" else ():
                    with build(model, precision, (options.batch, length), ranges, options) as fixed:
                        slow, fast, decibels = compare(ranged, fixed, tokens(options.batch, length))
                    passed &= slow <= MOST_SLOWER * fast and decibels >= LEAST_DECIBELS
                    print(
                        f"{precision} at {options.batch} × {length}: {slow:.0f} µs for any length, "
                        f"{fast:.0f} µs for this one, {slow / fast - 1:+.1%}, {decibels:.0f} dB apart",
                        flush=True,
                    )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
