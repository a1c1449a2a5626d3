"""Builds each trained model of the test data with default options, and measures its task in each precision.

TENSORKILN_DATA=DIR python -m benchmarks.formats [NAME...] [--precision fp32 int8] [--device cuda]
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.tasks import TASKS, street_labels

_EQUAL_LABELS = 0.97


def compare(name, data, precisions, device):
    """Prints a row for each precision. Returns whether all kept their accuracy."""
    task, reference, labels, passed = TASKS[name], None, None, True
    for precision in ("fp32", *(other for other in precisions if other != "fp32")):
        calibration = task.samples(data) if precision == "int8" else None
        try:
            engine = tk.build(
                data / "models" / task.file, precision=precision, calibration=calibration, device=device
            )
        except tk.KilnError as error:
            print(f"{name:13} {precision}  {error.message}", flush=True)
            passed = False
            continue
        figure = task.figure(engine.run, data)
        reference = figure if reference is None else reference
        kept = figure >= reference - task.allowed_drop
        more = f"published {task.published}" if precision == "fp32" else f"{figure - reference:+.4f}"
        if precision == "int8":
            more += f", {engine.report['int8_mac_fraction']:.1%} in INT8"
        if name == "enet":
            found = np.array(street_labels(engine.run, data, task.feed))
            labels = found if labels is None else labels
            kept &= np.mean(found == labels) >= _EQUAL_LABELS
            more += f", {np.mean(found == labels):.1%} of labels as in FP32"
        print(
            f"{name:13} {precision}  {task.unit} {figure:.4f}  ({more}){'' if kept else '  SHORT'}",
            flush=True,
        )
        passed &= kept
    return passed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TASKS))
    parser.add_argument("--precision", nargs="+", default=["int8"], choices=["fp32", "fp16", "int8"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if not os.environ.get("TENSORKILN_DATA") or not set(options.names) <= set(TASKS):
        parser.error(f"set TENSORKILN_DATA to the test data's folder, and choose among {', '.join(TASKS)}")
    data = Path(os.environ["TENSORKILN_DATA"])
    results = [compare(name, data, options.precision, options.device) for name in options.names or TASKS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
