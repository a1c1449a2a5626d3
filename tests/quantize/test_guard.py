"""The accuracy guard, and the ways in which INT8 is known to collapse."""

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.quantize.accuracy import guard
from tensorkiln.quantize.accuracy.guard import _first_good
from tests.support.graphs import noise, run_plainly
from tests.support.quantization import (
    Net,
    build,
    chain,
    engine_snr,
    images,
    portable,
    precisions,
    residual,
    snr,
)

DATA = images(24)
HEADER = '<ir_version: 9, opset_import: ["" : 18]>'


def fragile(depth=0):
    """`tiny` takes the difference of two channels that are nearly equal, which rounding drowns."""
    net = Net("n", 3, 12, 12)
    x = net.relu("r1", net.conv("c1", net.x, 3, 16))
    shared = np.repeat(net.weights(1, 16, 1, 1), 2, axis=0)
    pair = net.named("pair", net.op("Conv", x, shared + net.weights(2, 16, 1, 1) / 400))
    x = net.named("tiny", net.op("Conv", pair, np.float32([400, -400]).reshape(1, 2, 1, 1)))
    x = net.relu("r3", net.conv("c3", x, 1, 16))
    for number in range(depth):
        x = net.relu(f"more{number}.relu", net.conv(f"more{number}", x, 16, 16))
    return net.model(y=net.conv("c4", x, 16, 16))


def test_only_the_sensitive_layers_move_and_are_listed():
    engine = build(fragile(), DATA, task="regression")
    moved = engine.report["accuracy"]["moved_to_float"]
    assert "tiny" in moved and set(moved) <= {"pair", "tiny"}
    assert "accuracy guard" in next(row["reason"] for row in engine.report["layers"] if row["name"] == "tiny")
    assert engine.report["int8_mac_fraction"] > 0.95
    assert engine_snr(engine, fragile(), images(8, seed=3)) > 25


def test_a_model_that_is_ranked_in_blocks_still_moves_single_layers(monkeypatch):
    for constant, value in (("_SEARCH_WORK", 1), ("_RESTORING_WORK", 1), ("_FEWEST_TRIALS", 3)):
        monkeypatch.setattr(guard, constant, value)
    moved = build(fragile(depth=7), DATA, max_drop=0.1, task="regression").report["accuracy"][
        "moved_to_float"
    ]
    assert "tiny" in moved and set(moved) <= {"pair", "tiny"}


def metric_against(model):
    truth = build(model).run(DATA)["y"]
    return lambda engine: -float(np.abs(engine.run(DATA)["y"] - truth).mean() / np.abs(truth).mean())


@pytest.mark.parametrize("source", ["data", "cache"])
def test_the_users_metric_decides(source, tmp_path):
    metric, cache = metric_against(fragile()), tmp_path / "cache"
    loose = build(fragile(), DATA, cache=cache, metric=metric, max_drop=100)
    assert loose.report["accuracy"]["moved_to_float"] == []
    engine = build(fragile(), DATA if source == "data" else None, cache=cache, metric=metric, max_drop=0.06)
    assert metric(loose) < -0.06 <= metric(engine)
    assert engine.report["accuracy"]["metric"] == {"fp32": 0, "engine": metric(engine), "max_drop": 0.06}
    assert engine.report["int8_mac_fraction"] > 0.8


def test_a_budget_that_cannot_be_met_fails_and_says_what_was_reached(tmp_path):
    with pytest.raises(tk.AccuracyError, match=r"metric reached -0\.\d+, against"):
        build(chain(), DATA, metric=metric_against(chain()), max_drop=1e-9, cache=tmp_path / "cache")
    with pytest.raises(tk.AccuracyError, match=r"image error of 'y' is 0\.\d+, against 1e-09"):
        build(chain(), DATA, max_drop=1e-9)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_float": "c22"}, "no such layer.*\n.*'c2'"),
        ({"task": "clasification"}, "Did you mean 'classification'"),
        ({"method": "kl"}, "no method 'kl'"),
        ({"precision": "int4"}, "no precision 'int4'"),
        ({"max_drop": -1}, "max_drop is -1"),
        ({"metric": lambda engine: "good"}, "metric"),
        ({"metric": lambda engine: float("nan")}, "metric"),
        ({"ranges": {"r3": (0, 1)}}, "no such tensor"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tk.OptionError, match=message):
        build(chain(), DATA, **options)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_pinned_layer_keeps_its_weights_and_reads_unrounded_data(precision):
    engine = build(residual(), images(12, 3, 24, 24), precision=precision, keep_float=["b1", "c?"])
    pinned = [node for node in portable(engine).graph if node.name in ("b1", "c1", "c2")]
    assert [precisions(engine)[node.name] for node in pinned] == ["fp32"] * 3
    assert precisions(engine)["a1"] == precision
    for node in pinned:
        assert node.metadata_props["tensorkiln.precision"] == "fp32"
        assert node.inputs[0].producer().op_type == "Relu" and node.inputs[1].const_value is not None


