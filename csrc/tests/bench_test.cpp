// The benchmark's command line, its operands and its check, on the CPU back end.
#include <gtest/gtest.h>

#include <cmath>
#include <utility>

#include "bench/check.h"

namespace humming::bench {
namespace {

Options parse(const std::string& line) { return parse_options(split(line, ' ')); }

std::string error_of(auto body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

TEST(Options, ReadFormatsShapesAndPlans) {
  const Options options =
      parse("gemm --format=nvfp4,INT3-g64-zp --shape 128x256 --tokens=1,9 --plan=family=wgmma,split=2");
  ASSERT_EQ(options.workloads.size(), 2);
  EXPECT_EQ(options.workloads[0].format.describe(),
            "float4e2m1, groups of 16, float8e4m3 scales, second scale, bfloat16");
  EXPECT_EQ(options.workloads[1].format.describe(), "int3, groups of 64, zero points, bfloat16");
  EXPECT_EQ(std::pair(options.workloads[1].n, options.workloads[1].k), std::pair(128, 256));
  EXPECT_EQ(options.tokens, (std::vector{1, 9}));
  EXPECT_EQ(Plan::decode(options.plan).describe(), "Plan(family=2, split=2)");
  EXPECT_EQ(parse_format("fp8-block-afp8-ag128", FloatType::kFloat16).describe(),
            "float8e4m3, blocks of 128 x 128, float16, float8e4m3 activations with groups of 128");
  EXPECT_TRUE(parse_format("mxfp4-afp8", FloatType::kFloat16).folded);
}

TEST(Options, NameEachMistakeInOneLine) {
  const std::pair<const char*, const char*> mistakes[] = {{"--tokens=1", "give one kind"},
                                                          {"gem", "got 'gem'"},
                                                          {"gemm --top_k=2", "no option --top_k"},
                                                          {"gemm --tokens", "got ''"},
                                                          {"gemm --tokens=1,0", "got '0'"},
                                                          {"gemm --tokens=99999999999", "got '99999999999'"},
                                                          {"gemm --tokens=1000000", "activations"},
                                                          {"gemm --shape=4096", "looks like 6144x4096"},
                                                          {"gemm --shape=8x4096", "N must be an integer from 64"},
                                                          {"gemm --shape=1000000x1000000", "weights"},
                                                          {"gemm --format=int9", "names look like"},
                                                          {"gemm --format=int4-g100", "multiple of 16"},
                                                          {"gemm --format=int4-g32-g64", "twice"},
                                                          {"gemm --format=int4-", "unknown option"},
                                                          {"gemm --format=fp8-zp", "for float weights"},
                                                          {"gemm --format=int4-h128 --shape=64x192", "must fill a row"},
                                                          {"gemm --plan=splat=2", "got 'splat'"},
                                                          {"gemm --plan=split=16", "from 0 to 15"},
                                                          {"gemm --plan=split=2 --device=cpu", "no plans"},
                                                          {"moe --experts=4", "from 1 to 4, got '8'"},
                                                          {"quantize --format=int4", "changes activations"}};
  for (const auto& [line, words] : mistakes) {
    const std::string error = error_of([line = line] { parse(line); });
    EXPECT_TRUE(error.find(words) != error.npos && error.find('\n') == error.npos) << line << ": " << error;
  }
}

TEST(Operands, WeightsHaveTheScoreboardsDeviation) {
  for (const char* name :
       {"int4-g128", "int3-g64-zp", "int1-g32", "int8", "nvfp4", "mxfp4", "fp8-block", "float8e7m0"}) {
    RandomWeight weight(parse_format(name, FloatType::kBfloat16), 200, 1000, 0);
    Bytes packed(weight.packed_bytes);
    const Repack job = weight.repack(weight.tensors.data(), packed.data());
    CpuDevice().run(job);
    std::vector<float> values(200 * 1000);
    run_on_cpu(Dequantize{job.result, values.data(), FloatType::kFloat32},
               [](int64_t count, int64_t, const RangeBody& body) { body(0, count); });
    double squares = 0;
    for (const float value : values) squares += value * value;
    EXPECT_NEAR(std::sqrt(squares / values.size()), 0.02, 0.01) << name;  // e8m0 rounds scales down, by up to half
  }
}

TEST(Operands, AGraphRotatesThrough200MiBOfWeights) {
  CpuDevice cpu;
  const Staged staged = Case(parse("gemm --shape=4096x4096").workloads[0]).stage(cpu, 2, {0, 1}, true);
  constexpr int kWeightBytes = 4096 * 4096 / 2 + 4096 * 32 * 2;
  ASSERT_EQ(staged.jobs.size(), 25);
  for (int at = 1; at < 25; ++at) {
    const uint32_t *tiles = std::get<GemmProblem>(staged.jobs[at]).weight.tiles,
                   *previous = std::get<GemmProblem>(staged.jobs[at - 1]).weight.tiles;
    ASSERT_GE(tiles, previous + kWeightBytes / 4);
    ASSERT_EQ(memcmp(tiles, previous, kWeightBytes), 0);
  }
  EXPECT_NEAR(staged.bytes, kWeightBytes + 2 * 2 * (4096 + 4096), 16);
  EXPECT_EQ(staged.flops, 2 * 2 * 4096 * 4096);
}

TEST(Timing, TakesTheMedianOfAsManyPassesAsFitTheBudget) {
  const auto passes_of = [](double first) {  // pass i takes i seconds, so the median tells their number
    return 2 * median_seconds([&](int count) {
             std::vector<double> times{count == 1 ? first : count};
             while (--count > 0) times.push_back(count);
             return times;
           }) -
           1;
  };
  EXPECT_EQ(passes_of(1), 3);
  EXPECT_EQ(passes_of(0.0024), 10);
  EXPECT_EQ(passes_of(1e-6), 40);
}

// Damages the result on its way back to the host, which is the first copy after a job.
struct FaultyDevice : CpuDevice {
  std::function<void(uint16_t* result, size_t count)> damage;
  bool has_run = false;

  void run(const Job& job) override {
    CpuDevice::run(job);
    has_run = true;
  }
  void copy(void* to, const void* from, size_t bytes) override {
    CpuDevice::copy(to, from, bytes);
    if (std::exchange(has_run, false)) damage(static_cast<uint16_t*>(to), bytes / 2);
  }
};

class Check : public testing::TestWithParam<std::string> {};

TEST_P(Check, PassesARightResultAndCatchesAWrongOne) {
  const std::string formats = "int4-g128-h32,int3-g32-zp-aint8-astatic-azp,fp8-block-afp8-ag128,mxfp4-afp8-atensor";
  for (const Workload& work : parse(GetParam() + " --format=" + formats).workloads) {
    SCOPED_TRACE(work.name);
    const Case source(work);
    const auto check = [&](auto damage) {
      FaultyDevice device;
      device.damage = damage;
      return error_of([&] { stage_and_check(source, device, 70, false); }).substr(0, 12);
    };
    const auto value = [&](uint16_t bits) { return decode_half(work.format.dtype, uint32_t{bits}); };
    EXPECT_EQ(check([](uint16_t*, size_t) {}), "no error");
    if (work.kind == Kind::kQuantize || work.kind == Kind::kRepack) {
      EXPECT_EQ(check([](uint16_t* y, size_t count) { y[count / 2] ^= 1; }), "wrong result");
      continue;
    }
    EXPECT_EQ(check([](uint16_t* y, size_t count) { y[count / 2] = 0xffff; }), "wrong result");
    // One element of the last token is off by this share of the typical size, and then all by a third of it.
    const float share = work.kind != Kind::kMoe ? 0.05 : work.format.input.is_quantized() ? 0.5 : 0.1;
    const auto nudge = [&](uint16_t* y, size_t count) {
      float squares = 0;
      for (size_t at = count - count / 70; at < count; ++at) squares += value(y[at]) * value(y[at]);
      y[count - 1] = encode_half(work.format.dtype, value(y[count - 1]) + share * std::sqrt(squares * 70 / count));
    };
    EXPECT_EQ(check(nudge), "wrong result");
    const auto stretch = [&](uint16_t* y, size_t count) {
      for (size_t at = 0; at < count; ++at) y[at] = encode_half(work.format.dtype, value(y[at]) * (1 + share / 3));
    };
    EXPECT_EQ(check(stretch), "wrong result");
  }
}

INSTANTIATE_TEST_SUITE_P(Kinds, Check,
                         testing::Values("gemm --shape=130x320", "gemm --shape=64x64 --dtype=float16",
                                         "experts --shape=130x320 --experts=5 --top_k=2",
                                         "moe --shape=96x160 --experts=5 --top_k=2", "quantize --shape=320",
                                         "repack --shape=130x320"));

}  // namespace
}  // namespace humming::bench
