// The dequantizer for Marlin's layout: from its planes in shared memory to the A operands of one warp.
#pragma once

#include "common/lanes.cuh"
#include "quant/dequantizer_a16.cuh"
#include "quant/marlin_codec.h"

namespace humming {

// Which row pair a lane takes. The words of one tile lie in a quarter of the banks, so a warp that draws on all four
// tiles loads fastest. One that keeps to a single tile stores its results in the longest runs.
template <int kSpread>
struct MarlinPair {
  int g, tile;

  HUMMING_DEVICE explicit MarlinPair(int warp)
      : g(warp % kSpread * (8 / kSpread) + ptx::lane_index() / (4 * kSpread)),
        tile(warp / kSpread * kSpread + ptx::lane_index() / 4 % kSpread) {}

  HUMMING_DEVICE int number() const { return 4 * g + tile; }
};

// Where a consumer finds what is not a code.
struct MarlinPlaces {
  int scales_at, zeros_at;  // from its codes

  // Under uneven groups, in global memory.
  const uint32_t* scales;  // of its 64 rows
  const int32_t* group_index;
  int line_words, groups;
  int column, column_step, k;
};

template <FloatType kType, CodecKind kKind, int kBits, int kGroup, int kSpread, bool kUneven>
class MarlinDequantizer {
 public:
  using AccumulatorType = float;
  static constexpr Operands kOperands = Operands(kType);
  static constexpr bool kExists = ptx::kHasType<kType>, kIsA8 = false, kPromotes = false, kScalesOperands = false;
  static constexpr int kFragments = 8, kCodeBytes = TileLayout{kBits}.scales_at();

  static HUMMING_DEVICE FloatType dtype(const CodecParams&) { return kType; }

  HUMMING_DEVICE MarlinDequantizer(const CodecParams& params, int warp, const MarlinPlaces& places)
      : params_(params), places_(places) {
    const MarlinPair<kSpread> pair(warp);
    const int zero_width = kFloatZeros && params.zero_masks[1] ? 16 : kBits;
    codes_at_ = (16 * pair.g + ptx::lane_index() % 4 * 4 + pair.tile) * kBits;
    places_.scales_at += kByteScales ? pair.number() / 2 * 4 : pair.number() * 4;
    places_.zeros_at += pair.number() * zero_width / 16 * 4;
    shift_ = pair.number() * (kByteScales ? 8 : zero_width) % 16;
    if (kUneven) {
      places_.scales += pair.number();
      places_.column += ptx::lane_index() % 4 * 2;
    }
  }

  template <int kLoops, class Body>
  static HUMMING_DEVICE void with_constant_group(Body body) {
    body();
  }

  // Begins a k-block. The stage must stay in place until its last fragment is decoded.
  HUMMING_DEVICE void load(uint32_t packed) {
    packed_ = packed;
    load_words(0, kEarlyFragments);
  }

  // Decodes 16 columns. Call it for fragments 0 to 7 in order, from an unrolled loop.
  HUMMING_DEVICE void decode(int fragment, uint32_t (&a)[4]) {
    const int column = kLineColumns * fragment;
    if (fragment == 3) load_words(kEarlyFragments, kFragments);
    if (column % kGroup == 0) fetch_group(column >> params_.group_shift);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool later = i % 2;
      const FieldPlace place = marlin_code_place(kBits, 8 * later, i / 2 * 8);
      const uint32_t word = words_[fragment][place.word];
      if constexpr (kUneven) {
        if (!later) fetch_columns(column + i / 2 * 8);
        const uint32_t scales = ptx::permute(scales_[0], scales_[1], later ? 0x7632 : 0x5410);
        a[i] = Pair::mul(less_zero(word, place.shift, later), scales);
      } else if constexpr (kInteger) {
        a[i] = decode_integers(word, place.shift, later);
      } else {
        a[i] = Pair::mul(place_minifloats<kBits>(params_, word, place.shift), ptx::broadcast(scales_[0], later));
      }
    }
    if (kUneven && fragment == kFragments - 1) places_.column += places_.column_step;
  }

 private:
  using Pair = ptx::Pair<kType>;
  static constexpr bool kInteger = kKind == CodecKind::kSymmetric || kKind == CodecKind::kAffine;
  static constexpr bool kByteScales = kKind == CodecKind::kNvfp4 || kKind == CodecKind::kMxfp4;
  static constexpr bool kOneFma = marlin_takes_one_fma(kType, kKind, kUneven);
  static constexpr bool kFloatZeros = kKind == CodecKind::kAffine && kGroup < kBlockK;
  static constexpr int kWords = kBits / 4, kEarlyFragments = kFragments / kWords;

  static HUMMING_DEVICE uint32_t power(int exponent) { return power_of_two_pair(kType, exponent); }

