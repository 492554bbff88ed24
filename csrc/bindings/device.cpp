// The private operator through which Python sees the profile that the planner works with.
#include "common/device.h"

#include <tuple>

#include "bindings/arguments.h"

namespace humming {
namespace {

// The architecture, SMs and KiB of shared memory in each. Zeros in a build without kernels.
std::tuple<int64_t, int64_t, int64_t> gpu_profile([[maybe_unused]] int64_t index) {
  if constexpr (kWithCuda) {
    HUMMING_REQUIRE(index >= 0 && index <= INT8_MAX, "index must be that of a GPU, got ", index);
    const torch::stable::accelerator::DeviceGuard guard(index);
    const DeviceProfile& profile = profile_of(index);
    return {profile.arch, profile.sm_count, profile.shared_bytes / 1024};
  }
  return {0, 0, 0};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) { library.def("_gpu_profile(int index) -> (int, int, int)"); }
STABLE_TORCH_LIBRARY_IMPL(humming, CompositeExplicitAutograd, library) {
  library.impl("_gpu_profile", TORCH_BOX(&gpu_profile));
}

}  // namespace humming
