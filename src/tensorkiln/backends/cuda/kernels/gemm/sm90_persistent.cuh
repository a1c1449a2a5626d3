// A persistent warp-specialized GEMM for sm_90a: each block loops over tiles. A producer warpgroup copies
// operands into ring buffers in shared memory, and consumer warpgroups run the MMAs and the epilogue, so that
// loads never wait for arithmetic.
#pragma once
#include "producer.cuh"

template <class S> struct Block {
  static constexpr int RUNS = S::N / (4 * S::V);
  static constexpr bool JOINT = S::TAPS == 1 && !S::RESIDENT;  // both operands share the left ring's barriers

  const S& step;
  Kept<S>* kept;
  uint32 left_memory, right_memory;
  Ring<S::LEFT_SLOTS> lefts;
  Ring<S::RIGHT_SLOTS> rights;

  INLINE void copy_right(Tile tile, int chunk, int tap, int slot) {
    copy_right_slot(step, right_memory + slot * S::RIGHT_BYTES, tile, chunk, tap);
  }

  INLINE void produce() {
    if constexpr (S::RESIDENT) {
#pragma unroll 1
      for (int slot = 0; slot < S::RIGHT_SLOTS; ++slot)
        copy_right(tile_at(step, blockIdx.x), slot / S::TAPS, slot % S::TAPS, slot);
      publish(rights.full());
    }
    wait_for_inputs();
    start_next_kernel();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_at(step, number);
#pragma unroll 1
      for (int chunk = 0; chunk < step.chunks(); ++chunk) {
        wait(lefts.empty(), lefts.parity ^ 1);
        copy_left_slot(step, left_memory + lefts.slot * S::LEFT_BYTES, tile, chunk);
        if constexpr (JOINT) copy_right(tile, chunk, 0, lefts.slot);
        publish(lefts.full());
        lefts.advance();
        if constexpr (!JOINT && !S::RESIDENT) {
#pragma unroll 1
          for (int tap = 0; tap < S::TAPS; ++tap) {
            wait(rights.empty(), rights.parity ^ 1);
            copy_right(tile, chunk, tap, rights.slot);
            publish(rights.full());
            rights.advance();
          }
        }
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // One group of MMAs stays in flight, so a slot is released one group late.
  INLINE void multiply(Sums<S>& sums, int group, int begin, int end) {
    uint32 last_left = 0, last_right = 0;
#pragma unroll 1
    for (int chunk = begin; chunk < end; ++chunk) {
      bool later = chunk > begin;
      wait(lefts.full(), lefts.parity);
      uint32 left = (left_memory + lefts.slot * S::LEFT_BYTES + group * S::SLABS * 64 * S::LEFT_WIDTH) / 16;
#pragma unroll S::TAPS <= 16 ? S::TAPS : 1
      for (int tap = 0; tap < S::TAPS; ++tap) {
        if constexpr (!JOINT && !S::RESIDENT) wait(rights.full(), rights.parity);
        int slot = S::RESIDENT ? chunk * S::TAPS + tap : JOINT ? lefts.slot : rights.slot;
        uint32 right = (right_memory + slot * S::RIGHT_BYTES) / 16;
        if (tap == 0 || !S::RESIDENT) begin_mmas();
        multiply_tap<S>(sums, left, right, tap, later);
        if (tap == S::TAPS - 1 || !S::RESIDENT) {
          commit_mmas();
          wait_for_mmas<1>();
          if (later && (tap == 0 || S::RESIDENT)) release(last_left);
        }
        if constexpr (!JOINT && !S::RESIDENT) {
          if (later || tap) release(last_right);
          last_right = rights.empty();
          rights.advance();
        }
      }
      last_left = lefts.empty();
      lefts.advance();
    }
    wait_for_sums(sums);
    release(last_left);
    if constexpr (!JOINT && !S::RESIDENT) release(last_right);
  }

  // With S::AHEAD, what the epilogue adds is prefetched a whole tile before it is needed. With S::KEEPS_COLUMNS,
  // scales and biases wait in shared memory: in L1 they would queue behind those reads.
  INLINE void consume() {
    int group = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0), lane = threadIdx.x % 32;
    int first = group * S::SLABS * 64 + threadIdx.x / 32 % 4 * 16 + lane / 4;
    auto row = [&](Tile tile, int i) { return tile.m + first + i / 2 * 64 + i % 2 * 8; };
    auto run = [&](Tile tile, int j) { return tile.n / S::V + j * 4 + lane % 4; };
    typename S::Fetched fetched[RUNS][2 * S::SLABS];
    auto fetch = [&](Tile tile, int j) {
      UNROLL for (int i = 0; i < 2 * S::SLABS; ++i) step.fetch(tile.batch, row(tile, i), run(tile, j), fetched[j][i]);
    };
    if constexpr (S::KEEPS_COLUMNS) {
      if (int own = threadIdx.x - 128; own < 4 * RUNS) {
        typename S::Columns columns;
        step.columns(0, tile_at(step, blockIdx.x).n / S::V + own, columns);
        kept[own].columns = columns;
      }
      asm volatile("bar.sync 1, %0;" :: "n"(128 * S::GROUPS) : "memory");
    }
    if constexpr (S::RESIDENT) wait(rights.full(), 0);
    wait_for_inputs();
    if constexpr (S::AHEAD) {
      UNROLL for (int j = 0; j < RUNS; ++j) fetch(tile_at(step, blockIdx.x), j);
    }
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_at(step, number), next = tile_at(step, number + gridDim.x);
      Sums<S> sums[S::PRODUCTS];
      multiply(sums[0], group, 0, S::MAIN_CHUNKS);
      if constexpr (S::PRODUCTS > 1) multiply(sums[1], group, S::MAIN_CHUNKS, step.chunks());
      if constexpr (!S::AHEAD) fetch(tile, 0);
      UNROLL for (int j = 0; j < RUNS; ++j) {
        typename S::Columns columns;
        if constexpr (S::KEEPS_COLUMNS) columns = kept[j * 4 + lane % 4].columns;
        else step.columns(tile.batch, run(tile, j), columns);
        if (!S::AHEAD && j + 1 < RUNS) fetch(tile, j + 1);
        UNROLL for (int i = 0; i < 2 * S::SLABS; ++i) {
          typename S::Sum own[S::PRODUCTS * S::V];
          sums_of_run<S>(own, sums, i, j);
          step.finish(tile.batch, row(tile, i), run(tile, j), own, columns, fetched[j][i]);
        }
        if (S::AHEAD && number + gridDim.x < step.tiles()) fetch(next, j);
      }
    }
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ char memory[];
  uint32 start = __cvta_generic_to_shared(memory), left = (start + 1023) & ~1023u;
  uint32 right = left + S::LEFT_SLOTS * S::LEFT_BYTES, barriers = right + S::RIGHT_SLOTS * S::RIGHT_BYTES;
  if (threadIdx.x < 2 * (S::LEFT_SLOTS + (S::RESIDENT ? 1 : S::RIGHT_SLOTS)))
    start_barrier(barriers + threadIdx.x * 8, threadIdx.x % 2 ? 4 * S::GROUPS : 128);
  __syncthreads();
  auto kept = (Kept<S>*)(memory + (barriers + 512 - start));
  Block<S> block{step, kept, left, right, {barriers}, {barriers + S::LEFT_SLOTS * 16}};
  if (threadIdx.x < 128) {
    lower_registers<S::COPY_REGISTERS>();
    block.produce();
  } else {
    raise_registers<S::PRODUCT_REGISTERS>();
    block.consume();
  }
}
