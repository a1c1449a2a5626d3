// A persistent, multistage `mma.sync` GEMM, for Turing, Ampere, Ada and sm_120. Each block loops over tiles.
//
// A stage holds one chunk of K, for S::STAGE_TAPS taps of a halo. Copies run S::STAGES - 1 stages ahead of the
// MMAs, and on into the block's next tile, so they are in flight during an epilogue. Turing has no `cp.async`:
// there the next stage waits in registers while the present one is multiplied.
//
// With split-K, S::SLICES sets of warps each take a part of every chunk, and the first set finishes the tile.
#pragma once
#include "cp_async.cuh"
#include "tiling.cuh"
#include "warp_mma.cuh"

// Rows of WIDTH bytes, in lanes of 16. The XOR puts one lane of any eight neighbouring rows into different banks.
template <int WIDTH> INLINE uint32 place(uint32 row, uint32 lane) {
  constexpr int LANES = WIDTH / 16;
  return row * WIDTH + (lane ^ (LANES < 8 ? row * LANES / 8 % LANES : row % 8)) * 16;
}

// A block's copy of ROWS rows into shared memory. `source(first, row, lane)` gives the piece of row `first + row`.
template <int ROWS, int WIDTH, int PADDING, int THREADS, bool TURING> struct Copy {
  static constexpr int LANES = WIDTH / 16, PER_PASS = THREADS / LANES, PASSES = (ROWS + PER_PASS - 1) / PER_PASS;
  uint4 held[PASSES];

  template <class F> static INLINE void each_pass(uint32 rows, F act) {
    int first = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    UNROLL for (int i = 0; i < PASSES; ++i)
      if ((i + 1) * PER_PASS <= ROWS || first + i * PER_PASS < ROWS)
        act(i, rows + place<WIDTH>(first, lane) + i * THREADS * 16, first, lane);
  }

  template <class F> INLINE void start(uint32 rows, bool wanted, F source) {
    each_pass(rows, [&](int i, uint32 to, int first, int lane) {
      constexpr uint32 FILL = (PADDING & 255) * 0x01010101u;
      Piece from = source(first, i * PER_PASS, lane);
      from.inside &= wanted;
      if constexpr (TURING) held[i] = from.inside ? *(const uint4*)from.address : make_uint4(FILL, FILL, FILL, FILL);
      else copy<PADDING>(to, from);
    });
  }

  INLINE void finish(uint32 rows) const {
    if constexpr (TURING) each_pass(rows, [&](int i, uint32 to, int, int) { store_shared(to, held[i]); });
  }
};

template <int COUNT> INLINE int following(int slot) { return COUNT == 1 || slot == COUNT - 1 ? 0 : slot + 1; }

