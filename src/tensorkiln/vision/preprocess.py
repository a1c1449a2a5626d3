"""From image files to input tensors, in the same way for calibration and for a run."""

from __future__ import annotations

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln.engine.errors import InputError, OptionError, did_you_mean, require_bool
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.vision.images import CHANNEL_MODES, read_image, to_image, to_pixels
from tensorkiln.vision.resize import INTERPOLATIONS, Placement, resize

if TYPE_CHECKING:
    from PIL.Image import Image

_RESIZE = re.compile(
    r"(?P<mode>stretch|crop|letterbox|torchvision|transformers)?:?"
    r"(?:(?P<side>\d{1,5})(?::(?=\d)|$))?(?:(?P<h>\d{1,5})x(?P<w>\d{1,5}))?"
)
_SHORTEST = re.compile(r"shortest:(?P<short>[1-9]\d{0,4})(?::(?P<long>[1-9]\d{0,4}))?")
_MOST_WARNINGS = 3  # of doubtful images, since a folder tends to hold one kind


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes an input: it is resized, and then each value is (pixel × scale − mean) / std.

    `scale` is 1/255 by default, and 1 for an input of integers. `mean` and `std` hold one number or one for
    each channel, in the order that the model sees. `resize` is one of:

    - "stretch": to the input's size, whatever the proportions;
    - "crop": until it covers the input's size, and then the centre is cut out;
    - "letterbox": until it fits inside, centred on grey;
    - a number such as "256": the short side to that, and then the centre is cut out;
    - "torchvision:256" or "transformers:256": the same, rounded to whole pixels as that library does it;
    - "stretch:256": to the input's proportions with that short side, and then the centre is cut out;
    - "shortest:800:1333": in proportion, the short side to 800, unless the long one would then pass 1333.

    For an input of dynamic size, add the size: "480x640", "letterbox:640x640" or "256:224x224". Without one,
    such an input takes the image as it is, brought within the input's range.

    `interpolation` is "bilinear" or "bicubic", which are Pillow's and smooth an image as they shrink it, or
    "opencv", which is OpenCV's bilinear and does not.
    """

    scale: float | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    bgr: bool = False
    resize: str = "stretch"
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", _numbers("mean", self.mean))
        object.__setattr__(self, "std", _numbers("std", self.std))
        object.__setattr__(self, "bgr", require_bool("bgr", self.bgr))
        object.__setattr__(self, "resize", _resize_text(self.resize))
        if self.interpolation not in INTERPOLATIONS:
            raise OptionError(
                f"There is no interpolation {self.interpolation!r}.",
                did_you_mean(str(self.interpolation), INTERPOLATIONS),
            )
        if self.scale is not None:
            scale = _numbers("scale", self.scale)
            if len(scale) != 1 or scale[0] == 0:
                raise OptionError(
                    f"scale is {self.scale!r}.", hint="Give one number that is not 0, such as 1/255."
                )
            object.__setattr__(self, "scale", scale[0])
        if 0 in self.std:
            raise OptionError(
                f"std is {self.std}, and pixels are divided by it.", hint="Use 1 for no change."
            )

    @classmethod
    def of(cls, value: Preprocess | Mapping[str, Any] | None) -> Preprocess:
        """Accepts an instance, a mapping with the same keys, or None for the defaults."""
        if isinstance(value, Preprocess):
            return value
        known = [field.name for field in dataclasses.fields(cls)]
        if value is not None and not isinstance(value, Mapping):
            raise OptionError(
                f"preprocess is a {type(value).__name__}.",
                hint=f"Pass a tensorkiln.Preprocess, or a dict with any of {', '.join(known)}.",
            )
        for key in value or {}:
            if key not in known:
                raise OptionError(f"preprocess has no setting {key!r}.", did_you_mean(str(key), known))
        return cls(**{key: item for key, item in (value or {}).items() if item is not None})

    def to_dict(self) -> dict[str, Any]:
        """The default interpolation is left out, so that releases without that setting can read the rest."""
        settings = {**dataclasses.asdict(self), "mean": list(self.mean), "std": list(self.std)}
        if self.interpolation == Preprocess.interpolation:
            del settings["interpolation"]
        return settings

    def apply(self, picture: str | os.PathLike[str] | Image, spec: TensorSpec) -> Array:
        """One image as a tensor of the input's rank and type, with a batch of 1."""
        return self.prepare(self.pixels(picture, ImageLayout.of(spec).channels), spec)[0]

    def pixels(self, picture: str | os.PathLike[str] | Image, channels: int) -> Array:
        """An image as uint8 of [height, width, channels], red first."""
        name = picture if isinstance(picture, str | os.PathLike) else "The image"
        image = read_image(picture) if isinstance(picture, str | os.PathLike) else picture
        return to_pixels(image, channels, lambda doubt: self._warn(f"{name} {doubt}"))

    def prepare(self, pixels: Array, spec: TensorSpec) -> tuple[Array, Placement]:
        """The tensor for an image's pixels, and where in it the image lies."""
        pixels = self.with_channels(pixels, ImageLayout.of(spec).channels)
        placement = self.place(pixels.shape[1], pixels.shape[0], spec)
        return self.normalize(resize(pixels, placement, self.interpolation), spec), placement

    def with_channels(self, pixels: Array, channels: int) -> Array:
        return pixels if pixels.shape[2] == channels else self.pixels(to_image(pixels), channels)

    def normalize(self, pixels: Array, spec: TensorSpec) -> Array:
        """The tensor for pixels that already have the input's size and channels."""
        layout = ImageLayout.of(spec)
        for name, given in (("mean", self.mean), ("std", self.std)):
            if len(given) not in (1, layout.channels):
                raise OptionError(
                    f"{name} has {len(given)} values, but {spec.name!r} has {layout.channels} channels.",
                    hint="Give one value, or one for each channel.",
                )
        planes = pixels.transpose(2, 0, 1)
        if self.bgr and layout.channels >= 3:
            planes = planes[[2, 1, 0, 3][: layout.channels]]
        values = planes.astype(np.float32, order="C")
        values *= np.float32(self.scale_for(spec.dtype))
        if any(self.mean):
            values -= np.array(self.mean, np.float32)[:, None, None]
        if self.std != (1,):
            values /= np.array(self.std, np.float32)[:, None, None]
        if spec.dtype.startswith(("int", "uint")):
            values = np.clip(np.rint(values), np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
        if not layout.channels_first:
            values = values.transpose(1, 2, 0)
        return np.ascontiguousarray(values[None] if layout.batched else values, spec.dtype)

    def place(self, width: int, height: int, spec: TensorSpec) -> Placement:
        """Where an image of this size goes in the input."""
        layout, source = ImageLayout.of(spec), (width, height)
        if sides := _SHORTEST.fullmatch(self.resize):
            ratio = min(int(sides["short"]) / min(source), float(sides["long"] or "inf") / max(source))
            short, long = max(round(min(source) * ratio), 1), int(max(source) * ratio + 1e-6)
            wanted = (short, long) if width < height else (long, short)
            return Placement.stretch(source, layout.nearest_size(spec, wanted))
        form = _RESIZE.fullmatch(self.resize)
        assert form is not None
        side = int(form["side"] or 0)
        wanted = (int(form["w"]), int(form["h"])) if form["h"] else (side, side) if side else source
        size = layout.nearest_size(spec, wanted)
        if form["h"] and size != wanted:
            raise OptionError(
                f"resize asks for {wanted[1]}x{wanted[0]}, but input {spec.name!r} takes "
                f"{size[1]}x{size[0]}.",
                hint="Leave the size out, or change the input's shape.",
            )
        if form["mode"] in ("torchvision", "transformers") or (side and form["mode"] == "stretch"):
            return Placement.resize_then_crop(source, size, side, form["mode"])
        if side or form["mode"] == "crop":
            return Placement.crop(source, size, side)
        return (Placement.letterbox if form["mode"] == "letterbox" else Placement.stretch)(source, size)

    def with_size(self, height: int, width: int) -> Preprocess:
        """The same settings with this size, unless `resize` states one."""
        return (
            self
            if self.has_size
            else dataclasses.replace(self, resize=f"{self.resize.rstrip(':')}:{height}x{width}")
        )

    @property
    def has_size(self) -> bool:
        return any(map(str.isdigit, self.resize))

    def warn_of_mixed_units(self, dtype: str) -> None:
        """Means and deviations are published for pixels of 0..1 or of 0..255, and fit only that scale."""
        scale = self.scale_for(dtype)
        white, mean, std = 255 * abs(scale), max(map(abs, self.mean)), max(map(abs, self.std))
        if abs(scale) > 100:
            problem = "pixels are multiplied by it. To divide, give a fraction: --scale 1/255"
        elif mean > 2 * white or std > max(8 * white, 1):
            given = f"a mean of {mean:g}" if mean > 2 * white else f"a std of {std:g}"
            problem = f"{given} is for pixels of 0 to 255, so every image will look alike. Try --scale 1"
        elif white > 32 and (0 < mean < 1 or std < 1):
            given = f"a mean of {mean:g}" if 0 < mean < 1 else f"a std of {std:g}"
            problem = f"{given} is for pixels of 0 to 1. Try --scale 1/255"
        else:
            return
        warnings.warn(
            f"With scale {scale:.4g}, pixels run from 0 to {white:.4g}, but {problem} (`scale` in "
            "`preprocess`). An input is (pixel × scale − mean) / std.",
            KilnWarning,
            stacklevel=2,
        )

    def scale_for(self, dtype: str) -> float:
        return self.scale or (1 if dtype.startswith(("int", "uint")) else 1 / 255)

    def value_range(self, dtype: str) -> list[float] | None:
        """What black and white become, if that is the same in every channel."""
        if len(set(self.mean)) > 1 or len(set(self.std)) > 1:
            return None
        return [(pixel * self.scale_for(dtype) - self.mean[0]) / self.std[0] for pixel in (0, 255)]

    def _warn(self, message: str) -> None:
        """Once for an image, though calibration reads it many times."""
        said = vars(self).setdefault("_said", set())
        if message not in said and len(said) < _MOST_WARNINGS:
            said.add(message)
            last = " Further such images are not named." * (len(said) == _MOST_WARNINGS)
            warnings.warn(message + last, KilnWarning, stacklevel=2)


@dataclass(frozen=True)
class ImageLayout:
    """The order of an image input's axes."""

    batched: bool
    channels_first: bool
    channels: int

    @property
    def height_axis(self) -> int:
        return self.batched + self.channels_first

    def nearest_size(self, spec: TensorSpec, wanted: tuple[int, int]) -> tuple[int, int]:
        """The width and height that the input takes, as near as it allows to those wanted."""
        return _extent(spec, self.height_axis + 1, wanted[0]), _extent(spec, self.height_axis, wanted[1])

    @classmethod
    def of(cls, spec: TensorSpec) -> ImageLayout:
        shape = spec.range.opt if spec.range else spec.shape or ()
        if len(shape) in (3, 4):
            for first, channels in ((True, shape[-3]), (False, shape[-1])):
                if isinstance(channels, int) and channels in CHANNEL_MODES:
                    return cls(len(shape) == 4, first, channels)
        raise InputError(
            f"Input {spec.name!r} has shape {spec.shape}, which is not that of an image.",
            hint="Images need NCHW or NHWC with 1, 3 or 4 channels. Pass arrays instead, or fix the shape.",
        )


def _extent(spec: TensorSpec, axis: int, wanted: int) -> int:
    if spec.range:
        return min(max(wanted, spec.range.min[axis]), spec.range.max[axis])
    size = (spec.shape or ())[axis]
    return size if isinstance(size, int) else wanted


def _numbers(name: str, value: object) -> tuple[float, ...]:
    """Reads a number, a sequence of them, or text such as "0.5, 0.4, 0.3" and "1/255"."""
    try:
        if isinstance(value, str):
            parts = [
                part.partition("/")
                for part in re.split(r"[,;\s]+", re.sub(r"\s*/\s*", "/", value).strip("()[] "))
            ]
            numbers = [float(top) / float(bottom if slash else 1) for top, slash, bottom in parts]
        elif np.asarray(value).dtype.kind in "bcV":
            numbers = []
        else:
            numbers = np.asarray(value, np.float64).reshape(-1).tolist()
    except (TypeError, ValueError, ZeroDivisionError, OverflowError):
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise OptionError(
            f"{name} is {value!r}.", hint="Give finite numbers, such as 0.485,0.456,0.406 or 1/255."
        )
    return tuple(numbers)


def _resize_text(value: object) -> str:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    text = re.sub(r"[×,]", "x", text.lower().replace(" ", ""))
    if _SHORTEST.fullmatch(text):
        return text
    form = _RESIZE.fullmatch(text)
    sizes = [int(size) for size in form.group("h", "w", "side") if size] if form else []
    if not text or not form or 0 in sizes or (form["side"] and form["mode"] == "letterbox"):
        raise OptionError(
            f"resize is {value!r}.",
            hint="Use stretch, crop, letterbox, a short side as 256 or torchvision:256, a size as "
            "letterbox:640x640, or shortest:800:1333.",
        )
    return text
