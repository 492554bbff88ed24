#include "gemm/plan.h"

#include <algorithm>
#include <optional>

#include "gemm/cost.h"
#include "gemm/rings.h"

namespace humming {
namespace {

constexpr int kMaxSplit = 8, kMaxResidency = 4;

// A box that hangs over the last token loads slowly, so tiles share the tokens evenly, and their boxes are as short. A
// dense wgmma then reads on into whatever follows, for tokens that are never stored.
int tile_tokens(const Variant& variant, const Plan& plan, int m) {
  const int unit = variant.upright() ? 16 : plan.multicast;
  return std::min(m, round_up(ceil_div(m, ceil_div(m, plan.tokens)), unit));
}

int box_tokens(const Variant& variant, const Plan& plan, const GemmShape& shape) {
  if (!variant.wgmma()) return plan.tokens;
  if (!shape.experts) return round_up(tile_tokens(variant, plan, shape.m), plan.multicast);
  const int enough = std::min<int64_t>(shape.m, 48 + int64_t{shape.m} * 5 / 4 / shape.experts);  // for most experts
  return std::min(plan.tokens, round_up(shape.block_size ? shape.block_size : enough, variant.tile.width_step));
}

// Blocks go where there is most room, so SMs that one launch leaves empty would get two blocks of the next. If those
// are few, they repeat the last tile instead.
int grid_x(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  const int workers = launch.params.workers, most = device.sm_count / launch.grid_y;
  const bool fills = shares_sms_with_quantizer(launch, shape) && launch.grid_y <= 2 && workers >= most - most / 16;
  return fills ? std::max(workers, most) : workers;
}

// The one split of all batch-invariant plans. It lets few tokens fill the SMs, and costs many tokens an exchange of
// their sums. That is not worth it through global memory, nor for bytes that need no decoding and so stream fast
// anyway.
int invariant_split(const GemmShape& shape, const DeviceProfile& device) {
  constexpr int kMost = 4, kLeastSteps = 8;
  if (shape.experts || !device.has_clusters() || (shape.format.bits == 8 && shape.format.input.is_quantized()))
    return 1;
  int split = 1;
  while (split < kMost && 4 * shape.row_blocks * split <= 3 * device.sm_count &&
         shape.k_steps >= 2 * split * kLeastSteps)
    split *= 2;
  return split;
}

// Whether the kernel can cut a product this way, within an SM's warps and registers.
bool can_run(const Variant& variant, const Plan& plan, int warps, const DeviceProfile& device) {
  const TileEntry& tile = variant.tile;
  const int teams = variant.teams_abreast(plan.row_groups) * plan.k_groups;
  if (warps > 32 || warps * plan.residency > device.max_warps()) return false;
  if (scheduler_registers(warps * plan.residency, tile.registers) > kSchedulerRegisters) return false;
  if (teams * tile.taken + tile.kept > (teams + 1) * tile.registers) return false;
  if (!agrees(tile.row_groups, plan.row_groups)) return false;
  if (plan.multicast > 1 && (!variant.multicasts() || plan.split > 1)) return false;
  if (tile.for_experts()) return plan.k_groups * plan.split == 1;
  return !variant.wide() || plan.k_groups == 1;
}

std::optional<Launch> make_launch(const GemmShape& shape, const DeviceProfile& device, int codec, int tile,
                                  const Plan& plan, const Plan& request) {
  const Variant variant(codec, tile);
  const int teams = variant.teams_abreast(plan.row_groups) * plan.k_groups;
  const int warps = variant.wgmma() ? 4 * teams + variant.producer_warps() : 2 * teams;
  if (!can_run(variant, plan, warps, device)) return {};

  Launch launch{.plan = plan, .codec = codec, .tile = tile, .threads = 32 * warps};
  GemmParams& p = launch.params;
  p.row_groups = plan.row_groups;
  p.teams_abreast = variant.teams_abreast(plan.row_groups);
  p.row_groups_reciprocal = ceil_div(256, plan.row_groups);
  p.k_groups = plan.k_groups;
  p.split = plan.split;
  p.steps_per_split = ceil_div(shape.k_steps, plan.split);
  if (p.steps_per_split * (plan.split - 1) >= shape.k_steps) return {};  // a block would have no work
  p.cluster_split = device.has_clusters() ? plan.split : 1;
  p.multicast = plan.multicast;
  p.row_tiles = ceil_div(shape.row_blocks, plan.row_groups * plan.multicast);
  p.token_tiles = ceil_div(shape.m, plan.tokens);
  if (int64_t{p.row_tiles} * p.token_tiles > INT32_MAX / 2) return {};
  constexpr int64_t kBandBytes = 16 << 20;  // of activations, which should stay in L2
  p.band = std::clamp<int64_t>(kBandBytes / (int64_t{plan.tokens} * shape.k_steps * variant.codec.step_bytes()), 4, 32);
  p.band = ceil_div(p.token_tiles, ceil_div(p.token_tiles, p.band));
  p.tile_tokens = tile_tokens(variant, plan, shape.m);
  p.box_tokens = box_tokens(variant, plan, shape);
  p.x_groups = shape.format.input.group_size() ? kStepK / shape.format.input.group_size() : 0;
  p.quantizes = variant.can_quantize() && shape.quantizable && p.token_tiles == 1;

  p.workers = p.row_tiles * p.token_tiles;
  if (variant.persistent() && plan.split == 1) {  // a reduction uses the rings up
    const int resident = std::max(1, device.sm_count * plan.residency / plan.multicast);
    p.workers = shape.experts ? resident : std::min(p.workers, resident);
  }
  launch.grid_y = plan.split * plan.multicast;
  launch.grid_x = grid_x(launch, shape, device);
  launch.cluster = p.cluster_split * plan.multicast;
  if (!plan_rings(launch, shape, device, request)) return {};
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
  const bool rows_differ = shape.format.group_size && shape.format.group_size_n % kBlockRows;  // in a slot's scales
  // Tiles of any size give a token the same bits, if one family adds up the same parts of K in the same order.
  const auto is_invariant = [&](const Plan& plan) {
    const bool wgmma = device.has_wgmma() && shape.format.layout != Layout::kMarlinUneven;
    return (Family(plan.family) != Family::kMma) == wgmma && plan.k_groups == 1 &&
           plan.split == invariant_split(shape, device);
  };
  for (int tile = 0; tile < kTileCount; ++tile) {
    Plan plan = request;
    plan.family = int(kTiles[tile].family), plan.tokens = kTiles[tile].tokens;
    if (!is_built(codec, tile) || (kTiles[tile].wgmma() && !device.has_wgmma())) continue;
    if (kTiles[tile].family == Family::kUpright && rows_differ) continue;
    if (kTiles[tile].for_experts() != (shape.experts > 0)) continue;
    if (!agrees(request.family, plan.family) || !agrees(request.tokens, plan.tokens)) continue;
    const auto each = [&](int Plan::* field, int most, auto body) {
      for (plan.*field = 1; plan.*field <= most; ++(plan.*field)) {
        if (agrees(request.*field, plan.*field)) body();
      }
    };
    each(&Plan::row_groups, kMaxTeams, [&] {
      each(&Plan::k_groups, kMaxTeams / plan.row_groups, [&] {
        each(&Plan::split, kMaxSplit, [&] {
          if (plan.batch_invariant && !is_invariant(plan)) return;
          each(&Plan::multicast, 2, [&] {
            each(&Plan::residency, kMaxResidency, [&] {
              if (const auto launch = make_launch(shape, device, codec, tile, plan, request)) visit(*launch);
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
  HUMMING_REQUIRE(rest == 0, "plan must be 0 or the code of a humming.planner.Plan, got ", code);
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
                  " at M = ", shape.m, " on sm_", device.arch, "; pass 0 or one of humming.planner.legal_plans()");
  return *best;
}

}  // namespace humming
