"""The reference that tactics are checked against: it passes right kernels, and fails wrong ones."""

import dataclasses
import warnings
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.autotune import intervals, selection
from tensorkiln.backends.cuda.autotune.intervals import exactly
from tensorkiln.backends.cuda.autotune.workload import workload_for
from tensorkiln.backends.cuda.codegen import operators
from tensorkiln.backends.cuda.codegen.triton.tile import Tile
from tensorkiln.backends.cuda.ir.index import expr, extent_of
from tensorkiln.backends.cuda.ir.steps import Gemm, Map
from tensorkiln.backends.cuda.kernels import families
from tensorkiln.backends.cuda.lowering.dimensions import Dimensions
from tensorkiln.backends.cuda.lowering.partition import partition
from tensorkiln.engine.dtypes import DType
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.graph.precision import plan_precision
from tests.support.convolutions import Case, int8_layer
from tests.support.gpu import model_of, noise, plan_for, requantized
from tests.support.tuning import checking_every_step


def conv(b, x, precision, *shape, **attributes):
    weights = noise(*shape) / np.float32(np.prod(shape[1:]) ** 0.5)
    if precision == "int8":
        scale = np.abs(weights).max() / np.float32(127)
        x = requantized(b, x, 0.031, -37)
        weights = b("DequantizeLinear", np.rint(weights / scale).astype(np.int8), scale)
    return b("Conv", x, weights, noise(shape[0]), pads=[shape[-1] // 2] * 4, **attributes)


def convolutions(precision, size):
    def network(b, x):
        skip = b("Relu", conv(b, x, precision, 21 * size, 3, 3, 3, strides=[2, 2]))
        y = b("Mish", conv(b, skip, precision, 32 * size, 21 * size, 3, 3))
        y = b(
            "Add", conv(b, y, precision, 40, 32 * size, 1, 1), conv(b, skip, precision, 40, 21 * size, 1, 1)
        )
        return conv(b, b("MaxPool", y, kernel_shape=[2, 2]), precision, 5, 40, 1, 1)

    return model_of(network, noise(size, 3, 9 * size, 11 * size))


def depthwise(precision, size):
    def network(b, x):
        y = conv(b, conv(b, x, precision, 24, 8, 1, 1), precision, 24, 1, 3, 3, group=24)
        y = conv(b, b("Mul", y, b("Sigmoid", y)), precision, 8, 24, 1, 1)
        return b("GlobalAveragePool", y)

    return model_of(network, noise(size, 8, 7 * size, 6 * size))


def attention(precision, size):
    def network(b, q, k, v, mask):
        scores = b("Where", mask, b("Mul", b("MatMul", q, k), np.float32(0.2)), np.float32(-np.inf))
        return b("MatMul", b("Softmax", scores), v)

    rows, keys = 19 * size, 37 * size
    shapes = ((2, rows, 24), (2, 24, keys), (2, keys, 24))
    return model_of(network, *(noise(*shape) for shape in shapes), noise(rows, keys) > 0)


def norms(precision, size):
    def network(b, x):
        y = b("LayerNormalization", x, noise(70 * size), noise(70 * size))
        y = b("Gelu", b("MatMul", y, noise(70 * size, 33) / np.float32(8)))
        return b("Softmax", y), b("ReduceL2", y, [0, 1]), b("CumSum", y, np.array(-1))

    return model_of(network, noise(2, 9 * size, 70 * size))


def detection(precision, size):
    def network(b, boxes, scores, totals, where):
        kept = b("NonMaxSuppression", b("Exp", boxes), b("Sigmoid", scores), [5], np.float32([0.5]))
        best = b.node("TopK", [scores, [3]], {}, outputs=2).outputs
        added = b("ScatterElements", totals, where, b("Tanh", totals), reduction="add")
        return kept, *best, added, b("NonZero", b("Greater", totals, 0.0))

    count = 30 * size
    return model_of(network, noise(1, count, 4), noise(1, 2, count), noise(count), np.arange(count))


NETWORKS = [convolutions, depthwise, attention, norms, detection]


@pytest.mark.parametrize(
    ("network", "precision"),
    [
        *((network, "fp16") for network in NETWORKS),
        (convolutions, "int8"),
        (depthwise, "int8"),
        (attention, "fp32"),
    ],
)
def test_right_kernels_pass(gpu, network, precision):
    with checking_every_step() as checked:
        plan_for(network(precision, 1), precision)
    unchecked = [step for step, workload in checked if workload is None]
    # In detection, some steps read at positions that they take from sorted keys, which random ones are not.
    assert len(unchecked) <= (len(checked) // 4 if network is detection else 0)


def test_a_window_that_lies_wholly_in_the_padding_passes(gpu):
    model, _, _ = int8_layer(Case((2, 16, 1), 8, (1,), stride=3, pads=(1, 1)))
    with checking_every_step() as checked:
        plan_for(model, "int8")
    assert [step.main.left.number for step, workload in checked if workload and isinstance(step, Gemm)] == [0]


def test_a_dequantized_value_passes(gpu):
    with checking_every_step() as checked:
        plan_for(model_of(lambda b, x: requantized(b, x, 0.031, 7), noise(9, 7)), "int8")
    assert all(workload for _, workload in checked)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "fp16", "fp32"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_tuned_build_drops_no_tactic(network, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    with warnings.catch_warnings(), mock.patch.object(selection, "_TIMED", {True: 6, False: 3}):
        warnings.simplefilter("error", KilnWarning)
        plan_for(network(precision, 4), precision, tune_on=0)
    assert list((tmp_path / "timings").iterdir())


def without_its_last_term(step):
    """Masks off the last position of the step's loop."""

    def edges(self, names, reach=None, original=Tile._edges):
        loops = (side for side in self._sides if side.name in names and set(side.axes) & set(step.loop()))
        return original(self, names, reach) + [extent_of(side.axes) - 2 - side.flat for side in loops]

    return mock.patch.object(Tile, "_edges", edges)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
@pytest.mark.parametrize(
    ("network", "kind"), [(depthwise, "Gemm"), (attention, "Attention"), (norms, "Reduce")]
)
def test_a_loop_that_ends_too_soon_fails(interpreter, network, kind, precision):
    def faulty(step, *args):
        if type(step).__name__ != kind:
            return families.candidates(step, *args)
        with without_its_last_term(step):
            return [next(families.candidates(step, *args))]

    with (
        checking_every_step(faulty),
        pytest.raises(AssertionError, match="sampled values are wrong"),
    ):
        plan_for(network(precision, 1), precision)


def test_a_kernel_that_leaves_its_padding_lanes_unwritten_fails(interpreter):
    model = model_of(lambda b, x: b("MatMul", x, noise(21, 16)), noise(5, 21))
    with (
        checking_every_step(),
        mock.patch.object(Tile, "_reach", return_value=None),
        pytest.raises(AssertionError, match="15 of 120 sampled values are wrong"),
    ):
        plan_for(model, "fp16")


def test_a_last_row_that_is_not_stored_fails(interpreter):
    def faulty(step, *args):
        limit = sum(axis.extent - 1 - expr(axis) for axis in step.axes[:-1]) - 1
        stores = [dataclasses.replace(store, limits=(limit,)) for store in step.stores]
        return families.candidates(dataclasses.replace(step, stores=stores), *args)

    with checking_every_step(faulty), pytest.raises(AssertionError, match="sampled values are wrong"):
        plan_for(model_of(lambda b, x: b("Softmax", x), noise(3, 301, 8)))


def steps_of(model, precision):
    (part,) = partition(
        model, plan_precision(model, precision), Dimensions(model.graph, {}), fuses_attention=True
    )
    return part.program.steps


def test_int8_is_exact_but_for_ties_and_is_not_all_saturated(interpreter):
    with checking_every_step(lambda *_: ()) as checked:
        plan_for(convolutions("int8", 2), "int8")
    outputs = [
        each
        for step, workload in checked
        for each in workload.expected
        if isinstance(step, Gemm) and each.target.dtype == DType.INT8
    ]
    assert outputs
    for each in outputs:
        assert (each.high.astype(int) - each.low).max() <= 1
        assert (each.high != each.low).mean() < 0.01
        assert np.isin(each.low, (-128, 127)).mean() < 0.6


def test_fp32_gemms_pass_with_tf32x3_and_fail_with_plain_tf32():
    def tf32(x):
        return (x.view(np.int32) & -(1 << 13)).view(np.float32)

    a, b = noise(64, 96), noise(96, 64).T
    sums = intervals.dot(exactly(a[:, None]), exactly(b[None]), 2)
    plain = tf32(a) @ tf32(b).T
    thrice = tf32(a - tf32(a)) @ tf32(b).T + tf32(a) @ tf32(b - tf32(b)).T + plain
    passes = [((sums.low[..., 0] <= x) & (x <= sums.high[..., 0])).mean() for x in (thrice, plain)]
    assert passes[0] == 1 and passes[1] < 0.2


@pytest.mark.parametrize("kind", ["random", "outlier", "positive"])
def test_fp8_sums_pass_as_tensor_cores_cut_them_and_fail_with_terms_missing(kind):
    left, right = DType.FLOAT8.convert(np.random.default_rng(0).normal(0, 16, (2, 2000, 1536))).astype(float)
    if kind == "outlier":
        left[:, 0], right[:, 0], right[:, 1:] = 48, 448, right[:, 1:] / 64
    terms = (np.abs if kind == "positive" else np.asarray)(left * right)
    sums = np.zeros((2000, 1))
    for some in np.split(terms, 48, axis=1):
        addends = np.concatenate([sums, some], axis=1)
        step = 2 ** (np.floor(np.log2(np.abs(addends).max(1, keepdims=True))) - 13)
        sums = (np.trunc(addends / step) * step).sum(1, keepdims=True)
    operands = (intervals.exactly(np.abs(x) if kind == "positive" else x) for x in (left, right))
    bounds = intervals.dot(*operands, 1, DType.FLOAT8)
    assert ((bounds.low <= sums) & (sums <= bounds.high)).all()
    short = sums - terms[:, :512].sum(1, keepdims=True)
    assert ((short < bounds.low) | (short > bounds.high)).mean() > 0.5


def test_a_multiply_add_passes_fused_or_not():
    a, b = noise(1000), noise(1, 1000)[0]
    c = -(a * b)
    found = intervals.apply("fma", DType.FLOAT32, *map(exactly, (a, b, c)))
    for value in (a * b + c, (a.astype(float) * b + c).astype(np.float32)):
        assert ((found.low <= value) & (value <= found.high)).all()


@pytest.mark.parametrize("op", sorted(operators.FLOAT.keys() - {"bits", "saturate"}))
def test_every_float_operation_bounds_its_value_at_any_point_of_its_operands(op):
    count = operators.FLOAT[op].triton.count("{")
    middles = [noise(500, 1 + n)[:, 0] * 2 for n in range(count)]
    with np.errstate(all="ignore"):
        wide = intervals.apply(op, DType.FLOAT32, *(exactly(x).widened(0, 0.05) for x in middles))
        point = intervals.apply(op, DType.FLOAT32, *map(exactly, middles))
    assert point.known.any()
    assert ((wide.low <= point.low) & (point.high <= wide.high) | ~wide.known).all()


def test_a_large_scatter_is_not_evaluated_from_a_sample():
    def scatter(count):
        inputs = (np.zeros(count, dtype) for dtype in ("float32", "int64", "float32"))
        steps = steps_of(model_of(lambda b, *given: b("ScatterElements", *given), *inputs), "fp32")
        return workload_for(next(step for step in steps if isinstance(step, Map) and step.overwrites), {})

    assert scatter(3_000_000) is None
    assert scatter(300).expected[0].offsets.tolist() == [0, 1, 2, 3]
