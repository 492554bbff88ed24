// Decodes a band of a packed weight to 16 bits, at the speed of memory and to the bits of unpack.h's Dequantize.
//
// A warp takes one MMA tile in three steps, and its lanes meet between them. dequantize_kernel.cuh runs the steps on
// a GPU. The CPU runs the same ones, for one lane after another.
#pragma once

#include "quant/unpack.h"

#ifdef __CUDA_ARCH__
#define HUMMING_UNROLL_ON_GPU _Pragma("unroll")
#else
#define HUMMING_UNROLL_ON_GPU
#endif

namespace humming {

constexpr int kBandRun = 8;              // the 16-bit values that a thread loads or stores at once
constexpr int kMostBandWeights = 65535;  // in a stack, since that is the depth of a grid

// Columns keep their packed order. A band may reach into the padding, whose values mean nothing.
struct DecodeBand {
  PackedWeight source;  // or the first of a stack
  int count;            // of weights in the stack, at least 1
  int table_words;      // between the row tables of two of them
  int first_row, rows;  // The first row and column begin a packed tile.
  int first_column, columns;
  uint16_t* result;  // [count, rows, columns], contiguous and aligned to 16 bytes. `columns` is a multiple of kBandRun.
  FloatType result_type;
  bool leaves_factor;  // Each row remains to be multiplied by one of band_factors().

  constexpr int row_blocks() const { return ceil_div(rows, kBlockRows); }
  constexpr int k_blocks() const { return ceil_div(columns, kBlockK); }
};

// Without its factor, a row is raised by this power of two. As in the GEMM kernels, float16 then holds its largest
// weight and loses at most 2^-15 of that, and float32 holds the sums of bfloat16.
HUMMING_HOST_DEVICE constexpr int log2_band_gain(const Format& format) {
  if (format.input.is_quantized()) return 0;
  const int bias = exponent_bias(format.dtype);
  if (format.is_float()) return scale_exponent(format) + (1 << (format.exponent_bits - 1)) - 1 - bias;
  return format.dtype == FloatType::kFloat16 ? scale_exponent(format) - 9 : -6;
}

HUMMING_HOST_DEVICE float float_power_of_two(int exponent) { return bit_cast<float>(uint32_t(127 + exponent) << 23); }

// For 16, 32, 64 or 128 columns.
HUMMING_HOST_DEVICE constexpr int log2_of_group(int columns) { return columns == 128 ? 7 : 4 + columns / 32; }

#ifdef __CUDACC__
// These are defined in common/lanes.cuh, which the CPU's code must not include.
__device__ __forceinline__ float widen(FloatType dtype, uint16_t value);
__device__ __forceinline__ uint32_t round_pair(FloatType dtype, float low, float high);
#endif

// decode_half and encode_half, with the hardware's conversions where there are any.
HUMMING_HOST_DEVICE float widen_half(FloatType dtype, uint16_t bits) {
#ifdef __CUDA_ARCH__
  return widen(dtype, bits);
#else
  return decode_half(dtype, uint32_t{bits});
#endif
}

HUMMING_HOST_DEVICE uint32_t encode_pair(FloatType dtype, float low, float high) {
#ifdef __CUDA_ARCH__
  // Turing can hold a bfloat16 weight, although it has no instruction for the type.
  if (__CUDA_ARCH__ >= 800 || dtype == FloatType::kFloat16) return round_pair(dtype, low, high);
#endif
  return encode_half(dtype, low) | encode_half(dtype, high) << 16;
}

// What one instruction loads or stores.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Run {
  Element at[kCount];

  static HUMMING_HOST_DEVICE bool is_aligned(const void* data) {
    return reinterpret_cast<uintptr_t>(data) % sizeof(Run) == 0;
  }
  static HUMMING_HOST_DEVICE Run load(const void* from) { return *static_cast<const Run*>(from); }

  // A run of 16 bytes must go to global memory. The compiler would split a plain store of it.
  HUMMING_HOST_DEVICE void store(void* to) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Run) == sizeof(uint4)) return __stwb(static_cast<uint4*>(to), bit_cast<uint4>(*this));
#endif
    *static_cast<Run*>(to) = *this;
  }
};

