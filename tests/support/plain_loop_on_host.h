// Stands in for Hopper's main loops: it does on one thread what a whole grid does.
template <class S> typename S::Sum operand(Piece piece, int i, int padding) {
  if (!piece.inside) return padding;
  require_aligned<16>(piece.address);
  return ((const typename S::Operand*)piece.address)[i];
}

template <class S> typename S::Sum product(Piece left, Piece right) {
  typedef typename S::Sum Sum;
  Sum sum = 0;
  for (int i = 0; i < 16 / sizeof(typename S::Operand); ++i) sum += operand<S>(left, i, S::PADDING) * operand<S>(right, i, 0);
  return sum;
}

template <class S> typename S::Sum product(const S& step, int batch, int m, int n, bool side) {
  typename S::Sum sum = 0;
  for (int chunk = side ? S::MAIN_CHUNKS : 0; chunk < (side ? step.chunks() : S::MAIN_CHUNKS); ++chunk)
    for (int tap = 0; tap < S::TAPS; ++tap)
      for (int lane = 0; lane < S::RIGHT_WIDTH / 16; ++lane) {
        int shift = S::shift(tap) + (S::LEFT_WIDTH == 16) * lane * S::gap(tap) / 16;
        if (S::M + shift > S::LEFT_ROWS || S::gap(tap) <= 0) __builtin_trap();
        Piece left = step.left(batch, m + shift, chunk, S::LEFT_WIDTH == 16 ? 0 : lane);
        sum += product<S>(left, step.right(batch, n, chunk, tap, lane));
      }
  return sum;
}

template <class S> void run(const S& step) {
  int tiles = step.tiles();
  if constexpr (requires { S::SPLIT; }) tiles /= S::SPLIT;
  for (int batch = 0; batch < tiles / step.row_tiles() / S::COLUMN_TILES; ++batch)
    for (int m = 0; m < step.row_tiles() * S::M; ++m)
      for (int run = 0; run < S::COLUMN_TILES * S::N / S::V; ++run) {
        typename S::Sum sums[2 * S::V];
        typename S::Columns columns;
        typename S::Fetched fetched;
        for (int e = 0; e < 2 * S::V; ++e) sums[e] = product(step, batch, m, run * S::V + e % S::V, e >= S::V);
        step.columns(batch, run, columns);
        step.fetch(batch, m, run, fetched);
        step.finish(batch, m, run, sums, columns, fetched);
      }
}

template <class S> requires requires { typename S::Next; } void run(const S& step) {
  typedef typename S::Next Next;
  Next next{step};
  for (int m = 0; m < step.tiles() * S::M; ++m) {
    alignas(16) Vector<typename S::Operand, S::V> runs[S::COLUMN_TILES * S::N / S::V];
    int run = 0;
    for (auto& passed : runs) {
      typename S::Sum sums[2 * S::V];
      typename S::Columns columns;
      typename S::Fetched fetched;
      for (int e = 0; e < 2 * S::V; ++e) sums[e] = product(step, 0, m, run * S::V + e % S::V, e >= S::V);
      step.columns(0, run, columns);
      step.fetch(0, m, run, fetched);
      step.finish(0, m, run++, sums, columns, fetched, passed);
    }
    for (int own = 0; own < Next::N / Next::V; ++own) {
      typename S::Sum sums[Next::V] = {};
      typename Next::Columns columns;
      typename Next::Fetched fetched;
      for (int e = 0; e < Next::V; ++e)
        for (int k = 0; k < run; ++k) sums[e] += product<S>({runs + k, true}, next.right(0, own * Next::V + e, k / 4, 0, k % 4));
      next.columns(0, own, columns);
      next.fetch(0, m, own, fetched);
      next.finish(0, m, own, sums, columns, fetched);
    }
  }
}
