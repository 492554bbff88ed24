// The dequantizer for 8-bit activations: from a packed tile in shared memory to the A operands of one 16-row tile, and
// the scales of their partial accumulators.
//
// A k-block takes one *pass* over the packed tile for each promotion interval. A zero point that a byte
// cannot hold exactly adds a pass to each interval, which multiplies the activations by a constant.
//
// Under fast accumulation there is no promotion. Group scales then multiply the operands, which are rounded to e4m3.
#pragma once

#include <cfloat>

#include "common/lanes.cuh"
#include "common/mma.cuh"
#include "quant/codec.h"

namespace humming {

template <CodecKind kKind, int kBits, int kGroup, bool kFast = false>
class A8Dequantizer {
  static constexpr bool kInteger = kKind == CodecKind::kInt8 || kKind == CodecKind::kInt4AsInt8;
  static constexpr bool kAny = kKind == CodecKind::kAnyA8, kHasFp8 = ptx::kArch >= 89;

 public:
  static constexpr Operands kOperands = kInteger ? Operands::kInt8 : Operands::kE4m3;  // but for kAnyA8
  static constexpr bool kExists = kInteger || kAny || kHasFp8, kIsA8 = true;
  static constexpr bool kPromotes = kKind != CodecKind::kInt8 && !kFast;
  static constexpr bool kScalesOperands = CodecSpec{.kind = kKind, .fast = kFast}.scales_operands();
  static constexpr float kOperandGain = 16;  // what a row's largest scale becomes. It takes the largest code to 256.
  static constexpr bool kOnePass = kGroup == kBlockK;
  static constexpr int kFragments = 4, kCodeBytes = TileLayout{kBits}.scales_at();
  using AccumulatorType = std::conditional_t<kKind == CodecKind::kInt8, uint32_t, float>;

  static HUMMING_DEVICE FloatType dtype(const CodecParams& params) { return params.dtype; }

  // From the word of a packed tile that holds a row's scale. Without group scales it is 1.
  static HUMMING_DEVICE float widen_scale(const CodecParams& params, uint32_t word, int odd) {
    const uint32_t bits = ptx::permute(word, __float_as_uint(1), params.scale_selectors[odd]);
    return params.half_scales ? widen(FloatType::kFloat16, bits >> 16) : __uint_as_float(bits);
  }

  HUMMING_DEVICE A8Dequantizer(const CodecParams& params, int mma_tile) : params_(params), mma_tile_(mma_tile) {
    if (kFast) set_constants(kIntegersAsFp8, kGroup);
  }

  HUMMING_DEVICE int passes() const { return kOnePass ? 1 : params_.passes; }
  HUMMING_DEVICE bool gives_integers() const { return kAny ? conversion_ == kIntegers : kInteger; }

  template <int kLoops, class Body>
  static HUMMING_DEVICE void with_constant_group(Body body) {
    body();
  }

  // Most formats allow a main loop that knows its operands and its promotion interval at compile time.
  HUMMING_DEVICE bool has_constant_loop() const {
    return log2_interval_ >= 5 && !has_remainder_ && params_.operands <= Operands::kE4m3;
  }

  // Calls body(dequantizer, operands, interval) with those two as integral constants. If the activations have group
  // scales, there are fewer loops: an interval of 64 columns then runs as two.
  template <bool kHasInputGroups, class Body>
  HUMMING_DEVICE void with_constants(Body body) const {
    with_index<kAny ? 3 : 1>(conversion_, [&](auto index) HUMMING_INLINE {
      constexpr auto kConversion = kAny ? Conversion(index.value) : kFloats;
      constexpr bool kHasFormats = kConversion == kIntegers || (kConversion == kFloats ? kBits >= 3 : kBits <= 4);
      if constexpr (kHasFormats && (kAny || kHasInputGroups)) {
        constexpr auto kType = kConversion == kIntegers ? Operands::kInt8 : Operands::kE4m3;
        with_index<kHasInputGroups ? 2 : 3>(
            (log2_interval_ - 5) >> kHasInputGroups, [&](auto doublings) HUMMING_INLINE {
              constexpr int kInterval = 32 << (doublings.value << kHasInputGroups);
              A8Dequantizer constant(params_, mma_tile_);
              constant.set_constants(kConversion, kInterval);
              body(constant, std::integral_constant<Operands, kType>{}, std::integral_constant<int, kInterval>{});
            });
      }
    });
  }

