"""Kernels loaded into the driver, and CUDA graphs of their launches."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorkiln.engine.cuda_plan import Kernel
from tensorkiln.runtime.cuda.device import Device, Resource
from tensorkiln.runtime.cuda.driver import RefusedError, call_as_of_cuda_12, check, cu
from tensorkiln.runtime.cuda.streams import DEFAULT_STREAM, Event, time_repeats
from tensorkiln.runtime.cuda.tensor_map import EncodedMap, MapShape

if TYPE_CHECKING:
    from typing import Self

_EDGE_DATA = 12030  # the CUDA version from which an edge can be programmatic


class Function(Resource):
    """A kernel, ready to be launched."""

    def __init__(self, device: Device, kernel: Kernel) -> None:
        super().__init__(device, cu.cuModuleUnload, cu.cuModuleLoadData, kernel.cubin)
        self.kernel = kernel
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            with device:
                self.entry = check(cu.cuModuleGetFunction, self.handle, kernel.name.encode())
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute, self.entry, limit, kernel.shared_bytes)
            undo.pop_all()


@dataclass(frozen=True)
class Node:
    """One launch. Each argument is an address or an integer; `after` holds indices of earlier nodes.

    An address whose position is in `maps` is passed as a tensor map of that shape.
    """

    function: Function
    blocks: int
    args: Sequence[int]
    after: Sequence[int] = ()
    maps: Mapping[int, MapShape] = field(default_factory=dict)


class _Call:
    """A node's parameters as the driver reads them.

    Each argument has eight bytes. The driver takes as many as the kernel declares, low ones first.
    """

    def __init__(self, node: Node) -> None:
        count, kernel = len(node.args), node.function.kernel
        self.node = node
        self.values = (ctypes.c_int64 * count)(*node.args)
        first = ctypes.addressof(self.values)
        self._table = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._maps = {position: EncodedMap(shape) for position, shape in node.maps.items()}
        for position, encoded in self._maps.items():
            encoded.point_at(node.args[position])
            self._table[position] = encoded.address
        self.params = params = cu.CUDA_KERNEL_NODE_PARAMS()
        params.func = node.function.entry
        params.gridDimX, params.gridDimY, params.gridDimZ = node.blocks, 1, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = kernel.threads, 1, 1
        params.sharedMemBytes = kernel.shared_bytes
        params.kernelParams = ctypes.addressof(self._table)

    def set(self, position: int, value: int) -> None:
        self.values[position] = value
        if position in self._maps:
            self._maps[position].point_at(value)

    def launch(self, stream: int) -> None:
        function, table = self.node.function, ctypes.addressof(self._table)
        sizes = (self.node.blocks, 1, 1, function.kernel.threads, 1, 1, function.kernel.shared_bytes)
        check(cu.cuLaunchKernel, function.entry, *sizes, stream, table, 0)


def launch_in_order(nodes: Sequence[Node], stream: int) -> None:
    """Launches the nodes one by one, as a stream that is being captured needs. Needs a current context."""
    for node in nodes:
        if node.blocks:
            _Call(node).launch(stream)


class Graph:
    """An executable CUDA graph. A node with no blocks is left out, and passes its dependencies on.

    `early_start` says whether kernels that can may start before their predecessors end. It turns False when
    the driver lacks or refuses that. With `marks`, one more event than there are nodes, the nodes run one
    at a time between those events.
    """

    def __init__(
        self, device: Device, nodes: Sequence[Node], *, early_start: bool = True, marks: Sequence[Event] = ()
    ) -> None:
        self.device = device
        with device:
            self._calls = {index: _Call(node) for index, node in enumerate(nodes) if node.blocks}
        self._handles: dict[int, Any] = {}
        self._stack = contextlib.ExitStack()
        early_start = early_start and device.driver_version >= _EDGE_DATA
        self.early_start = early_start and any(node.function.kernel.early_start for node in nodes)
        try:
            self._executable = self._build(nodes, marks)
        except RefusedError:
            if not self.early_start:
                raise
            self.early_start = False
            self._executable = self._build(nodes, marks)

    def _build(self, nodes: Sequence[Node], marks: Sequence[Event]) -> Resource:
        with contextlib.ExitStack() as stack:
            graph = stack.enter_context(Resource(self.device, cu.cuGraphDestroy, cu.cuGraphCreate, 0)).handle
            with self.device:
                for index, call in self._calls.items():
                    self._handles[index] = check(cu.cuGraphAddKernelNode, graph, None, 0, call.params)
                if marks:
                    self._add_marks(graph, marks)
                else:
                    self._add_edges(graph, nodes)
            executable = Resource(self.device, cu.cuGraphExecDestroy, cu.cuGraphInstantiate, graph, 0)
            stack.enter_context(executable)
            self._stack = stack.pop_all()
        return executable

    def _add_edges(self, graph: Any, nodes: Sequence[Node]) -> None:
        early = cu.CUgraphEdgeData()
        early.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        early.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        stands_for: list[set[int]] = []
        for index, node in enumerate(nodes):
            sources = {source for earlier in node.after for source in stands_for[earlier]}
            stands_for.append({index} if node.blocks else sources)
            data = [early] if self.early_start and node.function.kernel.early_start else None
            for source in sorted(sources) if node.blocks else ():
                self._add_edge(graph, self._handles[source], self._handles[index], data)

    def _add_edge(self, graph: Any, source: Any, target: Any, data: list[Any] | None) -> None:
        if self.device.driver_version < _EDGE_DATA:
            ends = (ctypes.byref(ctypes.c_void_p(int(node))) for node in (source, target))
            call_as_of_cuda_12(
                "cuGraphAddDependencies", ctypes.c_void_p(int(graph)), *ends, ctypes.c_size_t(1)
            )
        else:  # cuda-bindings 13 gave the plain name to the form that takes `data`
            add = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
            check(add, graph, [source], [target], data, 1)

    def _add_marks(self, graph: Any, marks: Sequence[Event]) -> None:
        last: list[Any] = []
        for index, mark in enumerate(marks):
            last = [check(cu.cuGraphAddEventRecordNode, graph, last, len(last), mark.handle)]
            if index in self._handles:
                self._add_edge(graph, last[0], self._handles[index], None)
                last = [self._handles[index]]

    def update(self, changes: Sequence[tuple[int, int, int]]) -> None:
        """Sets (node, position, value) for later launches only. Needs the device's context to be current."""
        for index, position, value in changes:
            self._calls[index].set(position, value)
        for index in {change[0] for change in changes}:
            params = self._calls[index].params
            check(cu.cuGraphExecKernelNodeSetParams, self._executable.handle, self._handles[index], params)

    def launch(self, stream: int) -> None:
        """Queues the graph. Needs the device's context to be current."""
        if self._calls:
            check(cu.cuGraphLaunch, self._executable.handle, stream)

    def run(self) -> None:
        """Runs the graph in the default stream, and waits for it."""
        with self.device:
            self.launch(DEFAULT_STREAM)
            check(cu.cuStreamSynchronize, DEFAULT_STREAM)

    def samples(self, repeats: int = 15, warmup: int = 2) -> list[float]:
        """The microseconds of each replay, among replays queued back to back."""
        times = time_repeats(
            self.device, lambda: self.launch(DEFAULT_STREAM), DEFAULT_STREAM, warmup + repeats
        )
        return times[warmup:]

    def time(self, repeats: int = 15, warmup: int = 2) -> float:
        return statistics.median(self.samples(repeats, warmup))

    def close(self) -> None:
        self._calls.clear()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
