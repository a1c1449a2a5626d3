"""Judges a detector by its detections: average precision, with the FP32 model's detections as the truth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.quantize.accuracy.output_parts import Part
from tensorkiln.quantize.data.samples import Group
from tensorkiln.vision.boxes import box_iou
from tensorkiln.vision.heads import Head
from tensorkiln.vision.heads.layout import Signature, describe
from tensorkiln.vision.results import Result

_TRUE_SCORE = 0.25  # above which a detection of FP32's counts as an object
_LOWEST_SCORE = 0.1  # lower, so that an object whose score falls a little is still found
_MOST_OBJECTS = 100  # in one image
_MOST_BOXES = 150  # more, for the same reason
_IOU = 0.5


def detect(
    head: Head | None, group: Group, outputs: Mapping[str, Array], in_half: bool = False
) -> list[Result]:
    """The detections in each of the group's images, from outputs that may first be rounded to FP16."""
    if head is None or (size := Signature(describe(group.feeds), ()).size) is None:
        return []
    if in_half:
        with np.errstate(over="ignore"):
            outputs = {key: a.astype(np.float16) if a.dtype.kind == "f" else a for key, a in outputs.items()}
    head = head.with_settings(score=_LOWEST_SCORE, max_boxes=_MOST_BOXES)
    return head.decode(outputs, [size] * len(group.samples))


def parts_by_head(head: Head, feeds: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Part]:
    """The outputs that hold only boxes, or only the logits of scores. Their values would not tell that.

    A DETR's boxes, for one, come from a sigmoid, and its scores have been through none.
    """
    if head.layout.locate is None or (size := Signature(describe(feeds), ()).size) is None:
        return {}
    parts = {}
    for columns in head.locate(outputs, size):
        for key, array in outputs.items():
            boxes, scores = (np.may_share_memory(array, view) for view in (columns.boxes, columns.scores))
            if boxes and not scores and array.shape[-1] == 4:
                parts[key] = Part(key, "boxes")
            elif scores and not boxes and columns.activation in ("sigmoid", "softmax"):
                parts[key] = Part(key, "scores", chances=True, activation=columns.activation)
    return parts


def count_objects(truth: Sequence[Result]) -> int:
    return sum(len(_objects(image)[0]) for image in truth)


def ap50(truth: Sequence[Result], found: Sequence[Result]) -> float:
    """All classes share one curve of precision against recall, since most have few objects in a sample."""
    scores = np.concatenate([_fields(image)[1] for image in found])
    hits = np.concatenate([_hits(*pair) for pair in zip(truth, found, strict=True)])
    hits = hits[np.argsort(-scores, kind="stable")]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.maximum.accumulate(precision[::-1])[::-1] @ hits) / count_objects(truth)


def _hits(truth: Result, found: Result) -> Array:
    """Whether each detection, best first, overlaps an object of its class that no better one has taken."""
    (true_boxes, true_labels), (boxes, _, labels) = _objects(truth), _fields(found)
    same = (true_boxes == boxes[:, None]).all(axis=2)  # a box that was clipped away has no area
    overlaps = np.maximum(box_iou(boxes, true_boxes), same)
    overlaps *= labels[:, None] == true_labels
    hits = np.zeros(len(boxes), bool)
    for index, row in enumerate(overlaps):
        if row.max(initial=0) >= _IOU:
            hits[index] = True
            overlaps[:, row.argmax()] = 0
    return hits


def _objects(image: Result) -> tuple[Array, Array]:
    boxes, scores, labels = _fields(image)
    kept = np.flatnonzero(scores > _TRUE_SCORE)[:_MOST_OBJECTS]
    return boxes[kept], labels[kept]


def _fields(image: Result) -> tuple[Array, Array, Array]:
    assert image.boxes is not None and image.scores is not None and image.labels is not None
    return image.boxes, image.scores, image.labels
