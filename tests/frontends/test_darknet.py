import re

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.darknet import weights_file, with_seeded_weights
from tests.support.graphs import noise, relative_error


def section(kind, **options):
    return f"[{kind}]\n" + "".join(f"{key.rstrip('_')}={value}\n" for key, value in options.items()) + "\n"


def net(channels=3, height=16, width=24):
    return section("net", batch=64, channels=channels, height=height, width=width)


def conv(filters, size=3, activation="leaky", batch_normalize=1, **options):
    return section(
        "convolutional",
        batch_normalize=batch_normalize,
        filters=filters,
        size=size,
        pad=1,
        activation=activation,
        **options,
    )


def head(activation="linear", **options):
    return conv(14, 1, activation, 0) + section(
        "yolo", mask="1,2", anchors="2,3, 4,5, 9,7", classes=2, num=3, **options
    )


def build(folder, text, *arrays, **options):
    (folder / "net.cfg").write_text(text)
    (folder / "net.weights").write_bytes(weights_file(*arrays))
    return tk.build(folder / "net.cfg", device="cpu", **options)


def only(outputs):
    (array,) = outputs.values()
    return array


NETWORKS = {
    "v2": conv(8)
    + section("maxpool", size=2, stride=2)
    + conv(8)
    + section("maxpool", size=2, stride=2)
    + section("route", layers=-2)
    + section("reorg", stride=2)
    + section("route", layers="-1,-3")
    + conv(14, 1, "linear", 0)
    + section("region", anchors="1.3,1.7, 3.1,4.0", classes=2, num=2, coords=4, softmax=1, thresh=0),
    "v3": conv(8)
    + conv(8, stride=2)
    + conv(4, 1)
    + conv(8)
    + section("shortcut", from_=-3, activation="linear")
    + section("maxpool", size=2, stride=1)
    + head(thresh=0)
    + section("route", layers=-3)
    + section("upsample", stride=2)
    + section("route", layers="-1, 0")
    + head(thresh=0),
    "v4": conv(8, activation="mish")
    + section("route", layers=-1, groups=2, group_id=1)
    + conv(8, groups=2)
    + section("maxpool", size=5, stride=1)
    + section("route", layers="-1,-2,0")
    + section("dropout", probability=0.2)
    + head(scale_x_y=1.2, thresh=0),
    "v7": conv(8, activation="swish")
    + conv(8, 1, "logistic")
    + section("sam", from_=-2)
    + section("avgpool")
    + conv(8, 1, "logistic", 0)
    + section("scale_channels", from_=-3)
    + head("logistic", scale_x_y=2, new_coords=1, thresh=0),
    "classifier": conv(8, activation="relu")
    + section("maxpool", size=3, stride=2)
    + section("connected", output=5, activation="linear")
    + section("softmax"),
}


def opencv_outputs(cfg, x):
    cv2 = pytest.importorskip("cv2")
    network = cv2.dnn.readNetFromDarknet(str(cfg), str(cfg.with_suffix(".weights")))
    network.setInput(x)
    return network.forward(network.getUnconnectedOutLayersNames())


