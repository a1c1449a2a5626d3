"""Statistics merge exactly, and the rules find the ranges that their definitions give."""

import contextlib

import numpy as np
import onnx_ir as ir
import pytest

from tensorkiln.engine.progress import silent
from tensorkiln.graph import clean
from tensorkiln.graph.quant_params import QuantParams
from tensorkiln.quantize.calibrate import methods
from tensorkiln.quantize.calibrate.observer import Watch, observing_here
from tensorkiln.quantize.calibrate.patches import Windows, as_patches, take
from tensorkiln.quantize.calibrate.statistics import Histogram, Moments, Peaks
from tensorkiln.quantize.data.samples import Samples
from tensorkiln.quantize.layers import WeightedLayer
from tensorkiln.quantize.optimize.gptq import LayerInputs, quantize_weights, weight_scales
from tensorkiln.quantize.runner import Runner
from tensorkiln.vision.preprocess import Preprocess
from tests.support.graphs import noise, run_plainly
from tests.support.quantization import Net, images


def all_patches(layer, data):
    index = Windows.of(layer, data.shape).draw(10**6, seed=0)
    return as_patches(layer, take(layer, data, index), index)


def histogram(*arrays):
    found = Histogram()
    for array in arrays:
        found.add(np.float32(array), float(np.abs(np.float32(array)).max()))
    return found


def test_histograms_are_the_same_in_any_order_and_when_merged():
    parts = [np.zeros(5), noise(500) * 1e-3, noise(600), np.maximum(noise(700), 0) * 300, noise(50) * 1e-20]
    whole, merged = histogram(np.concatenate(parts)), histogram(*parts[:2])
    merged.merge(histogram(*parts[2:]))
    for other in (histogram(*parts), histogram(*parts[::-1]), merged):
        assert other.exponent == whole.exponent
        np.testing.assert_array_equal(other.counts, whole.counts)
    assert whole.counts.sum() == sum(map(np.count_nonzero, parts))


def test_peaks_and_moments_merge():
    data = noise(20, 3, 5)
    peaks = Peaks.of(data[:7].min(2), data[:7].max(2), 35)
    peaks.merge(Peaks.of(data[7:].min(2), data[7:].max(2), 65))
    np.testing.assert_array_equal(peaks.tops[0], np.sort(data.max(2), axis=0)[:-9:-1])
    patches = noise(2, 6, 900) + np.linspace(100, 101, 900, dtype=np.float32)
    first, second = (Moments.around(part, True) for part in np.split(patches, 2, axis=2))
    first.add(patches[..., :450])
    second.add(patches[..., 450:])
    first.merge(second)
    np.testing.assert_allclose(first.covariance()[1, 0], np.cov(patches[1], bias=True), atol=1e-4)


def test_percentile_clips_one_value_in_a_hundred_thousand():
    values = np.concatenate([np.linspace(-1, 2, 1_000_000), [-50] * 3, [90] * 5])
    assert methods.percentile(histogram(values), -50, 90) == pytest.approx((-1, 2), abs=0.01)


def test_least_squared_error_is_least():
    values = np.random.default_rng(0).laplace(size=400_000)

    def error(low, high):
        step = (high - low) / 255
        return np.square(np.rint(np.clip(values, low, high) / step) * step - values).mean()

    chosen = methods.least_squared_error(histogram(values), values.min(), values.max())
    assert error(*chosen) <= 1.02 * min(error(-end, end) for end in np.linspace(5, 14, 10))
    assert chosen[1] < values.max()


