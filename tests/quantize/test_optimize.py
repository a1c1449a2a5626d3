"""Where rounding goes, and that scaling and shifting channels leaves the model's meaning alone."""

import numpy as np
import pytest

from tensorkiln.backends.cpu import compile_model
from tensorkiln.quantize.accuracy import guard
from tensorkiln.quantize.data.augmentation import zoomed_crops
from tensorkiln.quantize.data.samples import Group, Sample
from tests.support.graphs import noise
from tests.support.quantization import (
    Net,
    build,
    engine_snr,
    grids,
    images,
    portable,
    precisions,
    residual,
    snr,
)

UNEVEN = np.geomspace(0.02, 2, 8).reshape(8, 1, 1, 1)
UNDOING = 1 / UNEVEN.reshape(1, 8, 1, 1)


def test_placement_lets_each_block_fuse():
    engine = build(residual(), images(16, 3, 24, 24))
    model, rounded = portable(engine), grids(portable(engine))
    assert set(rounded) == {
        "x",
        "stem.relu",
        "pool",
        "a1.relu",
        "a.out",
        "b1.relu",
        "shortcut",
        "b.out",
        "c1.relu",
    }
    assert rounded["pool"] == rounded["stem.relu"]
    for node in model.graph:
        if node.op_type == "Add":
            assert [value.producer().op_type for value in node.inputs] == ["Conv", "DequantizeLinear"]
        if node.op_type == "QuantizeLinear":
            assert node.inputs[0].consumers() == (node,)
    assert precisions(engine)["classifier"] != "int8"
    assert engine.report["int8_mac_fraction"] > 0.99


def test_any_layers_can_move_to_float_without_harm(monkeypatch):
    """The ranges of a plan must hold for whatever placement a smaller set of layers gets."""
    data, made = images(16, 3, 24, 24), []

    def try_some(self, good):
        made.extend(self.model(frozenset(moved)) for moved in (["b1"], ["shortcut"], ["b2"], ["stem", "c1"]))
        return frozenset()

    monkeypatch.setattr(guard.Guard, "meet", try_some)
    whole, truth = engine_snr(build(residual(), data), residual(), data), build(residual()).run(data)["y"]
    assert all(
        snr(compile_model(model, integers=False)({"x": data})["y"], truth) > whole - 6 for model in made
    )


def shuffled(net, x):
    x = net.op("Transpose", net.op("Reshape", x, [0, 2, 4, 12, 12]), perm=[0, 2, 1, 3, 4])
    return net.op("Reshape", x, [0, 8, 12, 12])


def rejoined(net, x):
    return net.op("Concat", net.op("Slice", x, [3], [8], [1]), net.op("Gather", x, [0, 1, 2], axis=1), axis=1)


def gated(net, x):
    gate = net.conv("excite", net.op("GlobalAveragePool", x), 8, 8, kernel=1)
    return net.op("Mul", x, net.op("Sigmoid", gate))


# What lies between two convolutions, and where it puts each channel.
BETWEEN = {
    "nothing": (lambda net, x: x, range(8)),
    "relu": (lambda net, x: net.op("Relu", x), range(8)),
    "relu6": (lambda net, x: net.op("Clip", x, 0.0, 6.0), range(8)),
    "leaky": (lambda net, x: net.op("LeakyRelu", x, alpha=0.1), range(8)),
    "silu": (lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)), range(8)),
    "tanh": (lambda net, x: net.op("Tanh", x), range(8)),
    "added constant": (lambda net, x: net.op("Add", net.op("Relu", x), np.float32(UNEVEN[..., 0])), range(8)),
    "pools": (
        lambda net, x: net.op("AveragePool", net.op("MaxPool", x, kernel_shape=[2, 2]), kernel_shape=[2, 2]),
        range(8),
    ),
    "resize": (lambda net, x: net.op("Resize", x, None, [1.0, 1.0, 2.0, 2.0], mode="linear"), range(8)),
    "residual": (
        lambda net, x: net.op("Add", net.conv("inner", x, 8, 8, gains=UNEVEN * UNDOING), x),
        range(8),
    ),
    "shuffle": (shuffled, [0, 4, 1, 5, 2, 6, 3, 7]),
    "slices": (rejoined, [3, 4, 5, 6, 7, 0, 1, 2]),
    "padded channels": (lambda net, x: net.op("Pad", x, [0, 1, 1, 0, 0, -0, 0, 0]), [7, *range(8)]),
    "squeeze and excite": (gated, range(8)),
}


def uneven_channels(between):
    step, order = BETWEEN[between]
    net = Net("n", 3, 12, 12)
    x = step(net, net.conv("first", net.x, 3, 8, gains=UNEVEN, bias=UNEVEN.ravel()))
    return net.model(y=net.conv("last", x, len(order), 3, kernel=1, gains=UNDOING[:, list(order)]))


