"""What all detectors share: a score threshold, NMS, and the way back to the source's pixels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.boxes import nms
from tensorkiln.vision.heads.layout import Layout, Settings, Signature
from tensorkiln.vision.resize import Placement, Size, sample
from tensorkiln.vision.results import Result

OPENCV = {"interpolation": "opencv"}
DEFAULTS = {
    "score": 0.25,
    "iou": 0.45,
    "max_boxes": 300,
    "multi_label": False,
    "agnostic": False,
    "clip": True,
}


@dataclass(frozen=True)
class Candidates:
    """A detector's boxes before any is chosen, in the input's pixels.

    `scores` is [N, classes], or [N] if there are `labels`. `mask` gives, for a row, a map that is positive
    inside the object. That map covers the input, or with `masks_fill_boxes` the row's box.
    """

    boxes: Array
    scores: Array
    labels: Array | None = None
    keypoints: Array | None = None
    mask: Callable[[int], Array] | None = None
    masks_fill_boxes: bool = False


def detector(
    outputs: str,
    fits: Callable[[Signature], bool],
    read: Callable[[Mapping[str, Array], Size, Settings], Candidates],
    tell: Callable[[Signature], Settings | None] = lambda model: None,
    preprocess: Settings | None = None,
    category_ids: bool = False,
    batched: bool = True,
    **defaults: Any,
) -> Layout:
    """A row of the table, from a function that reads the candidates."""

    def decode(arrays: Mapping[str, Array], placement: Placement, settings: Settings) -> Result:
        return select(read(arrays, placement.input, settings), placement, settings)

    return Layout(
        "detection", outputs, fits, decode, DEFAULTS | defaults, tell, preprocess or {}, category_ids, batched
    )


def select(found: Candidates, placement: Placement, settings: Settings) -> Result:
    rows, labels, scores = _above_threshold(found, settings)
    finite = np.isfinite(found.boxes[rows]).all(axis=1)
    rows, labels, scores = rows[finite], labels[finite], scores[finite].astype(np.float32)
    groups = np.zeros_like(labels) if settings["agnostic"] else labels
    kept = nms(found.boxes[rows], scores, groups, settings["iou"], settings["max_boxes"])
    rows = rows[kept]
    keypoints = None if found.keypoints is None else found.keypoints[rows]
    fields = in_source(found.boxes[rows], scores[kept], labels[kept], keypoints, placement, settings)
    return Result(**fields, masks=_masks(found, rows, placement))


def in_source(
    boxes: Array,
    scores: Array,
    labels: Array,
    keypoints: Array | None,
    placement: Placement,
    settings: Settings,
) -> dict[str, Any]:
    """A result's fields, from the chosen boxes in the input's pixels."""
    boxes = placement.to_source(boxes)
    if settings["clip"]:
        np.minimum(np.maximum(boxes, 0, out=boxes), np.array(placement.source * 2, np.float32), out=boxes)
    if keypoints is not None:
        keypoints = keypoints.astype(np.float32)
        keypoints[..., :2] = placement.to_source(keypoints[..., :2]).clip(0, placement.source)
    return {"boxes": boxes, "scores": scores, "labels": labels.astype(np.int64), "keypoints": keypoints}


def mask_bounds(boxes: Array, placement: Placement) -> list[list[int]]:
    """The whole pixels of the source that each mask may cover, given its box in the input's pixels."""
    bounds: list[list[int]] = (
        np.ceil(placement.to_source(boxes)).clip(0, placement.source * 2).astype(int).tolist()
    )
    return bounds


def _above_threshold(found: Candidates, settings: Settings) -> tuple[Array, Array, Array]:
    """Rows, labels and scores. A negative label marks a row of padding."""
    if found.labels is not None:
        rows = np.flatnonzero((found.scores > settings["score"]) & (found.labels >= 0))
        return rows, found.labels[rows], found.scores[rows]
    if settings["multi_label"]:
        rows, labels = np.nonzero(found.scores > settings["score"])
    else:
        rows = np.flatnonzero(found.scores.max(axis=1) > settings["score"])
        labels = found.scores[rows].argmax(axis=1)
    return rows, labels, found.scores[rows, labels]


def _masks(found: Candidates, rows: Array, placement: Placement) -> Array | None:
    """Each map is resampled only within its box."""
    if found.mask is None:
        return None
    masks = np.zeros((len(rows), *placement.source[::-1]), bool)
    boxes, bounds = placement.to_source(found.boxes[rows]), mask_bounds(found.boxes[rows], placement)
    for mask, row, box, (left, top, right, bottom) in zip(masks, rows, boxes, bounds, strict=True):
        if right <= left or bottom <= top:
            continue
        plane = found.mask(row)
        if found.masks_fill_boxes:
            x = (np.arange(left, right) + 0.5 - box[0]) / (box[2] - box[0]) * plane.shape[1]
            y = (np.arange(top, bottom) + 0.5 - box[1]) / (box[3] - box[1]) * plane.shape[0]
        else:
            x, y = placement.grid((plane.shape[1], plane.shape[0]))
            x, y = x[left:right], y[top:bottom]
        mask[top:bottom, left:right] = sample(plane, x, y) > 0
    return masks


def sigmoid(values: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def softmax(values: Array) -> Array:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))
