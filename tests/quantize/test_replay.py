"""A replay with some layers switched on gives what an engine with just those in INT8 would."""

import numpy as np
import pytest

from tensorkiln.backends.cpu import compile_model
from tensorkiln.quantize import pipeline
from tensorkiln.quantize.accuracy.replay import make_replay
from tensorkiln.quantize.qdq.emit import emit
from tests.support.graphs import noise
from tests.support.quantization import Net, build, images, residual


def dense():
    net = Net("n", 5, 16)
    x = net.relu(
        "r", net.op("Add", net.named("first", net.op("MatMul", net.x, net.weights(16, 24))), noise(24))
    )
    return net.model(y=net.named("last", net.op("Add", net.op("MatMul", x, net.weights(24, 8)), noise(8))))


@pytest.mark.parametrize(("model", "data"), [(residual, images(12, 3, 24, 24)), (dense, images(12, 5, 16))])
def test_each_unit_alone_has_the_error_of_its_own_graph(monkeypatch, model, data):
    given = []
    monkeypatch.setattr(pipeline, "emit", lambda *all: given.append(all) or emit(*all))
    build(model(), data, check=False)
    network, plan, *_ = given[0]
    units = network.by_input(frozenset(network.candidates))
    replay = make_replay(network, plan, units)
    run, truth = compile_model(replay.model, integers=False), compile_model(network.model)({"x": data})["y"]
    np.testing.assert_allclose(run({"x": data} | replay.feeds(frozenset()))["y"], truth, rtol=1e-4, atol=1e-5)
    for unit in units:
        alone = compile_model(emit(network, plan, unit, {}), integers=False)({"x": data})["y"]
        found = run({"x": data} | replay.feeds(unit))["y"]
        assert np.std(found - truth) == pytest.approx(np.std(alone - truth), rel=0.05), unit
