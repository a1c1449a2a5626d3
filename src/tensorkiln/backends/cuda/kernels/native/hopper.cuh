// A persistent matrix product for sm_90a. One warpgroup copies operands into rings in shared memory, and the
// others multiply and run the epilogue, so that copies never wait for arithmetic.
//
// With a halo, the left ring holds a run of pixels with their neighbours, and each tap of the window reads it
// from another first row. That works because the hardware swizzles addresses, not offsets in a tile.
#pragma once
#include "common.cuh"

INLINE void wait(uint32 barrier, uint32 parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}

INLINE void arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives once this thread's copies have landed.
INLINE void publish(uint32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(barrier) : "memory");
}

// Padding is copied too: a plain store would need a fence, which waits for every read in flight.
template <uint32 WORD> __device__ uint4 padding = {WORD, WORD, WORD, WORD};

template <int PADDING> INLINE void copy(uint32 to, Piece from) {
  if constexpr (PADDING == 0) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from.address), "r"(from.inside ? 16 : 0));
  } else {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;"
                 "@!p cp.async.ca.shared.global [%0], [%3], 16; }"
                 :: "r"(to), "l"(from.address), "r"(int(from.inside)), "l"(&padding<(PADDING & 255) * 0x01010101u>));
  }
}

// Rows of WIDTH bytes. The 128 copying threads fill 2048 bytes in one pass.
template <int WIDTH> struct Rows {
  static constexpr int LANES = WIDTH / 16, PER_PASS = 128 / LANES;
  static constexpr uint64 MODE = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : WIDTH == 32 ? 3 : 0;

  static INLINE uint32 place(int thread) { return (thread ^ (thread >> 3 & (LANES - 1))) * 16; }

  // `second` is the distance to the second 16 bytes of a product, for rows that hold only the first.
  static INLINE uint64 descriptor(uint32 sixteenths, int second = 16) {
    return MODE << 62 | uint64(WIDTH / 2) << 32 | (sixteenths + (second / 16 << 16));
  }
};

template <int SLOTS> struct Ring {
  uint32 barriers, slot = 0, parity = 0;
  INLINE uint32 full() const { return barriers + slot * 16; }
  INLINE uint32 empty() const { return full() + 8; }
  INLINE void advance() {
    if (++slot == SLOTS) slot = 0, parity ^= 1;
  }
};

