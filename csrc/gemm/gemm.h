// The GEMM on the current CUDA device. No torch here, and no CUDA header: bindings and benchmarks both call this.
#pragma once

#include "common/scratch.h"
#include "gemm/problem.h"

namespace humming {

// `plan` is 0, or a Plan's code whose non-zero fields are forced. Throws if no legal plan has them.
void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate);

}  // namespace humming
