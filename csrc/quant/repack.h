// Standard tensors to the packed layout. Each pass is a function of an item's index, for the CPU and the GPU alike.
#pragma once

#include <cmath>

#include "quant/numbers.h"
#include "quant/packing.h"

namespace humming {

struct RepackPass : Repack {
  StandardShape standard;

  HUMMING_HOST_DEVICE float source_scale(int row, int group) const {
    const int rows_per_scale = result.format.group_size_n;
    const int scale_row = rows_per_scale == 1 ? row : rows_per_scale ? row / rows_per_scale : 0;
    const float scale = load_float(result.format.scale_type, source.scales.data, source.scales.index(scale_row, group));
    return scale != scale ? quiet_nan() : scale;
  }

  HUMMING_HOST_DEVICE uint32_t source_zero(int row, int group) const {
    if (result.format.zero_point == ZeroPoint::kFloat) return source.zeros.at<uint16_t>(row, group);
    return stream_code(result.format.bits, row, [&](int word) { return source.zeros.at<uint32_t>(word, group); });
  }

  // Calls visit(code) for `count` packed columns of a row from `first` on, but not for padding.
  template <class Visit>
  HUMMING_HOST_DEVICE void for_each_code(int row, int first, int count, Visit visit) const {
    for (int column = first; column < first + count; ++column) {
      const int from = result.order ? result.order[column] : column;
      if (from < 0 || from >= result.shape.k) continue;
      visit(stream_code(result.format.bits, from, [&](int word) { return source.codes.at<uint32_t>(row, word); }));
    }
  }
};

// Item: an entry of the column order.
struct CopyOrder : RepackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t column) const {
    const_cast<int32_t*>(result.order)[column] = source.order.at<int32_t>(column, 0);
  }
};

// Item: a padded row. Needs the column order.
struct PackRowTables : RepackPass {
  // The power of two that puts `largest` in [1, 2) once it is rounded to the 16-bit type.
  HUMMING_HOST_DEVICE float base_of(float largest) const {
    if (largest == 0) return 1;
    const FloatType dtype = result.format.dtype;
    const int exponent = int(bit_cast<uint64_t>(double{largest}) >> 52) - 1023;
    const bool rounds_up = decode_half(dtype, encode_half(dtype, float(largest * power_of_two(-exponent)))) == 2;
    // Unpacking must be able to return the rounded scale. In its type's last binade, it is rounded down instead.
    const int last_binade = result.format.scale_type == FloatType::kFloat16 ? 15 : 127;
    return float(power_of_two(exponent + (rounds_up && exponent < last_binade)));
  }

  // The smallest scale of a group that is not all zeros, or 0 if the largest is too far above it.
  HUMMING_HOST_DEVICE float folded_base(int row) const {
    constexpr int kGroup = 32, kNan = 0xff;
    int lowest = kNan, highest = 0;
    for (int group = 0; group < standard.groups; ++group) {
      const int exponent = encode_e8m0(source_scale(row, group));
      if (exponent == kNan || (exponent >= lowest && exponent <= highest)) continue;
      uint32_t any = 0;
      for_each_code(row, group * kGroup, kGroup, [&](uint32_t code) { any |= code; });
      if ((any & 7) == 0) continue;
      lowest = exponent < lowest ? exponent : lowest;
      highest = exponent > highest ? exponent : highest;
    }
    return lowest == kNan ? 1 : highest - lowest <= kFoldRange ? decode_e8m0(lowest) : 0;
  }

  // Of integer weights, without the second scale. Every product is exact or fused, so all devices give the same bits.
  HUMMING_HOST_DEVICE double weight_sum(int row) const {
    const Format& format = result.format;
    const int width = tile_layout(format).group;
    double total = 0;
    for (int column = 0; column < standard.columns; column += width) {
      const int group = format.group_size ? column / format.group_size : 0;
      int sum = 0, count = 0;
      for_each_code(row, column, width, [&](uint32_t code) {
        sum += code;
        ++count;
      });
      const double zero = zero_value(format, format.zero_point == ZeroPoint::kNone ? 0 : source_zero(row, group));
      total = fma(sum - count * zero, double{source_scale(row, group)}, total);
    }
    return total;
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = result.format;
    const int row = int(item);
    float base = 0, second = 0, sum = 0;
    bool finite = true;
    if (row < result.shape.n) {
      float largest = 0;
      for (int group = 0; group < standard.groups; ++group) {
        const float scale = source_scale(row, group), magnitude = scale < 0 ? -scale : scale;
        finite &= is_finite(scale);
        if (is_finite(scale) && magnitude > largest) largest = magnitude;
      }
      if (format.group_size == 0) {
        base = source_scale(row, 0);
      } else {
        base = format.folded ? folded_base(row) : format.input.is_quantized() ? 1 : base_of(largest);
      }
      const int second_row = format.second_scale == SecondScale::kChannel ? row : 0;
      second = format.second_scale == SecondScale::kNone ? 1 : source.second_scales.at<float>(second_row, 0);
      if (format.input.zero_point) sum = float(weight_sum(row) * second);
      if (format.input.type == InputType::kE4m3) sum = format.group_size ? largest : 1;  // see kLargestScale
    }
    float* tables = const_cast<float*>(result.tables) + row;
    tables[kFactor * result.shape.padded_n()] = finite && is_finite(second) ? base * second : quiet_nan();
    tables[kBase * result.shape.padded_n()] = base;
    tables[kSecond * result.shape.padded_n()] = second;
    tables[kWeightSum * result.shape.padded_n()] = sum != sum ? quiet_nan() : sum;
  }
};

