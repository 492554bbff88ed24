#include "planner/cost.h"

#include <algorithm>
#include <cmath>

#include "planner/pipelines.h"

namespace humming {
namespace {

constexpr float kCyclesPerUs = 1800;
constexpr float kSecondKernelCycles = 4000;
constexpr float kCutBlocks = 1.25f;
constexpr float kRaggedStoreRate = 1.5f;  // outputs per cycle that an SS tile stores one by one

// The time of things that overlap, but not perfectly: a little more than the longest.
template <class... Times>
float overlapped(Times... times) {
  const auto sixth_power = [](double x) { return x * x * x * x * x * x; };
  return std::cbrt(std::sqrt((sixth_power(times) + ...)));
}

// Instructions that a warp issues to decode one fragment.
float decode_instructions(const KernelConfig& config, const Format& format) {
  const CodecSpec& codec = config.codec;
  const float expansion = codec.bits == field_bits(codec.bits) ? 0 : codec.bits == 3 ? 1.5f : 3;
  if (codec.kind == CodecKind::kAnyA8) return 22 + 2 * expansion + 8.f * 32 / promotion_interval(format);
  if (codec.kind == CodecKind::kFoldedMxfp4) return 21;
  if (codec.is_a8()) return codec.bits == 8 ? 3 : codec.kind == CodecKind::kInt4AsInt8 ? 9 : 17;
  const float core = codec.kind == CodecKind::kSymmetric ? 9 : codec.kind == CodecKind::kAffine ? 13 : 16.5f;
  const float per_group = codec.kind == CodecKind::kAffine ? 8 : 4;
  const float loads = codec.layout == Layout::kPacked ? 0 : codec.layout == Layout::kMarlin ? 1 : 24;
  const bool knows_group = config.family == Family::kRs && !config.grouped && codec.layout == Layout::kPacked;
  const int group = knows_group && codec.group == 16 ? tile_layout(format).group : codec.group;
  return core + expansion + loads + per_group * 16 / group;
}

// The tiles along the tokens. For experts these are expectations under random routing.
struct MTiles {
  float count, tokens, width;  // in all; of one; and that its instructions multiply
  float weights;               // that are read
};

MTiles m_tiles(const Launch& launch, const GemmShape& shape) {
  const float most = shape.block_size ? std::min(launch.plan.block_m, shape.block_size) : launch.plan.block_m;
  const float step = launch.config.m_step;
  const int tokens = launch.params.tile.tokens;
  if (!shape.experts)
    return {float(launch.params.schedule.m_tiles), float(tokens), float(launch.config.width_for(tokens)), 1};
  if (shape.block_size == 1) return {float(shape.m), 1, step, float(shape.m)};
  const float used = std::clamp(shape.experts * -std::expm1(-1.f * shape.m / shape.experts), 1.f, 1.f * shape.m);
  const float mean = shape.m / used, spread = std::sqrt(mean - 0.99f);
  float tiles = 0;
  for (float deviations : {-1.3f, -0.5f, 0.f, 0.5f, 1.3f})
    tiles += std::ceil(std::max(mean + deviations * spread, 1.f) / most) / 5;
  return {used * tiles, mean / tiles, std::max(std::min(mean / tiles + step / 2, most), step), used};
}

// How a launch's tiles fall on the SM that gets the most.
struct Load {
  float tiles, waves;           // a wave is as many tiles as are resident together
  float busy_tiles;             // with those that pile up beyond its share
  float mean_tiles;             // of all SMs
  float cold;                   // the share of CTAs that find no room until the previous launch has left
  float last_ctas, last_share;  // those left over once all SMs have had as many, and their share of the work
  bool persistent;
};

Load busiest_sm(const Launch& launch, const GemmShape& shape, float m_tiles, const DeviceProfile& device,
                const CostModel& c) {
  const Plan& plan = launch.plan;
  const KernelConfig& config = launch.config;
  const float ctas = launch.params.schedule.n_tiles * m_tiles * launch.grid_y;
  // A cluster lies within one section of the chip, so large ones leave some SMs unused.
  constexpr int kUsableOf132[] = {132, 132, 117, 120, 110, 96, 105, 120};  // by the cluster's size
  const int sms = ceil_div(device.sm_count * kUsableOf132[launch.cluster - 1], 132);
  Load load{.tiles = std::ceil(ctas / sms), .persistent = config.persistent && plan.splits == 1};
  load.last_ctas = ctas - (load.tiles - 1) * sms;
  load.last_share = load.last_ctas / ctas;
  const bool count_varies = config.grouped && ctas > 2 * sms;
  if (count_varies) {
    load.tiles = ctas / sms + 0.5f;
    load.last_share = 0;
  }
  load.waves = std::ceil(load.tiles / plan.occupancy);
  if (load.persistent && load.waves > 1 && !config.grouped) load.tiles = load.waves * plan.occupancy;
  if (const StreamKParams& stream = launch.params.stream_k; stream.cut_tiles) {
    load.waves -= 1 - float(stream.head_k_blocks) / shape.k_blocks;
    load.tiles = load.waves * plan.occupancy;
    load.last_share = 0;
  }
  load.busy_tiles = load.tiles;
  load.mean_tiles = ctas / device.sm_count;
  // CTAs move in while the previous launch leaves, so an SM that is free early fills all its room.
  if (device.has_clusters() && config.grouped) {
    const float spare = std::ceil(ctas / sms / plan.occupancy) * plan.occupancy - std::ceil(ctas / sms);
    load.busy_tiles +=
        spare * (load.waves > 1 ? c.expert_piling_up / load.waves : c.expert_piling_up_alone * load.mean_tiles);
  } else if (device.has_clusters() && load.tiles < plan.occupancy && plan.stream_k == 1) {
    const bool follows_quantizer = config.codec.is_a8() && !launch.params.x.quantizes;
    const bool is_crowded = follows_quantizer && !shares_sms_with_quantizer(launch, shape);
    const float more = load.tiles > 1 ? c.piling_up : is_crowded ? c.a8_piling_up : c.piling_up_alone;
    load.busy_tiles += std::max(more - 0.5f + (launch.cluster > 2 ? c.cluster_piling_up : 0), 0.f);
  }
  load.cold = device.has_clusters() ? std::clamp(2 - plan.occupancy * device.sm_count / ctas, 0.f, 1.f) : 1;
  return load;
}

// Cycles for a fragment on one of the SM's four schedulers: when other warps fill the gaps, and alone.
struct FragmentCycles {
  float shared, alone;
};

FragmentCycles fragment_cycles(const Launch& launch, const Format& format, float width, const DeviceProfile& device,
                               const CostModel& c) {
  const KernelConfig& config = launch.config;
  if (config.family == Family::kSs) {
    const float cycles = width * (c.ss_per_token + c.ss_narrow / launch.plan.row_blocks);
    return {cycles, cycles + c.ss_alone / launch.plan.row_blocks};
  }
  if (config.family == Family::kBlockScaled) {  // from its instructions and published rates; no timing is behind this
    constexpr float kMmaCycles = 16;
    // Decoding follows a barrier, so only another CTA can keep the tensor cores busy meanwhile.
    const float multiplying = kMmaCycles * width / 8, decoding = config.codec.takes_codes() ? 128 : 32;
    const int warps = launch.params.tile.consumer_warps * launch.plan.occupancy;
    const float unevenness = float(round_up(warps, 4)) / warps;  // Each scheduler has tensor cores of its own.
    const int ctas = std::min(launch.plan.occupancy, ceil_div(warps, 4));  // that share a scheduler
    return {unevenness * multiplying + decoding / ctas, multiplying + decoding};
  }
  float work = c.per_instruction * decode_instructions(config, format), waiting = 0;
  if (config.codec.promotes()) {
    const float passes = kBlockK / promotion_interval(format);
    const float per_token = launch.params.x.groups ? c.group_promotion_per_token : c.promotion_per_token;
    work += passes * width * per_token * (config.codec.kind == CodecKind::kAnyA8 ? c.generic_promotion : 1);
    waiting = passes * c.promotion_wait * std::ceil(width / config.partial_m);
  }
  if (config.codec.scales_operands()) {
    work += c.lookup * (config.codec.kind == CodecKind::kAnyA8 ? 2 : 1);
    waiting += c.lookup_wait;
  }
  if (config.grouped && config.codec.promotes())
    waiting += c.expert_promotion_wait * std::ceil(width / config.partial_m);
  if (!config.grouped && !config.codec.promotes() && width < config.block_m) waiting += c.drain_wait;
  if (config.grouped) {
    const float gathering = launch.params.x.groups ? c.gathering_with_scales : c.gathering_per_token;
    work += width * gathering / launch.plan.row_blocks;
    waiting += c.expert_wait;
  }
  if (!config.uses_wgmma()) {
    if (format.input.is_fp8() && device.has_wgmma()) work += 3 * width;  // Hopper widens the operands to fp16
    return {work + c.mma_shared + c.mma_shared_per_token * width, work + c.mma_alone + c.mma_alone_per_token * width};
  }
  const float fixed = config.codec.is_a8() ? c.a8_wgmma_shared : c.wgmma_shared;
  return {overlapped(work + fixed + c.wgmma_shared_per_token * width, width / 2),
          work + waiting + c.wgmma_alone + c.wgmma_alone_per_token * width};
}

// What a tile reads from shared memory in one k-block. Each consumer reads all of the operand that it shares.
float k_block_reads(const Launch& launch, int tile_bytes, float width) {
  const KernelConfig& config = launch.config;
  const int groups = launch.plan.row_blocks, k_block_bytes = config.codec.k_block_bytes();
  if (config.family == Family::kSs) return width * (1 + groups) * k_block_bytes;
  return groups * (tile_bytes + width * k_block_bytes * (config.uses_wgmma() ? 1 : 2));
}

// Of a CTA, on each of the SM's four schedulers.
float consumer_warps(const Launch& launch) { return launch.params.tile.consumer_warps / 4.f; }

float start_cycles(const Launch& launch, const GemmShape& shape, const Load& load, float width, const CostModel& c) {
  const Plan& plan = launch.plan;
  const KernelConfig& config = launch.config;
  const float warps = consumer_warps(launch);
  float cycles =
      c.start + c.start_per_warp * warps + c.start_per_token * width + c.start_per_stage * plan.weight_stages;
  cycles += c.cold_start * load.cold + (config.uses_wgmma() ? 0 : c.mma_start);
  cycles += load.persistent ? 0 : c.next_wave * (load.waves - 1);
  cycles += plan.multicast > 1 ? c.multicast_start : launch.cluster > 2 ? c.cluster_start * launch.cluster : 0;
  if (shares_sms_with_quantizer(launch, shape)) cycles += c.sharing_per_warp * (warps - 1);
  if (plan.stream_k > 1) cycles += c.stream_k_start;
  if (!shape.experts && plan.occupancy == 3) cycles += c.thirds_start;
  if (!shape.experts) return cycles + (launch.params.schedule.m_tiles > 1 ? c.rereading_start : 0);
  return cycles + (config.is_wide() ? c.expert_wide_start : c.expert_start_per_cta * load.busy_tiles / load.waves);
}

float quantizing_cycles(const Launch& launch, const GemmShape& shape, const Load& load, const CostModel& c) {
  if (!shape.format.input.is_rounded()) return 0;
  if (!launch.params.x.quantizes) return c.quantizing_launch;
  const float measured_k_blocks = shape.format.input.scale == InputScale::kToken ? shape.k_blocks : 0;
  const float k_blocks =
      (launch.params.schedule.split_k_blocks + measured_k_blocks / 4) / (launch.plan.row_blocks * launch.plan.k_slices);
  const float crowding = 1 + c.quantizing_crowding * (load.tiles / load.waves - 1);
  return shape.m * (c.quantizing_per_token + c.quantizing_per_k_block * k_blocks) * crowding;
}

// A launch of its own for the norm, unless the GEMM or a quantizer applies it.
float norm_cycles(const Launch& launch, const GemmShape& shape, const CostModel& c) {
  return shape.has_norm && !launch.prepares_inputs && !shape.format.input.is_rounded() ? c.quantizing_launch : 0;
}

Cost gemv_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device, const CostModel& c) {
  const GemvParams& gemv = launch.params.gemv;
  const PipelineLayout& pipeline = launch.params.shared.weights;
  const TileLayout packed = tile_layout(shape.format);
  const int tiles = gemv.cta_tiles + (gemv.longer_ctas > 0), batches = ceil_div(tiles, gemv.batch_tiles);
  const float rounds = gemv.rounds;
  const int ctas = ceil_div(int64_t{launch.grid_x} * shape.m, device.sm_count);  // of an SM
  const int waves = ceil_div(ctas, launch.plan.occupancy);

  // The cycles of one warp for each of its k-blocks, if it had a scheduler to itself and never waited.
  const float stage = c.gemv_stage + (shape.experts ? c.expert_gemv_stage : 0) + c.gemv_per_bit * packed.bits +
                      (packed.group < kHalfK ? c.gemv_second_pass : 0);
  const float round = tiles * stage + batches * c.gemv_digits;
  const float arithmetic = overlapped(ctas * shape.k_blocks * round / 4, waves * rounds * round * c.gemv_alone);

  const float loads = overlapped(ctas * tiles * rounds * pipeline.stage_bytes / c.weight_rate,
                                 waves * tiles * rounds * c.gemv_latency / pipeline.stages);

  // SMs that a launch leaves empty take two CTAs of the next one.
  const bool piles_up = launch.plan.occupancy > 1 && (shape.experts || launch.grid_x < device.sm_count);
  const float busiest = 1 + piles_up * (shape.experts ? c.expert_gemv_piling_up / ctas : c.gemv_piling_up);
  // Each place in a caller's block of routes gets its CTAs, although most places are empty.
  const float lookups =
      !shape.experts ? 0 : c.expert_gemv_lookup * std::max(shape.block_size, 1) + c.expert_gemv_per_cta * ctas;
  const float cold = launch.plan.occupancy > 1 ? 0
                     : shape.experts           ? c.expert_gemv_cold_start
                                               : c.gemv_cold_start,
              norm = norm_cycles(launch, shape, c);

  // Memory idles between two batches, and whenever a short pipeline is full.
  const float all_weights = 1.f * shape.m * shape.row_blocks * shape.k_blocks * packed.bytes();
  const float streaming =
      all_weights / (c.gemv_memory_rate * device.sm_count) * (1 + c.gemv_gaps / (pipeline.stages * pipeline.stages));
  const float memory =
      streaming + c.gemv_memory_start + (batches - 1) * c.gemv_batch_gap + cold + lookups + norm * c.quantizing_exposed;
  return {memory / kCyclesPerUs, loads / kCyclesPerUs, busiest * arithmetic / kCyclesPerUs,
          batches * c.gemv_batch / kCyclesPerUs, (c.gemv_start + cold + lookups + norm) / kCyclesPerUs};
}

}  // namespace

