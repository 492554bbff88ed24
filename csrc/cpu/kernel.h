// The vectorised part of the CPU GEMM, which exists once for each instruction set.
#pragma once

#include "gemm/problem.h"

namespace humming {

constexpr int kChunkTokens = 192;  // tokens that share one decoding of a weight

// Some consecutive tokens, with their activations as fp32 [k-block][token][kBlockK], in packed column order.
struct TokenChunk {
  int first, count;
  float* x;
};

struct CpuKernel {
  // Fills in the activations of the chunk's token `token`, which are already rotated and quantized.
  void (*widen_token)(const GemmProblem& problem, const TokenChunk& chunk, int token);
  // Writes the chunk's outputs for 64 rows of the weight.
  void (*multiply_block)(const GemmProblem& problem, const TokenChunk& chunk, int row_block);
};

extern const CpuKernel baseline_kernel, avx2_kernel, avx512_kernel;

// Applies the activation function or the residual to some of a token's sums, and stores them.
void store_fused(const GemmProblem& problem, int64_t token, int first_row, int rows, const float* sums);

}  // namespace humming
