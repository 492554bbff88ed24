// Quantizes activations inside the GEMM. For a few tokens that costs each CTA less than another launch would.
#pragma once

#include "gemm/params.h"
#include "quant/vector.cuh"

namespace humming {

template <int kTokens>
class CtaQuantizer {
 public:
  // A whole warp calls this, before the CTA's first barrier.
  static HUMMING_DEVICE void init() {
    if (ptx::lane_index() < kTokens) ptx::store_shared(maximum_at(ptx::lane_index()), 0u);
  }

  static HUMMING_DEVICE float token_scale(const ActivationParams& x, int token) {
    return dynamic_scale(x.format, shared_word(maximum_at(token)));
  }

  // All consumers call this. It fills the stages of activations and of their scales, which hold all these k-blocks.
  static HUMMING_DEVICE void run(const GemmParams& p, int first_k_block, int end_k_block) {
    const int threads = 32 * p.tile.consumer_warps;
    ptx::pdl_wait();
    if (p.x.format.scale == InputScale::kToken) {
      for (int token = 0; token < p.x.m; ++token) find_maximum(p, token, threads);
      ptx::sync_threads<kBarrier>(threads);
    }
    const int vectors = (end_k_block - first_k_block) * kBlockVectors;
    for (int token = 0; token < p.x.m; ++token) {
      for (int vector = threadIdx.x; vector < round_up(vectors, 32); vector += threads) {
        quantize(p, token, first_k_block, vector, vector < vectors);
      }
    }
    ptx::fence_proxy_async();
    ptx::sync_threads<kBarrier>(threads);
  }

 private:
  static constexpr int kBarrier = 1, kBlockVectors = kBlockK / kVectorValues;

  static HUMMING_DEVICE uint32_t maximum_at(int token) { return ptx::shared_base() + kTokenMaximaAt + 4 * token; }

  static HUMMING_DEVICE uint4 load_vector(const ActivationParams& x, int token, int vector) {
    const auto row = reinterpret_cast<const uint4*>(x.data + int64_t{token} * x.stride);
    return 16 * vector < x.row_bytes ? row[vector] : uint4{};
  }

  static HUMMING_DEVICE void find_maximum(const GemmParams& p, int token, int threads) {
    constexpr int kTogether = 8;
    uint32_t largest = 0;
    for (int first = threadIdx.x; 16 * first < p.x.row_bytes; first += kTogether * threads) {
      uint4 vectors[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) vectors[i] = load_vector(p.x, token, first + i * threads);
      largest = max(largest, largest_bits(p.weight.codec.dtype, vectors));
    }
    largest = largest_among(largest, 32);
    if (ptx::lane_index() == 0) ptx::raise_shared(maximum_at(token), largest);
  }

  static HUMMING_DEVICE void quantize(const GemmParams& p, int token, int first_k_block, int vector, bool inside) {
    const ActivationParams& x = p.x;
    float values[kVectorValues];
    widen_vector(p.weight.codec.dtype, load_vector(x, token, first_k_block * kBlockVectors + vector), values);
    float scale;
    if (x.groups) {
      const int lanes = x.format.group_size() / kVectorValues, group = vector * x.groups / kBlockVectors;
      scale = dynamic_scale(x.format, largest_among(largest_bits(values), lanes));
      const uint32_t to = ptx::shared_base() + p.shared.scales.data_at + (group * kTokens + token) * sizeof(float);
      if (inside && (vector & (lanes - 1)) == 0) ptx::store_shared(to, __float_as_uint(scale));
    } else {
      scale = x.format.scale == InputScale::kToken ? token_scale(x, token) : *x.scales.data;
    }
    uint32_t words[2];
    round_values(x.format.type, values, scale, 0, words);
    const int row = vector / kBlockVectors * p.tile.stage_tokens + token;
    const uint32_t to =
        ptx::shared_base() + kDataAt + row * kSwizzleBytes + (vector % kBlockVectors * 8 ^ row % 8 * 16);
    if (!inside) return;
    ptx::store_shared(to, words[0]);
    ptx::store_shared(to + 4, words[1]);
  }
};

}  // namespace humming
