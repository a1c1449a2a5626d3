"""From every kind of source to results in that source's pixels."""

import base64
import functools
import http.server
import io
import itertools
import json
import pickle
import threading
import weakref

import numpy as np
import pytest
from PIL import Image

import tensorkiln as tk
from tensorkiln.vision import video
from tensorkiln.vision.resize import Placement, resize
from tests.support import scenes
from tests.support.samples import command, model_from
from tests.support.scenes import detector, save, scene

BOX = [16, 8, 48, 16]


def boxes(results):
    return [result.boxes[0].tolist() for result in results]


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_every_form_of_an_image_gives_its_box(tmp_path):
    pixels, path = scene(), save(tmp_path / "a.png", scene())
    (tmp_path / "list.txt").write_text("a.png\n")
    rgba = np.dstack([pixels, np.full((32, 64), 255, np.uint8)])
    arrays = [pixels, pixels[..., 0], pixels.transpose(2, 0, 1), pixels[None], rgba]
    forms = [*arrays, path, str(path), tmp_path, tmp_path / "list.txt", Image.open(path), encoded(pixels)]
    for form in forms:
        assert boxes(detector().predict(form)) == [BOX]
    assert boxes(detector().predict(iter(forms))) == [BOX] * len(forms)


@pytest.mark.parametrize(("engine_batch", "batch"), [("n", None), ("n", 2), (4, None), (4, 3)])
def test_frames_of_different_sizes_share_batches_and_keep_their_order(engine_batch, batch):
    wanted = [[2 * n, 4 * n, 8 * n, 12 * n] for n in range(1, 6)]
    frames = [scene(32 * n, 16 * n, box) for n, box in enumerate(wanted, start=1)]
    results = list(detector(engine_batch).predict(frames, batch=batch))
    assert boxes(results) == wanted
    assert [(result.frame, result.size) for result in results] == [
        (n, (32 * n + 32, 16 * n + 16)) for n in range(5)
    ]


def test_opencvs_frames_have_blue_first():
    red = scene(colour=(255, 0, 0))
    assert next(detector().predict(red)).class_names == ["red"]
    assert next(detector().predict(red, bgr=True)).class_names == ["dark"]
    assert next(detector().predict(red[..., ::-1], bgr=True)).class_names == ["red"]


def test_a_camera_may_reuse_its_buffer_and_is_read_only_a_little_ahead():
    taken, buffer = [], scene()

    def camera():
        while True:
            taken.append(left := 2 * (len(taken) % 20))
            buffer[...] = scene(box=(left, 8, left + 8, 16))
            yield buffer

    threads, results = threading.active_count(), detector().predict(camera())
    for count in range(1, 31):
        assert next(results).boxes[0, 0] == taken[count - 1] and len(taken) <= count + 3
    results.close()
    assert threading.active_count() == threads


def test_only_a_frame_that_its_source_can_still_reach_is_copied():
    addresses, kept = [], []

    def give(frame, keep=lambda frame: None):
        addresses.append(frame.ctypes.data)
        kept.append(keep(frame))
        return frame

    def source():
        yield give(scene())
        yield give(scene()[..., ::-1])
        yield give(np.frombuffer(scene().tobytes(), np.uint8).reshape(32, 64, 3), lambda frame: frame)
        yield give(scene(), lambda frame: frame)
        yield give(scene(), lambda frame: frame[1:])
        yield give(scene(), memoryview)
        yield give(scene(), weakref.ref)
        yield give(scene()[1:], lambda frame: frame.base)
        yield give(np.frombuffer(bytearray(scene()), np.uint8).reshape(32, 64, 3))

    results = list(detector().predict(source()))
    copied = [result.original.ctypes.data != at for result, at in zip(results, addresses, strict=True)]
    assert copied == [False] * 3 + [True] * 6


def test_results_ahead_of_a_sources_error_are_given():
    def camera():
        yield from [scene()] * 3
        raise ConnectionError

    found = []
    with pytest.raises(ConnectionError):
        for result in detector().predict(camera(), batch=2):
            found.append(result)
    assert boxes(found) == [BOX] * 3


