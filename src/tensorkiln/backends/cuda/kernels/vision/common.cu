// What the kernels of `predict` share. Each takes one struct by value, whose fields are all eight bytes wide.
// Every loop strides over its block or its grid, so that any size of either gives the same result.
#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define ROLLED _Pragma("unroll 1")
#define OVER_BLOCK(i, count) ROLLED for (int64 i = threadIdx.x; i < (count); i += blockDim.x)
#define OVER_GRID(i, count) \
  ROLLED for (int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += int64(gridDim.x) * blockDim.x)

typedef unsigned char uint8;
typedef long long int64;
typedef unsigned long long uint64;

// Where NumPy rounds a product, so must these kernels. The compiler fuses no such product into a sum.
DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
DEVICE double times(double a, double b) { return __dmul_rn(a, b); }
DEVICE int clamped(int x, int low, int high) { return x < low ? low : x > high ? high : x; }

DEVICE float widened(unsigned short bits) {
  const unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  const float size = (bits & 0x7c00) == 0x7c00 ? __uint_as_float(rest | 0x7f800000u) : __uint_as_float(rest) * 0x1p112f;
  return __uint_as_float(__float_as_uint(size) | sign);
}

enum Type { FLOAT32, FLOAT16, UINT8, INT8, INT32, INT64 };

// One copy, so that the kernels stay small and quick to compile.
__device__ __noinline__ float converted(const char* p, int type) {
  if (type == FLOAT16) return widened(*(const unsigned short*)p);
  if (type == UINT8) return *(const uint8*)p;
  if (type == INT8) return *(const signed char*)p;
  return type == INT32 ? float(*(const int*)p) : float(*(const int64*)p);
}

// A part of an output, with up to three axes for each image. Strides are in bytes. Absent if it has no address.
struct View {
  const char* address;
  int64 type, image_stride, strides[3];

  // A loop that knows its type has no branch, and so has many loads in flight.
  template <bool IS_FLOAT32 = false> DEVICE float at(int64 image, int64 i, int64 j = 0, int64 k = 0) const {
    const char* p = address + image * image_stride + i * strides[0] + j * strides[1] + k * strides[2];
    return IS_FLOAT32 || type == FLOAT32 ? *(const float*)p : converted(p, type);
  }
};

// Every thread of the block gets all their values, joined.
template <class T, class Join> DEVICE T across_block(T x, Join join) {
  __shared__ T of_warps[32];
  for (int apart = (blockDim.x < 32 ? blockDim.x : 32) / 2; apart; apart /= 2) x = join(x, __shfl_xor_sync(~0u, x, apart));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) x = join(x, of_warps[warp]);
  return x;
}
