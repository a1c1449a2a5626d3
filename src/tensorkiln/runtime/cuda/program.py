"""A plan's kernels, constants, arena and graphs on one device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from tensorkiln.engine.cuda_plan import CudaPlan, GpuSegment, aligned
from tensorkiln.engine.weights import Array, Weight
from tensorkiln.runtime.cuda.device import Device
from tensorkiln.runtime.cuda.driver import check, cu
from tensorkiln.runtime.cuda.graph import Function, Graph, Node, launch_in_order
from tensorkiln.runtime.cuda.layout import Layout
from tensorkiln.runtime.cuda.memory import Buffer, Pool
from tensorkiln.runtime.cuda.staging import HostPool
from tensorkiln.runtime.cuda.streams import Event, Timeline

QUANTIZED = -1  # the index of a plan's one segment in the form that takes its input quantized
_SHAPES_KEPT = 32  # for each segment


class Instance:
    """A segment at one set of shapes: its layout and, once it has run, its graph.

    With `repeats`, the graph runs the segment so many times in turn, and each time has ports of its own.
    """

    def __init__(self, index: int, layout: Layout, repeats: int = 1) -> None:
        self.index = index
        self.layout = layout
        self.repeats = repeats
        uses, tasks = layout.port_uses(), len(layout.launches)
        self.uses = [[(node + n * tasks, at) for node, at in port] for n in range(repeats) for port in uses]
        self.graph: Graph | None = None
        self.arena: Buffer | None = None  # these two are what the graph points to
        self.ports: Sequence[int] = ()

    def drop_graph(self) -> None:
        graph, self.graph, self.arena = self.graph, None, None
        if graph:
            graph.close()


class Program:
    """Launches segments. They share one arena, so they take turns on the GPU whatever their streams.

    Safe from any thread. The methods need the device's context to be current.
    """

    def __init__(self, plan: CudaPlan, tensors: Mapping[str, Array], device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.pool = Pool(device)
        self.mapped_pool = Pool(device, mapped=True)  # for an integrated GPU's calls from the host
        self.results = HostPool()
        self.staged = HostPool(device)  # for inputs that wait for their turn
        self._segments = {i: each for i, each in enumerate(plan.segments) if isinstance(each, GpuSegment)}
        if 0 in self._segments and (quantized := self._segments[0].from_quantized_input()):
            self._segments[QUANTIZED] = quantized
        self._instances: dict[int, OrderedDict[object, Instance]] = {i: OrderedDict() for i in self._segments}
        self._timeline = Timeline(device)
        self._arena: Buffer | None = None
        self._repeated: Buffer | None = None
        self._captured: set[object] = set()  # what the caller's own graphs point to
        with contextlib.ExitStack() as stack:
            self._functions = [stack.enter_context(Function(device, kernel)) for kernel in plan.kernels]
            self._constants = self._upload(tensors, stack)
            self._stack = stack.pop_all()

    def _upload(self, tensors: Mapping[str, Array], stack: contextlib.ExitStack) -> dict[int, list[int]]:
        arrays: dict[Weight, Array] = {}
        offsets: dict[Weight, int] = {}
        end = 0
        for segment in self._segments.values():
            for weight in segment.constants:
                if weight not in arrays:
                    arrays[weight], offsets[weight] = weight.resolve(tensors), end
                    end += aligned(arrays[weight].nbytes)
        buffer = stack.enter_context(Buffer(self.device, end, "the weights"))
        for weight, array in arrays.items():
            buffer.upload(array, offsets[weight])
        return {
            index: [buffer.address + offsets[weight] for weight in segment.constants]
            for index, segment in self._segments.items()
        }

    @property
    def arena_bytes(self) -> int:
        return self._arena.nbytes if self._arena else 0

    def instance(self, index: int, shapes: tuple[tuple[int, ...], ...], repeats: int = 1) -> Instance:
        with self.lock:
            known, key = self._instances[index], (shapes, repeats)
            if found := known.get(key):
                known.move_to_end(key)
                return found
            found = known[key] = Instance(index, Layout(self._segments[index], shapes), repeats)
            if len(known) > _SHAPES_KEPT:
                known.popitem(last=False)[1].drop_graph()
            return found

    def launch(
        self, instance: Instance, ports: Sequence[int], stream: int, keep: object, lasting: bool = False
    ) -> Event:
        """Queues a segment on the inputs and outputs at `ports`, and holds `keep` until it has run.

        A `lasting` stream lives as long as the program.
        """
        with self.lock:
            graph = self.bound_graph(instance, ports)
            self._timeline.begin(stream)
            graph.launch(stream)
            return self._timeline.end(stream, keep, lasting)

    def launch_repeats(self, instance: Instance, spans: Sequence[tuple[int, int]], stream: int) -> None:
        """Queues an instance with `repeats`. `spans` has each port's address, and its bytes in one repeat.

        The input and the outputs pass through a buffer, since pointing the graph at them takes many calls.
        """
        count, copy = instance.repeats, functools.partial(check, cu.cuMemcpyDtoDAsync)
        *offsets, total = itertools.accumulate((count * nbytes for _, nbytes in spans), initial=0)
        with self.lock:
            if self._repeated is None or self._repeated.nbytes < total:
                self._timeline.drain()
                self._repeated = Buffer(self.device, total, "the inputs and outputs of several runs")
            own = [(self._repeated.address + at, *span) for at, span in zip(offsets, spans, strict=True)]
            graph = self.bound_graph(instance, [at + n * size for n in range(count) for at, _, size in own])
            self._timeline.begin(stream)
            try:
                copy(*own[0][:2], count * own[0][2], stream)
                graph.launch(stream)
                for source, target, nbytes in own[1:]:
                    copy(target, source, count * nbytes, stream)
            finally:
                self._timeline.end(stream, None)

    def capture(self, instance: Instance, ports: Sequence[int], stream: int) -> None:
        """Adds a segment to the caller's own graph."""
        with self.lock:
            launch_in_order(self.nodes(instance, ports), stream)
            self.pin(self._arena)

    def pin(self, memory: object) -> None:
        """Keeps memory that a caller's graph points to, until `close`."""
        self._captured.add(memory)

    def fence(self, stream: int, keep: object) -> Event:
        """Holds `keep` until all that is queued in `stream` has run."""
        with self.lock:
            self._timeline.begin(stream)
            return self._timeline.end(stream, keep)

    def drain(self) -> None:
        with self.lock:
            self._timeline.drain()

    def bound_graph(self, instance: Instance, ports: Sequence[int]) -> Graph:
        """The instance's graph, pointed at `ports`. The caller holds the lock."""
        if instance.graph is None or instance.arena is not self._arena:
            instance.drop_graph()
            instance.graph = Graph(self.device, self.nodes(instance, ports))
            instance.arena = self._arena
        elif ports != instance.ports:
            held, instance.ports = instance.ports, ()  # unknown, should the update fail halfway
            changed = [port for port, address in enumerate(ports) if not held or held[port] != address]
            instance.graph.update([(*use, ports[port]) for port in changed for use in instance.uses[port]])
        instance.ports = ports
        return instance.graph

    def nodes(self, instance: Instance, ports: Sequence[int]) -> list[Node]:
        layout, each = instance.layout, len(ports) // instance.repeats
        shared = self._constants[instance.index], self._reserve(layout).address
        nodes = layout.nodes(self._functions, ports[:each], *shared)
        ends = sorted(set(range(len(nodes))).difference(*(node.after for node in nodes)))
        for repeat in range(1, instance.repeats):  # each waits for all of the last, whose arena it takes
            own, first = layout.nodes(self._functions, ports[repeat * each :][:each], *shared), len(nodes)
            for node in own:
                after = [first + n for n in node.after] or [first - len(own) + n for n in ends]
                nodes.append(dataclasses.replace(node, after=after))
        return nodes

    def _reserve(self, layout: Layout) -> Buffer:
        if self._arena is not None and self._arena.nbytes >= layout.arena_bytes:
            return self._arena
        self._timeline.drain()
        self._drop_arena()
        if layout.arena_bytes > self.device.free_memory():
            self.pool.trim()
            self.mapped_pool.trim()
        self._arena = Buffer(self.device, layout.arena_bytes, layout.arena_purpose())
        return self._arena

    def _drop_arena(self) -> None:
        for known in self._instances.values():
            for instance in known.values():
                instance.drop_graph()
        arena, self._arena = self._arena, None
        if arena is not None and arena not in self._captured:
            arena.close()

    def close(self) -> None:
        self._timeline.close()
        self._captured.clear()
        self._drop_arena()
        self._repeated = None
        self.pool.close()
        self.mapped_pool.close()
        self.results.close()
        self.staged.close()
        self._stack.close()
