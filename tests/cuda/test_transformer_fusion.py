"""The kernels that are left of a transformer's layer, and the tactics that they have for each length."""

import math

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from tensorkiln import graph
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.sizes import evaluate
from tensorkiln.engine.weights import TensorStore
from tests.support.gpu import (
    agrees,
    assert_same,
    model_of,
    noise,
    on_onnx_runtime,
    plan_for,
    requantized,
    run,
    running,
    tasks,
)

X = noise(2, 9, 32)


def kinds(found):
    return [task.launches[0].tactic.split()[0] for task in found]


def self_attention(precision="fp16", heads=(2, 2, 2)):
    """As PyTorch exports it, with the root of the scale on both the queries and the keys."""
    random = np.random.default_rng(0)

    def function(b, x):
        def projected(count):
            levels = random.integers(-100, 100, (32, 16 * count), np.int8)
            weights = b("DequantizeLinear", levels, random.uniform(2e-3, 4e-3, 16 * count).astype(np.float32))
            y = b("Add", b("MatMul", x, weights), random.standard_normal(16 * count, np.float32))
            return b("Transpose", b("Reshape", y, [0, 0, count, 16]), perm=[0, 2, 1, 3])

        x = requantized(b, x, 0.03, 5) if precision == "int8" else x
        q, k, v = map(projected, heads)
        scores = b("MatMul", b("Mul", q, 0.5), b("Mul", b("Transpose", k, perm=[0, 1, 3, 2]), 0.5))
        return b("MatMul", b("Softmax", scores), v)

    return function


@pytest.mark.parametrize(("precision", "heads"), [("fp16", (2, 2, 2)), ("int8", (3, 1, 1))])
def test_queries_keys_and_values_are_one_gemm(gpu, precision, heads):
    found = agrees(self_attention(precision, heads), X, precision=precision, tolerance=1e-2)
    assert [task.macs for task in found[1:-1]] == [2 * 9 * 32 * 16 * sum(heads)]
    assert kinds(found)[-1] == "attention"


def test_joined_weights_are_stored_once_and_survive_the_file(interpreter):
    model, store = model_of(self_attention("int8"), X), TensorStore()
    (joined,) = (each for each in plan_for(model, "int8", store=store).segments[0].constants if each.rest)
    assert [store[each.source].shape for each in (joined, *joined.rest)] == [(32, 32)] * 3
    with (
        tk.build(model, device="cuda", tune=False, check=False) as built,
        tk.load(built.to_bytes()) as engine,
    ):
        assert_same([*engine.run({"x0": X}).values()], on_onnx_runtime(model, X), 1e-2)


@pytest.mark.parametrize("mask", ["flags", "causal"])
def test_the_attention_operator_stores_no_mask(gpu, mask):
    arrays = [noise(2, 2, 9, size) for size in (16, 16, 8)]
    flags = np.arange(9) < np.array([4, 0])[:, None, None, None]
    b = graph.Builder(opsets={"": 23})
    inputs = [graph.make_input(name, x.shape) for name, x in zip("qkv", arrays, strict=True)]
    if mask == "flags":
        inputs.append(graph.make_input("flags", flags.shape, ir.DataType.BOOL))
        y = b("Attention", *inputs[:3], b("Expand", inputs[3], [2, 1, 9, 9]))
    else:
        y, flags = b("Attention", *inputs, is_causal=1), np.tri(9, dtype=bool)
    with running(graph.clean(b.model(inputs, {"y": y}))) as call:
        (found,) = call(*[*arrays, flags][: len(inputs)])
        assert kinds(tasks(call.plan)) == ["attention"]
    weights = np.exp(arrays[0] @ arrays[1].swapaxes(2, 3) / 4) * flags
    assert_same([found], [weights @ arrays[2] / np.maximum(weights.sum(-1, keepdims=True), 1e-30)], 1e-4)


def test_an_rms_norm_writes_the_next_gemms_type(gpu):
    def function(b, x):
        deviation = b("Sqrt", b("Add", b("ReduceMean", b("Pow", x, 2.0), [-1]), 1e-6))
        return b("MatMul", b("Mul", b("Div", x, deviation), noise(32)), noise(32, 16))

    assert len(agrees(function, X, precision="fp16", tolerance=1e-2)) == 2


def test_a_norm_along_another_axis_than_the_rows_is_right(gpu):
    agrees(
        lambda b, x: b("Div", x, b("Unsqueeze", b("ReduceSum", b("Abs", x), [2], keepdims=0), [1])),
        noise(2, 9, 9),
    )


def test_a_softmax_of_any_length_in_a_range_is_one_kernel(gpu):
    model = model_of(lambda b, x: b("Softmax", x), (X, [3, "l"]))
    with running(model, ranges={"x0": ShapeRange((3, 1), (3, 20), (3, 300))}) as call:
        assert len(tasks(call.plan)) == 1
        for length in (1, 33, 300):
            assert_same(call(noise(3, length)), on_onnx_runtime(model, noise(3, length)))


def test_gelu_ahead_of_a_rounding_is_within_a_millionth(gpu):
    x = np.concatenate([np.linspace(-9, 9, 2001), [-6e4, 6e4, np.inf, np.nan]]).astype(np.float32)
    (y,) = run(model_of(lambda b, x: b("Cast", b("Gelu", x), to=10), x), x)
    wanted = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(y, wanted, rtol=2**-11, atol=1e-6)


def test_the_angles_of_a_rotary_embedding_keep_their_digits(gpu):
    def function(b, x, places):
        angles = b("Mul", places, np.linspace(0.3, 1, 16, dtype=np.float32))
        return b("MatMul", b("Mul", x, b("Cos", b("Concat", angles, angles, axis=1))), noise(32, 16))

    agrees(function, X, np.arange(3001, 3010, dtype=np.float32)[:, None], precision="fp16", tolerance=2e-2)


def test_each_length_has_the_tactics_of_a_build_for_that_length(interpreter):
    def tactics(plan, **dims):
        taken = (next(each for each in task.launches if evaluate(each.when, dims)) for task in tasks(plan))
        return [launch.tactic for launch in taken]

    ranges = {"x0": ShapeRange((64, 16, 32), (64, 128, 32), (64, 512, 32))}
    plan = plan_for(model_of(self_attention(), (X, [64, "l", 32])), "fp16", ranges=ranges)
    assert tactics(plan, l=32) != tactics(plan, l=512)
    for length in (32, 64, 128, 384, 512):
        fixed = plan_for(model_of(self_attention(), (X, [64, length, 32])), "fp16")
        assert tactics(plan, l=length)[1:] == tactics(fixed)[1:]


def test_a_length_with_no_range_stays_simple_past_a_table_of_positions(gpu):
    def function(b, x):
        return self_attention()(
            b, b("Add", x, b("Slice", noise(1, 300, 32), [0], b("Shape", x, start=1, end=2), [1]))
        )

    model = model_of(function, (X, ["n", "l", 32]))
    with running(model, "fp16") as call:
        assert len(tasks(call.plan)) == 3
        with pytest.raises(tk.InputError, match="do not fit"):
            call(noise(1, 301, 32))
        for x in (X, X[:, :1]):
            assert_same(call(x), run(model_of(function, x), x, precision="fp16"), 1e-2)
