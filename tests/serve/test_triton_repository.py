"""The exported model, run against a stand-in for the module that Triton's Python backend provides."""

import json
import runpy
import sys
import types

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.samples import batch_of, classifier, command, model_from


class TritonError:
    INVALID_ARG, INTERNAL = "invalid", "internal"

    def __init__(self, message, code):
        self.message, self.code = message, code


class Given(np.ndarray):
    def as_numpy(self):
        return np.asarray(self)


BACKEND = types.SimpleNamespace(
    get_input_tensor_by_name=lambda request, name: request[name].view(Given),
    Tensor=types.SimpleNamespace(from_dlpack=lambda name, array: (name, np.from_dlpack(array))),
    InferenceResponse=lambda tensors, error=None: error or dict(tensors),
    TritonError=TritonError,
)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tk.build(classifier(), calibration=batch_of(16), device="cpu", save_to="my net.kiln")


def export(*options, engine="my net.kiln"):
    return command("export", engine, "--triton-server", "repository", *options)


def test_the_model_answers_each_request_of_a_batch(engine, monkeypatch):
    assert json.loads(export("--json").out)["triton_server"] == "repository/my_net"
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", BACKEND)
    model = runpy.run_path("repository/my_net/1/model.py")["TritonPythonModel"]()
    model.initialize({"model_instance_kind": "CPU", "model_config": '{"max_batch_size": 32}'})
    requests = [{"x": batch_of(1, seed=3)}, {"x": batch_of(2, seed=4)}]
    for request, response in zip(requests, model.execute(requests), strict=True):
        np.testing.assert_allclose(response["y"], engine.run(request)["y"], atol=1e-5)
    good, bad = model.execute([requests[0], {"x": batch_of(1) * np.nan}])
    assert np.array_equal(good["y"], engine.run(requests[0])["y"])
    assert (bad.code, "holds NaN" in bad.message) == ("invalid", True)
    model.finalize()


@pytest.mark.heavy
def test_the_configuration_follows_tritons_schema(engine, tmp_path):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    from google.protobuf import text_format

    def config(name):
        return text_format.Parse(
            (tmp_path / "repository" / name / "config.pbtxt").read_text(), schema.ModelConfig()
        )

    export("--max-batch", "8")
    batched = config("my_net")
    assert (batched.backend, batched.max_batch_size, batched.HasField("dynamic_batching")) == (
        "python",
        8,
        True,
    )
    assert (batched.input[0].dims, batched.output[0].data_type) == ([3, 16, 16], schema.TYPE_FP32)
    assert batched.instance_group[0].kind == schema.ModelInstanceGroup.KIND_CPU

    tk.build(
        model_from("(int64[n, 2] x) => (int64 y) { y = ReduceSum<keepdims = 0>(x) }"), save_to="sum.kiln"
    )
    export(engine="sum.kiln")
    whole = config("sum")
    assert (whole.max_batch_size, whole.input[0].dims, whole.output[0].dims) == (0, [-1, 2], [1])
    assert not whole.output[0].HasField("reshape")


def test_text_is_refused(engine):
    tk.build(model_from("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"), save_to="text.kiln")
    assert "Tensor 'x' is text" in export(engine="text.kiln").err


def test_nothing_of_the_users_is_lost(engine, tmp_path):
    export()
    config = tmp_path / "repository/my_net/config.pbtxt"
    config.write_text(tuned := config.read_text() + "# tuned\n")
    assert export().status == 0
    assert config.with_suffix(".pbtxt.old").read_text() == tuned
    config.write_text('backend: "onnxruntime"')
    assert "holds another model" in export().err
    assert config.read_text() == 'backend: "onnxruntime"'
