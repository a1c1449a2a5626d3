"""The geometry of a convolution, spelled as indexing.

Sizes are computed in the graph, so any input size works. ONNX Runtime folds those that are known ahead.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from tensorkiln.backends.cpu.editor import Editor, ints
from tensorkiln.engine.weights import Array


def _attribute(node: ir.Node, name: str, default: int, count: int) -> Array:
    return ints(*node.attributes.get_ints(name, [default] * count))


def _spatial_size(edit: Editor, node: ir.Node, pixels: ir.Value) -> ir.Value:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    sizes = list(shape[2:]) if shape is not None else []
    known = [size for size in sizes if isinstance(size, int)]
    return (
        edit.op("Identity", ints(*known))
        if sizes and known == sizes
        else edit.op("Shape", pixels, start=1, end=-1)
    )


def _padding(
    edit: Editor, node: ir.Node, size: ir.Value, reach: Array, strides: Array
) -> tuple[ir.Value, ...]:
    """The padding before and after each spatial axis."""
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = _attribute(node, "pads", 0, 2 * len(reach)) * (mode != "VALID")
        return tuple(edit.op("Identity", half) for half in np.split(pads, 2))
    rest = edit.op("Mod", edit.op("Sub", size, ints(1)), strides)
    total = edit.op("Max", edit.op("Sub", reach - 1, rest), ints(0))
    less = edit.op("Div", total, ints(2))
    more = edit.op("Sub", total, less)
    return (less, more) if mode == "SAME_UPPER" else (more, less)


def gather_rows(
    edit: Editor, conv: ir.Node, pixels: ir.Value, zero: Array, kernel: tuple[int, ...], channels: int
) -> ir.Value:
    """From [N, *space, C] to [N, *output space, taps × C]: each row is one window, padded with `zero`."""
    axes = len(kernel)
    strides, dilations = (_attribute(conv, name, 1, axes) for name in ("strides", "dilations"))
    if math.prod(kernel) == strides.prod() == 1 and not _attribute(conv, "pads", 0, 1).any():
        return pixels

    reach = (ints(*kernel) - 1) * dilations + 1
    size = _spatial_size(edit, conv, pixels)
    before, after = _padding(edit, conv, size, reach, strides)
    pixels = edit.op(
        "Pad", pixels, edit.op("Concat", ints(0), before, ints(0, 0), after, ints(0), axis=0), zero
    )
    size = edit.op("Add", size, edit.op("Add", before, after))
    pixels = edit.op(
        "Reshape", pixels, edit.op("Concat", ints(0), edit.op("ReduceProd", size), ints(channels), axis=0)
    )

    # The index of each tap of each window among the padded pixels, with axes [*output space, *kernel].
    index = edit.op("Identity", np.zeros((), np.int64))
    for axis in range(axes):
        extent = edit.op("Gather", size, np.asarray(axis, np.int64))
        starts = edit.op(
            "Range", np.zeros((), np.int64), edit.op("Sub", extent, reach[axis] - 1), strides[axis]
        )
        starts = edit.op("Reshape", starts, ints(-1, *[1] * (2 * axes - axis - 1)))
        taps = (np.arange(kernel[axis], dtype=np.int64) * dilations[axis]).reshape(
            -1, *[1] * (axes - axis - 1)
        )
        index = edit.op("Add", edit.op("Mul", index, extent), edit.op("Add", starts, taps))
    rows = edit.op("Gather", pixels, index, axis=1)
    return edit.op("Reshape", rows, ints(*[0] * (axes + 1), math.prod(kernel) * channels))


def can_scatter(node: ir.Node, axes: int) -> bool:
    """Whether Col2Im can place the patches of this ConvTranspose."""
    explicit = (
        node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in node.attributes
    )
    extra, strides = _attribute(node, "output_padding", 0, axes), _attribute(node, "strides", 1, axes)
    return explicit and axes == 2 and bool(np.all(extra < strides))


def scatter_patches(
    edit: Editor, node: ir.Node, patches: ir.Value, pixels: ir.Value, kernel: tuple[int, ...], width: int
) -> ir.Value:
    """From [N, *space, `width` = M × taps] to the ConvTranspose's [N, M, *output space]."""
    axes = len(kernel)
    strides, dilations = (_attribute(node, name, 1, axes) for name in ("strides", "dilations"))
    pads, extra = _attribute(node, "pads", 0, 2 * axes), _attribute(node, "output_padding", 0, axes)
    size = _spatial_size(edit, node, pixels)
    margin = (ints(*kernel) - 1) * dilations + 1 + extra - pads[:axes] - pads[axes:] - strides
    output = edit.op("Add", edit.op("Mul", size, strides), margin)
    flat = edit.op(
        "Reshape", patches, edit.op("Concat", ints(0), edit.op("ReduceProd", size), ints(width), axis=0)
    )
    columns = edit.op("Transpose", flat, perm=[0, 2, 1])
    geometry = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    return edit.op("Col2Im", columns, output, ints(*kernel), **geometry)
