"""Random operators, with settings that leave them no choice. Their distributions are tested elsewhere."""

import numpy as np

from tests.random_graphs.layers.table import generates
from tests.random_graphs.maker import need


@generates("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", weight=0.2)
def one_value(g, op, x):
    settings = {"low": 0.5, "high": 0.5} if "Uniform" in op else {"mean": 0.5, "scale": 1e-12}
    drawn = g.op(op, x, **settings) if op.endswith("Like") else g.op(op, shape=[1], **settings)
    return g.op("Mul", x, drawn)


@generates("Bernoulli", weight=0.2)
def certain(g, op, x):
    """ONNX Runtime swaps 0 and 1, so only the distance between two opposite draws is kept."""
    chances = g.integers(x.sizes, 0, 1, "float32")
    return g.op("Mul", x, g.op("Abs", g.op("Sub", g.op(op, chances), g.op(op, g.op("Sub", 1.0, chances)))))


@generates("Multinomial", weight=0.2)
def one_class(g, op, x):
    need(x.rank)
    logits = g.input([x.sizes[0], 4], "float32", lambda s: 50 * np.eye(4)[g.numbers.integers(4, size=s[0])])
    return g.op(op, logits, sample_size=3)


@generates("Dropout", weight=0.2)
def drops_nothing(g, op, x):
    return g.op(op, x, g.op("Squeeze", g.integers([1], 0, 0, "float32")), np.array(True))
