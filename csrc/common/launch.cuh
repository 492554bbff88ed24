// The CUDA runtime, as the launchers use it. Every failure becomes an exception.
#pragma once

#include <cuda_runtime.h>

#include <charconv>
#include <cstdlib>
#include <map>
#include <string_view>

#include "common/base.h"
#include "common/device.h"

namespace humming {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(concat("CUDA error while ", doing, ": ", cudaGetErrorString(status)));
}

// Plans for a smaller GPU. `text` is HUMMING_GPU_PROFILE: its SMs, and optionally a comma and an SM's KiB of shared
// memory.
inline DeviceProfile forced_profile(DeviceProfile profile, std::string_view text) {
  constexpr int kMostSms = 4096, kLeastKib = 64;
  const auto number = [](std::string_view digits) {
    int value = 0;
    return std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr == digits.data() + digits.size()
               ? value
               : 0;
  };
  const size_t comma = text.find(',');
  const int most_kib = profile.shared_bytes / 1024, sms = number(text.substr(0, comma));
  const int kib = comma == text.npos ? most_kib : number(text.substr(comma + 1));
  HUMMING_REQUIRE(sms >= 1 && sms <= kMostSms && kib >= kLeastKib && kib <= most_kib,
                  "HUMMING_GPU_PROFILE must be SMS or SMS,KIB, with 1 to ", kMostSms, " SMs and ", kLeastKib, " to ",
                  most_kib, " KiB of shared memory, got '", std::string(text), "'");
  // Turing reserves nothing, so there a CTA may have all of it.
  if (profile.arch < 80 && kib < most_kib) profile.reserved_shared_bytes = 0;
  profile.sm_count = sms;
  profile.shared_bytes = kib * 1024;
  return profile;
}

// `kernel` is any of the library's. It tells which architecture's code this device runs, which may be an older one.
inline DeviceProfile device_profile(int device, const void* kernel) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check_cuda(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor), minor = attribute(cudaDevAttrComputeCapabilityMinor);
  cudaFuncAttributes built;
  const cudaError_t status = cudaFuncGetAttributes(&built, kernel);
  if (status != cudaSuccess) {
    check_cuda(status, concat("loading kernels for compute capability ", major, ".", minor,
                              " (7.5 is the oldest supported; rebuild with TORCH_CUDA_ARCH_LIST naming this GPU)")
                           .c_str());
  }
  const DeviceProfile profile{built.ptxVersion, attribute(cudaDevAttrMultiProcessorCount),
                              attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                              attribute(cudaDevAttrReservedSharedMemoryPerBlock)};
  const char* forced = std::getenv("HUMMING_GPU_PROFILE");
  return forced && *forced ? forced_profile(profile, forced) : profile;
}

inline void allow_all_shared_memory(const void* kernel, const DeviceProfile& device) {
  const int bytes = device.shared_bytes - device.reserved_shared_bytes;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "loading a kernel");
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100), "loading a kernel");
}

// The most CTAs of a cluster on this stream, if each takes a whole SM. `kernel` is any that can be launched.
//
// The CUDA Programming Guide says, under "Thread Block Clusters": "on GPU hardware or MIG configurations which are too
// small to support 8 multiprocessors the maximum cluster size will be reduced accordingly". A green context may reduce
// it too, and belongs to a stream. So each thread asks once for each stream.
inline int most_cluster_ctas(const void* kernel, int device, const DeviceProfile& profile, cudaStream_t stream) {
  constexpr size_t kMostStreams = 1 << 10;
  thread_local std::map<std::pair<int, cudaStream_t>, int> known;
  if (!profile.has_clusters()) return kPortableClusterCtas;  // No plan has any.
  if (const auto found = known.find({device, stream}); found != known.end()) return found->second;

  // A capture must not be disturbed. If that is a stream's first use, the current context answers for it.
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream, &capture), "querying the stream");
  const bool is_capturing = capture != cudaStreamCaptureStatusNone;
  allow_all_shared_memory(kernel, profile);
  const dim3 ctas(840);  // a multiple of every size
  const cudaLaunchConfig_t config{ctas, dim3(32), size_t(profile.shared_bytes - profile.reserved_shared_bytes),
                                  is_capturing ? nullptr : stream};
  int most = 0;
  if (cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config) != cudaSuccess) cudaGetLastError();
  if (most < 1 || most > kPortableClusterCtas) most = kPortableClusterCtas;  // If that is wrong, the launch says so.
  if (known.size() == kMostStreams) known.clear();
  if (!is_capturing) known[{device, stream}] = most;
  return most;
}

// Driver functions are found at run time, so that the library loads where there is no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
  if (!function) throw std::runtime_error(concat("the CUDA driver has no ", name));
  return reinterpret_cast<Function>(function);
}

// A thread has no context until its first runtime call, and driver calls need one.
inline void bind_context(int device) { check_cuda(cudaSetDevice(device), "selecting the GPU"); }

struct Grid {
  dim3 ctas;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // along y
};

struct Launcher {
  cudaStream_t stream;
  bool dependent;  // the kernels wait for their predecessor themselves, so they may start before it ends

  template <class Kernel, class... Arguments>
  void run(Kernel* kernel, const Grid& grid, const Arguments&... arguments) const {
    cudaLaunchAttribute attributes[2];
    unsigned count = 0;
    if (dependent) {
      attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
      attributes[count].id = cudaLaunchAttributeClusterDimension;
      attributes[count++].val.clusterDim = {1, unsigned(grid.cluster), 1};
    }
    const cudaLaunchConfig_t config{grid.ctas, dim3(grid.threads), size_t(grid.shared_bytes),
                                    stream,    attributes,         count};
    void* pointers[] = {const_cast<Arguments*>(&arguments)...};
    check_cuda(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), pointers), "launching a kernel");
  }
};

}  // namespace humming
