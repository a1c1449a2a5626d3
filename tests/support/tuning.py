"""Autotuning without a child process, and a hook that checks every step of a plan against the reference."""

import contextlib
import itertools
from unittest import mock

from tensorkiln.backends.cuda import pipeline
from tensorkiln.backends.cuda.autotune import graph_search, selection, timing_process, tuner
from tensorkiln.backends.cuda.autotune.workload import workload_for
from tensorkiln.backends.cuda.compile import compiler
from tensorkiln.backends.cuda.kernels.families import candidates
from tensorkiln.engine.progress import silent


class InProcess:
    """Stands in for the timing worker, whose process would not have the interpreter."""

    def call(self, module, *args, seconds):
        if module == graph_search.__name__:
            return self.search(*args)
        return timing_process.answer(*args)

    def search(self, index, schedule, seconds):
        """The interpreter's times say nothing, so each group keeps its first tactic."""
        return []

    def close(self):
        timing_process.release()


@contextlib.contextmanager
def untimed_tuner(worker=InProcess):
    """Each tactic runs once, for its check. The first one of a step then counts as the fastest."""
    clock = itertools.count(1.0)
    with (
        mock.patch.object(tuner, "Worker", worker),
        mock.patch.object(timing_process, "_time", lambda *_, **__: next(clock)),
    ):
        yield


@contextlib.contextmanager
def checking_every_step(offered=candidates):
    """Checks the first candidate `offered` for each step. Yields a list of (step, workload or None)."""
    checked = []

    def select(steps, arenas, batches, target, autotuner, progress):
        with untimed_tuner(), contextlib.closing(tuner.Autotuner(0)) as checker:
            for step in steps:
                checked.append((step, workload := workload_for(step, {})))
                for candidate in itertools.islice(offered(step, target, {}), int(workload is not None)):
                    kernel = compiler.compile_kernels([candidate.kernel], silent)[candidate.kernel]
                    trial = checker.trial_on(workload, candidate, kernel)
                    outcome = timing_process.answer(0, list(workload.operands.values()), trial)
                    mismatch = workload.mismatch(outcome.samples)
                    assert mismatch is None, f"{step.layers}, {candidate.tactic}: {mismatch}"
        return selection.select(steps, arenas, batches, target, autotuner, progress)

    with mock.patch.object(pipeline, "select", select):
        yield checked
