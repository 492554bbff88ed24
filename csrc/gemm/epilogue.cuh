// From a warp's fp32 sums to the output. Sums come in *octets* of 16 rows x 8 tokens, four values a lane: the even
// row at tokens 2t and 2t + 1, then the odd row.
#pragma once

#include "common/lanes.cuh"
#include "gemm/block_quantizer.cuh"
#include "gemm/scheduler.cuh"

namespace humming {

HUMMING_DEVICE float as_float(float sum) { return sum; }
HUMMING_DEVICE float as_float(uint32_t sum) { return int(sum); }

// Scales and stores 16 rows of a dense tile. A lane owns two adjacent outputs of a token, so nothing is transposed.
template <class Source, int kTokens, bool kCanQuantize>
class RowWriter {
  using Reader = typename Source::Reader;

 public:
  template <class Tiles>
  HUMMING_DEVICE RowWriter(const GemmParams& p, const Tiles& tiles, int first_row)
      : p_(p), terms_(p, tiles, first_row), first_token_(tiles.first_token()) {
    if constexpr (Reader::kBytes) {
      if (p.x_groups) return;
#pragma unroll
      for (int i = 0; i < ceil_div(kTokens, 32); ++i) {
        scales_[i] = token_scale(min(first_token_ + 32 * i + ptx::lane_index(), p.m - 1));
      }
    }
  }

  // Applies the tokens' scales, of which each lane holds a few.
  HUMMING_DEVICE void convert(const typename Reader::Sum (&sums)[kTokens / 2], float (&values)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values[i] = as_float(sums[i]);
    terms_.pair_rows(values);
    if (!Reader::kBytes || p_.x_groups) return;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int octet = i / 2, second = i % 2;
      const float scale = __shfl_sync(~0u, scales_[octet / 4], octet % 4 * 8 + ptx::lane_index() % 4 * 2 + second);
      values[4 * octet + second] *= scale, values[4 * octet + second + 2] *= scale;
    }
  }

  // Stores at most `count` consecutive octets, from the tile's `first` on.
  template <int kSums>
  HUMMING_DEVICE void store(const float (&sums)[kSums], int first = 0, int count = kSums / 4) const {
    const int row = terms_.row, token = first_token_ + 8 * first + ptx::lane_index() % 4 * 2;
    const int tokens = row < p_.n ? first_token_ + min(p_.tile_tokens, 8 * (first + count)) - token : 0;
    const float2 factors{terms_.factor(0), terms_.factor(1)};
    const float2 addends = ptx::kArch < 90 && blockIdx.y > 0 ? float2{} : float2{addend(0), addend(1)};
    const auto for_each_token = [&]<class Element>(Element* to, int64_t stride, auto store) {
#pragma unroll
      for (int i = 0; i < kSums; i += 4, to += 8 * stride) {
        if (i > 0 && i % 16 == 0 && 2 * i >= tokens) return;
        ptx::forget_origin(to);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          store(2 * i + j < tokens, to + j * stride, fmaf(sums[i + j], factors.x, addends.x),
                fmaf(sums[i + j + 2], factors.y, addends.y));
        }
      }
    };

    const FloatType dtype = Reader::dtype(p_.codec);
    uint16_t* y = p_.y + token * p_.y_stride + row;
    if (ptx::kArch < 90 && p_.partial_sums) {  // the first part of a split has the addends
      const int64_t stride = p_.row_blocks * kBlockRows;
      float* partial = p_.partial_sums + (int64_t{blockIdx.y} * p_.m + token) * stride + row;
      for_each_token(partial, stride, [](bool wanted, float* to, float even, float odd) {
        if (wanted) *reinterpret_cast<float2*>(to) = {even, odd};
      });
    } else if (p_.paired_stores) {
      for_each_token(y, p_.y_stride, [&](bool wanted, uint16_t* to, float even, float odd) {
        ptx::store_global_if(wanted, to, round_pair(dtype, even, odd));
      });
    } else {
      for_each_token(y, p_.y_stride, [&](bool wanted, uint16_t* to, float even, float odd) {
        const uint32_t pair = round_pair(dtype, even, odd);
        ptx::store_global_if(wanted, to, uint16_t(pair));
        ptx::store_global_if(wanted && row + 1 < p_.n, to + 1, uint16_t(pair >> 16));
      });
    }
  }

 private:
  HUMMING_DEVICE float token_scale(int token) const {
    if constexpr (kCanQuantize) {
      if (p_.quantizes && p_.input.scale == InputScale::kToken) return BlockQuantizer<kTokens>::token_scale(p_, token);
    }
    return __ldcg(p_.x_scales.data + token * p_.x_scales.row_stride);
  }

  // With a zero point, all tokens have the same scale.
  HUMMING_DEVICE float addend(int odd) const {
    return terms_.bias(odd) + (Reader::kBytes && p_.input.zero_point ? terms_.offset(odd) * scales_[0] : -0.f);
  }

  const GemmParams& p_;
  const typename Source::RowTerms terms_;
  const int first_token_;
  float scales_[(kTokens + 31) / 32] = {};
};

}  // namespace humming
