// What the dense and the expert launchers share: from a shape to its kernel, and that kernel's operands.
#pragma once

#include <cuda.h>

#include "gemm/plan.h"
#include "quant/prepare.h"

namespace humming {

// Views activations as [line along k][token] lines, so that one box is a whole stage. What lies outside is zero.
CUtensorMap activation_map(const GemmParams& p, const Variant& variant, int device);

// Views an output with boxed_stores like the activations. A box is a warp's 16 tokens by a tile's rows.
CUtensorMap output_map(const GemmParams& p, int device);

// Views a plane of Marlin's layout as [expert][row block][line] runs of words.
CUtensorMap plane_map(const GemmParams& p, const MarlinPlane& plane, int experts, int device);

struct PreparedLaunch : Launch {
  const void* kernel;

  template <class Params>
  void run(const Launcher& launcher, int blocks, const Params& p, const CUtensorMap& x_map, int experts,
           int device) const {
    const Grid grid{dim3(blocks, grid_y), threads, shared_bytes, cluster};
    const Variant variant(codec, tile);
    if (!variant.wgmma()) return launcher.run(kernel, grid, p);
    if (variant.upright()) {
      const CUtensorMap y_map = p.boxed_stores && p.split == 1 ? output_map(p, device) : CUtensorMap{};
      return launcher.run(kernel, grid, p, TensorMaps<CUtensorMap, 1>{x_map, y_map});
    }
    if (variant.codec.layout == Layout::kPacked)
      return launcher.run(kernel, grid, p, TensorMaps<CUtensorMap, 0>{x_map});
    TensorMaps<CUtensorMap, kMarlinPlanes> tensors{x_map};
    for (int i = 0; i < kMarlinPlanes; ++i) {
      if (p.marlin.planes[i].data) tensors.maps[1 + i] = plane_map(p, p.marlin.planes[i], experts, device);
    }
    launcher.run(kernel, grid, p, tensors);
  }
};

// The result holds until this thread's next call.
const PreparedLaunch& cached_launch(const GemmShape& shape, int64_t plan, int device);

void set_operands(GemmParams& p, const PackedWeight& weight, const PreparedInputs& x, const void* bias, void* y,
                  int64_t y_stride);

}  // namespace humming
