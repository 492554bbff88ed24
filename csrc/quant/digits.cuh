// Writes 16-bit activations as int8 digits, so that the int8 tensor cores can multiply them by bare integer codes.
//
// The 128 values of a k-block become 31-bit fixed-point numbers against their largest. Each is written in four signed
// digits of base 256, and each digit is a column of the MMA's B operand. A value within 2^16 of the largest is then off
// by at most 2^-14 of itself, and any other by at most 2^-30 of the largest.
//
// A k-block is *irregular* if fixed point would not do: it holds a NaN or an infinity, or outliers dwarf many of its
// other values. The caller multiplies such a k-block in floating point.
#pragma once

#include "common/lanes.cuh"
#include "quant/input.h"

namespace humming {

// An irregular k-block has the unit 0, and the values themselves in place of the words.
struct Digits {
  uint4 words;  // The bytes are digits 0 to 3 of the first two values side by side, and then those of the other two.
  float unit;   // the value of a 1 in digit 0
};

// A whole warp calls this, with four values in each lane.
HUMMING_DEVICE Digits to_digits(const float (&values)[4]) {
  constexpr uint32_t kFractionBits = 29, kRangeBits = 16, kMantissaBits = 23;
  const float largest = ptx::max_or_nan(ptx::max_or_nan(fabsf(values[0]), fabsf(values[1])),
                                        ptx::max_or_nan(fabsf(values[2]), fabsf(values[3])));
  const float smallest = fminf(fminf(fabsf(values[0]), fabsf(values[1])), fminf(fabsf(values[2]), fabsf(values[3])));
  // The power of two at or below the warp's largest, but so high that the unit is a normal number.
  const uint32_t power =
      max(largest_among(__float_as_uint(largest), 32) & kInfinityBits, (kFractionBits + 1) << kMantissaBits);
  const float threshold = __uint_as_float(power - (kRangeBits << kMantissaBits));

  // Adding 128 to each lower digit makes it a plain byte of the sum, from which the last step takes the 128 again.
  const float inverse = __uint_as_float(((2 * 127 + kFractionBits) << kMantissaBits) - power);
  uint32_t fixed[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) fixed[i] = uint32_t(__float2int_rn(values[i] * inverse)) + 0x808080;
  const auto low = [&](int i) { return ptx::permute(fixed[i], fixed[i + 1], 0x5140) ^ 0x80808080; };
  const auto high = [&](int i) { return ptx::permute(fixed[i], fixed[i + 1], 0x7362) ^ 0x8080; };
  Digits digits{{low(0), high(0), low(2), high(2)}, __uint_as_float(power - (kFractionBits << kMantissaBits))};

  if (__any_sync(~0u, smallest < threshold || power == kInfinityBits)) {
    // A few values near zero are usual. They matter once there is more than one for every four of the others.
    float balance = 0;
#pragma unroll
    for (float value : values) balance += fabsf(value) >= threshold ? -1 : value != 0 ? 4 : 0;
    if (sum_in_warp(balance) > 0 || power == kInfinityBits) {
      digits = {{__float_as_uint(values[0]), __float_as_uint(values[1]), __float_as_uint(values[2]),
                 __float_as_uint(values[3])},
                0};
    }
  }
  return digits;
}

}  // namespace humming
