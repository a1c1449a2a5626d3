"""What the caller passes to a run, checked against what the engine takes."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.engine.dtypes import QUANTIZED_PRECISIONS
from tensorkiln.engine.errors import InputError, MissingDependencyError, did_you_mean
from tensorkiln.engine.memory import require_host_memory
from tensorkiln.engine.schema import NOT_TENSORS, TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.tokenizer import Tokenizer, as_texts
from tensorkiln.vision.images import host_array, is_image
from tensorkiln.vision.preprocess import Preprocess

_REMEMBERED_SHAPES = 1024
_EXAMPLE_IMAGE_SIDE = 256
_EXAMPLE_LENGTH = 16
_MASKING = -1e4  # the mildest value that models mask scores with


class InputChecker:
    """`on_gpu` gives a value's form as a GPU array, or None when the value is on the host."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        preprocess: Preprocess,
        on_gpu: Callable[[Any, Any], Any] | None,
        tokenizer: bytes | None = None,
    ) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._dtypes = {spec.name: _numpy_type(spec) for spec in specs}
        self._preprocess = preprocess
        self._tokenizer = tokenizer and Tokenizer(tokenizer, specs)
        self._on_gpu = on_gpu
        self._check_shapes = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(check_shapes, specs))

    def feeds(self, given: Any, stream: Any = None) -> dict[str, Any]:
        """Arrays of the engine's types, by name. Those on the host are dense; those on a GPU stay there."""
        if type(given) is np.ndarray and len(self._specs) == 1 and not self._tokenizer:
            given = dict.fromkeys(self._specs, given)
        named = given if type(given) is dict and given.keys() == self._specs.keys() else self._named(given)
        feeds = {}
        shapes = []
        for name, dtype in self._dtypes.items():
            value = named[name]
            ready = type(value) is np.ndarray and value.dtype == dtype and value.flags.c_contiguous
            if not ready and dtype is not None:
                value = self._converted(self._specs[name], dtype, value, stream)
            feeds[name] = value
            shapes.append(None if dtype is None else value.shape)
        self._check_shapes(tuple(shapes))
        return feeds

    def _named(self, given: Any) -> Mapping[str, Any]:
        if self._tokenizer and (texts := as_texts(given)):
            return self._tokenizer.feeds(texts)
        names = list(self._specs)
        if hasattr(given, "keys"):
            for name in list(given.keys()):
                if name not in self._specs:
                    raise InputError(f"The engine has no input {name!r}.", did_you_mean(str(name), names))
            named = dict(given)
        elif given is None:
            named = {}
        elif len(names) == 1:
            named = {names[0]: given}
        elif isinstance(given, list | tuple) and len(given) == len(names):
            named = dict(zip(names, given, strict=True))
        else:
            raise InputError(
                f"The engine has {len(names)} inputs, so it cannot take this {type(given).__name__}.",
                hint=f"Pass a dict with the keys {names}.",
            )
        if missing := [name for name in names if name not in named]:
            raise InputError(f"Input {missing[0]!r} was not given.", f"Pass a dict with the keys {names}.")
        return named

    def _converted(self, spec: TensorSpec, dtype: np.dtype[Any], value: Any, stream: Any) -> Any:
        if self._on_gpu and (array := self._on_gpu(value, stream)) is not None:
            if array.dtype != dtype:
                raise InputError(
                    f"Input {spec.name!r} is {array.dtype} on the GPU, but the engine takes {dtype}.",
                    hint=f"Convert it to {dtype} there.",
                )
            return array
        images = value if isinstance(value, list | tuple) and value else [value]
        if dtype.kind != "O" and all(map(_is_image, images)):
            return self._stacked(spec, images)
        return _as_type(spec, dtype, host_array(value, f"Input {spec.name!r}"), typed=hasattr(value, "dtype"))

    def _stacked(self, spec: TensorSpec, images: Sequence[Any]) -> Array:
        arrays = [self._preprocess.apply(image, spec) for image in images]
        if len({array.shape for array in arrays}) > 1:
            raise InputError(
                f"The images for input {spec.name!r} differ in size, so they cannot share a batch.",
                hint="Run them one at a time, or build with a size in `resize`.",
            )
        return np.concatenate(arrays)


