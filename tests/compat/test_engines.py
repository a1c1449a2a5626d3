"""Parsing, building, loading and running through the TensorRT interface."""

import json
import re

import numpy as np
import onnx.parser
import pytest

import tensorkiln as tk
import tensorkiln.compat.tensorrt as trt
from tensorkiln.compat.standins import pycuda_driver as cuda
from tests.support.samples import decibels, model_from
from tests.support.trt import Calibrator, Log, Session, infer, normal, reference, small_model

X = normal(3, 3, 12, 12, seed=5)
(Y,) = reference(small_model(), {"x": X})


def shaped(*batches):
    return [(batch, 3, 12, 12) for batch in batches]


@pytest.fixture(scope="module")
def plan():
    session = Session(model=small_model())
    session.profile("x", *shaped(1, 2, 4))
    session.profile("x", *shaped(5, 6, 8))
    return session.builder.build_serialized_network(session.network, session.config)


@pytest.fixture
def engine(plan):
    with trt.Runtime(Log()) as runtime:
        return runtime.deserialize_cuda_engine(bytearray(plan))


def test_flag_numbers_follow_the_generation():
    flags, kinds = trt.BuilderFlag, trt.NetworkDefinitionCreationFlag
    seen = {}
    for version in (7, 8, 10, 11):
        trt.use_version(version)
        config = Session().config
        config.flags = 1 << 4 | 1 << int(flags.FP16)
        seen[trt.__version__] = int(flags.TF32), int(flags.REFIT), config.get_flag(flags.STRICT_TYPES)
        assert config.get_flag(flags.FP16) and config.flags == 17
        assert int(kinds.STRONGLY_TYPED) == {7: 2, 8: 2, 10: 1, 11: 0}[version]
        assert Session(0).network.has_implicit_batch_dimension == (version < 10)
    old, new = (7, 5, True), (6, 4, False)
    assert seen == {"7.2.3.4": old, "8.6.1": old, "10.16.0": new, "11.1.0": new}
    with pytest.raises(tk.OptionError, match="Choose 7"):
        trt.use_version("9")


def test_every_public_name_exists():
    assert all(getattr(trt, name) is not None for name in trt.__all__)
    assert (trt.nptype(trt.float16), trt.float32.itemsize, trt.volume(trt.Dims([2, 3]))) == (np.float16, 4, 6)
    assert (str(trt.float32), str(trt.Dims3(1, 2, 3)), trt.Dims((4, 5))[::-1]) == (
        "DataType.FLOAT",
        "(1, 2, 3)",
        (5, 4),
    )


def test_the_logger_prints_its_generations_line(capsys):
    logger = trt.Logger(trt.Logger.Severity.WARNING)
    logger.log(trt.Logger.INFO, "hidden")
    logger.log(trt.Logger.WARNING, "new")
    trt.use_version(7)
    logger.log(trt.Logger.ERROR, "old")
    pattern = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[TRT\] \[W\] new\n\[TensorRT\] ERROR: old\n"
    assert re.fullmatch(pattern, capsys.readouterr().err)


def test_tensors_by_name_and_by_binding(engine):
    assert list(engine) == ["x", "y", "x [profile 1]", "y [profile 1]"]
    assert (engine.num_io_tensors, engine.num_bindings, engine["y"], engine[0]) == (2, 4, 1, "x")
    assert (engine.get_binding_index("nothing"), engine.binding_is_input(2)) == (-1, True)
    assert engine.get_tensor_shape("y") == engine.get_binding_shape(3) == (-1, 5, 6, 6)
    assert engine.get_tensor_profile_shape("x", 1) == engine.get_profile_shape(1, 0) == shaped(5, 6, 8)
    assert (engine.get_tensor_mode("z"), engine.get_tensor_dtype("y")) == (trt.TensorIOMode.NONE, trt.float32)
    with pytest.raises(IndexError):
        engine.get_binding_name(4)


