"""Hands the calls that libkiln makes of the stand-in libcuda to whichever `FakeDriver` is in force.

Numbers and structs are read through cuda-bindings' own types, so libkiln's copies of them are tested too.
"""

import ctypes as c
import traceback

import numpy as np
from cuda.bindings import driver as cu

from tests.support.fake_driver import BINDINGS_NAMES, view

HOOK = c.CFUNCTYPE(c.c_int, c.c_char_p, c.POINTER(c.c_uint64))
ERROR_NAMES = {int(status): c.create_string_buffer(status.name.encode()) for status in cu.CUresult}
add_edges = BINDINGS_NAMES.get("cuGraphAddDependencies", "cuGraphAddDependencies")


def first(address):
    return [int(view(address, 1, np.uint64)[0])]


def node_parameters(address):
    parameters = cu.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
    assert not (parameters.extra or int(parameters.kern) or int(parameters.ctx))
    return parameters


# For each function, a letter for each argument: `i` and `p` receive an int and a pointer, and `.` is
# passed on. A function in place of a letter converts the argument.
SIGNATURES = {
    **dict.fromkeys(
        ["cuInit", "cuCtxPushCurrent", "cuMemFree", "cuModuleUnload", "cuStreamSynchronize"], "."
    ),
    **dict.fromkeys(["cuStreamDestroy", "cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy"], "."),
    **dict.fromkeys(["cuDriverGetVersion", "cuDeviceGetCount", "cuCtxGetDevice"], "i"),
    **dict.fromkeys(["cuCtxGetCurrent", "cuCtxPopCurrent"], "p"),
    **dict.fromkeys(["cuDevicePrimaryCtxRetain", "cuMemAlloc", "cuStreamCreate", "cuEventCreate"], "p."),
    **dict.fromkeys(["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"], "...."),
    "cuEventSynchronize": ".",
    "cuEventRecord": "..",
    "cuCtxSynchronize": "",
    "cuDeviceGet": "i.",
    "cuDeviceGetAttribute": ["i", cu.CUdevice_attribute, "."],
    "cuStreamIsCapturing": ".i",
    "cuStreamWaitEvent": "...",
    "cuModuleLoadData": ["p", c.string_at],
    "cuModuleGetFunction": ["p", ".", c.string_at],
    "cuFuncSetAttribute": [".", cu.CUfunction_attribute, "."],
    "cuLaunchKernel": "." * 11,
    "cuTensorMapEncodeTiled": "." * 12,
    "cuGraphCreate": "p.",
    "cuGraphAddKernelNode": ["p", ".", ".", ".", node_parameters],
    "cuGraphAddDependencies_v2": [".", first, first, lambda at: [cu.CUgraphEdgeData(_ptr=at)], "."],
    "cuGraphInstantiate": "p..",
    "cuGraphExecKernelNodeSetParams": [".", ".", node_parameters],
    "cuGraphLaunch": "..",
}


def call(name, args):
    if name == "cuGetErrorName":
        view(args[1], 1, np.uint64)[0] = c.addressof(ERROR_NAMES[args[0]])
        return 0
    if name == "cuGraphAddDependencies":
        return getattr(cu, add_edges)(args[0], first(args[1]), first(args[2]), None, args[3])[0]
    if name == "cuPointerGetAttributes":
        keys = [cu.CUpointer_attribute(int(key)) for key in view(args[1], args[0], np.int32)]
        status, *results = cu.cuPointerGetAttributes(args[0], keys, args[3])
        values = [] if status else results[0]
        for key, place, value in zip(keys, view(args[2], args[0], np.uint64), values, strict=False):
            view(int(place), 1, np.int64 if "RANGE" in key.name else np.int32)[0] = int(value)
        return status
    given = list(zip(SIGNATURES[name], args, strict=False))
    passed = (arg if kind == "." else kind(arg) for kind, arg in given if kind not in ("i", "p"))
    status, *results = getattr(cu, add_edges if name.endswith("_v2") else name)(*passed)
    for (kind, place), value in zip([each for each in given if each[0] in ("i", "p")], results, strict=False):
        view(place, 1, np.int32 if kind == "i" else np.uint64)[0] = int(value)
    return status


class Bridge:
    """Once it is made, the process has that libcuda for good. `faults` has what the fake driver raised."""

    def __init__(self, library):
        self.faults = []
        self._hook = HOOK(self._forward)
        c.CDLL(str(library)).stand_in_set_hook(self._hook)

    def _forward(self, name, args):
        try:
            return int(call(name.decode(), args))
        except Exception:
            self.faults.append(traceback.format_exc())
            return int(cu.CUresult.CUDA_ERROR_UNKNOWN)
