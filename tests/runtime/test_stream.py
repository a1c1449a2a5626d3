"""`Engine.stream`, on the CPU and on the stand-in driver, and the overlap beneath it."""

import dataclasses
import threading

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.builder.loading import add_plan
from tensorkiln.runtime.cuda.memory import locate
from tensorkiln.runtime.overlap import overlapped
from tests.support.samples import toy_gpu_engine
from tests.support.toy_plan import expected


@pytest.fixture(params=["cpu", "cuda"])
def engine(request):
    if request.param == "cuda":
        pytest.importorskip("cuda.bindings")
        request.getfixturevalue("driver")
    with tk.Engine(toy_gpu_engine(), request.param, add_plan) as loaded:
        yield loaded


def test_results_are_those_of_run_though_the_buffer_is_reused(engine):
    buffer = np.empty((8, 4), np.float32)

    def batches():
        for number in range(40):
            buffer[...] = number
            yield buffer[: 1 + number % 8]

    wanted = [engine.run(batch)["y"] for batch in batches()]
    for found, y in zip(engine.stream(batches()), wanted, strict=True):
        assert np.array_equal(found["y"], y)


def test_a_large_batch_of_an_iterator_is_copied_once_on_the_host(driver):
    buffer = np.empty((1 << 15, 4), np.float32)

    def batches():
        for number in range(12):
            buffer[...] = number
            yield buffer

    data = toy_gpu_engine()
    unbounded = [dataclasses.replace(spec, range=None) for spec in data.inputs]
    with tk.Engine(dataclasses.replace(data, inputs=tuple(unbounded)), "cuda", add_plan) as engine:
        assert locate(engine.executor.snapshot(buffer).ctypes.data).on_host
        for number, found in enumerate(engine.stream(batches())):
            assert np.array_equal(found["y"], expected(np.full_like(buffer, number)))
        assert driver.calls["cuMemHostAlloc"] <= 4 + 2 * 3  # the batches under way, and the lanes' own


def test_a_bad_batch_raises_in_its_turn_and_leaves_no_thread(engine):
    good, found = np.ones((2, 4), np.float32), []
    with pytest.raises(tk.InputError, match="has shape"):
        for outputs in engine.stream([good, good, good[:, :3], good]):
            found.append(outputs)
    assert len(found) == 2
    assert not [thread for thread in threading.enumerate() if "stream" in thread.name]
    with pytest.raises(tk.InputError, match="iterable"):
        engine.stream({"x": good})


def test_jobs_run_side_by_side_and_are_read_only_a_little_ahead():
    together, taken = threading.Barrier(3, timeout=30), []

    def jobs():
        for number in range(12):
            taken.append(number)
            yield lambda number=number: (together.wait(), number)[1]

    for number, result in enumerate(overlapped(jobs(), 3)):
        assert result == number and len(taken) <= number + 4


def test_an_interrupt_waits_for_the_job_under_way():
    started, ended = threading.Event(), []

    def jobs():
        yield lambda: (started.set(), threading.Event().wait(0.05), ended.append(1))
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(overlapped(jobs(), 1))
    assert ended == [1]
