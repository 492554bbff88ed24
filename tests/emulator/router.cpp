// The driver's cases for the router. Its inputs are multiples of a quarter, so logits are exact and often tie.
#include <iostream>
#include <numeric>

#include "launch/launch.h"
#include "reference.h"

namespace humming {
namespace {

constexpr FloatType kDtype = FloatType::kFloat16;

// The indices of the `count` highest values, in falling order and the lower index first.
std::vector<int> highest(const std::vector<double>& values, int count) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  order.resize(count);
  return order;
}

void check_token(const RouterRule& rule, const std::vector<double>& logits, const int32_t* ids, const float* weights) {
  const auto sigmoid = [](double logit) { return 1 / (1 + std::exp(-logit)); };
  std::vector<double> scores, ranks, group_ranks;
  double total = 0;
  for (int e = 0; e < rule.experts; ++e) total += std::exp(logits[e]);
  for (int e = 0; e < rule.experts; ++e) {
    scores.push_back(rule.scoring == Scoring::kSigmoid ? sigmoid(logits[e]) : std::exp(logits[e]) / total);
    ranks.push_back(rule.selection_bias ? scores[e] + rule.selection_bias[e] : logits[e]);
  }
  const int size = rule.experts / rule.groups;
  for (int group = 0; group < rule.groups; ++group) {
    const std::vector<double> own(ranks.begin() + group * size, ranks.begin() + (group + 1) * size);
    const std::vector<int> best = highest(own, 2);
    group_ranks.push_back(own[best[0]] + (rule.selection_bias ? own[best[1]] : 0));
  }
  const std::vector<int> groups = highest(group_ranks, rule.top_groups);
  for (int e = 0; e < rule.experts; ++e) ranks[e] = std::ranges::count(groups, e / size) ? ranks[e] : -INFINITY;

  const std::vector<int> chosen = highest(ranks, rule.top_k);
  double sum = 0;
  for (int expert : chosen) sum += scores[expert];
  for (int slot = 0; slot < rule.slots(); ++slot) {
    const bool is_shared = slot >= rule.top_k;
    const int id = is_shared ? rule.experts + slot - rule.top_k : chosen[slot];
    const double shared_weight = rule.shared_gate ? sigmoid(logits.back()) : 1;
    const double weight = is_shared ? shared_weight : scores[id] / (rule.renormalize ? sum : 1) * rule.scale;
    // A weight has passed through fewer than 64 roundings to fp32.
    emulator::require(ids[slot] == id && std::abs(weights[slot] - weight) <= weight * 0x1p-18, "wrong result");
  }
}

void check_routing(int tokens, int experts, int hidden) {
  const auto quarters = [](int most) { return (below(2 * most + 1) - most) / 4.0; };
  const int groups = experts % 8 == 0 && experts > 8 && below(2) ? 4 : 1, shared_slots = below(3);
  std::vector<float> bias, selection_bias;
  for (int i = below(2) * experts; i > 0; --i) selection_bias.push_back(between(-1, 1));
  const RouterRule rule{.scoring = Scoring(below(2)),
                        .experts = experts,
                        .top_k = 1 + below(std::min(experts / groups, 9)),
                        .renormalize = bool(below(2)),
                        .scale = 2.5,
                        .selection_bias = selection_bias.empty() ? nullptr : selection_bias.data(),
                        .groups = groups,
                        .top_groups = 1 + below(groups),
                        .shared_slots = shared_slots,
                        .shared_gate = shared_slots && below(2)};
  for (int i = below(2) * rule.logits(); i > 0; --i) bias.push_back(quarters(4));

  // Without a hidden size, x has the logits.
  const int columns = hidden ? hidden : rule.logits();
  Matrix x(tokens, columns, hidden % 8 ? 1 : 0, one_of({0, 8}));
  std::vector<uint16_t> weight;
  for (int i = 0; i < rule.logits() * hidden; ++i) weight.push_back(narrow(kDtype, quarters(1)));
  for (int i = 0; i < tokens * columns; ++i)
    x.row(i / columns)[i % columns] = narrow(kDtype, quarters(hidden ? 2 : 12));

  std::vector<float> weights(tokens * rule.slots());
  std::vector<int32_t> ids(weights.size());
  emulator::current_case =
      concat("router: tokens=", tokens, " experts=", experts, " hidden=", hidden, " groups=", groups);
  route_cuda({.rule = rule,
              .tokens = tokens,
              .dtype = kDtype,
              .x = x.row(0),
              .x_stride = x.stride,
              .hidden = hidden,
              .weight = hidden ? weight.data() : nullptr,
              .bias = bias.empty() ? nullptr : bias.data(),
              .topk_weights = weights.data(),
              .topk_ids = ids.data()},
             0, nullptr, Scratch().allocate);

  for (int token = 0; token < tokens; ++token) {
    std::vector<double> logits;
    for (int i = 0; i < rule.logits(); ++i) {
      double logit = hidden ? 0 : widen(kDtype, x.row(token)[i]);
      for (int j = 0; j < hidden; ++j) logit += widen(kDtype, x.row(token)[j]) * widen(kDtype, weight[i * hidden + j]);
      logits.push_back(logit + (bias.empty() ? 0 : bias[i]));
    }
    check_token(rule, logits, &ids[token * rule.slots()], &weights[token * rule.slots()]);
  }
  std::cout << emulator::current_case << std::endl;
}

}  // namespace

void check_router() {
  for (int experts : {2, 24, 128, 200, 400, 1024}) {
    for (int turn = 0; turn < 4; ++turn) check_routing(1 + below(5), experts, 0);
  }
  for (int hidden : {8, 75, 296}) {
    for (int tokens : {1, 17, 70}) check_routing(tokens, one_of({7, 40, 72}), hidden);
  }
}

}  // namespace humming
