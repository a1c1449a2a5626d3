"""Fused attention and Einsum."""

import numpy as np
import pytest

from tensorkiln import graph
from tests.support.gpu import (
    agrees,
    assert_same,
    model_of,
    noise,
    nth_tactic,
    on_onnx_runtime,
    plan_for,
    run,
    running,
    tasks,
)

Q, K, V = noise(2, 3, 19, 24), noise(2, 3, 41, 24), noise(2, 3, 41, 10)


def scores(b, q, k):
    return b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2]))


def attention(b, q, k, v, mask=None):
    scaled = b("Mul", scores(b, q, k), 0.2)
    return b("MatMul", b("Softmax", scaled if mask is None else b("Add", scaled, mask)), v)


def kinds(found):
    return [task.launches[0].tactic.split()[0] for task in found]


@pytest.mark.parametrize("tactic", [0, 1, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("fp16", 4e-3)])
def test_attention_and_what_follows_is_one_kernel(gpu, tactic, precision, tolerance):
    def function(b, *given):
        return b("Reshape", b("Transpose", attention(b, *given), perm=[0, 2, 1, 3]), [2, 19, 30])

    mask = np.where(noise(2, 1, 1, 41) > 0, 0, -np.inf).astype(np.float32)
    mask[0, ..., :33] = -np.inf  # whole tiles of keys
    with nth_tactic(tactic):
        found = agrees(function, Q, K, V, mask, precision=precision, tolerance=tolerance)
    assert kinds(found) == ["attention"]


def test_any_number_of_queries_and_keys(gpu):
    shapes = ("n", 3, "rows", 24), ("n", 3, "keys", 24), ("n", 3, "keys", 10)
    model = model_of(attention, *zip((Q, K, V), shapes, strict=True))
    with running(model) as call:
        assert kinds(tasks(call.plan)) == ["attention"]
        for given in [(Q, K, V), (Q[:1, :, :1], K[:1, :, :1], V[:1, :, :1]), (K, Q, V[:, :, :19])]:
            assert_same(call(*given), on_onnx_runtime(model, *given))


def test_scores_beyond_half_precision_stay_finite(gpu):
    q, k = np.round(Q) * 100, np.round(K) * 100
    agrees(attention, q, k, V, precision="fp16", tolerance=4e-3)


def test_heads_that_are_folded_into_the_batch_round_a_mask(gpu):
    def function(b, q, k, v, mask):
        products = b("MatMul", q, b("Transpose", k, perm=[0, 2, 1]))
        masked = b("Where", mask, b("Reshape", products, [2, 3, 19, 41]), -1e9)
        return b("MatMul", b("Softmax", b("Reshape", masked, [6, 19, 41])), v)

    flat = (x.reshape(6, *x.shape[2:]) for x in (Q, K, V))
    assert kinds(agrees(function, *flat, noise(2, 1, 19, 41) > 0, tolerance=1e-4)) == ["attention"]


def test_a_row_with_nothing_to_attend_to_is_zero_where_the_model_says_so(gpu):
    def function(b, q, k, v, mask):
        weights = b("Softmax", b("Add", scores(b, q, k), mask))
        return b("MatMul", b("Where", b("IsNaN", weights), 0.0, weights), v)

    mask = np.zeros((19, 41), np.float32)
    mask[7] = -np.inf
    with running(model_of(function, Q, K, V, mask)) as call:
        (y,) = call(Q, K, V, mask)
        assert kinds(tasks(call.plan)) == ["attention"]
    weights = np.exp(Q.astype(np.float64) @ K.swapaxes(2, 3))
    wanted = weights / weights.sum(-1, keepdims=True) @ V * (np.arange(19) != 7)[:, None]
    assert_same([y], [wanted.astype(np.float32)], 1e-4)


def test_the_attention_operator_with_shared_heads(gpu):
    b = graph.Builder(opsets={"": 23})
    arrays = Q, K[:, :1], V[:, :1]
    inputs = [graph.make_input(name, x.shape) for name, x in zip("qkv", arrays, strict=True)]
    model = b.model(inputs, {"y": b("Attention", *inputs, is_causal=1)})
    wanted = on_onnx_runtime(model, *arrays)
    with running(graph.clean(model)) as call:
        assert_same(call(*arrays), wanted)
        assert kinds(tasks(call.plan)).count("attention") == 1


def test_weights_that_are_an_output_too_are_stored(gpu):
    def function(b, q, k, v):
        weights = b("Softmax", scores(b, q, k))
        return [b("MatMul", weights, v), weights]

    assert "attention" not in kinds(agrees(function, Q, K, V, tolerance=1e-4))


def test_turing_takes_the_products_one_by_one(interpreter):
    assert "attention" not in kinds(tasks(plan_for(model_of(attention, Q, K, V), "fp16", target="sm_75")))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bqc,bchw->bqhw", [(2, 7, 9), (2, 9, 3, 5)]),
        ("...ij, ...kj", [(3, 1, 5, 6), (1, 2, 4, 6)]),
        ("iij->j", [(4, 4, 3)]),
        ("ab,bc,cd->da", [(5, 6), (6, 7), (7, 2)]),
        ("i,jk->ji", [(5,), (3, 11)]),
    ],
)
def test_einsum(gpu, equation, shapes):
    arrays = [noise(*shape) for shape in shapes]
    model = model_of(lambda b, *given: b("Einsum", *given, equation=equation), *arrays)
    assert_same(run(model, *arrays), [np.einsum(equation, *arrays)])