// Those of four rows. Folded scales stay whole in the band, so their base is no part of it.
HUMMING_HOST_DEVICE Run<float, 4> band_factors(const PackedSource& source, int first_row) {
  auto factors = Run<float, 4>::load(source.tables + kFactor * source.shape.padded_n() + first_row);
  HUMMING_UNROLL_ON_GPU
  for (int i = 0; i < 4; ++i) {
    factors.at[i] *= float_power_of_two(-log2_band_gain(source.format));
    if (source.format.folded) factors.at[i] = source.second_scale(first_row + i);
  }
  return factors;
}

// The job, with all that the host can work out ahead.
struct BandPass : DecodeBand {
  // The byte at which a packed tile has the entries of a row pair in a group. The odd row's follows the even row's.
  struct Table {
    uint32_t first, pair_stride, group_stride;

    HUMMING_HOST_DEVICE uint32_t at(uint32_t pair, uint32_t group) const {
      return first + pair * pair_stride + group * group_stride;
    }
  };

  PackedSource reader;
  Table scales, zeros;
  uint32_t tile_words, padded_n;
  int64_t weight_words;
  int group_shift;
  float gain;           // of log2_band_gain
  float default_zero;   // of a format without zero points
  float scale_unit;     // twice that of a stored scale, which alone could be subnormal
  FloatType half_type;  // of 16-bit scales

  // A code becomes a float16 by two shifts and two masks. An integer is then a subnormal number, and a minifloat has
  // its exponent in the low bits of float16's. Either means its value over `unit`.
  int down;  // from the top of 16 bits into place
  uint32_t sign_mask, magnitude_mask;
  uint32_t nan_mask;  // the exponent bit that e4m3's NaN lacks
  float unit;
  bool is_wide;  // The minifloat has more range than float16, and goes another way.

  explicit BandPass(const DecodeBand& job) : DecodeBand(job), reader(job.source) {
    const Format& format = source.format;
    const TileLayout& layout = reader.layout;
    const auto table = [&](auto at) {
      const uint32_t first = (layout.*at)(0, 0);
      return Table{first, (layout.*at)(2, 0) - first, (layout.*at)(0, 1) - first};
    };
    scales = table(&TileLayout::scale_at);
    zeros = table(&TileLayout::zero_at);
    tile_words = layout.bytes() / 4;
    padded_n = source.shape.padded_n();
    weight_words = int64_t{source.shape.row_blocks()} * source.shape.k_blocks * tile_words;
    group_shift = log2_of_group(layout.group);
    gain = float_power_of_two(log2_band_gain(format));
    default_zero = zero_value(format, 0);
    scale_unit = float_power_of_two(1 - scale_exponent(format));
    half_type = format.input.is_quantized() ? exact_scale_type(format.scale_type) : format.dtype;

    const bool is_float = format.is_float();
    is_wide = format.exponent_bits > 5 || (format.exponent_bits == 5 && format.bits < 8);
    down = is_wide ? 0 : is_float ? 5 - format.exponent_bits : 16 - format.bits;
    sign_mask = is_float ? 0x80008000 : 0;
    magnitude_mask = 0x10001u * (((1u << (format.bits - is_float)) - 1) << (16 - format.bits) >> down);
    nan_mask = format.bits == 8 && format.exponent_bits == 4 ? 0x40004000 : 0;
    unit = is_wide ? 1 : float_power_of_two(is_float ? 16 - (1 << (format.exponent_bits - 1)) : 24);
  }
};

template <int kBits, bool kBytes>
class BandTile {
  using Pair = Run<float, 2>;
  static constexpr int kField = field_bits(kBits);

 public:
  // The lanes of a warp share this. Even rows come before odd ones, and the padding avoids bank conflicts.
  struct alignas(16) Shared {
    Run<float, 4> groups[kBlockK / 16][kMmaRows / 2 + 1];  // for each 16 columns and row pair
    uint32_t results[2][kMmaRows / 2][kBlockK / 2 + (kBytes ? 8 : 4)];
  };

