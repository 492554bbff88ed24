// Walks the dense tile scheduler over the grids that the planner makes.
#include "gemm/scheduler.cuh"

#include <gtest/gtest.h>

#include <algorithm>

#include "planner/plan.h"

namespace humming {
namespace {

// Counts the tiles that own each [token][row block], in the first split of K.
std::vector<int> count_owners(const Launch& launch) {
  const GemmParams& p = launch.params;
  std::vector<int> owners(p.x.m * p.weight.row_blocks);
  for (int cta = 0; cta < launch.grid_x * p.tile.multicast; ++cta) {
    blockIdx = dim3(cta / p.tile.multicast, cta % p.tile.multicast);
    for (DenseScheduler<true> tile(p, Caller::kOneLane); tile.is_valid(); tile.advance()) {
      const int end = std::min(tile.first_row_block() + p.tile.row_blocks, p.weight.row_blocks);
      for (int token = tile.first_owned_token(); token < tile.first_token() + tile.tokens(); ++token) {
        for (int block = tile.first_row_block(); block < end; ++block) ++owners.at(token * p.weight.row_blocks + block);
      }
    }
  }
  return owners;
}

TEST(DenseScheduler, EveryOutputHasOneOwner) {
  Format format{4, 0, FloatType::kFloat16, FloatType::kFloat16, ZeroPoint::kNone, SecondScale::kNone, false, 128, 1};
  format.input.type = InputType::kInt8;
  bool has_surplus_ctas = false;
  for (int m : {1, 20, 257, 1001}) {
    for (int row_blocks : {1, 7, 128}) {
      for (const Launch& launch :
           legal_launches({format, m, row_blocks, 8}, {90, 132, 228 << 10, 1024}, {.splits = 1})) {
        ASSERT_EQ(count_owners(launch), std::vector(m * row_blocks, 1)) << m << " tokens, " << launch.plan.describe();
        has_surplus_ctas |= launch.grid_x > launch.params.schedule.ctas;
      }
    }
  }
  EXPECT_TRUE(has_surplus_ctas);
}

}  // namespace
}  // namespace humming
