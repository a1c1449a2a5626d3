"""Runs several small batches as one large one, so that they share the steps before and after."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkiln.runtime.cuda.array import DeviceArray
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.streams import Event, Stream
from tensorkiln.runtime.cuda.vision.workspace import Workspace


class Stacker:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._stream: Stream | None = None

    def run(
        self,
        workspace: Workspace,
        run: Callable[..., Mapping[str, Any]],
        tensor: DeviceArray,
        sizes: Sequence[int],
    ) -> dict[str, DeviceArray]:
        """Runs `tensor` in batches of these sizes, and joins their outputs.

        All threads' runs go to one stream, in which each takes the memory of the last for its outputs.
        """
        stacked: dict[str, DeviceArray] = {}
        with self._turn, Event(workspace.device) as event:
            shared = self._stream = self._stream or Stream(workspace.device)
            stream, start = int(shared.handle), 0
            tensor._hold_back(stream)
            try:
                for size in sizes:
                    for name, array in run(_rows(tensor, start, size, stream), stream=stream).items():
                        if name not in stacked:
                            stacked[name] = _like(workspace, name, array, sum(sizes))
                        target = _rows(stacked[name], start, size, stream)
                        check(cu.cuMemcpyDtoDAsync, target.address, array.address, array.nbytes, stream)
                        del array
                    start += size
            finally:
                event.record(stream)
                event.hold_back(workspace.stream)
        return stacked


def _rows(array: DeviceArray, start: int, count: int, stream: int) -> DeviceArray:
    address = array.address + start * (array.nbytes // array.shape[0])
    return DeviceArray(array._device, address, (count, *array.shape[1:]), array.dtype, None, stream)


def _like(workspace: Workspace, name: str, array: DeviceArray, rows: int) -> DeviceArray:
    address = workspace.buffer(f"the output {name}", array.nbytes // array.shape[0] * rows)
    return DeviceArray(
        workspace.device, address, (rows, *array.shape[1:]), array.dtype, None, workspace.stream
    )
