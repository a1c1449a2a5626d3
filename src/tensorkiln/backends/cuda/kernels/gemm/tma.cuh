// Copies of whole tiles by the tensor memory accelerator (TMA) of sm_90, and the barriers of a cluster.
#pragma once
#include "wgmma.cuh"

struct alignas(64) TensorMap {
  uint64 opaque[16];
};

INLINE void prefetch(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory"); }

#define COPY_TILE(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

// With several BLOCKS, the tile goes to the same place in each block of the cluster, and counts at each one's barrier.
// What lies outside the tensor arrives as zeros.
template <int BLOCKS = 1> INLINE void copy_tile(uint32 to, const TensorMap* map, uint32 barrier, int byte, int row, int start) {
  if constexpr (BLOCKS == 1)
    asm volatile(COPY_TILE("3d") " [%0], [%1, {%3, %4, %5}], [%2];"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(byte), "r"(row), "r"(start) : "memory");
  else
    asm volatile(COPY_TILE("3d") ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(byte), "r"(row), "r"(start), "h"(uint16((1 << BLOCKS) - 1))
                 : "memory");
}

template <int BLOCKS> INLINE void copy_permuted_tile(uint32 to, const TensorMap* map, uint32 barrier, int byte, int group) {
  if constexpr (BLOCKS == 1)
    asm volatile(COPY_TILE("5d") " [%0], [%1, {%3, %4, %4, %4, %5}], [%2];"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(byte), "r"(0), "r"(group) : "memory");
  else
    asm volatile(COPY_TILE("5d") ".multicast::cluster [%0], [%1, {%3, %4, %4, %4, %5}], [%2], %6;"
                 :: "r"(to), "l"(map), "r"(barrier), "r"(byte), "r"(0), "r"(group), "h"(uint16((1 << BLOCKS) - 1))
                 : "memory");
}

INLINE void prefetch_permuted_tile(const TensorMap* map, int byte, int group) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %2, %2, %3}];"
               :: "l"(map), "r"(byte), "r"(0), "r"(group) : "memory");
}

// Makes the barriers that this block has started visible to the copies, and to the other blocks.
template <int BLOCKS> INLINE void share_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (BLOCKS > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// One arrival for this warp, at the barrier of each block of the cluster.
template <int BLOCKS = 1> INLINE void arrive_as_warp(uint32 barrier) {
  int lane = threadIdx.x % 32;
  if constexpr (BLOCKS == 1)
    asm volatile(IF_FIRST("mbarrier.arrive.shared::cta.b64 _, [%1];") :: "r"(int(lane == 0)), "r"(barrier) : "memory");
  else
    asm volatile("{ .reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 there, %0, %1;"
                 "@p mbarrier.arrive.shared::cluster.b64 _, [there]; }" :: "r"(barrier), "r"(lane), "n"(BLOCKS) : "memory");
}

// Warpgroups that take turns on the tensor cores: each waits for its own turn, and then passes it on.
INLINE void wait_for_turn(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
INLINE void give_turn(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(1 + group) : "memory"); }