def test_divergences_equal_the_plain_search():
    counts = np.histogram(np.abs(noise(50_000)), 2048)[0].astype(float)
    for kept in (1024, 1500, 2048):
        clipped = np.append(counts[: kept - 1], counts[kept - 1 :].sum())
        merged = np.zeros(kept)
        for level in np.split(np.arange(kept), kept * np.arange(1, 128) // 128):
            merged[level] = counts[level].sum() / max(np.count_nonzero(counts[level]), 1)
        p, q = clipped / clipped.sum(), merged / counts[:kept].sum()
        plain = (p * np.log(np.maximum(p, 1e-12) / np.maximum(q, 1e-12))).sum()
        assert methods._divergences(counts)[kept - 128] == pytest.approx(plain, abs=1e-8)


def test_entropy_clips_outliers_and_leaves_bounded_data_alone():
    values = np.append(noise(200_000), 40)
    assert 3 < methods.entropy(histogram(values), values.min(), 40)[1] < 6
    for bounded in (np.linspace(0, 1, 100_000), np.arange(100_000) % 256 / 255, np.arange(1000) % 2):
        assert methods.entropy(histogram(bounded), 0, 1) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("span", [(0, 6), (-0.28, 9), (-1, 1), (-7, 0), (2, 3)])
def test_a_grid_covers_its_range_and_wastes_little(span):
    low, high = QuantParams.covering(*span).span
    assert low <= min(span[0], 0) + 1e-9 and high >= span[1] - 1e-9
    assert high - low < 1.01 * (max(span[1], 0) - min(span[0], 0))


LAYERS = [
    ("Conv", (6, 2, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}),
    ("Conv", (5, 4, 4, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ("ConvTranspose", (4, 3, 3, 3), {"strides": [2, 2], "pads": [1, 1, 0, 1]}),
]


def single_layer(op, shape, attributes):
    net = Net("n", 4, 9, 9)
    proto = net.model(y=net.op(op, net.x, noise(*shape), **attributes))
    return proto, WeightedLayer.of(ir.from_proto(proto).graph[0])


@pytest.mark.parametrize(("op", "shape", "attributes"), LAYERS)
def test_patches_times_the_matrix_are_the_layer(op, shape, attributes):
    proto, layer = single_layer(op, shape, attributes)
    data = noise(2, 4, 9, 9)
    expected = run_plainly(proto, {"x": data})[0].swapaxes(0, 1)
    found = layer.matrix() @ all_patches(layer, data)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize("rows", [3, "n"], ids=["in the graph", "on the host"])
@pytest.mark.parametrize(("op", "shape", "attributes"), [*LAYERS, ("MatMul", (9, 5), {})])
def test_the_observer_sees_the_patches_of_real_samples_alone(op, shape, attributes, rows):
    net, data = Net(rows, 4, 9, 9), noise(4, 4, 9, 9) + np.arange(4, dtype=np.float32)[:, None, None, None]
    model = clean(ir.from_proto(net.model(y=net.op(op, net.op("Neg", net.x), noise(*shape), **attributes))))
    layer = WeightedLayer.of(model.graph[-1])
    with contextlib.closing(Samples(model, {}, Preprocess())) as samples:
        samples.read(data, silent)
        watch = Watch(layers=[layer.name], covariances=True, samples=4, rows=3)
        with observing_here(model, watch, Runner(), 2) as observer:
            moments = observer.observe(samples.groups(samples.all), 2).moments[layer.name]
    patches = all_patches(layer, -data)
    assert moments.count == patches.shape[2]
    np.testing.assert_allclose(moments.mean, patches.mean(axis=2), atol=1e-5)
    np.testing.assert_allclose(moments.covariance()[0, 0], np.cov(patches[0], bias=True), atol=1e-4)


def test_compensated_rounding_and_the_bias_shift_each_lower_the_error():
    layer = single_layer("Conv", (16, 4, 5, 5), {})[1]
    patches = all_patches(layer, images(200, 4, 9, 9))
    moments = Moments.around(patches, True)
    moments.add(patches)

    def error(inputs):
        rounded = quantize_weights(layer, np.ones(1), np.zeros(1), inputs)
        weights = rounded.integers.reshape(16, -1) * rounded.scales[:, None]
        return np.square((weights - layer.matrix()[0]) @ patches[0] + rounded.shift[:, None]).mean()

    assert error(None) > 3 * error(LayerInputs(moments.mean)) > 12 * error(LayerInputs.of(moments))


def test_a_short_filter_takes_the_scale_that_fits_it():
    """Whole multiples of a step that the largest weight, over 127, does not give."""
    layer = single_layer("Conv", (16, 4, 3, 3), {})[1]
    steps = np.random.default_rng(0).integers(-20, 20, layer.weight.shape)
    steps[:, 0, 0, 0] = 126
    layer = WeightedLayer(layer.node, np.float32(steps / 100))
    patches = all_patches(layer, noise(20, 4, 9, 9))
    moments = Moments.around(patches, True)
    moments.add(patches)
    rounded = quantize_weights(layer, np.ones(1), np.zeros(1), LayerInputs.of(moments))
    assert (rounded.scales > weight_scales(layer.matrix()).ravel()).all()
    np.testing.assert_array_equal(rounded.integers, steps)
