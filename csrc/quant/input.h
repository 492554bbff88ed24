// Activations on their way into a product: an RMS norm or an activation function, a rotation, and rounding to 8 bits.
// fp4.h has the rounding to 4 bits.
#pragma once

#include "quant/activation.h"
#include "quant/numbers.h"

namespace humming {

// A thread of quantize_rows with two chunks, on Hopper. The planner leaves room for them beside a GEMM's CTAs.
constexpr int kPlainValues = 32, kPlainRegisters = 40;

constexpr int kDigits = 4;  // of an activation in digits.cuh

// fp32 [rows, groups]. A stride is 0 where one scale serves all rows, or a whole row.
struct InputScales {
  const float* data;
  int64_t row_stride, group_stride;
};

// Each row becomes (x * weight) * norm_factor().
struct Norm {
  const uint16_t* weight;  // [columns] of the format's dtype, aligned to 16 bytes. If it is null, there is no norm.
  float epsilon;
};

HUMMING_HOST_DEVICE float norm_factor(const Norm& norm, float sum_of_squares, int columns) {
#ifdef __CUDA_ARCH__
  return rsqrtf(__fdividef(sum_of_squares, columns) + norm.epsilon);
#else
  return 1 / std::sqrt(sum_of_squares / columns + norm.epsilon);
#endif
}

// The activations of a product.
struct Inputs {
  const void* data;           // with adjacent columns; any alignment
  int64_t stride;             // in elements, 0 or more
  bool quantized;             // they are already rotated and rounded; otherwise they are of the format's dtype
  InputScales scales;         // if they are quantized, or the scale is static
  const int32_t* zero_point;  // one value, if the format has it
  Norm norm;                  // that remains to be applied, to activations that are not quantized
  bool has_codes;  // 4-bit activations are rows of codes, in bytes and aligned to 16. Otherwise they are widened.
};

// Which rows of a mixture's input are in use, and by whom. Route i reads row i / top_k.
struct RowUse {
  const int32_t* experts;  // of each route, negative if it has none. If null, every row is in use.
  int top_k;
};

// One pass over 16-bit rows. Everything between its load and its store is in fp32. If x has codes, it only widens them.
struct InputPass {
  InputFormat format;
  FloatType dtype;
  Activation activation;
  int rows, columns;  // of the result; at least 1. A gated x has twice the columns.
  Inputs x;
  void* result;  // of the format's type
  int64_t result_stride;
  int padded_columns;        // `columns` or more: the rest of a result row gets zero bytes
  InputScales scales;        // dynamic ones are written here, also for groups of padding
  const int32_t* used_rows;  // or null. Rows from this count on are neither read nor written.
  bool writes_codes;  // 4-bit results are whole rows of codes, and `padded_columns` is whole k-blocks. Or they are
                      // widened.

  // Whether the pass finds a scale for each token of 4-bit activations.
  HUMMING_HOST_DEVICE constexpr bool scales_fp4_tokens() const {
    return format.type == InputType::kNvfp4 ? format.scale == InputScale::kToken && !x.has_codes : !writes_codes;
  }
};

HUMMING_HOST_DEVICE constexpr float largest_code(InputType type) {
  return type == InputType::kInt8 ? 127 : type == InputType::kE4m3 ? 448 : 57344;
}

// `largest` is the bits of the largest magnitude. Compared as integers, a NaN is the largest, and so reaches the
// result.
HUMMING_HOST_DEVICE uint32_t normal_scale_bits(uint32_t largest, float largest_value) {
  constexpr uint32_t kSmallestNormal = 0x800000;
  const uint32_t bits = bit_cast<uint32_t>(bit_cast<float>(largest) / largest_value) & kMagnitudeBits;
  return bits < kSmallestNormal ? kSmallestNormal : bits;  // so that its reciprocal is finite
}

HUMMING_HOST_DEVICE float dynamic_scale(const InputFormat& format, uint32_t largest) {
  constexpr uint32_t kMantissa = 0x7fffff;
  uint32_t bits = normal_scale_bits(largest, largest_code(format.type));
  if (format.power_of_two && bits < kInfinityBits) bits = (bits + kMantissa) & ~kMantissa;
  return bit_cast<float>(bits);
}

// The byte for `scaled`, which is x * (1 / scale): nearest even, saturating. int8 has no NaN, and takes it as 0.
HUMMING_HOST_DEVICE uint32_t input_code(InputType type, float scaled, int zero_point) {
  if (type == InputType::kInt8) {
    const int code = int(rintf(scaled == scaled ? within(scaled, 256) : 0)) + zero_point;
    return (code < -128 ? -128 : code > 127 ? 127 : code) & 0xff;
  }
  return (type == InputType::kE4m3 ? Minifloat{4, 3} : Minifloat{5, 2}).encode(within(scaled, largest_code(type)));
}

// The rotation adds and subtracts columns 1, 2, 4, ... apart, and then multiplies by this.
HUMMING_HOST_DEVICE float hadamard_factor(int log2_size) {
  return (log2_size % 2 ? 0.70710678f : 1) * bit_cast<float>(uint32_t(127 - log2_size / 2) << 23);
}

}  // namespace humming
