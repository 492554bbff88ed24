// The mixture of experts on the current CUDA device. Neither call waits for it. `plan` is as in gemm/gemm.h.
#pragma once

#include "moe/problem.h"

namespace humming {

void expert_gemm_cuda(const ExpertGemmProblem& problem, int64_t plan, int device, void* stream,
                      const AllocateScratch& allocate);

void fused_moe_cuda(const FusedMoeProblem& problem, int64_t plan, int device, void* stream,
                    const AllocateScratch& allocate);

}  // namespace humming
