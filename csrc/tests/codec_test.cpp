// Compares the MMA operands of every codec of the packed layout with the weights in float64.
#include <gtest/gtest.h>

#include "instances/table.h"
#include "read_tile.h"
#include "reference.h"

namespace humming {
namespace {

constexpr FloatType kHalf = FloatType::kFloat16, kBrain = FloatType::kBfloat16;

// Every type of weight, zero point and activation, in every width of group that a packed tile stores.
std::vector<Format> all_formats() {
  std::vector<Format> formats;
  for (const FloatType dtype : {kHalf, kBrain}) {
    for (const InputType type : {InputType::kHalf, InputType::kInt8, InputType::kE4m3, InputType::kE5m2}) {
      const InputFormat input{type};
      const auto add = [&](int bits, int exponent_bits, int group, ZeroPoint zero = ZeroPoint::kNone) -> Format& {
        return formats.emplace_back(make_format(bits, exponent_bits, dtype, group, zero, input));
      };
      for (const int group : {0, 16, 32, 64, 128}) {
        for (int bits = 1; bits <= 8; ++bits) {
          for (int zero = 0; zero < 3 && (bits <= 4 || !input.is_fp8()); ++zero) add(bits, 0, group, ZeroPoint(zero));
          for (int exponent_bits = 1; bits >= 3 && exponent_bits < bits && type != InputType::kInt8; ++exponent_bits) {
            const bool narrow_range = exponent_bits <= (bits == 8 ? 5 : 4);
            if (input.is_fp8() ? narrow_range && bits - exponent_bits <= 4 : narrow_range || dtype == kBrain) {
              add(bits, exponent_bits, group);
            }
          }
        }
      }
      if (type == InputType::kInt8) continue;
      add(4, 2, 16).scale_type = FloatType::kE4m3;
      add(4, 2, 32).scale_type = FloatType::kE8m0;
      for (const InputScale scale : {InputScale::kToken, InputScale::kGroup32}) {
        if (type != InputType::kE4m3) break;
        Format& format = add(4, 2, 32);
        format.scale_type = FloatType::kE8m0;
        format.folded = true;
        format.input.scale = scale;
      }
    }
  }
  return formats;
}

class Codec : public testing::TestWithParam<int> {};

TEST_P(Codec, GivesEachWeightOfEveryFormatThatItReads) {
  const CodecSpec& spec = kCodecs[GetParam()].spec;
  int formats = 0;
  for (const Format& format : all_formats()) {
    if (codec_of(format, spec.fast) != GetParam()) continue;
    SCOPED_TRACE(emulator::current_case = format.describe());
    ++formats;
    const Layer layer(format, kBlockRows, kBlockK);
    const std::vector<double> values =
        read_tile(GetParam(), format, layer.tiles, &layer.tables[kLargestScale * kBlockRows]);
    // One rounding to the 16-bit type, or two with a float zero point. Bytes are exact, and their scales fp32.
    // An operand that holds its scale is rounded to e4m3, where 16 stands for the row's largest scale.
    const double exact_unit = format.input.is_quantized() ? 0x1p-24 : format.dtype == kHalf ? 0x1p-11 : 0x1p-8;
    const double unit = spec.scales_operands() ? 0x1p-4 : exact_unit;
    const double half_subnormal = spec.scales_operands() ? 0x1p-10 / 16 : 0;
    const double rounding = (format.zero_point == ZeroPoint::kFloat ? unit * (2 + unit) : unit) + 0x1p-24;
    for (int at = 0; at < kBlockRows * kBlockK; ++at) {
      const int row = at / kBlockK;
      ASSERT_NEAR(values[at] * layer.tables[kFactor * kBlockRows + row], layer.values[at],
                  std::abs(layer.values[at]) * rounding + layer.slack[row] + layer.largest_scales[row] * half_subnormal)
          << "row " << row << ", column " << at % kBlockK;
    }
  }
  EXPECT_GT(formats, 0) << "all_formats() has none for this row of kCodecs";
}

// A block-scaled codec's operands have their meaning only in its MMA, so the emulator tests those.
std::vector<int> packed_codecs() {
  std::vector<int> codecs;
  for (int codec = 0; codec < kCodecCount; ++codec) {
    const CodecSpec& spec = kCodecs[codec].spec;
    if (spec.layout == Layout::kPacked && !spec.block_scaled) codecs.push_back(codec);
  }
  return codecs;
}

INSTANTIATE_TEST_SUITE_P(Packed, Codec, testing::ValuesIn(packed_codecs()));

TEST(Minifloat, DecodesEveryCodeAndRoundsToNearestEven) {
  for (int bits = 3; bits <= 8; ++bits) {
    for (int exponent_bits = 1; exponent_bits < bits; ++exponent_bits) {
      const Minifloat type{exponent_bits, bits - 1 - exponent_bits};
      for (uint32_t code = 0; code < 1u << bits; ++code) {
        SCOPED_TRACE(concat("e", exponent_bits, "m", type.mantissa_bits, ", code ", code));
        const float value = minifloat_value(bits, exponent_bits, code);
        if (std::isnan(value)) {
          ASSERT_FALSE(std::isfinite(type.decode(code)));
          continue;
        }
        ASSERT_EQ(type.decode(code), value);
        ASSERT_EQ(type.encode(value), code);
        if (code % (1 << (bits - 1)) == type.largest_finite()) continue;
        const float next = minifloat_value(bits, exponent_bits, code + 1), tie = (value + next) / 2;
        ASSERT_EQ(type.encode(std::nextafter(tie, value)), code);
        ASSERT_EQ(type.encode(std::nextafter(tie, next)), code + 1);
        if (type.mantissa_bits > 0) {
          ASSERT_EQ(type.encode(tie), code + code % 2);
        }
      }
    }
  }
}

}  // namespace
}  // namespace humming