  // The blocks count from the band's first, in weight `index` of the stack.
  HUMMING_HOST_DEVICE BandTile(const BandPass& pass, uint32_t index, uint32_t row_block, uint32_t k_block,
                               uint32_t mma_tile, Shared& shared)
      : p_(pass), shared_(shared), mma_tile_(mma_tile) {
    const uint32_t row = row_block * kBlockRows + mma_tile * kMmaRows, column = k_block * kBlockK;
    row_ = pass.first_row + row;
    column_ = pass.first_column + column;
    rows_left_ = pass.rows - int(row);
    columns_left_ = pass.columns - int(column);
    result_ = pass.result + (uint64_t{index} * uint32_t(pass.rows) + row) * uint32_t(pass.columns) + column;
    tiles_ = pass.source.tiles + index * pass.weight_words;
    tables_ = pass.source.tables + uint64_t{index} * uint32_t(pass.table_words);
    const uint32_t tile = row_ / kBlockRows * pass.source.shape.k_blocks + column_ / kBlockK;
    packed_ = tiles_ + uint64_t{tile} * pass.tile_words;
  }

  // What a lane keeps from the first step to the second.
  struct Lane {
    uint32_t words[2 * kBits];
    Pair factors;
  };

  // Loads the lane's codes, and decodes its rows' zero points and scales in a quarter of the columns.
  HUMMING_HOST_DEVICE Lane load(uint32_t lane) const {
    Lane loaded;
    load_words<0>(loaded.words, lane);
    const uint32_t pair = lane / 4, column = lane % 4 * 32;
    const auto table = [&](RowTable which) { return Pair::load(tables_ + (which * p_.padded_n + row_ + 2 * pair)); };
    const Pair factors = table(kFactor), seconds = table(kSecond), bases = table(kBase);
    Run<float, 4> groups[2];
    groups[0] = groups[1] = group(pair, column, bases);
    if (p_.group_shift == 4) groups[1] = group(pair, column + 16, bases);
    shared_.groups[column / 16][pair] = groups[0];
    shared_.groups[column / 16 + 1][pair] = groups[1];
    HUMMING_UNROLL_ON_GPU
    for (int odd = 0; odd < 2; ++odd) {
      const float factor = factors.at[odd];  // It counts if it is NaN, as in PackedSource::second_scale.
      loaded.factors.at[odd] = p_.leaves_factor ? p_.gain : factor != factor ? factor : seconds.at[odd];
    }
    return loaded;
  }

  HUMMING_HOST_DEVICE void decode(uint32_t lane, const Lane& loaded) const {
    constexpr FloatType kFloat16 = FloatType::kFloat16, kBfloat16 = FloatType::kBfloat16;
    const auto widened = [](uint32_t pair) {
      return Pair{widen_half(kFloat16, pair), widen_half(kFloat16, pair >> 16)};
    };
    if constexpr (!kBytes && kBits == 4) {  // These codings scatter the bits, so that they reach their place sooner.
      if (p_.reader.layout.coding == Coding::kE2m1ForFp16) {
        return decode(lane, loaded,
                      [&](uint32_t word, int shift) { return widened(place_e2m1(kFloat16, word, shift / 4)); });
      }
      if (p_.reader.layout.coding == Coding::kE2m1ForBf16) {
        return decode(lane, loaded, [&](uint32_t word, int shift) {
          const uint32_t pair = place_e2m1(kBfloat16, word, shift / 4);
          return widened((pair | pair << 3) & e2m1_mask(kFloat16));
        });
      }
    }
    if constexpr (!kBytes && kBits >= 6) {
      if (p_.is_wide) {
        const Minifloat type = weight_minifloat(p_.source.format);
        return decode(lane, loaded, [&](uint32_t word, int shift) {
          return Pair{type.decode(word >> shift), type.decode(word >> (shift + 16))};
        });
      }
    }
    decode(lane, loaded, [&](uint32_t word, int shift) {
      const uint32_t top = word << (16 - kBits - shift), magnitudes = top >> p_.down & p_.magnitude_mask;
      const uint32_t nans = kBits == 8 ? (magnitudes + 0x00800080) & p_.nan_mask : 0;
      return widened((top & p_.sign_mask) | magnitudes | nans);
    });
  }

