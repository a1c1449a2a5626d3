"""Serves an engine on this machine: a process for each replica, all accepting on one socket."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import multiprocessing
import multiprocessing.connection
import signal
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from tensorkiln.builder.loading import load
from tensorkiln.engine.cores import usable_cores
from tensorkiln.engine.errors import DeviceError, KilnError, MissingDependencyError, OptionError
from tensorkiln.engine.progress import KilnWarning, warn
from tensorkiln.runtime import cuda
from tensorkiln.runtime.devices import DeviceChoice
from tensorkiln.runtime.engine import Engine
from tensorkiln.serve.replica import MOST_QUEUED, MOST_THREADS, Replica, Settings

_STOP_SECONDS = 10  # for the requests under way
_IDLE_SECONDS = 90  # after which a client's unused connection is closed
_WATCH_SECONDS = 0.2
_MOST_ON_GPU = 4  # replicas, by default. Each has a context, and those take turns
_CORES_OF_REPLICA = 4  # on a GPU, which leaves some for the network and the clients
_CONTEXT_BYTES = 768 << 20


class _Started(NamedTuple):
    batch_rows: int  # that requests may pool
    wanted: int  # replicas on its device


@contextlib.contextmanager
def serving(content: bytes, settings: Settings) -> Iterator[tuple[dict[str, Any], Callable[[], NoReturn]]]:
    """Once the server answers, yields its description, and a function that watches over it for ever."""
    for package in ("starlette", "uvicorn"):
        if not importlib.util.find_spec(package):
            hint = "Install it with `pip install 'tensorkiln[serve]'`."
            raise MissingDependencyError(f"Serving needs {package}.", hint)
    devices, threads = place(settings.device, settings.replicas)
    workers: list[_Worker] = []

    def watch() -> NoReturn:
        while True:
            ended = multiprocessing.connection.wait([worker.process.sentinel for worker in workers])
            for index in [index for index, each in enumerate(workers) if each.process.sentinel in ended]:
                workers[index].stop()
                warn(f"Replica {index} (process {workers[index].process.pid}) ended, and is started again.")
                workers[index] = _Worker(listener, content, settings, devices[index], threads)
                workers[index].ready()

    with _listen(settings.host, settings.port) as listener:
        try:
            workers.extend(_Worker(listener, content, settings, device, threads) for device in devices)
            started = [worker.ready() for worker in workers]
            most = 1 if settings.replicas else max(threads // _CORES_OF_REPLICA, 1)
            devices += [
                device
                for device, one in zip(devices, started, strict=True)
                for _ in range(1, min(one.wanted, most))
            ]
            workers.extend(
                _Worker(listener, content, settings, each, threads) for each in devices[len(started) :]
            )
            started += [worker.ready() for worker in workers[len(started) :]]
            rows = min(one.batch_rows for one in started)
            yield (
                settings.describe(
                    listener.getsockname()[1], devices[0].partition(":")[0], len(devices), rows
                ),
                watch,
            )
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.stop()


def place(device: str, replicas: int | None) -> tuple[list[str], int]:
    """Each replica's device, and its threads on the CPU."""
    choice = DeviceChoice.parse(device)
    cores = usable_cores()
    if not choice.wants_gpu():
        kinds = ["simulator" if choice.kind == "simulator" else "cpu"] * max(cores // MOST_THREADS, 1)
    elif ":" in device:
        kinds = [f"cuda:{choice.index}"]
    else:
        kinds = [f"cuda:{index}" for index in range(max(cuda.device_count(), 1))]
    count = replicas or len(kinds)
    return [kinds[index % len(kinds)] for index in range(count)], max(cores // count, 1)


def replicas_to_fill(engine: Engine, runs_per_request: float) -> int:
    """How many its GPU wants. A process reads requests more slowly than a small network answers them."""
    if not isinstance(executor := engine.executor, cuda.CudaExecutor):
        return 1
    if executor.device.attribute("COMPUTE_MODE"):
        return 1  # it admits one process
    held = _CONTEXT_BYTES + executor.plan.memory["weights"] + executor.arena_bytes
    room = 1 + executor.device.free_memory() // (4 * held)  # most of the card is left to others
    return max(min(math.ceil(runs_per_request), room, _MOST_ON_GPU), 1)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=MOST_QUEUED)
    except (OSError, TypeError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {reason}.", "Choose another --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a reply's body waits for an ACK
    return listener


class _Worker:
    """A replica's process. It is spawned, since a forked process cannot use CUDA."""

    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *arguments))
        with theirs:
            self.process.start()

    def ready(self) -> _Started:
        """Waits until the engine is loaded."""
        try:
            outcome, messages = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise DeviceError(
                "A replica died as it started.", "It may lack memory: use fewer --replicas."
            ) from error
        for message in messages:
            warn(message)
        if isinstance(outcome, KilnError):
            raise outcome
        return _Started(*outcome)

    def stop(self) -> None:
        self._pipe.close()
        self.process.join(_STOP_SECONDS + 2)
        self.process.kill()
        self.process.join()


def _serve(
    pipe: Any, listener: socket.socket, content: bytes, settings: Settings, device: str, threads: int
) -> None:
    """Ends on SIGTERM, on a fault of the GPU, or when the other end of `pipe` is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops this process
    import uvicorn

    try:
        with warnings.catch_warnings(record=True, action="always", category=KilnWarning) as caught:
            engine = load(content, device, threads=threads, recompile=settings.recompile)
            replica = Replica(engine, settings, threads)
            started = _Started(replica.batch_rows, replicas_to_fill(engine, replica.runs_per_request))
    except KilnError as error:
        pipe.send((error, []))
        return
    config = uvicorn.Config(
        replica.application(),
        log_level="error",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        limit_concurrency=MOST_QUEUED,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    server = uvicorn.Server(config)

    def watch() -> None:
        with contextlib.suppress(OSError):
            pipe.send((started, [str(one.message) for one in caught if one.category is KilnWarning]))
            while not (replica.fault or pipe.poll(_WATCH_SECONDS)):
                pass
        server.should_exit = True

    threading.Thread(target=watch, daemon=True).start()
    server.run([listener])
