"""Fits the weights by which Hopper's GEMM tactics are compared without timing them.

    python -m benchmarks.cost_model measure times.json ENGINE...    # on a Hopper GPU
    python -m benchmarks.cost_model fit times.json [--write]

`benchmarks.speed --folder` leaves suitable engines. `fit` gives the time of each network's large GEMMs over
their best: by the kernels' own rankings, by weights fitted to the other networks, and to all of them.
"""

import argparse
import contextlib
import json
from pathlib import Path

import numpy as np

from tensorkiln.backends.cuda import find_target
from tensorkiln.backends.cuda.autotune.selection import unusable
from tensorkiln.backends.cuda.autotune.tuner import Autotuner
from tensorkiln.backends.cuda.autotune.workload import workload_for
from tensorkiln.backends.cuda.compile.compiler import compile_kernels
from tensorkiln.backends.cuda.ir.steps import Gemm
from tensorkiln.backends.cuda.kernels.gemm import cost_model, cost_weights, dispatch
from tensorkiln.backends.cuda.pipeline import steps_of
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.engine.file import read_engine
from tensorkiln.engine.progress import silent

HOPPER = find_target("sm_90")
RIDGE = 0.3


def layers_of(path, time):
    """Each distinct large GEMM. `time(step, candidates)` gives the microseconds of each, by name."""
    data, layers = read_engine(path), {}
    for step in steps_of(unpack_graph(data.graph, data.tensors), data.precision, HOPPER):
        tactics = dispatch.interleaved_tactics(step, HOPPER, {}) if type(step) is Gemm else []
        if not (tactics := dispatch.comparable(tactics)[: cost_model.COMPARED]):
            continue
        described = cost_model.describe(tactics, step, HOPPER, {})
        if (key := repr(described)) not in layers:
            times = time(step, [dispatch.write(step, tactic, HOPPER) for tactic in tactics])
            rows = [
                (*each, times[str(t)]) for t, each in zip(tactics, described, strict=True) if str(t) in times
            ]
            layers[key] = {"engine": path.stem, "count": 0, "tactics": rows}
        layers[key]["count"] += 1
    return [layer for layer in layers.values() if len(layer["tactics"]) > 1]


def measure(options):
    def time(step, candidates):
        kernels = compile_kernels((each.kernel for each in candidates), silent)
        usable = [(each, kernels[each.kernel]) for each in candidates]
        usable = [(each, kernel) for each, kernel in usable if not unusable(kernel, HOPPER)]
        workload = workload_for(step, {})
        return ((tuner.try_tactics(workload, usable) if workload else None) or [{}])[0]

    with contextlib.closing(Autotuner(0)) as tuner:
        layers = [layer for path in options.engines for layer in layers_of(path, time)]
    options.times.write_text(json.dumps(layers))
    print(f"Timed {sum(len(layer['tactics']) for layer in layers)} tactics of {len(layers)} layers.")


def _arrays(layer, names):
    """Its traits, the rough estimates, and the times."""
    kernels, estimates, traits, times = zip(*layer["tactics"], strict=True)
    rows = zip(kernels, traits, strict=True)
    table = [[own.get(key, 0) * (kernel == of) for of, key in names] for kernel, own in rows]
    return np.array(table, float), np.array(estimates), np.array(times)


def _fitted(arrays):
    """Ridge regression on the differences within each layer. Tactics near the best count most."""
    rows = []
    for traits, estimates, times in arrays:
        table, weights = np.c_[traits, np.log(times) - estimates], (times.min() / times) ** 2
        rows.append((table - np.average(table, 0, weights)) * np.sqrt(weights)[:, None])
    x, y = np.concatenate(rows)[:, :-1], np.concatenate(rows)[:, -1]
    return np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ y)


def fit(options):
    layers = json.loads(options.times.read_text())
    names = sorted({(row[0], key) for layer in layers for row in layer["tactics"] for key in row[2]})
    arrays = [_arrays(layer, names) for layer in layers]
    networks, weights = [layer["engine"].rsplit("-", 2)[0] for layer in layers], _fitted(arrays)
    for network in dict.fromkeys(networks):
        unseen = _fitted(each for each, other in zip(arrays, networks, strict=True) if other != network)
        totals = {}
        for layer, (traits, estimates, times), other in zip(layers, arrays, networks, strict=True):
            if other == network:
                chosen = [times.argmin(), 0, *((estimates + traits @ w).argmin() for w in (unseen, weights))]
                totals[layer["engine"]] = totals.get(layer["engine"], 0) + layer["count"] * times[chosen]
        for engine, (best, *others) in totals.items():
            print(f"{engine:28}", *(f"{each / best:.3f}" for each in others))
    if options.write:
        table = {}
        for (kernel, key), weight in zip(names, weights.round(3).tolist(), strict=True):
            table.setdefault(kernel, {}).update({key: weight} if weight else {})
        heading = '"""The weights of `cost_model.py`, as `benchmarks.cost_model` fitted them on an H200."""'
        text = f"{heading}\n\nWEIGHTS: dict[str, dict[str, float]] = {json.dumps(table)}\n"
        Path(cost_weights.__file__).write_text(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("times", type=Path)
    parser.add_argument("engines", nargs="*", type=Path, metavar="ENGINE")
    parser.add_argument("--write", action="store_true", help="replace the weights in the source, unformatted")
    options = parser.parse_args()
    (measure if options.action == "measure" else fit)(options)


if __name__ == "__main__":
    main()
