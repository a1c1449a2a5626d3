// Loads and stores of whole words, and arithmetic on their four bytes.
#pragma once
#include "common.cuh"

// Each hexadecimal digit of CHOICE, from the lowest up, picks one of the eight bytes of `low` and `high`.
template <int CHOICE> INLINE uint32 pick_bytes(uint32 low, uint32 high) { return __byte_perm(low, high, CHOICE); }
INLINE int dot_bytes(uint32 a, uint32 b, int sum) { return __dp4a(int(a), int(b), sum); }

template <class T, int N> INLINE uint32 word(const Vector<T, N>& v, int i) { return v.w[i]; }

// Every word is `padding` where the piece is not inside. With a predicate in place of a branch, addresses share their base.
template <class T, int N> INLINE void load_or_fill(Vector<T, N>& v, Piece from, uint32 padding) {
  int inside = from.inside;
  UNROLL for (uint32& each : v.w) each = padding;
  if constexpr (Vector<T, N>::WORDS == 4)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(v.w[0]), "+r"(v.w[1]), "+r"(v.w[2]), "+r"(v.w[3]) : "l"(from.address), "r"(inside));
  else if constexpr (Vector<T, N>::WORDS == 2)
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
                 : "+r"(v.w[0]), "+r"(v.w[1]) : "l"(from.address), "r"(inside));
  else
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }" : "+r"(v.w[0]) : "l"(from.address), "r"(inside));
}

template <class T, int N> INLINE void put_shared(uint32 to, const float (&x)[N]) {
  Vector<T, N> v;
  pack(v, x);
  if constexpr (Vector<T, N>::WORDS == 4)
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" :: "r"(to), "r"(v.w[0]), "r"(v.w[1]), "r"(v.w[2]), "r"(v.w[3]));
  else if constexpr (Vector<T, N>::WORDS == 2)
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" :: "r"(to), "r"(v.w[0]), "r"(v.w[1]));
  else
    asm volatile("st.shared.u32 [%0], %1;" :: "r"(to), "r"(v.w[0]));
}
