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

// A thread's part in copying one operand into shared memory: one lane of a row, in each of several passes.
template <class S, bool LEFT, int THREADS> struct Copier {
  static constexpr int ROWS = LEFT ? S::LEFT_ROWS : S::N, WIDTH = LEFT ? S::LEFT_WIDTH : S::RIGHT_WIDTH;
  static constexpr int PADDING = LEFT ? S::PADDING : 0, PITCH = LEFT ? S::LEFT_PITCH : S::RIGHT_PITCH;
  static constexpr int LANES = WIDTH / 16, PER_PASS = THREADS / LANES, PASSES = (ROWS + PER_PASS - 1) / PER_PASS;
  static_assert(PASSES * S::PRODUCTS <= 32);
  typedef uint4 Held[PASSES];  // on Turing, between `start` and `finish`

  static INLINE int first() { return threadIdx.x / LANES; }
  static INLINE int ordered(int row) { return LEFT ? row : column_of<S::V>(row); }
  static INLINE bool takes(int pass) { return (pass + 1) * PER_PASS <= ROWS || first() + pass * PER_PASS < ROWS; }

  static INLINE auto row_of(const S& step, Tile tile, int row) {
    if constexpr (LEFT) return step.left_row(tile.batch, tile.m + row, threadIdx.x % LANES);
    else return step.right_row(tile.batch, tile.n + row, threadIdx.x % LANES);
  }

  const S& step;
  uint32 slots, own = opaque(slots + place<WIDTH>(first(), threadIdx.x % LANES));
  decltype(row_of(*(const S*)0, {}, 0)) rows[PASSES];
  uint32 inside;  // the rows' bits, packed to spare registers

  INLINE void move_to(Tile tile) {
    inside = 0;
    UNROLL for (int i = 0; i < PASSES; ++i) {
      rows[i] = row_of(step, tile, ordered(first()) + ordered(i * PER_PASS));
      inside |= rows[i].inside << i * S::PRODUCTS;
    }
    if constexpr (LEFT) inside = opaque(inside);
  }

  INLINE Piece piece(int pass, int chunk, int tap) const {
    auto row = rows[pass];
    row.inside = inside >> pass * S::PRODUCTS;
    if constexpr (LEFT) return step.left(row, chunk, tap);
    else return step.right(row, chunk, tap);
  }

  // Evenly spaced rows share one address register.
  INLINE void start(Held& held, uint32 slot, int chunk, int tap) const {
    constexpr uint32 FILL = (PADDING & 255) * 0x01010101u;
    UNROLL for (int i = 0; i < PASSES; ++i) {
      Piece from = piece(i, chunk, tap);
      if (PITCH) from.address = (const char*)piece(0, chunk, tap).address + int64(PITCH) * ordered(i * PER_PASS);
      if constexpr (S::TURING)
        held[i] = from.inside && takes(i) ? *(const uint4*)from.address : make_uint4(FILL, FILL, FILL, FILL);
      else if (takes(i))
        copy<PADDING, LEFT ? S::LEFT_BLOCK : 256>(slot + own + i * THREADS * 16, from);
    }
  }

  INLINE void finish(const Held& held, uint32 slot) const {
    UNROLL for (int i = 0; i < PASSES; ++i)
      if (S::TURING && takes(i)) store_shared(slot + own + i * THREADS * 16, held[i]);
  }
};

template <int COUNT> INLINE int following(int slot) { return COUNT == 1 || slot == COUNT - 1 ? 0 : slot + 1; }

