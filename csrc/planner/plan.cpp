#include "planner/plan.h"

#include <algorithm>
#include <optional>

#include "planner/cost.h"
#include "planner/gemv.h"
#include "planner/pipelines.h"

namespace humming {
namespace {

constexpr int kMaxSplits = 8, kMaxOccupancy = 4, kMaxStreamKParts = 4;

// A TMA box that hangs over the last token loads slowly. So the tiles share the tokens evenly, and their boxes are just
// as short. A dense wgmma then reads on into whatever follows, for tokens that are never stored. Multiples of four
// tokens keep their scales aligned for TMA.
int tile_tokens(const KernelConfig& config, const Plan& plan, int m) {
  const int unit = config.family == Family::kSs ? 16 : std::max(plan.multicast, config.is_wide() ? 4 : 1);
  return std::min(m, round_up(ceil_div(m, ceil_div(m, plan.block_m)), unit));
}

int stage_tokens(const KernelConfig& config, const Plan& plan, const GemmShape& shape) {
  if (!config.uses_wgmma()) return plan.block_m;
  if (!shape.experts) return round_up(tile_tokens(config, plan, shape.m), plan.multicast);
  const int enough = std::min<int64_t>(shape.m, 48 + int64_t{shape.m} * 5 / 4 / shape.experts);  // for most experts
  return std::min(plan.block_m, round_up(shape.block_size ? shape.block_size : enough, config.m_step));
}

// CTAs go where there is most room, so SMs that one launch leaves empty would get two CTAs of the next. If those SMs
// are few, they repeat the last tile instead.
int grid_x(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  const int ctas = launch.params.schedule.ctas, most = device.sm_count / launch.grid_y;
  const bool fills = shares_sms_with_quantizer(launch, shape) && launch.grid_y <= 2 && ctas >= most - most / 16;
  return fills ? std::max(ctas, most) : ctas;
}

// All batch-invariant plans split K alike. The split lets few tokens fill the SMs, and costs many tokens a reduction.
// That does not pay through global memory, nor for 8-bit weights that need no dequantization and so stream fast anyway.
int invariant_splits(const GemmShape& shape, const DeviceProfile& device) {
  constexpr int kMostSplits = 4, kLeastKBlocks = 8;
  const bool is_w8a8 = shape.format.bits == 8 && shape.format.input.is_quantized();
  if (shape.experts || !device.has_clusters() || is_w8a8) return 1;
  int splits = 1;
  while (2 * splits <= std::min(kMostSplits, shape.most_cluster_ctas) &&
         4 * shape.row_blocks * splits <= 3 * device.sm_count && shape.k_blocks >= 2 * splits * kLeastKBlocks) {
    splits *= 2;
  }
  return splits;
}

// Whether the kernel can cut a product this way, within an SM's warps and registers.
bool can_run(const KernelConfig& config, const Plan& plan, int consumers, int warps, const DeviceProfile& device) {
  if (warps > 32 || warps * plan.occupancy > device.max_warps()) return false;
  if (scheduler_registers(warps * plan.occupancy, config.registers) > kSchedulerRegisters) return false;
  const int registers = consumers * config.consumer_registers + config.producer_registers;
  if (registers > (consumers + 1) * config.registers) return false;
  if (!agrees(config.row_blocks, plan.row_blocks)) return false;
  return plan.splits == 1 || !config.grouped;
}

std::optional<ScheduleParams> make_schedule(const KernelConfig& config, const Plan& plan, const GemmShape& shape,
                                            const DeviceProfile& device) {
  ScheduleParams schedule{.n_tiles = ceil_div(shape.row_blocks, plan.row_blocks * plan.multicast),
                          .m_tiles = ceil_div(shape.m, plan.block_m),
                          .splits = plan.splits,
                          .split_k_blocks = ceil_div(shape.k_blocks, plan.splits)};
  const bool has_idle_cta = schedule.split_k_blocks * (plan.splits - 1) >= shape.k_blocks;
  if (has_idle_cta || int64_t{schedule.n_tiles} * schedule.m_tiles > INT32_MAX / 2) return {};

  constexpr int64_t kRasterBytes = 16 << 20;  // of activations, which should stay in L2
  const int64_t m_tile_bytes = int64_t{plan.block_m} * shape.k_blocks * config.codec.k_block_bytes();
  const int groups = ceil_div(schedule.m_tiles, std::clamp<int64_t>(kRasterBytes / m_tile_bytes, 4, 32));
  schedule.raster_group = ceil_div(schedule.m_tiles, groups);

  schedule.group_tiles = Divisor(schedule.raster_group * schedule.n_tiles);
  schedule.group_widths[0] = Divisor(schedule.raster_group);
  schedule.group_widths[1] = Divisor((schedule.m_tiles - 1) % schedule.raster_group + 1);

  schedule.ctas = schedule.n_tiles * schedule.m_tiles;
  if (config.persistent && plan.splits == 1) {  // A split-K reduction overwrites the pipelines.
    const int resident = std::max(1, device.sm_count * plan.occupancy / plan.multicast);
    schedule.ctas = shape.experts ? resident : std::min(schedule.ctas, resident);
  }
  return schedule;
}

// Cuts the tiles of the last wave so that their heads end just after their tails. Returns false if nothing can be cut.
bool plan_stream_k(GemmParams& p, const KernelConfig& config, const Plan& plan, const DeviceProfile& device) {
  StreamKParams& stream = p.stream_k;
  const int tiles = p.schedule.n_tiles * p.schedule.m_tiles;
  stream.whole_tiles = tiles;
  if (plan.stream_k == 1) return true;
  const int resident = device.sm_count * plan.occupancy / plan.multicast;
  if (resident == 0 || tiles % resident == 0) return false;
  stream.cut_tiles = tiles % resident;
  stream.whole_tiles -= stream.cut_tiles;
  stream.tails = plan.stream_k - 1;

  // Writing a tail's partial accumulator takes as long as multiplying this many k-blocks.
  const float writing = 700.f / config.codec.k_block_bytes();
  const int tails = stream.cut_tiles * stream.tails, cta_tails = ceil_div(tails, resident - stream.cut_tiles);
  stream.tail_k_blocks = (p.weight.k_blocks - cta_tails * writing) / (cta_tails + stream.tails);
  stream.head_k_blocks = p.weight.k_blocks - stream.tails * stream.tail_k_blocks;
  p.schedule.ctas = std::min(resident, tiles + tails);
  return stream.tail_k_blocks > 0;
}

// Completes the launch of any family but GEMV. Returns false if the plan is not legal.
bool plan_tiles(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const KernelConfig& config = launch.config;
  const Plan& plan = launch.plan;
  GemmParams& p = launch.params;
  const auto schedule = make_schedule(config, plan, shape, device);
  if (!schedule) return false;
  p.schedule = *schedule;
  if (!plan_stream_k(p, config, plan, device)) return false;

  // The quantizer's own kernel adds up a norm's squares in another order.
  const bool changes_bits = shape.has_norm && plan.batch_invariant;
  p.x.quantizes = config.can_quantize && shape.preparable && schedule->m_tiles == 1 && !changes_bits;
  launch.prepares_inputs = p.x.quantizes;
  launch.grid_y = plan.splits * plan.multicast;
  launch.grid_x = grid_x(launch, shape, device);
  launch.cluster = p.split_k.cluster_ctas * plan.multicast;
  return launch.cluster <= shape.most_cluster_ctas && plan_pipelines(launch, shape, device, request);
}

std::optional<Launch> make_launch(const GemmShape& shape, const DeviceProfile& device, int codec, int tile,
                                  const KernelConfig& config, const Plan& plan, const Plan& request) {
  const int consumers = config.consumers_in_slice(plan.row_blocks) * plan.k_slices;
  const int consumer_warps = consumers * config.warps_per_consumer();
  const int warps = consumer_warps + (device.has_wgmma() ? config.producer_warps : 0);
  if (!can_run(config, plan, consumers, warps, device)) return {};

  Launch launch{.plan = plan, .codec = codec, .tile = tile, .config = config, .threads = 32 * warps};
  GemmParams& p = launch.params;
  p.weight.row_blocks = shape.row_blocks;
  p.weight.k_blocks = shape.k_blocks;
  p.x.m = shape.m;
  p.x.format = shape.format.input;
  p.x.groups = p.x.format.group_size() ? kBlockK / p.x.format.group_size() : 0;
  // MXFP4's codes have only their groups' scales, but NVFP4's have one for each token too.
  if (config.codec.takes_codes() && config.codec.kind == CodecKind::kMxfp4) p.x.groups = kBlockK / config.codec.group;
  p.y.tma_stores = !shape.ragged && (!config.grouped || config.can_use_positions);
  p.tile = {.row_blocks = plan.row_blocks,
            .row_blocks_reciprocal = ceil_div(256, plan.row_blocks),
            .k_slices = plan.k_slices,
            .consumer_warps = consumer_warps,
            .tokens = tile_tokens(config, plan, shape.m),
            .stage_tokens = stage_tokens(config, plan, shape),
            .multicast = plan.multicast};
  p.split_k.cluster_ctas = device.has_clusters() ? plan.splits : 1;
  if (!(config.family == Family::kGemv ? plan_gemv : plan_tiles)(launch, shape, device, request)) return {};
  launch.cost_us = estimate_cost(launch, shape, device).total_us();
  return launch;
}

// The block-scaled codec that replaces all others, or -1.
int block_scaled_codec(const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const bool is_wanted = request.family ? Family(request.family) == Family::kBlockScaled : device.prefers_block_scaled;
  const int codec = is_wanted && device.has_block_scaled_mma() ? codec_of(shape.format, false, true) : -1;
  return codec >= 0 && kCodecs[codec].spec.scale_words() && !shape.has_byte_scales ? -1 : codec;
}

// A fast codec replaces the exact one in the widths that it has.
int codec_for_tile(int tile, int exact, int fast) {
  if (fast < 0) return is_built(exact, tile) ? exact : -1;
  if (is_built(fast, tile)) return fast;
  const TileConfig& own = kTiles[tile];
  const auto is_as_wide = [&](const TileConfig& other) {
    return other.set == kCodecs[fast].set && other.block_m == own.block_m;
  };
  const bool is_replaced = own.family == Family::kRs && !own.grouped && std::ranges::any_of(kTiles, is_as_wide);
  return is_built(exact, tile) && !is_replaced ? exact : -1;
}

// Calls visit(plan) for each way to cut up a product, with the plan's family and width, that agrees with the request.
template <class Visit>
void for_each_cut(Plan plan, const KernelConfig& config, const Plan& request, Visit visit) {
  const auto each = [&](int Plan::* field, int most, auto body) {
    for (plan.*field = 1; plan.*field <= most; ++(plan.*field)) {
      if (agrees(request.*field, plan.*field)) body();
    }
  };
  each(&Plan::row_blocks, kMaxConsumers, [&] {
    each(&Plan::k_slices, config.can_slice_k ? kMaxConsumers / config.consumers_in_slice(plan.row_blocks) : 1, [&] {
      each(&Plan::splits, config.family == Family::kGemv ? 1 : kMaxSplits, [&] {
        const bool can_stream = config.can_stream_k && plan.splits == 1 && !plan.batch_invariant;
        each(&Plan::multicast, config.can_multicast && plan.splits == 1 ? 2 : 1, [&] {
          each(&Plan::occupancy, kMaxOccupancy,
               [&] { each(&Plan::stream_k, can_stream ? kMaxStreamKParts : 1, [&] { visit(plan); }); });
        });
      });
    });
  });
}

template <class Visit>
void for_each_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request, Visit visit) {
  HUMMING_REQUIRE(shape.format.dtype == FloatType::kFloat16 || device.arch >= 80,
                  "bfloat16 needs compute capability 8.0 or later, but the kernels for this GPU are for ",
                  device.arch / 10, ".", device.arch % 10, "; use float16");
  HUMMING_REQUIRE(!shape.format.input.is_fp8() || device.has_fp8(),
                  "FP8 activations need compute capability 8.9 or later, but the kernels for this GPU are for ",
                  device.arch / 10, ".", device.arch % 10, "; use int8 or 16-bit activations");
  HUMMING_REQUIRE(request.projection == 0, "a plan's projection must be 0, or 1 or 2 for a whole expert layer, got ",
                  request.projection);
  const InputFormat& input = shape.format.input;
  HUMMING_REQUIRE(!request.batch_invariant || !input.is_quantized() || input.scale != InputScale::kTensor,
                  "batch_invariant cannot be had with one dynamic activation scale for the whole tensor, as in ",
                  shape.format.describe(), "; use a scale for each token, or a static one");
  const int block_scaled = block_scaled_codec(shape, device, request);
  const int exact = block_scaled < 0 ? codec_of(shape.format) : block_scaled;
  const int fast = request.fast_accumulation && !request.batch_invariant ? codec_of(shape.format, true) : -1;
  const bool scales_differ_by_row = shape.format.group_size && shape.format.group_size_n % kBlockRows;
  // Tiles of any size give a token the same bits, if one family adds up the same parts of K in the same order.
  const auto is_invariant = [&](const Plan& plan) {
    const bool wgmma = device.has_wgmma() && shape.format.layout != Layout::kMarlinUneven;
    const Family family = Family(plan.family);
    return family != Family::kGemv && (family == Family::kRs || family == Family::kSs) == wgmma && plan.k_slices == 1 &&
           plan.splits == invariant_splits(shape, device);
  };
  for (int tile = 0; tile < kTileCount; ++tile) {
    const int codec = codec_for_tile(tile, exact, fast);
    if (codec < 0) continue;
    const KernelConfig config = kernel_config(codec, tile);
    Plan plan = request;
    plan.family = int(config.family);
    if (!agrees(request.family, plan.family)) continue;
    if (device.has_wgmma() ? config.skips_hopper : config.uses_wgmma()) continue;
    if (config.family == Family::kSs && scales_differ_by_row) continue;
    const int most_gemv_rows = !config.grouped ? 1 : request.family ? shape.m : device.sm_count;
    if (config.family == Family::kGemv && shape.m > most_gemv_rows) continue;
    if (config.grouped != (shape.experts > 0)) continue;
    const int narrowest = config.grouped ? config.block_m : config.min_m;
    for (plan.block_m = narrowest; plan.block_m <= config.block_m; plan.block_m += config.m_step) {
      // Of the widths that make the same tiles, only the narrowest is listed, unless another is requested.
      const int tokens = ceil_div(shape.m, ceil_div(shape.m, plan.block_m));
      const bool is_needlessly_wide = !config.grouped && config.width_for(tokens) < plan.block_m;
      if (request.block_m ? request.block_m != plan.block_m : is_needlessly_wide) continue;
      for_each_cut(plan, config, request, [&](const Plan& cut) {
        if (cut.batch_invariant && !is_invariant(cut)) return;
        if (const auto launch = make_launch(shape, device, codec, tile, config, cut, request)) visit(*launch);
      });
    }
  }
}

}  // namespace

