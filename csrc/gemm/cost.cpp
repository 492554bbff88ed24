// The constants are cycles of an SM, fitted to an H200's timings of forced plans (benchmarks/sweep.py). Other GPUs use
// the same ones with their own SM count and memory, which ranks their launches but does not predict their times.
#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

namespace humming {
namespace {

constexpr float kCyclesPerUs = 1800;
constexpr float kMemoryRate = 22, kL2Rate = 96;  // bytes per cycle and SM
constexpr float kMemoryLatency = 560, kL2Latency = 1100;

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

Load busiest_sm(const Launch& launch, const DeviceProfile& device) {
  const Plan& plan = launch.plan;
  const float blocks = float(launch.params.row_tiles) * launch.params.token_tiles * launch.grid_y;
  const bool wide = Family(plan.family) == Family::kWgmma && is_wide(plan.tokens);
  // A cluster lies within one section of the chip, so large ones leave some SMs unused.
  const int sms = launch.cluster > 2 ? ceil_div(device.sm_count * 10, 11) : device.sm_count;
  Load load{.tiles = std::ceil(blocks / sms), .persistent = wide && plan.split == 1};
  load.waves = std::ceil(load.tiles / plan.residency);
  if (load.persistent && load.waves > 1) load.tiles = load.waves * plan.residency;
  const bool evens_out = !wide && load.tiles > 1 && plan.residency > 1;
  load.busy_tiles = load.tiles - (evens_out ? 0.53f * (load.tiles - blocks / sms) : 0);
  load.cold = device.has_clusters() ? std::clamp(2 - plan.residency * device.sm_count / blocks, 0.f, 1.f) : 1;
  return load;
}

}  // namespace

float Cost::total_us() const { return overlapped(memory, start + overlapped(loads, arithmetic) + epilogue); }

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  const Plan& plan = launch.plan;
  const Load load = busiest_sm(launch, device);
  const bool wgmma = Family(plan.family) == Family::kWgmma;
  const int tokens = std::min(plan.tokens, shape.m), slot_bytes = slot_layout(shape.format).bytes();
  const float rounds = ceil_div(launch.params.steps_per_split, plan.k_groups), steps = rounds * plan.k_groups;
  const float weight_bytes = steps * plan.row_groups * slot_bytes, x_bytes = steps * tokens * kStepK * 2;

  // A fragment's cycles on one of the SM's four schedulers, when other warps fill the gaps and when none do.
  const float decode = decode_instructions(kCodecs[launch.codec].spec), width = plan.tokens;
  const float shared = wgmma ? overlapped(decode + 14 + 0.35f * width, width / 2) : decode + 6.0f + 1.0f * width;
  const float alone = decode + (wgmma ? 30 + 0.3f * width : 16 + 1.2f * width);
  const float warps = plan.row_groups * plan.k_groups * (wgmma ? 1 : 0.5f);
  const float fragments = steps * plan.row_groups * (kStepK / 16);
  float arithmetic = fragments * overlapped(load.busy_tiles * shared, load.waves * alone / warps);
  if (plan.residency > 2) arithmetic *= 1.02f;  // many small blocks land less evenly
  // At the power limit, every byte moved slows the clock.
  arithmetic += 0.0015f * load.tiles * (weight_bytes + x_bytes * (plan.multicast > 1 ? 0.75f : 1));

  const float x_rounds = wgmma ? rounds * 2 / wgmma_stage_chunks(plan.tokens) : rounds;
  const float loads = overlapped(load.tiles * (weight_bytes + x_bytes / plan.multicast) / kL2Rate,
                                 load.waves * x_rounds * kL2Latency / std::max(plan.x_stages - 1, 1),
                                 load.waves * rounds * kMemoryLatency / std::max(plan.weight_stages - 1, 1));

  const float sums = plan.row_groups * kBlockRows * round_up(tokens, 8);
  float epilogue = load.tiles * sums / 42 / plan.split + load.waves * 42 * (plan.k_groups - 1);
  if (plan.split > 1) epilogue += load.tiles * sums * 0.1f + load.waves * 410;
  if (plan.split > launch.params.cluster_split) epilogue += 4000;  // a second kernel

  float start = 2700 + 2100 * load.cold + (wgmma ? 0 : 2000) + (load.persistent ? 0 : 3400 * (load.waves - 1));
  start += plan.multicast > 1 ? 240 : launch.cluster > 2 ? 900 : 0;

  const float all_weights = float(shape.row_blocks) * shape.k_steps * slot_bytes;
  const float memory = all_weights / (kMemoryRate * device.sm_count) + 5500 + epilogue * load.cold;
  return {memory / kCyclesPerUs, loads / kCyclesPerUs, arithmetic / kCyclesPerUs, epilogue / kCyclesPerUs,
          start / kCyclesPerUs};
}

}  // namespace humming
