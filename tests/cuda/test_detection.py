"""Sorting, suppression, sampling, and sizes that depend on the data, against ONNX Runtime."""

from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

from tensorkiln import graph
from tensorkiln.backends.cuda.codegen.triton import source
from tensorkiln.backends.cuda.lowering import walker
from tensorkiln.backends.cuda.lowering.ops import scans, shortlists, sorting
from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.errors import InputError
from tensorkiln.graph import recipes
from tests.support.gpu import agrees, assert_same, model_of, noise, on_onnx_runtime, run, running

EVERY_BOX = 2**63 - 1


@pytest.fixture
def in_miniature():
    """Hundreds of elements then take the paths that millions take."""
    with (
        mock.patch.multiple(
            sorting, _ONE_PASS=16, _FIRST_RUN=8, _MERGED_AT_ONCE=4, _MERGED_AT_LAST=4, _SHORT_LIST=8
        ),
        mock.patch.multiple(scans, _ONE_BLOCK=16, _CHUNK=8, _STRIDED_CHUNK=4, _FEW_CHUNKS=3),
        mock.patch.multiple(shortlists, _ROOM=24, _BUCKETS=8, _RANK=6, _BOXES_AT_ONCE=16, _CLASSES_READ=2),
        mock.patch.object(source, "_MOST_SPARE_BLOCKS", 2),
    ):
        yield


def top(b, x, k, **settings):
    return list(b.node("TopK", [x, k if isinstance(k, ir.Value) else [k]], settings, outputs=2).outputs)


def crowd(*shape):
    """Boxes of which many overlap."""
    random = np.random.default_rng(shape)
    near = random.random((*shape, 2)) * 30
    return np.concatenate([near, near + 4 + random.random((*shape, 2)) * 12], -1).astype(np.float32)


def above(b, x, floor=0.0):
    """The elements of a vector that are above `floor`."""
    return b("Gather", x, b("Reshape", b("NonZero", b("Greater", x, floor)), [-1]))


@pytest.mark.parametrize(
    ("x", "k", "settings"),
    [
        (noise(3, 41), 41, {}),
        (np.round(noise(2, 19, 3)), 7, {"axis": 1, "largest": 0}),
        (noise(2, 30, dtype="int32"), 1, {}),
        (np.array([0, -np.inf, -0.0, np.inf, 1e-40, -1e-40], np.float32), 6, {}),
    ],
)
def test_top_k_breaks_ties_by_place(gpu, x, k, settings):
    agrees(lambda b, x: top(b, x, k, **settings), x, exactly=True)


@pytest.mark.parametrize(("length", "k"), [(150, 150), (203, 9), (901, 2)])
def test_top_k_of_long_rows(gpu, in_miniature, length, k):
    agrees(lambda b, x: top(b, x, k), np.round(noise(2, length) * 9), exactly=True)


def test_top_k_of_any_length_with_k_from_the_data(gpu, in_miniature):
    model = model_of(top, (noise(1), (2, "length")), np.array([1]))
    with running(model) as call:
        for length, k in [(1, 1), (77, 0), (77, 30)]:
            feeds = noise(2, length), np.array([k])
            assert_same(call(*feeds), on_onnx_runtime(model, *feeds), 0)
        with pytest.raises(InputError, match="more elements than there are"):
            call(noise(2, 5), np.array([6]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "k"), [(12_345, 4096), (1_000_003, 5000), (300_000, 300_000), (7_000_000, 100)]
)
def test_top_k_has_no_cap(length, k):
    agrees(lambda b, x: top(b, x, k), noise(2, length), exactly=True)


def test_one_plan_gives_each_call_its_own_size(gpu, in_miniature):
    def function(b, x):
        return [
            b("NonZero", b("Relu", x)),
            b("Compress", x, b("Greater", b("ReduceMax", x, [0, 2], keepdims=0), 1.0), axis=1),
        ]

    model = model_of(function, noise(3, 11, 7))
    with running(model) as call:
        for x in (
            noise(3, 11, 7) * 0.5,
            np.zeros((3, 11, 7), np.float32),
            np.full((3, 11, 7), 2, np.float32),
        ):
            assert_same(call(x), on_onnx_runtime(model, x), 0)


