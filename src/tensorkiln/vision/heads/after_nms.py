"""Models that end in detections: their own NMS has run, and only the order and the units differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.heads.detection import OPENCV, Candidates, detector
from tensorkiln.vision.heads.layout import Settings, Signature
from tensorkiln.vision.resize import Size

T = TypeVar("T")

_TENSORFLOW = ("detection_boxes", "detection_scores", "detection_classes")
_Y_FIRST = [1, 0, 3, 2]
_LARGEST_FRACTION = 2.0  # a box in fractions of the image may overhang it, but one in pixels is larger


def _by_base_name(items: Mapping[str, T]) -> dict[str, T]:
    """TensorFlow's names, without a scope or the index of the output."""
    return {name.rpartition("/")[2].partition(":")[0]: item for name, item in items.items()}


def _read_tensorflow(outputs: Mapping[str, Array], size: Size, settings: Settings) -> Candidates:
    named = _by_base_name(outputs)
    count = int(named["num_detections"].item()) if "num_detections" in named else None
    boxes, scores, labels = (named[name][0, :count] for name in _TENSORFLOW)
    masks = named.get("detection_masks")
    mask = None if masks is None else lambda row: masks[0, row] - 0.5
    return Candidates(boxes[:, _Y_FIRST] * (size * 2), scores, labels, mask=mask, masks_fill_boxes=True)


def _fits_tensorflow(model: Signature) -> bool:
    return _by_base_name({spec.name: spec for spec in model.outputs}).keys() >= set(_TENSORFLOW)


def _tell_tensorflow(model: Signature) -> Settings | None:
    """Its count is a float. Exports for EfficientNMS borrow the names, and count in integers."""
    count = _by_base_name({spec.name: spec for spec in model.outputs}).get("num_detections")
    return {} if count is None or count.dtype.startswith("float") else None


def _read_caffe(outputs: Mapping[str, Array], size: Size, settings: Settings) -> Candidates:
    rows = next(iter(outputs.values())).reshape(-1, 7)
    return Candidates(rows[:, 3:] * (size * 2), rows[:, 2], rows[:, 1])


def _fits_caffe(model: Signature) -> bool:
    first = model.shapes[0]
    shaped = len(first) == 4 and (first[1], first[3]) == (1, 7) and first[2] != 7
    return shaped and len(model.outputs) <= 2 and "float" in model.outputs[0].dtype


def _tell_caffe(model: Signature) -> Settings | None:
    """Its columns are joined from several tensors, unlike those of a map that is seven pixels wide."""
    return None if len(model.ending()) == 1 else {}


def _read_torchvision(outputs: Mapping[str, Array], size: Size, settings: Settings) -> Candidates:
    """Faster R-CNN gives the labels ahead of the scores, and RetinaNet behind them."""
    boxes, *columns = list(outputs.values())[:3]
    scores, labels = sorted(columns, key=lambda column: column.dtype.kind != "f")
    others = {array.ndim: array for array in list(outputs.values())[3:]}
    mask = (lambda row: others[4][row, 0] - 0.5) if 4 in others else None
    return Candidates(boxes, scores, labels, keypoints=others.get(3), mask=mask)


def _fits_torchvision(model: Signature) -> bool:
    floats = sum(spec.dtype.startswith("float") for spec in model.outputs[1:3])
    return model.ranks[:3] == [2, 1, 1] and model.shapes[0][1] in (4, None) and floats == 1


def _read_efficient_nms(outputs: Mapping[str, Array], size: Size, settings: Settings) -> Candidates:
    count, *rest = outputs.values()
    boxes, scores, labels = (array[0, : int(count.item())] for array in rest)
    if np.abs(boxes).max(initial=0) <= _LARGEST_FRACTION:
        boxes = boxes * ((size[::-1] if settings["y_first"] else size) * 2)
    return Candidates(boxes[:, _Y_FIRST] if settings["y_first"] else boxes, scores, labels)


def _fits_efficient_nms(model: Signature) -> bool:
    return model.ranks[1:] == [3, 2, 2] and model.ranks[0] <= 2 and model.outputs[0].dtype.startswith("int")


def _tell_efficient_nms(model: Signature) -> Settings | None:
    """With TensorFlow's names, the boxes may have either order."""
    count, boxes, scores, labels = model.shapes
    shaped = count[1:] in ((), (1,)) and boxes[2] == 4 and boxes[:2] == scores == labels
    return {} if shaped and not _fits_tensorflow(model) else None


TENSORFLOW = detector(
    "detection_boxes, detection_scores and detection_classes",
    _fits_tensorflow,
    _read_tensorflow,
    _tell_tensorflow,
    OPENCV,
    category_ids=True,
    iou=1.0,
)
CAFFE = detector(
    "[batch, 1, boxes, 7], as image, class, score and corners",
    _fits_caffe,
    _read_caffe,
    _tell_caffe,
    OPENCV,
    category_ids=True,
    iou=1.0,
)
TORCHVISION = detector(
    "boxes of [N, 4], then labels and scores of [N]",
    _fits_torchvision,
    _read_torchvision,
    lambda model: {},
    category_ids=True,
    batched=False,
    iou=1.0,
)
EFFICIENT_NMS = detector(
    "a count, boxes, scores and classes, in that order",
    _fits_efficient_nms,
    _read_efficient_nms,
    _tell_efficient_nms,
    iou=1.0,
    y_first=False,
)
