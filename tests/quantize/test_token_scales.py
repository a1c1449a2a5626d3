"""A scale for each token, where one for the tensor is not enough."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.quantize.qdq.export import for_onnxruntime, for_tensorrt
from tests.support.gpu import PLACES, on_onnx_runtime, place, running, tasks
from tests.support.graphs import noise
from tests.support.quantization import Net, build, engine_snr, portable, snr

WIDTH = 256


def tokens(count, seed=0, spike=300):
    """One token of each sample is huge in one channel, which changes from sample to sample."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, 12, WIDTH), np.float32)
    x[np.arange(count), 0, np.arange(count) * 5 % WIDTH] = spike
    return x


def block(norm="layer", flat=False):
    """A norm, and the three linear layers of attention. With `flat`, those are Gemms."""
    net, random = Net("n", 12, WIDTH), np.random.default_rng(0)
    if norm == "layer":
        normed = net.op("LayerNormalization", net.x, np.ones(WIDTH, np.float32))
    else:
        squares = net.op("ReduceMean", net.op("Mul", net.x, net.x), [-1])
        normed = net.op("Mul", net.x, net.op("Reciprocal", net.op("Sqrt", net.op("Add", squares, 1e-6))))
    data = net.named("normed", net.op("Reshape", normed, [-1, WIDTH]) if flat else normed)

    def linear():
        weights, bias = random.standard_normal((WIDTH, 32), np.float32) / 32, noise(32) / 8
        y = (
            net.op("Gemm", data, weights, bias)
            if flat
            else net.op("Add", net.op("MatMul", data, weights), bias)
        )
        return net.op("Reshape", y, [-1, 12, 32]) if flat else y

    q, k, v = linear(), linear(), linear()
    scores = net.op("Mul", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1])), 0.5)
    return net.model(y=net.op("MatMul", net.op("Softmax", scores), v))


def built(model, **options):
    return build(model, tokens(256), **{"max_drop": 0.018, "task": "regression", **options})


@pytest.mark.parametrize(("norm", "flat"), [("layer", False), ("rms", False), ("layer", True)])
def test_uneven_tokens_get_their_own_scales_when_the_budget_needs_them(norm, flat):
    model, unseen = block(norm, flat), tokens(16, seed=1)
    scaled, plain = built(model), built(model, max_drop=1)
    assert scaled.report["calibration"]["scaled_by_token"] == ["normed"]
    assert plain.report["calibration"]["scaled_by_token"] == []
    assert scaled.report["int8_mac_fraction"] == plain.report["int8_mac_fraction"]
    assert engine_snr(scaled, model, unseen) > engine_snr(plain, model, unseen) + 4


def test_a_given_range_stands():
    engine = built(block(), ranges={"normed": (-16, 16)}, max_drop=0.1)
    assert engine.report["calibration"]["scaled_by_token"] == []


def test_they_survive_the_file_and_both_exports():
    model, x = block(), tokens(4, seed=1)
    engine = tk.load(built(model).to_bytes(), device="cpu")
    for exported in (for_onnxruntime(portable(engine), {}), for_tensorrt(portable(engine))):
        assert snr(engine.run(x)["y"], *on_onnx_runtime(exported, x)) > 55


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("norm", "flat"), [("layer", False), ("rms", False), ("layer", True)])
def test_they_cost_no_kernel(where, norm, flat):
    engine, x = built(block(norm, flat)), tokens(3, seed=1)
    x[1, 5] = 0
    with place(where), running(portable(engine), "int8") as call:
        assert snr(engine.run(x)["y"], *call(x)) > 50
        assert [task.precision for task in tasks(call.plan)] == ["fp32", "int8", "fp16"]


@pytest.mark.parametrize("flat", [False, True])
def test_the_guard_ranks_a_layer_by_its_error_with_those_scales(flat):
    """The norm's tokens are uneven, and `pair` rounds away the small difference of its two channels."""
    net, random = Net("n", 12, WIDTH), np.random.default_rng(0)
    normed = net.op("LayerNormalization", net.x, np.ones(WIDTH, np.float32))
    data = net.named("normed", net.op("Reshape", normed, [-1, WIDTH]) if flat else normed)
    weights, bias = random.standard_normal((WIDTH, 32), np.float32) / 16, noise(32) / 8
    y = net.op("Gemm", data, weights, bias) if flat else net.op("MatMul", data, weights)
    pair = net.op("MatMul", net.op("Tanh", net.x), np.repeat(noise(WIDTH, 1), 2, 1) + noise(WIDTH, 2) / 4)
    z = net.named("z", net.op("MatMul", net.op("Abs", net.named("pair", pair)), np.float32([[1], [-1]])))
    engine = built(net.model(y=net.named("y", y), z=z), max_drop=0.025)
    assert engine.report["calibration"]["scaled_by_token"] == ["normed"]
    assert engine.report["accuracy"]["moved_to_float"] == ["pair"]
