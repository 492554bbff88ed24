// Runs the CUDA entry points on the emulator, and compares every element with reference.h's.
// Usage: driver formats|plans|experts|block-scaled|fragments [seed]. It prints a line for each case that passes.
#include <iostream>

#include "launch/launch.h"
#include "planner/plan.h"
#include "reference.h"

namespace humming {
namespace {

int device_for(const Plan& plan) { return plan.stream_k > 1; }

enum class Fusion { kNone, kResidual, kResidualInPlace, kGatedSilu, kSilu };

void check_product(const Layer& layer, Activations& x, int m, const Plan& plan, Fusion fusion) {
  if (fusion == Fusion::kGatedSilu && layer.shape.n % 2) fusion = Fusion::kSilu;
  const bool gated = fusion == Fusion::kGatedSilu, in_place = fusion == Fusion::kResidualInPlace;
  const int n = layer.shape.n, columns = n >> gated;
  const FloatType dtype = layer.format.dtype;
  const auto random_matrix = [&] { return Matrix(m, columns, one_of({0, 0, 0, 1}), one_of({0, 0, 8, 2, 3})); };
  Matrix y = random_matrix(), residual = random_matrix(), bias(1, n, below(2), 0);
  const bool biased = below(2);
  for (int row = 0; row < n; ++row) bias.row(0)[row] = narrow(dtype, biased ? between(-0.1, 0.1) : 0);

  GemmProblem problem{layer.packed(), m, x.inputs(), biased ? bias.row(0) : nullptr, y.row(0), y.stride};
  if (fusion >= Fusion::kGatedSilu)
    problem.activation = {ActivationKind::kSilu, gated ? Gating::kInterleaved : Gating::kNone};
  if (fusion == Fusion::kResidual || in_place) {
    Matrix& given = in_place ? y : residual;
    for (int at = 0; at < m * n; ++at)
      given.row(at / n)[at % n] = residual.row(at / n)[at % n] = narrow(dtype, between(1, 2));
    problem.residual = given.row(0);
    problem.residual_stride = given.stride;
  }
  constexpr const char* kFusionNames[] = {"", ", residual", ", residual in place", ", gated", ", ungated"};
  emulator::current_case =
      concat(layer.format.describe(), "; m=", m, " n=", n, " k=", x.k, "; x at ", x.x.offset, " by ", x.x.stride,
             ", y at ", y.offset, " by ", y.stride, x.has_norm() ? ", norm" : "", kFusionNames[int(fusion)],
             biased ? ", bias; " : "; ", plan.describe());
  emulator::packed_weight = {reinterpret_cast<const char*>(layer.tiles.data()), 4 * layer.tiles.size()};
  gemm_cuda(problem, plan.code(), device_for(plan), nullptr, Scratch().allocate);

  float largest = 0;
  for (int token = 0; token < m; ++token) largest = std::max(largest, x.largest(x.rotated(token), 0, x.k));
  for (int token = 0; token < m; ++token) {
    const std::vector<Estimate> values = x.effective(token, largest);
    const auto linear = [&](int row) {
      const Estimate sum = dot(layer, row, values, x.offset(), plan.fast_accumulation);
      return with_bias(sum, widen(dtype, bias.row(0)[layer.bias_place(row)]));
    };
    for (int column = 0; column < columns; ++column) {
      Estimate output = linear(column << gated);
      if (fusion >= Fusion::kGatedSilu) output = silu_times(output, gated ? linear(2 * column + 1) : Estimate{1});
      if (problem.residual) output = with_bias(output, widen(dtype, residual.row(token)[column]));
      check_element(dtype, y, token, column, output);
    }
  }
  check_nothing_else(y);
  std::cout << "codec " << codec_for(layer.format, plan.family, plan.fast_accumulation) << ": "
            << emulator::current_case << std::endl;
}

// Runs one of the legal plans that agree with the request, if there is any. Half of the products are fused.
void check_random_plan(const Format& format, int m, int n, int k, int tile, const Plan& request, bool one_hot) {
  n = legal_n(format, n);
  k = legal_k(format, k);
  if (kTiles[tile].family == Family::kGemv) m = 1;
  Activations x(format, m, k, one_hot);
  const bool fused = !one_hot && !format.is_marlin() && below(2);
  if (fused && below(2)) x.add_norm();
  const bool aligned = x.x.offset % 8 == 0 && k % 8 == 0 && (m == 1 || x.x.stride % 8 == 0);
  GemmShape shape{format, m, ceil_div(n, kBlockRows), k_blocks_of(format, k), aligned && ctas_can_prepare(format)};
  shape.has_byte_scales = scales_fit_bytes(format.input);
  std::vector<Launch> launches = legal_launches(shape, profile_of(device_for(request)), request);
  std::erase_if(launches, [&](const Launch& launch) {
    return launch.tile != tile || device_for(launch.plan) != device_for(request);
  });
  if (launches.empty()) return;
  check_product(Layer(format, n, k), x, m, launches[below(launches.size())].plan,
                fused ? Fusion(below(5)) : Fusion::kNone);
}

// Calls visit(tile, request) for each dense tile that the format has a kernel for.
void for_each_tile(const Format& format, auto visit) {
  if (format.input.is_fp8() && !emulator::kDevice.has_fp8()) return;
  for (int tile = 0; tile < kTileCount; ++tile) {
    for (const bool fast : {false, true}) {
      const int codec = codec_for(format, int(kTiles[tile].family), fast);
      if (codec < 0 || kTiles[tile].grouped || !emulator::find_kernel(codec, tile, format.dtype)) continue;
      visit(tile, Plan{.family = int(kTiles[tile].family), .block_m = kTiles[tile].block_m, .fast_accumulation = fast});
    }
  }
}

// Every type of weight and of zero point, in every width of group that a packed tile stores.
std::vector<Format> formats_under(InputType type, FloatType dtype) {
  std::vector<Format> formats;
  const bool fp8 = type >= InputType::kE4m3;
  const auto add = [&](int bits, int exponent_bits, int group, ZeroPoint zero = ZeroPoint::kNone) -> Format& {
    const bool plain = zero == ZeroPoint::kNone && group % kBlockK == 0;  // which the specialized codecs take
    Format& format = formats.emplace_back(make_format(bits, exponent_bits, dtype, group, zero));
    if (type != InputType::kHalf) format.input = random_input(type, !plain || group, plain);
    if (type != InputType::kHalf && below(3) == 0) format.scale_type = FloatType::kFloat32;
    return format;
  };
  for (int bits = 1; bits <= 8; ++bits) {
    for (int group : {0, one_of({16, 48}), 32, 64, one_of({128, 256})}) {
      for (int zero = 0; zero < 3 && (bits <= 4 || !fp8); ++zero) add(bits, 0, group, ZeroPoint(zero));
    }
    for (int exponent_bits = 1; type != InputType::kInt8 && bits >= 3 && exponent_bits < bits; ++exponent_bits) {
      if ((fp8 || dtype == FloatType::kFloat16) && exponent_bits > (bits == 8 ? 5 : 4)) break;
      if (fp8 && bits - 1 - exponent_bits > 3) continue;
      for (int group : {0, one_of({16, 32, 64}), 128}) add(bits, exponent_bits, group);
    }
  }
  if (type == InputType::kInt8) return formats;
  add(4, 2, 16).scale_type = FloatType::kE4m3;
  add(4, 2, 32).scale_type = FloatType::kE8m0;
  for (InputScale scale : {InputScale::kToken, InputScale::kGroup32, InputScale::kGroup128}) {
    if (type != InputType::kE4m3) break;
    Format& format = formats.emplace_back(formats.back());
    format.folded = true;
    format.input = {type, scale};
  }
  if (type != InputType::kE4m3) return formats;
  for (int group : {0, 32, 128}) add(group ? 4 : 8, group ? 0 : 4, group).input = {type};  // for fast accumulation
  return formats;
}

void check_formats(const std::vector<Format>& formats) {
  for (const Format& format : formats) {
    std::pair<int, int> previous_kind;
    for_each_tile(format, [&](int tile, Plan request) {
      const std::pair kind{request.family, request.fast_accumulation};
      if (std::exchange(previous_kind, kind) == kind) return;
      request.row_blocks = request.k_slices = request.splits = 1;
      check_random_plan(format, kBlockK, kBlockRows, kBlockK, tile, request, true);
      request.row_blocks = request.k_slices = 0;
      check_random_plan(format, 1 + below(16), 65 + below(16), one_of({272, 320}), tile, request, false);
    });
  }
}

// Every tile, with every way of cutting up a product. Shallow pipelines wrap around even when K is short.
void check_plans(Format format) {
  const Plan cuts[] = {{.k_slices = 1, .splits = 1, .multicast = 1},
                       {.k_slices = 2, .splits = 1},
                       {.k_slices = 3},
                       {.k_slices = 1, .splits = 2},
                       {.splits = 3},
                       {.multicast = 2},
                       {}};
  for_each_tile(format, [&](int index, const Plan& tile) {
    if (Family(tile.family) == Family::kGemv) return;
    for (Plan request : cuts) {
      request.family = tile.family;
      request.block_m = tile.block_m;
      request.fast_accumulation = tile.fast_accumulation;
      for (int m : {1, 2 + below(tile.block_m - 1), tile.block_m * one_of({1, 1, 2}) + 1 + below(tile.block_m)}) {
        vary(format, 6);
        request.weight_stages = request.x_stages = one_of({0, 2, emulator::kDevice.arch < 80 ? 0 : 3});
        const int k = request.splits == 3 ? one_of({640, 704, 1001}) : one_of({40, 64, 192, 384, 448, 601, 896});
        const int n = one_of({1, 62, 129, 200, 331});
        format.input.log2_hadamard = k % 64 == 0 && !format.is_marlin() && below(6) == 0 ? 1 + below(6) : 0;
        check_random_plan(format, m, n, request.splits == 2 ? k + kBlockK : k, index, request, false);
      }
    }
    // More tiles of tokens than one band of the scheduler holds, and rows longer than a block quantizes at once.
    Plan request = tile;
    request.row_blocks = request.k_slices = 1;
    if (tile.block_m == 16) check_random_plan(format, 35 * 16 - 3, 66, 64, index, request, false);
    if (tile.block_m <= 16 && format.input.is_quantized())
      check_random_plan(format, 2, 3, 17408, index, request, false);
  });
}

// Several batches and rounds, warps that have no k-block, and pipelines that wrap around.
void check_gemv_plans(Format format) {
  for_each_tile(format, [&](int index, Plan request) {
    for (int round = 0; round < 12 && Family(request.family) == Family::kGemv; ++round) {
      format.reordered = below(8) == 0;
      request.weight_stages = one_of({0, 2, 3});
      check_random_plan(format, 1, one_of({1, 62, 130, 330}), one_of({40, 192, 448, 601, 896, 2240}), index, request,
                        false);
    }
  });
}

// A last wave that stream-K cuts, with and without whole tiles before it.
void check_stream_k(const Format& format) {
  for_each_tile(format, [&](int index, Plan request) {
    if (!kernel_config(codec_of(format, request.fast_accumulation), index).can_stream_k) return;
    request.row_blocks = 1;
    for (request.stream_k = 2; request.stream_k <= 3; ++request.stream_k) {
      request.multicast = request.stream_k == 2 && below(2) ? 2 : 1;
      // Two parts get two M tiles that overlap.
      const int m = request.stream_k == 2 ? request.block_m + 1 + below(9) : 1 + below(request.block_m);
      const int n = (request.stream_k == 2 ? 4 : 2) * kBlockRows;
      const int k = format.input.is_quantized() ? 1280 : 640;
      check_random_plan(format, m, n, k * (request.stream_k - 1), index, request, false);
    }
  });
}

// Every SS tile, with each kind of scale. Outputs of whole row blocks can leave through a tensor map.
void check_ss_plans() {
  Format format = make_format(8, 4, FloatType::kFloat16, 0, ZeroPoint::kNone, {InputType::kE4m3});
  for_each_tile(format, [&](int index, Plan request) {
    if (Family(request.family) != Family::kSs) return;
    for (int round = 0; round < 12; ++round) {
      format.group_size = one_of({0, 128, 256});
      format.group_size_n = format.group_size ? one_of({64, 128}) : 1;
      format.scale_type = below(2) ? FloatType::kFloat16 : FloatType::kFloat32;
      format.input = random_input(InputType::kE4m3, true, true);
      request.splits = round % 4 == 3 ? 2 + below(2) : 1;
      request.multicast = round % 4 == 2 ? 2 : 1;
      request.weight_stages = request.x_stages = one_of({0, 2});
      check_random_plan(format, 1 + below(2 * request.block_m + 9), one_of({64, 320, 320, 448, 201}),
                        one_of({128, 384, 601}), index, request, false);
    }
  });
}

}  // namespace
}  // namespace humming

