"""The steps before and after the network give on the GPU what they give on the host."""

import contextlib
import dataclasses
import itertools
import pickle
import time
import warnings
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import tensorkiln as tk
from tensorkiln.engine.file import engine_parts
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.runtime import predictor
from tensorkiln.runtime.cuda import Buffer, DeviceArray, find_device
from tensorkiln.runtime.cuda.memory import locate
from tensorkiln.runtime.cuda.program import QUANTIZED
from tensorkiln.runtime.cuda.vision import painting, preprocess, recurring
from tensorkiln.vision.heads import Head
from tensorkiln.vision.resize import Placement
from tensorkiln.vision.sources import read_frames
from tests.support import scenes
from tests.support.gpu import PLACES, place
from tests.support.samples import model_from
from tests.support.scenes import scene

BOX = [16, 8, 48, 16]
PLACEMENTS = [
    Placement.letterbox((150, 70), (64, 48)),
    Placement.stretch((31, 57), (64, 48)),
    Placement.crop((90, 110), (64, 48), 72),
]


@pytest.fixture(scope="module", params=PLACES)
def engine(request):
    with place(request.param):
        options = {"head": "yolo-end2end:score=0.5", "device": "cuda", "tune": False, "check": False}
        with tk.build(scenes.bounds_model(), **options) as built:
            assert built._gpu_steps.load()
            yield built


def on_device(array):
    buffer = Buffer.holding(find_device(0), array)
    return DeviceArray(buffer.device, buffer.address, array.shape, array.dtype, buffer)


def pixels(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def assert_prepared_alike(engine, settings, spec, frames, bgr=False):
    steps, chosen = engine._gpu_steps, tk.Preprocess(**settings)
    read = [frame.read() for frame in read_frames(frames, bgr, hold=steps.hold)]
    wanted, placements = zip(*(chosen.prepare(np.asarray(each), spec) for each in read), strict=True)
    with steps.workspace() as workspace:
        placed = list(zip(read, placements, strict=True))
        found = steps.prepare(workspace, chosen, spec, placed, len(frames) + 1).numpy()
    assert found.dtype == spec.dtype
    np.testing.assert_array_equal(found, np.concatenate([*wanted, wanted[-1]]))


@pytest.mark.parametrize("interpolation", ["opencv", "bilinear", "bicubic"])
@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop", "torchvision:40"])
def test_frames_of_any_sizes_are_resized_to_the_last_bit(engine, interpolation, resize):
    sizes = [(108, 192), (32, 48), (96, 144), (32, 100), (7, 5), (1, 1), (97, 131), (45, 500)]
    if interpolation == "opencv" or int(pytest.importorskip("PIL").__version__.split(".")[0]) >= 13:
        sizes += [(300, 41), (90, 48)]
    else:  # an earlier Pillow takes the passes of a tall image in the other order
        sizes.remove((1, 1))
        sizes = [size for size in sizes if resize == "letterbox" or size[1] >= 48]
    settings = {"resize": resize, "interpolation": interpolation, "mean": (0.4, 0.5, 0.6), "std": 0.23}
    spec = TensorSpec("x", "float32", ("n", 3, 32, 48))
    assert_prepared_alike(engine, settings, spec, [pixels(*size, 3) for size in sizes])


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "settings"),
    [
        ("float16", ("n", 3, 20, 24), {"bgr": True, "mean": (0.1, 0.2, 0.3)}),
        ("uint8", ("n", 20, 24, 3), {}),
        ("int8", ("n", 20, 24, 3), {"bgr": True, "mean": 128}),
        ("float64", ("n", 1, 20, 24), {"bgr": True}),
        ("float32", ("n", 20, 24, 4), {}),
    ],
)
def test_every_form_of_a_frame_and_of_an_input(engine, dtype, shape, settings, bgr):
    forms = [pixels(70, 90, 3), pixels(3, 70, 90), pixels(70, 90), pixels(70, 90, 4)]
    frames = [*forms, *map(on_device, forms), forms[0][5:60, 7:50], forms[0][::-1, ::2], forms[0][..., ::-1]]
    settings = {"resize": "letterbox", "interpolation": "opencv", **settings}
    with mock.patch.object(preprocess, "TRANSFER_BYTES", 20_000):
        assert_prepared_alike(engine, settings, TensorSpec("x", dtype, shape), frames, bgr)


