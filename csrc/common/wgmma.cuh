// Hopper's asynchronous tensor-core instructions, issued by a warpgroup of four warps (sm_90a only).
#pragma once

#include "common/ptx.cuh"
#include "quant/format.h"

namespace humming::ptx {

// Descriptors count shared memory in units of 16 bytes.
HUMMING_DEVICE uint32_t tile_unit(uint32_t address) { return (address & 0x3ffff) >> 4; }

// Describes a tile of 128-byte lines along k, under the 128-byte swizzle. Adding 2 moves on by 32 bytes of k.
HUMMING_DEVICE uint64_t swizzled_tile(uint32_t unit) { return 0x40000040ull << 32 | unit; }

HUMMING_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HUMMING_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
HUMMING_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the computation or use of a register across a fence or a wait.
HUMMING_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
HUMMING_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <class Element, int kCount>
HUMMING_DEVICE void pin(Element (&values)[kCount]) {
#pragma unroll
  for (auto& value : values) pin(value);
}

// Moves registers between warpgroups. Taking more than the others gave up hangs.
template <int kRegisters>
HUMMING_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HUMMING_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
// The operands of 4 to 128 sums, and their names in the instruction, which start at %5.
#define SUMS4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS8(i) SUMS4(i), SUMS4(i + 4)
#define SUMS16(i) SUMS8(i), SUMS8(i + 8)
#define SUMS32(i) SUMS16(i), SUMS16(i + 16)
#define SUMS64(i) SUMS32(i), SUMS32(i + 32)
#define TEN(p) ",%" #p "0,%" #p "1,%" #p "2,%" #p "3,%" #p "4,%" #p "5,%" #p "6,%" #p "7,%" #p "8,%" #p "9"
#define NAMES8 "%5,%6,%7,%8"
#define NAMES16 NAMES8 ",%9,%10,%11,%12"
#define NAMES32 NAMES8 ",%9" TEN(1) ",%20"
#define NAMES64 NAMES8 ",%9" TEN(1) TEN(2) ",%30,%31,%32,%33,%34,%35,%36"
#define NAMES128 NAMES64 ",%37,%38,%39" TEN(4) TEN(5) ",%60,%61,%62,%63,%64,%65,%66,%67,%68"
#define NAMES192 NAMES128 ",%69" TEN(7) TEN(8) TEN(9) ",%100"
#define NAMES256 NAMES128 ",%69" TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) TEN(12) ",%130,%131,%132"

#define WGMMA_ASM(tokens, type, ...)                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens "k16.f32." type "." type " {" NAMES##tokens \
               "}, {%0,%1,%2,%3}, %4, 1, 1, 1, 0;"                                                    \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), __VA_ARGS__)

// sums[64 x tokens] += a[64 x 16] b[16 x tokens]. Neither `sums` nor `a` may be touched until a wait retires it.
#define WGMMA(tokens, ...)                                                                    \
  template <FloatType kType>                                                                  \
  HUMMING_DEVICE void wgmma(float (&sums)[tokens / 2], uint32_t (&a)[4], uint64_t b) {        \
    if constexpr (kType == FloatType::kFloat16) WGMMA_ASM(tokens, "f16", __VA_ARGS__);        \
    else WGMMA_ASM(tokens, "bf16", __VA_ARGS__);                                              \
  }

WGMMA(8, SUMS4(0))
WGMMA(16, SUMS8(0))
WGMMA(32, SUMS16(0))
WGMMA(64, SUMS32(0))
WGMMA(128, SUMS64(0))
WGMMA(192, SUMS64(0), SUMS32(64))
WGMMA(256, SUMS64(0), SUMS64(64))
// clang-format on

}  // namespace humming::ptx
