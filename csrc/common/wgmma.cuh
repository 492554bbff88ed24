// Hopper's asynchronous tensor-core instructions, issued by a warpgroup of four warps (sm_90a only).
#pragma once

#include <type_traits>

#include "common/ptx.cuh"
#include "common/types.h"

namespace humming::ptx {

// Descriptors count shared memory in units of 16 bytes.
HUMMING_DEVICE uint32_t descriptor_address(uint32_t address) { return (address & 0x3ffff) >> 4; }

// Describes a K-major operand in rows of 128 bytes, under the 128-byte swizzle. Adding 2 moves on by 32 bytes of k.
HUMMING_DEVICE uint64_t swizzled_descriptor(uint32_t unit) { return 0x40000040ull << 32 | unit; }

// The same without a swizzle, as [8 rows][16 bytes of k] matrices of 128 bytes. Adding 16 moves on by 32 bytes of k.
HUMMING_DEVICE uint64_t plain_descriptor(uint32_t unit) { return 0x40ull << 32 | 8 << 16 | unit; }

HUMMING_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HUMMING_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
HUMMING_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// An operand fence keeps the compiler from moving the computation or use of a register across a fence or a wait.
HUMMING_DEVICE void fence_operand(uint32_t& value) { asm volatile("" : "+r"(value)); }
HUMMING_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <class Element, int kCount>
HUMMING_DEVICE void fence_operand(Element (&values)[kCount]) {
#pragma unroll
  for (auto& value : values) fence_operand(value);
}

// These move registers between warpgroups, unless kRegisters is 0. Taking more than the others gave up hangs.
template <int kRegisters>
HUMMING_DEVICE void setmaxnreg_dec() {
  if constexpr (kRegisters > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
HUMMING_DEVICE void setmaxnreg_inc() {
  if constexpr (kRegisters > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// acc[64 x kN] = a[64 x fragment] b[fragment x kN], plus the old acc if `add`. The accumulator is floats for 16-bit
// operands, raw bits for 8-bit ones, and either for e4m3. Neither `acc` nor `a` may be touched until a wait retires the
// instruction. run_rs takes `a` from registers. run_ss takes its descriptor, and multiplies e4m3.
template <int kN>
struct Wgmma;

// clang-format off
// The operands of 4 to 128 accumulator registers, and their names in the instruction, which start at %6.
#define ACC4(c, i) c(acc[i]), c(acc[i + 1]), c(acc[i + 2]), c(acc[i + 3])
#define ACC8(c, i) ACC4(c, i), ACC4(c, i + 4)
#define ACC16(c, i) ACC8(c, i), ACC8(c, i + 8)
#define ACC32(c, i) ACC16(c, i), ACC16(c, i + 16)
#define ACC64(c, i) ACC32(c, i), ACC32(c, i + 32)
#define LIST8(c) ACC4(c, 0)
#define LIST16(c) ACC8(c, 0)
#define LIST24(c) ACC8(c, 0), ACC4(c, 8)
#define LIST32(c) ACC16(c, 0)
#define LIST40(c) ACC16(c, 0), ACC4(c, 16)
#define LIST48(c) ACC16(c, 0), ACC8(c, 16)
#define LIST56(c) LIST48(c), ACC4(c, 24)
#define LIST64(c) ACC32(c, 0)
#define LIST72(c) ACC32(c, 0), ACC4(c, 32)
#define LIST80(c) ACC32(c, 0), ACC8(c, 32)
#define LIST96(c) ACC32(c, 0), ACC16(c, 32)
#define LIST112(c) ACC32(c, 0), ACC16(c, 32), ACC8(c, 48)
#define LIST128(c) ACC64(c, 0)
#define LIST144(c) ACC64(c, 0), ACC8(c, 64)
#define LIST160(c) ACC64(c, 0), ACC16(c, 64)
#define LIST176(c) LIST160(c), ACC8(c, 80)
#define LIST192(c) ACC64(c, 0), ACC32(c, 64)
#define LIST208(c) LIST192(c), ACC8(c, 96)
#define LIST224(c) LIST192(c), ACC16(c, 96)
#define LIST240(c) LIST224(c), ACC8(c, 112)
#define LIST256(c) ACC64(c, 0), ACC64(c, 64)
#define NAMES8 "%6,%7,%8,%9"
#define NAMES16 NAMES8 ",%10,%11,%12,%13"
#define NAMES24 NAMES16 ",%14,%15,%16,%17"
#define NAMES32 NAMES24 ",%18,%19,%20,%21"
#define NAMES40 NAMES32 ",%22,%23,%24,%25"
#define NAMES48 NAMES40 ",%26,%27,%28,%29"
#define NAMES56 NAMES48 ",%30,%31,%32,%33"
#define NAMES64 NAMES56 ",%34,%35,%36,%37"
#define NAMES72 NAMES64 ",%38,%39,%40,%41"
#define NAMES80 NAMES72 ",%42,%43,%44,%45"
#define NAMES96 NAMES80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define NAMES112 NAMES96 ",%54,%55,%56,%57,%58,%59,%60,%61"
#define NAMES128 NAMES112 ",%62,%63,%64,%65,%66,%67,%68,%69"
#define NAMES144 NAMES128 ",%70,%71,%72,%73,%74,%75,%76,%77"
#define NAMES160 NAMES144 ",%78,%79,%80,%81,%82,%83,%84,%85"
#define NAMES176 NAMES160 ",%86,%87,%88,%89,%90,%91,%92,%93"
#define NAMES192 NAMES176 ",%94,%95,%96,%97,%98,%99,%100,%101"
#define NAMES208 NAMES192 ",%102,%103,%104,%105,%106,%107,%108,%109"
#define NAMES224 NAMES208 ",%110,%111,%112,%113,%114,%115,%116,%117"
#define NAMES240 NAMES224 ",%118,%119,%120,%121,%122,%123,%124,%125"
#define NAMES256 NAMES240 ",%126,%127,%128,%129,%130,%131,%132,%133"

#define WGMMA_IF(operands, tokens, kind, tail, c)                                                                    \
  if constexpr (kOperands == Operands::operands && std::is_same_v<Accumulator, float> == (c[1] == 'f'))              \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned.m64n" #tokens kind               \
                 " {" NAMES##tokens "}, {%0,%1,%2,%3}, %4, p" tail ";}"                                              \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(add), LIST##tokens(c))

#define WGMMA(tokens)                                                                                                \
  template <>                                                                                                        \
  struct Wgmma<tokens> {                                                                                             \
    template <Operands kOperands, class Accumulator>                                                                         \
    static HUMMING_DEVICE void run_rs(Accumulator* acc, uint32_t (&a)[4], uint64_t b, int add) {                               \
      WGMMA_IF(kFloat16, tokens, "k16.f32.f16.f16", ", 1, 1, 0", "+f");                                              \
      WGMMA_IF(kBfloat16, tokens, "k16.f32.bf16.bf16", ", 1, 1, 0", "+f");                                           \
      WGMMA_IF(kInt8, tokens, "k32.s32.s8.s8", "", "+r");                                                            \
      WGMMA_IF(kE4m3, tokens, "k32.f32.e4m3.e4m3", ", 1, 1", "+r");                                                  \
      WGMMA_IF(kE4m3, tokens, "k32.f32.e4m3.e4m3", ", 1, 1", "+f");                                                  \
      WGMMA_IF(kE4m3ByE5m2, tokens, "k32.f32.e4m3.e5m2", ", 1, 1", "+r");                                            \
      WGMMA_IF(kE5m2ByE4m3, tokens, "k32.f32.e5m2.e4m3", ", 1, 1", "+r");                                            \
      WGMMA_IF(kE5m2, tokens, "k32.f32.e5m2.e5m2", ", 1, 1", "+r");                                                  \
    }                                                                                                                \
    static HUMMING_DEVICE void run_ss(uint32_t* acc, uint64_t a, uint64_t b, int add) {                    \
      int unused[3] = {};                                                                                            \
      asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned.m64n" #tokens                  \
                   "k32.f32.e4m3.e4m3 {" NAMES##tokens "}, %3, %4, p, 1, 1;}"                                        \
                   : "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2]), "+l"(a), "+l"(b), "+r"(add),                 \
                     LIST##tokens("+r"));                                                                            \
    }                                                                                                                \
  };

WGMMA(8) WGMMA(16) WGMMA(24) WGMMA(32) WGMMA(40) WGMMA(48) WGMMA(56) WGMMA(72) WGMMA(64)
WGMMA(80) WGMMA(96) WGMMA(112) WGMMA(128) WGMMA(144) WGMMA(160) WGMMA(176) WGMMA(192) WGMMA(208) WGMMA(224)
WGMMA(240) WGMMA(256)
// clang-format on

}  // namespace humming::ptx
