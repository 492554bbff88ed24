// A plan: which kernel runs a product, on what grid, in how much shared memory.
#pragma once

#include <vector>

#include "common/device.h"
#include "gemm/params.h"
#include "instances/table.h"

namespace humming {

// The free choices. In a request, zero leaves a field to the planner.
struct Plan {
  int family;  // a Family
  int block_m;
  int row_blocks, k_slices;  // see TileParams
  int splits;                // of split-K
  int multicast;
  int occupancy;  // CTAs that fit on an SM together, of this launch or the next
  int weight_stages, x_stages;
  int batch_invariant;  // If it is 1, a token's output must not depend on the batch.

  int stream_k;           // parts into which the tiles of the last wave are cut
  int fast_accumulation;  // If it is 1, wide tiles use the format's fast codec, if it has one.
  int log2_band_bytes;    // bounds each of the two buffers of planner/bands.h
  int projection;         // In a whole expert layer, 1 forces the choices above on w13 alone, and 2 on w2 alone.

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

// From bit 0 of the code up, with the names that the public Plan gives them.
constexpr PlanField kPlanFields[] = {
    {&Plan::family, "family", 4},
    {&Plan::block_m, "tokens", 9},
    {&Plan::row_blocks, "row_groups", 4},
    {&Plan::k_slices, "k_groups", 4},
    {&Plan::splits, "split", 4},
    {&Plan::multicast, "multicast", 2},
    {&Plan::occupancy, "residency", 3},
    {&Plan::weight_stages, "weight_stages", 5},
    {&Plan::x_stages, "x_stages", 5},
    {&Plan::batch_invariant, "batch_invariant", 1},
    {&Plan::stream_k, "stream_k", 3},
    {&Plan::fast_accumulation, "fast_accumulation", 1},
    {&Plan::log2_band_bytes, "log2_band_bytes", 5},
    {&Plan::projection, "projection", 2},
};

struct GemmShape {
  Format format;
  int m, row_blocks, k_blocks;
  bool preparable;  // The activations are aligned and have 16 bits, and ctas_can_prepare() holds.
  int experts;      // or 0. If there are any, m counts the routes that they share.
  int block_size;   // If it is set, the caller has cut each expert's routes into blocks of so many.
  bool ragged;      // TMA cannot store the output.
  bool has_norm;
  bool has_byte_scales;  // See scales_fit_bytes().

  int most_cluster_ctas = kPortableClusterCtas;  // on the product's stream

  auto operator<=>(const GemmShape&) const = default;
};

// Whether activations need a norm or a quantizer, and nothing else that a GEMM's CTAs could not do for themselves.
constexpr bool ctas_can_prepare(const Format& format, bool has_norm = false) {
  const InputFormat& input = format.input;
  return (input.is_quantized() || has_norm) && input.scale != InputScale::kTensor && !input.zero_point &&
         !input.log2_hadamard && !format.reordered && !input.is_fp4();
}

// Whether the activations' group scales are such that a block-scaled MMA can take them. Under FP8, those that the
// caller has computed may be any numbers.
constexpr bool scales_fit_bytes(const InputFormat& input, bool is_quantized_by_caller = false) {
  return input.is_fp4() || (input.power_of_two && !is_quantized_by_caller);
}

// A legal plan with all that follows from it.
struct Launch {
  Plan plan;
  int codec, tile;  // rows of instances/table.h
  KernelConfig config;
  int grid_x, grid_y, cluster, threads, shared_bytes;
  bool prepares_inputs;  // Its CTAs normalize and quantize their activations, which saves a launch.
  GemmParams params;     // the fields that depend on the plan
  float cost_us;
};

// Every legal launch that agrees with the request, cheapest first.
std::vector<Launch> legal_launches(const GemmShape& shape, const DeviceProfile& device, const Plan& request);

// The cheapest. Throws std::invalid_argument if there is none.
Launch choose_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request);

}  // namespace humming
