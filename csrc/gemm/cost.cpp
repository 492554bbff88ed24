#include "gemm/cost.h"

#include <algorithm>
#include <cmath>

#include "gemm/rings.h"

namespace humming {
namespace {

constexpr float kCyclesPerUs = 1800;
constexpr float kSecondKernelCycles = 4000;
constexpr float kRaggedStoreRate = 1.5f;  // outputs per cycle that an upright tile stores one by one

// The time of things that overlap, but not perfectly: a little more than the longest.
template <class... Times>
float overlapped(Times... times) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt((sixth_power(times) + ...)));
}

// Instructions that a warp issues to decode one fragment.
float decode_instructions(const CodecSpec& codec) {
  const float expansion = codec.bits == field_bits(codec.bits) ? 0 : codec.bits == 3 ? 1.5f : 3;
  if (codec.kind == CodecKind::kAnyBytes) return 32 + 2 * expansion;
  if (codec.kind == CodecKind::kFoldedMxfp4) return 21;
  if (codec.gives_bytes()) return codec.bits == 8 ? 3 : codec.kind == CodecKind::kInt4AsInt8 ? 9 : 17;
  const float core = codec.kind == CodecKind::kSymmetric ? 9 : codec.kind == CodecKind::kAffine ? 13 : 16.5f;
  const float per_group = codec.kind == CodecKind::kAffine ? 8 : 4;
  const float loads = codec.layout == Layout::kPacked ? 0 : codec.layout == Layout::kMarlin ? 1 : 24;
  return core + expansion + loads + per_group * 16 / codec.span;
}

// The tiles along the tokens. For experts these are expectations under random routing.
struct TokenTiles {
  float count, tokens, width;  // in all; of one; and that its instructions multiply
  float weights;               // that are read
};

TokenTiles token_tiles(const Launch& launch, const GemmShape& shape) {
  const float most = shape.block_size ? std::min(launch.plan.tokens, shape.block_size) : launch.plan.tokens;
  const float step = kTiles[launch.tile].width_step;
  if (!shape.experts) return {float(launch.params.token_tiles), float(launch.params.tile_tokens), most, 1};
  const float used = std::clamp(shape.experts * -std::expm1(-1.f * shape.m / shape.experts), 1.f, 1.f * shape.m);
  const float mean = shape.m / used, spread = std::sqrt(mean - 0.99f);
  float tiles = 0;
  for (float deviations : {-1.3f, -0.5f, 0.f, 0.5f, 1.3f})
    tiles += std::ceil(std::max(mean + deviations * spread, 1.f) / most) / 5;
  return {used * tiles, mean / tiles, std::max(std::min(mean / tiles + step / 2, most), step), used};
}

// How a launch's tiles fall on the SM that gets the most.
struct Load {
  float tiles, waves;             // a wave is as many tiles as are resident together
  float busy_tiles;               // with those that pile up beyond its share
  float mean_tiles;               // of all SMs
  float cold;                     // the share of blocks that find no room until the previous launch has left
  float last_blocks, last_share;  // those left over once all SMs have had as many, and their share of the work
  bool persistent;
};

Load busiest_sm(const Launch& launch, const GemmShape& shape, float token_tiles, const DeviceProfile& device,
                const CostModel& c) {
  const Plan& plan = launch.plan;
  const Variant variant(launch.codec, launch.tile);
  const float blocks = launch.params.row_tiles * token_tiles * launch.grid_y;
  // A cluster lies within one section of the chip, so large ones leave some SMs unused.
  constexpr int kUsableOf132[] = {132, 132, 117, 120, 110, 96, 105, 120};  // by the cluster's size
  const int sms = ceil_div(device.sm_count * kUsableOf132[launch.cluster - 1], 132);
  Load load{.tiles = std::ceil(blocks / sms), .persistent = variant.persistent() && plan.split == 1};
  load.last_blocks = blocks - (load.tiles - 1) * sms, load.last_share = load.last_blocks / blocks;
  const bool count_varies = variant.tile.for_experts() && blocks > 2 * sms;
  if (count_varies) load.tiles = blocks / sms + 0.5f, load.last_share = 0;
  load.waves = std::ceil(load.tiles / plan.residency);
  if (load.persistent && load.waves > 1 && !variant.tile.for_experts()) load.tiles = load.waves * plan.residency;
  load.busy_tiles = load.tiles, load.mean_tiles = blocks / device.sm_count;
  // Blocks move in while the previous launch leaves, so an SM that is free early fills all its room.
  if (device.has_clusters() && variant.tile.for_experts()) {
    const float spare = std::ceil(blocks / sms / plan.residency) * plan.residency - std::ceil(blocks / sms);
    load.busy_tiles +=
        spare * (load.waves > 1 ? c.expert_piling_up / load.waves : c.expert_piling_up_alone * load.mean_tiles);
  } else if (device.has_clusters() && load.tiles < plan.residency) {
    const bool has_helper = variant.codec.gives_bytes() && !launch.params.quantizes;
    const bool is_crowded = has_helper && !shares_sms_with_quantizer(launch, shape);
    const float more = load.tiles > 1 ? c.piling_up : is_crowded ? c.byte_piling_up : c.piling_up_alone;
    load.busy_tiles += std::max(more - 0.5f + (launch.cluster > 2 ? c.cluster_piling_up : 0), 0.f);
  }
  load.cold = device.has_clusters() ? std::clamp(2 - plan.residency * device.sm_count / blocks, 0.f, 1.f) : 1;
  return load;
}

