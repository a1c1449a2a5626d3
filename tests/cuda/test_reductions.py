"""Long reductions, which are split across blocks, and the normalizations that are made of them."""

import numpy as np
import pytest

from tensorkiln.backends.cuda import pipeline, targets
from tensorkiln.backends.cuda.ir.index import count_calls, extent_of
from tensorkiln.backends.cuda.ir.steps import Reduce
from tensorkiln.backends.cuda.kernels.access import offsets
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.engine.sizes import evaluate
from tests.support.gpu import agrees, model_of, noise, on_onnx_runtime, run, running, tasks

CHANNELS_FIRST = [0, 3, 1, 2]


def steps_of(function, *inputs):
    return pipeline.steps_of(model_of(function, *inputs), "fp32", targets.find_target("sm_90"))


def empty(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("op", "shape", "axes"),
    [
        ("ReduceSum", (2, 20011), [1]),
        ("ReduceMax", (3, 131, 127), [0, 1, 2]),
        ("ReduceMin", (1, 37, 31, 24), [1, 2]),
        ("ReduceMean", (1, 1201, 5, 4), [1, 3]),
    ],
)
def test_a_long_reduction_takes_two_steps(gpu, op, shape, axes):
    assert len(agrees(lambda b, x: b(op, x, axes), noise(*shape) - 5)) == 2


def test_a_split_reduction_serves_every_length_and_repeats_its_bits(gpu):
    model = model_of(lambda b, x: b("ReduceSum", x, [1]), (noise(2, 40000), (2, "n")))
    with running(model, ranges={"x0": ShapeRange((2, 1), (2, 40000), (2, 50000))}) as call:
        assert len(tasks(call.plan)) == 2
        for x in (noise(2, 3), noise(2, 41001)):
            np.testing.assert_allclose(call(x)[0], x.sum(1, float, keepdims=True), atol=1e-3)
        np.testing.assert_array_equal(call(x)[0], call(x)[0])


def test_a_reduction_with_many_results_stays_whole():
    assert len(steps_of(lambda b, x: b("ReduceSum", x, [1]), empty(4096, 20000))) == 1


def as_pytorch_writes_it(b, x, groups, channels):
    ones = np.ones(groups, np.float32)
    y = b("InstanceNormalization", b("Reshape", x, [0, groups, -1]), ones, ones * 0)
    y = b("Reshape", y, b("Shape", x))
    return b("Add", b("Mul", y, noise(channels, 1, 1)), noise(1, channels, 1, 1))


def as_one_operator(b, x, groups, channels):
    return b("InstanceNormalization", x, noise(channels), noise(channels) + 1)


def as_keras_writes_it(b, x, groups, channels):
    last = b("Transpose", x, perm=[0, 2, 3, 1])
    grouped = b("Reshape", last, [0, 0, 0, groups, channels // groups])
    centred = b("Sub", grouped, b("ReduceMean", grouped, [1, 2, 4]))
    deviation = b("Sqrt", b("Add", b("ReduceMean", b("Mul", centred, centred), [1, 2, 4]), 1e-3))
    return b("Transpose", b("Reshape", b("Div", centred, deviation), b("Shape", last)), perm=CHANNELS_FIRST)


FORMS = [as_pytorch_writes_it, as_one_operator, as_keras_writes_it]


def channels_last(form, groups, channels):
    def network(b, x):
        y = form(b, b("Transpose", x, perm=CHANNELS_FIRST), groups, channels)
        return b("Transpose", y, perm=[0, 2, 3, 1])

    return network


@pytest.mark.parametrize(
    "form", [FORMS[0], *(pytest.param(form, marks=pytest.mark.heavy) for form in FORMS[1:])]
)
def test_normalization_of_channels_last(gpu, form):
    agrees(channels_last(form, 4, 24), noise(2, 29, 25, 24) * noise(24) + noise(1, 24), tolerance=2e-4)


@pytest.mark.parametrize(("form", "passes"), list(zip(FORMS, (1, 1, 2), strict=True)))
def test_statistics_of_a_large_image_are_read_in_vectors_by_many_blocks(form, passes):
    steps = steps_of(channels_last(form, 32, 128), empty(1, 512, 512, 128))
    long = [
        step
        for step in steps
        if isinstance(step, Reduce) and (step.size * extent_of(step.window)).usual > 1e7
    ]
    assert len(long) == passes
    for step in long:
        read = offsets(step)[len(step.stores)]
        assert step.size.usual >= 128 * 500 and read.factor_of(step.axes[-1]) == 1 and not count_calls(read)


@pytest.mark.heavy
def test_group_norm_of_any_size(gpu):
    model = model_of(channels_last(as_pytorch_writes_it, 2, 8), (noise(1, 5, 6, 8), ("n", "h", "w", 8)))
    with running(model) as call:
        for x in (noise(2, 5, 6, 8), noise(1, 1, 1, 8)):
            np.testing.assert_allclose(call(x)[0], on_onnx_runtime(model, x)[0], atol=1e-4)


def test_the_variance_survives_a_large_mean_and_an_outlier(gpu):
    x = noise(1, 40, 40, 8) + np.float32(1000)
    x[0, 20, 20] = 1100
    ones = np.ones(8, np.float32)
    model = model_of(channels_last(lambda b, x, *_: b("InstanceNormalization", x, ones, ones * 0), 8, 8), x)
    wanted = (x - x.mean((1, 2), float)) / np.sqrt(x.var((1, 2), float) + 1e-5)
    np.testing.assert_allclose(run(model, x)[0], wanted, atol=2e-4)


def test_traffic_counts_only_the_part_of_a_tensor_that_a_step_reaches(interpreter):
    (task,) = agrees(lambda b, x: b("ReduceSum", b("Slice", x, [0], [16], [1]), [1]), noise(4, 100))
    assert evaluate(task.traffic, {}) == 4 * (4 * 16 + 4)
