// The store of the wide expert tiles. Scattered stores stall a warpgroup until they have left the SM. So if
// an expert's rows of y lie together, the warpgroup puts its outputs into shared memory, and TMA stores them while the
// next tile begins. Each consumer has a ring of a few boxes for that.
#pragma once

#include "moe/epilogue.cuh"

namespace humming {

template <class WeightLoader, class Scheduler>
class GroupedTmaStore {
 public:
  HUMMING_DEVICE GroupedTmaStore(const ExpertParams& p, const Scheduler& tile, const WarpTile& warp)
      : p_(p), tile_(tile), warp_(warp), scatter_(p, tile, warp) {}

  template <class Function, int kValues>
  HUMMING_DEVICE void write(const Function& function, const float (&sums)[kValues]) const {
    if constexpr (Function::kGivesPairs) {
      if (p_.y.tma_stores) return write_boxes(function, sums);
    }
    scatter_.write(function, sums);
  }

  // Shared memory must outlast the last store's reads.
  static HUMMING_DEVICE void finish() { ptx::tma_store_wait<0>(); }

 private:
  static constexpr int kFirstBarrier = 1;
  static constexpr int kBoxBytes = kOutputBoxTokens * kSwizzleBytes;

  // Takes the functor's outputs. In place of a route, it gets their address in shared memory.
  struct Box {
    FloatType dtype;

    HUMMING_DEVICE void put(int, int at, float low, float high) const {
      ptx::store_shared(at, round_pair(dtype, low, high));
    }
  };

  template <class Function, int kValues>
  HUMMING_DEVICE void write_boxes(const Function& function, const float (&sums)[kValues]) const {
    const int row_block = tile_.first_row_block() + warp_.row_block, lane = ptx::lane_index();
    if (row_block >= p_.weight.row_blocks) return;
    const uint32_t ring = ptx::shared_base() + p_.shared.output_at + warp_.row_block * kOutputBoxes * kBoxBytes;
    const int byte = 2 * (warp_.mma_tile * kMmaRows + lane / 4 * 2), first_row = tile_.first_position();
    const bool issues = threadIdx.x % 128 == 0;
    const auto sync = [&] { ptx::sync_warpgroup(kFirstBarrier + warp_.row_block); };
    const Box box{WeightLoader::Dequantizer::dtype(p_.weight.codec)};

    ptx::tma_store_wait<0>();
    sync();
#pragma unroll
    for (int first = 0; first < 2 * kValues; first += kOutputBoxTokens) {
      if (first >= tile_.tokens()) return;
      const uint32_t at = ring + first / kOutputBoxTokens % kOutputBoxes * kBoxBytes;
#pragma unroll
      for (int part = 0; part < kOutputBoxTokens && first + part < 2 * kValues; part += kStoreTokens) {
        TokenEntry tokens[kLaneTokens];
#pragma unroll
        for (int i = 0; i < kLaneTokens; ++i) {
          const int in_eight = lane % 4 * 2 + i % 2, token = part + i / 2 * 8 + in_eight;
          tokens[i] = tile_.template entry<WeightLoader::Dequantizer::kIsA8>(first + token);
          tokens[i].route = at + token * kSwizzleBytes + (byte ^ 16 * in_eight);
        }
        function(tokens, sums + (first + part) / 2, 0, box);
      }
      ptx::fence_proxy_async();
      if (first / kOutputBoxTokens + 1 >= kOutputBoxes) ptx::tma_store_wait<kOutputBoxes - 2>();  // for the next box
      sync();

      // See expert_output_map() for how this leaves out the tokens past the tile's end.
      const int count = min(tile_.tokens() - first, kOutputBoxTokens);
      if (issues) ptx::tma_store(&p_.y_map, {kOutputBoxTokens - count, first_row + first + count, row_block}, at);
      ptx::tma_store_commit();
    }
  }

  const ExpertParams& p_;
  const Scheduler& tile_;
  const WarpTile& warp_;
  const ScatterStore<WeightLoader, Scheduler> scatter_;
};

}  // namespace humming