def test_an_unreadable_file_is_skipped_among_others_and_raises_alone(tmp_path):
    save(tmp_path / "b.png", scene())
    (tmp_path / "a.jpg").write_text("no image")
    with pytest.warns(tk.KilnWarning, match=r"a\.jpg.*skipped"):
        assert [result.source for result in detector().predict(tmp_path, batch=2)] == [
            str(tmp_path / "b.png")
        ]
    with pytest.raises(tk.InputError, match=r"a\.jpg"):
        next(detector().predict(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), {}, "goes to `run`"),
        (np.zeros((0, 8, 3), np.uint8), {}, "of shape"),
        (np.zeros(8, np.uint8), {}, "of shape"),
        ({"x": scene()}, {}, "is a dict"),
        ([3], {}, "is a int"),
        ("no/such/folder", {}, "no/such/folder"),
        (scene(), {"score": 25}, "from 0 to 1"),
        (scene(), {"batch": 0}, "from 1 up"),
        (scene(), {"batch": 5}, "at most 4"),
        (scene(), {"bgr": "no"}, "True or False"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(tk.KilnError, match=message):
        list(detector(4).predict(source, **options))


def test_an_uncertain_head_lists_the_choices_and_a_function_will_do():
    engine = tk.build(scenes.bounds_model(), device="cpu", check=False)
    with pytest.raises(tk.OptionError, match=r"Such outputs fit .*yolo-end2end"):
        engine.predict(scene())

    def head(outputs):
        return {"boxes": outputs["y"][0, :, :4], "scores": outputs["y"][0, :, 4]}

    assert boxes(engine.predict([scene()] * 3, head=head, batch=2)) == [BOX] * 3
    engine.head = head
    with pytest.raises(tk.OptionError, match="Pass the function again"):
        next(tk.load(engine.to_bytes(), "cpu").predict(scene()))


def test_the_head_and_the_names_are_saved():
    (result,) = pickle.loads(pickle.dumps(detector())).predict(scene())
    assert json.loads(result.to_json()) == {
        "size": [64, 32],
        "boxes": [BOX],
        "scores": [1],
        "labels": [1],
        "class_names": ["red"],
    }
    assert not len(next(detector().predict(scene(colour=200), score=0.9)).boxes)


def test_a_pixel_mask_is_filled_in():
    text = (
        """(float[n, 3, h, w] x, int64[n, h, w] pixel_mask) => (int64[n, h, w] y) { y = Abs(pixel_mask) }"""
    )
    engine = tk.build(model_from(text), head="segmenter", device="cpu", check=False)
    maps = [result.label_map for result in engine.predict([scene(), scene(40, 20)], batch=2)]
    assert [(each.shape, each.min()) for each in maps] == [((32, 64), 1), ((20, 40), 1)]


def test_plot_draws_on_a_copy():
    frame = scene(200, 100, (50, 50, 150, 75), colour=(0, 0, 255))
    (result,) = detector().predict(frame)
    changed = (np.asarray(result.plot()) != frame).any(axis=2)
    assert changed[50:75, 50].all() and changed[50:75, 150].all() and changed[40, 52]
    assert not changed[53:73, 53:148].any() and not changed[77:].any()
    assert np.array_equal(frame, scene(200, 100, (50, 50, 150, 75), colour=(0, 0, 255)))


def test_label_maps_and_masks_survive_json():
    (result,) = scenes.colour_segmenter().predict(scene(colour=(0, 0, 255)), labels=["a", "b", "c"])
    line = json.loads(result.to_json())
    runs = line["label_map"]
    assert np.array_equal(
        np.repeat(runs["values"], runs["counts"]).reshape(runs["size"]), scene(colour=2)[..., 0]
    )
    assert line["names"] == {"0": "a", "2": "c"} and result.plot().size == (64, 32)

    tools = pytest.importorskip("pycocotools.mask")
    masks = np.random.default_rng(0).random((4, 5, 7)) > 0.5
    for mask, runs in zip(masks, tk.Result(masks=masks).to_dict()["masks"], strict=True):
        assert np.array_equal(tools.area(coded := tools.frPyObjects(runs, 5, 7)), mask.sum())
        assert coded == tools.encode(np.asfortranarray(mask, np.uint8))


@pytest.mark.parametrize("size", [(10, 7), (24, 24), (25, 61)])
@pytest.mark.parametrize("preprocess", [{}, {"bgr": True, "scale": 1, "mean": 128}])
def test_an_image_of_any_size_is_enlarged_in_tiles(size, preprocess):
    frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    (result,) = scenes.enlarger(**preprocess).predict(frame)
    assert np.array_equal(result.image, frame.repeat(2, 0).repeat(2, 1))
    assert np.array_equal(
        Image.open(io.BytesIO(base64.b64decode(result.to_dict()["image"]["png"]))), result.image
    )


def test_a_model_of_luma_keeps_the_colours_and_a_letterbox_is_cut_off():
    frame = np.full((20, 40, 3), (200, 40, 90), np.uint8)
    for engine, shape in (scenes.enlarger(1), (40, 80)), (scenes.enlarger(1, resize="letterbox"), (24, 48)):
        np.testing.assert_allclose(
            next(engine.predict(frame)).image, np.broadcast_to(frame[0, 0], (*shape, 3)), atol=3
        )


@pytest.mark.heavy
@pytest.mark.parametrize("size", [(640, 360), (33, 500), (214, 160), (900, 700), (428, 64), (107, 64)])
def test_the_opencv_interpolation_is_opencvs(size):
    cv2 = pytest.importorskip("cv2")
    pixels = np.random.default_rng(0).integers(256, size=(320, 428, 3), dtype=np.uint8)
    found = resize(pixels, Placement.stretch((428, 320), size), "opencv")
    assert np.array_equal(found, cv2.resize(pixels, size))
    assert np.array_equal(
        resize(pixels[..., ::-1], Placement.stretch((428, 320), size), "opencv"), found[..., ::-1]
    )


@pytest.mark.gpu
def test_a_gpu_engine_takes_frames_from_the_host_and_the_gpu():
    torch = pytest.importorskip("torch")
    with tk.load(detector().to_bytes(), "cuda") as engine:
        assert boxes(engine.predict([scene(), torch.from_numpy(scene()).cuda()] * 20, batch=3)) == [BOX] * 40


@pytest.fixture
def clip(tmp_path):
    """20 frames, 0.1 s apart, in which the box moves right."""
    pytest.importorskip("av")
    with video.writing_video(tmp_path / "a:clip.mp4") as add:
        for number in range(20):
            add(scene(box=(2 * number, 8, 2 * number + 16, 16)), number / 10)
    return tmp_path / "a:clip.mp4"


def remux(source, target, rotation=0, **options):
    import av

    with av.open(str(source)) as given, av.open(str(target), "w", options=options) as made:
        track = made.add_stream_from_template(given.streams.video[0])
        if rotation:
            track.set_display_rotation(rotation)
        for packet in (packet for packet in given.demux() if packet.size):
            packet.stream = track
            made.mux(packet)
    return target


def test_a_video_is_read_in_order_and_upright(clip, tmp_path):
    results = list(detector().predict(clip, batch=3))
    assert [(r.frame, r.boxes[0, 0]) for r in results] == [(n, 2 * n) for n in range(20)]
    assert [r.time for r in results] == pytest.approx(np.arange(20) / 10)
    turned = next(detector().predict(remux(clip, tmp_path / "phone.mp4", 90)))
    assert (turned.size, turned.boxes.tolist()) == ((32, 64), [[8, 48, 16, 64]])


def test_a_stream_is_read_and_its_password_is_not_shown(clip, tmp_path, monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    remux(clip, tmp_path / "live.ts")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            address = f"127.0.0.1:{server.server_port}/live.ts"
            results = list(detector().predict(f"http://me:secret@{address}"))
        finally:
            server.shutdown()
    assert [(r.source, r.boxes[0, 0]) for r in results] == [(f"http://{address}", 2 * n) for n in range(20)]


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_a_video_that_is_cut_short_gives_its_frames_and_then_an_error(clip, tmp_path, name):
    whole = remux(clip, tmp_path / name, **({"movflags": "faststart"} if "mp4" in name else {})).read_bytes()
    (tmp_path / name).write_bytes(whole[:-220])
    errors = []
    assert 0 < len(list(detector().predict(tmp_path / name, on_error=errors.append))) < 20
    assert [name in error.message for error in errors] == [True]


def test_the_command_writes_lines_drawings_and_coco_results(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detector().save("e.kiln")
    for name in ("in/7.png", "in/7.bmp", "in/deep/b.jpg"):
        save(tmp_path / name, scene())
    (tmp_path / "in/bad.png").write_bytes(b"")
    (tmp_path / "list.txt").write_text("gone.jpg\n")
    line = "predict", "e.kiln", "in", clip.name, "list.txt", "--device", "cpu"
    done = command(*line, "--json", "--save", "out", "--coco", "found.json")
    lines = list(map(json.loads, done.out.splitlines()))
    assert (done.status, len(lines), lines[0]["boxes"], lines[-1]["frame"]) == (1, 23, [BOX], 19)
    assert all(text in done.err for text in ("bad.png", "gone.jpg", "2 of 6 files", "a second"))
    written = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.*"))
    assert written == ["a:clip.mp4", "in/7.png", "in/7.png.png", "in/deep/b.jpg"]
    assert [time for _, time in video.read_video("out/a:clip.mp4")] == pytest.approx(np.arange(20) / 10)
    first = json.loads((tmp_path / "found.json").read_text())[0]
    assert first == {"image_id": 7, "category_id": 1, "bbox": [16, 8, 32, 8], "score": 1}
    assert command("predict", "e.kiln", "in/7.png", "-q").out == "in/7.png: 1 red\n"


def test_ctrl_c_keeps_the_video_that_was_drawn(clip, tmp_path, monkeypatch):
    def interrupted(name):
        yield from itertools.islice(whole(name), 12)
        raise KeyboardInterrupt

    whole = video.read_video
    monkeypatch.setattr(video, "read_video", interrupted)
    detector().save(tmp_path / "e.kiln")
    done = command("predict", tmp_path / "e.kiln", clip, "--save", tmp_path / "out")
    assert done.status == 130
    assert len(list(whole(str(tmp_path / "out" / clip.name)))) == len(done.out.splitlines()) >= 9


def test_the_command_does_not_draw_over_its_sources(tmp_path):
    detector().save(tmp_path / "e.kiln")
    before = save(tmp_path / "a.png", scene()).read_bytes()
    for option in (("--save", tmp_path), ("--coco", tmp_path / "a.png")):
        done = command("predict", tmp_path / "e.kiln", tmp_path, *option)
        assert (done.status, "overwrite" in done.err, (tmp_path / "a.png").read_bytes()) == (1, True, before)
