"""Calibration and the accuracy guard, as one step whose result outlives a build that fails after it.

The result waits in the cache folder, as an engine file named by the content of everything that went into it,
until a build has used it to the end.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorkiln import quantize
from tensorkiln.backends.portable import pack_graph
from tensorkiln.builder.loading import add_plan
from tensorkiln.builder.plans import cpu_engine
from tensorkiln.builder.report import with_report
from tensorkiln.engine.atomic import atomic_write
from tensorkiln.engine.dtypes import STORED_DTYPES
from tensorkiln.engine.errors import KilnError
from tensorkiln.engine.file import read_engine, write_engine
from tensorkiln.engine.folders import cache_folder
from tensorkiln.engine.progress import recording_warnings, warn
from tensorkiln.engine.release import RELEASE
from tensorkiln.engine.schema import EngineData
from tensorkiln.engine.weights import Array, TensorStore
from tensorkiln.graph import precision
from tensorkiln.options import BuildOptions
from tensorkiln.quantize.qdq.prequantized import own_precision
from tensorkiln.runtime.cuda import Device
from tensorkiln.runtime.engine import Engine
from tensorkiln.vision.images import list_images
from tensorkiln.vision.preprocess import Preprocess

_KEPT_SECONDS = 14 * 24 * 3600
_MOST_KEPT = 8
# Options that count by their content, that act on the model before this step, or that only act after it.
_NOT_IN_KEY = """calibration workers weights example_inputs device targets workspace strict tune tune_seconds
    check dump save_to progress""".split()  # noqa: SIM905
_SAMPLE = "sample:"  # ahead of an input's name among a checkpoint's tensors


@dataclass(frozen=True)
class Outcome:
    data: EngineData  # with no GPU plan yet
    sample: dict[str, Array] | None
    new_cache: tuple[Path, bytes] | None
    checkpoint: Path | None

    def write_cache(self) -> None:
        if self.new_cache:
            with atomic_write(self.new_cache[0]) as file:
                file.write(self.new_cache[1])

    def forget(self) -> None:
        if self.checkpoint:
            with contextlib.suppress(OSError):
                self.checkpoint.unlink()


def _score(options: BuildOptions, model: ir.Model) -> float:
    """The user's metric, of a CPU engine made from a portable graph."""
    assert options.metric is not None
    quantized = any(node.op_type == "DequantizeLinear" for node in model.graph)
    data = cpu_engine(
        model, own_precision(model) if quantized else "fp32", options.shapes, options.preprocess
    )
    with Engine(dataclasses.replace(data, tokenizer=options.tokenizer), "cpu", add_plan) as engine:
        engine.head = options.head
        try:
            return options.metric(engine)
        except Exception as error:
            error.add_note("It was raised in the metric.")
            raise


def settle(source: ir.Model, model: ir.Model, options: BuildOptions, gpu: Device | None) -> Outcome:
    checkpoint = None if options.metric else _checkpoint(model, options, gpu)
    if checkpoint and (resumed := _resume(checkpoint, options)):
        options.progress("Reusing the calibration of a build that did not finish", 0, None)
        return resumed
    metric = partial(_score, options) if options.metric else None
    with recording_warnings() as said:
        result = quantize.apply_precision(source, model, options, metric, gpu)
    options.progress("Planning for the CPU", 0, None)
    kept = options.preprocess or (Preprocess() if result.used_images else None)
    data = with_report(cpu_engine(result.model, result.precision, options.shapes, kept), **result.report)
    data = dataclasses.replace(data, tokenizer=options.tokenizer)
    outcome = Outcome(data, result.sample, result.new_cache, checkpoint)
    if checkpoint:
        _keep(outcome, checkpoint, said)
    return outcome


