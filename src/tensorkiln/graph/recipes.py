"""Layers that several formats have, written in standard operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorkiln.engine.weights import Array
from tensorkiln.graph.build import Builder
from tensorkiln.graph.query import dims, rank

_INT64, _FLOAT = int(ir.DataType.INT64), int(ir.DataType.FLOAT)
NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
LOWEST = np.finfo(np.float32).min
# A mark on a NonMaxSuppression, which is stored with the engine's graph. Of all the classes of an image, only
# as many boxes are read as one class may keep: the best, in any order. A back end may leave the others out.
BEST_OF_IMAGE = "tensorkiln.best_of_image"


def reorg(b: Builder, x: ir.Value, stride: int) -> ir.Value:
    """YOLOv2's shuffle: SpaceToDepth on the same memory, read as fewer channels with longer sides."""
    shape = b("Shape", x, start=1)
    wide = b("Div", b("Mul", shape, [1, stride, stride]), [stride**2, 1, 1])
    deep = b("Div", b("Mul", shape, [stride**2, 1, 1]), [1, stride, stride])
    moved = b("SpaceToDepth", b("Reshape", x, b("Concat", [0], wide, axis=0)), blocksize=stride)
    return b("Reshape", moved, b("Concat", [0], deep, axis=0))


def enlarge(b: Builder, x: ir.Value, scales: Sequence[float]) -> ir.Value:
    """Each element of a map is repeated along the last axes."""
    return b("Resize", x, None, [1.0] * (4 - len(scales)) + [*map(float, scales)], **NEAREST)


def standardize(b: Builder, x: ir.Value, axes: Sequence[int], epsilon: object) -> ir.Value:
    """To a mean of 0 and a variance of 1 over `axes`, by the statistics of `x` itself."""
    centred = b("Sub", x, b("ReduceMean", x, axes))
    return b("Div", centred, b("Sqrt", b("Add", b("ReduceMean", b("Mul", centred, centred), axes), epsilon)))


def corners(b: Builder, centres: ir.Value, sizes: ir.Value) -> ir.Value:
    half = b("Mul", sizes, 0.5)
    return b("Concat", b("Sub", centres, half), b("Add", centres, half), axis=-1)


def halves(b: Builder, boxes: ir.Value) -> list[ir.Value]:
    return b.several(2, "Split", boxes, [2, 2], axis=-1)


def centres_and_sizes(b: Builder, boxes: ir.Value) -> tuple[ir.Value, ir.Value]:
    near, far = halves(b, boxes)
    return b("Mul", b("Add", near, far), 0.5), b("Sub", far, near)


def apply_deltas(b: Builder, deltas: ir.Value, centres: ir.Value, sizes: ir.Value) -> ir.Value:
    """Corners, from anchors and the usual code: a shift in anchor sides, and the logarithm of a scale."""
    shift, growth = halves(b, deltas)
    return corners(b, b("Add", b("Mul", shift, sizes), centres), b("Mul", b("Exp", growth), sizes))


def grid(rows: int, columns: int) -> Array:
    """The row and the column of each cell, in row-major order."""
    return np.indices((rows, columns)).reshape(2, -1).T


def boxes_around(centres: Array, sizes: Array) -> Array:
    """Corners, for each centre and then for each size."""
    near, far = centres[:, None] - sizes / 2, centres[:, None] + sizes / 2
    return np.concatenate([near, far], axis=-1).reshape(-1, 4)


def prior_table(boxes: Array, variances: Sequence[float]) -> Array:
    """SSD's form, [1, 2, 4 * priors]: the corners, then their variances."""
    with np.errstate(over="ignore"):
        return np.stack([boxes, np.broadcast_to(variances, boxes.shape)]).reshape(1, 2, -1).astype(np.float32)


