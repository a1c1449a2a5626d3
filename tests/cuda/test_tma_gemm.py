"""Hopper's TMA GEMM: its tensor maps and epilogues on the host, and the whole of it on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.kernels.gemm import dispatch, sm90_tma
from tensorkiln.backends.cuda.kernels.gemm.sm90_tma import Tactic
from tensorkiln.backends.cuda.kernels.gemm.sm90_tma_split import Tactic as Streamed
from tensorkiln.backends.cuda.pipeline import steps_of
from tensorkiln.backends.cuda.targets import find_target
from tensorkiln.engine.cuda_plan import Persistence
from tensorkiln.engine.schema import ShapeRange
from tests.support.convolutions import Case, float_layer, int8_layer
from tests.support.gpu import model_of, noise, on_onnx_runtime, requantized, running, tasks

pytestmark = pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")


@contextlib.contextmanager
def taking(tactic):
    """Two blocks share all the tiles, so that the ring buffer goes round."""
    with (
        mock.patch.object(dispatch, "tactics", lambda *_: [tactic]),
        mock.patch.object(Persistence, "blocks", lambda self, wanted, _: min(wanted, 2)),
    ):
        yield


def two_layers(precision):
    """Small whole numbers, so that FP16 is exact too. No tile divides K."""
    random = np.random.default_rng(0)
    first, second = (random.integers(-1, 2, shape, np.int8) for shape in ((208, 448), (448, 448)))

    def function(b, x):
        def linear(x, weights):
            product = b("MatMul", x, b("DequantizeLinear", weights, np.float32(0.25)))
            return b("Add", product, random.integers(-9, 9, 448).astype(np.float32))

        def stored(x):
            return requantized(b, x, 0.5, -20) if precision == "int8" else x

        skip = stored(b("Relu", linear(stored(x), first)))
        return b("Add", linear(skip, second), skip)

    return function


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("precision", "tactic"),
    [
        ("fp16", Tactic(2, 2, 128, ping_pong=True, row_blocks=2)),
        ("int8", Tactic(2, 2, 128, ping_pong=True, column_blocks=2)),
        ("fp16", Tactic(2, 1, 256, ping_pong=False, column_blocks=2)),
        ("int8", Tactic(2, 1, 192, ping_pong=True)),
    ],
    ids=str,
)
def test_layers_of_any_number_of_rows_are_exact(where, precision, tactic):
    model = model_of(two_layers(precision), (noise(1), ["n", 67, 208]))
    ranges = {"x0": ShapeRange((1, 67, 208), (4, 67, 208), (9, 67, 208))}
    with taking(tactic), running(model, precision, ranges=ranges) as call:
        assert [task.launches[0].tactic for task in tasks(call.plan)[1:]] == [str(tactic)] * 2
        for batch in (1, 6):
            x = np.random.default_rng(batch).integers(-1, 2, (batch, 67, 208)).astype(np.float32)
            np.testing.assert_array_equal(call(x)[0], on_onnx_runtime(model, x)[0])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("precision", "tactic"),
    [("fp16", Streamed(1, 1, 96, 128, False, 2, 7, 3)), ("int8", Streamed(2, 1, 64, 128, False, 4, 2, 2))],
    ids=str,
)
def test_a_long_k_is_split_and_streamed(where, precision, tactic):
    random = np.random.default_rng(0)
    weights, x = (
        random.integers(-1, 2, (880, 128), np.int8),
        random.integers(-1, 2, (150, 880)).astype(np.float32),
    )

    def function(b, x):
        x = requantized(b, x, 0.5, 3) if precision == "int8" else x
        return b("MatMul", x, b("DequantizeLinear", weights, np.float32(0.25)))

    with taking(tactic), running(model_of(function, x), precision) as call:
        np.testing.assert_array_equal(call(x)[0], x @ weights / 4)


@pytest.mark.parametrize(("window", "stride", "offered"), [(1, 1, True), (1, 2, False), (3, 1, False)])
def test_only_convolutions_that_are_matrix_products_are_offered(window, stride, offered):
    weights = noise(256, 128, window, window)
    model = model_of(lambda b, x: b("Conv", x, weights, strides=[stride] * 2), noise(32, 128, 28, 28))
    (step,) = (step for step in steps_of(model, "fp16", find_target("sm_90")) if step.macs != 0)
    found = dispatch.tactics(step, find_target("sm_90"), {})
    assert any(isinstance(tactic, sm90_tma.Tactic) for tactic in found) == offered


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_pointwise_convolution_of_any_width(where, precision):
    case = Case((2, 136, 5, 7), 152, (1, 1))
    model, inputs, expected = int8_layer(case) if precision == "int8" else float_layer(case)
    with taking(Tactic(2, 1, 128, ping_pong=True)), running(model, precision) as call:
        found = call(*inputs)[0] if precision == "int8" else call(inputs)[0]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3 * (precision == "fp16"))


def packed_swiglu(b, x):
    gate, up = b.several(
        2, "Split", b("Add", b("MatMul", x, noise(80, 192) / 9), noise(192)), axis=-1, num_outputs=2
    )
    return b("Mul", b("Mul", gate, b("Sigmoid", gate)), up)


def swiglu(b, x):
    gate = b("MatMul", x, noise(80, 96) / 9)
    return b("Mul", b("Mul", gate, b("Sigmoid", gate)), b("MatMul", x, noise(96, 80).T / 9))


def rotary(b, x):
    heads = b("Reshape", b("Add", b("MatMul", x, noise(80, 192) / 9), noise(192)), [0, 0, 3, 64])
    places = b("Cast", b("Range", 0, b("Gather", b("Shape", x), 1), 1), to=1)
    angles = b("Mul", b("Unsqueeze", places, [1, 2]), np.tile(np.linspace(0.1, 1, 32, dtype=np.float32), 2))
    low, high = b.several(2, "Split", heads, axis=-1, num_outputs=2)
    turned = b("Concat", b("Neg", high), low, axis=-1)
    return b("Add", b("Mul", heads, b("Cos", angles)), b("Mul", turned, b("Sin", angles)))


@pytest.mark.parametrize("layer", [packed_swiglu, swiglu, rotary])
def test_gates_and_rotary_embeddings_are_in_the_epilogue(where, layer):
    """The layer after them is too wide to be chained."""
    x = noise(3, 70, 80)
    model = model_of(
        lambda b, x: b("MatMul", (y := layer(b, x)), noise(y.shape[-1], 320) / 9), (x, [3, "l", 80])
    )
    with taking(Tactic(2, 1, 64, ping_pong=True, row_blocks=2)), running(model, "fp16") as call:
        np.testing.assert_allclose(call(x)[0], on_onnx_runtime(model, x)[0], atol=2e-2)
        ends = [task.macs != 0 for task in tasks(call.plan)]
    assert ends[-2:] == [True, True] and sum(ends) == 2


def test_a_swap_of_the_batch_and_the_sequence_leaves_a_matrix(where):
    def function(b, x):
        return b("MatMul", b("Transpose", b("Cast", x, to=1), perm=[1, 0, 2]), noise(64, 64) / 8)

    x = noise(3, 50, 64, dtype="float16")
    model = model_of(function, (x, ["n", 50, 64]))
    with taking(Tactic(2, 2, 64, ping_pong=True)), running(model, "fp16") as call:
        np.testing.assert_allclose(call(x)[0], on_onnx_runtime(model, x)[0], atol=1e-2)
        assert len(tasks(call.plan)) == 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    "tactic", [Tactic(2, 2, 128, ping_pong=True), Streamed(1, 1, 64, 128, False, 2, 2, 2)], ids=str
)
def test_a_scale_for_each_row_is_fetched_with_the_row(where, tactic):
    random = np.random.default_rng(0)
    x, scales = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((3, 67, 256), (3, 67, 1)))
    weights = random.integers(-1, 2, (256, 192)).astype(np.float32)
    model = model_of(lambda b, x, scales: b("Mul", b("MatMul", x, weights), scales), x, scales)
    with taking(tactic), running(model, "fp16") as call:
        assert tasks(call.plan)[-1].launches[0].tactic == str(tactic)
        np.testing.assert_array_equal(call(x, scales)[0], x @ weights * scales)
