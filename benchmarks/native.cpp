// native ENGINE: the time to libkiln's first result, what a call adds to the launch of a graph, and the
// throughput of two contexts on two streams.
// benchmarks/native.py compiles and runs it. The engine must have fixed shapes, and run on the GPU alone.
#include <cuda.h>
#include <kiln.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <vector>

#define REQUIRE(call)                                                      \
    if (const int status = (call)) {                                       \
        std::printf("%s gave %d. %s\n", #call, status, kiln_last_error()); \
        std::exit(1);                                                      \
    }

using Clock = std::chrono::steady_clock;

static double microseconds_since(Clock::time_point start) {
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

static void* allocate(const kiln_tensor_info& info, size_t& bytes) {
    bytes = kiln_dtype_size(info.dtype);
    for (int axis = 0; axis < info.rank; ++axis) bytes *= info.shape[axis];
    CUdeviceptr address = 0;
    REQUIRE(cuMemAlloc(&address, bytes));
    REQUIRE(cuMemcpyHtoDAsync(address, std::vector<char>(bytes).data(), bytes, nullptr));
    return reinterpret_cast<void*>(address);
}

static kiln_context* bound_context(const kiln_engine* engine) {
    kiln_context* context;
    REQUIRE(kiln_context_create(engine, &context));
    size_t bytes = 0;
    for (size_t i = 0; const kiln_tensor_info* info = kiln_engine_input(engine, i); ++i) {
        const kiln_tensor tensor{allocate(*info, bytes), KILN_DEVICE, info->dtype, info->rank, info->shape};
        REQUIRE(kiln_context_set_input(context, info->name, &tensor));
    }
    for (size_t i = 0; const kiln_tensor_info* info = kiln_engine_output(engine, i); ++i) {
        void* data = allocate(*info, bytes);
        REQUIRE(kiln_context_set_output(context, info->name, data, bytes, KILN_DEVICE));
    }
    return context;
}

// The median time that the host spends in the call, with the GPU idle.
template <class Call>
static double host_time(CUstream stream, Call call) {
    std::vector<double> times(1000);
    for (double& time : times) {
        const Clock::time_point start = Clock::now();
        REQUIRE(call());
        time = microseconds_since(start);
        REQUIRE(cuStreamSynchronize(stream));
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

struct Lane {
    kiln_context* context;
    CUstream stream;
};

static double runs_a_second(const std::vector<Lane>& lanes) {
    constexpr size_t kRuns = 1000;
    const Clock::time_point start = Clock::now();
    for (size_t run = 0; run < kRuns; ++run) {
        const Lane& lane = lanes[run % lanes.size()];
        REQUIRE(kiln_context_enqueue(lane.context, lane.stream));
    }
    REQUIRE(cuCtxSynchronize());
    return 1e6 * kRuns / microseconds_since(start);
}

int main(int, char** argv) {
    CUcontext gpu;
    CUstream stream;
    REQUIRE(cuInit(0));
    REQUIRE(cuDevicePrimaryCtxRetain(&gpu, 0));
    REQUIRE(cuCtxPushCurrent(gpu));
    REQUIRE(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

    const Clock::time_point start = Clock::now();
    const std::clock_t processor_start = std::clock();
    kiln_options options = KILN_OPTIONS_INIT;
    options.device = "cuda";
    kiln_engine* engine;
    REQUIRE(kiln_engine_load(argv[1], &options, &engine));
    kiln_context* context = bound_context(engine);
    REQUIRE(kiln_context_run(context));
    std::printf("First result: %.0f ms, and %.0f ms of CPU time\n", microseconds_since(start) / 1000,
                1000.0 * static_cast<double>(std::clock() - processor_start) / CLOCKS_PER_SEC);

    CUgraph graph;
    CUgraphExec bare;
    REQUIRE(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    REQUIRE(kiln_context_enqueue(context, stream));
    REQUIRE(cuStreamEndCapture(stream, &graph));
    REQUIRE(cuGraphInstantiate(&bare, graph, 0));
    const double launch = host_time(stream, [&] { return cuGraphLaunch(bare, stream); });
    const double call = host_time(stream, [&] { return kiln_context_enqueue(context, stream); });
    std::printf("A call: %.2f µs, which is %.2f more than cuGraphLaunch of the same kernels\n", call,
                call - launch);

    Lane second{bound_context(engine), nullptr};
    REQUIRE(cuStreamCreate(&second.stream, CU_STREAM_NON_BLOCKING));
    REQUIRE(kiln_context_run(second.context));
    const double one = runs_a_second({{context, stream}}), two = runs_a_second({{context, stream}, second});
    std::printf("Two contexts: %.0f runs a second, %.2f times one's\n", two, two / one);
}
