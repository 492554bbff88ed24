#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

namespace humming {
namespace {

constexpr float kCyclesPerUs = 1800;
constexpr float kSecondKernelCycles = 4000;

// The time of things that overlap, but not perfectly: a little more than the longest.
template <class... Times>
float overlapped(Times... times) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt((sixth_power(times) + ...)));
}

// Instructions that a warp issues to decode one fragment of 16 rows x 16 columns.
float decode_instructions(const CodecSpec& codec) {
  const float core = codec.kind == CodecKind::kSymmetric ? 9 : codec.kind == CodecKind::kAffine ? 13 : 16.5f;
  const float expansion = codec.bits == field_bits(codec.bits) ? 0 : codec.bits == 3 ? 1.5f : 3;
  const float per_group = codec.kind == CodecKind::kAffine ? 8 : 4;
  return core + expansion + per_group * 16 / codec.span;
}

// How a launch's tiles fall on the SM that gets the most.
struct Load {
  float tiles, waves;  // a wave is as many tiles as are resident together
  float busy_tiles;    // fewer where the hardware evens out the SMs by handing out blocks as others end
  float cold;          // the share of blocks that find no room until the previous launch has left
  bool persistent;
};

Load busiest_sm(const Launch& launch, const DeviceProfile& device, const CostModel& c) {
  const Plan& plan = launch.plan;
  const float blocks = float(launch.params.row_tiles) * launch.params.token_tiles * launch.grid_y;
  const bool wide = Family(plan.family) == Family::kWgmma && is_wide(plan.tokens);
  // A cluster lies within one section of the chip, so large ones leave some SMs unused.
  constexpr int kUsableOf132[] = {132, 132, 117, 120, 110, 96, 105, 120};  // by the cluster's size
  const int sms = ceil_div(device.sm_count * kUsableOf132[launch.cluster - 1], 132);
  Load load{.tiles = std::ceil(blocks / sms), .persistent = wide && plan.split == 1};
  load.waves = std::ceil(load.tiles / plan.residency);
  if (load.persistent && load.waves > 1) load.tiles = load.waves * plan.residency;
  const bool evens_out = !wide && load.tiles > 1 && plan.residency > 1;
  load.busy_tiles = load.tiles - (evens_out ? c.evening_out * (load.tiles - blocks / sms) : 0);
  // Blocks move in while the previous launch leaves, so an SM that is free early fills all its room.
  if (device.has_clusters() && load.tiles < plan.residency) {
    load.busy_tiles = std::max(load.busy_tiles, load.tiles + (load.tiles > 1 ? c.piling_up : c.piling_up_alone) - 0.5f);
  }
  load.cold = device.has_clusters() ? std::clamp(2 - plan.residency * device.sm_count / blocks, 0.f, 1.f) : 1;
  return load;
}

}  // namespace

float Cost::total_us() const { return overlapped(memory, start + overlapped(loads, arithmetic) + epilogue); }

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device, const CostModel& c) {
  const Plan& plan = launch.plan;
  const Load load = busiest_sm(launch, device, c);
  const bool wgmma = Family(plan.family) == Family::kWgmma;
  const int tokens = std::min(plan.tokens, shape.m), slot_bytes = slot_layout(shape.format).bytes();
  const float rounds = ceil_div(launch.params.steps_per_split, plan.k_groups), steps = rounds * plan.k_groups;
  const float weight_bytes = steps * plan.row_groups * slot_bytes, x_bytes = steps * tokens * kStepK * 2;

  const float decode = c.per_instruction * decode_instructions(kCodecs[launch.codec].spec), width = plan.tokens;
  const float shared = wgmma ? overlapped(decode + c.wgmma_shared + c.wgmma_shared_per_token * width, width / 2)
                             : decode + c.mma_shared + c.mma_shared_per_token * width;
  const float alone =
      decode + (wgmma ? c.wgmma_alone + c.wgmma_alone_per_token * width : c.mma_alone + c.mma_alone_per_token * width);
  const float warps = plan.row_groups * plan.k_groups * (wgmma ? 1 : 0.5f);
  const float fragments = steps * plan.row_groups * (kStepK / 16);
  float arithmetic = fragments * overlapped(load.busy_tiles * shared, load.waves * alone / warps);
  if (plan.residency > 2) arithmetic *= 1 + c.crowding;
  arithmetic += c.per_byte * load.tiles * (weight_bytes + x_bytes * (plan.multicast > 1 ? 0.75f : 1));

  const float x_rounds = wgmma ? rounds * 2 / wgmma_stage_chunks(plan.tokens) : rounds;
  const float loads =
      overlapped(load.busy_tiles * (weight_bytes / c.weight_rate + x_bytes / plan.multicast / c.l2_rate),
                 load.waves * x_rounds * c.l2_latency / std::max(plan.x_stages - 1, 1),
                 load.waves * rounds * c.memory_latency / std::max(plan.weight_stages - 1, 1));

  const float sums = plan.row_groups * kBlockRows * round_up(tokens, 8);
  float epilogue = load.tiles * sums / c.store_rate / plan.split + load.waves * c.per_k_group * (plan.k_groups - 1);
  if (plan.split > 1) epilogue += load.tiles * sums * c.per_exchanged_sum + load.waves * c.per_exchange;
  if (plan.split > launch.params.cluster_split) epilogue += kSecondKernelCycles;

  float start = c.start + c.cold_start * load.cold + (wgmma ? 0 : c.mma_start) +
                (load.persistent ? 0 : c.next_wave * (load.waves - 1));
  start += plan.multicast > 1   ? c.multicast_start
           : launch.cluster > 2 ? c.cluster_start
           : launch.cluster > 1 ? c.pair_start
                                : 0;

  const float all_weights = float(shape.row_blocks) * shape.k_steps * slot_bytes;
  const float memory = all_weights / (c.memory_rate * device.sm_count) + c.memory_start + epilogue * load.cold;
  return {memory / kCyclesPerUs, loads / kCyclesPerUs, arithmetic / kCyclesPerUs, epilogue / kCyclesPerUs,
          start / kCyclesPerUs};
}

}  // namespace humming
