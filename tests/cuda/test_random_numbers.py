"""Random numbers have the right distribution, change from run to run, and follow their seed."""

import numpy as np
import onnx_ir as ir
import pytest

import tensorkiln as tk
from tests.support.gpu import model_of, running

COUNT = 4096
CHANCES = np.full(COUNT, 0.3, "float32")
DRAWS = {  # with their means and standard deviations
    "uniform": (lambda b, x: b("RandomUniformLike", x, low=-1.0, high=5.0, seed=1.0), 2, 3**0.5),
    "normal": (lambda b, x: b("RandomNormalLike", x, mean=3.0, scale=2.0, seed=1.0), 3, 2),
    "bernoulli": (lambda b, x: b("Bernoulli", x, seed=1.0), 0.3, 0.21**0.5),
    "dropout": (lambda b, x: b("Dropout", x, 0.75, np.array(True), seed=1), 0.3, 0.3 * 3**0.5),
    "multinomial": (
        lambda b, x: b("Multinomial", np.log(np.float32([[1, 2, 1]])), sample_size=COUNT, seed=1.0),
        1,
        0.5**0.5,
    ),
}


@pytest.mark.parametrize(("function", "mean", "deviation"), DRAWS.values(), ids=DRAWS)
def test_distributions(gpu, function, mean, deviation):
    with running(model_of(function, CHANCES)) as call:
        first, second = (call(CHANCES)[0].ravel() for _ in range(2))
    assert first.mean() == pytest.approx(mean, abs=4 * deviation / COUNT**0.5)
    assert first.std() == pytest.approx(deviation, rel=0.06)
    for other in (second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 4 / COUNT**0.5


@pytest.mark.parametrize("name", ["bernoulli", "dropout"])
def test_the_cpu_draws_from_the_same_distribution(name):
    function, mean, deviation = DRAWS[name]
    with tk.build(ir.to_proto(model_of(function, CHANCES)), device="cpu", check=False) as engine:
        drawn = engine.run(CHANCES)["y0"]
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), rel=0.1)


@pytest.mark.parametrize("seed", [None, 7.0])
def test_only_a_seed_makes_two_engines_agree(gpu, seed):
    model = model_of(lambda b, x: [b("RandomNormalLike", x, seed=seed) for _ in range(2)], CHANCES[:8])
    series = []
    for _ in range(2):
        with running(model) as call:
            series.append(np.array([call(CHANCES[:8]) for _ in range(2)]))
    assert len(np.unique(series[0])) == series[0].size
    assert np.array_equal(*series) == (seed is not None)
