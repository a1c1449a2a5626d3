// The part of the CUDA driver's API that we call. libcuda is opened on demand, so no toolkit is needed.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/error.h"

namespace kiln::cuda {

using Result = int;
using Address = unsigned long long;

struct Context;
struct Stream;
struct Event;
struct Module;
struct Function;
struct Graph;
struct GraphNode;
struct GraphExec;

// CUDA_KERNEL_NODE_PARAMS_v2
struct KernelNode {
    Function* function;
    unsigned grid[3], block[3], shared_bytes;
    void** args;
    void** extra;
    void* kernel;
    Context* context;
};

// CUgraphEdgeData
struct EdgeData {
    unsigned char from_port, to_port, type, reserved[5];
};

// CUtensorMap
struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

// clang-format off
#define KILN_CUDA_FUNCTIONS(X) \
    X(cuInit, unsigned) \
    X(cuDriverGetVersion, int*) \
    X(cuGetErrorName, Result, const char**) \
    X(cuDeviceGetCount, int*) \
    X(cuDeviceGet, int*, int) \
    X(cuDeviceGetAttribute, int*, int, int) \
    X(cuDevicePrimaryCtxRetain, Context**, int) \
    X(cuCtxGetCurrent, Context**) \
    X(cuCtxGetDevice, int*) \
    X(cuCtxPushCurrent_v2, Context*) \
    X(cuCtxPopCurrent_v2, Context**) \
    X(cuCtxSynchronize, void) \
    X(cuPointerGetAttributes, unsigned, int*, void**, Address) \
    X(cuMemAlloc_v2, Address*, size_t) \
    X(cuMemFree_v2, Address) \
    X(cuMemcpyHtoDAsync_v2, Address, const void*, size_t, Stream*) \
    X(cuMemcpyDtoHAsync_v2, void*, Address, size_t, Stream*) \
    X(cuMemcpyDtoDAsync_v2, Address, Address, size_t, Stream*) \
    X(cuStreamCreate, Stream**, unsigned) \
    X(cuStreamDestroy_v2, Stream*) \
    X(cuStreamSynchronize, Stream*) \
    X(cuStreamIsCapturing, Stream*, int*) \
    X(cuStreamWaitEvent, Stream*, Event*, unsigned) \
    X(cuEventCreate, Event**, unsigned) \
    X(cuEventDestroy_v2, Event*) \
    X(cuEventRecord, Event*, Stream*) \
    X(cuEventSynchronize, Event*) \
    X(cuModuleLoadData, Module**, const void*) \
    X(cuModuleUnload, Module*) \
    X(cuModuleGetFunction, Function**, Module*, const char*) \
    X(cuFuncSetAttribute, Function*, int, int) \
    X(cuLaunchKernel, Function*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      Stream*, void**, void**) \
    X(cuTensorMapEncodeTiled, TensorMap*, int, uint32_t, void*, const uint64_t*, const uint64_t*, \
      const uint32_t*, const uint32_t*, int, int, int, int) \
    X(cuGraphCreate, Graph**, unsigned) \
    X(cuGraphDestroy, Graph*) \
    X(cuGraphAddKernelNode_v2, GraphNode**, Graph*, GraphNode* const*, size_t, const KernelNode*) \
    X(cuGraphAddDependencies, Graph*, GraphNode* const*, GraphNode* const*, size_t) \
    X(cuGraphInstantiateWithFlags, GraphExec**, Graph*, unsigned long long) \
    X(cuGraphExecKernelNodeSetParams_v2, GraphExec*, GraphNode*, const KernelNode*) \
    X(cuGraphExecDestroy, GraphExec*) \
    X(cuGraphLaunch, GraphExec*, Stream*)
// clang-format on

struct Driver {
#define KILN_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
    KILN_CUDA_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
    // Null before CUDA 12.3.
    Result (*cuGraphAddDependencies_v2)(Graph*, GraphNode* const*, GraphNode* const*, const EdgeData*,
                                        size_t);
    int version;  // 13000 for CUDA 13.0
};

// There is no driver or no GPU, which is no cause for a warning where the CPU will do.
struct NoGpu : Error {
    using Error::Error;
};

// The driver does not support a request, or does not accept its arguments.
struct Refused : Error {
    using Error::Error;
};

// Starts the driver, or raises an error that says why it cannot.
const Driver& driver();

[[noreturn]] void raise(const Driver& api, const char* function, Result result);

inline void check(const char* function, Result result) {
    if (result != 0) raise(driver(), function, result);
}

#define KILN_CUDA(function, ...) ::kiln::cuda::check(#function, ::kiln::cuda::driver().function(__VA_ARGS__))

}  // namespace kiln::cuda
