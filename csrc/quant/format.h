// A weight format: W = (code - zero) * scale * second scale. Operators receive it as one integer.
#pragma once

#include <compare>

#include "common/base.h"

namespace humming {

enum class FloatType : uint8_t { kFloat16, kBfloat16, kFloat32, kE4m3, kE8m0 };
enum class ZeroPoint : uint8_t { kNone, kInteger, kFloat };
enum class SecondScale : uint8_t { kNone, kTensor, kChannel };

constexpr int64_t kMaxTokens = int64_t{1} << 30;    // M
constexpr int64_t kMaxFeatures = int64_t{1} << 24;  // N and K

struct Format {
  int bits;                  // of a code, 1 to 8
  int exponent_bits;         // 0 for integers; a minifloat is sign, exponent, mantissa, with bias 2^(e-1) - 1
  FloatType dtype;           // of activations, bias, output and float zero points: fp16 or bf16
  FloatType scale_type;      // of the standard `weight_scale`
  ZeroPoint zero_point;      // without one, the zero is 2^(bits-1) for integers and 0 for floats
  SecondScale second_scale;  // fp32
  bool reordered;            // packed column j holds source column order[j], or padding (act-order)
  int group_size;            // columns that share a scale: a multiple of 16, or 0 for all of K
  int group_size_n;          // rows that share a scale, or 0 for all of N

  HUMMING_HOST_DEVICE constexpr bool is_float() const { return exponent_bits > 0; }
  auto operator<=>(const Format&) const = default;

  // Fields from bit 0 up, with their widths: bits 4, exponent_bits 3, dtype 1, scale_type 3, zero_point 2,
  // second_scale 2, reordered 1, group_size / 16 in 14, group_size_n 14. humming/config.py writes the same.
  // Throws std::invalid_argument, naming the field, for a code that is no supported format.
  static Format decode(int64_t code);

  std::string describe() const;  // for messages: "int4, groups of 128, zero points, bfloat16"
};

}  // namespace humming
