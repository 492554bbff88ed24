// Exact conversions between small floats and fp32 in plain arithmetic, so that the CPU and the GPU give the same bits.
// Where Word and Real are template parameters, they are uint32_t and float, or vectors of them.
#pragma once

#include <cstring>
#include <type_traits>

#include "quant/layout.h"

namespace humming {

// Calls body(std::integral_constant<int, value>), for a value from 1 to kLargest.
template <int kLargest, class Body>
inline void with_constant(int value, Body body) {
  if (value == kLargest) return body(std::integral_constant<int, kLargest>{});
  if constexpr (kLargest > 1) with_constant<kLargest - 1>(value, body);
}

// Calls body(bits, bytes) with two constants: the code width, and whether codes are placed for 8-bit activations.
template <class Body>
inline void with_code_layout(const Format& format, Body body) {
  with_constant<8>(format.bits, [&](auto bits) {
    format.input.is_quantized() ? body(bits, std::true_type{}) : body(bits, std::false_type{});
  });
}

template <class To, class From>
HUMMING_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr uint32_t kInfinityBits = 0x7f800000, kMagnitudeBits = 0x7fffffff;

HUMMING_HOST_DEVICE float quiet_nan() { return bit_cast<float>(0x7fc00000u); }
HUMMING_HOST_DEVICE bool is_finite(float value) { return (bit_cast<uint32_t>(value) & kMagnitudeBits) < kInfinityBits; }
HUMMING_HOST_DEVICE double power_of_two(int exponent) { return bit_cast<double>(uint64_t(1023 + exponent) << 52); }

// Sign, exponent and mantissa, with subnormals and at most 7 exponent bits.
struct Minifloat {
  int exponent_bits, mantissa_bits;

  HUMMING_HOST_DEVICE constexpr int sign_at() const { return exponent_bits + mantissa_bits; }
  HUMMING_HOST_DEVICE constexpr uint32_t rebias() const { return (128u - (1u << (exponent_bits - 1))) << 23; }
  HUMMING_HOST_DEVICE float smallest_normal() const { return bit_cast<float>(rebias() + (1u << 23)); }

  // e5m2 and fp16 have infinities and NaNs, e4m3 has one NaN, and the others are finite everywhere.
  HUMMING_HOST_DEVICE constexpr uint32_t largest_finite() const {
    if (exponent_bits == 5 && mantissa_bits >= 2) return (31u << mantissa_bits) - 1;
    return exponent_bits == 4 && mantissa_bits == 3 ? 0x7e : (1u << sign_at()) - 1;
  }

  // Bits above the sign are ignored. No step makes an fp32 subnormal, on which CPUs are slow.
  template <class Real = float, class Word>
  HUMMING_HOST_DEVICE Real decode(Word code) const {
    const Word magnitude = code & ((1u << sign_at()) - 1);
    const Real normal = bit_cast<Real>((magnitude << (23 - mantissa_bits)) + rebias());
    const Real subnormal = normal + normal - smallest_normal();
    Word bits = bit_cast<Word>(subnormal < normal ? subnormal : normal);
    bits = magnitude > largest_finite() ? bits | kInfinityBits : bits;
    return bit_cast<Real>(bits | code >> sign_at() << 31);
  }

  // Rounds to nearest even. What is too large gets the code after the largest finite one.
  HUMMING_HOST_DEVICE uint32_t encode(float value) const {
    const int dropped = 23 - mantissa_bits;
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & kMagnitudeBits;
    const uint32_t normal = (magnitude - rebias() + (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    // Adding a number whose last place is the subnormals' spacing makes the adder round for us.
    const uint32_t anchor = rebias() + ((1u + dropped) << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(anchor)) - anchor;
    uint32_t code = magnitude < rebias() + (1u << 23) ? subnormal : normal;
    code = code > largest_finite() ? largest_finite() + 1 : code;
    return magnitude > kInfinityBits ? (1u << sign_at()) - 1 : code | bits >> 31 << sign_at();
  }
};

HUMMING_HOST_DEVICE constexpr Minifloat weight_minifloat(const Format& format) {
  return {format.exponent_bits, format.bits - 1 - format.exponent_bits};
}

// The low 16 bits of `bits`, as fp16 or bf16.
template <class Real = float, class Word>
HUMMING_HOST_DEVICE Real decode_half(FloatType dtype, Word bits) {
  return dtype == FloatType::kFloat16 ? Minifloat{5, 10}.decode<Real>(bits) : bit_cast<Real>(bits << 16);
}

HUMMING_HOST_DEVICE uint32_t encode_half(FloatType dtype, float value) {
  if (dtype == FloatType::kFloat16) return Minifloat{5, 10}.encode(value);
  const uint32_t bits = bit_cast<uint32_t>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The e8m0 byte of a power of two, and back.
HUMMING_HOST_DEVICE uint8_t encode_e8m0(float value) { return uint8_t(bit_cast<uint32_t>(value) >> 23); }
HUMMING_HOST_DEVICE float decode_e8m0(uint8_t byte) {
  return byte == 0xff ? quiet_nan() : bit_cast<float>(byte ? uint32_t{byte} << 23 : 1u << 22);
}

HUMMING_HOST_DEVICE float load_float(FloatType type, const void* data, int64_t index) {
  if (type == FloatType::kFloat32) return static_cast<const float*>(data)[index];
  if (type < FloatType::kFloat32) return decode_half(type, uint32_t{static_cast<const uint16_t*>(data)[index]});
  const uint32_t byte = static_cast<const uint8_t*>(data)[index];
  return type == FloatType::kE4m3 ? Minifloat{4, 3}.decode(byte) : decode_e8m0(byte);
}

// e8m0 takes powers of two. It has no zero, which becomes its smallest value.
HUMMING_HOST_DEVICE void store_float(FloatType type, void* data, int64_t index, float value) {
  if (type == FloatType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else if (type < FloatType::kFloat32) {
    static_cast<uint16_t*>(data)[index] = encode_half(type, value);
  } else {
    const uint32_t byte = type == FloatType::kE4m3 ? Minifloat{4, 3}.encode(value) : encode_e8m0(value);
    static_cast<uint8_t*>(data)[index] = byte;
  }
}

// The zero point that is stored as `bits`, or the format's own if it stores none.
HUMMING_HOST_DEVICE float zero_value(const Format& format, uint32_t bits) {
  if (format.zero_point == ZeroPoint::kNone) return format.is_float() ? 0 : 1 << (format.bits - 1);
  return format.zero_point == ZeroPoint::kFloat ? decode_half(format.dtype, bits) : float(bits);
}

// The 16-bit scale that a one-byte scale stands for.
template <class Word>
HUMMING_HOST_DEVICE Word widen_byte_scale(const Format& format, Word byte) {
  const ByteScale cut = byte_scale(format.dtype, format.scale_type);
  return byte == 0 ? byte : (byte << cut.shift) + cut.offset;
}

}  // namespace humming
