// How a kernel turns a format's packed tiles into MMA operands: the choices it is compiled for, and its run-time
// constants.
//
// Every 16-bit codec starts from one fact. A small integer q in the low bits of a 16-bit float already means q * u,
// where u is the smallest subnormal; and a minifloat's fields, moved into place, mean its value times a power of two.
// One multiplication by the group's scale, which the packer has raised as far as it goes, brings either into range. The
// power of two that remains is taken out of the fp32 accumulators.
//
// Under 8-bit activations a scaled weight would not fit its byte, so codecs give the bare codes, exactly. The kernel
// multiplies one interval of columns at a time. It then *promotes* that partial accumulator, which means that it scales
// it and adds it to the fp32 accumulator.
#pragma once

#include <cmath>

#include "common/types.h"
#include "quant/layout.h"

namespace humming {

enum class CodecKind : uint8_t {
  kSymmetric,  // q * s - z * s in one FMA, exact because z is a power of two
  kAffine,     // (q - z) * s, for any zero point or none
  kMinifloat,  // any exponent width
  kNvfp4,      // e2m1 with one-byte scales
  kMxfp4,
  // Under 8-bit activations:
  kE4m3,         // as stored
  kInt8,         // as stored, and never promoted
  kInt4AsE4m3,   // small integers are e4m3's lowest codes
  kInt4AsInt8,   // in the top of its byte
  kFoldedMxfp4,  // a table of eight e4m3 numbers, which has the group's scale in it
  kAnyA8,        // chooses its operands at run time
};

struct CodecKindProperties {
  const char* name;
  bool is_a8;
};

constexpr CodecKindProperties kCodecKinds[] = {
    {"symmetric", false},      {"affine", false},       {"minifloat", false}, {"NVFP4", false},
    {"MXFP4", false},          {"e4m3", true},          {"int8", true},       {"integer-to-e4m3", true},
    {"integer-to-int8", true}, {"MXFP4-to-e4m3", true}, {"any-to-byte", true}};

struct CodecSpec {
  CodecKind kind;
  int bits;
  int group;  // columns between two fetches of a scale. The format's groups may be wider.
  Layout layout;
  bool fast;  // FP8 products are added up in the tensor cores over all of K, with any group scales in the operands.
  bool block_scaled;  // It uses SM120's block-scaled MMA. With a group of 128, that MMA's scales are ones.

  // The words of one token's scales in a k-block that the MMA applies, or 0. MXFP8's scales are floats.
  constexpr int scale_words() const {
    return block_scaled && group < kBlockK ? kBlockK / group / (bits == 4 ? 4 : 1) : 0;
  }
  constexpr bool takes_codes() const { return block_scaled && bits == 4; }  // of 4-bit activations, as fp4.h has them
  constexpr bool is_a8() const { return kCodecKinds[int(kind)].is_a8; }
  constexpr bool promotes() const { return is_a8() && kind != CodecKind::kInt8 && !fast && !scale_words(); }
  constexpr bool scales_operands() const {
    return fast && (kind == CodecKind::kInt4AsE4m3 || kind == CodecKind::kAnyA8);
  }
  constexpr int k_block_bytes() const {  // of one token
    return block_scaled ? kBlockK * bits / 8 : is_a8() ? kBlockK : 2 * kBlockK;
  }

  // Without a power of two for each row, MXFP4's scales need bfloat16's range.
  constexpr bool has_type(FloatType dtype) const {
    return layout == Layout::kPacked || kind != CodecKind::kMxfp4 || dtype == FloatType::kBfloat16;
  }

  // Both operands must have the MMA's own type of codes and of scales.
  constexpr bool reads_with_scales(const Format& format) const {
    const InputFormat& input = format.input;
    if (format.bits != bits || format.group_size != group || format.layout != layout) return false;
    if (bits == 4) return input.is_fp4();  // They only meet weights of their own kind.
    return format.exponent_bits == 4 && format.scale_type == FloatType::kE8m0 && input.type == InputType::kE4m3 &&
           input.group_size() == group && input.power_of_two;
  }

