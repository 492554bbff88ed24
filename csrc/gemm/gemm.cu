// Launches the kernels of a dense product.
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

bool can_box_stores(const void* y, int64_t stride, int n) {
  return (reinterpret_cast<uintptr_t>(y) / 2 | stride) % 8 == 0 && n % kBlockRows == 0 && stride >= n &&
         stride <= kMaxRowBytes / 2;
}

}  // namespace

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate) {
  const PackedWeight& weight = problem.weight;
  const PackedShape& shape = weight.shape;
  Preparation preparation{weight, problem.m, problem.x, kPieceBytes};
  std::optional<PreparedInputs> x;
  if (!problem.x.quantized && blocks_can_quantize(weight.format)) x = inputs_in_place(preparation, sizeof(uint16_t));

  GemmShape product{weight.format, problem.m, shape.row_blocks(), shape.k_steps, x.has_value()};
  product.ragged = !can_box_stores(problem.y, problem.y_stride, shape.n);
  const PreparedLaunch& launch = cached_launch(product, plan, device);
  const Variant variant(launch.codec, launch.tile);
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()};
  GemmParams p = launch.params;
  if (variant.wgmma()) preparation.granule = kLineBytes;
  if (!p.quantizes) x = prepare_inputs(preparation, launcher, allocate);
  set_operands(p, weight, *x, problem.bias, problem.y, problem.y_stride);
  p.m = problem.m, p.boxed_stores = !product.ragged;
  if (p.split > p.cluster_split) {
    p.partial_sums = static_cast<float*>(allocate(sizeof(float) * p.split * p.m * shape.padded_n()));
  }

  const bool has_map = variant.wgmma() && !p.quantizes;
  launch.run(launcher, launch.grid_x, p, has_map ? activation_map(p, variant, device) : CUtensorMap{}, 1, device);

  if (p.partial_sums) {
    const int across = ceil_div(p.n, kFinishThreads);
    launcher.run(add_partial_sums, {dim3(across, std::min(p.m, ceil_div(kEnoughBlocks, across))), kFinishThreads}, p);
  }
}

}  // namespace humming
