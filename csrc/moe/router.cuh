// The router's kernels. One multiplies hidden states by the router's weight, and one chooses each token's experts.
#pragma once

#include "common/mma.cuh"
#include "moe/router.h"
#include "quant/vector.cuh"

namespace humming {

// ---- Logits ---------------------------------------------------------------------------------------------------

constexpr int kLogitWarps = 8;
constexpr int kLogitColumns = 4 * kVectorValues;  // that a warp multiplies in one step

// A CTA's tile is kTokenTiles * 16 tokens by kExpertTiles * 8 logits.
template <int kTokenTiles, int kExpertTiles>
struct LogitTile {
  static constexpr int kTokens = 16 * kTokenTiles, kLogits = 8 * kExpertTiles;
  static constexpr int kSharedBytes = kLogitWarps * kExpertTiles * 32 * sizeof(float4);
};

// The warps take the steps along K in turn, and their sums are added in a fixed order. So a token's logits have the
// same bits in tiles of every size. An MMA adds up its columns in any order, which lets each lane load its operands
// from global memory as whole vectors.
template <FloatType kType, int kTokenTiles, int kExpertTiles, bool kAligned = true>
__global__ void __launch_bounds__(32 * kLogitWarps, 1) multiply_router(const RouterProblem p, float* logits) {
  if constexpr (ptx::kHasType<kType>) {
    using Tile = LogitTile<kTokenTiles, kExpertTiles>;
    constexpr int kTogether = kAligned ? std::max(8 / (kTokenTiles * kTokenTiles), 1) : 1;  // steps in flight
    const int warp = ptx::warp_index(), lane = ptx::lane_index(), count = p.rule.logits();
    const int first_token = blockIdx.x * Tile::kTokens, first_logit = blockIdx.y * Tile::kLogits;
    const auto weights_of = [&](int logit) { return p.weight + int64_t{min(logit, count - 1)} * p.hidden; };
    const auto token_at = [&](int token) {
      return static_cast<const uint16_t*>(p.x) + min(token, p.tokens - 1) * p.x_stride;
    };

    // The previous kernel may be writing the weight, so before the PDL wait it only goes to L2.
    ptx::pdl_trigger();
    for (int column = 64 * lane; blockIdx.x == 0 && column < p.hidden; column += 64 * 32) {
#pragma unroll
      for (int row = 0; row < Tile::kLogits; row += kLogitWarps)
        ptx::prefetch(weights_of(first_logit + row + warp) + column);
    }
    ptx::pdl_wait();

    float acc[kTokenTiles][kExpertTiles][4] = {};
    constexpr int kRound = kLogitWarps * kLogitColumns;
#pragma unroll 1
    for (int first = warp * kLogitColumns; first < p.hidden; first += kTogether * kRound) {
      uint4 x[kTogether][2 * kTokenTiles], weights[kTogether][kExpertTiles];
#pragma unroll
      for (int step = 0; step < kTogether; ++step) {
        const int column = first + step * kRound + lane % 4 * kVectorValues;
#pragma unroll
        for (int i = 0; i < kExpertTiles; ++i) {
          weights[step][i] = load_vector<kAligned>(weights_of(first_logit + 8 * i + lane / 4), column, p.hidden);
        }
#pragma unroll
        for (int i = 0; i < 2 * kTokenTiles; ++i) {
          const int token = first_token + 8 * i + lane / 4;
          x[step][i] = load_vector<kAligned>(token_at(token), column, token < p.tokens ? p.hidden : 0);
        }
      }
#pragma unroll
      for (int step = 0; step < kTogether; ++step) {
#pragma unroll
        for (int i = 0; i < kTokenTiles * kExpertTiles; ++i) {
          const uint4 upper = x[step][i / kExpertTiles * 2], lower = x[step][i / kExpertTiles * 2 + 1];
          const uint4 vector = weights[step][i % kExpertTiles];
          const uint32_t b[] = {vector.x, vector.y, vector.z, vector.w};
          float* sums = acc[i / kExpertTiles][i % kExpertTiles];
          ptx::mma<Operands(kType)>(sums, {upper.x, lower.x, upper.y, lower.y}, b);
          ptx::mma<Operands(kType)>(sums, {upper.z, lower.z, upper.w, lower.w}, b + 2);
        }
      }
    }

    // For 16 tokens at a time, warp i adds up all the warps' sums of the i-th 8 logits.
    const auto sums_at = [&](int of_warp, int i) {
      return ptx::shared_base() + ((of_warp * kExpertTiles + i) * 32 + lane) * sizeof(float4);
    };
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      if (tile > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < kExpertTiles; ++i) {
        const float* sums = acc[tile][i];
        ptx::store_shared_if(true, sums_at(warp, i), {sums[0], sums[1], sums[2], sums[3]});
      }
      __syncthreads();
      if (warp >= kExpertTiles) continue;
      float totals[4] = {};
#pragma unroll
      for (int other = 0; other < kLogitWarps; ++other) {
        const float4 part = ptx::load_shared_float4(sums_at(other, warp));
        const float values[] = {part.x, part.y, part.z, part.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[i] += values[i];
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = first_token + 16 * tile + i / 2 * 8 + lane / 4;
        const int logit = first_logit + 8 * warp + lane % 4 * 2 + i % 2;
        if (token < p.tokens && logit < count) logits[int64_t{token} * count + logit] = totals[i];
      }
    }
  }
}

// ---- Choosing experts -----------------------------------------------------------------------------------------

constexpr int kSelectWarps = 4;

HUMMING_DEVICE float rank_of_key(uint32_t key) { return __uint_as_float(key >> 31 ? key & kMagnitudeBits : ~key); }
HUMMING_DEVICE float sigmoid(float logit) { return __fdividef(1, 1 + expf(-logit)); }

// A warp holds a token's experts, and each lane has kCount adjacent ones. The key of a missing or used expert is 0.
template <int kCount>
class ExpertRanks {
 public:
  HUMMING_DEVICE ExpertRanks(const RouterRule& rule, const float (&logits)[kCount], const float (&biases)[kCount])
      : rule_(rule) {
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      keys_[i] = expert(i) < rule.experts ? rank_key(logits[i]) : 0;
      highest = max(highest, keys_[i]);
    }
    if (rule.scoring == Scoring::kSigmoid) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores_[i] = sigmoid(logits[i]);
    } else {
      const float largest = rank_of_key(largest_among(highest, 32));
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) sum += scores_[i] = keys_[i] ? expf(logits[i] - largest) : 0;
      const float inverse = __fdividef(1, sum_in_warp(sum));
#pragma unroll
      for (float& score : scores_) score *= inverse;
    }
    if (!rule.selection_bias) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) keys_[i] = keys_[i] ? rank_key(scores_[i] + biases[i]) : 0;
  }

  static HUMMING_DEVICE int expert(int i) { return kCount * ptx::lane_index() + i; }

  // Drops the experts outside the best groups. Lane g learns the rank of group g, and counts the groups that beat it.
  HUMMING_DEVICE void keep_top_groups() {
    const int size = rule_.experts / rule_.groups, lane = ptx::lane_index();
    uint32_t own = 0;
#pragma unroll 4
    for (int group = 0; group < rule_.groups; ++group) {
      const uint32_t key = group_key(group * size, size);
      if (lane == group) own = key;
    }
    int better = 0;
#pragma unroll 4
    for (int group = 0; group < rule_.groups; ++group) {
      const uint32_t key = __shfl_sync(~0u, own, group);
      better += key > own || (key == own && group < lane);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (__shfl_sync(~0u, better, min(expert(i) / size, 31)) >= rule_.top_groups) keys_[i] = 0;
    }
  }

  // Chooses top_k experts. Each lane then calls write(slot or -1, expert, score, sum of the chosen scores) for its own.
  template <class Write>
  HUMMING_DEVICE void choose(Write write) {
    int slots[kCount];
#pragma unroll
    for (int& slot : slots) slot = -1;
#pragma unroll 1
    for (int slot = 0; slot < rule_.top_k; ++slot) {
      uint32_t own = 0;
#pragma unroll
      for (uint32_t key : keys_) own = max(own, key);
      const uint32_t holders = __ballot_sync(~0u, own == largest_among(own, 32));
      bool takes = (holders & -holders) == 1u << ptx::lane_index();
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool is_best = takes && keys_[i] == own;
        slots[i] = is_best ? slot : slots[i];
        takes &= keys_[i] != own;
        keys_[i] = is_best ? 0 : keys_[i];
      }
    }
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += slots[i] >= 0 ? scores_[i] : 0;
    sum = sum_in_warp(sum);
