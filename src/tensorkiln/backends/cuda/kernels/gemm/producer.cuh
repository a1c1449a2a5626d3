// The copies with which the first warpgroup of a block fills one slot of an operand, through `cp.async`.
#pragma once
#include "wgmma.cuh"

template <class S> INLINE void copy_left_slot(const S& step, uint32 slot, Tile tile, int chunk) {
  typedef Rows<S::LEFT_WIDTH> Left;
  uint32 to = slot + Left::place(threadIdx.x);
  int first = threadIdx.x / Left::LANES, lane = threadIdx.x % Left::LANES;
#pragma unroll S::LEFT_UNROLL
  for (int row = 0; row < S::LEFT_ROWS; row += Left::PER_PASS, to += 2048)
    copy<S::PADDING>(to, step.left(tile.batch, tile.m + first + row, chunk, lane));
}

template <class S> INLINE void copy_right_slot(const S& step, uint32 slot, Tile tile, int chunk, int tap) {
  typedef Rows<S::RIGHT_WIDTH> Right;
  uint32 to = slot + Right::place(threadIdx.x);
  int first = threadIdx.x / Right::LANES, lane = threadIdx.x % Right::LANES;
  int column = tile.n + column_of<S::V>(first);
  UNROLL for (int row = 0; row < S::N; row += Right::PER_PASS, to += 2048)
    if (S::N % Right::PER_PASS == 0 || row + first < S::N)
      copy<0>(to, step.right(tile.batch, column + column_of<S::V>(row), chunk, tap, lane));
}

// A warp has done with a slot.
INLINE void release(uint32 barrier) {
  if (threadIdx.x % 32 == 0) arrive(barrier);
}
