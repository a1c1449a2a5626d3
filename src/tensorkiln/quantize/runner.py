"""Runs a build's graphs on many samples: side by side on the CPU's cores, or on the GPU where that pays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from threadpoolctl import ThreadpoolController

from tensorkiln.backends import cuda as cuda_backend
from tensorkiln.backends.cpu import Run, compile_model
from tensorkiln.backends.cuda.targets import NEWEST_CUDA, nearest_target
from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.memory import available_host_memory
from tensorkiln.engine.progress import warn
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph.query import WEIGHTED, op
from tensorkiln.options import BuildOptions
from tensorkiln.quantize.bundle import Bundle
from tensorkiln.quantize.network import Network
from tensorkiln.runtime.cuda import CudaExecutor, Device
from tensorkiln.runtime.overlap import overlapped

T = TypeVar("T")
U = TypeVar("U")

_MOST_LANES = 16  # more would only wait for Python's lock
_MEMORY_SHARE = 0.25
_WORK_A_SECOND = 4e10  # of one core, in the unit of `Network.work`
_BUSY_CORES = 16  # so many halve each other's rate, since they share the memory's bandwidth
# For a GEMM, and for a reduction or a gather: the seconds of our own Python, and those of the compilers,
# which all cores share. A graph after the first finds most of its kernels in the cache.
_PYTHON_SECONDS, _COMPILER_SECONDS, _COMPILED_AGAIN = (0.02, 0.012), (0.3, 0.03), 0.5
_OWN_KERNEL = ("ReduceMin", "ReduceMax", "ReduceSum", "Gather")
_RUN_SECONDS, _OUTPUT_SECONDS = 0.002, 1e-5


@dataclass(frozen=True)
class Runner:
    """`lanes` samples run at once. No result depends on their number. `work` is that of one run."""

    cores: int = field(default_factory=usable_cores)
    lanes: int = 1
    work: int = 0
    gpu: Device | None = None
    shapes: Mapping[str, ShapeRange] = field(default_factory=dict)
    devices: set[str] = field(default_factory=set)  # those that have run a graph

    def sized_for(self, network: Network) -> Runner:
        """A lane may hold all the tensors of a run."""
        nbytes = 4 * sum(map(math.prod, network.shapes.values())) + 1
        fitting = _MEMORY_SHARE * (available_host_memory() or math.inf) / nbytes
        lanes = int(max(min(self.cores, _MOST_LANES, fitting), 1))
        return dataclasses.replace(self, lanes=lanes, work=network.work)

    @contextlib.contextmanager
    def running(self, model: ir.Model, runs: int, *, keeps_memory: bool = True) -> Iterator[Run]:
        """A function that runs `model`, about `runs` times and from any thread. See `compile_model`."""
        if self._gpu_pays(model, runs) and (executor := self._on_gpu((bundle := Bundle.of(model)).model)):
            self.devices.add("cuda")
            with contextlib.closing(executor):
                yield lambda feeds: bundle.unpack(executor.run(feeds))
        else:
            self.devices.add("cpu")
            yield self.on_cpu(model, runs, keeps_memory=keeps_memory, integers=False)

    def on_cpu(self, model: ir.Model, runs: int, **settings: bool) -> Run:
        """The cores that no lane takes help within each run."""
        return compile_model(model, threads=self.cores - max(min(self.lanes, runs), 1) + 1, **settings)

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Generator[U, None, None]:
        """The results in order. Only a few items are read ahead.

        `function` should make few, long calls into NumPy: with short ones, lanes queue for Python's lock.
        """
        jobs = (functools.partial(function, item) for item in items)
        with _single_threaded_blas:
            yield from overlapped(jobs, self.lanes) if self.lanes > 1 else (job() for job in jobs)

    def _gpu_pays(self, model: ir.Model, runs: int) -> bool:
        """There, kernels have to be compiled first, and a run then costs little but its Python.

        A graph with an If stays here, since the GPU would run both branches.
        """
        ops = [op(node) for node in model.graph.all_nodes()]
        if self.gpu is None or "If" in ops:
            return False
        counts = sum(each in WEIGHTED for each in ops), sum(each in _OWN_KERNEL for each in ops)
        python, compilers = (float(np.dot(counts, each)) for each in (_PYTHON_SECONDS, _COMPILER_SECONDS))
        compilers *= _COMPILED_AGAIN if "cuda" in self.devices else 1
        there = python + compilers / self.cores
        there += runs * (_RUN_SECONDS + len(model.graph.outputs) * _OUTPUT_SECONDS)
        here = runs * self.work / _WORK_A_SECOND * (1 / self.cores + 1 / _BUSY_CORES)
        return there < here

    def _on_gpu(self, model: ir.Model) -> CudaExecutor | None:
        """In FP32, so that it rounds only where the graph says so, as the CPU does."""
        assert self.gpu is not None
        store, version = TensorStore(), self.gpu.cuda_version
        options = BuildOptions(precision="fp32", shapes=self.shapes, cuda_version=min(version, NEWEST_CUDA))
        try:
            plan = cuda_backend.compile_plan(model, store, nearest_target(self.gpu.target, version), options)
            return CudaExecutor(plan, store, self.gpu)
        except KilnError as error:
            warn(f"Calibration runs on the CPU, which is slower. {error.message}")
            return None


class _SingleThreadedBlas:
    """Lanes must not each start a thread for every core. The limit is the process's, so builds share it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _libraries(self) -> Any:
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._libraries.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_single_threaded_blas = _SingleThreadedBlas()