template <class S> struct Block {
  typedef typename S::Sum Sum;
  static constexpr int ACROSS = S::N / S::WARP_N, SLICE_THREADS = S::M / S::WARP_M * ACROSS * 32;
  static constexpr int THREADS = SLICE_THREADS * S::SLICES, PHASES = S::TAPS / S::STAGE_TAPS;
  static constexpr int STEPS = S::RIGHT_WIDTH / 32 / S::SLICES;  // of one warp, in one tap
  static constexpr int STAGE_STEPS = S::STAGE_TAPS * STEPS;
  static constexpr int ROWS = S::WARP_M / 8, RUNS = S::WARP_N / (4 * S::V);  // of one thread
  static constexpr int STAGE_BYTES = S::STAGE_TAPS * S::RIGHT_BYTES, RIGHTS = S::LEFT_SLOTS * S::LEFT_BYTES;
  static constexpr int INBOXES = RIGHTS + S::RIGHT_SLOTS * STAGE_BYTES, KEPT = INBOXES + S::INBOX_BYTES;
  typedef Copier<S, true, THREADS> LeftCopier;
  typedef Copier<S, false, THREADS> RightCopier;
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
  // What this lane gives to `ldmatrix`: a row of the left operand, and places in both, for a chunk's first step.
  int left_row = top + lane % 16, left_lane = 2 * STEPS * slice + lane / 16;
  uint32 left_place = opaque(lefts + place<S::LEFT_WIDTH>(left_row, left_lane));
  uint32 right_place =
      opaque(rights + place<S::RIGHT_WIDTH>(side + lane / 16 * 8 + lane % 8, 2 * STEPS * slice + lane / 8 % 2));
  LeftCopier left_copier{step, lefts};
  RightCopier right_copier{step, rights};
  Sums sums[S::PRODUCTS];
  typename S::Fetched fetched[RUNS][ROWS];

  // These are offsets in their rings.
  INLINE uint32 left_slot(Cursor at) const { return at.left * S::LEFT_BYTES; }
  INLINE uint32 right_slot(Cursor at) const { return at.right * STAGE_BYTES; }

  // The warp's fragments for step `k` of a tap. Where rows have 16 bytes, the next tap gives the other 16.
  INLINE void load(Fragments& to, uint32 left, uint32 right, int tap, int k) const {
    int row = left_row + S::shift(tap);
    if constexpr (S::LEFT_WIDTH == 16) left += lefts + row * 16 + lane / 16 * S::gap(tap);
    else if constexpr (S::TAPS > 1) left += lefts + (place<S::LEFT_WIDTH>(row, left_lane) ^ k * 32);
    else left += left_place ^ k * 32;
    right += right_place ^ k * 32;
    UNROLL for (int i = 0; i < S::WARP_M / 16; ++i) load_matrices(to.left[i], left + i * 16 * S::LEFT_WIDTH);
    UNROLL for (int j = 0; j < S::WARP_N / 16; ++j) load_matrices(to.right[j], right + j * 16 * S::RIGHT_WIDTH);
  }

  template <int I> INLINE void load_step(Fragments& to, Cursor at) const {
    constexpr int TAP = I / STEPS;
    load(to, left_slot(at), right_slot(at) + TAP * S::RIGHT_BYTES, at.phase * S::STAGE_TAPS + TAP, I % STEPS);
  }

  // The fragments of each step load during the step before.
  template <int I, bool OVERWRITE> INLINE void multiply_step(Sums& to, Fragments (&fragments)[2], Cursor at) const {
    const Fragments& now = fragments[I % 2];
    if constexpr (I + 1 < STAGE_STEPS) load_step<I + 1>(fragments[1 - I % 2], at);
    UNROLL for (int i = 0; i < S::WARP_M / 16; ++i)
      UNROLL for (int j = 0; j < S::WARP_N / 8; ++j) {
        if constexpr (OVERWRITE) to[i][j][0] = to[i][j][1] = to[i][j][2] = to[i][j][3] = 0;
        multiply<S::TURING>(to[i][j], now.left[i], now.right[j / 2] + j % 2 * 2, typename S::Operand());
      }
  }

  // A recursion, since the compiler does not always unroll this loop when it is told to.
  template <int I> INLINE void multiply_from(Sums& to, Fragments (&fragments)[2], Cursor at) const {
    if constexpr (I < STAGE_STEPS) multiply_step<I, false>(to, fragments, at), multiply_from<I + 1>(to, fragments, at);
  }

  // A `fresh` stage overwrites the accumulators, so they never need clearing.
  INLINE void multiply_stage(Sums& to, Fragments (&fragments)[2], Cursor at, bool fresh) const {
    if (fresh) multiply_step<0, true>(to, fragments, at);
    else multiply_step<0, false>(to, fragments, at);
    multiply_from<1>(to, fragments, at);
  }

  INLINE int row(Tile tile, int i) const { return tile.m + top + lane / 4 + i * 8; }
  INLINE int run(int j) const { return side / S::V + j * 4 + lane % 4; }
  INLINE uint4& kept(int run, int part) const { return ((uint4*)(memory + KEPT))[part * (S::N / S::V) + run]; }

  INLINE void fetch(Tile tile, int j) {
    UNROLL for (int i = 0; i < ROWS; ++i) step.fetch(tile.batch, row(tile, i), tile.n / S::V + run(j), fetched[j][i]);
  }

  // Brings what the epilogue adds as far as L2, which takes no registers.
  INLINE void prefetch(Tile tile) const {
    constexpr int SPAN = S::N < 64 ? S::N : 64, SPANS = S::N / SPAN;
    UNROLL for (int first = 0; first < S::M * SPANS; first += THREADS)
      if (int i = first + threadIdx.x; first + THREADS <= S::M * SPANS || i < S::M * SPANS)
        step.prefetch(tile.batch, tile.m + i / SPANS, (tile.n + i % SPANS * SPAN) / S::V);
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

  INLINE void keep_columns() {
    if (threadIdx.x >= S::N / S::V) return;
    Kept own;
    step.columns(0, tile_at(step, blockIdx.x).n / S::V + threadIdx.x, own.columns);
    UNROLL for (int part = 0; part < sizeof(Kept) / 16; ++part) kept(threadIdx.x, part) = own.parts[part];
  }

  // Resident weights are read before the inputs are ready. They land with the first stage.
  INLINE void start() {
    Tile tile = tile_at(step, blockIdx.x);
    if constexpr (S::RESIDENT) {
      right_copier.move_to(tile);
#pragma unroll 1
      for (int slot = 0; slot < S::RIGHT_SLOTS * S::TAPS; ++slot) {
        typename RightCopier::Held held;
        right_copier.start(held, slot * S::RIGHT_BYTES, slot / S::TAPS, slot % S::TAPS);
        right_copier.finish(held, slot * S::RIGHT_BYTES);
      }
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
      bool wanted = in.number < step.tiles(), copies_right = wanted && !S::RESIDENT && RightCopier::takes(0);
      left_copier.move_to(tile);
      if constexpr (!S::RESIDENT) right_copier.move_to(tile);
      if (S::PREFETCH && wanted) prefetch(tile);
#pragma unroll 1
      do {
        if constexpr (!S::TURING) wait_for_copies<S::STAGES - 2>();
        __syncthreads();
        typename LeftCopier::Held left_held;
        typename RightCopier::Held right_held[S::STAGE_TAPS];
        Fragments fragments[2];
        if (!lead) load_step<0>(fragments[0], out);
        if (wanted && in.phase == 0) left_copier.start(left_held, left_slot(in), in.chunk, 0);
        if (copies_right) {
          UNROLL for (int i = 0, first = in.phase * S::STAGE_TAPS; i < S::STAGE_TAPS; ++i)
            right_copier.start(right_held[i], right_slot(in) + i * S::RIGHT_BYTES, in.chunk, first + i);
        }
        if constexpr (!S::TURING) commit_copies();

        if (!lead && (S::PRODUCTS == 1 || out.chunk < S::MAIN_CHUNKS))
          multiply_stage(sums[0], fragments, out, out.chunk + out.phase == 0);
        else if (!lead)
          multiply_stage(sums[S::PRODUCTS - 1], fragments, out, out.chunk == S::MAIN_CHUNKS);

        if (wanted && in.phase == 0) left_copier.finish(left_held, left_slot(in));
        if (copies_right) {
          UNROLL for (int i = 0; i < S::STAGE_TAPS; ++i)
            right_copier.finish(right_held[i], right_slot(in) + i * S::RIGHT_BYTES);
        }

        if (lead) {
          if (--lead == 0 && S::KEEPS_COLUMNS) keep_columns();  // while the first copies are in flight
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
  extern __shared__ __align__(256) char memory[];
  Block<S> block{step, memory};
  block.start();
  block.compute();
}
