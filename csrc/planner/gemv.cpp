#include "planner/gemv.h"

#include <algorithm>
#include <utility>

#include "planner/pipelines.h"

namespace humming {
namespace {

constexpr int kMmaTiles = kBlockRows / kMmaRows;

// The prologue overlaps with the end of the previous launch, so it takes only about half of an SM's share of memory.
constexpr int kPrologueBytesPerCycle = 12;

// Of the busiest CTA.
int64_t stages_to_load(const GemvParams& gemv) {
  return int64_t{gemv.cta_tiles + (gemv.longer_ctas > 0)} * gemv.rounds;
}

// Every SM gets one CTA, so that the CTAs of the next launch are spread as evenly. Routes share the SMs out.
// Narrow experts make small CTAs, so an SM may take several of those.
bool share_out_work(Launch& launch, const GemmShape& shape, const DeviceProfile& device) {
  GemvParams& gemv = launch.params.gemv;
  const int tiles = shape.row_blocks * kMmaTiles, warps = launch.params.tile.consumer_warps;
  const int ctas = device.sm_count * std::max(launch.plan.occupancy - device.has_clusters(), 1);
  launch.grid_x = std::clamp(ctas / shape.m, 1, tiles);
  launch.params.schedule = {.n_tiles = launch.grid_x, .group_tiles = launch.grid_x};
  launch.grid_y = launch.cluster = 1;
  gemv.cta_tiles = tiles / launch.grid_x;
  gemv.longer_ctas = tiles % launch.grid_x;
  gemv.rounds = ceil_div(shape.k_blocks, warps);

  const int most = ceil_div(tiles, launch.grid_x);
  gemv.batch_tiles = ceil_div(most, ceil_div(most, launch.plan.row_blocks * kMmaTiles));
  return ceil_div(gemv.batch_tiles, kMmaTiles) == launch.plan.row_blocks && warps <= round_up(shape.k_blocks, 2);
}

// Returns the size of a stage.
int lay_out_planes(GemvPlane (&planes)[kGemvPlanes], const TileLayout& packed, int warps) {
  // A run of a TMA box has at most 1 KiB, so the codes are two.
  const int half = packed.scales_at() / kMmaTiles / 2;
  planes[0] = {.run_bytes = half, .run_stride = half, .quarter_stride = 2 * half, .warp_bytes = 2 * half};
  const auto table = [&](int tile_at, int row_bytes) {
    const int run = kMmaRows * row_bytes;
    return run ? GemvPlane{tile_at, run, kMmaTiles * run, run, packed.groups() * run} : GemvPlane{};
  };
  planes[1] = table(packed.scales_at(), packed.scale_bytes);
  planes[2] = table(packed.zeros_at(), packed.zero_bytes);
  int end = 0;
  for (GemvPlane& plane : planes) {
    if (plane.warp_bytes) plane.stage_at = std::exchange(end, round_up(end + warps * plane.warp_bytes, kBoxAlignment));
  }
  return end;
}

// Lays out shared memory as | barriers | terms | each warp's digits and partial sums | stages |.
bool lay_out_shared_memory(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  Plan& plan = launch.plan;
  GemvParams& gemv = launch.params.gemv;
  PipelineLayout& pipeline = launch.params.shared.weights;
  const int warps = launch.params.tile.consumer_warps;
  gemv.warps_at = kGemvTermsAt + gemv.batch_tiles * kGemvSumBytes;
  gemv.warp_bytes = kGemvSumsAt + gemv.batch_tiles * kGemvSumBytes;
  pipeline.data_at = round_up(gemv.warps_at + warps * gemv.warp_bytes, kBoxAlignment);
  pipeline.stage_bytes = lay_out_planes(gemv.planes, tile_layout(shape.format), warps);

  launch.shared_bytes = shared_bytes_of_cta(device, plan.occupancy, true);
  const int most = std::min((launch.shared_bytes - pipeline.data_at) / pipeline.stage_bytes,
                            device.has_wgmma() ? kMaxTmaStages : kMaxCpAsyncStages);
  const int64_t loads = std::max<int64_t>(stages_to_load(gemv), 2);
  const int useful = device.arch < 80 ? 2 : std::min<int64_t>(loads, most);  // Turing's loads do not run ahead.
  pipeline.stages = plan.weight_stages = request.weight_stages ? request.weight_stages : useful;
  return pipeline.stages >= 2 && pipeline.stages <= most;
}

}  // namespace

bool plan_gemv(Launch& launch, const GemmShape& shape, const DeviceProfile& device, const Plan& request) {
  const Format& format = shape.format;
  if (tile_layout(format).group < kLeastGemvGroup) return false;
  if (request.x_stages) return false;  // Activations have no pipeline.
  // Under PDL, the last CTA of an SM is the next launch's.
  if (!shape.experts && launch.plan.occupancy > 1 + device.has_clusters()) return false;
  // Before Hopper, its registers leave room for only so many warps.
  if (device.arch < 90 && launch.params.tile.consumer_warps * launch.plan.occupancy > kMaxGemvWarps) return false;
  if (!share_out_work(launch, shape, device) || !lay_out_shared_memory(launch, shape, device, request)) return false;

  GemmParams& p = launch.params;
  launch.prepares_inputs = shape.preparable;
  p.gemv.gain = std::ldexp(1.0f, -scale_exponent(format)) / gemv_lowering(format.dtype);
  p.gemv.trigger_stages = p.shared.weights.stages + 1;  // The next launch fills its pipeline while this one drains.
  p.shared.prologue_cycles = p.shared.weights.stage_bytes / kPrologueBytesPerCycle;
  return true;
}

}  // namespace humming
