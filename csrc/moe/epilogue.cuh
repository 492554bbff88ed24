// From a warp's sums to the rows of its tokens' routes, through the activation function.
#pragma once

#include "gemm/epilogue.cuh"
#include "moe/scheduler.cuh"

namespace humming {

template <class Source, class Tiles, int kTokens>
class ExpertWriter {
  using Reader = typename Source::Reader;

 public:
  HUMMING_DEVICE ExpertWriter(const ExpertParams& p, const Tiles& tiles, int first_row)
      : p_(p), tiles_(tiles), terms_(p, tiles, first_row) {}

  HUMMING_DEVICE void convert(const typename Reader::Sum (&sums)[kTokens / 2], float (&values)[kTokens / 2]) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) factors_[odd] = terms_.factor(odd), biases_[odd] = terms_.bias(odd);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) values[i] = as_float(sums[i]);
    terms_.pair_rows(values);
  }

  // The two usual cases have unrolled code of their own. All others share a loop, or every activation function would
  // be compiled for every sum.
  HUMMING_DEVICE void store(const float (&sums)[kTokens / 2]) const {
    if (terms_.row >= p_.n) return;
    if (p_.epilogue == ExpertEpilogue::kAny) {
#pragma unroll 1
      for (int first = 0; first < tiles_.tokens(); first += kChunkTokens) {
        float chunk[2 * kCount];
        with_index<kTokens / kChunkTokens>(first / kChunkTokens, [&](auto index) {
#pragma unroll
          for (int i = 0; i < 2 * kCount; ++i) chunk[i] = sums[2 * kCount * index.value + i];
        });
        store_any(scale(chunk, first, true));
      }
    } else {
      with_index<2>(int(p_.epilogue), [&](auto kind) {
#pragma unroll
        for (int first = 0; first < kTokens; first += kChunkTokens) {
          const bool checks = first == kChunkTokens || (first > 0 && first % 32 == 0);  // later ones go in pairs
          if (checks && first >= tiles_.tokens()) return;
          const Chunk chunk = scale(sums + first / 2, first, false);
          ExpertEpilogue(kind.value) == ExpertEpilogue::kPairs ? store_pairs(chunk) : store_gated_silu(chunk);
        }
      });
    }
  }

 private:
  static constexpr int kChunkTokens = 16, kCount = kChunkTokens / 4;  // of a chunk, and of a lane in it

  struct Chunk {
    int routes[kCount];
    float weights[kCount];  // of the outputs
    float even[kCount], odd[kCount];
  };

  HUMMING_DEVICE Chunk scale(const float* sums, int first, bool may_weigh_input) const {
    Chunk chunk;
    const bool weighs_input = may_weigh_input && p_.weight_on_input;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const TokenEntry token =
          tiles_.template entry<Reader::kBytes>(first + i / 2 * 8 + ptx::lane_index() % 4 * 2 + i % 2);
      chunk.routes[i] = token.route, chunk.weights[i] = weighs_input ? 1 : token.weight;
      const float factor = token.scale * (weighs_input ? token.weight : 1);
      const auto finish = [&](int odd) {
        const float sum = sums[i / 2 * 4 + i % 2 + 2 * odd];
        if (!Reader::kBytes) return fmaf(sum, factors_[odd] * factor, biases_[odd]);
        return fmaf(fmaf(sum, factors_[odd], terms_.offset(odd)), factor, biases_[odd]);
      };
      chunk.even[i] = finish(0), chunk.odd[i] = finish(1);
    }
    return chunk;
  }

  HUMMING_DEVICE uint32_t round(float low, float high) const { return round_pair(Reader::dtype(p_.codec), low, high); }

  template <class Value>
  HUMMING_DEVICE void store_at(int column, int route, Value value) const {
    ptx::store_global_if(route >= 0, ptx::row_address(p_.y + column, route, p_.y_stride * sizeof(uint16_t)), value);
  }

  HUMMING_DEVICE void store_pairs(const Chunk& chunk) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      store_at(terms_.row, chunk.routes[i], round(chunk.even[i] * chunk.weights[i], chunk.odd[i] * chunk.weights[i]));
    }
  }

  HUMMING_DEVICE void store_gated_silu(Chunk chunk) const {
    activate({ActivationKind::kSilu}, chunk.even, chunk.odd);
#pragma unroll
    for (int i = 0; i < kCount; ++i) store_at(terms_.row / 2, chunk.routes[i], uint16_t(round(chunk.even[i], 0)));
  }

  // A lane's rows are a gate and its up row, or two outputs.
  HUMMING_DEVICE void store_any(const Chunk& chunk) const {
    const bool gated = p_.activation.gating != Gating::kNone;
    const int outputs = gated || terms_.row + 1 == p_.n ? 1 : 2;
#pragma unroll 1
    for (int odd = 0; odd < outputs; ++odd) {
      float a[kCount], b[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) a[i] = odd ? chunk.odd[i] : chunk.even[i], b[i] = gated ? chunk.odd[i] : 1;
      activate(p_.activation, a, b);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        store_at(gated ? terms_.row / 2 : terms_.row + odd, chunk.routes[i],
                 uint16_t(round(a[i] * chunk.weights[i], 0)));
      }
    }
  }

  const ExpertParams& p_;
  const Tiles& tiles_;
  const typename Source::RowTerms terms_;
  float factors_[2], biases_[2];
};

}  // namespace humming
