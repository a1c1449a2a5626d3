"""One copy of an engine behind the routes: requests wait in a queue, and run in batches."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln.engine.errors import (
    DeviceError,
    InputError,
    OutOfMemoryError,
)
from tensorkiln.runtime.engine import Engine
from tensorkiln.runtime.inputs import example_feeds
from tensorkiln.serve.merging import Arrays, mergeable_rows, run_merged

MOST_QUEUED = 1024  # requests; beyond them the answer is 503
MOST_THREADS = 8  # of one replica on the CPU
_CPU_BATCH_BYTES = 512 << 10  # of inputs. A larger batch outgrows the caches, and is slower than its parts
_GPU_LANES = 3  # batches under way: one uploads, one computes and one downloads
_REQUEST_MS, _BYTES_IN_MS = 0.5, 1 << 20  # what HTTP costs a process

_Request: TypeAlias = tuple[Arrays, asyncio.Future[Arrays]]
_Answer: TypeAlias = tuple[asyncio.Future[Arrays], Arrays | Exception]


@dataclass(frozen=True)
class Settings:
    name: str
    host: str
    port: int
    address: str | None
    device: str
    replicas: int | None
    max_batch: int
    max_delay: float  # seconds
    request_bytes: int
    recompile: bool

    def describe(self, port: int, device: str, replicas: int, batch_rows: int) -> dict[str, Any]:
        host = f"[{self.host}]" if ":" in self.host else self.host
        about = {"url": f"http://{host}:{port}", "model": self.name, "device": device}
        return {**about, "replicas": replicas, "max_batch": batch_rows}


class Replica:
    """`fault` is set once the GPU has failed. A process cannot use CUDA again then, and must be replaced.

    `runs_per_request` is how many runs a GPU makes in the time that this process takes to read a request.
    Above 1, handing batches to threads would cost more than waiting for them, so the event loop runs them.
    """

    def __init__(self, engine: Engine, settings: Settings, threads: int = 1) -> None:
        """On the CPU, `threads` batches run at once: whole runs share cores better than a run's layers do."""
        self._engine, self._settings = engine, settings
        self.batch_rows = mergeable_rows(engine, settings.max_batch)
        self.fault: DeviceError | None = None
        self.runs_per_request, self._usual_bytes = 0.0, 0
        if engine.device != "cpu":
            with contextlib.suppress(InputError):  # random inputs do not suit every model
                engine.warm_up()
                self._usual_bytes = _bytes_of(feeds := example_feeds(engine.inputs))
                run_ms = engine.benchmark(feeds, runs=5)["host_to_host_ms"]["min"]
                self.runs_per_request = (_REQUEST_MS + self._usual_bytes / _BYTES_IN_MS) / run_ms
        self._arrived: dict[asyncio.AbstractEventLoop, list[_Request]] = {}
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._gathering = threading.Lock()
        for _ in range(threads if engine.device == "cpu" else _GPU_LANES):
            threading.Thread(target=self._work, name="tensorkiln-batch", daemon=True).start()

    def application(self) -> Any:
        from tensorkiln.serve.routes import Model

        settings = self._settings
        return Model(
            settings.name, self._engine, self.run, self.batch_rows, settings.request_bytes
        ).application()

    async def run(self, feeds: Arrays) -> Arrays:
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Arrays] = loop.create_future()
        if (
            self.runs_per_request > 1
            and not self._settings.max_delay
            and _bytes_of(feeds) <= self._usual_bytes
        ):
            if loop not in self._arrived:
                loop.call_soon(self._run_arrived, loop)
            self._arrived.setdefault(loop, []).append((feeds, answer))
        else:
            self._waiting.put((feeds, answer))
        return await answer

    def _run_arrived(self, loop: asyncio.AbstractEventLoop) -> None:
        """Those that came in one turn of the loop."""
        _settle(self._answers(self._arrived.pop(loop)))

    def _gather(self) -> list[_Request]:
        """The first request that waits, and those that come within the delay. Cancelled ones are dropped."""
        with self._gathering, contextlib.suppress(queue.Empty):
            batch = [self._waiting.get()]
            deadline = time.monotonic() + self._settings.max_delay
            room = _CPU_BATCH_BYTES if self._engine.device == "cpu" else math.inf
            while len(batch) < self.batch_rows:
                if (room := room - _bytes_of(batch[-1][0])) <= 0:
                    break
                batch.append(self._waiting.get(timeout=max(deadline - time.monotonic(), 0)))
        return [request for request in batch if not request[1].cancelled()]

    def _work(self) -> None:
        while True:
            by_loop = collections.defaultdict(list)
            for answer in self._answers(self._gather()):
                by_loop[answer[0].get_loop()].append(answer)
            for loop, answers in by_loop.items():  # waking a loop costs as much as a small request
                with contextlib.suppress(RuntimeError):  # the loop is closed
                    loop.call_soon_threadsafe(_settle, answers)

    def _answers(self, batch: Sequence[_Request]) -> list[_Answer]:
        results: Sequence[Arrays | Exception]
        try:
            results = run_merged(self._engine, [feeds for feeds, _ in batch], self.batch_rows)
        except Exception as bug:  # the routes report it, and this thread must live on
            results = [bug] * len(batch)
        for result in results:
            if isinstance(result, DeviceError) and not isinstance(result, OutOfMemoryError):
                self.fault = result
        return [(future, result) for (_, future), result in zip(batch, results, strict=True)]


def _bytes_of(feeds: Arrays) -> int:
    return sum(array.nbytes for array in feeds.values())


def _settle(answers: Sequence[_Answer]) -> None:
    for future, result in answers:
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
