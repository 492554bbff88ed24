// The entry points on the current CUDA device. They need neither torch nor a CUDA header, and never wait for the GPU.
//
// `plan` is 0, or the code of a Plan whose non-zero fields are forced. A call throws if no legal plan has them.
#pragma once

#include <functional>

#include "gemm/problem.h"
#include "moe/problem.h"
#include "moe/router.h"

namespace humming {

// Returns device memory that is aligned to 256 bytes, and stays valid for the work that the call puts on its stream.
using AllocateScratch = std::function<void*(size_t bytes)>;

void gemm_cuda(const GemmProblem& problem, int64_t plan, int device, void* stream, const AllocateScratch& allocate);

// The problem's activations once they are normalized, rotated and quantized, in their own order of columns.
Inputs processed_inputs_cuda(const GemmProblem& problem, int device, void* stream, const AllocateScratch& allocate);

void expert_gemm_cuda(const ExpertGemmProblem& problem, int64_t plan, int device, void* stream,
                      const AllocateScratch& allocate);

void fused_moe_cuda(const FusedMoeProblem& problem, int64_t plan, int device, void* stream,
                    const AllocateScratch& allocate);
void route_cuda(const RouterProblem& problem, int device, void* stream, const AllocateScratch& allocate);

void process_inputs_cuda(const InputPass& pass, int device, void* stream, const AllocateScratch& allocate);

}  // namespace humming
