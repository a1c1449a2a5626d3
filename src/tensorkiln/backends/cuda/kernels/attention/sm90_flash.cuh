// Flash attention for sm_90a, after FlashAttention-3 (Shah et al., 2024). Each block loops over tiles of queries.
//
// One producer warp finds the tiles of keys that the masks leave, and loads them through TMA. Each consumer warpgroup has
// 64 queries. Their scores stay in registers, where the softmax turns them into the left operand of the second GEMM.
#pragma once
#include "tma.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// The four threads of a quad hold one row.
INLINE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

INLINE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

INLINE void pin(uint32& word) { asm volatile("" : "+r"(word) :: "memory"); }
template <class T, int COUNT> INLINE void pin(T (&all)[COUNT]) { UNROLL for (int i = 0; i < COUNT; ++i) pin(all[i]); }

// A tile of ROWS rows of BYTES bytes, as panels that are WIDTH bytes wide.
template <int ROWS, int BYTES, int WIDTH> struct Panels {
  static constexpr int PANEL = ROWS * WIDTH, SIZE = ROWS * BYTES;

  static INLINE void load(uint32 to, const TensorMap* map, uint32 barrier, int row, int start) {
    expect(barrier, SIZE);
    UNROLL for (int byte = 0; byte < BYTES; byte += WIDTH) copy_tile(to + byte * ROWS, map, barrier, byte, row, start);
  }

  static INLINE uint64 descriptor(uint32 tile, int row, int byte) {
    return Rows<WIDTH>::descriptor(tile / 16 + (byte / WIDTH * PANEL + row * WIDTH + byte % WIDTH) / 16);
  }

  // For an MMA whose K runs down the rows.
  static INLINE uint64 transposed(uint32 tile, int row) { return Rows<WIDTH>::descriptor(tile / 16 + row * WIDTH / 16, PANEL); }
};

