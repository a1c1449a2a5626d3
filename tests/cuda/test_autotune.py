"""Timing, its cache, and what happens when a candidate or a worker goes wrong."""

import dataclasses
import gc
import subprocess
import sys
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.autotune import selection, tuner
from tensorkiln.backends.cuda.autotune.timing_process import Outcome
from tensorkiln.backends.cuda.codegen.kernel import KernelText
from tensorkiln.backends.cuda.compile import cache, compiler
from tensorkiln.backends.cuda.kernels import families
from tensorkiln.backends.cuda.kernels.gemm import dispatch, triton_gemm
from tensorkiln.backends.cuda.pipeline import steps_of
from tensorkiln.backends.cuda.targets import find_target
from tensorkiln.engine.cuda_plan import Persistence
from tensorkiln.engine.errors import BuildError, DeviceError, OutOfMemoryError
from tensorkiln.engine.progress import KilnWarning, silent
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.worker import Worker, WorkerError
from tests.support.convolutions import Case, int8_layer
from tests.support.gpu import model_of, noise, plan_for, running, tasks
from tests.support.tuning import InProcess, untimed_tuner

LAYER = Case((1, 32, 4, 5), 24, (1, 1))


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))


class Scripted(InProcess):
    """`script(number)` gives the microseconds of each GEMM tactic, or raises its fault.

    The tactics of a step give the same answer, so only the first is interpreted.
    """

    def __init__(self, script):
        self.script, self.trials, self.samples = script, [], None

    def call(self, module, index, operands, trial, seconds):
        if not trial.kernel.name.startswith("gemm"):
            return super().call(module, index, operands, trial, seconds=seconds)
        self.trials.append(trial.kernel)
        microseconds = self.script(len(self.trials) - 1)
        self.samples = self.samples or super().call(module, index, operands, trial, seconds=seconds).samples
        return Outcome(microseconds, self.samples)


def tuned(script, **options):
    """The GEMM kernel that was chosen, and those that were tried."""
    worker = Scripted(script)
    with untimed_tuner(lambda: worker):
        plan = plan_for(int8_layer(LAYER)[0], "int8", tune_on=0, **options)
    (kernel,) = (kernel for kernel in plan.kernels if kernel.name.startswith("gemm"))
    return kernel, worker.trials


def test_the_fastest_is_chosen_and_the_next_build_times_nothing(interpreter):
    kernel, trials = tuned(lambda number: 3.0 if number == 5 else 9.0)
    assert kernel == trials[5]
    assert tuned(lambda number: 1.0) == (kernel, [])


def test_past_the_time_budget_nothing_is_timed(interpreter):
    guess, trials = tuned(lambda number: 1.0, tune_seconds=0)
    assert trials == []
    assert tuned(lambda number: 1.0, tune_seconds=600)[1][0] == guess


def test_a_persistent_kernel_fits_the_card_that_runs_it():
    assert [Persistence(2, 8).blocks(1000, processors) for processors in (132, 114, 3)] == [264, 224, 8]
    assert Persistence(2, 8).blocks(16, 132) == 16


def test_the_one_right_tactic_is_chosen_when_all_the_others_share_a_fault(interpreter):
    """The faulty ones forget that the padding stands for the zero point. They come first, and are faster."""
    model, inputs, expected = int8_layer(Case((1, 32, 4, 5), 24, (3, 3), pads=(1, 1, 1, 1)))
    written = []

    def write(step, tactic, target, original=dispatch.write):
        written.append(str(tactic))
        is_right = written.index(str(tactic)) == 3
        return original(step if is_right else dataclasses.replace(step, start=None), tactic, target)

    with (
        untimed_tuner(),
        mock.patch.object(dispatch, "write", write),
        mock.patch.object(selection, "_TIMED", {True: 4, False: 1}),
    ):
        for _ in range(2):  # the cache must not hide the fault from the next build
            with pytest.warns(KilnWarning) as warned, running(model, "int8", tune_on=0) as call:
                np.testing.assert_array_equal(call(*inputs)[0], expected)
            assert written[3] in [task.launches[0].tactic for task in tasks(call.plan)]
            head, *dropped = str(warned[0].message).splitlines()
            assert "the layer '/Conv'" in head
            assert [line.split(":")[0].strip() for line in dropped] == written[:3]
            assert all("sampled values are wrong" in line for line in dropped)