def _numpy_type(spec: TensorSpec) -> np.dtype[Any] | None:
    if spec.dtype in NOT_TENSORS:
        return None
    try:
        if spec.dtype not in np.sctypeDict:
            import ml_dtypes  # noqa: F401 - it teaches NumPy the names of bfloat16 and the like
        return np.dtype(spec.dtype)
    except (ImportError, TypeError) as error:
        raise MissingDependencyError(
            f"Input {spec.name!r} has the type {spec.dtype}, which NumPy does not know.",
            hint="Run: pip install --upgrade ml_dtypes",
        ) from error


def _is_image(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) or is_image(value)


def _kind(dtype: np.dtype[Any]) -> str:
    """The floats of ml_dtypes, such as bfloat16, have the kind that NumPy gives to raw bytes and records."""
    if dtype.kind == "V" and not issubclass(dtype.type, np.void):
        return "f"
    return "i" if dtype.kind == "u" else dtype.kind


def _as_type(spec: TensorSpec, dtype: np.dtype[Any], array: Array, typed: bool) -> Array:
    """Converts by value between floats, and between integers. Python's integers may stand for floats."""
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    have, want = _kind(array.dtype), _kind(dtype)
    allowed = have == want or (have, want) == ("U", "O") or (not typed and (have, want) == ("i", "f"))
    if not allowed:
        pixels = array.dtype == np.uint8 and want == "f"
        raise InputError(
            f"Input {spec.name!r} has type {array.dtype}, but the engine takes {dtype}.",
            hint="These look like raw pixels: preprocess them, or pass the image itself."
            if pixels
            else f"Pass an array of {dtype}.",
        )
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, order="C")
    lost = np.isinf(converted) & ~np.isinf(array) if want == "f" else converted != array
    if lost.any():
        raise InputError(
            f"Input {spec.name!r} holds {array[lost].flat[0]}, which does not fit the engine's {dtype}.",
            hint="Check how the data was scaled.",
        )
    return converted


def check_shapes(specs: Sequence[TensorSpec], shapes: Sequence[tuple[int, ...] | None]) -> None:
    """Raises unless each shape fits its input, and dimensions of one name have one size."""
    sizes: dict[str, tuple[int, str]] = {}
    for spec, shape in zip(specs, shapes, strict=True):
        if spec.shape is None or shape is None:
            continue
        if not _fits(spec, shape):
            raise InputError(
                f"Input {spec.name!r} has shape {shape}, but the engine takes {describe_shape(spec)}.",
                hint=_shape_hint(spec, shape),
            )
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, str) and (first := sizes.setdefault(dim, (size, spec.name)))[0] != size:
                raise InputError(
                    f"Dimension {dim!r} is {first[0]} in input {first[1]!r}, but {size} in {spec.name!r}.",
                    hint="Dimensions of one name must have one size.",
                )


