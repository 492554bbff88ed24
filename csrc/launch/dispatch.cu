#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <atomic>
#include <map>
#include <tuple>
#include <utility>

#include "launch/dispatch.h"
#include "quant/marlin_codec.h"

namespace humming {
namespace {

std::array<std::atomic<bool>, INT8_MAX + 1> prefers_block_scaled;  // for each GPU

template <int... kShard>
const void* find_kernel(const Launch& launch, FloatType dtype, std::integer_sequence<int, kShard...>) {
  const std::array shards{&find_kernel_in_shard<kShard>...};
  return shards[shard_of(launch.codec)](launch.codec, launch.tile, dtype);
}

PreparedLaunch prepare_launch(const GemmShape& shape, int64_t plan, int device, bool block_scaled) {
  DeviceProfile profile = profile_of(device);
  profile.prefers_block_scaled = block_scaled;
  Launch launch = choose_launch(shape, profile, Plan::decode(plan));
  const auto constants = shape.format.is_marlin() ? marlin_codec_params : codec_params;
  launch.params.weight.codec = constants(shape.format, launch.config.codec.kind);
  // A block-scaled MMA multiplies bare codes, so there is no power of two to undo.
  if (launch.config.codec.block_scaled) std::ranges::fill(launch.params.weight.codec.row_gain, 1.f);
  const void* kernel = find_kernel(launch, shape.format.dtype, std::make_integer_sequence<int, kShards>());
  HUMMING_REQUIRE(kernel, "this build has no kernel for ", shape.format.describe(), "; rebuild without HUMMING_CODECS");
  allow_all_shared_memory(kernel, profile);
  return {launch, kernel};
}

// Sizes count 32-bit words in the first dimension; strides count bytes, from the second on.
template <int kRank>
CUtensorMap tensor_map(const char* data, const cuuint64_t (&sizes)[kRank], const cuuint64_t (&strides)[kRank - 1],
                       const cuuint32_t (&box)[kRank], bool swizzled, int device) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const auto make = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, kRank, const_cast<char*>(data), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = make();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    bind_context(device);
    result = make();
  }
  if (result != CUDA_SUCCESS) throw std::runtime_error(concat("cuTensorMapEncodeTiled failed with error ", result));
  return map;
}

}  // namespace

constexpr cuuint32_t kSwizzleWords = kSwizzleBytes / 4;

CUtensorMap activation_map(const GemmParams& p, const KernelConfig& config, int device) {
  const cuuint32_t tokens = config.grouped ? kInputBoxTokens : p.tile.stage_tokens / p.tile.multicast;
  const cuuint32_t swizzles = config.grouped ? 1 : config.stage_swizzles * p.tile.k_slices;
  return tensor_map<3>(p.x.data, {kSwizzleWords, cuuint64_t(p.x.m), cuuint64_t(p.x.row_bytes / kSwizzleBytes)},
                       {p.x.stride, kSwizzleBytes}, {kSwizzleWords, tokens, swizzles}, true, device);
}

CUtensorMap output_map(const GemmParams& p, int device) {
  return tensor_map<3>(
      reinterpret_cast<char*>(p.y.data), {kSwizzleWords, cuuint64_t(p.x.m), cuuint64_t(p.weight.row_blocks)},
      {cuuint64_t(2 * p.y.stride), kSwizzleBytes}, {kSwizzleWords, 16, cuuint32_t(p.tile.row_blocks)}, true, device);
}

CUtensorMap expert_output_map(const GemmParams& p, int rows, int device) {
  const cuuint64_t stride = 2 * p.y.stride, before = reinterpret_cast<uintptr_t>(p.y.data) - kOutputBoxTokens * stride;
  return tensor_map<4>(reinterpret_cast<char*>(before),
                       {kSwizzleWords, kOutputBoxTokens, cuuint64_t(rows) + 1, cuuint64_t(p.weight.row_blocks)},
                       {stride, stride, kSwizzleBytes}, {kSwizzleWords, kOutputBoxTokens, 1, 1}, true, device);
}

