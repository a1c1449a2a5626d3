"""Models from other quantizers: each operator keeps its meaning, and the report tells the truth."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorkiln as tk
from tests.support.gpu import PLACES, noise, place
from tests.support.samples import onnx_runtime_result

MS = "com.microsoft"
MORE_OUTPUTS = {"QEmbedLayerNormalization": ["lengths"], "DynamicQuantizeLinear": ["scale", "zero"]}
f32, u8, s8 = np.float32, np.uint8, np.int8


@pytest.fixture(params=["cpu", *PLACES])
def device(request):
    with place("gpu" if request.param == "cpu" else request.param):
        yield "cpu" if request.param == "cpu" else "cuda"


def integers(*shape, dtype=u8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


class Fed:
    """An operand that is an input of the model. Arrays are constants, and texts name results."""

    def __init__(self, array):
        self.array = array


def model_from(*steps):
    """Each step is (operator, operands, attributes), and gives `t0`, `t1` and so on. With its feeds."""
    nodes, constants, feeds = [], [], {}
    for number, (op, operands, attributes) in enumerate(steps):
        names = []
        for slot, given in enumerate(operands):
            names.append(given or "" if given is None or isinstance(given, str) else f"x{number}_{slot}")
            if isinstance(given, Fed):
                feeds[names[-1]] = given.array
            elif isinstance(given, np.ndarray | np.generic):
                constants.append(numpy_helper.from_array(np.asarray(given), names[-1]))
        domain, _, kind = op.rpartition(".")
        results = [f"t{number}", *MORE_OUTPUTS.get(kind, [])]
        nodes.append(helper.make_node(kind, names, results, f"n{number}", domain=domain, **attributes))
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for key, x in feeds.items()
    ]
    graph = helper.make_graph(
        nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, results)), constants
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(MS, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


A, B, Y = (f32(0.031), u8(120)), (f32(0.017), u8(90)), (f32(0.043), u8(131))
IMAGE, ROWS = Fed(integers(2, 6, 5, 4)), Fed(integers(3, 5, 16))
SUMS = (f32(1.3), u8(128))
BIAS = integers(8).astype(np.int32) * 40 - 5000
QKV = (ROWS, integers(16, 48), noise(48), f32(0.01), f32(0.002))
TABLES = (integers(30, 8), integers(9, 8), integers(2, 8), integers(8), integers(8)[::-1])
TOKENS = Fed(np.int32([[3, 29, 7, 0], [1, 2, 3, 4]])), Fed(np.int32([[0, 0, 1, 1], [0, 1, 1, 1]]))
OPERATORS = {
    "conv": ("QLinearConv", [IMAGE, *A, integers(8, 6, 3, 3), *B, *SUMS, BIAS], {"pads": [1, 1, 1, 1]}),
    "conv channels last": (
        f"{MS}.QLinearConv",
        [IMAGE, *A, integers(8, 4, 1, 1), *B, *Y],
        {"channels_last": 1},
    ),
    "matmul": ("QLinearMatMul", [ROWS, *A, integers(16, 8), *B, *SUMS], {}),
    "gemm": (
        f"{MS}.QGemm",
        [Fed(integers(3, 16)), *A, integers(8, 16), *B, BIAS, *SUMS],
        {"transB": 1, "alpha": 0.5},
    ),
    "gemm to float": (
        f"{MS}.QGemm",
        [Fed(integers(3, 16)), *A, integers(16, 8), abs(noise(8)), integers(8), BIAS],
        {},
    ),
    "add": (f"{MS}.QLinearAdd", [IMAGE, *A, integers(6, 1, 1), *B, *Y], {}),
    "mul": (f"{MS}.QLinearMul", [IMAGE, *A, IMAGE, *B, *Y], {}),
    "sigmoid": (f"{MS}.QLinearSigmoid", [IMAGE, *A, f32(1 / 256), u8(0)], {}),
    "leaky": (f"{MS}.QLinearLeakyRelu", [IMAGE, *A, *Y], {"alpha": 0.2}),
    "pool": (f"{MS}.QLinearAveragePool", [IMAGE, *A, *B], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    "global pool": (f"{MS}.QLinearGlobalAveragePool", [IMAGE, *A, *B], {"channels_last": 0}),
    "global pool channels last": (f"{MS}.QLinearGlobalAveragePool", [IMAGE, *A, *B], {"channels_last": 1}),
    "concat": (f"{MS}.QLinearConcat", [*Y, IMAGE, *A, IMAGE, *B], {"axis": 1}),
    "where": (f"{MS}.QLinearWhere", [Fed(integers(5, 4) > 99), IMAGE, *A, integers(4), *B, *Y], {}),
    "softmax": (f"{MS}.QLinearSoftmax", [IMAGE, *A, f32(0.0031), u8(0)], {"axis": 1, "opset": 13}),
    "old softmax": (f"{MS}.QLinearSoftmax", [IMAGE, *A, f32(1 / 256), u8(0)], {"axis": 2, "opset": 11}),
    "to float": (
        f"{MS}.MatMulIntegerToFloat",
        [ROWS, integers(16, 8), Fed(f32([0.02])), abs(noise(8)), Fed(u8([99])), integers(8), noise(8)],
        {},
    ),
    "dynamic": (f"{MS}.DynamicQuantizeMatMul", [Fed(noise(3, 5, 16)), integers(16, 8), *B, noise(8)], {}),
    "attention": (f"{MS}.QAttention", [*QKV, None, u8(120), u8(128)], {"num_heads": 2}),
    "attention with lengths": (
        f"{MS}.QAttention",
        [*QKV, Fed(np.int32([5, 2, 4])), u8(120), u8(128)],
        {"num_heads": 2},
    ),
    "attention with flags": (
        f"{MS}.QAttention",
        [*QKV, Fed(np.int32(integers(3, 5) > 60)), u8(120), u8(128)],
        {"num_heads": 4, "scale": 0.3},
    ),
    "embedding": (
        f"{MS}.QEmbedLayerNormalization",
        [
            *TOKENS,
            *TABLES,
            Fed(np.int32([[1, 1, 1, 0], [1, 1, 0, 0]])),
            *f32([1, 2, 3, 4, 5]) / 99,
            *integers(5),
        ],
        {"epsilon": 1e-5},
    ),
}


def build(model, device, **options):
    return tk.build(model, device=device, tune=False, **options)


@pytest.mark.heavy
@pytest.mark.parametrize("name", OPERATORS)
def test_a_fused_operator_keeps_its_meaning(device, name):
    model, feeds = model_from(OPERATORS[name])
    with build(model, device, strict=True) as engine:
        found, layers = engine.run(feeds), engine.report["layers"]
    for key, wanted in onnx_runtime_result(model, feeds).items():
        assert (found[key].dtype, found[key].shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":  # attention multiplies in FP16 on the GPU
            tolerance = 3e-3 if "attention" in name else 1e-5
            np.testing.assert_allclose(found[key], wanted, atol=tolerance * abs(wanted).max())
        else:  # a tie may fall either way
            error = abs(found[key].astype(int) - wanted)
            assert error.max() <= 1 and error.mean() < 0.03
    assert all(layer["precision"] == "int8" for layer in layers if layer["macs"] and layer["name"] == "n0")


def test_reduce_mean_which_onnx_runtime_has_no_kernel_for(device):
    model, feeds = model_from((f"{MS}.QLinearReduceMean", [IMAGE, *A, *B], {"axes": [2], "keepdims": 0}))
    with build(model, device, strict=True) as engine:
        mean = ((IMAGE.array.astype(f32) - A[1]) * A[0]).mean(2)
        np.testing.assert_allclose(engine.run(feeds)["t0"], np.clip(mean / B[0] + B[1], 0, 255), atol=0.501)


@pytest.mark.parametrize("where", ["cpu", "simulator"])
@pytest.mark.parametrize("constant", [True, False])
def test_the_cpu_sums_uint8_by_int8_without_saturating(where, constant):
    weights = np.full((64, 4), 127, s8)
    model, feeds = model_from(
        ("MatMulInteger", [Fed(np.full((2, 64), 255, u8)), weights if constant else Fed(weights)], {})
    )
    with build(model, where) as engine:
        np.testing.assert_array_equal(engine.run(feeds)["t0"], np.full((2, 4), 64 * 255 * 127))
        assert engine.report["int8_mac_fraction"] == 1


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("precision", "floats"), [(None, "fp32"), ("fp16", "fp16")])
def test_a_dynamic_model_is_the_same_on_the_gpu_and_in_the_simulator(where, precision, floats):
    model, feeds = model_from(
        ("MatMul", [Fed(noise(2, 5, 16)), noise(16, 32)], {}),
        ("DynamicQuantizeLinear", ["t0"], {}),
        ("MatMulInteger", ["t1", integers(32, 8), "zero", u8(131)], {}),
        ("Cast", ["t2"], {"to": onnx.TensorProto.FLOAT}),
        ("Mul", ["t3", "scale"], {}),
    )
    with place(where), build(model, "cuda", strict=True, precision=precision) as engine:
        found, stored, layers = engine.run(feeds)["t4"], engine.to_bytes(), engine.report["layers"]
    assert [layer["precision"] for layer in layers if layer["macs"]] == [floats, "int8"]
    np.testing.assert_allclose(found, tk.load(stored, "simulator").run(feeds)["t4"], rtol=1e-5)
    if floats == "fp32":
        np.testing.assert_allclose(found, onnx_runtime_result(model, feeds)["t4"], rtol=1e-5)


def two_layers(domain, dtype):
    """Q, DQ, Conv, Q, DQ, MaxPool, Conv."""
    params = f32(8 / np.iinfo(dtype).max), np.array(np.iinfo(dtype).max // 2, dtype)
    q, dq = (f"{domain}.{op}" for op in ("QuantizeLinear", "DequantizeLinear"))
    return model_from(
        (dq, [integers(16, 16, 1, 1, dtype=s8), f32(0.003), s8(0)], {}),
        (q, [Fed(noise(1, 16, 6, 6)), *params], {}),
        (dq, ["t1", *params], {}),
        ("Conv", ["t2", "t0"], {}),
        (q, ["t3", *params], {}),
        (dq, ["t4", *params], {}),
        ("MaxPool", ["t5"], {"kernel_shape": [2, 2]}),
        ("Conv", ["t6", "t0"], {}),
    )


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize(("domain", "dtype"), [(MS, "uint8"), (MS, "uint16"), (MS, "int16"), ("", "uint16")])
def test_q_and_dq_of_any_domain_and_width_run_in_one_segment(where, domain, dtype):
    model, feeds = two_layers(domain, dtype)
    with place(where), build(model, "cuda", strict=True) as engine:
        found, layers = engine.run(feeds)["t7"], engine.report["layers"]
        assert len(engine.data.cuda[0].segments) == 1
    step = 8 / np.iinfo(dtype).max
    np.testing.assert_allclose(found, onnx_runtime_result(model, feeds)["t7"], atol=step)
    first, pool, second = layers
    assert pool["output_type"] == dtype
    assert first["precision"] == second["precision"] == ("int8" if dtype == "uint8" else "fp32")
    assert ("16 bits" in first["reason"]) == (dtype != "uint8")


def test_weights_of_four_bits_run_in_int8(device):
    model, feeds = two_layers(MS, "uint8")
    for tensor, values in (
        (model.graph.initializer[0], integers(256) % 16),
        (model.graph.initializer[2], [8]),
    ):
        tensor.CopyFrom(helper.make_tensor(tensor.name, onnx.TensorProto.UINT4, tensor.dims, values))
    with build(model, device, strict=True) as engine:
        np.testing.assert_allclose(
            engine.run(feeds)["t7"], onnx_runtime_result(model, feeds)["t7"], atol=2e-3
        )
        assert [engine.report["layers"][0][key] for key in ("precision", "weight_type")] == ["int8", "uint4"]


def with_work_for_the_cpu():
    """Activations of four bits have no kernel, and nor have the weights of the middle MatMul, in E5M2."""
    grid = [f32(0.1), np.zeros((), "int4")]
    return model_from(
        ("MatMul", [Fed(noise(2, 8)), noise(8, 8)], {}),
        ("QuantizeLinear", ["t0", *grid], {}),
        ("DequantizeLinear", ["t1", *grid], {}),
        ("DequantizeLinear", [noise(8, 16).astype("float8_e5m2"), f32(0.5)], {}),
        ("MatMul", ["t2", "t3"], {}),
        ("MatMul", ["t4", noise(16, 4)], {}),
    )[0]


def test_all_that_runs_on_the_cpu_is_in_the_report_and_in_one_warning():
    with place("interpreter"), warnings.catch_warnings(record=True, action="always") as seen:
        report = build(with_work_for_the_cpu(), "cpu", targets=["sm_86", "sm_90"]).report
    on_cpu = {layer["name"]: layer["macs"] for layer in report["layers"] if layer["device"] == "cpu"}
    assert on_cpu == {"n1": 0, "n2": 0, "n3": 0, "n4": 2 * 8 * 16}
    assert (report["round_trips"], report["macs"]) == (1, 2 * (8 * 8 + 8 * 16 + 16 * 4))
    (message,) = [str(warning.message) for warning in seen if warning.category is tk.KilnWarning]
    assert "4 of its 6 layers on the CPU, with 50.0%" in message and "1 round trip" in message
    assert "'n4' (MatMul): no GPU kernel works on the type float8e5m2" in message


def test_strict_names_the_q_and_dq_nodes_that_it_refuses():
    with place("interpreter"), pytest.raises(tk.BuildError, match=r"n1 \(QuantizeLinear\): no GPU kernel"):
        build(with_work_for_the_cpu(), "cpu", targets="sm_86", strict=True)
