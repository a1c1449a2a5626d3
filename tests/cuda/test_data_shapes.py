"""Shapes, axes and scales that are data: the host reads the sizes between two GPU segments."""

import numpy as np
import pytest

from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.errors import InputError
from tests.support.gpu import assert_same, model_of, noise, on_onnx_runtime, running

X = noise(2, 1, 3, 4)


def on(op, *between, **attributes):
    return lambda b, x, *given: b(op, x, *between, *given, **attributes)


def to_image_size(b, x, size):
    sizes = b("Concat", b("Shape", x, end=2), b("Cast", size, to=7), axis=0)
    return b("Conv", b("Resize", x, None, None, sizes, mode="linear"), noise(2, 1, 1, 1))


def positions(b, x, durations):
    """As in a text-to-speech model, whose output is as long as its durations add up to."""
    return b(
        "Mul", b("Range", 0.0, b("ReduceSum", durations, keepdims=0), 1.0), b("ReduceMax", x, keepdims=0)
    )


# Each has the inputs after the first, for two calls.
CASES = {
    "reshape": (on("Reshape"), [[4, 3, 2]], [[0, -1, 1]]),
    "expand": (on("Expand"), [[1, 5, 1, 4]], [[2, 1, 3, 1]]),
    "squeeze": (on("Squeeze"), [[1]], [[-3]]),
    "unsqueeze": (on("Unsqueeze"), [[0, 3]], [[-1, 2]]),
    "sum": (on("ReduceSum", keepdims=0), [[0, 2]], [[-1, 1]]),
    "mean": (on("ReduceMean"), [[2]], [[0]]),
    "cumsum": (on("CumSum", reverse=1), [2], [-4]),
    "slice": (on("Slice"), [[1, -1], [9, -9], [2, 3], [1, -2]], [[0, 2], [1, 2], [0, -1], [1, 1]]),
    "pad": (on("Pad"), [[0, 0, 1, -1, 0, 1, 0, 2]], [[1, 0, 0, 0, 0, 0, -2, 0]]),
    "reflect": (on("Pad", mode="reflect"), [[0, 0, 1, 2, 0, 0, 2, 0]], [[0, 0, 0, -1, 0, 0, 0, 1]]),
    "resize-to-sizes": (to_image_size, [np.float32([7, 5])], [np.float32([2, 9])]),
    "resize-by-scales": (
        on("Resize", None, mode="cubic", antialias=1, axes=[2, 3]),
        [np.float32([0.7, 0.5])],
        [np.float32([2, 0.8])],
    ),
    "range": (positions, [np.float32([1, 4, 2])], [np.float32([0, 0, 0])]),
}


@pytest.mark.parametrize(
    ("function", "first", "second"), [(f, a, b) for f, a, b in CASES.values()], ids=CASES
)
def test_one_engine_takes_any_values(gpu, function, first, second):
    calls = [[X, *map(np.asarray, given)] for given in (first, second)]
    model = model_of(function, *calls[0])
    with running(model) as call:
        assert [type(segment) for segment in call.plan.segments] == [GpuSegment, GpuSegment]
        for arrays in calls:
            assert_same(call(*arrays), on_onnx_runtime(model, *arrays))


@pytest.mark.parametrize(
    ("op", "given", "message"),
    [
        ("Tile", [1, -2, 1, 1], "a size or an axis that it cannot have"),
        ("Tile", [1, 2**32 + 1, 1, 1], "a size or an axis that it cannot have"),
        ("ReduceSum", [4], "a size or an axis that it cannot have"),
        ("Reshape", [5, -1], "cannot take a tensor of this size"),
        ("Squeeze", [0], "needs a size of 1"),
    ],
)
def test_impossible_values_are_refused(interpreter, op, given, message):
    with running(model_of(on(op), X, np.array(given))) as call, pytest.raises(InputError, match=message):
        call(X, np.array(given))
