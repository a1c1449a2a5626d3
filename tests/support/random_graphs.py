"""Graphs that nobody wrote by hand: odd shapes, shared weights, branches and broadcasts.

Every operator is continuous and keeps values near 1, so that one tolerance serves for all graphs.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33)
UNARY = (
    "Relu",
    "Relu",
    "LeakyRelu",
    "Sigmoid",
    "Tanh",
    "HardSigmoid",
    "Elu",
    "Softplus",
    "Abs",
    "Neg",
    "Erf",
    "Identity",
)
MOST_ELEMENTS = 6000  # of one sample of a tensor


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple  # without the batch, which is always the first axis


def random_graph(random, most_layers=9):
    """A model, and a function from a number of samples to inputs. `random` is a `random.Random`."""
    maker = Maker(random)
    for _ in range(random.randint(1, most_layers)):
        maker.grow()
    return maker.model(), maker.feeds


class Maker:
    def __init__(self, random):
        self.random = random
        self.numbers = np.random.default_rng(random.randrange(2**16))
        self.opset = random.choice([21, 13, 17, 18])
        self.batch = random.choice(["n", "n", 1, 3])
        self.nodes, self.constants, self.filters = [], {}, []
        space = [random.randint(1, 13) for _ in range(random.choice([2, 2, 2, 2, 1]))]
        self.inputs = [
            Tensor(f"x{i}", (random.choice(CHANNELS), *space)) for i in range(random.choice([1, 1, 2]))
        ]
        self.tensors = list(self.inputs)

    def feeds(self, count):
        return {
            x.name: self.numbers.normal(0.2, 1, (count, *x.shape)).astype(np.float32) for x in self.inputs
        }

    def model(self):
        named_space = self.random.random() > 0.8
        inputs = [
            helper.make_tensor_value_info(
                x.name,
                onnx.TensorProto.FLOAT,
                [self.batch, x.shape[0], *("hw"[: len(x.shape) - 1] if named_space else x.shape[1:])],
            )
            for x in self.inputs
        ]
        made = self.tensors[len(self.inputs) :]
        read = {name for node in self.nodes for name in node.input}
        ends = [x for x in made if x.name not in read or self.random.random() > 0.9]
        outputs = [
            helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, [None] * (len(x.shape) + 1))
            for x in ends
        ]
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def grow(self):
        layers = [self.conv] * 5 + [self.activation] * 3 + [self.binary] * 3 + [self.with_constant] * 2
        layers += [self.normalize, self.pool, self.concat, self.cut, self.pad, self.resize, self.rearrange]
        layers += [self.dense, self.reduce, self.deconv, self.attention]
        x = self.tensors[-1] if self.random.random() < 0.7 else self.random.choice(self.tensors)
        count = len(self.nodes)
        y = self.random.choice(layers)(x)
        if y is None or min(y.shape) < 1 or math.prod(y.shape) > MOST_ELEMENTS:
            del self.nodes[count:]
            y = self.activation(x)
        self.tensors.append(y)

    def op(self, kind, shape, *inputs, outputs=1, **attributes):
        names = [
            x.name if isinstance(x, Tensor) else "" if x is None else self.constant(x).name for x in inputs
        ]
        results = [f"t{len(self.nodes)}{'' if not i else f'_{i}'}" for i in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return Tensor(results[-1], tuple(map(int, shape)))

    def constant(self, value):
        array = np.asarray(value)
        name = f"c{len(self.constants)}"
        self.constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return Tensor(name, array.shape)

    def normal(self, *shape, depth=1):
        return self.numbers.normal(0, depth**-0.5, shape)

    def each(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def partner(self, fits):
        return self.random.choice([x for x in self.tensors if fits(x.shape)])

    def conv(self, x):
        channels, *space = x.shape
        if not (axes := len(space)):
            return None
        groups = self.random.choice([1, 1, 1, channels, 2 - channels % 2])
        shared = [
            w for w in self.filters if w.shape[1:2] == (channels // groups,) and len(w.shape) == axes + 2
        ]
        if shared and self.random.random() > 0.6 and shared[-1].shape[0] % groups == 0:
            w = shared[-1]
        else:
            kernel = self.random.choice([[3] * axes, [1] * axes, self.each(axes, 1, 5)])
            outputs = self.random.choice([channels, self.random.choice(CHANNELS)]) if groups < 3 else channels
            shape = (-(-outputs // groups) * groups, channels // groups, *kernel)
            self.filters.append(w := self.constant(self.normal(*shape, depth=math.prod(shape[1:]))))
        kernel = np.array(w.shape[2:])
        if self.random.random() < 0.6:
            strides, dilations, pads = [1] * axes, [1] * axes, [*((kernel - 1) // 2), *(kernel // 2)]
        else:
            strides, dilations, pads = self.each(axes, 1, 3), self.each(axes, 1, 2), self.each(2 * axes, 0, 2)
        size = (np.add(space, np.add(pads[:axes], pads[axes:])) - (kernel - 1) * dilations - 1) // strides + 1
        bias = [self.normal(w.shape[0])] if self.random.random() < 0.7 else []
        geometry = {"strides": strides, "dilations": dilations, "pads": list(map(int, pads)), "group": groups}
        return self.op("Conv", (w.shape[0], *size), x, w, *bias, **geometry)

    def deconv(self, x):
        channels, *space = x.shape
        if not (axes := len(space)):
            return None
        kernel, strides, pads = self.each(axes, 1, 4), self.each(axes, 1, 2), self.each(2 * axes, 0, 1)
        extra = [self.random.randrange(stride) for stride in strides]
        groups = self.random.choice([1, 1, channels])
        outputs = self.random.choice(CHANNELS[:7]) if groups == 1 else 1
        size = (np.array(space) - 1) * strides + kernel + extra - pads[:axes] - pads[axes:]
        w = self.normal(channels, outputs, *kernel, depth=channels // groups * math.prod(kernel))
        geometry = {"strides": strides, "pads": pads, "output_padding": extra, "group": groups}
        return self.op(
            "ConvTranspose", (outputs * groups, *size), x, w, self.normal(outputs * groups), **geometry
        )

    def dense(self, x):
        outputs = self.random.choice(CHANNELS)
        if self.random.random() < 0.5:
            return self.op(
                "MatMul", (*x.shape[:-1], outputs), x, self.normal(x.shape[-1], outputs, depth=x.shape[-1])
            )
        depth, turned = math.prod(x.shape), self.random.randint(0, 1)
        w = self.normal(depth, outputs, depth=depth)
        factors = self.random.choice([{}, {"alpha": 0.5, "beta": -1.5}])
        flat = self.op("Flatten", (depth,), x)
        return self.op(
            "Gemm", (outputs,), flat, w.T if turned else w, self.normal(outputs), transB=turned, **factors
        )

    def attention(self, x):
        if (rank := len(x.shape) + 1) < 3:
            return None
        square = (*x.shape[:-1], x.shape[-2])
        keys = self.op("Transpose", (), x, perm=[*range(rank - 2), rank - 1, rank - 2])
        scores = self.op(
            "Mul", square, self.op("MatMul", square, self.op("Tanh", x.shape, x), keys), 1 / x.shape[-1]
        )
        return self.op("MatMul", x.shape, self.op("Softmax", square, scores, axis=-1), x)

    def activation(self, x):
        match self.random.randrange(10):
            case 5:
                return self.op(
                    "Clip", x.shape, x, self.random.choice([0.0, -0.5, None]), self.random.choice([6.0, 0.7])
                )
            case 6:
                return self.op(
                    "Mul", x.shape, x, self.op(self.random.choice(["Sigmoid", "HardSigmoid"]), x.shape, x)
                )
            case 7:
                return self.op("Mul", x.shape, x, self.op("Tanh", x.shape, self.op("Softplus", x.shape, x)))
            case 8:
                return self.op(
                    "PRelu", x.shape, x, self.normal(x.shape[0], *[1] * (len(x.shape) - 1), depth=4)
                )
            case 9:
                return self.op("Softmax", x.shape, x, axis=self.random.randint(1, len(x.shape)))
        return self.op(self.random.choice(UNARY), x.shape, x)

    def binary(self, x):
        def broadcasts(shape):
            return len(shape) == len(x.shape) and all(
                1 in (a, b) or a == b for a, b in zip(shape, x.shape, strict=True)
            )

        other, kind = (
            self.partner(broadcasts),
            self.random.choice(["Add", "Add", "Sub", "Mul", "Max", "Min", "Div"]),
        )
        if kind == "Mul":
            other = self.op("Sigmoid", other.shape, other)
        if kind == "Div":
            other = self.op("Add", other.shape, self.op("Abs", other.shape, other), 1.0)
        return self.op(kind, np.broadcast_shapes(x.shape, other.shape), x, other)

    def with_constant(self, x):
        per_channel = (x.shape[0], *[1] * (len(x.shape) - 1))
        shape = self.random.choice([per_channel, (), (1, *per_channel), x.shape[-1:], x.shape])
        kind, values = self.random.choice(["Mul", "Add", "Sub", "Div"]), self.normal(*shape)
        if kind == "Div":
            return self.op(kind, x.shape, x, np.copysign(0.7 + np.abs(values), values))
        return self.op(kind, x.shape, *self.random.choice([(x, values), (values, x)]))

    def normalize(self, x):
        channels, kind = x.shape[0], self.random.randrange(4)
        if kind == 2 and len(x.shape) > 1:
            return self.op(
                "InstanceNormalization", x.shape, x, self.normal(channels), self.normal(channels), epsilon=0.5
            )
        if kind == 3 and self.opset >= 17:
            return self.op(
                "LayerNormalization",
                x.shape,
                x,
                self.normal(x.shape[-1]),
                self.normal(x.shape[-1]),
                epsilon=0.5,
            )
        statistics = [self.normal(channels) for _ in range(3)]
        return self.op("BatchNormalization", x.shape, x, *statistics, 0.5 + self.normal(channels) ** 2)

    def pool(self, x):
        channels, *space = x.shape
        if not (axes := len(space)):
            return None
        kind = self.random.choice(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
        if kind.startswith("Global"):
            return self.op(kind, (channels, *[1] * axes), x)
        kernel, strides = self.each(axes, 1, 3), self.each(axes, 1, 2)
        pads = [self.random.randrange(size) for size in kernel * 2]
        size = (np.add(space, np.add(pads[:axes], pads[axes:])) - kernel) // strides + 1
        counting = {"count_include_pad": self.random.randint(0, 1)} if kind == "AveragePool" else {}
        return self.op(
            kind, (channels, *size), x, kernel_shape=kernel, strides=strides, pads=pads, **counting
        )

    def reduce(self, x):
        kind = self.random.choice(["ReduceMean", "ReduceMax", "ReduceMin"])
        axes = sorted(set(self.each(2, 1, len(x.shape))))
        keep = len(axes) == len(x.shape) or self.random.random() < 0.7
        shape = [
            1 if axis in axes else size for axis, size in enumerate(x.shape, 1) if keep or axis not in axes
        ]
        if self.opset >= 18:
            return self.op(kind, shape, x, axes, keepdims=int(keep))
        return self.op(kind, shape, x, axes=axes, keepdims=int(keep))

    def concat(self, x):
        axis = self.random.choice([0, 0, self.random.randrange(len(x.shape))])

        def joins(shape):
            return len(shape) == len(x.shape) and np.array_equal(
                np.delete(shape, axis), np.delete(x.shape, axis)
            )

        parts = [x, *(self.partner(joins) for _ in range(self.random.randint(1, 2)))]
        shape = (*x.shape[:axis], sum(part.shape[axis] for part in parts), *x.shape[axis + 1 :])
        return self.op("Concat", shape, *parts, axis=axis + 1)

    def cut(self, x):
        axis = self.random.choice([0, self.random.randrange(len(x.shape))])
        size, kind = x.shape[axis], self.random.randrange(3)
        start = self.random.randrange(size)

        def left(count):
            return (*x.shape[:axis], count, *x.shape[axis + 1 :])

        if kind == 0 and start:
            y = self.op("Split", left(size - start), x, [start, size - start], outputs=2, axis=axis + 1)
            self.tensors.append(Tensor(self.nodes[-1].output[0], left(start)))
            return y
        if kind == 1:
            picks = self.each(self.random.randint(1, 4), -size, size - 1)
            return self.op("Gather", left(len(picks)), x, picks, axis=axis + 1)
        step = self.random.choice([1, 2, -1])
        end = self.random.choice([99999, size]) if step > 0 else -99999
        return self.op("Slice", left(len(range(size)[start:end:step])), x, [start], [end], [axis + 1], [step])

    def pad(self, x):
        mode = self.random.choice(["constant", "constant", "edge", "reflect"])
        before, after = (
            [0, 0, *(self.random.randint(0, min(2, size - 1)) for size in x.shape[1:])] for _ in range(2)
        )
        value = [self.random.choice([0.0, -1.5])] if mode == "constant" else []
        return self.op(
            "Pad", np.add(x.shape, np.add(before, after)[1:]), x, before + after, *value, mode=mode
        )

    def resize(self, x):
        if len(x.shape) != 3:
            return None
        scales = [self.random.choice([2.0, 1.0, 3.0, 0.5]) for _ in range(2)]
        size = [int(extent * scale) for extent, scale in zip(x.shape[1:], scales, strict=True)]
        how = self.random.choice(
            [
                {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
                {"mode": "linear"},
                {"mode": "linear", "coordinate_transformation_mode": "asymmetric"},
                {"mode": "nearest"},
            ]
        )
        return self.op("Resize", (x.shape[0], *size), x, None, [1.0, 1.0, *scales], **how)

    def rearrange(self, x):
        channels, *space = x.shape
        kind = self.random.randrange(4)
        if kind == 0 and channels % 4 == 0 and len(space) == 2:
            shape, mode = (channels // 4, 2 * space[0], 2 * space[1]), self.random.choice(["DCR", "CRD"])
            return self.op("DepthToSpace", shape, x, blocksize=2, mode=mode)
        if kind == 1 and channels % 2 == 0:
            halves = self.op("Reshape", (), x, [0, 2, channels // 2, *space])
            mixed = self.op("Transpose", (), halves, perm=[0, 2, 1, *range(3, len(space) + 3)])
            return self.op("Reshape", x.shape, mixed, self.op("Shape", (), x))
        if kind == 2:
            return self.op("Reshape", (channels, math.prod(space)), x, [0, channels, -1])
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return self.op(
            "Transpose", [x.shape[axis] for axis in order], x, perm=[0, *(axis + 1 for axis in order)]
        )