@pytest.mark.parametrize("error", [DeviceError("illegal address"), WorkerError("its process ended")])
def test_a_candidate_that_faults_is_dropped(interpreter, error):
    def script(number):
        if number < 2:
            raise error
        return float(number)

    with pytest.warns(KilnWarning, match=rf"the layer '/Conv'.*\n  triton .*: {error}"):
        kernel, trials = tuned(script)
    assert kernel == trials[2]


def test_a_layer_on_which_every_candidate_faults_is_named(interpreter):
    def script(number):
        raise DeviceError("illegal address")

    with pytest.warns(KilnWarning), pytest.raises(BuildError, match=r"the layer '/Conv'.*failed on the GPU"):
        tuned(script)


def test_with_no_room_for_a_trial_the_first_guess_serves(interpreter):
    def script(number):
        raise OutOfMemoryError("full")

    kernel, trials = tuned(script)
    assert [kernel] == trials


def test_a_timed_engine_is_right(gpu):
    model, inputs, expected = int8_layer(LAYER)
    worker = Worker if gpu == "gpu" else InProcess
    with (
        mock.patch.object(tuner, "Worker", worker),
        mock.patch.object(selection, "_TIMED", {True: 2, False: 1}),
        mock.patch.object(tuner.timing_process, "_CHAIN", 2),
        running(model, "int8", tune_on=0) as call,
    ):
        np.testing.assert_array_equal(call(*inputs)[0], expected)
        assert call.plan.tuned_on


def test_batches_far_apart_get_their_own_tiles(interpreter):
    model = model_of(lambda b, x: b("Conv", x, noise(128, 64, 1, 1)), (noise(1), ["n", 64, 14, 14]))
    wide = ShapeRange((1, 64, 14, 14), (1, 64, 14, 14), (200, 64, 14, 14))
    launches = tasks(plan_for(model, "fp16", ranges={"x0": wide}))[-1].launches
    assert len({launch.tactic for launch in launches}) > 1
    assert [launch.when == 1 for launch in launches] == [False] * (len(launches) - 1) + [True]


def test_a_tactic_is_written_once_for_all_batch_sizes_and_freed_with_its_step(interpreter):
    model = model_of(lambda b, x: b("Conv", x, noise(16, 16, 1, 1)), (noise(1), ["n", 16, 2, 2]))
    written = []

    def write(step, tactic, target, original=triton_gemm.write):
        candidate = original(step, tactic, target)
        written.append((tactic, weakref.ref(candidate)))
        return candidate

    with (
        mock.patch.object(triton_gemm, "write", write),
        mock.patch.object(triton_gemm, "tactics", wraps=triton_gemm.tactics) as ranked,
    ):
        plan_for(model, "fp16")
    tactics, candidates = zip(*written, strict=True)
    assert len(set(tactics)) == len(tactics) < ranked.call_count
    ranked.reset_mock()
    gc.collect()
    assert not any(candidate() for candidate in candidates)


def test_a_damaged_cache_entry_counts_as_absent(tmp_path):
    cache.remember("timings", "key", b"content")
    assert cache.recall("timings", "key") == b"content"
    (tmp_path / "timings" / "key").write_bytes((tmp_path / "timings" / "key").read_bytes()[:-1])
    assert cache.recall("timings", "key") is None


def test_kernels_are_compiled_once_and_failures_say_why():
    good = KernelText("k", 'extern "C" __global__ void k(int* p) { *p = 1; }', ("int*",), 1, 0, 80, "c++")
    bad = KernelText("k", "nonsense", (), 1, 0, 80, "c++")
    first = compiler.compile_kernels([good, bad], silent)
    assert "error" in first[bad]
    with mock.patch.object(compiler, "_compile", side_effect=AssertionError):
        assert compiler.compile_kernels([good], silent) == {good: first[good]}


