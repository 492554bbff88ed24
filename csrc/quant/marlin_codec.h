// The run-time constants for reading Marlin's layout.
//
// Nobody has raised these scales row by row, so float16 has no room for codec.h's subnormal codes. Its integers get the
// exponent of 1024 instead, which a subtraction takes off again. bfloat16 has room for one fixed power of two.
#pragma once

#include "quant/codec.h"
#include "quant/marlin.h"

namespace humming {

constexpr int kMarlinRaise = 96;  // log2 of that power, for symmetric int4 and MXFP4

// What is ORed onto integer codes, and log2 of what the subtraction of their zero multiplies them by.
HUMMING_HOST_DEVICE constexpr uint32_t marlin_magic(FloatType dtype) {
  return dtype == FloatType::kFloat16 ? power_of_two_pair(dtype, 10) : 0;
}
HUMMING_HOST_DEVICE constexpr int marlin_log2_lift(FloatType dtype) { return dtype == FloatType::kFloat16 ? 0 : 127; }

// Whether integers are decoded as in the packed layout, and need no subtraction.
constexpr bool marlin_takes_one_fma(FloatType dtype, CodecKind kind, bool uneven) {
  return kind == CodecKind::kSymmetric && dtype == FloatType::kBfloat16 && !uneven;
}

inline CodecParams marlin_codec_params(const Format& format, CodecKind kind) {
  const FloatType dtype = format.dtype;
  CodecParams p = codec_params(format, kind);
  p.tile_bytes = tile_layout(format).scales_at();  // A stage has the codes of all its consumers first.
  p.zero_stride = format.group_size ? kBlockRows * marlin_zero_width(format) / 8 : 0;
  p.magic = marlin_magic(dtype);
  p.zero_masks[0] = format.zero_point == ZeroPoint::kInteger ? 0x10001u * ((1 << format.bits) - 1) : 0;
  p.zero_masks[1] = format.zero_point == ZeroPoint::kFloat ? ~0u : 0;
  p.default_zero = p.magic | (format.zero_point == ZeroPoint::kNone ? p.default_zero : 0);

  const int log2_excess = marlin_log2_excess(format);
  int log2_gain = dtype == FloatType::kFloat16 ? 0 : -log2_subnormal(dtype) - marlin_log2_lift(dtype);
  p.zero_factor = kPairSigns | power_of_two_pair(dtype, -log2_gain);
  p.default_scale = power_of_two_pair(dtype, log2_excess);
  if (marlin_takes_one_fma(dtype, kind, format.layout == Layout::kMarlinUneven))
    log2_gain = -log2_subnormal(dtype) - kMarlinRaise;
  if (kind == CodecKind::kMinifloat) log2_gain = format.group_size ? 0 : -log2_excess;
  if (kind == CodecKind::kNvfp4) log2_gain = 7 - log2_excess;
  if (kind == CodecKind::kMxfp4) log2_gain = exponent_bias(dtype) - 1 - kMarlinRaise;
  p.row_gain[0] = p.row_gain[1] = std::ldexp(1.0f, log2_gain);
  return p;
}

}  // namespace humming
