"""BF16 and FP8 builds, and models that bring FP8, four bits or blocks of their own."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

import tensorkiln as tk
import tensorkiln.compat.tensorrt as trt
from tensorkiln.engine.dtypes import ENCODED, DType
from tensorkiln.engine.encoding import CODINGS, decode, encode
from tensorkiln.runtime.cpu import onnx_runtime
from tests.quantize.test_export_and_compare import command
from tests.quantize.test_prequantized import MS, Fed, device, integers, model_from  # noqa: F401
from tests.support.gpu import noise
from tests.support.graphs import run_plainly
from tests.support.quantization import build, chain, images, residual, snr
from tests.support.samples import onnx_runtime_result
from tests.support.trt import Calibrator, Session, normal, small_model

FP8, f32 = DType.FLOAT8, np.float32
pytestmark = pytest.mark.filterwarnings("ignore:divide by zero")  # the SNR of an exact result
DATA = images(24, 3, 24, 24)


def products(engine, *keys):
    return [tuple(layer[key] for key in keys) for layer in engine.report["layers"] if layer["macs"]]


@pytest.mark.parametrize("dtype", ENCODED)
def test_every_bit_pattern_decodes_to_its_value(dtype):
    bits, plain = CODINGS[dtype]
    values = np.arange(2**dtype.bits).astype(bits).view(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(decode(encode(values), dtype), values.astype(plain))


@pytest.fixture(scope="module")
def fp8_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp8")
    onnx.save(residual(), folder / "model.onnx")
    np.save(folder / "data.npy", DATA)
    build(residual(), DATA, precision="fp8", max_drop=1).save(folder / "model.kiln")
    return folder


def test_fp8_is_calibrated_measured_and_reported(fp8_files, capsys):
    with tk.load(fp8_files / "model.kiln", device="cpu") as engine:
        report, (found,) = engine.report, engine.run(DATA).values()
    assert (report["precision"], report["int8_mac_fraction"]) == ("fp8", 0)
    assert report["fp8_mac_fraction"] > 0.9 and report["calibration"]["ranges"]
    assert 20 < snr(found, run_plainly(residual(), {"x": DATA})[0]) < 50
    assert "of multiply-accumulates in FP8" in command(capsys, "inspect", fp8_files / "model.kiln")[1]
    files = [fp8_files / name for name in ("model.kiln", "model.onnx")]
    status, text, _ = command(capsys, "compare", *files, "--data", fp8_files / "data.npy", "--json")
    assert status == 0 and "fp8" in {layer["precision"] for layer in json.loads(text)["layers"]}


def test_no_residual_reads_fp8(fp8_files):
    from tests.support.quantization import portable

    with tk.load(fp8_files / "model.kiln", device="cpu") as engine:
        sums = [node for node in portable(engine).graph if node.op_type == "Add"]
    assert sums and all(
        value.producer().op_type != "DequantizeLinear" for add in sums for value in add.inputs
    )


@pytest.mark.parametrize("runtime", ["tensorrt", "onnxruntime"])
def test_an_fp8_export_computes_what_the_engine_does(fp8_files, runtime, capsys):
    path = fp8_files / f"{runtime}.onnx"
    assert command(capsys, "export", fp8_files / "model.kiln", "--onnx", path, "--for", runtime)[0] == 0
    onnx.checker.check_model(path, full_check=True)
    with tk.load(fp8_files / "model.kiln", device="cpu") as engine, build(path) as again:
        (wanted,) = engine.run(DATA).values()
        assert (again.precision, again.report["fp8_mac_fraction"]) == (
            "fp8",
            engine.report["fp8_mac_fraction"],
        )
    assert snr(run_plainly(onnx.load(path), {"x": DATA})[0], wanted) > 40
    if runtime == "onnxruntime":  # with its own rewrites
        assert snr(onnx_runtime().InferenceSession(path).run(None, {"x": DATA})[0], wanted) > 40


def test_the_guard_moves_fp8_layers_to_float_for_a_tight_budget():
    truth = run_plainly(residual(), {"x": DATA})[0]

    def metric(engine):
        return min(snr(next(iter(engine.run(DATA).values())), truth), 100)

    with build(residual(), DATA, precision="fp8", method="minmax", metric=metric, max_drop=100) as loose:
        reached = loose.report["accuracy"]["metric"]["engine"]
    with build(
        residual(), DATA, precision="fp8", method="minmax", metric=metric, max_drop=97 - reached
    ) as tight:
        assert tight.report["accuracy"]["moved_to_float"] and metric(tight) > reached + 2.5
        assert 0 < tight.report["fp8_mac_fraction"] < loose.report["fp8_mac_fraction"]


def test_fp8_needs_ranges_and_takes_a_cache(tmp_path):
    with pytest.raises(tk.CalibrationError, match="FP8 needs calibration data"):
        build(chain(), precision="fp8")
    build(residual(), DATA, precision="int8", method="minmax", cache=tmp_path / "cache").close()
    with build(residual(), precision="fp8", cache=tmp_path / "cache", check=False) as engine:
        assert snr(next(iter(engine.run(DATA).values())), run_plainly(residual(), {"x": DATA})[0]) > 18


def test_bf16_holds_what_overflows_fp16_in_half_the_bytes(tmp_path):
    model, feeds = model_from(
        ("MatMul", [Fed(noise(4, 64)), noise(64, 128) * 1e6], {}),
        ("Relu", ["t0"], {}),
        ("MatMul", ["t1", noise(128, 96)], {}),
    )
    with build(model, precision="bf16", save_to=tmp_path / "e.kiln") as engine:
        assert products(engine, "precision") == [("bf16",)] * 2
        assert engine.report["memory"]["weights"] == 2 * 128 * (64 + 96)
    with tk.load(tmp_path / "e.kiln", device="simulator") as engine:
        assert 40 < snr(engine.run(feeds)["t2"], onnx_runtime_result(model, feeds)["t2"]) < 55


def fp8_linear(domain=""):
    """As ModelOpt exports one: the weights are floats, and are transposed after their Q and DQ."""
    zero = [] if domain else [np.zeros((), FP8)]
    q, dq = (f"{domain}{kind}" for kind in ("QuantizeLinear", "DequantizeLinear"))
    model, feeds = model_from(
        (q, [Fed(noise(3, 5, 40)), f32(0.011), *zero], {}),
        (dq, ["t0", f32(0.011), *zero], {}),
        (q, [noise(24, 40), f32(0.009), *zero], {}),
        (dq, ["t2", f32(0.009), *zero], {}),
        ("Transpose", ["t3"], {"perm": [1, 0]}),
        ("MatMul", ["t1", "t4"], {}),
    )
    if domain:
        model.opset_import[0].version = 17
        model.opset_import.append(helper.make_opsetid("trt", 1))
        model.graph.value_info.append(helper.make_tensor_value_info("t0", onnx.TensorProto.UINT8, (3, 5, 40)))
    return model, feeds


@pytest.mark.parametrize("domain", ["", "trt.TRT_FP8"])
def test_a_model_with_fp8_q_and_dq_runs_in_fp8(device, domain):  # noqa: F811
    model, feeds = fp8_linear(domain)
    with tk.build(model, device=device, tune=False, strict=True) as engine:
        assert snr(engine.run(feeds)["t5"], run_plainly(fp8_linear()[0], feeds)[0]) > 65
        assert (engine.precision, engine.report["fp8_mac_fraction"]) == ("fp8", 1)
        assert engine.report["check"]["status"] == "passed"


def test_a_relu_ahead_of_fp8_is_not_lost():
    grid = [f32(0.5), np.zeros((), FP8)]
    steps = ("QuantizeLinear", ["t0", *grid], {}), ("DequantizeLinear", ["t1", *grid], {})
    model, feeds = model_from(("Relu", [Fed(f32([-3, 2]))], {}), *steps)
    with build(model) as engine:
        assert (engine.run(feeds)["t2"].tolist(), engine.report["check"]["status"]) == ([0, 2], "passed")


def test_a_models_own_format_is_not_reported_as_another():
    with pytest.warns(tk.KilnWarning, match="the engine is fp8, and not int8"):
        assert build(fp8_linear()[0], precision="int8").precision == "fp8"


def nbits(bits=4, depth=128, zeros=True):
    blocks = -(-depth // 32)
    tables = [abs(noise(48 * blocks)) / 9, integers(48 * -(-blocks * bits // 8)) if zeros else None]
    sizes = {"K": depth, "N": 48, "bits": bits, "block_size": 32}
    operands = [Fed(noise(2, 3, depth)), integers(48, blocks, 4 * bits), *tables, None, noise(48)]
    return model_from((f"{MS}.MatMulNBits", operands, sizes))


def blocked(dtype, *steps):
    levels = (noise(100, 48) * 3).clip(-7, 7).astype(dtype)
    blocks = {"axis": 0, "block_size": 16}
    return model_from(("DequantizeLinear", [levels, abs(noise(7, 48))], blocks), *steps)


def fake_quantized():
    blocks, tables = {"axis": 0, "block_size": 16}, [np.full((4, 48), 0.4, f32), np.zeros((4, 48), "int4")]
    return model_from(
        ("QuantizeLinear", [noise(64, 48), *tables], blocks),
        ("DequantizeLinear", ["t0", *tables], blocks),
        ("MatMul", [Fed(noise(5, 64)), "t1"], {}),
    )


PRODUCT = ("MatMul", [Fed(noise(5, 100)), "t0"], {})
COMPRESSED = {
    "MatMulNBits": (nbits, "uint4"),
    "MatMulNBits, ragged and symmetric": (lambda: nbits(depth=80, zeros=False), "uint4"),
    "MatMulNBits of 8": (lambda: nbits(8), "uint8"),
    "int4 in blocks": (lambda: blocked("int4", PRODUCT), "int4"),
    "int8 in blocks": (lambda: blocked("int8", PRODUCT), "int8"),
    "fp8 in blocks": (lambda: blocked(FP8, PRODUCT), "fp8"),
    "floats to int4": (fake_quantized, "int4"),
}


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_weights_run_anywhere_under_their_true_type(device, name, tmp_path):  # noqa: F811
    make, dtype = COMPRESSED[name]
    model, feeds = make()
    tk.build(model, device=device, tune=False, strict=True, save_to=tmp_path / "e.kiln").close()
    with tk.load(tmp_path / "e.kiln", device=device) as engine:
        assert snr(next(iter(engine.run(feeds).values())), run_plainly(model, feeds)[0]) > 60
        assert products(engine, "weight_type", "device") == [(dtype, device)]
        assert (engine.precision, engine.report["int8_mac_fraction"]) == ("fp16", 0)
        assert max(array.nbytes for array in engine.data.tensors.values()) <= 128 * 48 * int(dtype[-1]) // 8


def test_a_table_of_four_bits_and_activations_in_blocks(device):  # noqa: F811
    grid, blocks = [np.full((3, 3), 0.25, f32), np.zeros((3, 3), np.int8)], {"axis": 1, "block_size": 16}
    model, feeds = blocked(
        "int4",
        ("Gather", ["t0", Fed(np.array([7, 99, 0]))], {}),
        ("QuantizeLinear", ["t1", *grid], blocks),
        ("DequantizeLinear", ["t2", *grid], blocks),
    )
    with tk.build(model, precision="fp32", device=device, tune=False, strict=True) as engine:
        np.testing.assert_array_equal(engine.run(feeds)["t3"], run_plainly(model, feeds)[0])


@pytest.mark.parametrize("packed", [True, False])
def test_onnx_runtimes_table_in_blocks(device, packed):  # noqa: F811
    levels = integers(9, 32) if packed else (integers(9, 64) % 16).astype("uint4")
    operands = [levels, Fed(np.array([[7, 0, 8]])), abs(noise(9, 4))]
    model, feeds = model_from((f"{MS}.GatherBlockQuantized", operands, {"block_size": 16}))
    with tk.build(model, device=device, tune=False, strict=True) as engine:
        np.testing.assert_array_equal(engine.run(feeds)["t0"], run_plainly(model, feeds)[0])
        assert [layer["weight_type"] for layer in engine.report["layers"]] == ["uint4"]


def test_the_check_is_not_misled_by_matmul_nbits_rounding_its_activations():
    model, _ = nbits()
    model.graph.node[0].attribute.append(helper.make_attribute("accuracy_level", 4))
    assert max(build(model, precision="fp32").report["check"]["relative_error"].values()) < 1e-5


@pytest.mark.parametrize(
    "step",
    [
        ("DequantizeLinear", [np.ones((4, 16), ir.DataType.FLOAT4E2M1.numpy()), f32(0.5)], {}),
        ("trt.TRT_FP4DynamicQuantize", [Fed(noise(4, 16)), f32(1)], {"block_size": 16}),
    ],
)
def test_fp4_is_refused_as_fp4(step):
    model, _ = model_from(step)
    model.opset_import[0].version, model.ir_version = 23, 11
    model.opset_import.append(helper.make_opsetid("trt", 1))
    with pytest.raises(tk.ModelError, match=r"(?s)'n0'.*no FP4 kernels.*FP8, INT8 or INT4"):
        build(model)


@pytest.mark.parametrize(
    ("flags", "precision"),
    [("BF16", "bf16"), ("BF16 FP16", "fp16"), ("FP8 INT4 FP16", "fp16"), ("FP8", "fp8")],
)
def test_tensorrts_flags_choose_the_precision(flags, precision):
    session = Session(model=small_model(3))
    for flag in flags.split():
        session.config.set_flag(trt.BuilderFlag[flag])
    if precision == "fp8":
        session.config.int8_calibrator = Calibrator([normal(3, 3, 12, 12, seed=n) for n in range(4)])
    assert session.build().kiln.precision == precision


def test_tensorrt_parses_a_modelopt_export():
    session = Session(model=fp8_linear("trt.TRT_FP8")[0])
    session.config.set_flag(trt.BuilderFlag.FP8)
    assert session.build().kiln.report["fp8_mac_fraction"] == 1
