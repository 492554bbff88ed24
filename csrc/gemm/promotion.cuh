// Promotion, under 8-bit activations: the tensor cores' partial accumulator of one promotion interval is scaled and
// added to the fp32 accumulator. This applies group scales exactly. It also keeps FP8 sums short, which matters
// because Hopper's tensor cores add them with only 14 bits.
#pragma once

#include <algorithm>

#include "common/lanes.cuh"
#include "gemm/params.h"

namespace humming {

// The scales that change with each interval. If a lane's two rows have equal ones, a quarter of the work is saved.
enum class IntervalScales { kRows, kRowsAndTokens, kPairsAndTokens, kAtRunTime };

HUMMING_DEVICE IntervalScales interval_scales(const ActivationParams& x, const CodecParams& codec) {
  if (!x.groups) return IntervalScales::kRows;
  return codec.equal_scales ? IntervalScales::kPairsAndTokens : IntervalScales::kRowsAndTokens;
}

// Promotes kValues of a lane, from the tile's token `first` on. The constructor can run while the tensor cores still
// work. It prepares the factors of kEarlyFragments accumulator fragments, or as many as there are registers for.
template <int kValues, IntervalScales kScales = IntervalScales::kAtRunTime, int kEarlyFragments = 0>
class Promotion {
 public:
  Promotion() = default;

  // `stage_scales` is this k-block's place in the pipeline of activation scales.
  template <class Dequantizer>
  HUMMING_DEVICE Promotion(const ActivationParams& x, const Dequantizer& dequantizer, uint32_t stage_scales,
                           int block_m, int first)
      : has_token_scales_(x.groups),
        scales_(dequantizer.scales()),
        integers_(dequantizer.gives_integers()),
        first_(first) {
    const int group = dequantizer.column() * x.groups / kBlockK;
    x_scales_ = stage_scales + (group * block_m + first + ptx::lane_index() % 4 * 2) * sizeof(float);
#pragma unroll
    for (int fragment = 0; fragment < kEarly; ++fragment) early_[fragment] = token_factors(fragment);
  }

  HUMMING_DEVICE void add(float* acc, const uint32_t (&partial)[kValues]) const {
    float values[kValues];
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = __uint_as_float(partial[i]);
    if (integers_) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) values[i] = int(partial[i]);
    }
    acc += first_ / 2;
    if (kScales == IntervalScales::kAtRunTime ? !has_token_scales_ : kScales == IntervalScales::kRows) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) acc[i] = fmaf(values[i], i / 2 % 2 ? scales_.y : scales_.x, acc[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        const float2 x = i / 4 < kEarly ? early_[i / 4 < kEarly ? i / 4 : 0] : token_factors(i / 4);
        const float2 rows = kPairs ? float2{1, 1} : scales_;
        const float factors[] = {x.x * rows.x, x.y * rows.x, x.x * rows.y, x.y * rows.y};
#pragma unroll
        for (int j = 0; j < 4; ++j) acc[i + j] = fmaf(values[i + j], factors[j], acc[i + j]);
      }
    }
  }

 private:
  static constexpr bool kPairs = kScales == IntervalScales::kPairsAndTokens;
  static constexpr bool kHasTokenScales = kPairs || kScales == IntervalScales::kRowsAndTokens;
  static constexpr int kEarly = kHasTokenScales ? std::min(kEarlyFragments, kValues / 4) : 0;

  HUMMING_DEVICE float2 token_factors(int fragment) const {
    uint32_t words[2];
    ptx::load_shared<2>(words, x_scales_ + 8 * fragment * sizeof(float));
    const float scale = kPairs ? scales_.x : 1;
    return {__uint_as_float(words[0]) * scale, __uint_as_float(words[1]) * scale};
  }

  bool has_token_scales_;
  float2 scales_;
  bool integers_;
  int first_;
  uint32_t x_scales_;
  float2 early_[kEarly ? kEarly : 1];
};

}  // namespace humming
