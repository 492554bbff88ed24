// The tensor-core instructions of one warp (SM75 on).
#pragma once

#include "common/ptx.cuh"
#include "common/types.h"

namespace humming::ptx {

// Four 8x8 matrices; lane 8i + r gives the address of row r of matrix i.
HUMMING_DEVICE void ldmatrix(uint32_t (&to)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from));
}

// The same, with each matrix transposed.
HUMMING_DEVICE void ldmatrix_transposed(uint32_t (&to)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from));
}

#define HUMMING_MMA(kind, constraint)                                                   \
  asm("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : constraint(acc[0]), constraint(acc[1]), constraint(acc[2]), constraint(acc[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

#define HUMMING_INTEGER_MMA(a_type)                                                              \
  if constexpr (kArch >= 80) {                                                                   \
    HUMMING_MMA("m16n8k32.row.col.s32." a_type ".s8.s32", "+r");                                 \
  } else {                                                                                       \
    _Pragma("unroll") for (int i = 0; i < 4; ++i) {                                              \
      asm("mma.sync.aligned.m8n8k16.row.col.s32." a_type ".s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
          : "+r"(acc[i % 2 * 2]), "+r"(acc[i % 2 * 2 + 1])                                       \
          : "r"(a[i]), "r"(b[i / 2]));                                                           \
    }                                                                                            \
  }

// acc[16 x 8] += a[16 x 16] b[16 x 8]
template <Operands kOperands>
HUMMING_DEVICE void mma(float* acc, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (kOperands == Operands::kBfloat16) {
    HUMMING_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  } else if constexpr (kArch >= 80) {
    HUMMING_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
  }
}

#define HUMMING_BLOCK_SCALED_MMA(kind, constraint)                                                              \
  asm("mma.sync.aligned." kind " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0,0}, %11, {0,0};" \
      : constraint(acc[0]), constraint(acc[1]), constraint(acc[2]), constraint(acc[3])                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))

#define HUMMING_MXFP8 "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"

// acc[16 x 8] += a b, over 32 bytes of K, with a scale for each group of each operand (SM120). A group's scale is a
// byte, the first lowest. Lanes 4g and 4g + 1 give those of A's rows g and g + 8, and lane 4g those of B's column g.
template <Operands kOperands>
HUMMING_DEVICE void mma_block_scaled(float* acc, const uint32_t (&a)[4], const uint32_t* b, uint32_t a_scales,
                                     uint32_t b_scales) {
  if constexpr (kOperands == Operands::kNvfp4) {
    HUMMING_BLOCK_SCALED_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3", "+f");
  } else if constexpr (kOperands == Operands::kMxfp4) {
    HUMMING_BLOCK_SCALED_MMA("m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0", "+f");
  } else {
    HUMMING_BLOCK_SCALED_MMA(HUMMING_MXFP8, "+f");
  }
}

// The bits of acc[16 x 8] += a[16 x 32] b[32 x 8]. FP8 needs SM89.
// kMxfp8 is kE4m3 with scales of one, which a GeForce of SM120 multiplies twice as fast.
template <Operands kOperands>
HUMMING_DEVICE void mma(uint32_t* acc, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (kOperands == Operands::kMxfp8) {
    const uint32_t a_scales = 0x7f7f7f7f, b_scales = a_scales;
    HUMMING_BLOCK_SCALED_MMA(HUMMING_MXFP8, "+r");
  } else if constexpr (kOperands == Operands::kE4m3) {
    HUMMING_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+r");
  } else if constexpr (kOperands == Operands::kE4m3ByE5m2) {
    HUMMING_MMA("m16n8k32.row.col.f32.e4m3.e5m2.f32", "+r");
  } else if constexpr (kOperands == Operands::kE5m2ByE4m3) {
    HUMMING_MMA("m16n8k32.row.col.f32.e5m2.e4m3.f32", "+r");
  } else if constexpr (kOperands == Operands::kE5m2) {
    HUMMING_MMA("m16n8k32.row.col.f32.e5m2.e5m2.f32", "+r");
  } else if constexpr (kOperands == Operands::kUint8ByInt8) {
    HUMMING_INTEGER_MMA("u8")
  } else {
    HUMMING_INTEGER_MMA("s8")
  }
}

#undef HUMMING_MXFP8
#undef HUMMING_BLOCK_SCALED_MMA
#undef HUMMING_INTEGER_MMA
#undef HUMMING_MMA

}  // namespace humming::ptx
