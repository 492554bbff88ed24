// The GEMM on the CPU. A token's result has the same bits whatever the other tokens and the number of threads,
// unless one dynamic scale covers all of them. It rotates and quantizes x, unless x.quantized says that this is done.
#pragma once

#include "common/parallel.h"
#include "gemm/problem.h"

namespace humming {

void gemm_cpu(const GemmProblem& problem, ParallelFor parallel_for);

}  // namespace humming