// Cycles for a fragment on one of the SM's four schedulers: when other warps fill the gaps, and alone.
struct FragmentCycles {
  float shared, alone;
};

FragmentCycles fragment_cycles(const Launch& launch, const Format& format, float width, const DeviceProfile& device,
                               const CostModel& c) {
  const Variant variant(launch.codec, launch.tile);
  if (variant.upright()) {
    const float cycles = width * (c.upright_per_token + c.upright_narrow / launch.plan.row_groups);
    return {cycles, cycles + c.upright_alone / launch.plan.row_groups};
  }
  float work = c.per_instruction * decode_instructions(variant.codec), waiting = 0;
  if (variant.codec.promotes()) {
    const float passes = kStepK / span_of(format);
    work += passes * width * (launch.params.x_groups ? c.group_promotion_per_token : c.promotion_per_token);
    waiting = passes * c.promotion_wait * std::ceil(width / variant.part_tokens());
  }
  if (variant.tile.for_experts()) {
    const float gathering = launch.params.x_groups ? c.gathering_with_scales : c.gathering_per_token;
    work += width * gathering / launch.plan.row_groups, waiting += c.expert_wait;
  }
  if (!variant.wgmma()) {
    if (format.input.is_fp8() && device.has_wgmma()) work += 3 * width;  // Hopper widens the operands to fp16
    return {work + c.mma_shared + c.mma_shared_per_token * width, work + c.mma_alone + c.mma_alone_per_token * width};
  }
  const float fixed = variant.codec.gives_bytes() ? c.byte_wgmma_shared : c.wgmma_shared;
  return {overlapped(work + fixed + c.wgmma_shared_per_token * width, width / 2),
          work + waiting + c.wgmma_alone + c.wgmma_alone_per_token * width};
}

// What a tile reads from shared memory in one k step. Each team reads all of the operand that it shares.
float step_reads(const Launch& launch, int slot_bytes, float width) {
  const Variant variant(launch.codec, launch.tile);
  const int groups = launch.plan.row_groups, step_bytes = variant.codec.step_bytes();
  if (variant.upright()) return width * (1 + groups) * step_bytes;
  return groups * (slot_bytes + width * step_bytes * (variant.wgmma() ? 1 : 2));
}

// Of a block, on each of the SM's four schedulers.
float consumer_warps(const Launch& launch) {
  return launch.params.teams_abreast * launch.plan.k_groups * (kTiles[launch.tile].wgmma() ? 1 : 0.5f);
}

float start_cycles(const Launch& launch, const GemmShape& shape, const Load& load, float width, const CostModel& c) {
  const Plan& plan = launch.plan;
  const Variant variant(launch.codec, launch.tile);
  const float warps = consumer_warps(launch);
  float cycles =
      c.start + c.start_per_warp * warps + c.start_per_token * width + c.start_per_stage * plan.weight_stages;
  cycles += c.cold_start * load.cold + (variant.wgmma() ? 0 : c.mma_start);
  cycles += load.persistent ? 0 : c.next_wave * (load.waves - 1);
  cycles += plan.multicast > 1 ? c.multicast_start : launch.cluster > 2 ? c.cluster_start * launch.cluster : 0;
  if (shares_sms_with_quantizer(launch, shape)) cycles += c.sharing_per_warp * (warps - 1);
  if (!shape.experts) return cycles + (launch.params.token_tiles > 1 ? c.rereading_start : 0);
  return cycles + (variant.wide() ? c.expert_wide_start : c.expert_start_per_block * load.busy_tiles / load.waves);
}

