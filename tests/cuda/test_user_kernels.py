"""A user's operator with a Triton kernel of its own."""

from unittest import mock

import numpy as np
import onnx
import pytest
import triton
import triton.language as tl

import tensorkiln as tk
from tensorkiln.runtime import operators
from tests.support.gpu import noise

OFFSET = tl.constexpr(0.5)


@triton.jit
def cube(x):
    return x * x * x


@triton.jit
def warp_kernel(x, y, size, gain, BLOCK: tl.constexpr = 32):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, cube(tl.load(x + at, at < size)) * gain + OFFSET, at < size)


@triton.jit
def row_sums_kernel(x, y, x_1):
    row, at = tl.program_id(0), tl.arange(0, 16)
    tl.store(y + row, tl.sum(tl.load(x + row * x_1 + at, at < x_1, 0.0), 0))


@pytest.fixture(autouse=True)
def registry():
    with mock.patch.dict(operators._REGISTERED):
        yield


def build(body, output="float[n, 7]", **options):
    header = '<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[n, 7] x) => ({output} y) {{ {body} }}")
    return tk.build(model, device="cuda", tune=False, **options)


def warp(x, gain):
    return x**3 * np.float32(gain) + np.float32(0.5)


WARP = "a = Relu(x)  b = mine.Warp<gain = 1.5>(a)  y = Neg(b)"


def test_the_kernel_runs_between_ours_at_any_size(gpu):
    tk.register_operator("Warp", warp, kernel=warp_kernel)
    with build(WARP, strict=True) as engine:
        assert {layer["device"] for layer in engine.report["layers"]} == {"cuda"}
        for x in (noise(1, 7), noise(11, 7)):
            np.testing.assert_allclose(engine.run(x)["y"], -warp(np.maximum(x, 0), 1.5), rtol=1e-6)


def test_a_grid_and_sizes_of_its_own(gpu):
    tk.register_operator("RowSums", lambda x: x.sum(1), kernel=row_sums_kernel, blocks=lambda shape: shape[0])
    with build("y = mine.RowSums(x)", "float[n]", strict=True) as engine:
        np.testing.assert_allclose(engine.run(noise(5, 7))["y"], noise(5, 7).sum(1), atol=1e-6)


def test_with_no_kernel_it_runs_on_the_cpu(gpu):
    tk.register_operator("Warp", warp)
    with build(WARP) as engine:
        reasons = {layer["op"]: layer["reason"] for layer in engine.report["layers"]}
        assert reasons["Warp"] == "Warp was registered with no Triton kernel"
        np.testing.assert_allclose(engine.run(noise(2, 7))["y"], -warp(np.maximum(noise(2, 7), 0), 1.5))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernel": warp}, "is not a @triton.jit function"),
        ({"kernel": warp_kernel}, "no number for the parameter 'gain'"),
        ({"kernel": row_sums_kernel}, "has no BLOCK"),
        ({"kernel": row_sums_kernel, "blocks": lambda shape: shape[0] / 2}, "blocks function of Warp failed"),
    ],
)
def test_a_kernel_that_cannot_be_called_is_named(interpreter, settings, message):
    tk.register_operator("Warp", np.negative, **settings)
    with pytest.raises(tk.KilnError, match=message):
        build("y = mine.Warp(x)")
