"""Where a detector's outputs hold its boxes and scores. The host and the GPU both decode from this."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tensorkiln.engine.weights import Array
from tensorkiln.vision.boxes import corners
from tensorkiln.vision.heads.detection import Candidates, detector, sigmoid, softmax
from tensorkiln.vision.heads.layout import Layout, Settings, Signature
from tensorkiln.vision.resize import Size


@dataclass(frozen=True)
class Columns:
    """Each array is a view of an output, with a row for each box: nothing has been computed or copied.

    `scores` is [N, classes], or [N, 1] if there are `labels`. A softmax's last class means "no object".
    `extras` are keypoints, or the weights of `prototypes` in a mask.
    """

    boxes: Array
    scores: Array
    centred: bool = False  # whether boxes are centres and sizes, and not corners
    unit: Size = (1, 1)  # the input's pixels in one of the boxes' units
    activation: Literal["", "sigmoid", "softmax"] = ""
    objectness: Array | None = None
    labels: Array | None = None
    extras: Array | None = None
    prototypes: Array | None = None

    def __post_init__(self) -> None:
        if self.boxes.shape[1] != 4 or self.scores.shape[1] <= (self.activation == "softmax"):
            raise ValueError("its rows are too short for a box and a score")
        if len(self.boxes) != len(self.scores):
            raise ValueError("there are not as many boxes as rows of scores")

    def decode(self, settings: Settings) -> Candidates:
        boxes = corners(self.boxes[:, :2], self.boxes[:, 2:]) if self.centred else self.boxes
        if self.unit != (1, 1):
            boxes = boxes * np.array(self.unit * 2, np.float32)
        scores = self.scores
        if self.activation:
            scores = sigmoid(scores) if self.activation == "sigmoid" else softmax(scores)[:, :-1]
        if self.objectness is not None:
            scores = scores * self.objectness[:, None]
        found = Candidates(boxes, scores if self.labels is None else scores[:, 0], self.labels)
        if (extras := self.extras) is None:
            return found
        if (prototypes := self.prototypes) is None:
            return replace(found, keypoints=extras.reshape(len(extras), *settings["keypoints"]))
        return replace(found, mask=lambda row: np.tensordot(extras[row], prototypes, 1))


def detector_of_columns(
    outputs: str,
    fits: Callable[[Signature], bool],
    locate: Callable[[Mapping[str, Array], Size, Settings], Sequence[Columns]],
    *more: Any,
    **defaults: Any,
) -> Layout:
    """As `detector`, for a head that a GPU can decode too. Several parts have only boxes and scores."""

    def read(arrays: Mapping[str, Array], size: Size, settings: Settings) -> Candidates:
        parts = [part.decode(settings) for part in locate(arrays, size, settings)]
        if len(parts) == 1:
            return parts[0]
        return Candidates(
            *map(np.concatenate, zip(*((part.boxes, part.scores) for part in parts), strict=True))
        )

    return replace(detector(outputs, fits, read, *more, **defaults), locate=locate)