// The items of the passes that fill packed tiles: a row pair of one packed tile.
struct TilePair {
  uint32_t* packed;
  int pair;
  int row, column;  // the first of each, in the whole weight

  HUMMING_HOST_DEVICE TilePair(const PackedWeight& weight, int64_t item) : pair(int(item % kRowPairs)) {
    const int64_t index = item / kRowPairs;
    packed = const_cast<uint32_t*>(weight.tiles) + index * (tile_layout(weight.format).bytes() / 4);
    row = int(index / weight.shape.k_blocks) * kBlockRows + 2 * pair;
    column = int(index % weight.shape.k_blocks) * kBlockK;
  }
};

// Scales and zero points. Needs the row tables.
struct PackGroups : RepackPass {
  HUMMING_HOST_DEVICE uint32_t relative_scale(float scale, double inverse_base) const {
    const FloatType dtype = result.format.dtype;
    if (!is_finite(scale)) return encode_half(dtype, scale);
    const int exponent = scale_exponent(result.format);
    const uint32_t bits = encode_half(dtype, float(scale * inverse_base * power_of_two(exponent)));
    const uint32_t limit =
        (uint32_t(exponent + exponent_bias(dtype) + 1) << (dtype == FloatType::kFloat16 ? 10 : 7)) - 1;
    return (bits & 0x7fff) > limit ? (bits & 0x8000) | limit : bits;
  }

  HUMMING_HOST_DEVICE uint32_t stored_scale(float scale, float base, double inverse_base, int bytes) const {
    const Format& format = result.format;
    if (format.folded) return encode_e8m0(scale) - encode_e8m0(base);
    if (bytes == 4) return bit_cast<uint32_t>(scale);
    if (format.input.is_quantized()) return encode_half(exact_scale_type(format.scale_type), scale);
    const uint32_t bits = relative_scale(scale, inverse_base);
    if (bytes == 2) return bits;
    const ByteScale cut = byte_scale(format.dtype, format.scale_type);
    return bits & 0x7fff ? ((bits & 0x7fff) - cut.offset) >> cut.shift : 0;
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = result.format;
    const TileLayout layout = tile_layout(format);
    const TilePair place(result, item);
    const auto store = [&](int at, int bytes, uint32_t value) {
      if (bytes == 1) reinterpret_cast<uint8_t*>(place.packed)[at] = value;
      if (bytes == 2) reinterpret_cast<uint16_t*>(place.packed)[at / 2] = value;
      if (bytes == 4) place.packed[at / 4] = value;
    };
    for (int odd = 0; odd < 2; ++odd) {
      const int row = place.row + odd;
      const float base = result.tables[kBase * result.shape.padded_n() + row];
      const double inverse_base = 1.0 / base;
      for (int index = 0; index < layout.groups(); ++index) {
        const int column = place.column + index * layout.group;
        uint32_t scale = 0, zero = 0;
        if (row < result.shape.n && column < standard.columns) {
          const int group = format.group_size ? column / format.group_size : 0;
          if (layout.scale_bytes)
            scale = stored_scale(source_scale(row, group), base, inverse_base, layout.scale_bytes);
          if (layout.zero_bytes) zero = source_zero(row, group);
        }
        store(layout.scale_at(2 * place.pair + odd, index), layout.scale_bytes, scale);
        store(layout.zero_at(2 * place.pair + odd, index), layout.zero_bytes, zero);
      }
    }
  }
};

