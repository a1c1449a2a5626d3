"""BF16 and FP8 on the GPU: each kernel rounds where the precision plan says, and as ONNX says."""

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from tensorkiln.backends.cuda.kernels.attention import dispatch, triton_flash
from tensorkiln.engine.dtypes import DType
from tensorkiln.graph.precision import simulate
from tests.support.convolutions import CASES, float_layer, fp8_layer
from tests.support.gpu import (
    agrees,
    assert_same,
    model_of,
    noise,
    on_onnx_runtime,
    plan_for,
    requantized,
    running,
    tasks,
)
from tests.support.tuning import checking_every_step

FP8, BF16 = DType.FLOAT8, DType.BFLOAT16
LAYERS = ["ragged channels", "stem", "narrow groups", "depthwise", "large depthwise"]


def in_fp8(b, x, scale):
    return requantized(b, x, scale, dtype=FP8)


@pytest.mark.parametrize("name", LAYERS)
def test_an_fp8_convolution_is_exact_on_small_levels(gpu, name):
    model, inputs, expected = fp8_layer(CASES[name])
    with running(model, "fp8") as call:
        np.testing.assert_array_equal(call(*inputs)[0], expected)
        assert [layer.precision for layer in call.plan.layers if layer.op == "Conv"] == ["fp8"]


@pytest.mark.parametrize("name", LAYERS[:4])
def test_a_bf16_convolution_sums_in_fp32(gpu, name):
    model, x, expected = float_layer(CASES[name], BF16)
    with running(model, "bf16") as call:
        np.testing.assert_allclose(call(x)[0], expected, rtol=1e-4, atol=1e-3)
        assert [layer.precision for layer in call.plan.layers] == ["bf16"]


@pytest.mark.parametrize("saturate", [1, 0])
def test_fp8_rounds_ties_to_even_and_saturates_if_asked(gpu, saturate):
    levels = np.arange(127, dtype=np.uint8).view(FP8).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    x = np.concatenate([levels, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [460, 500, 1e9]])
    grid = np.float32(1), np.zeros((), FP8)

    def round_trip(b, x):
        return b("DequantizeLinear", b("QuantizeLinear", x, *grid, saturate=saturate), *grid)

    agrees(round_trip, np.concatenate([x, -x]).astype(np.float32), exactly=True)


