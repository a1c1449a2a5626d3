// A depthwise convolution and the 1×1 convolution after it, whose input then never leaves the SM.
//
// A block has S::PATCHES patches, with all their channels. Its threads each compute one patch for a few channels, and round
// that into a tile in shared memory. Its warps then multiply the tile by the weights, 16 rows by 4 × S::V columns at a time.
// The rows of both are S::PITCH bytes apart, an odd number of 16, so that `ldmatrix` meets no bank conflict.
#pragma once
#include "cp_async.cuh"
#include "patch.cuh"
#include "tiling.cuh"
#include "warp_mma.cuh"

template <class S> struct Separable {
  typedef Patch<S> P;
  typedef typename S::Operand Operand;
  static constexpr int AREA = S::TALL * S::WIDE, ROWS = (S::PATCHES * AREA + 15) / 16 * 16, LANES = S::PITCH / 16 - 1;
  static constexpr int N = 4 * S::V, ROW_TILES = ROWS / 16, TILES = ROW_TILES * S::COLUMN_TILES;
  static constexpr int EACH = (TILES * 32 + S::THREADS - 1) / S::THREADS;  // tiles for a warp, which go down the rows

  // What a thread needs to finish one of its warp's tiles.
  struct Outputs {
    int rows[2], run;
    typename S::Columns columns;
    typename S::Fetched fetched[2];
  };

  const S& step;
  uint32 left, right;
  int* rows;  // `row_of` for each

  INLINE void copy_weights() const {
    for (int i = threadIdx.x; i < S::COLUMN_TILES * N * LANES; i += S::THREADS) {
      int row = quotient<LANES>(i), lane = modulus<LANES>(i);
      copy<0, 16>(right + row * S::PITCH + lane * 16, step.right(column_of<S::V>(row), lane));
    }
    commit_copies();
  }

  // No thread has the last channels of K. Their weights are zero, but a float there could still be a NaN.
  INLINE void clear_spare_channels() const {
    for (int i = threadIdx.x; i < 2 * ROWS; i += S::THREADS)
      store_shared(left + i / 2 * S::PITCH + (LANES - 1 - i % 2) * 16, make_uint4(0, 0, 0, 0));
    __syncthreads();
  }

  // The row of the whole GEMM for one of the tile, or one past the last.
  INLINE int row_of(int row) const {
    P patch = P::at(step, blockIdx.x * S::PATCHES + quotient<AREA>(row), 0);
    int y = patch.y + quotient<S::WIDE>(modulus<AREA>(row)) * S::DILATION_Y, x = patch.x + modulus<S::WIDE>(row) * S::DILATION_X;
    bool real = (row < S::PATCHES * AREA) & (patch.image < step.images()) & (y < step.height()) & (x < step.width());
    return real ? (patch.image * step.height() + y) * step.width() + x : step.images() * step.height() * step.width();
  }

  INLINE void read_columns(Outputs& to, int tile) const {
    to.run = quotient<ROW_TILES>(tile) * 4 + threadIdx.x % 4;
    step.columns(0, to.run, to.columns);
  }

  static INLINE int first_row(int tile) { return modulus<ROW_TILES>(tile) * 16 + threadIdx.x % 32 / 4; }

  INLINE void fetch(Outputs& to) const {
    UNROLL for (int i = 0; i < 2; ++i) step.fetch(0, to.rows[i], to.run, to.fetched[i]);
  }

  INLINE void multiply_tile(const Outputs& outputs, int tile) const {
    int lane = threadIdx.x % 32;
    uint32 lines = left + (modulus<ROW_TILES>(tile) * 16 + lane % 16) * S::PITCH + lane / 16 * 16;
    uint32 columns = right + (quotient<ROW_TILES>(tile) * N + lane / 16 * 8 + lane % 8) * S::PITCH + lane / 8 % 2 * 16;
    typename S::Sum sums[N / 8][4] = {};
    UNROLL for (int k = 0; k < LANES * 16; k += 32) {
      uint32 a[4], b[N / 16][4];
      load_matrices(a, lines + k);
      UNROLL for (int j = 0; j < N / 16; ++j) load_matrices(b[j], columns + j * 16 * S::PITCH + k);
      UNROLL for (int j = 0; j < N / 8; ++j) multiply<false>(sums[j], a, b[j / 2] + j % 2 * 2, Operand());
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      typename S::Sum own[S::V];
      UNROLL for (int e = 0; e < S::V; ++e) own[e] = sums[e / 2][2 * i + e % 2];
      step.finish(0, outputs.rows[i], outputs.run, own, outputs.columns, outputs.fetched[i]);
    }
  }

  INLINE void compute() const {
    int own = quotient<S::RUNS>(threadIdx.x), tile = threadIdx.x / 32 * EACH, end = min(tile + EACH, TILES);
    P patch = P::at(step, blockIdx.x * S::PATCHES + own, modulus<S::RUNS>(threadIdx.x));
    typename P::Taps taps[S::TAPS_Y];
    typename S::Tables tables;
    Outputs outputs;
    copy_weights();
    UNROLL for (int line = 0; line < S::TAPS_Y; ++line) patch.load_taps(taps[line], line);
    step.tables(patch.run, tables);
    UNROLL for (int i = 0; i < 2; ++i) outputs.rows[i] = row_of(first_row(tile) + 8 * i);
    if constexpr (EACH > 1)
      for (int row = threadIdx.x; row < ROWS; row += S::THREADS) rows[row] = row_of(row);
    if constexpr (S::CONSTANT_COLUMNS) read_columns(outputs, min(tile, TILES - 1));
    if constexpr (!P::INTEGERS && S::RUNS * P::V * sizeof(Operand) < LANES * 16) clear_spare_channels();
    start_next_kernel();
    wait_for_inputs();

    if constexpr (!S::CONSTANT_COLUMNS) read_columns(outputs, min(tile, TILES - 1));
    fetch(outputs);
    auto keep = [&](int out, const typename P::Sums& sums) {
      UNROLL for (int i = 0; i < S::WIDE; ++i) {
        float values[P::V];
        step.activate(patch.run, sums[i], tables, values);
        put_shared<Operand>(left + (own * AREA + out * S::WIDE + i) * S::PITCH + patch.run * P::V * sizeof(Operand), values);
      }
    };
    if (own < S::PATCHES && patch.image < step.images()) patch.convolve(taps, keep);
    wait_for_copies<0>();
    __syncthreads();
    _Pragma("unroll 1") while (tile < end) {
      multiply_tile(outputs, tile);
      if (EACH == 1 || ++tile == end) break;
      if (S::COLUMN_TILES > 1 && modulus<ROW_TILES>(tile) == 0) read_columns(outputs, tile);
      UNROLL for (int i = 0; i < 2; ++i) outputs.rows[i] = rows[first_row(tile) + 8 * i];
      fetch(outputs);
    }
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ __align__(16) char memory[];
  constexpr int RIGHT = Separable<S>::ROWS * S::PITCH, END = RIGHT + S::COLUMN_TILES * Separable<S>::N * S::PITCH;
  uint32 left = __cvta_generic_to_shared(memory);
  Separable<S>{step, left, left + RIGHT, (int*)(memory + END)}.compute();
}
