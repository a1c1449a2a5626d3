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
    """Views of the outputs, with a row for each box: nothing has been computed or copied.

    `scores` is [N, classes], or [N, 1] if there are `labels`. `extras` are keypoints, or the weights of
    `prototypes` in a mask. `coding` says what the four numbers of a box are:

    - "corners", or "centres" and sizes;
    - "offsets" from `priors`, as in SSD, which `variances` scale;
    - "cells", as in FastestDet: a tanh's step from a prior's centre, and the logits of the sizes.

    A "softmax" ends in a class that means "no object". A score is multiplied by `objectness`, or joined with
    it in FastestDet's "geometric" mean.
    """

    boxes: Array
    scores: Array
    coding: Literal["corners", "centres", "offsets", "cells"] = "corners"
    unit: Size = (1, 1)  # the input's pixels in one of the boxes' units
    priors: Array | None = None  # float32 centres and sizes, which are no part of an output
    variances: tuple[float, float] = (1, 1)
    activation: Literal["", "sigmoid", "softmax", "geometric"] = ""
    objectness: Array | None = None
    labels: Array | None = None
    extras: Array | None = None
    prototypes: Array | None = None

    def __post_init__(self) -> None:
        if self.boxes.shape[1] != 4 or self.scores.shape[1] <= (self.activation == "softmax"):
            raise ValueError("its rows are too short for a box and a score")
        if len(self.boxes) != len(self.scores):
            raise ValueError("there are not as many boxes as rows of scores")

    def _corners(self) -> Array:
        first, second = self.boxes[:, :2], self.boxes[:, 2:]
        if self.priors is None:
            return corners(first, second) if self.coding == "centres" else self.boxes
        centres, sizes = self.priors[:, :2], self.priors[:, 2:]
        if self.coding == "cells":
            return corners(centres + np.tanh(first) * sizes, sigmoid(second))
        return corners(
            centres + first * self.variances[0] * sizes, sizes * np.exp(second * self.variances[1])
        )

    def _scores(self) -> Array:
        scores = activated(self.scores, self.activation)
        if self.objectness is None:
            return scores
        if self.activation == "geometric":
            return np.asarray(self.objectness[:, None].clip(0) ** 0.6 * scores.clip(0) ** 0.4)
        return np.asarray(scores * self.objectness[:, None])

    def decode(self, settings: Settings) -> Candidates:
        boxes, scores = self._corners(), self._scores()
        if self.unit != (1, 1):
            boxes = boxes * np.array(self.unit * 2, np.float32)
        found = Candidates(boxes, scores if self.labels is None else scores[:, 0], self.labels)
        if (extras := self.extras) is None:
            return found
        if (prototypes := self.prototypes) is None:
            return replace(found, keypoints=extras.reshape(len(extras), *settings["keypoints"]))
        return replace(found, mask=lambda row: np.tensordot(extras[row], prototypes, 1))


def activated(scores: Array, activation: str) -> Array:
    """The classes lie along the last axis."""
    if activation == "softmax":
        return softmax(scores)[..., :-1]
    return sigmoid(scores) if activation == "sigmoid" else scores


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
        boxes, scores = zip(*((part.boxes, part.scores) for part in parts), strict=True)
        return Candidates(np.concatenate(boxes), np.concatenate(scores))

    return replace(detector(outputs, fits, read, *more, **defaults), locate=locate)
