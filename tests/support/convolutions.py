"""Convolutions of awkward shapes, with answers from NumPy. Scales are powers of two, so INT8 is exact."""

import itertools
from dataclasses import dataclass

import numpy as np

from tensorkiln.engine.dtypes import DType
from tests.support.gpu import model_of, requantized


@dataclass(frozen=True)
class Case:
    shape: tuple
    outputs: int
    kernel: tuple
    stride: int = 1
    pads: tuple = ()
    dilation: int = 1
    groups: int = 1
    zero: int = -128

    @property
    def attributes(self):
        rank = len(self.kernel)
        return {
            "strides": [self.stride] * rank,
            "pads": list(self.pads or [0] * 2 * rank),
            "dilations": [self.dilation] * rank,
            "group": self.groups,
        }


CASES = {
    "3x3": Case((2, 32, 7, 9), 48, (3, 3), pads=(1, 1, 1, 1)),
    "ragged channels": Case((1, 21, 6, 5), 37, (3, 3), pads=(1, 1, 1, 1), zero=7),
    "1x1": Case((3, 70, 5, 3), 19, (1, 1), zero=0),
    "strided 1x1": Case((1, 64, 7, 7), 16, (1, 1), stride=2, zero=-3),
    "stem": Case((2, 3, 17, 19), 24, (7, 7), stride=2, pads=(3, 3, 3, 3), zero=-14),
    "small stem": Case((1, 3, 11, 8), 8, (3, 3), stride=2, pads=(0, 0, 1, 1)),
    "grey": Case((1, 1, 9, 10), 5, (5, 5), pads=(2, 2, 2, 2)),
    "patches": Case((1, 3, 16, 8), 20, (4, 4), stride=4),
    "dilated": Case((1, 16, 9, 8), 17, (3, 3), pads=(3, 2, 1, 4), dilation=3, zero=100),
    "oblong": Case((1, 24, 5, 11), 1, (1, 7), stride=2, pads=(0, 3, 0, 3)),
    "wide padding": Case((1, 16, 2, 1), 6, (3, 3), pads=(5, 4, 3, 6)),
    "groups": Case((1, 64, 5, 6), 96, (3, 3), pads=(1, 1, 1, 1), groups=2),
    "narrow groups": Case((1, 64, 4, 5), 64, (3, 3), pads=(1, 1, 1, 1), groups=16),
    "odd groups": Case((2, 15, 4, 5), 6, (2, 2), groups=3, zero=5),
    "depthwise": Case((2, 40, 7, 6), 40, (3, 3), stride=2, pads=(1, 1, 1, 1), groups=40),
    "depthwise twice": Case((1, 5, 6, 6), 10, (3, 3), pads=(1, 1, 1, 1), groups=5, zero=9),
    "large depthwise": Case((1, 18, 9, 9), 18, (9, 9), pads=(4, 4, 4, 4), groups=18),
    "1-D": Case((2, 20, 33), 12, (5,), stride=2, pads=(2, 2)),
    "3-D": Case((1, 16, 3, 4, 5), 9, (3, 3, 3), pads=(1,) * 6),
}


def convolution(x, w, case):
    rank, pads = len(case.kernel), case.attributes["pads"]
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    sizes = [
        (n - (k - 1) * case.dilation - 1) // case.stride + 1
        for n, k in zip(x.shape[2:], case.kernel, strict=True)
    ]
    y = np.zeros((len(x), case.groups, len(w) // case.groups, *sizes), x.dtype)
    for tap in itertools.product(*map(range, case.kernel)):
        starts = [t * case.dilation for t in tap]
        seen = x[
            :,
            :,
            *(
                slice(s, s + (n - 1) * case.stride + 1, case.stride)
                for s, n in zip(starts, sizes, strict=True)
            ),
        ]
        seen = seen.reshape(len(x), case.groups, -1, *sizes)
        y += np.einsum("ngc...,gkc->ngk...", seen, w[:, :, *tap].reshape(case.groups, -1, w.shape[1]))
    return y.reshape(len(x), len(w), *sizes)


def int8_layer(case, output_zero=-128):
    """A model of Conv, a residual, ReLU and a requantization; its inputs; and the exact answer."""
    random = np.random.default_rng(0)
    x = random.integers(-128, 128, case.shape, np.int8)
    w = random.integers(-127, 128, (case.outputs, case.shape[1] // case.groups, *case.kernel), np.int8)
    scales = (2.0 ** -random.integers(6, 8, case.outputs)).astype(np.float32)
    bias = random.integers(-40, 40, case.outputs).astype(np.float32)
    sums = convolution(x.astype(np.int64) - case.zero, w.astype(np.int64), case)
    skip = random.integers(-128, 128, sums.shape, np.int8)
    along = (-1, *[1] * len(case.kernel))
    real = np.maximum(sums * 0.5 * scales.reshape(along) + bias.reshape(along) + (skip + 6.0) * 0.25, 0)
    step = 2.0 ** np.floor(np.log2(real.max() / 200))
    expected = np.clip(np.rint(real / step) + output_zero, -128, 127).astype(np.int8)

    def layer(b, x, skip):
        data = b("DequantizeLinear", x, np.float32(0.5), np.int8(case.zero))
        y = b("Conv", data, b("DequantizeLinear", w, scales, axis=0), bias, **case.attributes)
        y = b("Relu", b("Add", y, b("DequantizeLinear", skip, np.float32(0.25), np.int8(-6))))
        return b("QuantizeLinear", y, np.float32(step), np.int8(output_zero))

    return model_of(layer, x, skip), (x, skip), expected


def fp8_layer(case):
    """As `int8_layer`. The levels are so small that even the short accumulator of FP8 holds each sum."""
    random, fp8 = np.random.default_rng(0), DType.FLOAT8
    x = random.integers(-6, 7, case.shape).astype(np.float32) / 2
    w = random.integers(-4, 5, (case.outputs, case.shape[1] // case.groups, *case.kernel))
    scales = (2.0 ** -random.integers(1, 3, case.outputs)).astype(np.float32)
    bias = random.integers(-4, 4, case.outputs).astype(np.float32)
    along = (-1, *[1] * len(case.kernel))
    real = convolution(x.astype(float), w.astype(float), case) * scales.reshape(along) + bias.reshape(along)
    skip = fp8.convert(random.normal(0, 4, real.shape)).astype(np.float32)
    step = 2.0 ** np.floor(np.log2(abs(real + skip).max() / 500))  # the largest results saturate
    expected = fp8.convert((real + skip) / step).astype(np.float32) * np.float32(step)

    def layer(b, x, skip):
        weights = b("DequantizeLinear", w.astype(fp8), scales, axis=0)
        y = b("Conv", requantized(b, x, 0.5, dtype=fp8), weights, bias, **case.attributes)
        return requantized(b, b("Add", y, requantized(b, skip, 1, dtype=fp8)), step, dtype=fp8)

    return model_of(layer, x, skip), (x, skip), expected


def float_layer(case, half=np.float16):
    random = np.random.default_rng(1)
    x = random.standard_normal(case.shape).astype(half).astype(np.float32)
    shape = (case.outputs, case.shape[1] // case.groups, *case.kernel)
    w = random.standard_normal(shape).astype(half).astype(np.float32)
    bias = random.standard_normal(case.outputs).astype(np.float32)
    expected = convolution(x.astype(float), w.astype(float), case) + bias.reshape(-1, *[1] * len(case.kernel))
    return model_of(lambda b, x: b("Conv", x, w, bias, **case.attributes), x), x, expected
