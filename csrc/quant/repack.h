// Standard tensors to the packed layout. Each pass is a function of an item's index, for the CPU and the GPU alike.
#pragma once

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
};

// Item: an entry of the column order.
struct CopyOrder : RepackPass {
  HUMMING_HOST_DEVICE void operator()(int64_t column) const {
    const_cast<int32_t*>(result.order)[column] = source.order.at<int32_t>(column, 0);
  }
};

// Item: a padded row.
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

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = result.format;
    const int row = int(item);
    float base = 0, second = 0;
    bool finite = true;
    if (row < result.shape.n) {
      float largest = 0;
      for (int group = 0; group < standard.groups; ++group) {
        const float scale = source_scale(row, group), magnitude = scale < 0 ? -scale : scale;
        finite &= is_finite(scale);
        if (is_finite(scale) && magnitude > largest) largest = magnitude;
      }
      base = format.group_size ? base_of(largest) : source_scale(row, 0);
      const int second_row = format.second_scale == SecondScale::kChannel ? row : 0;
      second = format.second_scale == SecondScale::kNone ? 1 : source.second_scales.at<float>(second_row, 0);
    }
    float* tables = const_cast<float*>(result.tables) + row;
    tables[kFactor * result.shape.padded_n()] = finite && is_finite(second) ? base * second : quiet_nan();
    tables[kBase * result.shape.padded_n()] = base;
    tables[kSecond * result.shape.padded_n()] = second;
  }
};

// The items of the passes that fill slots: a row pair of one slot.
struct SlotPair {
  uint32_t* slot;
  int pair;
  int row, column;  // the first of each, in the whole weight

  HUMMING_HOST_DEVICE SlotPair(const PackedWeight& weight, int64_t item) : pair(int(item % kRowPairs)) {
    const int64_t index = item / kRowPairs;
    slot = const_cast<uint32_t*>(weight.slots) + index * (slot_layout(weight.format).bytes() / 4);
    row = int(index / weight.shape.k_steps) * kBlockRows + 2 * pair;
    column = int(index % weight.shape.k_steps) * kStepK;
  }
};

// Scales and zero points. Needs the row tables.
struct PackGroups : RepackPass {
  HUMMING_HOST_DEVICE uint32_t stored_scale(float scale, double inverse_base) const {
    const FloatType dtype = result.format.dtype;
    if (!is_finite(scale)) return encode_half(dtype, scale);
    const int exponent = scale_exponent(result.format);
    const uint32_t bits = encode_half(dtype, float(scale * inverse_base * power_of_two(exponent)));
    const uint32_t limit =
        (uint32_t(exponent + exponent_bias(dtype) + 1) << (dtype == FloatType::kFloat16 ? 10 : 7)) - 1;
    return (bits & 0x7fff) > limit ? (bits & 0x8000) | limit : bits;
  }

  HUMMING_HOST_DEVICE uint32_t source_zero(int row, int group) const {
    if (result.format.zero_point == ZeroPoint::kFloat) return source.zeros.at<uint16_t>(row, group);
    return stream_code(result.format.bits, row, [&](int word) { return source.zeros.at<uint32_t>(word, group); });
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const Format& format = result.format;
    const SlotLayout layout = slot_layout(format);
    const ByteScale cut = byte_scale(format.dtype, format.scale_type);
    const SlotPair place(result, item);
    const auto store = [&](int at, int bytes, uint32_t value) {
      if (bytes == 1) reinterpret_cast<uint8_t*>(place.slot)[at] = value;
      if (bytes == 2) reinterpret_cast<uint16_t*>(place.slot)[at / 2] = value;
    };
    for (int odd = 0; odd < 2; ++odd) {
      const int row = place.row + odd;
      const double inverse_base = 1.0 / result.tables[kBase * result.shape.padded_n() + row];
      for (int index = 0; index < layout.groups(); ++index) {
        const int column = place.column + index * layout.group;
        uint32_t scale = 0, zero = 0;
        if (row < result.shape.n && column < standard.columns) {
          const int group = format.group_size ? column / format.group_size : 0;
          if (layout.scale_bytes) scale = stored_scale(source_scale(row, group), inverse_base);
          if (layout.zero_bytes) zero = source_zero(row, group);
        }
        if (layout.scale_bytes == 1) scale = scale & 0x7fff ? ((scale & 0x7fff) - cut.offset) >> cut.shift : 0;
        store(layout.scale_at(2 * place.pair + odd, index), layout.scale_bytes, scale);
        store(layout.zero_at(2 * place.pair + odd, index), layout.zero_bytes, zero);
      }
    }
  }
};

