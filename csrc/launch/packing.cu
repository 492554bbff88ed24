// Runs the packing passes on the GPU, one thread for each item. Dequantizing to 16 bits has a kernel of its own.
#include <cuda_runtime.h>

#include <algorithm>

#include "quant/dequantize_kernel.cuh"
#include "quant/repack.h"

namespace humming {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMaxCtas = 1 << 30;

template <class Pass>
__global__ void pass_kernel(int64_t count, const __grid_constant__ Pass pass) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < count; item += stride) pass(item);
}

struct LaunchPass {
  cudaStream_t stream;

  template <class Pass>
  void operator()(int64_t count, const Pass& pass) const {
    pass_kernel<<<unsigned(std::min(ceil_div(count, kThreads), kMaxCtas)), kThreads, 0, stream>>>(count, pass);
  }
};

template <class Job>
void launch(const Job& job, cudaStream_t stream) {
  run_passes(job, LaunchPass{stream});
}

void launch(const Dequantize& job, cudaStream_t stream) {
  const PackedWeight& weight = job.source;
  const int64_t tiles = int64_t{weight.shape.row_blocks()} * weight.shape.k_blocks;
  const bool is_usual = job.result_type != FloatType::kFloat32 && !weight.order && weight.shape.k % kDequantizeRun == 0;
  if (!is_usual || tiles > kMaxCtas) return run_passes(job, LaunchPass{stream});
  with_code_layout(weight.format, [&](auto bits, auto bytes) {
    dequantize_tiles<decltype(bits)::value, decltype(bytes)::value>
        <<<unsigned(tiles), kDequantizeThreads, 0, stream>>>({PackedSource(weight), job.result, job.result_type});
  });
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  const char* hint = status == cudaErrorNoKernelImageForDevice ? kRebuildHint : "";
  throw std::runtime_error(concat("a packing kernel failed: ", cudaGetErrorString(status), ". ", hint));
}

}  // namespace

template <class Job>
void run_on_cuda(const Job& job, void* stream_handle) {
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  cudaGetLastError();  // forgets a failed launch that an earlier call has already reported
  launch(job, stream);
  check(cudaGetLastError());
  if constexpr (std::is_same_v<Job, Repack>) {
    cudaStreamCaptureStatus capture;
    check(cudaStreamIsCapturing(stream, &capture));
    if (capture == cudaStreamCaptureStatusNone) check(cudaStreamSynchronize(stream));
  }
}

template void run_on_cuda(const Repack&, void*);
template void run_on_cuda(const Unpack&, void*);
template void run_on_cuda(const Dequantize&, void*);

}  // namespace humming