int64_t Plan::code() const {
  int64_t code = 0;
  int at = 0;
  for (const PlanField& field : kPlanFields) {
    const int value = this->*field.member, most = (1 << field.width) - 1;
    HUMMING_REQUIRE(value >= 0 && value <= most, "a plan's ", field.name, " must be 0 to ", most, ", got ", value);
    code |= int64_t{value} << at;
    at += field.width;
  }
  return code;
}

Plan Plan::decode(int64_t code) {
  Plan plan{};
  int64_t rest = code;
  for (const PlanField& field : kPlanFields) {
    plan.*field.member = rest & ((1 << field.width) - 1);
    rest >>= field.width;
  }
  HUMMING_REQUIRE(rest == 0 && size_t(plan.family) < std::size(kFamilyNames),
                  "plan must be 0 or the code of a humming.planner.Plan, got ", code);
  return plan;
}

std::string Plan::describe() const {
  std::string text;
  for (const PlanField& field : kPlanFields) {
    if (this->*field.member) text += concat(text.empty() ? "" : ", ", field.name, "=", this->*field.member);
  }
  return "Plan(" + text + ")";
}

std::vector<Launch> legal_launches(const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  std::vector<Launch> launches;
  for_each_launch(shape, device, request, [&](const Launch& launch) { launches.push_back(launch); });
  std::stable_sort(launches.begin(), launches.end(), [](auto& a, auto& b) { return a.cost_us < b.cost_us; });
  return launches;
}

Launch choose_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  std::optional<Launch> best;
  for_each_launch(shape, device, request, [&](const Launch& launch) {
    if (!best || launch.cost_us < best->cost_us) best = launch;
  });
  HUMMING_REQUIRE(best, "plan: no legal plan agrees with ", request.describe(), " for ", shape.format.describe(),
                  " at M = ", shape.m, " on sm_", device.arch,
                  shape.most_cluster_ctas < kPortableClusterCtas
                      ? concat(", with at most ", shape.most_cluster_ctas, " CTAs in a cluster on this stream")
                      : "",
                  "; pass 0 or a plan from humming.planner.legal_launches()");
  return *best;
}

}  // namespace humming
