// A weight format: W = (code - zero) * scale * second scale. Operators receive it as one integer.
#pragma once

#include <compare>

#include "common/base.h"
#include "common/types.h"

namespace humming {

enum class ZeroPoint : uint8_t { kNone, kInteger, kFloat };
enum class SecondScale : uint8_t { kNone, kTensor, kChannel };
enum class Layout : uint8_t { kPacked, kMarlin, kMarlinUneven /* each column names its group */ };

constexpr int64_t kMaxTokens = int64_t{1} << 30;    // M
constexpr int64_t kMaxFeatures = int64_t{1} << 24;  // N and K

constexpr int kMaxInt8Columns = (1 << 17) - 128;  // K under int8 activations, whose sums must fit in 32 bits
constexpr int kMaxLog2Hadamard = 9;

// All scales but kStatic are computed from the activations in each call.
enum class InputScale : uint8_t { kToken, kTensor, kStatic, kGroup32, kGroup64, kGroup128 };

// What happens to activations before the product: they are rotated, then rounded to (code - zero) * scale.
//
// NVFP4 and MXFP4 also have a scale byte for each group, and meet only weights of the same kind. Kernels for 16-bit
// activations can multiply them (see fp4.h), so they do not count as is_quantized(), which selects the 8-bit kernels.
struct InputFormat {
  InputType type;
  InputScale scale;
  bool power_of_two;  // dynamic scales are rounded up to one
  bool zero_point;    // with a static scale and int8
  int log2_hadamard;  // each 2^this columns are multiplied by the orthonormal Sylvester matrix; 0 for none

  HUMMING_HOST_DEVICE constexpr bool is_quantized() const { return type != InputType::kHalf && !is_fp4(); }
  HUMMING_HOST_DEVICE constexpr bool is_fp4() const { return type >= InputType::kNvfp4; }
  HUMMING_HOST_DEVICE constexpr bool is_rounded() const { return type != InputType::kHalf; }  // to 8 bits or to 4
  constexpr bool is_fp8() const { return kInputTypes[int(type)].is_fp8; }
  constexpr int element_bytes() const { return is_quantized() ? 1 : 2; }  // 4-bit activations count as widened
  HUMMING_HOST_DEVICE constexpr int fp4_group_size() const { return type == InputType::kNvfp4 ? 16 : 32; }
  HUMMING_HOST_DEVICE constexpr int group_size() const {  // of fp32 scales, or 0
    return scale < InputScale::kGroup32 ? 0 : 32 << (int(scale) - int(InputScale::kGroup32));
  }
  HUMMING_HOST_DEVICE constexpr int groups(int columns) const {
    return group_size() ? ceil_div(columns, group_size()) : 1;
  }
  HUMMING_HOST_DEVICE constexpr bool has_one_scale() const {
    return scale == InputScale::kTensor || scale == InputScale::kStatic;
  }
  auto operator<=>(const InputFormat&) const = default;
};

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
  InputFormat input;
  bool folded;    // MXFP4 under e4m3 activations: a row's scales span so little that they can go into e4m3 weights
  Layout layout;  // no part of the code: the operator decides it

  HUMMING_HOST_DEVICE constexpr bool is_float() const { return exponent_bits > 0; }
  HUMMING_HOST_DEVICE constexpr bool is_marlin() const { return layout != Layout::kPacked; }
  auto operator<=>(const Format&) const = default;

  // Fields from bit 0 up, with their widths: bits 4, exponent_bits 3, dtype 1, scale_type 3, zero_point 2,
  // second_scale 2, reordered 1, group_size / 16 in 14, group_size_n 14; then the input's type 2, scale 3,
  // power_of_two 1, zero_point 1, log2_hadamard 4; then folded 1; then the high 2 bits of the input's type.
  // humming/config.py writes the same. Throws std::invalid_argument, naming the field, for a code that is no supported
  // format.
  static Format decode(int64_t code);

  std::string describe() const;  // for messages: "int4, groups of 128, zero points, bfloat16"
};

}  // namespace humming
