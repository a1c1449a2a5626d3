// Back-to-back GEMMs for sm_90a: a layer, and the pointwise layer `S::Next` that reads its result from registers.
//
// A block keeps both layers' weights in shared memory, and loops over tiles of rows. A consumer warpgroup takes the first
// layer's columns S::N at a time. Its epilogue leaves a thread with runs of 16 bytes, and those are the A fragments of
// the second layer as they stand, once each 64 bytes of that layer's K are transposed as 4 × 4 words.
#pragma once
#include "producer.cuh"

template <class S> struct Block {
  typedef typename S::Next Next;
  typedef Vector<typename S::Operand, S::V> Run;
  static constexpr int RUNS = S::N / (4 * S::V), NEXT_RUNS = Next::N / (4 * Next::V);
  static constexpr int TILE_SLOTS = S::CHUNKS * S::TAPS;  // of the first layer's weights, for each tile of columns
  static constexpr int LEFT_SLOT_BYTES = S::CHUNKS * S::LEFT_BYTES, NEXT_SLOT_BYTES = Next::N * 64;
  static constexpr int KEPT = 4 * RUNS * S::COLUMN_TILES;

  const S& step;
  Next next;
  Kept<S>* kept;
  Kept<Next>* next_kept;
  uint32 left_memory, right_memory, next_memory, weights_landed;
  Ring<S::LEFT_SLOTS> lefts;

  INLINE int first_row(int number) const { return (step.backwards() ? step.tiles() - 1 - number : number) * S::M; }

  INLINE void copy_next_weights(int slot) const {
    int first = threadIdx.x / 4, lane = threadIdx.x % 4;
    UNROLL for (int row = 0; row < Next::N; row += 32) {
      if (Next::N % 32 != 0 && row + first >= Next::N) break;
      Piece from = next.right(0, column_of<Next::V>(row + first), slot, 0, lane);
      UNROLL for (int word = 0; word < 4; ++word)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :: "r"(next_memory + slot * NEXT_SLOT_BYTES + row * 64 + Rows<64>::place(4 * first + word) + 4 * lane),
                        "l"((const uint32*)from.address + word), "r"(from.inside ? 4 : 0));
    }
  }

  INLINE void produce() {
#pragma unroll 1
    for (int slot = 0; slot < S::COLUMN_TILES * TILE_SLOTS; ++slot)
      copy_right_slot(step, right_memory + slot * S::RIGHT_BYTES, {0, 0, slot / TILE_SLOTS * S::N}, slot % TILE_SLOTS / S::TAPS,
                      slot % S::TAPS);
#pragma unroll 1
    for (int slot = 0; slot < S::COLUMN_TILES * RUNS; ++slot) copy_next_weights(slot);
    publish(weights_landed);
    wait_for_inputs();
    start_next_kernel();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      wait(lefts.empty(), lefts.parity ^ 1);
#pragma unroll 1
      for (int chunk = 0; chunk < S::CHUNKS; ++chunk)
        copy_left_slot(step, left_memory + lefts.slot * LEFT_SLOT_BYTES + chunk * S::LEFT_BYTES, {0, first_row(number), 0}, chunk);
      publish(lefts.full());
      lefts.advance();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  INLINE void keep_columns() {
    for (int own = threadIdx.x - 128; own < KEPT + 4 * NEXT_RUNS; own += 128 * S::GROUPS)
      if (own < KEPT) step.columns(0, own, kept[own].columns);
      else next.columns(0, own - KEPT, next_kept[own - KEPT].columns);
    asm volatile("bar.sync 1, %0;" :: "n"(128 * S::GROUPS) : "memory");
  }

  // It also waits for the second layer's MMAs, whose fragments are then free.
  INLINE void multiply(Sums<S>* sums, int group, int tile) const {
    uint32 left = (left_memory + lefts.slot * LEFT_SLOT_BYTES + group * 64 * S::LEFT_WIDTH) / 16;
    uint32 right = (right_memory + tile * TILE_SLOTS * S::RIGHT_BYTES) / 16;
    begin_mmas();
    UNROLL for (int slot = 0; slot < TILE_SLOTS; ++slot) {
      int chunk = slot / S::TAPS;
      multiply_tap<S>(sums[chunk >= S::MAIN_CHUNKS], left + chunk * S::LEFT_BYTES / 16, right + slot * S::RIGHT_BYTES / 16,
                      slot % S::TAPS, chunk % S::MAIN_CHUNKS > 0 || chunk > S::MAIN_CHUNKS);
    }
    commit_mmas();
    UNROLL for (int p = 0; p < S::PRODUCTS; ++p) wait_for_sums(sums[p]);
  }

  INLINE void multiply_next(Sums<Next>& sums, Run (&runs)[RUNS][2], int tile) const {
    uint32 right = (next_memory + tile * RUNS * NEXT_SLOT_BYTES) / 16;
    UNROLL for (int i = 0; i < 8 * RUNS; ++i) asm volatile("" : "+r"(runs[i / 8][i / 4 % 2].w[i % 4]));  // ahead of the fence
    begin_mmas();
    UNROLL for (int k = 0; k < 2 * RUNS; ++k) {
      const Run &upper = runs[k / 2][0], &lower = runs[k / 2][1];
      uint32 left[] = {upper.w[k % 2 * 2], lower.w[k % 2 * 2], upper.w[k % 2 * 2 + 1], lower.w[k % 2 * 2 + 1]};
      Next::multiply(sums[0], left, Rows<64>::descriptor(right + (k / 2 * NEXT_SLOT_BYTES + k % 2 * 32) / 16), tile || k);
    }
    commit_mmas();
  }

  INLINE void finish_next(Sums<Next>& sums, int row) const {
    typename Next::Fetched fetched[NEXT_RUNS][2];
    UNROLL for (int i = 0; i < 2 * NEXT_RUNS; ++i) next.fetch(0, row + i % 2 * 8, i / 2 * 4 + threadIdx.x % 4, fetched[i / 2][i % 2]);
    wait_for_sums(sums);
    UNROLL for (int j = 0; j < NEXT_RUNS; ++j) {
      int run = j * 4 + threadIdx.x % 4;
      typename Next::Columns columns = next_kept[run].columns;
      UNROLL for (int i = 0; i < 2; ++i) {
        typename S::Sum own[Next::V];
        sums_of_run<Next>(own, &sums, i, j);
        next.finish(0, row + 8 * i, run, own, columns, fetched[j][i]);
      }
    }
  }

  // What the first epilogue adds is read S::AHEAD tiles of columns before it is needed.
  INLINE void consume() {
    int group = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0), lane = threadIdx.x % 32;
    int first = group * 64 + threadIdx.x / 32 % 4 * 16 + lane / 4;
    auto run = [&](int tile, int j) { return (tile * RUNS + j) * 4 + lane % 4; };
    typename S::Fetched fetched[S::AHEAD][RUNS][2];
    auto fetch = [&](int row, int tile, int place, int j) {
      UNROLL for (int i = 0; i < 2; ++i) step.fetch(0, row + 8 * i, run(tile, j), fetched[place][j][i]);
    };
    keep_columns();
    wait_for_inputs();
    UNROLL for (int i = 0; i < S::AHEAD * RUNS; ++i) fetch(first_row(blockIdx.x) + first, i / RUNS, i / RUNS, i % RUNS);
    wait(weights_landed, 0);
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      bool is_last = number + gridDim.x >= step.tiles();
      int row = first_row(number) + first, later_row = is_last ? row : first_row(number + gridDim.x) + first;
      Sums<Next> next_sums;
      wait(lefts.full(), lefts.parity);
#pragma unroll 1
      for (int start = 0; start < S::COLUMN_TILES; start += S::AHEAD) {
        bool wraps = start + S::AHEAD == S::COLUMN_TILES;
        UNROLL for (int place = 0; place < S::AHEAD; ++place) {
          Sums<S> sums[S::PRODUCTS];
          Run runs[RUNS][2];
          multiply(sums, group, start + place);
          if (wraps && place == S::AHEAD - 1) release(lefts.empty());
          UNROLL for (int j = 0; j < RUNS; ++j) {
            typename S::Columns columns = kept[run(start + place, j)].columns;
            UNROLL for (int i = 0; i < 2; ++i) {
              typename S::Sum own[S::PRODUCTS * S::V];
              sums_of_run<S>(own, sums, i, j);
              step.finish(0, row + 8 * i, run(start + place, j), own, columns, fetched[place][j][i], runs[j][i]);
            }
            if (!(wraps && is_last)) fetch(wraps ? later_row : row, (wraps ? 0 : start + S::AHEAD) + place, place, j);
          }
          multiply_next(next_sums, runs, start + place);
        }
      }
      lefts.advance();
      finish_next(next_sums, row);
    }
  }
};

