// A low-latency split-K GEMM for sm_90a: a block has one tile, and copies all its operands at once.
//
// With programmatic dependent launch, blocks start while earlier kernels still run. Until their inputs are
// ready, they load their weights and compute their addresses.
#pragma once
#include "split_tile.cuh"

template <class S> struct Block {
  static constexpr int PASSES = (S::LEFT_BYTES / 2048 + S::GROUPS - 1) / S::GROUPS;  // to copy one chunk
  typedef Rows<S::LEFT_WIDTH> Left;
  typedef Rows<S::RIGHT_WIDTH> Right;

  const S& step;
  Tile tile;
  int part, group;
  uint32 left_memory, right_memory, barriers;

  INLINE uint32 landed(int chunk) const { return barriers + chunk * 8; }

  INLINE void copy_right() const {
    int thread = threadIdx.x % 128, first = thread / Right::LANES, lane = thread % Right::LANES;
    int column = tile.n + column_of<S::V>(first);
#pragma unroll 1
    for (int slot = group; slot < S::CHUNKS * S::TAPS; slot += S::GROUPS) {
      uint32 to = right_memory + slot * S::RIGHT_BYTES + Right::place(thread);
      int chunk = part * S::CHUNKS + quotient<S::TAPS>(slot), tap = modulus<S::TAPS>(slot);
      UNROLL for (int row = 0; row < S::N; row += Right::PER_PASS, to += 2048)
        if (S::N % Right::PER_PASS == 0 || row + first < S::N)
          copy<0>(to, step.right(tile.batch, column + column_of<S::V>(row), chunk, tap, lane));
    }
  }

  INLINE uint32 left_place(int copy) const {
    return left_memory + copy / PASSES * S::LEFT_BYTES + (copy % PASSES * S::GROUPS + group) * 2048 +
           Left::place(threadIdx.x % 128);
  }

  // Fills in the padding, and finds where this thread's other pieces are. Returns a bit for each of those.
  INLINE uint32 plan_left(const void* (&sources)[S::CHUNKS * PASSES]) const {
    uint32 wanted = 0;
    UNROLL for (int i = 0; i < S::CHUNKS * PASSES; ++i) {
      int first = (i % PASSES * S::GROUPS + group) * Left::PER_PASS, thread = threadIdx.x % 128;
      Piece from = step.left(tile.batch, tile.m + first + thread / Left::LANES, part * S::CHUNKS + i / PASSES,
                             thread % Left::LANES);
      bool held = S::LEFT_BYTES % (2048 * S::GROUPS) == 0 || first < S::LEFT_ROWS;
      if (held & !from.inside) pad<S::PADDING>(left_place(i));
      wanted |= uint32(held & from.inside) << i;
      sources[i] = from.address;
      asm volatile("" : "+l"(sources[i]), "+r"(wanted));  // keeps the arithmetic ahead of the wait
    }
    return wanted;
  }

  INLINE void copy_left(const void* const* sources, uint32 wanted) const {
    UNROLL for (int i = 0; i < S::CHUNKS * PASSES; ++i) {
      asm volatile(IF_FIRST("cp.async.cg.shared.global [%1], [%2], 16;")
                   :: "r"(wanted & 1u << i), "r"(left_place(i)), "l"(sources[i]));
      if (i % PASSES == PASSES - 1) publish(landed(i / PASSES));
    }
  }

  INLINE void multiply(Sums<S>& sums, int begin, int end) const {
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      uint32 left = (left_memory + chunk * S::LEFT_BYTES + group * 64 * S::LEFT_WIDTH) / 16;
      wait(landed(chunk), 0);
      begin_mmas();
#pragma unroll S::TAPS <= 16 ? S::TAPS : 1
      for (int tap = 0; tap < S::TAPS; ++tap)
        multiply_tap<S>(sums, left, (right_memory + (chunk * S::TAPS + tap) * S::RIGHT_BYTES) / 16, tap, chunk > begin);
      commit_mmas();
    }
    wait_for_sums(sums);
  }

  INLINE void compute(SplitTile<S>& split) const {
    split.read_constants();
    const void* sources[S::CHUNKS * PASSES];
    uint32 wanted = plan_left(sources);
    split.wait_for_cluster();
    start_next_kernel();  // any sooner, and later kernels crowd onto a few SMs
    wait_for_inputs();
    copy_left(sources, wanted);
    split.read_inputs();
    Sums<S> sums[S::PRODUCTS];
    multiply(sums[0], 0, S::PRODUCTS > 1 ? S::MAIN_CHUNKS : S::CHUNKS);
    if constexpr (S::PRODUCTS > 1) multiply(sums[1], S::MAIN_CHUNKS, S::CHUNKS);
    split.finish(sums);
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ char memory[];
  uint32 left = (__cvta_generic_to_shared(memory) + 1023) & ~1023u, right = left + S::CHUNKS * S::LEFT_BYTES;
  uint32 inboxes = right + S::CHUNKS * S::TAPS * S::RIGHT_BYTES, barriers = inboxes + S::INBOX_BYTES;
  SplitTile<S> split(step, inboxes, barriers + S::CHUNKS * 8);
  Block<S> block{step, split.tile, split.part, S::GROUPS > 1 ? split.warp / 4 : 0, left, right, barriers};
  if (threadIdx.x < S::CHUNKS) start_barrier(block.landed(threadIdx.x), 128 * S::GROUPS);
  split.start_barriers();
  block.copy_right();
  block.compute(split);
}
