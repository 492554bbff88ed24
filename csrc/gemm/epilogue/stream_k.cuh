// The reduction of stream-K, through a workspace in global memory. gemm/params.h explains heads and tails.
//
// The warps that hold the same outputs count their arrivals, and the last one adds up the parts. So no warp waits for
// another CTA, which might not be resident. The order of addition does not depend on which warp that is.
#pragma once

#include "gemm/scheduler.cuh"

namespace humming {

// Returns whether this warp has the complete sums in `values`, and must store them.
template <class Tile, int kValues>
HUMMING_DEVICE bool add_stream_k_parts(const GemmParams& p, const Tile& tile, int warp, float (&values)[kValues]) {
  const StreamKParams& stream = p.stream_k;
  const int index = (tile.cut_tile() * p.tile.multicast + blockIdx.y) * p.tile.consumer_warps + warp;
  const auto for_each_chunk = [&](int part, auto visit) {
    float4* first = reinterpret_cast<float4*>(stream.partials) +
                    (index * (1 + stream.tails) + part) * stream.chunks * 32 + ptx::lane_index();
    ptx::forget_origin(first);
#pragma unroll
    for (int chunk = 0; chunk < kValues / 4; ++chunk) {
      if (chunk % kStreamKChunks == 0 && chunk >= stream.chunks) return;
      visit(first + 32 * chunk, values + 4 * chunk);
    }
  };
  const auto in_first_lane = [](auto read) {
    __syncwarp();
    const int count = ptx::uniform(ptx::lane_index() == 0 ? read() : 0);
    __syncwarp();
    return count;
  };

  // The planner lets the tails end first, so a head seldom has to write anything.
  const bool is_head = tile.part() == 0;
  if (!is_head || in_first_lane([&] { return ptx::load_acquire(stream.arrivals + index); }) < stream.tails) {
    for_each_chunk(tile.part(),
                   [](float4* to, float* four) { __stcg(to, float4{four[0], four[1], four[2], four[3]}); });
    if (in_first_lane([&] { return ptx::increment_global(stream.arrivals + index); }) < stream.tails) return false;
  }
  if (!is_head) {
#pragma unroll
    for (float& value : values) value = -0.f;
  }
#pragma unroll 1
  for (int part = is_head; part <= stream.tails; ++part) {
    for_each_chunk(part, [](const float4* from, float* four) {
      const float4 partial = __ldcg(from);
      four[0] += partial.x;
      four[1] += partial.y;
      four[2] += partial.z;
      four[3] += partial.w;
    });
  }
  return true;
}

}  // namespace humming