  // Half a warp stores a whole row.
  HUMMING_HOST_DEVICE void store(uint32_t lane) const {
    const int odd = lane / 16, column = lane % 16 * kBandRun;
    if (column >= columns_left_) return;
    uint16_t* to = result_ + int64_t{odd} * p_.columns + column;
    HUMMING_UNROLL_ON_GPU
    for (int pair = 0; pair < kMmaRows / 2; ++pair, to += 2 * p_.columns) {
      if (2 * pair + odd < rows_left_) Run<uint32_t, 4>::load(&shared_.results[odd][pair][column / 2]).store(to);
    }
  }

 private:
  template <int kFirst>
  HUMMING_HOST_DEVICE void load_words(uint32_t (&words)[2 * kBits], uint32_t lane) const {
    if constexpr (kFirst < 2 * kBits) {
      constexpr int kCount = kBytes && kBits == 8 ? 1 : 2 * kBits - kFirst < 4 ? 2 : 4;
      const auto run = Run<uint32_t, kCount>::load(packed_ + code_word_index(kBytes, kBits, mma_tile_, lane, kFirst));
      HUMMING_UNROLL
      for (int i = 0; i < kCount; ++i) words[kFirst + i] = run.at[i];
      load_words<kFirst + kCount>(words, lane);
    }
  }

  template <class Element>
  HUMMING_HOST_DEVICE Run<Element, 2> entries(uint32_t at) const {
    return Run<Element, 2>::load(reinterpret_cast<const char*>(packed_) + at);
  }

  // The two zero points and then the two scales of a row pair at a column of the tile, as PackedSource has them.
  HUMMING_HOST_DEVICE Run<float, 4> group(uint32_t pair, uint32_t column, Pair bases) const {
    const TileLayout& layout = p_.reader.layout;
    const Format& format = p_.source.format;
    const auto widened = [](FloatType type, uint16_t even, uint16_t odd) {
      return Pair{widen_half(type, even), widen_half(type, odd)};
    };
    const uint32_t pair_in_tile = mma_tile_ * kMmaRows / 2 + pair, index = column >> p_.group_shift;
    const uint32_t zeros_at = p_.zeros.at(pair_in_tile, index), scales_at = p_.scales.at(pair_in_tile, index);

    Run<uint16_t, 2> zero_bits{};
    if (layout.zero_bytes == 2) zero_bits = entries<uint16_t>(zeros_at);
    Run<uint8_t, 2> zero_bytes{};
    if (layout.zero_bytes == 1) zero_bytes = entries<uint8_t>(zeros_at);

    if (p_.leaves_factor) bases = {1, 1};
    Pair scales = bases;
    if (layout.scale_bytes == 2) {
      const auto bits = entries<uint16_t>(scales_at);
      scales = widened(p_.half_type, bits.at[0], bits.at[1]);
    } else if (!kBytes && layout.scale_bytes) {
      const auto bytes = entries<uint8_t>(scales_at);
      scales = widened(format.dtype, widen_byte_scale(format, uint32_t{bytes.at[0]}),
                       widen_byte_scale(format, uint32_t{bytes.at[1]}));
    } else if (kBytes && layout.scale_bytes == 4) {
      scales = entries<float>(scales_at);
    } else if (kBytes && kBits == 4 && layout.scale_bytes) {
      PackedSource source = p_.reader;
      source.tiles = tiles_;
      source.tables = tables_;
      scales = {source.scale(row_ + 2 * pair, column_ + column), source.scale(row_ + 2 * pair + 1, column_ + column)};
    }
    if (!kBytes && layout.scale_bytes) {
      // In this order every product is exact without float64, on which many GPUs are slow.
      HUMMING_UNROLL_ON_GPU
      for (int odd = 0; odd < 2; ++odd) {
        const float base = bases.at[odd];
        scales.at[odd] = scales.at[odd] * 0.5f * (p_.scale_unit * (base > 1 ? base : 1)) * (base > 1 ? 1 : base);
      }
    }

    Pair zeros{p_.default_zero + zero_bytes.at[0], p_.default_zero + zero_bytes.at[1]};
    if (layout.zero_bytes == 2) zeros = widened(format.dtype, zero_bits.at[0], zero_bits.at[1]);
    return {zeros.at[0], zeros.at[1], scales.at[0], scales.at[1]};
  }

