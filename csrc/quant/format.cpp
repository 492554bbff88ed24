#include "quant/format.h"

namespace humming {

Format Format::decode(int64_t code) {
  HUMMING_REQUIRE(code >= 0 && code >> 58 == 0, "format must be a code of 58 bits, got ", code);
  int64_t rest = code;
  const auto take = [&rest](int width) {
    const int field = rest & ((1 << width) - 1);
    rest >>= width;
    return field;
  };
  const int bits = take(4), exponent_bits = take(3), dtype = take(1), scale_type = take(3), zero_point = take(2);
  const int second_scale = take(2), reordered = take(1), group_size = take(14) * 16, group_size_n = take(14);
  const int low_input_type = take(2), input_scale = take(3), power_of_two = take(1), input_zero_point = take(1);
  const int log2_hadamard = take(4), folded = take(1), input_type = low_input_type | take(2) << 2;
  const InputFormat input{InputType(input_type), InputScale(input_scale), power_of_two != 0, input_zero_point != 0,
                          log2_hadamard};

#define REQUIRE_FIELD(condition, field, ...) \
  HUMMING_REQUIRE(condition, "format ", code, " has " #field " = ", field, ", expected ", __VA_ARGS__)
  REQUIRE_FIELD(bits >= 1 && bits <= 8, bits, "1 to 8");
  REQUIRE_FIELD(scale_type <= 4, scale_type, "0 to 4 (float16, bfloat16, float32, e4m3, e8m0)");
  REQUIRE_FIELD(zero_point <= 2, zero_point, "0 to 2 (none, integer, float)");
  REQUIRE_FIELD(second_scale <= 2, second_scale, "0 to 2 (none, tensor, channel)");
  if (exponent_bits > 0) {
    REQUIRE_FIELD(bits >= 3, bits, "3 to 8 for float weights");
    REQUIRE_FIELD(exponent_bits < bits, exponent_bits, "at most ", bits - 1, ", which leaves a bit for the sign");
    REQUIRE_FIELD(zero_point == 0, zero_point, "0 (none) for float weights");
    const bool fits_float16 = exponent_bits < 5 || (exponent_bits == 5 && bits == 8);
    REQUIRE_FIELD(fits_float16 || dtype == 1, dtype, "1 (bfloat16): these weights exceed the range of float16");
  }

  REQUIRE_FIELD(input_type < std::ssize(kInputTypes), input_type, "0 to 5 (16 bits, int8, e4m3, e5m2, NVFP4, MXFP4)");
  REQUIRE_FIELD(input_scale <= 5, input_scale, "0 to 5 (token, tensor, static, groups of 32, 64 or 128)");
  REQUIRE_FIELD(input.is_rounded() || input_scale == 0, input_scale, "0 for 16-bit activations");
  REQUIRE_FIELD(!reordered || !input.group_size(), input_scale, "0 to 2 (token, tensor, static) with a column order");
  const bool is_static = input.scale == InputScale::kStatic;
  REQUIRE_FIELD(!power_of_two || (input.is_quantized() && !is_static), power_of_two,
                "0 without dynamic scales of 8-bit activations");
  REQUIRE_FIELD(!input_zero_point || (input.type == InputType::kInt8 && is_static), input_zero_point,
                "0, except for int8 activations with a static scale");
  REQUIRE_FIELD(log2_hadamard <= kMaxLog2Hadamard, log2_hadamard, "0 to ", kMaxLog2Hadamard);
  const int mantissa_bits = bits - 1 - exponent_bits;
  const bool fits_e4m3 = exponent_bits ? exponent_bits <= 4 && mantissa_bits <= 3 : bits <= 4;
  REQUIRE_FIELD(input.type != InputType::kInt8 || !exponent_bits, input_type, "no int8 with float weights");
  REQUIRE_FIELD(!input.is_fp8() || fits_e4m3 || (bits == 8 && exponent_bits == 5), input_type,
                "no FP8 with weights that FP8 cannot hold");
  const bool is_e2m1 = bits == 4 && exponent_bits == 2;
  const bool is_nvfp4 = is_e2m1 && FloatType(scale_type) == FloatType::kE4m3 && group_size == 16;
  const bool is_mxfp4 = is_e2m1 && FloatType(scale_type) == FloatType::kE8m0 && group_size == 32;
  if (input.is_fp4()) {
    REQUIRE_FIELD(input.type == InputType::kNvfp4 ? is_nvfp4 : is_mxfp4, input_type,
                  "NVFP4 only with NVFP4 weights, and MXFP4 only with MXFP4 weights");
    REQUIRE_FIELD(input_scale == 0 || (is_static && is_nvfp4), input_scale,
                  "0 for 4-bit activations, or 2 (static) for NVFP4");
    REQUIRE_FIELD(!reordered, reordered, "0 for 4-bit activations");
  }
  REQUIRE_FIELD(!folded || (is_mxfp4 && input.type == InputType::kE4m3), folded,
                "0, except for MXFP4 under e4m3 activations");
#undef REQUIRE_FIELD
  return {bits,
          exponent_bits,
          static_cast<FloatType>(dtype),
          static_cast<FloatType>(scale_type),
          static_cast<ZeroPoint>(zero_point),
          static_cast<SecondScale>(second_scale),
          reordered != 0,
          group_size,
          group_size_n,
          input,
          folded != 0};
}

std::string Format::describe() const {
  constexpr const char* kTypeNames[] = {"float16", "bfloat16", "float32", "float8e4m3", "float8e8m0"};
  std::string text =
      is_float() ? concat("float", bits, "e", exponent_bits, "m", bits - 1 - exponent_bits) : concat("int", bits);
  if (group_size_n == 1) {
    text += group_size ? concat(", groups of ", group_size) : ", one scale per channel";
  } else if (group_size_n == 0 && group_size == 0) {
    text += ", one scale";
  } else {
    text +=
        concat(", blocks of ", group_size_n ? concat(group_size_n) : "N", " x ", group_size ? concat(group_size) : "K");
  }
  if (scale_type != dtype) text += concat(", ", kTypeNames[static_cast<int>(scale_type)], " scales");
  if (zero_point != ZeroPoint::kNone) text += zero_point == ZeroPoint::kFloat ? ", float zero points" : ", zero points";
  if (second_scale != SecondScale::kNone) text += ", second scale";
  if (reordered) text += ", reordered";
  if (folded) text += ", folded";
  if (is_marlin()) text += layout == Layout::kMarlin ? ", Marlin's layout" : ", Marlin's layout with uneven groups";
  text += concat(", ", kTypeNames[static_cast<int>(dtype)]);
  if (input.log2_hadamard) text += concat(", rotated in blocks of ", 1 << input.log2_hadamard);
  if (!input.is_rounded()) return text;
  if (input.type == InputType::kMxfp4) return text + ", MXFP4 activations";

  constexpr const char* kScaleNames[] = {"a scale per token", "one dynamic scale", "a static scale"};
  return concat(text, ", ", kInputTypes[int(input.type)].name, " activations with ",
                input.group_size() ? concat("groups of ", input.group_size()) : kScaleNames[int(input.scale)],
                input.power_of_two ? " (powers of two)" : "", input.zero_point ? " and a zero point" : "");
}

}  // namespace humming
