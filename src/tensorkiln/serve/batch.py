"""Batch inference on Ray Data. Ray restarts a worker that dies, and runs its unfinished blocks again."""

from __future__ import annotations

import functools
import logging
import pickle
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorkiln.engine.errors import DeviceError, InputError, KilnError, did_you_mean
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.engine import Engine
from tensorkiln.serve.cluster import import_ray
from tensorkiln.serve.merging import holds_paths, run_rows
from tensorkiln.serve.shared_engine import SharedEngine

T = TypeVar("T")

WORKERS_PER_GPU = 4  # decoding images takes one process longer than the GPU takes to run them
_MOST_RESTARTS = 5  # of one worker


def run_jobs(shared: SharedEngine, jobs: Sequence[Callable[[Engine], T]]) -> Generator[T, None, None]:
    """Gives each job's result, and raises its errors and warnings, in the order of a loop in this process."""
    data = import_ray("ray.data")
    dataset = data.from_items([{"job": pickle.dumps(job)} for job in jobs], override_num_blocks=len(jobs))
    context = dataset.context
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    told: set[str] = set()
    for row in _mapped(dataset, _JobRunner, shared, 1).iter_rows():
        result, messages = pickle.loads(row["result"])
        for message in (message for message in messages if message not in told):
            told.add(message)
            warnings.warn(message, KilnWarning, stacklevel=2)
        if isinstance(result, KilnError):
            raise result
        yield result


def predict(shared: SharedEngine, dataset: Any, batch_size: int) -> Any:
    """The dataset, with a column for each output in place of those that the engine reads."""
    return _mapped(dataset, _Predictor, shared, batch_size)


def _mapped(dataset: Any, worker: type, shared: SharedEngine, batch_size: int) -> Any:
    # Work begins with the first worker that is ready, so a busy or shrunken cluster still finishes.
    size = shared.placement.workers
    pool = import_ray("ray.data").ActorPoolStrategy(min_size=1, max_size=size, initial_size=size)
    restarts = import_ray().remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(_Restarts).remote()
    return dataset.map_batches(
        worker,
        fn_constructor_args=(functools.partial(_open, shared, restarts, _MOST_RESTARTS),),
        batch_size=batch_size,
        compute=pool,
        **shared.placement.resources,
    )


class _Restarts:
    """An actor that counts them for each worker, since a worker that dies forgets."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, worker: str) -> int:
        self._counts[worker] += 1
        return self._counts[worker]


def _open(shared: SharedEngine, counter: Any, most: int) -> Engine:
    """Ray Data would restart a worker for ever, on an input that kills it."""
    context = import_ray().get_runtime_context()
    if context.was_current_actor_reconstructed:
        restarts = import_ray().get(counter.add.remote(context.get_actor_id()))
        if restarts > most:
            raise DeviceError(
                f"A Ray worker has died {restarts} times.",
                hint="It may lack memory: use fewer workers. Or run without Ray, to find a fatal input.",
            )
    return shared.open()


class _JobRunner:
    def __init__(self, open_engine: Callable[[], Engine]) -> None:
        self._open = open_engine
        self._engine: Engine | None = None

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, list[bytes]]:
        return {"result": [self._run(pickle.loads(job)) for job in batch["job"]]}

    def _run(self, job: Callable[[Engine], object]) -> bytes:
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                self._engine = self._engine or self._open()
                result = job(self._engine)
            except KilnError as error:
                result = error
        return pickle.dumps((result, [str(one.message) for one in caught if one.category is KilnWarning]))


class _Predictor:
    def __init__(self, open_engine: Callable[[], Engine]) -> None:
        self._engine = open_engine()

    def __call__(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        specs = self._engine.inputs
        if missing := [spec.name for spec in specs if spec.name not in batch]:
            raise InputError(f"The dataset has no column {missing[0]!r}.", did_you_mean(missing[0], batch))
        feeds = {spec.name: batch[spec.name] for spec in specs}
        kept = {name: column for name, column in batch.items() if name not in feeds}
        for spec in specs:
            column = feeds[spec.name]
            if holds_paths(spec, column):
                kept[spec.name] = column  # they say which result is whose
            elif column.dtype.kind == "O" and spec.dtype != "object":
                feeds[spec.name] = np.stack(list(column))
        return kept | run_rows(self._engine, feeds)
