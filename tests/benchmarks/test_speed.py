"""The parts of the speed benchmark that need no GPU: the peers run the same network as the engines."""

import dataclasses

import pytest

pytestmark = pytest.mark.heavy
torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

import tensorkiln as tk  # noqa: E402
from benchmarks.speed import checks, networks, peers, translate  # noqa: E402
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


def test_an_error_that_the_plan_lacks_fails_the_check():
    truth, rounding, fault = torch.randn(3, 10000, generator=torch.Generator().manual_seed(0))
    planned = truth + 0.03 * rounding

    def passes(outputs):
        assert checks.compare(WORKLOADS["resnet50"], "int8", [outputs], [truth])["passed"]
        return checks.compare_with_plan(WORKLOADS["resnet50"], "int8", [outputs], [planned], [truth])[
            "passed"
        ]

    assert passes(planned + 0.005 * fault)
    assert not passes(planned + 0.03 * fault)


@pytest.mark.parametrize(
    ("library", "name"),
    [(networks.from_torchvision, "mobilenet_v3_small"), (networks.from_timm, "regnety_002")],
)
def test_a_peer_with_its_batch_norms_folded_equals_the_source(library, name):
    pytest.importorskip("timm")
    with torch.no_grad():
        network, x = library(name), networks.random_images(1, (3, 64, 64), 1)
        reference = network(x)
        peers.fold_batch_norms(network, x)
        with torch.profiler.profile() as calls:
            torch.testing.assert_close(network(x), reference, atol=1e-3, rtol=1e-3)
    assert not any("batch_norm" in event.name for event in calls.events())
