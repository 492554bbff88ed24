// A plan: which kernel runs a product, on what grid, in how much shared memory.
#pragma once

#include <vector>

#include "common/device.h"
#include "gemm/instances.h"
#include "gemm/params.h"

namespace humming {

// The free choices (params.h explains the words). In a request, zero leaves a field to the planner.
struct Plan {
  int family;  // a Family
  int tokens;
  int row_groups, k_groups;
  int split;
  int multicast;
  int residency;  // blocks that fit on an SM together, of this launch or the next
  int weight_stages, x_stages;
  int batch_invariant;  // 1: a token's sums must not depend on the batch

  int64_t code() const;
  static Plan decode(int64_t code);
  std::string describe() const;
};

constexpr bool agrees(int wanted, int value) { return wanted == 0 || wanted == value; }

struct PlanField {
  int Plan::* member;
  const char* name;
  int width;
};

// From bit 0 of the code up.
constexpr PlanField kPlanFields[] = {
    {&Plan::family, "family", 2},         {&Plan::tokens, "tokens", 9},
    {&Plan::row_groups, "row_groups", 4}, {&Plan::k_groups, "k_groups", 4},
    {&Plan::split, "split", 4},           {&Plan::multicast, "multicast", 2},
    {&Plan::residency, "residency", 3},   {&Plan::weight_stages, "weight_stages", 5},
    {&Plan::x_stages, "x_stages", 5},     {&Plan::batch_invariant, "batch_invariant", 1},
};

struct GemmShape {
  Format format;
  int m, row_blocks, k_steps;
  bool quantizable;  // blocks_can_quantize, and the activations are aligned and of 16 bits
  int experts;       // or 0. Then m is the routes that they share.
  int block_size;    // or 0: the caller has cut each expert's routes into blocks of so many
  bool ragged;       // no tensor map can write the output

  auto operator<=>(const GemmShape&) const = default;
};

constexpr bool blocks_can_quantize(const Format& format) {
  const InputFormat& input = format.input;
  return input.is_quantized() && input.scale != InputScale::kTensor && !input.zero_point && !input.log2_hadamard &&
         !format.reordered;
}

// A legal plan with all that follows from it.
struct Launch {
  Plan plan;
  int codec, tile;  // in instances.h
  int grid_x, grid_y, cluster, threads, shared_bytes;
  GemmParams params;  // the fields that depend on the plan
  float cost_us;
};

// Every legal launch that agrees with the request, cheapest first.
std::vector<Launch> legal_launches(const GemmShape& shape, const DeviceProfile& device, const Plan& request);

// The cheapest. Throws std::invalid_argument if there is none.
Launch choose_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request);

}  // namespace humming
