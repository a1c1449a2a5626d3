"""Builds a full-size ResNet-50 Mask R-CNN from UFF with tao-converter, and checks it against NumPy.

    python -m benchmarks.tao CACHE IMAGES [--batch 6] [--target sm_90] [--precision fp32 fp16 int8]

CACHE is a calibration cache of TAO's Mask R-CNN. The weights are seeded, and scaled to the cache's ranges, so
the figures show that the arithmetic is right, and not how accurate a trained model is in FP16 or INT8.
The engines run on the GPU if there is one, and are then timed. Otherwise `--target` compiles their kernels.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tensorkiln as tk
from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.quantize.calibrate.cache import read_table
from tensorkiln.vision.images import list_images
from tests.support.graphs import relative_error
from tests.support.tao import DETECTIONS, MASKS, MaskRcnn

PIXELS = tk.Preprocess(scale=1, mean=(123.675, 116.28, 103.53), std=1 / 0.017507)
INPUT = TensorSpec("Input", "float32", (1, 3, 576, 960))
SAME_BOX = 0.05  # pixels


def write_model(cache: Path, images: np.ndarray, path: Path) -> dict[str, np.ndarray]:
    """Returns the reference's outputs. Seeded objectness logits of the cache's size would tie at 1."""
    ranges = {name: span for name, span in read_table(cache).ranges.items() if "rpn-class" not in name}
    model = MaskRcnn(images, ranges=ranges)
    model.uff.save(path)
    return {name: model.values[name] for name in (DETECTIONS, MASKS)}


def agreement(found: dict[str, np.ndarray], wanted: dict[str, np.ndarray]) -> str:
    """Detections are paired by box and class, since two scores that nearly tie may change places."""
    gaps = np.abs(wanted[DETECTIONS][:, :, None, :5] - found[DETECTIONS][:, None, :, :5]).max(axis=3)
    image, row = np.nonzero((gaps.min(axis=2) < SAME_BOX) & (wanted[DETECTIONS][..., 4] > 0))
    twin = gaps.argmin(axis=2)[image, row]
    scores = np.abs(found[DETECTIONS][image, twin, 5] - wanted[DETECTIONS][image, row, 5]).max(initial=0)
    masks = relative_error(found[MASKS][image, twin], wanted[MASKS][image, row])
    return (
        f"{len(row)} of {(wanted[DETECTIONS][..., 4] > 0).sum()} detections are the reference's, with boxes "
        f"within {gaps[image, row, twin].max(initial=0):.1e} pixels, scores within {scores:.1e}, "
        f"and a relative error of {masks:.1e} in the masks"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--batch", type=int, default=6)
    parser.add_argument("--target")
    parser.add_argument("--precision", nargs="+", default=["fp32", "fp16", "int8"])
    options = parser.parse_args()
    images = np.concatenate(
        [PIXELS.apply(path, INPUT) for path in list_images(options.images)[: options.batch]]
    )
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        model, saved = Path(folder, "model.uff"), Path(folder, "model.engine")
        wanted = write_model(options.cache, images if "fp32" in options.precision else images[:1], model)
        for precision in options.precision:
            flags = [
                "-d",
                "3,576,960",
                "-t",
                precision,
                "-c",
                options.cache,
                "-m",
                options.batch,
                "-e",
                saved,
            ]
            flags += ["-w", 15 * 10**9, *(["--target", options.target] if options.target else [])]
            subprocess.run(
                [sys.executable, "-m", "tensorkiln", "tao-converter", *map(str, flags), model], check=True
            )
            with tk.load(saved) as engine:
                for plan in engine.data.cuda:
                    on_cpu = sum(not isinstance(segment, GpuSegment) for segment in plan.segments)
                    print(
                        f"{precision}: {plan.target} has {len(plan.segments)} segment(s), {on_cpu} on the CPU"
                    )
                if precision == "fp32":
                    print(f"fp32 on {engine.device}: {agreement(engine.run(images), wanted)}")
                report = engine.report  # a layer in a higher precision would distort the ratio
                work = sum(layer["macs"] for layer in report["layers"] if layer["precision"] == precision)
                print(f"{precision}: {work / report['macs']:.1%} of the work is in that precision")
                if engine.device.startswith("cuda"):
                    times[precision] = engine.benchmark(images)["on_device_ms"]["median"]
                    print(f"{precision}: {times[precision]:.2f} ms on the device")
    if {"fp16", "int8"} <= times.keys():
        print(f"INT8 is {times['fp16'] / times['int8']:.2f} times as fast as FP16")


if __name__ == "__main__":
    main()
