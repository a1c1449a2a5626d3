// What the main loops for sm_90a share: mbarriers, and warpgroup MMAs (`wgmma`).
//
// With a halo, the left operand is a run of pixels with their neighbours, and each tap of the window reads it
// from another first row. That works because the hardware swizzles addresses, not offsets in a tile.
#pragma once
#include "cp_async.cuh"
#include "tiling.cuh"

INLINE void start_barrier(uint32 barrier, uint32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

INLINE void wait(uint32 barrier, uint32 parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}

INLINE void arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives, and makes the barrier wait for so many bytes of copies too.
INLINE void expect(uint32 barrier, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's copies have landed.
INLINE void publish(uint32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

// A producer warpgroup gives up registers, and the consumers take them. COUNT is what each thread then has.
template <int COUNT> INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

template <int SLOTS> struct Ring {
  uint32 barriers, slot = 0, parity = 0;
  INLINE uint32 full() const { return barriers + slot * 16; }
  INLINE uint32 empty() const { return full() + 8; }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
  INLINE void advance(uint32 count) { parity ^= (slot + count) / SLOTS % 2, slot = (slot + count) % SLOTS; }
};

// The same place in the shared memory of another block of the cluster.
INLINE uint32 in_block(uint32 address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// Rows of WIDTH bytes. The 128 threads of a warpgroup fill 2048 bytes in one pass.
template <int WIDTH> struct Rows {
  static constexpr int LANES = WIDTH / 16, PER_PASS = 128 / LANES;
  static constexpr uint64 MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : WIDTH == 32 ? 3 : 0;

  static INLINE uint32 place(int thread) { return (thread ^ (thread >> 3 & (LANES - 1))) * 16; }

  // `second` is the distance to the second 16 bytes of an MMA's K, for rows that hold only the first.
  static INLINE uint64 descriptor(uint32 sixteenths, int second = 16) {
    return MODE << 62 | uint64(WIDTH / 2) << 32 | (sixteenths + (second / 16 << 16));
  }
};

INLINE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warpgroup's groups of MMAs but the last PENDING.
template <int PENDING> INLINE void wait_for_mmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// The scales and biases of a run of columns, as they wait in shared memory.
template <class S> struct alignas(16) Kept {
  typename S::Columns columns;
  uint4 gap;  // puts the four that a warp reads at once into different banks
};

template <class S> using Sums = typename S::Sum[S::SLABS][S::N / 2];

// `left` and `right` are addresses in units of 16 bytes. Unless `later`, the first tap overwrites the accumulators.
template <class S> INLINE void multiply_tap(Sums<S>& sums, uint32 left, uint32 right, int tap, bool later) {
  UNROLL for (int k = 0; k < S::RIGHT_WIDTH; k += 32)
    UNROLL for (int slab = 0; slab < S::SLABS; ++slab) {
      uint32 first = left + ((slab * 64 + S::shift(tap)) * S::LEFT_WIDTH + k) / 16;
      S::multiply(sums[slab], Rows<S::LEFT_WIDTH>::descriptor(first, S::gap(tap)),
                  Rows<S::RIGHT_WIDTH>::descriptor(right + k / 16), later || tap || k);
    }
}

// Keeps the compiler from reading an accumulator before the wait.
INLINE void pin(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
INLINE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

template <class Sum, int SLABS, int COUNT> INLINE void wait_for_sums(Sum (&sums)[SLABS][COUNT]) {
  wait_for_mmas<0>();
  UNROLL for (int slab = 0; slab < SLABS; ++slab)
    UNROLL for (int i = 0; i < COUNT; ++i) pin(sums[slab][i]);
}

// The accumulators of a thread's row `i` and its run `j` of columns: the main GEMM's, then the side GEMM's.
template <class S> INLINE void sums_of_run(typename S::Sum* to, const Sums<S>* sums, int i, int j) {
  UNROLL for (int e = 0; e < S::PRODUCTS * S::V; ++e)
    to[e] = sums[e / S::V][i / 2][(j * S::V + e % S::V) / 2 * 4 + i % 2 * 2 + e % 2];
}
