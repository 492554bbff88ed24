// The driver's cases for expert products and for the fused layer.
#include <iostream>

#include "launch/launch.h"
#include "planner/plan.h"
#include "reference.h"

namespace humming {
namespace {

constexpr FloatType kDtype = FloatType::kFloat16;

struct Experts {
  std::vector<Layer> layers;
  std::vector<uint32_t> tiles;
  std::vector<float> tables;  // each expert's, then its column order
  std::vector<uint16_t> bias;
  MarlinWeight marlin;

  Experts(const Format& format, int count, int n, int k) {
    for (int expert = 0; expert < count; ++expert) {
      const Layer& layer = layers.emplace_back(format, n, k);
      marlin.append(layer.marlin);
      tiles.insert(tiles.end(), layer.tiles.begin(), layer.tiles.end());
      tables.insert(tables.end(), layer.tables.begin(), layer.tables.end());
      for (int32_t column : layer.order) tables.push_back(bit_cast<float>(column));
    }
    for (int i = below(2) * count * n; i > 0; --i) bias.push_back(narrow(kDtype, between(-0.1, 0.1)));
  }

  ExpertWeights packed() const {
    PackedWeight first = layers[0].packed();
    first.tiles = tiles.data();
    first.tables = tables.data();
    if (first.format.is_marlin()) first = marlin.packed(first.format, first.shape);
    if (first.order) first.order = reinterpret_cast<const int32_t*>(tables.data() + layers[0].tables.size());
    return {first, int(layers.size()), int64_t(tables.size() / layers.size()), bias.empty() ? nullptr : bias.data()};
  }