template <class S> INLINE void run(const S& step) {
  typedef Block<S> B;
  extern __shared__ char memory[];
  uint32 start = __cvta_generic_to_shared(memory), left = (start + 1023) & ~1023u;
  uint32 right = left + S::LEFT_SLOTS * B::LEFT_SLOT_BYTES, next = right + S::COLUMN_TILES * B::TILE_SLOTS * S::RIGHT_BYTES;
  uint32 barriers = next + S::COLUMN_TILES * B::RUNS * B::NEXT_SLOT_BYTES;
  static_assert(B::KEPT * sizeof(Kept<S>) + 4 * B::NEXT_RUNS * sizeof(Kept<typename S::Next>) <= S::KEPT_BYTES);
  if (threadIdx.x <= 2 * S::LEFT_SLOTS) start_barrier(barriers + threadIdx.x * 8, threadIdx.x % 2 ? 4 * S::GROUPS : 128);
  __syncthreads();
  auto kept = (Kept<S>*)(memory + (barriers + 256 - start));
  B block{step, {step}, kept, (Kept<typename S::Next>*)(kept + B::KEPT), left, right, next, barriers + S::LEFT_SLOTS * 16, {barriers}};
  if (threadIdx.x < 128) {
    lower_registers<S::COPY_REGISTERS>();
    block.produce();
  } else {
    raise_registers<S::PRODUCT_REGISTERS>();
    block.consume();
  }
}