@pytest.mark.heavy
@pytest.mark.parametrize("name", NETWORKS)
def test_each_generation_matches_opencv(tmp_path, name):
    cfg, x = tmp_path / "net.cfg", abs(noise(1, 3, 16, 24)) / 2
    cfg.write_text(net() + NETWORKS[name])
    with_seeded_weights(cfg)
    for found, wanted in zip(
        tk.build(cfg, device="cpu").run(x).values(), opencv_outputs(cfg, x), strict=True
    ):
        wanted = wanted.reshape(found.shape)
        kept = wanted != 0  # after a [region] layer, OpenCV zeroes the class scores of boxes that overlap
        assert kept.mean() > 0.8
        np.testing.assert_allclose(found[kept], wanted[kept], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "raw", "box"),
    [
        ({}, [0, np.log(3), 0, np.log(2)], [1.5 / 2, 0.75, 6 / 2, 16]),
        ({"scale_x_y": 1.2}, [0, np.log(3), 0, 0], [1.5 / 2, 0.8, 6 / 2, 8]),
        ({"scale_x_y": 2, "new_coords": 1}, [0.25, 1, 0.5, 1], [1 / 2, 1.5, 6 / 2, 32]),
    ],
)
def test_a_row_is_the_box_the_objectness_and_its_product_with_each_class(tmp_path, options, raw, box):
    text = net(6, 1, 2) + section("yolo", mask=1, anchors="1,1,6,8", classes=1, num=2, **options)
    x = np.zeros((1, 6, 1, 2), np.float32)
    x[0, :, 0, 1] = [*raw, *([0.5, 0.5] if "new_coords" in options else [0, 0])]
    np.testing.assert_allclose(build(tmp_path, text).run(x)["001_yolo"][0, 1], [*box, 0.5, 0.25], rtol=1e-6)


@pytest.mark.parametrize("old", [False, True])
def test_weights_come_as_bias_scale_mean_variance_filters(tmp_path, old):
    (tmp_path / "net.cfg").write_text(net(1, 1, 2) + conv(1, 1))
    (tmp_path / "net.weights").write_bytes(weights_file([1], [3], [2], [4], [5], old=old))
    engine = tk.build(tmp_path / "net.weights", device="cpu")
    y = engine.run(np.float32([[[[2, -2]]]]))["001_convolutional_lrelu"]
    np.testing.assert_allclose(y.ravel(), [(10 - 2) / 2 * 3 + 1, ((-10 - 2) / 2 * 3 + 1) / 10], rtol=1e-5)


SAME = section("dropout")
COUNTING = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)


@pytest.mark.parametrize(
    ("layers", "weights", "expected"),
    [
        (section("maxpool", size=2, stride=1), [], [3, 3, 3, 3, 7, 7, 7, 7]),
        (section("local_avgpool", size=2, stride=1), [], [1.5, 2, 2.5, 3, 5.5, 6, 6.5, 7]),
        (section("maxpool", maxpool_depth=1), [], [4, 5, 6, 7]),
        (section("reorg3d", stride=2), [], [0, 4, 1, 5, 2, 6, 3, 7]),
        (section("upsample", stride=-2, scale=0.5), [], [3, 11]),
        (
            SAME
            + section("route", layers=0, groups=2, group_id=1)
            + SAME
            + section("route", layers=0)
            + section("shortcut", from_=1),
            [],
            [4, 6, 8, 10, 4, 5, 6, 7],
        ),
        (SAME + section("maxpool", size=2, stride=2) + section("shortcut", from_=0), [], [3, 11]),
        (
            section("maxpool", size=1, stride=1)
            + section("avgpool")
            + section("route", layers=0)
            + section("shortcut", from_=1),
            [],
            [1.5, 1, 2, 3, 9.5, 5, 6, 7],
        ),
        (
            SAME + section("shortcut", from_=0, weights_type="per_channel"),
            [1, 2, 3, 4],
            [0, 4, 8, 12, 24, 30, 36, 42],
        ),
        (
            SAME
            + section("implicit_add", filters=2)
            + section("route", layers=0)
            + section("shift_channels", from_=1),
            [1, -4],
            [1, 2, 3, 4, 0, 1, 2, 3],
        ),
        (
            conv(2, 1, "linear", 0) + conv(2, 1, "linear", 0, share_index=0),
            [1, 0, 2, 0, 0, 1],
            [3, 7, 11, 15, 4, 5, 6, 7],
        ),
        (section("crop", crop_height=1, crop_width=1), [], [-1, 7]),
    ],
)
def test_rarer_layers(tmp_path, layers, weights, expected):
    np.testing.assert_allclose(
        only(build(tmp_path, net(2, 2, 2) + layers, weights).run(COUNTING)).ravel(), expected, atol=1e-6
    )


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    cfg = tmp_path_factory.mktemp("darknet") / "net.cfg"
    cfg.write_text(net() + NETWORKS["v3"])
    with_seeded_weights(cfg)
    return cfg


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("=", " = ").replace("\n", " \t\n  ").strip().encode(),
        lambda text: ("# entraîné\n; note\n" + text.replace("\n\n", "  # so\n#size=9\n")).encode("latin-1"),
    ],
)
def test_a_cfg_saved_another_way_gives_the_same_engine(detector, tmp_path, resave):
    (tmp_path / "other.txt").write_bytes(resave(detector.read_text()))
    other = tk.build(tmp_path / "other.txt", weights=detector.with_suffix(".weights"), device="cpu")
    assert other.to_bytes() == tk.build(detector, device="cpu").to_bytes()


