// Plans a product and launches its kernels.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "common/launch.cuh"
#include "gemm/gemm.h"
#include "gemm/passes.cuh"
#include "gemm/plan.h"

namespace humming {
namespace {

template <int... kCodec>
const void* find_kernel(const Launch& launch, FloatType dtype, std::integer_sequence<int, kCodec...>) {
  const std::array finders{&codec_kernel<kCodec>...};
  return finders[launch.codec](launch.tile, dtype);
}

struct PreparedLaunch {
  Launch launch;
  const void* kernel;
  bool dependent;
};

PreparedLaunch prepare_launch(const GemmShape& shape, int64_t plan, int device) {
  const DeviceProfile profile = device_profile(device, reinterpret_cast<const void*>(stage_activations));
  Launch launch = choose_launch(shape, profile, Plan::decode(plan));
  launch.params.codec = codec_params(shape.format, kCodecs[launch.codec].spec.kind);
  const void* kernel = find_kernel(launch, shape.format.dtype, std::make_integer_sequence<int, kCodecCount>());
  HUMMING_REQUIRE(kernel, "this build has no kernel for ", shape.format.describe(), "; rebuild without HUMMING_CODECS");
  allow_all_shared_memory(kernel, profile);
  return {launch, kernel, profile.has_clusters()};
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

// Views activations as [chunk of 64 columns][token][64], so that one box is a whole stage. What lies outside is zero.
CUtensorMap activation_map(const GemmParams& p, int tile_tokens, int device) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {kHalfK, cuuint64_t(p.m), cuuint64_t(p.x_columns / kHalfK)};
  const cuuint64_t strides[] = {p.x_stride * sizeof(uint16_t), kLineBytes};
  const cuuint32_t chunks = wgmma_stage_chunks(tile_tokens) * p.k_groups;
  const cuuint32_t box[] = {kHalfK, cuuint32_t(p.box_tokens / p.multicast), chunks}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto make = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<uint16_t*>(p.x), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = make();
  if (result == CUDA_ERROR_INVALID_CONTEXT) bind_context(device), result = make();
  if (result != CUDA_SUCCESS) throw std::runtime_error(concat("cuTensorMapEncodeTiled failed with error ", result));
  return map;
}

dim3 pass_grid(int items, int tokens) {
  constexpr int kEnoughBlocks = 4096;
  const int across = ceil_div(items, kPassThreads);
  return dim3(across, std::min(tokens, ceil_div(kEnoughBlocks, across)));
}

}  // namespace

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate) {
  const PackedWeight& weight = problem.weight;
  const PackedShape& shape = weight.shape;
  const auto& [launch, kernel, dependent] =
      cached_launch({weight.format, problem.m, shape.row_blocks(), shape.k_steps}, plan, device);
  const Launcher launcher{static_cast<cudaStream_t>(stream), dependent};

  GemmParams p = launch.params;
  p.slots = reinterpret_cast<const char*>(weight.slots);
  p.row_factors = weight.tables + kFactor * shape.padded_n();
  p.x = static_cast<const uint16_t*>(problem.x.data);
  p.x_stride = problem.m > 1 ? problem.x.stride : shape.k;
  p.x_columns = shape.k;
  p.bias = static_cast<const uint16_t*>(problem.bias);
  p.y = static_cast<uint16_t*>(problem.y);
  p.y_stride = problem.y_stride;
  p.m = problem.m;
  p.n = shape.n;
  p.row_blocks = shape.row_blocks();
  p.k_steps = shape.k_steps;
  p.paired_stores = (reinterpret_cast<uintptr_t>(p.y) / 2 | p.y_stride | p.n) % 2 == 0;

  const bool aligned = reinterpret_cast<uintptr_t>(p.x) % 16 == 0 && p.x_stride % 8 == 0 && p.x_stride >= shape.k;
  const bool staged = weight.order || !aligned || shape.k % kHalfK != 0;
  const size_t staged_bytes = staged ? sizeof(uint16_t) * p.m * shape.padded_k() : 0;
  const size_t partial_bytes = p.split > p.cluster_split ? sizeof(float) * p.split * p.m * shape.padded_n() : 0;
  char* scratch = staged_bytes + partial_bytes ? static_cast<char*>(allocate(staged_bytes + partial_bytes)) : nullptr;
  if (partial_bytes) p.partial_sums = reinterpret_cast<float*>(scratch + staged_bytes);

  if (staged) {
    const StagingParams staging{p.x, p.x_stride, weight.order,    reinterpret_cast<uint16_t*>(scratch),
                                p.m, shape.k,    shape.padded_k()};
    launcher.run(stage_activations, {pass_grid(staging.columns / 2, p.m), kPassThreads}, staging);
    p.x = staging.staged;
    p.x_stride = p.x_columns = staging.columns;
  }

  const Grid grid{dim3(p.workers, launch.grid_y), launch.threads, launch.shared_bytes, launch.cluster};
  if (Family(launch.plan.family) == Family::kWgmma) {
    launcher.run(kernel, grid, p, activation_map(p, launch.plan.tokens, device));
  } else {
    launcher.run(kernel, grid, p);
  }

  if (p.partial_sums) {
    const bool half = weight.format.dtype == FloatType::kFloat16;
    const auto finish = half ? add_partial_sums<FloatType::kFloat16> : add_partial_sums<FloatType::kBfloat16>;
    launcher.run(finish, {pass_grid(p.n, p.m), kPassThreads}, p);
  }
}

}  // namespace humming
