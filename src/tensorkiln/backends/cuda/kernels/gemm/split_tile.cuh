// A tile whose K is split among a cluster of S::SPLIT blocks. Each warp's rows are finished by one block of the cluster, to
// which the others send their partial sums through distributed shared memory.
#pragma once
#include "wgmma.cuh"

INLINE uint32 bits_of(int sum) { return sum; }
INLINE uint32 bits_of(float sum) { return __float_as_uint(sum); }
INLINE void add_bits(int& sum, uint32 bits) { sum += bits; }
INLINE void add_bits(float& sum, uint32 bits) { sum += __uint_as_float(bits); }

template <class S> struct SplitTile {
  static constexpr int RUNS = S::N / (4 * S::V), WARP_BYTES = 64 * S::N;  // of one warp's accumulators

  const S& step;
  Tile tile;
  int part, warp;
  uint32 inboxes, deliveries;
  typename S::Columns columns[RUNS];
  typename S::Fetched fetched[RUNS][2];

  INLINE SplitTile(const S& step, uint32 inboxes, uint32 deliveries)
      : step(step), tile(tile_at(step, quotient<S::SPLIT>(blockIdx.x))), part(modulus<S::SPLIT>(blockIdx.x)),
        warp(__shfl_sync(~0u, threadIdx.x / 32, 0)), inboxes(inboxes), deliveries(deliveries) {}

  INLINE uint32 delivered() const { return deliveries + warp * 8; }
  INLINE bool finishes() const { return warp % S::SPLIT == part; }
  INLINE int row(int i) const { return tile.m + warp * 16 + threadIdx.x % 32 / 4 + 8 * i; }
  INLINE int run(int j) const { return tile.n / S::V + threadIdx.x % 4 + 4 * j; }

  INLINE uint32 inbox(int sender) const {
    return inboxes + (warp / S::SPLIT * (S::SPLIT - 1) + sender) * WARP_BYTES + threadIdx.x % 32 * 16;
  }

  // Every thread calls this once the block's other barriers are started, and later `wait_for_cluster`.
  INLINE void start_barriers() const {
    if constexpr (S::SPLIT > 1) {
      if (threadIdx.x % 32 == 0) start_barrier(delivered(), 1), expect(delivered(), (S::SPLIT - 1) * WARP_BYTES);
      asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
    }
    __syncthreads();
  }

  static INLINE void wait_for_cluster() { if constexpr (S::SPLIT > 1) asm volatile("barrier.cluster.wait;" ::: "memory"); }

  INLINE void read_columns() { UNROLL for (int j = 0; j < RUNS; ++j) step.columns(tile.batch, run(j), columns[j]); }

  // What the epilogue needs is read in two parts: before the inputs are ready, and after.
  INLINE void read_constants() { if constexpr (S::CONSTANT_COLUMNS) read_columns(); }

  INLINE void read_inputs() {
    if (!finishes()) return;
    if constexpr (!S::CONSTANT_COLUMNS) read_columns();
    UNROLL for (int j = 0; j < RUNS; ++j)
      UNROLL for (int i = 0; i < 2; ++i) step.fetch(tile.batch, row(i), run(j), fetched[j][i]);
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

  INLINE void finish(Sums<S>* sums) const {
    if constexpr (S::SPLIT > 1) {
      if (!finishes()) return send(sums[0][0]);
      receive(sums[0][0]);
    }
    UNROLL for (int j = 0; j < RUNS; ++j)
      UNROLL for (int i = 0; i < 2; ++i) {
        typename S::Sum own[S::PRODUCTS * S::V];
        sums_of_run<S>(own, sums, i, j);
        step.finish(tile.batch, row(i), run(j), own, columns[j], fetched[j][i]);
      }
  }
};