def assert_decoded_alike(engine, head, *arrays, placements=PLACEMENTS):
    """Gives the host's results. The batch has a row more than there are images."""
    head, outputs = Head.of(head), {f"y{number}": array for number, array in enumerate(arrays)}
    wanted, steps = head.decode(outputs, placements, len(arrays[0])), engine._gpu_steps
    with steps.workspace() as workspace, warnings.catch_warnings():
        warnings.simplefilter("error")  # that the host did it
        there = {name: on_device(array) for name, array in outputs.items()}
        found = steps.decode(workspace, head, there, placements, len(arrays[0]))
    for fields, theirs in zip(found, wanted, strict=True):
        ours = tk.Result(**fields)
        for name in ("boxes", "scores", "labels", "keypoints", "masks", "label_map", "image"):
            a, b = getattr(ours, name), getattr(theirs, name)
            assert (a is None) == (b is None), name
            if a is not None:
                assert (a.shape, a.dtype) == (b.shape, b.dtype), name
                if name in ("scores", "boxes"):
                    np.testing.assert_allclose(a, b, rtol=2e-6, atol=1e-4 * (name == "boxes"))
                elif name == "masks":  # the sum of the prototypes has another order
                    assert (a != b).sum() <= 2
                else:
                    np.testing.assert_array_equal(a, b, name)
    return wanted


def uniform(*shape, low=0, high=1):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(np.float32)


def yolo_rows(count, scores, extras=0):
    """Scores have few values, so that many tie, and some numbers are not finite."""
    boxes = uniform(4, count, 4) * np.float32([64, 48, 30, 30])
    rows = np.concatenate([boxes, uniform(4, count, scores).round(2), uniform(4, count, extras, low=-1)], 2)
    rows[0, 3, 0], rows[0, 5, 5], rows[1, 9, 2], rows[2, 7, 4] = np.nan, np.nan, np.inf, np.nan
    return rows


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "settings",
    ["", "multi_label=True,iou=0.3", "agnostic=True,clip=False", "iou=1,max_boxes=7", "score=0.98,iou=0"],
)
def test_yolos(engine, settings, dtype):
    rows = yolo_rows(1300, 6).astype(dtype)
    results = assert_decoded_alike(engine, f"yolov8:{settings}", rows.transpose(0, 2, 1).copy())
    assert all(len(result.boxes) for result in results)
    assert_decoded_alike(engine, f"yolov5:{settings}", rows)
    rows[..., 2:4] += rows[..., :2]
    rows[..., 5] = np.floor(np.nan_to_num(rows[..., 5]) * 5) - 1
    assert_decoded_alike(engine, f"yolo-end2end:{settings}", rows[..., :6].copy())


def test_nothing_found(engine):
    rows = yolo_rows(100, 3, 8).transpose(0, 2, 1).copy()
    (result, *_) = assert_decoded_alike(engine, "yolov8:score=1", rows, uniform(4, 8, 12, 16))
    assert result.masks.shape == (0, 70, 150)


def test_keypoints_and_masks(engine):
    rows = yolo_rows(200, 3, 12).transpose(0, 2, 1).copy()
    assert assert_decoded_alike(engine, "yolov8:keypoints=[4,3]", rows)[0].keypoints.any()
    with mock.patch.object(painting, "TRANSFER_BYTES", 30_000):
        results = assert_decoded_alike(engine, "yolov8:max_boxes=40", rows, uniform(4, 12, 12, 16, low=-1))
    assert all(result.masks.sum() > 1000 for result in results)


@pytest.mark.parametrize("head", ["detr:score=0.3", "rt-detr:score=0.9", "ssd"])
def test_detectors_with_two_outputs(engine, head):
    results = assert_decoded_alike(
        engine, head, uniform(4, 150, 9, low=-4, high=4).round(2), uniform(4, 150, 4)
    )
    assert all(len(result.boxes) > 5 for result in results)


