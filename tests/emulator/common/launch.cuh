// Stands in for csrc/common/launch.cuh. A kernel has finished when its launch returns.
#pragma once

#include <cuda.h>

using cudaStream_t = void*;

namespace humming {

// Device 1 has more SMs, which stream-K needs.
inline DeviceProfile device_profile(int device, const void*) {
  DeviceProfile profile = emulator::kDevice;
  if (device == 1) profile.sm_count = 6;
  return profile;
}
inline void allow_all_shared_memory(const void*, const DeviceProfile&) {}
inline int most_cluster_ctas(const void*, int, const DeviceProfile&, cudaStream_t) { return kPortableClusterCtas; }
inline void bind_context(int) {}

template <class Function>
Function driver_function(const char*) {
  return cuTensorMapEncodeTiled;
}

struct Grid {
  dim3 ctas;
  int threads, shared_bytes = 0, cluster = 1;
};

struct Launcher {
  cudaStream_t stream;
  bool dependent;

  template <class Kernel, class... Arguments>
  void run(Kernel* kernel, const Grid& grid, const Arguments&... arguments) const {
    const auto function = reinterpret_cast<void (*)(Arguments...)>(kernel);
    emulator::launch(grid.ctas, grid.threads, grid.shared_bytes, grid.cluster, dependent,
                     [&] { function(arguments...); });
  }
};

}  // namespace humming
