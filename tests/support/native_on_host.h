// Plain forms of common.cuh.
#define INLINE inline
#define UNROLL
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __cluster_dims__(blocks)

typedef signed char int8;
typedef unsigned char uint8;
typedef int int32;
typedef unsigned uint32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
typedef _Float16 float16;

extern "C" float expf(float), erff(float), tanhf(float), log1pf(float), rintf(float), floorf(float);
extern "C" float fminf(float, float), fmaxf(float, float), fmaf(float, float, float), fabsf(float);

struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  bfloat16(float x) {
    uint32 wide = __builtin_bit_cast(uint32, x);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32(bits) << 16); }
};

struct float8_e4m3fn {
  uint8 bits;
  float8_e4m3fn() = default;
  float8_e4m3fn(float x) {
    float size = fminf(fabsf(x), 448);
    int exponent = __builtin_ilogbf(fmaxf(size, 1.f / 64));
    bits = x != x ? 127 : (exponent + 6) * 8 + int(rintf(__builtin_ldexpf(size, 3 - exponent))) + 128 * (x < 0);
  }
  operator float() const {
    int exponent = bits >> 3 & 15;
    float size = __builtin_ldexpf(bits % 8 + 8 * (exponent > 0), (exponent ? exponent : 1) - 10);
    return bits % 128 == 127 ? __builtin_nanf("") : bits < 128 ? size : -size;
  }
};

template <class T> float rounded(float x) { return T(x); }

struct Piece {
  const void* address;
  bool inside;
};

struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
unsigned shared_bytes;

extern "C" void configure(int blocks, int threads, int shared) {
  blockIdx.x = 0, gridDim.x = blocks, blockDim.x = threads, shared_bytes = shared;
}

inline void start_next_kernel() {}
inline int opaque(int x) { return x; }
inline void prefetch_to_l2(const void* p) { *(const volatile char*)p; }
inline void wait_for_inputs() {}
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int quotient(int a, int b) { return uint32(a) / uint32(b); }
inline int modulus(int a, int b) { return uint32(a) % uint32(b); }
template <int B> int quotient(int a) { return quotient(a, B); }
template <int B> int modulus(int a) { return modulus(a, B); }
inline int floor_divide(int a, int b) { return a / b - (a % b < 0); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float16 narrow(float x) { return x; }
inline float widen(float16 x) { return x; }
inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return -larger(-a, -b); }
inline float level(float x) { return rintf(fminf(fmaxf(x, -128), 127)); }
inline int8 saturate(float x) { return level(x); }
inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
inline float quick_exp2(float x) { return __builtin_exp2f(x); }
inline float quick_tanh(float x) { return tanhf(x); }
inline float mish(float x) { return x * tanhf(log1pf(expf(x))); }
template <class T> T read(const T* p) { return *p; }
inline float read(const bfloat16* p) { return *p; }
inline float read(const float8_e4m3fn* p) { return *p; }
template <class T, class U> void write(T* p, U x) { *p = x; }

template <int BYTES> void require_aligned(const void* p) {
  if (uint64(p) % (BYTES < 16 ? BYTES : 16)) __builtin_trap();
}

template <class T, int N> struct Vector {
  T all[N];
  void load(const T* p) {
    require_aligned<sizeof all>(p);
    __builtin_memcpy(all, p, sizeof all);
  }
  void stream(const T* p) { load(p); }
  void store(T* p, bool wanted) const {
    if (wanted) require_aligned<sizeof all>(p), __builtin_memcpy(p, all, sizeof all);
  }
  void clear() { __builtin_memset(all, 0, sizeof all); }
};

template <class T, int N> T element(const Vector<T, N>& v, int i) { return v.all[i]; }
template <int N> float real_element(const Vector<int8, N>& v, int i) { return v.all[i]; }

template <class T, int N> void pack(Vector<T, N>& v, const float (&x)[N]) {
  for (int i = 0; i < N; ++i) v.all[i] = __is_same(T, int8) ? level(x[i]) : x[i];
}

template <class T, int N> void put(T* p, const float (&x)[N], bool wanted) {
  Vector<T, N> v;
  pack(v, x);
  v.store(p, wanted);
}