MarlinParams marlin_params(const GemmParams& p, const PackedWeight& weight) {
  const Format& format = weight.format;
  const MarlinTensors& tensors = weight.marlin;
  const TileLayout layout = tile_layout(format);
  MarlinParams marlin{.tensors = tensors};
  const auto plane = [&](const void* data, int width, int lines, int k_block_lines, int at_in_tile) {
    const int block_bytes = kBlockRows * width / 8, box_lines = std::max(p.tile.k_slices * k_block_lines, 1);
    const int stage_at = p.tile.row_blocks * p.tile.k_slices * at_in_tile;
    marlin.box_bytes += p.tile.row_blocks * box_lines * block_bytes;
    return MarlinPlane{static_cast<const char*>(data), block_bytes, lines, k_block_lines, box_lines, stage_at};
  };
  const int groups = format.group_size ? layout.groups() : 0;
  marlin.planes[0] =
      plane(weight.tiles, kLineColumns * format.bits, weight.shape.k / kLineColumns, kBlockK / kLineColumns, 0);
  if (format.group_size) {
    marlin.planes[1] = plane(tensors.scales, marlin_scale_width(format), tensors.groups, groups, layout.scales_at());
  } else if (format.layout == Layout::kMarlin) {
    marlin.row_scales = static_cast<const uint16_t*>(tensors.scales);
  }
  if (format.zero_point != ZeroPoint::kNone) {
    marlin.planes[2] = plane(tensors.zeros, marlin_zero_width(format), tensors.groups, groups, layout.zeros_at());
  }
  return marlin;
}

MarlinTmaMaps marlin_maps(const GemmParams& p, const MarlinParams& marlin, int experts, int device) {
  MarlinTmaMaps maps{};
  for (int i = 0; i < kMarlinPlanes; ++i) {
    const MarlinPlane& plane = marlin.planes[i];
    if (!plane.data) continue;
    const cuuint32_t bytes = plane.block_bytes, lines = plane.lines, row_blocks = p.weight.row_blocks;
    const cuuint64_t line_bytes = cuuint64_t{row_blocks} * bytes;
    maps.planes[i] = tensor_map<4>(
        plane.data, {bytes / 4, lines, row_blocks, cuuint64_t(experts)}, {line_bytes, bytes, lines * line_bytes},
        {bytes / 4, cuuint32_t(plane.box_lines), cuuint32_t(p.tile.row_blocks), 1}, false, device);
  }
  return maps;
}

GemvTmaMaps gemv_maps(const GemmParams& p, int experts, int device) {
  GemvTmaMaps maps{};
  for (int i = 0; i < kGemvPlanes; ++i) {
    const GemvPlane& plane = p.gemv.planes[i];
    if (!plane.warp_bytes) continue;
    const cuuint32_t words = plane.run_bytes / 4, runs = plane.warp_bytes / plane.run_bytes;
    const cuuint64_t packed_tiles = cuuint64_t(experts) * p.weight.row_blocks * p.weight.k_blocks;
    maps.planes[i] = tensor_map<4>(
        p.weight.tiles + plane.tile_at, {words, runs, kBlockRows / kMmaRows, packed_tiles},
        {cuuint64_t(plane.run_stride), cuuint64_t(plane.quarter_stride), cuuint64_t(p.weight.codec.tile_bytes)},
        {words, runs, 1, cuuint32_t(p.tile.consumer_warps)}, false, device);
  }
  return maps;
}

void prefer_block_scaled(int device) { prefers_block_scaled.at(device) = true; }

// Planning takes longer than a launch, so each thread remembers its recent answers.
const PreparedLaunch& cached_launch(const GemmShape& shape, int64_t plan, int device) {
  constexpr size_t kMostEntries = 1 << 14;
  thread_local std::map<std::tuple<GemmShape, int64_t, int, bool>, PreparedLaunch> cache;
  const bool block_scaled = prefers_block_scaled.at(device);
  const std::tuple key{shape, plan, device, block_scaled};
  if (const auto found = cache.find(key); found != cache.end()) return found->second;
  if (cache.size() == kMostEntries) cache.clear();
  return cache.emplace(key, prepare_launch(shape, plan, device, block_scaled)).first->second;
}

void set_operands(GemmParams& p, const PackedWeight& weight, const PreparedInputs& x, const void* bias, void* y,
                  int64_t y_stride) {
  p.weight.tiles = reinterpret_cast<const char*>(weight.tiles);
  p.weight.tables = weight.tables;
  p.weight.bias = static_cast<const uint16_t*>(bias);
  p.weight.n = weight.shape.n;
  p.x.data = x.data;
  p.x.stride = x.stride;
  p.x.row_bytes = x.bytes;
  p.x.scales = x.scales;
  p.x.scale_stride = x.scales.row_stride * sizeof(float);
  p.x.zero_point = x.zero_point;
  p.x.last_group = p.x.format.groups(weight.shape.k) - 1;
  p.y.data = static_cast<uint16_t*>(y);
  p.y.stride = y_stride;
  p.y.alignment = alignment_of(y, y_stride, p.weight.n);
}

}  // namespace humming