def test_other_sizes_fixed_or_free_agree(detector):
    x = abs(noise(1, 3, 32, 20))
    fixed = tk.build(detector, shapes={"000_net": x.shape}, device="cpu").run(x)
    free = tk.build(
        detector, shapes={"000_net": ((1, 3, 8, 8), (1, 3, 16, 16), (2, 3, 64, 64))}, device="cpu"
    ).run(x)
    assert [rows.shape for rows in fixed.values()] == [(1, 320, 7), (1, 1280, 7)]
    assert all(relative_error(free[name], fixed[name]) < 1e-6 for name in fixed)


@pytest.mark.parametrize("change", [-400, -1, 4])
def test_weights_of_the_wrong_length_are_refused_with_both_lengths(detector, tmp_path, change):
    data = detector.with_suffix(".weights").read_bytes()
    (tmp_path / "w").write_bytes((data + bytes(4))[: len(data) + change])
    with pytest.raises(tk.ModelError, match=f"has {len(data) + change:,} bytes, but .* needs {len(data):,}"):
        tk.build(detector, weights=tmp_path / "w")


def test_random_weights_are_seeded_reported_and_keep_a_deep_network_alive(tmp_path):
    block = conv(8, 1, "mish") + conv(8, activation="mish") + section("shortcut", from_=-3)
    (tmp_path / "deep.cfg").write_text(net() + conv(8) + block * 20 + conv(8, 1, "linear"))
    with pytest.raises(tk.ModelError, match="--random-weights"):
        tk.build(tmp_path / "deep.cfg")
    engine, again = (tk.build(tmp_path / "deep.cfg", random_weights=True, device="cpu") for _ in range(2))
    assert engine.to_bytes() == again.to_bytes()
    assert engine.report["source"]["random_weights"]
    y = only(engine.run(np.random.default_rng(1).random((2, 3, 16, 24), np.float32)))
    assert 0.5 < np.sqrt(np.mean(y**2)) < 2
    assert relative_error(y[0], y[1]) > 0.05


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            net() + section("lstm") + conv(4, xnor=1),
            "[lstm]: '001_lstm'\n  [convolutional] with xnor=1: '002_convolutional'",
        ),
        (net() + conv(4, activation="leeky"), "Did you mean 'leaky'"),
        (net() + conv("four"), "at line 7: filters=four is not a number"),
        (net() + conv(4) + section("route", layers=5), "refers to layer 5, but only 1 come before it"),
        (
            net() + conv(4) + section("yolo", anchors="1,2", classes=2),
            "need 7 channels, but the layer before it has 4",
        ),
        (net() + conv(4) + conv(4, stride=2) + section("route", layers="0,1"), "strides divide"),
        (net() + conv(4, groups=2), "groups=2 does not divide"),
        (net() + "filters 4\n", "line 7: 'filters 4' is neither"),
        (section("net", width=8) + conv(4), "channels is missing"),
    ],
)
def test_a_faulty_cfg_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "net.cfg").write_text(text)
    with pytest.raises(tk.ModelError, match=re.escape(message)):
        tk.build(tmp_path / "net.cfg", random_weights=True)
