"""The exported repository in a real Triton Inference Server, where `tritonserver` is on the PATH."""

import contextlib
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.samples import batch_of, classifier, command, model_from

pytestmark = pytest.mark.heavy


@contextlib.contextmanager
def triton_server(program, repository):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [program, f"--model-repository={repository}", "--http-address=127.0.0.1", f"--http-port={port}"]
    line += [f"--backend-directory={Path(program).parents[1] / 'backends'}"]
    line += [f"--allow-{other}=false" for other in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    with subprocess.Popen(line) as process:
        try:
            deadline = time.monotonic() + 300
            while True:
                assert process.poll() is None and time.monotonic() < deadline
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def test_triton_gives_the_engines_answers(tmp_path, monkeypatch):
    if (program := shutil.which("tritonserver")) is None:
        pytest.skip("needs tritonserver")
    triton = pytest.importorskip("tritonclient.http")
    monkeypatch.chdir(tmp_path)
    engine = tk.build(classifier(), calibration=batch_of(16), device="cpu", save_to="net.kiln")
    total = model_from("(int64[n, 2] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }")
    tk.build(total, device="cpu", save_to="total.kiln")
    tk.build(model_from("(bool[n] x) => (bool[n] y) { y = Not(x) }"), save_to="not.kiln")
    for name in ("net", "total", "not"):
        assert command("export", f"{name}.kiln", "--triton-server", "repository").status == 0

    with triton_server(program, tmp_path / "repository") as address:

        def infer(x, model="net"):
            given = triton.InferInput("x", x.shape, triton.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            with triton.InferenceServerClient(address) as client:
                return client.infer(model, [given]).as_numpy("y")

        requests = [batch_of(1 + seed % 3, seed) for seed in range(200)]
        with ThreadPoolExecutor(16) as pool:
            for given, found in zip(requests, pool.map(infer, requests), strict=True):
                np.testing.assert_allclose(found, engine.run(given)["y"], atol=1e-5)
        with triton.InferenceServerClient(address) as client:
            assert client.get_inference_statistics("net")["model_stats"][0]["execution_count"] < len(requests)
        assert infer(np.int64([[1, 2], [3, 4]]), "total").tolist() == [10]
        assert infer(np.array([[True], [False]]), "not").tolist() == [[False], [True]]
        with pytest.raises(triton.InferenceServerException, match=r"400.*holds NaN"):
            infer(batch_of(1) * np.nan)
