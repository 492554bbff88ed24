// Holds the planner's launches to the hardware's limits and to the caller's request.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "planner/plan.h"

namespace humming {
namespace {

constexpr DeviceProfile kT4{75, 40, 64 << 10, 0}, kA100{80, 108, 164 << 10, 1024}, kL4{89, 58, 100 << 10, 1024},
    kH200{90, 132, 228 << 10, 1024}, kB200{100, 148, 228 << 10, 1024}, kRtx5090{120, 170, 100 << 10, 1024};
constexpr FloatType kHalf = FloatType::kFloat16;
constexpr Format kInt4{4, 0, kHalf, kHalf, ZeroPoint::kNone, SecondScale::kNone, false, 128, 1};

// Calls visit(shape, device) for seeded cases, from one packed tile to a large layer.
void for_each_case(auto visit) {
  std::mt19937 random;
  const auto one_of = [&](std::initializer_list<int> values) { return values.begin()[random() % values.size()]; };
  for (const DeviceProfile& device : {kT4, kA100, kL4, kH200, kB200, kRtx5090}) {
    for (int turn = 0; turn < 40; ++turn) {
      Format format = kInt4;
      format.bits = one_of({1, 2, 3, 4, 4, 4, 6, 8});
      format.group_size = one_of({0, 16, 32, 128, 128});
      format.zero_point = ZeroPoint(one_of({0, 0, 1, 2}));
      format.input.type = InputType(one_of({0, 0, 1, device.has_fp8() && format.bits <= 4 ? 2 : 1}));
      if (format.input.is_quantized()) format.input.scale = InputScale(one_of({0, 0, 3, 5}));
      const int experts = one_of({0, 0, 0, 8, 256});
      const GemmShape shape{format,
                            one_of({1, 7, 33, 200, 4096, 100000}),
                            one_of({1, 3, 64, 448}),
                            one_of({1, 5, 32, 112}),
                            !experts && ctas_can_prepare(format),
                            experts};
      SCOPED_TRACE(concat(format.describe(), "; m=", shape.m, ", ", shape.row_blocks, " x ", shape.k_blocks,
                          " packed tiles, ", experts, " experts, sm_", device.arch));
      visit(shape, device);
      if (testing::Test::HasFailure()) return;
    }
  }
}

TEST(Planner, ClustersFitASmallPartOfAGpu) {
  for_each_case([](GemmShape shape, const DeviceProfile& device) {
    shape.most_cluster_ctas = 1 + (shape.row_blocks + shape.k_blocks) % 3;
    const bool can_be_invariant = shape.format.input.scale != InputScale::kTensor;
    for (const int invariant : {0, int(can_be_invariant)}) {
      ASSERT_LE(choose_launch(shape, device, {.batch_invariant = invariant}).cluster, shape.most_cluster_ctas);
    }
  });
}

TEST(Planner, EveryLaunchFitsItsGpuAndCoversTheProduct) {
  for_each_case([](const GemmShape& shape, const DeviceProfile& device) {
    const std::vector<Launch> launches = legal_launches(shape, device, {});
    ASSERT_FALSE(launches.empty());
    for (const Launch& launch : launches) {
      const Plan& plan = launch.plan;
      const GemmParams& p = launch.params;
      SCOPED_TRACE(plan.describe());
      ASSERT_LE(launch.threads, 1024);
      ASSERT_LE(plan.occupancy * launch.threads * kTiles[launch.tile].registers, 65536);
      ASSERT_LE(plan.occupancy * (launch.shared_bytes + device.reserved_shared_bytes), device.shared_bytes);
      ASSERT_LE(launch.cluster, device.arch >= 90 ? 8 : 1);
      ASSERT_EQ(launch.grid_y % launch.cluster, 0);
      ASSERT_TRUE(!launch.config.uses_wgmma() || device.arch == 90);

      if (Family(plan.family) == Family::kGemv) {
        ASSERT_EQ((p.gemv.cta_tiles * launch.grid_x + p.gemv.longer_ctas) * kMmaRows, shape.row_blocks * kBlockRows);
        ASSERT_TRUE(shape.m == 1 || (shape.experts && p.schedule.n_tiles == launch.grid_x));
        ASSERT_GE(p.gemv.rounds * p.tile.consumer_warps, shape.k_blocks);
      } else {
        ASSERT_GE(p.schedule.n_tiles * plan.row_blocks * plan.multicast, shape.row_blocks);
        ASSERT_GE(p.schedule.m_tiles * plan.block_m, shape.m);
        ASSERT_GE(p.schedule.split_k_blocks * plan.splits, shape.k_blocks);
      }

      std::vector<std::pair<int, int>> ranges;
      for (const PipelineLayout& layout : {p.shared.activations, p.shared.weights, p.shared.scales}) {
        ranges.emplace_back(layout.data_at, layout.data_at + layout.stages * layout.stage_bytes);
      }
      std::ranges::sort(ranges);
      ASSERT_TRUE(ranges[0].second <= ranges[1].first && ranges[1].second <= ranges[2].first) << "pipelines overlap";
      ASSERT_LE(ranges[2].second, launch.shared_bytes);
    }
  });
}

TEST(Planner, ChoosesTheCheapestAndCanBeForcedToAnyOther) {
  for_each_case([](const GemmShape& shape, const DeviceProfile& device) {
    const Launch chosen = choose_launch(shape, device, {});
    ASSERT_GT(chosen.cost_us, 0);
    for (const Launch& launch : legal_launches(shape, device, {})) {
      ASSERT_LE(chosen.cost_us, launch.cost_us);
      ASSERT_EQ(choose_launch(shape, device, Plan::decode(launch.plan.code())).plan.describe(), launch.plan.describe());
    }
  });
}

TEST(Planner, BatchInvariantPlansCutKAlikeForAnyBatch) {
  for_each_case([](const GemmShape& shape, const DeviceProfile& device) {
    GemmShape alone = shape;
    alone.m = 1;
    const Plan first = choose_launch(alone, device, {.batch_invariant = 1}).plan;
    const Plan plan = choose_launch(shape, device, {.batch_invariant = 1}).plan;
    EXPECT_EQ(plan.family, first.family);
    EXPECT_EQ(plan.splits, first.splits);
    EXPECT_EQ(plan.k_slices, first.k_slices);
  });
}

TEST(Planner, FillsTheGpuForOneTokenAndTakesWideTilesForMany) {
  const Launch decode = choose_launch({kInt4, 1, 16, 112}, kH200, {});
  EXPECT_LE(decode.plan.block_m, 16);
  EXPECT_GE(decode.grid_x * decode.grid_y, 64) << "16 row blocks alone would leave most SMs idle";
  const Plan prefill = choose_launch({kInt4, 8192, 448, 32}, kH200, {}).plan;
  EXPECT_EQ(Family(prefill.family), Family::kRs);
  EXPECT_GE(prefill.block_m, 128);
  EXPECT_EQ(prefill.splits, 1);
}

TEST(Planner, RefusesWhatTheGpuCannotRun) {
  Format brain = kInt4, fp8 = kInt4;
  brain.dtype = FloatType::kBfloat16;
  fp8.input.type = InputType::kE4m3;
  EXPECT_THROW(choose_launch({brain, 1, 1, 1}, kT4, {}), std::invalid_argument);
  EXPECT_THROW(choose_launch({fp8, 1, 1, 1}, kA100, {}), std::invalid_argument);
  EXPECT_THROW(choose_launch({kInt4, 1, 1, 1}, kA100, {.family = int(Family::kRs)}), std::invalid_argument);
  EXPECT_THROW(choose_launch({kInt4, 1, 1, 1}, kH200, {.splits = 2}), std::invalid_argument);
}

TEST(Plan, CodesKeepTheirMeaning) {
  constexpr int64_t kCode = 2 | 64 << 4 | 3 << 21 | int64_t{1} << 40;
  EXPECT_EQ((Plan{.family = 2, .block_m = 64, .splits = 3, .batch_invariant = 1}.code()), kCode);
  EXPECT_EQ(Plan::decode(kCode).describe(), "Plan(family=2, tokens=64, split=3, batch_invariant=1)");
  EXPECT_THROW(Plan{.splits = 16}.code(), std::invalid_argument);
  EXPECT_THROW(Plan::decode(-1), std::invalid_argument);
  EXPECT_THROW(Plan::decode(15), std::invalid_argument) << "there is no such family";
}

}  // namespace
}  // namespace humming
