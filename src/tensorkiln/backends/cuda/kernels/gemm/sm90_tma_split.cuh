// A low-latency split-K GEMM for sm_90a whose operands are plain matrices. A block has one tile, and streams its share of
// K through a ring buffer, so that K may be longer than shared memory holds.
//
// Blocks start while earlier kernels still run. Until their inputs are ready, one thread loads the first weights into
// the ring through TMA, and brings the rest into L2.
#pragma once
#include "split_tile.cuh"
#include "tma.cuh"

template <class S> struct Block {
  static constexpr int SLOT_BYTES = (S::M + S::PRODUCTS * S::N) * 128;

  const S& step;
  SplitTile<S>& split;
  uint32 memory;
  Ring<S::SLOTS> ring;

  INLINE uint32 slot() const { return memory + ring.slot * SLOT_BYTES; }
  INLINE int byte(int chunk) const { return (split.part * S::CHUNKS + chunk) * 128; }

  INLINE void copy_left(int chunk) const {
    copy_tile(slot(), step.left_map(), ring.full(), byte(chunk), split.tile.m, step.left_start());
  }

  INLINE void copy_right(int chunk) const {
    expect(ring.full(), SLOT_BYTES);
    UNROLL for (int p = 0; p < S::PRODUCTS; ++p)
      copy_permuted_tile<1>(slot() + (S::M + p * S::N) * 128, step.right_map(p), ring.full(), byte(chunk), split.tile.n / (4 * S::V));
  }

  INLINE void copy_weights() {
    prefetch(step.left_map());
    for (int chunk = 0; chunk < S::SLOTS; ++chunk) copy_right(chunk), ring.advance();
    for (int chunk = S::SLOTS; chunk < S::CHUNKS; ++chunk)
      UNROLL for (int p = 0; p < S::PRODUCTS; ++p) prefetch_permuted_tile(step.right_map(p), byte(chunk), split.tile.n / (4 * S::V));
  }

  INLINE void copy_the_rest() {
    UNROLL for (int chunk = 0; chunk < S::SLOTS; ++chunk) copy_left(chunk), ring.advance();
    ring.parity = 0;
#pragma unroll 1
    for (int chunk = S::SLOTS; chunk < S::CHUNKS; ++chunk) {
      wait(ring.empty(), ring.parity);
      copy_right(chunk), copy_left(chunk), ring.advance();
    }
  }

  INLINE void multiply(Sums<S>* sums) {
    uint32 last = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < S::CHUNKS; ++chunk) {
      wait(ring.full(), ring.parity);
      begin_mmas();
      UNROLL for (int p = 0; p < S::PRODUCTS; ++p)
        multiply_tap<S>(sums[p], (slot() + split.warp / 4 * 64 * 128) / 16, (slot() + (S::M + p * S::N) * 128) / 16, 0, chunk > 0);
      commit_mmas();
      if constexpr (S::SLOTS < S::CHUNKS) {
        wait_for_mmas<1>();
        if (chunk > 0) arrive_as_warp(last);
      }
      last = ring.empty();
      ring.advance();
    }
    UNROLL for (int p = 0; p < S::PRODUCTS; ++p) wait_for_sums(sums[p]);
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ char memory[];
  uint32 slots = (__cvta_generic_to_shared(memory) + 1023) & ~1023u, inboxes = slots + S::SLOTS * Block<S>::SLOT_BYTES;
  uint32 barriers = inboxes + S::INBOX_BYTES;
  SplitTile<S> split(step, inboxes, barriers + S::SLOTS * 16);
  Block<S> block{step, split, slots, {barriers}};
  if (threadIdx.x < 2 * S::SLOTS) start_barrier(barriers + threadIdx.x * 8, threadIdx.x % 2 ? 4 * S::GROUPS : 1);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  split.start_barriers();
  if (split.warp == 4 * S::GROUPS) {
    bool copies = threadIdx.x % 32 == 0;
    if (copies) block.copy_weights();
    __syncwarp();
    split.wait_for_cluster();
    start_next_kernel();
    wait_for_inputs();
    if (copies) block.copy_the_rest();
  } else {
    split.read_constants();
    split.wait_for_cluster();
    start_next_kernel();
    wait_for_inputs();
    split.read_inputs();
    Sums<S> sums[S::PRODUCTS];
    block.multiply(sums);
    split.finish(sums);
  }
}
