"""Restates the nodes on which ONNX Runtime departs from the specification, in forms that it gets right.

- With `auto_pad` SAME it leaves the dilation out of the padding, and lets a long stride make it negative.
- Before opset 22 it infers one window too many for some pools that round up, and then trusts that shape.
  That opset is no way out, since it lacks RoiAlign and others there.
- A Resize that keeps the size is a copy to it, whatever the scales or the region.
- It masks the scores of an Attention with the lowest number, in place of -inf.
- Version 1.30 ignores a negative axis when it reduces a tensor with no elements.
- Its Bernoulli gives 0 with the probability that is meant for 1.
- It removes a Dropout whose mask nothing reads, even in training mode, and may then pass on its ratio.
- It has no Relu for int64, but in opset 18.
- It drops a Relu ahead of a QuantizeLinear to FP8 that has a zero point.
- At an `accuracy_level` above 1, its MatMulNBits rounds the activations too.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.build import Builder
from tensorkiln.graph.downgrade import expand_newer
from tensorkiln.graph.query import POOLS, attribute, dims, is_op, operand, operands, producer, rank
from tensorkiln.graph.sizes import rounding_up
from tensorkiln.graph.sweep import Replacement

_FLOAT = int(ir.DataType.FLOAT)


def needs_correction(node: ir.Node) -> bool:
    """For a node of any opset."""
    if is_op(node, "Bernoulli", "Dropout"):
        return node.op_type == "Bernoulli" or operand(node, 2) is not None
    if is_op(node, "Attention"):
        return len(node.outputs) > 3
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level", 0) > 1)
    if is_op(node, "Relu"):
        return node.outputs[0].dtype == ir.DataType.INT64
    if is_op(node, "QuantizeLinear"):
        return _float_zero_point(node) is not None
    if node.domain == "" and node.op_type.startswith("Reduce"):
        sizes = dims(operand(node, 0)) or (None,)
        may_be_empty = not all(isinstance(size, int) and size for size in sizes)
        return may_be_empty and min(attribute(node, "axes") or _numbers(operand(node, 1)), default=0) < 0
    if is_op(node, "Conv", *POOLS):
        if not _keeps_size(node):
            return _may_drop_a_window(node)
        return max(attribute(node, "dilations", []), default=1) > 1 or (
            is_op(node, *POOLS) and max(attribute(node, "strides", []), default=1) > min(_kernel(node))
        )
    if not is_op(node, "Resize", "Upsample") or node.meta.get("corrected"):
        return False
    scales = attribute(node, "scales") or _numbers(operand(node, 2 if len(node.inputs) > 2 else 1))
    if _crops(node):
        stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        return bool(scales or (_numbers(operand(node, 3)) and stretches and not attribute(node, "antialias")))
    # A larger scale changes every size but 1, and one pixel resizes to itself.
    slight = [1 < scale < 1.5 for scale in scales]
    return any(slight) and (attribute(node, "antialias") or sum(slight) + scales.count(1) == len(scales))


def _float_zero_point(node: ir.Node) -> ir.DataType | None:
    """The type of a Q node's zero point, if that is a float, and so has to be 0."""
    zero = operand(node, 2)
    source = producer(zero, "Constant")
    dtype = getattr(attribute(source, "value") if source else zero, "dtype", None)
    return dtype if dtype is not None and dtype.is_floating_point() else None


def _keeps_size(node: ir.Node) -> bool:
    return bool(attribute(node, "auto_pad", "").startswith("SAME"))


def _may_drop_a_window(node: ir.Node) -> bool:
    """Whether a pool's `ceil_mode` could ask for a last window that starts beyond the input."""
    if not is_op(node, *POOLS) or not attribute(node, "ceil_mode", 0):
        return False
    kernel = _kernel(node)
    ends = attribute(node, "pads", [0] * 2 * len(kernel))[len(kernel) :]
    strides = attribute(node, "strides", [1] * len(kernel))
    return any(end + stride > size for end, stride, size in zip(ends, strides, kernel, strict=False))


def correct(node: ir.Node, b: Builder) -> Replacement:
    """For a node in the opset of cleaned models."""
    if not needs_correction(node) or (x := operands(node)[0]).dtype is None:
        return None
    if is_op(node, "Bernoulli"):
        drawn = b("RandomUniformLike", x, seed=attribute(node, "seed"))
        return b("Cast", b("Less", drawn, x), to=attribute(node, "dtype", x.dtype))
    if is_op(node, "Dropout"):
        return _drawn_dropout(node, b, x)
    if is_op(node, "Attention", "Relu"):
        return b("Max", x, 0) if node.op_type == "Relu" else expand_newer(node, b)
    if node.op_type == "MatMulNBits":
        return b.like(node, *node.inputs, accuracy_level=None)
    if is_op(node, "QuantizeLinear"):
        return b.like(node, *node.inputs[:2], output_dtype=_float_zero_point(node))
    if node.op_type.startswith("Reduce"):
        return b.like(node, x, np.mod(_numbers(operand(node, 1)), length)) if (length := rank(x)) else None
    return _resize_by_axis(node, b, x) if is_op(node, "Resize") else _pad_ahead(node, b, x)


