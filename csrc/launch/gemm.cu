// Launches the kernels of a dense product.
#include "common/lanes.cuh"
#include "launch/dispatch.h"
#include "launch/launch.h"

namespace humming {
namespace {

constexpr int kFinishThreads = 256;

// Adds up the workspace of split-K, on a GPU without clusters.
__global__ void __launch_bounds__(kFinishThreads) reduce_split_k(const GemmParams p) {
  const int row = blockIdx.x * kFinishThreads + threadIdx.x;
  if (row >= p.weight.n) return;
  for (int64_t token = blockIdx.y; token < p.x.m; token += gridDim.y) {
    float sum = 0;
    for (int64_t split = 0; split < p.schedule.splits; ++split) {
      sum += p.split_k.workspace[(split * p.x.m + token) * (p.weight.row_blocks * kBlockRows) + row];
    }
    p.y.data[token * p.y.stride + row] = round_pair(p.weight.codec.dtype, sum, 0);
  }
}

// Zeroes the counters of stream-K. Unlike a memset, a kernel keeps the chain of PDL unbroken.
__global__ void __launch_bounds__(kFinishThreads) clear_counters(int* counters, int count) {
  ptx::pdl_trigger();
  ptx::pdl_wait();
  for (int i = threadIdx.x; i < count; i += kFinishThreads) counters[i] = 0;
}

void prepare_stream_k(GemmParams& p, const Launcher& launcher, const AllocateScratch& allocate) {
  const int warps = p.stream_k.cut_tiles * p.tile.multicast * p.tile.consumer_warps;
  const size_t bytes = size_t(warps) * (1 + p.stream_k.tails) * p.stream_k.chunks * kChunkBytes;
  char* scratch = static_cast<char*>(allocate(bytes + warps * sizeof(int)));
  p.stream_k.partials = reinterpret_cast<float*>(scratch);
  p.stream_k.arrivals = reinterpret_cast<int*>(scratch + bytes);
  launcher.run(clear_counters, {dim3(1), kFinishThreads}, p.stream_k.arrivals, warps);
}

bool can_store_by_tma(const void* y, int64_t stride, int n) {
  return (reinterpret_cast<uintptr_t>(y) / 2 | stride) % 8 == 0 && n % kBlockRows == 0 && stride >= n &&
         stride <= kMaxRowBytes / 2;
}

bool can_load_scales_by_tma(const GemmParams& p) {
  const InputScales& scales = p.x.scales;
  const auto floats =
      reinterpret_cast<uintptr_t>(scales.data) / sizeof(float) | scales.group_stride | p.x.m | p.tile.tokens;
  return p.x.groups && scales.row_stride == 1 && floats % 4 == 0;
}

}  // namespace

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate) {
  const PackedWeight& weight = problem.weight;
  const PackedShape& shape = weight.shape;
  HUMMING_REQUIRE(!problem.is_fused() && !problem.x.norm.weight, "fused_gemm does not run on a GPU yet");
  Preparation preparation{weight, problem.m, problem.x, kVectorBytes};
  std::optional<PreparedInputs> x;
  if (!problem.x.quantized && ctas_can_quantize(weight.format)) x = inputs_in_place(preparation, sizeof(uint16_t));

  GemmShape product{weight.format, problem.m, shape.row_blocks(), shape.k_blocks, x.has_value()};
  product.ragged = !can_store_by_tma(problem.y, problem.y_stride, shape.n);
  const PreparedLaunch& launch = cached_launch(product, plan, device);
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()};
  GemmParams p = launch.params;
  if (launch.config.uses_wgmma()) preparation.granule = kSwizzleBytes;
  if (!p.x.quantizes) x = prepare_inputs(preparation, launcher, allocate);
  set_operands(p, weight, *x, problem.bias, problem.y, problem.y_stride);
  if (p.schedule.splits > p.split_k.cluster_ctas) {
    p.split_k.workspace =
        static_cast<float*>(allocate(sizeof(float) * p.schedule.splits * problem.m * shape.padded_n()));
  }

  if (p.stream_k.cut_tiles) prepare_stream_k(p, launcher, allocate);
  p.x.bulk_scales = can_load_scales_by_tma(p);

  launch.run(launcher, launch.grid_x, p, weight, 1, device);

  if (p.split_k.workspace) {
    const int across = ceil_div(shape.n, kFinishThreads), down = std::min(problem.m, ceil_div(kEnoughCtas, across));
    launcher.run(reduce_split_k, {dim3(across, down), kFinishThreads}, p);
  }
}

}  // namespace humming
