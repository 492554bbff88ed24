// Stands in for csrc/common/ptx.cuh, and for what nvcc declares by itself.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "machine.h"

#define HUMMING_DEVICE inline
#define HUMMING_INLINE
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

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return a > b ? a : b;
}

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return a < b ? a : b;
}

auto __ldcg(const auto* from) { return *from; }
void __stcg(auto* to, auto value) {
  emulator::require_pdl_wait();
  *to = value;
}

inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float value) { return 1 / value; }
inline int __float2int_rn(float value) { return std::fabs(value) < 0x1p31f ? std::lrint(value) : 0; }
inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }

inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }

inline uint32_t __vabsdiffu4(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  for (int at = 0; at < 32; at += 8) result |= uint32_t(std::abs(int(a >> at & 0xff) - int(b >> at & 0xff))) << at;
  return result;
}

template <class Value>
Value __shfl_sync(uint32_t, Value value, int lane, int width = 32) {
  lane = threadIdx.x % 32 / width * width + lane % width;
  return std::bit_cast<Value>(emulator::shuffle(std::bit_cast<uint32_t>(value), lane));
}

auto __shfl_xor_sync(uint32_t mask, auto value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline uint32_t __ballot_sync(uint32_t mask, bool value) {
  uint32_t votes = uint32_t{value} << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) votes |= __shfl_xor_sync(mask, votes, distance);
  return votes;
}

inline bool __any_sync(uint32_t mask, bool value) { return __ballot_sync(mask, value); }

namespace humming::ptx {

constexpr int kArch = EMULATED_ARCH;

using emulator::cp_async_arrive, emulator::arrive_remote, emulator::cp_async_commit, emulator::in_cta,
    emulator::init_barrier, emulator::is_phase_done;
using emulator::shared_base, emulator::sync_cluster, emulator::wait_for_phase, emulator::pdl_wait;

// Hints have no effect on results.
inline void pdl_trigger() {}
inline uint32_t cycles() { return 0; }
inline void sleep_until(uint32_t, uint32_t = 0) {}
inline void forget_origin(auto) {}
inline int opaque(int value) { return value; }
inline void prefetch(const void*) {}
inline void prefetch_tensor_map(const void*) {}
inline uint64_t cache_policy(bool) { return 0; }

inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }
inline int warp_index() { return uniform(threadIdx.x / 32); }
inline int lane_index() { return threadIdx.x % 32; }
inline bool elect_one() {
  emulator::sync_warp();
  return lane_index() == 7;  // Any lane may be the one.
}

inline uint32_t largest_in_warp(uint32_t value) {
  for (int distance = 1; distance < 32; distance *= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

template <int kBarrier>
void sync_threads(int count) {
  emulator::sync_named(kBarrier, count);
}

template <int kBarrier>
void arrive_threads(int count) {
  emulator::arrive_named(kBarrier, count);
}

inline void sync_warpgroup(int barrier) { emulator::sync_named(barrier, 128); }
inline void sync_pair(int barrier) { emulator::sync_named(barrier, 256); }
inline void arrive_pair(int barrier) { emulator::arrive_named(barrier, 256); }

inline int load_acquire(const int* count) { return *count; }
inline int increment_global(int* count) { return (*count)++; }

template <class Value>
void store_global_if(bool wanted, void* to, Value value) {
  emulator::require_pdl_wait();
  if (wanted) *static_cast<Value*>(to) = value;
}

inline char* row_address(const void* first, uint32_t row, uint32_t stride) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(first) + uint64_t{row} * stride);
}

template <int kWords>
void load_shared(uint32_t* to, uint32_t from) {
  memcpy(to, emulator::shared(from, 4 * kWords, 4 * kWords), 4 * kWords);
}

template <int kBytes>
uint32_t load_shared_bytes(uint32_t from) {
  uint32_t value = 0;
  memcpy(&value, emulator::shared(from, kBytes, kBytes), kBytes);
  return value;
}

