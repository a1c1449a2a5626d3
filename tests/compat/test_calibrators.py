"""Calibrators, their mistakes, and their caches."""

import re

import numpy as np
import pytest

import tensorkiln.compat.tensorrt as trt
from tensorkiln.compat.standins import pycuda_driver as cuda
from tests.support.samples import decibels
from tests.support.trt import Calibrator, Session, infer, normal, reference, small_model

DATA = normal(12, 3, 12, 12, seed=3)
(WANTED,) = reference(small_model(), {"x": DATA[:2]})


def session_with(calibrator, batch=2, seed=0):
    session = Session(model=small_model(batch, seed))
    session.config.set_flag(trt.BuilderFlag.INT8)
    session.config.int8_calibrator = calibrator
    return session


def batches(size=2, data=DATA):
    return np.split(data, len(data) // size)


def scales(engine):
    return engine.kiln.report["calibration"]["ranges"]


@pytest.fixture(scope="module")
def cache():
    calibrator = Calibrator(batches())
    session_with(calibrator).build()
    return calibrator.written


@pytest.mark.parametrize(
    ("base", "header"),
    [
        ("IInt8EntropyCalibrator2", "EntropyCalibration2"),
        ("IInt8EntropyCalibrator", "EntropyCalibration"),
        ("IInt8MinMaxCalibrator", "MinMaxCalibration"),
        ("IInt8LegacyCalibrator", "LegacyCalibration"),
        ("IInt8Calibrator", "EntropyCalibration2"),
    ],
)
def test_each_class_calibrates_without_its_constructor(base, header):
    methods = {name: value for name, value in vars(Calibrator).items() if callable(value)}
    calibrator = type("Mine", (getattr(trt, base),), methods)(batches())
    trt.use_version("8.4.1")
    engine = session_with(calibrator).build()
    assert engine.kiln.report["int8_mac_fraction"] > 0.9
    assert decibels(infer(engine, DATA[:2])[0], WANTED) > 20
    assert calibrator.written.startswith(f"TRT-8401-{header}\nx: ".encode())


def test_the_cache_holds_the_scales_of_the_data(cache):
    scale = np.frombuffer(bytes.fromhex(re.search(rb"\nx: (\w+)", cache)[1].decode()), ">f4")[0]
    assert scale * 127 == pytest.approx(np.abs(DATA).max())


class Failing(Calibrator):
    error = OSError("the disk is gone")

    def get_batch(self, names):
        if len(self.batches) == 4:
            raise self.error
        return super().get_batch(names)


def test_an_exception_in_get_batch_fails_the_build_and_writes_no_cache():
    calibrator = Failing(batches())
    assert re.search("Failing.get_batch.. on batch 2: OSError: the disk", session_with(calibrator).refusal())
    assert calibrator.written is None
    calibrator = Failing(batches())
    calibrator.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        session_with(calibrator).build()
    assert calibrator.written is None


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (lambda: [cuda.to_device(np.zeros((2, 3, 12, 12), np.uint8))], r"input 'x'.* bytes.*float32.*3,456"),
        (lambda: [DATA.ctypes.data], "input 'x'.*host pointer"),
        (lambda: [int(cuda.mem_alloc(1 << 23))], "input 'x'.*was freed"),
        (lambda: [0], "input 'x'.*0x0"),
        (lambda: [DATA.astype(np.uint8)], "input 'x'.*uint8.*float32"),
        (lambda: ["x"], "batch 0.*str is not a device pointer"),
        (lambda: 7, "returned a int for batch 0.*one device pointer for each of .'x'."),
        (lambda: [1, 2], "list of length 2"),
        (lambda: None, "0 samples"),
        (lambda: [cuda.to_device(DATA[:2] * np.nan)], "NaN"),
    ],
)
def test_a_wrong_batch_is_an_error_before_anything_is_read(batch, words):
    calibrator, once = Calibrator(), iter([batch])
    calibrator.get_batch = lambda names: next(once)()
    assert re.search(words, session_with(calibrator).refusal())


def test_int8_with_nothing_to_go_on_is_refused():
    assert "needs a calibrator" in session_with(None).refusal()


def test_few_samples_draw_a_warning():
    session = session_with(Calibrator(batches()[:2]))
    session.build()
    assert "only 4 samples" in session.log.warnings[0]


def test_an_implicit_batch_is_calibrated_in_the_calibrators_batches():
    found = []
    for size, largest in ((6, 1), (1, 4)):
        session = Session(0)
        builder, net = session.builder, session.network
        builder.int8_mode, builder.int8_calibrator = True, Calibrator(batches(size))
        builder.max_batch_size = largest
        layer = net.add_convolution(net.add_input("x", trt.float32, (3, 12, 12)), 8, (3, 3), normal(8, 27))
        net.mark_output(layer.get_output(0))
        engine = builder.build_cuda_engine(net)
        assert engine.max_batch_size == largest and engine.get_binding_shape(1) == (8, 10, 10)
        found.append(scales(engine)["x"])
    assert found[0] == found[1] == pytest.approx([DATA.min(), DATA.max()])


def test_a_dynamic_input_is_calibrated_at_the_calibration_profile():
    session = session_with(Calibrator(batches(6)), batch="n")
    session.profile("x", *[(size, 3, 12, 12) for size in (1, 1, 2)])
    profile = session.builder.create_optimization_profile()
    profile.set_shape("x", *[(6, 3, 12, 12)] * 3)
    session.config.set_calibration_profile(profile)
    assert scales(session.build())["x"] == pytest.approx([DATA.min(), DATA.max()])


def test_a_cache_replaces_the_data_and_says_so(cache):
    calibrator = Calibrator(batches(data=DATA * 9), cache)
    session = session_with(calibrator)
    assert decibels(infer(session.build(), DATA[:2])[0], WANTED) > 28
    assert len(calibrator.batches) == 6 and calibrator.written is None
    assert re.search("in place of the calibrator's data.*cover 3 of the 3", session.log.warnings[0])


def test_a_cache_saved_another_way_gives_the_same_scales(cache):
    upper = re.sub(rb": \w+", lambda found: found[0].upper(), cache)
    forms = [
        cache,
        cache.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + cache,
        upper,
        cache.replace(b"\n", b"\n\n"),
    ]
    forms += [bytearray(cache), cache.decode(), b"TRT-5102-EntropyCalibration2" + cache[cache.index(b"\n") :]]
    first, *others = (scales(session_with(Calibrator(cache=form)).build()) for form in forms)
    assert all(other == first for other in others)


def test_a_cache_of_another_model_gives_way_to_data_or_fails():
    foreign = b"TRT-8601-EntropyCalibration2\nimages: 3c010a14\n"
    assert re.search("lacks 3 of the 3 tensors.*'x'", session_with(Calibrator(cache=foreign)).refusal())
    calibrator = Calibrator(batches(), foreign)
    session = session_with(calibrator)
    session.build()
    assert "cache is not used" in session.log.warnings[0] and b"\nx: " in calibrator.written


def test_models_of_one_structure_do_not_share_an_engine():
    for seed in (1, 2):
        engine = session_with(Calibrator(batches()), seed=seed).build()
        assert (
            decibels(infer(engine, DATA[:2])[0], reference(small_model(seed=seed), {"x": DATA[:2]})[0]) > 28
        )
