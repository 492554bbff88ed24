#include "planner/pipelines.h"

#include <algorithm>
#include <utility>

namespace humming {
namespace {

constexpr int kSwizzleAlignment = 1024;

// The k-blocks that a warp of quantize_rows takes.
constexpr int kQuantizerWarpKBlocks = 32 * kPlainValues / kBlockK;

// The room for the pipelines. A stage of activations takes a stage of their scales with it.
struct Room {
  int bytes, weight_stage, x_stage;
};

// Gives both pipelines the same depth.
bool deepen_together(Plan& plan, int most, Room room, const Plan& request) {
  const int forced = std::max(request.weight_stages, request.x_stages);
  const int stages = forced ? forced : std::min(most, room.bytes / (room.weight_stage + room.x_stage));
  plan.weight_stages = plan.x_stages = stages;
  return stages >= 2 && agrees(request.weight_stages, stages) && agrees(request.x_stages, stages);
}

// Deepens the two pipelines in turn while they fit, and no further than the CTA has work for.
void deepen_in_turn(Plan& plan, int x_per_weight, int rounds, Room room, const Plan& request) {
  int &weights = plan.weight_stages, &x = plan.x_stages;
  weights = request.weight_stages ? request.weight_stages : std::min(2, rounds);
  x = request.x_stages ? request.x_stages : 2;
  room.bytes -= weights * room.weight_stage + x * room.x_stage;
  const auto grow = [&](int& stages, int bytes, int forced, int useful) {
    if (forced || stages >= std::min(useful, kMaxTmaStages) || bytes > room.bytes) return false;
    ++stages;
    room.bytes -= bytes;
    return true;
  };
  const auto grow_weights = [&] { return grow(weights, room.weight_stage, request.weight_stages, rounds); };
  const auto grow_x = [&] { return grow(x, room.x_stage, request.x_stages, rounds * x_per_weight); };
  // Weights come from DRAM and activations from L2, so the weights' pipeline reaches further ahead.
  while (2 * weights * x_per_weight < 3 * x ? grow_weights() || grow_x() : grow_x() || grow_weights()) {
  }
}

// Cuts the accumulators into chunks for the split-K reduction. Returns the size of its buffer, or 0 if there is none.
int plan_reduction(GemmParams& p, const KernelConfig& config) {
  SplitKParams& split_k = p.split_k;
  const bool is_ss = config.family == Family::kSs;
  const int accumulator_columns = is_ss ? config.block_m * p.tile.row_blocks / kSsConsumers : p.tile.tokens;
  split_k.slice_warps = config.consumers_in_slice(p.tile.row_blocks) * (kBlockRows / kMmaRows);
  split_k.chunks = ceil_div(accumulator_columns, 8);
  p.stream_k.chunks = round_up(split_k.chunks, kStreamKChunks);
  split_k.cta_chunks = ceil_div(split_k.chunks, split_k.cluster_ctas);
  split_k.slice_chunks = ceil_div(split_k.cta_chunks, p.tile.k_slices);
  split_k.cta_chunks_reciprocal = ceil_div(1 << 16, split_k.cta_chunks);
  const int partials = p.tile.k_slices * split_k.cluster_ctas;
  return partials > 1 ? split_k.slice_warps * partials * split_k.cta_chunks * kChunkBytes : 0;
}

void size_stages(GemmParams& p, const KernelConfig& config, const Format& format) {
  const bool is_ss = config.family == Family::kSs;
  const int tile_bytes = is_ss ? kBlockRows * kBlockK + kSsScaleBytes : tile_layout(format).bytes();
  const int weight_bytes = p.tile.row_blocks * p.tile.k_slices * tile_bytes;
  const int x_bytes = config.stage_swizzles * p.tile.k_slices * p.tile.stage_tokens * config.swizzle_bytes;
  const int scale_words = config.codec.scale_words() ? config.codec.scale_words() : p.x.groups;
  p.shared.weights.stage_bytes = format.is_marlin() || is_ss ? round_up(weight_bytes, kBoxAlignment) : weight_bytes;
  p.shared.activations.stage_bytes = p.x.quantizes ? x_bytes : round_up(x_bytes, kSwizzleAlignment);
  p.shared.scales.stage_bytes = p.tile.k_slices * scale_words * config.block_m * sizeof(float);
}

// `rounds` counts the stages of weights that a CTA has work for.
bool count_stages(Plan& plan, const KernelConfig& config, int rounds, Room room, const DeviceProfile& device,
                  const Plan& request) {
  const int most = config.uses_wgmma() ? kMaxTmaStages : kMaxCpAsyncStages;
  if (!config.uses_wgmma()) {
    const int useful = device.arch < 80 ? 2 : std::min(most, rounds + 1);  // Turing's loads do not run ahead.
    if (!deepen_together(plan, useful, room, request)) return false;
  } else if (config.shares_barriers) {
    if (!deepen_together(plan, std::clamp(rounds, 2, most), room, request)) return false;
  } else {
    deepen_in_turn(plan, config.x_stages_per_k_block(), rounds, room, request);
  }
  return plan.x_stages >= 2 && plan.weight_stages >= std::min(2, rounds) &&
         std::max(plan.weight_stages, plan.x_stages) <= most;
}

// Lays out shared memory as | barriers | activations | output | weights | scales | tiles |. The buffer of a split-K
// reduction later replaces all but the barriers.
bool lay_out_shared_memory(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const KernelConfig& config = launch.config;
  Plan& plan = launch.plan;
  GemmParams& p = launch.params;
  SharedMemoryParams& shared = p.shared;
  // Under PDL, the CTAs of different dense layers replace each other on an SM. Shares of equal sizes leave no gaps.
  const bool takes_whole_share = device.has_clusters() && !shape.experts && !config.is_wide();
  const auto share = [&](int ctas) { return shared_bytes_of_cta(device, ctas, takes_whole_share) - kDataAt; };
  // Few tokens leave an expert's launch little to do, so even a CTA that is alone keeps room for the next launch.
  const bool is_brief = shape.experts && config.uses_wgmma() && config.block_m <= 32;
  const int capacity = share(std::max(plan.occupancy, is_brief ? 2 : 1));

  const int dense_tiles = ceil_div(p.schedule.n_tiles * p.schedule.m_tiles, p.schedule.ctas);
  const int cta_tiles = shape.experts && config.persistent ? kMaxTmaStages : std::min(dense_tiles, kMaxTmaStages);
  const int tile_rounds = ceil_div(p.schedule.split_k_blocks, plan.k_slices);
  const int tiles_bytes = shape.experts ? (config.persistent ? kTileStages : 1) * tile_stage_bytes(plan.block_m) : 0;
  const int ss_tokens = config.family == Family::kSs && plan.splits == 1 ? plan.block_m : 0;
  const int output_tokens = shape.experts && p.y.tma_stores ? kOutputBoxes * kOutputBoxTokens : ss_tokens;
  const int output_bytes = output_tokens * plan.row_blocks * kSwizzleBytes;

  size_stages(p, config, shape.format);
  Room room{capacity - tiles_bytes - output_bytes, shared.weights.stage_bytes,
            shared.activations.stage_bytes + shared.scales.stage_bytes};
  if (p.x.quantizes) {  // The CTA then keeps all its activations.
    if (tile_rounds > capacity / room.x_stage) return false;
    room.bytes -= tile_rounds * std::exchange(room.x_stage, 0);
  }
  if (!count_stages(plan, config, tile_rounds * cta_tiles, room, device, request)) return false;

  int end = kDataAt;
  const auto take = [&](int bytes) { return std::exchange(end, end + bytes); };
  const auto place = [&](PipelineLayout& pipeline, int stages) {
    pipeline.stages = stages;
    pipeline.data_at = take(stages * pipeline.stage_bytes);
  };
  place(shared.activations, p.x.quantizes ? tile_rounds : plan.x_stages);
  shared.output_at = take(output_bytes);
  place(shared.weights, plan.weight_stages);
  place(shared.scales, shared.activations.stages);
  shared.tiles_at = take(tiles_bytes);
  // A wgmma that is wider than the stage reads past the end of the activations.
  end = std::max(end, shared.weights.data_at + (plan.block_m - p.tile.stage_tokens) * kSwizzleBytes);

  const int used = std::max(end - kDataAt, plan_reduction(p, config));
  // Claim so much that no more CTAs move in than were planned for.
  const int claimed = std::min(share(plan.occupancy), device.shared_bytes / (plan.occupancy + 1));
  launch.shared_bytes = kDataAt + (takes_whole_share ? capacity : std::max(used, claimed));
  return used <= capacity;
}

// The next kernel should fill its pipeline while this one ends and memory would be idle. So the PDL trigger comes a
// pipeline's depth before the last load. It must not come before the previous kernel has left, or CTAs pile up unevenly
// on the SMs. That is known once the pipeline has wrapped.
int pdl_trigger_bytes(const GemmParams& p, const GemmShape& shape) {
  const int stages = p.shared.weights.stages, k_blocks = p.schedule.split_k_blocks;
  const int round = std::max(ceil_div(k_blocks, p.tile.k_slices) - 1 - stages, stages);
  return shape.experts ? 0 : std::max(k_blocks - round * p.tile.k_slices, 0) * tile_layout(shape.format).bytes();
}

// CTAs that all start together fill their pipelines at about the rate of Hopper's fastest memory.
int prologue_cycles(const Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  constexpr int kBytesPerCycle = 17;  // for each SM
  const int64_t ctas = int64_t{launch.params.schedule.ctas} * launch.grid_y;
  if (shape.experts || ctas > device.sm_count * launch.plan.occupancy) return 0;
  return launch.params.shared.weights.stage_bytes * ctas / (device.sm_count * kBytesPerCycle);
}

}  // namespace

bool shares_sms_with_quantizer(const Launch& launch, const GemmShape& shape) {
  const KernelConfig& config = launch.config;
  const bool follows_quantizer = shape.format.input.is_quantized() && !launch.params.x.quantizes;
  if (!follows_quantizer || shape.experts || !config.uses_wgmma()) return false;
  const int own = scheduler_registers(launch.threads / 32 * launch.plan.occupancy, config.registers);
  const int quantizers = scheduler_registers(ceil_div(shape.k_blocks, kQuantizerWarpKBlocks), kPlainRegisters);
  return config.block_m <= 32 && launch.plan.occupancy > 1 && own + quantizers <= kSchedulerRegisters;
}

bool plan_pipelines(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  if (!lay_out_shared_memory(launch, shape, device, request)) return false;
  launch.params.shared.pdl_trigger_bytes = pdl_trigger_bytes(launch.params, shape);
  launch.params.shared.prologue_cycles = prologue_cycles(launch, shape, device);
  return true;
}

}  // namespace humming
