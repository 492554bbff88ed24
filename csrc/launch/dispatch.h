// What the dense and the expert launchers share: finding a shape's kernel, filling in its operands, and launching it.
#pragma once

#include "gemm/tma_maps.h"
#include "launch/inputs.h"
#include "planner/plan.h"

namespace humming {

// Views the activations as [swizzled row along K][token], so that one box is a whole stage. What lies outside is zero.
CUtensorMap activation_map(const GemmParams& p, const KernelConfig& config, int device);

// Views the output in the same way. A box is a warp's 16 tokens by a tile's rows.
CUtensorMap output_map(const GemmParams& p, int device);

// Views the experts' output as [row block][z][y], where (y, z) is row y + z - kOutputBoxTokens. The range of y is one
// box, and TMA drops what lies past it. So a box at y = kOutputBoxTokens - count stores the `count` rows before row z.
CUtensorMap expert_output_map(const GemmParams& p, int rows, int device);

MarlinParams marlin_params(const GemmParams& p, const PackedWeight& weight);

// Views each plane of Marlin's layout as [expert][row block][line] runs of words.
MarlinTmaMaps marlin_maps(const GemmParams& p, const MarlinParams& marlin, int experts, int device);

// Views each plane of the packed layout as [packed tile][MMA tile][run] words.
GemvTmaMaps gemv_maps(const GemmParams& p, int experts, int device);

struct PreparedLaunch : Launch {
  const void* kernel;

  // Gives each kind of kernel the arguments that it takes. `experts` is 1 for a dense product.
  template <class Params>
  void run(const Launcher& launcher, int ctas, const Params& p, const PackedWeight& weight, int experts,
           int device) const {
    const Grid grid{dim3(ctas, grid_y), threads, shared_bytes, cluster};
    const bool loads_x_by_tma = config.uses_wgmma() && (config.grouped ? p.x.by_tma : !p.x.quantizes);
    const CUtensorMap x_map = loads_x_by_tma ? activation_map(p, config, device) : CUtensorMap{};
    if (weight.format.is_marlin()) {
      const WithMarlin<Params> all{p, marlin_params(p, weight)};
      if (!config.uses_wgmma()) return launcher.run(kernel, grid, all);
      MarlinTmaMaps maps = marlin_maps(p, all.marlin, experts, device);
      maps.x = x_map;
      launcher.run(kernel, grid, all, maps);
    } else if (config.family == Family::kSs) {
      const bool stores_by_tma = p.y.tma_stores && p.schedule.splits == 1;
      launcher.run(kernel, grid, p, SsTmaMaps{x_map, stores_by_tma ? output_map(p, device) : CUtensorMap{}});
    } else if (config.family == Family::kGemv) {
      launcher.run(kernel, grid, p, profile_of(device).has_wgmma() ? gemv_maps(p, experts, device) : GemvTmaMaps{});
    } else if (config.family == Family::kRs) {
      launcher.run(kernel, grid, p, PackedTmaMaps{x_map});
    } else {
      launcher.run(kernel, grid, p);
    }
  }
};

// The result holds until this thread's next call.
const PreparedLaunch& cached_launch(const GemmShape& shape, int64_t plan, int device);

// How many adjacent 16-bit values of such rows can be accessed at once, up to 4.
inline int alignment_of(const void* data, int64_t stride, int columns) {
  return 1 << std::countr_zero(reinterpret_cast<uintptr_t>(data) / 2 | stride | columns | 4);
}

inline bool can_store_by_tma(const void* y, int64_t stride, int n) {
  return (reinterpret_cast<uintptr_t>(y) / 2 | stride) % 8 == 0 && n % kBlockRows == 0 && stride >= n &&
         stride <= kMaxRowBytes / 2;
}

void set_operands(GemmParams& p, const PackedWeight& weight, const PreparedInputs& x, const void* bias, void* y,
                  int64_t y_stride);

}  // namespace humming
