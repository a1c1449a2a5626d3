"""Compiles and tunes graphs for the GPU in another process, while calibration and the guard go on here."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import functools
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.backends import cuda as cuda_backend
from tensorkiln.backends.cuda.targets import cuda_version_for, nearest_target
from tensorkiln.backends.portable import pack_graph, unpack_graph
from tensorkiln.engine.cpu_plan import OnnxGraph
from tensorkiln.engine.cuda_plan import CudaPlan
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.weights import Array, TensorStore
from tensorkiln.engine.worker import Worker
from tensorkiln.options import BuildOptions
from tensorkiln.runtime.cuda import Device

_SILENT_SECONDS = 900  # more than a compiler is given for one kernel
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Tuned:
    plan: CudaPlan
    tensors: dict[str, Array]


class BackgroundTuner:
    """Graphs take turns. Their kernels and timings go into the caches, where the build's own plan finds them.

    Kernels depend on zero points and on which tensors are equalized, but not on scales, weights or biases.
    """

    def __init__(self, options: BuildOptions, gpu: Device) -> None:
        self.gpu, self._progress = gpu, options.progress
        self._options = BuildOptions(
            shapes=options.shapes,
            targets=[nearest_target(gpu.target, gpu.cuda_version)],
            cuda_version=cuda_version_for(gpu.cuda_version, options.cuda_version),
            workspace=options.workspace,
        )
        self._worker, self._thread = Worker(unwind=True), ThreadPoolExecutor(1, "tensorkiln-tuning")
        self._jobs: list[Future[Tuned]] = []
        self._closed = threading.Event()
        self._step: tuple[str, int, int | None] | None = None

    def submit(self, model: ir.Model, precision: str) -> Future[Tuned]:
        """Its result raises a `KilnError` or a `WorkerError` if there is no plan."""
        store, options = TensorStore(), dataclasses.replace(self._options, precision=precision)
        job = functools.partial(_tune, pack_graph(model, store), dict(store), options, self.gpu.index)
        self._jobs.append(self._thread.submit(self._worker.run, job, self._note, _SILENT_SECONDS))
        return self._jobs[-1]

    def wait(self) -> None:
        """Until it leaves the GPU alone. Meanwhile its progress is the build's."""
        while concurrent.futures.wait(self._jobs, _POLL_SECONDS).not_done:
            step, self._step = self._step, None
            if step:
                self._progress(*step)
        self._jobs.clear()

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)
        self._worker.close()

    def _note(self, stage: str, done: int, total: int | None) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._step = stage, done, total


def _tune(
    graph: OnnxGraph, tensors: Mapping[str, Array], options: BuildOptions, index: int, progress: Progress
) -> Tuned:
    """The build's own plan repeats whatever warning concerns the engine."""
    store, options = TensorStore(), dataclasses.replace(options, progress=progress)
    with warnings.catch_warnings(action="ignore"):
        model = unpack_graph(graph, tensors)
        plan = cuda_backend.compile_plan(model, store, options.targets[0], options, tune_on=index)
    return Tuned(plan, dict(store))
