"""What a network found in one image."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.engine.codec import plain
from tensorkiln.engine.errors import InputError
from tensorkiln.engine.weights import Array
from tensorkiln.vision import drawing
from tensorkiln.vision.images import read_image, to_image, to_pixels
from tensorkiln.vision.ownership import BorrowedPixels
from tensorkiln.vision.views import DeviceFrame

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_IN_LEGEND = 12


@dataclass(frozen=True, eq=False)
class Result:
    """Coordinates are in the source's pixels. A field that the task does not have is None.

    Attributes:
        boxes: [N, 4], as x1, y1, x2, y2, best first.
        scores: [N], for the boxes or for a classifier's best classes.
        labels: [N] class numbers.
        masks: [N, height, width] of bool, one for each box.
        keypoints: [N, points, 3] as x, y and a score, or [N, points, 2].
        label_map: [height, width] class numbers. It is -1 where a crop left the image out.
        image: [height, width, 3] of uint8, red first.
        size: The source's width and height.
        names: The classes' names by number, where they are known.
        source: The file or stream that the image came from.
        frame: Its number in a video, or among the frames that were passed, from 0.
        time: Its time in a video, in seconds.
        original: What `plot` draws on: the pixels, or the path from which to read them again. Pixels
            may be on the GPU, and `np.asarray` gives them.
    """

    boxes: Array | None = None
    scores: Array | None = None
    labels: Array | None = None
    masks: Array | None = None
    keypoints: Array | None = None
    label_map: Array | None = None
    image: Array | None = None
    size: tuple[int, int] = (0, 0)
    names: Mapping[int, str] = field(default_factory=dict, repr=False)
    source: str | None = None
    frame: int | None = None
    time: float | None = None
    original: Array | DeviceFrame | BorrowedPixels | str | None = field(default=None, repr=False)

    @property
    def class_names(self) -> list[str]:
        """The name of each of `labels`, or its number if it has none."""
        return [] if self.labels is None else list(map(self.name_of, self.labels.tolist()))

    def name_of(self, label: int) -> str:
        return self.names.get(label, str(label))

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not None, as JSON can hold them. Masks and label maps are run-length coded."""
        fields = {
            "source": self.source,
            "frame": self.frame,
            "time": _rounded(self.time, 4),
            "size": self.size,
            "boxes": _rounded(self.boxes, 2),
            "scores": _rounded(self.scores, 5),
            "labels": self.labels,
            "class_names": self.class_names if self.names and self.labels is not None else None,
            "keypoints": _rounded(self.keypoints, 3),
        }
        found: dict[str, Any] = plain({key: value for key, value in fields.items() if value is not None})
        if self.masks is not None:
            found["masks"] = list(map(coco_rle, self.masks))
        if self.label_map is not None:
            values, counts = _runs(self.label_map.ravel())
            found["label_map"] = {"size": list(self.label_map.shape), "values": values, "counts": counts}
            if self.names:
                found["names"] = {str(label): self.name_of(label) for label in sorted(set(values) - {-1})}
        if self.image is not None:
            to_image(self.image).save(file := io.BytesIO(), "PNG", compress_level=1)
            found["image"] = {
                "size": list(self.image.shape[:2]),
                "png": base64.b64encode(file.getvalue()).decode(),
            }
        return found

    def to_json(self) -> str:
        """`to_dict`, as one line."""
        return json.dumps(self.to_dict(), separators=(",", ":"))

    def plot(self) -> Image:
        """The source with the result drawn on it, or the network's own image."""
        if self.image is not None:
            return to_image(self.image)
        pixels = self._pixels()
        labels = [0] * len(self.scores) if self.labels is None and self.scores is not None else self.labels
        labels = [] if labels is None else list(map(int, labels))
        for mask, label in zip(() if self.masks is None else self.masks, labels, strict=False):
            drawing.tint(pixels, mask, label)
        shares = self.shares()
        for label in shares:
            drawing.tint(pixels, np.asarray(self.label_map == label), label)
        canvas, scores = drawing.Canvas(pixels), () if self.scores is None else self.scores
        texts = [f"{self.name_of(label)} {score:.2f}" for label, score in zip(labels, scores, strict=True)]
        if self.boxes is None:
            legend = {**dict(zip(labels, texts, strict=True)), **{key: self.name_of(key) for key in shares}}
            canvas.legend(list(legend.values())[:_MOST_IN_LEGEND], list(legend)[:_MOST_IN_LEGEND])
        else:
            for row in reversed(range(len(self.boxes))):  # the best is drawn last, on top
                canvas.box(self.boxes[row], texts[row], labels[row])
                if self.keypoints is not None:
                    canvas.points(self.keypoints[row], labels[row])
        return canvas.image

    def shares(self) -> dict[int, float]:
        """The part of the label map that each class covers, largest first."""
        if self.label_map is None:
            return {}
        counts = np.bincount(self.label_map[self.label_map >= 0]) / self.label_map.size
        return {
            int(label): float(counts[label]) for label in np.argsort(-counts, kind="stable") if counts[label]
        }

    def _pixels(self) -> Array:
        if self.original is None:
            raise InputError("The result has no image to draw on.", hint="Get results from `predict`.")
        image = (
            read_image(self.original)
            if isinstance(self.original, str)
            else to_image(np.asarray(self.original))
        )
        if image.size != self.size:
            raise InputError(f"{self.source} has changed since it was read.", hint="Run it again.")
        return to_pixels(image, 3, lambda doubt: None).copy()


def coco_rle(mask: Array) -> dict[str, Any]:
    """COCO's uncompressed form: the lengths of runs down the columns, starting with one of zeros."""
    values, counts = _runs(mask.ravel("F"))
    return {"size": list(mask.shape), "counts": [0, *counts] if values[0] else counts}


def _runs(flat: Array) -> tuple[list[int], list[int]]:
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts].tolist(), np.diff(starts, append=len(flat)).tolist()


def _rounded(values: Array | float | None, digits: int) -> Array | None:
    return None if values is None else np.asarray(values, np.float64).round(digits)
