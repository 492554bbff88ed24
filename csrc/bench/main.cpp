// Hands the cases to Google Benchmark. One iteration is one whole measurement, which the device times itself.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <iostream>

#include "bench/check.h"

namespace humming::bench {
namespace {

std::unique_ptr<Device> open_device(const Options& options) {
  if (options.on_cpu) return std::make_unique<CpuDevice>();
#ifdef HUMMING_WITH_CUDA
  return open_gpu(options.plan);
#else
  throw std::invalid_argument("this build has no GPU kernels; set HUMMING_CUDA_ARCHS in CMake, or pass --device=cpu");
#endif
}

class Runner {
 public:
  explicit Runner(const Options& options) : device_(open_device(options)), info_(device_->describe()) {
    if (options.peak_gbps) {
      info_.gbps = options.peak_gbps;
      info_.gbps_source = "--peak_gbps";
    }
    if (options.peak_tflops) info_.tflops = options.peak_tflops;
    benchmark::AddCustomContext("device", info_.name);
    if (info_.gbps) benchmark::AddCustomContext("peak GB/s", concat(int(info_.gbps), ", from ", info_.gbps_source));
    if (info_.tflops) benchmark::AddCustomContext("peak 16-bit TFLOPS", concat(int(info_.tflops)));
  }

  void measure(benchmark::State& state, const Workload& work, int m) try {
    if (!case_ || case_->work.name != work.name) case_.emplace(work);
    const Staged staged = stage_and_check(*case_, *device_, m, true);
    double seconds = 0;
    for (auto _ : state) state.SetIterationTime(seconds = device_->seconds_per_job(staged.jobs));

    const double gbps = staged.bytes / seconds / 1e9, tflops = staged.flops / seconds / 1e12;
    const double peak_tflops = info_.tflops * (work.format.input.is_quantized() ? 2 : 1);
    state.counters["GB/s"] = gbps;
    state.counters["TFLOPS"] = tflops;
    const double share = std::max(info_.gbps ? gbps / info_.gbps : 0, peak_tflops ? tflops / peak_tflops : 0);
    if (share > 0) state.counters["% of limit"] = 100 * share;
    state.SetLabel(staged.label);
  } catch (const std::exception& error) {
    state.SkipWithError(error.what());
    failed = true;
  }

  bool failed = false;

 private:
  const std::unique_ptr<Device> device_;
  DeviceInfo info_;
  std::optional<Case> case_;  // its weights serve every number of tokens
};

int run(std::vector<char*> arguments) {
  for (const std::string argument : arguments) {
    if (argument == "--help" || argument == "-h") {
      std::cout << kUsage;
      return 0;
    }
  }
  char tabular[] = "--benchmark_counters_tabular=true";
  arguments.insert(arguments.begin() + 1, tabular);
  int count = arguments.size();
  arguments.push_back(nullptr);
  benchmark::Initialize(&count, arguments.data(), [] {
    throw std::invalid_argument("a --benchmark_ flag has a value that Google Benchmark does not take; see --help");
  });
  const Options options = parse_options({arguments.begin() + 1, arguments.begin() + count});

  Runner runner(options);
  for (const Workload& work : options.workloads) {
    for (const int m : options.tokens) {
      const std::string name = work.kind == Kind::kRepack ? work.name : concat(work.name, "/m:", m);
      benchmark::RegisterBenchmark(name.c_str(), [&, m](benchmark::State& state) { runner.measure(state, work, m); })
          ->UseManualTime()
          ->Iterations(1)
          ->Unit(benchmark::kMicrosecond);
    }
  }
  const bool any = benchmark::RunSpecifiedBenchmarks() > 0;
  benchmark::Shutdown();
  return runner.failed || !any;
}

}  // namespace
}  // namespace humming::bench

int main(int count, char** arguments) try {
  return humming::bench::run({arguments, arguments + count});
} catch (const std::exception& error) {
  std::cerr << "humming_bench: " << error.what() << "\n";
  return 2;
}