float Cost::total_us() const { return overlapped(memory, start + overlapped(loads, arithmetic) + epilogue); }

Cost estimate_cost(const Launch& launch, const GemmShape& shape, const DeviceProfile& device, const CostModel& c) {
  const Plan& plan = launch.plan;
  const KernelConfig& config = launch.config;
  if (config.family == Family::kGemv) return gemv_cost(launch, shape, device, c);
  const MTiles along = m_tiles(launch, shape);
  const Load load = busiest_sm(launch, shape, along.count, device, c);
  const int tile_bytes = tile_layout(shape.format).bytes(), k_block_bytes = config.codec.k_block_bytes();
  const float rounds = ceil_div(launch.params.schedule.split_k_blocks, plan.k_slices),
              k_blocks = rounds * plan.k_slices;
  const float weight_bytes = k_blocks * plan.row_blocks * tile_bytes, x_bytes = k_blocks * along.tokens * k_block_bytes;

  const FragmentCycles cycles = fragment_cycles(launch, shape.format, along.width, device, c);
  const float fragments = k_blocks * plan.row_blocks * (k_block_bytes / kFragmentBytes);
  const float shared_bytes = weight_bytes + x_bytes + k_blocks * k_block_reads(launch, tile_bytes, along.width);
  float arithmetic = overlapped(fragments * load.busy_tiles * cycles.shared,
                                fragments * load.waves * cycles.alone / consumer_warps(launch),
                                load.busy_tiles * shared_bytes / c.shared_rate);
  arithmetic *= 1 - c.idle_boost * (1 - load.mean_tiles / load.tiles);
  arithmetic += c.per_byte * load.mean_tiles * (weight_bytes + x_bytes * (plan.multicast > 1 ? 0.75f : 1));

  const float x_rounds = launch.params.x.quantizes ? 0 : rounds * config.x_stages_per_k_block();
  const float loads = overlapped(load.busy_tiles * weight_bytes / c.weight_rate,
                                 load.busy_tiles * (weight_bytes + x_bytes) / c.intake_rate,
                                 load.waves * x_rounds * c.l2_latency / std::max(plan.x_stages - 1, 1),
                                 load.waves * rounds * c.memory_latency / std::max(plan.weight_stages - 1, 1));

  const float outputs = plan.row_blocks * kBlockRows * 8 * std::ceil(along.tokens / 8);
  const float store_rate = config.family == Family::kSs && shape.ragged ? kRaggedStoreRate : c.store_rate;
  float epilogue = std::ceil(load.tiles) * outputs / store_rate / plan.splits;
  epilogue += outputs * (plan.stream_k - 1) * c.stream_k_reduction;
  epilogue +=
      load.tiles * outputs * (1 - 1.f / plan.splits) * (config.family == Family::kSs ? c.ss_reduction : c.reduction);
  if (config.grouped && config.uses_wgmma()) epilogue += load.waves * c.expert_tile;
  if (load.tiles > 1 && plan.occupancy > 1) epilogue *= c.epilogue_exposed;
  if (plan.splits > launch.params.split_k.cluster_ctas) epilogue += kSecondKernelCycles;

  const float quantizing = quantizing_cycles(launch, shape, load, c) + norm_cycles(launch, shape, c);
  const float start =
      start_cycles(launch, shape, load, along.width, c) + quantizing * (launch.params.x.quantizes ? load.waves : 1);

  const float rereads = shape.experts ? c.expert_rereading * (along.count - along.weights) : 0;
  const float all_weights = (along.weights + rereads) * shape.row_blocks * shape.k_blocks * tile_bytes;
  const float gaps = c.expert_streams / plan.row_blocks + c.expert_gaps / plan.occupancy;
  // Tiles that cut a caller's blocks cannot share out the routes evenly, and most of them are empty.
  const float cutting = shape.block_size > plan.block_m && config.uses_wgmma() ? kCutBlocks : 1;
  const float streams = (shape.experts && load.waves > 1 ? 1 + gaps : 1) * cutting;
  // An expert's weights wait for its routing, and under mma.sync for each CTA to look its tile up.
  const float delay = quantizing * c.quantizing_exposed +
                      (shape.experts ? start - c.start + (config.uses_wgmma() ? 0 : c.next_wave) : 0);
  // Memory serves all SMs alike, so the last CTAs may be too few to keep it busy.
  const float rate = c.memory_rate * device.sm_count, last_rate = std::min(rate, c.weight_rate * load.last_ctas);
  const float memory = streams * all_weights * ((1 - load.last_share) / rate + load.last_share / last_rate) +
                       (load.busy_tiles - load.tiles) * weight_bytes / c.weight_rate + c.memory_start +
                       epilogue * load.cold + delay;
  return {memory / kCyclesPerUs, loads / kCyclesPerUs, cutting * arithmetic / kCyclesPerUs, epilogue / kCyclesPerUs,
          start / kCyclesPerUs};
}

}  // namespace humming