  HUMMING_DEVICE void load_words(int first, int end) {
#pragma unroll
    for (int i = first; i < end; ++i) {
      ptx::load_shared<kWords>(words_[i], packed_ + codes_at_ + i * (kCodeBytes / kFragments));
    }
  }

  // Scales and offsets have the pair's first row in their low half. Index 1 is for the high nibbles of a byte.
  HUMMING_DEVICE void fetch_group(int group) {
    if constexpr (!kUneven) fetch_scales(group);
    if constexpr (kOneFma) {
      scales_[1] = Pair::mul(scales_[0], power(kMarlinRaise - 4));
      scales_[0] = Pair::mul(scales_[0], power(kMarlinRaise));
      offsets_[0] = Pair::mul(scales_[0], kPairSigns | 0x10001u << (kBits - 1));
    } else if constexpr (kInteger) {
      uint32_t zeros = marlin_magic(kType) | 0x10001u << (kBits - 1);
      if constexpr (kKind == CodecKind::kAffine) {
        const uint32_t word = shared_word(packed_ + places_.zeros_at + group * params_.zero_stride) >> shift_;
        zeros = (word & params_.zero_masks[0]) | params_.default_zero;
        if (kFloatZeros) addend_ = Pair::mul(Pair::mul(word & params_.zero_masks[1], params_.zero_factor), scales_[0]);
      }
      if constexpr (kType == FloatType::kFloat16) {  // a high nibble comes down as 64 + q
        constexpr uint32_t kFrom1024To64 = 0x63806380;
        offsets_[0] = zeros ^ kPairSigns;
        offsets_[1] = Pair::fma(offsets_[0], power(0), kFrom1024To64);
      } else {
        offsets_[0] = offsets_[1] = Pair::mul(zeros, kPairSigns | power(marlin_log2_lift(kType)));
      }
    }
  }

  HUMMING_DEVICE void fetch_scales(int group) {
    if constexpr (!kByteScales) {
      const uint32_t word = shared_word(packed_ + places_.scales_at + group * params_.scale_stride);
      scales_[0] = ptx::permute(word, params_.default_scale, params_.scale_selector);
    } else {
      const uint32_t bytes = shared_word(packed_ + places_.scales_at + group * kBlockRows) >> shift_ & 0x00ff00ff;
      if constexpr (kKind == CodecKind::kMxfp4) {
        scales_[0] = Pair::mul(bytes << 7, power(kMarlinRaise));
      } else if constexpr (kType == FloatType::kFloat16) {
        scales_[0] = bytes << 7;
      } else {  // both the scale and the code read 2^112 smaller than in float16
        scales_[0] = Pair::mul(Pair::mul(bytes << 4, power(112)), power(112));
      }
    }
  }

  // The scales of this lane's two columns among the eight from `column` on.
  HUMMING_DEVICE void fetch_columns(int column) {
    const int32_t* groups = places_.group_index + min(places_.column + column, places_.k - 2);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t group = groups[i];
      scales_[i] = group < uint32_t(places_.groups) ? places_.scales[uint64_t{group} * places_.line_words] : ~0u;
    }
  }

  HUMMING_DEVICE uint32_t codes(uint32_t word, int shift, uint32_t magic) const {
    if (kBits == 8) return ptx::permute(word, magic, shift ? 0x5351 : 0x5250);
    return (word >> shift / 8 * 8 & 0x000f000f << shift % 8) | magic;
  }

  // Exact. The magic number comes from a register, so that one instruction can both mask and insert.
  HUMMING_DEVICE uint32_t less_zero(uint32_t word, int shift, bool later) const {
    const uint32_t placed = codes(word, shift, marlin_magic(kType) ? params_.magic : 0);
    return Pair::fma(placed, power(marlin_log2_lift(kType) - shift % 8),
                     ptx::broadcast(offsets_[shift % 8 / 4], later));
  }

  HUMMING_DEVICE uint32_t decode_integers(uint32_t word, int shift, bool later) const {
    const auto mine = [later](uint32_t pair) { return ptx::broadcast(pair, later); };
    if constexpr (kOneFma) return Pair::fma(codes(word, shift, 0), mine(scales_[shift % 8 / 4]), mine(offsets_[0]));
    if constexpr (kFloatZeros) return Pair::fma(less_zero(word, shift, later), mine(scales_[0]), mine(addend_));
    return Pair::mul(less_zero(word, shift, later), mine(scales_[0]));
  }

  const CodecParams& params_;
  MarlinPlaces places_;
  int codes_at_, shift_;
  uint32_t packed_;
  uint32_t words_[kFragments][kWords];
  uint32_t scales_[2], offsets_[2], addend_;
};

}  // namespace humming
