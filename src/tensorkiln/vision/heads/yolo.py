"""The YOLOs: Ultralytics' exports, Darknet's detection layers, and FastestDet."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.heads.columns import Columns, detector_of_columns
from tensorkiln.vision.heads.detection import OPENCV
from tensorkiln.vision.heads.layout import Settings, Signature
from tensorkiln.vision.resize import Size

_LETTERBOX = OPENCV | {"resize": "letterbox"}
_COCO_CLASSES = 80
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
_DARKNET_LAYER = re.compile(r"\d{3,}_(yolo|gaussian_yolo|region)", re.IGNORECASE)


def _split_extras(outputs: Mapping[str, Array], rows: Array, settings: Settings) -> tuple[Array, Settings]:
    """Rows end in keypoints, or in the coefficients of the mask prototypes that a second output holds."""
    prototypes = next((array[0] for array in outputs.values() if array.ndim == 4), None)
    if settings["keypoints"]:
        count, prototypes = math.prod(settings["keypoints"]), None
    elif prototypes is not None:
        count = len(prototypes)
    else:
        return rows, {}
    return rows[:, :-count], {"extras": rows[:, -count:], "prototypes": prototypes}


def _rows(outputs: Mapping[str, Array]) -> Array:
    return np.asarray(next(array[0] for array in outputs.values() if array.ndim == 3))


def _locate_v8(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    rows, extras = _split_extras(outputs, _rows(outputs).T, settings)
    return [Columns(rows[:, :4], rows[:, 4:], coding="centres", **extras)]


def _locate_v5(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    rows, extras = _split_extras(outputs, _rows(outputs), settings)
    return [Columns(rows[:, :4], rows[:, 5:], coding="centres", objectness=rows[:, 4], **extras)]


def _locate_end_to_end(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    rows, extras = _split_extras(outputs, _rows(outputs), settings)
    return [Columns(rows[:, :4], rows[:, 4:5], labels=rows[:, 5], **extras)]


def _locate_darknet(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    return [
        Columns(array[0, :, :4], array[0, :, 5:], coding="centres", unit=size) for array in outputs.values()
    ]


def _locate_fastestdet(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    cells = next(iter(outputs.values()))[0]
    channels, height, width = cells.shape
    rows, (y, x) = cells.reshape(channels, -1).T, np.divmod(np.arange(height * width), width)
    priors = (np.stack(np.broadcast_arrays(x, y, 1, 1), axis=1) / ((width, height) * 2)).astype(np.float32)
    return [
        Columns(
            rows[:, 1:5], rows[:, 5:], "cells", size, priors, activation="geometric", objectness=rows[:, 0]
        )
    ]


def _table(model: Signature) -> tuple[int | None, int | None]:
    """The two sizes of the first output of rank 3."""
    shape = model.shapes[model.ranks.index(3)]
    return shape[1], shape[2]


def _has_table(model: Signature) -> bool:
    """Older exports of YOLOv5 also give each level's undecoded map, of rank 5."""
    return sorted(rank for rank in model.ranks if rank != 5) in ([3], [3, 4])


def _fits(model: Signature, fields_axis: int, least: int) -> bool:
    """Boxes outnumber their fields, except in the smallest inputs."""
    if not _has_table(model):
        return False
    fields, boxes = _table(model)[fields_axis], _table(model)[1 - fields_axis]
    if fields is None:
        return True
    return fields >= least and (boxes is None or boxes > fields or not _is_cell_count(model, fields))


