// Runs the threads of a kernel that has no barriers, one after another.
MAIN_LOOP

template <class S> void run(const S& step) {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) run_thread(step);
}