def _fits(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    declared = spec.shape or ()
    if len(shape) != len(declared):
        return False
    if spec.range:
        return all(
            low <= size <= high for low, size, high in zip(spec.range.min, shape, spec.range.max, strict=True)
        )
    return all(isinstance(dim, str) or dim == size for dim, size in zip(declared, shape, strict=True))


def _shape_hint(spec: TensorSpec, shape: tuple[int, ...]) -> str:
    for batch in ((), (1,)):
        whole = (*batch, *shape)
        remedies = ["Add a batch axis: array[None]."] * len(batch)
        if batch and _fits(spec, whole):
            return remedies[0]
        if len(whole) == 4 and _fits(spec, (whole[0], whole[3], whole[1], whole[2])):
            return " ".join([*remedies, "The data looks channels-last: use array.transpose(0, 3, 1, 2)."])
        if len(whole) == 4 and _fits(spec, (whole[0], whole[2], whole[3], whole[1])):
            return " ".join([*remedies, "The data looks channels-first: use array.transpose(0, 2, 3, 1)."])
    return "Pass that shape, or build the engine for another with `shapes` (--shape NAME=MIN:OPT:MAX)."


def describe_shape(spec: TensorSpec) -> str:
    """Such as "(batch, 3, 224, 224)", or "(1..8, 3, 224, 224)" for an input with a range."""
    if spec.shape is None:
        return "any shape"
    sizes: Sequence[object] = spec.shape
    if spec.range:
        bounds = zip(spec.range.min, spec.range.max, strict=True)
        sizes = [low if low == high else f"{low}..{high}" for low, high in bounds]
    return f"({', '.join(map(str, sizes))})"


def require_numbers(feeds: Mapping[str, Any], report: Mapping[str, Any]) -> None:
    """Refuses NaN, and in INT8 or FP8 an infinity, which quantizing would hide.

    An additive attention mask may hold -inf. It is told by its largest value, which is 0, or, if it also
    holds a bias, by a masking value in its calibrated range.
    """
    for name, array in _floats(feeds):
        if np.isnan(most := array.max()):
            raise _not_a_number(name, "NaN", np.isnan(array))
        if (
            report["precision"] in QUANTIZED_PRECISIONS
            and most != 0
            and (most == np.inf or array.min() == -np.inf)
        ):
            low, _ = ((report.get("calibration") or {}).get("inputs") or {}).get(name, (0, 0))
            if most == np.inf or low > _MASKING:
                raise _not_a_number(name, "an infinity", np.isinf(array))


def require_unspoiled(feeds: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """Refuses an infinite input that ruined an output. A mask's -inf may pass through to masked scores."""
    for key, output in _floats(outputs):
        if np.isfinite(output).all():
            continue
        for name, array in _floats(feeds):
            infinite = np.isposinf(array) if output.max() < np.inf else np.isinf(array)
            if infinite.any():
                raise _not_a_number(name, "an infinity", infinite, f", and output {key!r} is not finite")


def _floats(arrays: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, array in arrays.items():
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.size:
            yield name, array


def _not_a_number(name: str, what: str, where: Array, effect: str = "") -> InputError:
    place = tuple(map(int, np.unravel_index(where.argmax(), where.shape)))
    return InputError(
        f"Input {name!r} holds {what}, first at index {place}{effect}.",
        hint="Check the preprocessing: a division by zero is the usual cause.",
    )


def example_shapes(
    specs: Sequence[TensorSpec], chosen: Mapping[str, tuple[int, ...]] | None = None, *, least: bool = False
) -> dict[str, tuple[int, ...]]:
    """For each input: the shape in `chosen`, else the one that it was tuned for, else a small one.

    With `least`, a size that nothing states is 1.
    """
    known = {spec.name: spec.range.opt for spec in specs if spec.range} | dict(chosen or {})
    sizes = {
        dim: size
        for spec in specs
        for dim, size in zip(spec.shape or (), known.get(spec.name, ()), strict=False)
        if isinstance(dim, str)
    }

    def guess(axis: int, dim: int | str, rank: int) -> int:
        free = 1 if axis == 0 or least else _EXAMPLE_IMAGE_SIDE if rank == 4 else _EXAMPLE_LENGTH
        return dim if isinstance(dim, int) else sizes.setdefault(dim, free)

    return {
        spec.name: known.get(spec.name)
        or tuple(guess(axis, dim, len(spec.shape or ())) for axis, dim in enumerate(spec.shape or ()))
        for spec in specs
    }


def example_feeds(
    specs: Sequence[TensorSpec], chosen: Mapping[str, tuple[int, ...]] | None = None
) -> dict[str, Array]:
    """Seeded inputs: floats from 0 to 1, any bytes for uint8, and 0 or 1 for other integers."""
    random = np.random.default_rng(0)
    shapes = example_shapes(specs, chosen)
    require_host_memory(8 * sum(map(math.prod, shapes.values())), "An example of the inputs")
    feeds = {}
    for spec in specs:
        if (dtype := _numpy_type(spec)) is None or dtype.kind == "O":
            raise InputError(
                f"Input {spec.name!r} is not a tensor of numbers, so no example of it can be made up.",
                hint="Pass real inputs.",
            )
        if dtype.kind in "iub":
            values: Array = random.integers(
                256 if dtype == np.uint8 else 2, size=shapes[spec.name], dtype=np.uint8
            )
        else:
            values = random.random(shapes[spec.name], np.float32)
        feeds[spec.name] = np.asarray(values, dtype)
    return feeds
