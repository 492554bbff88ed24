#include "gemm/plan.h"

#include <algorithm>
#include <optional>

#include "gemm/cost.h"

namespace humming {
namespace {

constexpr int kMaxTeams = 8, kMaxSplit = 8, kMaxResidency = 4;
constexpr int kSchedulerRegisters = 16384;  // a quarter of an SM's; each warp lives in one quarter
constexpr int kSwizzleAlignment = 1024;

bool agrees(int wanted, int value) { return wanted == 0 || wanted == value; }

// Gives both rings the same depth.
bool deepen_together(RingShape& weights, RingShape& x, int most, int room, const Plan& request) {
  const int forced = std::max(request.weight_stages, request.x_stages);
  weights.stages = x.stages = forced ? forced : std::min(most, room / (weights.stage_bytes + x.stage_bytes));
  return x.stages >= 2 && agrees(request.weight_stages, x.stages) && agrees(request.x_stages, x.stages);
}

// Deepens the two rings in turn while they fit, and no further than the block has work for.
void deepen_in_turn(RingShape& weights, RingShape& x, int x_per_weight, int rounds, int room, const Plan& request) {
  weights.stages = request.weight_stages ? request.weight_stages : std::min(2, rounds);
  x.stages = request.x_stages ? request.x_stages : 2;
  room -= weights.stages * weights.stage_bytes + x.stages * x.stage_bytes;
  const auto grow = [&](RingShape& ring, int forced, int useful) {
    if (forced || ring.stages >= std::min(useful, kMaxBulkStages) || ring.stage_bytes > room) return false;
    return ++ring.stages, room -= ring.stage_bytes, true;
  };
  const auto grow_weights = [&] { return grow(weights, request.weight_stages, rounds); };
  const auto grow_x = [&] { return grow(x, request.x_stages, rounds * x_per_weight); };
  // Weights come from DRAM and activations from L2, so the weights' ring reaches further ahead.
  while (2 * weights.stages * x_per_weight < 3 * x.stages ? grow_weights() || grow_x() : grow_x() || grow_weights()) {
  }
}

// Lays out shared memory as | barriers | activations | weights |. The inbox of a reduction replaces both rings.
bool lay_out_shared_memory(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  Plan& plan = launch.plan;
  GemmParams& p = launch.params;
  const int room = device.shared_bytes / plan.residency / 128 * 128 - device.reserved_shared_bytes - kDataAt;
  const int tiles_per_block = ceil_div(p.row_tiles * p.token_tiles, p.workers);
  const int rounds = ceil_div(p.steps_per_split, p.k_groups) * std::min(tiles_per_block, kMaxBulkStages);
  RingShape &weights = p.weight_ring, &x = p.x_ring;
  weights.stage_bytes = p.row_groups * p.k_groups * slot_layout(shape.format).bytes();
  int overrun = 0;
  if (Family(plan.family) == Family::kWgmma) {
    // A box that hangs over the last token loads slowly, so a short batch gets a short box. The wgmma then reads on
    // into whatever follows, for tokens that are never stored.
    const int chunks = wgmma_stage_chunks(plan.tokens);
    p.box_tokens = p.multicast > 1 ? plan.tokens : std::min(plan.tokens, shape.m);
    x.stage_bytes = round_up(chunks * p.k_groups * p.box_tokens * kLineBytes, kSwizzleAlignment);
    overrun = (plan.tokens - p.box_tokens) * kLineBytes;
    if (shares_barriers(plan.tokens)) {
      if (!deepen_together(weights, x, std::clamp(rounds, 2, kMaxBulkStages), room, request)) return false;
    } else {
      deepen_in_turn(weights, x, 2 / chunks, rounds, room, request);
    }
    if (x.stages < 2 || std::max(weights.stages, x.stages) > kMaxBulkStages) return false;
  } else {
    x.stage_bytes = p.k_groups * plan.tokens * 2 * kStepK;
    const int most = device.arch < 80 ? 2 : std::min(kMaxCopyStages, rounds + 1);  // Turing's loads do not run ahead
    if (!deepen_together(weights, x, most, room, request) || x.stages > kMaxCopyStages) return false;
  }
  plan.weight_stages = weights.stages;
  plan.x_stages = x.stages;
  x.data_at = kDataAt;
  weights.data_at = kDataAt + x.stages * x.stage_bytes;

  const int teams = p.k_groups * p.cluster_split;
  p.inbox_octets = ceil_div(ceil_div(std::min(plan.tokens, shape.m), 8), p.cluster_split);
  const int inbox_bytes = teams > 1 ? p.row_groups * kBlockRows * 8 * p.inbox_octets * teams * sizeof(float) : 0;
  const int used =
      std::max(x.stages * x.stage_bytes + std::max(weights.stages * weights.stage_bytes, overrun), inbox_bytes);
  // Claim so much that no more blocks move in than were planned for.
  launch.shared_bytes = kDataAt + std::max(used, std::min(room, device.shared_bytes / (plan.residency + 1)));
  return used <= room;
}

std::optional<Launch> make_launch(const GemmShape& shape, const DeviceProfile& device, int codec, int tile,
                                  const Plan& plan, const Plan& request) {
  const bool wgmma = Family(plan.family) == Family::kWgmma;
  const int teams = plan.row_groups * plan.k_groups;
  const bool moves_registers = wgmma && wgmma_moves_registers(plan.tokens);
  const int warps = wgmma ? 4 * teams + (moves_registers ? 4 : 2) : 2 * teams;
  if (warps > 32 || warps * plan.residency > device.max_warps()) return {};
  if (ceil_div(warps * plan.residency, 4) * 32 * round_up(kTiles[tile].registers, 8) > kSchedulerRegisters) return {};
  if (moves_registers && teams != 2) return {};
  const bool wide = wgmma && is_wide(plan.tokens);
  if (wide && plan.k_groups > 1) return {};
  if (plan.multicast > 1 && (!wide || plan.split > 1)) return {};

  Launch launch{.plan = plan, .codec = codec, .tile = tile, .threads = 32 * warps};
  GemmParams& p = launch.params;
  p.row_groups = plan.row_groups;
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
  p.band = std::clamp<int64_t>(kBandBytes / (int64_t{plan.tokens} * shape.k_steps * kStepK * 2), 4, 32);
  p.band = ceil_div(p.token_tiles, ceil_div(p.token_tiles, p.band));

  // Blocks of wide tiles that need no reduction are persistent.
  p.workers = p.row_tiles * p.token_tiles;
  if (wide && plan.split == 1) {
    p.workers = std::min(p.workers, std::max(1, device.sm_count * plan.residency / plan.multicast));
  }
  launch.grid_y = plan.split * plan.multicast;
  launch.cluster = p.cluster_split * plan.multicast;
  if (!lay_out_shared_memory(launch, shape, device, request)) return {};
  launch.cost_us = estimate_cost(launch, shape, device).total_us();
  return launch;
}

template <class Visit>
void for_each_launch(const GemmShape& shape, const DeviceProfile& device, const Plan& request, Visit visit) {
  HUMMING_REQUIRE(shape.format.dtype == FloatType::kFloat16 || device.arch >= 80,
                  "bfloat16 needs compute capability 8.0 or later, but the kernels for this GPU are for ",
                  device.arch / 10, ".", device.arch % 10, "; use float16");
  const int codec = codec_of(shape.format);
  for (int tile = 0; tile < kTileCount; ++tile) {
    Plan plan = request;
    plan.family = int(kTiles[tile].family), plan.tokens = kTiles[tile].tokens;
    if (!is_built(codec, tile) || (kTiles[tile].family == Family::kWgmma && !device.has_wgmma())) continue;
    if (!agrees(request.family, plan.family) || !agrees(request.tokens, plan.tokens)) continue;
    const auto each = [&](int Plan::* field, int most, auto body) {
      for (plan.*field = 1; plan.*field <= most; ++(plan.*field)) {
        if (agrees(request.*field, plan.*field)) body();
      }
    };
    each(&Plan::row_groups, kMaxTeams, [&] {
      each(&Plan::k_groups, kMaxTeams / plan.row_groups, [&] {
        each(&Plan::split, kMaxSplit, [&] {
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
