// A recurrent layer in one launch, with its weights on the chip for all time steps (Diamos et al., "Persistent
// RNNs", 2016).
//
// A cluster of S::CLUSTER blocks takes one direction of eight samples. Each warp has eight units: their weights
// are the rows of its MMAs, and the samples the columns, so a thread ends up with every gate of one unit for two
// samples. The first S::HELD chunks of 32 of a row are in registers, and the others in shared memory.
//
// After each time step a warp sends its hidden values to every block of the cluster. Two buffers take turns, and
// need no further barrier: nobody can send the state after next before all have read the present one.
#pragma once
#include "warp_mma.cuh"
#include "wgmma.cuh"

INLINE uint4 load_shared(uint32 from) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(from) : "memory");
  return x;
}

INLINE uint32 pair_of(float first, float second, float16) { return narrow(first) | uint32(narrow(second)) << 16; }
INLINE uint32 pair_of(float first, float second, bfloat16) { return bfloat16_pair(first, second); }

template <class S> struct Units {
  static constexpr int CHUNKS = S::CLUSTER * S::WARPS / 4, STATE_BYTES = CHUNKS * 512, TILES = (S::GATES + 1) / 2;
  static constexpr int CHAINS = CHUNKS >= 4 && S::HELD == CHUNKS && S::WARPS <= 4 ? 4 : CHUNKS >= 2 ? 2 : 1;

  const S& step;
  uint32 memory;
  int direction, first_sample, group, lane;  // `group` numbers the warps of the cluster
  uint4 held[S::HELD ? S::HELD : 1][S::GATES];
  float state[2][S::STATES];

  INLINE int unit() const { return group * 8 + lane / 4; }
  INLINE int sample(int i) const { return first_sample + lane % 4 * 2 + i; }
  // Threads past the last unit or sample repeat its work, and store nothing.
  INLINE int some_unit() const { return min(unit(), S::UNITS - 1); }
  INLINE int some_sample(int i) const { return min(sample(i), step.samples() - 1); }
  INLINE bool is_real(int i) const { return (unit() < S::UNITS) & (sample(i) < step.samples()); }

  INLINE uint32 barrier(int buffer) const { return memory + 2 * STATE_BYTES + buffer * 8; }

  INLINE uint32 spilled(int chunk, int gate) const {
    return memory + 2 * STATE_BYTES + 16 + (((chunk - S::HELD) * S::GATES + gate) * S::WARPS * 32 + threadIdx.x) * 16;
  }

  // A thread has eight neighbouring values of each chunk, of the weights and of the state alike.
  INLINE void load_weights() {
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      UNROLL for (int gate = 0; gate < S::GATES; ++gate) {
        int depth = chunk * 32 + lane % 4 * 8;
        uint4 x = {0, 0, 0, 0};
        if (depth < S::UNITS) x = *(const uint4*)step.weights(direction, some_unit(), gate, depth);
        if (chunk < S::HELD) held[chunk][gate] = x;
        else store_shared(spilled(chunk, gate), x);
      }
  }

  INLINE void expect(int buffer) const {
    asm volatile(IF_FIRST("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2;")
                 :: "r"(int(threadIdx.x == 0)), "r"(barrier(buffer)), "n"(STATE_BYTES) : "memory");
  }

  INLINE void start_barriers() const {
    if (threadIdx.x == 0) UNROLL for (int buffer = 0; buffer < 2; ++buffer) start_barrier(barrier(buffer), 1);
    UNROLL for (int buffer = 0; buffer < 2; ++buffer) expect(buffer);
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive;" ::: "memory");
  }

  INLINE void send(int buffer) const {
    uint32 pair = unit() < S::UNITS ? pair_of(state[0][0], state[1][0], typename S::Operand{}) : 0;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));  // now two units of one sample
    uint32 to = memory + buffer * STATE_BYTES + group / 4 * 512 + lane / 4 * 64 + group % 4 * 16;
    if constexpr (S::CLUSTER == 1) {
      asm volatile("st.shared.u32 [%0], %1;" :: "r"(to + lane % 4 * 4), "r"(pair) : "memory");
    } else {
      uint32 w[4];
      UNROLL for (int i = 0; i < 4; ++i) w[i] = __shfl_sync(~0u, pair, i, 4);
      UNROLL for (int first = 0; first < S::CLUSTER; first += 4) {
        int block = first + lane % 4;
        if (S::CLUSTER % 4 == 0 || block < S::CLUSTER)
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];"
                       :: "r"(in_block(to, block)), "r"(in_block(barrier(buffer), block)), "r"(w[0]), "r"(w[1]),
                          "r"(w[2]), "r"(w[3]) : "memory");
      }
    }
  }

  INLINE void receive(int buffer, int time) const {
    if constexpr (S::CLUSTER == 1) {
      __syncthreads();
    } else {
      wait(barrier(buffer), time / 2 % 2);
      expect(buffer);
      __syncwarp();
    }
  }

  INLINE void multiply_state(int buffer, float (&gates)[2][S::GATES]) const {
    float sums[CHAINS][TILES][4] = {};
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 h = load_shared(memory + buffer * STATE_BYTES + chunk * 512 + lane * 16), w[2 * TILES] = {};
      UNROLL for (int gate = 0; gate < S::GATES; ++gate)
        w[gate] = chunk < S::HELD ? held[chunk < S::HELD ? chunk : 0][gate] : load_shared(spilled(chunk, gate));
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        uint4 top = w[2 * tile], bottom = w[2 * tile + 1];
        uint32 a[2][4] = {{top.x, bottom.x, top.y, bottom.y}, {top.z, bottom.z, top.w, bottom.w}};
        uint32 b[2][2] = {{h.x, h.y}, {h.z, h.w}};
        UNROLL for (int half = 0; half < 2; ++half)
          multiply<(__CUDA_ARCH__ < 800)>(sums[(2 * chunk + half) % CHAINS][tile], a[half], b[half], typename S::Operand{});
      }
    }
    UNROLL for (int i = 0; i < 2; ++i)
      UNROLL for (int gate = 0; gate < S::GATES; ++gate) {
        auto part = [&](int chain) { return sums[chain % CHAINS][gate / 2][gate % 2 * 2 + i]; };
        gates[i][gate] = CHAINS == 4 ? (part(0) + part(1)) + (part(2) + part(3)) : CHAINS == 2 ? part(0) + part(1) : part(0);
      }
  }

  INLINE void fetch(int time, typename S::Fetched (&to)[2]) const {
    UNROLL for (int i = 0; i < 2; ++i) step.fetch(direction, some_sample(i), some_unit(), min(time, step.steps() - 1), to[i]);
  }

  // Stores and loads follow the sending, so that they pass while the state is on its way.
  INLINE void advance(int buffer, int time, typename S::Fetched (&fetched)[2]) {
    float gates[2][S::GATES], output[2];
    receive(buffer, time);
    multiply_state(buffer, gates);
    UNROLL for (int i = 0; i < 2; ++i)
      output[i] = step.update(direction, some_sample(i), some_unit(), time, fetched[i], gates[i], state[i]);
    if (time + 1 < step.steps()) send(1 - buffer);
    UNROLL for (int i = 0; i < 2; ++i)
      if (is_real(i)) step.put(direction, sample(i), unit(), time, output[i]);
    fetch(time + 2, fetched);
  }

  INLINE void run() {
    if constexpr (S::CLUSTER > 1) start_barriers();
    if constexpr (S::CONSTANT_WEIGHTS) load_weights();
    wait_for_inputs();
    if constexpr (!S::CONSTANT_WEIGHTS) load_weights();
    UNROLL for (int i = 0; i < 2; ++i) step.start(direction, some_sample(i), some_unit(), state[i]);
    if constexpr (S::CLUSTER > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    if (step.steps() <= 0) return;
    typename S::Fetched even[2], odd[2];
    fetch(0, even);
    fetch(1, odd);
    send(0);
#pragma unroll 1
    for (int time = 0;; time += 2) {
      advance(0, time, even);
      if (time + 1 == step.steps()) break;
      advance(1, time + 1, odd);
      if (time + 2 == step.steps()) break;
    }
    start_next_kernel();
    UNROLL for (int i = 0; i < 2; ++i)
      if (is_real(i)) step.finish(direction, sample(i), unit(), state[i]);
  }
};

template <class S> INLINE void run(const S& step) {
  extern __shared__ uint4 memory[];
  int cluster = quotient<S::CLUSTER>(blockIdx.x), group = modulus<S::CLUSTER>(blockIdx.x) * S::WARPS + threadIdx.x / 32;
  Units<S> units{step, uint32(__cvta_generic_to_shared(memory)), modulus<S::DIRECTIONS>(cluster),
                 quotient<S::DIRECTIONS>(cluster) * 8, group, int(threadIdx.x % 32)};
  units.run();
}
