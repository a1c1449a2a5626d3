import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln import graph, options, quantize
from tensorkiln.engine import memory
from tensorkiln.engine.schema import ShapeRange
from tensorkiln.runtime.cpu import CpuProgram
from tests.support.samples import (
    batch_of,
    classifier,
    decibels,
    model_from,
    onnx_runtime_result,
    write_images,
)

F = np.float32
STEM, BODY, HEAD = 256 * 16 * 27, 256 * 16 * 144, 160  # multiply-accumulates of `classifier`


@pytest.mark.parametrize(("precision", "least"), [("fp32", 100), ("fp16", 55), ("int8", 30)])
def test_each_precision_survives_saving_and_is_close_to_the_source(tmp_path, precision, least):
    calibration = batch_of(64) if precision == "int8" else None
    built = tk.build(classifier(), precision=precision, calibration=calibration, device="cpu")
    built.save(tmp_path / "model.kiln")
    loaded, x = tk.load(tmp_path / "model.kiln", "cpu"), batch_of(5, seed=9)
    np.testing.assert_array_equal(loaded.run(x)["y"], built.run(x)["y"])
    assert decibels(loaded.run(x)["y"], onnx_runtime_result(classifier(), {"x": x})["y"]) > least
    assert loaded.report == built.report
    assert loaded.report["check"]["status"] == "passed"


def test_the_report_says_what_really_runs_in_integers():
    report = tk.build(classifier(), calibration=batch_of(64), keep_float="stem", device="cpu").report
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert (report["format_version"], report["precision"], report["targets"]) == (1, "int8", [])
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3, 16, 16]}]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 10]}]
    assert [(layers[name]["precision"], layers[name]["macs"]) for name in ("stem", "body")] == [
        ("fp32", STEM),
        ("int8", BODY),
    ]
    assert report["int8_mac_fraction"] == pytest.approx(BODY / (STEM + BODY + HEAD), abs=1e-3)
    assert all(layer["reason"] for layer in report["layers"] if layer["precision"] != "int8")


def test_work_and_memory_are_counted_at_the_tuned_shape():
    shapes = {"x": "1x3x16x16:4x3x16x16:8x3x16x16"}
    report = tk.build(classifier(), shapes=shapes, device="cpu").report
    assert report["macs"] == 4 * (STEM + BODY + HEAD)
    assert report["memory"]["arena"] == 3 * (4 * 16 * 256 * 4)
    assert report["inputs"][0]["range"]["max"] == [8, 3, 16, 16]


def test_g1_dynamic_sizes_need_no_range():
    model = model_from("(float[n, 1, h, w] x) => (y) { y = Conv(x, k) }", k=np.ones((1, 1, 3, 3), F))
    engine = tk.build(model, device="cpu")
    assert engine.run(np.ones((2, 1, 3, 4), F))["y"].tolist() == [[[[9, 9]]]] * 2
    with pytest.raises(tk.InputError, match=r"failed on these inputs: in layer 'y' \(Conv\)"):
        engine.run(np.ones((1, 1, 1, 1), F))