def _keep(outcome: Outcome, checkpoint: Path, warnings: list[str]) -> None:
    """A cache folder that is full or read-only costs the checkpoint, and not the build."""
    sample = {_SAMPLE + name: array for name, array in (outcome.sample or {}).items()}
    if any(array.dtype.name not in STORED_DTYPES for array in sample.values()):
        return
    notes = {"warnings": json.dumps(warnings)}
    if outcome.new_cache:
        notes["cache"] = outcome.new_cache[1].decode("latin-1")
    with contextlib.suppress(OSError, KilnError):
        checkpoint.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        others = sorted(
            ((path.stat().st_mtime, path) for path in checkpoint.parent.glob("*.kiln")), reverse=True
        )
        for index, (written, path) in enumerate(others, start=1):
            if index >= _MOST_KEPT or written < time.time() - _KEPT_SECONDS:
                path.unlink(missing_ok=True)
        tensors = {**outcome.data.tensors, **sample}
        write_engine(dataclasses.replace(outcome.data, tensors=tensors, metadata=notes), checkpoint)


def _resume(checkpoint: Path, options: BuildOptions) -> Outcome | None:
    try:
        data = read_engine(checkpoint)
    except KilnError:
        return None
    sample = {
        name.removeprefix(_SAMPLE): array for name, array in data.tensors.items() if name.startswith(_SAMPLE)
    }
    tensors = {name: array for name, array in data.tensors.items() if not name.startswith(_SAMPLE)}
    new_cache = None
    if "cache" in data.metadata and isinstance(options.cache, str | os.PathLike):
        new_cache = Path(options.cache), data.metadata["cache"].encode("latin-1")
    for message in json.loads(data.metadata["warnings"]):
        warn(message)
    data = dataclasses.replace(data, tensors=tensors, metadata={})
    return Outcome(data, sample or None, new_cache, checkpoint)


def _checkpoint(model: ir.Model, options: BuildOptions, gpu: Device | None) -> Path | None:
    """None when there is no calibration, or when its data cannot be read twice."""
    if options.calibration is None:
        return None
    settings = {name: value for name, value in vars(options).items() if name not in _NOT_IN_KEY}
    timed_on = gpu and options.tune and (gpu.name, options.targets)  # which may move layers for speed
    digest = hashlib.sha256(repr((RELEASE, settings, timed_on or None)).encode(errors="replace"))
    files = [*sorted(Path(quantize.__file__).parent.rglob("*.py")), Path(precision.__file__)]
    if isinstance(options.cache, str | os.PathLike) and os.path.isfile(options.cache):  # noqa: PTH113
        files.append(Path(options.cache))
    try:
        for part in (*map(_file_digest, files), *_content(options.calibration)):
            digest.update(part)
    except (KilnError, OSError, TypeError, ValueError):
        return None
    packed = pack_graph(model, TensorStore())
    digest.update(packed.model + repr(packed.weights).encode(errors="replace"))
    return cache_folder("calibration") / f"{digest.hexdigest()[:32]}.kiln"


def _content(data: object) -> Iterator[bytes]:
    """Digests of calibration data. Raises `TypeError` for a source that reading would use up."""
    if isinstance(data, str | os.PathLike):
        path = Path(data)
        if path.is_dir():
            files = sorted({*list_images(path), *path.rglob("*.np[yz]")})
        elif path.is_file():
            files = [path] if path.suffix.lower() in (".npy", ".npz") else list_images(path)
        else:
            raise TypeError("not a regular file")
        yield from (os.fsencode(file.name) + _file_digest(file) for file in files)
    elif isinstance(data, np.ndarray) and data.dtype.name in STORED_DTYPES:
        yield repr((data.dtype, data.shape)).encode()
        yield from (hashlib.sha256(row.tobytes()).digest() for row in np.atleast_2d(data))
    elif isinstance(data, dict | list | tuple):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield repr((type(data).__name__, key)).encode(errors="replace")
            yield from _content(item)
    else:
        raise TypeError("not plain data")


def _file_digest(path: Path) -> bytes:
    if not path.is_file():
        raise TypeError("not a regular file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
