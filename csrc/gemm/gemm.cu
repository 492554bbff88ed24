// Launches the kernels of a dense product.
#include <cuda.h>
#include <cudaTypedefs.h>

#include "common/lanes.cuh"
#include "gemm/dispatch.h"
#include "gemm/gemm.h"

namespace humming {
namespace {

constexpr int kFinishThreads = 256;

// Finishes a split on a GPU without clusters.
__global__ void __launch_bounds__(kFinishThreads) add_partial_sums(const GemmParams p) {
  const int row = blockIdx.x * kFinishThreads + threadIdx.x;
  if (row >= p.n) return;
  for (int64_t token = blockIdx.y; token < p.m; token += gridDim.y) {
    float sum = 0;
    for (int64_t part = 0; part < p.split; ++part) {
      sum += p.partial_sums[(part * p.m + token) * (p.row_blocks * kBlockRows) + row];
    }
    p.y[token * p.y_stride + row] = round_pair(p.codec.dtype, sum, 0);
  }
}

// Views activations as [line along k][token] lines, so that one box is a whole stage. What lies outside is zero.
CUtensorMap activation_map(const GemmParams& p, const Variant& variant, int device) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  constexpr cuuint32_t kLineElements = kLineBytes / sizeof(uint16_t);
  const cuuint64_t sizes[] = {kLineElements, cuuint64_t(p.m), cuuint64_t(p.x_bytes / kLineBytes)};
  const cuuint64_t strides[] = {cuuint64_t(p.x_stride), kLineBytes};
  const cuuint32_t lines = variant.stage_lines() * p.k_groups;
  const cuuint32_t box[] = {kLineElements, cuuint32_t(p.box_tokens / p.multicast), lines}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const auto make = [&] {
    return encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<char*>(p.x), sizes, strides, box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = make();
  if (result == CUDA_ERROR_INVALID_CONTEXT) bind_context(device), result = make();
  if (result != CUDA_SUCCESS) throw std::runtime_error(concat("cuTensorMapEncodeTiled failed with error ", result));
  return map;
}

}  // namespace

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate) {
  const PackedWeight& weight = problem.weight;
  const PackedShape& shape = weight.shape;
  Preparation preparation{weight, problem.m, problem.x, kPieceBytes};
  std::optional<PreparedInputs> x;
  if (!problem.x.quantized && blocks_can_quantize(weight.format)) x = inputs_in_place(preparation, sizeof(uint16_t));

  const PreparedLaunch& launch =
      cached_launch({weight.format, problem.m, shape.row_blocks(), shape.k_steps, x.has_value()}, plan, device);
  const Variant variant(launch.codec, launch.tile);
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()};
  GemmParams p = launch.params;
  if (variant.wgmma()) preparation.granule = kLineBytes;
  if (!p.quantizes) x = prepare_inputs(preparation, launcher, allocate);
  set_operands(p, weight, *x, problem.bias, problem.y, problem.y_stride);
  p.m = problem.m;
  if (p.split > p.cluster_split) {
    p.partial_sums = static_cast<float*>(allocate(sizeof(float) * p.split * p.m * shape.padded_n()));
  }

  if (variant.wgmma()) {
    launcher.run(launch.kernel, launch.grid(p.workers), p,
                 p.quantizes ? CUtensorMap{} : activation_map(p, variant, device));
  } else {
    launcher.run(launch.kernel, launch.grid(p.workers), p);
  }

  if (p.partial_sums) {
    const int across = ceil_div(p.n, kFinishThreads);
    launcher.run(add_partial_sums, {dim3(across, std::min(p.m, ceil_div(kEnoughBlocks, across))), kFinishThreads}, p);
  }
}

}  // namespace humming
