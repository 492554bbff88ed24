#include "cpu/moe.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "cpu/gemm.h"
#include "cpu/inputs.h"

namespace humming {
namespace {

constexpr int64_t kPassSums = 1 << 22;       // bounds the fp32 results that exist at once, unless one row is longer
constexpr int64_t kGrainElements = 1 << 14;  // less is not worth waking a thread for

int64_t element(Integers values, int64_t index) {
  return values.wide ? static_cast<const int64_t*>(values.data)[index]
                     : static_cast<const int32_t*>(values.data)[index];
}

template <class Body>
void for_each_row(int64_t rows, int columns, ParallelFor parallel_for, Body body) {
  parallel_for(rows, ceil_div(kGrainElements, columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// ---- Routing --------------------------------------------------------------------------------------------------

// The routes in use, sorted by expert. A route's index here is its *place*.
struct Routing {
  std::vector<int> routes;
  std::vector<int> starts;  // expert e has places starts[e] to starts[e + 1] - 1

  // list(add) calls add(expert, route) for each candidate, the same way each time.
  template <class List>
  Routing(int experts, int64_t all_routes, List list) : starts(experts + 1) {
    const auto in_range = [&](int64_t expert, int64_t route) {
      return expert >= 0 && expert < experts && route >= 0 && route < all_routes;
    };
    list([&](int64_t expert, int64_t route) {
      if (in_range(expert, route)) ++starts[expert + 1];
    });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    routes.resize(starts.back());
    std::vector<int> next = starts;
    list([&](int64_t expert, int64_t route) {
      if (in_range(expert, route)) routes[next[expert]++] = int(route);
    });
  }

  int64_t places() const { return routes.size(); }
};

Routing routing_of(const ExpertGemmProblem& problem) {
  const int experts = problem.weights.count;
  return Routing(experts, int64_t{problem.rows} * problem.top_k, [&](auto add) {
    if (problem.form == ExpertForm::kIndexed) {
      const int64_t used = std::min<int64_t>(
          {*problem.used_length, problem.sorted_length, int64_t{problem.blocks} * problem.block_size});
      for (int64_t at = 0; at < used; ++at)
        add(problem.block_experts[at / problem.block_size], problem.sorted_routes[at]);
      return;
    }
    const int64_t share = problem.rows / experts;
    for (int64_t expert = 0, row = 0; expert < experts; ++expert) {
      int64_t end;
      if (problem.form == ExpertForm::kMasked) {
        row = expert * share;
        end = row + std::clamp<int64_t>(element(problem.layout, expert), 0, share);
      } else {
        row = std::max(row, element(problem.layout, expert));  // offsets that go back give no row twice
        end = std::min<int64_t>(element(problem.layout, expert + 1), problem.rows);
      }
      for (; row < end; ++row) add(expert, row);
    }
  });
}

Routing routing_of(const FusedMoeProblem& problem) {
  const int routes = problem.tokens * problem.top_k;
  return Routing(problem.w13.count, routes, [&](auto add) {
    for (int route = 0; route < routes; ++route) {
      const int64_t id = element(problem.topk_ids, route);
      if (!problem.expert_map) {
        add(id, route);
      } else if (id >= 0 && id < problem.global_experts) {
        add(problem.expert_map[id], route);
      }
    }
  });
}

// ---- Multiplying ----------------------------------------------------------------------------------------------

// A copy of the row of x that each place reads.
class GatheredInputs {
 public:
  GatheredInputs(const Inputs& x, const PackedWeight& weight, const Routing& routing, int top_k,
                 ParallelFor parallel_for)
      : inputs_(x) {
    const InputFormat& format = weight.format.input;
    const int64_t k = weight.shape.k, element_bytes = x.quantized ? format.element_bytes() : 2;
    const int groups = x.quantized && !format.has_one_scale() ? format.groups(k) : 0;
    bytes_.resize(routing.places() * k * element_bytes);
    scales_.resize(routing.places() * groups);
    inputs_.data = bytes_.data();
    inputs_.stride = k;
    if (groups) inputs_.scales = {scales_.data(), groups, groups > 1};
    for_each_row(routing.places(), k, parallel_for, [&](int64_t place) {
      const int64_t row = routing.routes[place] / top_k;
      const auto* source = static_cast<const uint8_t*>(x.data) + row * x.stride * element_bytes;
      memcpy(&bytes_[place * k * element_bytes], source, k * element_bytes);
      for (int group = 0; group < groups; ++group) {
        scales_[place * groups + group] = x.scales.data[row * x.scales.row_stride + group * x.scales.group_stride];
      }
    });
  }

  const Inputs& inputs() const { return inputs_; }

 private:
  Inputs inputs_;
  std::vector<uint8_t> bytes_;
  std::vector<float> scales_;
};

// Calls finish(place, products, bias) for each place, with its expert's fp32 [n] of both. Calls may be concurrent.
template <class Finish>
void multiply(const ExpertWeights& weights, const Routing& routing, const Inputs& placed, ParallelFor parallel_for,
              Finish finish) {
  if (routing.places() == 0) return;
  // All places at once, so that a scale per tensor covers them, and nothing else.
  const Format& format = weights.first.format;
  std::optional<ProcessedInputs> processed;
  if (!placed.quantized && format.input != InputFormat{}) {
    processed.emplace(format.input, format.dtype, Activation{}, routing.places(), weights.first.shape.k, placed,
                      parallel_for);
  }
  const auto inputs_from = [&](int64_t place) {
    Inputs x = processed ? processed->inputs() : placed;
    x.data = static_cast<const uint8_t*>(x.data) + place * x.stride * format.input.element_bytes();
    x.scales.data += place * x.scales.row_stride;
    return x;
  };

  const int n = weights.first.shape.n, pass_places = ceil_div(kPassSums, n);
  std::vector<float> products, bias(n);
  for (int64_t expert = 0; expert < weights.count; ++expert) {
    for (int first = routing.starts[expert]; first < routing.starts[expert + 1]; first += pass_places) {
      const int count = std::min(routing.starts[expert + 1] - first, pass_places);
      products.resize(std::max<size_t>(products.size(), size_t(count) * n));
      gemm_cpu({weights[expert], count, inputs_from(first), nullptr, products.data(), n, true}, parallel_for);
      for (int column = 0; weights.bias && column < n; ++column) {
        const int at = format.is_marlin() ? marlin_channel_place(column) : column;
        bias[column] = load_float(format.dtype, weights.bias, expert * n + at);
      }
      for_each_row(count, n, parallel_for, [&](int64_t at) { finish(first + at, &products[at * n], bias.data()); });
    }
  }
}

void store_weighted(FloatType dtype, int n, float weight, const float* products, const float* bias, uint16_t* row) {
  for (int column = 0; column < n; ++column)
    row[column] = encode_half(dtype, weight * (products[column] + bias[column]));
}

}  // namespace

void expert_gemm_cpu(const ExpertGemmProblem& problem, ParallelFor parallel_for) {
  const Routing routing = routing_of(problem);
  const PackedWeight& first = problem.weights.first;
  const GatheredInputs x(problem.x, first, routing, problem.top_k, parallel_for);
  multiply(problem.weights, routing, x.inputs(), parallel_for,
           [&](int64_t place, const float* products, const float* bias) {
             const int route = routing.routes[place];
             store_weighted(first.format.dtype, first.shape.n, problem.route_weights ? problem.route_weights[route] : 1,
                            products, bias, static_cast<uint16_t*>(problem.y) + route * problem.y_stride);
           });
}

void fused_moe_cpu(const FusedMoeProblem& problem, ParallelFor parallel_for) {
  const Routing routing = routing_of(problem);
  const FloatType dtype = problem.w2.first.format.dtype;
  const int width = problem.w2.first.shape.k, n = problem.w2.first.shape.n;
  const bool gated = problem.activation.gating != Gating::kNone;
  const auto weight_of = [&](int64_t place, bool on_input) {
    return on_input == problem.weight_on_input ? problem.topk_weights[routing.routes[place]] : 1;
  };

  const GatheredInputs x(problem.x, problem.w13.first, routing, problem.top_k, parallel_for);
  std::vector<uint16_t> hidden(routing.places() * width);
  multiply(problem.w13, routing, x.inputs(), parallel_for,
           [&](int64_t place, const float* products, const float* bias) {
             const float weight = weight_of(place, true);
             const auto sum = [&](int row) { return weight * products[row] + bias[row]; };
             for (int column = 0; column < width; ++column) {
               float a[] = {sum(gated ? 2 * column : column)};
               activate(problem.activation, a, {gated ? sum(2 * column + 1) : 1});
               hidden[place * width + column] = encode_half(dtype, a[0]);
             }
           });

  std::vector<uint16_t> terms(routing.places() * n);
  std::vector<int> place_of(problem.tokens * problem.top_k, -1);
  multiply(problem.w2, routing, {hidden.data(), width, false, problem.hidden.scales, problem.hidden.zero_point},
           parallel_for, [&](int64_t place, const float* products, const float* bias) {
             place_of[routing.routes[place]] = int(place);
             store_weighted(dtype, n, weight_of(place, false), products, bias, &terms[place * n]);
           });

  for_each_row(problem.tokens, n, parallel_for, [&](int64_t token) {
    std::vector<float> sums(n);
    for (int slot = 0; slot < problem.top_k; ++slot) {
      const int64_t place = place_of[token * problem.top_k + slot];
      if (place < 0) continue;
      for (int column = 0; column < n; ++column)
        sums[column] += decode_half(dtype, uint32_t{terms[place * n + column]});
    }
    for (int column = 0; problem.residual && column < n; ++column)
      sums[column] += load_float(dtype, problem.residual, token * problem.residual_stride + column);
    uint16_t* y = static_cast<uint16_t*>(problem.y) + token * problem.y_stride;
    for (int column = 0; column < n; ++column) y[column] = encode_half(dtype, sums[column]);
  });
}

}  // namespace humming
