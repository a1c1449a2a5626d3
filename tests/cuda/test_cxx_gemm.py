"""The CUDA C++ GEMMs: on the host, and on a Hopper GPU, which has the instructions of them all."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda import pipeline, targets
from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.kernels.gemm import dispatch, mma_sync
from tensorkiln.backends.cuda.kernels.gemm.mma_sync import Tactic as Mma
from tensorkiln.engine.cuda_plan import Persistence
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.graph.precision import simulate
from tests.support.convolutions import CASES, Case, float_layer, fp8_layer, int8_layer
from tests.support.gpu import agrees, model_of, noise, on_onnx_runtime, requantized, running, tasks

pytestmark = pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")

SLIDING = {
    "strips": Case((1, 16, 3, 141), 16, (3, 3), pads=(1, 1, 1, 1), zero=3),
    "chunks": Case((3, 288, 5, 6), 72, (3, 3), pads=(1, 1, 1, 1)),
    "many taps": Case((1, 16, 6, 7), 24, (5, 7), pads=(2, 3, 2, 3)),
    "deep taps": Case((1, 144, 6, 7), 24, (5, 5), pads=(2, 2, 2, 2)),
    "narrower than its padding": Case((2, 16, 6, 1), 17, (3, 5), pads=(1, 2, 1, 2)),
    "no padding": Case((2, 64, 6, 7), 130, (2, 3)),
    "volumes": Case((2, 40, 5, 4, 6), 24, (3, 3, 2), pads=(1, 1, 0, 2, 1, 1), zero=-7),
    "many tiles": Case((5, 64, 13, 14), 64, (3, 3), pads=(1, 1, 1, 1)),
}
ALL = {name: case for name, case in (CASES | SLIDING).items() if "depthwise" not in name}


def prefix(family):
    return "mma" if family in ("ampere", "turing") else family


@contextlib.contextmanager
def only(family, wanted=lambda tactic: True, layers=None):
    """Every GEMM takes a tactic of `family`. That of each of `layers`, or else of all, must be `wanted`.

    The target has few SMs, so that each block of a persistent kernel loops.
    """
    changes = {
        "split-k": {},
        "persistent": {"processors": 3},
        "ampere": {"native": "ampere", "shared_bytes": 99 * 1024, "processors": 3},
        "turing": {"native": "turing", "shared_bytes": 64 * 1024, "processors": 3},
    }
    target = dataclasses.replace(targets.find_target("sm_90"), **changes[family])
    offered, seen = dispatch.tactics, set()

    def tactics(step, *args):
        own = [tactic for tactic in offered(step, *args) if str(tactic).startswith(prefix(family))]
        if layers is None or not set(layers).isdisjoint(step.layers):
            own = list(filter(wanted, own))
            seen.update(step.layers)
        assert own, f"the tactic that the test names is not offered for {step.layers}"
        return own

    with (
        mock.patch.object(pipeline, "find_target", lambda *_: target),
        mock.patch.object(dispatch, "tactics", tactics),
        mock.patch.object(Persistence, "blocks", lambda self, wanted, _: min(wanted, 2 * self.step)),
    ):
        yield
    assert seen and seen >= set(layers or ())


KINDS = {
    "halo": ("persistent", lambda tactic: tactic.halo),
    "gather": ("persistent", lambda tactic: not tactic.halo),
    "split-k": ("split-k", lambda tactic: tactic.split > 1),
    "ampere halo": ("ampere", lambda tactic: tactic.halo),
    "ampere gather": ("ampere", lambda tactic: not tactic.halo),
    "turing": ("turing", lambda tactic: True),
}
# The layers of `residual_block`. Only the 3×3 one has a halo, and a K that is always long enough to split.
FIRST, MIDDLE, LAST = "/Conv", "/Conv_1", "/Conv_2"
BLOCK_LAYERS = dict.fromkeys(KINDS) | {kind: [MIDDLE] for kind in ("halo", "split-k", "ampere halo")}
NO_HALO = ("1x1", "strided 1x1", "patches", "oblong", "1-D")
UNSPLIT_IN_INT8 = ("strided 1x1", "small stem", "patches", "odd groups")


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ALL)
def test_int8_is_exact(where, name, kind):
    if kind.endswith("halo") and name in NO_HALO:
        pytest.skip("only a window of stride 1, in two dimensions or more, has a halo")
    if kind == "split-k" and name in UNSPLIT_IN_INT8:
        pytest.skip("K is too short to split")
    model, inputs, expected = int8_layer(ALL[name])
    with only(*KINDS[kind]), running(model, "int8") as call:
        np.testing.assert_array_equal(call(*inputs)[0], expected)


@pytest.mark.parametrize("name", UNSPLIT_IN_INT8)
def test_the_split_k_kernel_with_one_block_to_a_tile(where, name):
    model, inputs, expected = int8_layer(ALL[name])
    with only("split-k", lambda t: t.split == 1), running(model, "int8") as call:
        np.testing.assert_array_equal(call(*inputs)[0], expected)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "name", ["ragged channels", "stem", "grey", "dilated", "groups", "strips", "chunks", "volumes"]
)
def test_fp16_sums_in_fp32(where, name, kind):
    model, x, expected = float_layer(ALL[name])
    with only(*KINDS[kind]), running(model, "fp16") as call:
        np.testing.assert_allclose(call(x)[0], expected, rtol=1e-4, atol=1e-3)


FORMAT_KINDS = ["halo", "gather", "split-k", "ampere halo", "ampere gather"]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", FORMAT_KINDS)
@pytest.mark.parametrize("name", ["ragged channels", "chunks"])
def test_bf16_sums_in_fp32(where, name, kind):
    model, x, expected = float_layer(ALL[name], DType.BFLOAT16)
    with only(*KINDS[kind]), running(model, "bf16") as call:
        np.testing.assert_allclose(call(x)[0], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", FORMAT_KINDS)
@pytest.mark.parametrize("name", ["ragged channels", "chunks"])
def test_fp8_is_exact_on_small_levels(where, name, kind):
    model, inputs, expected = fp8_layer(ALL[name])
    with only(*KINDS[kind]), running(model, "fp8") as call:
        np.testing.assert_array_equal(call(*inputs)[0], expected)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["gather", "ampere gather"])
@pytest.mark.parametrize("channels", [64, 37])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_an_epilogue_reads_and_writes_bf16_and_fp8(where, precision, channels, kind):
    random = np.random.default_rng(channels)
    x = random.integers(-2, 3, (2, 48, 5, 7)).astype(np.float32)
    shapes = ((channels, 48, 1, 1), (channels, channels, 1, 1), (8, channels, 1, 1))
    first, second, last = (random.integers(-1, 2, shape) * (random.random(shape) < 0.3) for shape in shapes)

    def block(b, x):
        def stored(x):
            return requantized(b, x, 0.5, dtype=DType.FLOAT8) if precision == "fp8" else x

        def conv(x, w):
            fp8 = b("DequantizeLinear", w.astype(DType.FLOAT8), np.float32(1)) if precision == "fp8" else None
            return b("Conv", x, fp8 or w.astype(np.float32) * 3)

        skip = stored(conv(stored(x), first))
        return conv(stored(b("Add", conv(skip, second), skip)), last)

    model = model_of(block, x)
    with only(*KINDS[kind]), running(model, precision) as call:
        np.testing.assert_array_equal(call(x)[0], on_onnx_runtime(simulate(model, precision), x)[0])


def residual_block(precision, channels):
    """Small whole numbers, so that FP16 is exact too."""
    random = np.random.default_rng(channels)
    first, second, last = (
        random.integers(-1, 2, shape, np.int8)
        for shape in ((channels, 48, 1, 1), (channels, channels, 3, 3), (8, channels, 1, 1))
    )

    def block(b, x):
        def conv(x, w, **attributes):
            return b("Conv", x, b("DequantizeLinear", w, np.float32(0.25)), **attributes)

        def stored(x):
            return requantized(b, x, 0.5, -20) if precision == "int8" else x

        skip = stored(b("Relu", conv(stored(x), first)))
        return conv(stored(b("Relu", b("Add", conv(skip, second, pads=[1] * 4), skip))), last)

    return block


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    ("wanted", "channels", "layers"),
    [
        ("t.halo and t.resident and t.groups == 1", 40, [MIDDLE]),
        ("t.halo and not t.resident and t.groups == 2 and t.slabs == 2", 136, [MIDDLE]),
        ("t.halo and t.groups == 3 and t.width == 64", 136, [MIDDLE]),
        ("not t.halo and t.resident and t.slabs == 4", 136, [FIRST, LAST]),
        ("not t.halo and not t.resident and t.n == 256", 136, [FIRST, MIDDLE]),
        ("not t.halo and t.groups == 3 and t.n == 16", 136, [FIRST, MIDDLE]),
    ],
)
def test_layers_in_channels_last_form(where, precision, wanted, channels, layers):
    x = np.random.default_rng(0).integers(-1, 2, (3, 48, 15, 13)).astype(np.float32)
    with only("persistent", lambda t: eval(wanted), layers):
        found = agrees(residual_block(precision, channels), x, precision=precision, exactly=True)
    assert sum(task.launches[0].tactic.startswith("persistent") for task in found) == 3


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    ("depth_bytes", "window", "tactic"),
    [
        (128, 3, "split-k 128x32x64 k1 halo"),
        (384, 3, "split-k 64x16x128 k3 halo"),
        (256, 3, "split-k 128x64x64 k2 halo"),
        (128, 3, "split-k 128x32x128 k3"),
        (1024, 1, "split-k 64x128x128 k4"),
        (1024, 1, "split-k 128x16x64 k8"),
    ],
)
def test_split_k(where, precision, depth_bytes, window, tactic):
    channels = depth_bytes // np.dtype("int8" if precision == "int8" else "float16").itemsize
    outputs = 136 if window > 1 else 120  # a wider pointwise layer is left to the TMA kernels
    case = Case((2, channels, 7, 10), outputs, (window, window), pads=(window // 2,) * 4)
    model, inputs, expected = int8_layer(case) if precision == "int8" else float_layer(case)
    with only("split-k", lambda t: str(t) == tactic), running(model, precision) as call:
        assert tasks(call.plan)[-1].launches[0].tactic == tactic
        if precision == "int8":
            np.testing.assert_array_equal(call(*inputs)[0], expected)
        else:
            np.testing.assert_allclose(call(inputs)[0], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    ("family", "window", "tactic"),
    [
        ("ampere", 3, Mma(128, 128, 64, 64, 1, 64, halo=True, stages=5)),
        ("ampere", 3, Mma(128, 64, 32, 64, 1, 32, halo=True, taps=3, stages=5)),
        ("ampere", 3, Mma(128, 32, 32, 32, 1, 32, halo=True, taps=9, stages=3)),
        ("ampere", 3, Mma(128, 16, 32, 16, 1, 128, halo=True, taps=9, resident=True)),
        ("ampere", 3, Mma(64, 64, 32, 32, 2, 64, halo=True, taps=3, stages=3)),
        ("ampere", 3, Mma(64, 32, 32, 32, 4, 256, halo=False, stages=3)),
        ("ampere", 1, Mma(128, 256, 64, 64, 1, 128, halo=False)),
        ("ampere", 1, Mma(64, 128, 32, 64, 1, 64, halo=False, resident=True, blocks=2, stages=5)),
        ("ampere", 1, Mma(16, 32, 16, 32, 4, 128, halo=False, stages=4)),
        ("turing", 3, Mma(128, 64, 32, 64, 1, 32, halo=True, taps=3)),
        ("turing", 3, Mma(32, 32, 16, 32, 4, 128, halo=False)),
        ("turing", 1, Mma(128, 64, 32, 64, 1, 64, halo=False, resident=True)),
        ("turing", 1, Mma(128, 128, 64, 64, 1, 64, halo=False)),
    ],
    ids=str,
)
def test_mma_sync_pipelines_run_on_from_tile_to_tile(where, precision, family, window, tactic):
    channels = 144 // np.dtype("int8" if precision == "int8" else "float16").itemsize
    case = Case((2, channels, 12, 13), tactic.n + 8, (window, window), pads=(window // 2,) * 4)
    model, inputs, expected = int8_layer(case) if precision == "int8" else float_layer(case)
    with (
        mock.patch.object(mma_sync, "tactics", lambda *_: [tactic]),
        only(family),
        running(model, precision) as call,
    ):
        if precision == "int8":
            np.testing.assert_array_equal(call(*inputs)[0], expected)
        else:
            np.testing.assert_allclose(call(inputs)[0], expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_dynamic_sizes(where, kind):
    model = model_of(residual_block("int8", 21), (noise(1), ["n", 48, "h", "w"]))
    ranges = {"x0": ShapeRange((1, 48, 1, 1), (2, 48, 9, 9), (9, 48, 9, 70))}
    with only(*KINDS[kind], BLOCK_LAYERS[kind]), running(model, "int8", ranges=ranges) as call:
        for shape in ((1, 48, 1, 1), (3, 48, 5, 70), (9, 48, 4, 3)):
            x = np.random.default_rng(0).integers(-1, 2, shape).astype(np.float32)
            np.testing.assert_array_equal(call(x)[0], on_onnx_runtime(model, x)[0])


@pytest.mark.parametrize("family", ["split-k", "persistent", "ampere"])
def test_epilogues_that_move_and_split(where, family):
    w = np.random.default_rng(0).integers(-9, 9, (64, 16, 1, 1), np.int8)

    def heads(b, x):
        y = b("Conv", requantized(b, x, 0.25), b("DequantizeLinear", w, np.float32(1 / 64)))
        left, right = b.node("Split", [y, np.array([16, 48])], {"axis": 1}, outputs=2).outputs
        return b("DepthToSpace", b("Mish", left), blocksize=2, mode="CRD"), b(
            "Mul", right, b("Sigmoid", right)
        )

    x = noise(2, 16, 5, 7)
    model = model_of(heads, x)
    with only(family), running(model, "int8") as call:
        for found, expected in zip(call(x), on_onnx_runtime(model, x), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
        assert len(tasks(call.plan)) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_depends_on_the_data(where, kind):
    def chosen(b, x, keep):
        return residual_block("int8", 24)(b, b("Compress", x, keep, axis=0))

    x = np.random.default_rng(0).integers(-1, 2, (9, 48, 5, 6)).astype(np.float32)
    model = model_of(chosen, x, np.zeros(9, bool))
    with only(*KINDS[kind], BLOCK_LAYERS[kind]), running(model, "int8") as call:
        assert (
            sum(task.launches[0].tactic.startswith(prefix(KINDS[kind][0])) for task in tasks(call.plan)) == 3
        )
        for keep in (np.arange(9) % 4 == 1, np.ones(9, bool)):
            np.testing.assert_array_equal(call(x, keep)[0], on_onnx_runtime(model, x, keep)[0])
        assert call(x, np.zeros(9, bool))[0].shape == (0, 8, 5, 6)


@pytest.mark.heavy
@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("persistent", "t.resident and t.n == 128"),
        ("persistent", "not t.resident and t.groups == 3"),
        ("split-k", "t.n == 64"),
        ("ampere", "t.resident"),
        ("ampere", "not t.resident and t.stages > 2"),
    ],
)
def test_a_projection_shortcut_shares_the_kernel_that_adds_it(where, precision, family, wanted):
    random = np.random.default_rng(0)
    wide, narrow = (80, 48) if family == "ampere" else (144, 80)

    def block(b, x):
        def conv(x, outputs, channels, stride):
            weights = random.integers(-1, 2, (outputs, channels, 1, 1), np.int8)
            return b("Conv", x, b("DequantizeLinear", weights, np.float32(0.5)), strides=[stride] * 2)

        def stored(x, zero):
            return requantized(b, x, 0.5, zero) if precision == "int8" else x

        x = stored(x, 4)
        main = conv(stored(b("Relu", conv(x, narrow, wide, 2)), -128), 136, narrow, 1)
        return b("Relu", b("Add", main, stored(conv(x, 136, wide, 2), 3)))

    x = random.integers(-1, 2, (3, wide, 27, 25)).astype(np.float32)
    with only(family, lambda t: eval(wanted), ["/Add"]):
        found = agrees(block, x, precision=precision, exactly=True)
    assert (len(found), found[-1].launches[0].tactic.split()[0]) == (3, prefix(family))
