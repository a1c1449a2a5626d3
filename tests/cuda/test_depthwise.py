"""The depthwise kernel in CUDA C++: on the host, and on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from tensorkiln.backends.cuda.compile import nvrtc
from tensorkiln.backends.cuda.kernels.depthwise import direct, separable
from tensorkiln.backends.cuda.kernels.depthwise.direct import Tactic
from tensorkiln.backends.cuda.targets import find_target
from tensorkiln.runtime.cuda import find_device
from tests.support.convolutions import Case, float_layer, int8_layer
from tests.support.gpu import agrees, model_of, noise, on_onnx_runtime, plan_for, requantized, running, tasks
from tests.support.tuning import checking_every_step

pytestmark = pytest.mark.skipif(not nvrtc.installed(), reason="needs NVRTC")


def layer(shape, kernel, **more):
    pads = more.pop("pads", tuple(taps // 2 for taps in kernel) * 2)
    return Case(shape, shape[1], kernel, pads=pads, groups=shape[1], **more)


CASES = {
    "3x3": (layer((2, 24, 9, 10), (3, 3)), Tactic(4, 7, 4)),
    "3x3 by 2": (layer((2, 40, 9, 12), (3, 3), stride=2, pads=(0, 0, 1, 1), zero=5), Tactic(2, 4, 8)),
    "5x5 with ragged channels": (layer((1, 21, 7, 6), (5, 5), zero=-3), Tactic(2, 4, 4)),
    "7x7": (layer((1, 16, 8, 9), (7, 7), zero=0), Tactic(2, 7, 4)),
    "dilated": (layer((1, 8, 11, 13), (3, 3), dilation=3, pads=(3, 2, 1, 4), zero=100), Tactic(2, 2, 4)),
    "dilated by 2": (layer((1, 8, 13, 14), (3, 4), dilation=2, stride=2), Tactic(2, 2, 4)),
    "stride over the window": (layer((1, 12, 10, 13), (2, 2), stride=3, pads=(0,) * 4), Tactic(2, 4, 4)),
    "13x13": (layer((1, 18, 5, 9), (13, 13)), Tactic(1, 4, 4)),
    "1-D": (layer((2, 20, 33), (15,), zero=9), Tactic(1, 8, 4)),
}
QUICK = ("3x3 by 2", "5x5 with ragged channels")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.heavy) for name in CASES]


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    from tests.support.native_on_host import native_on_host

    with native_on_host() if request.param == "host" else contextlib.nullcontext():
        yield


def forced(tactic):
    return mock.patch.object(direct, "tactics", lambda *_: [tactic])


def tactics_of(plan):
    return [launch.tactic for task in tasks(plan) for launch in task.launches]


@pytest.mark.parametrize("name", NAMES)
def test_int8_is_exact(where, name):
    case, tactic = CASES[name]
    model, inputs, expected = int8_layer(case)
    with forced(tactic), running(model, "int8") as call:
        np.testing.assert_array_equal(call(*inputs)[0], expected)
        assert str(tactic) in tactics_of(call.plan)


@pytest.mark.parametrize("name", NAMES)
def test_fp16_sums_in_fp32(where, name):
    case, tactic = CASES[name]
    model, x, expected = float_layer(case)
    with forced(tactic), running(model, "fp16") as call:
        np.testing.assert_allclose(call(x)[0], expected, atol=2e-5, rtol=1e-5)
        assert str(tactic) in tactics_of(call.plan)


@pytest.mark.heavy
def test_dynamic_sizes_and_an_operand_that_varies_by_line(where):
    weights, x = noise(12, 1, 3, 3), noise(2, 12, 7, 5)

    def network(b, x):
        y = b("Conv", x, weights, group=12, pads=[1] * 4)
        return b("Mul", y, b("ReduceMax", x, [3]))

    model = model_of(network, (x, ("n", 12, "h", "w")))
    with running(model) as call:
        assert any(tactic.startswith("depthwise") for tactic in tactics_of(call.plan))
        for each in (x, noise(1, 12, 1, 18)):
            np.testing.assert_allclose(call(each)[0], on_onnx_runtime(model, each)[0], atol=1e-5, rtol=1e-5)


def test_the_padding_lanes_that_a_gemm_reads_hold_zeros(where):
    first, second = noise(10, 1, 3, 3), noise(16, 10, 2, 1)

    def network(b, x):
        return b("Conv", b("Sigmoid", b("Conv", x, first, group=10, pads=[1] * 4)), second)

    agrees(network, noise(1, 10, 5, 6), precision="fp16", tolerance=2e-2)


def weights(b, precision, *shape):
    """Powers of two scale them, so that an INT8 layer has one right answer."""
    levels = noise(*shape, dtype="int8") // 8
    return (
        b("DequantizeLinear", levels, np.float32(1 / 32)) if precision == "int8" else levels / np.float32(32)
    )


def activation(b, precision, x, zero=0):
    return requantized(b, x, 1 / 16, zero) if precision == "int8" else x


def checked(network, x, precision, tolerance):
    """Compares the plan with ONNX Runtime, and each of its steps with the reference. Gives its tactics."""
    model = model_of(network, x)
    with checking_every_step() as steps, running(model, precision) as call:
        for found, wanted in zip(call(x), on_onnx_runtime(model, x), strict=True):
            np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)
        assert all(workload is not None for _, workload in steps)
        return tactics_of(call.plan)


SEPARABLE = {
    "ragged": ((2, 21, 7, 9), 3, {}, separable.Tactic(2, 4, 4, 5, 16)),
    "strided": ((1, 72, 9, 8), 5, {"strides": [2, 2]}, separable.Tactic(1, 1, 4, 7, 32)),
    "dilated": ((3, 8, 9, 7), 3, {"dilations": [2, 2]}, separable.Tactic(4, 2, 8, 9, 16)),
}


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize(
    "name", ["ragged", *(pytest.param(n, marks=pytest.mark.heavy) for n in ("strided", "dilated"))]
)
def test_a_pointwise_layer_joins_the_depthwise_one(where, name, precision):
    shape, taps, attributes, tactic = SEPARABLE[name]
    channels = shape[1]

    def network(b, x):
        x, filters = activation(b, precision, x, -7), weights(b, precision, channels, 1, taps, taps)
        y = b("Conv", x, filters, noise(channels).round(), group=channels, pads=[taps // 2] * 4, **attributes)
        y = activation(b, precision, b("Relu", y), -128)
        y = b("Conv", y, weights(b, precision, channels, channels, 1, 1), noise(channels).round())
        return b("Add", y, x) if not attributes else y

    with mock.patch.object(separable, "tactics", lambda *_: [tactic]):
        tactics = checked(network, noise(*shape), precision, 1e-6 if precision == "int8" else 1e-2)
    assert str(tactic) in tactics and len(tactics) == 2


@pytest.mark.parametrize("precision", ["fp16", pytest.param("int8", marks=pytest.mark.heavy)])
def test_the_pool_of_squeeze_and_excite_starts_in_the_epilogue(where, precision):
    def network(b, x):
        y = b("Conv", activation(b, precision, x), weights(b, precision, 20, 1, 3, 3), group=20, pads=[1] * 4)
        y = b("Mul", y, b("Sigmoid", y))
        pooled = b("GlobalAveragePool", y)
        return pooled, b("Conv", b("Mul", y, b("Sigmoid", pooled)), noise(8, 20, 1, 1) / 4)

    with forced(Tactic(4, 4, 4)), mock.patch.object(direct, "write", wraps=direct.write) as write:
        checked(network, noise(2, 20, 9, 10), precision, 1e-2)
    assert write.call_args.args[0].pooled is not None


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_the_first_tactics_of_large_layers_agree_with_the_reference(precision):
    if find_target(find_device(0).target).native not in ("ampere", "hopper"):
        pytest.skip("needs a GPU with the separable kernel")

    def network(b, x):
        for taps, outputs in ((7, 48), (3, 24)):
            x = activation(b, precision, x, -7)
            x = b("Conv", x, weights(b, precision, 48, 1, taps, taps), group=48, pads=[taps // 2] * 4)
            x = b("Conv", activation(b, precision, x), weights(b, precision, outputs, 48, 1, 1))
        return x

    with checking_every_step() as steps:
        plan = plan_for(model_of(network, noise(16, 48, 57, 55)), precision)
    assert all(workload is not None for _, workload in steps)
    assert {"depthwise", "separable"} <= {tactic.split()[0] for tactic in tactics_of(plan)}
