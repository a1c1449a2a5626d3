"""Gathering statistics on other machines: each takes a share of the samples, and the results are merged."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.backends.portable import pack_graph, unpack_graph
from tensorkiln.engine.cpu_plan import OnnxGraph
from tensorkiln.engine.weights import Array, TensorStore
from tensorkiln.options import Pool, Workers
from tensorkiln.quantize.calibrate.observer import Observer, Watch, observing_here
from tensorkiln.quantize.calibrate.statistics import Statistics
from tensorkiln.quantize.data.samples import Group
from tensorkiln.quantize.runner import Runner

_SHARE_BYTES = 64 << 20  # of samples, which wait in memory until a worker has run them


@contextlib.contextmanager
def observing(
    model: ir.Model, watch: Watch, workers: Workers | None, runner: Runner, runs: int
) -> Iterator[Observer | DistributedObserver]:
    if workers is None:
        with observing_here(model, watch, runner, runs) as observer:
            yield observer
        return
    store = TensorStore()
    graph = pack_graph(model, store)
    with workers._pool() as pool:
        yield DistributedObserver(_Task(graph, dict(store), watch), pool)


@dataclass(frozen=True)
class DistributedObserver:
    """Extremes, histograms and peaks equal those of one process. Sums of floats differ by their rounding."""

    task: _Task
    pool: Pool

    def observe(self, groups: Iterable[Group], count: int, moments: bool = True) -> Statistics:
        statistics = Statistics()
        for some in self.pool.map(
            dataclasses.replace(self.task, moments=moments), self._shares(groups, count)
        ):
            statistics.merge(some)
        return statistics

    def _shares(self, groups: Iterable[Group], count: int) -> Iterator[list[Group]]:
        """Whole groups, since each seeds the choice of its own patches."""
        share: list[Group] = []
        size = 0
        for group in groups:
            share.append(group)
            size += sum(array.nbytes for array in group.feeds.values())
            if len(share) * self.pool.size >= count or size >= _SHARE_BYTES:
                yield share
                share, size = [], 0
        if share:
            yield share


@dataclass(frozen=True)
class _Task:
    """What an `Observer` is made from, in a form that pickles."""

    graph: OnnxGraph
    tensors: dict[str, Array]
    watch: Watch
    moments: bool = True

    def __call__(self, groups: list[Group], threads: int) -> Statistics:
        model = unpack_graph(self.graph, self.tensors)
        with observing_here(model, self.watch, Runner(threads), len(groups)) as observer:
            return observer.observe(groups, len(groups), self.moments)
