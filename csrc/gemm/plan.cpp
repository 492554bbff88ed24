#include "gemm/plan.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "gemm/cost.h"

namespace humming {
namespace {

constexpr int kMaxSplit = 8, kMaxResidency = 4;
constexpr int kSchedulerRegisters = 16384;  // a quarter of an SM's; each warp lives in one quarter
constexpr int kSwizzleAlignment = 1024, kBoxAlignment = 128;

bool agrees(int wanted, int value) { return wanted == 0 || wanted == value; }

// The room for the rings. A stage of activations takes a stage of their scales with it.
struct Room {
  int bytes, weight_stage, x_stage;
};

// Gives both rings the same depth.
bool deepen_together(Plan& plan, int most, Room room, const Plan& request) {
  const int forced = std::max(request.weight_stages, request.x_stages);
  const int stages = forced ? forced : std::min(most, room.bytes / (room.weight_stage + room.x_stage));
  plan.weight_stages = plan.x_stages = stages;
  return stages >= 2 && agrees(request.weight_stages, stages) && agrees(request.x_stages, stages);
}

// Deepens the two rings in turn while they fit, and no further than the block has work for.
void deepen_in_turn(Plan& plan, int x_per_weight, int rounds, Room room, const Plan& request) {
  int &weights = plan.weight_stages, &x = plan.x_stages;
  weights = request.weight_stages ? request.weight_stages : std::min(2, rounds);
  x = request.x_stages ? request.x_stages : 2;
  room.bytes -= weights * room.weight_stage + x * room.x_stage;
  const auto grow = [&](int& stages, int bytes, int forced, int useful) {
    if (forced || stages >= std::min(useful, kMaxBulkStages) || bytes > room.bytes) return false;
    return ++stages, room.bytes -= bytes, true;
  };
  const auto grow_weights = [&] { return grow(weights, room.weight_stage, request.weight_stages, rounds); };
  const auto grow_x = [&] { return grow(x, room.x_stage, request.x_stages, rounds * x_per_weight); };
  // Weights come from DRAM and activations from L2, so the weights' ring reaches further ahead.
  while (2 * weights * x_per_weight < 3 * x ? grow_weights() || grow_x() : grow_x() || grow_weights()) {
  }
}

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

// Lays out shared memory as | barriers | activations | results | weights | scales | tiles |. The inbox of a reduction
// replaces the rings.
bool lay_out_shared_memory(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const Variant variant(launch.codec, launch.tile);
  Plan& plan = launch.plan;
  GemmParams& p = launch.params;
  const int room = device.shared_bytes / plan.residency / 128 * 128 - device.reserved_shared_bytes - kDataAt;
  const int tile_bytes = shape.experts ? (variant.persistent() ? kTileStages : 1) * tile_stage_bytes(plan.tokens) : 0;
  const int tiles_per_block =
      shape.experts && variant.persistent() ? kMaxBulkStages : ceil_div(p.row_tiles * p.token_tiles, p.workers);
  const int tile_rounds = ceil_div(p.steps_per_split, p.k_groups),
            rounds = tile_rounds * std::min(tiles_per_block, kMaxBulkStages);

  RingShape &weights = p.weight_ring, &x = p.x_ring, &scales = p.scale_ring;
  weights.stage_bytes = p.row_groups * p.k_groups * slot_layout(shape.format).bytes();
  if (variant.upright()) weights.stage_bytes = p.row_groups * (kBlockRows * kStepK + kUprightScaleBytes);
  if (shape.format.is_marlin() || variant.upright()) weights.stage_bytes = round_up(weights.stage_bytes, kBoxAlignment);
  x.stage_bytes = variant.stage_lines() * p.k_groups * p.box_tokens * kLineBytes;
  if (!p.quantizes) x.stage_bytes = round_up(x.stage_bytes, kSwizzleAlignment);
  scales.stage_bytes = p.k_groups * p.x_groups * plan.tokens * sizeof(float);
  const int staging_bytes = variant.upright() && plan.split == 1 ? plan.tokens * p.row_groups * kLineBytes : 0;
  Room rings{room - tile_bytes - staging_bytes, weights.stage_bytes, x.stage_bytes + scales.stage_bytes};
  if (p.quantizes) {
    if (tile_rounds > room / rings.x_stage) return false;
    rings.bytes -= tile_rounds * std::exchange(rings.x_stage, 0);
  }

  const int most = variant.wgmma() ? kMaxBulkStages : kMaxCopyStages;
  if (!variant.wgmma()) {  // Turing's loads do not run ahead
    if (!deepen_together(plan, device.arch < 80 ? 2 : std::min(most, rounds + 1), rings, request)) return false;
  } else if (variant.shares_barriers()) {
    if (!deepen_together(plan, std::clamp(rounds, 2, most), rings, request)) return false;
  } else {
    deepen_in_turn(plan, variant.codec.step_bytes() / kLineBytes / variant.stage_lines(), rounds, rings, request);
  }
  if (plan.x_stages < 2 || plan.weight_stages < std::min(2, rounds) ||
      std::max(plan.weight_stages, plan.x_stages) > most)
    return false;

  int end = kDataAt;
  const auto place = [&](RingShape& ring, int stages) {
    ring.stages = stages, ring.data_at = end, end += stages * ring.stage_bytes;
  };
  place(x, p.quantizes ? tile_rounds : plan.x_stages);
  p.staging_at = end, end += staging_bytes;
  place(weights, plan.weight_stages);
  place(scales, x.stages);
  p.tile_ring_at = end;
  end = std::max(end + tile_bytes, weights.data_at + (plan.tokens - p.box_tokens) * kLineBytes);

  const int teams = p.k_groups * p.cluster_split;
  const int team_tokens = variant.upright() ? plan.tokens * p.row_groups / kUprightTeams : p.tile_tokens;
  p.inbox_octets = ceil_div(ceil_div(team_tokens, 8), p.cluster_split);
  const int inbox_bytes = teams > 1 ? p.teams_abreast * kBlockRows * 8 * p.inbox_octets * teams * sizeof(float) : 0;
  const int used = std::max(end - kDataAt, inbox_bytes);
  // Claim so much that no more blocks move in than were planned for.
  launch.shared_bytes = kDataAt + std::max(used, std::min(room, device.shared_bytes / (plan.residency + 1)));
  return used <= room;
}

// The next kernel should fill its ring while this one ends and memory would be idle, so it is let in a ring's depth
// before the last load. It must not come before the previous kernel has left, or blocks pile up unevenly on the SMs.
// That is known once the ring has wrapped.
int handover_bytes(const GemmParams& p, const GemmShape& shape) {
  const int stages = p.weight_ring.stages;
  const int round = std::max(ceil_div(p.steps_per_split, p.k_groups) - 1 - stages, stages);
  return shape.experts ? 0 : std::max(p.steps_per_split - round * p.k_groups, 0) * slot_layout(shape.format).bytes();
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
  if (ceil_div(warps * plan.residency, 4) * 32 * round_up(tile.registers, 8) > kSchedulerRegisters) return false;
  if (teams * tile.taken + tile.kept > (teams + 1) * tile.registers) return false;
  if (!agrees(tile.row_groups, plan.row_groups)) return false;
  if (tile.for_experts()) return plan.k_groups * plan.split * plan.multicast == 1;
  if (variant.wide()) return plan.k_groups == 1 && (plan.multicast == 1 || plan.split == 1);
  return plan.multicast == 1;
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
  launch.cluster = p.cluster_split * plan.multicast;
  if (!lay_out_shared_memory(launch, shape, device, request)) return {};
  p.handover_bytes = handover_bytes(p, shape);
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
    if (!is_built(codec, tile) || (kTiles[tile].family != Family::kMma && !device.has_wgmma())) continue;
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
