// Memory and synchronisation instructions. Shared memory is addressed by 32-bit offsets, as PTX does.
#pragma once

#include <cstdint>

#define HUMMING_DEVICE __device__ __forceinline__
// For a lambda around a whole main loop. If it were called, ptxas would serialize the wgmmas.
#define HUMMING_INLINE __attribute__((always_inline))

namespace humming::ptx {

#ifdef __CUDA_ARCH__
constexpr int kArch = __CUDA_ARCH__ / 10;
#else
constexpr int kArch = 0;
#endif

// ---- Threads --------------------------------------------------------------------------------------------------

// Tells the compiler that a value is the same across the warp, which moves it to uniform registers.
HUMMING_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
HUMMING_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
HUMMING_DEVICE int lane_index() { return threadIdx.x % 32; }

HUMMING_DEVICE uint32_t largest_in_warp(uint32_t value) {  // SM80 on
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// True in one lane of a converged warp (SM90).
HUMMING_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A barrier among some of the CTA's warps. Number 0 is __syncthreads'.
template <int kBarrier>
HUMMING_DEVICE void sync_threads(int count) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(count) : "memory");
}

// Arrives at such a barrier without waiting.
template <int kBarrier>
HUMMING_DEVICE void arrive_threads(int count) {
  asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "r"(count) : "memory");
}

HUMMING_DEVICE void sync_warpgroup(int barrier) { asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory"); }

// A barrier between two warpgroups, at which one waits and the other only arrives.
HUMMING_DEVICE void sync_pair(int barrier) { asm volatile("bar.sync %0, 256;" ::"r"(barrier) : "memory"); }
HUMMING_DEVICE void arrive_pair(int barrier) { asm volatile("bar.arrive %0, 256;" ::"r"(barrier) : "memory"); }

// Waits for the cluster's live threads. It orders no memory, which would cost a GPU-wide fence.
HUMMING_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The SM's clock, which wraps around.
HUMMING_DEVICE uint32_t cycles() {
  uint32_t count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}

HUMMING_DEVICE void sleep_until(uint32_t due) {
  while (int(cycles() - due) < 0) __nanosleep(20);
}

// Programmatic dependent launch (PDL). The trigger lets the stream's next kernel move in. The wait returns once the
// previous kernel's writes are visible.
HUMMING_DEVICE void pdl_trigger() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

HUMMING_DEVICE void pdl_wait() {
  if constexpr (kArch >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Hides a running value's history from the optimiser, which would otherwise keep all its future values in registers.
template <class Element>
HUMMING_DEVICE void forget_origin(Element*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// The same keeps what follows from a value from being hoisted out of a loop, or out of a branch that is seldom taken.
HUMMING_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// first + row * stride in one instruction. Written as mad.wide, it would become three.
HUMMING_DEVICE char* row_address(const void* first, uint32_t row, uint32_t stride) {
  char* address;
  asm volatile(
      "{.reg .b32 l, h; mov.b64 {l, h}, %3; mad.lo.cc.u32 l, %1, %2, l; madc.hi.u32 h, %1, %2, h; mov.b64 %0, {l, h};}"
      : "=l"(address)
      : "r"(row), "r"(stride), "l"(first));
  return address;
}

// Without a branch, so that the addresses of several stores are worked out together.
template <class Value>
HUMMING_DEVICE void store_global_if(bool wanted, void* to, Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(to), "r"(value.x),
                 "r"(value.y), "r"(int{wanted}));
  } else if constexpr (sizeof(Value) == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(to), "r"(value),
                 "r"(int{wanted}));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1;}" ::"l"(to), "h"(value),
                 "r"(int{wanted}));
  }
}

// Once this has read a count, the lane sees what was written before the additions that made it (SM90).
HUMMING_DEVICE int load_acquire(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}

// Adds 1 with release and acquire semantics, and returns the old count.
HUMMING_DEVICE int increment_global(int* count) {
  int old;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(count) : "memory");
  return old;
}

// ---- Shared memory --------------------------------------------------------------------------------------------

// The CTA's dynamic shared memory. Kernels have no static part, so it is aligned for 128-byte swizzles.
HUMMING_DEVICE uint32_t shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return __cvta_generic_to_shared(shared_memory);
}

template <int kWords>
HUMMING_DEVICE void load_shared(uint32_t* to, uint32_t from) {
  static_assert(kWords == 1 || kWords == 2 || kWords == 4, "a load moves 4, 8 or 16 bytes");
  if constexpr (kWords == 1) {
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[0]) : "r"(from));
  } else if constexpr (kWords == 2) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(from));
  } else {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  }
}

template <int kBytes>
HUMMING_DEVICE uint32_t load_shared_bytes(uint32_t from) {
  static_assert(kBytes == 1 || kBytes == 2, "load_shared moves whole words");
  uint32_t value;
  if constexpr (kBytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(from));
  } else {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(from));
  }
  return value;
}

HUMMING_DEVICE float4 load_shared_float4(uint32_t from) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(from));
  return v;
}

// Gives 0 if it is not wanted. There is no branch, so several such loads overlap.
HUMMING_DEVICE float load_shared_float_if(bool wanted, uint32_t from) {
  float value = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.f32 %0, [%1];}"
               : "+f"(value)
               : "r"(from), "r"(int{wanted}));
  return value;
}

HUMMING_DEVICE void store_shared_if(bool wanted, uint32_t to, float4 v) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4};}" ::"r"(to), "f"(v.x),
               "f"(v.y), "f"(v.z), "f"(v.w), "r"(int{wanted}));
}

