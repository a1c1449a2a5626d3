"""Builds a model from its name in INT8 and FP8, with default options, and compares it with FP32.

    python -m benchmarks.hub NAME [--precision int8 fp8] [--target sm_90] [--device simulator]

A text model gets sentences of Python's own reference manual: 128 to calibrate on, and 500 others to test on.
An image model needs TENSORKILN_DATA. A classifier is judged by its top-1 on `imagenet/val`, and a detector by
its AP50 against FP32's detections.
"""

from __future__ import annotations

import argparse
import csv
import os
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as tk
from benchmarks.accuracy.detectors import LOWEST_SCORE, TRUE_SCORE, ap50_of, detections
from benchmarks.tasks import files
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.graph.query import WEIGHTED, is_weight, op

CALIBRATED, TESTED, BATCH = 128, 500, 20


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][^.=>]{30,250}\.(?= )", text)))
    return random.Random(0).sample(found, CALIBRATED + TESTED)


class Texts:
    def __init__(self, reference, options):
        texts = sentences()
        self.calibration = texts[:CALIBRATED][: options.calibrated]
        self._tested = sorted(texts[CALIBRATED:][: options.tested], key=len)
        self._wanted = self._results(reference)

    def _results(self, engine):
        batches = (self._tested[start : start + BATCH] for start in range(0, len(self._tested), BATCH))
        return np.concatenate([outputs[engine.outputs[0].name] for outputs in engine.stream(batches)])

    def describe(self, engine):
        found, wanted = self._results(engine), self._wanted
        if engine.report["accuracy"]["task"] != "embedding":
            return f"{(found.argmax(1) == wanted.argmax(1)).mean():.1%} of the labels are FP32's"
        cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)
        return f"the cosine to FP32's is {cosines.mean():.4f} on average, and at least {cosines.min():.4f}"


class Classes:
    def __init__(self, reference, options):
        folder = Path(os.environ["TENSORKILN_DATA"]) / "imagenet"
        self.calibration = files(folder / "calib")[: options.calibrated]
        with (folder / "labels.csv").open() as table:
            rows = [row for row in csv.DictReader(table) if row["file"].startswith("val")][: options.tested]
        self._tested = [folder / row["file"] for row in rows]
        self._truth = np.array([int(row["class"]) for row in rows])
        self._wanted = self._labels(reference)

    def _labels(self, engine):
        return np.array([result.labels[0] for result in engine.predict(self._tested, score=0)])

    def describe(self, engine):
        found = self._labels(engine)
        ours, full = ((labels == self._truth).mean() for labels in (found, self._wanted))
        same = (found == self._wanted).mean()
        return f"top-1 is {ours:.1%} against FP32's {full:.1%}, and {same:.1%} of the labels are FP32's"


class Boxes:
    def __init__(self, reference, options):
        data = Path(os.environ["TENSORKILN_DATA"])
        self.calibration = (files(data / "coco/calib") + files(data / "imagenet/calib"))[: options.calibrated]
        self._tested = files(data / "coco/val")[: options.tested]
        self._objects = detections(reference, self._tested, TRUE_SCORE)

    def describe(self, engine):
        ap50 = ap50_of(self._objects, detections(engine, self._tested, LOWEST_SCORE), len(self._tested))
        return f"AP50 is {ap50:.3f} against {len(self._objects)} of FP32's detections"


def weights_share(engine):
    """That of the engine's precision in the multiply-accumulates, leaving out attention's own products."""
    nodes = unpack_graph(engine.data.graph, engine.data.tensors).graph
    weighted = {node.name for node in nodes if op(node) in WEIGHTED and is_weight(node.inputs[1])}
    layers = [layer for layer in engine.report["layers"] if layer["name"] in weighted]
    low = sum(layer["macs"] for layer in layers if layer["precision"] == engine.report["precision"])
    return low / sum(layer["macs"] for layer in layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--precision", nargs="+", choices=("int8", "fp8"), default=["int8"])
    parser.add_argument("--calibrated", type=int, default=CALIBRATED, help="the most samples to calibrate on")
    parser.add_argument("--tested", type=int, help="the most samples to test on")
    parser.add_argument("--target")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--folder", type=Path, help="keeps the engines")
    options = parser.parse_args()
    model = f"hf://{options.name}"
    with tk.build(model, device="cpu") as reference:
        kinds = {"classification": Classes, "detection": Boxes}
        task = (kinds[reference.head.task] if reference.head else Texts)(reference, options)
    placed = {"targets": options.target, "device": options.device, "strict": True}
    for precision in options.precision:
        kept = options.folder and options.folder / f"{Path(options.name).name}-{precision}.kiln"
        with tk.build(
            model, precision=precision, calibration=task.calibration, save_to=kept, **placed
        ) as engine:
            shares = weights_share(engine), engine.report[f"{precision}_mac_fraction"]
            work = "{:.1%} of the weights' work and {:.1%} of all".format(*shares)
            print(f"{precision.upper()} has {work}: {task.describe(engine)}", flush=True)


if __name__ == "__main__":
    main()
