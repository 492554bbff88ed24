// Small helpers for device code that hold no PTX.
#pragma once

#include <type_traits>

#include "common/pair.cuh"

namespace humming {

// The largest value among each `lanes` neighbours, a power of two.
HUMMING_DEVICE uint32_t largest_among(uint32_t value, int lanes) {
  if constexpr (ptx::kArch >= 80) {
    if (lanes == 32) return ptx::largest_in_warp(value);
  }
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Every lane gets the same bits.
HUMMING_DEVICE float sum_in_warp(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

HUMMING_DEVICE uint32_t shared_word(uint32_t at) {
  uint32_t word;
  ptx::load_shared<1>(&word, at);
  return word;
}

// Calls body(std::integral_constant<int, index>), for an index below kEnd, through a tree of branches.
template <int kEnd, int kFirst = 0, class Body>
HUMMING_DEVICE void with_index(int index, Body body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kMiddle == kFirst) {
    body(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    with_index<kMiddle, kFirst>(index, body);
  } else {
    with_index<kEnd, kMiddle>(index, body);
  }
}

// For a 16-bit type that may be known only at run time.
HUMMING_DEVICE float widen(FloatType dtype, uint16_t value) {
  return dtype == FloatType::kFloat16 ? ptx::Pair<FloatType::kFloat16>::widen(value)
                                      : ptx::Pair<FloatType::kBfloat16>::widen(value);
}

HUMMING_DEVICE uint32_t round_pair(FloatType dtype, float low, float high) {
  if constexpr (ptx::kHasType<FloatType::kBfloat16>) {
    if (dtype == FloatType::kBfloat16) return ptx::Pair<FloatType::kBfloat16>::round(low, high);
  }
  return ptx::Pair<FloatType::kFloat16>::round(low, high);
}

}  // namespace humming