@pytest.mark.parametrize("form", ["execute_v2", "execute_async_v2", "execute", "execute_async", "arrays"])
def test_every_form_of_execute(engine, form):
    context, y = engine.create_execution_context(), np.zeros_like(Y)
    assert context.infer_shapes() == ["x"] and context.set_binding_shape(0, X.shape)
    assert context.all_binding_shapes_specified and context.get_binding_shape(1) == Y.shape
    buffers = [cuda.to_device(X), cuda.mem_alloc(Y.nbytes)]
    if form == "arrays":
        assert context.execute_v2([X, y])
    else:
        stream = {"stream_handle": cuda.Stream().handle} if "async" in form else {}
        assert getattr(context, form)(bindings=[int(buffers[0]), buffers[1]], **stream)
        cuda.memcpy_dtoh(y, buffers[1])
    assert decibels(y, Y) > 90


def test_mistakes_in_a_run_are_logged_and_give_false(engine):
    context, errors = engine.create_execution_context(), engine.logger.errors
    x, y = cuda.to_device(X), cuda.mem_alloc(Y.nbytes)
    assert not context.execute_v2([x, y]) and "shape of input 'x' is not set" in errors.pop()
    assert (
        not context.set_input_shape("x", (5, 3, 12, 12))
        and "(1, 3, 12, 12) to (4, 3, 12, 12)" in errors.pop()
    )
    assert not context.set_tensor_address("z", x) and "no input or output 'z'" in errors.pop()
    assert context.set_input_shape("x", X.shape)
    assert not context.execute_async_v3(0) and "'x' has no address" in errors.pop()
    assert not context.execute_v2([x, cuda.mem_alloc(1024)]) and re.search("'y'.*1,024.*2,160", errors.pop())
    assert not context.execute_v2([X.ctypes.data, y]) and re.search("'x'.*host pointer", errors.pop())
    assert not context.execute_v2(["x", y]) and "not a device pointer" in errors.pop()
    assert context.set_optimization_profile_async(1, 0)
    assert not context.execute_v2([x, y]) and "profile 1 takes" in errors.pop()


def test_an_output_sized_by_its_data_goes_to_the_allocator():
    text = '<ir_version: 8, opset_import: ["": 13]> g (float[4] x) => (int64[1, k] y) { y = NonZero(x) }'
    context = Session(model=onnx.parser.parse_model(text)).build().create_execution_context()

    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, name, memory, size, alignment):
            self.buffer = cuda.mem_alloc(size)
            return int(self.buffer)

        def notify_shape(self, name, shape):
            self.shape = shape

    allocator, x = Allocator(), cuda.to_device(np.float32([0, 2, 0, 3]))
    assert context.get_tensor_shape("y") == (1, -1)
    assert context.set_tensor_address("x", x) and context.set_output_allocator("y", allocator)
    assert context.execute_async_v3(0)
    assert allocator.shape == context.get_tensor_shape("y") == (1, 2)
    assert cuda.from_device(allocator.buffer, 2, np.int64).tolist() == [1, 3]


def test_output_shapes_follow_a_dynamic_height_and_width():
    session = Session(model=small_model())
    session.network.get_input(0).shape = (1, 3, -1, -1)
    session.profile("x", (1, 3, 4, 4), (1, 3, 12, 12), (1, 3, 20, 20))
    assert infer(session.build(), normal(1, 3, 9, 20))[0].shape == (1, 5, 5, 10)


def test_the_inspector_and_the_profiler(engine):
    information = json.loads(
        engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    )
    assert {"first", "second", "third"} <= set(information["Layers"]) and information["Bindings"][1] == "y"
    times = {}
    context = engine.create_execution_context()
    context.profiler = type(
        "Times", (trt.IProfiler,), {"report_layer_time": staticmethod(times.__setitem__)}
    )()
    assert context.set_input_shape("x", X.shape) and context.execute_v2([X, np.zeros_like(Y)])
    assert times and min(times.values()) >= 0


def test_engines_pass_between_the_two_interfaces(plan):
    assert decibels(tk.load(bytes(plan)).run(X)["y"], Y) > 90
    engine = trt.Runtime(Log()).deserialize_cuda_engine(tk.build(small_model(), tune=False).to_bytes())
    assert decibels(infer(engine, X)[0], Y) > 90