float quantizing_cycles(const Launch& launch, const GemmShape& shape, const CostModel& c) {
  if (!shape.format.input.is_quantized()) return 0;
  if (!launch.params.quantizes) return c.quantizing_launch;
  const float measured_steps = shape.format.input.scale == InputScale::kToken ? shape.k_steps : 0;
  const float steps =
      (launch.params.steps_per_split + measured_steps / 4) / (launch.plan.row_groups * launch.plan.k_groups);
  return shape.m * (c.quantizing_per_token + c.quantizing_per_step * steps);
}

}  // namespace

float Cost::total_us() const { return overlapped(memory, start + overlapped(loads, arithmetic) + epilogue); }

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device, const CostModel& c) {
  const Plan& plan = launch.plan;
  const Variant variant(launch.codec, launch.tile);
  const TokenTiles along = token_tiles(launch, shape);
  const Load load = busiest_sm(launch, shape, along.count, device, c);
  const int slot_bytes = slot_layout(shape.format).bytes(), step_bytes = variant.codec.step_bytes();
  const float rounds = ceil_div(launch.params.steps_per_split, plan.k_groups), steps = rounds * plan.k_groups;
  const float weight_bytes = steps * plan.row_groups * slot_bytes, x_bytes = steps * along.tokens * step_bytes;

  const FragmentCycles cycles = fragment_cycles(launch, shape.format, along.width, device, c);
  const float fragments = steps * plan.row_groups * (step_bytes / kFragmentBytes);
  const float shared_bytes = weight_bytes + x_bytes + steps * step_reads(launch, slot_bytes, along.width);
  float arithmetic = overlapped(fragments * load.busy_tiles * cycles.shared,
                                fragments * load.waves * cycles.alone / consumer_warps(launch),
                                load.busy_tiles * shared_bytes / c.shared_rate);
  arithmetic *= 1 - c.idle_boost * (1 - load.mean_tiles / load.tiles);
  arithmetic += c.per_byte * load.mean_tiles * (weight_bytes + x_bytes * (plan.multicast > 1 ? 0.75f : 1));

  const float x_rounds = launch.params.quantizes ? 0 : rounds * step_bytes / kLineBytes / variant.stage_lines();
  const float loads = overlapped(load.busy_tiles * weight_bytes / c.weight_rate,
                                 load.busy_tiles * (weight_bytes + x_bytes) / c.intake_rate,
                                 load.waves * x_rounds * c.l2_latency / std::max(plan.x_stages - 1, 1),
                                 load.waves * rounds * c.memory_latency / std::max(plan.weight_stages - 1, 1));

  const float sums = plan.row_groups * kBlockRows * 8 * std::ceil(along.tokens / 8);
  const float store_rate = variant.upright() && shape.ragged ? kRaggedStoreRate : c.store_rate;
  float epilogue = load.tiles * sums / store_rate / plan.split;
  epilogue +=
      load.tiles * sums * (1 - 1.f / plan.split) * (variant.upright() ? c.per_upright_sum : c.per_exchanged_sum);
  if (load.tiles > 1 && plan.residency > 1) epilogue *= c.epilogue_exposed;
  if (plan.split > launch.params.cluster_split) epilogue += kSecondKernelCycles;

  const float quantizing = quantizing_cycles(launch, shape, c);
  const float start =
      start_cycles(launch, shape, load, along.width, c) + quantizing * (launch.params.quantizes ? load.waves : 1);

  const float all_weights = along.weights * shape.row_blocks * shape.k_steps * slot_bytes;
  const float gaps = c.expert_streams / plan.row_groups + c.expert_gaps / plan.residency;
  const float streams = shape.experts && load.waves > 1 ? 1 + gaps : 1;
  // An expert's weights wait for its routing, and under mma.sync for each block to look its tile up.
  const float delay =
      quantizing * c.quantizing_exposed + (shape.experts ? start - c.start + (variant.wgmma() ? 0 : c.next_wave) : 0);
  // Memory serves all SMs alike, so the last blocks may be too few to keep it busy.
  const float rate = c.memory_rate * device.sm_count, last_rate = std::min(rate, c.weight_rate * load.last_blocks);
  const float memory = streams * all_weights * ((1 - load.last_share) / rate + load.last_share / last_rate) +
                       (load.busy_tiles - load.tiles) * weight_bytes / c.weight_rate + c.memory_start +
                       epilogue * load.cold + delay;
  return {memory / kCyclesPerUs, loads / kCyclesPerUs, arithmetic / kCyclesPerUs, epilogue / kCyclesPerUs,
          start / kCyclesPerUs};
}

}  // namespace humming
