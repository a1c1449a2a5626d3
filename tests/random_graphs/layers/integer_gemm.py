"""Dynamic quantization, and the GEMMs of integers."""

import numpy as np

from tests.random_graphs.layers.conv_matmul import fits_window, spatial_axes
from tests.random_graphs.layers.table import ANY, generates
from tests.random_graphs.maker import CHANNELS, need


@generates("DynamicQuantizeLinear")
def dynamic_quantize(g, op, x):
    need(x.rank and min(x.least))
    return g.op(op, g.eighths(x.sizes, g.one_of(-2, 0), g.one_of(1, 2)), outputs=3)


def data(g, x, dtype):
    """Bytes near their zero point, so that the sums stay small. It is a constant, or computed."""
    zero = g.random.randint(8, 120) if g.chance(0.8) else 0
    values = g.integers(x.sizes, max(zero - 8, 0), zero + 7, dtype)
    if g.chance(0.5):
        return values, g.op("ReduceMin", values, keepdims=0)
    return values, np.array(zero, dtype) if zero else None


def weights(g, shape, dtype):
    zero = g.one_of(0, g.random.randint(8, 120))
    return (zero + g.numbers.integers(-8 if zero else 0, 8, shape)).astype(dtype), np.array(zero, dtype)


@generates("ConvInteger", takes=ANY, weight=2)
def conv_integer(g, op, x):
    axes, channels = spatial_axes(x), x.fixed(1)
    groups, kernel = g.one_of(1, 1, channels, 2 - channels % 2), g.each(axes, 1, 3)
    geometry = {
        "strides": g.each(axes, 1, 2),
        "dilations": g.each(axes, 1, 2),
        "pads": g.each(2 * axes, 0, 2),
    }
    need(fits_window(x, kernel, geometry["dilations"], geometry["pads"]))
    values, zero = data(g, x, "uint8")
    w, w_zero = weights(g, (groups * g.one_of(1, 2, 5), channels // groups, *kernel), "uint8")
    return g.op(op, values, w, zero, w_zero, group=groups, **geometry)


@generates("MatMulInteger", takes=ANY, weight=2)
def matmul_integer(g, op, x):
    dtype, shape = g.one_of("uint8", "int8"), (x.fixed(-1), g.one_of(*CHANNELS))
    (values, zero), (w, w_zero) = data(g, x, dtype), weights(g, shape, dtype)
    if g.chance(0.3):
        w = g.input(shape, dtype, lambda _, fixed=w: fixed)
    return g.op(op, values, w, zero, w_zero)


@generates("QLinearMatMul", takes=ANY, weight=0.5)
def quantized_matmul(g, op, x):
    """The scales are inputs, which cleaning leaves alone. Their product is 1, so no sum needs rounding."""
    need(x.rank > 1)
    w, w_zero = weights(g, (x.fixed(-1), g.one_of(*CHANNELS)), "uint8")
    a_scale, w_scale = (g.input([1], "float32", lambda _, scale=scale: [scale]) for scale in (0.5, 2))
    values = g.integers(x.sizes, 0, 4, "uint8")
    return g.op(op, values, a_scale, np.uint8(2), w, w_scale, w_zero, 1.0, np.uint8(128))
