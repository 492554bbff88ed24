// The dequantizer for 16-bit activations: from a packed tile in shared memory to the A operands of one 16-row tile.
#pragma once

#include "common/lanes.cuh"
#include "quant/codec.h"

namespace humming {

// Raises two fields to the top of their bytes, extends their signs to 16 bits, and shifts the rest under the exponent.
template <int kBits>
HUMMING_DEVICE uint32_t place_minifloats(const CodecParams& params, uint32_t word, int shift) {
  const uint32_t extended = ptx::permute(word << (8 - kBits - shift % 8), 0, shift < 8 ? 0xa280 : 0xb391);
  return extended * params.float_multiplier & params.float_mask;
}

template <FloatType kType, CodecKind kKind, int kBits, int kGroup>
class A16Dequantizer {
 public:
  using AccumulatorType = float;
  static constexpr Operands kOperands = Operands(kType);
  static constexpr bool kExists = ptx::kHasType<kType>, kIsA8 = false, kPromotes = false, kScalesOperands = false;
  static constexpr int kFragments = 8, kCodeBytes = TileLayout{kBits}.scales_at();

  static HUMMING_DEVICE FloatType dtype(const CodecParams&) { return kType; }

  HUMMING_DEVICE A16Dequantizer(const CodecParams& params, int mma_tile)
      : params_(params), mma_tile_(mma_tile), group_shift_(params.group_shift) {}

  // Calls body() in one of up to kLoops copies, each of which knows at compile time how often a scale changes.
  template <int kLoops, class Body>
  HUMMING_DEVICE void with_constant_group(Body body) {
    constexpr int kCount = kGroup > 16 || kByteScales ? 1 : kLoops;
    with_index<kCount>(params_.group_shift - 4, [&](auto index) {
      group_ = kGroup << index.value;
      if (index.value < kCount - 1) group_shift_ = 4 + index.value;
      body();
    });
  }

  // Begins a k-block. The packed tile must stay in place until its last fragment is decoded.
  HUMMING_DEVICE void load(uint32_t packed) {
    packed_ = packed;
    load_words<0, kEarlyWords>();
    if constexpr (kByteScales) {
      ptx::load_shared<kGroups / 2>(byte_scales_, packed + TileLayout{kBits, kGroup, 1}.scale_at(2 * row_pair(), 0));
    } else {
      first_scales_ = load_scales(0);
    }
  }

  // Decodes 16 columns. Call it for fragments 0 to 7 in order, from an unrolled loop.
  HUMMING_DEVICE void decode(int fragment, uint32_t (&a)[4]) {
    const int column = 16 * fragment;
    auto& words = words_[column / kHalfK];
    if (column % kHalfK == 0) expand_words<kBits>(words);
    if (fragment == 3) load_words<kEarlyWords, 2 * kBits>();
    if (column % group_ == 0) fetch_group(column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool odd = i % 2;
      const FieldPlace place = field_place(kField, column % kHalfK / 8 + i / 2, odd);
      if constexpr (kInteger) {
        a[i] = decode_integers(words[place.word], place.shift, odd);
      } else if constexpr (kByteScales) {
        a[i] = Pair::mul(place_e2m1(kType, words[place.word], place.shift / 4), ptx::broadcast(scale_, odd));
      } else {
        a[i] = Pair::mul(place_minifloats<kBits>(params_, words[place.word], place.shift), ptx::broadcast(scale_, odd));
      }
    }
  }

 private:
  using Pair = ptx::Pair<kType>;
  static constexpr int kField = field_bits(kBits), kGroups = kBlockK / kGroup;
  static constexpr bool kInteger = kKind == CodecKind::kSymmetric || kKind == CodecKind::kAffine;
  static constexpr bool kByteScales = kKind == CodecKind::kNvfp4 || kKind == CodecKind::kMxfp4;
  // Wide codes leave the second half's words in shared memory until most of the first half's registers are free.
  static constexpr int kEarlyWords = kBits > 4 ? 8 : 2 * kBits;

