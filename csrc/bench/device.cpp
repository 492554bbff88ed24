#include "bench/device.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <thread>

#include "cpu/gemm.h"
#include "cpu/inputs.h"
#include "cpu/moe.h"

namespace humming::bench {
namespace {

void on_threads(int64_t count, int64_t grain, const RangeBody& body) {
  static const int64_t threads = std::clamp(std::thread::hardware_concurrency(), 1u, 16u);
  const int64_t parts = std::clamp<int64_t>(count / grain, 1, threads);
  std::vector<std::future<void>> others;
  for (int64_t part = 1; part < parts; ++part) {
    others.push_back(std::async(std::launch::async, body, count * part / parts, count * (part + 1) / parts));
  }
  body(0, count / parts);
  for (std::future<void>& other : others) other.get();
}

}  // namespace

double median_seconds(const std::function<std::vector<double>(int count)>& time_passes) {
  constexpr double kBudgetSeconds = 0.025;  // as in humming/cli/timing.py
  std::vector<double> times = time_passes(int(std::clamp(kBudgetSeconds / time_passes(1)[0], 3.0, 40.0)));
  std::ranges::sort(times);
  return (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
}

Memory CpuDevice::allocate(size_t bytes) {
  const Memory memory(new char[bytes]);
  memset(memory.get(), 0xff, bytes);
  return memory;
}

void CpuDevice::copy(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

void CpuDevice::run(const Job& job) {
  std::visit(Overloaded{[](const GemmProblem& problem) { gemm_cpu(problem, on_threads); },
                        [](const ExpertGemmProblem& problem) { expert_gemm_cpu(problem, on_threads); },
                        [](const FusedMoeProblem& problem) { fused_moe_cpu(problem, on_threads); },
                        [](const InputPass& pass) { process_inputs_cpu(pass, on_threads); },
                        [](const Repack& repack) { run_on_cpu(repack, on_threads); }},
             job);
}

double CpuDevice::seconds_per_job(const std::vector<Job>& jobs) {
  const auto time_passes = [&](int count) {
    std::vector<double> times;
    for (int pass = 0; pass <= count; ++pass) {
      const auto start = std::chrono::steady_clock::now();
      for (const Job& job : jobs) run(job);
      if (pass > 0) times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return times;
  };
  return median_seconds(time_passes) / jobs.size();
}

}  // namespace humming::bench
