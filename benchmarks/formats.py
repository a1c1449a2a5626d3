"""Builds each trained model of the test data with default options, and measures its task in each precision.

TENSORKILN_DATA=DIR python -m benchmarks.formats [NAME...] [--precision fp32 int8] [--device cuda]

With --folder, the engines are kept, and those already there are not built again. So they can be built on one
machine with --target, and measured on another.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.tasks import TASKS, street_labels

_EQUAL_LABELS = 0.97


def engine_for(name, data, precision, options):
    task, kept = TASKS[name], options.folder and options.folder / f"{name}-{precision}.kiln"
    if kept and kept.exists():
        return tk.load(kept, options.device)
    engine = tk.build(
        data / "models" / task.file,
        precision=precision,
        calibration=task.samples(data) if precision == "int8" else None,
        device=options.device,
        targets=options.target,
    )
    if kept:
        options.folder.mkdir(parents=True, exist_ok=True)
        engine.save(kept)
    return engine


def compare(name, data, options):
    """Prints a row for each precision. Returns whether all kept their accuracy."""
    task, reference, labels, passed = TASKS[name], None, None, True
    for precision in ("fp32", *(other for other in options.precision if other != "fp32")):
        try:
            engine = engine_for(name, data, precision, options)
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
        if engine.device != "cpu":
            more += (
                f", {sum(layer['device'] == 'cpu' for layer in engine.report['layers'])} layers on the CPU"
            )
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
    parser.add_argument("--target", nargs="+")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    if not os.environ.get("TENSORKILN_DATA") or not set(options.names) <= set(TASKS):
        parser.error(f"set TENSORKILN_DATA to the test data's folder, and choose among {', '.join(TASKS)}")
    data = Path(os.environ["TENSORKILN_DATA"])
    results = [compare(name, data, options) for name in options.names or TASKS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