@pytest.mark.parametrize("settings", [{}, {"exclusive": 1, "reverse": 1}])
def test_running_sums(gpu, in_miniature, settings):
    agrees(
        lambda b, x: b("CumSum", x, np.int64(1), **settings), noise(2, 133, 3, dtype="int32"), exactly=True
    )
    agrees(lambda b, x: b("CumSum", x, np.int64(-1), **settings), noise(3, 13))


def test_layers_work_on_a_counted_batch(gpu):
    def function(b, x, scores):
        rows = b("Compress", x, b("Greater", scores, 0.0), axis=0)
        twice = b("Concat", rows, b("Slice", b("Neg", rows), [0], [2], [0]), axis=0)
        y = b("Flatten", b("Relu", b("Conv", twice, noise(6, 4, 3, 3), pads=[1, 1, 1, 1])))
        y = b("Softmax", b("Gemm", y, noise(5, 54) / 30, transB=1))
        return [y, b("ReduceSum", y, [0]), b("Shape", y)]

    model = model_of(function, noise(9, 4, 3, 3), noise(9))
    with running(model) as call:
        assert len(call.plan.segments) == 1
        for scores in (noise(9), np.ones(9, np.float32), np.eye(9, dtype=np.float32)[4]):
            feeds = noise(9, 4, 3, 3), scores
            assert_same(call(*feeds), on_onnx_runtime(model, *feeds), 1e-4)
        y, sums, shape = call(noise(9, 4, 3, 3), np.zeros(9, np.float32))
        assert (y.shape, sums.tolist(), shape.tolist()) == ((0, 5), [[0] * 5], [0, 5])


def test_a_buffer_that_could_be_huge_waits_for_the_real_count(gpu):
    def function(b, x):
        some = above(b, x)
        table = b("Mul", b("Unsqueeze", some, [1]), some)
        return b("Reshape", table, b("Concat", [-1], b("Shape", some), axis=0))

    model = model_of(function, noise(50))
    with mock.patch.object(walker, "_MOST_SPARE_ELEMENTS", 1000), running(model) as call:
        assert [type(segment) for segment in call.plan.segments] == [GpuSegment, GpuSegment]
        assert_same(call(noise(50)), on_onnx_runtime(model, noise(50)), 0)


def test_counts_that_must_agree_are_checked(gpu):
    def function(b, x):
        return b("Concat", *(b("Unsqueeze", above(b, x, floor), [0]) for floor in (0.0, 1.0)), axis=0)

    with running(model_of(function, noise(4))) as call:
        assert call(np.array([2, -1, 3, 0], np.float32))[0].tolist() == [[2, 3], [2, 3]]
        with pytest.raises(InputError, match="must agree on the other axes"):
            call(np.array([2, 0.5, 3, 0], np.float32))


@pytest.mark.parametrize(("start", "end"), [(2, 7), (-4, 99), (5, 1), (-99, -2)])
def test_a_slice_whose_ends_are_data(gpu, start, end):
    agrees(lambda b, *given: b("Slice", *given, [1], [2]), noise(2, 9), np.array([start]), np.array([end]))


def either(b, test, first, second):
    """An If, whose branches are made by two functions of a builder."""
    branches = {}
    for name, function in (("then_branch", first), ("else_branch", second)):
        inner = graph.Builder()
        branches[name] = inner.model([], {name: function(inner)}).graph
    chosen = b("If", test, **branches)
    chosen.dtype = branches["else_branch"].outputs[0].dtype
    return chosen


@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_on_the_data(gpu, sign):
    def function(b, x):
        test = b("Greater", b("ReduceSum", x, keepdims=0), 0.0)
        return either(b, test, lambda b: b("Exp", x), lambda b: b("Concat", x, x, axis=0))

    agrees(function, np.abs(noise(3, 5)) * sign)


