"""Fourier transforms and windows."""

from tests.random_graphs.layers.movement import size_of
from tests.random_graphs.layers.table import generates
from tests.random_graphs.maker import need


@generates("DFT", weight=0.5)
def fourier_transform(g, op, x):
    need(x.rank > 1 and min(x.least) and max(map(max, x.sizes)) < 12)
    signal, axis = g.op("Unsqueeze", x, [-1]), g.random.randrange(1, x.rank)
    if g.chance(0.5):
        signal, options = g.op("Concat", signal, g.op("Sin", signal), axis=-1), {"inverse": g.one_of(0, 1)}
    else:
        options = {"onesided": g.one_of(0, 1)}
    return (
        g.op(op, signal, None, axis, **options) if g.opset >= 20 else g.op(op, signal, axis=axis, **options)
    )


@generates("STFT", weight=0.5)
def short_time_fourier_transform(g, op, x):
    need(x.rank > 1 and min(x.least))
    signal, length = g.op("Reshape", x, [0, -1, 1]), g.one_of(2, 4, 8)
    need(signal.least[1] >= length)
    return g.op(op, signal, g.one_of(1, 3), g.normal(length, depth=length), onesided=g.one_of(0, 1))


@generates("HannWindow", "HammingWindow", "BlackmanWindow", weight=0.2)
def window(g, op, x):
    need(x.rank and x.least[-1] > 1)
    return g.op("Mul", x, g.op(op, size_of(g, x, -1), periodic=g.one_of(0, 1)))