def detector():
    net = Net("n", 3, 12, 12)
    x = net.relu("r", net.conv("c", net.x, 3, 16))
    boxes = net.op("Mul", net.op("Sigmoid", net.conv("boxes", x, 16, 4)), 640.0)
    scores = net.op("Sigmoid", net.conv("scores", x, 16, 3, gains=2))
    return net, net.op("Reshape", net.op("Concat", boxes, scores, axis=1), [0, 7, -1])


def test_boxes_beside_scores_do_not_zero_the_scores():
    net, joined = detector()
    model = net.model(y=joined)
    engine = build(model, DATA)
    accuracy = engine.report["accuracy"]
    assert accuracy["task"] == "detection"
    assert {(row["output"], row["measure"]) for row in accuracy["outputs"]} >= {
        ("y[:, 0:4]", "relative error"),
        ("y[:, 4:7]", "score error"),
    }
    assert engine.report["int8_mac_fraction"] == 1
    np.testing.assert_allclose(engine.run(DATA)["y"][:, 4:], build(model).run(DATA)["y"][:, 4:], atol=0.02)


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_scores_survive_a_layer_after_the_join(method):
    net, joined = detector()
    model = net.model(y=net.op("Conv", joined, np.eye(7, dtype=np.float32)[..., None]))
    found = build(model, DATA, method=method).run(DATA)["y"]
    np.testing.assert_allclose(found[:, 4:], build(model).run(DATA)["y"][:, 4:], atol=0.04)


@pytest.mark.filterwarnings("ignore:No layer runs in INT8")
@pytest.mark.parametrize("method", ["auto", "entropy", "percentile", "mse"])
@pytest.mark.parametrize("rare", [0, 17, 39])
def test_a_rare_confident_score_is_not_clipped(method, rare):
    net = Net("n", 1, 64, 64)
    x = net.op("Relu", net.op("Conv", net.x, np.ones((2, 1, 1, 1), np.float32)))
    model = net.model(y=net.op("Sigmoid", net.op("Conv", x, np.full((1, 2, 1, 1), 0.5, np.float32), [-8.0])))
    data = np.abs(noise(40, 1, 64, 64)) / 2
    data[rare, 0, 5, 5] = 12
    assert build(model, data, method=method).run(data)["y"].max() == pytest.approx(0.982, abs=0.01)


def test_a_bias_too_large_for_int32_survives():
    net = Net("n", 3, 12, 12)
    x = net.op("Abs", net.conv("faint", net.x, 3, 2, gains=1e-7, bias=[5, -4.5]))
    model = net.model(y=net.op("Conv", x, np.float32([[1, 0], [0, -1]]).reshape(2, 2, 1, 1)))
    found = build(model, DATA * 127, method="minmax").run(DATA * 127)["y"]
    np.testing.assert_allclose(found.mean((0, 2, 3)), [5, -4.5], atol=0.02)


def test_sums_are_exact_on_every_processor():
    model = onnx.parser.parse_model(
        HEADER + "g (float[n, 2] x) => (float[n, 1] y) <float[2, 1] w = {127, 127}> { y = MatMul(x, w) }"
    )
    data = np.float32([[255, 255], *np.random.default_rng(0).integers(0, 256, (15, 2))])
    engine = build(model, data, method="minmax")
    assert engine.report["int8_mac_fraction"] == 1
    assert engine.run(data)["y"][0, 0] == 64770


def test_outputs_that_depend_on_a_choice_are_judged_ahead_of_it():
    net = Net(1, 3, 12, 12)
    scores = net.named(
        "scores", net.op("Sigmoid", net.conv("c2", net.relu("r", net.conv("c1", net.x, 3, 8)), 8, 1))
    )
    flat = net.named("flat", net.op("Reshape", scores, [-1]))
    model = net.model(y=net.op("Gather", flat, net.op("NonZero", net.op("Greater", flat, 0.5))))
    engine = build(model, DATA)
    assert {row["output"] for row in engine.report["accuracy"]["outputs"]} == {"flat"}
    assert engine.report["int8_mac_fraction"] == 1


@pytest.mark.parametrize(
    ("channels", "task"), [(3, "image-to-image"), (16, "regression"), (0, "classification")]
)
def test_the_task_is_guessed_and_a_sound_network_stays_in_int8(channels, task):
    net = Net("n", 3, 12, 12)
    x = net.conv("c2", net.relu("r", net.conv("c1", net.x, 3, 8)), 8, channels or 10)
    report = build(
        net.model(y=x if channels else net.op("GlobalAveragePool", x)), noise(16, 3, 12, 12)
    ).report
    assert (report["accuracy"]["task"], report["int8_mac_fraction"]) == (task, 1)


