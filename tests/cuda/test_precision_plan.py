"""The GPU, the simulator and the guard's report all follow one precision plan."""

import json
import warnings

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.graph.precision import plan_precision, simulate
from tests.support.gpu import model_of, noise, on_onnx_runtime, requantized, run
from tests.support.quantization import images, residual
from tests.support.samples import command, decibels, model_from, onnx_runtime_result

TOKENS = noise(32, 16, 64)


def transformer_stream(offset):
    """A residual stream that lies far from zero, where FP16 has few digits left for what varies."""
    blocks = "".join(
        f"n{i} = LayerNormalization(h{i}, one) m{i} = MatMul(n{i}, w{i}) [add{i}] h{i + 1} = Add(h{i}, m{i}) "
        for i in range(4)
    )
    weights = {f"w{i}": np.random.default_rng(i).normal(0, 1 / 8, (64, 64)).astype("f") for i in range(4)}
    return model_from(
        f"""(float[n, 16, 64] x) => (float[n, 16, 64] y) {{
            [shift] h0 = Add(x, offset) {blocks} y = LayerNormalization(h4, one)
        }}""",
        offset=np.float32(offset),
        one=np.ones(64, np.float32),
        **weights,
    )


def overflowing():
    """Its inner value is 384,000, though no weight, input or output is beyond FP16."""
    return model_from(
        "(float[2, 64] x) => (float[2, 64] y) { a = Add(x, shift) b = MatMul(a, up) y = MatMul(b, down) }",
        shift=np.float32(60),
        up=np.full((64, 64), 100, np.float32),
        down=np.full((64, 64), 1e-3, np.float32),
    )


def snr_on(engine, device, model, x):
    with tk.load(engine.to_bytes(), device) as loaded:
        return decibels(loaded.run(x)["y"], onnx_runtime_result(model, {"x": x})["y"])


@pytest.mark.parametrize("offset", [100, 1000])
@pytest.mark.parametrize("built_on", ["cuda", "cpu"])
def test_the_guard_keeps_a_far_residual_stream_in_fp32(gpu, offset, built_on):
    model = transformer_stream(offset)
    options = {"device": built_on, "targets": "sm_90" if built_on == "cpu" else None, "tune": False}
    engine = tk.build(model, precision="fp16", calibration=TOKENS, max_drop=0.005, **options)
    found, accuracy = snr_on(engine, "cuda", model, TOKENS[:8]), engine.report["accuracy"]
    assert found > -20 * np.log10(0.005)
    assert abs(found - accuracy["snr_db"]) < 3
    layers = {layer["name"]: layer for layer in engine.report["layers"]}
    assert set(accuracy["kept_in_fp32"]) == {"shift", "add0", "add1", "add2"}
    assert (layers["add1"]["output_type"], layers["add1"]["precision"]) == ("fp32", "fp32")
    assert "guard" in layers["add1"]["reason"]
    assert {layer["precision"] for layer in layers.values() if layer["op"] == "MatMul"} == {"fp16"}


def test_a_loose_budget_reports_the_loss_that_the_gpu_has(gpu):
    model = transformer_stream(1000)
    engine = tk.build(model, precision="fp16", calibration=TOKENS, max_drop=0.5, device="cuda", tune=False)
    assert engine.report["accuracy"]["snr_db"] < 25
    assert abs(snr_on(engine, "cuda", model, TOKENS[:8]) - engine.report["accuracy"]["snr_db"]) < 1


def test_an_int8_engine_keeps_its_gemms_in_int8_beside_an_fp32_stream(gpu):
    model = transformer_stream(1000)
    engine = tk.build(model, calibration=TOKENS, device="cuda", tune=False)
    assert engine.report["int8_mac_fraction"] == 1
    assert "shift" in engine.report["accuracy"]["kept_in_fp32"]
    assert abs(snr_on(engine, "cuda", model, TOKENS[:8]) - engine.report["accuracy"]["snr_db"]) < 3


def test_the_users_metric_sees_the_gpus_arithmetic():
    model = transformer_stream(1000)
    truth = onnx_runtime_result(model, {"x": TOKENS})["y"]

    def metric(engine):
        return min(decibels(engine.run(TOKENS)["y"], truth), 50)

    engine = tk.build(model, precision="fp16", metric=metric, device="cpu", check=False)
    assert snr_on(engine, "simulator", model, TOKENS) > 49


def branching(b, x):
    """Tensors that fuse, that are stored, and that are both."""
    a = b("Relu", b("Conv", x, noise(16, 8, 3, 3) / 8, noise(16), pads=[1] * 4))
    gate = b("Sigmoid", b("Conv", b("GlobalAveragePool", a), noise(16, 16, 1, 1)))
    c = b("Conv", b("Mul", a, gate), noise(16, 1, 3, 3), group=16, pads=[1] * 4)
    pooled = b("MaxPool", a, kernel_shape=[3, 3], pads=[1] * 4)
    joined = b("Concat", b("Mul", c, b("Sigmoid", c)), b("Add", pooled, 300.0), axis=1)
    total = b("Add", b("Conv", joined, noise(8, 32, 1, 1)), b("Conv", a, noise(8, 16, 1, 1)))
    return b("Conv", b("InstanceNormalization", total, noise(8), noise(8)), noise(4, 8, 1, 1))