@pytest.mark.parametrize(
    ("shape", "most", "floor"),
    [((1, 1, 150), EVERY_BOX, None), ((2, 3, 70), 9, 0.3), ((1, 2, 5), 0, None), ((2, 2, 9), 4, 99.0)],
)
def test_suppression(gpu, in_miniature, shape, most, floor):
    def function(b, boxes, scores):
        return b("NonMaxSuppression", boxes, scores, [most], [0.3], *[[floor]] * (floor is not None))

    agrees(function, crowd(shape[0], shape[2]), np.round(noise(*shape), 1))


def test_suppression_of_centred_and_flipped_boxes_with_settings_that_are_data(gpu):
    boxes, scores = crowd(1, 40), noise(1, 2, 40)
    settings = np.array([12]), np.array([0.2], np.float32), np.array([-0.5], np.float32)
    agrees(lambda b, *given: b("NonMaxSuppression", *given, center_point_box=1), boxes, scores, *settings)
    agrees(lambda b, *given: b("NonMaxSuppression", *given), boxes[..., [2, 1, 0, 3]], scores, *settings)


def test_a_chain_of_boxes_is_suppressed_in_turn(gpu):
    """Each box overlaps only its neighbours, so whether it lives depends on all the boxes before it."""
    boxes = (np.arange(70)[:, None] * [0, 1, 0, 1] + [0, 0, 1, 2]).astype(np.float32)[None]
    scores = -np.arange(70, dtype=np.float32).reshape(1, 1, 70)
    model = model_of(lambda b, *given: b("NonMaxSuppression", *given, [99], [0.3]), boxes, scores)
    assert run(model, boxes, scores)[0][:, 2].tolist() == list(range(0, 70, 2))


@pytest.mark.gpu
def test_suppression_has_no_cap():
    boxes = crowd(1, 20000) + np.tile(np.abs(noise(1, 20000, 2)) * 300, 2)
    model = model_of(
        lambda b, *given: b("NonMaxSuppression", *given, [9000], [0.4], [-2.0]), boxes, noise(1, 2, 20000)
    )
    (found,) = run(model, boxes, noise(1, 2, 20000))
    assert len(found) == 18000
    assert_same([found], on_onnx_runtime(model, boxes, noise(1, 2, 20000)))


def test_the_way_torchvision_suppresses(gpu):
    def function(b, boxes, scores):
        passed = b("Reshape", b("NonZero", b("Greater", scores, 0.0)), [-1])
        boxes, scores = b("Gather", boxes, passed), b("Gather", scores, passed)

        def suppressed(b):
            given = b("Unsqueeze", boxes, [0]), b("Reshape", scores, [1, 1, -1])
            return b(
                "Squeeze", b("Gather", b("NonMaxSuppression", *given, [EVERY_BOX], [0.3]), [2], axis=1), [1]
            )

        empty = b("Equal", b("ReduceProd", b("Shape", boxes), keepdims=0), 0)
        kept = either(b, empty, lambda b: b("Identity", np.zeros(0, np.int64)), suppressed)
        return b("Gather", boxes, b("Slice", kept, [0], [6], [0], [1]))

    model = model_of(function, crowd(50), noise(50))
    with running(model) as call:
        for scores in (noise(50), noise(50) - 1.5, noise(50) - 9):
            assert_same(call(crowd(50), scores), on_onnx_runtime(model, crowd(50), scores), 0)


def test_an_image_with_nothing_leaves_the_others_alone(gpu):
    def function(b, boxes, scores):
        found = recipes.suppress(b, boxes, scores, recipes.Suppression(10, 0.5, 0.4, candidates=20))
        return [found.count(b, keepdims=False), found.boxes, found.scores, found.classes]

    scores = noise(3, 30, 2) - np.array([0, 9, 1], np.float32)[:, None, None]
    agrees(function, crowd(3, 30), scores, exactly=True)