template <class S> struct Block {
  typedef typename S::Sum Sum;
  static constexpr int ACROSS = S::N / S::WARP_N, SLICE_THREADS = S::M / S::WARP_M * ACROSS * 32;
  static constexpr int THREADS = SLICE_THREADS * S::SLICES, PHASES = S::TAPS / S::STAGE_TAPS;
  static constexpr int STEPS = S::RIGHT_WIDTH / 32 / S::SLICES;  // of one warp, in one tap
  static constexpr int ROWS = S::WARP_M / 8, RUNS = S::WARP_N / (4 * S::V);  // of one thread
  static constexpr int STAGE_BYTES = S::STAGE_TAPS * S::RIGHT_BYTES, RIGHTS = S::LEFT_SLOTS * S::LEFT_BYTES;
  static constexpr int INBOXES = RIGHTS + S::RIGHT_SLOTS * STAGE_BYTES, KEPT = INBOXES + S::INBOX_BYTES;
  typedef Copy<S::LEFT_ROWS, S::LEFT_WIDTH, S::PADDING, THREADS, S::TURING> LeftCopy;
  typedef Copy<S::N, S::RIGHT_WIDTH, 0, THREADS, S::TURING> RightCopy;
  typedef Sum Sums[S::WARP_M / 16][S::WARP_N / 8][4];

  struct Fragments {
    uint32 left[S::WARP_M / 16][4], right[S::WARP_N / 16][4];
  };

  // A place in the block's sequence of stages.
  struct Cursor {
    int number = blockIdx.x, chunk = 0, phase = 0, left = 0, right = 0;

    // Returns whether the tile has ended.
    INLINE bool advance(int chunks) {
      right = following<S::RIGHT_SLOTS>(right);
      if ((phase = following<PHASES>(phase))) return false;
      left = following<S::LEFT_SLOTS>(left);
      if (++chunk < chunks) return false;
      chunk = 0;
      return true;
    }
  };

  // Scales and biases, as the vectors in which they wait in shared memory.
  union Kept {
    typename S::Columns columns;
    uint4 parts[(sizeof(typename S::Columns) + 15) / 16];
  };

  const S& step;
  char* memory;
  uint32 lefts = __cvta_generic_to_shared(memory), rights = lefts + RIGHTS;
  int lane = threadIdx.x % 32, slice = S::SLICES > 1 ? threadIdx.x / SLICE_THREADS : 0;
  int warp = threadIdx.x % SLICE_THREADS / 32, top = warp / ACROSS * S::WARP_M, side = warp % ACROSS * S::WARP_N;
  Sums sums[S::PRODUCTS];
  typename S::Fetched fetched[RUNS][ROWS];

  INLINE uint32 left_slot(Cursor at) const { return lefts + at.left * S::LEFT_BYTES; }
  INLINE uint32 right_slot(Cursor at) const { return rights + at.right * STAGE_BYTES; }

  // Past the block's last tile nothing is `wanted`. A mask, unlike a branch, lets copies mingle with MMAs.
  INLINE void copy_left(LeftCopy& copy, uint32 to, Tile tile, int chunk, bool wanted) const {
    // A halo is copied seldom, so its addresses are not worth the registers that hoisting them would take.
    if constexpr (S::TAPS > 1) asm volatile("" : "+r"(tile.m));
    copy.start(to, wanted, [&](int first, int row, int lane) {
      return step.left(tile.batch, tile.m + first + row, chunk, lane);
    });
  }

  INLINE void copy_right(RightCopy& copy, uint32 to, Tile tile, int chunk, int tap, bool wanted) const {
    copy.start(to, wanted, [&](int first, int row, int lane) {
      return step.right(tile.batch, tile.n + column_of<S::V>(first) + column_of<S::V>(row), chunk, tap, lane);
    });
  }

  // The warp's fragments for step `k` of a tap. Where rows have 16 bytes, the next tap gives the other 16.
  INLINE void load(Fragments& to, uint32 left, uint32 right, int tap, int k) const {
    int row = top + lane % 16 + S::shift(tap), first = 2 * STEPS * slice;
    if constexpr (S::LEFT_WIDTH == 16) left += row * 16 + lane / 16 * S::gap(tap);
    else left += place<S::LEFT_WIDTH>(row, first + lane / 16) ^ k * 32;
    right += place<S::RIGHT_WIDTH>(side + lane / 16 * 8 + lane % 8, first + lane / 8 % 2) ^ k * 32;
    UNROLL for (int i = 0; i < S::WARP_M / 16; ++i) load_matrices(to.left[i], left + i * 16 * S::LEFT_WIDTH);
    UNROLL for (int j = 0; j < S::WARP_N / 16; ++j) load_matrices(to.right[j], right + j * 16 * S::RIGHT_WIDTH);
  }

  // The fragments of each step load during the step before, and `start_copies` runs among the MMAs.
  // A `fresh` stage overwrites the accumulators, so they never need clearing.
  template <class F> INLINE void multiply_stage(Sums& to, Cursor at, bool fresh, F start_copies) const {
    uint32 left = left_slot(at), right = right_slot(at);
    Fragments now, coming;
    auto load_step = [&](Fragments& each, int i) {
      if (i < S::STAGE_TAPS * STEPS)
        load(each, left, right + i / STEPS * S::RIGHT_BYTES, at.phase * S::STAGE_TAPS + i / STEPS, i % STEPS);
    };
    auto one_step = [&](int number, bool overwrite) {
      coming = now;
      load_step(coming, number + 1);
      if (number == 1 && S::LATE_COPIES) start_copies();
      UNROLL for (int i = 0; i < S::WARP_M / 16; ++i)
        UNROLL for (int j = 0; j < S::WARP_N / 8; ++j) {
          UNROLL for (int e = 0; e < 4 * overwrite; ++e) to[i][j][e] = 0;
          multiply<S::TURING>(to[i][j], now.left[i], now.right[j / 2] + j % 2 * 2);
        }
      now = coming;
    };
    load_step(now, 0);
    if (!S::LATE_COPIES) start_copies();
    if (fresh) one_step(0, true);
    else one_step(0, false);
    UNROLL for (int i = 1; i < S::STAGE_TAPS * STEPS; ++i) one_step(i, false);
  }

  INLINE int row(Tile tile, int i) const { return tile.m + top + lane / 4 + i * 8; }
  INLINE int run(int j) const { return side / S::V + j * 4 + lane % 4; }
  INLINE uint4& kept(int run, int part) const { return ((uint4*)(memory + KEPT))[part * (S::N / S::V) + run]; }

  INLINE void fetch(Tile tile, int j) {
    UNROLL for (int i = 0; i < ROWS; ++i) step.fetch(tile.batch, row(tile, i), tile.n / S::V + run(j), fetched[j][i]);
  }

  INLINE void add_slices() {
    struct alignas(16) Four { Sum each[4]; };
    constexpr int COUNT = S::WARP_M / 16 * S::WARP_N / 8;
    Four* inbox = (Four*)(memory + INBOXES) + threadIdx.x % SLICE_THREADS;
    auto own = [&](int i) { return sums[0][i / (S::WARP_N / 8)][i % (S::WARP_N / 8)]; };
    if (slice > 0) {
      UNROLL for (int i = 0; i < COUNT; ++i)
        inbox[((slice - 1) * COUNT + i) * SLICE_THREADS] = {{own(i)[0], own(i)[1], own(i)[2], own(i)[3]}};
    }
    __syncthreads();
    if (slice == 0) {
      UNROLL for (int i = 0; i < (S::SLICES - 1) * COUNT; ++i) {
        Four other = inbox[i * SLICE_THREADS];
        UNROLL for (int e = 0; e < 4; ++e) own(i % COUNT)[e] += other.each[e];
      }
    }
  }

  // With S::AHEAD, what the epilogue adds is prefetched a whole tile before it is needed.
  INLINE void finish(int number) {
    Tile tile = tile_at(step, number);
    if constexpr (!S::AHEAD) fetch(tile, 0);
    UNROLL for (int j = 0; j < RUNS; ++j) {
      Kept own;
      if constexpr (S::KEEPS_COLUMNS) {
        UNROLL for (int part = 0; part < sizeof(Kept) / 16; ++part) own.parts[part] = kept(run(j), part);
      } else {
        step.columns(tile.batch, tile.n / S::V + run(j), own.columns);
      }
      if (!S::AHEAD && j + 1 < RUNS) fetch(tile, j + 1);
      UNROLL for (int i = 0; i < ROWS; ++i) {
        Sum values[S::PRODUCTS * S::V];
        UNROLL for (int e = 0; e < S::PRODUCTS * S::V; ++e)
          values[e] = sums[e / S::V][i / 2][(j * S::V + e % S::V) / 2][i % 2 * 2 + e % 2];
        step.finish(tile.batch, row(tile, i), tile.n / S::V + run(j), values, own.columns, fetched[j][i]);
      }
      if (S::AHEAD && number + gridDim.x < step.tiles()) fetch(tile_at(step, number + gridDim.x), j);
    }
  }

  // Constants are read before the inputs are ready. They land with the first stage.
  INLINE void start() {
    Tile tile = tile_at(step, blockIdx.x);
    if constexpr (S::RESIDENT) {
#pragma unroll 1
      for (int slot = 0; slot < S::RIGHT_SLOTS * S::TAPS; ++slot) {
        RightCopy copy;
        copy_right(copy, rights + slot * S::RIGHT_BYTES, tile, slot / S::TAPS, slot % S::TAPS, true);
        copy.finish(rights + slot * S::RIGHT_BYTES);
      }
    }
    if (S::KEEPS_COLUMNS && threadIdx.x < S::N / S::V) {
      Kept own;
      step.columns(0, tile.n / S::V + threadIdx.x, own.columns);
      UNROLL for (int part = 0; part < sizeof(Kept) / 16; ++part) kept(threadIdx.x, part) = own.parts[part];
    }
    wait_for_inputs();
    start_next_kernel();
    if (S::AHEAD && slice == 0) {
      UNROLL for (int j = 0; j < RUNS; ++j) fetch(tile, j);
    }
  }

  // The loops follow the copies, so that their addresses are computed once for a tile. The MMAs trail behind.
  INLINE void compute() {
    Cursor in, out;
    for (int lead = S::STAGES - 1;; in.number += gridDim.x) {
      Tile tile = tile_at(step, in.number);
      bool wanted = in.number < step.tiles();
#pragma unroll 1
      do {
        if constexpr (!S::TURING) wait_for_copies<S::STAGES - 2>();
        __syncthreads();
        LeftCopy left_copy;
        RightCopy right_copies[S::STAGE_TAPS];
        auto start_copies = [&] {
          if (in.phase == 0) copy_left(left_copy, left_slot(in), tile, in.chunk, wanted);
          UNROLL for (int i = 0; i < S::STAGE_TAPS * !S::RESIDENT; ++i)
            copy_right(right_copies[i], right_slot(in) + i * S::RIGHT_BYTES, tile, in.chunk, in.phase * S::STAGE_TAPS + i, wanted);
          if constexpr (!S::TURING) commit_copies();
        };
        if (lead) start_copies();
        else if (S::PRODUCTS == 1 || out.chunk < S::MAIN_CHUNKS) multiply_stage(sums[0], out, out.chunk + out.phase == 0, start_copies);
        else multiply_stage(sums[S::PRODUCTS - 1], out, out.chunk == S::MAIN_CHUNKS, start_copies);
        if (in.phase == 0) left_copy.finish(left_slot(in));
        UNROLL for (int i = 0; i < S::STAGE_TAPS * !S::RESIDENT; ++i) right_copies[i].finish(right_slot(in) + i * S::RIGHT_BYTES);

        if (lead) {
          --lead;
        } else if (out.advance(step.chunks())) {
          if constexpr (S::SLICES > 1) add_slices();
          if (slice == 0) finish(out.number);
          if ((out.number += gridDim.x) >= step.tiles()) return;
        }
      } while (!in.advance(step.chunks()));
    }
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ __align__(128) char memory[];
  Block<S> block{step, memory};
  block.start();
  block.compute();
  if constexpr (!S::TURING) wait_for_copies<0>();
}