// Needs the column order.
template <int kBits>
struct PackCodes : RepackPass {
  static constexpr int kField = field_bits(kBits), kStreamWords = kHalfK * kBits / 32;

  // One-byte scales have no sign, so an e2m1 code takes that of its NVFP4 scale.
  HUMMING_HOST_DEVICE bool flips_sign(int row, int column) const {
    if (kBits != 4 || result.format.scale_type != FloatType::kE4m3 || slot_layout(result.format).scale_bytes != 1) {
      return false;
    }
    return bit_cast<uint32_t>(source_scale(row, column / 16)) >> 31;
  }

  // The stream of a row's 64 packed columns from `column` on, with zeros for padding.
  HUMMING_HOST_DEVICE void read_stream(int row, int column, uint32_t (&stream)[kStreamWords]) const {
    const auto word_at = [&](int word) { return source.codes.at<uint32_t>(row, word); };
    const int k = row < result.shape.n ? result.shape.k : 0;
    HUMMING_UNROLL
    for (int word = 0; word < kStreamWords; ++word) {
      uint32_t value = 0;
      if (result.order) {
        value = stream_word(kBits, word, kHalfK, [&](int at) -> uint32_t {
          const int from = result.order[column + at];
          if (from < 0 || from >= k) return 0;
          return stream_code(kBits, from, word_at) ^ (flips_sign(row, column + at) ? 8 : 0);
        });
      } else if (const int bits_left = (k - column) * kBits - word * 32; bits_left > 0) {
        value = word_at(column / 32 * kBits + word) ^ (flips_sign(row, column + word * 8) ? 0x88888888 : 0);
        if (bits_left < 32) value &= (1u << bits_left) - 1;
      }
      stream[word] = value;
    }
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const SlotPair place(result, item);
    for (int half = 0; half < 2; ++half) {
      uint32_t lanes[4][kField] = {};
      for (int odd = 0; odd < 2; ++odd) {
        uint32_t stream[kStreamWords];
        read_stream(place.row + odd, place.column + half * kHalfK, stream);
        HUMMING_UNROLL
        for (int at = 0; at < kHalfK; at += 2) {
          const uint32_t two = stream_code(2 * kBits, at / 2, [&](int word) { return stream[word]; });
          const uint32_t spread = (two | two << (16 - kBits)) & ((1u << kBits) - 1) * 0x10001;
          const FieldPlace field = field_place(kField, at / 8, odd);
          lanes[at / 2 % 4][field.word] |= spread << field.shift;
        }
      }
      HUMMING_UNROLL
      for (int t = 0; t < 4; ++t) {
        fold_words<kBits>(lanes[t]);
        HUMMING_UNROLL
        for (int word = 0; word < kBits; ++word) {
          place.slot[code_word_index(kBits, place.pair / 8, place.pair % 8 * 4 + t, half * kBits + word)] =
              lanes[t][word];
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
  const int64_t slot_pairs = int64_t{shape.row_blocks()} * shape.k_steps * kRowPairs;
  if (job.result.order) for_each(shape.padded_k(), CopyOrder{pass});
  for_each(shape.padded_n(), PackRowTables{pass});
  for_each(slot_pairs, PackGroups{pass});
  with_constant<8>(job.result.format.bits,
                   [&](auto bits) { for_each(slot_pairs, PackCodes<decltype(bits)::value>{pass}); });
}

}  // namespace humming
