"""Back-to-back GEMMs: their generated part on the host, and the whole kernel on a Hopper GPU."""

import contextlib
import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda import pipeline, targets
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.ir.printer import format_program
from tensorkiln.backends.cuda.ir.steps import Chain, Program
from tensorkiln.backends.cuda.passes import gemm_chaining
from tensorkiln.engine.cuda_plan import Persistence
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.graph.precision import simulate
from tests.support.gpu import model_of, noise, nth_tactic, on_onnx_runtime, requantized, running, tasks
from tests.support.tuning import checking_every_step

pytestmark = pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")

HOPPER = targets.find_target("sm_90")


@contextlib.contextmanager
def small_chains():
    """Layers are chained whether or not that pays, on a target with so few SMs that each block loops."""
    with (
        mock.patch.multiple(gemm_chaining, MOST_MACS_A_BYTE=10**6, LIGHT_WEIGHT_BYTES=10**6),
        mock.patch.object(pipeline, "find_target", lambda *_: dataclasses.replace(HOPPER, processors=2)),
        mock.patch.object(Persistence, "blocks", lambda self, wanted, _: min(wanted, 2 * self.step)),
    ):
        yield


class Layers:
    """Sparse weights and small whole numbers, so that every precision is exact."""

    def __init__(self, b, precision):
        self.b, self.precision, self.random = b, precision, np.random.default_rng(0)

    def stored(self, x):
        if self.precision == "int8":
            return requantized(self.b, x, 1, -20)
        return requantized(self.b, x, 1, dtype=DType.FLOAT8) if self.precision == "fp8" else x

    def conv(self, x, channels, outputs, window=1):
        shape = (outputs, channels, window, window)
        w = self.random.integers(-1, 2, shape) * (self.random.random(shape) < 6 / np.prod(shape[1:]))
        if self.precision in ("int8", "fp8"):
            w = self.b(
                "DequantizeLinear", w.astype(np.int8 if self.precision == "int8" else DType.FLOAT8), 1.0
            )
        else:
            w = w.astype(np.float32)
        bias = self.random.integers(-2, 3, outputs).astype(np.float32)
        return self.b("Conv", x, w, bias, pads=[window // 2] * 4)

    def layer(self, x, *sizes, adding=None):
        y = self.conv(x, *sizes)
        return self.stored(self.b("Relu", y if adding is None else self.b("Add", y, adding)))


def bottlenecks(make, x, wide=256, narrow=64):
    """The sum of each block is kept for the next. The first has a projection shortcut."""
    skip, y = make.conv(x, 48, wide), make.layer(x, 48, 64, 3)
    for _ in range(2):
        skip = make.layer(y, 64, wide, adding=make.stored(skip))
        y = make.layer(make.layer(skip, wide, narrow), narrow, 64, 3)
    return make.conv(make.layer(y, 64, wide, 3, adding=skip), wide, 8, 3)


def inverted(make, x):
    """The wide tensor is never stored, and the second layer adds a residual."""
    skip = make.layer(x, 48, 40, 3)
    return make.conv(make.layer(make.layer(skip, 40, 192), 192, 40, adding=skip), 40, 8, 3)


def window_first(make, x):
    """The first layer has a halo, and the second an odd number of columns in a float output."""
    return make.conv(make.layer(x, 48, 64, 3), 64, 21)


BLOCKS = {
    "bottlenecks": (bottlenecks, 2),
    "wider bottlenecks": (functools.partial(bottlenecks, wide=128, narrow=136), 2),
    "inverted": (inverted, 1),
    "window first": (window_first, 1),
}


def model_for(block, precision, x):
    return model_of(lambda b, x: block(make := Layers(b, precision), make.stored(x)), x)


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-1, 2, shape).astype(np.float32)


def chains(call):
    return [task for task in tasks(call.plan) if task.launches[0].tactic.startswith("chain")]


def check(name, precision, rank, x):
    block, count = BLOCKS[name]
    model = model_for(block, precision, x)
    with small_chains(), nth_tactic(rank), running(model, precision) as call:
        np.testing.assert_array_equal(call(x)[0], on_onnx_runtime(simulate(model, precision), x)[0])
        assert len(chains(call)) >= count


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_chain_is_exact(where, name, precision):
    check(name, precision, 0, whole_numbers(2, 48, 9, 11))


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["gpu"], indirect=True)
@pytest.mark.parametrize(
    ("precision", "rank"), [("int8", 0), ("int8", 1), ("fp16", 0), ("fp16", 2), ("bf16", 1), ("fp8", 0)]
)
@pytest.mark.parametrize("name", BLOCKS)
def test_its_ring_buffer_and_its_reads_run_on_from_tile_to_tile(where, name, precision, rank):
    check(name, precision, rank, whole_numbers(5, 48, 23, 29))


