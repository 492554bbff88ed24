// Arithmetic on two fp16 or bf16 values in one register. Subnormals are kept, which decoding relies on.
#pragma once

#include "common/ptx.cuh"
#include "common/types.h"

namespace humming::ptx {

// Byte i of the result is the byte of (b, a) that nibble i of the selector names. A nibble's top bit fills the byte
// with that byte's sign instead.
HUMMING_DEVICE uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selector));
  return a;
}

// The low or high value twice. Arithmetic instructions do this to their operands for free.
HUMMING_DEVICE uint32_t broadcast(uint32_t pair, bool high) {
  if (high) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  }
  return pair;
}

template <FloatType kType>
struct Pair {
  static constexpr bool kHalf = kType == FloatType::kFloat16;

  static HUMMING_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kHalf) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
  }

  static HUMMING_DEVICE uint32_t mul(uint32_t a, uint32_t b) {
    if constexpr (kHalf) {
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (kArch >= 90) {
      asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      a = fma(a, b, 0x80008000);
    }
    return a;
  }

  static HUMMING_DEVICE uint32_t round(float low, float high) {
    uint32_t pair;
    if constexpr (!kHalf) {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    } else if constexpr (kArch >= 80) {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    } else {
      asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
          : "=r"(pair)
          : "f"(low), "f"(high));
    }
    return pair;
  }

  static HUMMING_DEVICE float widen(uint16_t value) {
    float wide = __uint_as_float(uint32_t{value} << 16);
    if constexpr (kHalf) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
  }
};

// Turing has no bf16 instructions, so such kernels are empty there.
template <FloatType kType>
constexpr bool kHasType = kType == FloatType::kFloat16 || kArch >= 80;

// The larger of two numbers that are not negative. Unlike fmaxf, it keeps a NaN.
HUMMING_DEVICE float max_or_nan(float a, float b) {
  if constexpr (kArch < 80) return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Four bytes, the first lowest. Both round to nearest even and saturate.
HUMMING_DEVICE uint32_t round_to_int8(const float* values, int zero_point) {
  int codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("{.reg .s16 s; cvt.rni.s16.f32 s, %1; cvt.s32.s16 %0, s;}" : "=r"(codes[i]) : "f"(values[i]));
    codes[i] += zero_point;
  }
  uint32_t word;
  asm("{.reg .b32 h; cvt.pack.sat.s8.s32.b32 h, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, h;}"
      : "=r"(word)
      : "r"(codes[0]), "r"(codes[1]), "r"(codes[2]), "r"(codes[3]));
  return word;
}

#define HUMMING_ROUND_TO(type)                                        \
  asm("{.reg .b16 l, h; cvt.rn.satfinite." type                       \
      ".f32 l, %2, %1;"                                               \
      "cvt.rn.satfinite." type ".f32 h, %4, %3; mov.b32 %0, {l, h};}" \
      : "=r"(word)                                                    \
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))

// The bits of `set` under the mask, and elsewhere those of `clear`. From C++, the compiler makes two instructions of
// it.
HUMMING_DEVICE uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %1, %2, %0, 0xca;" : "+r"(clear) : "r"(mask), "r"(set));
  return clear;
}

template <InputType kType>  // SM89 on
HUMMING_DEVICE uint32_t round_to_fp8(const float* values) {
  uint32_t word;
  if constexpr (kType == InputType::kE4m3) {
    HUMMING_ROUND_TO("e4m3x2");
  } else {
    HUMMING_ROUND_TO("e5m2x2");
  }
  return word;
}

#undef HUMMING_ROUND_TO

// The same from two pairs of float16.
HUMMING_DEVICE uint32_t round_pairs_to_e4m3(uint32_t low, uint32_t high) {
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f16x2 l, %0; cvt.rn.satfinite.e4m3x2.f16x2 h, %1; mov.b32 %0, {l, h};}"
      : "+r"(low)
      : "r"(high));
  return low;
}

}  // namespace humming::ptx
