// The packed layout back to standard tensors, or to floats. Passes work as in repack.h.
#pragma once

#include "quant/numbers.h"
#include "quant/packing.h"

namespace humming {

// Reads a packed weight by row and packed column.
struct PackedSource : PackedWeight {
  SlotLayout layout;

  explicit PackedSource(const PackedWeight& weight) : PackedWeight(weight), layout(slot_layout(weight.format)) {}

  HUMMING_HOST_DEVICE const uint32_t* slot(int row, int column) const {
    return slots + (int64_t{row / kBlockRows} * shape.k_steps + column / kStepK) * (layout.bytes() / 4);
  }
  HUMMING_HOST_DEVICE float table(RowTable which, int row) const { return tables[which * shape.padded_n() + row]; }
  HUMMING_HOST_DEVICE uint32_t load(const uint32_t* slot, int at, int bytes) const {
    return bytes == 1 ? reinterpret_cast<const uint8_t*>(slot)[at] : reinterpret_cast<const uint16_t*>(slot)[at / 2];
  }

  // Without the second scale.
  HUMMING_HOST_DEVICE float scale(int row, int column) const {
    if (layout.scale_bytes == 0) return table(kBase, row);
    const int at = layout.scale_at(row % kBlockRows, column % kStepK / layout.group);
    uint32_t bits = load(slot(row, column), at, layout.scale_bytes);
    if (layout.scale_bytes == 1) bits = widen_byte_scale(format, bits);
    return float(decode_half(format.dtype, bits) * power_of_two(-scale_exponent(format)) * table(kBase, row));
  }

  HUMMING_HOST_DEVICE uint32_t zero_bits(int row, int column) const {
    return load(slot(row, column), layout.zero_at(row % kBlockRows, column % kStepK / layout.group), layout.zero_bytes);
  }

  HUMMING_HOST_DEVICE float zero(int row, int column) const {
    if (format.zero_point == ZeroPoint::kNone) return format.is_float() ? 0 : 1 << (format.bits - 1);
    const uint32_t bits = zero_bits(row, column);
    return format.zero_point == ZeroPoint::kFloat ? decode_half(format.dtype, bits) : float(bits);
  }

  // The 16 codes that lane `t` holds of a row, in the half step around `column`: two for each octet.
  template <int kBits>
  struct LaneCodes {
    uint32_t words[field_bits(kBits)] = {};
    int odd;

    HUMMING_HOST_DEVICE LaneCodes(const PackedSource& weight, int row, int column, int t) : odd(row % 2) {
      const uint32_t* slot = weight.slot(row, column);
      const int tile = row % kBlockRows / kTileRows, lane = row % kTileRows / 2 * 4 + t, half = column / kHalfK % 2;
      HUMMING_UNROLL
      for (int word = 0; word < kBits; ++word)
        words[word] = slot[code_word_index(kBits, tile, lane, half * kBits + word)];
      expand_words<kBits>(words);
    }

    HUMMING_HOST_DEVICE uint32_t code(int octet, int next) const {
      const FieldPlace field = field_place(field_bits(kBits), octet, odd);
      return words[field.word] >> (field.shift + 16 * next) & ((1u << kBits) - 1);
    }
  };
};

// ---- Unpack ---------------------------------------------------------------------------------------------------

struct UnpackPass {
  PackedSource source;
  StandardWeight result;
  StandardShape standard;
  int32_t* positions;  // of each source column among the packed ones
};

// Item: a packed column.
struct UnpackOrder : UnpackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t column) const {
    const int from = result.order.at<int32_t>(column, 0) = source.order[column];
    if (from >= 0 && from < source.shape.k) positions[from] = int(column);
  }
};

// Item: an element of the standard tensor, here and in the next two.
struct UnpackSecondScales : UnpackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t row) const {
    result.second_scales.at<float>(row, 0) = source.table(kSecond, int(row));
  }
};

struct UnpackScales : UnpackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = source.format;
    const int row = int(item / standard.groups), group = int(item % standard.groups);
    const float scale = source.scale(row * format.group_size_n, group * format.group_size);
    store_float(format.scale_type, result.scales.data, result.scales.index(row, group),
                scale != scale ? quiet_nan() : scale);
  }
};

struct UnpackZeros : UnpackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const int row = int(item / standard.groups), group = int(item % standard.groups);
    const auto zero_at = [&](int at) { return source.zero_bits(at, group * source.format.group_size); };
    if (source.format.zero_point == ZeroPoint::kFloat) {
      result.zeros.at<uint16_t>(row, group) = zero_at(row);
    } else {
      result.zeros.at<uint32_t>(row, group) = stream_word(source.format.bits, row, source.shape.n, zero_at);
    }
  }
};

