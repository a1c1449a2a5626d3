// Stands in for the main loops that load through TMA: it does on one thread what a whole grid does.
// A tensor map is as the fake driver encodes it.
struct TensorMap {
  uint64 address, sizes[5], strides[4], box[5], rank;

  // The element at these coordinates, of which the first counts bytes.
  template <class T> float at(uint64 byte, uint64 a, uint64 b, uint64 c = 0, uint64 d = 0) const {
    uint64 place[] = {byte, a, b, c, d}, offset = byte;
    for (int axis = 0; axis < rank; ++axis) {
      if (place[axis] >= sizes[axis]) return 0;
      if (axis) offset += place[axis] * strides[axis - 1];
    }
    return *(const T*)(address + offset);
  }
};

template <class S> void finish(const S& step, int batch, int m, int run, const typename S::Sum* sums) {
  typename S::Columns columns;
  typename S::Fetched fetched;
  step.columns(batch, run, columns);
  step.fetch(batch, m, run, fetched);
  step.finish(batch, m, run, sums, columns, fetched);
}

template <class S> requires requires { S::MAIN_CHUNKS; } void run(const S& step) {
  typedef typename S::Operand T;
  for (int m = 0; m < step.row_tiles() * S::M; ++m)
    for (int run = 0; run < S::COLUMN_TILES * S::N / S::V; ++run) {
      typename S::Sum sums[S::PRODUCTS * S::V] = {};
      for (int e = 0; e < S::PRODUCTS * S::V; ++e)
        for (int byte = 0; byte < S::MAIN_CHUNKS * 128; byte += sizeof(T))
          sums[e] += typename S::Sum(step.left_map()->template at<T>(byte, m, step.left_start()) *
                                     step.right_map(e / S::V)->template at<T>(byte, e % 2, run % 4, e % S::V / 2, run / 4));
      finish(step, 0, m, run, sums);
    }
}

// Like the kernel, it leaves out the keys that the masks hide, unless they hide them all.
template <class S> void attend(const S& step, int batch, int row, float* sums) {
  typedef typename S::Operand T;
  auto in_band = [&](int key) { return step.first_key(row) <= key && key <= step.last_key(row); };
  auto is_seen = [&](int key) { return in_band(key) && !step.is_padding(batch, key); };
  bool sees_any = false;
  for (int key = 0; key < step.keys(); ++key) sees_any |= is_seen(key);
  float scores[step.keys()], top = -__builtin_inff(), total = 0;
  for (int key = 0; key < step.keys(); ++key) {
    float qk = 0, terms[S::TERMS + 1];
    for (int byte = 0; byte < S::KEY_BYTES; byte += sizeof(T))
      qk += step.query_map()->template at<T>(byte, row, step.query_start(batch)) *
            step.key_map()->template at<T>(byte, key, step.key_start(batch));
    step.terms(batch, key, terms);
    scores[key] = !in_band(key) ? step.score(batch, row, key, qk, terms)
                  : S::SCALED   ? qk * step.scale()
                                : step.inner_score(batch, row, key, qk, terms);
    top = fmaxf(top, scores[key]);
  }
  for (int key = 0; key < step.keys(); ++key) {
    if (sees_any && !is_seen(key)) continue;
    float weight = scores[key] == -__builtin_inff() ? 0 : expf(scores[key] - top);
    total += weight;
    for (int column = 0; column < S::VALUE_BYTES / 2; ++column)
      sums[column] += weight * step.value_map()->template at<T>(2 * column, key, step.value_start(batch));
  }
  for (int column = 0; column < S::VALUE_BYTES / 2; ++column)
    sums[column] = S::EMPTY_IS_ZERO && total == 0 ? 0 : sums[column] / total;
}

template <class S> requires requires { S::TERMS; } void run(const S& step) {
  for (int batch = 0; batch < step.tiles() / step.row_tiles(); ++batch)
    for (int row = 0; row < step.rows(); ++row) {
      float sums[S::VALUE_BYTES / 2] = {};
      attend(step, batch, row, sums);
      for (int run = 0; run < S::VALUE_BYTES / 2 / S::V; ++run) finish(step, batch, row, run, sums + run * S::V);
    }
}