def test_the_gpu_rounds_where_the_simulator_does(gpu):
    x = noise(2, 8, 9, 9)
    model = model_of(branching, x)
    (found,), (exact,) = run(model, x, precision="fp16"), on_onnx_runtime(model, x)
    (simulated,) = on_onnx_runtime(simulate(model, "fp16"), x)
    assert decibels(found, simulated) > decibels(found, exact) + 12


def test_a_sum_with_a_quantized_shortcut_is_not_rounded_on_its_way():
    def block(b, x):
        main, shortcut = (b("Conv", x, noise(8, 8, size, size), pads=[size // 2] * 4) for size in (3, 1))
        total = b("Relu", b("Add", main, requantized(b, shortcut, 0.1)))
        return b("Conv", requantized(b, total, 0.1), noise(4, 8, 1, 1))

    assert plan_precision(model_of(block, noise(1, 8, 4, 4)), "int8").half == {}


def test_the_simulator_shows_an_overflow_that_the_cpu_hides(tmp_path):
    model, x = overflowing(), np.zeros((2, 64), np.float32)
    with pytest.warns(tk.KilnWarning, match="In FP16.*infinity"):
        engine = tk.build(model, precision="fp16", device="cpu")
    assert engine.report["check"]["status"] == "inconclusive"
    assert np.isfinite(engine.run(x)["y"]).all()
    with tk.load(engine.to_bytes(), "simulator") as simulator:
        assert np.isinf(simulator.run(x)["y"]).all()
        assert simulator.to_bytes() == engine.to_bytes()

    engine.save(tmp_path / "e.kiln")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    line = ["compare", tmp_path / "e.kiln", tmp_path / "m.onnx", "--data", tmp_path / "x.npy", "--json"]
    with warnings.catch_warnings(action="ignore"):
        auto, cpu = (json.loads(command(*line, *more).out) for more in ([], ["--device", "cpu"]))
    assert auto["outputs"][0]["snr_db"] < 0 < 50 < cpu["outputs"][0]["snr_db"]
    assert cpu["layers"][0]["snr_db"] < 0


@pytest.mark.heavy
def test_the_check_says_which_plans_it_ran(interpreter, tmp_path):
    options = {"targets": ["sm_86", "sm_90"], "tune": False, "calibration": images(12, 3, 24, 24)}
    plans = tk.build(residual(), device="cuda", **options).report["check"]["plans"]
    assert plans == {"cpu": "not run", "sm_86": "compiled only", "sm_90": "run"}
    tk.build(residual(), device="cpu", save_to=tmp_path / "e.kiln", **options)
    assert "cpu run, sm_86 compiled only, sm_90 compiled only" in command("inspect", tmp_path / "e.kiln").out
    assert tk.load(tmp_path / "e.kiln", "cpu", recompile=True).report["check"]["plans"] == {"cpu": "not run"}


def test_the_simulator_is_not_taken_for_the_cpus_plan(tmp_path):
    model, x = residual(), images(2, 3, 24, 24)
    engine = tk.build(model, precision="fp16", device="simulator", save_to=tmp_path / "e.kiln")
    assert engine.report["check"]["plans"] == {"cpu": "not run", "simulator": "run"}
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    line = ["compare", tmp_path / "e.kiln", tmp_path / "m.onnx", "--data", tmp_path / "x.npy", "--json"]
    layers = json.loads(command(*line, "--device", "simulator").out)["layers"]
    assert {layer["precision"] for layer in layers if layer["op"] == "Conv"} == {"fp16"}


@pytest.mark.parametrize("scale", [0.1, 0.3, 1 / 255])
@pytest.mark.parametrize(("zero", "dtype"), [(0, "int8"), (3, "int8"), (128, "uint8")])
def test_a_models_own_quantize_rounds_ties_as_onnx_says(gpu, scale, zero, dtype):
    x = (np.arange(-128, 128, dtype=np.float32) + 0.5) * np.float32(scale)
    model = model_of(lambda b, x: requantized(b, x, scale, zero, dtype), x)
    with tk.build(model, device="cuda", tune=False) as engine:
        np.testing.assert_array_equal(engine.run(x)["y0"], on_onnx_runtime(model, x)[0])


def test_a_dump_has_every_stage(interpreter, tmp_path):
    tk.build(residual(), calibration=images(12, 3, 24, 24), targets="sm_86", device="cpu", dump=tmp_path)
    graphs, stages = (sorted((tmp_path / folder).glob("*.txt")) for folder in ("graph", "sm_86"))
    assert ["QuantizeLinear" in path.read_text() for path in graphs] == [False, False, True, True]
    assert [path.name for path in stages[:4:3]] == ["01-lower.ir.txt", "04-fuse_epilogues.ir.txt"]
    assert len(stages[3].read_text()) < len(stages[0].read_text())
    assert any("tl.dot(" in path.read_text() for path in (tmp_path / "sm_86/kernels").glob("*.py"))
    with pytest.raises(tk.WriteError, match="Dump into another folder"):
        tk.build(residual(), device="cpu", dump=graphs[0])


@pytest.mark.parametrize("equation", ["bsd,de->bse", "...d,de->...e", "...d,de"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_einsum_counts_as_the_gemm_that_it_is(interpreter, equation, device):
    model = model_of(lambda b, x: b("Einsum", x, noise(16, 24), equation=equation), noise(2, 8, 16))
    (layer,) = tk.build(model, precision="fp16", device=device, tune=False).report["layers"]
    assert (layer["macs"], layer["precision"]) == (2 * 8 * 16 * 24, "fp16" if device == "cuda" else "fp32")
