// A low-latency split-K GEMM for sm_90a: a block has one tile, and copies all its operands at once.
//
// With programmatic dependent launch, blocks start while earlier kernels still run. Until their inputs are
// ready, they load their weights and compute their addresses.
//
// A cluster of S::SPLIT blocks shares a tile's K. Each warp's rows are finished by one block of the cluster, to
// which the others send their partial sums through distributed shared memory.
#pragma once
#include "wgmma.cuh"

INLINE uint32 bits_of(int sum) { return sum; }
INLINE uint32 bits_of(float sum) { return __float_as_uint(sum); }
INLINE void add_bits(int& sum, uint32 bits) { sum += bits; }
INLINE void add_bits(float& sum, uint32 bits) { sum += __uint_as_float(bits); }

template <class S> struct Block {
  static constexpr int RUNS = S::N / (4 * S::V), WARP_BYTES = 64 * S::N;  // of one warp's accumulators
  static constexpr int PASSES = (S::LEFT_BYTES / 2048 + S::GROUPS - 1) / S::GROUPS;  // to copy one chunk
  typedef Rows<S::LEFT_WIDTH> Left;
  typedef Rows<S::RIGHT_WIDTH> Right;

  const S& step;
  Tile tile;
  int part, group, warp;
  uint32 left_memory, right_memory, inboxes, barriers;

  INLINE uint32 landed(int chunk) const { return barriers + chunk * 8; }
  INLINE uint32 delivered() const { return landed(S::CHUNKS + warp); }
  INLINE bool finishes() const { return warp % S::SPLIT == part; }

  INLINE uint32 inbox(int sender) const {
    return inboxes + (warp / S::SPLIT * (S::SPLIT - 1) + sender) * WARP_BYTES + threadIdx.x % 32 * 16;
  }

  INLINE void start_barriers() const {
    if (threadIdx.x < S::CHUNKS) start_barrier(landed(threadIdx.x), 128 * S::GROUPS);
    if constexpr (S::SPLIT > 1) {
      if (threadIdx.x % 32 == 0) {
        start_barrier(delivered(), 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(delivered()), "n"((S::SPLIT - 1) * WARP_BYTES) : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
    }
    __syncthreads();
  }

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
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll S::TAPS <= 16 ? S::TAPS : 1
      for (int tap = 0; tap < S::TAPS; ++tap)
        multiply_tap<S>(sums, left, (right_memory + (chunk * S::TAPS + tap) * S::RIGHT_BYTES) / 16, tap, chunk > begin);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
    wait_for_sums(sums);
  }

  INLINE void send(const typename S::Sum* sums) const {
    int to = warp % S::SPLIT;
    uint32 address = in_block(inbox(part - (part > to)), to), barrier = in_block(delivered(), to);
    UNROLL for (int i = 0; i < S::N / 2; i += 4)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                   :: "r"(address + i * 128), "r"(barrier), "r"(bits_of(sums[i])), "r"(bits_of(sums[i + 1])),
                      "r"(bits_of(sums[i + 2])), "r"(bits_of(sums[i + 3])) : "memory");
  }

  INLINE void receive(typename S::Sum* sums) const {
    wait(delivered(), 0);
    UNROLL for (int sender = 0; sender < S::SPLIT - 1; ++sender)
      UNROLL for (int i = 0; i < S::N / 2; i += 4) {
        uint32 w[4];
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"(inbox(sender) + i * 128) : "memory");
        UNROLL for (int e = 0; e < 4; ++e) add_bits(sums[i + e], w[e]);
      }
  }

  INLINE void compute() const {
    int row = tile.m + warp * 16 + threadIdx.x % 32 / 4, run = tile.n / S::V + threadIdx.x % 4;
    typename S::Columns columns[RUNS];
    typename S::Fetched fetched[RUNS][2];
    auto read_columns = [&] { UNROLL for (int j = 0; j < RUNS; ++j) step.columns(tile.batch, run + 4 * j, columns[j]); };
    if constexpr (S::CONSTANT_COLUMNS) read_columns();
    const void* sources[S::CHUNKS * PASSES];
    uint32 wanted = plan_left(sources);
    if constexpr (S::SPLIT > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    start_next_kernel();  // any sooner, and later kernels crowd onto a few SMs
    wait_for_inputs();
    copy_left(sources, wanted);
    if (finishes()) {
      if constexpr (!S::CONSTANT_COLUMNS) read_columns();
      UNROLL for (int j = 0; j < RUNS; ++j)
        UNROLL for (int i = 0; i < 2; ++i) step.fetch(tile.batch, row + 8 * i, run + 4 * j, fetched[j][i]);
    }
    Sums<S> sums[S::PRODUCTS];
    multiply(sums[0], 0, S::PRODUCTS > 1 ? S::MAIN_CHUNKS : S::CHUNKS);
    if constexpr (S::PRODUCTS > 1) multiply(sums[1], S::MAIN_CHUNKS, S::CHUNKS);
    if constexpr (S::SPLIT > 1) {
      if (!finishes()) return send(sums[0][0]);
      receive(sums[0][0]);
    }
    UNROLL for (int j = 0; j < RUNS; ++j)
      UNROLL for (int i = 0; i < 2; ++i) {
        typename S::Sum own[S::PRODUCTS * S::V];
        sums_of_run<S>(own, sums, i, j);
        step.finish(tile.batch, row + 8 * i, run + 4 * j, own, columns[j], fetched[j][i]);
      }
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ char memory[];
  uint32 left = (__cvta_generic_to_shared(memory) + 1023) & ~1023u, right = left + S::CHUNKS * S::LEFT_BYTES;
  uint32 inboxes = right + S::CHUNKS * S::TAPS * S::RIGHT_BYTES;
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), group = S::GROUPS > 1 ? warp / 4 : 0;
  Tile tile = tile_at(step, quotient<S::SPLIT>(blockIdx.x));
  Block<S> block{step, tile, modulus<S::SPLIT>(blockIdx.x), group, warp, left, right, inboxes, inboxes + S::INBOX_BYTES};
  block.start_barriers();
  block.copy_right();
  block.compute();
}