  // Under kScalesOperands, call this for each tile with the largest scale of the even and of the odd row.
  HUMMING_DEVICE void set_largest_scales(float2 largest) {
    inverses_ = {__frcp_rn(fmaxf(largest.x / kOperandGain, FLT_MIN)),
                 __frcp_rn(fmaxf(largest.y / kOperandGain, FLT_MIN))};
  }

  // Calls body(std::integral_constant<Operands, ...>).
  template <class Body>
  HUMMING_DEVICE void with_operands(Body body) const {
    if constexpr (kAny) {
      constexpr int kFirst = int(Operands::kInt8), kChoices = !kHasFp8 ? 1 : kBits == 8 ? 5 : 3;
      with_index<kFirst + kChoices, kFirst>(
          int(params_.operands), [&](auto index) { body(std::integral_constant<Operands, Operands(index.value)>{}); });
    } else {
      body(std::integral_constant<Operands, kOperands>{});
    }
  }

  // Begins a pass. The packed tile must stay in place until its last fragment is decoded.
  HUMMING_DEVICE void load(uint32_t packed, int pass = 0) {
    packed_ = packed;
    if constexpr (kLoadsEarly) load_words<0>();
    if constexpr (kKind == CodecKind::kFoldedMxfp4) {
      ptx::load_shared<2>(exponents_, packed + TileLayout{kBits, 32, 1}.scale_at(2 * row_pair(), 0));
    }
    begin_pass(pass);
  }

  // Begins another pass over the codes that are loaded.
  HUMMING_DEVICE void begin_pass(int pass) {
    column_ = kOnePass ? 0 : pass >> has_remainder_ << log2_interval_;
    if constexpr (kKind == CodecKind::kFoldedMxfp4) {
      scales_ = {1, 1};
    } else if constexpr (kPromotes || kScalesOperands) {
      scales_ = {fetch_scale(0), fetch_scale(1)};
    }
    if constexpr (kAny) fetch_zeros(has_remainder_ && pass % 2);
    if constexpr (kScalesOperands) build_tables();
  }

  // The pass's first column, the fragments that it needs, and the even and the odd row's scale.
  HUMMING_DEVICE int column() const { return column_; }
  HUMMING_DEVICE bool covers(int fragment) const {
    return kOnePass || (kFragmentBytes * fragment ^ column_) >> max(log2_interval_, 5) == 0;
  }
  HUMMING_DEVICE float2 scales() const { return scales_; }

  // Calls body(first, count) with the same fragments as integral constants. They are a node of a binary tree.
  template <class Body>
  HUMMING_DEVICE void with_interval(Body body) const {
    with_index<kOnePass ? 2 : 2 * kFragments, 1>((kBlockK + column_) >> max(log2_interval_, 5), [&](auto node) {
      constexpr int kCount = node.value < 2 ? 4 : node.value < 4 ? 2 : 1;
      body(std::integral_constant<int, node.value * kCount - kFragments>{}, std::integral_constant<int, kCount>{});
    });
  }

