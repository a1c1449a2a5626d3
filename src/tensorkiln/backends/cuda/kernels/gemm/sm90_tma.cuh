// A persistent GEMM for sm_90a whose operands are plain matrices, so that one thread can load them through TMA.
//
// The two blocks of a cluster have neighbouring tiles. Each loads half of the operand that they share, and multicasts it.
// With S::PING_PONG, two consumer warpgroups have a tile each and take turns on the tensor cores, so that one's epilogue
// runs during the other's MMAs. Otherwise all of them share a tile. A dual GEMM's products share their left operand.
#pragma once
#include "tma.cuh"

template <class S> struct Block {
  static constexpr int RUNS = S::N / (4 * S::V), CLUSTER = S::ROW_BLOCKS * S::COLUMN_BLOCKS;
  static constexpr int SHARERS = S::PING_PONG ? 1 : S::GROUPS;  // the warpgroups of one tile
  static constexpr int ROWS = SHARERS * S::SLABS * 64, LEFT_BYTES = ROWS * 128, SLOT_BYTES = LEFT_BYTES + S::PRODUCTS * S::N * 128;

  // A finished run frees its accumulators. Where that makes room, the epilogue reads two runs for each that it finishes.
  static constexpr int STRIDE = sizeof(typename S::Fetched) <= 4 * S::PRODUCTS * S::V ? 2 : 1;

  static_assert(2 * 4 * RUNS * sizeof(Kept<S>) <= S::KEPT_BYTES);  // for two tiles

  const S& step;
  Kept<S>* kept;
  uint32 memory;
  Ring<S::SLOTS> ring;
  Ring<2> kepts;

  INLINE Tile tile_of(int number) const {
    Tile tile = tile_at(step, number / S::ROW_BLOCKS);
    tile.m += blockIdx.x % S::ROW_BLOCKS * ROWS;
    return tile;
  }

  INLINE void copy_operands() {
    prefetch(step.left_map()), prefetch(step.right_map(0));
    int rank = blockIdx.x % CLUSTER;
    int row = rank % S::COLUMN_BLOCKS * (ROWS / S::COLUMN_BLOCKS), column = rank % S::ROW_BLOCKS * (S::N / S::ROW_BLOCKS);
    wait_for_inputs();
    start_next_kernel();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_of(number);
#pragma unroll 1
      for (int chunk = 0; chunk < S::MAIN_CHUNKS; ++chunk) {
        uint32 to = memory + ring.slot * SLOT_BYTES;
        wait(ring.empty(), ring.parity ^ 1);
        expect(ring.full(), SLOT_BYTES);
        copy_tile<S::COLUMN_BLOCKS>(to + row * 128, step.left_map(), ring.full(), chunk * 128, tile.m + row, step.left_start());
        UNROLL for (int p = 0; p < S::PRODUCTS; ++p)
          copy_permuted_tile<S::ROW_BLOCKS>(to + LEFT_BYTES + (p * S::N + column) * 128, step.right_map(p), ring.full(), chunk * 128,
                                            (tile.n + column) / (4 * S::V));
        ring.advance();
      }
    }
    // The block must outlive the other one's last arrivals at its barriers.
    for (int slot = 0; CLUSTER > 1 && slot < S::SLOTS; ++slot) wait(ring.empty(), ring.parity ^ 1), ring.advance();
  }

  INLINE void copy_columns() {
    if constexpr (!S::CONSTANT_COLUMNS) wait_for_inputs();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      wait(kepts.empty(), kepts.parity ^ 1);
#pragma unroll 1
      for (int own = threadIdx.x % 32; own < 4 * RUNS; own += 32)
        step.columns(0, tile_of(number).n / S::V + own, kept[kepts.slot * 4 * RUNS + own].columns);
      arrive(kepts.full());
      kepts.advance();
    }
  }

  // One group of MMAs stays in flight, so a slot is released one group late.
  INLINE void multiply(Sums<S>* sums, int group, bool passes_turn) {
    uint32 last = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < S::MAIN_CHUNKS; ++chunk) {
      uint32 slot = memory + ring.slot * SLOT_BYTES;
      wait(ring.full(), ring.parity);
      begin_mmas();
      UNROLL for (int p = 0; p < S::PRODUCTS; ++p)
        multiply_tap<S>(sums[p], (slot + group % SHARERS * S::SLABS * 64 * 128) / 16, (slot + LEFT_BYTES + p * S::N * 128) / 16, 0, chunk > 0);
      commit_mmas();
      if (S::PING_PONG && passes_turn && chunk == S::MAIN_CHUNKS - 1) give_turn(group ^ 1);
      wait_for_mmas<1>();
      if (chunk > 0) arrive_as_warp<CLUSTER>(last);
      last = ring.empty();
      ring.advance();
    }
    UNROLL for (int p = 0; p < S::PRODUCTS; ++p) wait_for_sums(sums[p]);
    arrive_as_warp<CLUSTER>(last);
  }

  INLINE void skip_tile() { ring.advance(S::MAIN_CHUNKS), kepts.advance(); }

  // The first S::AHEAD runs of what the epilogue adds are read before the MMAs, and the others are brought into L2.
  INLINE void consume() {
    int group = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0), lane = threadIdx.x % 32;
    int first = group % SHARERS * S::SLABS * 64 + threadIdx.x / 32 % 4 * 16 + lane / 4;
    int turn = S::PING_PONG ? group : 0, stride = gridDim.x * (S::PING_PONG ? 2 : 1);
    if (turn) skip_tile();
    wait_for_inputs();