def test_pools_joins_and_pads_move_fp8(gpu):
    w = FP8.convert(noise(8, 32, 3, 3).round())

    def block(b, x):
        x = in_fp8(b, x, 0.25)
        pooled = b("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        joined = b("Pad", b("Concat", pooled, x, axis=1), [0, 0, 1, 1, 0, 0, 1, 1])
        return b("Conv", joined, b("DequantizeLinear", w, np.float32(0.5)))

    found = agrees(block, (noise(1, 16, 6, 7) * 2).round() - 2, exactly=True, precision="fp8")
    assert found[-1].precision == "fp8"


def test_two_fp8_activations_multiply_in_fp8(gpu):
    def product(b, x, y):
        return b("MatMul", in_fp8(b, x, 0.5), in_fp8(b, y, 0.25))

    found = agrees(product, noise(2, 19, 40).round(), noise(2, 40, 21).round(), exactly=True, precision="fp8")
    assert found[-1].precision == "fp8"


def encoder(b, x):
    def linear(x, seed):
        return b("MatMul", x, np.random.default_rng(seed).normal(0, 0.15, (64, 64)).astype(np.float32))

    def heads(x, order):
        return b("Transpose", b("Reshape", x, [2, 21, 2, 32]), perm=order)

    y = b("LayerNormalization", x, np.ones(64, np.float32))
    scores = b("MatMul", heads(linear(y, 0), [0, 2, 1, 3]), heads(linear(y, 1), [0, 2, 3, 1]))
    mixed = b("MatMul", b("Softmax", b("Mul", scores, 0.17)), heads(linear(y, 2), [0, 2, 1, 3]))
    x = b("Add", x, linear(b("Reshape", b("Transpose", mixed, perm=[0, 2, 1, 3]), [2, 21, 64]), 3))
    return linear(b("Gelu", linear(x, 4)), 5)


def test_bf16_attention_is_one_kernel_and_agrees_with_the_simulation(gpu):
    model = model_of(encoder, x := noise(2, 21, 64))
    with checking_every_step(), running(model, "bf16") as call:
        assert_same(call(x), on_onnx_runtime(simulate(model, "bf16"), x), 0.04)
        (fused,) = [task for task in tasks(call.plan) if "attention" in task.launches[0].tactic]
        assert fused.precision == "bf16"


@pytest.mark.parametrize("kernel", ["first", pytest.param("triton", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("head", [16, 64, pytest.param(80, marks=pytest.mark.heavy)])
def test_attention_multiplies_queries_and_keys_in_fp8(gpu, head, kernel, monkeypatch):
    if kernel == "triton":
        monkeypatch.setattr(dispatch, "tactics", triton_flash.tactics)

    def attention(b, q, k, v):
        scores = b("MatMul", in_fp8(b, q, 0.02), in_fp8(b, b("Transpose", k, perm=[0, 1, 3, 2]), 0.03))
        return b("MatMul", b("Softmax", b("Mul", scores, head**-0.5)), v)

    def stored(b, q, k, v):
        return attention(
            b, *(b("Softmax", x) if x is v else b("LayerNormalization", x, ones) for x in (q, k, v))
        )

    ones, arrays = (
        np.ones(head, np.float32),
        [noise(1, 2, 70, head), noise(1, 2, 150, head), noise(2, 150, head)[None]],
    )
    model = model_of(stored, *arrays)
    with checking_every_step(), running(model, "fp8") as call:
        assert_same(call(*arrays), on_onnx_runtime(simulate(model, "fp8"), *arrays), 2e-3)
        assert "attention" in tasks(call.plan)[-1].launches[0].tactic
        assert [layer.precision for layer in call.plan.layers if layer.op == "MatMul"] == ["fp8", "fp16"]


@pytest.mark.parametrize(("max_drop", "scores"), [(0.5, "fp8"), (None, "fp16")])
def test_the_guard_decides_on_fp8_scores(interpreter, max_drop, scores):
    data = [noise(2, 21, 64) * (1 + n / 50) for n in range(12)]
    source, options = (
        ir.to_proto(model_of(encoder, data[0])),
        {"device": "cuda", "tune": False, "check": False},
    )
    with tk.build(source, precision="fp8", calibration=data, max_drop=max_drop, **options) as engine:
        products = [layer for layer in engine.report["layers"] if layer["macs"] == 2 * 2 * 21 * 21 * 32]
        assert [layer["precision"] for layer in products] == [scores, "fp16"]
        assert sum("attention" in task.launches[0].tactic for task in tasks(engine.data.cuda[0])) == 1


def test_every_step_of_an_fp8_layer_agrees_with_the_reference(gpu):
    with checking_every_step() as checked:
        plan_for(fp8_layer(CASES["3x3"])[0], "fp8")
    assert all(workload for _, workload in checked)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_calibrated_engine_computes_what_the_guard_measured(gpu, precision, tmp_path):
    data = [noise(2, 21, 64) * (1 + n / 50) for n in range(12)]
    source = ir.to_proto(model_of(encoder, data[0]))
    with tk.build(
        source, precision=precision, calibration=data, max_drop=0.5, device="cuda", tune=False
    ) as engine:
        found = engine.run(data[0])["y0"]
        engine.save(tmp_path / "engine.kiln")
        assert precision in {layer["precision"] for layer in engine.report["layers"] if layer["macs"]}
    with tk.load(tmp_path / "engine.kiln", device="simulator") as simulator:
        wanted = simulator.run(data[0])["y0"]
    assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("precision", "target", "others"),
    [("bf16", "sm_75", "fp32, fp16 or int8"), ("fp8", "sm_86", "bf16 or int8")],
)
def test_a_card_that_lacks_the_format_is_told_the_alternatives(precision, target, others):
    with pytest.raises(
        tk.OptionError, match=f"(?s){target} has no {precision.upper()}.*{others}.*--device cpu"
    ):
        tk.build("never read.onnx", precision=precision, targets=target, device="cpu")


def test_a_models_own_fp8_is_refused_for_a_card_that_lacks_it():
    with pytest.raises(tk.OptionError, match="sm_80 has no FP8, which needs sm_89"):
        plan_for(fp8_layer(CASES["1x1"])[0], "fp16", target="sm_80")