def test_g5_an_output_may_have_no_rows():
    text = """(float[n, 3, 4] boxes, float[n, 1, 3] scores) => (picked) {
        picked = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    engine = tk.build(model_from(text, most=[5], overlap=F([0.5]), least=F([0.5])), device="cpu")
    boxes = np.tile(F([0, 0, 1, 1]), (2, 3, 1))
    assert engine.run([boxes[:1], np.zeros((1, 1, 3), F)])["picked"].shape == (0, 3)
    assert engine.run([boxes, F([[[0, 0, 0]], [[0, 0.9, 0]]])])["picked"].tolist() == [[1, 0, 1]]


def test_the_graph_is_cut_at_named_tensors():
    engine = tk.build(classifier(), inputs="d", outputs=["e"], device="cpu")
    assert engine.run(np.full((1, 16, 16, 16), -1, F))["e"].max() == 0


def test_the_metric_is_given_engines_that_take_images(tmp_path):
    images, seen = write_images(tmp_path, 40), []

    def metric(engine):
        seen.append(engine.precision)
        return float(engine.run(images[:2])["y"].shape[0])

    tk.build(classifier(), calibration=tmp_path, metric=metric, max_drop=0.1, device="cpu")
    assert set(seen) == {"fp32", "int8"}


@pytest.mark.heavy
def test_j4_two_builds_give_the_same_bytes(tmp_path):
    """Each is a new process with its own order of sets, and its own path to the same files."""
    program = """if True:
        import importlib.util, sys, tensorkiln as tk
        targets = ["sm_86"] if importlib.util.find_spec("triton") else []
        shapes = {"x": "1x3x16x16:2x3x16x16:9x3x16x16"}
        engine = tk.build("model.onnx", calibration="images", shapes=shapes, device="cpu", targets=targets)
        engine.save("e")
    """
    for name in "12":
        write_images(tmp_path / name / "images", 40)
        onnx.save(classifier(), tmp_path / name / "model.onnx")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONHASHSEED", name)
            patch.setenv("TENSORKILN_CACHE", str(tmp_path / name / "cache"))
            subprocess.run([sys.executable, "-c", program], cwd=tmp_path / name, check=True)
    assert (tmp_path / "1/e").read_bytes() == (tmp_path / "2/e").read_bytes()


def with_unsound_rewrite(monkeypatch, op_type, replacement):
    clean = graph.clean

    def unsound(model):
        next(node for node in clean(model).graph if node.op_type == op_type).op_type = replacement
        return model

    monkeypatch.setattr(graph, "clean", unsound)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_k1_an_unsound_rewrite_fails_the_build_and_writes_nothing(monkeypatch, tmp_path, precision):
    with_unsound_rewrite(monkeypatch, "Add", "Sub")
    settings = {"precision": precision, "device": "cpu"}
    if precision == "int8":
        settings |= {"calibration": batch_of(40), "cache": tmp_path / "cache"}
    with pytest.raises(
        tk.BuildError, match="Output 'y' of the engine on cpu differs from the source model's"
    ):
        tk.build(classifier(), save_to=tmp_path / "engine", **settings)
    assert not list(tmp_path.iterdir())
    assert tk.build(classifier(), check=False, **settings).report["check"] is None


def test_a_difference_behind_a_threshold_is_only_a_warning(monkeypatch):
    with_unsound_rewrite(monkeypatch, "Neg", "Abs")
    with pytest.warns(tk.KilnWarning, match="threshold or a ranking"):
        engine = tk.build(model_from("(float[9] x) => (y) { a = Neg(x)  y = ArgMax(a) }"), device="cpu")
    assert engine.report["check"]["status"] == "inconclusive"


@pytest.mark.parametrize(
    ("layer", "batches"),
    [
        ("y = Softmax<axis = 1>(x)", [3, 40]),
        ("y = Softmax<axis = 0>(x)", [3, 40, 3, 40, 40]),
        ("y = Reshape(x, shape)", [3, 40, 40]),
    ],
)
def test_a_large_batch_is_checked_in_three_rows_where_they_are_independent(monkeypatch, layer, batches):
    seen, run = [], CpuProgram.run
    monkeypatch.setattr(
        CpuProgram, "run", lambda self, feeds: seen.append(len(feeds["x"])) or run(self, feeds)
    )
    model = model_from(f"(float[40, 6] x) => (y) {{ {layer} }}", shape=np.array([40, 2, 3]))
    assert tk.build(model, device="cpu").report["check"]["status"] == "passed"
    assert seen == batches


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"ranges": {"x": (-4, 4)}}])
def test_a_large_batch_that_cleaning_builds_in_is_checked(options):
    text = """(float[n, 6] x) => (y) {
        rows = Shape<end = 1>(x)  shape = Concat<axis = 0>(rows, rest)
        a = MatMul(x, w)  b = Reshape(a, shape)  y = Softmax(b)
    }"""
    model = model_from(text, rest=np.array([2, 3]), w=np.eye(6, dtype=np.float32))
    engine = tk.build(model, shapes={"x": (40, 6)}, device="cpu", **options)
    assert engine.report["check"]["status"] == "passed"


def test_a_wrong_engine_with_a_large_batch_is_refused(monkeypatch):
    with_unsound_rewrite(monkeypatch, "Neg", "Abs")
    with pytest.raises(tk.BuildError, match="differs from the source"):
        tk.build(model_from("(float[40, 6] x) => (y) { y = Neg(x) }"), device="cpu")


def test_a_source_in_half_precision_is_not_held_to_fp32():
    text = """(float[64] x) => (y) {
        half = Cast<to = 10>(x)
        a = Add(half, big)
        b = Sub(a, big)
        y = Cast<to = 1>(b)
    }"""
    assert tk.build(model_from(text, big=np.float16(30)), device="cpu").report["check"]["status"] == "passed"


def test_a_model_that_draws_random_numbers_is_not_compared():
    engine = tk.build(model_from("(float[9] x) => (y) { y = RandomNormalLike(x) }"), device="cpu")
    assert engine.report["check"] == {
        "status": "skipped",
        "reason": "The model draws random numbers.",
        "plans": {"cpu": "not run"},
    }


class Interrupted(Exception):
    pass


def test_the_next_build_reuses_a_finished_calibration(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "caches"))
    calibrated, apply_precision = [], quantize.apply_precision
    monkeypatch.setattr(
        quantize, "apply_precision", lambda *given: calibrated.append(1) or apply_precision(*given)
    )
    images = write_images(tmp_path / "images", 40)

    def build(model=None, *, fail=False, **settings):
        def progress(stage, done, total):
            if fail and stage == "Loading the engine":
                raise Interrupted

        calibrated.clear()
        settings = {
            "calibration": tmp_path / "images",
            "cache": tmp_path / "table",
            "method": "mse",
        } | settings
        content = tk.build(model or classifier(), progress=progress, device="cpu", **settings).to_bytes()
        table = (tmp_path / "table").read_bytes()
        (tmp_path / "table").unlink()
        return content, table

    whole = build()
    assert not list((tmp_path / "caches/calibration").iterdir())
    with pytest.raises(Interrupted):
        build(fail=True)
    assert not (tmp_path / "table").exists()

    for change in ({"model": classifier(seed=1)}, {"method": "minmax"}, {"preprocess": {"bgr": True}}):
        assert build(**change) != whole and calibrated, f"C3: {list(change)} was ignored"
    original = images[0].read_bytes()
    images[0].write_bytes(images[1].read_bytes())
    build()
    assert calibrated
    images[0].write_bytes(original)
    assert build() == whole and not calibrated


def test_a_cache_folder_that_cannot_be_written_does_not_fail_the_build(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "file"))
    assert tk.build(classifier(), calibration=batch_of(40), method="minmax", device="cpu").precision == "int8"


def test_h2_host_memory_is_checked_before_it_is_taken(monkeypatch):
    monkeypatch.setattr(memory, "available_host_memory", lambda: 1 << 30)
    with pytest.raises(
        tk.OutOfMemoryError, match=r"layer 'skip' needs 4\.6 GiB of host memory, and 1\.0 GiB"
    ):
        tk.build(classifier(), shapes={"x": (100_000, 3, 16, 16)}, device="cpu")
    assert tk.build(classifier(), device="cpu").run(batch_of(1))["y"].shape == (1, 10)


def test_h2_an_allocation_that_fails_in_a_run_leaves_the_engine_usable():
    engine = tk.build(model_from("(float[1] x, int64[1] size) => (y) { y = Expand(x, size) }"), device="cpu")
    with pytest.raises(tk.OutOfMemoryError, match="host"):
        engine.run([F([1]), [2**50]])
    assert engine.run([F([1]), [2]])["y"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "given",
    [
        (1, 3, 8),
        [1, 3, 8],
        np.array([1, 3, 8]),
        "1x3x8",
        "1, 3, 8",
        "(1,3,8)",
        "1 X 3 × 8",
        [(1, 3, 8)] * 3,
        "1x3x8:1x3x8:1x3x8",
    ],
)
def test_spellings_of_a_shape(given):
    assert options.parse_shapes({"x": given}) == {"x": ShapeRange(*[(1, 3, 8)] * 3)}


def test_spellings_of_targets():
    assert options.parse_targets(["sm_86, SM89", 8.0, 120, "sm_90a", "86"]) == (
        "sm_86",
        "sm_89",
        "sm_80",
        "sm_120",
        "sm_90",
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shapes": (1, 3, 16, 16)}, "shapes is"),
        ({"shapes": {"x": (-1, 3, 16, 16)}}, "a size must be from 1"),
        ({"shapes": {"x": (1.5, 3, 16, 16)}}, "The shape of 'x' is"),
        ({"shapes": {"x": "1x3:2x3"}}, "The shape of 'x' is"),
        ({"shapes": {"x": "4x3x16x16:2x3x16x16:8x3x16x16"}}, "min <= opt <= max"),
        ({"shapes": {"z": (1, 3, 16, 16)}}, "'z'"),
        ({"precision": "int4"}, "int4"),
        ({"targets": "sm_10"}, "no target 'sm_10'"),
        ({"workspace": "much"}, "workspace is 'much'"),
        ({"tune_seconds": -1}, "tune_seconds is -1"),
        ({"device": "npu"}, "device is 'npu'"),
        ({"metric": "top1"}, "metric is 'top1'"),
        ({"outputs": 3}, "outputs is 3"),
        ({"preprocess": {"sdt": 1}}, "Did you mean 'std'"),
    ],
)
def test_an_option_that_cannot_be_used_is_named(settings, message):
    with pytest.raises(tk.OptionError, match=message):
        tk.build(classifier(), **settings)


def test_the_public_names():
    assert all(getattr(tk, name) is not None for name in tk.__all__)
    errors = [getattr(tk, name) for name in tk.__all__ if name.endswith("Error")]
    assert all(issubclass(error, tk.KilnError) for error in errors)
    assert not hasattr(tk, "absent")


@pytest.mark.heavy
def test_f2_on_a_gpu_a_layer_that_stays_in_float_uses_half_and_says_why():
    with pytest.importorskip("tests.support.interpreter").interpreted_gpu():
        settings = {"calibration": batch_of(40), "method": "minmax", "device": "cuda", "tune": False}
        with tk.build(classifier(), **settings) as engine:
            layers = {layer["name"]: layer for layer in engine.report["layers"]}
    assert engine.report["conversions"] == 1  # of the input
    assert [layers[name]["precision"] for name in ("stem", "body", "head")] == ["int8", "int8", "fp16"]
    assert layers["head"]["reason"] and {layer["device"] for layer in layers.values()} == {"cuda"}
