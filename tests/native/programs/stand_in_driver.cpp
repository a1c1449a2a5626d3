// A stand-in for libcuda.so.1, compiled against NVIDIA's cuda.h. With a hook, every call is handed to it.
// Without one, device memory is host memory and kernels do nothing.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

// cuda.h gives this name to a later form.
#undef cuGraphAddDependencies
extern "C" CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode*, const CUgraphNode*, size_t);

#include "cuda/driver.h"

namespace {

// libkiln declares the driver's functions itself. Each must have the arguments that cuda.h gives it.
template <class... Ours, class... Theirs>
constexpr bool agree(int (*)(Ours...), CUresult (*)(Theirs...)) {
    const auto pointee = [](auto value) -> size_t {
        using T = std::remove_pointer_t<decltype(value)>;
        if constexpr (std::is_scalar_v<T>) return sizeof(T);
        return 0;
    };
    return ((sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
             pointee(Ours()) == pointee(Theirs())) &&
            ...);
}
#define AGREE(name, ...) static_assert(agree(decltype(kiln::cuda::Driver::name)(), ::name));
KILN_CUDA_FUNCTIONS(AGREE)
AGREE(cuGraphAddDependencies_v2, )
static_assert(sizeof(kiln::cuda::KernelNode) == sizeof(CUDA_KERNEL_NODE_PARAMS));
static_assert(sizeof(kiln::cuda::TensorMap) == sizeof(CUtensorMap));
static_assert(sizeof(kiln::cuda::EdgeData) == sizeof(CUgraphEdgeData));

int (*hook)(const char* name, const uint64_t* args) = nullptr;
char object;  // every handle points here
std::mutex lock;
std::map<CUdeviceptr, size_t, std::greater<>>& allocations =
    *new std::map<CUdeviceptr, size_t, std::greater<>>;

template <class... Args>
CUresult forward(const char* name, Args... args) {
    const uint64_t words[] = {(uint64_t)args..., 0};
    return static_cast<CUresult>(hook(name, words));
}

template <class T>
void make(T** handle) {
    *handle = reinterpret_cast<T*>(&object);
}

void* host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult allocate(CUdeviceptr* address, size_t size) {
    if (size > size_t{1} << 28) return CUDA_ERROR_OUT_OF_MEMORY;
    const std::lock_guard<std::mutex> held(lock);
    allocations[*address = reinterpret_cast<CUdeviceptr>(std::calloc(size, 1))] = size;
    return CUDA_SUCCESS;
}

void release(CUdeviceptr address) {
    const std::lock_guard<std::mutex> held(lock);
    allocations.erase(address);
    std::free(host(address));
}

void describe(unsigned count, const CUpointer_attribute* keys, void** values, CUdeviceptr address) {
    const std::lock_guard<std::mutex> held(lock);
    const auto found = allocations.lower_bound(address);
    if (found == allocations.end() || address - found->first >= found->second) return;
    for (unsigned i = 0; i < count; ++i) {
        if (keys[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *static_cast<unsigned*>(values[i]) = CU_MEMORYTYPE_DEVICE;
        if (keys[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *static_cast<CUdeviceptr*>(values[i]) = found->first;
        if (keys[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE) *static_cast<size_t*>(values[i]) = found->second;
    }
}

int attribute(CUdevice_attribute key) {
    return key == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT       ? 132
           : key == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9
                                                                 : 0;
}

}  // namespace

extern "C" void stand_in_set_hook(decltype(hook) function) { hook = function; }

#define LIST(...) __VA_OPT__(, ) __VA_ARGS__
#define DEFINE(name, parameters, args, ...)        \
    CUresult name parameters {                     \
        if (hook) return forward(#name LIST args); \
        __VA_ARGS__;                               \
        return CUDA_SUCCESS;                       \
    }

// clang-format off
DEFINE(cuInit, (unsigned a), (a))
DEFINE(cuDriverGetVersion, (int* a), (a), *a = 13000)
DEFINE(cuGetErrorName, (CUresult a, const char** b), (a, b))
DEFINE(cuDeviceGetCount, (int* a), (a), *a = 1)
DEFINE(cuDeviceGet, (CUdevice* a, int b), (a, b), *a = b)
DEFINE(cuDeviceGetAttribute, (int* a, CUdevice_attribute b, CUdevice c), (a, b, c), *a = attribute(b))
DEFINE(cuDevicePrimaryCtxRetain, (CUcontext* a, CUdevice b), (a, b), make(a))
DEFINE(cuCtxGetCurrent, (CUcontext* a), (a), *a = nullptr)
DEFINE(cuCtxGetDevice, (CUdevice* a), (a), *a = 0)
DEFINE(cuCtxPushCurrent, (CUcontext a), (a))
DEFINE(cuCtxPopCurrent, (CUcontext* a), (a))
DEFINE(cuCtxSynchronize, (), ())
DEFINE(cuPointerGetAttributes, (unsigned a, CUpointer_attribute* b, void** c, CUdeviceptr d), (a, b, c, d),
       describe(a, b, c, d))
DEFINE(cuMemAlloc, (CUdeviceptr* a, size_t b), (a, b), return allocate(a, b))
DEFINE(cuMemFree, (CUdeviceptr a), (a), release(a))
DEFINE(cuMemcpyHtoDAsync, (CUdeviceptr a, const void* b, size_t c, CUstream d), (a, b, c, d),
       std::memcpy(host(a), b, c))
DEFINE(cuMemcpyDtoHAsync, (void* a, CUdeviceptr b, size_t c, CUstream d), (a, b, c, d),
       std::memcpy(a, host(b), c))
DEFINE(cuMemcpyDtoDAsync, (CUdeviceptr a, CUdeviceptr b, size_t c, CUstream d), (a, b, c, d),
       std::memmove(host(a), host(b), c))
DEFINE(cuStreamCreate, (CUstream* a, unsigned b), (a, b), make(a))
DEFINE(cuStreamDestroy, (CUstream a), (a))
DEFINE(cuStreamSynchronize, (CUstream a), (a))
DEFINE(cuStreamIsCapturing, (CUstream a, CUstreamCaptureStatus* b), (a, b), *b = CU_STREAM_CAPTURE_STATUS_NONE)
DEFINE(cuStreamBeginCapture, (CUstream a, CUstreamCaptureMode b), (a, b))
DEFINE(cuStreamEndCapture, (CUstream a, CUgraph* b), (a, b), make(b))
DEFINE(cuStreamWaitEvent, (CUstream a, CUevent b, unsigned c), (a, b, c))
DEFINE(cuEventCreate, (CUevent* a, unsigned b), (a, b), make(a))
DEFINE(cuEventDestroy, (CUevent a), (a))
DEFINE(cuEventRecord, (CUevent a, CUstream b), (a, b))
DEFINE(cuEventSynchronize, (CUevent a), (a))
DEFINE(cuModuleLoadData, (CUmodule* a, const void* b), (a, b), make(a))
DEFINE(cuModuleUnload, (CUmodule a), (a))
DEFINE(cuModuleGetFunction, (CUfunction* a, CUmodule b, const char* c), (a, b, c), make(a))
DEFINE(cuFuncSetAttribute, (CUfunction a, CUfunction_attribute b, int c), (a, b, c))
DEFINE(cuLaunchKernel, (CUfunction a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned f, unsigned g,
       unsigned h, CUstream i, void** j, void** k), (a, b, c, d, e, f, g, h, i, j, k))
DEFINE(cuTensorMapEncodeTiled, (CUtensorMap* a, CUtensorMapDataType b, cuuint32_t c, void* d, const cuuint64_t* e,
       const cuuint64_t* f, const cuuint32_t* g, const cuuint32_t* h, CUtensorMapInterleave i, CUtensorMapSwizzle j,
       CUtensorMapL2promotion k, CUtensorMapFloatOOBfill l), (a, b, c, d, e, f, g, h, i, j, k, l))
DEFINE(cuGraphCreate, (CUgraph* a, unsigned b), (a, b), make(a))
DEFINE(cuGraphDestroy, (CUgraph a), (a))
DEFINE(cuGraphAddKernelNode, (CUgraphNode* a, CUgraph b, const CUgraphNode* c, size_t d,
       const CUDA_KERNEL_NODE_PARAMS* e), (a, b, c, d, e), make(a))
DEFINE(cuGraphAddDependencies, (CUgraph a, const CUgraphNode* b, const CUgraphNode* c, size_t d), (a, b, c, d))
DEFINE(cuGraphAddDependencies_v2, (CUgraph a, const CUgraphNode* b, const CUgraphNode* c,
       const CUgraphEdgeData* d, size_t e), (a, b, c, d, e))
DEFINE(cuGraphInstantiate, (CUgraphExec* a, CUgraph b, unsigned long long c), (a, b, c), make(a))
DEFINE(cuGraphExecKernelNodeSetParams, (CUgraphExec a, CUgraphNode b, const CUDA_KERNEL_NODE_PARAMS* c), (a, b, c))
DEFINE(cuGraphExecDestroy, (CUgraphExec a), (a))
DEFINE(cuGraphLaunch, (CUgraphExec a, CUstream b), (a, b))
// clang-format on