@pytest.mark.heavy
@pytest.mark.parametrize("between", BETWEEN)
def test_equalizing_pays_through_every_operator_and_is_exact_in_float(between, monkeypatch):
    model, data, unseen, floats = uneven_channels(between), images(64), images(16, seed=2), []

    def move_nothing(self, good):
        floats.append(self.make(frozenset()))
        return frozenset()

    monkeypatch.setattr(guard.Guard, "meet", move_nothing)
    monkeypatch.setattr(guard.Guard, "approach", lambda self, moved, *_: moved)
    monkeypatch.setattr("tensorkiln.quantize.accuracy.metrics.Verdict.within_limits", True)
    auto, plain = (
        engine_snr(build(model, data, method=method), model, unseen) for method in ("auto", "minmax")
    )
    assert auto > max(plain + 6, 33)
    assert (
        snr(compile_model(floats[0], integers=False)({"x": unseen})["y"], build(model).run(unseen)["y"]) > 100
    )


@pytest.mark.parametrize("between", ["relu", "relu6", "shuffle", "residual"])
def test_factors_add_no_operator_where_weights_can_take_them(between):
    assert "Mul" not in [node.op_type for node in portable(build(uneven_channels(between), images(32))).graph]


def test_features_of_very_different_sizes_keep_their_digits():
    net, sizes = Net("n", 6), np.geomspace(0.1, 10, 6).astype(np.float32)
    hidden = net.op(
        "Relu", net.op("Add", net.op("MatMul", net.x, net.weights(16, 6).T / sizes[:, None]), noise(16))
    )
    model = net.model(y=net.op("Gemm", hidden, net.weights(2, 16), noise(2), transB=1))
    engine = build(model, noise(300, 6) * sizes)
    assert engine.report["int8_mac_fraction"] == 1
    assert engine_snr(engine, model, noise(50, 6, seed=1) * sizes) > 33


def test_a_narrow_tensor_does_not_take_the_scale_of_a_wide_concat():
    net = Net("n", 3, 12, 12)
    narrow = net.relu("narrow", net.conv("c1", net.x, 3, 4))
    wide, alike = (
        net.relu(name, net.conv(f"c.{name}", net.x, 3, 4, gains=g))
        for name, g in (("wide", 90), ("alike", 60))
    )
    side = net.conv("side", narrow, 4, 3)
    joined = net.named("joined", net.op("Concat", narrow, wide, alike, axis=1))
    model = net.model(y=side, z=net.conv("c2", joined, 12, 3))
    rounded = grids(portable(build(model, images(12), method="minmax")))
    assert rounded["wide"] == rounded["alike"] == rounded["joined"]
    assert rounded["narrow"][0] < rounded["joined"][0] / 20


def test_transposed_and_one_dimensional_convolutions():
    net = Net("n", 4, 20)
    x = net.op("Relu", net.op("Conv", net.x, net.weights(8, 4, 3), strides=[2]))
    x = net.op("Relu", net.op("ConvTranspose", x, net.weights(8, 6, 4), noise(6), strides=[2]))
    model = net.model(y=net.op("ConvTranspose", x, net.weights(6, 2, 3), group=2))
    assert engine_snr(build(model, noise(64, 4, 20)), model, noise(8, 4, 20, seed=1)) > 33


def test_zoomed_crops_are_made_of_images_only():
    def views(array):
        group = Group([Sample((), b"seed", "", 0, 0, None)], {"x": array}, 1)
        return [view.feeds["x"] for view in zoomed_crops([group], 2)]

    ramp = np.broadcast_to(np.arange(40, dtype=np.float32), (1, 3, 40, 40))
    assert [np.diff(view).mean().round(3) for view in views(ramp)] == [0.25, 0.5]
    assert views(noise(1, 3, 40, 40)) == views(np.ones((1, 8, 40, 40))) == []


def test_outlier_channels_of_a_norm_move_into_the_weights_beside_a_residual():
    """As in BERT, where the layers and the residual sum read the same norm."""
    net, gains = Net("n", 12, 32), np.where(np.arange(32) % 16, 1, 60).astype(np.float32)
    normed = net.named("normed", net.op("LayerNormalization", net.x, gains))
    hidden = net.op("MatMul", normed, noise(32, 32) / gains[:, None])
    total = net.named("total", net.op("Add", normed, hidden))
    model = net.model(y=net.op("MatMul", net.op("LayerNormalization", total, 1 / gains), noise(32, 8)))
    engine = build(model, noise(64, 12, 32), max_drop=1)
    assert engine.report["int8_mac_fraction"] == 1
    assert engine_snr(engine, model, noise(8, 12, 32)) > 30
    (add,) = (node for node in portable(engine).graph if node.outputs[0].name == "total")
    assert add.inputs[0].name == "normed"


def test_a_small_classifier_on_one_token_stays_in_float():
    net = Net("n", 48, 32)
    tokens = net.named("tokens", net.op("MatMul", net.x, noise(32, 32)))
    first = net.op("LayerNormalization", net.op("Gather", tokens, 0, axis=1), noise(32))
    engine = build(net.model(y=net.named("y", net.op("MatMul", first, noise(32, 8)))), noise(16, 48, 32))
    found = precisions(engine)
    assert (found["tokens"], found["y"]) == ("int8", "fp32")
