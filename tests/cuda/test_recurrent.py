"""LSTM, GRU and RNN, against ONNX Runtime and against the precision plan's simulation."""

import numpy as np
import pytest

from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.targets import TARGETS, find_target
from tensorkiln.engine.errors import InputError, MissingDependencyError
from tensorkiln.graph.precision import simulate
from tests.support.gpu import (
    agrees,
    assert_same,
    model_of,
    noise,
    nth_tactic,
    on_onnx_runtime,
    plan_for,
    run,
    running,
    tasks,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = {"direction": "bidirectional"}
LAYERS = {
    "lstm": ("LSTM", BOTH),
    "lstm-peepholes-clip": ("LSTM", {"direction": "reverse", "clip": 0.8, "peepholes": True}),
    "lstm-coupled": ("LSTM", {"input_forget": 1, "activations": ["HardSigmoid", "Softsign", "ScaledTanh"]}),
    "gru": ("GRU", {**BOTH, "linear_before_reset": 1}),
    "gru-reset-first": ("GRU", {**BOTH, "clip": 1.5}),
    "rnn": ("RNN", {}),
    "rnn-two-activations": ("RNN", {**BOTH, "activations": ["LeakyRelu", "Affine"]}),
}


def layer(op, hidden, features=6, peepholes=False, **attributes):
    """A function for `model_of`, of the input and perhaps the lengths and the initial state."""
    ways, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    if "activations" in attributes:
        attributes |= {"activation_alpha": [0.3, 0.6], "activation_beta": [0.4, 0.7]}
    w, r = noise(ways, width, features) / features**0.5, noise(ways, width, hidden) / hidden**0.5
    arrays = (w.astype("float32"), r.astype("float32"), noise(ways, 2 * width) / 2)

    def function(b, x, *given):
        last = [noise(ways, 3 * hidden)] if peepholes else []
        inputs = [x, *arrays, *given, *[None] * (3 - len(given)) * peepholes, *last]
        return b.several(2 + (op == "LSTM"), op, *inputs, hidden_size=hidden, **attributes)

    return function


def inputs_of(op, hidden, steps, batch, features=6, direction="", **_):
    """With lengths from 0 to `steps`."""
    ways = 1 + (direction == "bidirectional")
    state = [noise(ways, batch, hidden) * scale for scale in (0.5, -0.7)[: 1 + (op == "LSTM")]]
    return [
        noise(steps, batch, features),
        (steps - np.arange(batch, dtype="int32") * 2) % (steps + 1),
        *state,
    ]


def dynamic(arrays):
    shapes = [("steps", "batch", arrays[0].shape[2]), ("batch",)]
    return list(zip(arrays, shapes + [(len(a), "batch", a.shape[2]) for a in arrays[2:]], strict=False))


@pytest.mark.parametrize(("op", "attributes"), LAYERS.values(), ids=LAYERS)
def test_with_lengths_and_an_initial_state(gpu, op, attributes):
    agrees(layer(op, 5, **attributes), *inputs_of(op, 5, 4, 3, **attributes))


def test_the_plain_steps_of_the_body_give_the_same(interpreter):
    with nth_tactic(1):
        found = agrees(layer("LSTM", 5, **BOTH), *inputs_of("LSTM", 5, 2, 3, **BOTH))
    assert any(task.launches[0].tactic.startswith("loop of 2 phases") for task in found)


def test_batch_and_length_are_dynamic(gpu):
    model = model_of(layer("LSTM", 5, **BOTH), *dynamic([noise(3, 2, 6)]))
    with running(model) as call:
        for x in (noise(1, 1, 6), noise(2, 19, 6), noise(3, 2, 6)):
            assert_same(call(x), on_onnx_runtime(model, x))


def test_a_layer_of_one_unit(gpu):
    agrees(layer("RNN", 1), noise(3, 1, 6), precision="fp16", tolerance=2e-3)


def test_the_batch_may_come_first(gpu):
    x, lengths, h, c = inputs_of("LSTM", 5, 3, 2, **BOTH)
    y, *last = on_onnx_runtime(model_of(layer("LSTM", 5, **BOTH), x, lengths, h, c), x, lengths, h, c)
    turned = [x.swapaxes(0, 1).copy(), lengths, h.swapaxes(0, 1).copy(), c.swapaxes(0, 1).copy()]
    model = model_of(layer("LSTM", 5, **BOTH, layout=1), *turned)
    wanted = [y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in last)]
    assert_same(run(model, *turned), wanted)
    assert_same(on_onnx_runtime(simulate(model, "fp16"), *turned), wanted, 3e-3)


