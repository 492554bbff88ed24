// Stands in for csrc/common/mma.cuh.
#pragma once

#include "common/ptx.cuh"

namespace humming::ptx {

template <int kCount>
void ldmatrix(uint32_t (&to)[kCount], uint32_t from) {
  emulator::ldmatrix(to, kCount, from);
}

// Lane 4g + t gets column g of rows 2t and 2t + 1.
inline void ldmatrix_transposed(uint32_t (&to)[4], uint32_t from) {
  ldmatrix(to, from);
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (uint32_t& word : to) {
    const auto element = [&](int row) { return __shfl_sync(~0u, word, 4 * row + g / 2) >> g % 2 * 16 & 0xffff; };
    const uint32_t low = element(2 * t);
    word = low | element(2 * t + 1) << 16;
  }
}

template <Operands kType>
void mma_block_scaled(void* acc, const uint32_t (&a)[4], const uint32_t* b, uint32_t a_scales, uint32_t b_scales) {
  static_assert(kType >= Operands::kMxfp8 && kArch == 120);
  emulator::mma_block_scaled(kType, acc, a, b, a_scales, b_scales);
}

template <Operands kType>
void mma(void* acc, const uint32_t (&a)[4], const uint32_t* b) {
  static_assert(kType <= Operands::kInt8 || kType == Operands::kUint8ByInt8 || kArch >= 89);
  if constexpr (kType == Operands::kMxfp8) return mma_block_scaled<kType>(acc, a, b, 0x7f7f7f7f, 0x7f7f7f7f);
  emulator::mma(kType, acc, a, b);
}

}  // namespace humming::ptx
