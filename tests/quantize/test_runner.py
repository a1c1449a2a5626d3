"""Calibration and the guard give the same engine on any number of cores, and the same ranges on a GPU."""

import numpy as np
import pytest
import threadpoolctl

import tensorkiln as tk
from tensorkiln.backends.cpu import compile_model
from tensorkiln.quantize import runner
from tensorkiln.quantize.bundle import Bundle
from tests.support.gpu import PLACES, model_of, place
from tests.support.quantization import build, chain, images


@pytest.fixture(params=PLACES)
def slow_cpu(request, monkeypatch):
    """A GPU, beside a CPU so slow that every graph is worth compiling."""
    monkeypatch.setattr(runner, "_WORK_A_SECOND", 1)
    with place(request.param):
        yield


def on_gpu(model, data, **options):
    return tk.build(model, calibration=data, device="cuda", tune=False, check=False, **options)


def test_the_number_of_lanes_changes_nothing(monkeypatch):
    engines, threads = [], threadpoolctl.threadpool_info()
    for lanes in (1, 2, 5):
        sized = lambda self, network, lanes=lanes: runner.Runner(lanes, lanes, network.work)  # noqa: E731
        monkeypatch.setattr(runner.Runner, "sized_for", sized)
        engines.append(build(chain(), images(11), shapes={"x": images(1).shape}))
    assert len({frozenset(engine.data.tensors) for engine in engines}) == 1
    assert engines[0].report["accuracy"] == engines[1].report["accuracy"] == engines[2].report["accuracy"]
    assert threadpoolctl.threadpool_info() == threads


@pytest.mark.heavy
@pytest.mark.parametrize("method", ["auto", pytest.param("percentile", marks=pytest.mark.gpu)])
def test_the_gpu_gives_the_ranges_and_the_verdict_of_the_cpu(slow_cpu, method):
    data = images(5)
    found, wanted = (
        on_gpu(chain(), data, method=method).report,
        build(chain(), data, method=method).report,
    )
    assert (found["calibration"]["devices"], wanted["calibration"]["devices"]) == (["cuda"], ["cpu"])
    assert found["calibration"]["ranges"].keys() == wanted["calibration"]["ranges"].keys()
    for tensor, span in wanted["calibration"]["ranges"].items():
        assert found["calibration"]["ranges"][tensor] == pytest.approx(span, rel=1e-3, abs=1e-5)
    assert found["accuracy"]["snr_db"] == pytest.approx(wanted["accuracy"]["snr_db"], abs=1)


@pytest.mark.heavy
def test_an_overflow_on_the_gpu_names_its_sample(slow_cpu):
    data = images(5)
    data[3] = 3e38
    with pytest.raises(tk.CalibrationError, match=r"sample 3 of .* makes tensor"):
        on_gpu(chain(), data, method="minmax")


def test_little_work_stays_on_the_cpu():
    with place("interpreter"):
        assert on_gpu(chain(), images(5), method="minmax").report["calibration"]["devices"] == ["cpu"]


def test_many_small_outputs_come_back_from_a_few():
    def layers(b, x):
        return [x := b("Tanh", x), *(b("ReduceMax", b("Add", x, float(n)), [n % 3, 3]) for n in range(40))]

    x = images(20)
    bundle = Bundle.of(model := model_of(layers, x))
    wanted, found = compile_model(model)({"x0": x}), bundle.unpack(compile_model(bundle.model)({"x0": x}))
    assert len(bundle.model.graph.outputs) == 3
    for key, array in wanted.items():
        np.testing.assert_array_equal(found[key], array, strict=True)
