// Marlin's layout, which callers make themselves and we read in place. docs/marlin.md has it as formulas.
//
// Codes, group scales and zero points are three *planes*. Each is a matrix whose lines run along K, and in a line all
// that belongs to 64 rows of the weight lies together. A line of codes covers 16 columns.
//
// Of those 64 rows, 16 * tile + g and the one 8 later are a *pair*, number 4g + tile. A line of codes has the pair's
// share of an m16n8k16 A operand at [g][t][tile], in one word for 4 bits and two for 8. The other planes go pair by
// pair, with the later row 16 bits above the first.
#pragma once

#include "quant/layout.h"

namespace humming {

constexpr int kLineColumns = 16;

// Where a value of `width` bits lies in a line: in which word, and how far up.
HUMMING_HOST_DEVICE constexpr FieldPlace marlin_group_place(int width, int row) {
  const int pair = row / kBlockRows * kRowPairs + row % 8 * 4 + row % kBlockRows / kMmaRows;
  return {pair * width / 16, pair * width % 16 + row / 8 % 2 * 16};
}

HUMMING_HOST_DEVICE constexpr FieldPlace marlin_code_place(int bits, int row, int column) {
  const int at = row / kBlockRows * 128 + (row % 8 * 4 + column % 8 / 2) * 4 + row % kBlockRows / kMmaRows;
  const int later = row / 8 % 2, shift = column / 8 % 2 * bits + column % 2 * 16;
  return bits == 4 ? FieldPlace{at, shift + 8 * later} : FieldPlace{2 * at + later, shift};
}

// The index of a row's bias, and of its scale where it has only one. Rows 2i and 2i + 1 stay neighbours.
HUMMING_HOST_DEVICE constexpr int marlin_channel_place(int row) {
  return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
}

// Callers multiply FP8's scales by 2^this. NVFP4's global scale carries such a factor too.
constexpr int marlin_log2_excess(const Format& format) {
  if (!format.is_float() || format.scale_type == FloatType::kE8m0) return 0;
  return exponent_bias(format.dtype) - (format.bits == 8 ? 7 : 8);
}

// Bits of a scale and of a zero point.
constexpr int marlin_scale_width(const Format& format) { return format.scale_type == format.dtype ? 16 : 8; }
constexpr int marlin_zero_width(const Format& format) {
  return format.zero_point == ZeroPoint::kNone ? 0 : format.zero_point == ZeroPoint::kFloat ? 16 : format.bits;
}

// The weight that follows `weight` by `expert` places in a stack.
inline PackedWeight marlin_expert(PackedWeight weight, int64_t expert) {
  const Format& format = weight.format;
  MarlinTensors& rest = weight.marlin;
  const auto skip = [expert](const void* data, int64_t bits) {
    return data ? static_cast<const char*>(data) + expert * bits / 8 : nullptr;
  };
  const int64_t n = weight.shape.n;
  weight.tiles += expert * n * weight.shape.k * format.bits / 32;
  rest.scales = skip(rest.scales, n * rest.groups * marlin_scale_width(format));
  rest.zeros = skip(rest.zeros, n * rest.groups * marlin_zero_width(format));
  rest.global_scale = skip(rest.global_scale, rest.global_type == FloatType::kFloat32 ? 32 : 16);
  return weight;
}

}  // namespace humming
