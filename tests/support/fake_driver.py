"""A stand-in for the CUDA driver, in which device memory is host memory.

    with FakeDriver(load_kernel) as driver:
        ...  # anything that uses tensorkiln.runtime.cuda
    assert not driver.leaks()

It is as unkind as the real one may be. Queued work runs only when something waits for it, a graph's nodes run
in the latest order that their edges allow, fresh memory is 0xFF, and a write past a buffer's end is an error.
"""

import ctypes
import functools
import gc
import itertools
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as cu

from tensorkiln.runtime.cuda.device import primary_device

GUARD = 512
CONTEXT = 0xC0DE
ATTRIBUTES = {
    "MULTIPROCESSOR_COUNT": 132,
    "COMPUTE_MODE": 0,
    "CLOCK_RATE": 2_000_000,
    "MEMORY_CLOCK_RATE": 2_500_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "L2_CACHE_SIZE": 50 << 20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
}
KERNEL_MICROSECONDS = 10
WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxP", "cuCtxGetCurrent", "cuPointer", "cuGetProc")
# From cudaTypedefs.h: the driver that first had each function in the form that cuda-bindings 13 calls.
SINCE = {"cuGraphAddDependencies": 12030, "cuEventElapsedTime": 12080}
BINDINGS_NAMES = {"cuGraphAddDependencies": "cuGraphAddDependencies_v2"} if cu.CUDA_VERSION < 13000 else {}
RELEASES = ("Destroy", "Free", "FreeHost", "Unload", "Unregister", "PopCurrent")


def view(address, shape, dtype):
    """The memory at `address` as an array, for kernels written in NumPy."""
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype).reshape(shape)


def not_found(*args):
    raise RuntimeError("Function not found")


class Status(Exception):
    """Raised inside a fake function, to return the status CUDA_ERROR_`args[0]`."""


@dataclass
class Work:
    action: object
    after: list
    done: bool = False


@dataclass
class Memory:
    storage: np.ndarray
    start: int
    nbytes: int
    on_host: bool


@dataclass
class Graph:
    nodes: dict = field(default_factory=dict)  # handle -> action
    edges: dict = field(default_factory=dict)  # (from, to) -> whether it is programmatic


