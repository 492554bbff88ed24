// The tensor-core instructions of one warp (SM75 on).
#pragma once

#include "common/ptx.cuh"
#include "quant/format.h"

namespace humming::ptx {

// Four 8x8 matrices; lane 8i + r gives the address of row r of matrix i.
HUMMING_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from));
}

#define HUMMING_MMA_K16(type)                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums[16 x 8] += a[16 x 16] b[16 x 8]
template <FloatType kType>
HUMMING_DEVICE void mma(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (kType == FloatType::kBfloat16) {
    HUMMING_MMA_K16("bf16");
  } else if constexpr (kArch >= 80) {
    HUMMING_MMA_K16("f16");
  } else {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
    }
  }
}

#undef HUMMING_MMA_K16

}  // namespace humming::ptx