  constexpr bool reads(const Format& format) const {
    if (scale_words()) return reads_with_scales(format);
    const TileLayout packed = tile_layout(format);
    if (format.bits != bits || format.input.is_quantized() != is_a8() || format.layout != layout) return false;
    if (format.is_marlin() && format.zero_point == ZeroPoint::kFloat && group == kBlockK) return false;
    if (fast && (format.input.type != InputType::kE4m3 || format.input.group_size())) return false;
    if (fast && kind == CodecKind::kE4m3 && format.group_size) return false;
    if (fast && kind == CodecKind::kAnyA8 && (format.is_float() || format.zero_point == ZeroPoint::kFloat))
      return false;
    if (is_a8()) {
      if (promotion_interval(format) < group) return false;
      if (packed.coding == Coding::kFolded) return kind == CodecKind::kFoldedMxfp4;
      if (packed.coding == Coding::kSmallFloats) return kind == CodecKind::kInt4AsE4m3;
      if (packed.coding == Coding::kSigned) return kind == (bits == 8 ? CodecKind::kInt8 : CodecKind::kInt4AsInt8);
      const bool both_e4m3 = format.exponent_bits == 4 && format.input.type == InputType::kE4m3;
      return kind == CodecKind::kAnyA8 || (kind == CodecKind::kE4m3 && both_e4m3);
    }
    if (packed.group < group) return false;
    if (packed.scale_bytes == 1) return kind == (packed.group == 16 ? CodecKind::kNvfp4 : CodecKind::kMxfp4);
    if (format.is_float()) return kind == CodecKind::kMinifloat;
    return kind == CodecKind::kAffine || (kind == CodecKind::kSymmetric && format.zero_point == ZeroPoint::kNone);
  }
};

HUMMING_HOST_DEVICE constexpr int log2_subnormal(FloatType dtype) {
  return 1 - exponent_bias(dtype) - mantissa_bits(dtype);
}

// 2^exponent in both halves of a register.
HUMMING_HOST_DEVICE constexpr uint32_t power_of_two_pair(FloatType dtype, int exponent) {
  return 0x10001u * ((exponent + exponent_bias(dtype)) << mantissa_bits(dtype));
}

// The affine codec multiplies codes by 2^this as it subtracts, which makes the difference a normal number.
HUMMING_HOST_DEVICE constexpr int log2_lift(FloatType dtype) { return dtype == FloatType::kFloat16 ? 15 : 23; }

constexpr uint32_t kPairSigns = 0x80008000;

struct CodecParams {
  int tile_bytes;
  int group_shift;  // log2 of the stored groups' width
  // A missing table is still loaded from, at offset 0, and a byte permutation picks the default in its place.
  int scales_at, scale_stride;
  uint32_t scale_selector, default_scale;
  int zeros_at, zero_stride;  // the stride is between groups, in bytes
  uint32_t zero_selectors[2] /* for even and odd row pairs */, default_zero, zero_factor;
  uint32_t float_multiplier, float_mask;  // move a minifloat from a sign-extended byte into place
  float row_gain[2];                      // undoes the decoded weights' power of two, in even and odd rows

  FloatType dtype;

  // Under 8-bit activations.
  Operands operands;
  uint32_t scale_selectors[2];  // make fp32 of the even and the odd row's scale
  bool half_scales;             // they are fp16, and need a conversion as well
  bool equal_scales;            // in both rows of a pair
  int log2_interval, passes;    // A k-block takes a pass for each interval, and another for a zero point's remainder.
  bool has_remainder;