def test_what_is_not_an_engine_or_a_model_gives_none_or_false(plan):
    session = Session()
    for content in (b"", plan[:-9], b"ptrt" + bytes(99), small_model().SerializeToString()):
        assert trt.Runtime(session.log).deserialize_cuda_engine(content) is None
    parser = trt.OnnxParser(session.network, session.log)
    model = small_model()
    model.graph.node[1].op_type = "Magic"
    assert not parser.parse(b"junk") and not parser.parse_from_file("absent.onnx")
    assert not parser.parse(model.SerializeToString())
    assert (parser.num_errors, len(session.log.errors)) == (3, 7)
    assert parser.get_error(2).code() == trt.ErrorCode.UNSUPPORTED_NODE and "Magic" in str(
        parser.get_error(2)
    )
    assert "no outputs" in session.refusal()


def test_a_parsed_network_can_be_read_renamed_and_cut():
    session = Session(model=small_model())
    net = session.network
    assert [layer.type.name for layer in net] == ["CONVOLUTION", "ACTIVATION"] * 2 + ["CONVOLUTION"]
    assert (net.get_input(0).shape, net[2].get_output(0).shape) == ((-1, 3, 12, 12), (-1, 8, 6, 6))
    assert "no optimization profile" in session.refusal()
    net.get_input(0).shape, net.get_input(0).name = X.shape, "images"
    net.mark_output(net[1].get_output(0))
    engine = session.build()
    assert list(engine) == ["images", "y", "r"]
    y, r = infer(engine, X)
    assert decibels(y, Y) > 90 and r.shape == (3, 8, 12, 12) and r.min() == 0


def test_layers_can_be_added_before_and_after_a_parsed_model():
    session = Session(model=small_model(3))
    net = session.network
    halved = net.add_scale(net.get_input(0), trt.ScaleMode.UNIFORM, scale=np.float32([0.5]))
    net[0].set_input(0, halved.get_output(0))
    best = net.add_topk(net.get_output(0), trt.TopKOperation.MAX, 1, 2).get_output(1)
    net.unmark_output(net.get_output(0))
    net.mark_output(best)
    np.testing.assert_array_equal(infer(session.build(), X * 2)[0], Y.argmax(1, keepdims=True))


def test_inputs_and_outputs_take_the_types_that_the_script_sets():
    session = Session(model=small_model(3))
    x, y = session.network.get_input(0), session.network.get_output(0)
    x.dtype, y.dtype = trt.float16, trt.int8
    assert "has no scale" in session.refusal()
    y.dynamic_range = (-1, 12.7)
    (found,) = infer(session.build(), X.astype(np.float16))
    assert found.dtype == np.int8 and np.abs(found * 0.1 - Y).max() < 0.06


def test_a_constant_output_keeps_its_name():
    model = model_from("(float[2] x) => (float[2] y, float[2] w) { y = Neg(x) }", w=np.float32([1, 2]))
    engine = Session(model=model).build()
    assert list(engine) == ["x", "y", "w"]
    assert np.array(infer(engine, np.float32([3, 4]))).tolist() == [[-3, -4], [1, 2]]


def test_generation_8_has_no_64_bit_integers():
    text = '<ir_version: 8, opset_import: ["": 13]> g (int64[3] x) => (int64[3] y) { y = Neg(x) }'
    trt.use_version(8)
    (y,) = infer(Session(model=onnx.parser.parse_model(text)).build(), np.int32([1, 2, -3]))
    np.testing.assert_array_equal(y, np.int32([-1, -2, 3]), strict=True)


def precisions(engine):
    return {
        layer["name"]: layer["precision"] for layer in engine.kiln.report["layers"] if layer["op"] == "Conv"
    }