#pragma unroll
    for (int i = 0; i < kCount; ++i) write(slots[i], expert(i), scores_[i], sum);
  }

 private:
  HUMMING_DEVICE uint32_t group_key(int first, int size) const {
    uint32_t high = 0, next = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t key = uint32_t(expert(i) - first) < uint32_t(size) ? keys_[i] : 0;
      next = max(next, min(high, key));
      high = max(high, key);
    }
    const uint32_t highest = largest_among(high, 32);
    if (!rule_.selection_bias) return highest;
    const int holder = largest_among(high == highest ? ptx::lane_index() : 0, 32);
    const uint32_t second = largest_among(ptx::lane_index() == holder ? next : high, 32);
    return rank_key(rank_of_key(highest) + rank_of_key(second));
  }

  const RouterRule& rule_;
  uint32_t keys_[kCount];
  float scores_[kCount];
};

// A warp takes a token. `p.x` has the logits without their bias.
template <int kCount>
__global__ void __launch_bounds__(32 * kSelectWarps) select_experts(const __grid_constant__ RouterProblem p) {
  using Ranks = ExpertRanks<kCount>;
  const RouterRule& rule = p.rule;
  const int lane = ptx::lane_index();
  const int64_t token = int64_t{blockIdx.x} * kSelectWarps + ptx::warp_index();
  ptx::pdl_trigger();
  for (const float* table : {p.bias, rule.selection_bias}) {
    if (table && 32 * lane < rule.experts) ptx::prefetch(table + 32 * lane);
  }
  ptx::pdl_wait();
  if (token >= p.tokens) return;

  float logits[kCount], biases[kCount], gate;
  with_index<3>(int(p.dtype), [&](auto type) {
    const auto logit = [&](int index) {
      const int64_t at = token * p.x_stride + index;
      const float value = FloatType(type.value) == FloatType::kFloat32
                              ? __ldcg(static_cast<const float*>(p.x) + at)
                              : widen(FloatType(type.value), __ldcg(static_cast<const uint16_t*>(p.x) + at));
      return value + (p.bias ? __ldcg(p.bias + index) : 0);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int expert = min(Ranks::expert(i), rule.experts - 1);
      logits[i] = logit(expert);
      biases[i] = rule.selection_bias ? __ldcg(rule.selection_bias + expert) : 0;
    }
    gate = logit(rule.logits() - 1);
  });

  Ranks ranks(rule, logits, biases);
  if (rule.top_groups < rule.groups) ranks.keep_top_groups();
  const int64_t first = token * rule.slots();
  const auto write = [&](bool wanted, int slot, int id, float weight) {
    ptx::store_global_if(wanted, p.topk_ids + first + slot, id);
    ptx::store_global_if(wanted, p.topk_weights + first + slot, __float_as_uint(weight));
  };
  ranks.choose([&](int slot, int expert, float score, float sum) {
    const float factor = rule.renormalize ? __fdividef(rule.scale, sum + kRenormalizingEpsilon) : rule.scale;
    write(slot >= 0, max(slot, 0), expert, score * factor);
  });
  if (lane < rule.shared_slots)
    write(true, rule.top_k + lane, rule.experts + lane, rule.shared_gate ? sigmoid(gate) : 1);
}

}  // namespace humming
