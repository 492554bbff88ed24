// Stands in for csrc/common/mma.cuh.
#pragma once

#include "common/ptx.cuh"

namespace humming::ptx {

template <int kCount>
void ldmatrix(uint32_t (&to)[kCount], uint32_t from) {
  emulator::ldmatrix(to, kCount, from);
}

template <Operands kType>
void mma(void* acc, const uint32_t (&a)[4], const uint32_t* b) {
  static_assert(kType <= Operands::kInt8 || kArch >= 89);
  emulator::mma(kType, acc, a, b);
}

}  // namespace humming::ptx
