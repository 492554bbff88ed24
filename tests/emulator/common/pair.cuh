// Stands in for csrc/common/pair.cuh.
#pragma once

#include "common/ptx.cuh"
#include "quant/input.h"

namespace humming::ptx {

inline uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (uint64_t{b} << 32 | a) >> 8 * (selector & 7) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) { return (set & mask) | (clear & ~mask); }
inline uint32_t broadcast(uint32_t pair, bool high) { return (high ? pair >> 16 : pair & 0xffff) * 0x10001; }

template <FloatType kType>
struct Pair {
  static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) { return emulator::fma_pairs(kType, a, b, c); }
  static uint32_t mul(uint32_t a, uint32_t b) { return fma(a, b, 0x80008000); }  // adding -0 changes nothing
  static float widen(uint16_t value) { return emulator::widen(kType, value); }
  static uint32_t round(float low, float high) {
    return emulator::narrow(kType, low) | uint32_t{emulator::narrow(kType, high)} << 16;
  }
};

template <FloatType kType>
constexpr bool kHasType = kArch >= 80 || kType != FloatType::kBfloat16;

inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

inline uint32_t round_to_bytes(InputType type, const float* values, int zero_point) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= input_code(type, values[i], zero_point) << 8 * i;
  return word;
}

inline uint32_t round_to_int8(const float* values, int zero_point) {
  return round_to_bytes(InputType::kInt8, values, zero_point);
}

inline uint32_t round_pairs_to_e4m3(uint32_t low, uint32_t high) {
  const auto widen = Pair<FloatType::kFloat16>::widen;
  const float values[] = {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
  return round_to_bytes(InputType::kE4m3, values, 0);
}

template <InputType kType>
uint32_t round_to_fp8(const float* values) {
  return round_to_bytes(kType, values, 0);
}

}  // namespace humming::ptx