def decode_priors(b: Builder, deltas: ir.Value, table: ir.Value, code: str, *, variances: bool) -> ir.Value:
    """SSD's corners. `deltas` are [batch, priors, kinds, 4], and `table` is [batch or 1, 2, priors, 1, 4]."""
    priors = b("Gather", table, 0, axis=1)
    deltas = b("Mul", deltas, b("Gather", table, 1, axis=1)) if variances else deltas
    centres, sizes = centres_and_sizes(b, priors)
    if code == "CENTER_SIZE":
        return apply_deltas(b, deltas, centres, sizes)
    shifts = deltas if code == "CORNER" else b("Mul", deltas, b("Concat", sizes, sizes, axis=-1))
    return b("Add", shifts, priors)


@dataclass(frozen=True)
class Suppression:
    keep: int  # boxes for each image
    score_above: float
    overlap_above: float  # a box goes when its IoU with a better one exceeds this
    candidates: int = 0  # the best of each class that are considered; 0 for all
    background: int = -1
    across_classes: bool = False
    inclusive_sides: bool = False  # a side is far - near + 1
    inverted_are_empty: bool = False  # a box whose far corner comes first overlaps nothing


@dataclass(frozen=True)
class Detections:
    """The best first, for each image. Places that are not `valid` hold zeros."""

    valid: ir.Value  # bool [batch, keep]
    boxes: ir.Value  # [batch, keep, 4]
    scores: ir.Value  # [batch, keep]
    classes: ir.Value  # int64 [batch, keep]

    def count(self, b: Builder, *, keepdims: bool) -> ir.Value:
        return b("ReduceSum", b("Cast", self.valid, to=int(ir.DataType.INT32)), [1], keepdims=int(keepdims))

    def labels(self, b: Builder, first: int = 0) -> ir.Value:
        """The classes as floats, counted from `first`, with -1 in the empty places."""
        return b("Where", self.valid, b("Cast", b("Add", self.classes, first), to=_FLOAT), -1.0)

    def ssd_rows(self, b: Builder, boxes: ir.Value) -> ir.Value:
        """[batch, 1, keep, 7]: image, class, score, and the corners in `boxes`."""
        shape = b("Shape", self.scores)
        images = b("Unsqueeze", b("Cast", b("Range", 0, b("Gather", shape, 0), 1), to=_FLOAT), [1])
        columns = [b("Expand", images, shape), self.labels(b), self.scores]
        rows = b("Concat", *(b("Unsqueeze", column, [2]) for column in columns), boxes, axis=2)
        return b("Unsqueeze", rows, [1])


def suppress(b: Builder, boxes: ir.Value, scores: ir.Value, rule: Suppression) -> Detections:
    """Non-maximum suppression with outputs of fixed size.

    `boxes` are corners, [batch, boxes, 4] or [batch, boxes, 1 or classes, 4]. `scores` is [batch,
    boxes, classes].
    """
    if rank(boxes) == 4 and (dims(boxes) or ())[2] == 1:
        boxes = b("Squeeze", boxes, [2])
    shared, count = rank(boxes) == 3, b("Shape", scores, start=1, end=2)
    if rule.background >= 0:
        classes = b("Range", 0, b("Gather", b("Shape", scores), 2), 1)
        scores = b("Where", b("Equal", classes, rule.background), LOWEST, scores)
    scores = b("Transpose", scores, perm=[0, 2, 1])
    if not shared:
        boxes = b("Reshape", b("Transpose", boxes, perm=[0, 2, 1, 3]), [0, -1, 4])
    if 0 < rule.candidates < (size if isinstance(size := (dims(scores) or (None,))[-1], int) else np.inf):
        best, places = b.several(2, "TopK", scores, b("Min", count, [rule.candidates]), axis=2)
        scores = b("ScatterElements", b("Expand", LOWEST, b("Shape", scores)), places, best, axis=2)
    valid, best, places = _best_of_each(
        b, scores, *_survivors(b, boxes, scores, rule, shared=shared), rule.keep
    )
    rows = b("Unsqueeze", b("Mod", places, count) if shared else places, [2])
    chosen = b("GatherElements", boxes, b("Expand", rows, [1, 1, 4]), axis=1)
    return Detections(
        valid,
        b("Where", b("Unsqueeze", valid, [2]), chosen, 0.0),
        b("Where", valid, best, 0.0),
        b("Div", places, count),
    )


