// Runs gemm_cuda on the emulator, and compares every element with a float64 product of independently decoded weights.
// Usage: driver formats|plans [seed]. It prints a line for each case that passes.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <iostream>
#include <random>
#include <utility>

#include "gemm/gemm.h"
#include "gemm/plan.h"
#include "machine.h"
#include "quant/repack.h"

namespace humming {
namespace {

using emulator::narrow, emulator::widen;

constexpr uint16_t kUnwritten = 0xffff;  // a NaN in both types

std::mt19937 generator;
int below(int end) { return generator() % end; }
double between(double low, double high) { return low + (high - low) * std::ldexp(generator(), -32); }
int one_of(std::initializer_list<int> values) { return values.begin()[below(values.size())]; }

// NaN for the codes of e4m3 and e5m2 that are not finite.
double minifloat_value(int bits, int exponent_bits, int code) {
  const int mantissa_bits = bits - 1 - exponent_bits, magnitude = code % (1 << (bits - 1));
  if (bits == 8 && magnitude >= (exponent_bits == 4 ? 0x7f : exponent_bits == 5 ? 0x7c : 0x80)) return NAN;
  const int exponent = magnitude >> mantissa_bits, fraction = magnitude % (1 << mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double value =
      std::ldexp(fraction + (exponent ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  return code == magnitude ? value : -value;
}

// Writes a code into a stream whose words lie `stride` apart.
void put_code(uint32_t* stream, int stride, int bits, int index, int code) {
  for (int bit = 0, at = index * bits; bit < bits; ++bit, ++at)
    stream[at / 32 * stride] |= (code >> bit & 1u) << at % 32;
}

// A random weight, packed by the library and decoded here.
struct Layer {
  Format format;
  PackedShape shape;
  std::vector<uint32_t> slots;
  std::vector<float> tables;
  std::vector<int32_t> order;
  std::vector<double> values;     // [n][k]
  std::vector<double> underflow;  // [n]: the absolute error that fp16's range adds to a weight

  PackedWeight packed() const {
    return {format, shape, slots.data(), tables.data(), format.reordered ? order.data() : nullptr};
  }

  // Stores a scale that both its own type and the 16-bit type hold exactly.
  double random_scale(void* scales, int index) const {
    if (format.scale_type == format.dtype) {
      const double scale = below(16) ? between(1, 2) / one_of({1, 1, 2, 4, -2, 64, 1024}) : 0;
      return widen(format.dtype, static_cast<uint16_t*>(scales)[index] = narrow(format.dtype, scale));
    }
    uint8_t& byte = static_cast<uint8_t*>(scales)[index];
    if (format.scale_type == FloatType::kE8m0)
      return std::ldexp(1, (byte = one_of({110, 120, 125, 126, 127, 128})) - 127);
    return minifloat_value(8, 4, byte = below(0x48) | below(2) << 7);
  }

  Layer(const Format& format, int n, int k)
      : format(format), shape{n, k, ceil_div(k, kStepK) + format.reordered}, values(n * k), underflow(n) {
    const StandardShape standard = standard_shape(format, shape);
    const int bits = format.bits, groups = standard.groups;
    std::vector<uint32_t> codes(n * standard.code_words), scales(n * groups), zeros(n * groups);
    std::vector<float> seconds(n);
    std::vector<int32_t> source(standard.columns);
    for (int column = 0; column < standard.columns; ++column) source[column] = column < k ? column : -1;
    if (format.reordered) std::ranges::shuffle(source, generator);
    std::vector<double> meanings;
    for (int code = 0; code < 1 << bits; ++code) {
      meanings.push_back(format.is_float() ? minifloat_value(bits, format.exponent_bits, code) : code);
    }
    const double largest = std::ranges::max(meanings);

    for (int row = 0; row < n; ++row) {
      seconds[row] = between(0.5, 1) / largest;
      double scale = 0, zero = format.is_float() ? 0 : 1 << (bits - 1);
      for (int column = 0; column < standard.columns; ++column) {
        if (format.group_size ? column % format.group_size == 0 : column == 0) {
          const int group = column ? column / format.group_size : 0;
          scale = random_scale(scales.data(), row * groups + group) * seconds[row];
          if (format.zero_point == ZeroPoint::kInteger) {
            put_code(&zeros[group], groups, bits, row, zero = below(1 << bits));
          } else if (format.zero_point == ZeroPoint::kFloat) {
            uint16_t& stored = reinterpret_cast<uint16_t*>(zeros.data())[row * groups + group];
            zero = widen(format.dtype, stored = narrow(format.dtype, between(0, largest)));
          }
          if (format.dtype == FloatType::kFloat16) {
            underflow[row] =
                std::max(underflow[row], std::abs(scale) * (format.is_float() ? largest * 0x1p-24 : 0x1p-15));
          }
        }
        if (source[column] < 0) continue;
        int code = below(1 << bits);
        if (std::isnan(meanings[code])) code = 0;
        put_code(&codes[row * standard.code_words], 1, bits, source[column], code);
        values[row * k + source[column]] = (meanings[code] - zero) * scale;
      }
    }

    slots.resize(shape.row_blocks() * shape.k_steps * slot_layout(format).bytes() / 4);
    tables.resize(kRowTables * shape.padded_n());
    order.resize(shape.padded_k());
    const StandardWeight tensors{{codes.data(), standard.code_words, 1},
                                 {scales.data(), groups, 1},
                                 {zeros.data(), groups, 1},
                                 {seconds.data(), 1, 0},
                                 {source.data(), 1, 0}};
    run_passes(Repack{tensors, packed()}, [](int64_t count, const auto& pass) {
      for (int64_t item = 0; item < count; ++item) pass(item);
    });
  }
};

// A matrix that ends where its allocation does, with NaN before it and between its rows.
struct Matrix {
  int offset, stride;
  std::vector<uint16_t> storage;

  Matrix(int rows, int columns, int offset, int gap)
      : offset(offset), stride(columns + gap), storage(offset + (rows - 1) * stride + columns, kUnwritten) {}
  uint16_t* row(int index) { return storage.data() + offset + index * stride; }
};

// One-hot tokens pick out single weights, whose faults a long sum could hide within its tolerance.
void check_product(const Layer& layer, int m, const Plan& plan, bool one_hot) {
  const int n = layer.shape.n, k = layer.shape.k;
  const FloatType dtype = layer.format.dtype;
  Matrix x(m, k, one_of({0, 0, 0, 0, 8, 1}), one_of({0, 0, 0, 8, 8, 3})),
      y(m, n, one_of({0, 0, 1}), one_of({0, 0, 2, 3}));
  Matrix bias(1, n, below(2), 0);
  const bool biased = below(2);
  for (int row = 0; row < n; ++row) bias.row(0)[row] = narrow(dtype, biased ? between(-0.1, 0.1) : 0);
  for (int token = 0; token < m; ++token) {
    const int hot = one_hot ? token % k : below(4) == 0 ? below(k) : -1;
    for (int i = 0; i < k; ++i) x.row(token)[i] = narrow(dtype, hot < 0 ? between(-1, 1) : i == hot);
  }
  emulator::current_case =
      concat(layer.format.describe(), "; m=", m, " n=", n, " k=", k, "; x at ", x.offset, " by ", x.stride, ", y at ",
             y.offset, " by ", y.stride, biased ? ", bias; " : "; ", plan.describe());

  std::vector<char> scratch;
  const GemmProblem problem{layer.packed(), m,       {x.row(0), x.stride}, biased ? bias.row(0) : nullptr,
                            y.row(0),       y.stride};
  gemm_cuda(problem, plan.code(), 0, nullptr, [&](size_t bytes) { return scratch.assign(bytes, -1), scratch.data(); });

  // A weight is rounded once, or twice with a float zero. Then come the fp32 sum, and the output's rounding.
  const double unit = dtype == FloatType::kFloat16 ? 0x1p-11 : 0x1p-8;
  const double relative = (layer.format.zero_point == ZeroPoint::kFloat ? unit * (2 + unit) : unit) + (k + 4) * 0x1p-24;
  for (int token = 0; token < m; ++token) {
    std::vector<std::pair<int, double>> terms;
    for (int i = 0; i < k; ++i) {
      if (x.row(token)[i]) terms.emplace_back(i, widen(dtype, x.row(token)[i]));
    }
    for (int row = 0; row < n; ++row) {
      double expected = widen(dtype, bias.row(0)[row]), bound = std::abs(expected) * 0x1p-23;
      for (const auto& [i, value] : terms) {
        const double weight = layer.values[row * k + i];
        expected += value * weight;
        bound += std::abs(value) * (std::abs(weight) * relative + layer.underflow[row]);
      }
      bound += (std::abs(expected) + bound) * unit + (dtype == FloatType::kFloat16 ? 0x1p-25 : 0x1p-126);
      const double got = widen(dtype, std::exchange(y.row(token)[row], kUnwritten));
      if (std::abs(got - expected) <= bound) continue;
      emulator::fail(
          concat("wrong result: y[", token, ", ", row, "] is ", got, ", not ", expected, " +- ", bound).c_str());
    }
  }
  emulator::require(std::ranges::count(y.storage, kUnwritten) == std::ssize(y.storage), "a store beside the output");
  std::cout << "codec " << codec_of(layer.format) << ": " << emulator::current_case << std::endl;
}

// Runs one of the legal plans that agree with the request, if there is any.
void check_random_plan(const Format& format, int m, int n, int k, const Plan& request, bool one_hot) {
  const GemmShape shape{format, m, ceil_div(n, kBlockRows), ceil_div(k, kStepK) + format.reordered};
  const std::vector<Launch> launches = legal_launches(shape, emulator::kDevice, request);
  if (!launches.empty()) check_product(Layer(format, n, k), m, launches[below(launches.size())].plan, one_hot);
}

Format make_format(int bits, int exponent_bits, FloatType dtype, int group_size, ZeroPoint zero = ZeroPoint::kNone) {
  return {bits, exponent_bits, dtype, dtype, zero, SecondScale::kChannel, false, group_size, 1};
}

// Calls visit(request) for each tile that the format has a kernel for.
void for_each_tile(const Format& format, auto visit) {
  for (int tile = 0; tile < kTileCount; ++tile) {
    if (!emulator::find_kernel(codec_of(format), tile, format.dtype)) continue;
    visit(Plan{.family = int(kTiles[tile].family), .tokens = kTiles[tile].tokens});
  }
}

// Every type of weight and of zero point, in every width of group that a slot stores.
void check_formats(FloatType dtype) {
  std::vector<Format> formats;
  for (int bits = 1; bits <= 8; ++bits) {
    for (int group : {0, one_of({16, 48}), 32, 64, one_of({128, 256})}) {
      for (int zero = 0; zero < 3; ++zero) formats.push_back(make_format(bits, 0, dtype, group, ZeroPoint(zero)));
    }
    for (int exponent_bits = 1; bits >= 3 && exponent_bits < bits; ++exponent_bits) {
      if (dtype == FloatType::kFloat16 && exponent_bits > (bits == 8 ? 5 : 4)) break;
      for (int group : {0, one_of({16, 32, 64}), 128})
        formats.push_back(make_format(bits, exponent_bits, dtype, group));
    }
  }
  formats.emplace_back(make_format(4, 2, dtype, 16)).scale_type = FloatType::kE4m3;
  formats.emplace_back(make_format(4, 2, dtype, 32)).scale_type = FloatType::kE8m0;
  for (const Format& format : formats) {
    for_each_tile(format, [&](Plan request) {
      if (request.tokens != 16) return;
      request.row_groups = request.k_groups = request.split = 1;
      check_random_plan(format, kStepK, kBlockRows, kStepK, request, true);
      request.row_groups = request.k_groups = 0;
      check_random_plan(format, 1 + below(16), 65 + below(16), one_of({272, 320}), request, false);
    });
  }
}

// Every tile, with every way of cutting up a product. Shallow rings wrap around even when K is short.
void check_plans(Format format) {
  const Plan cuts[] = {{.k_groups = 1, .split = 1, .multicast = 1},
                       {.k_groups = 2, .split = 1},
                       {.k_groups = 3},
                       {.k_groups = 1, .split = 2},
                       {.split = 3},
                       {.multicast = 2},
                       {}};
  for_each_tile(format, [&](const Plan& tile) {
    for (Plan request : cuts) {
      request.family = tile.family, request.tokens = tile.tokens;
      for (int m : {1, 2 + below(tile.tokens - 1), tile.tokens * one_of({1, 1, 2}) + 1 + below(tile.tokens)}) {
        format.reordered = below(6) == 0;
        request.weight_stages = request.x_stages = one_of({0, 2, emulator::kDevice.arch < 80 ? 0 : 3});
        const int k = request.split == 3 ? one_of({640, 704, 1001}) : one_of({40, 64, 192, 384, 448, 601, 896});
        const int n = one_of({1, 62, 129, 200, 331});
        check_random_plan(format, m, n, request.split == 2 ? k + kStepK : k, request, false);
      }
    }
    // More tiles of tokens than one band of the scheduler holds.
    Plan request = tile;
    request.row_groups = request.k_groups = 1;
    if (tile.tokens == 16) check_random_plan(format, 35 * 16 - 3, 66, 64, request, false);
  });
}

}  // namespace
}  // namespace humming

int main(int count, char** arguments) {
  using namespace humming;
  const std::string suite = count > 1 ? arguments[1] : "";
  emulator::require(suite == "formats" || suite == "plans", "usage: driver formats|plans [seed]");
  if (count > 2) generator.seed(std::stoi(arguments[2]));
  for (FloatType dtype : {FloatType::kFloat16, FloatType::kBfloat16}) {
    if (suite == "formats") {
      check_formats(dtype);
    } else {
      check_plans(make_format(4, 0, dtype, 128));
      check_plans(make_format(4, 0, dtype, 16, ZeroPoint::kFloat));
    }
  }
}