def test_dynamic_sizes(where):
    model = model_for(window_first, "int8", (whole_numbers(1), ["n", 48, "h", "w"]))
    ranges = {"x0": ShapeRange((1, 48, 1, 1), (2, 48, 9, 9), (9, 48, 9, 70))}
    with small_chains(), running(model, "int8", ranges=ranges) as call:
        for shape in ((1, 48, 1, 1), (3, 48, 5, 70), (9, 48, 4, 3)):
            x = whole_numbers(*shape)
            np.testing.assert_array_equal(call(x)[0], on_onnx_runtime(model, x)[0])
        assert len(chains(call)) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_reference_checks_both_layers(where, precision):
    model = model_for(bottlenecks, precision, whole_numbers(1, 48, 5, 6))
    with small_chains(), checking_every_step() as checked, running(model, precision):
        found = [workload for step, workload in checked if isinstance(step, Chain)]
    assert found and all(sum(each.offsets.size > 0 for each in own.expected) == 2 for own in found)


def steps_for(block, precision, shape, target=HOPPER):
    return pipeline.steps_of(model_for(block, precision, (whole_numbers(1), shape)), precision, target)


def test_a_result_that_only_the_second_layer_reads_is_not_stored():
    steps = steps_for(inverted, "fp16", (64, 48, 56, 56))
    (chain,) = (step for step in steps if isinstance(step, Chain))
    assert chain.link.target not in {*chain.reads(), *chain.writes()}
    assert "only in registers" in format_program(Program(steps=steps))


def added_to_itself(make, x):
    y = make.layer(x, 48, 64, 3)
    return make.conv(make.layer(y, 64, 64, adding=y), 64, 8, 3)


def heavy_weights(make, x):
    return make.conv(make.layer(make.layer(x, 48, 1024, 3), 1024, 128), 128, 8, 3)


@pytest.mark.parametrize(
    ("block", "precision", "target"),
    [
        (added_to_itself, "fp16", "sm_90"),
        (heavy_weights, "fp16", "sm_90"),
        (inverted, "fp32", "sm_90"),
        (inverted, "fp16", "sm_86"),
    ],
)
def test_what_is_not_chained(block, precision, target):
    with mock.patch.object(gemm_chaining, "MOST_MACS_A_BYTE", 10**6):
        steps = steps_for(block, precision, (64, 48, 56, 56), targets.find_target(target))
    assert not any(isinstance(step, Chain) for step in steps)


def test_a_chain_must_save_enough_traffic_for_its_arithmetic_and_its_weights():
    def block(make, x):
        return make.conv(make.layer(make.layer(make.layer(x, 48, 128, 3), 128, 512), 512, 128), 128, 8, 3)

    def count(block, *shape):
        return sum(isinstance(step, Chain) for step in steps_for(block, "int8", shape))

    assert [count(block, batch, 48, 28, 28) for batch in (1, 64)] == [0, 1]
    assert count(window_first, 64, 48, 28, 28) == 1
    assert count(lambda make, x: make.conv(make.layer(x, 48, 64, 5), 64, 21), 64, 48, 28, 28) == 0


def test_a_gate_and_the_linear_layer_after_it(where):
    def mlp(b, x):
        gate = b("MatMul", x, noise(80, 96) / 9)
        gated = b("Mul", b("Mul", gate, b("Sigmoid", gate)), b("MatMul", x, noise(96, 80).T / 9))
        return b("MatMul", gated, noise(96, 64) / 9)

    model = model_of(mlp, x := noise(3, 70, 80))
    with small_chains(), running(model, "fp16") as call:
        np.testing.assert_allclose(call(x)[0], on_onnx_runtime(model, x)[0], atol=2e-2)
        assert len(chains(call)) == 1