def test_weights_may_be_inputs_and_outputs_left_out(gpu):
    def last_state(b, x, w, r):
        return b.several(2, "GRU", x, w, r, hidden_size=5, linear_before_reset=1)[1]

    arrays = noise(3, 2, 6), noise(1, 15, 6), noise(1, 15, 5)
    agrees(last_state, *arrays)
    model = model_of(last_state, *arrays)
    assert_same(
        run(model, *arrays, precision="fp16"), on_onnx_runtime(simulate(model, "fp16"), *arrays), 3e-4
    )


def test_an_initial_state_of_another_batch_is_refused(gpu):
    x, lengths, h = inputs_of("RNN", 5, 2, 3)
    model = model_of(layer("RNN", 5), x, lengths, (h, (1, "other", 5)))
    with running(model) as call, pytest.raises(InputError, match="Input 5 of RNN"):
        call(x, lengths, h[:, :2])


def distances(model, arrays, call, precision="fp16"):
    """The engine's from the simulation, and the simulation's from FP32."""
    simulated, exact = on_onnx_runtime(simulate(model, precision), *arrays), on_onnx_runtime(model, *arrays)
    found = call(*arrays)
    assert_same(found, exact, 2e-2 if precision == "fp16" else 0.15)
    return [sum(np.abs(a - b).sum() for a, b in zip(x, simulated, strict=True)) for x in (found, exact)]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("lstm-peepholes-clip", "fp16"),
        ("gru", "bf16"),
        ("gru-reset-first", "fp16"),
        ("rnn-two-activations", "fp16"),
    ],
)
def test_the_simulation_rounds_where_the_kernel_does(gpu, name, precision):
    op, attributes = LAYERS[name]
    arrays = inputs_of(op, 5, 4, 3, **attributes)
    model = model_of(layer(op, 5, **attributes), *dynamic(arrays))
    with running(model, precision) as call:
        ours, rounding = distances(model, arrays, call, precision)
    assert ours < rounding / 10


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "hidden", "rank"),
    [
        *(("lstm", 256, rank) for rank in range(4)),
        *(("gru", 100, rank) for rank in (0, 2, 4)),
        ("lstm-coupled", 512, 0),
        ("rnn", 37, 0),
        ("lstm", 1000, 0),
    ],
)
def test_every_kernel_on_many_blocks(name, hidden, rank):
    op, attributes = LAYERS[name]
    model = model_of(layer(op, hidden, **attributes), *dynamic(inputs_of(op, hidden, 1, 1, **attributes)))
    with nth_tactic(rank), running(model, "fp16") as call:
        for steps, batch in ((1, 1), (2, 8), (7, 13), (40, 3), (6, 300)):
            ours, rounding = distances(model, inputs_of(op, hidden, steps, batch, **attributes), call)
            assert ours < rounding / 2


@pytest.mark.heavy
@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles_for_every_target(target):
    try:
        gpu = find_target(target)
    except MissingDependencyError as error:
        pytest.skip(str(error))
    model = model_of(layer("LSTM", 64, **BOTH), *dynamic(inputs_of("LSTM", 64, 2, 2, **BOTH)))
    tactics = [task.launches[0].tactic for task in tasks(plan_for(model, "fp16", target=target))]
    on_chip = gpu.arch >= 75 and not gpu.ptx and nvrtc.serves(gpu)
    assert any(tactic.startswith("persistent rnn" if on_chip else "loop") for tactic in tactics)
