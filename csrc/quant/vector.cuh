// A *vector* is 16 bytes of 16-bit activations. These steps quantize one, to the same bits as input.h's.
#pragma once

#include "common/lanes.cuh"
#include "quant/input.h"

namespace humming {

constexpr int kVectorValues = 8;

// Loads from L2. Zeros stand in for the columns from `end` on.
template <bool kAligned>
HUMMING_DEVICE uint4 load_vector(const uint16_t* row, int column, int end) {
  if constexpr (kAligned) return column < end ? __ldcg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    if (column + i < end) words[i / 2] |= uint32_t{__ldcg(row + column + i)} << i % 2 * 16;
  }
  return {words[0], words[1], words[2], words[3]};
}

HUMMING_DEVICE void widen_vector(FloatType dtype, uint4 vector, float* values) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  with_index<2>(int(dtype), [&](auto type) {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = widen(FloatType(type.value), words[i / 2] >> i % 2 * 16);
  });
}

template <int kCount>
HUMMING_DEVICE float add_squares(const float (&values)[kCount], float squares) {
#pragma unroll
  for (float value : values) squares = fmaf(value, value, squares);
  return squares;
}

// Multiplies a vector by a norm's weights. Returns `squares` with those of the vector added.
HUMMING_DEVICE float weigh_vector(FloatType dtype, uint4 vector, uint4 weights, float* values, float squares) {
  float wide[kVectorValues];
  with_index<2>(int(dtype), [&](auto type) {
    widen_vector(FloatType(type.value), vector, wide);
    widen_vector(FloatType(type.value), weights, values);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] *= wide[i];
    squares = add_squares(wide, squares);
  });
  return squares;
}

// Rounding keeps the order of numbers, so the largest magnitude can be found before a norm's factor is known.
HUMMING_DEVICE uint32_t scaled_bits(uint32_t largest, float factor) {
  return __float_as_uint(__uint_as_float(largest) * factor) & kMagnitudeBits;
}

// The argument of dynamic_scale.
template <int kCount>
HUMMING_DEVICE uint32_t largest_bits(const float (&values)[kCount]) {
  uint32_t largest = 0;
#pragma unroll
  for (float value : values) largest = max(largest, __float_as_uint(value) & kMagnitudeBits);
  return largest;
}

// The same for whole vectors. Magnitudes are ordered like their bits, so only the largest has to be widened.
template <int kCount>
HUMMING_DEVICE uint32_t largest_bits(FloatType dtype, const uint4 (&vectors)[kCount]) {
  uint32_t pair = 0;
#pragma unroll
  for (const uint4& vector : vectors) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (uint32_t word : words) pair = __vmaxu2(pair, word & 0x7fff7fff);
  }
  return __float_as_uint(widen(dtype, max(pair >> 16, pair & 0xffff))) & kMagnitudeBits;
}

template <int kCount>
HUMMING_DEVICE void round_values(InputType type, const float (&values)[kCount], float scale, int zero_point,
                                 uint32_t (&words)[kCount / 4]) {
  const float inverse = 1 / scale;
  with_index<4, 1>(int(type), [&](auto index) {
    constexpr auto kType = InputType(index.value);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float scaled[] = {values[i] * inverse, values[i + 1] * inverse, values[i + 2] * inverse,
                              values[i + 3] * inverse};
      if constexpr (kType == InputType::kInt8) {
        words[i / 4] = ptx::round_to_int8(scaled, zero_point);
      } else if constexpr (ptx::kArch >= 89) {
        words[i / 4] = ptx::round_to_fp8<kType>(scaled);
      } else {
        words[i / 4] = 0;
#pragma unroll
        for (int j = 0; j < 4; ++j) words[i / 4] |= input_code(kType, scaled[j], 0) << 8 * j;
      }
    }
  });
}

}  // namespace humming
