// The packed layout back to standard tensors, or to floats. Passes work as in repack.h.
#pragma once

#include "quant/numbers.h"
#include "quant/packing.h"

namespace humming {

// Reads a packed weight by row and packed column.
struct PackedSource : PackedWeight {
  TileLayout layout;

  explicit PackedSource(const PackedWeight& weight) : PackedWeight(weight), layout(tile_layout(weight.format)) {}

  HUMMING_HOST_DEVICE const uint32_t* packed(int row, int column) const {
    return tiles + (int64_t{row / kBlockRows} * shape.k_blocks + column / kBlockK) * (layout.bytes() / 4);
  }
  HUMMING_HOST_DEVICE float table(RowTable which, int row) const { return tables[which * shape.padded_n() + row]; }
  HUMMING_HOST_DEVICE uint32_t load(const uint32_t* packed, int at, int bytes) const {
    if (bytes == 4) return packed[at / 4];
    return bytes == 1 ? reinterpret_cast<const uint8_t*>(packed)[at]
                      : reinterpret_cast<const uint16_t*>(packed)[at / 2];
  }

  // Without the second scale.
  HUMMING_HOST_DEVICE float scale(int row, int column) const {
    if (layout.scale_bytes == 0) return table(kBase, row);
    const int at = layout.scale_at(row % kBlockRows, column % kBlockK / layout.group);
    uint32_t bits = load(packed(row, column), at, layout.scale_bytes);
    if (format.folded) return decode_e8m0(bits + encode_e8m0(table(kBase, row)));
    if (layout.scale_bytes == 4) return bit_cast<float>(bits);
    if (format.input.is_quantized()) return decode_half(exact_scale_type(format.scale_type), bits);
    if (layout.scale_bytes == 1) bits = widen_byte_scale(format, bits);
    return float(decode_half(format.dtype, bits) * power_of_two(-scale_exponent(format)) * table(kBase, row));
  }

  // It is NaN if the row's factor is, as the GEMM would have it.
  HUMMING_HOST_DEVICE float second_scale(int row) const {
    const float factor = table(kFactor, row);
    return factor != factor ? factor : table(kSecond, row);
  }

  HUMMING_HOST_DEVICE uint32_t zero_bits(int row, int column) const {
    return load(packed(row, column), layout.zero_at(row % kBlockRows, column % kBlockK / layout.group),
                layout.zero_bytes);
  }

  HUMMING_HOST_DEVICE float zero(int row, int column) const {
    return zero_value(format, layout.zero_bytes ? zero_bits(row, column) : 0);
  }

  // The 16 codes that lane `t` holds of a row, in the half k-block around `column`.
  template <int kBits, bool kBytes>
  struct LaneCodes {
    uint32_t words[field_bits(kBits)] = {};
    int odd;

    HUMMING_HOST_DEVICE LaneCodes(const PackedSource& weight, int row, int column, int t) : odd(row % 2) {
      const uint32_t* packed = weight.packed(row, column);
      const int tile = row % kBlockRows / kMmaRows, lane = row % kMmaRows / 2 * 4 + t, half = column / kHalfK % 2;
      const Coding coding = has_codings(kBytes, kBits) ? weight.layout.coding : Coding::kHalves;
      HUMMING_UNROLL
      for (int word = 0; word < kBits; ++word) {
        words[word] =
            decode_word(coding, kBits, packed[code_word_index(kBytes, kBits, tile, lane, half * kBits + word)]);
      }
      expand_words<kBits>(words);
    }

    // All lanes place their codes alike, so `column` may be the same code's column in any of them.
    HUMMING_HOST_DEVICE uint32_t code(int column) const {
      const CodePlace even = code_place(kBytes, field_bits(kBits), column, 0);
      const CodePlace other = code_place(kBytes, field_bits(kBits), column, 1);
      return (odd ? words[other.word] >> other.shift : words[even.word] >> even.shift) & ((1u << kBits) - 1);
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
template <int kBits, bool kBytes>
struct UnpackCodes : UnpackPass {
  using Lane = PackedSource::LaneCodes<kBits, kBytes>;

  // A column that a damaged order leaves out has no position.
  HUMMING_HOST_DEVICE uint32_t reordered_code(int row, int column) const {
    const int at = positions[column];
    if (at < 0 || at >= source.shape.padded_k() || source.order[at] != column) return 0;
    return Lane(source, row, at, code_place(kBytes, field_bits(kBits), at % kHalfK, 0).t).code(at % kHalfK);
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
        for (int at = 0; at < 16; ++at) codes[lane_column(kBytes, t, at)] = lane.code(lane_column(kBytes, 0, at));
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
  with_code_layout(format, [&](auto bits, auto bytes) {
    for_each(int64_t{shape.n} * ceil_div(shape.k, kHalfK),
             UnpackCodes<decltype(bits)::value, decltype(bytes)::value>{pass});
  });
}

// ---- Dequantize -----------------------------------------------------------------------------------------------

struct DequantizePass {
  PackedSource source;
  void* result;
  FloatType result_type;

  // Takes the 16 codes of a lane, a byte each. It is compiled once for all widths.
  HUMMING_OUT_OF_LINE void store_codes(int row, int first, int t, uint64_t low, uint64_t high) const {
    const Format& format = source.format;
    const float second = source.second_scale(row);
    float scale = 0, zero = 0;
    HUMMING_UNROLL
    for (int index = 0; index < 16; ++index) {
      if (index % 4 == 0 && (4 * index & (source.layout.group - 1)) == 0) {
        scale = source.scale(row, first + 4 * index);
        zero = source.zero(row, first + 4 * index);
      }
      const int packed_column = first + lane_column(format.input.is_quantized(), t, index);
      const int column = source.order ? source.order[packed_column] : packed_column;
      if (column < 0 || column >= source.shape.k) continue;
      const uint32_t code = (index < 8 ? low : high) >> index % 8 * 8 & 0xff;
      const float value = (format.is_float() ? weight_minifloat(format).decode(code) : code - zero) * scale * second;
      const int64_t at = int64_t{row} * source.shape.k + column;
      if (result_type == FloatType::kFloat32) {
        static_cast<float*>(result)[at] = value;
      } else {
        static_cast<uint16_t*>(result)[at] = encode_half(result_type, value);
      }
    }
  }
};

// Item: one lane's share of a row's half k-block, so that a warp's stores lie close together.
template <int kBits, bool kBytes>
struct DequantizeCodes : DequantizePass {
  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const int lanes = source.shape.k_blocks * 8, row = int(item / lanes), t = int(item % 4);
    const int first = int(item % lanes) / 4 * kHalfK;
    const PackedSource::LaneCodes<kBits, kBytes> lane(source, row, first, t);
    uint64_t codes[2] = {};
    HUMMING_UNROLL
    for (int i = 0; i < 16; ++i) codes[i / 8] |= uint64_t{lane.code(lane_column(kBytes, 0, i))} << i % 8 * 8;
    store_codes(row, first, t, codes[0], codes[1]);
  }
};

template <class ForEach>
void run_passes(const Dequantize& job, ForEach for_each) {
  const PackedShape& shape = job.source.shape;
  with_code_layout(job.source.format, [&](auto bits, auto bytes) {
    for_each(int64_t{shape.n} * shape.k_blocks * 8, DequantizeCodes<decltype(bits)::value, decltype(bytes)::value>{
                                                        {PackedSource(job.source), job.result, job.result_type}});
  });
}

}  // namespace humming