def _best_of_each(
    b: Builder, scores: ir.Value, values: ir.Value, flat: ir.Value, keep: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """From the survivors' `values` and `flat` places in `scores`, each image's best, as [batch, keep].

    Gives which of them exist, their scores, and their places within the image, which are 0 for the others.
    """
    batch, each = b("Shape", scores, end=1), b("ReduceProd", b("Shape", scores, start=1))
    images = b("Cast", b("Div", flat, each), to=int(ir.DataType.INT32))
    zeros, ones = b("Expand", np.int32(0), batch), b("Expand", np.int32(1), b("Shape", images))
    counts = b("Cast", b("ScatterElements", zeros, images, ones, reduction="add"), to=_INT64)

    # One more survivor, which sorts last, leaves something to read when there are none.
    values = b("Concat", values, np.array([LOWEST]), axis=0)
    places = b("Concat", b("Mod", flat, each), [0], axis=0)
    images = b("Concat", images, np.array([2**31 - 1], np.int32), axis=0)
    _, by_score = b.several(2, "TopK", values, b("Shape", values))
    _, by_image = b.several(2, "TopK", b("Gather", images, by_score), b("Shape", values), largest=0)

    slots, starts = np.arange(keep, dtype=np.int64), b("Unsqueeze", b("CumSum", counts, 0, exclusive=1), [1])
    valid = b("Less", slots, b("Unsqueeze", counts, [1]))
    rows = b("Gather", by_score, b("Gather", by_image, b("Where", valid, b("Add", starts, slots), -1)))
    return valid, b("Gather", values, rows), b("Gather", places, rows)


def _survivors(
    b: Builder, boxes: ir.Value, scores: ir.Value, rule: Suppression, *, shared: bool
) -> tuple[ir.Value, ir.Value]:
    """The scores of the boxes that are not suppressed, and their flat places in [batch, classes, boxes]."""
    shape = b("Shape", scores)
    if rule.inverted_are_empty:
        near, far = halves(b, boxes)
        far = b("Where", b("Less", far, near), near, b("Add", far, float(rule.inclusive_sides)))
        boxes = b("Concat", near, far, axis=-1)
    elif rule.inclusive_sides:
        boxes = b("Add", boxes, [0.0, 0.0, 1.0, 1.0])
    if rule.across_classes:  # all are rivals: one class with every box
        boxes = (
            b("Tile", boxes, b("Concat", [1], b("Slice", shape, [1], [2]), [1], axis=0)) if shared else boxes
        )
        scores = b("Reshape", scores, [0, 1, -1])
    elif not shared:  # each class has boxes of its own: an image for each
        count = b("Slice", shape, [2], [3])
        boxes = b("Reshape", boxes, b("Concat", [-1], count, [4], axis=0))
        scores = b("Reshape", scores, b("Concat", [-1, 1], count, axis=0))
    overlap, floor = min(max(rule.overlap_above, 0.0), 1.0), max(rule.score_above, float(LOWEST))
    kept = b("NonMaxSuppression", boxes, scores, [rule.keep], [float(overlap)], [float(floor)])
    if shared:
        b.nodes[-1].metadata_props[BEST_OF_IMAGE] = "1"
    image, label, box = (b("Gather", kept, column, axis=1) for column in range(3))
    classes, length = (b("Gather", b("Shape", scores), axis) for axis in (1, 2))
    return b("GatherND", scores, kept), b(
        "Add", b("Mul", b("Add", b("Mul", image, classes), label), length), box
    )
