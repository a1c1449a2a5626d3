"""The layers inside an If are calibrated, quantized and put in FP16 like any others."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import tensorkiln as tk
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.quantize.qdq.export import for_onnxruntime, for_tensorrt
from tests.support.gpu import PLACES, place
from tests.support.samples import onnx_runtime_result

TEXT = """
<ir_version: 10, opset_import: ["": 21]>
g (float[1, 16, h, 6] x) => (float[?, ?, ?, ?] y) {
    [stem] s = Conv(x, w0)
    height = Shape<start = 2, end = 3>(x)
    five = Constant<value = int64[1] {5}>()
    tall = Greater(height, five)
    [outer] picked = If(tall) <
        then_branch = tall () => (a) {
            [valid] c = Conv(s, w1)
            r = Relu(c)
            mean = ReduceMean<keepdims = 0>(x)
            zero = Constant<value = float {0}>()
            bright = Greater(mean, zero)
            [inner] a = If(bright) <
                then_branch = bright () => (b) { [day] b = Conv(r, w2) },
                else_branch = dark () => (d) { [night] d = Conv(r, w3) }
            >
        },
        else_branch = short () => (e) { [short] e = Conv(s, w2) }
    >
    [head] y = Conv(picked, w0)
}
"""
LAYERS = ["stem", "valid", "day", "night", "short", "head"]


def model(gain=1):
    """The layer `valid` fails on the inputs that take the other branch, which are lower than its window."""
    proto, random = onnx.parser.parse_model(TEXT), np.random.default_rng(0)
    for number, (window, factor) in enumerate([(1, 1), (5, gain), (1, 1 / gain), (1, 1 / gain)]):
        weights = random.normal(0, factor / 4 / window, (16, 16, window, window)).astype(np.float32)
        proto.graph.initializer.append(numpy_helper.from_array(weights, f"w{number}"))
    return proto


def samples(*kinds, count=6):
    """Each kind is a height and a brightness."""
    random = np.random.default_rng(1)
    return [
        {"x": random.normal(mean, 1, (1, 16, height, 6)).astype(np.float32)}
        for _ in range(count)
        for height, mean in kinds
    ]


EVERY_BRANCH = (8, 0.5), (8, -0.5), (3, 0.5)


def precisions(engine):
    return {layer["name"]: layer["precision"] for layer in engine.report["layers"] if layer["op"] == "Conv"}


def assert_close(engine, source, tolerance):
    for feeds in samples(*EVERY_BRANCH, count=1):
        wanted = onnx_runtime_result(source, feeds)["y"]
        assert np.linalg.norm(engine.run(feeds)["y"] - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("method", ["auto", "minmax", "entropy"])
def test_every_branch_is_calibrated_and_only_the_one_taken_runs(method):
    engine = tk.build(model(), calibration=samples(*EVERY_BRANCH), method=method, max_drop=1, device="cpu")
    assert precisions(engine) == dict.fromkeys(LAYERS, "int8")
    assert all(layer["macs"] for layer in engine.report["layers"] if layer["name"] in LAYERS)
    assert_close(engine, model(), 0.1)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("int8", 0.1)])
def test_branches_run_in_low_precision_on_the_gpu(where, precision, tolerance):
    source = model()
    source.graph.node[4].attribute[0].g.node[0].attribute.append(onnx.helper.make_attribute("pads", [2] * 4))
    options = {"precision": precision, "calibration": samples(*EVERY_BRANCH), "max_drop": 1}
    with place(where), tk.build(source, device="cuda", tune=False, strict=True, **options) as engine:
        assert precisions(engine) == dict.fromkeys(LAYERS, precision)
        assert engine.report["int8_mac_fraction"] == (precision == "int8")
        assert_close(engine, source, tolerance)


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_a_branch_that_calibration_never_takes_stays_in_float_with_a_warning(method, tmp_path):
    options = {"method": method, "cache": tmp_path / "cache", "device": "cpu"}
    with pytest.warns(tk.KilnWarning, match="never takes the branch of an If that holds 'valid', so 3 layer"):
        engine = tk.build(model(), calibration=samples((3, 0.5), count=12), max_drop=1, **options)
    assert [key for key in LAYERS if precisions(engine)[key] == "int8"] == ["stem", "short", "head"]
    with pytest.warns(tk.KilnWarning, match="Missing scale"):
        assert precisions(tk.build(model(), **options))["day"] == "fp32"


@pytest.mark.parametrize("export", [for_tensorrt, lambda portable: for_onnxruntime(portable, {})])
def test_an_export_keeps_the_quantized_layers_in_their_branches(export):
    engine = tk.build(model(), calibration=samples(*EVERY_BRANCH), method="minmax", max_drop=1, device="cpu")
    exported = ir.to_proto(export(unpack_graph(engine.data.graph, engine.data.tensors)))
    onnx.checker.check_model(exported)
    assert_close(SimpleNamespace(run=lambda feeds: onnx_runtime_result(exported, feeds)), model(), 0.1)


def test_fp16_halves_the_weights_of_a_branch_and_avoids_its_overflow():
    plain = tk.build(model(), precision="fp16", device="simulator")
    weights = unpack_graph(plain.data.graph, plain.data.tensors).graph.initializers.values()
    assert [value.dtype.numpy() for value in weights if value.const_value.size > 1024] == [np.float16]

    source = model(gain=1e5)
    engine = tk.build(source, precision="fp16", calibration=samples(*EVERY_BRANCH), device="simulator")
    reasons = {layer["name"]: layer["reason"] for layer in engine.report["layers"]}
    assert "FP16" in reasons["valid"]
    assert_close(engine, source, 2e-3)


def test_keep_float_names_a_layer_in_a_branch_or_a_whole_if():
    options = {"calibration": samples(*EVERY_BRANCH), "method": "minmax", "max_drop": 1, "device": "cpu"}
    found = precisions(tk.build(model(), keep_float=["short", "inner"], **options))
    assert [key for key in LAYERS if found[key] != "int8"] == ["day", "night", "short"]


def test_branches_take_fp8():
    with tk.build(
        model(), precision="fp8", calibration=samples(*EVERY_BRANCH), max_drop=1, device="cpu"
    ) as engine:
        assert precisions(engine) == dict.fromkeys(LAYERS, "fp8")
        assert engine.report["check"]["status"] == "passed"
