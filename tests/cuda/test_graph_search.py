"""The last round of autotuning, in which tactics compete within the whole graph."""

from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.autotune import finalists, graph_search, selection, timing_process
from tensorkiln.backends.cuda.autotune.graph_search import descend
from tensorkiln.engine.errors import DeviceError
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.schema import ShapeRange
from tests.support.gpu import assert_same, model_of, noise, on_onnx_runtime, plan_for, running, tasks
from tests.support.tuning import InProcess, untimed_tuner

X = noise(5, 32)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))


def four_layers(b, x):
    random = np.random.default_rng(0)
    for _ in range(4):
        x = b("Relu", b("MatMul", x, random.standard_normal((32, 32), np.float32) / 4))
        x = b("LayerNormalization", x, noise(32))
    return x


class Searching(InProcess):
    def __init__(self, search):
        self.search = search


def tactics_with(search):
    """Every step has two tactics, of which the first is a little faster by itself."""
    times = iter(np.arange(10, 11, 0.01))
    with (
        untimed_tuner(lambda: Searching(search)),
        mock.patch.object(timing_process, "_time", lambda *_, **__: next(times)),
        mock.patch.object(selection, "_TIMED", {True: 2, False: 2}),
    ):
        plan = plan_for(model_of(four_layers, X), "fp16", tune_on=0)
    return [task.launches[0].tactic for task in tasks(plan)]


def test_descent_finds_a_change_that_pays_only_after_another():
    times = {(0, 0): 10, (1, 0): 11, (0, 1): 9, (0, 2): 12, (1, 1): 8, (1, 2): 12}
    assert descend([2, 3], lambda choice: times[tuple(choice)], lambda: False) == [1, 1]
    assert descend([2, 3], lambda choice: times[tuple(choice)], lambda: True) == [0, 0]


@pytest.mark.parametrize("times", [[100, 90, 90, 90], [100, 90, 100, 101], [100, 99.9]])
def test_drift_luck_and_tiny_gains_change_nothing(times):
    clock = iter(times)
    assert descend([2], lambda _: next(clock), lambda: False) == [0]


def test_only_short_steps_have_finalists():
    assert finalists.finalists_of({"slow": 9.0, "near": 4.0, "best": 3.0}) == ["best", "near"]
    assert finalists.finalists_of({"near": 301.0, "best": 300.0}) == ["best"]


def test_alike_layers_share_a_choice_and_keep_their_own_tensors(interpreter, tmp_path, monkeypatch):
    schedules = []

    def last_of_each(index, schedule, seconds):
        schedules.append(schedule)
        counts = {slot.group: len(slot.trials) for slot in schedule.slots}
        return [counts[group] - 1 for group in sorted(counts)]

    chosen = tactics_with(last_of_each)
    assert tactics_with(None) == chosen  # from the cache
    ((slots, offsets),) = ((each.slots, each.offsets) for each in schedules)
    assert [slot.after for slot in slots] == [(), *((n,) for n in range(len(slots) - 1))]
    heaviest = [slot for slot in slots if slot.group == 0]
    places = {tuple(slot.trials[0].arguments(offsets)) for slot in heaviest}
    assert len(places) == len(heaviest) > 1

    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "other"))
    alone = tactics_with(lambda *_: [])
    assert [new != old for new, old in zip(chosen, alone, strict=True)] == [len(s.trials) > 1 for s in slots]


def test_each_tuned_batch_has_a_round_of_its_own(interpreter):
    arenas = []
    model = model_of(four_layers, (X, ["n", 32]))
    with (
        untimed_tuner(lambda: Searching(lambda _, schedule, __: arenas.append(schedule.nbytes) or [])),
        mock.patch.object(finalists, "_NEAR", 100),
        mock.patch.object(finalists, "_SHORT", 100),
        mock.patch.object(selection, "_TIMED", {True: 2, False: 1}),
    ):
        plan_for(model, "fp16", tune_on=0, ranges={"x0": ShapeRange((1, 32), (8, 32), (64, 32))})
    usual, least, most = arenas
    assert least < usual < most


def test_a_step_on_one_token_is_left_out_where_its_tensors_are_shorter_than_usual(interpreter):
    """It is tuned for the usual length alone, with that length's strides."""
    steps = []

    def function(b, x):
        return [y := four_layers(b, x), b("MatMul", b("Gather", y, 0, axis=1), noise(32, 16))]

    ranges = {"x0": ShapeRange((2, 2, 32), (2, 8, 32), (2, 8, 32))}
    with (
        untimed_tuner(lambda: Searching(lambda _, schedule, __: steps.append(len(schedule.slots)) or [])),
        mock.patch.object(finalists, "_NEAR", 100),
        mock.patch.object(finalists, "_SHORT", 100),
        mock.patch.object(finalists, "_FEWEST_STEPS", 1),
        mock.patch.object(selection, "_TIMED", {True: 2, False: 1}),
    ):
        plan = plan_for(model_of(function, (X, [2, "t", 32])), "fp16", tune_on=0, ranges=ranges)
    assert steps[0] == len(tasks(plan)) > steps[1]


def test_a_graph_that_faults_draws_a_warning_and_changes_nothing(interpreter):
    def fault(*_):
        raise DeviceError("illegal address")

    with pytest.warns(KilnWarning, match="fastest alone.*illegal address"):
        found = tactics_with(fault)
    assert found == tactics_with(lambda *_: [])


def test_the_search_runs_every_finalist_and_leaves_a_right_engine(gpu):
    model, choices = model_of(four_layers, X), []

    def search(index, schedule, seconds):
        choices.append(graph_search.answer(index, schedule, 60))
        return choices[-1]

    with (
        untimed_tuner(lambda: Searching(search)),
        mock.patch.object(finalists, "_NEAR", 100),
        mock.patch.object(graph_search, "_REPLAYS", 1),
        mock.patch.object(selection, "_TIMED", {True: 2, False: 1}),
        running(model, "fp16", tune_on=0) as call,
    ):
        assert_same(call(X), on_onnx_runtime(model, X), 2e-2)
    assert len(choices) == 1 and set(choices[0]) <= {0, 1}
