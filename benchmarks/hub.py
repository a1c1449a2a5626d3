"""Builds a text model from its name in INT8 or FP8, with default options, and compares it with FP32.

    python -m benchmarks.hub sentence-transformers/all-MiniLM-L6-v2 [--precision fp8]
        [--target sm_90] [--device simulator]

The texts are sentences of Python's own reference manual: 128 to calibrate on, and 500 others to test on.
"""

from __future__ import annotations

import argparse
import random
import re
from pydoc_data.topics import topics

import numpy as np

import tensorkiln as tk

CALIBRATED, TESTED, BATCH = 128, 500, 20


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][^.=>]{30,250}\.(?= )", text)))
    return random.Random(0).sample(found, CALIBRATED + TESTED)


def results(engine: tk.Engine, texts: list[str]) -> np.ndarray:
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    return np.concatenate([outputs[engine.outputs[0].name] for outputs in engine.stream(batches)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("--precision", choices=("int8", "fp8"), default="int8")
    parser.add_argument("--target")
    parser.add_argument("--device", default="auto")
    options, texts = parser.parse_args(), sentences()
    model, tested = f"hf://{options.name}", sorted(texts[CALIBRATED:], key=len)
    with tk.build(model, device="cpu") as engine:
        wanted = results(engine, tested)
    placed = {"targets": options.target, "device": options.device, "strict": True}
    with tk.build(model, precision=options.precision, calibration=texts[:CALIBRATED], **placed) as engine:
        found, report = results(engine, tested), engine.report
    print(f"{report[f'{options.precision}_mac_fraction']:.1%} of the work is in {options.precision.upper()}")
    if report["accuracy"]["task"] == "embedding":
        cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)
        print(f"The cosine to FP32's is {cosines.mean():.4f} on average, and at least {cosines.min():.4f}")
    else:
        print(f"{(found.argmax(1) == wanted.argmax(1)).mean():.1%} of the labels are FP32's")


if __name__ == "__main__":
    main()
