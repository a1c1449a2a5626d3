"""UFF models through UffParser, trtexec and tao-converter."""

import re

import numpy as np
import pytest

import tensorkiln as tk
import tensorkiln.compat.tensorrt as trt
from tensorkiln.backends.portable import unpack_graph
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.precision import plan_precision
from tensorkiln.quantize.calibrate.cache import read_table
from tests.support import plugins, tao
from tests.support.graphs import noise
from tests.support.samples import command
from tests.support.trt import Session, infer
from tests.support.uff import Uff

X, KERNEL, WEIGHTS = noise(2, 3, 3, 3), noise(1, 1, 3, 8), noise(27, 2)  # the shape cannot tell the order
LAST = (0, 2, 3, 1)
ANCHORS = {"minSize": 0.2, "maxSize": 0.9, "aspectRatios": [1.0, 2.0, 0.5], "variance": [0.1, 0.1, 0.2, 0.2]}
ANCHORS |= {"featureMapShapes": [3, 2], "numLayers": 2}
NMS = {
    "numClasses": 2,
    "topK": 9,
    "keepTopK": 5,
    "confidenceThreshold": 0.3,
    "nmsThreshold": 0.5,
    "confSigmoid": 1,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def channels_last_conv():
    uff = Uff()
    uff("y", "Conv", uff.input("x", -1, 3, 3, 3), KERNEL, orders="N+C +CK")
    return uff.mark("y")


def parsed(uff, inputs, *outputs):
    session = Session(flags=0)
    with trt.UffParser() as parser:
        assert all(parser.register_input(*each) for each in inputs) and all(
            map(parser.register_output, outputs)
        )
        assert parser.parse_buffer(bytes(uff), session.network), session.log.errors
    session.builder.max_batch_size = 4
    return session.build()


@pytest.mark.parametrize(("order", "x"), [("NCHW", X), ("NHWC", X.transpose(LAST))])
def test_the_engine_takes_the_registered_order(order, x):
    engine = parsed(channels_last_conv(), [("x", (3, 3, 3), trt.UffInputOrder[order])], "y")
    np.testing.assert_allclose(infer(engine, x)[0], X.transpose(LAST) @ KERNEL[0, 0], atol=1e-5)


@pytest.mark.parametrize(("declared", "axes"), [((1, 9, 3), LAST), ((27,), range(4))])
def test_an_input_that_is_only_flattened_follows_its_declared_shape(declared, axes):
    uff, x = Uff(), X.reshape(2, 3, 1, 9)
    uff("y", "FullyConnected", uff("f", "Flatten", uff.input("x", -1, *declared)), WEIGHTS, orders="NC CK")
    (y,) = infer(parsed(uff.mark("y"), [("x", (3, 1, 9))]), x)
    np.testing.assert_allclose(y, x.transpose(axes).reshape(2, -1) @ WEIGHTS, atol=1e-5)


def test_an_ssd_as_jetson_scripts_convert_and_parse_it():
    """Its input is declared channels first, its layers are channels last, and one node gives all anchors."""
    uff, heads = Uff(), {"loc": [], "conf": []}
    uff.input("Input", 1, 3, 3, 3)
    for stride, count in ((1, 3), (2, 4)):
        for kind, columns in (("loc", 4), ("conf", 2)):
            kernel, name = noise(1, 1, 3, count * columns), f"{kind}{stride}"
            uff(name, "Conv", "Input", kernel, strides=[stride] * 2, orders="N+C +CK")
            y = X.transpose(LAST)[:, ::stride, ::stride] @ kernel[0, 0]
            heads[kind].append((uff(f"{name}/rows", "Reshape", name, [1, -1, 1, columns]), y.reshape(2, -1)))
    for kind, parts in heads.items():
        uff.plugin(kind, "FlattenConcat_TRT", *(name for name, _ in parts), axis=1, ignoreBatch=0)
    uff("priors", "Concat", uff.plugin("anchors", "GridAnchor_TRT", uff("idle", "_Cast"), **ANCHORS), axis=2)
    inputs = uff("Squeeze", "Squeeze", "loc", axes=[2]), "priors", "conf"
    uff.mark(uff.plugin("NMS", "NMS_TRT", *inputs, inputOrder=[0, 2, 1], scoreConverter="SIGMOID", **NMS))
    engine = parsed(uff, [("Input", (3, 3, 3))], "MarkOutput_0")
    assert list(engine) == ["Input", "NMS", "NMS_1"] and engine.get_binding_shape(1) == (1, 5, 7)
    rows, counts = infer(engine, X)
    priors = np.concatenate(plugins.grid_anchors(**ANCHORS), axis=1)
    for image in range(2):
        given = (np.hstack([y[image] for _, y in parts]) for parts in heads.values())
        np.testing.assert_allclose(
            rows[image, 0, :, 1:], plugins.ssd_detections(*given, priors, **NMS), atol=1e-5
        )
    assert counts.ravel().tolist() == [5, 5]


@pytest.mark.parametrize(
    ("inputs", "outputs", "words"),
    [
        ({"input": (3, 3, 3)}, [], "'input', which is not an input"),
        ({"x": (4, 3, 3)}, [], "weights are for 3 channels"),
        ({}, ["z"], "no tensor 'z'"),
    ],
)
def test_the_parser_logs_why_it_fails(tmp_path, inputs, outputs, words):
    session, parser = Session(flags=0), trt.UffParser()
    assert all(parser.register_input(*each) for each in inputs.items()) and all(
        map(parser.register_output, outputs)
    )
    assert parser.parse(channels_last_conv().save(tmp_path / "m.uff"), session.network) is False
    assert words in session.log.errors.pop()


def test_trtexec_reads_uff(tmp_path):
    channels_last_conv().save(tmp_path / "m.uff")
    arguments = (
        "--uff=m.uff --uffInput=x,4,5,3 --uffNHWC --output=y --batch=2 --saveEngine=e --duration=0 --warmUp=0"
    )
    done = command("trtexec", *arguments.split())
    assert done.status == 0, done.err
    x = noise(2, 4, 5, 3)
    np.testing.assert_allclose(tk.load("e", device="cpu").run(x)["y"], x @ KERNEL[0, 0], atol=1e-5)
    assert "Cannot read --uffInput=x" in command("trtexec", "--uff=m.uff", "--uffInput=x").err


def small_mask_rcnn(folder, **options):
    model = tao.MaskRcnn(noise(3, 3, 64, 128), **tao.SMALL | options)
    model.uff.save(folder / "model.uff")
    return model


def assert_gives_the_reference(engine, model, images=slice(None)):
    found = engine.run(model.values["Input"][images])
    assert list(found) == [tao.DETECTIONS, tao.MASKS] and found[tao.DETECTIONS][..., 5].min() > 0.01
    for name, array in found.items():
        np.testing.assert_allclose(array, model.values[name][images], atol=5e-3, strict=True)


@pytest.mark.heavy
def test_tao_converter_builds_a_mask_rcnn_for_any_batch(tmp_path):
    model = small_mask_rcnn(tmp_path)
    done = command(
        "tao-converter", "-d", "3,64,128", "-m", "3", "-o", f"{tao.DETECTIONS},{tao.MASKS}", "model.uff"
    )
    assert done.status == 0, done.err
    with tk.load("saved.engine") as engine:
        assert_gives_the_reference(engine, model)
        assert_gives_the_reference(engine, model, slice(1, 2))
    for arguments, words in (("-d 3,128,128", "cannot take the shape"), ("-p Input,1,1,1", "-p is for ONNX")):
        done = command("tao-converter", *arguments.split(), "-e", "other", "model.uff")
        assert done.status == 1 and re.search(words, done.err), done.err


@pytest.mark.heavy
def test_every_product_of_a_mask_rcnn_is_in_fp16(tmp_path):
    """The masks' crops are taken at boxes that share a tensor with whole numbers, which must stay in FP32."""
    small_mask_rcnn(tmp_path)
    with tk.build("model.uff", precision="fp16", device="cpu", check=False) as engine:
        plan = plan_precision(unpack_graph(engine.data.graph, engine.data.tensors), "fp16")
    assert set(plan.operands.values()) == {DType.FLOAT16}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::tensorkiln.KilnWarning")
def test_a_real_tao_cache_is_matched_by_name(tmp_path, data):
    cache = data / "caches" / "trt7000-tao-maskrcnn-cal.bin"
    model = small_mask_rcnn(tmp_path, blocks=(3, 4, 6, 3))
    named = {name for name in read_table(cache).ranges if not name.startswith("(Unnamed")}
    assert named == set(model.values)
    with tk.build("model.uff", cache=cache, device="cpu", check=False) as engine:
        coverage = engine.report["calibration"]["coverage"]
        assert coverage["found"] == coverage["needed"] == 73 and engine.report["int8_mac_fraction"] == 1
