"""A step computes only the rows that are read."""

import numpy as np
import pytest

from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.sizes import evaluate
from tests.support.gpu import agrees, assert_same, model_of, noise, on_onnx_runtime, running, tasks

BATCH, LENGTH, WIDTH = 3, 10, 32
X = noise(BATCH, LENGTH, WIDTH)
LINEAR = WIDTH * WIDTH  # the multiply-accumulates of one row


def encoder_layer(b, x, sequence_first=False):
    """With `sequence_first`, the projection after attention reads a matrix, as in PyTorch's own layer."""
    random = np.random.default_rng(0)

    def linear(x):
        y = b("MatMul", x, random.standard_normal((WIDTH, WIDTH), np.float32) / 6)
        return b("Add", y, random.standard_normal(WIDTH, np.float32))

    q, k, v = (b("Transpose", b("Reshape", linear(x), [0, 0, 2, 16]), perm=[0, 2, 1, 3]) for _ in range(3))
    scores = b("Mul", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2])), 0.25)
    heads = b("MatMul", b("Softmax", scores), v)
    if sequence_first:
        y = linear(b("Reshape", b("Transpose", heads, perm=[2, 0, 1, 3]), [-1, WIDTH]))
        y = b("Transpose", b("Reshape", y, [LENGTH, -1, WIDTH]), perm=[1, 0, 2])
    else:
        y = linear(b("Reshape", b("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, WIDTH]))
    x = b("LayerNormalization", b("Add", x, y), noise(WIDTH), noise(WIDTH))
    return b("Add", x, linear(b("Relu", linear(x))))


def macs_with(rows, batch=BATCH, length=LENGTH):
    return batch * (3 * length * LINEAR + rows * (2 * length * WIDTH + 3 * LINEAR))


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (9, 10), (2, 5)])
def test_a_layer_computes_only_the_tokens_that_are_read(gpu, sequence_first, start, end):
    def function(b, x):
        return b("Slice", encoder_layer(b, x, sequence_first), [start], [end], [1])

    found = agrees(function, X, precision="fp16", tolerance=3e-2)
    assert sum(task.macs for task in found) == macs_with(end - start)


@pytest.mark.parametrize("token", [0, -1])
def test_the_first_or_last_token_of_any_length(gpu, token):
    model = model_of(lambda b, x: b("Gather", encoder_layer(b, x), token, axis=1), (X, ["n", "t", WIDTH]))
    span = ShapeRange((1, 1, WIDTH), X.shape, (4, 20, WIDTH))
    with running(model, "fp16", ranges={"x0": span}) as call:
        for x in (X, noise(1, 1, WIDTH), noise(2, 17, WIDTH)):
            assert_same(call(x), on_onnx_runtime(model, x), 3e-2)
        dims = dict(zip(call.plan.segments[0].inputs[0].shape, (2, 17), strict=False))
        assert sum(evaluate(task.macs, dims) for task in tasks(call.plan)) == macs_with(1, 2, 17)


@pytest.mark.parametrize(
    "others",
    [
        lambda b, y: y,
        lambda b, y: b("ReduceMean", y, [1]),
        lambda b, y: b("Gather", y, 7, axis=1),
        lambda b, y: b("CumSum", y, 1),
    ],
)
def test_another_reader_keeps_the_rows_that_it_needs(gpu, others):
    def function(b, x):
        y = b("Relu", b("MatMul", x, noise(WIDTH, WIDTH)))
        return [b("MatMul", b("Gather", y, 0, axis=1), noise(WIDTH, 8)), others(b, y)]

    found = agrees(function, X, tolerance=1e-3)
    assert BATCH * LENGTH * LINEAR in [task.macs for task in found]
