"""Times the kernels for sm_86 on Hopper, beside Triton alone: `python -m benchmarks.mma_sync [NAME:BATCH]`.

Both are held to sm_86's terms: `mma.sync` and no `wgmma`, no programmatic dependent launch, 99 KiB of shared
memory for a block, and only as many blocks on an SM as 100 KiB hold. Both are tuned, which checks each tactic
that it times against the reference. It needs torchvision.
"""

import contextlib
import dataclasses
import os
import statistics
import sys
import tempfile
import warnings
from unittest import mock

import numpy as np

from tensorkiln.backends.cuda import compile_plan, find_target, pipeline
from tensorkiln.backends.cuda.autotune import selection
from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile.compiler import compile_kernels
from tensorkiln.engine.progress import KilnWarning, silent
from tensorkiln.engine.weights import TensorStore
from tensorkiln.options import BuildOptions
from tensorkiln.runtime.cuda import Buffer, CudaExecutor, Function, Graph, Node, find_device

CONTENDERS = {"Triton alone": "", "with CUDA C++": "ampere"}
SYSTEM_BYTES = 1024  # of shared memory, for each block
PEAK_PASSES = 4096
PEAK = """#include "warp_mma.cuh"
extern "C" __global__ void peak(int* data, int passes) {
  uint32 operands[24];
  int sums[16][4] = {}, total = 0;
  UNROLL for (int i = 0; i < 24; ++i) operands[i] = data[i * 256 + threadIdx.x];
  while (passes--)
    UNROLL for (int i = 0; i < 16; ++i)
      multiply<false>(sums[i], operands + i / 4 * 4, operands + 16 + i % 4 * 2);
  UNROLL for (int i = 0; i < 64; ++i) total ^= sums[i / 4][i % 4];
  data[24 * 256 + threadIdx.x] = total;
}
"""


def peak(device):
    """INT8 multiply-accumulates in a microsecond, on random operands that never leave the registers."""
    text = KernelText("peak", PEAK, ("int*", "int"), 8, 0, 90, "c++")
    data, blocks = np.random.default_rng(0).integers(0, 256, 25 * 1024, np.uint8), 2 * device.multiprocessors
    with (
        Function(device, compile_kernels([text], silent)[text]) as function,
        Buffer(device, data.size) as buffer,
    ):
        buffer.upload(data)
        with Graph(device, [Node(function, blocks, [buffer.address, PEAK_PASSES])]) as graph:
            return blocks * text.warps * PEAK_PASSES * 16 * (16 * 8 * 32) / graph.time(repeats=20, warmup=3)


def target_for(native):
    own = find_target("sm_86")
    return dataclasses.replace(find_target("sm_90"), native=native, shared_bytes=own.shared_bytes)


def held(kernel):
    """It asks for so much shared memory that a Hopper SM takes no more of its blocks than one of sm_86."""
    theirs, ours = (find_target(name).shared_bytes + SYSTEM_BYTES for name in ("sm_86", "sm_90"))
    blocks = theirs // (kernel.shared_bytes + SYSTEM_BYTES)
    padded = ours // blocks // 128 * 128 - SYSTEM_BYTES if blocks <= 16 else kernel.shared_bytes
    return dataclasses.replace(kernel, shared_bytes=padded, early_start=False)


@contextlib.contextmanager
def on_the_terms_of_sm_86(native):
    usable = selection._usable
    with (
        mock.patch.object(pipeline, "find_target", lambda *_: target_for(native)),
        mock.patch.object(selection, "_usable", lambda *args: [(c, held(k)) for c, k in usable(*args)]),
        warnings.catch_warnings(action="error", category=KilnWarning),
    ):
        yield


def tuned(model, precision, native):
    store, options = TensorStore(), BuildOptions(precision=precision, strict=True)
    with on_the_terms_of_sm_86(native):
        return CudaExecutor(compile_plan(model, store, "sm_90", options, tune_on=0), store, find_device(0))


def compare(executors, feeds):
    """The contenders take turns, so that heat and clocks treat them alike."""
    samples = {name: [] for name in executors}
    for _ in range(3):
        for name, executor in executors.items():
            samples[name] += executor.samples(feeds, repeats=20, warmup=3)
    times = {name: statistics.median(each) for name, each in samples.items()}
    outputs = {name: next(iter(executor.run(feeds).values())) for name, executor in executors.items()}
    first = next(iter(executors))
    for name, time in times.items():
        error = np.linalg.norm(outputs[name] - outputs[first]) / np.linalg.norm(outputs[first])
        print(f"{name}: {time:.0f} µs, {times[first] / time:.2f}x; its output differs by {error:.1e}")


def main(case="resnet50:128", precision="int8"):
    from benchmarks.speed.workloads import WORKLOADS
    from benchmarks.targets import portable_graph

    name, batch = case.split(":")
    workload, device = WORKLOADS[name], find_device(0)
    model = portable_graph(workload, precision, int(batch))
    # The cache does not know of Triton's switch, so these kernels must stay out of the user's.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(DISABLE_MMA_V3="1", TENSORKILN_CACHE=cache)
        executors = {name: tuned(model, precision, native) for name, native in CONTENDERS.items()}
        print(f"{device.name}: mma.sync reaches {2 * peak(device) / 1e6:.0f} TOPS in INT8")
    compare(executors, {model.graph.inputs[0].name: workload.inputs(int(batch), 2).numpy()})


if __name__ == "__main__":
    main(*sys.argv[1:])
