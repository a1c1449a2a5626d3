"""Reductions, scans, normalizations and losses."""

from tests.random_graphs.layers.elementwise import positive
from tests.random_graphs.layers.table import NUMBER, generates
from tests.random_graphs.maker import need


def reduced(g, op, x, axes, keep):
    if g.opset >= 18 or op == "ReduceSum":
        return g.op(op, x, g.setting(axes), keepdims=keep)
    return g.op(op, x, axes=axes, keepdims=keep)


@generates("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", takes=NUMBER, weight=1.5)
@generates("ReduceL1", "ReduceProd", "ReduceSumSquare", takes=NUMBER, weight=0.5)
@generates("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", weight=0.5)
def reduce(g, op, x):
    need(x.rank and (min(x.least) or op == "ReduceSum"))
    # Integers would overflow, and a long product of floats magnifies the rounding of earlier weights.
    need(op != "ReduceProd" or max(map(max, x.sizes)) < (9 if x.dtype.kind == "f" else 4))
    axes = [
        axis - g.one_of(0, x.rank) * bool(min(x.least))  # ONNX Runtime 1.30 misreads them on an empty tensor
        for axis in g.random.sample(range(x.rank), min(x.rank, g.one_of(1, 1, 2, 4)))
    ]
    return reduced(g, op, positive(g, x) if op == "ReduceLogSum" else x, axes, g.one_of(0, 1, 1))


@generates("ArgMax", "ArgMin", takes=NUMBER)
@generates("Hardmax", weight=0.5)
def arg_extreme(g, op, x):
    need(x.rank and min(x.least))
    options = {} if op == "Hardmax" else {"keepdims": g.one_of(0, 1), "select_last_index": g.one_of(0, 1)}
    return g.deciding(x, lambda x: g.op(op, x, axis=g.axis(x), **options))


@generates("CumSum", takes=NUMBER, weight=1.5)
@generates("CumProd", weight=0.5)
def cumulative_sum(g, op, x):
    need(op == "CumSum" or (x.rank and max(map(max, x.sizes)) < 9))
    return g.op(op, x, g.axis(x), exclusive=g.one_of(0, 1), reverse=g.one_of(0, 1))


@generates("Softmax", weight=2)
@generates("LogSoftmax")
def softmax(g, op, x):
    return g.op(op, x, axis=g.axis(x))


@generates("LpNormalization")
def lp_normalization(g, op, x):
    return g.op(op, positive(g, x), axis=g.axis(x), p=g.one_of(1, 2))


@generates("BatchNormalization", weight=4)
def batch_normalization(g, op, x):
    scale, bias, mean, deviation = g.normal(4, x.fixed(1))
    return g.op(op, x, scale, bias, mean, 0.5 + deviation**2)


@generates("GroupNormalization", "InstanceNormalization", weight=1.5)
def group_normalization(g, op, x):
    need(x.rank > 2 and min(x.least) and (op[0] == "I" or g.opset >= 21))
    channels = x.fixed(1)
    groups = {"num_groups": g.one_of(1, channels, 2 - channels % 2)} if op[0] == "G" else {}
    return g.op(op, x, *g.normal(2, channels), epsilon=0.5, **groups)


@generates("LayerNormalization", "RMSNormalization", weight=2)
def layer_normalization(g, op, x):
    need(x.rank and min(x.least))
    axis = g.one_of(-1, -1, g.axis(x))
    scale, bias = g.normal(2, *(x.fixed(each) for each in range(axis % x.rank, x.rank)))
    if op == "RMSNormalization":
        return g.op(op, x, scale, axis=axis, epsilon=0.5)
    return g.op(op, x, scale, g.one_of(bias, None), outputs=g.one_of(1, 1, 3), axis=axis, epsilon=0.5)


@generates("MeanVarianceNormalization", weight=0.5)
def mean_variance_normalization(g, op, x):
    """The operator has no epsilon, so the variance is kept away from zero."""
    need(x.rank == 4 and min(x.least))
    axes = g.one_of([0, 2, 3], [2, 3], [1, 2, 3])
    need(all(array.std(tuple(axes)).min() > 0.4 for array in x.runs))
    return g.op(op, x, axes=axes)


@generates("LRN")
def local_response_normalization(g, op, x):
    need(x.rank == 4 and min(x.least))
    return g.op(op, x, size=g.one_of(1, 3, 5), alpha=0.5, beta=g.one_of(0.75, 0.5), bias=g.one_of(1.0, 2.0))


@generates("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", weight=0.5)
def loss(g, op, x):
    classes = x.fixed(1)
    labels = g.integers([x.sizes[0], *x.sizes[2:]], 0, classes - 1)
    weights = [0.5 + g.numbers.random(classes)] * g.one_of(0, 1)
    options = g.one_of({}, {"ignore_index": 1}) | {"reduction": g.one_of("none", "sum", "mean")}
    return g.op(op, x, labels, *weights, outputs=g.one_of(1, 2) if op[0] == "S" else 1, **options)
