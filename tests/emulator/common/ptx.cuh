// Stands in for csrc/common/ptx.cuh, and for what nvcc declares by itself.
#pragma once

#include <cmath>
#include <cstring>

#include "machine.h"

#define HUMMING_DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(registers)

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}

auto __ldca(const auto* from) { return *from; }
auto __ldcg(const auto* from) { return *from; }
inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }

namespace humming::ptx {

constexpr int kArch = EMULATED_ARCH;

using emulator::arrive_remote, emulator::commit_copies, emulator::in_block, emulator::init_barrier;
using emulator::shared_base, emulator::sync_cluster, emulator::wait_for_phase, emulator::wait_for_previous_kernel;

// Hints have no effect on results.
inline void start_next_kernel() {}
inline void forget_origin(const void*) {}
inline void prefetch(const void*) {}
inline void prefetch_tensor_map(const void*) {}
inline uint64_t cache_policy(bool) { return 0; }

inline int warp_index() { return emulator::sync_warp(), threadIdx.x / 32; }
inline int lane_index() { return threadIdx.x % 32; }
inline bool elect_one() { return emulator::sync_warp(), lane_index() == 7; }  // any lane may be the one

template <int kBarrier>
void sync_threads(int count) {
  emulator::sync_named(kBarrier, count);
}

inline void store_global(void* to, uint32_t value) {
  emulator::require_previous_kernel_done();
  *static_cast<uint32_t*>(to) = value;
}

template <int kWords>
void load_shared(uint32_t* to, uint32_t from) {
  memcpy(to, emulator::shared(from, 4 * kWords, 4 * kWords), 4 * kWords);
}

inline float4 load_shared_float4(uint32_t from) { return *reinterpret_cast<float4*>(emulator::shared(from, 16, 16)); }
inline void store_shared(uint32_t to, float4 v) { memcpy(emulator::shared(to, 16, 16), &v, 16); }
inline void store_remote(uint32_t to, float4 v, uint32_t barrier) { emulator::write_async(to, &v, 16, barrier); }

inline void copy_16_bytes(uint32_t to, const void* from, bool zeros = false) {
  if (kArch >= 80) return emulator::copy_async(to, from, zeros);
  store_shared(to, zeros ? float4{} : *static_cast<const float4*>(from));
}

template <int kMost>
void wait_for_copies(int pending) {
  if (pending >= 0 && pending <= kMost) emulator::wait_for_copies(pending);
}

inline void publish_barriers() {}
inline void arrive(uint32_t barrier) { emulator::arrive(barrier, 0); }
inline void arrive_expecting(uint32_t barrier, int bytes) { emulator::arrive(barrier, bytes); }

inline void copy_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t) {
  emulator::write_async(to, from, bytes, barrier);
}

inline void copy_box(uint32_t to, const void* map, int y, int z, uint32_t barrier) {
  emulator::copy_box(to, *static_cast<const CUtensorMap*>(map), y, z, barrier);
}

inline void multicast_box(uint32_t to, const void* map, int y, int z, uint32_t barrier, uint16_t blocks) {
  for (int rank = 0; rank < 16; ++rank) {
    if (blocks >> rank & 1) copy_box(in_block(to, rank), map, y, z, in_block(barrier, rank));
  }
}

}  // namespace humming::ptx
