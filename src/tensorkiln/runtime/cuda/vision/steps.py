"""An engine's kernels for `predict`, and the choice of what they can do."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.engine.cuda_plan import GpuSegment
from tensorkiln.engine.errors import DeviceError, InputError
from tensorkiln.engine.progress import warn
from tensorkiln.engine.schema import TensorSpec
from tensorkiln.engine.weights import Array
from tensorkiln.runtime.cuda import host_copy
from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.driver import cu
from tensorkiln.runtime.cuda.executor import CudaExecutor
from tensorkiln.runtime.cuda.foreign import as_device_array
from tensorkiln.runtime.cuda.graph import Function
from tensorkiln.runtime.cuda.memory import Block
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM
from tensorkiln.runtime.cuda.vision.outputs import UnreadableError
from tensorkiln.runtime.cuda.vision.painting import ImageToImage, Segmenter
from tensorkiln.runtime.cuda.vision.preprocess import preprocessor
from tensorkiln.runtime.cuda.vision.recurring import RecurringFrames
from tensorkiln.runtime.cuda.vision.selection import Classifier, Detector
from tensorkiln.runtime.cuda.vision.stacking import Stacker
from tensorkiln.runtime.cuda.vision.workspace import Workspace
from tensorkiln.vision.heads import Head
from tensorkiln.vision.preprocess import ImageLayout, Preprocess
from tensorkiln.vision.resize import Placement
from tensorkiln.vision.sources import on_host
from tensorkiln.vision.views import DeviceFrame, stand_in

_Decoder: TypeAlias = Detector | Classifier | Segmenter | ImageToImage
_DECODERS: dict[str, Callable[..., _Decoder]] = {
    "detection": Detector,
    "classification": Classifier,
    "segmentation": Segmenter,
    "image-to-image": ImageToImage,
}
_KERNELS = {
    *("resample", "threshold", "classify", "select_best"),
    *("paint_mask", "find_logits", "paint_labels", "paint_image"),
}
_DECODERS_KEPT = 64


class GpuSteps:
    """A step that it cannot do is left to the host, with one warning. Safe from any thread."""

    def __init__(self, executor: CudaExecutor, needs_floats: Callable[[], bool] = lambda: False) -> None:
        """While `needs_floats`, the engine is still comparing its inputs with their calibrated range."""
        self._needs_floats = needs_floats
        self._executor, self._device = executor, executor.device
        self._copiers = host_copy.copy_workers()
        self._lock = threading.Lock()
        self._functions: dict[str, Function] | None = None
        self.run_quantized = executor.run_quantized
        self.stacker = Stacker()
        self._idle: list[Workspace] = []
        self._decoders: dict[object, _Decoder | None] = {}
        self._said: set[str] = set()

    def load(self) -> bool:
        """Whether the engine has kernels that this driver takes. They are loaded at the first call."""
        with self._lock:
            if self._functions is not None:
                return bool(self._functions)
            self._functions, plan = {}, self._executor.plan
            kernels = [kernel for kernel in plan.vision if kernel.name in _KERNELS]
            try:
                if {kernel.name for kernel in kernels} == _KERNELS:
                    self._functions = {kernel.name: Function(self._device, kernel) for kernel in kernels}
                    return True
                reason = f"the plan for {plan.target} has no kernels for them"
            except DeviceError as error:
                reason = f"the driver refused their kernels. {error.message.rstrip('.')}"
        warn(
            f"The steps before and after the network run on the host, since {reason}. "
            "`tensorkiln tune ENGINE` adds them. That needs the extra `cuda`, or `cuda12` for an old GPU "
            "or driver."
        )
        return False

    def hold(self, frame: Any, copy: bool) -> Array | DeviceArray:
        """A frame or a batch as an array, on the host or the GPU, where it already is."""
        if (array := as_device_array(frame)) is None:
            return on_host(frame, copy, self._copied)
        if array._device.index != self._device.index:
            raise InputError(
                f"A frame is on {array.device}, but the engine is on {self._device}.",
                hint=f'Move the frame, or load the engine with device="{array.device}".',
            )
        return self._copied_on_device(array) if copy and array.size else array

    def recurring_frames(self, rows_of: Callable[[int, int], range]) -> RecurringFrames:
        return RecurringFrames(self._device, self._executor.program.pool, rows_of)

    def _copied(self, array: Array) -> Array:
        """Results keep it, so it is not pinned."""
        if not array.flags.c_contiguous or array.dtype != np.uint8:
            return np.copy(array)
        copy = self._executor.program.results.empty(array.shape, array.dtype)
        host_copy.copy(self._copiers, copy.ctypes.data, array.ctypes.data, array.nbytes)
        return copy

    def _copied_on_device(self, array: DeviceArray) -> DeviceArray:
        """In the frame's own stream, and waited for, since the next frame may come in any other."""
        pool, stream = self._executor.program.pool, array._stream or DEFAULT_STREAM
        with self._device:
            block = pool.take(array.nbytes, stream, "a copy of a frame")
        array._copy_to(block.address, cu.cuMemcpyDtoDAsync, stream)
        block.streams.clear()  # each use has ended by the time that the copy is dropped
        copy = DeviceArray(self._device, block.address, array.shape, array.dtype, [block])
        weakref.finalize(copy, pool.give, block).atexit = False
        return copy

    @contextlib.contextmanager
    def workspace(self) -> Iterator[Workspace]:
        """With the device's context current. All that was queued in it has run when it is given back."""
        with self._lock:
            functions, workspace = self._functions, self._idle.pop() if self._idle else None
        if not functions:
            raise DeviceError("The engine is closed.", hint="Load it again.")
        with self._device, contextlib.ExitStack() as undo:
            workspace = workspace or Workspace(self._device, functions)
            undo.callback(workspace.close)
            yield workspace
            with self._lock:
                if self._functions:
                    self._idle.append(workspace)
                    undo.pop_all()

    def prepare(
        self,
        workspace: Workspace,
        preprocess: Preprocess,
        spec: TensorSpec,
        frames: Sequence[tuple[Array | DeviceFrame, Placement]],
        rows: int,
    ) -> DeviceArray | None:
        """The network's input, quantized if the plan takes that, or None if the host must make it."""
        levels = None if self._needs_floats() else self._executor.input_levels
        if (step := preprocessor(preprocess, spec, levels)).obstacle:
            self._say("Frames are resized", step.obstacle)
            return None
        return step.run(workspace, frames, rows)

    def run_repeats(
        self, workspace: Workspace, tensor: DeviceArray, repeats: int
    ) -> dict[str, DeviceArray] | None:
        """What `stacker` would give, in a few calls of the driver, each of which costs a wait for the GIL."""
        if self._needs_floats():
            return None

        def allocate(name: str, nbytes: int) -> int:
            return workspace.buffer(f"the output {name}", nbytes)

        return self._executor.run_repeats(tensor, repeats, allocate, workspace.stream)

    def can_stack(self, preprocess: Preprocess, spec: TensorSpec, head: Head) -> bool:
        """Whether several batches may share one `prepare` and one `decode`."""
        segment, *others = self._executor.plan.segments
        if others or not isinstance(segment, GpuSegment) or len(segment.inputs) != 1:
            return False
        rows = segment.inputs[0].shape[:1]
        return (
            head.task in ("detection", "classification")  # the others' outputs are too large
            and head.layout.locate is not None
            and ImageLayout.of(spec).batched
            and not preprocessor(preprocess, spec).obstacle
            and all(port.shape[:1] == rows and not port.found for port in segment.outputs)
        )

    def decode(
        self,
        workspace: Workspace,
        head: Head,
        outputs: Mapping[str, Any],
        placements: Sequence[Placement],
        rows: int,
    ) -> list[dict[str, Any]]:
        """The fields of each image's result, from the outputs for a batch of `rows`."""
        if not (decoder := self._decoder(head, outputs, placements[0].input, rows)):
            workspace.wait()
            fetched = {
                name: value.numpy(workspace.stream) if isinstance(value, DeviceArray) else value
                for name, value in outputs.items()
            }
            return [vars(result) for result in head.decode(fetched, placements, rows)]
        for array in outputs.values():
            if array._stream != workspace.stream:
                array._hold_back(workspace.stream)
        found = list(decoder.run(workspace, outputs, placements))
        for array in outputs.values():
            if isinstance(array._owner, Block):  # its stream has run, so the next job need not wait for it
                array._owner.streams.discard(workspace.stream)
        return found

    def _decoder(
        self, head: Head, outputs: Mapping[str, Any], size: tuple[int, int], rows: int
    ) -> _Decoder | None:
        if head.function:
            self._say("The head runs", "it is a function")
        if head.layout.locate is None:
            return None  # or else the outputs are the chosen boxes already
        if not all(isinstance(value, DeviceArray) for value in outputs.values()):
            return None  # the host made the input, or an output is no tensor
        key = str(head), size, rows, *((array.shape, array.dtype) for array in outputs.values())
        with contextlib.suppress(KeyError):
            return self._decoders[key]
        whole = head.check(outputs, rows)
        stand_ins = {
            name: stand_in(array.shape if whole else (1, *array.shape[1:]), array.dtype, name)
            for name, array in outputs.items()
        }
        try:
            decoder = _DECODERS[head.task](head.locate(stand_ins, size), stand_ins, head.all_settings)
        except UnreadableError as reason:
            self._say(f"The head {head.name} runs", str(reason))
            decoder = None
        if len(self._decoders) >= _DECODERS_KEPT:
            self._decoders.clear()
        self._decoders[key] = decoder
        return decoder

    def _say(self, step: str, reason: str) -> None:
        message = f"{step} on the host, and not on the GPU, since {reason}."
        with self._lock:
            is_new = message not in self._said
            self._said.add(message)
        if is_new:
            warn(message)

    def close(self) -> None:
        """A batch that is under way keeps its workspace and the kernels until it ends."""
        with self._lock:
            self._functions, idle, self._idle = {}, self._idle, []
        self.stacker = Stacker()  # the old one's stream goes when its last run ends
        for workspace in idle:
            workspace.close()