def _drawn_dropout(node: ir.Node, b: Builder, x: ir.Value) -> Replacement:
    given, seed = operand(node, 1), attribute(node, "seed")
    ratio = b("Where", operand(node, 2), 0.5 if given is None else b("Cast", given, to=_FLOAT), 0.0)
    drawn = b("RandomUniformLike", x, dtype=_FLOAT, seed=None if seed is None else float(seed))
    mask = b("GreaterOrEqual", drawn, ratio)
    y = b("Mul", x, b("CastLike", b("Div", b("Cast", mask, to=_FLOAT), b("Sub", 1.0, ratio)), x))
    return [y, mask][: len(node.outputs)]


def _numbers(value: ir.Value | None) -> list[Any]:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return [] if tensor is None else list(tensor.numpy().ravel())


def _crops(node: ir.Node) -> bool:
    return bool(attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize")


def _kernel(node: ir.Node) -> list[Any]:
    return attribute(node, "kernel_shape") or list((dims(operand(node, 1)) or (1, 1, 1))[2:])


def _pad_ahead(node: ir.Node, b: Builder, x: ir.Value) -> Replacement:
    """A Pad node takes the place of `auto_pad`, whose amounts follow the input's size, or of `ceil_mode`."""
    kernel = np.array(_kernel(node))
    strides, dilations = (attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    shape, sides = b("Shape", x), b("Shape", x, start=2)
    if _keeps_size(node):
        total = b("Max", b("Sub", (kernel - 1) * dilations, b("Mod", b("Sub", sides, 1), strides)), 0)
        before = b("Div", b("Add", total, int(attribute(node, "auto_pad") == "SAME_LOWER")), 2)
        declared = pads = b("Concat", [0, 0], before, [0, 0], b("Sub", total, before), axis=0)
    else:
        starts, ends = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
        axes = zip((kernel - 1) * dilations + 1, strides, starts, ends, strict=True)
        room = np.array([rounding_up(None, *axis) for axis in axes])
        declared, pads = (b("Concat", [0, 0], starts, [0, 0], after, axis=0) for after in (ends, room))
    options = {**node.attributes, **dict.fromkeys(("auto_pad", "pads", "ceil_mode", "storage_order"))}

    if node.op_type != "MaxPool":
        y = b(node.op_type, b("Pad", x, pads), *node.inputs[1:], **options)
        counts_pads = attribute(node, "count_include_pad", 0)
        if node.op_type != "AveragePool" or (counts_pads and declared is pads):
            return y
        one = b("CastLike", 1.0, x)
        ones = b("Expand", one, b("Concat", [1, 1], sides, axis=0))
        if counts_pads:
            ones, pads = b("Pad", ones, declared, one), b("Sub", pads, declared)
        return b("Div", y, b("AveragePool", b("Pad", ones, pads), **options))

    wide = x if x.dtype and x.dtype.is_floating_point() else b("Cast", x, to=_FLOAT)
    padded = b("Pad", wide, pads, b("CastLike", -np.inf, wide))
    y, *places = b.node("MaxPool", [padded], options, outputs=len(node.outputs)).outputs
    if places:  # they count the padding too, so they are looked up in a padded table of the input's
        order = [0, 1, *range(2, 2 + len(kernel))[:: -1 if attribute(node, "storage_order") else 1]]
        table = b("Reshape", b("Range", 0, b("Size", x), 1), b("Gather", shape, order), allowzero=1)
        places = [b("Gather", b("Reshape", b("Pad", b("Transpose", table, perm=order), pads), [-1]), *places)]
    return [b("CastLike", y, x), *places]


def _resize_by_axis(node: ir.Node, b: Builder, x: ir.Value) -> Replacement:
    """Each axis is resized beside a new one that doubles, so that the shape always changes."""
    scales, sizes, region = _numbers(operand(node, 2)), _numbers(operand(node, 3)), operand(node, 1)
    count = len(scales or sizes)
    if (length := rank(x) if "axes" in node.attributes else count) is None:
        return None
    for slot, axis in enumerate(attribute(node, "axes", range(count))):
        whole = not _crops(node) or _numbers(region)[slot::count] == [0, 1]
        if whole and scales and scales[slot] == 1:
            continue
        order = [*(other for other in range(length) if other != axis % length), axis % length]
        x = b("Transpose", x, perm=order)
        # A crop uses the scale only for the size, and is skipped if that is exactly 1.
        if scales:
            scale: Any = [float(scales[slot]) + 2**-23 * bool(scales[slot] == 1)]
        else:
            scale = b("Div", [float(sizes[slot]) + 0.25], b("Cast", b("Shape", x, start=-1), to=_FLOAT))
        ends = None
        if _crops(node):
            given = b("Cast", b("Gather", region, [slot, slot + count]), to=_FLOAT)
            ends = b("Gather", b("Concat", [0.0, 1.0], given, axis=0), [0, 0, 0, 2, 1, 1, 1, 3])
        rows = b("Unsqueeze", b("Flatten", x, axis=length - 1), [1, 2])
        antialias = attribute(node, "antialias") if scales and scales[slot] < 1 else None
        doubled = b.like(
            node, rows, ends, b("Concat", [1.0, 1.0, 2.0], scale, axis=0), axes=None, antialias=antialias
        )
        doubled.meta["corrected"] = True
        y = b("Gather", doubled.outputs[0], 0, axis=2)
        y = b("Reshape", y, b("Concat", b("Shape", x, end=-1), b("Shape", y, start=-1), axis=0), allowzero=1)
        x = b("Transpose", y, perm=np.argsort(order).tolist())
    return x
