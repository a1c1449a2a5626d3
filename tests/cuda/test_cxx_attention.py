"""Hopper's flash attention kernel: its generated part on the host, and the whole of it on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.kernels.attention import dispatch, sm90_flash
from tensorkiln.backends.cuda.kernels.attention.sm90_flash import Tactic
from tensorkiln.engine.cuda_plan import Persistence
from tensorkiln.engine.schema import ShapeRange
from tests.support.gpu import assert_same, model_of, on_onnx_runtime, running

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")]

LOWEST = np.finfo(np.float32).min
TACTICS = [
    Tactic(2, 1, 64, overlap=True),
    Tactic(3, 1, 48, overlap=False),
    Tactic(1, 2, 32, overlap=True),
]


@contextlib.contextmanager
def taking(tactic):
    """Two blocks share all the tiles, so that every ring buffer goes round."""
    with (
        mock.patch.object(dispatch, "tactics", lambda *_: [tactic]),
        mock.patch.object(sm90_flash, "write", wraps=sm90_flash.write) as write,
        mock.patch.object(Persistence, "blocks", lambda self, wanted, _: min(wanted, 2)),
    ):
        yield
    assert write.called


def operands(rows, keys, depth=64, width=64, heads=2, shared=1, batch=2):
    random = np.random.default_rng(rows)
    sizes = ((rows, heads, depth), (keys, heads // shared, depth), (keys, heads // shared, width))
    return [random.standard_normal((batch, *size)).astype(np.float16) for size in sizes]


def attention(masked=lambda b, scores: scores, shared=1):
    def function(b, q, k, v, *more):
        q, k, v = (b("Transpose", b("Cast", x, to=1), perm=[0, 2, 1, 3]) for x in (q, k, v))
        if shared > 1:
            spread = (b("Expand", b("Unsqueeze", x, [2]), [1, 1, shared, 1, 1]) for x in (k, v))
            k, v = (b("Reshape", x, [0, -1, *x.shape[3:]]) for x in spread)
        scores = b("Mul", b("MatMul", q, b("Transpose", k, perm=[0, 1, 3, 2])), 0.17)
        weighted = b("MatMul", b("Softmax", masked(b, scores, *more)), v)
        return b("Transpose", weighted, perm=[0, 2, 1, 3])

    return function


def check(function, tactic, *arrays):
    model = model_of(function, *arrays)
    with taking(tactic), running(model, "fp16") as call:
        assert_same(call(*arrays), on_onnx_runtime(model, *arrays), 3e-3)


def padding(lengths, keys):
    """A row for each (start, end) of a sequence."""
    return np.array([[start <= key < end for key in range(keys)] for start, end in lengths], np.int64)


def padded(b, scores, mask, low=LOWEST):
    return b("Add", scores, b("Where", b("Cast", b("Unsqueeze", mask, [1, 2]), to=9), 0.0, np.float32(low)))


def band(rows, keys, before, after):
    distance = np.arange(keys) - np.arange(rows)[:, None]
    return (-before <= distance) & (distance <= after)


@pytest.mark.parametrize(
    ("depth", "width", "tactic"),
    [
        (64, 64, TACTICS[1]),
        (32, 32, TACTICS[0]),
        (128, 128, TACTICS[0]),
        (80, 40, TACTICS[2]),
        (24, 96, TACTICS[2]),
    ],
)
def test_cross_attention_with_heads_of_any_width(where, depth, width, tactic):
    check(attention(), tactic, *operands(211, 150, depth, width))


def test_grouped_queries(where):
    check(attention(shared=3), TACTICS[0], *operands(70, 130, heads=6, shared=3))


@pytest.mark.parametrize(("tactic", "low"), list(zip(TACTICS, (LOWEST, -1e4, -np.inf), strict=True)))
def test_padding_at_either_end_and_of_a_whole_sequence(where, tactic, low):
    mask = padding([(0, 200), (0, 5), (131, 200), (70, 140), (0, 0)], 200)
    mask[0, 50:150] = 0
    check(attention(lambda *args: padded(*args, low)), tactic, *operands(130, 200, batch=5), mask)


@pytest.mark.parametrize(
    ("tactic", "before", "after"),
    [(TACTICS[0], 300, 0), (TACTICS[1], 37, 0), (TACTICS[2], 20, 20), (TACTICS[2], 300, -3)],
)
def test_causal_masks_and_windows_with_padding(where, tactic, before, after):
    def masked(b, scores, mask):
        seen = b("And", band(280, 280, before, after), b("Cast", b("Unsqueeze", mask, [1, 2]), to=9))
        return b("Add", scores, b("Where", seen, 0.0, LOWEST))

    mask = padding([(0, 280), (0, 100), (150, 280)], 280)
    check(attention(masked), tactic, *operands(280, 280, batch=3), mask)


@pytest.mark.parametrize("kind", ["causal", "window", "padding"])
def test_masked_tiles_are_not_read(where, kind):
    """A value that is not a number would spoil every row whose tile read it, even with a weight of 0."""
    seen = {
        "causal": band(128, 400, 400, 0),
        "window": band(128, 400, 9, 9),
        "padding": np.arange(400)[None] < 100,
    }
    q, k, v = arrays = operands(128, 400)
    model = model_of(attention(lambda b, scores: b("Where", seen[kind], scores, -np.inf)), *arrays)
    spoiled = np.where(np.arange(400)[:, None, None] < 192, v, np.float16(np.nan))
    with taking(TACTICS[0]), running(model, "fp16") as call:
        assert_same(call(q, k, spoiled), on_onnx_runtime(model, *arrays), 3e-3)


def test_a_bias_for_each_head_with_padding(where):
    bias = np.random.default_rng(0).standard_normal((1, 2, 75, 131)).astype(np.float32)
    function = attention(lambda b, scores, mask: padded(b, b("Add", scores, bias), mask))
    check(function, TACTICS[0], *operands(75, 131), padding([(0, 131), (0, 40)], 131))


def test_scores_beyond_half_precision(where):
    q, k, v = operands(70, 130)
    check(attention(), TACTICS[0], np.round(q) * 100, np.round(k) * 100, v)


def test_dynamic_lengths_with_a_causal_mask(where):
    def masked(b, scores):
        seen = b("Trilu", b("Expand", np.array(True), b("Shape", scores, start=2)), upper=0)
        return b("Where", seen, scores, -np.inf)

    model = model_of(attention(masked), *((x, ["n", "l", 2, 64]) for x in operands(1, 1)))
    ranges = {f"x{slot}": ShapeRange((1, 1, 2, 64), (2, 128, 2, 64), (4, 300, 2, 64)) for slot in range(3)}
    with taking(TACTICS[0]), running(model, "fp16", ranges=ranges) as call:
        for length, batch in ((1, 1), (64, 3), (257, 2)):
            arrays = operands(length, length, batch=batch)
            assert_same(call(*arrays), on_onnx_runtime(model, *arrays), 3e-3)