#pragma unroll 1
    for (int number = blockIdx.x + turn * gridDim.x; number < step.tiles(); number += stride) {
      Tile tile = tile_of(number);
      auto row = [&](int i) { return tile.m + first + i / 2 * 64 + i % 2 * 8; };
      auto run = [&](int j) { return tile.n / S::V + j * 4 + lane % 4; };
      typename S::Fetched fetched[RUNS][2 * S::SLABS];
      UNROLL for (int j = 0; j < RUNS; ++j)
        UNROLL for (int i = 0; i < 2 * S::SLABS; ++i)
          if (j < S::AHEAD) step.fetch(0, row(i), run(j), fetched[j][i]);
          else if (j % 2 == S::AHEAD % 2) step.prefetch(0, row(i), run(j + lane % 2));
      Sums<S> sums[S::PRODUCTS];
      if (S::PING_PONG && number >= gridDim.x) wait_for_turn(group);
      multiply(sums, group, number + gridDim.x < step.tiles());
      wait(kepts.full(), kepts.parity);
      UNROLL for (int j = 0; j < RUNS; ++j) {
        typename S::Columns columns = kept[(kepts.slot * RUNS + j) * 4 + lane % 4].columns;
        UNROLL for (int i = 0; i < 2 * S::SLABS; ++i) {
          typename S::Sum own[S::PRODUCTS * S::V];
          sums_of_run<S>(own, sums, i, j);
          step.finish(0, row(i), run(j), own, columns, fetched[j][i]);
          UNROLL for (int next = S::AHEAD + STRIDE * j; next < S::AHEAD + STRIDE * (j + 1); ++next)
            if (next < RUNS) step.fetch(0, row(i), run(next), fetched[next][i]);
        }
      }
      arrive(kepts.empty());
      kepts.advance();
      if constexpr (S::PING_PONG) skip_tile();
    }
  }
};

template <class S> INLINE void run(const S& step) {
  typedef Block<S> B;
  extern __shared__ char memory[];
  uint32 start = __cvta_generic_to_shared(memory), slots = (start + 1023) & ~1023u;
  uint32 barriers = slots + S::SLOTS * B::SLOT_BYTES;
  if (int number = threadIdx.x; number < 2 * S::SLOTS)
    start_barrier(barriers + number * 8, number % 2 ? 4 * B::SHARERS * B::CLUSTER : 1);
  else if (number < 2 * S::SLOTS + 4)
    start_barrier(barriers + number * 8, number % 2 ? 128 * B::SHARERS : 32);
  share_barriers<B::CLUSTER>();
  B block{step, (Kept<S>*)(memory + (barriers + 256 - start)), slots, {barriers}, {barriers + S::SLOTS * 16}};
  if (threadIdx.x < 128) {
    lower_registers<S::COPY_REGISTERS>();
    if (threadIdx.x == 0) block.copy_operands();
    else if (threadIdx.x / 32 == 1) block.copy_columns();
  } else {
    raise_registers<S::PRODUCT_REGISTERS>();
    block.consume();
  }
}