  // For Marlin's layout; see marlin_codec.h.
  uint32_t magic, zero_masks[2];  // of integer and of float zero points
};

constexpr uint32_t kLoaded = 0x3210, kDefault = 0x7654;  // selectors

inline void add_a8_params(CodecParams& p, const Format& format, CodecKind kind) {
  const int scale_bytes = format.folded ? 0 : tile_layout(format).scale_bytes;
  const bool e5m2_weights = format.exponent_bits == 5;
  p.operands = format.input.type == InputType::kInt8   ? Operands::kInt8
               : format.input.type == InputType::kE4m3 ? (e5m2_weights ? Operands::kE5m2ByE4m3 : Operands::kE4m3)
                                                       : (e5m2_weights ? Operands::kE5m2 : Operands::kE4m3ByE5m2);
  for (int odd = 0; odd < 2; ++odd) {
    p.scale_selectors[odd] = scale_bytes == 0 ? kDefault : scale_bytes == 4 ? kLoaded : odd ? 0x3244 : 0x1044;
  }
  p.half_scales = scale_bytes == 2 && format.scale_type == FloatType::kFloat16;
  p.has_remainder =
      format.zero_point == ZeroPoint::kFloat || (format.zero_point != ZeroPoint::kNone && format.bits == 8);
  p.equal_scales = (scale_bytes == 0 || format.group_size_n % 2 == 0) && !p.has_remainder;
  p.log2_interval = __builtin_ctz(promotion_interval(format));
  p.passes = kBlockK / promotion_interval(format) << p.has_remainder;

  int log2_gain = kind == CodecKind::kInt4AsE4m3 ? 8 : kind == CodecKind::kInt4AsInt8 ? -4 : format.folded ? 5 : 0;
  if (kind == CodecKind::kAnyA8 && format.is_float() && format.bits < 8) {
    p.float_multiplier = 1u << (3 - (format.bits - 1 - format.exponent_bits));
    log2_gain = 8 - (1 << (format.exponent_bits - 1));
  } else if (kind == CodecKind::kAnyA8 && !format.is_float() && format.input.is_fp8()) {
    log2_gain = 9;
  }
  p.row_gain[0] = p.row_gain[1] = std::ldexp(1.0f, log2_gain);
}

inline CodecParams codec_params(const Format& format, CodecKind kind) {
  const TileLayout packed = tile_layout(format);
  const FloatType dtype = format.dtype;
  CodecParams p{.tile_bytes = packed.bytes(), .group_shift = __builtin_ctz(packed.group), .dtype = dtype};
  p.scales_at = packed.scale_bytes ? packed.scales_at() : 0;
  p.scale_stride = kBlockRows * packed.scale_bytes;
  p.zeros_at = packed.zero_bytes ? packed.zeros_at() : 0;
  p.zero_stride = kBlockRows * packed.zero_bytes;
  if (format.input.is_quantized()) {
    add_a8_params(p, format, kind);
    return p;
  }

  p.scale_selector = packed.scale_bytes ? kLoaded : kDefault;
  p.default_scale = power_of_two_pair(dtype, scale_exponent(format));

  const bool float_zero = format.zero_point == ZeroPoint::kFloat;
  p.zero_selectors[0] = packed.zero_bytes == 1 ? 0x5150 : float_zero ? kLoaded : kDefault;
  p.zero_selectors[1] = packed.zero_bytes == 1 ? 0x5352 : p.zero_selectors[0];
  p.default_zero = 0x10001u << (format.bits - 1);
  p.zero_factor = kPairSigns | power_of_two_pair(dtype, log2_lift(dtype) + (float_zero ? log2_subnormal(dtype) : 0));

  int log2_unit = log2_subnormal(dtype) + (kind == CodecKind::kAffine ? log2_lift(dtype) : 0);
  if (format.is_float()) {
    const int shift = mantissa_bits(dtype) - 7 + format.exponent_bits;
    p.float_multiplier = 1u << shift;
    p.float_mask = kPairSigns | 0x10001u * (((1u << (format.bits - 1)) - 1) << (8 - format.bits + shift));
    log2_unit = (1 << (format.exponent_bits - 1)) - 1 - exponent_bias(dtype);
  }
  p.row_gain[0] = p.row_gain[1] = std::ldexp(1.0f, -log2_unit - scale_exponent(format));
  if (kind == CodecKind::kSymmetric && format.bits <= 4) p.row_gain[1] /= 16;  // it leaves high nibbles where they are
  return p;
}

}  // namespace humming