  // Decodes 32 columns. Call it from an unrolled loop.
  HUMMING_DEVICE void decode(int fragment, uint32_t (&a)[4]) {
    if constexpr (kScalesOperands) return look_up(fragment, a);
    if constexpr (kBits == 8 && !kLoadsEarly) {
      load_bytes(a, fragment);
    } else {
      auto& words = words_[fragment / 2];
      expand_words<kBits>(words);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const FieldPlace place = a8_field_place(field_bits(kBits), fragment % 2 * 2 + i / 2, i % 2);
        a[i] = spread(words[place.word], place.shift, fragment);
      }
    }
    if constexpr (kAny) convert(a);
    if constexpr (!kOnePass) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool in_interval = log2_interval_ > 4 || column_ / 16 % 2 == i / 2;
        a[i] = !in_interval ? 0 : kAny && remainder_pass_ ? kEveryByte * kConstant : a[i];
      }
    }
  }

 private:
  // What kAnyA8 makes of the codes.
  enum Conversion { kIntegers, kIntegersAsFp8, kFloats };

  static constexpr uint32_t kEveryByte = 0x01010101, kSigns = 0x80808080;
  static constexpr int kConstant = 8;  // e4m3's smallest normal number, in units of its subnormals
  static constexpr bool kLoadsEarly = kBits < 8 || (kKind == CodecKind::kE4m3 && kPromotes);

  HUMMING_DEVICE void set_constants(Conversion conversion, int interval) {
    conversion_ = conversion;
    log2_interval_ = interval == 32 ? 5 : interval == 64 ? 6 : 7;
    has_remainder_ = false;
  }

  HUMMING_DEVICE int row_pair() const { return mma_tile_ * 8 + ptx::lane_index() / 4; }
  HUMMING_DEVICE int group() const { return column_ >> params_.group_shift; }
  HUMMING_DEVICE uint32_t word_address(int word) const {
    return packed_ + 4 * code_word_index(true, kBits, mma_tile_, ptx::lane_index(), word);
  }

  HUMMING_DEVICE void load_bytes(uint32_t (&a)[4], int fragment) const {
    const int lane = ptx::lane_index(), first = code_word_index(true, 8, mma_tile_, lane % 8 * 4, lane / 8);
    ptx::ldmatrix(a, packed_ + 4 * first + 4 * code_word_index(true, 8, 0, 0, 4 * fragment));
  }

  template <int kFirst>
  HUMMING_DEVICE void load_words() {
    if constexpr (kFirst < 2 * kBits) {
      constexpr int kCount = 2 * kBits - kFirst < 4 ? 2 : 4;
      uint32_t vector[kCount];
      if constexpr (kBits == 8) {
        load_bytes(vector, kFirst / 4);
      } else {
        ptx::load_shared<kCount>(vector, word_address(kFirst));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) words_[(kFirst + i) / kBits][(kFirst + i) % kBits] = vector[i];
      load_words<kFirst + kCount>();
    }
  }

  // The word of a [group][row] table that has one of this lane's rows. A missing table gives the packed tile's first
  // word.
  HUMMING_DEVICE uint32_t table_word(int table_at, int stride, int odd) const {
    return shared_word(packed_ + table_at + group() * stride +
                       ((2 * row_pair() + odd) * (uint32_t(stride) / kBlockRows) & ~3));
  }

  HUMMING_DEVICE float fetch_scale(int odd) const {
    return widen_scale(params_, table_word(params_.scales_at, params_.scale_stride, odd), odd);
  }

  // Splits each zero point into an integer, which is taken from the codes, and a remainder.
  HUMMING_DEVICE void fetch_zeros(bool remainder_pass) {
    constexpr int kMiddle = 1 << (kBits - 1);
    remainder_pass_ = remainder_pass;
    const uint32_t word = table_word(params_.zeros_at, params_.zero_stride, 0);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int byte = params_.zero_stride ? row_pair() % 2 * 2 + odd : 4;
      zeros_[odd] = kBits == 8 ? kSigns : ptx::permute(word, kMiddle, 0x1111 * byte);
      if (!has_remainder_) continue;
      const float zero = params_.zero_stride == kBlockRows ? word >> (row_pair() % 2 * 16 + 8 * odd) & 0xff
                                                           : widen(params_.dtype, word >> 16 * odd);
      const float whole = kBits == 8 ? kMiddle : fminf(fmaxf(rintf(zero), 0), 2 * kMiddle - 1);
      zeros_[odd] = kEveryByte * int(whole);
      if (remainder_pass) (odd ? scales_.y : scales_.x) *= (whole - zero) / kConstant;
    }
  }

  // One register of operands, or for kAnyA8 of codes. At 4 bits `shift` is 4 in the odd row.
  HUMMING_DEVICE uint32_t spread(uint32_t word, int shift, int fragment) const {
    if constexpr (kKind == CodecKind::kInt4AsInt8) {
      return word << (4 - shift) & 0xf0f0f0f0;
    } else if constexpr (kKind == CodecKind::kInt4AsE4m3) {
      return (word >> shift & 0x0f0f0f0f) + (word >> shift & kEveryByte) * 0x81;
    } else if constexpr (kKind == CodecKind::kFoldedMxfp4) {
      // e2m1's magnitudes over 32, raised by the group's exponent.
      const uint32_t exponent = ptx::permute(exponents_[fragment / 2], 0, 0x4440 + fragment % 2 * 2 + shift / 4);
      const uint32_t low = 0x14100800 + exponent * 0x08080800, high = 0x24201c18 + exponent * 0x08080808;
      return ptx::permute(low, high, (word & 0x77777777) >> 4 * shift) | (word << (4 - shift) & kSigns);
    } else {
      return word >> shift & kEveryByte * ((1 << kBits) - 1);
    }
  }

  // Gives each row a table of the 16 scaled weights that its codes stand for. The four lanes that share the row round
  // four of them each.
  HUMMING_DEVICE void build_tables() {
    const int t = ptx::lane_index() % 4;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float factor = odd ? scales_.y * inverses_.y : scales_.x * inverses_.x;
      const float first = kAny ? 4 * t - int(zeros_[odd] & 0xff) : 4 * t;
      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[i] = factor * (kAny ? first + i : i % 2 ? -(first + i + 1) : first + i);
      uint32_t word = ptx::round_to_fp8<InputType::kE4m3>(weights);
      if (!kAny) word ^= ptx::permute(word, 0, 0xba98) & ~kSigns;  // See look_up_four.
#pragma unroll
      for (int i = 0; i < 4; ++i) tables_[odd][i] = __shfl_sync(~0u, word, i, 4);
    }
  }

  // A byte permutation looks up four nibbles among eight entries, so each half of the table takes one.
  static HUMMING_DEVICE uint32_t look_up_four(const uint32_t (&table)[4], uint32_t codes, int shift) {
    if constexpr (kAny) {  // A third permutation chooses between them.
      const uint32_t entries = codes & 0x77777777, halves = ptx::select_bits(0x44444444, codes >> 1, 0x32103210);
      const uint32_t low = ptx::permute(table[0], table[1], entries >> shift);
      const uint32_t high = ptx::permute(table[2], table[3], entries >> shift);
      return ptx::permute(low, high, halves >> shift);
    } else {
      // A nibble of 8 or more makes the permutation fill the byte with its entry's sign, which is the same in both
      // halves. Negative entries have their other bits inverted, so an exclusive or with that fill restores them.
      const uint32_t low = ptx::permute(table[0], table[1], codes >> shift);
      const uint32_t high = ptx::permute(table[2], table[3], (codes ^ 0x88888888) >> shift);
      return low ^ (high & ~kSigns);
    }
  }

  HUMMING_DEVICE void look_up(int fragment, uint32_t (&a)[4]) {
    if (!kOnePass && fragment > 0) begin_pass(fragment);
    const uint32_t left = words_[fragment / 2][fragment % 2 * 2], right = words_[fragment / 2][fragment % 2 * 2 + 1];
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t codes =
          odd ? ptx::select_bits(0x0f0f0f0f, left >> 4, right) : ptx::select_bits(0x0f0f0f0f, left, right << 4);
      // The bytes of the left and the right word alternate.
      const uint32_t found[] = {look_up_four(tables_[odd], codes, 0), look_up_four(tables_[odd], codes, 16)};
      a[odd] = ptx::permute(found[0], found[1], 0x6420);
      a[2 + odd] = ptx::permute(found[0], found[1], 0x7531);
    }
  }

  HUMMING_DEVICE void convert(uint32_t (&a)[4]) const {
    constexpr uint32_t kCodeSigns = kEveryByte << (kBits - 1);
    if (gives_integers()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = (a[i] + kSigns - zeros_[i % 2]) ^ kSigns;
    } else if (kBits < 3 || (kBits <= 4 && conversion_ == kIntegersAsFp8)) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i] = __vabsdiffu4(a[i], zeros_[i % 2]) | ((zeros_[i % 2] + ~kSigns - a[i]) & kSigns);
    } else if (kBits < 8) {
#pragma unroll
      for (uint32_t& codes : a) {
        codes = (codes & ~kCodeSigns) * params_.float_multiplier | (codes & kCodeSigns) << (8 - kBits);
      }
    }
  }

  const CodecParams& params_;
  const int mma_tile_;
  Conversion conversion_ = !kHasFp8 || params_.operands == Operands::kInt8 ? kIntegers
                           : kBits == 8 || params_.float_multiplier        ? kFloats
                                                                           : kIntegersAsFp8;
  int log2_interval_ = params_.log2_interval;
  bool has_remainder_ = params_.has_remainder;
  uint32_t packed_;
  int column_;
  uint32_t words_[2][field_bits(kBits)];
  uint32_t exponents_[2], zeros_[2], tables_[2][4];
  bool remainder_pass_;
  float2 scales_, inverses_;
};

}  // namespace humming
