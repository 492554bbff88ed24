#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "gemm/dispatch.h"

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
  launch.params.codec = codec_params(shape.format, kCodecs[launch.codec].spec.kind);
  const void* kernel = find_kernel(launch, shape.format.dtype, std::make_integer_sequence<int, kCodecCount>());
  HUMMING_REQUIRE(kernel, "this build has no kernel for ", shape.format.describe(), "; rebuild without HUMMING_CODECS");
  allow_all_shared_memory(kernel, profile);
  return {launch, kernel};
}

}  // namespace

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
}

}  // namespace humming
