// The epilogue's store for dense accumulators that have rows along the MMA's M.
#pragma once

#include "gemm/epilogue/fused_store.cuh"
#include "gemm/scheduler.cuh"

namespace humming {

// Stores straight from registers. A lane holds two adjacent outputs of a token, so nothing needs to be transposed.
template <class WeightLoader>
class DirectStore {
 public:
  template <class Tile>
  HUMMING_DEVICE DirectStore(const GemmParams& p, const Tile& tile, const WarpTile& warp)
      : p_(p),
        row_(WeightLoader::lane_row(warp.first_row(tile))),
        first_token_(tile.first_token()),
        tokens_(is_fused() ? tile.owned_tokens() : tile.stored_tokens()),
        split_index_(tile.split_index()) {}

  // Stores at most `count` consecutive fragments, from the tile's fragment `first` on.
  template <class Function, int kValues>
  HUMMING_DEVICE void write(Function function, const float (&sums)[kValues], int first = 0,
                            int count = kValues / 4) const {
    const int n = p_.weight.n, token = first_token_ + 8 * first + ptx::lane_index() % 4 * 2;
    const int tokens = row_ < n ? first_token_ + min(tokens_, 8 * (first + count)) - token : 0;
    const auto for_each_token = [&]<class Element>(Element* to, int64_t stride, auto store) {
#pragma unroll
      for (int i = 0; i < kValues; i += 4) {
        if (i > 0 && i % 16 == 0 && 2 * i >= tokens) return;
        ptx::forget_origin(to);
#pragma unroll
        for (int j = 0; j < 2; ++j) store(2 * i + j < tokens, to + j * stride, function(sums[i + j], sums[i + j + 2]));
        to += 8 * stride;
      }
    };

    const FloatType dtype = WeightLoader::Dequantizer::dtype(p_.weight.codec);
    uint16_t* y = p_.y.data + token * p_.y.stride + row_;
    if (ptx::kArch < 90 && p_.split_k.workspace) {  // A second kernel adds up the splits, in launch/gemm.cu.
      const int64_t stride = p_.weight.row_blocks * kBlockRows;
      float* partial = p_.split_k.workspace + (int64_t{split_index_} * p_.x.m + token) * stride + row_;
      for_each_token(partial, stride, [](bool wanted, float* to, float2 outputs) {
        if (wanted) *reinterpret_cast<float2*>(to) = outputs;
      });
    } else if (is_fused()) {
      const int fragments = min(count, ceil_div(tokens_, 8) - first);
#pragma unroll 1
      for (int at = ptx::lane_index(); at < min(8 * count, tokens_ - 8 * first); at += 32) {
        prefetch_residual(p_, first_token_ + 8 * first + at, row_);
      }
      const auto pair_of = [&](const auto& all, int i) {
        return function(all[i / 2 * 4 + i % 2], all[i / 2 * 4 + i % 2 + 2]);
      };
      store_fused<1, WeightLoader::Dequantizer::kIsA8>(p_, dtype, sums, 2 * fragments, pair_of, [&](int i) {
        const int later = i / 2 * 8 + i % 2;
        return RunPlace{token + later, row_, later < tokens};
      });
    } else if (p_.y.alignment >= 2) {
      for_each_token(y, p_.y.stride, [&](bool wanted, uint16_t* to, float2 outputs) {
        ptx::store_global_if(wanted, to, round_pair(dtype, outputs.x, outputs.y));
      });
    } else {
      for_each_token(y, p_.y.stride, [&](bool wanted, uint16_t* to, float2 outputs) {
        const uint32_t pair = round_pair(dtype, outputs.x, outputs.y);
        ptx::store_global_if(wanted, to, uint16_t(pair));
        ptx::store_global_if(wanted && row_ + 1 < n, to + 1, uint16_t(pair >> 16));
      });
    }
  }

 private:
  HUMMING_DEVICE bool is_fused() const { return WeightLoader::kCanFuse && p_.y.is_fused; }

  const GemmParams& p_;
  const int row_, first_token_, tokens_, split_index_;
};

}  // namespace humming
