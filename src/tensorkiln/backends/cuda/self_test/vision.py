"""Checks the kernels of `predict` against the same steps in NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tensorkiln.engine.cuda_plan import CudaPlan
from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda import Buffer, CudaExecutor, Device, DeviceArray
from tensorkiln.runtime.cuda.vision import GpuSteps
from tensorkiln.vision.heads import Head
from tensorkiln.vision.preprocess import Preprocess
from tensorkiln.vision.resize import Placement

_INPUT = TensorSpec("x", "float32", ("n", 3, 48, 64))
_PLACEMENTS = Placement.letterbox((150, 70), (64, 48)), Placement.stretch((31, 57), (64, 48))
_ROUNDED = 1e-4  # of a box or a score
_PIXELS_OF_MASKS = 2  # that may differ, since the prototypes are summed in another order


def problems(plan: CudaPlan, gpu: Device) -> Iterator[tuple[str, str]]:
    """For each check of `plan.vision`, the kernels that it runs, and what is wrong, or nothing."""
    with (
        contextlib.closing(CudaExecutor(plan, {}, gpu)) as executor,
        contextlib.closing(GpuSteps(executor)) as steps,
    ):
        if not steps.load():
            yield "all", "the driver refused them"
            return
        for interpolation in ("opencv", "bilinear"):
            yield f"resample: {interpolation}", _resize_problem(steps, interpolation)
        for kernels, (head, outputs) in _heads().items():
            yield kernels, _head_problem(steps, Head.of(head), outputs)


def _uniform(*shape: int) -> Array:
    return np.random.default_rng(shape).random(shape, np.float32)


def _heads() -> dict[str, tuple[str, Sequence[Array]]]:
    rows = _uniform(2, 4 + 3 + 8, 300)
    rows[:, :4] *= 40
    return {
        "threshold, select_best, paint_mask": ("yolov8:max_boxes=20", [rows, _uniform(2, 8, 12, 16) - 0.5]),
        "classify": ("classifier", [8 * _uniform(2, 1000)]),
        "find_logits, paint_labels": ("segmenter", [_uniform(2, 1, 24, 32) - 0.5]),
        "paint_image": ("image", [_uniform(2, 3, 24, 32)]),
    }


def _resize_problem(steps: GpuSteps, interpolation: str) -> str:
    preprocess = Preprocess(resize="letterbox", interpolation=interpolation)
    frames = [(256 * _uniform(*size, 3)).astype(np.uint8) for size in ((108, 192), (31, 45))]
    expected, placements = zip(*(preprocess.prepare(frame, _INPUT) for frame in frames), strict=True)
    try:
        with steps.workspace() as workspace:
            placed = list(zip(frames, placements, strict=True))
            found = np.asarray(steps.prepare(workspace, preprocess, _INPUT, placed, len(frames)))
    except KilnError as error:
        return error.message
    return "" if np.array_equal(found, np.concatenate(expected)) else "its input differs from the host's"


def _head_problem(steps: GpuSteps, head: Head, arrays: Sequence[Array]) -> str:
    outputs = {f"y{number}": array for number, array in enumerate(arrays)}
    try:
        with steps.workspace() as workspace:
            there = {name: _on_device(workspace.device, array) for name, array in outputs.items()}
            found = steps.decode(workspace, head, there, _PLACEMENTS, len(_PLACEMENTS))
    except KilnError as error:
        return error.message
    for fields, expected in zip(found, head.decode(outputs, _PLACEMENTS, len(_PLACEMENTS)), strict=True):
        if name := _unlike(fields, vars(expected)):
            return f"the field {name} of its result differs from the host's"
    return ""


def _on_device(gpu: Device, array: Array) -> DeviceArray:
    buffer = Buffer.holding(gpu, array)
    return DeviceArray(gpu, buffer.address, array.shape, array.dtype, buffer)


def _unlike(found: Mapping[str, Array], expected: Mapping[str, object]) -> str:
    for name, wanted in expected.items():
        if isinstance(wanted, np.ndarray):
            if np.shape(found[name]) != wanted.shape:
                return name
            wrong = ~np.isclose(found[name], wanted, rtol=0, atol=_ROUNDED)
            if wrong.sum() > (_PIXELS_OF_MASKS if name == "masks" else 0):
                return name
    return ""
