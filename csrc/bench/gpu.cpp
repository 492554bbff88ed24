// Runs jobs on a GPU, and times them as humming/cli/timing.py does: back to back in a CUDA graph.
#include "bench/device.h"
#include "launch/inputs.h"
#include "launch/launch.h"

namespace humming::bench {
namespace {

constexpr int kDevice = 0;

template <class Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

int attribute(cudaDeviceAttr which) {
  int value = 0;
  if (cudaDeviceGetAttribute(&value, which, kDevice) != cudaSuccess) cudaGetLastError();
  return value;
}

// Dense 16-bit tensor-core operations of an SM in a cycle. Some cards are throttled below their family's rate.
int flops_per_cycle(int major, int minor) {
  return major == 8 && minor == 0 ? 2048 : major == 9 ? 4096 : major == 10 || major == 11 ? 8192 : 1024;
}

class Gpu : public Device {
 public:
  explicit Gpu(int64_t plan) : plan_(plan) {
    const cudaError_t status = cudaSetDevice(kDevice);
    HUMMING_REQUIRE(status == cudaSuccess, "no usable GPU: ", cudaGetErrorString(status),
                    "; --device=cpu runs the CPU back end");
    check_cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream");
  }
  ~Gpu() override { cudaStreamDestroy(stream_); }

  DeviceInfo describe() override {
    cudaDeviceProp properties;
    check_cuda(cudaGetDeviceProperties(&properties, kDevice), "querying the GPU");
    // Clocks are in kHz, and memory moves data on both edges.
    const double gbps = 2e-6 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
    const double tflops = 1e-9 * attribute(cudaDevAttrClockRate) * properties.multiProcessorCount *
                          flops_per_cycle(properties.major, properties.minor);
    if (gbps > 0) return {properties.name, gbps, tflops, "memory clock"};
    return {properties.name, copy_gbps(), tflops, "a timed copy"};
  }

  Memory allocate(size_t bytes) override {
    void* data;
    check_cuda(cudaMalloc(&data, bytes), "allocating memory");
    const Memory memory(static_cast<char*>(data), cudaFree);
    check_cuda(cudaMemsetAsync(data, 0xff, bytes, stream_), "filling memory");
    return memory;
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copying");
    wait();
  }

  std::optional<Launch> launch_for(const GemmShape& shape) override {
    return choose_launch(shape, profile_of(kDevice), Plan::decode(plan_));
  }

  // Every job gets the same scratch, as it would from torch's allocator.
  void run(const Job& job) override {
    size_t next = 0;
    const AllocateScratch scratch = [&](size_t bytes) -> void* {
      if (next == scratch_.size()) scratch_.emplace_back();
      auto& [memory, size] = scratch_[next++];
      if (size < bytes) {
        wait();
        memory = allocate(bytes);
        size = bytes;
      }
      return memory.get();
    };
    std::visit(Overloaded{[&](const GemmProblem& p) { gemm_cuda(p, plan_, kDevice, stream_, scratch); },
                          [&](const ExpertGemmProblem& p) { expert_gemm_cuda(p, plan_, kDevice, stream_, scratch); },
                          [&](const FusedMoeProblem& p) { fused_moe_cuda(p, plan_, kDevice, stream_, scratch); },
                          [&](const InputPass& pass) { process_inputs_cuda(pass, kDevice, stream_, scratch); },
                          [&](const Repack& repack) { run_on_cuda(repack, stream_); }},
               job);
  }

  double seconds_per_job(const std::vector<Job>& jobs) override {
    for (const Job& job : jobs) run(job);  // also makes the scratch, which a capture cannot
    wait();
    const Owned<cudaGraphExec_t> graph = capture(jobs);
    return seconds_of([&] { check_cuda(cudaGraphLaunch(graph.get(), stream_), "replaying a graph"); }) / jobs.size();
  }

 private:
  void wait() { check_cuda(cudaStreamSynchronize(stream_), "running kernels"); }

  Owned<cudaGraphExec_t> capture(const std::vector<Job>& jobs) {
    cudaGraph_t graph;
    check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing a graph");
    try {
      for (const Job& job : jobs) run(job);
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check_cuda(cudaStreamEndCapture(stream_, &graph), "capturing a graph");
    const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t ready;
    check_cuda(cudaGraphInstantiateWithFlags(&ready, graph, 0), "instantiating a graph");
    return {ready, cudaGraphExecDestroy};
  }

  double seconds_of(const std::function<void()>& enqueue) {
    return median_seconds([&](int count) {
      std::vector<Owned<cudaEvent_t>> marks;
      for (int i = 0; i <= count; ++i) {
        cudaEvent_t mark;
        check_cuda(cudaEventCreate(&mark), "making an event");
        marks.emplace_back(mark, cudaEventDestroy);
      }
      for (const auto& mark : marks) {  // the first pass keeps the GPU busy while the timed ones are queued
        enqueue();
        check_cuda(cudaEventRecord(mark.get(), stream_), "recording an event");
      }
      wait();
      std::vector<double> times;
      for (int i = 0; i < count; ++i) {
        float ms;
        check_cuda(cudaEventElapsedTime(&ms, marks[i].get(), marks[i + 1].get()), "reading an event");
        times.push_back(ms * 1e-3);
      }
      return times;
    });
  }

  double copy_gbps() {
    constexpr size_t kBytes = 512 << 20;
    const Memory from = allocate(kBytes), to = allocate(kBytes);
    return 2e-9 * kBytes / seconds_of([&] {
             check_cuda(cudaMemcpyAsync(to.get(), from.get(), kBytes, cudaMemcpyDeviceToDevice, stream_), "copying");
           });
  }

  const int64_t plan_;
  cudaStream_t stream_;
  std::vector<std::pair<Memory, size_t>> scratch_;
};

}  // namespace

std::unique_ptr<Device> open_gpu(int64_t plan) { return std::make_unique<Gpu>(plan); }

}  // namespace humming::bench
