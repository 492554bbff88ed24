// The private operators through which Python sees and changes the profile that the planner works with.
#include "common/device.h"

#include <tuple>

#include "bindings/arguments.h"

namespace humming {
namespace {

void check_index(int64_t index) {
  HUMMING_REQUIRE(index >= 0 && index <= INT8_MAX, "index must be that of a GPU, got ", index);
}

// The architecture, SMs and KiB of shared memory in each. Zeros in a build without kernels.
std::tuple<int64_t, int64_t, int64_t> gpu_profile([[maybe_unused]] int64_t index) {
  if constexpr (kWithCuda) {
    check_index(index);
    const torch::stable::accelerator::DeviceGuard guard(index);
    const DeviceProfile& profile = profile_of(index);
    return {profile.arch, profile.sm_count, profile.shared_bytes / 1024};
  }
  return {0, 0, 0};
}

void prefer_block_scaled_on(int64_t index) {
  check_index(index);
  if constexpr (kWithCuda) prefer_block_scaled(index);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(humming, library) {
  library.def("_gpu_profile(int index) -> (int, int, int)");
  library.def("_prefer_block_scaled(int index) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(humming, CompositeExplicitAutograd, library) {
  library.impl("_gpu_profile", TORCH_BOX(&gpu_profile));
  library.impl("_prefer_block_scaled", TORCH_BOX(&prefer_block_scaled_on));
}

}  // namespace humming
