// Runs the steps of band.h on a GPU. A CTA takes one packed tile, and each warp one of its MMA tiles.
#pragma once

#include "common/lanes.cuh"
#include "quant/band.h"

namespace humming {

constexpr int kDequantizeWarps = kBlockRows / kMmaRows;

template <int kBits, bool kBytes>
__global__ void __launch_bounds__(32 * kDequantizeWarps)
    dequantize_tiles(const __grid_constant__ BandPass pass, uint32_t first_row_block) {
  using Tile = BandTile<kBits, kBytes>;
  __shared__ typename Tile::Shared shared[kDequantizeWarps];
  const uint32_t warp = threadIdx.x / 32, lane = ptx::lane_index();
  const Tile tile(pass, blockIdx.z, first_row_block + blockIdx.y, blockIdx.x, warp, shared[warp]);
  const typename Tile::Lane loaded = tile.load(lane);
  __syncwarp();
  tile.decode(lane, loaded);
  __syncwarp();
  tile.store(lane);
}

}  // namespace humming
