"""Single operators at ordinary shapes, with their tensors in FP16 or INT8 and in the usual layouts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln import graph

FIRST, LAST = "channels first", "channels last"


@dataclass(frozen=True)
class Case:
    """`operator(builder, *inputs)` sees floats of these `shapes`. Views at both ends set their storage."""

    label: str
    operator: Callable
    shapes: tuple
    layout: str = ""
    precision: str = "fp16"

    @property
    def name(self):
        parts = (self.label, "x".join(map(str, self.shapes[0])), self.layout, self.precision)
        return ", ".join(filter(None, parts))

    def model(self):
        b, inputs, seen = graph.Builder(), [], []
        rank, grid = len(self.shapes[0]), (np.float32(1 / 32), np.int8(-3))
        order = [0, *range(2, rank), 1] if self.layout == LAST else list(range(rank))
        stored = ir.DataType.INT8 if self.precision == "int8" else ir.DataType.FLOAT16
        for number, shape in enumerate(self.shapes):
            inputs.append(x := graph.make_input(f"x{number}", [shape[axis] for axis in order], stored))
            x = b("Transpose", x, perm=np.argsort(order).tolist())
            seen.append(b("DequantizeLinear", x, *grid) if self.precision == "int8" else _cast(b, x, "FLOAT"))
        y = self.operator(b, *seen)
        y = b("QuantizeLinear", y, *grid) if self.precision == "int8" else _cast(b, y, "FLOAT16")
        return b.model(inputs, {"y": b("Transpose", y, perm=order) if self.layout == LAST else y})


def _cast(b, x, name):
    return b("Cast", x, to=ir.DataType[name])


def _noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _node(op, *constants, **attributes):
    return lambda b, *inputs: b(op, *inputs, *constants, **attributes)


def _silu(b, x):
    return b("Mul", x, b("Sigmoid", x))


def _group_norm(channels, groups=32):
    """As PyTorch exports it, with the SiLU that follows it."""

    def operator(b, x):
        ones = np.ones(groups, np.float32)
        y = b("InstanceNormalization", b("Reshape", x, [0, groups, -1]), ones, 0 * ones)
        y = b("Mul", b("Reshape", y, b("Shape", x)), _noise(channels, 1, 1))
        return _silu(b, b("Add", y, _noise(1, channels, 1, 1)))

    return operator


def _depthwise(shape, taps, stride, precision):
    def operator(b, x):
        size = (shape[1], 1, *[taps] * (len(shape) - 2))
        levels, scale = (_noise(*size) * 30).clip(-127, 127).astype(np.int8), np.float32(1 / 30 / taps)
        weights = b("DequantizeLinear", levels, scale) if precision == "int8" else levels * scale
        window = {"pads": [taps // 2] * 2 * (len(shape) - 2), "strides": [stride] * (len(shape) - 2)}
        return b("Relu", b("Conv", x, weights, _noise(shape[1]), group=shape[1], **window))

    return Case(f"depthwise {taps} by {stride}", operator, (shape,), LAST, precision)


def _pool(op, taps, stride):
    return _node(op, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=[(taps - 1) // 2] * 4)


def _resize(mode):
    return _node("Resize", None, np.float32([1, 1, 2, 2]), mode=mode)


def _shuffle(b, x):
    halves = b("Transpose", b("Reshape", x, [64, 2, 58, 56, 56]), perm=[0, 2, 1, 3, 4])
    return b("Reshape", halves, [64, 116, 56, 56])


def _arg_max(axis):
    return lambda b, x: _cast(b, b("ArgMax", x, axis=axis), "FLOAT")


MAPS, SMALL_MAPS, IMAGE, VOLUME = (
    (64, 128, 56, 56),
    (64, 1280, 14, 14),
    (1, 128, 512, 512),
    (1, 32, 96, 96, 96),
)
SCORES, PHOTOS = (4, 21, 512, 512), (8, 3, 1080, 1920)
TOKENS, HEADS, LOGITS = (64, 512, 768), (16, 12, 384, 384), (512, 50257)

# These run in both layouts.
_ON_IMAGES = (
    ("SiLU", _silu, MAPS),
    ("PRelu", _node("PRelu", _noise(128, 1, 1)), MAPS),
    ("add", _node("Add"), MAPS, MAPS),
    ("scale by channel", _node("Mul"), MAPS, (64, 128, 1, 1)),
    ("scale by pixel", _node("Mul"), MAPS, (64, 1, 56, 56)),
    ("concat", _node("Concat", axis=1), MAPS, (64, 24, 56, 56)),
    ("channel shuffle", _shuffle, (64, 116, 56, 56)),
    ("pixel shuffle", _node("DepthToSpace", blocksize=2, mode="CRD"), MAPS),
    ("space to depth", _node("SpaceToDepth", blocksize=2), MAPS),
    ("reflect pad", _node("Pad", [0, 0, 1, 1, 0, 0, 1, 1], mode="reflect"), MAPS),
    ("nearest resize", _resize("nearest"), (16, 128, 56, 56)),
    ("linear resize", _resize("linear"), (16, 128, 56, 56)),
    ("linear resize", _resize("linear"), (4, 21, 256, 256)),
    ("max pool 3 by 2", _pool("MaxPool", 3, 2), MAPS),
    ("max pool 5 by 1", _pool("MaxPool", 5, 1), MAPS),
    ("average pool 2 by 2", _pool("AveragePool", 2, 2), MAPS),
    ("average pool 3 by 1", _pool("AveragePool", 3, 1), MAPS),
    *(("global pool", _node("GlobalAveragePool"), shape) for shape in (MAPS, SMALL_MAPS, IMAGE, PHOTOS)),
    ("mean of channels", _node("ReduceMean", [1]), MAPS),
    ("softmax of channels", _node("Softmax", axis=1), SCORES),
    ("argmax of channels", _arg_max(1), SCORES),
    ("L2 norm of channels", _node("LpNormalization", axis=1), MAPS),
    *(("GroupNorm", _group_norm(shape[1]), shape) for shape in (IMAGE, (16, 320, 64, 64))),
    *(
        ("InstanceNorm", _node("InstanceNormalization", _noise(s[1]), _noise(s[1])), s)
        for s in (MAPS, VOLUME)
    ),
)
_IN_INT8_TOO = ("add", "concat", "channel shuffle", "nearest resize", "max pool 3 by 2", "scale by channel")
_ON_ROWS = (
    ("Mish", _node("Mish"), TOKENS),
    ("LayerNorm", _node("LayerNormalization", _noise(768), _noise(768)), TOKENS),
    ("LayerNorm", _node("LayerNormalization", _noise(96), _noise(96)), (64, 3136, 96)),
    ("softmax", _node("Softmax"), HEADS),
    ("softmax", _node("Softmax"), LOGITS),
    ("softmax", _node("Softmax"), (64, 32768, 10)),
    ("argmax", _arg_max(-1), LOGITS),
    ("sum of all", _node("ReduceSum"), TOKENS),
    ("mean of tokens", _node("ReduceMean", [1]), TOKENS),
    ("sum of the batch", _node("ReduceSum", [0]), TOKENS),
    ("maximum of rows", _node("ReduceMax", [2]), TOKENS),
    ("cumulative sum", _node("CumSum", np.int64(2)), TOKENS),
    ("cumulative sum of tokens", _node("CumSum", np.int64(1)), TOKENS),
    ("transpose", _node("Transpose", perm=[0, 2, 1]), TOKENS),
    ("split heads", _node("Transpose", perm=[0, 2, 1, 3]), (64, 512, 12, 64)),
    ("to channels last", _node("Transpose", perm=[0, 2, 3, 1]), PHOTOS),
    ("to channels first", _node("Transpose", perm=[0, 3, 1, 2]), (8, 1080, 1920, 3)),
    ("gather rows", _node("Gather", np.random.default_rng(0).permutation(512), axis=1), TOKENS),
    ("reverse", _node("Slice", [-1], [-769], [2], [-1]), TOKENS),
)
_DEPTHWISE = (
    ((64, 32, 112, 112), 3, 1),
    ((64, 96, 112, 112), 3, 2),
    ((64, 144, 56, 56), 5, 2),
    ((64, 240, 28, 28), 5, 1),
    ((64, 672, 14, 14), 5, 1),
    ((64, 96, 56, 56), 7, 1),
    ((64, 384, 14, 14), 7, 1),
    ((32, 512, 1000), 31, 1),
)

CASES = [
    *(
        Case(label, operator, tuple(shapes), each)
        for label, operator, *shapes in _ON_IMAGES
        for each in (FIRST, LAST)
    ),
    *(
        Case(label, op, tuple(shapes), LAST, "int8")
        for label, op, *shapes in _ON_IMAGES
        if label in _IN_INT8_TOO
    ),
    *(Case(label, operator, tuple(shapes)) for label, operator, *shapes in _ON_ROWS),
    *(_depthwise(*layer, precision) for layer in _DEPTHWISE for precision in ("fp16", "int8")),
]
