"""The heads that pick the best few of many scores: detectors and classifiers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.engine.cuda_plan import aligned
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.vision.outputs import UnreadableError, View
from tensorkiln.runtime.cuda.vision.painting import Masks
from tensorkiln.runtime.cuda.vision.workspace import Workspace
from tensorkiln.vision.heads.columns import Columns
from tensorkiln.vision.heads.detection import in_source
from tensorkiln.vision.heads.layout import Settings
from tensorkiln.vision.resize import Placement

_CODINGS = ("corners", "centres", "offsets", "cells")  # as in select.cu
_ACTIVATIONS = ("", "sigmoid", "softmax", "geometric")
_RECORDS = "the results"
_FIELDS = 6  # of a record, ahead of its extras: a box, a score and a label


class Detector:
    """A threshold, the decoding of the boxes that pass it, and NMS."""

    def __init__(self, parts: Sequence[Columns], stand_ins: Mapping[str, Array], settings: Settings) -> None:
        first, self._settings = parts[0], settings
        self._classes = first.scores.shape[1] - (first.activation == "softmax")
        self._parts = [
            (
                part,
                [
                    View.of(each, stand_ins)
                    for each in (part.boxes, part.scores, part.objectness, part.labels)
                ],
            )
            for part in parts
        ]
        self._rows = sum(len(part.boxes) for part in parts)
        if not 0 < self._rows * self._classes < 2**31:
            raise UnreadableError(f"there are {self._rows} boxes of {self._classes} classes")
        self._capacity = self._rows * (self._classes if settings["multi_label"] else 1)
        self._has_labels = first.labels is not None
        self._extras = View.of(first.extras, stand_ins)
        self._extra_count = 0 if first.extras is None else first.extras.shape[1]
        self._masks = None if first.prototypes is None else Masks(first.prototypes, stand_ins)

    def run(
        self, workspace: Workspace, outputs: Mapping[str, DeviceArray], placements: Sequence[Placement]
    ) -> Iterator[dict[str, Any]]:
        images, settings, first_row = len(placements), self._settings, 0
        keys, boxes = aligned(images * self._capacity * 8), images * self._rows * 16
        start = workspace.buffer("the candidates", keys + boxes + images * self._rows * 4)
        labels = start + keys + boxes if self._has_labels else 0
        counts = workspace.zeros("the counts", images * 4)
        found = counts, start, start + keys, labels, self._capacity, self._rows, self._classes
        for part, views in self._parts:
            workspace.launch(
                "threshold",
                *found,
                *(field for view in views for field in view.within(outputs)),
                0 if part.priors is None else workspace.constant(f"the priors from {first_row}", part.priors),
                *(images, first_row, len(part.boxes)),
                *(_CODINGS.index(part.coding), _ACTIVATIONS.index(part.activation), settings["multi_label"]),
                *map(float, (*part.unit, *part.variances, settings["score"])),
                threads=images * len(part.boxes),
            )
            first_row += len(part.boxes)
        extras, limit = self._extras.within(outputs), min(settings["max_boxes"], self._capacity)
        nms = settings["agnostic"], float(settings["iou"])
        chosen = _select(workspace, found, images, limit, extras, self._extra_count, nms)
        for image, fields in enumerate(self._in_source([records for _, records in chosen], placements)):
            if self._masks:
                (address, records), placement = chosen[image], placements[image]
                weights = range(address + 4 * _FIELDS, address + records.nbytes, records.strides[0])
                fields["masks"] = self._masks.run(
                    workspace, outputs, image, placement, records[:, :4], weights
                )
            yield fields

    def _in_source(
        self, tables: Sequence[Array], placements: Sequence[Placement]
    ) -> Iterator[dict[str, Any]]:
        """Neighbours of one size are mapped back together, since NumPy's cost is in its calls."""
        settings = self._settings
        for placement, images in itertools.groupby(range(len(tables)), placements.__getitem__):
            own = [tables[image] for image in images]
            records, points = np.concatenate(own), None
            if settings.get("keypoints"):
                points = records[:, _FIELDS:].reshape(len(records), *settings["keypoints"])
            fields = in_source(
                records[:, :4], records[:, 4].copy(), records[:, 5], points, placement, settings
            )
            for start, end in itertools.pairwise(itertools.accumulate(map(len, own), initial=0)):
                yield {name: None if array is None else array[start:end] for name, array in fields.items()}


class Classifier:
    def __init__(self, scores: Array, stand_ins: Mapping[str, Array], settings: Settings) -> None:
        self._skipped, self._settings = int(settings["background"]), settings
        self._scores, self._classes = View.of(scores, stand_ins), len(scores) - self._skipped
        self._independent = bool(settings["multi_label"]) or len(scores) == 1

    def run(
        self, workspace: Workspace, outputs: Mapping[str, DeviceArray], placements: Sequence[Placement]
    ) -> Iterator[dict[str, Any]]:
        images, classes = len(placements), self._classes
        keys = workspace.buffer("the candidates", images * classes * 8)
        found = workspace.buffer("the counts", images * 4), keys, 0, 0, classes, 1, classes
        how = self._skipped, self._independent, float(self._settings["score"])
        workspace.launch("classify", *found, *self._scores.within(outputs), *how, blocks=images)
        limit = min(self._settings["top"], classes)
        for _, records in _select(workspace, found, images, limit, View().within(outputs), 0, (False, 1.0)):
            yield {"scores": records[:, 4].copy(), "labels": records[:, 5].astype(np.int64)}


def _select(
    workspace: Workspace,
    candidates: Sequence[int],
    images: int,
    limit: int,
    extras: Sequence[int],
    extra_count: int,
    nms: tuple[bool, float],
) -> list[tuple[int, Array]]:
    """For each image, its records' address on the GPU, and their copy in the workspace's pinned memory."""
    width = _FIELDS + extra_count
    each = (limit + 1) * width * 4
    address = workspace.buffer(_RECORDS, images * each)
    workspace.launch("select_best", *candidates, *extras, address, extra_count, limit, *nms, blocks=images)
    tables = workspace.download(_RECORDS, images * each).view(np.float32).reshape(images, limit + 1, width)
    return [
        (address + image * each + width * 4, tables[image, 1 : 1 + int(count)])
        for image, count in enumerate(tables[:, 0, 0].tolist())
    ]