def text_of(length, language="triton"):
    return KernelText("k", "x" * length, (), 1, 0, 80, language)


def test_compiling_starts_while_source_is_written_and_then_takes_the_longest(monkeypatch):
    started, written, order = threading.Event(), threading.Event(), []

    def compile_one(text):
        order.append(len(text.text))
        started.set()
        assert written.wait(60)
        return f"failure {len(text.text)}"

    def texts():
        yield text_of(1)
        assert started.wait(60)
        yield from (text_of(2), text_of(4), text_of(3), text_of(4), text_of(1))
        written.set()

    monkeypatch.setattr(compiler, "_compile", compile_one)
    monkeypatch.setattr(compiler, "_worker_count", lambda: 1)
    results = compiler.compile_kernels(texts(), silent)
    assert order == [1, 4, 3, 2]
    assert results == {text: f"failure {len(text.text)}" for text in results}


@pytest.mark.parametrize(("kernels", "workers"), [(7, 1), (8, 2), (17, 3), (40, 4)])
def test_workers_are_started_only_for_enough_kernels(monkeypatch, kernels, workers):
    together, lock, running, counts = threading.Barrier(workers), threading.Lock(), set(), []

    def compile_one(text):
        with lock:
            running.add(text)
            counts.append(len(running))
            is_early = len(counts) <= workers
        if is_early:
            together.wait(60)
        running.remove(text)
        return "failure"

    monkeypatch.setattr(compiler, "_compile", compile_one)
    monkeypatch.setattr(compiler, "_worker_count", lambda: 4)
    assert len(compiler.compile_kernels(map(text_of, range(kernels)), silent)) == kernels
    assert max(counts) == workers


def test_a_compiling_worker_imports_nothing_heavy():
    check = (
        "import sys, tensorkiln.backends.cuda.compile.nvrtc_process;"
        "print(*sys.modules.keys() & {'onnx_ir', 'triton', 'onnxruntime', 'cuda'})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == []


def test_an_interrupted_build_compiles_nothing_more(monkeypatch):
    started, interrupted, compiled = threading.Event(), threading.Event(), []

    def compile_one(text):
        compiled.append(text)
        started.set()
        return interrupted.wait(60)

    def texts():
        yield text_of(1)
        assert started.wait(60)
        yield from map(text_of, (2, 3))
        raise KeyboardInterrupt

    monkeypatch.setattr(compiler, "_compile", compile_one)
    others = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        compiler.compile_kernels(texts(), silent)
    interrupted.set()
    for thread in set(threading.enumerate()) - others:
        thread.join(60)
    assert compiled == [text_of(1)]


def test_a_worker_outlives_a_crash_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "risky.py").write_text("import os, time\ndef answer(code): return eval(code)\n")
    monkeypatch.syspath_prepend(tmp_path)
    worker = Worker()
    try:
        with pytest.raises(WorkerError, match="status -9"):
            worker.call("risky", "os.kill(os.getpid(), 9)", seconds=60)
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            worker.call("risky", "1 / 0", seconds=60)
        with pytest.raises(WorkerError, match=r"more than 0\.2 s"):
            worker.call("risky", "time.sleep(60)", seconds=0.2)
        assert worker.call("risky", "print('noise') or 7", seconds=60) == 7
    finally:
        worker.close()


def test_layers_that_differ_only_in_their_zero_points_are_tuned_once():
    def first_kernel(zero):
        model = int8_layer(Case((1, 32, 9, 9), 32, (3, 3), pads=(1, 1, 1, 1), zero=zero))[0]
        step = steps_of(model, "int8", target := find_target("sm_90"))[-1]
        return next(families.candidates(step, target, {})).kernel

    low, high, none = map(first_kernel, (-7, 21, 0))
    assert low != high and low.outline == high.outline != none.outline
