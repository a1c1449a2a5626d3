"""Operators that move elements, and those that make tensors from sizes."""

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.random_graphs.layers.table import ANY, generates
from tests.random_graphs.maker import need


def size_of(g, x, axis):
    return g.op("Gather", g.op("Shape", x), axis)


@generates("Shape", "Size", takes=ANY, weight=0.5)
def sizes(g, op, x):
    return g.op(op, x, **({"start": g.axis(x)} if op == "Shape" and g.chance(0.4) else {}))


@generates("ConstantOfShape", takes=ANY, weight=0.5)
def constant_of_shape(g, op, x):
    return g.op(op, g.op("Shape", x), value=numpy_helper.from_array(np.ones(1, x.dtype)))


@generates("Range", takes=ANY)
def arange(g, op, x):
    axis, step = g.axis(x), g.one_of(1, 2, -1)
    size = size_of(g, x, axis)
    places = g.op(op, 0, size, step) if step > 0 else g.op(op, g.op("Sub", size, 1), -1, step)
    return g.op("Gather", x, places, axis=axis) if g.chance(0.6) else places


@generates("EyeLike", takes=ANY, weight=0.5)
def eye(g, op, x):
    need(x.rank and min(x.least))
    return g.op(op, g.op("Flatten", x, axis=g.axis(x)), k=g.random.randint(-2, 2))


@generates("Reshape", takes=ANY, weight=4)
def reshape(g, op, x):
    need(min(x.least, default=1))
    match g.random.randrange(4):
        case 0 if x.rank > 2 and x.fixed(1) % 2 == 0:  # ShuffleNet's channel shuffle
            halves = g.op(op, x, [0, 2, x.shape[1] // 2, -1])
            return g.op(op, g.op("Transpose", halves, perm=[0, 2, 1, 3]), g.op("Shape", x))
        case 1:
            return g.op(
                op, x, g.op("Gather", g.op("Shape", x), np.array(g.random.sample(range(x.rank), x.rank), int))
            )
        case 2:
            return g.op(op, x, g.one_of([-1, 2], [3, -1], [-1, x.fixed(-1)], [2, -1, 2]))
    return g.op(op, x, g.setting([0] * g.random.randint(0, x.rank) + [-1]))


@generates("Flatten", takes=ANY)
def flatten(g, op, x):
    return g.op(op, x, axis=g.axis(x))


@generates("Unsqueeze", takes=ANY)
def unsqueeze(g, op, x):
    return g.op(op, x, g.setting([g.random.randint(-x.rank - 1, x.rank)]))


@generates("Squeeze", takes=ANY)
def squeeze(g, op, x):
    need(ones := [axis for axis, size in enumerate(x.shape) if size == 1])
    return g.op(op, x, [g.one_of(*ones) - g.one_of(0, x.rank)])


@generates("Transpose", takes=ANY, weight=5)
def transpose(g, op, x):
    need(x.rank > 1)
    first = g.one_of(0, 1, 1)
    return g.op(op, x, perm=[*range(first), *g.random.sample(range(first, x.rank), x.rank - first)])


@generates("Expand", takes=ANY)
def expand(g, op, x):
    if g.chance(0.4):
        return g.op(op, x, g.op("Shape", g.one_of(*g.tensors)))
    return g.op(
        op, x, [2] * g.one_of(0, 1, 1) + [g.one_of(1, 3) if size == 1 else 1 for size in x.shape] or [3]
    )


@generates("Tile", takes=ANY)
def tile(g, op, x):
    need(x.rank)
    return g.op(op, x, g.setting([g.one_of(1, 1, 2, 3) for _ in x.shape]))


@generates("Concat", takes=ANY, weight=5)
def concat(g, op, x):
    axis = g.one_of(1, g.axis(x)) % x.rank

    def joins(y):
        return (y.dtype, y.rank, y.sizes[:axis], y.sizes[axis + 1 :]) == (
            x.dtype,
            x.rank,
            x.sizes[:axis],
            x.sizes[axis + 1 :],
        )

    return g.op(op, x, *(g.partner(joins) for _ in range(g.random.randint(1, 2))), axis=axis)


@generates("Split", takes=ANY, weight=2)
def split(g, op, x):
    axis = g.one_of(1, g.axis(x)) % x.rank
    if g.opset >= 18 and g.chance(0.5):
        return g.op(op, x, outputs=2, num_outputs=2, axis=axis)
    first = g.random.randrange(x.fixed(axis))
    return g.op(op, x, [first, x.shape[axis] - first], outputs=2, axis=axis)


@generates("Slice", takes=ANY, weight=4)
def slice_of(g, op, x):
    axis, step = g.axis(x), g.one_of(1, 1, 2, -1, -2)
    size = max(x.least[axis], 1)
    end = g.one_of([2**63 - 1], [99999], [size], [-1]) if step > 0 else g.one_of([-99999], [0])
    if step > 0 and g.chance(0.2):
        end = g.one_of(g.op("Div", size_of(g, x, [axis]), 2), g.integers([1], -size, size))
    return g.op(op, x, [g.random.randrange(-size, size)], end, [axis], [step])


@generates("Pad", takes=ANY, weight=3)
def pad(g, op, x):
    need(x.rank and min(x.least))
    mode, first = (
        g.one_of("constant", "constant", "edge", "reflect", *["wrap"] * (g.opset >= 19)),
        g.one_of(0, 2, 2),
    )
    least = -(mode == "constant" and min(x.least[first:], default=0) > 2 and g.chance(0.3))
    pads = [
        g.random.randint(least, min(2, size - 1)) * (axis >= first)
        for axis, size in [*enumerate(x.least)] * 2
    ]
    value = [np.array(g.one_of(0, 1.5)).astype(x.dtype)] if mode == "constant" else []
    return g.op(op, x, pads, *value, mode=mode)


@generates("DepthToSpace", "SpaceToDepth", takes=ANY, weight=2)
def pixel_shuffle(g, op, x):
    return g.op(
        op, x, blocksize=g.one_of(2, 2, 3), **({"mode": g.one_of("DCR", "CRD")} if op[0] == "D" else {})
    )


@generates("Trilu", takes=ANY)
def triangle(g, op, x):
    return g.op(op, x, *[g.random.randint(-2, 2)] * g.one_of(0, 1), upper=g.one_of(0, 1))


@generates("ReverseSequence", takes=ANY, weight=0.5)
def reverse_sequence(g, op, x):
    need(x.rank > 1 and min(x.least))
    time = g.one_of(0, 1)
    return g.op(op, x, g.integers([x.sizes[1 - time]], 1, x.least[time]), time_axis=time, batch_axis=1 - time)


@generates("CenterCropPad", takes=ANY, weight=0.5)
def center_crop_pad(g, op, x):
    need(min(x.least, default=0))
    return g.op(op, x, g.setting([g.random.randint(1, 8)]), axes=[g.axis(x)])


@generates("BitCast", takes=ANY, weight=0.5)
def bit_cast(g, op, x):
    return g.op(op, g.integers(x.sizes, -128, 127, "int8"), to=TensorProto.UINT8)
