// Lets g++ compile the kernels of `predict`. Each block has one thread, and blocks run in turn.
#include <cmath>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__

struct Index { unsigned x; };
Index blockIdx, gridDim;
constexpr Index threadIdx{0}, blockDim{1};

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline unsigned atomicAdd(unsigned* to, unsigned x) { return (*to += x) - x; }
inline void __syncthreads() {}
template <class T> T __shfl_xor_sync(unsigned, T, int) { __builtin_trap(); }

// Blocks run last first, so that nothing may count on their order.
template <class Job> int launch(void (*kernel)(Job), const void* job, unsigned blocks) {
  gridDim.x = blocks;
  for (blockIdx.x = blocks; blockIdx.x--;) kernel(*(const Job*)job);
  return sizeof(Job);
}
