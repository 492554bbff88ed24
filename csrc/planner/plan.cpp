#include "planner/plan.h"

#include <algorithm>
#include <optional>

#include "planner/cost.h"
#include "planner/pipelines.h"

namespace humming {
namespace {

constexpr int kMaxSplits = 8, kMaxOccupancy = 4;

// A TMA box that hangs over the last token loads slowly. So the tiles share the tokens evenly, and their boxes are just
// as short. A dense wgmma then reads on into whatever follows, for tokens that are never stored.
int tile_tokens(const KernelConfig& config, const Plan& plan, int m) {
  const int unit = config.family == Family::kSs ? 16 : plan.multicast;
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
  while (splits < kMostSplits && 4 * shape.row_blocks * splits <= 3 * device.sm_count &&
         shape.k_blocks >= 2 * splits * kLeastKBlocks) {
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
  if (plan.multicast > 1 && (!config.can_multicast || plan.splits > 1)) return false;
  if (plan.splits > 1 && config.is_grouped()) return false;
  return plan.k_slices == 1 || config.can_slice_k;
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

  schedule.ctas = schedule.n_tiles * schedule.m_tiles;
  if (config.persistent && plan.splits == 1) {  // A split-K reduction overwrites the pipelines.
    const int resident = std::max(1, device.sm_count * plan.occupancy / plan.multicast);
    schedule.ctas = shape.experts ? resident : std::min(schedule.ctas, resident);
  }
  return schedule;
}

std::optional<Launch> make_launch(const GemmShape& shape, const DeviceProfile& device, int codec, int tile,
                                  const KernelConfig& config, const Plan& plan, const Plan& request) {
  const int consumers = config.consumers_in_slice(plan.row_blocks) * plan.k_slices;
  const int consumer_warps = consumers * config.warps_per_consumer(), warps = consumer_warps + config.producer_warps;
  if (!can_run(config, plan, consumers, warps, device)) return {};
  const auto schedule = make_schedule(config, plan, shape, device);
  if (!schedule) return {};

  Launch launch{.plan = plan, .codec = codec, .tile = tile, .config = config, .threads = 32 * warps};
  GemmParams& p = launch.params;
  p.weight.row_blocks = shape.row_blocks;
  p.weight.k_blocks = shape.k_blocks;
  p.x.m = shape.m;
  p.x.format = shape.format.input;
  p.x.groups = p.x.format.group_size() ? kBlockK / p.x.format.group_size() : 0;
  p.x.quantizes = config.can_quantize && shape.quantizable && schedule->m_tiles == 1;
  p.y.tma_stores = !shape.ragged;
  p.tile = {.row_blocks = plan.row_blocks,
            .row_blocks_reciprocal = ceil_div(256, plan.row_blocks),
            .k_slices = plan.k_slices,
            .consumer_warps = consumer_warps,
            .tokens = tile_tokens(config, plan, shape.m),
            .stage_tokens = stage_tokens(config, plan, shape),
            .multicast = plan.multicast};
  p.schedule = *schedule;
  p.split_k.cluster_ctas = device.has_clusters() ? plan.splits : 1;

  launch.grid_y = plan.splits * plan.multicast;
  launch.grid_x = grid_x(launch, shape, device);
  launch.cluster = p.split_k.cluster_ctas * plan.multicast;
  if (!plan_pipelines(launch, shape, device, request)) return {};
  launch.cost_us = estimate_cost(launch, shape, device).total_us();
  return launch;
}

template <class Visit>
void for_each_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request, Visit visit) {
  HUMMING_REQUIRE(shape.format.dtype == FloatType::kFloat16 || device.arch >= 80,
                  "bfloat16 needs compute capability 8.0 or later, but the kernels for this GPU are for ",
                  device.arch / 10, ".", device.arch % 10, "; use float16");
  HUMMING_REQUIRE(!shape.format.input.is_fp8() || device.has_fp8(),
                  "FP8 activations need compute capability 8.9 or later, but the kernels for this GPU are for ",
                  device.arch / 10, ".", device.arch % 10, "; use int8 or 16-bit activations");
  const InputFormat& input = shape.format.input;
  HUMMING_REQUIRE(!request.batch_invariant || !input.is_quantized() || input.scale != InputScale::kTensor,
                  "batch_invariant cannot be had with one dynamic activation scale for the whole tensor, as in ",
                  shape.format.describe(), "; use a scale for each token, or a static one");
  const int codec = codec_of(shape.format);
  const bool scales_differ_by_row = shape.format.group_size && shape.format.group_size_n % kBlockRows;
  // Tiles of any size give a token the same bits, if one family adds up the same parts of K in the same order.
  const auto is_invariant = [&](const Plan& plan) {
    const bool wgmma = device.has_wgmma() && shape.format.layout != Layout::kMarlinUneven;
    return (Family(plan.family) != Family::kMma) == wgmma && plan.k_slices == 1 &&
           plan.splits == invariant_splits(shape, device);
  };
  for (int tile = 0; tile < kTileCount; ++tile) {
    const KernelConfig config = kernel_config(codec, tile);
    Plan plan = request;
    plan.family = int(config.family);
    plan.block_m = config.block_m;
    if (!is_built(codec, tile) || (config.uses_wgmma() && !device.has_wgmma())) continue;
    if (config.family == Family::kSs && scales_differ_by_row) continue;
    if (config.is_grouped() != (shape.experts > 0)) continue;
    if (!agrees(request.family, plan.family) || !agrees(request.block_m, plan.block_m)) continue;
    const auto each = [&](int Plan::* field, int most, auto body) {
      for (plan.*field = 1; plan.*field <= most; ++(plan.*field)) {
        if (agrees(request.*field, plan.*field)) body();
      }
    };
    each(&Plan::row_blocks, kMaxConsumers, [&] {
      each(&Plan::k_slices, kMaxConsumers / plan.row_blocks, [&] {
        each(&Plan::splits, kMaxSplits, [&] {
          if (plan.batch_invariant && !is_invariant(plan)) return;
          each(&Plan::multicast, 2, [&] {
            each(&Plan::occupancy, kMaxOccupancy, [&] {
              if (const auto launch = make_launch(shape, device, codec, tile, config, plan, request)) visit(*launch);
            });
          });
        });
      });
    });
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
                  "; pass 0 or a plan from humming.planner.legal_launches()");
  return *best;
}

}  // namespace humming
