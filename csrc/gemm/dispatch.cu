#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "gemm/dispatch.h"
#include "quant/marlin_codec.h"

namespace humming {
namespace {

template <int... kCodec>
const void* find_kernel(const Launch& launch, FloatType dtype, std::integer_sequence<int, kCodec...>) {
  const std::array finders{&codec_kernel<kCodec>...};
  return finders[launch.codec](launch.tile, dtype);
}

PreparedLaunch prepare_launch(const GemmShape& shape, int64_t plan, int device) {
  const DeviceProfile& profile = profile_of(device);
  Launch launch = choose_launch(shape, profile, Plan::decode(plan));
  const auto constants = shape.format.is_marlin() ? marlin_codec_params : codec_params;
  launch.params.codec = constants(shape.format, kCodecs[launch.codec].spec.kind);
  const void* kernel = find_kernel(launch, shape.format.dtype, std::make_integer_sequence<int, kCodecCount>());
  HUMMING_REQUIRE(kernel, "this build has no kernel for ", shape.format.describe(), "; rebuild without HUMMING_CODECS");
  allow_all_shared_memory(kernel, profile);
  return {launch, kernel};
}

void set_marlin_operands(GemmParams& p, const PackedWeight& weight) {
  const Format& format = weight.format;
  const SlotLayout slot = slot_layout(format);
  MarlinParams& marlin = p.marlin;
  const auto plane = [&](const void* data, int width, int lines, int step_lines, int slot_at) {
    const int block_bytes = kBlockRows * width / 8, box_lines = std::max(p.k_groups * step_lines, 1);
    marlin.box_bytes += p.row_groups * box_lines * block_bytes;
    return MarlinPlane{static_cast<const char*>(data),     block_bytes, lines, step_lines, box_lines,
                       p.row_groups * p.k_groups * slot_at};
  };
  const MarlinTensors& tensors = marlin.tensors = weight.marlin;
  const int step_groups = format.group_size ? slot.groups() : 0;
  marlin.planes[0] =
      plane(weight.slots, kLineColumns * format.bits, weight.shape.k / kLineColumns, kStepK / kLineColumns, 0);
  if (format.group_size) {
    marlin.planes[1] = plane(tensors.scales, marlin_scale_width(format), tensors.groups, step_groups, slot.scales_at());
  } else if (format.layout == Layout::kMarlin) {
    marlin.row_scales = static_cast<const uint16_t*>(tensors.scales);
  }
  if (format.zero_point != ZeroPoint::kNone) {
    marlin.planes[2] = plane(tensors.zeros, marlin_zero_width(format), tensors.groups, step_groups, slot.zeros_at());
  }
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
  if (result == CUDA_ERROR_INVALID_CONTEXT) bind_context(device), result = make();
  if (result != CUDA_SUCCESS) throw std::runtime_error(concat("cuTensorMapEncodeTiled failed with error ", result));
  return map;
}

}  // namespace

CUtensorMap activation_map(const GemmParams& p, const Variant& variant, int device) {
  constexpr cuuint32_t kLineWords = kLineBytes / 4;
  const cuuint32_t tokens = p.box_tokens / p.multicast, lines = variant.stage_lines() * p.k_groups;
  return tensor_map<3>(p.x, {kLineWords, cuuint64_t(p.m), cuuint64_t(p.x_bytes / kLineBytes)}, {p.x_stride, kLineBytes},
                       {kLineWords, tokens, lines}, true, device);
}

CUtensorMap output_map(const GemmParams& p, int device) {
  constexpr cuuint32_t kLineWords = kLineBytes / 4;
  return tensor_map<3>(reinterpret_cast<char*>(p.y), {kLineWords, cuuint64_t(p.m), cuuint64_t(p.row_blocks)},
                       {cuuint64_t(2 * p.y_stride), kLineBytes}, {kLineWords, 16, cuuint32_t(p.row_groups)}, true,
                       device);
}

CUtensorMap plane_map(const GemmParams& p, const MarlinPlane& plane, int experts, int device) {
  const cuuint32_t bytes = plane.block_bytes, lines = plane.lines, blocks = p.row_blocks;
  const cuuint64_t line_bytes = cuuint64_t{blocks} * bytes;
  return tensor_map<4>(plane.data, {bytes / 4, lines, blocks, cuuint64_t(experts)},
                       {line_bytes, bytes, lines * line_bytes},
                       {bytes / 4, cuuint32_t(plane.box_lines), cuuint32_t(p.row_groups), 1}, false, device);
}

// Planning takes longer than a launch, so each thread remembers its recent answers.
const PreparedLaunch& cached_launch(const GemmShape& shape, int64_t plan, int device) {
  constexpr size_t kMostEntries = 1 << 14;
  thread_local std::map<std::tuple<GemmShape, int64_t, int>, PreparedLaunch> cache;
  const std::tuple key{shape, plan, device};
  if (const auto found = cache.find(key); found != cache.end()) return found->second;
  if (cache.size() == kMostEntries) cache.clear();
  return cache.emplace(key, prepare_launch(shape, plan, device)).first->second;
}

void set_operands(GemmParams& p, const PackedWeight& weight, const PreparedInputs& x, const void* bias, void* y,
                  int64_t y_stride) {
  p.slots = reinterpret_cast<const char*>(weight.slots);
  p.tables = weight.tables;
  p.n = weight.shape.n;
  p.row_blocks = weight.shape.row_blocks();
  p.k_steps = weight.shape.k_steps;
  p.x = x.data, p.x_stride = x.stride, p.x_bytes = x.bytes;
  p.input = weight.format.input;
  p.x_scale_stride = x.scales.row_stride * sizeof(float);
  p.x_scales = x.scales, p.x_zero_point = x.zero_point;
  p.x_last_group = p.input.groups(weight.shape.k) - 1;
  p.bias = static_cast<const uint16_t*>(bias);
  p.y = static_cast<uint16_t*>(y), p.y_stride = y_stride;
  p.paired_stores = (reinterpret_cast<uintptr_t>(y) / 2 | y_stride | p.n) % 2 == 0;
  if (weight.format.is_marlin()) set_marlin_operands(p, weight);
}

}  // namespace humming
