"""Times single operators in ordinary shapes and layouts, with each kernel's distance from its roofline."""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import tensorkiln as tk
from benchmarks.roofline.cases import CASES

LARGE_BYTES = 10e6
FURTHEST = 3


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks.roofline", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression that picks cases by their names")
    add("--untuned", action="store_true", help="take each kernel's first tactic")
    add("--folder", type=Path, help="keeps the engines; those there are not built again")
    add("--target", help="only build the engines into the folder, untuned, for an architecture such as sm_90")
    add("--json", type=Path, help="a file for the results")
    options = parser.parse_args()
    options.cases = [case for case in CASES if re.search(options.pattern, case.name)]
    if not options.cases:
        parser.error(f"no case has a name that matches {options.pattern!r}")
    if options.target and not options.folder:
        parser.error("--target needs --folder")
    return options


def engine_of(case, folder, options):
    if not (path := folder / f"{re.sub(r'[, ]+', '-', case.name)}.kiln").exists():
        where = {"device": "cpu", "targets": options.target} if options.target else {"device": "cuda"}
        settings = {"precision": case.precision, "strict": True, "check": False, "tune": not options.untuned}
        with warnings.catch_warnings(action="ignore", category=tk.KilnWarning):
            tk.build(case.model(), save_to=path, **settings, **where).close()
    return path


def measure(path):
    pattern = np.random.default_rng(0).standard_normal(65521)
    with tk.load(path, device="cuda") as engine:
        feeds = {
            spec.name: np.resize(
                (pattern * (30 if spec.dtype == "int8" else 1)).astype(spec.dtype), spec.shape
            )
            for spec in engine.inputs
        }
        return engine.profile(feeds)


def is_too_far(row):
    return row.traffic > LARGE_BYTES and (row.roofline_ratio or 0) > FURTHEST


def describe(name, row):
    ratio = "" if row.roofline_ratio is None else f"{row.roofline_ratio:.1f}×"
    figures = f"{row.traffic / 1e6:6.1f} MB {row.microseconds:7.1f} µs {ratio:>7}"
    return f"{name:62} {figures}  {row.tactic}" + "  TOO FAR" * is_too_far(row)


def main():
    options, results = parse(), {}
    with contextlib.ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        for case in options.cases:
            path = engine_of(case, folder, options)
            if not options.target:
                rows = results[case.name] = measure(path)
                print("\n".join(map(describe, [case.name, *[""] * len(rows)], rows)), flush=True)
    if options.json:
        plain = {name: list(map(dataclasses.asdict, rows)) for name, rows in results.items()}
        options.json.write_text(json.dumps(plain, indent=1))
    large = [row for rows in results.values() for row in rows if row.traffic > LARGE_BYTES]
    if far := sum(map(is_too_far, large)):
        sys.exit(f"{far} of the {len(large)} kernels over 10 MB take over {FURTHEST} times their roofline.")


if __name__ == "__main__":
    try:
        main()
    except tk.KilnError as error:
        sys.exit(str(error))
