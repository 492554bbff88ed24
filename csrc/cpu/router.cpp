// The router of moe/router.h on the CPU. Each token is routed by one thread, so no result depends on the batch.
#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/inputs.h"
#include "cpu/moe.h"

namespace humming {
namespace {

constexpr int64_t kGrainProducts = 1 << 15;  // less is not worth waking a thread for
constexpr int kLanes = 16;                   // independent sums, which the compiler keeps in vectors

using Floats = std::span<const float>;

template <FloatType kDtype>
float dot(Floats x, const uint16_t* weight) {
  std::array<float, kLanes> sums{};
  size_t at = 0;
  for (; at + kLanes <= x.size(); at += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane)
      sums[lane] += x[at + lane] * decode_half(kDtype, uint32_t{weight[at + lane]});
  }
  for (; at < x.size(); ++at) sums[at % kLanes] += x[at] * decode_half(kDtype, uint32_t{weight[at]});
  return std::accumulate(sums.begin(), sums.end(), 0.f);
}

std::vector<float> logits_of(const RouterProblem& problem, int64_t token) {
  const int columns = problem.weight ? problem.hidden : problem.rule.logits();
  const void* source = problem.norm.weight ? problem.normalized : problem.x;
  const int64_t first = token * (problem.norm.weight ? columns : problem.x_stride);
  std::vector<float> x(columns);
  for (int at = 0; at < columns; ++at) x[at] = load_float(problem.dtype, source, first + at);
  if (!problem.weight) return x;

  const auto product = problem.dtype == FloatType::kFloat16 ? dot<FloatType::kFloat16> : dot<FloatType::kBfloat16>;
  std::vector<float> logits(problem.rule.logits());
  for (size_t row = 0; row < logits.size(); ++row) {
    logits[row] = product(x, problem.weight + row * columns) + (problem.bias ? problem.bias[row] : 0);
  }
  return logits;
}

float logistic(float logit) { return 1 / (1 + std::exp(-logit)); }

std::vector<float> scores_of(Scoring scoring, Floats logits) {
  std::vector<float> scores(logits.size());
  if (scoring == Scoring::kSigmoid) {
    std::ranges::transform(logits, scores.begin(), logistic);
    return scores;
  }
  const float largest = std::ranges::max(logits, {}, rank_key);
  std::ranges::transform(logits, scores.begin(), [&](float logit) { return std::exp(logit - largest); });
  const float sum = std::accumulate(scores.begin(), scores.end(), 0.);
  for (float& score : scores) score /= sum;
  return scores;
}

std::vector<int> indices(int count) {
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// The first `count` of the candidates, in the order of falling rank and then of rising index.
std::vector<int> highest(Floats ranks, std::vector<int> candidates, int count) {
  std::ranges::partial_sort(candidates, candidates.begin() + count, {},
                            [&](int index) { return std::pair(~rank_key(ranks[index]), index); });
  candidates.resize(count);
  return candidates;
}

std::vector<int> choose_experts(const RouterRule& rule, Floats ranks) {
  const int size = rule.experts / rule.groups;
  std::vector<float> group_ranks(rule.groups);
  for (int group = 0; group < rule.groups; ++group) {
    const Floats members = ranks.subspan(group * size, size);
    const std::vector<int> best = highest(members, indices(size), 2);
    group_ranks[group] = members[best[0]] + (rule.selection_bias ? members[best[1]] : 0);
  }
  std::vector<int> candidates;
  for (const int group : highest(group_ranks, indices(rule.groups), rule.top_groups)) {
    for (int member = 0; member < size; ++member) candidates.push_back(group * size + member);
  }
  return highest(ranks, candidates, rule.top_k);
}

void route_token(const RouterRule& rule, Floats logits, float* weights, int32_t* ids) {
  std::vector<float> ranks(logits.begin(), logits.begin() + rule.experts);
  const std::vector<float> scores = scores_of(rule.scoring, ranks);
  if (rule.selection_bias)
    std::transform(scores.begin(), scores.end(), rule.selection_bias, ranks.begin(), std::plus());
  std::ranges::copy(choose_experts(rule, ranks), ids);

  float sum = 0;
  for (int slot = 0; slot < rule.top_k; ++slot) sum += scores[ids[slot]];
  const float divisor = rule.renormalize ? sum + kRenormalizingEpsilon : 1;
  for (int slot = 0; slot < rule.top_k; ++slot) weights[slot] = scores[ids[slot]] / divisor * rule.scale;
  std::iota(ids + rule.top_k, ids + rule.slots(), rule.experts);
  std::fill(weights + rule.top_k, weights + rule.slots(), rule.shared_gate ? logistic(logits.back()) : 1);
}

}  // namespace

void route_cpu(const RouterProblem& problem, ParallelFor parallel_for) {
  const RouterRule& rule = problem.rule;
  if (problem.norm.weight) {
    process_inputs_cpu({.dtype = problem.dtype,
                        .rows = problem.tokens,
                        .columns = problem.hidden,
                        .x = {.data = problem.x, .stride = problem.x_stride, .norm = problem.norm},
                        .result = problem.normalized,
                        .result_stride = problem.hidden,
                        .padded_columns = problem.hidden},
                       parallel_for);
  }
  const int64_t products = int64_t{rule.logits()} * (problem.weight ? problem.hidden : 1);
  parallel_for(problem.tokens, ceil_div(kGrainProducts, products), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const int64_t first = token * rule.slots();
      route_token(rule, logits_of(problem, token), problem.topk_weights + first, problem.topk_ids + first);
    }
  });
}

}  // namespace humming
