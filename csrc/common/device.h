// What the planner knows about a GPU.
#pragma once

namespace humming {

// Every whole GPU that has clusters can launch one of so many CTAs. A part of it may not: see most_cluster_ctas().
constexpr int kPortableClusterCtas = 8;

struct DeviceProfile {
  int arch;  // the instructions that the kernels on it may use: 75, 80, 89, 90 (with wgmma), 100, 120
  int sm_count;
  int shared_bytes;           // of an SM
  int reserved_shared_bytes;  // by the driver, for each CTA
  bool prefers_block_scaled;  // The planner takes the block-scaled kernels without being asked for them.

  constexpr bool has_fp8() const { return arch >= 89; }
  constexpr bool has_wgmma() const { return arch == 90; }
  constexpr bool has_block_scaled_mma() const { return arch == 120; }
  constexpr bool has_clusters() const { return arch >= 90; }  // and PDL
  constexpr int max_warps() const { return arch < 80 ? 32 : shared_bytes > 128 * 1024 ? 64 : 48; }
};

// The profile of the current GPU, which is `device`. The first call also loads the input kernels.
const DeviceProfile& profile_of(int device);

// From now on, that GPU's launches prefer the block-scaled kernels. Python calls this once it has checked them there.
void prefer_block_scaled(int device);

}  // namespace humming
