// Under 8-bit activations: from the tensor cores' sums over one span of columns to the running fp32 totals. This
// applies the span's scales exactly, and keeps FP8 sums short, which the tensor cores add with only 14 bits.
#pragma once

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

template <SpanScales kScales = SpanScales::kFindOut>
class Promotion {
 public:
  // `step_scales` is this k step's place in the ring of activation scales.
  template <class Reader>
  HUMMING_DEVICE Promotion(const GemmParams& p, const Reader& reader, uint32_t step_scales, int tile_tokens)
      : p_(p), scales_(reader.scales()), integers_(reader.gives_integers()) {
    const int group = reader.column() * p.x_groups / kStepK;
    x_scales_ = step_scales + (group * tile_tokens + ptx::lane_index() % 4 * 2) * sizeof(float);
  }

  // Both arrays are octets (see epilogue.cuh). The part begins at the tile's token `first`.
  template <int kSums>
  HUMMING_DEVICE void add(float* totals, const uint32_t (&part)[kSums], int first) const {
    totals += first / 2;
    float sums[kSums];
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = __uint_as_float(part[i]);
    if (integers_) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] = int(part[i]);
    }
    const auto add_scaled = [&](auto token_scales, float odd_scale) {
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float2 x = token_scales(first + 2 * i);
        const float factors[] = {x.x * scales_.x, x.y * scales_.x, x.x * odd_scale, x.y * odd_scale};
#pragma unroll
        for (int j = 0; j < 4; ++j) totals[i + j] = fmaf(sums[i + j], factors[j], totals[i + j]);
      }
    };
    const auto group_scales = [&](int token) {
      uint32_t words[2];
      ptx::load_shared<2>(words, x_scales_ + token * sizeof(float));
      return float2{__uint_as_float(words[0]), __uint_as_float(words[1])};
    };
    if (kScales == SpanScales::kFindOut ? !p_.x_groups : kScales == SpanScales::kRows) {
      add_scaled([](int) { return float2{1, 1}; }, scales_.y);
    } else {
      add_scaled(group_scales, kScales == SpanScales::kPairsAndTokens ? scales_.x : scales_.y);
    }
  }

 private:
  const GemmParams& p_;
  const float2 scales_;
  const bool integers_;
  uint32_t x_scales_;
};

}  // namespace humming
