// The mixture of experts on the CPU: one expert after another, each shared among the threads.
#pragma once

#include "common/parallel.h"
#include "moe/problem.h"
#include "moe/router.h"

namespace humming {

void expert_gemm_cpu(const ExpertGemmProblem& problem, ParallelFor parallel_for);

void fused_moe_cpu(const FusedMoeProblem& problem, ParallelFor parallel_for);

void route_cpu(const RouterProblem& problem, ParallelFor parallel_for);

}  // namespace humming
