// Launches the kernels of a dense product.
#include "gemm/epilogue/fused_store.cuh"
#include "launch/dispatch.h"
#include "launch/launch.h"

namespace humming {
namespace {

constexpr int kFinishThreads = 256;

// Adds up the workspace of split-K, on a GPU without clusters.
__global__ void __launch_bounds__(kFinishThreads) reduce_split_k(const GemmParams p) {
  const int row = 2 * (blockIdx.x * kFinishThreads + threadIdx.x);
  if (row >= p.weight.n) return;
  for (int64_t token = blockIdx.y; token < p.x.m; token += gridDim.y) {
    float2 sums = {};
    for (int64_t split = 0; split < p.schedule.splits; ++split) {
      const int64_t at = (split * p.x.m + token) * (p.weight.row_blocks * kBlockRows) + row;
      const float2 part = *reinterpret_cast<const float2*>(p.split_k.workspace + at);
      sums = {sums.x + part.x, sums.y + part.y};
    }
    store_fused_pair(p, p.weight.codec.dtype, token, row, sums, p.y.residual);
  }
}

// Zeroes the counters of stream-K. Unlike a memset, a kernel keeps the chain of PDL unbroken.
__global__ void __launch_bounds__(kFinishThreads) clear_counters(int* counters, int count) {
  ptx::pdl_trigger();
  ptx::pdl_wait();
  for (int i = threadIdx.x; i < count; i += kFinishThreads) counters[i] = 0;
}

// The runtime answers questions on clusters only for some kernel.
__global__ void cluster_probe() {}

void prepare_stream_k(GemmParams& p, const Launcher& launcher, const AllocateScratch& allocate) {
  const int warps = p.stream_k.cut_tiles * p.tile.multicast * p.tile.consumer_warps;
  const size_t bytes = size_t(warps) * (1 + p.stream_k.tails) * p.stream_k.chunks * kChunkBytes;
  char* scratch = static_cast<char*>(allocate(bytes + warps * sizeof(int)));
  p.stream_k.partials = reinterpret_cast<float*>(scratch);
  p.stream_k.arrivals = reinterpret_cast<int*>(scratch + bytes);
  launcher.run(clear_counters, {dim3(1), kFinishThreads}, p.stream_k.arrivals, warps);
}

bool can_load_scales_by_tma(const GemmParams& p) {
  const InputScales& scales = p.x.scales;
  const auto floats =
      reinterpret_cast<uintptr_t>(scales.data) / sizeof(float) | scales.group_stride | p.x.m | p.tile.tokens;
  return p.x.groups && scales.row_stride == 1 && floats % 4 == 0;
}

void set_fusion(OutputParams& y, const GemmProblem& problem) {
  const int columns = problem.weight.shape.n >> problem.activation.is_gated();
  y.is_fused = true;
  y.activation = problem.activation;
  y.residual = problem.residual;
  y.residual_stride = problem.residual_stride;
  y.alignment = std::min(alignment_of(y.data, y.stride, columns), alignment_of(y.residual, y.residual_stride, columns));
  if (std::max(y.stride, y.residual_stride) > kMaxRowBytes / 2) y.alignment = 0;
  y.tma_stores = false;
}

}  // namespace

Inputs processed_inputs_cuda(const GemmProblem& problem, int device, void* stream, const AllocateScratch& allocate) {
  PackedWeight unordered = problem.weight;
  unordered.order = nullptr;
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile_of(device).has_clusters()};
  const PreparedInputs x = prepare_inputs({unordered, problem.m, problem.x, kVectorBytes}, launcher, allocate);
  return {x.data, x.stride / unordered.format.input.element_bytes(), true, x.scales, x.zero_point};
}

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate) {
  const PackedWeight& weight = problem.weight;
  const PackedShape& shape = weight.shape;
  Preparation preparation{weight, problem.m, problem.x, kVectorBytes};
  std::optional<PreparedInputs> x;
  const bool has_norm = problem.x.norm.weight;
  // Under 16-bit activations only the GEMV kernel prepares its inputs.
  const int granule = weight.format.input.is_quantized() ? kVectorBytes : kSwizzleBytes;
  if (!problem.x.quantized && ctas_can_prepare(weight.format, has_norm))
    x = inputs_in_place({weight, problem.m, problem.x, granule}, sizeof(uint16_t));

  GemmShape product{weight.format, problem.m, shape.row_blocks(), shape.k_blocks, x.has_value()};
  product.has_norm = has_norm;
  product.has_byte_scales = scales_fit_bytes(weight.format.input, problem.x.quantized);
  product.ragged = !can_store_by_tma(problem.y, problem.y_stride, shape.n);
  const DeviceProfile& profile = profile_of(device);
  const Launcher launcher{static_cast<cudaStream_t>(stream), profile.has_clusters()};
  product.most_cluster_ctas =
      most_cluster_ctas(reinterpret_cast<const void*>(cluster_probe), device, profile, launcher.stream);
  const PreparedLaunch& launch = cached_launch(product, plan, device);
  GemmParams p = launch.params;
  if (!launch.config.uses_mma_kernel()) preparation.granule = kSwizzleBytes;
  preparation.takes_codes = launch.config.codec.takes_codes();
  if (launch.prepares_inputs) {
    p.x.norm = problem.x.norm;
  } else {
    x = prepare_inputs(preparation, launcher, allocate);
  }
  set_operands(p, weight, *x, problem.bias, problem.y, problem.y_stride);
  if (problem.is_fused()) set_fusion(p.y, problem);
  if (p.schedule.splits > p.split_k.cluster_ctas) {
    p.split_k.workspace =
        static_cast<float*>(allocate(sizeof(float) * p.schedule.splits * problem.m * shape.padded_n()));
  }

  if (p.stream_k.cut_tiles) prepare_stream_k(p, launcher, allocate);
  p.x.bulk_scales = can_load_scales_by_tma(p);

  launch.run(launcher, launch.grid_x, p, weight, 1, device);

  if (p.split_k.workspace) {
    const int across = ceil_div(shape.n, 2 * kFinishThreads), down = std::min(problem.m, ceil_div(kEnoughCtas, across));
    launcher.run(reduce_split_k, {dim3(across, down), kFinishThreads}, p);
  }
}

}  // namespace humming