template <class S> struct Block {
  static constexpr int RUNS = S::N / (4 * S::V);
  static constexpr bool JOINT = S::TAPS == 1 && !S::RESIDENT;  // both operands share the left ring's barriers
  typedef Rows<S::LEFT_WIDTH> Left;
  typedef Rows<S::RIGHT_WIDTH> Right;

  struct alignas(16) Kept {
    typename S::Columns columns;
    uint4 gap;  // puts the four that a warp reads at once into different banks
  };

  const S& step;
  Kept* kept;
  uint32 left_memory, right_memory;
  Ring<S::LEFT_SLOTS> lefts;
  Ring<S::RIGHT_SLOTS> rights;

  struct Tile {
    int batch, m, n;
  };

  INLINE Tile tile_at(int number) const {
    int row = quotient<S::COLUMN_TILES>(number), batch = S::BATCHED ? quotient(row, step.row_tiles()) : 0;
    row -= batch * step.row_tiles();
    return {batch, (step.backwards() ? step.row_tiles() - 1 - row : row) * S::M, modulus<S::COLUMN_TILES>(number) * S::N};
  }

  INLINE void copy_left(Tile tile, int chunk) {
    uint32 to = left_memory + lefts.slot * S::LEFT_BYTES + Left::place(threadIdx.x);
    int first = threadIdx.x / Left::LANES, lane = threadIdx.x % Left::LANES;
#pragma unroll S::LEFT_UNROLL
    for (int row = 0; row < S::LEFT_ROWS; row += Left::PER_PASS, to += 2048)
      copy<S::PADDING>(to, step.left(tile.batch, tile.m + first + row, chunk, lane));
  }

  INLINE void copy_right(Tile tile, int chunk, int tap, int slot) {
    uint32 to = right_memory + slot * S::RIGHT_BYTES + Right::place(threadIdx.x);
    int first = threadIdx.x / Right::LANES, lane = threadIdx.x % Right::LANES;
    int column = tile.n + column_of<S::V>(first);
    UNROLL for (int row = 0; row < S::N; row += Right::PER_PASS, to += 2048)
      if (S::N % Right::PER_PASS == 0 || row + first < S::N)
        copy<0>(to, step.right(tile.batch, column + column_of<S::V>(row), chunk, tap, lane));
  }

  INLINE void produce() {
    if constexpr (S::RESIDENT) {
#pragma unroll 1
      for (int slot = 0; slot < S::RIGHT_SLOTS; ++slot)
        copy_right(tile_at(blockIdx.x), slot / S::TAPS, slot % S::TAPS, slot);
      publish(rights.full());
    }
    wait_for_inputs();
    asm volatile("griddepcontrol.launch_dependents;");
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_at(number);
#pragma unroll 1
      for (int chunk = 0; chunk < step.chunks(); ++chunk) {
        wait(lefts.empty(), lefts.parity ^ 1);
        copy_left(tile, chunk);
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

  static INLINE void release(uint32 barrier) {
    if (threadIdx.x % 32 == 0) arrive(barrier);
  }

  // One batch of products stays in flight, so a slot is released one batch late.
  INLINE void multiply(typename S::Sum (&sums)[S::SLABS][S::N / 2], int group, int begin, int end) {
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
        if (tap == 0 || !S::RESIDENT) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        UNROLL for (int k = 0; k < S::RIGHT_WIDTH; k += 32)
          UNROLL for (int slab = 0; slab < S::SLABS; ++slab)
            S::multiply(sums[slab],
                        Left::descriptor(left + ((slab * 64 + S::shift(tap)) * S::LEFT_WIDTH + k) / 16, S::gap(tap)),
                        Right::descriptor(right + k / 16), later || tap || k);
        if (tap == S::TAPS - 1 || !S::RESIDENT) {
          asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
          asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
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
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLL for (int slab = 0; slab < S::SLABS; ++slab)
      UNROLL for (int i = 0; i < S::N / 2; ++i) pin(sums[slab][i]);
    release(last_left);
    if constexpr (!JOINT && !S::RESIDENT) release(last_right);
  }

  // Keeps the compiler from reading a sum before the wait.
  static INLINE void pin(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
  static INLINE void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

  // With S::AHEAD, what the epilogue adds is fetched a whole tile before it is needed. With S::KEEPS_COLUMNS,
  // scales and biases wait in shared memory: in the first-level cache they would queue behind those reads.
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
        step.columns(0, tile_at(blockIdx.x).n / S::V + own, columns);
        kept[own].columns = columns;
      }
      asm volatile("bar.sync 1, %0;" :: "n"(128 * S::GROUPS) : "memory");
    }
    if constexpr (S::RESIDENT) wait(rights.full(), 0);
    wait_for_inputs();
    if constexpr (S::AHEAD) {
      UNROLL for (int j = 0; j < RUNS; ++j) fetch(tile_at(blockIdx.x), j);
    }
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_at(number), next = tile_at(number + gridDim.x);
      typename S::Sum sums[S::PRODUCTS][S::SLABS][S::N / 2];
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
          UNROLL for (int e = 0; e < S::PRODUCTS * S::V; ++e)
            own[e] = sums[e / S::V][i / 2][(j * S::V + e % S::V) / 2 * 4 + i % 2 * 2 + e % 2];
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
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(barriers + threadIdx.x * 8), "r"(threadIdx.x % 2 ? 4 * S::GROUPS : 128) : "memory");
  __syncthreads();
  auto kept = (typename Block<S>::Kept*)(memory + (barriers + 512 - start));
  Block<S> block{step, kept, left, right, {barriers}, {barriers + S::LEFT_SLOTS * 16}};
  if (threadIdx.x < 128) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(S::COPY_REGISTERS));
    block.produce();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(S::PRODUCT_REGISTERS));
    block.consume();
  }
}