class FakeDriver:
    """`load_kernel(image, name)` gives the byte size of each parameter, and `run(blocks, args)`.

    A driver of an earlier `version` lacks the later functions, and refuses the machine code of later tools.
    """

    version = 13000  # pytest's --cuda-driver sets another

    def __init__(
        self, load_kernel=None, *, target="sm_90", memory=8 << 30, programmatic_edges=True, version=None
    ):
        self.version = version or self.version
        self.load_kernel = load_kernel
        self.target = target
        self.devices, self.allocating_device = 1, 0
        self.capacity = memory
        self.programmatic_edges = programmatic_edges
        self.calls = Counter()
        self.memory = {}
        self.objects = {}  # handle -> [kind, state]
        self.captured = {}  # stream -> the actions recorded since a test began to capture it
        self.overruns = []
        self._functions = {}
        self._tails = {}  # stream -> its last work
        self._handles = itertools.count(0x10000, 16)
        self._clock = 0
        self._failure = None
        self._lock = threading.RLock()
        self._thread = threading.local()

    def __enter__(self):
        self._finalizers = set(weakref.finalize._registry)
        names = {BINDINGS_NAMES.get(name, name): name for name in dir(self) if name.startswith("cu")}
        self._originals = {name: getattr(cu, name) for name in names}
        for bound, name in names.items():
            setattr(cu, bound, self._wrap(name) if self.version >= SINCE.get(name, 0) else not_found)
        self._first_forms = {
            b"cuGraphAddDependencies": self._c_function(
                "_add_plain_edges", *[ctypes.c_void_p] * 3, ctypes.c_size_t
            ),
            b"cuEventElapsedTime": self._c_function("_store_elapsed_time", *[ctypes.c_void_p] * 3),
            b"cuTensorMapEncodeTiled": self._c_function(
                "cuTensorMapEncodeTiled",
                ctypes.c_void_p,
                *[ctypes.c_int] * 2,
                *[ctypes.c_void_p] * 5,
                *[ctypes.c_int] * 4,
            ),
        }
        primary_device.cache_clear()
        return self

    def __exit__(self, kind, *_):
        gc.collect()
        # The real driver must never see a handle of ours.
        for finalizer in weakref.finalize._registry.keys() - self._finalizers:
            if (alive := finalizer.peek()) and type(alive[0]).__module__.startswith(
                "tensorkiln.runtime.cuda"
            ):
                finalizer.detach()
        for name, function in self._originals.items():
            setattr(cu, name, function)
        primary_device.cache_clear()
        for address in self.memory:
            self._check_guards(address)
        assert kind or not self.overruns, self.overruns
        assert kind or not self.context_depth

    def fail(self, nth, status="UNKNOWN", only=""):
        """Makes the `nth` call from now fail, counting from 1, among those whose names contain `only`."""
        self._failure = [nth, status, only]

    def disarm(self):
        """Cancels `fail`, and says whether the failure took place."""
        fired, self._failure = self._failure is None, None
        return fired

    def leaks(self):
        kinds = [kind for kind, _ in self.objects.values()]
        return Counter(kinds + ["pinned" if each.on_host else "device" for each in self.memory.values()])

    def graphs(self):
        return [state for kind, state in self.objects.values() if kind == "executable"]

    @property
    def device_bytes(self):
        return sum(each.nbytes for each in self.memory.values() if not each.on_host)

    @property
    def context_depth(self):
        return getattr(self._thread, "depth", 0)

    def enqueue(self, stream, action=None, after=()):
        """Queues a Python function in a stream, as another library's kernel."""
        stream = 0 if int(stream) == 1 else int(stream)
        if stream in self.captured:
            self.captured[stream].append(action)
            return None
        if stream > 2:
            self._get(stream, "stream")
        work = self._tails[stream] = Work(
            action, [each for each in (self._tails.get(stream), *after) if each]
        )
        return work

    def _wrap(self, name):
        method = getattr(self, name)

        @functools.wraps(method)
        def function(*args):
            with self._lock:
                self.calls[name] += 1
                status = self._injected(name)
                try:
                    if status and not name.endswith(RELEASES):
                        raise Status(status)
                    if not self.context_depth and not name.startswith(WITHOUT_CONTEXT) and not self._lenient:
                        raise Status("INVALID_CONTEXT")
                    result = method(*args)
                    if status:
                        raise Status(status)
                except Status as error:
                    return (getattr(cu.CUresult, f"CUDA_ERROR_{error.args[0]}"),)
            results = () if result is None else result if isinstance(result, tuple) else (result,)
            return (cu.CUresult.CUDA_SUCCESS, *results)

        return function

    def _c_function(self, name, *argument_types):
        function = self._wrap(name)
        return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(lambda *args: int(function(*args)[0]))

    def _add_plain_edges(self, graph, sources, targets, count):
        ends = (view(nodes, count, np.uint64) for nodes in (sources, targets))
        self.cuGraphAddDependencies(graph, *ends, None, count)

    def _store_elapsed_time(self, result, start, end):
        view(result, 1, np.float32)[0] = self.cuEventElapsedTime(start, end)

    def _injected(self, name):
        self._lenient = getattr(self._thread, "push_failed", False) and name != "cuCtxPushCurrent"
        self._thread.push_failed = False
        if self._failure and self._failure[2] in name:
            self._failure[0] -= 1
            if not self._failure[0]:
                status, self._failure = self._failure[1], None
                self._thread.push_failed = (
                    name == "cuCtxPushCurrent"
                )  # the real driver frees without a context
                return status
        return None

    def _new(self, kind, state=None):
        handle = next(self._handles)
        self.objects[handle] = [kind, state]
        return handle

    def _get(self, handle, kind):
        assert self.objects.get(int(handle), [None])[0] == kind, f"{handle} is not a live {kind}"
        return self.objects[int(handle)][1]

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self.objects[int(handle)]

    def _complete(self, work):
        stack = [work] if work else []
        while stack:
            if waiting := [each for each in stack[-1].after if not each.done]:
                stack.extend(waiting)
            elif not (work := stack.pop()).done:
                action, work.action, work.after, work.done = work.action, None, [], True
                if action:
                    action()

    def _find(self, address):
        return next((m for m in self.memory.values() if m.start <= int(address) < m.start + m.nbytes), None)

    def _span(self, address, nbytes):
        found = self._find(address)
        if found is None or int(address) + nbytes > found.start + found.nbytes:
            raise Status("INVALID_VALUE")
        return int(address)

    def _allocate(self, nbytes, on_host):
        if not nbytes:
            raise Status("INVALID_VALUE")
        if not on_host and nbytes > self.capacity - self.device_bytes:
            raise Status("OUT_OF_MEMORY")
        storage = np.full(nbytes + 3 * GUARD, 0xFF, np.uint8)
        start = (storage.ctypes.data // GUARD + 2) * GUARD
        view(start - GUARD, GUARD, np.uint8)[:] = view(start + nbytes, GUARD, np.uint8)[:] = 0xA5
        self.memory[start] = Memory(storage, start, nbytes, on_host)
        return start

    def _check_guards(self, start):
        nbytes = self.memory[start].nbytes
        if self.memory[start].storage is None:
            return  # the caller's own memory
        if any((view(edge, GUARD, np.uint8) != 0xA5).any() for edge in (start - GUARD, start + nbytes)):
            self.overruns.append(f"A write went outside a buffer of {nbytes} bytes.")

    def _free(self, address):
        self.cuCtxSynchronize()
        self._check_guards(int(address))
        self.memory.pop(int(address)).storage[:] = 0xFF

    def _kernel(self, function, blocks, threads, shared, table):
        module, sizes, run, limit = self._functions[int(function)]
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and shared <= limit):
            raise Status("INVALID_VALUE")
        slots = (ctypes.c_void_p * len(sizes)).from_address(table)
        args = [
            int.from_bytes(ctypes.string_at(slot, size), "little", signed=size < 8)
            for slot, size in zip(slots, sizes, strict=True)
        ]

        def action():
            self._get(module, "module")
            self._clock += KERNEL_MICROSECONDS
            run(blocks, args)

        return action

    def _node(self, params):
        assert (params.gridDimY, params.gridDimZ, params.blockDimY, params.blockDimZ) == (1, 1, 1, 1)
        return self._kernel(
            params.func, params.gridDimX, params.blockDimX, params.sharedMemBytes, params.kernelParams
        )

    def _stamp(self, event):
        state = self._get(event, "event")
        return lambda: state.update(time=self._clock)

    # The driver's functions, with the arguments and results of cuda-bindings.

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self):
        return self.version

    def cuGetProcAddress(self, symbol, version, flags):
        assert (version, flags) == (12000, 0)
        return ctypes.cast(self._first_forms[symbol], ctypes.c_void_p).value, 0

    def cuDeviceGetCount(self):
        return self.devices

    def cuDeviceGet(self, ordinal):
        return cu.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return b"Stand-in GPU\0".ljust(length, b" ")

    def cuDeviceTotalMem(self, device):
        return self.capacity

    def cuDeviceGetAttribute(self, attribute, device):
        major, minor = divmod(int(self.target[3:]), 10)
        known = ATTRIBUTES | {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        known["INTEGRATED"] = self.target in ("sm_72", "sm_87", "sm_110", "sm_121")
        return known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return cu.CUcontext(CONTEXT)

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, 1

    def cuCtxGetCurrent(self):
        return cu.CUcontext(CONTEXT if self.context_depth else 0)

    def cuCtxGetDevice(self):
        return cu.CUdevice(0)

    def cuCtxPushCurrent(self, context):
        assert int(context) == CONTEXT
        self._thread.depth = self.context_depth + 1

    def cuCtxPopCurrent(self):
        assert self.context_depth
        self._thread.depth -= 1
        return cu.CUcontext(CONTEXT)

    def cuCtxSynchronize(self):
        for work in reversed(list(self._tails.values())):
            self._complete(work)

    def cuMemGetInfo(self):
        return self.capacity - self.device_bytes, self.capacity

    def cuMemAlloc(self, nbytes):
        return cu.CUdeviceptr(self._allocate(nbytes, on_host=False))

    def cuMemHostAlloc(self, nbytes, flags):
        return self._allocate(nbytes, on_host=True)

    def cuMemHostRegister(self, address, nbytes, flags):
        if self._find(address):
            raise Status("HOST_MEMORY_ALREADY_REGISTERED")
        self.memory[address] = Memory(None, address, nbytes, on_host=True)

    def cuMemHostUnregister(self, address):
        assert self.memory.pop(address).storage is None

    def cuMemHostGetDevicePointer(self, address, flags):
        return cu.CUdeviceptr(self._span(address, 1))

    def cuMemFree(self, address):
        self._free(address)

    def cuMemFreeHost(self, address):
        self._free(address)

    def cuPointerGetAttributes(self, count, attributes, address):
        found = self._find(address)
        known = {
            "MEMORY_TYPE": (1 if found.on_host else 2) if found else 0,
            "DEVICE_ORDINAL": self.allocating_device if found else -2,
            "RANGE_START_ADDR": cu.CUdeviceptr(found.start if found else 0),
            "RANGE_SIZE": found.nbytes if found else 0,
        }
        return [known[each.name.removeprefix("CU_POINTER_ATTRIBUTE_")] for each in attributes[:count]]

    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        source = self._span(source, nbytes) if self._find(source) else ctypes.string_at(source, nbytes)
        self.enqueue(stream, functools.partial(ctypes.memmove, self._span(target, nbytes), source, nbytes))

    def cuMemcpy2DAsync(self, copy, stream):
        assert (copy.srcMemoryType, copy.dstMemoryType) == (1, 2)
        if min(copy.srcPitch, copy.dstPitch) < copy.WidthInBytes:
            raise Status("INVALID_VALUE")
        for row in range(copy.Height):
            target, source = (
                int(copy.dstDevice) + row * copy.dstPitch,
                int(copy.srcHost) + row * copy.srcPitch,
            )
            self.cuMemcpyHtoDAsync(target, self._span(source, copy.WidthInBytes), copy.WidthInBytes, stream)

    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        pinned = self._find(target) and self._span(target, nbytes)
        work = self.enqueue(
            stream, functools.partial(ctypes.memmove, target, self._span(source, nbytes), nbytes)
        )
        if not pinned:
            self._complete(work)

    def cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        addresses = self._span(target, nbytes), self._span(source, nbytes)
        self.enqueue(stream, functools.partial(ctypes.memmove, *addresses, nbytes))

    def cuMemsetD8Async(self, target, byte, nbytes, stream):
        self.enqueue(stream, functools.partial(ctypes.memset, self._span(target, nbytes), byte, nbytes))

    def cuStreamCreate(self, flags):
        return cu.CUstream(self._new("stream"))

    def cuStreamDestroy(self, stream):
        self._destroy(stream, "stream")

    def cuStreamSynchronize(self, stream):
        self._complete(self.enqueue(stream))

    def cuStreamIsCapturing(self, stream):
        return cu.CUstreamCaptureStatus(int(int(stream) in self.captured))

    def cuStreamWaitEvent(self, stream, event, flags):
        assert int(stream) not in self.captured
        self.enqueue(stream, after=[self._get(event, "event").get("work")])

    def cuEventCreate(self, flags):
        return cu.CUevent(self._new("event", {"timed": not flags & 2}))

    def cuEventDestroy(self, event):
        self._destroy(event, "event")

    def cuEventRecord(self, event, stream):
        self._get(event, "event")["work"] = self.enqueue(stream, self._stamp(event))

    def cuEventQuery(self, event):
        if (work := self._get(event, "event").get("work")) and not work.done:
            raise Status("NOT_READY")

    def cuEventSynchronize(self, event):
        self._complete(self._get(event, "event").get("work"))

    def cuEventElapsedTime(self, start, end):
        start, end = self._get(start, "event"), self._get(end, "event")
        assert start["timed"] and end["timed"]
        return (end["time"] - start["time"]) / 1000

    def cuModuleLoadData(self, image):
        if self.version < 13000 and b"Cuda compilation tools, release 13" in bytes(image):
            raise Status("INVALID_IMAGE")
        return cu.CUmodule(self._new("module", bytes(image)))

    def cuModuleUnload(self, module):
        self._destroy(module, "module")

    def cuModuleGetFunction(self, module, name):
        handle = next(self._handles)
        sizes, run = self.load_kernel(self._get(module, "module"), name.decode())
        self._functions[handle] = [int(module), sizes, run, 48 << 10]
        return cu.CUfunction(handle)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if value > ATTRIBUTES["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]:
            raise Status("INVALID_VALUE")
        self._functions[int(function)][3] = value

    def cuLaunchKernel(self, function, blocks, y, z, threads, ty, tz, shared, stream, table, extra):
        assert (y, z, ty, tz, extra) == (1, 1, 1, 1, 0)
        self.enqueue(stream, self._kernel(function, blocks, threads, shared, table))

    def cuTensorMapEncodeTiled(self, result, dtype, rank, address, sizes, strides, box, steps, *modes):
        """It takes addresses, as in C. The encoding is the `TensorMap` of `tma_on_host.h`."""
        sizes, strides = view(sizes, rank, np.uint64), view(strides, rank - 1, np.uint64)
        box, steps = view(box, rank, np.uint32), view(steps, rank, np.uint32)
        swizzle = getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0]}B")
        assert (dtype, *modes) == (
            0,
            0,
            swizzle,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            0,
        )
        if result % 64 or address % 16 or (strides % 16).any() or not sizes.all() or (steps != 1).any():
            raise Status("INVALID_VALUE")
        assert self._find(address + int(sizes[0] - 1 + (sizes[1:] - 1) @ strides)) is self._find(address)
        words = view(result, 16, np.uint64)
        words[:] = 0
        words[0], words[1 : 1 + rank], words[6 : 5 + rank], words[10 : 10 + rank] = (
            address,
            sizes,
            strides,
            box,
        )
        words[15] = rank

    def cuGraphCreate(self, flags):
        return cu.CUgraph(self._new("graph", Graph()))

    def cuGraphDestroy(self, graph):
        self._destroy(graph, "graph")

    def _add_node(self, graph, after, count, action):
        graph, handle = self._get(graph, "graph"), next(self._handles)
        graph.nodes[handle] = action
        graph.edges.update({(int(source), handle): False for source in (after or [])[:count]})
        return cu.CUgraphNode(handle)

    def cuGraphAddKernelNode(self, graph, after, count, params):
        return self._add_node(graph, after, count, self._node(params))

    def cuGraphAddEventRecordNode(self, graph, after, count, event):
        return self._add_node(graph, after, count, self._stamp(event))

    def cuGraphAddDependencies(self, graph, sources, targets, data, count):
        edges = self._get(graph, "graph").edges
        for index in range(count):
            edge = int(sources[index]), int(targets[index])
            fields = (data[index].type, data[index].from_port, data[index].to_port) if data else (0, 0, 0)
            if edge in edges or fields not in ((0, 0, 0), (1, 1, 0)):
                raise Status("INVALID_VALUE")
            if fields[0] and not self.programmatic_edges:
                raise Status("NOT_SUPPORTED")
            edges[edge] = bool(fields[0])

    def cuGraphInstantiate(self, graph, flags):
        graph = self._get(graph, "graph")
        waits = {node: set() for node in graph.nodes}
        for source, target in graph.edges:
            waits[target].add(source)
        order = {}
        while waits:
            node = max(node for node, sources in waits.items() if sources <= order.keys())
            order[node] = graph.nodes[node]
            del waits[node]
        return cu.CUgraphExec(self._new("executable", Graph(order, dict(graph.edges))))

    def cuGraphExecDestroy(self, executable):
        self._destroy(executable, "executable")

    def cuGraphExecKernelNodeSetParams(self, executable, node, params):
        nodes = self._get(executable, "executable").nodes
        assert int(node) in nodes
        nodes[int(node)] = self._node(params)

    def cuGraphLaunch(self, executable, stream):
        assert int(stream) not in self.captured
        actions = list(self._get(executable, "executable").nodes.values())
        self.enqueue(stream, lambda: [action() for action in actions])