template <class S> struct Block {
  static constexpr int M = 64 * S::GROUPS, N = S::N, COLUMNS = S::VALUE_BYTES / 2;
  typedef Panels<M, S::KEY_BYTES, S::KEY_WIDTH> Queries;
  typedef Panels<N, S::KEY_BYTES, S::KEY_WIDTH> Keys;
  typedef Panels<N, S::VALUE_BYTES, S::VALUE_WIDTH> Values;

  struct Shared {
    char queries[S::QUERY_SLOTS][Queries::SIZE], keys[S::SLOTS][Keys::SIZE], values[S::SLOTS][Values::SIZE];
    float staged[4 * S::GROUPS][8][40];          // eight rows of 32 outputs, on their way to other threads of the warp
    float terms[S::SLOTS][S::TERMS + !S::TERMS][N];  // the parts of a score that depend on the key alone
    int2 ranges[S::QUERY_SLOTS];                 // the first key, and the number of tiles of keys
    uint64 barriers[2 * (S::QUERY_SLOTS + 2 * S::SLOTS)];
  };
  static_assert(sizeof(Shared) + 1024 <= S::SHARED_BYTES);

  const S& step;
  Shared& shared;
  uint32 memory;
  Ring<S::QUERY_SLOTS> queries;
  Ring<S::SLOTS> keys, values;

  INLINE uint32 query_slot() const { return memory + queries.slot * Queries::SIZE; }
  INLINE uint32 key_slot() const { return memory + sizeof shared.queries + keys.slot * Keys::SIZE; }
  INLINE uint32 value_slot() const { return memory + sizeof shared.queries + sizeof shared.keys + values.slot * Values::SIZE; }

  // The last rows come first, since a causal mask leaves them the most keys.
  INLINE Tile tile_of(int number) const {
    int batch = quotient(number, step.row_tiles());
    int row = number - batch * step.row_tiles();
    if constexpr (S::ROTATES) row = modulus(row + quotient(batch * step.row_tiles(), gridDim.x), step.row_tiles());
    return {batch, (step.row_tiles() - 1 - row) * M, 0};
  }

  // A row with no key to see weighs the masked ones, so tiles are skipped only if every row is sure to have one.
  INLINE int2 range_of(Tile tile) const {
    int2 all = {0, quotient<N>(step.keys() + N - 1)};
    if (!(S::BANDED || S::PADDED) || step.keys() <= N) return all;
    int low = tile.m, high = min(tile.m + M, step.rows()) - 1;
    int first = step.first_key(low), last = step.last_key(high);
    bool sure = first <= step.last_key(low) && step.first_key(high) <= last;
    if constexpr (S::PADDED) {
      int least = step.keys(), most = -1, gaps = 0;
#pragma unroll 4
      for (int key = first + threadIdx.x % 32; key <= last; key += 32)
        if (step.is_padding(tile.batch, key)) gaps = 1;
        else least = min(least, key), most = key;
      first = __reduce_min_sync(~0u, least), last = __reduce_max_sync(~0u, most);
      if (__any_sync(~0u, gaps)) sure = step.first_key(high) <= first && first <= step.last_key(low);
    }
    return sure && first <= last ? int2{first, quotient<N>(last - first + N)} : all;
  }

  INLINE void produce() {
    int lane = threadIdx.x % 32;
    if (lane == 0) prefetch(step.query_map()), prefetch(step.key_map()), prefetch(step.value_map());
    wait_for_inputs();
    start_next_kernel();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      Tile tile = tile_of(number);
      int2 range = range_of(tile);
      wait(queries.empty(), queries.parity ^ 1);
      if (lane == 0) {
        shared.ranges[queries.slot] = range;
        Queries::load(query_slot(), step.query_map(), queries.full(), tile.m, step.query_start(tile.batch));
      }
      __syncwarp();
      queries.advance();
#pragma unroll 1
      for (int key = range.x; key < range.x + range.y * N; key += N) {
        wait(keys.empty(), keys.parity ^ 1);
        if (lane == 0) Keys::load(key_slot(), step.key_map(), keys.full(), key, step.key_start(tile.batch));
        if constexpr (S::TERMS > 0) {
          float terms[(N + 31) / 32][S::TERMS];
          UNROLL for (int i = 0; i < N; i += 32) step.terms(tile.batch, min(key + i + lane, step.keys() - 1), terms[i / 32]);
          UNROLL for (int i = 0; i < N; i += 32)
            UNROLL for (int term = 0; term < S::TERMS; ++term)
              if (i + lane < N) shared.terms[keys.slot][term][i + lane] = terms[i / 32][term];
          arrive(keys.full());
        }
        __syncwarp();
        keys.advance();
        wait(values.empty(), values.parity ^ 1);
        if (lane == 0) Values::load(value_slot(), step.value_map(), values.full(), key, step.value_start(tile.batch));
        __syncwarp();
        values.advance();
      }
    }
  }

  // A thread has two rows, eight apart. Element i of an accumulator is in the row i / 2 % 2.
  struct State {
    Tile tile;
    int group, row;
    float scores[N / 2], sums[COLUMNS / 2], top[2], total[2], fade[2];
    uint32 weights[N / 4];
  };

  INLINE void start_scores(State& s) {
    begin_mmas();
    UNROLL for (int byte = 0; byte < S::DEPTH_BYTES; byte += 32)
      S::multiply(s.scores, Queries::descriptor(query_slot() + s.group * 64 * S::KEY_WIDTH, 0, byte),
                  Keys::descriptor(key_slot(), 0, byte), byte > 0);
    commit_mmas();
  }

  INLINE void start_sums(State& s) {
    pin(s.weights), pin(s.sums);
    wait(values.full(), values.parity);
    begin_mmas();
    UNROLL for (int key = 0; key < N; key += 16) S::accumulate(s.sums, s.weights + key / 4, Values::transposed(value_slot(), key));
    commit_mmas();
  }

  INLINE void finish_sums(State& s) {
    wait_for_mmas<0>();
    pin(s.sums), pin(s.weights);
    arrive_as_warp(values.empty());
    values.advance();
  }

  // Rows and keys past the end repeat the last, so that a bias is read in bounds.
  template <bool EDGE> INLINE void apply_masks(State& s, int first) const {
    int own = threadIdx.x % 4 * 2;
    UNROLL for (int i = 0; i < N / 2; ++i) {
      int column = own + i / 4 * 8 + i % 2, row = min(s.row + i / 2 % 2 * 8, step.rows() - 1);
      float terms[S::TERMS + 1];
      UNROLL for (int term = 0; term < S::TERMS; ++term) {
        float2 pair = *(const float2*)&shared.terms[keys.slot][term][own + i / 4 * 8];
        terms[term] = i % 2 ? pair.y : pair.x;
      }
      s.scores[i] = EDGE ? step.score(s.tile.batch, row, S::READS_BIAS ? min(first + column, step.keys() - 1) : first + column, s.scores[i], terms)
                         : step.inner_score(s.tile.batch, row, first + column, s.scores[i], terms);
    }
  }

  // The scores are still to be multiplied by `scale`, which is positive. That and the maximum's subtraction take one FMA,
  // unless the maximum is so large that the FMA's rounded addend would no longer cancel it.
  INLINE void exponentiate(State& s, int first, float scale) const {
    if (int left = step.keys() - first; left < N) {
      UNROLL for (int i = 0; i < N / 2; ++i)
        if (int(threadIdx.x % 4 * 2) >= left - (i / 4 * 8 + i % 2)) s.scores[i] = minus_infinity();
    }
    float base[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float most[2] = {s.scores[2 * r], s.scores[2 * r + 1]};
      UNROLL for (int i = 4; i < N / 2; ++i) if (i / 2 % 2 == r) most[i % 2] = fmaxf(most[i % 2], s.scores[i]);
      float top = fmaxf(s.top[r], __fmul_rn(row_max(fmaxf(most[0], most[1])), scale));
      base[r] = top == minus_infinity() ? 0.f : top;
      s.fade[r] = quick_exp2((s.top[r] - base[r]) * LOG2_E), s.top[r] = top;
    }
    if (__any_sync(~0u, fmaxf(fabsf(base[0]), fabsf(base[1])) > 256.f)) {
      UNROLL for (int i = 0; i < N / 2; ++i) s.scores[i] = __fmul_rn(s.scores[i], scale) - base[i / 2 % 2];
      base[0] = base[1] = 0, scale = 1;
    }
    float sums[4] = {}, factor = scale * LOG2_E, shifts[2] = {base[0] * -LOG2_E, base[1] * -LOG2_E};
    UNROLL for (int i = 0; i < N / 2; ++i) {
      s.scores[i] = quick_exp2(fmaf(s.scores[i], factor, shifts[i / 2 % 2]));
      sums[i % 4] = i < 4 ? s.scores[i] : sums[i % 4] + s.scores[i];
    }
    UNROLL for (int r = 0; r < 2; ++r) s.total[r] = fmaf(s.total[r], s.fade[r], sums[2 * r] + sums[2 * r + 1]);
  }

  INLINE void softmax(State& s, int first, bool is_last) {
    pin(s.scores);
    if (is_last) arrive_as_warp(queries.empty());
    if constexpr (S::TERMS == 0) arrive_as_warp(keys.empty());
    int low = s.tile.m + s.group * 64;
    bool cut = S::BANDED && (first < step.first_key(low + 63) || min(first + N, step.keys()) - 1 > step.last_key(low));
    bool edge = cut || (S::READS_BIAS && first + N > step.keys());
    if (edge) apply_masks<true>(s, first);
    else if constexpr (!S::SCALED) apply_masks<false>(s, first);
    if constexpr (S::TERMS > 0) __syncwarp(), arrive_as_warp(keys.empty());
    keys.advance();
    exponentiate(s, first, S::SCALED && !edge ? step.scale() : 1.f);
  }

  static INLINE void round_weights(State& s) {
    UNROLL for (int i = 0; i < N / 4; ++i) s.weights[i] = S::pair(s.scores[2 * i], s.scores[2 * i + 1]);
  }

  static INLINE void rescale(State& s) { UNROLL for (int i = 0; i < COLUMNS / 2; ++i) s.sums[i] *= s.fade[i / 2 % 2]; }

  // With S::TURNS, the warpgroups start their MMAs in turn, so that one's softmax runs during the others' MMAs.
  static INLINE void take_turn(const State& s) { if constexpr (S::TURNS) wait_for_turn(s.group); }
  static INLINE void pass_turn(const State& s) { if constexpr (S::TURNS) give_turn(s.group + 1 == S::GROUPS ? 0 : s.group + 1); }

  // With S::OVERLAP, a tile's softmax also runs during the second GEMM of the tile before.
  INLINE void attend(State& s, int first, int count) {
    wait(keys.full(), keys.parity);
    take_turn(s), start_scores(s), pass_turn(s);
    wait_for_mmas<0>();
    softmax(s, first, count == 1);
    round_weights(s);
    UNROLL for (int i = 0; i < COLUMNS / 2; ++i) s.sums[i] = 0;
    if (S::OVERLAP && count > 1) wait(keys.full(), keys.parity);
#pragma unroll 1
    for (int done = 1; done < count; ++done) {
      if constexpr (S::OVERLAP) {
        take_turn(s), start_scores(s), start_sums(s), pass_turn(s);
        wait_for_mmas<1>();
        softmax(s, first + done * N, done + 1 == count);
        pin(s.scores);
        if (done + 1 < count) wait(keys.full(), keys.parity);  // a branch, past which ptxas will not hoist the next wait
        finish_sums(s);
      } else {
        take_turn(s), start_sums(s), finish_sums(s);
        wait(keys.full(), keys.parity);
        start_scores(s), pass_turn(s);
        wait_for_mmas<0>();
        softmax(s, first + done * N, done + 1 == count);
      }
      rescale(s), round_weights(s);
    }
    start_sums(s), finish_sums(s);
  }

  // The outputs pass through shared memory, so that each thread ends with runs of S::V neighbouring columns.
  INLINE void store(const State& s) {
    int lane = threadIdx.x % 32;
    float* staged = shared.staged[threadIdx.x / 32 - 4][lane / 4];
    UNROLL for (int r = 0; r < 2; ++r) {
      float total = row_sum(s.total[r]), factor = S::EMPTY_IS_ZERO && total == 0 ? 0.f : quick_reciprocal(total);
      UNROLL for (int column = 0; column < COLUMNS; column += 32) {
        __syncwarp();
        UNROLL for (int j = 0; j < 4; ++j) {
          const float* pair = s.sums + column / 2 + j * 4 + r * 2;
          *(float2*)(staged + j * 8 + lane % 4 * 2) = {pair[0] * factor, pair[1] * factor};
        }
        __syncwarp();
        UNROLL for (int j = 0; j < 32; j += 4 * S::V) {
          struct alignas(S::V < 4 ? 8 : 16) Run { float sums[S::V]; } own = *(const Run*)(staged + j + lane % 4 * S::V);
          int run = (column + j) / S::V + lane % 4;
          typename S::Columns columns;
          typename S::Fetched fetched;
          step.columns(s.tile.batch, run, columns);
          step.fetch(s.tile.batch, s.row + 8 * r, run, fetched);
          step.finish(s.tile.batch, s.row + 8 * r, run, own.sums, columns, fetched);
        }
      }
    }
  }

  INLINE void consume() {
    State s;
    s.group = __shfl_sync(~0u, threadIdx.x / 128 - 1, 0);
    if (s.group == S::GROUPS - 1) pass_turn(s);
    wait_for_inputs();
#pragma unroll 1
    for (int number = blockIdx.x; number < step.tiles(); number += gridDim.x) {
      s.tile = tile_of(number);
      s.row = s.tile.m + s.group * 64 + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
      s.top[0] = s.top[1] = minus_infinity(), s.total[0] = s.total[1] = 0;
      wait(queries.full(), queries.parity);
      int2 range = {0, quotient<N>(step.keys() + N - 1)};
      if ((S::BANDED || S::PADDED) && step.keys() > N) {
        range = shared.ranges[queries.slot];
        range = {__shfl_sync(~0u, range.x, 0), __shfl_sync(~0u, range.y, 0)};
      }
      attend(s, range.x, range.y);
      queries.advance();
      store(s);
    }
    if (s.group == 0) take_turn(s);
  }
};

template <class S> INLINE void run(const S& step) {
  typedef typename Block<S>::Shared Shared;
  extern __shared__ char memory[];
  uint32 start = __cvta_generic_to_shared(memory), aligned = (start + 1023) & ~1023u;
  Shared& shared = *(Shared*)(memory + (aligned - start));
  uint32 queries = __cvta_generic_to_shared(shared.barriers), keys = queries + 16 * S::QUERY_SLOTS, values = keys + 16 * S::SLOTS;
  if (uint32 barrier = queries + threadIdx.x * 8; barrier < values + 16 * S::SLOTS)
    start_barrier(barrier, threadIdx.x % 2 ? 4 * S::GROUPS : S::TERMS > 0 && keys <= barrier && barrier < values ? 33 : 1);
  share_barriers<1>();
  Block<S> block{step, shared, aligned, {queries}, {keys}, {values}};
  if (threadIdx.x < 128) {
    lower_registers<S::COPY_REGISTERS>();
    if (threadIdx.x < 32) block.produce();
  } else {
    raise_registers<S::PRODUCT_REGISTERS>();
    block.consume();
  }
}
