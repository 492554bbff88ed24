// Runs passes on the GPU, one thread for each item. Decoding a band has a kernel of its own.
#include <cuda_runtime.h>

#include <algorithm>

#include "gemm/bands.h"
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

void launch(const DecodeBand& job, cudaStream_t stream) {
  constexpr int kGridHeight = 65535;
  const BandPass pass(job);
  for (int first = 0; first < job.row_blocks(); first += kGridHeight) {
    const dim3 grid(job.k_blocks(), std::min(job.row_blocks() - first, kGridHeight), job.count);
    with_code_layout(job.source.format, [&](auto bits, auto bytes) {
      dequantize_tiles<decltype(bits)::value, decltype(bytes)::value>
          <<<grid, 32 * kDequantizeWarps, 0, stream>>>(pass, first);
    });
  }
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
template void run_on_cuda(const DecodeBand&, void*);
template void run_on_cuda(const StageBandInputs&, void*);
template void run_on_cuda(const CopyBandCodes&, void*);
template void run_on_cuda(const FinishBand&, void*);

}  // namespace humming
