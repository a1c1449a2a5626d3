// Device functions for generated GEMM code.
// A value of a narrow float type is held as a float, and converted where it meets memory.
#pragma once

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define IF_FIRST(instruction) "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction " }"

typedef signed char int8;
typedef unsigned char uint8;
typedef short int16;
typedef unsigned short uint16;
typedef int int32;
typedef unsigned uint32;
typedef long long int64;
typedef unsigned long long uint64;
typedef float float32;
struct float16 {
  uint16 bits;
};
struct bfloat16 {
  uint16 bits;
};
struct float8_e4m3fn {
  uint8 bits;
};

// Sixteen bytes of an operand. Where `inside` is false nothing is read, and padding takes their place.
struct Piece {
  const void* address;
  bool inside;
};

// Programmatic dependent launch: a kernel may start early, and waits here until those before it have ended.
INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the graph start.
INLINE void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Hides how a value was computed, so that the compiler keeps it, and does not compute it again inside a loop.
INLINE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

INLINE void prefetch_to_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }

INLINE int quotient(int a, int b) { return uint32(a) / uint32(b); }
INLINE int modulus(int a, int b) { return uint32(a) % uint32(b); }

// Division by multiplication (Granlund and Montgomery, 1994). A dividend below 2^31 needs no correction step,
// which the compiler cannot know.
template <uint32 B> INLINE int quotient(int a) {
  if constexpr ((B & (B - 1)) == 0) {
    return uint32(a) / B;
  } else {
    constexpr int SHIFT = [] { int bits = 0; while (B >> bits > 1) ++bits; return bits; }();
    return __umulhi(a, uint32((1ull << (32 + SHIFT)) / B + 1)) >> SHIFT;
  }
}

template <uint32 B> INLINE int modulus(int a) { return a - quotient<B>(a) * int(B); }
INLINE int floor_divide(int a, int b) { return a / b - (a % b < 0); }

INLINE float widen(uint16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

INLINE uint16 narrow(float x) {
  uint16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

INLINE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

INLINE float smaller(float a, float b) { return -larger(-a, -b); }

// Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
constexpr float ROUNDER = 12582912.f;
INLINE float level(float x) { return __fadd_rn(__fadd_rn(fminf(fmaxf(x, -128.f), 127.f), ROUNDER), -ROUNDER); }
INLINE int8 saturate(float x) { return __float_as_int(__fadd_rn(fminf(fmaxf(x, -128.f), 127.f), ROUNDER)); }

INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float sigmoid(float x) { return quick_reciprocal(1.f + quick_exp2(x * -1.4426950408889634f)); }
INLINE float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

INLINE float mish(float x) {
  float e = quick_exp2(fminf(x * 1.4426950408889634f, 30.f)), n = e * (e + 2.f);
  return x * n * quick_reciprocal(n + 2.f);
}

template <class T> INLINE T read(const T* p) { return *p; }
INLINE float read(const float16* p) { return widen(p->bits); }
template <class T, class U> INLINE void write(T* p, U x) { *p = x; }
INLINE void write(float16* p, float x) { p->bits = narrow(x); }

// Two values, with the first in the low bits. Both round to nearest even, and FP8 saturates.
INLINE uint32 bfloat16_pair(float first, float second) {
  uint32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
  return bits;
}

INLINE uint16 float8_pair(float first, float second) {
  uint16 bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
  return bits;
}

INLINE float float8_of_pair(uint16 bits, int i) {
  uint32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bits));
  return widen(halves >> i * 16);
}

INLINE float read(const bfloat16* p) { return __uint_as_float(uint32(p->bits) << 16); }
INLINE float read(const float8_e4m3fn* p) { return float8_of_pair(p->bits, 0); }
INLINE void write(bfloat16* p, float x) { p->bits = bfloat16_pair(x, 0); }
INLINE void write(float8_e4m3fn* p, float x) { p->bits = float8_pair(x, 0); }

template <class T> INLINE float rounded(float x) {
  T held;
  write(&held, x);
  return read((const T*)&held);
}

