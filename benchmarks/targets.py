"""Compiles whole networks for GPU targets, with no GPU: `python -m benchmarks.targets [TARGET...]`.

The weights are random, and no layer may be left to the CPU. It needs torchvision and TENSORKILN_DATA.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import torchvision

import tensorkiln as tk
from benchmarks.speed import networks
from benchmarks.speed.build import at_shape, extremes
from benchmarks.speed.workloads import WORKLOADS, Workload
from tensorkiln.backends.cuda import TARGETS, compile_plan
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.engine.weights import TensorStore
from tensorkiln.frontends import read_model
from tensorkiln.options import BuildOptions

NETWORKS = {
    "resnet18": (Workload((3, 224, 224), lambda: networks.settle(torchvision.models.resnet18())), "int8"),
    "vit-b-16": (WORKLOADS["vit-b-16"], "fp16"),
    "yolov4-csp": (WORKLOADS["yolov4-csp"], "int8"),
}


def portable_graph(workload, precision, batch=1):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        workload.write(path := Path(folder) / "model.onnx", batch)
        sample = workload.inputs(workload.traced_batch(batch), 0).numpy()
        source = read_model(path).model
        model = at_shape(source, (batch, *sample.shape[1:]))
        ranges = extremes(at_shape(source, sample.shape), sample) if precision == "int8" else None
        data = tk.build(model, precision=precision, ranges=ranges, device="cpu", check=False).data
    return unpack_graph(data.graph, data.tensors)


def main(targets):
    for name, (workload, precision) in NETWORKS.items():
        model, options = portable_graph(workload, precision), BuildOptions(precision=precision, strict=True)
        for target in targets:
            plan = compile_plan(model, TensorStore(), target, options)
            shared = max(kernel.shared_bytes for kernel in plan.kernels) >> 10
            print(
                f"{name} in {precision} for {target}: {len(plan.kernels)} kernels, at most {shared} KiB of "
                f"shared memory, CUDA {plan.cuda_version}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:] or TARGETS)