inline float load_shared_float_if(bool wanted, uint32_t from) {
  return wanted ? *reinterpret_cast<float*>(emulator::shared(from, 4, 4)) : 0;
}

inline float4 load_shared_float4(uint32_t from) { return *reinterpret_cast<float4*>(emulator::shared(from, 16, 16)); }
inline void store_shared(uint32_t to, uint4 v) { memcpy(emulator::shared(to, 16, 16), &v, 16); }
inline void store_shared(uint32_t to, uint2 v) { memcpy(emulator::shared(to, 8, 8), &v, 8); }
inline uint32_t& word_at(uint32_t at) { return *reinterpret_cast<uint32_t*>(emulator::shared(at, 4, 4)); }
inline void store_shared(uint32_t to, uint32_t value) { word_at(to) = value; }
inline uint32_t increment_shared(uint32_t at) { return word_at(at)++; }
inline void raise_shared(uint32_t at, uint32_t value) { word_at(at) = max(word_at(at), value); }

inline void store_shared_if(bool wanted, uint32_t to, float4 v) {
  if (wanted) store_shared(to, std::bit_cast<uint4>(v));
}

inline void store_remote_if(bool wanted, int rank, uint32_t to, float4 v, uint32_t barrier) {
  if (wanted) emulator::write_async(in_cta(to, rank), &v, 16, in_cta(barrier, rank));
}

inline void cp_async_16(uint32_t to, const void* from, bool zeros = false, bool wanted = true) {
  if (!wanted) return;
  if (kArch >= 80) return emulator::copy_async(to, from, 16, zeros);
  store_shared(to, zeros ? uint4{} : *static_cast<const uint4*>(from));
}

inline void cp_async_4(uint32_t to, const void* from, bool wanted = true) {
  if (!wanted) return;
  if (kArch >= 80) return emulator::copy_async(to, from, 4, false);
  store_shared(to, *static_cast<const uint32_t*>(from));
}

template <int kMost>
void cp_async_wait(int pending) {
  if (pending >= 0 && pending <= kMost) emulator::cp_async_wait(pending);
}

inline void fence_barrier_init() {}
inline void arrive(uint32_t barrier) { emulator::arrive(barrier, 0); }
using emulator::expect_tx;
inline void arrive_expect_tx(uint32_t barrier, int bytes) { emulator::arrive(barrier, bytes); }

inline void tma_load_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t) {
  emulator::write_async(to, from, bytes, barrier);
}

inline void tma_load(uint32_t to, const void* map, int y, int z, uint32_t barrier) {
  emulator::tma_load(to, *static_cast<const CUtensorMap*>(map), y, z, 0, barrier);
}

using emulator::tma_store_commit;
template <int kPending = 0>
void tma_store_wait() {
  emulator::tma_store_wait(kPending);
}
inline void fence_proxy_async() {}
inline void tma_store(const void* map, int y, int z, uint32_t from) {
  emulator::tma_store(*static_cast<const CUtensorMap*>(map), y, z, 0, from);
}

struct Corner {
  int y, z, w;
};
inline void tma_store(const void* map, Corner at, uint32_t from) {
  emulator::tma_store(*static_cast<const CUtensorMap*>(map), at.y, at.z, at.w, from);
}

inline void tma_load(uint32_t to, const void* map, Corner at, uint32_t barrier, uint64_t) {
  emulator::tma_load(to, *static_cast<const CUtensorMap*>(map), at.y, at.z, at.w, barrier);
}

inline void tma_load_multicast(uint32_t to, const void* map, int y, int z, uint32_t barrier, uint16_t blocks) {
  for (int rank = 0; rank < 16; ++rank) {
    if (blocks >> rank & 1) tma_load(in_cta(to, rank), map, y, z, in_cta(barrier, rank));
  }
}

}  // namespace humming::ptx
