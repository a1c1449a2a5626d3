"""Avoids the int16 saturation of x86's VPMADDUBSW, while keeping its speed where that is safe.

On x86 without VNNI, the fast uint8 × int8 kernels add the products of two neighbouring channels in 16 bits,
which 255 × 127 + 255 × 127 overflows. The uint8 × uint8 kernels are exact, and take a third longer. Few pairs
of weights can overflow at all, and only when both channels are near the top of their range. So each run finds
the largest value of each channel, and takes the fast kernel when that proves that no pair overflows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.backends.cpu.builder import CpuBuilder, ints
from tensorkiln.engine.weights import Array
from tensorkiln.graph.restating import CONTRIB

_INT16_MAX = 32767
_SAFE_PAIR = _INT16_MAX // 255
_POOL = 8


def risky_pairs(filters: Array) -> tuple[Array, Array]:
    """For int8 `filters` with input channels last: pairs of channels, and the sizes of their two weights.

    If none of these overflows on given inputs, no pair of weights does.
    """
    pairs = filters.reshape(-1, filters.shape[-1] // 2, 2)
    first, second = pairs[..., 0].astype(np.int16), pairs[..., 1].astype(np.int16)
    risky = np.nonzero(np.abs(first + second) > _SAFE_PAIR)
    # By pair and first weight, the largest second weight. Only those that no other entry covers are kept.
    largest = np.zeros((pairs.shape[1], 130), np.int16)
    np.maximum.at(largest, (risky[1], np.abs(first[risky])), np.abs(second[risky]))
    beyond = np.maximum.accumulate(largest[:, ::-1], axis=1)[:, ::-1]
    index, weight = np.nonzero(largest[:, :-1] > beyond[:, 1:])
    return index.astype(np.int32), np.stack([weight, largest[index, weight]], axis=1).astype(np.uint8)


def channel_peaks(b: CpuBuilder, pixels: ir.Value, channels: int, spatial_axes: int) -> ir.Value:
    """The largest byte of each channel of a channels-last tensor. Pooling first is ten times as fast."""
    if spatial_axes:
        window = [_POOL] * spatial_axes
        pixels = b(
            "NhwcMaxPool", pixels, domain=CONTRIB, kernel_shape=window, strides=window, auto_pad="SAME_UPPER"
        )
    return b("ReduceMax", b("Reshape", pixels, ints(-1, channels)), ints(0), keepdims=0)


def fast_when_exact(
    b: CpuBuilder,
    risks: tuple[Array, Array],
    peaks: ir.Value,
    zero: Array,
    multiply: Callable[[bool], ir.Value],
) -> ir.Value:
    """`multiply(signed)` adds one node, with int8 or uint8 weights. Padding counts as a value of `zero`."""
    index, weights = risks
    peaks = b("Max", b("Cast", peaks, to=ir.DataType.FLOAT), zero.astype(np.float32))
    pairs = b("Gather", b("Reshape", peaks, ints(-1, 2)), index)
    terms = b("Mul", pairs, b("Cast", weights, to=ir.DataType.FLOAT))
    worst = b("ReduceMax", b("ReduceSum", terms, ints(1)), keepdims=0)
    safe = b("Less", worst, np.asarray(_INT16_MAX + 0.5, np.float32))
    return b("If", safe, then_branch=_branch(b, multiply(True)), else_branch=_branch(b, multiply(False)))


def _branch(b: CpuBuilder, result: ir.Value) -> ir.Graph:
    node = result.producer()
    assert node is not None
    b.graph.remove(node)
    return ir.Graph([], [result], nodes=[node], name=result.name)


@functools.cache
def probe() -> bytes:
    """A model that tells whether sums of 255 × 127 come out whole, in a GEMM and a convolution."""
    text = """
        <ir_version: 9, opset_import: ["" : 18]>
        probe (uint8[1, 64, 4, 4] x) => (bool exact)
        <uint8 u0 = {0}, int8 s0 = {0}, float one = {1}, float step = {20726.4},
         int32 sum = {129540}, int32 byte = {100}>
        {
            sums = MatMulInteger(x, matrix)
            bytes = QLinearConv(x, one, u0, filter, one, s0, step, u0)
            least_sum = ReduceMin<keepdims = 0>(sums)
            wide = Cast<to = 6>(bytes)
            least_byte = ReduceMin<keepdims = 0>(wide)
            product_exact = Equal(least_sum, sum)
            conv_exact = Equal(least_byte, byte)
            exact = And(product_exact, conv_exact)
        }
    """
    model = onnx.parser.parse_model(text)
    for name, shape in (("matrix", (4, 16)), ("filter", (16, 64, 1, 1))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(shape, 127, np.int8), name))
    return bytes(model.SerializeToString(deterministic=True))
