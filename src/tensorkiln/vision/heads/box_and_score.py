"""Detectors with one output of boxes and one of class scores: the DETRs, and SSDs ahead of their NMS."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from tensorkiln.engine.errors import OptionError
from tensorkiln.engine.weights import Array
from tensorkiln.vision.heads.columns import Columns, detector_of_columns
from tensorkiln.vision.heads.detection import OPENCV
from tensorkiln.vision.heads.layout import Settings, Signature, describe
from tensorkiln.vision.resize import Size

# transformers' names for models whose last class means "no object", and for those with a sigmoid for each.
_SOFTMAX_MODELS = ("detr", "yolos", "table-transformer")
_SIGMOID_MODELS = ("conditional_detr", "deformable_detr", "dab-detr", "rt_detr", "rt_detr_v2", "d_fine")
_DETR_IMAGES = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "resize": "shortest:800:1333"}
_FACE_STRIDES = (8, 16, 32, 64)
_FACE_SIDES = ((10, 16, 24), (32, 48), (64, 96), (128, 192, 256))
_DETR_ON_COCO = (100, 92)  # queries and classes


def _places(model: Signature) -> tuple[int, int] | None:
    """Which outputs are the boxes and the scores. Names decide where both have four columns."""
    tables = [index for index, rank in enumerate(model.ranks) if rank == 3][:2]
    boxes = [index for index in tables if model.shapes[index][2] in (4, None)]
    if len(boxes) == 2:
        boxes = [index for index in boxes if "box" in model.outputs[index].name.lower()]
    if len(tables) != 2 or len(boxes) != 1:
        return None
    counts = {model.shapes[index][1] for index in tables} - {None}
    return (boxes[0], sum(tables) - boxes[0]) if len(counts) <= 1 else None


def _fits(model: Signature) -> bool:
    return _places(model) is not None


def _pair(outputs: Mapping[str, Array]) -> tuple[Array, Array]:
    places, arrays = _places(Signature((), describe(outputs))), list(outputs.values())
    assert places is not None
    return arrays[places[0]][0], arrays[places[1]][0]


def _locate_detr(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    return [Columns(*_pair(outputs), coding="centres", unit=size, activation="softmax")]


def _locate_sigmoid_detr(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    return [Columns(*_pair(outputs), coding="centres", unit=size, activation="sigmoid")]


def _tell_detr(model: Signature) -> Settings | None:
    if "model_type" in model.metadata:
        return {} if model.metadata["model_type"] in _SOFTMAX_MODELS else None
    return {} if any(shape[1:] == _DETR_ON_COCO for shape in model.shapes) else None


def _locate_ssd(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    boxes, scores = _pair(outputs)
    return [Columns(boxes, scores[:, 1:], unit=size)]


@functools.lru_cache(8)
def _priors(size: Size, strides: tuple[int, ...], sides: tuple[tuple[float, ...], ...]) -> Array:
    """Squares as centres and sizes from 0 to 1, in the order level, row, column, side."""
    levels = []
    for stride, lengths in zip(strides, sides, strict=True):
        columns, rows = (np.arange(-(-extent // stride)) + 0.5 for extent in size)
        y, x, side = np.meshgrid(rows * stride, columns * stride, lengths, indexing="ij")
        levels.append(np.stack([x, y, side, side], axis=-1).reshape(-1, 4))
    return np.asarray(np.concatenate(levels) / (size * 2)).clip(0, 1).astype(np.float32)


def _locate_offsets(outputs: Mapping[str, Array], size: Size, settings: Settings) -> list[Columns]:
    offsets, scores = _pair(outputs)
    priors = _priors(size, tuple(settings["strides"]), tuple(map(tuple, settings["sizes"])))
    if len(priors) != len(offsets):
        raise OptionError(
            f"The head's strides and sizes give {len(priors)} prior boxes, and the model has {len(offsets)}.",
            hint="Give the model's own, as in ultraface:strides=[8,16],sizes=[[10,16],[32,48]].",
        )
    return [Columns(offsets, scores[:, 1:], "offsets", size, priors, tuple(settings["variances"]))]


def _tell_ultraface(model: Signature) -> Settings | None:
    """Its boxes are offsets as its convolutions give them, and there is one for each of its priors."""
    places = _places(model)
    if places is None or model.size is None or set(model.ending(places[0])) != {"Conv"}:
        return None
    count = len(_priors(model.size, _FACE_STRIDES, _FACE_SIDES))
    return (
        {} if model.shapes[places[1]][1:] == (count, 2) and model.ending(places[1]) == ("Softmax",) else None
    )


_PAIR = "boxes of [batch, boxes, 4] and scores of [batch, boxes, classes]"

DETR = detector_of_columns(
    _PAIR, _fits, _locate_detr, _tell_detr, _DETR_IMAGES, category_ids=True, score=0.5, iou=1.0, clip=False
)
RT_DETR = detector_of_columns(
    _PAIR,
    _fits,
    _locate_sigmoid_detr,
    lambda model: {} if model.metadata.get("model_type") in _SIGMOID_MODELS else None,
    score=0.5,
    iou=1.0,
    multi_label=True,
    clip=False,
)
SSD = detector_of_columns(_PAIR, _fits, _locate_ssd, score=0.5, multi_label=True)
ULTRAFACE = detector_of_columns(
    _PAIR,
    _fits,
    _locate_offsets,
    _tell_ultraface,
    OPENCV | {"scale": 1, "mean": 127, "std": 128},
    score=0.7,
    iou=0.3,
    strides=_FACE_STRIDES,
    sizes=_FACE_SIDES,
    variances=[0.1, 0.2],
)