def test_a_map_with_regions_is_judged_by_its_labels():
    net = Net("n", 3, 12, 12)
    x = net.conv("c2", net.relu("r", net.conv("c1", net.x, 3, 8)), 8, 5)
    model = net.model(y=net.op("Resize", x, None, [1.0, 1.0, 16.0, 16.0]))
    accuracy = build(model, DATA).report["accuracy"]
    assert (accuracy["task"], accuracy["outputs"][0]["measure"]) == ("segmentation", "labels changed")


def test_an_imported_grid_saturates_as_onnx_says():
    model = onnx.parser.parse_model(
        HEADER
        + """g (float[4] x) => (float[4] y) <float s = {1}, int8 z = {0}>
        { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    )
    assert build(model).run(np.float32([-129, -128, 127, 128]))["y"].tolist() == [-128, -128, 127, 127]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantized_model_keeps_its_meaning_and_runs_in_integers(form, per_channel, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    data = images(8, 3, 24, 24)

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": data}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(residual(), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx",
        tmp_path / "int8.onnx",
        Reader(),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,  # so that ONNX Runtime's own sums are exact
        activation_type=quantization.QuantType.QUInt8,
    )
    engine = build(tmp_path / "int8.onnx")
    assert engine.precision == "int8" and engine.report["int8_mac_fraction"] > 0.99
    assert (
        snr(engine.run(data)["y"] + 1e-9, run_plainly(onnx.load(tmp_path / "int8.onnx"), {"x": data})[0]) > 45
    )


def test_a_quantization_aware_model_keeps_its_scales_whatever_the_data():
    net = Net("n", 3, 12, 12)

    def rounded(value, scale, **axis):
        grid = np.float32(scale), np.zeros(np.shape(scale), np.int8)
        return net.op("DequantizeLinear", net.op("QuantizeLinear", value, *grid, **axis), *grid, **axis)

    weights = rounded(net.weights(4, 3, 3, 3), [0.003, 0.01, 0.02, 0.05], axis=0)
    model = net.model(y=net.op("Conv", rounded(net.x, 0.005), weights))
    with pytest.warns(tk.KilnWarning, match="keeps its own scales"):
        engine = build(model, DATA)
    assert engine.report["int8_mac_fraction"] == 1
    np.testing.assert_allclose(engine.run(DATA)["y"], run_plainly(model, {"x": DATA})[0], atol=1e-5)


def ending_in(text):
    weights = onnx.numpy_helper.from_array(noise(12, 20) / 3, "w")
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[n, 6, 12] x) => (float y) {{ m = MatMul(x, w) {text} }}"
    )
    model.graph.initializer.append(weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(
    ("text", "task", "measure"),
    [
        ("f = Flatten(m) y = LpNormalization(f)", "embedding", "cosine distance"),
        ("y = Softmax(m)", "sequence", "labels changed"),
        ("y = LogSoftmax(m)", "sequence", "labels changed"),
    ],
)
@pytest.mark.filterwarnings("ignore:Calibrating on only")
def test_embeddings_and_sequences_have_their_own_measures(text, task, measure):
    model, data = ending_in(text), noise(3, 6, 12)  # so few that all are judged
    engine = build(model, data, max_drop=1.0)
    found, (truth,) = engine.run(data)["y"], run_plainly(model, {"x": data})
    wanted = 1 - (found * truth).sum(1) if task == "embedding" else found.argmax(2) != truth.argmax(2)
    values = {row["measure"]: row["value"] for row in engine.report["accuracy"]["outputs"]}
    assert engine.report["accuracy"]["task"] == task and ("class drift" in values) == (task == "sequence")
    assert values[measure] == pytest.approx(wanted.mean(), rel=0.02)


@pytest.mark.parametrize("noises", [[0.0] * 40, [0.5**n for n in range(40)], [np.inf, -1.0, *[1.0] * 38]])
def test_the_search_finds_any_count_in_few_trials(noises):
    for answer in range(1, 42):
        tried = []
        found = _first_good(noises, lambda n, answer=answer, tried=tried: tried.append(n) or n >= answer)
        assert found == min(answer, 40) and len(tried) <= 10


def test_the_search_may_end_at_a_good_count_near_the_least():
    tried = []
    found = _first_good([1.0] * 40, lambda n: tried.append(n) or n >= 13, lambda low, high: high - low < 10)
    assert 13 <= found < 23 and len(tried) == 2
