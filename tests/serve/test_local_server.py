"""`tensorkiln serve` on this machine, and the batching of a replica."""

import asyncio
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime import operators
from tensorkiln.serve import local_server
from tensorkiln.serve.replica import Replica, Settings
from tests.support import ray_cluster
from tests.support.interpreter import interpreted_gpu
from tests.support.samples import batch_of, classifier, command, model_from
from tests.support.scenes import detector, save, scene


@pytest.mark.parametrize("is_quick", [False, True])
def test_requests_share_runs_and_a_bad_one_fails_alone(monkeypatch, is_quick):
    monkeypatch.setattr(operators, "_REGISTERED", {})
    rows, threads = [], set()
    tk.register_operator("Count", lambda x: (rows.append(len(x)), threads.add(threading.get_ident()), x)[2])
    engine = tk.build(
        model_from("(float[n, 2] x) => (float[n, 2] y) { y = mine.Count(x) }"), device="cpu", check=False
    )
    replica = Replica(engine, Settings("m", "", 0, None, "cpu", 1, 4, 0 if is_quick else 30, 0, False))
    if is_quick:  # as on a GPU
        replica.runs_per_request, replica._usual_bytes = 2, 12
    requests = [np.full((1, 3 if number == 7 else 2), number, np.float32) for number in range(8)]

    async def send():
        return await asyncio.gather(*(replica.run({"x": x}) for x in requests), return_exceptions=True)

    rows.clear()
    threads.clear()
    *answers, refusal = asyncio.run(send())
    assert [answer["y"][0, 0] for answer in answers] == list(range(7)) and rows == [4, 3]
    assert isinstance(refusal, tk.InputError) and replica.fault is None
    assert (threads == {threading.get_ident()}) == is_quick


@pytest.mark.parametrize(
    ("runs_per_request", "memory", "wanted"),
    [(0, 80, 1), (0.5, 80, 1), (2.5, 80, 3), (9, 80, 4), (9, 4, 2), (9, 2, 1)],
)
def test_a_gpu_gets_the_replicas_that_fill_it_and_fit(runs_per_request, memory, wanted):
    model = model_from("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }")
    with (
        interpreted_gpu(memory=memory << 30),
        tk.build(model, device="cuda", tune=False, check=False) as engine,
    ):
        assert local_server.replicas_to_fill(engine, runs_per_request) == wanted


def test_replicas_are_spread_over_the_gpus():
    with mock.patch.object(local_server.cuda, "device_count", return_value=2):
        assert local_server.place("cuda", None)[0] == ["cuda:0", "cuda:1"]
        assert local_server.place("cuda", 3)[0] == ["cuda:0", "cuda:1", "cuda:0"]
        assert local_server.place("cuda:0", 2)[0] == ["cuda:0"] * 2


@pytest.mark.heavy
def test_a_replica_that_cannot_load_says_why(tmp_path):
    detector().save(tmp_path / "e.kiln")
    finished = command("serve", tmp_path / "e.kiln", "--port", "0", "--device", "cuda:99")
    assert finished.status == 1 and "bug" not in finished.err and "died" not in finished.err


@pytest.mark.heavy
def test_a_replica_that_dies_is_replaced(tmp_path):
    pytest.importorskip("psutil")
    detector().save(tmp_path / "e.kiln")
    image = save(tmp_path / "a.png", scene())
    with ray_cluster.server(tmp_path / "e.kiln", "--device", "cpu", "--replicas", "2") as (process, about):
        assert ray_cluster.post_image(about, image)["boxes"] == [[16, 8, 48, 16]]
        replicas = [
            each for each in ray_cluster.descendants(process.pid) if "spawn_main" in str(each.cmdline())
        ]
        assert len(replicas) == 2
        for replica in replicas:
            os.kill(replica.pid, signal.SIGKILL)
        sys.modules["psutil"].wait_procs(replicas, timeout=30)
        assert ray_cluster.post_image(about, image)["class_names"] == ["red"]


@pytest.mark.heavy
def test_tritonclient_against_the_server(tmp_path):
    pytest.importorskip("psutil")
    triton = pytest.importorskip("tritonclient.http")
    engine = tk.build(classifier(), calibration=batch_of(32), device="cpu", save_to=tmp_path / "net.kiln")
    options = "--device", "cpu", "--max-request-size", "1MiB", "--max-delay", "5"
    with ray_cluster.server(tmp_path / "net.kiln", *options) as (process, about):
        address = about["url"].removeprefix("http://")
        assert (address.split(":")[0], about["model"], about["max_batch"]) == ("127.0.0.1", "net", 32)

        def infer(x, binary=True, model="net", **settings):
            given = triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)
            settings.setdefault("outputs", [triton.InferRequestedOutput("y", binary)])
            with triton.InferenceServerClient(address) as client:
                return client.infer(model, [given], **settings).as_numpy("y")

        with triton.InferenceServerClient(address) as client:
            assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("net", "1")
            assert not client.is_model_ready("other")
            assert client.get_server_metadata()["version"] == tk.__version__
            assert client.get_model_metadata("net")["inputs"][0]["shape"] == [-1, 3, 16, 16]
            assert client.get_model_config("net")["max_batch_size"] == 32

        x = batch_of(3)
        expected = engine.run(x)["y"]
        for settings in ({}, {"binary": False}, {"outputs": None}, {"request_compression_algorithm": "gzip"}):
            assert np.array_equal(infer(x, **settings), expected)
        best = infer(x, outputs=[triton.InferRequestedOutput("y", class_count=2)])
        assert [int(row[0].split(b":")[1]) for row in best] == expected.argmax(axis=1).tolist()

        requests = [batch_of(1 + seed % 3, seed) for seed in range(48)]
        with ThreadPoolExecutor(16) as pool:
            for given, found in zip(requests, pool.map(infer, requests), strict=True):
                np.testing.assert_allclose(found, engine.run(given)["y"], atol=1e-5)

        for given, model, status, cause in [
            (x[:, :2], "net", "400", "has shape (3, 2, 16, 16)"),
            (batch_of(345), "net", "413", "larger than 1.0 MiB"),
            (x, "other", "404", "/v2/models/net"),
        ]:
            with pytest.raises(triton.InferenceServerException) as refusal:
                infer(given, model=model)
            assert (refusal.value.status(), cause in refusal.value.message()) == (status, True)
        assert ray_cluster.open_to_the_network(process.pid) == []
        started = ray_cluster.descendants(process.pid)
    assert sys.modules["psutil"].wait_procs(started, timeout=30)[1] == []
