// Where a benchmark runs. The cases are written once, so that the CPU back end can check the GPU.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "gemm/problem.h"
#include "moe/problem.h"
#include "planner/plan.h"
#include "quant/packing.h"

namespace humming::bench {

using Job = std::variant<GemmProblem, ExpertGemmProblem, FusedMoeProblem, InputPass, Repack>;
using Memory = std::shared_ptr<char[]>;

// A limit that is not known is 0.
struct DeviceInfo {
  std::string name;
  double gbps;
  double tflops;  // of 16-bit tensor cores; 8-bit operands have twice that
  std::string gbps_source;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual DeviceInfo describe() = 0;
  virtual Memory allocate(size_t bytes) = 0;                        // of 0xff, which is NaN in the float types
  virtual void copy(void* to, const void* from, size_t bytes) = 0;  // either may be the host's; waits for all work
  virtual std::optional<Launch> launch_for(const GemmShape& shape) = 0;
  virtual void run(const Job& job) = 0;
  virtual double seconds_per_job(const std::vector<Job>& jobs) = 0;
};

class CpuDevice : public Device {
 public:
  DeviceInfo describe() override { return {"CPU"}; }
  Memory allocate(size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  std::optional<Launch> launch_for(const GemmShape&) override { return {}; }
  void run(const Job& job) override;
  double seconds_per_job(const std::vector<Job>& jobs) override;
};

// The first visible GPU. `plan` is forced on every product.
std::unique_ptr<Device> open_gpu(int64_t plan);

// The median time of a pass over the jobs. time_passes(count) gives that many times, after a pass that it leaves out.
double median_seconds(const std::function<std::vector<double>(int count)>& time_passes);

template <class... Bodies>
struct Overloaded : Bodies... {
  using Bodies::operator()...;
};
template <class... Bodies>
Overloaded(Bodies...) -> Overloaded<Bodies...>;

}  // namespace humming::bench