def test_boxes_from_priors(engine):
    offsets, scores = uniform(4, 108, 4, low=-2, high=2), uniform(4, 108, 3)
    faces = assert_decoded_alike(engine, "ultraface:strides=[8,16],sizes=[[10,16],[32]]", offsets, scores)
    cells = assert_decoded_alike(engine, "fastestdet", uniform(4, 11, 6, 8, low=-0.5))
    assert all(len(result.boxes) > 5 for result in faces + cells)


def test_darknets_layers_compete(engine):
    results = assert_decoded_alike(engine, "darknet", uniform(4, 90, 9), uniform(4, 360, 9))
    assert all(len(result.boxes) > 5 for result in results)


@pytest.mark.parametrize(
    "settings", ["", "top=2000", "background=True,score=0.003", "multi_label=True,top=9"]
)
def test_classifiers(engine, settings):
    scores = uniform(4, 1001, low=-3, high=3).round(1)
    scores[1] = np.abs(scores[1]) / np.abs(scores[1]).sum()
    scores[2, 17] = np.nan
    assert_decoded_alike(engine, f"classifier:{settings}", scores)
    assert_decoded_alike(engine, "classifier", uniform(4, 1, low=-2, high=2))


@pytest.mark.parametrize(
    "planes",
    [
        uniform(4, 7, 48, 64).round(1),
        np.where(uniform(4, 7, 12, 16) < 0.02, np.nan, uniform(4, 7, 12, 16)),
        np.where(uniform(4, 48, 64, 5) < 0.02, np.nan, uniform(4, 48, 64, 5)).astype(np.float16),
        uniform(4, 1, 24, 32) - np.float32([0, 0.5, 0, 0]).reshape(4, 1, 1, 1),
        pixels(4, 48, 64).astype(np.int64),
        pixels(4, 1, 24, 32).astype(np.int32),
    ],
    ids=["scores", "coarse", "channels last", "foreground", "int64", "int32"],
)
def test_segmenters(engine, planes):
    assert assert_decoded_alike(engine, "segmenter", planes)[2].label_map.min() == -1


