"""The parts of the speed benchmark that need no GPU: the peers run the same network as the engines."""

import dataclasses

import pytest

pytestmark = pytest.mark.heavy
torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

import tensorkiln as tk  # noqa: E402
from benchmarks.speed import checks, translate  # noqa: E402
from benchmarks.speed.workloads import WORKLOADS  # noqa: E402


@pytest.mark.parametrize(("name", "fused"), [("resnet50", (33, 16)), ("espcn-x2", (2, 0))])
def test_the_peer_and_the_engine_equal_the_source(tmp_path, name, fused):
    workload = dataclasses.replace(WORKLOADS[name], shape=(WORKLOADS[name].shape[0], 32, 48))
    workload.write(tmp_path / "model.onnx", 2)
    x = workload.inputs(2, 1)
    model = translate.read(tmp_path / "model.onnx", x.shape)
    with torch.no_grad():
        reference = [workload.module()(x)]
        assert checks.compare(workload, "fp32", translate.translate(model)(x), reference)["passed"]
    outputs = tk.build(tmp_path / "model.onnx", device="cpu").run(x.numpy()).values()
    assert checks.compare(workload, "fp32", outputs, reference)["passed"]
    assert not checks.compare(workload, "int8", [reference[0].flip(-1)], reference)["passed"]
    calls = [node.target for node in translate.translate(model, fused=True).graph.nodes]
    assert (calls.count(torch.cudnn_convolution_relu), calls.count(torch.cudnn_convolution_add_relu)) == fused
