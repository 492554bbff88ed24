// The epilogue's scale stages, for accumulators that have rows along the MMA's M.
#pragma once

#include "gemm/loaders/cta_quantizer.cuh"
#include "gemm/scheduler.cuh"
#include "quant/dequantizer_a16.cuh"

namespace humming {

HUMMING_DEVICE float as_float(float value) { return value; }
HUMMING_DEVICE float as_float(uint32_t value) { return int(value); }

// Whether a kernel for 16-bit activations can apply the token scales of widened 4-bit ones. MXFP4's is 1 in bfloat16.
template <class Dequantizer>
constexpr bool kScalesFp4Tokens = false;

template <FloatType kType, CodecKind kKind, int kBits, int kGroup>
constexpr bool kScalesFp4Tokens<A16Dequantizer<kType, kKind, kBits, kGroup>> =
    kKind == CodecKind::kNvfp4 || (kKind == CodecKind::kMxfp4 && kType == FloatType::kFloat16);

// Only converts the accumulator, and leaves each lane with two adjacent rows.
template <class WeightLoader, int kBlockM>
struct NoScale {
  static constexpr int kValues = kBlockM / 2;

  template <class Tile>
  HUMMING_DEVICE NoScale(const GemmParams&, const Tile&, const WarpTile&) {}

  template <class Value>
  static HUMMING_DEVICE void apply(const Value (&acc)[kValues], float (&values)[kValues]) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = as_float(acc[i]);
    WeightLoader::pair_rows(values);
  }
};

// Also multiplies by the scale of each token, if activations have one for all of K. Each lane loads a few scales.
template <class WeightLoader, int kBlockM, bool kCanQuantize>
class TokenScale {
 public:
  static constexpr int kValues = kBlockM / 2;

  template <class Tile>
  HUMMING_DEVICE TokenScale(const GemmParams& p, const Tile& tile, const WarpTile&) : x_(p.x) {
    if (!is_needed()) return;
#pragma unroll
    for (int i = 0; i < ceil_div(kBlockM, 32); ++i) {
      scales_[i] = load_scale(min(tile.first_token() + 32 * i + ptx::lane_index(), x_.m - 1));
    }
  }

  template <class Value>
  HUMMING_DEVICE void apply(const Value (&acc)[kValues], float (&values)[kValues]) const {
    NoScale<WeightLoader, kBlockM>::apply(acc, values);
    if (!is_needed()) return;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const int fragment = i / 2, second = i % 2;
      const int holder = fragment % 4 * 8 + ptx::lane_index() % 4 * 2 + second;
      const float scale = __shfl_sync(~0u, scales_[fragment / 4], holder);
      values[4 * fragment + second] *= scale;
      values[4 * fragment + second + 2] *= scale;
    }
  }

 private:
  HUMMING_DEVICE bool is_needed() const {
    if constexpr (kScalesFp4Tokens<typename WeightLoader::Dequantizer>) return x_.format.is_fp4();
    return WeightLoader::Dequantizer::kIsA8 && !x_.groups;
  }

  HUMMING_DEVICE float load_scale(int token) const {
    if constexpr (kCanQuantize) {
      if (x_.quantizes && x_.format.scale == InputScale::kToken) return CtaQuantizer<kBlockM>::token_scale(x_, token);
    }
    return __ldcg(x_.scales.data + token * x_.scales.row_stride);
  }

  const ActivationParams& x_;
  float scales_[(kBlockM + 31) / 32] = {};
};

}  // namespace humming
