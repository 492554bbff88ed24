// The GEMV kernel's epilogue. It adds up the warps' partial sums in a fixed order, and finishes pairs of adjacent rows.
//
// Shared memory holds the *terms* of each pair, which are two factors and two addends. Then each warp has its digits,
// and its partial sums as [tile][lane].
#pragma once

#include "gemm/epilogue/fused_store.cuh"
#include "gemm/loaders/gemv_weights.cuh"

namespace humming {

HUMMING_DEVICE uint32_t gemv_warp_memory(const GemmParams& p, int warp) {
  return ptx::shared_base() + p.gemv.warps_at + warp * p.gemv.warp_bytes;
}

template <FloatType kType, int kOddGain>
class GemvEpilogue {
 public:
  // Brings into L2 what is needed right after the PDL wait.
  static HUMMING_DEVICE void prefetch(const GemmParams& p, int expert, GemvTiles tiles) {
    const int row = (tiles.first - tiles.of_expert + threadIdx.x) * kMmaRows;
    if (row < (tiles.end - tiles.of_expert) * kMmaRows) {
      ptx::prefetch(expert_tables(p.weight, expert) + row);
      if (p.weight.bias) ptx::prefetch(expert_bias(p.weight, expert) + row);
    }
    const int column = 64 * (blockIdx.x + gridDim.x * threadIdx.x);
    if (p.x.norm.weight && 2 * column < p.x.row_bytes) ptx::prefetch(p.x.norm.weight + column);
  }

  // These loads overlap those of the first activations. Only this lane reads its terms again.
  template <class Token>
  static HUMMING_DEVICE void load_terms(const GemmParams& p, const Token& token, int warp, int first_tile, int tiles) {
    for_each_tile(p, warp, first_tile, tiles, [&](int tile, int row, bool stores) {
      if (!stores) return;
      const float2 factors = __ldcg(reinterpret_cast<const float2*>(expert_tables(p.weight, token.expert()) + row));
      const float2 weights = token.weights();
      uint16_t biases[2], residuals[2];
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const bool exists = row + odd < p.weight.n;
        biases[odd] = exists && p.weight.bias ? __ldcg(expert_bias(p.weight, token.expert()) + row + odd) : 0;
        residuals[odd] = exists && p.y.residual ? __ldcg(p.y.residual + row + odd) : 0;
      }
      const auto addend = [&](int odd) { return widen(kType, biases[odd]) * weights.y + widen(kType, residuals[odd]); };
      const float gain = p.gemv.gain;
      ptx::store_shared_if(
          true, terms_at(tile),
          {factors.x * gain * weights.x, factors.y * (gain / kOddGain) * weights.x, addend(0), addend(1)});
    });
  }

  static HUMMING_DEVICE void write_squares(const GemmParams& p, int warp, float squares) {
    if (!p.x.norm.weight) return;
    const float sum = sum_in_warp(squares);
    __syncwarp();
    if (ptx::lane_index() == 0) ptx::store_shared(gemv_warp_memory(p, warp) + kSquaresAt, __float_as_uint(sum));
  }

  static HUMMING_DEVICE void reduce_and_store(const GemmParams& p, int output_row, int warp, int first_tile,
                                              int tiles) {
    for_each_tile(p, warp, first_tile, tiles, [&](int tile, int row, bool stores) {
      const float factor = p.x.norm.weight ? norm_factor(p.x.norm, add_up_squares(p), p.x.row_bytes / 2) : 1;
      float own = add_up_sums(p, tile);
      own = (own + __shfl_xor_sync(~0u, own, 2)) * factor;
      const float other = __shfl_xor_sync(~0u, own, 1);
      if (!stores) return;
      const float4 terms = ptx::load_shared_float4(terms_at(tile));
      const float2 outputs{fmaf(own, terms.x, terms.z), fmaf(other, terms.y, terms.w)};
      if (p.y.activation.is_identity() && p.y.alignment >= 2) {
        ptx::store_global_if(true, p.y.data + output_row * p.y.stride + row, round_pair(kType, outputs.x, outputs.y));
      } else {
        store_fused_pair(p, kType, output_row, row, outputs, nullptr);
      }
    });
  }

 private:
  static constexpr int kSquaresAt = 0;  // The digits are no longer needed there.

  static HUMMING_DEVICE uint32_t terms_at(int tile) {
    return ptx::shared_base() + kGemvTermsAt + tile * kGemvSumBytes + ptx::lane_index() / 4 * sizeof(float4);
  }

  static HUMMING_DEVICE float add_up_squares(const GemmParams& p) {
    const int warp = ptx::opaque(ptx::lane_index());
    return sum_in_warp(ptx::load_shared_float_if(warp < p.tile.consumer_warps, gemv_warp_memory(p, warp) + kSquaresAt));
  }

  static HUMMING_DEVICE float add_up_sums(const GemmParams& p, int tile) {
    uint32_t from = gemv_warp_memory(p, 0) + kGemvSumsAt + tile * kGemvSumBytes + 4 * ptx::lane_index();
    float sums[2] = {};
#pragma unroll
    for (int warp = 0; warp < kMaxGemvWarps; ++warp) {
      sums[warp % 2] += ptx::load_shared_float_if(warp < p.tile.consumer_warps, from);
      from = ptx::opaque(from + p.gemv.warp_bytes);
    }
    return sums[0] + sums[1];
  }

  // The warps take the tiles in turn, and lane 4g stores rows 2g and 2g + 1.
  template <class Visit>
  static HUMMING_DEVICE void for_each_tile(const GemmParams& p, int warp, int first_tile, int tiles, Visit visit) {
#pragma unroll 1
    for (int tile = warp; tile < tiles; tile += p.tile.consumer_warps) {
      const int lane = ptx::opaque(ptx::lane_index()), row = (first_tile + tile) * kMmaRows + lane / 4 * 2;
      visit(tile, row, lane % 4 == 0 && row < p.weight.n);
    }
  }
};

}  // namespace humming
