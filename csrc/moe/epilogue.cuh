// From a warp's sums to the rows of its tokens' routes, through the activation function.
#pragma once

#include "gemm/epilogue.cuh"
#include "moe/scheduler.cuh"

namespace humming {

template <class Reader, class Tiles, int kTokens>
class ExpertWriter {
 public:
  HUMMING_DEVICE ExpertWriter(const ExpertParams& p, const Tiles& tiles, int first_row)
      : p_(p), tiles_(tiles), terms_(p, tiles, first_row) {}

  HUMMING_DEVICE void convert(const typename Reader::Sum (&sums)[kTokens / 2], float (&values)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values[i] = as_float(sums[i]);
  }

  // The loop stays rolled, or every activation function would be compiled for every sum.
  HUMMING_DEVICE void store(const float (&sums)[kTokens / 2]) const {
    if (terms_.row >= p_.n) return;
#pragma unroll 1
    for (int first = 0; first < tiles_.tokens(); first += kChunkTokens) {
      TokenEntry tokens[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) tokens[i] = tiles_.entry(first + i / 2 * 8 + ptx::lane_index() % 4 * 2 + i % 2);
      float rows[2][kCount];
      with_index<kTokens / kChunkTokens>(first / kChunkTokens, [&](auto chunk) {
#pragma unroll
        for (int i = 0; i < 2 * kCount; ++i) {
          const int odd = i / 2 % 2;
          rows[odd][i / 4 * 2 + i % 2] =
              fmaf(sums[2 * kCount * chunk.value + i], terms_.factor(odd), terms_.offset(odd));
        }
      });
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float scale = (Reader::kBytes ? tokens[i].scale : 1) * (p_.weight_on_input ? tokens[i].weight : 1);
        rows[0][i] = fmaf(rows[0][i], scale, terms_.bias(0)), rows[1][i] = fmaf(rows[1][i], scale, terms_.bias(1));
      }
      if (p_.paired_stores) {
        store_pairs(tokens, rows);
      } else {
        store_singly(tokens, rows);
      }
    }
  }

 private:
  static constexpr int kChunkTokens = 16, kCount = kChunkTokens / 4;  // of a chunk, and of a lane in it

  HUMMING_DEVICE float output_weight(const TokenEntry& token) const { return p_.weight_on_input ? 1 : token.weight; }

  // Without an activation function.
  HUMMING_DEVICE void store_pairs(const TokenEntry (&tokens)[kCount], const float (&rows)[2][kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = output_weight(tokens[i]);
      const uint32_t pair = round_pair(Reader::dtype(p_.codec), rows[0][i] * weight, rows[1][i] * weight);
      if (tokens[i].route >= 0) ptx::store_global(p_.y + terms_.row + tokens[i].route * p_.y_stride, pair);
    }
  }

  // A lane's rows are a gate and its up row, or two outputs.
  HUMMING_DEVICE void store_singly(const TokenEntry (&tokens)[kCount], const float (&rows)[2][kCount]) const {
    const bool gated = p_.activation.gating != Gating::kNone;
    const int outputs = gated || terms_.row + 1 == p_.n ? 1 : 2;
    uint16_t* y = p_.y + (gated ? terms_.row / 2 : terms_.row);
#pragma unroll 1
    for (int odd = 0; odd < outputs; ++odd) {
      float a[kCount], b[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) a[i] = odd ? rows[1][i] : rows[0][i], b[i] = gated ? rows[1][i] : 1;
      activate(p_.activation, a, b);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint16_t value = round_pair(Reader::dtype(p_.codec), a[i] * output_weight(tokens[i]), 0);
        if (tokens[i].route >= 0) y[tokens[i].route * p_.y_stride + odd] = value;
      }
    }
  }

  const ExpertParams& p_;
  const Tiles& tiles_;
  const RowTerms<Reader> terms_;
};

}  // namespace humming
