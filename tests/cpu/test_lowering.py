"""Integer kernels against the plain meaning of Q/DQ. With scales that are powers of two, both are exact."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tensorkiln.backends.cpu import compile_model, lower
from tensorkiln.backends.cpu.saturation import probe, risky_pairs
from tensorkiln.engine.weights import TensorStore
from tensorkiln.graph import clean
from tensorkiln.runtime import cpu
from tests.support.samples import model_from, onnx_runtime_result

F = np.float32
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
zero_points = st.one_of(st.integers(-128, 127).map(np.int8), st.integers(0, 255).map(np.uint8))
UNSIGNED = (np.uint8(0), np.uint8(0))
ENDINGS = {
    "float": "y = Identity(c)",
    "bytes": "q = QuantizeLinear(c, ys, yz)  y = DequantizeLinear(q, ys, yz)",
    "relu": "r = Relu(c)  q = QuantizeLinear(r, ys, yz)  y = DequantizeLinear(q, ys, yz)",
    "clip": "r = Clip(c, low, high)  q = QuantizeLinear(r, ys, yz)  y = DequantizeLinear(q, ys, yz)",
    "abs": "r = Abs(c)  q = QuantizeLinear(r, ys, yz)  y = DequantizeLinear(q, ys, yz)",
}


def layer(call, shape, weights, *, axis=0, ending="float", zeros=UNSIGNED, **constants):
    """Q/DQ, then `call` of `d` and the weights `f`, then `ending`. `shape` may have names."""
    channels = weights.shape[axis]
    defaults = {
        "xs": F(0.5),
        "ws": (2.0 ** -(np.arange(channels) % 3 + 4)).astype(F),
        "ys": F(16),
        "b": np.arange(channels, dtype=F) * 3 - 7,
        "low": F(-40),
        "high": F(300),
    }
    text = f"""(float[{", ".join(map(str, shape))}] x) => (y) {{
        xq = QuantizeLinear(x, xs, xz)
        d = DequantizeLinear(xq, xs, xz)
        f = DequantizeLinear<axis = {axis}>(w, ws)
        [product] c = {call}
        {ENDINGS[ending]}
    }}"""
    return model_from(text, w=weights, xz=zeros[0], yz=zeros[1], **defaults | constants)


def run(model, x):
    store = TensorStore()
    portable = clean(ir.from_proto(type(model).FromString(model.SerializeToString())))
    before = ir.to_proto(portable).SerializeToString()
    plan = lower(portable, store)
    assert ir.to_proto(portable).SerializeToString() == before
    precisions = {entry.name: entry.precision for entry in plan.layers}
    return cpu.CpuProgram(plan, store, threads=1).run({"x": x})["y"], precisions


def assert_exact(model, x, precision="int8"):
    found, precisions = run(model, x)
    np.testing.assert_array_equal(found, onnx_runtime_result(model, {"x": x})["y"], strict=True)
    assert precisions["product"] == precision


def random_bytes(*shape):
    return np.random.default_rng(0).integers(-127, 128, shape, dtype=np.int8)


def random_input(*shape):
    return np.random.default_rng(1).normal(0, 50, shape).astype(F)


@seeded
@given(st.data(), st.sampled_from(list(ENDINGS)), zero_points, zero_points, st.booleans())
def test_convolutions_of_any_geometry(data, ending, x_zero, y_zero, dynamic):
    axes = data.draw(st.integers(1, 3))
    kernel, strides, dilations, pads, size = (
        data.draw(st.lists(st.integers(low, high), min_size=count * axes, max_size=count * axes))
        for low, high, count in [(1, 3, 1), (1, 3, 1), (1, 2, 1), (0, 2, 2), (5, 8, 1)]
    )
    groups, depth = data.draw(st.sampled_from([(1, 1), (1, 3), (1, 16), (2, 8)]))
    padding = data.draw(st.sampled_from(["", "", "SAME_UPPER", "SAME_LOWER", "VALID"]))
    geometry = f'auto_pad = "{padding}"' if padding else f"pads = {pads}, dilations = {dilations}"
    shape = ["n", groups * depth, *([f"s{axis}" for axis in range(axes)] if dynamic else size)]
    call = f"Conv<{geometry}, strides = {strides}, group = {groups}>(d, f, b)"
    model = layer(call, shape, random_bytes(6, depth, *kernel), ending=ending, zeros=(x_zero, y_zero))
    assert_exact(model, random_input(2, groups * depth, *size))


@seeded
@given(st.data(), zero_points, st.booleans())
def test_transposed_convolutions(data, zero, dynamic):
    kernel, strides, dilations, pads, extra = (
        data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))
        for low, high, count in [(1, 4, 2), (1, 3, 2), (1, 2, 2), (0, 1, 4), (0, 1, 2)]
    )
    assume(all(np.less(extra, strides)))
    geometry = f"strides = {strides}, dilations = {dilations}, pads = {pads}, output_padding = {extra}"
    shape = ["n", 5, "h", "w"] if dynamic else [2, 5, 4, 3]
    model = layer(
        f"ConvTranspose<{geometry}>(d, f, b)", shape, random_bytes(5, 3, *kernel), axis=1, zeros=(zero,) * 2
    )
    assert_exact(model, random_input(2, 5, 4, 3))


@pytest.mark.parametrize(
    ("call", "shape", "weights", "axis"),
    [
        ("Gemm<transB = 1>(d, f, b)", (4, 33), (7, 33), 0),
        ("Gemm<transA = 1, alpha = 2.0, beta = 0.5>(d, f, b)", (33, 4), (33, 7), 1),
        ("MatMul(d, f)", (2, 5, 33), (33, 7), 1),
        ("MatMul(d, f)", (33,), (33, 7), 1),
        ("MatMul(d, f)", (2, 5, 33), (2, 33, 7), 2),
        ("MatMul(d, f)", (2, 512, 128), (128, 64), 1),
        ("MatMul(d, d)", (2, 9, 9), (1, 1), 0),
    ],
)
def test_matrix_products(call, shape, weights, axis):
    model = layer(call, shape, random_bytes(*weights), axis=axis, zeros=(np.int8(-9),) * 2)
    assert_exact(model, random_input(*shape))


@pytest.mark.parametrize(("ending", "precision"), [("relu", "int8"), ("abs", "fp32")])
def test_depthwise_convolutions_report_what_they_run_in(ending, precision):
    model = layer("Conv<group = 8>(d, f, b)", (1, 8, 6, 6), random_bytes(8, 1, 3, 3), ending=ending)
    assert_exact(model, random_input(1, 8, 6, 6), precision)


@pytest.mark.parametrize("ending", ["float", "bytes"])
def test_an_empty_batch(ending):
    model = layer(
        "Conv<pads = [1, 1, 1, 1]>(d, f)", ("n", 32, "h", "w"), random_bytes(32, 32, 3, 3), ending=ending
    )
    assert run(model, np.zeros((0, 32, 5, 5), F))[0].shape == (0, 32, 5, 5)


def test_d4_two_products_of_the_largest_bytes_sum_to_64770():
    model = layer("MatMul(d, f)", (1, 2), np.full((2, 1), 127, np.int8), axis=1, xs=F(1), ws=np.ones(1, F))
    assert run(model, np.full((1, 2), 255, F))[0].tolist() == [[64770]]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("ending", ["float", "bytes"])
@pytest.mark.parametrize(("first", "second"), [(255, 3), (255, 4), (129, 129), (129, 130), (255, 255)])
def test_sums_are_exact_on_both_sides_of_saturation(first, second, ending, sign):
    weights = np.zeros((32, 32, 3, 3), np.int8)
    weights[5, 6:8, 1, 2] = 127 * sign
    x = np.zeros((1, 32, 25, 25), F)
    x[0, 6:8, 24, 24] = first, second
    units = {
        "xs": F(1),
        "ws": np.ones(32, F),
        "ys": F(1),
        "b": np.full(32, 100 - sign * 127 * (first + second), F),
    }
    model = layer("Conv<pads = [1, 1, 1, 1]>(d, f, b)", x.shape, weights, ending=ending, **units)
    assert run(model, x)[0][0, 5, 24, 23] == 100


def test_padding_with_a_high_zero_point_does_not_saturate():
    weights, zeros = np.full((32, 32, 3, 3), 127, np.int8), (np.uint8(250), np.uint8(0))
    model = layer("Conv<pads = [1, 1, 1, 1]>(d, f)", (1, 32, 25, 25), weights, zeros=zeros)
    assert_exact(model, np.full((1, 32, 25, 25), -100, F))


def test_the_risky_pairs_overflow_exactly_when_some_pair_does():
    random = np.random.default_rng(0)
    filters = random.integers(-128, 128, (40, 6)).astype(np.int8)
    index, weights = risky_pairs(filters)
    assert len(index) < 30
    for peaks in random.integers(100, 180, (300, 6)):
        products = (filters * peaks).reshape(40, 3, 2)
        worst = max(np.maximum(products, 0).sum(axis=2).max(), np.maximum(-products, 0).sum(axis=2).max())
        assert (worst > 32767) == ((peaks.reshape(3, 2)[index] * weights).sum(axis=1).max() > 32767)


def test_the_probe_tells_whether_this_processor_saturates():
    text = "(uint8[4, 64] x) => (y) { y = MatMulInteger(x, w) }"
    sums = onnx_runtime_result(
        model_from(text, w=np.full((64, 16), 127, np.int8)), {"x": np.full((4, 64), 255, np.uint8)}
    )
    assert cpu.signed_weights_are_exact(probe()) == (sums["y"].min() == 64 * 255 * 127)


@pytest.mark.parametrize("ending", ["float", "relu"])
def test_the_variant_for_processors_that_do_not_saturate(monkeypatch, ending):
    monkeypatch.setattr(cpu, "signed_weights_are_exact", lambda _: True)
    model = layer(
        "Conv<pads = [1, 1, 1, 1]>(d, f, b)", (1, 32, 25, 25), random_bytes(32, 32, 3, 3), ending=ending
    )
    assert_exact(model, random_input(1, 32, 25, 25).clip(0, 60))


@pytest.mark.parametrize("weight_scale", [1e-9, 1e-12, 1e-30])
@pytest.mark.parametrize("ending", ["float", "bytes"])
def test_d3_a_bias_that_overflows_int32(ending, weight_scale):
    constants = {"ws": np.full(2, weight_scale, F), "b": np.array([5, -4.5], F), "ys": F(1 / 16)}
    zeros = (np.int8(0),) * 2
    model = layer(
        "Conv(d, f, b)", (1, 4, 3, 3), random_bytes(2, 4, 3, 3), ending=ending, zeros=zeros, **constants
    )
    found, precisions = run(model, random_input(1, 4, 3, 3))
    np.testing.assert_allclose(found.ravel(), [5, -4.5], atol=1e-3)
    assert precisions["product"] == "int8"


@pytest.mark.parametrize(
    "move",
    [
        "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2], ceil_mode = 1>(d)",
        "Concat<axis = 1>(d, d)",
        "DepthToSpace<blocksize = 2>(d)",
        'Resize<mode = "nearest">(d, , scales)',
        "Transpose<perm = [0, 2, 1, 3]>(d)",
        "Gather<axis = 2>(d, picks)",
    ],
)
def test_moves_work_on_the_bytes(move):
    constants = {"ys": F(0.5), "scales": np.array([1, 1, 2, 1.5], F), "picks": np.array([3, 0, 0])}
    model = layer(move, (1, 4, 6, 6), random_bytes(1), ending="bytes", zeros=(np.int8(20),) * 2, **constants)
    assert_exact(model, random_input(1, 4, 6, 6))


def test_int8_tensors_at_the_ends_of_the_graph():
    text = """(int8[1, 2, 1, 2] x) => (y) {
        d = DequantizeLinear(x, one, zero)
        f = DequantizeLinear(w, one)
        [product] c = Conv(d, f)
        y = QuantizeLinear(c, one, zero)
    }"""
    model = model_from(text, one=F(1), zero=np.int8(-3), w=np.ones((1, 2, 1, 1), np.int8))
    found, precisions = run(model, np.array([-128, 127, 100, 127], np.int8).reshape(1, 2, 1, 2))
    assert (found.dtype, found.ravel().tolist(), precisions["product"]) == (np.int8, [-25, 127], "int8")


def test_float_weights_between_dq_and_q_stay_float():
    text = """(float[1, 2, 1, 1] x) => (y) {
        q = QuantizeLinear(x, one)
        d = DequantizeLinear(q, one)
        [product] c = Conv(d, w)
        r = QuantizeLinear(c, one)
        y = DequantizeLinear(r, one)
    }"""
    model = model_from(text, one=F(1), w=np.array([1000, 0.5], F).reshape(1, 2, 1, 1))
    found, precisions = run(model, np.array([0, 200], F).reshape(1, 2, 1, 1))
    assert (found.item(), precisions["product"]) == (100, "fp32")


def test_each_reader_of_a_dequantized_tensor_gets_its_own_layout():
    """ONNX Runtime's transpose optimizer swaps the axes for one of two readers, and here raises no error."""
    model = model_from(
        """(float[1, h, w, 8] x, float[1, h, w, 8] other) => (float[1, 16, h, w] y, uint8[1, h, w, 8] v) {
            a = Transpose<perm = [0, 3, 1, 2]>(x)
            q = QuantizeLinear(a, scale, zero)
            v = Transpose<perm = [0, 2, 3, 1]>(q)
            d = DequantizeLinear(q, scale, zero)
            u = Transpose<perm = [0, 3, 1, 2]>(other)
            e = Add(d, u)
            y = Concat<axis = 1>(d, e)
        }""",
        scale=np.float32(0.01),
        zero=np.uint8(0),
    )
    feeds = dict(
        zip(["x", "other"], np.random.default_rng(0).random((2, 1, 8, 8, 8), np.float32), strict=True)
    )
    found = compile_model(ir.from_proto(model))(feeds)
    np.testing.assert_array_equal(found["y"], onnx_runtime_result(model, feeds)["y"])


@pytest.mark.parametrize("slopes", [(0.25, -3, 1), (0.25, 1.5, 1), (0.25, 0, 1)])
def test_prelu_keeps_every_value(slopes):
    x = np.tile(F([-np.inf, -2, -1e-3, 0, 3, np.inf, np.nan]), (3, 1))
    proto = model_from("(float[3, 7] x) => (float[3, 7] y) { y = PRelu(x, a) }", a=F(slopes)[:, None])
    found = compile_model(clean(ir.from_proto(proto)))({"x": x})["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.where(x < 0, x * F(slopes)[:, None], x))