int main(int count, char** arguments) {
  using namespace humming;
  constexpr FloatType kHalf = FloatType::kFloat16, kBrain = FloatType::kBfloat16;
  const std::string suite = count > 1 ? arguments[1] : "";
  if (count > 2) generator.seed(std::stoi(arguments[2]));
  if (suite == "formats") {
    const FloatType other = emulator::kDevice.arch < 80 ? kHalf : kBrain;
    for (FloatType dtype : {kHalf, kBrain}) {
      check_formats(formats_under(InputType::kHalf, dtype));
      check_formats(marlin_formats(dtype));
      check_formats(block_scaled_formats(dtype));
    }
    check_formats(formats_under(InputType::kInt8, other));
    check_formats(formats_under(InputType::kE4m3, kHalf));
    check_formats(formats_under(InputType::kE5m2, other));
  } else if (suite == "plans") {
    for (FloatType dtype : {kHalf, kBrain}) {
      check_plans(make_format(4, 0, dtype, 128));
      check_plans(make_format(4, 0, dtype, 16, ZeroPoint::kFloat));
      check_gemv_plans(make_format(4, 0, dtype, 128));
      check_gemv_plans(make_format(3, 0, dtype, 32, ZeroPoint::kInteger));
    }
    check_plans(make_format(8, 0, kHalf, 0, ZeroPoint::kNone, {InputType::kInt8}));
    check_plans(make_format(4, 0, kHalf, 128, ZeroPoint::kNone, {InputType::kInt8}));
    check_plans(make_format(4, 0, kHalf, 32, ZeroPoint::kFloat,
                            {emulator::kDevice.has_fp8() ? InputType::kE4m3 : InputType::kInt8}));
    const std::vector<Format> marlin = marlin_formats(kHalf);
    check_plans(marlin[0]);
    check_plans(marlin[7]);
    check_plans(marlin[10]);
    check_ss_plans();
    check_stream_k(make_format(4, 0, kHalf, 128));
    check_stream_k(make_format(4, 0, kHalf, 128, ZeroPoint::kNone, {InputType::kE4m3}));
  } else if (suite == "block-scaled") {
    check_formats(formats_under(InputType::kE4m3, kBrain));
    check_plans(make_format(8, 4, kHalf, 128, ZeroPoint::kNone, {InputType::kE4m3}));
    for (const FloatType dtype : {kHalf, kBrain}) check_formats(block_scaled_formats(dtype));
    for (const Format& format : block_scaled_formats(kHalf)) check_plans(format);
  } else if (suite == "fragments") {
    check_fragments();
  } else {
    emulator::require(suite == "experts", "usage: driver formats|plans|experts|block-scaled|fragments [seed]");
    check_experts();
    check_router();
  }
}
