// The arithmetic of 4-bit activations: x = e2m1 code * group scale * token scale. The CPU and the GPU share it.
//
// They have two forms.
//
//   codes     A row is bytes, as Fp4Row lays them out. Only NVFP4 has a token scale beside it.
//   widened   A row is 16-bit values, which the kernels for 16-bit activations multiply. A code times its group's scale
//             has at most six significant bits, so nothing is rounded. Every token has a scale.
#pragma once

#include "quant/input.h"

namespace humming {

// | codes, two to a byte with the low nibble first | a scale byte for each group | zeros |
//
// Codes and scales fill whole k-blocks, in which the padding is zeros. Both parts are multiples of 16 bytes.
struct Fp4Row {
  int scales_at, groups, bytes;

  HUMMING_HOST_DEVICE constexpr Fp4Row(const InputFormat& format, int columns)
      : scales_at(round_up(columns, kBlockK) / 2),
        groups(round_up(columns, kBlockK) / format.fp4_group_size()),
        bytes(scales_at + round_up(groups, 16)) {}
};

constexpr int kFp4RunValues = 16;

// Adjacent columns: a group of NVFP4, or half a group of MXFP4.
struct Fp4Run {
  uint32_t codes[2];
  uint32_t scale_byte;
};

// In all that follows, `largest` is the bits of the largest magnitude, as for dynamic_scale.

// The group's largest value over the largest code, to the nearest e4m3 number. e2m1 has no NaN, so the scale carries
// it.
HUMMING_HOST_DEVICE uint32_t nvfp4_scale_byte(uint32_t largest, float inverse_token_scale) {
  if (largest == 0) return 0;
  if (largest >= kInfinityBits) return 0x7f;
  return Minifloat{4, 3}.encode(at_most(fabsf(bit_cast<float>(largest) * inverse_token_scale) / 6, 448));
}

// The e8m0 scale that puts the group's largest value in [3.5, 7), as compressed-tensors and vLLM choose it.
HUMMING_HOST_DEVICE uint32_t mxfp4_scale_byte(uint32_t largest) {
  if (largest >= kInfinityBits) return 0xff;
  const uint32_t exponent = (largest + (1 << 21)) >> 23;
  return exponent < 2 ? 0 : exponent - 2;
}

HUMMING_HOST_DEVICE float fp4_group_scale(InputType type, uint32_t scale_byte) {
  return type == InputType::kNvfp4 ? Minifloat{4, 3}.decode(scale_byte) : decode_e8m0(scale_byte);
}

// MXFP4 has no token scale of its own. Its widened form takes the power of two that fits the token into float16.
HUMMING_HOST_DEVICE float mxfp4_token_scale(FloatType dtype, uint32_t largest_scale_byte) {
  constexpr uint32_t kRoom = 13;  // 6 * 2^13 is finite in float16
  if (dtype != FloatType::kFloat16) return 1;
  return decode_e8m0(largest_scale_byte > kRoom ? largest_scale_byte - kRoom : 1);
}

// NVFP4's gives the token's largest value the largest code and the largest group scale.
HUMMING_HOST_DEVICE float fp4_token_scale(InputType type, FloatType dtype, uint32_t largest) {
  if (type == InputType::kMxfp4) return mxfp4_token_scale(dtype, mxfp4_scale_byte(largest));
  return bit_cast<float>(normal_scale_bits(largest, 6 * 448));
}

// The code of value / scale: nearest even, saturating. A scale has at most four significant bits, so the midpoints
// between codes are exact. A scale of zero or NaN gives code 0.
HUMMING_HOST_DEVICE uint32_t e2m1_code(float value, float scale) {
  const float size = fabsf(value);
  const uint32_t magnitude = (size > 0.25f * scale) + (size >= 0.75f * scale) + (size > 1.25f * scale) +
                             (size >= 1.75f * scale) + (size > 2.5f * scale) + (size >= 3.5f * scale) +
                             (size > 5 * scale);
  return scale > 0 ? magnitude | bit_cast<uint32_t>(value) >> 31 << 3 : 0;
}

// `largest` is that of the whole group. MXFP4's codes do not depend on the token scale.
HUMMING_HOST_DEVICE Fp4Run round_to_fp4(InputType type, const float* values, uint32_t largest, float token_scale) {
  const bool is_nvfp4 = type == InputType::kNvfp4;
  const float inverse = is_nvfp4 ? 1 / token_scale : 1;
  Fp4Run run{{}, is_nvfp4 ? nvfp4_scale_byte(largest, inverse) : mxfp4_scale_byte(largest)};
  const float scale = fp4_group_scale(type, run.scale_byte);
  HUMMING_UNROLL
  for (int i = 0; i < kFp4RunValues; ++i) run.codes[i / 8] |= e2m1_code(values[i] * inverse, scale) << i % 8 * 4;
  return run;
}

// Gives the values of the widened form.
HUMMING_HOST_DEVICE void widen_fp4(InputType type, const Fp4Run& run, float token_scale, float* values) {
  const float scale = fp4_group_scale(type, run.scale_byte) * (type == InputType::kNvfp4 ? 1 : 1 / token_scale);
  HUMMING_UNROLL
  for (int i = 0; i < kFp4RunValues; ++i) values[i] = Minifloat{2, 1}.decode(run.codes[i / 8] >> i % 8 * 4) * scale;
}

}  // namespace humming
