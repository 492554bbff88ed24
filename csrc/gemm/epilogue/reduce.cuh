// The epilogue's reduction stages.
#pragma once

#include <algorithm>

#include "gemm/scheduler.cuh"

namespace humming {

struct NoReduction {
  template <class Tile>
  HUMMING_DEVICE NoReduction(const GemmParams&, const Tile&, const WarpTile&) {}
};

// Adds up the consumers that share a tile's outputs: the k slices of every CTA in the cluster. It moves a warp's values
// in chunks of four to a lane. Each CTA owns a run of the chunks, and each of its k slices a share of that run. All
// consumers send their chunks to the owners through distributed shared memory, and the owners add them in a fixed
// order.
//
// The buffer is [warp][sender][owned chunk][lane] float4. It overwrites the pipelines.
class ClusterSplitK {
 public:
  // One thread calls this, before the CTA's first barrier.
  static HUMMING_DEVICE void init_barrier() { ptx::init_barrier(barrier(), 1); }

  template <class Tile>
  HUMMING_DEVICE ClusterSplitK(const GemmParams& p, const Tile&, const WarpTile& warp)
      : tile_(p.tile), split_(p.split_k), warp_(warp) {}

  HUMMING_DEVICE bool is_needed() const { return senders() > 1; }

  // Waits until no consumer reads a pipeline any more.
  HUMMING_DEVICE void begin() const {
    if constexpr (ptx::kArch >= 90) {
      if (clustered()) {
        if (threadIdx.x == 0) ptx::arrive_expect_tx(barrier(), remote_bytes());
        return ptx::sync_cluster();
      }
    }
    ptx::sync_threads<kBarrier>(32 * tile_.consumer_warps);
  }

  template <int kValues>
  HUMMING_DEVICE void send(const float (&values)[kValues]) const {
    const uint32_t first = place(rank() * tile_.k_slices + warp_.k_slice);
#pragma unroll
    for (int chunk = 0; chunk < kValues / 4; ++chunk) {
      const float4 four = {values[4 * chunk], values[4 * chunk + 1], values[4 * chunk + 2], values[4 * chunk + 3]};
      const int owner = chunk * split_.cta_chunks_reciprocal >> 16;
      const uint32_t to = first + (chunk - owner * split_.cta_chunks) * kChunkBytes;
      const bool exists = chunk < split_.chunks;
      ptx::store_shared_if(exists && owner == rank(), to, four);
      if constexpr (ptx::kArch >= 90) ptx::store_remote_if(exists && owner != rank(), owner, to, four, barrier());
    }
  }

  // Waits until this CTA's buffer is complete.
  HUMMING_DEVICE void wait() const {
    ptx::sync_threads<kBarrier>(32 * tile_.consumer_warps);
    if constexpr (ptx::kArch >= 90) {
      if (clustered()) ptx::wait_for_phase(barrier(), 0);
    }
  }

  // Calls finish(sums, first chunk, chunks) for this k slice's share. Several chunks go together, to hide their
  // latency.
  template <int kValues, class Finish>
  HUMMING_DEVICE void add_up(Finish finish) const {
    constexpr int kTogether = std::clamp(kValues / 8, 1, 8);
    const int end = min((warp_.k_slice + 1) * split_.slice_chunks, owned());
#pragma unroll 1
    for (int first = warp_.k_slice * split_.slice_chunks; first < end; first += kTogether) {
      float sums[4 * kTogether];
#pragma unroll
      for (float& sum : sums) sum = -0.f;
#pragma unroll 2
      for (int sender = 0; sender < senders(); ++sender) {
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          const float4 part = ptx::load_shared_float4(place(sender) + min(first + i, end - 1) * kChunkBytes);
          sums[4 * i] += part.x;
          sums[4 * i + 1] += part.y;
          sums[4 * i + 2] += part.z;
          sums[4 * i + 3] += part.w;
        }
      }
      finish(sums, rank() * split_.cta_chunks + first, end - first);
    }
  }

 private:
  static constexpr int kBarrier = 1;

  static HUMMING_DEVICE uint32_t barrier() { return ptx::shared_base() + kReductionBarrierAt; }
  HUMMING_DEVICE bool clustered() const { return ptx::kArch >= 90 && split_.cluster_ctas > 1; }
  HUMMING_DEVICE int rank() const { return clustered() ? blockIdx.y : 0; }
  HUMMING_DEVICE int senders() const { return tile_.k_slices * split_.cluster_ctas; }
  HUMMING_DEVICE int owned() const {
    return max(min(split_.chunks - rank() * split_.cta_chunks, split_.cta_chunks), 0);
  }

  HUMMING_DEVICE uint32_t place(int sender) const {
    const int run = (warp_.row_block * (kBlockRows / kMmaRows) + int(warp_.mma_tile)) * senders() + sender;
    return ptx::shared_base() + kDataAt + run * split_.cta_chunks * kChunkBytes + ptx::lane_index() * sizeof(float4);
  }

  HUMMING_DEVICE int remote_bytes() const {
    return split_.slice_warps * (senders() - tile_.k_slices) * owned() * kChunkBytes;
  }

  const TileParams& tile_;
  const SplitKParams& split_;
  const WarpTile warp_;
};

}  // namespace humming