def _is_cell_count(model: Signature, count: int | None, anchors: tuple[int, ...] = (1, 3)) -> bool:
    width, height = model.size or (0, 0)
    cells = (sum(-(-width // step) * -(-height // step) for step in strides) for strides in _STRIDES)
    return any(count == total * each for total in cells for each in anchors)


def _extras(model: Signature) -> tuple[Settings, int | None]:
    """The settings that the metadata gives, and how many fields of a row are keypoints or coefficients."""
    points = model.stated("kpt_shape")
    if isinstance(points, list | tuple) and [type(size) for size in points] == [int, int]:
        return {"keypoints": list(points)}, math.prod(points)
    return {}, model.shapes[model.ranks.index(4)][1] if 4 in model.ranks else 0


def _is_ultralytics_yolo(model: Signature) -> bool:
    """RT-DETR has the same metadata, and boxes in another form."""
    about = f"{model.metadata.get('head')} {model.metadata.get('description')}".lower().replace("-", "")
    return model.stated("task") in ("detect", "segment", "pose") and "rtdetr" not in about


def _ends_in_detections(model: Signature) -> bool:
    arguments = model.stated("args")
    return model.stated("end2end") is True or (isinstance(arguments, dict) and arguments.get("nms") is True)


def _tell_v8(model: Signature) -> Settings | None:
    (fields, boxes), (settings, extra) = _table(model), _extras(model)
    expected = None if extra is None else 4 + (len(model.names) or _COCO_CLASSES) + extra
    if "task" in model.metadata:
        right = _is_ultralytics_yolo(model) and not _ends_in_detections(model)
        return settings if right and fields is not None and fields == expected else None
    return settings if fields == expected and _is_cell_count(model, boxes, (1,)) else None


def _tell_v5(model: Signature) -> Settings | None:
    """Three anchors in a cell tell it from YOLOX and YOLOv6, whose rows look the same."""
    (boxes, fields), (_, extra) = _table(model), _extras(model)
    if extra is None or fields != 5 + (len(model.names) or _COCO_CLASSES) + extra or "task" in model.metadata:
        return None
    stated = bool(model.names) and "stride" in model.metadata
    return {} if stated or _is_cell_count(model, boxes, (3,)) else None


def _tell_end_to_end(model: Signature) -> Settings | None:
    (_, fields), (settings, extra) = _table(model), _extras(model)
    shaped = extra is not None and fields == 6 + extra and _tell_v8(model) is None
    return settings if _is_ultralytics_yolo(model) and (shaped or _ends_in_detections(model)) else None


def _fits_end_to_end(model: Signature) -> bool:
    if not _has_table(model) or (fields := _table(model)[1]) is None:
        return _has_table(model)
    return fields == 6 or (fields > 6 and not any(_is_cell_count(model, size) for size in _table(model)))


def _fits_darknet(model: Signature) -> bool:
    widths = {shape[-1] for shape in model.shapes if shape}
    return set(model.ranks) == {3} and len(widths) == 1 and (widths.pop() or 6) >= 6


YOLOV8 = detector_of_columns(
    "[batch, 4 + classes, boxes], with mask prototypes beside it or not",
    lambda model: _fits(model, 0, 5),
    _locate_v8,
    _tell_v8,
    _LETTERBOX,
    iou=0.7,
    keypoints=[],
)
YOLOV5 = detector_of_columns(
    "[batch, boxes, 5 + classes] in pixels, with mask prototypes beside it or not",
    lambda model: _fits(model, 1, 6),
    _locate_v5,
    _tell_v5,
    _LETTERBOX,
    keypoints=[],
)
END_TO_END = detector_of_columns(
    "[batch, boxes, 6], as corners, score and class",
    _fits_end_to_end,
    _locate_end_to_end,
    _tell_end_to_end,
    _LETTERBOX,
    iou=1.0,
    keypoints=[],
)
DARKNET = detector_of_columns(
    "[batch, boxes, 5 + classes] in fractions of the image, for each detection layer",
    _fits_darknet,
    _locate_darknet,
    lambda model: {} if all(_DARKNET_LAYER.fullmatch(spec.name) for spec in model.outputs) else None,
    OPENCV,
    multi_label=True,
)
FASTESTDET = detector_of_columns(
    "[batch, 5 + classes, rows, columns]",
    lambda model: model.ranks == [4] and (model.shapes[0][1] or 6) >= 6,
    _locate_fastestdet,
    lambda model: {} if model.ending() == ("Sigmoid", "Conv", "Softmax") else None,
    OPENCV | {"bgr": True},
)