HUMMING_DEVICE void store_shared(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

HUMMING_DEVICE void store_shared(uint32_t to, uint2 v) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(v.x), "r"(v.y));
}

HUMMING_DEVICE void store_shared(uint32_t to, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(value));
}

// Atomic. It returns the old value.
HUMMING_DEVICE uint32_t increment_shared(uint32_t at) {
  uint32_t old;
  asm volatile("atom.shared.add.u32 %0, [%1], 1;" : "=r"(old) : "r"(at));
  return old;
}

HUMMING_DEVICE void raise_shared(uint32_t at, uint32_t value) {
  asm volatile("red.shared.max.u32 [%0], %1;" ::"r"(at), "r"(value));
}

// The same place in another CTA of the cluster.
HUMMING_DEVICE uint32_t in_cta(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores to the same place in CTA `rank`, and counts the 16 bytes on that CTA's barrier.
HUMMING_DEVICE void store_remote_if(bool wanted, int rank, uint32_t to, float4 v, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %6, 0;"
      "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];}" ::"r"(
          in_cta(to, rank)),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(in_cta(barrier, rank)), "r"(int{wanted}));
}

// ---- Copies by each thread --------------------------------------------------------------------------------------

HUMMING_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Copies 16 bytes if they are wanted, or writes zeros and reads nothing. It is asynchronous from SM80 on, and a plain
// load and store on Turing.
HUMMING_DEVICE void cp_async_16(uint32_t to, const void* from, bool zeros = false, bool wanted = true) {
  if constexpr (kArch >= 80) {
    asm volatile(
        "{.reg .pred z, w; setp.ne.b32 z, %2, 0; setp.ne.b32 w, %3, 0; @w cp.async.cg.shared.global [%0], [%1], 16, "
        "z;}" ::"r"(to),
        "l"(from), "r"(int{zeros}), "r"(int{wanted}));
  } else if (wanted) {
    store_shared(to, zeros ? uint4{} : __ldg(static_cast<const uint4*>(from)));
  }
}

HUMMING_DEVICE void cp_async_4(uint32_t to, const void* from, bool wanted = true) {
  if constexpr (kArch >= 80) {
    asm volatile("{.reg .pred w; setp.ne.b32 w, %2, 0; @w cp.async.ca.shared.global [%0], [%1], 4;}" ::"r"(to),
                 "l"(from), "r"(int{wanted}));
  } else if (wanted) {
    store_shared(to, *static_cast<const uint32_t*>(from));
  }
}

HUMMING_DEVICE void cp_async_commit() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` (up to kMost) committed groups are in flight. The instruction takes only constants.
template <int kMost>
HUMMING_DEVICE void cp_async_wait(int pending) {
  if constexpr (kArch >= 80 && kMost >= 0) {
    asm volatile("{.reg .pred p; setp.eq.s32 p, %0, %1; @p cp.async.wait_group %1;}" ::"r"(pending), "n"(kMost)
                 : "memory");
    cp_async_wait<kMost - 1>(pending);
  }
}

// ---- Transaction barriers and TMA loads (SM90) ----------------------------------------------------------------

HUMMING_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows new barriers to the TMA unit and to the cluster. A CTA or cluster barrier must follow.
HUMMING_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

HUMMING_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

HUMMING_DEVICE void arrive_remote(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's copies have landed.
HUMMING_DEVICE void cp_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

HUMMING_DEVICE void arrive_expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

HUMMING_DEVICE void expect_tx(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

HUMMING_DEVICE void wait_for_phase(uint32_t barrier, int phase) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// The same without waiting.
HUMMING_DEVICE bool is_phase_done(uint32_t barrier, int phase) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(barrier), "r"(phase)
               : "memory");
  return done;
}

// Sleeps until that time, or until the barrier's first phase is done.
HUMMING_DEVICE void sleep_until(uint32_t due, uint32_t barrier) {
  while (int(cycles() - due) < 0 && !is_phase_done(barrier, 0)) __nanosleep(20);
}

// L2 policy of a TMA load. What is read once should not push out what is read again.
HUMMING_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? first : normal;
}

HUMMING_DEVICE void tma_load_bulk(uint32_t to, const void* from, int bytes, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

HUMMING_DEVICE void prefetch_tensor_map(const void* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

// Copies the box at (0, y, z) of a three-dimensional tensor map.
HUMMING_DEVICE void tma_load(uint32_t to, const void* map, int y, int z, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(map), "r"(0), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

// The same, to the same place and barrier in each CTA of the cluster whose bit is set.
HUMMING_DEVICE void tma_load_multicast(uint32_t to, const void* map, int y, int z, uint32_t barrier, uint16_t ctas) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(map), "r"(0), "r"(y), "r"(z), "r"(barrier), "h"(ctas)
      : "memory");
}

// Shows wgmma and the TMA unit what this thread has written to shared memory.
HUMMING_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The reverse of tma_load. What lies outside the tensor is dropped.
HUMMING_DEVICE void tma_store(const void* map, int y, int z, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(map), "r"(0),
               "r"(y), "r"(z), "r"(from)
               : "memory");
}

HUMMING_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups still read shared memory.
template <int kPending = 0>
HUMMING_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The corner (0, y, z, w) of a box in a four-dimensional tensor map.
struct Corner {
  int y, z, w;
};

HUMMING_DEVICE void tma_load(uint32_t to, const void* map, Corner at, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(0), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy)
      : "memory");
}

HUMMING_DEVICE void tma_store(const void* map, Corner at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(map), "r"(0),
               "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
               : "memory");
}

}  // namespace humming::ptx
