"""An engine, loaded on a device."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorkiln.engine.atomic import require_writable
from tensorkiln.engine.dtypes import QUANTIZED_PRECISIONS
from tensorkiln.engine.errors import (
    DeviceError,
    InputError,
    KilnError,
    OptionError,
    OutOfMemoryError,
    did_you_mean,
    require_bool,
)
from tensorkiln.engine.file import engine_parts, read_engine, write_engine
from tensorkiln.engine.memory import out_of_memory_as_error
from tensorkiln.engine.progress import KilnWarning
from tensorkiln.engine.schema import EngineData, TensorSpec
from tensorkiln.runtime import cuda, range_check, timing
from tensorkiln.runtime.cpu import CpuProgram
from tensorkiln.runtime.cuda.vision import GpuSteps
from tensorkiln.runtime.devices import DeviceChoice, plan_for
from tensorkiln.runtime.inputs import InputChecker, example_feeds, require_numbers
from tensorkiln.runtime.overlap import overlapped
from tensorkiln.runtime.predictor import Predictor, settle_head
from tensorkiln.vision.heads import Head, Signature
from tensorkiln.vision.preprocess import Preprocess

if TYPE_CHECKING:
    from typing import Self

    from tensorkiln.engine.weights import Array
    from tensorkiln.vision.results import Result

_CALLS_IN_FLIGHT = 3  # on a GPU, one uploads, one computes and one downloads

AddPlan: TypeAlias = Callable[[EngineData, cuda.Device | None], EngineData]
"""Gives the engine back with a plan for this GPU, or for the simulator. A `KilnError` says why it cannot."""


class Engine:
    """Made by `tensorkiln.build` and `tensorkiln.load`. Any number of threads may run it at once.

    `metadata` is the user's own: a dict of strings that is saved with the engine. A pickled copy opens on
    `copy_device`, which is by default the `device` that was asked for.
    """

    def __init__(
        self,
        data: EngineData,
        device: object,
        add_plan: AddPlan,
        threads: int | None = None,
        *,
        copy_device: object = None,
    ) -> None:
        if threads is not None and (type(threads) is not int or not 0 < threads <= 1024):
            raise OptionError(f"threads is {threads!r}.", hint="Give a number from 1 to 1024.")
        self._data = data
        self._opened_with = (str(copy_device or device), add_plan, threads)
        self._threads = threads
        self.metadata: dict[str, str] = dict(data.metadata)
        self._preprocess = None if data.preprocess is None else Preprocess.of(data.preprocess)
        self._head = None if data.head is None else Head.of(data.head)
        gpu = self._open_gpu(choice := DeviceChoice.parse(device), add_plan)
        self._simulated = choice.kind == "simulator"
        if self._simulated:
            data = add_plan(data, None)
        self._device = f"cuda:{gpu.device.index}" if gpu else "cpu"
        self._executor: cuda.CudaExecutor | CpuProgram | None = gpu or CpuProgram(
            data.cpu, data.tensors, threads
        )
        on_gpu = cuda.as_device_array if gpu else None
        self._checker = InputChecker(data.inputs, self.run_preprocess, on_gpu, data.tokenizer)
        check = self._range_check = range_check.RangeCheck(data.report)
        self._gpu_steps = GpuSteps(gpu, lambda: check.pending) if gpu else None

    def _open_gpu(self, choice: DeviceChoice, add_plan: AddPlan) -> cuda.CudaExecutor | None:
        if not choice.wants_gpu():
            return None
        try:
            device = cuda.find_device(choice.index)
            if plan_for(device.target, self._data.cuda, device.cuda_version) is None:
                self._data = add_plan(self._data, device)
            plan = plan_for(device.target, self._data.cuda, device.cuda_version)
            assert plan is not None
            return cuda.CudaExecutor(plan, self._data.tensors, device)
        except KilnError as error:
            if choice.kind != "auto":
                raise
            warnings.warn(f"The engine runs on the CPU. {error}", KilnWarning, stacklevel=4)
            return None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """Each has a `name`, a `dtype`, a `shape` with names for dynamic sizes, and a `range` or None."""
        return self._data.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._data.outputs

    @property
    def precision(self) -> str:
        return self._data.precision

    @property
    def device(self) -> str:
        """Where it runs: "cuda:N", or "cpu", which the simulator runs on too."""
        return self._device

    @property
    def simulated(self) -> bool:
        """Whether it runs the GPU's arithmetic on the CPU."""
        return self._simulated

    @property
    def preprocess(self) -> Preprocess | None:
        """How the build was told to prepare images."""
        return self._preprocess

    @property
    def run_preprocess(self) -> Preprocess:
        """How `run` prepares images. It letterboxes only if the build was told to, or was given a head."""
        chosen = self._preprocess or Preprocess()
        return (
            dataclasses.replace(chosen, resize="stretch")
            if self._data.report.get("run_stretches")
            else chosen
        )

    @property
    def head(self) -> Head | None:
        """How outputs become results. It takes whatever `build` does, and is saved with the engine."""
        return self._head

    @head.setter
    def head(self, given: object) -> None:
        head = self._head = None if given is None else Head.of(given).over(self._head)
        self._data = dataclasses.replace(self._data, head=head.to_dict() if head else None)
        self.update_report(
            head=head
            and {"name": head.name, "task": head.task, **head.settings, "classes": len(head.names) or None}
        )

    @property
    def report(self) -> dict[str, Any]:
        """What `tensorkiln inspect --json` prints."""
        return deepcopy(self._data.report)

    def update_report(self, **sections: Any) -> None:
        """Sets sections of the report, such as the build's check, which needs a loaded engine."""
        self._data = dataclasses.replace(self._data, report={**self._data.report, **sections})

    @property
    def data(self) -> EngineData:
        """The portable graph, the weights and the plans, for tools. It is not a copy, so do not change it."""
        return self._data

    @property
    def executor(self) -> cuda.CudaExecutor | CpuProgram:
        """What runs the plan on this engine's device, for tools. It takes what `prepare` returns."""
        if (executor := self._executor) is None:
            raise DeviceError("The engine is closed.", hint="Load it again.")
        return executor

    def prepare(self, inputs: Any = None) -> dict[str, Any]:
        """Checks and converts inputs as `run` does, and returns the arrays that it would run, by name."""
        return self._checker.feeds(inputs)

    def run(
        self, inputs: Any = None, *, stream: Any = None, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Runs the model, and returns its outputs by name, in the model's order.

        `inputs` maps names to values; with one input, the bare value will do. A value is an array, a tensor
        on the host or the GPU, an image (its path, or a PIL image), or a list of images. GPU tensors give
        `DeviceArray`s without waiting, on `stream`, which is by default that of the first one. `out` maps
        output names to arrays that receive them. An engine with a tokenizer also takes a text, or a list of
        texts or of pairs.

        The first few calls of a calibrated engine check the inputs' range, and wait for GPU tensors to do so.
        """
        executor = self.executor
        try:
            feeds = self._checker.feeds(inputs, stream)
            if out is not None and not isinstance(out, Mapping):
                raise InputError(
                    f"out is a {type(out).__name__}.", "Pass a dict from output names to arrays."
                )
            if isinstance(executor, CpuProgram) and self._data.precision in QUANTIZED_PRECISIONS:
                require_numbers(feeds, self._data.report)
            if self._range_check.pending:
                self._range_check.look(feeds, stream, self._device)
            if not isinstance(executor, CpuProgram):
                return executor.run(feeds, stream=stream, out=out)
            return _copied_out(executor.run(feeds), out or {})
        except MemoryError as error:
            raise OutOfMemoryError(f"The host ran out of memory. {error}", "Use a smaller batch.") from error

    __call__ = run

    def stream(self, batches: Iterable[Any], *, copy: bool = True) -> Generator[dict[str, Any], None, None]:
        """Yields what `run` would return for each batch, in order, while the next few are under way.

        Batches are read ahead, so those of an iterator are copied in case it reuses their memory. Pass
        `copy=False` if it never does.
        """
        if isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
            raise InputError(
                f"batches is a {type(batches).__name__}.", "Pass an iterable of what `run` takes."
            )
        copy = copy and not isinstance(batches, Sequence | np.ndarray)

        def job(batch: Any) -> Callable[[], dict[str, Any]]:
            feeds = self.prepare(batch)
            if any(isinstance(value, cuda.DeviceArray) for value in feeds.values()):
                return self.run(feeds).copy  # it does not wait, and is queued on this thread's stream
            if copy:
                executor = self.executor
                snapshot = executor.snapshot if isinstance(executor, cuda.CudaExecutor) else deepcopy
                feeds = {name: snapshot(value) for name, value in feeds.items()}
            return functools.partial(self.run, feeds)

        return overlapped(map(job, batches), 1 if self._device == "cpu" else _CALLS_IN_FLIGHT)

    def predict(
        self,
        source: Any,
        *,
        score: float | None = None,
        iou: float | None = None,
        batch: int | None = None,
        head: object = None,
        labels: object = None,
        bgr: bool = False,
        copy: bool = True,
        on_error: Callable[[InputError], object] | None = None,
    ) -> Generator[Result, None, None]:
        """Yields a result for each image or frame, in order.

        Args:
            source: An image, a folder, a list file, a video or the address of a stream; uint8 pixels, a PIL
                image or an encoded one; or any iterable of those.
            score: The least score of a box or a class. By default, the head's.
            iou: The overlap beyond which NMS drops the weaker box. By default, the head's.
            batch: The frames in a run. By default, the batch that the engine was tuned for.
            head: In place of the engine's, in any form that `build` takes.
            labels: The classes' names, in place of the engine's.
            bgr: Arrays have blue first, as OpenCV's do.
            copy: Guards against an iterator that writes a frame over an earlier one. False saves that time.
            on_error: Called with the error of each file that cannot be read. By default, one of many is
                skipped with a warning, and one by itself raises.
        """
        chosen = self.choose_head(head).with_settings(score=score, iou=iou).with_names(labels)
        predictor = Predictor(self.run, self.inputs, self._preprocess, chosen, batch, self._gpu_steps)
        bgr, copy = require_bool("bgr", bgr), require_bool("copy", copy)
        return predictor.stream(source, bgr, copy, on_error, self._device != "cpu")

    def choose_head(self, given: object = None) -> Head:
        """The head that `predict` uses. If there is none, the error lists those that fit."""
        return settle_head(Signature(self.inputs, self.outputs), self._head, given)

    def warm_up(self, *shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Runs once at each set of shapes, so that later calls of those shapes have nothing to prepare.

        By default these are the largest, the smallest and the usual shapes of the inputs' ranges.
        """
        ranges = {spec.name: spec.range for spec in self.inputs if spec.range}
        ends = ("max", "min", "opt") if ranges else ("opt",)
        for chosen in shapes or [{name: getattr(span, end) for name, span in ranges.items()} for end in ends]:
            with range_check.paused():
                self.run(example_feeds(self.inputs, chosen))

    def benchmark(self, inputs: Any = None, *, runs: int | None = None, warmup: int = 3) -> dict[str, Any]:
        """Times `runs` runs, or about two seconds' worth, on `inputs` or on random ones of the usual shapes.

        Returns `runs`, `host_to_host_ms` and `on_device_ms`. Each time has `min`, `median` and `p99`.
        The time on the device leaves out the copies, and is None on the CPU. Preprocessing is in neither.
        """
        timing.check_counts(1 if runs is None else runs, warmup)
        executor, feeds = self.executor, self._feeds_to_time(inputs)
        on_host = {
            name: value.numpy() if isinstance(value, cuda.DeviceArray) else value
            for name, value in feeds.items()
        }
        with range_check.paused():
            times = timing.wall_times(lambda: self.run(on_host), runs, warmup)
        result = {"runs": len(times), "host_to_host_ms": timing.summary(times), "on_device_ms": None}
        if isinstance(executor, cuda.CudaExecutor):
            result["on_device_ms"] = timing.summary(executor.samples(feeds, repeats=len(times)))
        return result

    def profile(self, inputs: Any = None) -> list[cuda.TaskTime]:
        """Times each kernel by itself, on `inputs` or on random ones. Each row names its layers."""
        executor, feeds = self.executor, self._feeds_to_time(inputs)
        with out_of_memory_as_error("Profiling"):
            if isinstance(executor, cuda.CudaExecutor):
                return executor.profile(feeds)
            return timing.profile_on_cpu(self._data, feeds, self._threads)

    def _feeds_to_time(self, inputs: Any) -> dict[str, Any]:
        return self.prepare(example_feeds(self.inputs) if inputs is None else inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the engine whole or not at all."""
        require_writable(path)
        write_engine(self._with_metadata(), path)

    def to_bytes(self) -> bytes:
        """The content of the engine's file, which `tensorkiln.load` also takes."""
        return b"".join(engine_parts(self._with_metadata()))

    def _with_metadata(self) -> EngineData:
        for key, value in self.metadata.items():
            if not all(isinstance(text, str) for text in (key, value)):
                raise OptionError(f"metadata[{key!r}] is {value!r}.", hint="Keys and values must be strings.")
        return dataclasses.replace(self._data, metadata=dict(self.metadata))

    def close(self) -> None:
        """Frees the device's memory now. Calls under way end first, and later ones are refused."""
        executor, self._executor = self._executor, None
        if isinstance(executor, cuda.CudaExecutor):
            executor.close()
        if self._gpu_steps:
            self._gpu_steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process chooses its device as this one did."""
        return _reopen, (self.to_bytes(), *self._opened_with)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(spec.name for spec in specs) for specs in (self.inputs, self.outputs))
        return f"<Engine {self.precision} on {self.device}: {inputs} -> {outputs}>"


def _reopen(content: bytes, device: str, add_plan: AddPlan, threads: int | None) -> Engine:
    return Engine(read_engine(content), device, add_plan, threads)


def _copied_out(outputs: dict[str, Array], out: Mapping[str, Any]) -> dict[str, Array]:
    for name, target in out.items():
        if name not in outputs:
            raise InputError(f"The engine has no output {name!r}.", hint=did_you_mean(name, outputs))
        result = outputs[name]
        fits = isinstance(target, np.ndarray) and (target.dtype, target.shape) == (result.dtype, result.shape)
        if not fits or not target.flags.writeable:
            raise InputError(
                f"Output {name!r} is {result.dtype} of shape {result.shape}, and cannot go where `out` says.",
                hint="On the CPU, pass a writable NumPy array of that type and shape.",
            )
    for name, target in out.items():
        target[...] = outputs[name]
    return outputs | dict(out)
