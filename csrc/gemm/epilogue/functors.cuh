// The epilogue's functors for dense products. Each gives the store a function from two adjacent sums of a token to
// their outputs. It is made only when the store begins, so that nothing waits earlier for the constructor's loads.
#pragma once

#include "gemm/scheduler.cuh"

namespace humming {

struct Identity {
  template <class Tile>
  HUMMING_DEVICE Identity(const GemmParams&, const Tile&, const WarpTile&) {}

  template <class Body>
  static HUMMING_DEVICE void with_function(Body body) {
    body([](float even, float odd) { return float2{even, odd}; });
  }
};

// Multiplies by each row's scale, and adds its bias and the correction for the activations' zero point.
template <class WeightLoader>
class ChannelScaleBias {
 public:
  template <class Params, class Tile>
  static HUMMING_DEVICE void prefetch(const Params& p, const Tile& tile, const WarpTile& warp) {
    WeightLoader::RowTerms::prefetch(p, tile.expert(), warp.first_row(tile));
  }

  template <class Params, class Tile>
  HUMMING_DEVICE ChannelScaleBias(const Params& p, const Tile& tile, const WarpTile& warp)
      : x_(p.x), terms_(p, tile.expert(), warp.first_row(tile)), adds_(ptx::kArch >= 90 || tile.split_index() == 0) {
    if (has_zero_point()) x_scale_ = __ldcg(x_.scales.data);  // All tokens then have the same scale.
  }

  template <class Body>
  HUMMING_DEVICE void with_function(Body body) const {
    const float2 factors{terms_.factor(0), terms_.factor(1)};
    const float2 addends = adds_ ? float2{addend(0), addend(1)} : float2{};
    body([=](float even, float odd) {
      return float2{fmaf(even, factors.x, addends.x), fmaf(odd, factors.y, addends.y)};
    });
  }

 private:
  HUMMING_DEVICE bool has_zero_point() const { return WeightLoader::Dequantizer::kIsA8 && x_.format.zero_point; }

  HUMMING_DEVICE float addend(int odd) const {
    return terms_.bias(odd) + (has_zero_point() ? terms_.offset(odd) * x_scale_ : -0.f);
  }

  const ActivationParams& x_;
  const typename WeightLoader::RowTerms terms_;
  const bool adds_;  // Without clusters, each split is stored to the workspace, and only the first has the addends.
  float x_scale_ = 0;
};

}  // namespace humming
