#include "gemm/rings.h"

#include <algorithm>
#include <utility>

namespace humming {
namespace {

constexpr int kSwizzleAlignment = 1024, kBoxAlignment = 128;

// Of quantize_rows: shared memory for a few of its blocks, and the k steps that a warp takes.
constexpr int kQuantizerBytes = 4096, kQuantizerWarpSteps = 32 * kPlainValues / kStepK;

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

// Returns the inbox's size, which is 0 if nothing is exchanged.
int shape_inbox(GemmParams& p, const Variant& variant) {
  InboxShape& inbox = p.inbox;
  const int teams = p.k_groups * p.cluster_split;
  inbox.parcels = ceil_div(variant.upright() ? variant.tile.tokens * p.row_groups / kUprightTeams : p.tile_tokens, 8);
  inbox.owned = ceil_div(inbox.parcels, p.cluster_split);
  inbox.share = ceil_div(inbox.owned, p.k_groups);
  inbox.owned_reciprocal = ceil_div(1 << 16, inbox.owned);
  return teams > 1 ? p.teams_abreast * (kBlockRows / kTileRows) * teams * inbox.owned * kParcelBytes : 0;
}

// Lays out shared memory as | barriers | activations | results | weights | scales | tiles |. The inbox of a reduction
// replaces the rings.
bool lay_out_shared_memory(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const Variant variant(launch.codec, launch.tile);
  Plan& plan = launch.plan;
  GemmParams& p = launch.params;
  const int available = device.shared_bytes - (shares_sms_with_quantizer(launch, shape) ? kQuantizerBytes : 0);
  const auto share = [&](int blocks) {
    return available / blocks / 128 * 128 - device.reserved_shared_bytes - kDataAt;
  };
  // Few tokens leave an expert's launch little to do, so even a block that is alone keeps room for the next launch.
  const bool is_brief = shape.experts && variant.wgmma() && !variant.wide();
  const int room = share(std::max(plan.residency, is_brief ? 2 : 1));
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

  const int used = std::max(end - kDataAt, shape_inbox(p, variant));
  // Claim so much that no more blocks move in than were planned for.
  launch.shared_bytes =
      kDataAt + std::max(used, std::min(share(plan.residency), device.shared_bytes / (plan.residency + 1)));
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

// Blocks that all start together fill their rings at about the rate of Hopper's fastest memory.
int stage_cycles(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  constexpr int kBytesPerCycle = 17;  // for each SM
  const int64_t blocks = int64_t{launch.params.workers} * launch.grid_y;
  if (shape.experts || blocks > device.sm_count * launch.plan.residency) return 0;
  return launch.params.weight_ring.stage_bytes * blocks / (device.sm_count * kBytesPerCycle);
}

}  // namespace

bool shares_sms_with_quantizer(const Launch& launch, const GemmShape& shape) {
  const TileEntry& tile = kTiles[launch.tile];
  if (!shape.format.input.is_quantized() || launch.params.quantizes || shape.experts || !tile.wgmma()) return false;
  const int own = scheduler_registers(launch.threads / 32 * launch.plan.residency, tile.registers);
  const int quantizers = scheduler_registers(ceil_div(shape.k_steps, kQuantizerWarpSteps), kPlainRegisters);
  return launch.plan.tokens <= 32 && launch.plan.residency > 1 && own + quantizers <= kSchedulerRegisters;
}

bool plan_rings(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  if (!lay_out_shared_memory(launch, shape, device, request)) return false;
  launch.params.handover_bytes = handover_bytes(launch.params, shape);
  launch.params.stage_cycles = stage_cycles(launch, shape, device);
  return true;
}

}  // namespace humming
