// Under 8-bit activations: from the tensor cores' sums over one span of columns to the running fp32 totals. This
// applies the span's scales exactly, and keeps FP8 sums short, which the tensor cores add with only 14 bits.
#pragma once

#include <algorithm>

#include "common/lanes.cuh"
#include "gemm/params.h"

namespace humming {

// What scales a span has besides the weights'. Where a pair of rows has equal ones, a quarter of the work is saved.
enum class SpanScales { kRows, kRowsAndTokens, kPairsAndTokens, kFindOut };

HUMMING_DEVICE SpanScales span_scales(const GemmParams& p) {
  return !p.x_groups            ? SpanScales::kRows
         : p.codec.equal_scales ? SpanScales::kPairsAndTokens
                                : SpanScales::kRowsAndTokens;
}

// For kSums of a lane, from the tile's token `first` on. The constructor can run while the tensor cores still work, and
// prepares the factors of as many octets (see epilogue.cuh) as there are registers for.
template <int kSums, SpanScales kScales = SpanScales::kFindOut, int kEarlyOctets = 0>
class Promotion {
 public:
  // `step_scales` is this k step's place in the ring of activation scales.
  template <class Reader>
  HUMMING_DEVICE Promotion(const GemmParams& p, const Reader& reader, uint32_t step_scales, int tile_tokens, int first)
      : p_(p), scales_(reader.scales()), integers_(reader.gives_integers()), first_(first) {
    const int group = reader.column() * p.x_groups / kStepK;
    x_scales_ = step_scales + (group * tile_tokens + first + ptx::lane_index() % 4 * 2) * sizeof(float);
#pragma unroll
    for (int octet = 0; octet < kEarly; ++octet) early_[octet] = token_factors(octet);
  }

  HUMMING_DEVICE void add(float* totals, const uint32_t (&part)[kSums]) const {
    float sums[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = __uint_as_float(part[i]);
    if (integers_) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = int(part[i]);
    }
    totals += first_ / 2;
    if (kScales == SpanScales::kFindOut ? !p_.x_groups : kScales == SpanScales::kRows) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] = fmaf(sums[i], i / 2 % 2 ? scales_.y : scales_.x, totals[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float2 x = i / 4 < kEarly ? early_[i / 4 < kEarly ? i / 4 : 0] : token_factors(i / 4);
        const float2 rows = kPairs ? float2{1, 1} : scales_;
        const float factors[] = {x.x * rows.x, x.y * rows.x, x.x * rows.y, x.y * rows.y};
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[i + j] = fmaf(sums[i + j], factors[j], totals[i + j]);
      }
    }
  }

 private:
  static constexpr bool kPairs = kScales == SpanScales::kPairsAndTokens;
  static constexpr int kEarly = kPairs || kScales == SpanScales::kRowsAndTokens ? std::min(kEarlyOctets, kSums / 4) : 0;

  HUMMING_DEVICE float2 token_factors(int octet) const {
    uint32_t words[2];
    ptx::load_shared<2>(words, x_scales_ + 8 * octet * sizeof(float));
    const float scale = kPairs ? scales_.x : 1;
    return {__uint_as_float(words[0]) * scale, __uint_as_float(words[1]) * scale};
  }

  const GemmParams& p_;
  const float2 scales_;
  const bool integers_;
  const int first_;
  uint32_t x_scales_;
  float2 early_[kEarly ? kEarly : 1];
};

}  // namespace humming
