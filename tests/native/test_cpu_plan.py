"""The C API on the CPU, beside the Python runtime."""

import ctypes
import dataclasses
import json
import warnings

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.engine.cpu_plan import CpuPlan
from tests.native.samples import engine_with_every_field, to_bytes
from tests.quantize.test_number_formats import COMPRESSED
from tests.support.libkiln import HOST, Failure, Options, assert_identical
from tests.support.samples import batch_of, classifier, model_from

pytestmark = pytest.mark.heavy
F = np.float32


def build(model, **options):
    with warnings.catch_warnings(action="ignore"), tk.build(model, device="cpu", **options) as engine:
        return engine.to_bytes()


def assert_same_as_python(kiln, content, *all_feeds):
    with (
        kiln.load(content) as engine,
        engine.context() as context,
        tk.load(content, "cpu", threads=1) as python,
    ):
        for feeds in all_feeds:
            assert_identical(context.run(feeds), python.run(feeds))


@pytest.fixture(scope="module")
def int8():
    return build(
        classifier(),
        precision="int8",
        calibration=batch_of(16),
        shapes={"x": "1x3x16x16:2x3x16x16:8x3x16x16"},
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_any_batch_gives_pythons_outputs(kiln, precision):
    content = build(classifier(), precision=precision)
    assert_same_as_python(kiln, content, *({"x": batch_of(size)} for size in (3, 1, 0, 9)))


def test_fp8_gives_pythons_outputs(kiln):
    content = build(classifier(), precision="fp8", calibration=batch_of(16), max_drop=1)
    assert_same_as_python(kiln, content, {"x": batch_of(4)})


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_weights_give_pythons_outputs(kiln, name):
    model, feeds = COMPRESSED[name][0]()
    assert_same_as_python(kiln, build(model), feeds)


def test_int8_gives_pythons_outputs_and_refuses_what_quantizing_would_hide(kiln, int8):
    assert_same_as_python(kiln, int8, {"x": batch_of(4)})
    for value, word in ((np.nan, "NaN"), (-np.inf, "an infinity")):
        x = batch_of(1)
        x.flat[5] = value
        with kiln.load(int8) as engine, pytest.raises(Failure, match=f"'x' holds {word}, first in element 5"):
            engine.run({"x": x})


@pytest.mark.parametrize(
    ("files", "shape"),
    [(["fastestdet.onnx"], (1, 3, 352, 352)), (["ultraface_rfb320.prototxt"], (1, 3, 240, 320))],
)
def test_trained_models_give_pythons_outputs(kiln, data, files, shape):
    content = build(data / "models" / files[0], precision="fp16")
    with kiln.load(content) as engine:
        name = engine.infos("input")[0].name.decode()
    assert_same_as_python(kiln, content, {name: np.random.default_rng(0).random(shape, F)})


def test_several_inputs_scalars_and_other_types(kiln):
    text = """(int64[n] a, bool flag, float16[n, 2] h) => (int64[n] c, float16[n, 2] g) {
        minus = Neg(a)  c = Where(flag, a, minus)  g = Identity(h) }"""
    feeds = {"a": np.arange(3), "flag": np.array(False), "h": np.ones((3, 2), np.float16)}
    with kiln.load(build(model_from(text))) as engine:
        assert_identical(engine.run(feeds), {"c": -feeds["a"], "g": feeds["h"]})
        with pytest.raises(Failure, match="Dimension 'n' is 2 in input 'h', but was 3"):
            engine.run(feeds | {"h": feeds["h"][:2]})
        with pytest.raises(Failure, match="Input 'flag' was not given"):
            engine.run({"a": feeds["a"]})
        with pytest.raises(Failure, match="has 3 inputs"):
            engine.run({None: feeds["a"]})


def test_an_output_does_not_share_an_inputs_memory(kiln):
    content = build(model_from("(float[2] x) => (float[2] y) { y = Identity(x) }"))
    with kiln.load(content) as engine, engine.context() as context:
        context.run({"x": (x := np.ones(2, F))})
        x[:] = 5
        assert context.output("y").tolist() == [1, 1]


def test_shapes_are_known_ahead_of_a_run_unless_they_depend_on_the_data(kiln):
    text = """(float[n, 1, h, w] x) => (float[?, ?, ?, ?] pooled, int64[4, ?] found, float[?, ?] flat) {
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)  found = NonZero(x)
        flat = Flatten(pooled) }"""
    content = build(model_from(text))
    with kiln.load(content) as engine, engine.context() as context:
        for shape, pooled in (((2, 1, 9, 12), (2, 1, 4, 5)), ((1, 1, 3, 5), (1, 1, 1, 2))):
            context.set_input("x", np.zeros(shape, F), address=0, memory=HOST)
            inferred = [context.infer(name) for name in context.outputs]
            assert inferred == [pooled, (4, -1), (pooled[0], pooled[2] * pooled[3])]
        with pytest.raises(Failure, match="has a shape but no data"):
            context.run()
    assert_same_as_python(
        kiln, content, {"x": np.eye(4, dtype=F)[None, None]}, {"x": np.zeros((1, 1, 3, 3), F)}
    )


def test_outputs_go_to_the_callers_buffer_if_it_is_large_enough(kiln, int8):
    with kiln.load(int8) as engine, engine.context() as context:
        expected, y = context.run({"x": batch_of(2)})["y"], np.zeros((3, 10), F)
        context.set_output("y", y.ctypes.data, y.nbytes, HOST)
        context.run()
        assert (y[:2] == expected).all() and not y[2].any()
        with pytest.raises(Failure, match=r"holds 120 bytes, but float32 of shape \(4, 10\) takes 160"):
            context.run({"x": batch_of(4)})
        with pytest.raises(Failure, match="the last one failed"):
            context.output("y")


def test_an_engine_describes_itself_and_may_be_freed_before_its_context(kiln, int8):
    with tk.load(int8, "cpu") as python, kiln.load(int8) as engine:
        assert json.loads(kiln.c.kiln_engine_report(engine.handle)) == python.report
        assert kiln.c.kiln_engine_precision(engine.handle) == b"int8"
        assert kiln.c.kiln_version().decode() == tk.__version__
        (x,) = engine.infos("input")
        assert (x.name, x.shape[:4], x.dim_names[1]) == (b"x", [-1, 3, 16, 16], None)
        assert (x.dim_names[0].decode(), x.min[0], x.opt[0], x.max[0]) == (python.inputs[0].shape[0], 1, 2, 8)
        assert not kiln.c.kiln_engine_input(engine.handle, ctypes.c_size_t(1))
        context = engine.context()
    with context:
        assert context.run({"x": batch_of(1)})["y"].shape == (1, 10)


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"z": batch_of(1)}, "no input 'z'.\nThe choices are 'x'"),
        ({"x": batch_of(9)}, r"takes \(1..8, 3, 16, 16\)"),
        ({"x": batch_of(1)[0]}, "Add a batch axis"),
        ({"x": batch_of(1).transpose(0, 2, 3, 1)}, "channels-last"),
        ({"x": batch_of(1).astype(np.float64)}, "has type float64, but the engine takes float32"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(kiln, int8, feeds, words):
    with kiln.load(int8) as engine, pytest.raises(Failure, match=f"(?s)^INPUT: .*{words}"):
        engine.run(feeds)


def test_after_a_refused_input_no_run_reads_the_earlier_one(kiln, int8):
    with kiln.load(int8) as engine, engine.context() as context:
        context.run({"x": batch_of(1)})
        with pytest.raises(Failure, match="has shape"):
            context.set_input("x", batch_of(9))
        with pytest.raises(Failure, match="'x' was not given"):
            context.run()


def test_a_layer_that_fails_is_named(kiln):
    text = "(float[3] x, int64[1] i) => (float[1] y) { [pick] y = Gather(x, i) }"
    with (
        kiln.load(build(model_from(text))) as engine,
        pytest.raises(Failure, match=r"^INPUT: .*pick.*bounds"),
    ):
        engine.run({"x": np.ones(3, F), "i": np.array([7])})


def test_what_only_python_can_run_is_refused_by_name(kiln):
    data = engine_with_every_field()
    call = data.cuda[0].segments[1].plan.steps[1]
    with pytest.raises(Failure, match=r"^UNSUPPORTED: Layer 'own' needs the operator 'Own'"):
        kiln.load(to_bytes(dataclasses.replace(data, cpu=CpuPlan((call,), ("y",)))))
    with pytest.raises(Failure, match=r"^UNSUPPORTED: 'x' has the type object"):
        kiln.load(build(model_from("(string[2] x) => (string[2] y) { y = Identity(x) }")))


def test_wrong_arguments_are_errors(kiln, int8, tmp_path):
    for settings, words in (
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cuda:-1"}, "device is"),
        ({"threads": -1}, "threads is -1"),
    ):
        with pytest.raises(Failure, match=f"^ARGUMENT: {words}"):
            kiln.load(int8, **settings)
    for path, words in ((tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")):
        with pytest.raises(Failure, match=f"^FILE: Cannot read .*{words}"):
            kiln.load(path)
    handle = ctypes.byref(ctypes.c_void_p())
    with kiln.load(int8) as engine, engine.context() as context:
        for call in (
            ("engine_load", None, None, handle),
            ("engine_load", "path", None, None),
            ("engine_load", "path", ctypes.byref(Options()), handle),
            ("context_create", None, handle),
            ("context_run", None),
            ("context_set_input", context.handle, "x", None),
            ("context_set_output", context.handle, "y", None, ctypes.c_size_t(0), 7),
            ("context_get_output", None, "y", None),
        ):
            with pytest.raises(Failure, match=r"^ARGUMENT"):
                kiln.call(*call)
        with pytest.raises(Failure, match="is in GPU memory, but the engine runs on the CPU"):
            context.set_input("x", batch_of(1), address=4096)
