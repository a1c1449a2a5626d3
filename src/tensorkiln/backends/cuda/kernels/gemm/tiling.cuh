// What every main loop shares: the order of the tiles, and that of a tile's columns.
#pragma once
#include "common.cuh"

struct Tile {
  int batch, m, n;
};

template <class S> INLINE Tile tile_at(const S& step, int number) {
  int row = quotient<S::COLUMN_TILES>(number), batch = S::BATCHED ? quotient(row, step.row_tiles()) : 0;
  row -= batch * step.row_tiles();
  return {batch, (step.backwards() ? step.row_tiles() - 1 - row : row) * S::M, modulus<S::COLUMN_TILES>(number) * S::N};
}

// An accumulator fragment gives a thread the columns 8j + 2q and the next, for its q = lane % 4. Loading row `row` of the
// right operand from this column instead leaves each thread with runs of V neighbouring columns.
template <int V> INLINE constexpr int column_of(int row) {
  int within = row % (4 * V);
  return row - within + within % 8 / 2 * V + within / 8 * 2 + within % 2;
}
