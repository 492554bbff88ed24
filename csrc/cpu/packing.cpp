// Runs the passes of packing and of bands on the CPU's threads.
#include "gemm/bands.h"
#include "quant/repack.h"
#include "quant/unpack.h"

namespace humming {
namespace {

constexpr int64_t kGrain = 1024;  // items that are worth waking a thread for

// The pass is a copy, so the compiler knows that no store changes it.
template <class Pass>
__attribute__((flatten)) void run_items(const Pass pass, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item) pass(item);
}

}  // namespace

template <class Job>
void run_on_cpu(const Job& job, ParallelFor parallel_for) {
  run_passes(job, [parallel_for](int64_t count, const auto& pass) {
    parallel_for(count, kGrain, [&pass](int64_t begin, int64_t end) { run_items(pass, begin, end); });
  });
}

template void run_on_cpu(const Repack&, ParallelFor);
template void run_on_cpu(const Unpack&, ParallelFor);
template void run_on_cpu(const Dequantize&, ParallelFor);
template void run_on_cpu(const DecodeBand&, ParallelFor);
template void run_on_cpu(const StageBandInputs&, ParallelFor);
template void run_on_cpu(const CopyBandCodes&, ParallelFor);
template void run_on_cpu(const FinishBand&, ParallelFor);

}  // namespace humming