  // codes_at(word, shift) gives the codes at that shift and 16 bits higher, over the pass's unit.
  template <class CodesAt>
  HUMMING_HOST_DEVICE void decode(uint32_t lane, const Lane& loaded, CodesAt codes_at) const {
    const uint32_t pair = lane / 4, t = lane % 4;
    uint32_t words[2][kField] = {};
    const auto decode_words = [&](Coding coding) {
      HUMMING_UNROLL_ON_GPU
      for (int i = 0; i < 2 * kBits; ++i) words[i / kBits][i % kBits] = decode_word(coding, kBits, loaded.words[i]);
    };
    const Coding coding = kBytes && has_codings(kBytes, kBits) ? p_.reader.layout.coding : Coding::kBytes;
    if (coding == Coding::kSigned) {
      decode_words(Coding::kSigned);
    } else if (kBits == 4 && coding == Coding::kSmallFloats) {
      decode_words(Coding::kSmallFloats);
    } else if (kBits == 4 && coding == Coding::kFolded) {
      decode_words(Coding::kFolded);
    } else {
      decode_words(Coding::kBytes);
    }
    expand_words<kBits>(words[0]);
    expand_words<kBits>(words[1]);

    HUMMING_UNROLL_ON_GPU
    for (int column = 0; column < kBlockK; column += 16) {
      const Run<float, 4> groups = shared_.groups[column / 16][pair];
      HUMMING_UNROLL_ON_GPU
      for (int odd = 0; odd < 2; ++odd) {
        // The lane has four of these 16 columns. Those that lie 16 bits apart are neighbours only in 16-bit operands.
        constexpr int kApart = kBytes ? 2 : 1;
        float values[4];
        HUMMING_UNROLL_ON_GPU
        for (int i = 0; i <= 2 / kApart; i += 2 / kApart) {
          const CodePlace place = code_place(kBytes, kField, column % kHalfK + lane_column(kBytes, 0, i), odd);
          const Pair codes = codes_at(words[column / kHalfK][place.word], place.shift);
          values[i] = codes.at[0];
          values[i + kApart] = codes.at[1];
        }
        HUMMING_UNROLL_ON_GPU
        for (float& value : values) {
          value = (value * p_.unit - groups.at[odd]) * groups.at[2 + odd] * loaded.factors.at[odd];
        }
        uint32_t* to = &shared_.results[odd][pair][column / 2 + t * lane_column(kBytes, 1, 0) / 2];
        const Run<uint32_t, 2> halves{encode_pair(p_.result_type, values[0], values[1]),
                                      encode_pair(p_.result_type, values[2], values[3])};
        if constexpr (kBytes) {
          halves.store(to);
        } else {
          to[0] = halves.at[0];
          to[4] = halves.at[1];
        }
      }
    }
  }

  const BandPass& p_;
  Shared& shared_;
  const uint32_t *tiles_, *packed_;  // of the weight, and the packed tile among them
  const float* tables_;
  uint16_t* result_;
  uint32_t mma_tile_, row_, column_;
  int rows_left_, columns_left_;  // in the band, from the tile's first on
};

// Item: a row of one packed tile, as a measure of work. The first of each MMA tile does it all.
template <int kBits, bool kBytes>
struct DecodeBandTiles : BandPass {
  void operator()(int64_t item) const {
    if (item % kMmaRows) return;
    using Tile = BandTile<kBits, kBytes>;
    typename Tile::Shared shared;
    typename Tile::Lane lanes[32];
    const int64_t tile = item / kBlockRows, row_block = tile / k_blocks();
    const Tile warp(*this, row_block / row_blocks(), row_block % row_blocks(), tile % k_blocks(),
                    item % kBlockRows / kMmaRows, shared);
    for (uint32_t lane = 0; lane < 32; ++lane) lanes[lane] = warp.load(lane);
    for (uint32_t lane = 0; lane < 32; ++lane) warp.decode(lane, lanes[lane]);
    for (uint32_t lane = 0; lane < 32; ++lane) warp.store(lane);
  }
};

template <class ForEach>
void run_passes(const DecodeBand& job, ForEach for_each) {
  with_code_layout(job.source.format, [&](auto bits, auto bytes) {
    for_each(int64_t{job.count} * job.row_blocks() * job.k_blocks() * kBlockRows,
             DecodeBandTiles<decltype(bits)::value, decltype(bytes)::value>{BandPass(job)});
  });
}

}  // namespace humming
