// The GEMM on the CPU. A token's result has the same bits whatever the other tokens and the number of threads.
#pragma once

#include "cpu/parallel.h"
#include "gemm/problem.h"

namespace humming {

void gemm_cpu(const GemmProblem& problem, ParallelFor parallel_for);

}  // namespace humming
