"""What ends up in one kernel. Whole numbers keep every precision exact."""

import numpy as np
import pytest

from tests.support.convolutions import CASES, int8_layer
from tests.support.gpu import agrees, model_of, on_onnx_runtime, plan_for, requantized, run, tasks

RANDOM = np.random.default_rng(0)
X = RANDOM.integers(-3, 4, (2, 16, 12, 14)).astype(np.float32)


def conv(b, x, outputs=16, channels=16, **attributes):
    weights = RANDOM.integers(-2, 3, (outputs, channels, 1, 1), np.int8)
    return b("Conv", x, b("DequantizeLinear", weights, np.float32(0.5)), **attributes)


def quantized(b, x):
    return requantized(b, x, 1, 0, "uint8")


def projection(b, x):
    x = quantized(b, x)
    main = conv(b, quantized(b, b("Relu", conv(b, x))), strides=[2, 2])
    return quantized(b, b("Relu", b("Add", main, requantized(b, conv(b, x, strides=[2, 2]), 1))))


def joined(b, x):
    x = quantized(b, x)
    left, right = (quantized(b, b("Relu", conv(b, x))) for _ in range(2))
    return conv(b, quantized(b, b("Concat", left, right, axis=1)), channels=32)


def shuffled(b, x):
    y = b("Reshape", conv(b, quantized(b, x), 18), np.array([2, 2, 3, 3, 12, 14]))
    return b("Reshape", b("Transpose", y, perm=[0, 1, 4, 2, 5, 3]), np.array([2, 2, 36, 42]))


def two_outputs(b, x):
    y = b("Relu", conv(b, quantized(b, x)))
    return y, b("Neg", y)


@pytest.mark.parametrize(
    ("network", "kernels"), [(projection, 3), (joined, 4), (shuffled, 2), (two_outputs, 2)]
)
def test_only_the_input_and_the_convolutions_need_kernels(gpu, network, kernels):
    assert len(agrees(network, X, precision="int8", exactly=True)) == kernels


def test_a_residual_joins_the_convolution_that_would_store_floats(interpreter):
    found = tasks(plan_for(model_of(projection, X), "int8", target="sm_80"))
    assert {"/Add", "/Conv_1"} <= set(found[-1].layers)


def test_a_reader_that_needs_a_later_result_waits_for_it(gpu):
    def squeeze_and_excite(b, x):
        y = conv(b, x)
        return b("Mul", y, b("GlobalMaxPool", y))

    assert len(agrees(squeeze_and_excite, X, exactly=True)) == 4


@pytest.mark.parametrize("name", ["3x3", "stem"])
def test_int8_is_exact_with_no_tensor_cores(interpreter, name):
    model, inputs, expected = int8_layer(CASES[name])
    np.testing.assert_array_equal(run(model, *inputs, precision="int8", target="sm_61")[0], expected)


@pytest.mark.parametrize("op", ["MaxPool", "Conv"])
def test_a_negative_fill_reaches_every_byte_of_a_vector(gpu, op):
    def network(b, x):
        y = quantized(b, b("Relu", conv(b, quantized(b, x), 64)))
        if op == "MaxPool":
            y = b("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4)
        else:
            weights = b("DequantizeLinear", np.ones((64, 1, 3, 3), np.int8), np.float32(1))
            y = b("Conv", y, weights, group=64, pads=[1] * 4)
        return conv(b, quantized(b, y), channels=64)

    x = RANDOM.integers(-3, 4, (8, 16, 48, 48) if gpu == "gpu" else (1, 16, 4, 5)).astype(np.float32)
    agrees(network, x, precision="int8", exactly=True)


def test_two_readers_of_one_tensor_share_a_kernel(gpu):
    def halves(b, x):
        y = b("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        return [b("MaxPool", y, kernel_shape=[2, 2]), b("AveragePool", y, kernel_shape=[2, 2])]

    assert len(agrees(halves, X, exactly=True)) == 2


def test_a_sibling_that_is_scattered_into_later_keeps_its_order(gpu):
    def scattered(b, x):
        y = b("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        return [b("ScatterND", y, np.array([[1, row]]), X[0, :1] + row) for row in (2, 5)]

    agrees(scattered, X, exactly=True)


@pytest.mark.parametrize("window", [(2, 2), (5, 3)])
def test_unpooling_of_disjoint_windows_clears_nothing(gpu, window):
    def network(b, x):
        settings = {"kernel_shape": window, "strides": window}
        y, places = b.node("MaxPool", [x], settings, outputs=2).outputs
        result = b("MaxUnpool", b("Neg", y), places, np.array(X.shape), **settings)
        result.shape = x.shape
        return result

    distinct = RANDOM.permutation(X.size).reshape(X.shape).astype(np.float32)
    assert sum("/MaxUnpool" in task.layers for task in agrees(network, distinct, exactly=True)) == 1


@pytest.mark.parametrize("reach", [0.5, 6, 100])
def test_silu_ahead_of_int8_is_one_level_off_at_most_and_rarely(gpu, reach):
    """Sums go from -3 × `reach` to 3 × `reach` and beyond, so the narrow range meets far negative ones."""

    def network(b, x):
        weights = b(
            "DequantizeLinear", RANDOM.integers(-9, 10, (32, 16, 1, 1), np.int8), np.float32(reach / 43)
        )
        y = b("Conv", quantized(b, x), weights, RANDOM.random(32, np.float32))
        return b("QuantizeLinear", b("Mul", y, b("Sigmoid", y)), np.float32(0.011), np.int8(-101))

    model = model_of(network, X)
    (found,), (wanted,) = run(model, X, precision="int8"), on_onnx_runtime(model, X)
    assert np.abs(found.astype(int) - wanted).max() <= 1
    assert np.mean(found != wanted) < 0.01
    assert len(np.unique(wanted)) > 30
