// Picks the instruction set and shares the work among threads.
#include "cpu/gemm.h"

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "cpu/inputs.h"
#include "cpu/kernel.h"

namespace humming {
namespace {

constexpr int64_t kPassFloats = 1 << 22;     // bounds the fp32 copy of the activations, unless one chunk is larger
constexpr int64_t kGrainElements = 1 << 15;  // of activations or weights: less is not worth waking a thread for

// ATEN_CPU_CAPABILITY lowers the choice, as it does for torch's own kernels.
const CpuKernel& select_kernel() {
#ifdef __x86_64__
  const char* variable = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view limit = variable ? variable : "";
  const bool avx2 = limit != "default" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && limit != "avx2" && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx2) return avx512 ? avx512_kernel : avx2_kernel;
#endif
  return baseline_kernel;
}

void multiply(const GemmProblem& problem, ParallelFor parallel_for) {
  static const CpuKernel& kernel = select_kernel();
  const int64_t padded_k = problem.weight.shape.padded_k(), row_blocks = problem.weight.shape.row_blocks();
  const int pass_tokens = std::max<int64_t>(kPassFloats / padded_k / kChunkTokens, 1) * kChunkTokens;
  const std::unique_ptr<float[]> x(new float[std::min(problem.m, pass_tokens) * padded_k]);

  for (int first = 0; first < problem.m; first += pass_tokens) {
    const int tokens = std::min(problem.m - first, pass_tokens);
    // Chunks of equal size, so that each thread's range of tasks is as much work as the next.
    const int chunks = ceil_div(tokens, kChunkTokens), chunk_tokens = ceil_div(tokens, chunks);
    const auto chunk = [&](int index) {
      const int start = index * chunk_tokens;
      return TokenChunk{first + start, std::min(tokens - start, chunk_tokens), x.get() + start * padded_k};
    };
    parallel_for(tokens, ceil_div(kGrainElements, padded_k), [&](int64_t begin, int64_t end) {
      for (int at = begin; at < end; ++at) kernel.widen_token(problem, chunk(at / chunk_tokens), at % chunk_tokens);
    });
    const int64_t grain = ceil_div(kGrainElements, padded_k * kBlockRows * chunk_tokens);
    parallel_for(chunks * row_blocks, grain, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin; at < end; ++at) kernel.multiply_block(problem, chunk(at / row_blocks), at % row_blocks);
    });
  }
}

}  // namespace

void store_fused(const GemmProblem& problem, int64_t token, int first_row, int rows, const float* sums) {
  const FloatType dtype = problem.weight.format.dtype;
  const bool gated = problem.activation.is_gated();
  for (int row = 0; row < rows; row += 1 + gated) {
    const int column = (first_row + row) >> gated;
    float output[] = {sums[row]};
    activate(problem.activation, output, {gated ? sums[row + 1] : 1});
    if (problem.residual) output[0] += load_float(dtype, problem.residual, token * problem.residual_stride + column);
    store_float(dtype, problem.y, token * problem.y_stride + column, output[0]);
  }
}

void gemm_cpu(const GemmProblem& problem, ParallelFor parallel_for) {
  const Format& format = problem.weight.format;
  const bool is_ready = problem.x.quantized || (format.input == InputFormat{} && !problem.x.norm.weight);
  if (is_ready) return multiply(problem, parallel_for);
  const ProcessedInputs processed(format.input, format.dtype, {}, problem.m, problem.weight.shape.k, problem.x,
                                  parallel_for);
  GemmProblem ready = problem;
  ready.x = processed.inputs();
  multiply(ready, parallel_for);
}

}  // namespace humming
