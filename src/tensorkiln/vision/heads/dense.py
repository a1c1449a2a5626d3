"""Heads with no boxes: classifiers, segmenters, and models that give an image."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.heads.detection import sigmoid, softmax
from tensorkiln.vision.heads.layout import Layout, Settings, Shape, Signature
from tensorkiln.vision.resize import Placement, Size, sample
from tensorkiln.vision.results import Result

_IMAGENET_CLASSES = 1000
_MOST_COLOURS = 4


def _first(outputs: Mapping[str, Array]) -> Array:
    return next(iter(outputs.values()))


def _classify(outputs: Mapping[str, Array], placement: Placement, settings: Settings) -> Result:
    scores = _first(outputs).ravel()
    if settings["multi_label"] or len(scores) == 1:
        scores = scores if 0 <= scores.min() <= scores.max() <= 1 else sigmoid(scores)
    elif not (scores.min() >= 0 and abs(scores.sum() - 1) < 0.02):
        scores = softmax(scores)
    scores = scores[int(settings["background"]) :]
    best = np.argsort(-scores, kind="stable")[: settings["top"]]
    best = best[~(scores[best] < settings["score"])]
    return Result(scores=scores[best].astype(np.float32), labels=best.astype(np.int64))


def _long_axes(model: Signature) -> list[int | None]:
    return [size for size in model.shapes[0][1:] if size != 1]


def _fits_classifier(model: Signature) -> bool:
    return model.ranks[0] >= 2 and len(_long_axes(model)) <= 1 and "float" in model.outputs[0].dtype


def _tell_classifier(model: Signature) -> Settings | None:
    """An embedding has the same shape, so something else must speak for classes."""
    (count,) = _long_axes(model) or [1]
    if len(model.outputs) > 1:
        return None
    if count == _IMAGENET_CLASSES + 1 and len(model.names) != count:
        return {"background": True}  # TensorFlow's ImageNet models have an unused class first
    stated = model.stated("task") == "classify" or model.ending() == ("Softmax",)
    return {} if stated or count in (_IMAGENET_CLASSES, len(model.names)) else None


def _channels_last(shape: Shape) -> bool:
    """Whether a map of rank 4 has its classes or colours last. Its other two sizes tell."""
    first, height, last = shape[1:]
    if first is None or height is None or last is None:
        return first is None and last is not None
    return first == height != last or (height != last and last < min(first, height))


def _planes(array: Array) -> Array:
    """One image's map as [channels, height, width]."""
    if array.ndim < 4:
        return array.reshape(1, *array.shape[-2:])
    return np.asarray(array[0].transpose(2, 0, 1) if _channels_last(array.shape) else array[0])


def _map_shape(model: Signature) -> Shape:
    """The first output's channels, height and width."""
    shape = model.shapes[0]
    if len(shape) == 3:
        return (1, *shape[1:])
    return (shape[3], *shape[1:3]) if _channels_last(shape) else shape[1:]


def _locate_planes(outputs: Mapping[str, Array], size: Size, settings: Settings) -> Array:
    return _planes(_first(outputs))


def reading_of(planes: Array, size: Size) -> Literal["foreground", "interpolated", "nearest"]:
    """Scores of a lower resolution than the input's are interpolated first, as their makers do."""
    if len(planes) == 1:
        return "foreground" if planes.dtype.kind == "f" else "nearest"
    return "interpolated" if 2 * planes.shape[2] <= size[0] else "nearest"


def _segment(outputs: Mapping[str, Array], placement: Placement, settings: Settings) -> Result:
    planes = _planes(_first(outputs))
    count, height, width = planes.shape
    x, y = placement.grid((width, height))
    if (reading := reading_of(planes, placement.input)) == "foreground":
        threshold = 0.5 if 0 <= planes.min() <= planes.max() <= 1 else 0.0
        labels = sample(planes[0], x, y) > threshold
    elif reading == "interpolated":
        best, labels = sample(planes[0], x, y), np.zeros((len(y), len(x)), np.int16)
        for label, plane in enumerate(planes[1:], start=1):
            scores = sample(plane, x, y)
            labels[scores > best] = label
            np.maximum(best, scores, out=best)
    else:
        chosen = planes[0] if count == 1 else planes.argmax(axis=0)
        labels = chosen[y.astype(int).clip(0, height - 1)][:, x.astype(int).clip(0, width - 1)]
    labels = labels.astype(np.int16)
    labels[(y < 0) | (y > height)] = -1
    labels[:, (x < 0) | (x > width)] = -1
    return Result(label_map=labels)


def _fits_segmenter(model: Signature) -> bool:
    if model.ranks[0] not in (3, 4):
        return False
    _, height, width = _map_shape(model)
    if model.size is None or height is None or width is None:
        return True
    return height > 1 and abs(width - height * model.size[0] / model.size[1]) <= 2


def _tell_segmenter(model: Signature) -> Settings | None:
    """Features of a lower resolution, a depth map and an image could pass for a segmenter's scores."""
    channels, height, width = _map_shape(model)
    if (
        channels is not None
        and channels > 1
        and channels == len(model.names)
        and "task" not in model.metadata
    ):
        return {}
    chosen = channels == 1 and model.outputs[0].dtype in ("int32", "int64")
    scored = (channels or 0) > _MOST_COLOURS or model.ending() == ("Softmax",)
    return {} if (width, height) == model.size and (chosen or scored) else None


def _to_image(outputs: Mapping[str, Array], placement: Placement, settings: Settings) -> Result:
    planes = _planes(_first(outputs))
    if planes.dtype != np.uint8:
        black, white = settings["range"] or (0, 1)
        planes = np.rint(np.nan_to_num((planes - black) / (white - black)).clip(0, 1) * 255).astype(np.uint8)
    return Result(image=planes.transpose(1, 2, 0))


def _fits_image(model: Signature) -> bool:
    return model.ranks[0] == 4 and _map_shape(model)[0] in (1, 3, None) and _fits_segmenter(model)


def _tell_image(model: Signature) -> Settings | None:
    """Only super-resolution is certain: an output of the input's size could be a mask or a depth map."""
    channels, height, width = _map_shape(model)
    if model.size is None or model.layout is None or channels != model.layout.channels or not height:
        return None
    scale = height // model.size[1]
    return {} if scale > 1 and (width, height) == (model.size[0] * scale, model.size[1] * scale) else None


CLASSIFIER = Layout(
    "classification",
    "[batch, classes]",
    _fits_classifier,
    _classify,
    {"top": 5, "score": 0.0, "background": False, "multi_label": False},
    _tell_classifier,
    locate=lambda outputs, size, settings: _first(outputs).ravel(),
)
SEGMENTER = Layout(
    "segmentation",
    "scores of [batch, classes, height, width], or labels of [batch, height, width]",
    _fits_segmenter,
    _segment,
    {},
    _tell_segmenter,
    locate=_locate_planes,
)
IMAGE = Layout(
    "image-to-image",
    "an image of 1 or 3 channels",
    _fits_image,
    _to_image,
    {"range": [], "tile": True},
    _tell_image,
    locate=_locate_planes,
)