  template <int kFirst, int kEnd>
  HUMMING_DEVICE void load_words() {
    if constexpr (kFirst < kEnd) {
      constexpr int kCount = kEnd - kFirst < 4 ? 2 : 4;
      uint32_t vector[kCount];
      ptx::load_shared<kCount>(vector,
                               packed_ + 4 * code_word_index(false, kBits, mma_tile_, ptx::lane_index(), kFirst));
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[(kFirst + i) / kBits][(kFirst + i) % kBits] = vector[i];
      load_words<kFirst + kCount, kEnd>();
    }
  }

  HUMMING_DEVICE int row_pair() const { return mma_tile_ * 8 + ptx::lane_index() / 4; }

  HUMMING_DEVICE uint32_t load_word(int offset) const {
    uint32_t word;
    ptx::load_shared<1>(&word, packed_ + offset);
    return word;
  }

  HUMMING_DEVICE uint32_t load_scales(int group) const {
    return load_word(params_.scales_at + group * params_.scale_stride + 4 * row_pair());
  }

  // Sets scale_ and offset_, each with the even row in its low half.
  HUMMING_DEVICE void fetch_group(int column) {
    const int group = column >> group_shift_;
    if constexpr (kByteScales) {
      constexpr ByteScale kByte = byte_scale(kType, kKind == CodecKind::kNvfp4 ? FloatType::kE4m3 : FloatType::kE8m0);
      constexpr uint32_t kOffset = 0x10001 * kByte.offset;
      const int index = column / kGroup;
      scale_ = (ptx::permute(byte_scales_[index / 2], 0, index % 2 ? 0x4342 : 0x4140) << kByte.shift) + kOffset;
      // Byte 0 must give zero. Against any other scale the offset is under half an ulp, so subtracting it is harmless.
      if constexpr (kOffset != 0) scale_ = Pair::fma(scale_, power_of_two_pair(kType, 0), kOffset | kPairSigns);
    } else {
      scale_ =
          ptx::permute(column == 0 ? first_scales_ : load_scales(group), params_.default_scale, params_.scale_selector);
    }
    if constexpr (kKind == CodecKind::kSymmetric) {
      constexpr uint32_t kZero = 1 << (kBits - 1), kOddZero = kField < 8 ? 16 * kZero : kZero;
      offset_ = Pair::mul(scale_, kPairSigns | kOddZero << 16 | kZero);
    } else if constexpr (kKind == CodecKind::kAffine) {
      const int pair_at = row_pair() * params_.zero_stride / kRowPairs & ~3;
      const uint32_t loaded = load_word(params_.zeros_at + group * params_.zero_stride + pair_at);
      const uint32_t selector = row_pair() % 2 ? params_.zero_selectors[1] : params_.zero_selectors[0];
      offset_ = Pair::mul(ptx::permute(loaded, params_.default_zero, selector), params_.zero_factor);
    }
  }

  // A field is moved only by whole bytes. Higher in its byte it reads as a multiple, which the multiplier cancels.
  HUMMING_DEVICE uint32_t decode_integers(uint32_t word, int shift, bool odd) const {
    const int height = shift % 8;
    const uint32_t codes = kBits == 8 && shift ? ptx::permute(word, 0, 0x4341)
                                               : word >> (shift - height) & 0x10001 * ((1 << kBits) - 1) << height;
    if constexpr (kKind == CodecKind::kSymmetric) {
      const uint32_t scale = height % 4 ? Pair::mul(scale_, power_of_two_pair(kType, -(height % 4))) : scale_;
      return Pair::fma(codes, ptx::broadcast(scale, odd), ptx::broadcast(offset_, odd));
    } else {
      const uint32_t lift = power_of_two_pair(kType, log2_lift(kType) - height);
      return Pair::mul(Pair::fma(codes, lift, ptx::broadcast(offset_, odd)), ptx::broadcast(scale_, odd));
    }
  }

  const CodecParams& params_;
  const int mma_tile_;
  int group_ = kGroup, group_shift_;  // columns between two fetches, and log2 of those that share a stored scale
  uint32_t packed_;
  uint32_t words_[2][kField];
  uint32_t byte_scales_[kByteScales ? kGroups / 2 : 1];
  uint32_t first_scales_, scale_, offset_;
};

}  // namespace humming