// The rarer parts of packing codes. They are compiled once, and not into every copy of its unrolled loops.
struct CodePass : RepackPass {
  // One-byte scales have no sign, so an e2m1 code takes that of its NVFP4 scale. Gives a bit for each of the four
  // groups from `column` on.
  HUMMING_OUT_OF_LINE uint32_t negative_groups(int row, int column) const {
    if (result.format.scale_type != FloatType::kE4m3 || tile_layout(result.format).scale_bytes != 1) return 0;
    uint32_t flips = 0;
    for (int i = 0; i < 4 && column / 16 + i < standard.groups; ++i) {
      flips |= bit_cast<uint32_t>(source_scale(row, column / 16 + i)) >> 31 << i;
    }
    return flips;
  }

  HUMMING_OUT_OF_LINE void gather_stream(int row, int column, int k, uint32_t flips, uint32_t* stream) const {
    const int bits = result.format.bits;
    for (int word = 0; word < kHalfK * bits / 32; ++word) {
      stream[word] = stream_word(bits, word, kHalfK, [&](int at) -> uint32_t {
        const int from = result.order[column + at];
        if (from < 0 || from >= k) return 0;
        const uint32_t code = stream_code(bits, from, [&](int i) { return source.codes.at<uint32_t>(row, i); });
        return code ^ (flips >> at / 16 & 1) << 3;
      });
    }
  }
};

// Needs the column order.
template <int kBits, bool kBytes>
struct PackCodes : CodePass {
  static constexpr int kField = field_bits(kBits), kStreamWords = kHalfK * kBits / 32;

  // The stream of a row's 64 packed columns from `column` on, with zeros for padding.
  HUMMING_HOST_DEVICE void read_stream(int row, int column, uint32_t (&stream)[kStreamWords]) const {
    const int k = row < result.shape.n ? result.shape.k : 0;
    const uint32_t flips = kBits == 4 && !kBytes && k > 0 ? negative_groups(row, column) : 0;
    if (result.order) {
      uint32_t gathered[kStreamWords];
      gather_stream(row, column, k, flips, gathered);
      HUMMING_UNROLL
      for (int word = 0; word < kStreamWords; ++word) stream[word] = gathered[word];
      return;
    }
    HUMMING_UNROLL
    for (int word = 0; word < kStreamWords; ++word) {
      uint32_t value = 0;
      if (const int bits_left = (k - column) * kBits - word * 32; bits_left > 0) {
        value = source.codes.at<uint32_t>(row, column / 32 * kBits + word) ^ (flips >> word / 2 & 1 ? 0x88888888 : 0);
        if (bits_left < 32) value &= (1u << bits_left) - 1;
      }
      stream[word] = value;
    }
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const TilePair place(result, item);
    const Coding coding = has_codings(kBytes, kBits) ? coding_of(result.format) : Coding::kHalves;
    for (int half = 0; half < 2; ++half) {
      uint32_t lanes[4][kField] = {};
      HUMMING_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        uint32_t stream[kStreamWords];
        read_stream(place.row + odd, place.column + half * kHalfK, stream);
        HUMMING_UNROLL
        for (int at = 0; at < kHalfK; at += 2) {
          const uint32_t two = stream_code(2 * kBits, at / 2, [&](int word) { return stream[word]; });
          const uint32_t spread = (two & ((1u << kBits) - 1)) | two >> kBits << (kBytes ? 8 : 16);
          const CodePlace field = code_place(kBytes, kField, at, odd);
          lanes[field.t][field.word] |= spread << field.shift;
        }
      }
      HUMMING_UNROLL
      for (int t = 0; t < 4; ++t) {
        fold_words<kBits>(lanes[t]);
        HUMMING_UNROLL
        for (int word = 0; word < kBits; ++word) {
          place.packed[code_word_index(kBytes, kBits, place.pair / 8, place.pair % 8 * 4 + t, half * kBits + word)] =
              encode_word(coding, kBits, lanes[t][word]);
        }
      }
    }
  }
};

// for_each(count, pass) calls pass(item) for every item below count, after the passes before it.
template <class ForEach>
void run_passes(const Repack& job, ForEach for_each) {
  const PackedShape& shape = job.result.shape;
  const RepackPass pass{job, standard_shape(job.result.format, shape)};
  const int64_t tile_pairs = int64_t{shape.row_blocks()} * shape.k_blocks * kRowPairs;
  if (job.result.order) for_each(shape.padded_k(), CopyOrder{pass});
  for_each(shape.padded_n(), PackRowTables{pass});
  for_each(tile_pairs, PackGroups{pass});
  with_code_layout(job.result.format, [&](auto bits, auto bytes) {
    for_each(tile_pairs, PackCodes<decltype(bits)::value, decltype(bytes)::value>{{pass}});
  });
}

}  // namespace humming
