"""Times the tactics of a step on the GPU, and drops any that faults or disagrees with the reference."""

from __future__ import annotations

import functools
import importlib.resources
import json
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tensorkiln.backends.cuda.autotune import graph_search, timing_process
from tensorkiln.backends.cuda.autotune.graph_search import Schedule
from tensorkiln.backends.cuda.autotune.timing_process import Trial
from tensorkiln.backends.cuda.autotune.workload import Workload, workload_for
from tensorkiln.backends.cuda.codegen.kernel import Candidate, Tiles
from tensorkiln.backends.cuda.compile import cache
from tensorkiln.backends.cuda.compile.compiler import toolchain
from tensorkiln.backends.cuda.ir.index import Expr
from tensorkiln.backends.cuda.ir.steps import Step
from tensorkiln.backends.cuda.ir.storage import Stored
from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.engine.errors import DeviceError, OutOfMemoryError
from tensorkiln.engine.progress import KilnWarning, warn
from tensorkiln.engine.worker import Worker, WorkerError
from tensorkiln.runtime.cuda import find_device
from tensorkiln.runtime.cuda.tensor_map import MapShape

_SECONDS = 60
_SEARCH_SECONDS, _ALL_SEARCH_SECONDS = 2.0, 10.0  # for one set of sizes, and for all
# A persistent kernel takes this many microseconds longer after another kernel than in a chain of its own.
_LATE_START = 0.3


class Autotuner:
    """After `seconds`, no further step should be tuned."""

    def __init__(self, index: int, seconds: float | None = None) -> None:
        self.deadline = None if seconds is None else time.monotonic() + seconds
        device = find_device(index)
        self.gpu_name, self.processors = device.name, device.multiprocessors
        self._index, self._search_seconds = index, _ALL_SEARCH_SECONDS
        self._worker = Worker()
        self._prepared: dict[str, Workload | None] = {}

    def close(self) -> None:
        self._worker.close()

    def key(self, first: Candidate, dims: Mapping[str, int]) -> str:
        sizes = [[size.evaluate(dims) for size in stored.room] for stored in tensors_of(first)]
        return cache.key_of(self.gpu_name, toolchain(), _generator(), first.kernel.outline, sizes)

    def recall(self, key: str) -> dict[str, float] | None:
        """The microseconds of each tactic that passed."""
        content = cache.recall("timings", key)
        return None if content is None else dict(json.loads(content))

    def prepare(self, key: str, step: Step, dims: Mapping[str, int]) -> None:
        """Does ahead of `measure` what needs no kernel, so that it can overlap with compiling them."""
        self._prepared[key] = workload_for(step, dims)

    def measure(
        self, key: str, step: Step, compiled: Sequence[tuple[Candidate, Kernel]], dims: Mapping[str, int]
    ) -> dict[str, float] | None:
        """The microseconds of each tactic that gives the reference's answer. The others get a warning.

        None, so that the step stays untuned, if the reference cannot evaluate it or the GPU has no room.
        """
        workload = self._prepared.pop(key) if key in self._prepared else workload_for(step, dims)
        if workload is None or (tried := self.try_tactics(workload, compiled)) is None:
            return None
        times, failures = tried
        if failures:  # nothing is cached, so that the next build says so too
            lines = "".join(f"\n  {tactic}: {reason}" for tactic, reason in failures.items())
            message = f"Autotuning dropped these tactics for {step.label}. Please report this.{lines}"
            warnings.warn(message, KilnWarning, stacklevel=2)
        else:
            cache.remember("timings", key, json.dumps(times).encode())
        return times

    def try_tactics(
        self, workload: Workload, compiled: Sequence[tuple[Candidate, Kernel]]
    ) -> tuple[dict[str, float], dict[str, str]] | None:
        """The microseconds of those that pass, and what is wrong with the others. It uses no cache."""
        times, failures, loaded = {}, {}, False
        for candidate, kernel in compiled:
            operands = None if loaded else list(workload.operands.values())
            trial = self.trial_on(workload, candidate, kernel)
            try:
                outcome = self._worker.call(
                    timing_process.__name__, self._index, operands, trial, seconds=_SECONDS
                )
            except OutOfMemoryError:
                self._worker.close()
                return None
            except (DeviceError, WorkerError) as error:
                self._worker.close()
                failures[candidate.tactic], loaded = str(error), False
                continue
            # A kernel that gives a wrong answer may have written over its inputs too.
            loaded = (mismatch := workload.mismatch(outcome.samples)) is None
            if mismatch is None:
                late = _LATE_START * (candidate.persistence is not None)
                times[candidate.tactic] = round(outcome.microseconds + late, 2)
            else:
                failures[candidate.tactic] = mismatch
        return times, failures

    def search(self, identity: object, schedule: Callable[[], Schedule]) -> list[int]:
        """The finalist of each group that makes a whole graph fastest. Empty if that cannot be timed."""
        key = cache.key_of(identity)
        if (content := cache.recall("timings", key)) is not None:
            return list(json.loads(content))
        start = time.monotonic()
        seconds = min(_SEARCH_SECONDS, self._search_seconds, (self.deadline or math.inf) - start)
        if seconds <= 0:
            return []
        try:
            choice: list[int] = self._worker.call(
                graph_search.__name__, self._index, schedule(), seconds, seconds=_SECONDS
            )
        except (OutOfMemoryError, DeviceError, WorkerError) as error:
            self._worker.close()
            if not isinstance(error, OutOfMemoryError):
                warn(f"Each layer keeps the tactic that was fastest alone, since their graph failed: {error}")
            return []
        self._search_seconds -= time.monotonic() - start
        cache.remember("timings", key, json.dumps(choice).encode())
        return choice

    def trial_on(self, workload: Workload, candidate: Candidate, kernel: Kernel) -> Trial:
        return self.trial(candidate, kernel, workload.dims, list(workload.operands).index)

    def trial(
        self,
        candidate: Candidate,
        kernel: Kernel,
        dims: Mapping[str, int],
        buffer_of: Callable[[Stored], int],
    ) -> Trial:
        given = map(_unmapped, candidate.arguments)
        args = [buffer_of(a) if isinstance(a, Stored) else (a.evaluate(dims),) for a in given]
        maps = {
            at: MapShape(
                tuple(s.evaluate(dims) for s in a.sizes), tuple(s.evaluate(dims) for s in a.strides), a.box
            )
            for at, a in enumerate(candidate.arguments)
            if isinstance(a, Tiles)
        }
        blocks = candidate.blocks.evaluate(dims)
        if candidate.persistence is not None:
            blocks = candidate.persistence.blocks(blocks, self.processors)
        return Trial(kernel, blocks, (*args, *[(0,)] * candidate.kernel.nulls), maps)


def tensors_of(candidate: Candidate) -> list[Stored]:
    """Those that it reads or writes, in the order of its arguments."""
    return [each for each in map(_unmapped, candidate.arguments) if isinstance(each, Stored)]


def _unmapped(argument: Stored | Tiles | Expr) -> Stored | Expr:
    return argument.stored if isinstance(argument, Tiles) else argument


@functools.cache
def _generator() -> str:
    """Changes whenever other tactics may be on offer, or may pass their check."""
    folder = Path(str(importlib.resources.files("tensorkiln.backends.cuda")))
    parts = ("autotune", "codegen", "kernels")
    return cache.key_of(
        [path.read_bytes() for part in parts for path in sorted((folder / part).rglob("*.py"))]
    )
