"""Each family of operators against ONNX Runtime, on sizes that fill no tile."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.support.gpu import agrees, noise, nth_tactic, requantized

X = noise(2, 5, 7, 9)
WIDE = noise(3, 37, 11)
WHOLE = noise(4, 19, dtype="int32")


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def each(table):
    return pytest.mark.parametrize("function", table.values(), ids=table)


SMOOTH = "Abs Neg Exp Sigmoid Tanh Erf Softplus Softsign Mish Gelu Elu Selu Celu HardSwish HardSigmoid Sin"
STEPPED = "Relu LeakyRelu ThresholdedRelu Floor Ceil Round Sign Shrink"


@pytest.mark.parametrize("ops", [SMOOTH, STEPPED], ids=["smooth", "stepped"])
def test_activations(gpu, ops):
    x = np.concatenate([X.ravel() * 3, floats(0, 0.5, 1.5, -2.5, 30, -30)])
    agrees(lambda b, x: b("Concat", *(b(op, x) for op in ops.split()), axis=0), x)


def test_a_run_of_broadcasts_is_one_kernel(gpu):
    def function(b, x, row):
        y = b("Div", b("Add", b("Mul", x, noise(5, 1, 1)), row), b("Add", b("Abs", row), 1.0))
        y = b("Where", b("Greater", y, 0.1), b("Pow", y, 2.0), b("PRelu", y, noise(7, 1)))
        return b("Clip", y, -0.5, 2.0)

    assert len(agrees(function, X, noise(9))) == 1


def test_integer_division_and_remainders_keep_their_signs(gpu):
    divisors = np.array([3, -4, 7, -1], np.int32)[:, None]
    agrees(lambda b, x: [b("Div", x, divisors), b("Mod", x, divisors), b("Mod", x, divisors, fmod=1)], WHOLE)


def test_casts(gpu):
    agrees(lambda b, x: [b("Cast", b("Mul", x, 9.0), to=kind) for kind in (3, 7, 9, 10)], X)


@each(
    {
        "transpose": lambda b, x: b("Transpose", x, perm=[2, 0, 3, 1]),
        "shuffle": lambda b, x: b(
            "Reshape", b("Transpose", b("Reshape", x, [2, 7, 5, 9]), perm=[0, 2, 1, 3]), [2, -1, 3]
        ),
        "slice": lambda b, x: b("Slice", x, [-1, 1], [-99, 8], [2, 3], [-2, 3]),
        "split": lambda b, x: list(b.node("Split", [x, [2, 3]], {"axis": 1}, outputs=2).outputs),
        "concat": lambda b, x: b("Concat", x, b("Relu", x), noise(2, 5, 1, 9), axis=2),
        "pad": lambda b, x: b("Pad", x, [0, 1, -2, 3, 0, 0, 1, -1], 1.5),
        "pad with the least": lambda b, x: b("Pad", x, [0, 0, 2, 2] * 2, b("ReduceMin", x, keepdims=0)),
        "reflect": lambda b, x: b("Pad", x, [0, 0, 2, 3, 0, 0, 6, 1], mode="reflect"),
        "edge": lambda b, x: b("Pad", x, [0, 0, 2, 3, 0, 0, 6, 1], mode="edge"),
        "wrap": lambda b, x: b("Pad", x, [0, 0, 2, 3, 0, 0, 6, 1], mode="wrap"),
        "tile": lambda b, x: b("Tile", x, [1, 2, 1, 3]),
        "depth to space": lambda b, x: b("DepthToSpace", b("Reshape", x, [1, 18, 5, 7]), blocksize=3),
        "space to depth": lambda b, x: b("SpaceToDepth", b("Reshape", x, [1, 7, 6, 15]), blocksize=3),
        "triangle": lambda b, x: b("Trilu", x, np.int64(-1)),
    }
)
def test_movement(gpu, function):
    agrees(function, X, exactly=True)


@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("MaxPool", {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "dilations": [2, 1]}),
        ("MaxPool", {"kernel_shape": [5, 5], "pads": [2, 2, 2, 2]}),
        ("AveragePool", {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}),
        (
            "AveragePool",
            {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("AveragePool", {"kernel_shape": [7, 8], "strides": [7, 8]}),
        ("LpPool", {"kernel_shape": [2, 2], "p": 3}),
        ("GlobalAveragePool", {}),
        ("GlobalMaxPool", {}),
        ("LRN", {"size": 3, "alpha": 0.5}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pools(gpu, op, settings):
    agrees(lambda b, x: b(op, x, **settings), X)


@pytest.mark.parametrize("tactic", [1, 3, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_neighbours_in_a_window_share_their_loads(gpu, tactic, stride):
    """Too few channels for the depthwise kernel, so it takes the general one."""

    def function(b, x):
        settings = {"pads": [1, 1, 1, 1], "strides": [stride] * 2, "group": 6}
        return b("Conv", b("Transpose", x, perm=[0, 3, 1, 2]), noise(6, 1, 3, 3), noise(6), **settings)

    with nth_tactic(tactic):
        (task,) = agrees(lambda b, x: b("Transpose", function(b, x), perm=[0, 2, 3, 1]), noise(2, 5, 7, 6))
    assert " by " in task.launches[0].tactic or (stride, tactic) == (2, 5)


def test_a_quantized_max_pool_is_exact(gpu):
    settings = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}

    def function(b, x):
        return requantized(b, b("MaxPool", requantized(b, x, 1 / 32, 6), **settings), 1 / 32, 6)

    agrees(function, noise(1, 19, 7, 9), exactly=True)


def test_unpooling_puts_each_maximum_back(gpu):
    def function(b, x):
        settings = {"kernel_shape": [2, 2], "strides": [2, 2]}
        y, places = b.node("MaxPool", [x], settings, outputs=2).outputs
        return [b("MaxUnpool", b("Neg", y), places, **settings), places]

    agrees(function, np.round(noise(2, 5, 6, 10) * 2), exactly=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
def test_resize(gpu, mode, transform):
    settings = {"mode": mode, "coordinate_transformation_mode": transform}
    agrees(lambda b, x: b("Resize", x, None, None, [2, 5, 12, 4], **settings), X)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_linear_resize_of_bytes(gpu, dtype):
    x = noise(1, 3, 5, 6, dtype="int8").view(dtype)
    agrees(lambda b, x: b("Resize", x, None, floats(1, 1, 2, 4), mode="linear"), x)


def test_resize_with_antialiasing(gpu):
    agrees(lambda b, x: b("Resize", x, None, floats(1, 1, 0.5, 0.4), mode="linear", antialias=1), X)


@pytest.mark.heavy
@pytest.mark.parametrize("tactic", range(3))
@each(
    {
        "sum along": lambda b, x: b("ReduceSum", x, [1, 2], keepdims=0),
        "mean across": lambda b, x: b("ReduceMean", x, [1]),
        "max of all": lambda b, x: b("ReduceMax", x),
        "log sum exp": lambda b, x: b("ReduceLogSumExp", x, [0, 1]),
        "arg max": lambda b, x: b("ArgMax", b("Round", x), axis=1),
        "last arg min": lambda b, x: b("ArgMin", b("Round", x), axis=2, select_last_index=1, keepdims=0),
        "softmax": lambda b, x: b("Softmax", b("Mul", x, 40.0), axis=1),
        "log softmax": lambda b, x: b("LogSoftmax", x),
        "layer norm": lambda b, x: b("LayerNormalization", b("Add", x, 3.0), noise(11), noise(11)),
        "wide layer norm": lambda b, x: b("LayerNormalization", x, noise(37, 11), axis=1),
        "instance norm": lambda b, x: b("InstanceNormalization", x, noise(37), noise(37)),
    }
)
def test_reductions(gpu, function, tactic):
    with nth_tactic(tactic):
        agrees(function, WIDE)


def test_integer_reductions_are_exact(gpu):
    agrees(lambda b, x: [b(op, x, [1]) for op in ("ReduceSum", "ReduceMin", "ReduceL1")], WHOLE, exactly=True)


def test_group_normalization(gpu):
    agrees(lambda b, x: b("GroupNormalization", x, noise(6), noise(6), num_groups=2), noise(2, 6, 5, 7))


PLACES = ints(4, -1, 0, 1, -5, 3).reshape(2, 3)


@each(
    {
        "gather": lambda b, x, i: b("Gather", x, i, axis=2),
        "elements": lambda b, x, i: b("GatherElements", x, b("Reshape", i, [2, 1, 3, 1]), axis=3),
        "nd": lambda b, x, i: b("GatherND", x, b("Reshape", i, [2, 1, 3]), batch_dims=1),
        "scatter": lambda b, x, i: b(
            "ScatterElements", x, b("Reshape", i, [2, 1, 3, 1]), noise(2, 1, 3, 1), axis=2
        ),
        "scatter nd": lambda b, x, i: b("ScatterND", b("Transpose", x), i, noise(2, 2)),
    }
)
def test_positions_that_are_data(gpu, function):
    agrees(function, X, PLACES, exactly=True)


@pytest.mark.parametrize("op", ["add", "max", "min"])
def test_scattered_values_that_meet_are_combined(gpu, op):
    places = np.abs(noise(4, 33, dtype="int64")) % 5
    agrees(
        lambda b, *given: b("ScatterElements", *given, axis=1, reduction=op),
        noise(4, 6),
        places,
        noise(4, 33),
    )


LATER_READERS = {
    "a node": lambda b, y, flag: b("Relu", y),
    "an output": lambda b, y, flag: y,
    "a view": lambda b, y, flag: b("Transpose", y),
    "a reduction": lambda b, y, flag: b("ReduceSum", y, [1]),
    "a branch": lambda b, y, flag: relu_or_neg(b, y, flag),
}


def relu_or_neg(b, x, flag):
    nodes = (
        ir.node(op, [x], outputs=[ir.Value(name=op, type=x.type, shape=x.shape)]) for op in ("Relu", "Neg")
    )
    yes, no = (ir.Graph([], node.outputs, nodes=[node], name=node.op_type) for node in nodes)
    y = b("If", flag, then_branch=yes, else_branch=no)
    y.type, y.shape = x.type, x.shape
    return y


@pytest.mark.parametrize("reader", LATER_READERS)
@pytest.mark.parametrize("comes_first", [False, True])
def test_a_scatter_spares_a_buffer_that_something_else_reads(gpu, reader, comes_first):
    def function(b, x, i, flag):
        y = b("ScatterND", x, i, noise(2, 9))
        others = [LATER_READERS[reader](b, y, flag)] if comes_first else []
        again = b("ScatterND", b("Clip", y), i, -noise(2, 9))
        return [again, *(others or [LATER_READERS[reader](b, y, flag)])]

    agrees(function, X, ints(1, 2, 3, 0, 1, 2).reshape(2, 3), np.array([True]))


def test_a_scatter_may_take_its_updates_from_the_buffer_that_it_changes(gpu):
    def function(b, x, i):
        y = b("ScatterND", x, i, noise(2, 9))
        return b("ScatterND", b("Clip", y), ints(1, 0).reshape(2, 1), y)

    agrees(function, X, ints(1, 2, 3, 0, 1, 2).reshape(2, 3), exactly=True)


def test_a_chain_of_scatters_copies_once_and_spares_a_tensor_that_is_read_again(gpu):
    def function(b, x, i):
        first = b(
            "ScatterND", b("ScatterND", x, i, noise(2, 9)), ints(0, 4, 6, 1, 2, 3).reshape(2, 3), -noise(2, 9)
        )
        return [b("ScatterND", first, i, noise(2, 9) * 2), first]

    assert len(agrees(function, X, ints(1, 2, 3, 0, 1, 2).reshape(2, 3), exactly=True)) == 6


@each(
    {
        "one hot": lambda b, x: b(
            "OneHot", b("Cast", b("Mul", x, 2.0), to=7), np.int64(4), floats(2, 7), axis=1
        ),
        "hardmax": lambda b, x: b("Hardmax", b("Round", x), axis=1),
        "norms": lambda b, x: [b("LpNormalization", x, p=p, axis=p) for p in (1, 2)],
        "global lp pool": lambda b, x: b("GlobalLpPool", x, p=3),
        "mean and variance": lambda b, x: b("MeanVarianceNormalization", x, axes=[0, 2, 3]),
        "statistics": lambda b, x: list(b.node("LayerNormalization", [x, noise(9)], outputs=3).outputs),
        "loss": lambda b, x: b(
            "SoftmaxCrossEntropyLoss",
            x,
            np.abs(noise(2, 7, 9, dtype="int64")) % 5,
            np.abs(noise(5)),
            ignore_index=2,
        ),
        "eye": lambda b, x: b("EyeLike", b("Flatten", x, axis=2), k=2),
        "reverse": lambda b, x: b("ReverseSequence", x, ints(3, 5), batch_axis=0, time_axis=1),
        "affine grid": lambda b, x: b("AffineGrid", b("Reshape", x, [105, 2, 3]), [105, 1, 2, 5]),
    }
)
def test_rarer_operators(gpu, function):
    agrees(function, X)
