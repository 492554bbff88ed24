#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

namespace humming {
namespace {

constexpr float kCyclesPerUs = 1750;

// Instructions that a warp issues to decode one fragment of 16 rows x 16 columns.
float decode_instructions(const CodecSpec& codec) {
  const float per_group = codec.kind == CodecKind::kAffine ? 5 : 3;
  const float expansion = codec.bits == field_bits(codec.bits) ? 0 : codec.bits == 3 ? 1.25f : 3;
  const float core = codec.kind == CodecKind::kSymmetric ? 9 : codec.kind == CodecKind::kAffine ? 13 : 17;
  return core + expansion + per_group * 16 / codec.span;
}

}  // namespace

float Cost::total_us() const {
  const auto fourth = [](float x) { return x * x * x * x; };
  return start + std::sqrt(std::sqrt(fourth(memory) + fourth(loads) + fourth(arithmetic))) + epilogue;
}

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  const Plan& plan = launch.plan;
  const GemmParams& p = launch.params;
  const bool wgmma = Family(plan.family) == Family::kWgmma;
  const int tokens = std::min(plan.tokens, shape.m), slot_bytes = slot_layout(shape.format).bytes();
  const int teams = p.row_groups * p.k_groups;

  // Clusters do not span the chip's sections, which leaves some SMs without one.
  const int sms = launch.cluster > 2 ? std::max(1, device.sm_count * 10 / 11) : device.sm_count;
  const float tiles = ceil_div(int64_t{p.row_tiles} * p.token_tiles * launch.grid_y, sms);  // of the busiest SM
  const float together = std::min<float>(tiles, plan.residency);
  const float steps = tiles * round_up(p.steps_per_split, p.k_groups);

  // Cycles for a fragment on each of an SM's four schedulers: bound by issue, by tensor cores, or by latency.
  const float issue = decode_instructions(kCodecs[launch.codec].spec) + (wgmma ? 8 : 7 + plan.tokens / 5.f);
  const float tensor = plan.tokens * (wgmma ? 0.5f : 0.8f);
  const float warps = together * teams * (wgmma ? 1 : 0.5f);
  const float fragment = std::max(issue, tensor) / std::min(warps, 1.f) + 20 / warps;

  const float ring_bytes = p.weight_ring.stages * p.weight_ring.stage_bytes * together;
  const float x_in_flight = (p.x_ring.stages - 1) * p.x_ring.stage_bytes * together;
  const float x_bytes = steps * tokens * kStepK * 2, weight_bytes = steps * p.row_groups * slot_bytes;
  const float tile_sums = p.row_groups * kBlockRows * round_up(tokens, 8);

  Cost cost;
  cost.memory = std::max(float(shape.row_blocks) * shape.k_steps * slot_bytes / (17.f * device.sm_count),
                         weight_bytes / ring_bytes * 1400);
  cost.loads = std::max((weight_bytes + x_bytes / p.multicast) / 45, x_bytes / x_in_flight * 900);
  cost.arithmetic = steps * p.row_groups * (kStepK / 16) * fragment;
  cost.epilogue = tile_sums / 24 / p.split + (p.k_groups > 1 ? 100 + tile_sums * p.k_groups / 16 : 0);
  if (p.split > 1) cost.epilogue += (device.has_clusters() ? 500 : 5000) + tile_sums / 4;
  cost.epilogue *= tiles;
  // With room for the next launch's blocks beside these, that one fills its ring early.
  cost.start = (tiles < plan.residency ? 3000 : 4200) +
               (p.workers < p.row_tiles * p.token_tiles ? 0 : 1500 * (tiles / together - 1));
  for (float* cycles : {&cost.memory, &cost.loads, &cost.arithmetic, &cost.epilogue, &cost.start})
    *cycles /= kCyclesPerUs;
  return cost;
}

}  // namespace humming
