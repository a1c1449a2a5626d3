"""What ends up in one kernel. Whole numbers keep every precision exact."""

import numpy as np
import pytest

from tests.support.convolutions import CASES, int8_layer
from tests.support.gpu import agrees, model_of, plan_for, requantized, run, tasks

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
