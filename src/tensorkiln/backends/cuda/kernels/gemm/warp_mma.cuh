// The instructions of a warp's MMAs: `mma.sync`, and the moves through shared memory that feed it.
#pragma once
#include "common.cuh"

#define FLOAT_MMA(kind)                                                                                \
  asm("mma.sync.aligned." kind " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"      \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// 16 rows by 8 columns by 32 bytes of K, of the last argument's type. Turing does that in smaller
// instructions, on the same fragments.
template <bool TURING> INLINE void multiply(int (&d)[4], const uint32* a, const uint32* b, int8) {
  if constexpr (TURING) {
    UNROLL for (int i = 0; i < 4; ++i)
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
  } else {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

template <bool TURING> INLINE void multiply(float (&d)[4], const uint32* a, const uint32* b, float16) {
  if constexpr (TURING) {
    UNROLL for (int i = 0; i < 2; ++i)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  } else {
    FLOAT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  }
}

template <bool> INLINE void multiply(float (&d)[4], const uint32* a, const uint32* b, bfloat16) {
  FLOAT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

template <bool> INLINE void multiply(float (&d)[4], const uint32* a, const uint32* b, float8_e4m3fn) {
  FLOAT_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32");
}

INLINE void load_matrices(uint32 (&to)[4], uint32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
}

INLINE void store_shared(uint32 to, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}
