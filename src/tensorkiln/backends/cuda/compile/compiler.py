"""Compiles kernels in parallel, in worker processes, and caches the cubins on disk."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import heapq
import importlib.resources
import json
import os
import re
import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile import cache, nvrtc
from tensorkiln.backends.cuda.compile.disk_space import require_disk_space
from tensorkiln.backends.cuda.targets import triton_versions
from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.memory import available_host_memory
from tensorkiln.engine.progress import Progress
from tensorkiln.engine.worker import Worker, WorkerError

_COMPILERS = {"triton": f"{__package__}.triton_process", "c++": f"{__package__}.nvrtc_process"}
_KERNELS_A_WORKER = {"c++": 2, "triton": 8}  # starting one takes about as long as compiling so many
_OTHER_PTXAS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")
_SECONDS = 600
_IDLE_SECONDS = 20
_WORKER_BYTES = 600 << 20
_ENVIRONMENT = {"TRITON_INTERPRET": None, "TRITON_DISABLE_LINE_INFO": "1", "OPENBLAS_NUM_THREADS": "1"}


@functools.cache
def toolchain() -> str:
    """Changes whenever the same text may give other machine code."""
    folder = importlib.resources.files("tensorkiln.backends.cuda")
    helpers = [
        (folder / path).read_bytes() for path in ("codegen/triton/device.py", "compile/triton_process.py")
    ]
    assemblers = [os.environ.get(name) for name in _OTHER_PTXAS]
    compilers = [library.version for library in nvrtc.installed()]
    return cache.key_of(helpers, triton_versions(), assemblers, nvrtc.headers(), compilers)


def cuda_version_of(kernel: Kernel) -> int:
    """The major version of CUDA whose driver loads it. Only code that CUDA 12 loads lacks the note."""
    note = re.search(rb"Cuda compilation tools, release (\d+)", kernel.cubin)
    return int(note[1]) if note else 12


def compile_kernels(texts: Iterable[KernelText], progress: Progress) -> dict[KernelText, Kernel | str]:
    """The kernel for each text, or the reason why there is none.

    Compiling starts with the first text, so `texts` may be a generator that is still writing the others.
    """
    results: dict[KernelText, Kernel | str] = {}
    with contextlib.ExitStack() as stack:
        backlogs = {language: stack.enter_context(contextlib.closing(_Backlog())) for language in _COMPILERS}
        for text in texts:
            if text in results or text in (backlog := backlogs[text.language]).texts:
                continue
            if (content := cache.recall("kernels", cache.key_of(toolchain(), text))) is None:
                progress("Generating kernels", 0, None)
                backlog.add(text)
            else:
                header, _, packed = content.partition(b"\n")
                results[text] = Kernel(**json.loads(header), cubin=zlib.decompress(packed))
        jobs = [job for backlog in backlogs.values() for job in backlog.jobs]
        for done, job in enumerate(as_completed(jobs), 1):
            results.update([job.result()])
            progress("Compiling kernels", done, len(jobs))
    return results


class _Backlog:
    """Compiles the longest waiting text first, so that no slow one is left to run alone at the end.

    Its texts are in one language, so that few workers have to import Triton. It uses one more whenever enough
    kernels have been added to pay for starting it.
    """

    def __init__(self) -> None:
        self.texts: set[KernelText] = set()
        self._waiting: list[tuple[int, int, KernelText]] = []
        self._lock = threading.Lock()
        self._workers, self._credit = threading.Semaphore(1), 0.0
        self._threads = ThreadPoolExecutor(_worker_count())
        self.jobs: list[Future[tuple[KernelText, Kernel | str]]] = []

    def add(self, text: KernelText) -> None:
        self.texts.add(text)
        with self._lock:
            heapq.heappush(self._waiting, (-len(text.text), len(self.texts), text))
        self._credit += 1 / _KERNELS_A_WORKER[text.language]
        if self._credit >= 1:
            self._credit -= 1
            self._workers.release()
        self.jobs.append(self._threads.submit(self._compile_longest))

    def _compile_longest(self) -> tuple[KernelText, Kernel | str]:
        with self._workers:
            with self._lock:
                *_, text = heapq.heappop(self._waiting)
            return text, _compile(text)

    def close(self) -> None:
        """Abandons the texts that no worker has taken yet."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._waiting.clear()


def _worker_count() -> int:
    cores = usable_cores()
    return max(1, min(cores, 32, (available_host_memory() or cores * _WORKER_BYTES) // _WORKER_BYTES))


def _compile(text: KernelText) -> Kernel | str:
    worker = _idle.take(text.language)
    library = [nvrtc.find(text.cuda_version)] if text.language == "c++" else []
    try:
        kernel: Kernel = worker.call(_COMPILERS[text.language], text, *library, seconds=_SECONDS)
    except WorkerError as error:
        require_disk_space(str(error))  # or else a slower tactic would take this one's place
        return str(error)
    finally:
        _idle.give(worker, text.language)
    header = {name: value for name, value in dataclasses.asdict(kernel).items() if name != "cubin"}
    content = json.dumps(header).encode() + b"\n" + zlib.compress(kernel.cubin)
    cache.remember("kernels", cache.key_of(toolchain(), text), content)
    return kernel


class _IdleWorkers:
    """Starting Triton takes longer than most compilations, so workers wait a little for the next one."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._timers: dict[Worker, tuple[str, threading.Timer]] = {}

    def take(self, language: str) -> Worker:
        with self._lock:
            own = (worker for worker, (spoken, _) in reversed(self._timers.items()) if spoken == language)
            if (worker := next(own, None)) is None:
                return Worker(_ENVIRONMENT)
            _, timer = self._timers.pop(worker)
        timer.cancel()
        return worker

    def give(self, worker: Worker, language: str) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._retire, [worker])
        timer.daemon = True
        with self._lock:
            self._timers[worker] = language, timer
        timer.start()

    def _retire(self, worker: Worker) -> None:
        with self._lock:
            if self._timers.pop(worker, None) is not None:
                worker.close()

    def close(self) -> None:
        for worker in list(self._timers):
            self._retire(worker)


_idle = _IdleWorkers()
atexit.register(_idle.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.forget)