def best_by_class(boxes, scores, rule):
    """Suppresses each class by itself on ONNX Runtime, and then takes each image's best in NumPy."""
    settings = [rule.keep], [rule.overlap_above], [rule.score_above]
    turned = np.ascontiguousarray(scores.transpose(0, 2, 1))
    model = model_of(lambda b, *given: b("NonMaxSuppression", *given, *settings), boxes, turned)
    (kept,) = on_onnx_runtime(model, boxes, turned)
    rows = sorted((-turned[tuple(row)], *row) for row in kept.tolist())
    return [
        [(label, boxes[image, box].tolist(), -score) for score, owner, label, box in rows if owner == image][
            : rule.keep
        ]
        for image in range(len(boxes))
    ]


def assert_best_of_each_image(boxes, scores, rule):
    def function(b, boxes, scores):
        found = recipes.suppress(b, boxes, scores, rule)
        return [found.count(b, keepdims=False), found.classes, found.boxes, found.scores]

    model = model_of(function, (boxes, ("batch", *boxes.shape[1:])), (scores, ("batch", *scores.shape[1:])))
    with running(model) as call:
        (segment,) = call.plan.segments
        assert not segment.late_conditions  # so a call need not wait
        counts, *columns = found = call(boxes, scores)
    assert_same(found, on_onnx_runtime(model, boxes, scores), 0)
    lists = [
        list(zip(*(column[image, :count].tolist() for column in columns), strict=True))
        for image, count in enumerate(counts)
    ]
    assert lists == best_by_class(boxes, scores, rule)


def hard_images(count, classes):
    """Images that are ordinary, have best boxes that coincide, equal scores, few candidates, and none."""
    boxes, scores = crowd(5, count), np.round(noise(5, count, classes), 2)
    boxes[1, : count * 3 // 4], scores[1, : count * 3 // 4, 0] = boxes[1, 0], 9 + noise(count * 3 // 4)
    scores[2], scores[3, 2:], scores[4] = 1, np.nan, -9
    return boxes, scores


def test_the_best_boxes_of_an_image_are_exact_though_its_shortlist_runs_out(gpu, in_miniature):
    assert_best_of_each_image(*hard_images(21, 3), recipes.Suppression(4, -0.5, 0.3))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "classes", "keep"), [(30_001, 37, 100), (50_000, 1, 300), (700, 90, 200), (9000, 3, 600)]
)
def test_the_best_boxes_of_many(count, classes, keep):
    assert_best_of_each_image(*hard_images(count, classes), recipes.Suppression(keep, -0.5, 0.5))


@pytest.mark.parametrize(
    "settings",
    [
        {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"},
        {"sampling_ratio": 3},
        {"sampling_ratio": 0},
        {"sampling_ratio": 2, "mode": "max"},
        {"sampling_ratio": 0, "mode": "max"},
    ],
)
def test_roi_align(gpu, settings):
    regions = np.concatenate([crowd(3) - 6, [[5, 5, 5, 5]]]).astype(np.float32)
    settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.4, **settings}
    agrees(
        lambda b, *given: b("RoiAlign", *given, **settings),
        noise(2, 5, 9, 11),
        regions,
        np.array([1, 0, 1, 0]),
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("padding", "aligned"), [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)]
)
def test_grid_sample(gpu, mode, padding, aligned):
    settings = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    agrees(lambda b, *given: b("GridSample", *given, **settings), noise(2, 3, 5, 7), noise(2, 4, 6, 2))


def test_roi_pooling(gpu):
    regions = np.concatenate([np.array([[1], [0], [1], [0]]), crowd(4) - 9], 1).astype(np.float32)
    settings = {"pooled_shape": [2, 3], "spatial_scale": 0.5}
    agrees(lambda b, *given: b("MaxRoiPool", *given, **settings), noise(2, 5, 9, 11), regions, exactly=True)


def test_deformable_convolution(gpu):
    def function(b, x, offsets, mask):
        settings = {"pads": [1, 0, 1, 0], "strides": [2, 1], "group": 2, "offset_group": 4}
        return b("DeformConv", x, noise(6, 4, 3, 2), offsets, noise(6), mask, **settings)

    agrees(function, noise(2, 8, 5, 4), noise(2, 48, 3, 3) * 2, noise(2, 24, 3, 3))
