// Asynchronous copies of 16 bytes from global to shared memory, from sm_80 on.
#pragma once
#include "common.cuh"

// Padding is copied too: a plain store would need a fence, which waits for every read in flight.
template <uint32 WORD> __device__ uint4 padding = {WORD, WORD, WORD, WORD};

template <int PADDING> INLINE void pad(uint32 to) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" :: "r"(to), "l"(&padding<(PADDING & 255) * 0x01010101u>));
}

#define COPY_WITH(hint)                                                                                             \
  if constexpr (PADDING == 0)                                                                                       \
    asm volatile("cp.async.cg.shared.global" hint " [%0], [%1], 16, %2;"                                            \
                 :: "r"(to), "l"(from.address), "r"(from.inside ? 16 : 0));                                         \
  else                                                                                                              \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global" hint " [%0], [%1], 16;"       \
                 "@!p cp.async.ca.shared.global [%0], [%3], 16; }"                                                  \
                 :: "r"(to), "l"(from.address), "r"(int(from.inside)), "l"(&padding<(PADDING & 255) * 0x01010101u>))

// All the BLOCK bytes around a piece will be wanted soon, so a miss in L2 may fetch them together.
template <int PADDING, int BLOCK = 16> INLINE void copy(uint32 to, Piece from) {
  if constexpr (BLOCK >= 256) {
    COPY_WITH(".L2::256B");
  } else if constexpr (BLOCK >= 128) {
    COPY_WITH(".L2::128B");
  } else {
    COPY_WITH("");
  }
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last PENDING.
template <int PENDING> INLINE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