def test_images(engine):
    values = uniform(4, 3, 24, 32, low=-1.2, high=1.2)
    values[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    assert_decoded_alike(engine, "image:range=[-1,1]", values)
    assert_decoded_alike(engine, "image", values[:, :1].astype(np.float16))
    assert_decoded_alike(engine, "image", pixels(4, 24, 32, 3))


def test_settings_that_do_not_fit_are_refused_as_on_the_host(engine):
    rows = {"y": on_device(uniform(1, 9, 100))}
    with pytest.raises(tk.OptionError, match="too short"), engine._gpu_steps.workspace() as workspace:
        engine._gpu_steps.decode(workspace, Head.of("yolov8-pose"), rows, PLACEMENTS[:1], 1)


def boxes(results):
    return [result.boxes[0].tolist() for result in results]


def test_frames_from_the_host_and_the_gpu_share_batches(engine):
    frames = [
        scene(),
        on_device(scene(128, 64, [2 * edge for edge in BOX])),
        on_device(np.stack([scene()] * 2)),
    ]
    results = list(engine.predict(frames * 2, batch=3))
    assert boxes(results) == [BOX, [32, 16, 96, 32], BOX, BOX] * 2
    assert np.array_equal(results[3].plot(), results[0].plot())


@pytest.mark.parametrize(("rows", "batch"), [(1, None), (3, None), (3, 2), ("n", 3)])
def test_small_batches_that_share_a_job_keep_their_order(engine, rows, batch):
    wanted = [[2 * n, 4, 40, 8 + 2 * n] for n in range(11)]
    options = {"head": engine.head, "device": "cuda", "tune": False, "check": False}
    with tk.build(scenes.bounds_model(rows), **options) as built:
        assert boxes(built.predict([scene(box=box) for box in wanted], batch=batch)) == wanted


def test_a_full_job_of_small_batches_is_one_launch(engine):
    wanted = [[2 * n, 4, 40, 8 + 2 * n] for n in range(11)]
    options = {"head": engine.head, "device": "cuda", "tune": False, "check": False}
    with (
        tk.build(scenes.bounds_model(2), **options) as built,
        mock.patch.object(predictor, "_FRAMES_IN_JOB", 4),
    ):
        assert boxes(built.predict([scene(box=box) for box in wanted])) == wanted
        assert {each.repeats for each in built.executor.program._instances[0].values() if each.graph} == {
            1,
            2,
        }


def assert_quantized_alike(engine, side, layers, constants, **options):
    """The kernels after the resize get the levels that they would have made from the host's floats."""
    text = f"""(float[1, 3, {side}, {side}] x) => (float[1, n] y) {{
        {layers}  c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(d, w)  y = Flatten(c)
    }}"""
    options |= {
        "head": "classifier:top=256,multi_label=True",
        "device": "cuda",
        "tune": False,
        "check": False,
    }
    frames = list(pixels(3, side, side, 3))
    with tk.build(model_from(text, **constants), **options) as built:
        expected = [
            built.run(Image.fromarray(frame)) for frame in (*frames, frames[0])
        ]  # ends the range check
        assert not built.executor.program._instances[QUANTIZED]
        found = [*built.predict(frames), *built.predict(frames[0])]
        assert built.executor.program._instances[QUANTIZED]
        for ours, outputs in zip(found, expected, strict=True):
            (theirs,) = built.head.decode(outputs, [(side, side)])
            np.testing.assert_allclose(ours.scores, theirs.scores, rtol=2e-6)


@pytest.mark.parametrize(("side", "zero_point"), [(16, np.int8(-3)), (15, np.uint8(0))])
def test_the_resize_quantizes_as_the_models_own_node(engine, side, zero_point):
    """Every other value is a tie. At a side of 15, no frame but the first is aligned."""
    layers = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(levels, s)"
    constants = {"s": np.float32(2 / 255), "z": zero_point, "levels": pixels(4, 3, 3, 3).view(np.int8)}
    assert_quantized_alike(engine, side, layers, constants)


@pytest.mark.parametrize("low", [0, -2 / 255])
@pytest.mark.heavy
def test_the_resize_quantizes_to_the_calibrated_range(engine, low):
    """The same ties, with an even zero point and an odd one."""
    samples = np.linspace(low, 2 + low, 100 * 3 * 16 * 16, dtype=np.float32).reshape(-1, 3, 16, 16)
    options = {"calibration": samples, "method": "minmax"}
    assert_quantized_alike(engine, 16, "d = Identity(x)", {"w": uniform(4, 3, 3, 3, low=-1)}, **options)


def test_a_slow_cameras_frames_wait_for_no_others(engine):
    taken = []

    def camera():
        while True:
            time.sleep(0.01)
            taken.append(1)
            yield scene()

    with (
        mock.patch.object(predictor, "_MOST_THREADS", 2),
        contextlib.closing(engine.predict(camera())) as results,
    ):
        assert boxes([next(results)]) == [BOX] and len(taken) <= 3


@pytest.mark.parametrize("where", ["host", "gpu"])
def test_a_camera_may_reuse_its_buffer(engine, where):
    frame = scene() if where == "host" else on_device(scene())

    def camera():
        for left in range(0, 16, 2):
            now = scene(box=(left, 8, 48, 16))
            frame._owner.upload(now) if where == "gpu" else np.copyto(frame, now)
            yield frame

    results = list(engine.predict(camera(), batch=4))
    assert [box[0] for box in boxes(results)] == list(range(0, 16, 2))
    assert np.array_equal(results[0].original, scene(box=(0, 8, 48, 16)))


def large_scene(left, height=384):
    frame = scene(512, height, (16 * left, 96, 400, 200), (200, 0, 0))
    assert frame.nbytes >= recurring.FEWEST_BYTES
    return frame


def summary(results):
    return [(result.boxes.tolist(), result.scores.tolist(), result.labels.tolist()) for result in results]


@pytest.mark.parametrize(
    ("resize", "height", "bgr"),
    [
        ("stretch", 352, True),
        pytest.param("stretch", 384, False, marks=pytest.mark.heavy),
        pytest.param("crop", 1056, False, marks=pytest.mark.heavy),
    ],
)
def test_frames_that_recur_are_read_where_they_lie(engine, resize, height, bgr):
    frames = [large_scene(1, height), *np.stack([large_scene(2, height), large_scene(3, height)])]
    settings = {"resize": resize, "interpolation": "opencv"}
    with tk.load(
        b"".join(engine_parts(dataclasses.replace(engine.data, preprocess=settings))), "cuda"
    ) as own:
        results = list(own.predict(iter(frames * 3), bgr=bgr))
        assert summary(results) == summary(own.predict(frames, bgr=bgr)) * 3
    assert len({str(each) for each in summary(results)}) == 3 or resize == "crop"
    copied = [not np.shares_memory(result.original, frames[n % 3]) for n, result in enumerate(results)]
    assert copied == [True] * 3 + [False] * 6
    assert np.array_equal(results[8].plot(), results[2].plot())
    with find_device(0):
        assert not any(locate(frame.ctypes.data) for frame in frames)  # no longer pinned


@pytest.mark.heavy
def test_a_still_camera_may_start_to_move(engine):
    lefts, frame = [1, 1, 1, 1, 2, 3, 3, 4], large_scene(0)

    def camera():
        for left in lefts:
            frame[...] = large_scene(left)
            yield frame

    results = list(engine.predict(camera()))
    assert summary(results) == summary(engine.predict(list(map(large_scene, lefts))))
    for number in (0, 4, 5, 6, 7):
        assert np.array_equal(results[number].original, large_scene(lefts[number]))
    with pytest.raises(tk.InputError, match="holds another picture"):
        results[3].plot()


@pytest.mark.heavy
def test_a_camera_that_changes_one_pixel_is_copied(engine):
    frame = large_scene(1)

    def camera():
        for frame[0, 0, 0] in range(4):
            yield frame

    assert [np.asarray(result.original)[0, 0, 0] for result in list(engine.predict(camera()))] == [0, 1, 2, 3]


@pytest.mark.heavy
def test_results_that_are_kept_hold_only_a_share_of_the_gpu(engine):
    frame = large_scene(0)

    def camera():
        for left in range(6):
            frame[...] = large_scene(left)
            yield frame

    with mock.patch.object(
        recurring, "_SHARE_OF_GPU", find_device(0).total_memory // (frame.nbytes * 3 // 2)
    ):
        results = list(engine.predict(camera(), bgr=True))
    assert [isinstance(each.original, np.ndarray) for each in results] == [
        True,
        False,
        False,
        True,
        True,
        True,
    ]
    for left, result in enumerate(pickle.loads(pickle.dumps(results))):
        assert np.array_equal(result.original, large_scene(left)[..., ::-1])


@pytest.mark.heavy
def test_two_streams_may_share_their_frames(engine):
    frames = [large_scene(1)] * 4
    for first, second in zip(engine.predict(iter(frames)), engine.predict(iter(frames)), strict=True):
        assert summary([first]) == summary([second]) and len(first.boxes)


def test_a_function_runs_on_the_host_with_one_warning(engine):
    def head(outputs):
        return {"boxes": outputs["y"][0, :, :4], "scores": outputs["y"][0, :, 4]}

    with pytest.warns(tk.KilnWarning, match="on the host.*is a function") as said:
        assert boxes(engine.predict([scene()] * 3, head=head, batch=2)) == [BOX] * 3
    assert len(said) == 1


def test_an_engine_without_the_kernels_says_so(engine):
    assert engine.report["predict_kernels"] == engine.report["targets"]
    plans = tuple(dataclasses.replace(plan, vision=()) for plan in engine.data.cuda)
    content = b"".join(engine_parts(dataclasses.replace(engine.data, cuda=plans)))
    with tk.load(content, "cuda") as old, pytest.warns(tk.KilnWarning, match="on the host.*no kernels"):
        assert boxes(old.predict([scene(), on_device(scene())])) == [BOX] * 2


def test_closing_ends_a_prediction(engine):
    loaded = tk.load(engine.to_bytes(), "cuda")
    with contextlib.closing(loaded.predict(itertools.repeat(scene()))) as results:
        assert boxes([next(results)]) == [BOX]
        loaded.close()
        with pytest.raises(tk.DeviceError, match="closed"):
            list(results)
    with warnings.catch_warnings(), pytest.raises(tk.DeviceError, match="closed"):
        warnings.simplefilter("error")
        next(loaded.predict(scene()))
