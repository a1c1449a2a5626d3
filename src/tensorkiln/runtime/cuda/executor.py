"""Runs a plan's segments, on the GPU and between them on the CPU."""

from __future__ import annotations

import functools
import statistics
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.engine.cuda_plan import CpuSegment, CudaPlan, GpuSegment, InputLevels
from tensorkiln.engine.errors import DeviceError, InputError, did_you_mean
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.call import Call, Tensor
from tensorkiln.runtime.cuda.device import Device
from tensorkiln.runtime.cuda.fast_path import FastPath
from tensorkiln.runtime.cuda.foreign import as_device_array
from tensorkiln.runtime.cuda.host_copy import copy, copy_workers
from tensorkiln.runtime.cuda.profile import TaskTime, profile_tasks
from tensorkiln.runtime.cuda.program import Instance, Program
from tensorkiln.runtime.cuda.staging import Lanes
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM, stream_handle, time_repeats
from tensorkiln.runtime.timing import check_counts, wall_times

_GpuProbe: TypeAlias = Callable[[Instance, Sequence[int]], None]
_CpuProbe: TypeAlias = Callable[[CpuSegment, Callable[[], object]], None]


class CudaExecutor:
    """A plan, loaded on one GPU. Safe from any thread."""

    def __init__(self, plan: CudaPlan, tensors: Mapping[str, Array], device: Device) -> None:
        self.plan = plan
        self.device = device
        self._cpu = {
            index: _cpu_program(segment, tensors)
            for index, segment in enumerate(plan.segments)
            if isinstance(segment, CpuSegment)
        }
        self.program = Program(plan, tensors, device)
        self._fast_path = FastPath.of(self.program, plan)
        self._quantized_path = FastPath.of(self.program, plan, quantized=True)
        self._workers = copy_workers()
        self._lanes = Lanes(device, self._workers)
        self._gate = threading.Lock()
        self._quiet = threading.Condition(self._gate)
        self._calls = 0
        self._closed = False
        self._finalizer = weakref.finalize(self, _release, self.program, self._lanes, self._workers)
        self._finalizer.atexit = False

    @property
    def arena_bytes(self) -> int:
        """The size of the arena, which grows to fit the largest shapes run so far."""
        return self.program.arena_bytes

    def run(
        self, feeds: Mapping[str, Any], *, stream: Any = None, out: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Runs the plan. NumPy arrays give NumPy arrays; GPU tensors give `DeviceArray`s, without waiting.

        The work goes to `stream`, or else to the stream of the first GPU tensor. `out` names arrays, on the
        GPU or the host, that receive outputs.
        """
        return self._run(feeds, stream, out)

    @property
    def input_levels(self) -> InputLevels | None:
        """How to quantize the input for `run_quantized`, if the plan has that form."""
        segment = self.plan.segments[0] if self._quantized_path else None
        return (
            segment.quantized_input.levels
            if isinstance(segment, GpuSegment) and segment.quantized_input
            else None
        )

    def run_quantized(self, batch: DeviceArray, *, stream: int) -> dict[str, Any]:
        """`run`, from an array of int8. The caller keeps it alive."""
        self._begin_call()
        try:
            with self.device:
                results = self._quantized_path and self._quantized_path.run_one(batch, stream)
        finally:
            self._end_call()
        if not results:
            raise InputError("The plan cannot run this quantized input.", hint="Build the engine again.")
        return results

    def run_repeats(
        self, batch: DeviceArray, repeats: int, allocate: Callable[[str, int], int], stream: int
    ) -> dict[str, DeviceArray] | None:
        """Runs so many equal parts of `batch` in one launch, and joins their outputs. None if it cannot.

        `allocate(name, nbytes)` gives an output's address. The caller keeps the memory alive, and orders
        `stream` after what makes the batch.
        """
        self._begin_call()
        try:
            with self.device:
                path = (batch.dtype == np.int8 and self._quantized_path) or self._fast_path
                return path.run_repeats(batch, repeats, allocate, stream) if path else None
        finally:
            self._end_call()

    def snapshot(self, value: Any) -> Any:
        """A copy of an input on the host. A large one is pinned, so that `run` need not copy it again."""
        if not isinstance(value, np.ndarray) or value.dtype.hasobject or not value.flags.c_contiguous:
            return deepcopy(value)
        array = self.program.staged.empty(value.shape, value.dtype)
        copy(self._workers, array.ctypes.data, value.ctypes.data, value.nbytes)
        return array

    def samples(self, feeds: Mapping[str, Any], *, repeats: int = 50, warmup: int = 5) -> list[float]:
        """The microseconds of each of `repeats` replays, with the inputs already on the GPU.

        The time of CPU segments is added, but not that of the copies to and from them.
        """
        check_counts(repeats, warmup)
        parts: list[list[float]] = [[0.0] * (warmup + repeats)]

        def on_gpu(instance: Instance, ports: Sequence[int]) -> None:
            replay = functools.partial(self.program.bound_graph(instance, ports).launch, DEFAULT_STREAM)
            parts.append(time_repeats(self.device, replay, DEFAULT_STREAM, warmup + repeats))

        self._run(feeds, None, {}, (on_gpu, lambda _, work: parts.append(wall_times(work, warmup + repeats))))
        return [sum(times) for times in zip(*parts, strict=True)][warmup:]

    def profile(self, feeds: Mapping[str, Any], *, repeats: int = 15) -> list[TaskTime]:
        """The time of each kernel and each CPU segment, when they run one at a time."""
        check_counts(repeats, 0)
        rows: list[TaskTime] = []

        def on_gpu(instance: Instance, ports: Sequence[int]) -> None:
            nodes = self.program.nodes(instance, ports)
            rows.extend(profile_tasks(self.device, instance.layout, nodes, repeats))

        def on_cpu(segment: CpuSegment, work: Callable[[], object]) -> None:
            rows.append(TaskTime(segment.outputs, statistics.median(wall_times(work, repeats)), device="cpu"))

        self._run(feeds, None, {}, (on_gpu, on_cpu))
        return rows

    def close(self) -> None:
        """Waits for the calls under way, and frees everything but the outputs that callers still hold."""
        with self._quiet:
            self._closed = True
            self._quiet.wait_for(lambda: not self._calls)
        self._cpu.clear()
        self._finalizer()

    def _run(
        self,
        feeds: Mapping[str, Any],
        stream: Any,
        out: Mapping[str, Any] | None,
        probes: tuple[_GpuProbe, _CpuProbe] | None = None,
    ) -> dict[str, Any]:
        handle = None if stream is None else stream_handle(stream)
        self._begin_call()
        try:
            with self.device:
                fast_path = None if probes else self._fast_path
                if fast_path and (results := fast_path.run(feeds, handle, out, self._lanes)):
                    return results
                return self._call(feeds, handle, out or {}, probes)
        finally:
            self._end_call()

    def _begin_call(self) -> None:
        with self._gate:
            if self._closed:
                raise DeviceError("The engine is closed.", hint="Load it again.")
            self._calls += 1

    def _end_call(self) -> None:
        with self._gate:
            self._calls -= 1
            if self._closed:
                self._quiet.notify_all()

    def _call(
        self,
        feeds: Mapping[str, Any],
        stream: int | None,
        out: Mapping[str, Any],
        probes: tuple[_GpuProbe, _CpuProbe] | None,
    ) -> dict[str, Any]:
        inputs = {name: _as_input(value, stream) for name, value in feeds.items()}
        targets = {name: self._target(name, value, stream) for name, value in out.items()}
        call = Call(self.program, inputs, targets, stream, self._lanes.take)
        try:
            call.start()
            self._run_segments(call, probes)
            return call.finish(self.plan.outputs, inputs)
        except BaseException:
            call.abandon()
            raise
        finally:
            call.release()
            if call.lane is not None:
                self._lanes.give(call.lane)

    def _run_segments(self, call: Call, probes: tuple[_GpuProbe, _CpuProbe] | None) -> None:
        for index, segment in enumerate(self.plan.segments):
            if isinstance(segment, GpuSegment):
                for instance, ports in call.parts(*call.prepare(index, segment)):
                    call.launch(instance, ports)
                    if probes:
                        with self.program.lock:
                            self.program.drain()
                            probes[0](instance, ports)
            else:
                work = functools.partial(self._cpu[index], call.fetch(segment.inputs))
                call.store(work())
                if probes:
                    probes[1](segment, work)

    def _target(self, name: str, value: Any, stream: int | None) -> Tensor:
        if name not in self.plan.outputs:
            raise InputError(
                f"The engine has no output {name!r}.", hint=did_you_mean(name, self.plan.outputs)
            )
        array = as_device_array(value, stream, writable=True) or value
        if not isinstance(array, np.ndarray | DeviceArray):
            raise InputError(
                f"The output {name!r} cannot be written into a {type(value).__name__}.",
                hint="Pass a NumPy array or a tensor on the GPU.",
            )
        return array


def _as_input(value: Any, stream: int | None) -> Any:
    """A sequence, a map or an optional that is absent can only go to a CPU segment, and goes as it is."""
    if value is None or isinstance(value, list | dict):
        return value
    return as_device_array(value, stream) or np.asarray(value)


def _cpu_program(
    segment: CpuSegment, tensors: Mapping[str, Array]
) -> Callable[[Mapping[str, Array]], Mapping[str, Array]]:
    from tensorkiln.runtime.cpu import CpuProgram

    return CpuProgram(segment.plan, tensors).run


def _release(program: Program, lanes: Lanes, workers: ThreadPoolExecutor) -> None:
    program.close()
    lanes.close()
    workers.shutdown(wait=False)
