// The router of a mixture of experts, as every back end receives it.
#pragma once

#include "quant/input.h"

namespace humming {

constexpr int kMaxRouterExperts = 1024;
constexpr int kMaxRouterSlots = 32;  // for top_k, for the groups, and for the shared slots

enum class Scoring : uint8_t { kSoftmax, kSigmoid };

// How a token's logits become its experts and their weights. All of it is computed in fp32.
//
// An expert's *score* is the softmax or the sigmoid of its logit. Its *rank* is its score plus its selection bias, or
// its logit if there is no such bias. A group's rank is the sum of its two highest ranks if there is a selection bias,
// and otherwise its highest. The top_k experts of the top_groups groups are chosen, in the order of falling rank.
// Among equal ranks the lower index comes first. A NaN ranks highest, so that it reaches the result.
struct RouterRule {
  Scoring scoring;
  int experts, top_k;
  bool renormalize;             // The chosen scores are divided by their sum plus kRenormalizingEpsilon.
  float scale;                  // It multiplies them after that.
  const float* selection_bias;  // [experts], or null
  int groups, top_groups;       // Groups are equal runs of experts, with at least two in each.

  // So many slots follow the top_k, with the ids experts, experts + 1 and so on. They serve a shared expert.
  int shared_slots;
  bool shared_gate;  // Their weight is the sigmoid of one more logit, which follows the experts'. Otherwise it is 1.

  HUMMING_HOST_DEVICE int logits() const { return experts + shared_gate; }
  HUMMING_HOST_DEVICE int slots() const { return top_k + shared_slots; }
};

constexpr float kRenormalizingEpsilon = 1e-20f;

// Orders ranks as unsigned integers. No rank gives 0, and the two zeros give the same key.
HUMMING_HOST_DEVICE uint32_t rank_key(float rank) {
  const uint32_t bits = bit_cast<uint32_t>(rank + 0.f);
  return rank != rank ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
}

struct RouterProblem {
  RouterRule rule;
  int tokens;  // at least 1

  // With a weight, x has hidden states of a 16-bit type, and the logits are x weight^T + bias. They are not rounded.
  // Without one, x has the logits, and may also be fp32.
  FloatType dtype;
  const void* x;  // with adjacent columns; any alignment
  int64_t x_stride;
  int hidden;
  const uint16_t* weight;  // [rule.logits(), hidden], contiguous and aligned to 16 bytes, or null
  const float* bias;       // [rule.logits()], or null

  // A norm needs a weight. Its result is rounded to the 16-bit type, stored, and multiplied in place of x.
  Norm norm;
  uint16_t* normalized;  // [tokens, hidden], contiguous and aligned to 16 bytes

  float* topk_weights;  // [tokens, rule.slots()]
  int32_t* topk_ids;    // the same
};

}  // namespace humming
