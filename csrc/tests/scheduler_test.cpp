// Walks the dense tile scheduler over the grids that the planner makes.
#include "gemm/scheduler.cuh"

#include <gtest/gtest.h>

#include <algorithm>

#include "planner/plan.h"

const humming::DeviceProfile emulator::kDevice{EMULATED_ARCH, 132, 228 << 10, 1024};

namespace humming {
namespace {

// Counts the k-blocks that the owners of each [token][row block] multiply.
std::vector<int> count_k_blocks(const Launch& launch) {
  const GemmParams& p = launch.params;
  std::vector<int> owners(p.x.m * p.weight.row_blocks);
  for (int cta = 0; cta < launch.grid_x * p.tile.multicast; ++cta) {
    blockIdx = dim3(cta / p.tile.multicast, cta % p.tile.multicast);
    for (DenseScheduler<true, true> tile(p, Caller::kOneLane); tile.is_valid(); tile.advance()) {
      const int end = std::min(tile.first_row_block() + p.tile.row_blocks, p.weight.row_blocks);
      for (int token = tile.first_token(); token < tile.first_token() + tile.owned_tokens(); ++token) {
        for (int block = tile.first_row_block(); block < end; ++block) {
          owners.at(token * p.weight.row_blocks + block) += tile.end_k_block() - tile.first_k_block();
        }
      }
    }
  }
  return owners;
}

TEST(DenseScheduler, EveryOutputHasOneOwner) {
  Format format{4, 0, FloatType::kFloat16, FloatType::kFloat16, ZeroPoint::kNone, SecondScale::kNone, false, 128, 1};
  format.input.type = InputType::kInt8;
  constexpr int kKBlocks = 37;
  bool has_surplus_ctas = false, has_whole_and_cut_tiles = false;
  for (int m : {1, 20, 257, 1001}) {
    for (int row_blocks : {1, 7, 128}) {
      for (const Launch& launch : legal_launches({format, m, row_blocks, kKBlocks}, emulator::kDevice, {.splits = 1})) {
        ASSERT_EQ(count_k_blocks(launch), std::vector(m * row_blocks, kKBlocks))
            << m << " tokens, " << launch.plan.describe();
        has_surplus_ctas |= launch.grid_x > launch.params.schedule.ctas;
        has_whole_and_cut_tiles |= launch.params.stream_k.whole_tiles && launch.params.stream_k.cut_tiles;
      }
    }
  }
  EXPECT_TRUE(has_surplus_ctas);
  EXPECT_TRUE(has_whole_and_cut_tiles);
}

}  // namespace
}  // namespace humming
