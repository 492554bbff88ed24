// Normalizes and quantizes activations inside the GEMM. For a few tokens that costs each CTA less than another launch
// would.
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
    const uint32_t largest = shared_word(maximum_at(token));
    return dynamic_scale(x.format, x.norm.weight ? scaled_bits(largest, token_factor(token)) : largest);
  }

  // All consumers call this. It fills the stages of activations and of their scales, which hold all these k-blocks.
  static HUMMING_DEVICE void run(const GemmParams& p, int first_k_block, int end_k_block) {
    const int threads = 32 * p.tile.consumer_warps;
    if (p.x.norm.weight && 128 * int(threadIdx.x) < p.x.row_bytes) ptx::prefetch(p.x.norm.weight + 64 * threadIdx.x);
    ptx::pdl_wait();
    if (p.x.norm.weight) {
      for (int token = 0; token < p.x.m; ++token) find_norm(p, token, threads);
      ptx::sync_threads<kBarrier>(threads);
    } else if (p.x.format.scale == InputScale::kToken) {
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

  static HUMMING_DEVICE uint32_t factor_at(int token) { return maximum_at(kTokens + token); }
  static HUMMING_DEVICE float token_factor(int token) { return __uint_as_float(shared_word(factor_at(token))); }

  static HUMMING_DEVICE uint4 load_vector(const ActivationParams& x, const void* row, int vector) {
    return 16 * vector < x.row_bytes ? static_cast<const uint4*>(row)[vector] : uint4{};
  }

  static HUMMING_DEVICE uint4 load_vector(const ActivationParams& x, int token, int vector) {
    return load_vector(x, x.data + int64_t{token} * x.stride, vector);
  }

  // Finds the norm's factor, and the largest magnitude before that factor.
  static HUMMING_DEVICE void find_norm(const GemmParams& p, int token, int threads) {
    constexpr int kTogether = 4;
    uint32_t largest = 0;
    float squares = 0;
    for (int first = threadIdx.x; 16 * first < p.x.row_bytes; first += kTogether * threads) {
      uint4 vectors[kTogether], weights[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        vectors[i] = load_vector(p.x, token, first + i * threads);
        weights[i] = load_vector(p.x, p.x.norm.weight, first + i * threads);
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (i > 0 && 16 * (first + i * threads) >= p.x.row_bytes) break;
        float values[kVectorValues];
        squares = weigh_vector(p.weight.codec.dtype, vectors[i], weights[i], values, squares);
        largest = max(largest, largest_bits(values));
      }
    }
    largest = largest_among(largest, 32);
    squares = sum_in_warp(squares);

    // The tokens take turns at two sets of the warps' sums, so one barrier is enough for each.
    const uint32_t sums = factor_at(kTokens) + token % 2 * 32 * sizeof(float);
    if (ptx::lane_index() == 0) {
      ptx::raise_shared(maximum_at(token), largest);
      ptx::store_shared(sums + threadIdx.x / 32 * 4, __float_as_uint(squares));
    }
    ptx::sync_threads<kBarrier>(threads);
    if (threadIdx.x >= 32) return;
    const bool has_warp = ptx::lane_index() < p.tile.consumer_warps;
    squares = sum_in_warp(has_warp ? __uint_as_float(shared_word(sums + 4 * ptx::lane_index())) : 0);
    const float factor = norm_factor(p.x.norm, squares, p.x.row_bytes / 2);
    if (threadIdx.x == 0) ptx::store_shared(factor_at(token), __float_as_uint(factor));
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
    const int in_row = first_k_block * kBlockVectors + vector;
    const uint4 loaded = load_vector(x, token, in_row);
    if (x.norm.weight) {
      weigh_vector(p.weight.codec.dtype, loaded, load_vector(x, x.norm.weight, in_row), values, 0);
#pragma unroll
      for (float& value : values) value *= token_factor(token);
    } else {
      widen_vector(p.weight.codec.dtype, loaded, values);
    }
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