// N neighbouring elements, moved in as few accesses as can be. They fill whole words.
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  static constexpr int WORDS = N * sizeof(T) / 4;
  uint32 w[WORDS];

  // The statements are volatile so that no read moves ahead of the wait for the kernel before.
  INLINE void load(const T* p) {
    if constexpr (WORDS >= 4) {
      UNROLL for (int i = 0; i < WORDS; i += 4)
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3]) : "l"((const uint32*)p + i));
    } else if constexpr (WORDS == 2) {
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(p));
    } else {
      asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(p));
    }
  }

  // For data that is read once, so that it does not push scales and biases out of L1.
  INLINE void stream(const T* p) {
    if constexpr (WORDS == 4) {
      asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(p));
    } else {
      load(p);
    }
  }

  INLINE void clear() { UNROLL for (int i = 0; i < WORDS; ++i) w[i] = 0; }

  // A predicate, unlike a branch, lets the arithmetic of several rows overlap.
  INLINE void store(T* p, int wanted) const {
    if constexpr (WORDS >= 4) {
      UNROLL for (int i = 0; i < WORDS; i += 4)
        asm volatile(IF_FIRST("st.global.v4.u32 [%1], {%2, %3, %4, %5};")
                     :: "r"(wanted), "l"((uint32*)p + i), "r"(w[i]), "r"(w[i + 1]), "r"(w[i + 2]), "r"(w[i + 3]));
    } else if constexpr (WORDS == 2) {
      asm volatile(IF_FIRST("st.global.v2.u32 [%1], {%2, %3};") :: "r"(wanted), "l"(p), "r"(w[0]), "r"(w[1]));
    } else {
      asm volatile(IF_FIRST("st.global.u32 [%1], %2;") :: "r"(wanted), "l"(p), "r"(w[0]));
    }
  }
};

template <int N> INLINE float element(const Vector<float32, N>& v, int i) { return __uint_as_float(v.w[i]); }
template <int N> INLINE float element(const Vector<float16, N>& v, int i) { return widen(v.w[i / 2] >> i % 2 * 16); }
template <int N> INLINE int8 element(const Vector<int8, N>& v, int i) { return v.w[i / 4] >> i % 4 * 8; }

template <int N> INLINE float element(const Vector<bfloat16, N>& v, int i) {
  return __uint_as_float(i % 2 ? v.w[i / 2] & 0xffff0000 : v.w[i / 2] << 16);
}

template <int N> INLINE float element(const Vector<float8_e4m3fn, N>& v, int i) {
  return float8_of_pair(v.w[i / 4] >> i / 2 % 2 * 16, i % 2);
}

// Both instructions run on the multiply units, which the rest of an epilogue leaves idle.
template <int N> INLINE float real_element(const Vector<int8, N>& v, int i) {
  return __fadd_rn(__int_as_float(__dp4a(int(v.w[i / 4]), 1 << i % 4 * 8, 0x4B400000)), -ROUNDER);
}

template <int N> INLINE void pack(Vector<float32, N>& v, const float (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) v.w[i] = __float_as_uint(x[i]);
}

template <int N> INLINE void pack(Vector<float16, N>& v, const float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i += 2) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(v.w[i / 2]) : "f"(x[i]), "f"(x[i + 1]));
#else
    v.w[i / 2] = narrow(x[i]) | uint32(narrow(x[i + 1])) << 16;
#endif
  }
}

template <int N> INLINE void pack(Vector<bfloat16, N>& v, const float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i += 2) v.w[i / 2] = bfloat16_pair(x[i], x[i + 1]);
}

template <int N> INLINE void pack(Vector<float8_e4m3fn, N>& v, const float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i += 4)
    v.w[i / 4] = float8_pair(x[i], x[i + 1]) | uint32(float8_pair(x[i + 2], x[i + 3])) << 16;
}

// Rounds to nearest even and saturates.
template <int N> INLINE void pack(Vector<int8, N>& v, const float (&x)[N]) {
  UNROLL for (int i = 0; i < N; i += 4)
    asm("{ .reg .s32 a, b, c, d; .reg .b32 t;"
        "cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;"
        "cvt.pack.sat.s8.s32.b32 t, d, c, 0; cvt.pack.sat.s8.s32.b32 %0, b, a, t; }"
        : "=r"(v.w[i / 4]) : "f"(x[i]), "f"(x[i + 1]), "f"(x[i + 2]), "f"(x[i + 3]));
}

template <class T, int N> INLINE void put(T* p, const float (&x)[N], bool wanted) {
  Vector<T, N> v;
  pack(v, x);
  v.store(p, wanted);
}