def test_dynamic_ranges_and_a_layers_precision():
    session = Session(model=small_model(3))
    session.config.set_flag(trt.BuilderFlag.INT8)
    session.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    session.network.get_input(0).dynamic_range = (-4, 4)
    for layer in session.network:
        assert layer.get_output(0).set_dynamic_range(-6, 6)
    with pytest.raises(ValueError, match="finite"):
        session.network.get_input(0).dynamic_range = (1, -1)
    assert "(1, -1)" in session.log.errors.pop()
    session.network[2].precision = trt.float32
    engine = session.build()
    assert precisions(engine) == {"first": "int8", "second": "fp32", "third": "int8"}
    assert decibels(infer(engine, X)[0], Y) > 30


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: setattr(s.config, "default_device_type", trt.DeviceType.DLA), "DLA"),
        (lambda s: s.config.set_flag(trt.BuilderFlag.FP4), "no FP4 kernels"),
        (lambda s: setattr(s.config, "algorithm_selector", trt.IAlgorithmSelector()), "algorithm_selector"),
        (
            lambda s: setattr(s.network.get_input(0), "allowed_formats", 1 << trt.TensorFormat.CHW4),
            "LINEAR for 'x'",
        ),
        (lambda s: s.profile("input", *shaped(3, 3, 3)), "'input', which is not an input"),
        (lambda s: s.profile("x", *shaped(1, 3, 3)), "Only a dimension of -1"),
        (lambda s: setattr(s.config, "progress_monitor", Cancelling()), "cancelled"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(change, words):
    session = Session(model=small_model(3))
    change(session)
    assert words in session.refusal()


class Cancelling(trt.IProgressMonitor):
    def step_complete(self, phase_name, step):
        return False


def test_refused_calls_log_their_names():
    session = Session()
    assert session.network.add_moe() is None and "add_moe is not supported" in session.log.errors.pop()
    with pytest.raises(RuntimeError, match="inconsistent"):
        session.profile("x", (2,), (1,), (3,))


@pytest.mark.parametrize("int8", [False, True])
def test_refit_changes_the_engine_and_its_contexts(int8):
    session, other = Session(model=small_model(3)), small_model(3)
    session.config.flags = 1 << trt.BuilderFlag.REFIT | int8 << trt.BuilderFlag.INT8
    session.config.int8_calibrator = Calibrator([X, -X, 1.5 * X, X[::-1] * 0.5])
    engine = session.build()
    refitter = trt.Refitter(engine, session.log)
    assert refitter.get_all_weights() == ["w1", "b1", "w2", "w3"] and refitter.get_missing() == ([], [])
    assert not refitter.set_named_weights("w3", np.ones(3)) and "40 values" in session.log.errors.pop()
    negated = -refitter.get_named_weights("w3").numpy()
    assert refitter.set_weights("third", trt.WeightsRole.KERNEL, negated) and refitter.refit_cuda_engine()
    engine = trt.Runtime(session.log).deserialize_cuda_engine(engine.serialize())
    assert decibels(infer(engine, X)[0], -Y) > (30 if int8 else 90)
    refitter = trt.Refitter(engine, session.log)
    assert trt.OnnxParserRefitter(refitter, session.log).refit_from_bytes(other.SerializeToString())
    assert refitter.refit_cuda_engine() and decibels(infer(engine, X)[0], Y) > 30


def test_refit_of_added_layers_and_of_an_engine_that_cannot(engine):
    assert not trt.Refitter(engine, engine.logger).refit_cuda_engine() and "REFIT" in engine.logger.errors[0]
    session, shift = Session(), np.float32([1, 2])
    net = session.network
    layer = net.add_scale(net.add_input("x", trt.float32, (1, 2, 1, 1)), trt.ScaleMode.CHANNEL, shift)
    net.set_weights_name(shift, "shift")
    net.mark_output(layer.get_output(0))
    session.config.set_flag(trt.BuilderFlag.REFIT)
    engine = session.build()
    refitter = trt.Refitter(engine, session.log)
    assert refitter.set_named_weights("shift", np.float32([5, 7])) and refitter.refit_cuda_engine()
    assert infer(engine, np.ones((1, 2, 1, 1), np.float32))[0].ravel().tolist() == [6, 8]