  // (weight_before * x W^T + bias) * weight_after
  Estimate output(int expert, int row, const std::vector<Estimate>& x, double x_offset, double before,
                  double after) const {
    const Estimate sum = dot(layers[expert], row, x, x_offset);
    const double addend =
        bias.empty() ? 0 : widen(kDtype, bias[expert * layers[0].shape.n + layers[0].bias_place(row)]);
    const Estimate biased = with_bias({sum.value * before, sum.bound * std::abs(before)}, addend);
    return {biased.value * after, biased.bound * std::abs(after)};
  }
};

std::vector<float> random_weights(int count) {
  std::vector<float> weights;
  while (count-- > 0) weights.push_back(between(-1, 1));
  return weights;
}

// Over the rows that some route reads.
float largest_in_use(Activations& x, const std::vector<int>& owners, int top_k) {
  float largest = 0;
  for (size_t route = 0; route < owners.size(); ++route) {
    if (owners[route] >= 0) largest = std::max(largest, x.largest(x.rotated(route / top_k), 0, x.k));
  }
  return largest;
}

void report(const Format& format, const Plan& plan) {
  std::cout << "codec " << codec_for(format, plan.family) << ": " << emulator::current_case << std::endl;
}

void check_expert_product(const Format& format, ExpertForm form, const Plan& plan) {
  const int count = one_of({1, 3, 5}), n = legal_n(format, one_of({62, 128, 129, 192, 200})),
            k = legal_k(format, one_of({40, 192, 203, 448}));
  const int top_k = form == ExpertForm::kIndexed ? 1 + below(3) : 1, block_size = one_of({8, 48, 128});
  const int most = plan.block_m * 3 / 2;
  std::vector<int> owners;
  std::vector<int64_t> layout;
  if (form == ExpertForm::kContiguous) {
    owners.assign(3, -1);
    layout.push_back(3);
  }
  for (int expert = 0; expert < count; ++expert) {
    const int tokens = expert == 1 ? 0 : 1 + below(most);
    owners.insert(owners.end(), tokens, expert);
    if (form == ExpertForm::kMasked) owners.insert(owners.end(), most - tokens, -1);
    layout.push_back(form == ExpertForm::kMasked ? tokens : owners.size());
  }
  if (form != ExpertForm::kMasked) owners.resize(round_up(owners.size() + 2, top_k), -1);
  const int routes = owners.size();

  std::vector<int32_t> sorted, block_experts;
  if (form == ExpertForm::kIndexed) std::ranges::shuffle(owners, generator);
  for (int expert = -1; form == ExpertForm::kIndexed && expert < count; ++expert) {
    for (int route = 0; route < routes; ++route) {
      if (owners[route] == expert) sorted.push_back(route);
    }
    sorted.resize(round_up(sorted.size(), block_size), routes);
    block_experts.resize(sorted.size() / block_size, expert);
  }
  const int32_t used_length = sorted.size();
  sorted.resize(used_length + block_size, 0);
  block_experts.push_back(0);

  const Experts experts(format, count, n, k);
  const std::vector<float> weights = random_weights(below(2) * routes);
  Activations x(format, routes / top_k, k);
  Matrix y(routes, n, one_of({0, 0, 1}), one_of({0, 0, 3}));
  emulator::current_case =
      concat(format.describe(), "; form=", int(form), " routes=", routes, " n=", n, " k=", k, "; ", plan.describe());
  expert_gemm_cuda({experts.packed(),
                    routes / top_k,
                    x.inputs(),
                    y.row(0),
                    y.stride,
                    weights.empty() ? nullptr : weights.data(),
                    one_of({1, routes, routes, routes}),
                    form,
                    top_k,
                    {layout.data(), true},
                    sorted.data(),
                    block_experts.data(),
                    &used_length,
                    int(sorted.size()),
                    int(block_experts.size()),
                    block_size},
                   plan.code(), 0, nullptr, Scratch().allocate);

  const float largest = largest_in_use(x, owners, top_k);
  for (int route = 0; route < routes; ++route) {
    if (owners[route] < 0) continue;
    const std::vector<Estimate> values = x.effective(route / top_k, largest);
    for (int row = 0; row < n; ++row) {
      check_element(kDtype, y, route, row,
                    experts.output(owners[route], row, values, x.offset(), 1, weights.empty() ? 1 : weights[route]));
    }
  }
  check_nothing_else(y);
  report(format, plan);
}

// A code of the hidden values may fall either way, so they are given half a step. Their scale is each row's own.
void check_fused_layer(Format format, int tokens, const Plan& plan) {
  const int count = one_of({2, 7, 40}), top_k = one_of({1, 2, 3, 9}), hidden = one_of({64, 130, 192, 200}),
            inner = one_of({20, 64, 72});
  const bool gated = below(4), mapped = below(3) == 0, weight_on_input = below(3) == 0;
  std::vector<int32_t> expert_map, ids;
  std::vector<int> owners;
  for (int id = 0; mapped && id < 2 * count; ++id) expert_map.push_back(id % 2 ? id / 2 : -1);
  for (int route = 0; route < tokens * top_k; ++route) {
    const int id =
        ids.emplace_back(below(8) ? below(1 + below(count << mapped)) : one_of({-1, count << mapped, 1 << 30}));
    owners.push_back(id < 0 || id >= count << mapped ? -1 : mapped ? expert_map[id] : id);
  }

  Format second = format;
  if (format.input.is_rounded() && !format.input.group_size()) second.input = {format.input.type};
  if (format.reordered && below(3)) (below(2) ? second : format).reordered = false;
  const Experts w13(format, count, inner << gated, hidden), w2(second, count, hidden, inner);
  const std::vector<float> weights = random_weights(ids.size());
  Activations x(format, tokens, hidden);
  Matrix y(tokens, hidden, one_of({0, 0, 1}), one_of({0, 0, 8}));
  emulator::current_case = concat(format.describe(), "; fused tokens=", tokens, " top_k=", top_k, " experts=", count,
                                  format.reordered > second.reordered ? " w13 alone ordered" : "",
                                  gated ? " gated" : "", mapped ? " mapped; " : "; ", plan.describe());
  emulator::packed_weight = {reinterpret_cast<const char*>(w2.tiles.data()), w2.tiles.size() * sizeof(uint32_t)};
  fused_moe_cuda({w13.packed(),
                  w2.packed(),
                  {ActivationKind::kSilu, gated ? Gating::kInterleaved : Gating::kNone},
                  tokens,
                  top_k,
                  x.inputs(),
                  {},
                  weights.data(),
                  weight_on_input,
                  {ids.data(), false},
                  mapped ? expert_map.data() : nullptr,
                  count << mapped,
                  nullptr,
                  0,
                  y.row(0),
                  y.stride},
                 plan.code(), 0, nullptr, Scratch().allocate);

  const float largest = largest_in_use(x, owners, top_k);
  for (int token = 0; token < tokens; ++token) {
    const std::vector<Estimate> values = x.effective(token, largest);
    std::vector<Estimate> totals(hidden);
    for (int route = token * top_k; route < (token + 1) * top_k; ++route) {
      if (owners[route] < 0) continue;
      const auto first = [&](int row) {
        return w13.output(owners[route], row, values, x.offset(), weight_on_input ? weights[route] : 1, 1);
      };
      std::vector<Estimate> middle;
      double peak = 0;
      for (int i = 0; i < inner; ++i) {
        middle.push_back(
            (gated ? silu_times(first(2 * i), first(2 * i + 1)) : silu_times(first(i), {1})).rounded(kDtype));
        peak = std::max(peak, std::abs(middle[i].value) + middle[i].bound);
      }
      for (Estimate& value : middle) {
        if (format.input.is_fp8())
          value.bound +=
              (std::abs(value.value) + value.bound) / 16 + peak / 448 * (second.input.power_of_two ? 0x1p-9 : 0x1p-10);
        // Rounding or saturating costs one scale at most, and a group's largest value is 3.5 scales or more.
        if (format.input.is_fp4()) value.bound += peak / 3.5;
        if (format.input.type == InputType::kInt8) value.bound += peak / 253;
      }
      for (int row = 0; row < hidden; ++row) {
        const Estimate term =
            w2.output(owners[route], row, middle, 0, 1, weight_on_input ? 1 : weights[route]).rounded(kDtype);
        totals[row] = with_bias({totals[row].value, totals[row].bound + term.bound}, term.value);
      }
    }
    for (int row = 0; row < hidden; ++row) check_element(kDtype, y, token, row, totals[row]);
  }
  check_nothing_else(y);
  report(format, plan);
}

}  // namespace

void check_experts() {
  const InputType narrow_type = emulator::kDevice.has_fp8() ? InputType::kE4m3 : InputType::kInt8;
  std::vector formats{make_format(4, 0, kDtype, 128), make_format(4, 0, kDtype, 16, ZeroPoint::kFloat),
                      make_format(8, 0, kDtype, 0, ZeroPoint::kNone, {InputType::kInt8}),
                      make_format(4, 0, kDtype, 128, ZeroPoint::kNone, {InputType::kInt8}),
                      make_format(4, 0, kDtype, 32, ZeroPoint::kInteger, {narrow_type})};
  formats.push_back(make_format(3, 0, kDtype, 32, ZeroPoint::kInteger));
  formats.push_back(make_format(8, 4, kDtype, 128, ZeroPoint::kNone, {InputType::kE4m3}));
  for (const Format& format : block_scaled_formats(kDtype)) formats.push_back(format);
  for (Format format : formats) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      const int codec = codec_for(format, int(kTiles[tile].family));
      if (!kTiles[tile].grouped || codec < 0 || !emulator::find_kernel(codec, tile, kDtype)) continue;
      const bool is_gemv = kTiles[tile].family == Family::kGemv;
      if (is_gemv && format.group_size < kLeastGemvGroup) continue;
      for (int turn = 0; turn < 12; ++turn) {
        vary(format, turn < 9 ? 5 : 2);
        Plan plan{.family = int(kTiles[tile].family),
                  .block_m = kTiles[tile].block_m,
                  .row_blocks = is_gemv ? below(2) : 1 + below(2)};
        plan.weight_stages = one_of({0, 2});
        plan.x_stages = is_gemv ? 0 : plan.weight_stages;
        if (turn < 9) {
          check_expert_product(format, ExpertForm(turn % 3), plan);
        } else {
          check_fused_layer(format, turn == 9 ? 1 : turn == 10 ? 5 : one_of({30, 130}), plan);
        }
      }
    }
  }
  for (const Format& format : marlin_formats(kDtype)) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      if (!kTiles[tile].grouped || !emulator::find_kernel(codec_of(format), tile, kDtype)) continue;
      check_expert_product(
          format, ExpertForm::kIndexed,
          {.family = int(kTiles[tile].family), .block_m = kTiles[tile].block_m, .row_blocks = 1 + below(2)});
    }
  }
}

}  // namespace humming
