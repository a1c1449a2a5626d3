// A depthwise convolution with a fused epilogue. Each thread has one patch, and may also sum its outputs for a pool.
#pragma once
#include "patch.cuh"

template <class S> INLINE void run(const S& step) {
  typedef Patch<S> P;
  int thread = blockIdx.x * S::THREADS + threadIdx.x;
  P patch = P::at(step, quotient<S::RUNS>(thread), modulus<S::RUNS>(thread));
  if (patch.image >= step.images()) return;

  typename P::Taps taps[S::TAPS_Y];
  typename S::Columns columns;
  if constexpr (!S::LOOPS) UNROLL for (int line = 0; line < S::TAPS_Y; ++line) patch.load_taps(taps[line], line);
  if constexpr (S::KEEPS_COLUMNS) step.columns(0, patch.run, columns);
  start_next_kernel();
  wait_for_inputs();

  float pooled[P::V] = {};
  auto finish = [&](int out, const typename P::Sums& sums) {
    int y = patch.y + out * S::DILATION_Y, batch = patch.image * step.height() + y;
    if (S::RAGGED && y >= step.height()) return;
    if constexpr (!S::KEEPS_COLUMNS) step.columns(batch, patch.run, columns);
    typename S::Fetched fetched[S::WIDE];
    UNROLL for (int i = 0; i < S::WIDE; ++i) step.fetch(batch, patch.x + i * S::DILATION_X, patch.run, fetched[i]);
    UNROLL for (int i = 0; i < S::WIDE; ++i) {
      step.finish(batch, patch.x + i * S::DILATION_X, patch.run, sums[i], columns, fetched[i]);
      if constexpr (S::POOLS) step.pool(batch, patch.x + i, patch.run, sums[i], columns, fetched[i], pooled);
    }
  };
  if constexpr (S::LOOPS) {
    typename P::Sums sums = {};
    patch.convolve_in_loop(sums);
    finish(0, sums);
  } else {
    patch.convolve(taps, finish);
  }
  if constexpr (S::POOLS) put(step.partial_sums(quotient<S::RUNS>(thread), patch.run), pooled, true);
}
