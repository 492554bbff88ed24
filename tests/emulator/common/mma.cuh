// Stands in for csrc/common/mma.cuh.
#pragma once

#include "common/ptx.cuh"

namespace humming::ptx {

template <int kCount>
void load_matrices(uint32_t (&to)[kCount], uint32_t from) {
  emulator::load_matrices(to, kCount, from);
}

template <Operands kType>
void mma(void* sums, const uint32_t (&a)[4], const uint32_t* b) {
  static_assert(kType <= Operands::kInt8 || kArch >= 89);
  emulator::mma(kType, sums, a, b);
}

}  // namespace humming::ptx