// Item: 64 source columns of a row. Needs the positions.
template <int kBits>
struct UnpackCodes : UnpackPass {
  using Lane = PackedSource::LaneCodes<kBits>;

  // A column that a damaged order leaves out has no position.
  HUMMING_HOST_DEVICE uint32_t reordered_code(int row, int column) const {
    const int at = positions[column];
    if (at < 0 || at >= source.shape.padded_k() || source.order[at] != column) return 0;
    return Lane(source, row, at, at / 2 % 4).code(at / 8 % 8, at % 2);
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const int halves = ceil_div(source.shape.k, kHalfK), row = int(item / halves), column = int(item % halves) * kHalfK;
    const int count = source.shape.k - column, first_word = column / 32 * kBits;
    uint8_t codes[kHalfK];
    if (source.order) {
      for (int at = 0; at < kHalfK && at < count; ++at) codes[at] = reordered_code(row, column + at);
    } else {
      for (int t = 0; t < 4; ++t) {
        const Lane lane(source, row, column, t);
        HUMMING_UNROLL
        for (int at = 0; at < 16; ++at) codes[at / 2 * 8 + 2 * t + at % 2] = lane.code(at / 2, at % 2);
      }
    }
    for (int word = 0; word < 2 * kBits && first_word + word < standard.code_words; ++word) {
      result.codes.at<uint32_t>(row, first_word + word) =
          stream_word(kBits, word, count, [&](int at) { return codes[at]; });
    }
  }
};

template <class ForEach>
void run_passes(const Unpack& job, ForEach for_each) {
  const Format& format = job.source.format;
  const PackedShape& shape = job.source.shape;
  const StandardShape standard = standard_shape(format, shape);
  const UnpackPass pass{PackedSource(job.source), job.result, standard, job.positions};
  if (format.reordered) for_each(shape.padded_k(), UnpackOrder{pass});
  if (format.second_scale != SecondScale::kNone) for_each(standard.second_scales, UnpackSecondScales{pass});
  if (format.zero_point != ZeroPoint::kNone) for_each(int64_t{standard.zero_rows} * standard.groups, UnpackZeros{pass});
  for_each(int64_t{standard.scale_rows} * standard.groups, UnpackScales{pass});
  with_constant<8>(format.bits, [&](auto bits) {
    for_each(int64_t{shape.n} * ceil_div(shape.k, kHalfK), UnpackCodes<decltype(bits)::value>{pass});
  });
}

// ---- Dequantize -----------------------------------------------------------------------------------------------

// Item: one lane's share of a row's half step, so that a warp's stores lie close together.
template <int kBits>
struct DequantizeCodes {
  PackedSource source;
  void* result;
  FloatType result_type;

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = source.format;
    const int lanes = source.shape.k_steps * 8, row = int(item / lanes), t = int(item % 4);
    const int first = int(item % lanes) / 4 * kHalfK;
    const PackedSource::LaneCodes<kBits> lane(source, row, first, t);
    const float factor = source.table(kFactor, row), second = factor != factor ? factor : source.table(kSecond, row);
    float scale = 0, zero = 0;
    HUMMING_UNROLL
    for (int octet = 0; octet < 8; ++octet) {
      if (octet % 2 == 0 && (octet * 8 & (source.layout.group - 1)) == 0) {
        scale = source.scale(row, first + octet * 8);
        zero = source.zero(row, first + octet * 8);
      }
      HUMMING_UNROLL
      for (int next = 0; next < 2; ++next) {
        const int packed_column = first + octet * 8 + 2 * t + next;
        const int column = source.order ? source.order[packed_column] : packed_column;
        if (column < 0 || column >= source.shape.k) continue;
        const uint32_t code = lane.code(octet, next);
        const float value = (format.is_float() ? weight_minifloat(format).decode(code) : code - zero) * scale * second;
        const int64_t at = int64_t{row} * source.shape.k + column;
        if (result_type == FloatType::kFloat32) {
          static_cast<float*>(result)[at] = value;
        } else {
          static_cast<uint16_t*>(result)[at] = encode_half(result_type, value);
        }
      }
    }
  }
};

template <class ForEach>
void run_passes(const Dequantize& job, ForEach for_each) {
  const PackedShape& shape = job.source.shape;
  with_constant<8>(job.source.format.bits, [&](auto bits) {
    for_each(int64_t{shape.n} * shape.k_steps * 8,
             DequantizeCodes<decltype(bits)::value>{PackedSource(job.source), job.result, job.result_type});
  });
}

}  // namespace humming
