// Emulates cp_async.cuh and warp_mma.cuh, and runs a block's threads as coroutines.
//
// The schedule is the least forgiving: a warp runs alone from one barrier to the next, and a copy spoils its
// destination when it starts and lands only when it is waited for.
#include <ucontext.h>
#define __shared__
#define __align__(bytes)

struct alignas(16) uint4 { uint32 x, y, z, w; };
inline uint4 make_uint4(uint32 x, uint32 y, uint32 z, uint32 w) { return {x, y, z, w}; }

alignas(128) char memory[256 << 10];
inline uint32 __cvta_generic_to_shared(char* p) { return p - memory; }

inline uint4& shared(uint32 address) {
  if (address % 16 || address + 16 > shared_bytes) __builtin_trap();
  return *(uint4*)(memory + address);
}

enum State { READY, AT_BARRIER, ENDED };
constexpr int MOST_COPIES = 256, MATRICES = 256;

struct Thread {
  ucontext_t context;
  State state;
  int committed, started, landed, matrices, seen;
  struct { uint32 to; int group; uint4 bytes; } copies[MOST_COPIES];
  char stack[64 << 10];
} threads[512];
ucontext_t scheduler;

inline Thread& self() { return threads[threadIdx.x]; }
inline void pause(State state) { self().state = state, swapcontext(&self().context, &scheduler); }
inline void __syncthreads() { pause(AT_BARRIER); }
inline void store_shared(uint32 to, uint4 x) { shared(to) = x; }
inline void commit_copies() { ++self().committed; }

template <int PADDING, int BLOCK> void copy(uint32 to, Piece from) {
  if (self().started - self().landed == MOST_COPIES) __builtin_trap();
  auto& pending = self().copies[self().started++ % MOST_COPIES] = {to, self().committed};
  __builtin_memset(&pending.bytes, PADDING, 16);
  if (from.inside) require_aligned<16>(from.address), pending.bytes = *(const uint4*)from.address;
  __builtin_memset(&shared(to), 0x7F, 16);
}

template <int PENDING> void wait_for_copies() {
  for (Thread& own = self(); own.landed < own.started; ++own.landed) {
    auto& pending = own.copies[own.landed % MOST_COPIES];
    if (pending.group >= own.committed - PENDING) break;
    shared(pending.to) = pending.bytes;
  }
}

// A fragment's register holds the number of its 8 × 16 byte matrix, which the whole warp can read.
uint4 matrices[MATRICES][8];

inline void load_matrices(uint32 (&to)[4], uint32 address) {
  for (uint32& each : to) each = self().matrices++ % MATRICES;
  matrices[to[threadIdx.x % 32 / 8]][threadIdx.x % 8] = shared(address);
}

template <bool, class T, class Sum> void multiply(Sum (&d)[4], const uint32* a, const uint32* b, T) {
  if (self().seen < self().matrices) self().seen = self().matrices, pause(READY);  // for the other lanes' rows
  for (int e = 0, lane = threadIdx.x % 32; e < 4; ++e)
    for (int half = 0; half < 2; ++half) {
      T left[16 / sizeof(T)], right[16 / sizeof(T)];
      __builtin_memcpy(left, &matrices[a[e / 2 + 2 * half]][lane / 4], 16);
      __builtin_memcpy(right, &matrices[b[half]][lane % 4 * 2 + e % 2], 16);
      for (int k = 0; k < 16 / sizeof(T); ++k) d[e] += Sum(left[k]) * Sum(right[k]);
    }
}

MAIN_LOOP

template <class S> void run_block(const S& step) {
  static const S* current;
  current = &step;
  __builtin_memset(memory, 0x7F, sizeof memory);
  for (int i = 0; i < blockDim.x; ++i) {
    Thread& each = threads[i];
    each.state = READY, each.committed = each.started = each.landed = each.matrices = each.seen = 0;
    getcontext(&each.context);
    each.context.uc_stack = {each.stack, 0, sizeof each.stack}, each.context.uc_link = &scheduler;
    makecontext(&each.context, [] { run_thread(*current), self().state = ENDED; }, 0);
  }
  do {
    for (int first = 0; first < blockDim.x; first += 32) {
      do {
        for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) swapcontext(&scheduler, &self().context);
      } while (threads[first].state == READY);
    }
    for (int i = 0; i < blockDim.x; ++i)
      if (threads[i].state != threads[0].state) __builtin_trap();  // some would wait at the barrier for ever
  } while (threads[0].state != ENDED);
  for (int i = shared_bytes; i < sizeof memory; ++i)
    if (memory[i] != 0x7F) __builtin_trap();
}

template <class S> void run(const S& step) {
  for (blockIdx.x = 0; blockIdx.x < min(gridDim.x, step.tiles()); ++blockIdx.x) run_block(step);
}
