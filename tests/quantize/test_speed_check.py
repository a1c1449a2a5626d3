"""A tuned build keeps in FP16 what the GPU runs faster so."""

import pytest

import tensorkiln as tk
from tensorkiln.quantize import speed_check
from tensorkiln.quantize.speed_check import Timing, choose_slower
from tests.support.quantization import chain, images, snr

A, B, C = UNITS = [frozenset(key) for key in "abc"]
HALF = Timing(100, {"a": 20, "b": 40, "c": 40})


@pytest.mark.parametrize(
    ("layers", "mixed", "moved"),
    [
        ({"a": 10, "b": 20, "c": 20}, None, set()),
        ({"a": 21, "b": 40, "c": 40}, None, set()),  # within the noise
        ({"a": 35, "b": 20, "c": 20}, 62, A),
        ({"a": 35, "b": 20, "c": 20}, 74, set()),  # the kernels beside it lose what it gains
        ({"a": 45, "b": 38, "c": 38}, 97, A),
        ({"a": 45, "b": 42, "c": 42}, 104, A | B | C),
        ({"a": 30, "b": 50, "c": 50}, None, A | B | C),
    ],
)
def test_the_fastest_engine_is_chosen(layers, mixed, moved):
    timings = {frozenset(): Timing(sum(layers.values()), layers)}
    if mixed:
        timings[A] = Timing(mixed, {})
    assert choose_slower(UNITS, timings.pop, HALF) == moved
    assert not timings


@pytest.fixture
def slow_int8(monkeypatch):
    """The engines are tuned and timed, and then the first layer is made out to be far slower in INT8."""
    real = speed_check.choose_slower

    def choose(units, timed, half):
        def slowed(moved):
            timing, key = timed(moved), min(units[0])
            assert timing.total > 0 and all(timing.of(unit) > 0 < half.of(unit) for unit in units)
            extra = 0 if key in moved else 1000
            return Timing(timing.total + extra, {**timing.layers, key: timing.layers[key] + extra})

        return real(units, slowed, Timing(half.total + 500, half.layers))

    monkeypatch.setattr(speed_check, "choose_slower", choose)


@pytest.mark.gpu
@pytest.mark.parametrize("forced", [False, True])
def test_a_slower_layer_stays_in_fp16_and_the_report_says_so(slow_int8, forced):
    data = images(16)
    engine = tk.build(
        chain(), calibration=data, shapes={"x": data.shape}, device="cuda", force_precision=forced
    )
    moved = engine.report["accuracy"]["moved_for_speed"]
    assert bool(moved) != forced and not engine.report["accuracy"]["moved_to_float"]
    layers = [layer for layer in engine.report["layers"] if layer["name"] in moved]
    assert all(layer["precision"] == "fp16" and "faster in FP16" in layer["reason"] for layer in layers)
    assert engine.report["int8_mac_fraction"] > 0
    assert snr(engine.run(data)["y"], tk.build(chain(), device="cpu").run(data)["y"]) > 25
