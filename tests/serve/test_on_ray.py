"""Ray takes long to start, so each of these tests starts it once and checks many things."""

import json
import os
import signal
import socket
import time

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime import cuda, operators
from tensorkiln.serve import batch, ray_server
from tensorkiln.serve.replica import Settings
from tests.support import ray_cluster
from tests.support.samples import batch_of, classifier, command, decibels, model_from, write_images

pytestmark = pytest.mark.heavy


@pytest.fixture
def ray():
    return pytest.importorskip("ray")


def test_a_cluster_of_two_nodes(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(operators, "_REGISTERED", {})
    images = write_images(tmp_path / "images", 48)
    before = ray_cluster.open_to_the_network(os.getpid())  # another test's download may be kept alive
    with ray_cluster.two_nodes() as cluster, tk.RayWorkers(cluster.address) as workers:
        _a_folder_survives_a_killed_worker(ray, tmp_path)
        _workers_that_are_given_a_gpu_look_for_it()
        engine = _calibration_is_that_of_one_process(workers)
        _a_dataset_gets_its_outputs(ray, engine, images)
        monkeypatch.setattr(batch, "_MOST_RESTARTS", 1)
        _an_input_that_kills_every_worker_ends_the_run()
        assert [found for found in ray_cluster.open_to_the_network(os.getpid()) if found not in before] == []
        _ray_serve_answers(engine, images[0])


def _a_folder_survives_a_killed_worker(ray, folder):
    driver, nodes, killed = os.getpid(), folder / "nodes", folder / "killed"
    nodes.mkdir()

    def witness(x):
        """Waits for both nodes to be at work. The first worker to get past its fifth image then dies."""
        if os.getpid() != driver:
            with (nodes / ray.get_runtime_context().get_node_id()).open("a") as tally:
                tally.write(".")
                seen = tally.tell()
            deadline = time.monotonic() + 120
            while len(list(nodes.iterdir())) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            if seen == 5 and not killed.exists():
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return x

    tk.register_operator("Witness", witness)
    text = "(float[n, 3, 16, 16] x) => (float[n, 4, 14, 14] y) { a = mine.Witness(x)  y = Conv(a, w) }"
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    tk.build(model_from(text, w=weights), device="cpu", save_to="witness.kiln")
    np.save("more.npy", batch_of(1))
    line = ["run", "witness.kiln", "images", "more.npy", "--device", "cpu", "--json"]
    alone, spread = command(*line, "-o", "alone.npy"), command(*line, "--ray", "-o", "spread.npy")
    assert (spread.status, spread.out) == (0, alone.out), spread.err
    assert np.array_equal(np.load("spread.npy"), np.load("alone.npy"))
    assert len(json.loads(spread.out)["results"]) == 49
    assert (killed.exists(), len(list(nodes.iterdir()))) == (True, 2)
    operators.registered().clear()


def _workers_that_are_given_a_gpu_look_for_it():
    tk.build(classifier(), device="cpu", save_to="net.kiln")
    finished = command("run", "net.kiln", "more.npy", "--ray", "--workers", "1", "--device", "cuda")
    assert finished.status == (0 if cuda.available() else 1) and "bug" not in finished.err


def _an_input_that_kills_every_worker_ends_the_run():
    tk.register_operator("Witness", lambda x: os.kill(os.getpid(), signal.SIGKILL))
    finished = command("run", "witness.kiln", "more.npy", "--ray", "--workers", "1", "--device", "cpu")
    assert (finished.status, finished.out, "has died 2 times" in finished.err) == (1, "", True)
    operators.registered().clear()


def _ray_serve_answers(engine, image):
    engine.head = "classifier"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = Settings("net", "127.0.0.1", port, "auto", "cpu", 1, 32, 0, 1 << 20, False)
    with ray_server.serving(engine.to_bytes(), settings) as (about, _):
        assert ray_cluster.post_image(about, image)["labels"] == next(engine.predict(image)).labels.tolist()


def _calibration_is_that_of_one_process(workers):
    data, unseen = batch_of(200), batch_of(16, seed=2)
    for method in ("entropy", "auto"):
        settings = {"calibration": data, "method": method, "device": "cpu"}
        alone, spread = (
            tk.build(classifier(), **settings),
            tk.build(classifier(), workers=workers, **settings),
        )
        assert spread.report["calibration"] == alone.report["calibration"]
        assert decibels(spread.run(unseen)["y"], alone.run(unseen)["y"]) > 50
    return spread


def _a_dataset_gets_its_outputs(ray, engine, images):
    dataset = ray.data.from_items([{"x": str(path), "number": i} for i, path in enumerate(images)])
    rows = tk.RayWorkers(count=1).predict(engine, dataset, batch_size=7, device="cpu").take_all()
    rows.sort(key=lambda row: row["number"])
    assert [row["x"] for row in rows] == list(map(str, images))
    np.testing.assert_allclose([row["y"] for row in rows], engine.run(images)["y"], atol=1e-5)
