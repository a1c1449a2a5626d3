"""`tune`, and what `doctor` says of a GPU. The jobs run in this process, which has the stand-in driver."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("triton")

import tensorkiln as tk
from tensorkiln.backends import cuda as backend
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.self_test import cases, checks
from tensorkiln.builder import plans
from tensorkiln.cli import doctor, tune
from tensorkiln.engine.file import read_engine
from tensorkiln.runtime import cuda
from tests.support.fake_driver import FakeDriver
from tests.support.interpreter import interpreted_gpu
from tests.support.samples import command, model_from
from tests.support.tuning import untimed_tuner

X = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)


@pytest.fixture(autouse=True)
def _in_this_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in (tune, doctor):
        monkeypatch.setattr(module, "supervised", lambda job, progress, seconds: job(progress=progress))


def built(sign=1, **options):
    model = model_from("(float[2, 32] x) => (float[2, 16] y) { y = MatMul(x, w) }", w=sign * X.T)
    with tk.build(model, device="cpu", **options) as engine:
        engine.metadata["owner"] = "me"
        engine.save("model.kiln")
    return engine.data


def test_tune_times_this_cards_plan_and_keeps_the_rest():
    with interpreted_gpu(target="sm_86", version=12020), untimed_tuner():
        before = built(calibration=X, method="minmax", max_drop=1e9, targets=["sm_86", "sm_89"])
        content, finished = Path("model.kiln").read_bytes(), command("tune", "model.kiln")
        assert finished.status == 0 and "sm_86 (tuned on Stand-in GPU), sm_89, cpu" in finished.out
        with tk.load("model.tuned.kiln", "cuda") as on_gpu, tk.load("model.kiln", "cpu") as on_cpu:
            np.testing.assert_allclose(on_gpu.run(X[:2])["y"], on_cpu.run(X[:2])["y"], rtol=1e-3, atol=1e-3)
    after = read_engine("model.tuned.kiln")
    assert Path("model.kiln").read_bytes() == content
    assert (after.graph, after.cuda[1], after.metadata) == (before.graph, before.cuda[1], {"owner": "me"})
    assert after.report["calibration"] == before.report["calibration"] and after.precision == "int8"
    assert after.report["check"]["plans"] == {"cpu": "run", "sm_86": "run", "sm_89": "compiled only"}


def test_tune_says_that_its_plan_ran_though_the_build_checked_nothing():
    with interpreted_gpu(target="sm_86"), untimed_tuner():
        built(check=False)
        assert "sm_86 run" in command("tune", "model.kiln", "--tune-seconds", "0.001").out
    assert read_engine("model.tuned.kiln").report["check"]["status"] == "skipped"


def test_tune_writes_no_plan_that_disagrees_with_the_graph(monkeypatch):
    with interpreted_gpu(), untimed_tuner():
        other, right = built(sign=-1), plans.unpack_graph
        built()
        monkeypatch.setattr(plans, "unpack_graph", lambda *_: right(other.graph, other.tensors))
        finished = command("tune", "model.kiln", "--tune-seconds", "0.001")
    assert finished.status == 1 and "Output 'y' on cuda:0 differs from the graph's" in finished.err
    assert not Path("model.tuned.kiln").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model.kiln -o ./model.kiln", "would overwrite one of the inputs"),
        ("model.kiln -o absent/model.kiln", "Cannot write"),
        ("absent.kiln", "Cannot read absent.kiln"),
        ("model.kiln --device cpu", "Only a GPU"),
        ("model.kiln --device cuda:1", "no GPU with index 1"),
        ("model.kiln --tune-seconds -1", "tune_seconds"),
    ],
)
def test_tune_refuses(line, message):
    built()
    with FakeDriver():
        finished = command("tune", *line.split())
    assert finished.status == 1 and message in finished.err


@pytest.mark.parametrize(
    ("card", "driver", "remedy"),
    [
        ("sm_86", 13000, None),
        ("sm_86", 12020, "are slower. Install tensorkiln with its `cuda12` extra"),
        ("sm_75", 13000, None),
        ("sm_75", 12020, "use no tensor cores. Install tensorkiln with its `cuda12` extra"),
        ("sm_70", 13000, "Keep the driver at release 580 or earlier"),
        ("sm_52", 12020, "Maxwell"),
        ("sm_140", 14000, "from PTX"),
    ],
)
def test_doctors_remedy_suits_the_card_and_its_driver(monkeypatch, card, driver, remedy):
    monkeypatch.setattr(nvrtc, "installed", lambda: [nvrtc.Nvrtc((13, 0), Path("unused"))])
    with FakeDriver(target=card, version=driver):
        remedies = list(doctor._remedies(cuda.find_device(0)))
    assert [remedy in each for each in remedies] == [True] * bool(remedy)


def test_doctor_says_why_a_gpu_is_unused_and_fails_a_self_test_that_cannot_run():
    with FakeDriver(version=11040):
        finished = command("doctor", "--self-test")
    assert "present, and NOT USED. The NVIDIA driver implements CUDA 11.4, and 12.0" in finished.out
    assert (finished.status, "release 525" in finished.out, "NOT TESTED" in finished.out) == (1, True, True)


def test_the_self_test_reports_each_kernel(monkeypatch):
    few = [case for case in cases.CASES if case.name == "atomic scatter"]
    monkeypatch.setattr(checks.check_kernels, "__defaults__", (few,))
    monkeypatch.setattr(doctor, "_self_test", lambda device, progress: "left out")
    with interpreted_gpu(), untimed_tuner():
        found = json.loads(command("doctor", "--self-test", "--json").out)
        assert found["ok"] and found["kernels"]["cuda:0"]["results"][-1]["kernel"] == "whole plan"
        assert found["kernels"]["cuda:0"]["results"][0]["case"] == "predict"
        assert "cuda:0  atomic scatter  fp32  whole plan" in command("doctor", "--self-test").out
        monkeypatch.setattr(backend, "compiler_installed", lambda: False)
        finished = command("doctor", "--self-test")
    assert finished.status == 1 and "FAILED: Compiling for a GPU needs Triton" in finished.out
