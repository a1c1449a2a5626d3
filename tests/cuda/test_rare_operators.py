"""Signal processing, Unique, 64-bit types and other operators that few networks have."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_ir import to_proto

from tensorkiln import graph
from tensorkiln.engine.errors import BuildError
from tests.support.gpu import agrees, assert_same, model_of, noise, plan_for, run

WIDE = np.array([2**40, -1, 2**40 + 2**31, 5, -(2**33), 2**40, 2**31, -1, 7])


@pytest.mark.parametrize(
    ("parts", "length", "settings"),
    [(1, None, {"onesided": 1}), (2, 9, {}), (2, 5, {"inverse": 1}), (2, 12, {"inverse": 1, "onesided": 1})],
)
def test_fourier_transforms(gpu, parts, length, settings):
    x = noise(2, 7, 3, parts)
    signal = x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0]
    name = "i" * settings.get("inverse", 0) + "r" * settings.get("onesided", 0) + "fft"
    wanted = getattr(np.fft, name)(signal, length, axis=1)
    wanted = np.stack([wanted.real, wanted.imag] if np.iscomplexobj(wanted) else [wanted], -1)
    found = run(model_of(lambda b, x: b("DFT", x, length, 1, **settings), x), x)
    assert_same(found, [wanted.astype("float32")])


def test_a_spectrogram(gpu):
    agrees(lambda b, x: b("STFT", x, 3, b("HannWindow", 8)), (noise(2, 21, 1), (2, "samples", 1)))


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("x", [WIDE, np.round(noise(3, 7))], ids=["int64", "float"])
def test_unique(gpu, x, ordered):
    agrees(lambda b, x: b.several(4, "Unique", x, sorted=ordered), x)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_int64(gpu, largest):
    agrees(lambda b, x: b.several(2, "TopK", x, [6], largest=largest), WIDE)


def test_doubles_keep_their_digits(gpu):
    def function(b, x):
        y = b("Div", b("Sqrt", b("Add", b("Exp", x), np.float64(0.1))), np.float64(3))
        return b("LogSoftmax", y), b("ReduceL2", b("Sigmoid", y), [0]), b("CumSum", b("Tanh", y), 1)

    agrees(function, noise(11, 13, dtype="float64"), tolerance=1e-13)


def test_a_product_of_doubles_is_not_narrowed(interpreter):
    with pytest.raises(BuildError, match="MatMul works on the type float64"):
        plan_for(model_of(lambda b, x: b("MatMul", x, x), noise(3, 3, dtype="float64")))


def test_whole_numbers_of_64_bits(gpu):
    def function(b, x, bases):
        big = np.uint64(2**63 + 3)
        return b("Max", x, big), b("Mod", x, big), b("Pow", bases, b("Add", bases, 2))

    x, bases = WIDE.astype("uint64"), np.arange(-2, 12)
    wanted = [np.maximum(x, 2**63 + 3), x % (2**63 + 3), bases ** (bases + 2)]
    assert_same(run(model_of(function, x, bases), x, bases), wanted)


def test_fold(gpu):
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    agrees(lambda b, x: b("Col2Im", x, [5, 6], [3, 2], **settings), noise(2, 12, 15))


def test_center_crop_pad(gpu):
    agrees(lambda b, x: b("CenterCropPad", x, [7, 2], axes=[0, -1]), noise(4, 3, 5))


def test_deformable_convolution_with_computed_weights(gpu):
    arrays = noise(2, 4, 5, 5), noise(6, 2, 2, 2), noise(2, 8, 4, 4), noise(6)
    model = model_of(lambda b, *given: b("DeformConv", *given, group=2), *arrays)
    constant = model_of(lambda b, x, at: b("DeformConv", x, arrays[1], at, arrays[3], group=2), *arrays[::2])
    assert_same(run(model, *arrays), run(constant, *arrays[::2]))


NEWER = {
    "CumProd": ([1 + noise(3, 40) / 8], [1], {"exclusive": 1}),
    "BitCast": ([noise(5, 3)], [], {"to": 6}),
    "TensorScatter": ([noise(2, 5, 3), noise(2, 2, 3), np.array([4, 1])], [], {"mode": "circular"}),
}


@pytest.mark.parametrize("op", NEWER)
def test_operators_of_newer_opsets(gpu, op):
    arrays, constants, settings = NEWER[op]
    b = graph.Builder(opsets={"": 26})
    model = model_of(lambda _, *given: given[0], *arrays)
    inputs = [graph.make_input(x.name, x.shape, x.dtype) for x in model.graph.inputs]
    model = b.model(inputs, {"y": b(op, *inputs, *constants, **settings)})
    feeds = {value.name: array for value, array in zip(inputs, arrays, strict=True)}
    assert_same(run(model, *arrays), ReferenceEvaluator(to_proto(model)).run(None, feeds))
