// Random weights and activations, and their product in float64 with the error that the number formats allow it.
#pragma once

#include <deque>
#include <utility>

#include "instances/table.h"
#include "launch/launch.h"
#include "marlin.h"
#include "quant/fp4.h"
#include "quant/repack.h"

namespace humming {

constexpr uint16_t kUnwritten = 0xffff;  // a NaN in both types

inline int k_blocks_of(const Format& format, int k) {
  return ceil_div(k, kBlockK) + (format.reordered && !format.is_marlin());
}

// The next sizes that the format's layout allows.
inline int legal_n(const Format& format, int n) { return format.is_marlin() ? round_up(n, 64) : n; }
inline int legal_k(const Format& format, int k) {
  return format.is_marlin() ? round_up(k, std::max(format.group_size, 64)) : k;
}

// A random weight, packed by the library and decoded here.
struct Layer {
  Format format;
  PackedShape shape;
  std::vector<uint32_t> tiles;
  std::vector<float> tables;
  std::vector<int32_t> order;
  std::vector<double> values;  // [n][k]
  std::vector<double> slack;   // [n]: a weight's absolute error, from fp16's range or from summing its zero point apart
  std::vector<double> largest_scales;  // [n]
  MarlinWeight marlin;

  PackedWeight packed() const {
    if (format.is_marlin()) return marlin.packed(format, shape);
    return {format, shape, tiles.data(), tables.data(), format.reordered ? order.data() : nullptr};
  }

  // The row whose bias lies at this place, or the other way round.
  int bias_place(int row) const { return format.is_marlin() ? channel_source(row) : row; }

  // Stores a scale that both its own type and the 16-bit type hold exactly.
  double random_scale(void* scales, int index) const {
    if (format.scale_type == format.dtype) {
      const double scale = below(16) ? between(1, 2) / one_of({1, 1, 2, 4, -2, 64, 1024}) : 0;
      return widen(format.dtype, static_cast<uint16_t*>(scales)[index] = narrow(format.dtype, scale));
    }
    if (format.scale_type == FloatType::kFloat32) return static_cast<float*>(scales)[index] = between(-1, 2);
    uint8_t& byte = static_cast<uint8_t*>(scales)[index];
    if (format.scale_type == FloatType::kE8m0)
      return std::ldexp(1, (byte = one_of({format.folded ? 117 : 110, 120, 125, 126, 127, 128})) - 127);
    return minifloat_value(8, 4, byte = below(0x48) | below(2) << 7);
  }

  Layer(const Format& format, int n, int k)
      : format(format), shape{n, k, k_blocks_of(format, k)}, values(n * k), slack(n), largest_scales(n) {
    if (format.is_marlin()) {
      marlin = {format, n, k, values, slack};
      return;
    }
    const StandardShape standard = standard_shape(format, shape);
    const int bits = format.bits, groups = standard.groups;
    std::vector<uint32_t> codes(n * standard.code_words), scales(n * groups), zeros(n * groups);
    std::vector<float> seconds(n);
    std::vector<double> drawn(n * groups);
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
          const int index = row / format.group_size_n * groups + group;
          if (row % format.group_size_n == 0) drawn[index] = random_scale(scales.data(), index);
          scale = drawn[index] * seconds[row];
          largest_scales[row] = std::max(largest_scales[row], std::abs(scale));
          if (format.zero_point == ZeroPoint::kInteger) {
            put_code(&zeros[group], groups, bits, row, zero = below(1 << bits));
          } else if (format.zero_point == ZeroPoint::kFloat) {
            uint16_t& stored = reinterpret_cast<uint16_t*>(zeros.data())[row * groups + group];
            zero = widen(format.dtype, stored = narrow(format.dtype, between(0, largest)));
          }
          if (format.input.is_quantized()) {
            if (format.zero_point != ZeroPoint::kNone)
              slack[row] = std::max(slack[row], std::abs(scale) * largest * 0x1p-20);
          } else if (format.dtype == FloatType::kFloat16) {
            slack[row] = std::max(slack[row], std::abs(scale) * (format.is_float() ? largest * 0x1p-24 : 0x1p-15));
          }
        }
        if (source[column] < 0) continue;
        int code = below(1 << bits);
        if (std::isnan(meanings[code])) code = 0;
        put_code(&codes[row * standard.code_words], 1, bits, source[column], code);
        values[row * k + source[column]] = (meanings[code] - zero) * scale;
      }
    }

    tiles.resize(shape.row_blocks() * shape.k_blocks * tile_layout(format).bytes() / 4);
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

// Device memory that begins as NaN.
struct Scratch {
  std::deque<std::vector<char>> blocks;
  const AllocateScratch allocate = [this](size_t bytes) { return blocks.emplace_back(bytes, -1).data(); };
};

// A number, and how far a correct result may be from it.
struct Estimate {
  double value, bound;

  Estimate rounded(FloatType dtype) const {
    const bool half = dtype == FloatType::kFloat16;
    return {value, bound + (std::abs(value) + bound) * (half ? 0x1p-11 : 0x1p-8) + (half ? 0x1p-25 : 0x1p-126)};
  }
};

// 16-bit activations, and what the tensor cores get of them.
struct Activations {
  Format format;
  int k;
  Matrix x;
  float static_scale = between(0.004, 0.008);
  int32_t zero_point = format.input.zero_point ? below(60) - 30 : 0;

  static constexpr float kEpsilon = 0.01f;
  std::vector<uint16_t> norm_weights;

  // One-hot tokens pick out single weights, whose faults a long sum could hide within its tolerance.
  Activations(const Format& format, int m, int k, bool one_hot = false)
      : format(format), k(k), x(m, k, one_of({0, 0, 0, 0, 8, 1}), one_of({0, 0, 0, 8, 8, 3})) {
    for (int token = 0; token < m; ++token) {
      const int hot = one_hot ? token % k : below(4) == 0 ? below(k) : -1;
      const double size = between(0.2, 1);
      for (int i = 0; i < k; ++i) {
        x.row(token)[i] = narrow(format.dtype, hot < 0 ? between(-size, size) / (1 + i / 32 % 3) : i == hot);
      }
      // A few values dwarf the rest of their k-block, which the GEMV kernel then multiplies in floating point.
      for (int i = 0; m == 1 && hot < 0 && size < 0.5 && i < std::min(k, kBlockK); ++i) {
        if (below(3)) x.row(token)[i] = narrow(format.dtype, 0x1p-22);
      }
    }
  }

  void add_norm() {
    for (int i = 0; i < k; ++i) norm_weights.push_back(narrow(format.dtype, between(-0.5, 0.5)));
  }

  Inputs inputs() {
    return {x.row(0),        x.stride,    false,
            {&static_scale}, &zero_point, {has_norm() ? norm_weights.data() : nullptr, kEpsilon}};
  }

  bool has_norm() const { return !norm_weights.empty(); }

  std::vector<float> rotated(int token) {
    std::vector<float> values;
    for (int i = 0; i < k; ++i) values.push_back(widen(format.dtype, x.row(token)[i]));
    double squares = 0;
    for (double value : values) squares += value * value;
    for (int i = 0; i < k && has_norm(); ++i)
      values[i] *= widen(format.dtype, norm_weights[i]) / std::sqrt(squares / k + kEpsilon);
    for (int distance = 1; distance < 1 << format.input.log2_hadamard; distance *= 2) {
      for (int i = 0; i < k; ++i) {
        if (!(i & distance))
          std::tie(values[i], values[i + distance]) =
              std::pair{values[i] + values[i + distance], values[i] - values[i + distance]};
      }
    }
    for (float& value : values) value *= hadamard_factor(format.input.log2_hadamard);
    return values;
  }

  static float largest(const std::vector<float>& values, int first, int count) {
    float result = 0;
    for (int i = first; i < std::min<int>(first + count, values.size()); ++i)
      result = std::max(result, std::abs(values[i]));
    return result;
  }

  // With `noise` in the values, a group's scale may round either way too.
  std::vector<Estimate> rounded_to_fp4(const std::vector<float>& values, float noise) const {
    const InputType type = format.input.type;
    const int size = format.input.fp4_group_size();
    const bool is_static = format.input.scale == InputScale::kStatic;
    const float token_scale = is_static ? static_scale : largest(values, 0, k) / (6 * 448);
    const auto rounded = [&](float value, float group_largest) -> double {
      const float run[kFp4RunValues] = {value};
      const Fp4Run result = round_to_fp4(type, run, bit_cast<uint32_t>(std::abs(group_largest)), token_scale);
      const double scale = type == InputType::kNvfp4 ? minifloat_value(8, 4, result.scale_byte) * token_scale
                                                     : std::ldexp(1, int(result.scale_byte) - 127);
      return minifloat_value(4, 2, result.codes[0] & 15) * scale;
    };
    std::vector<Estimate> result;
    for (int i = 0; i < k; ++i) {
      const float group_largest = largest(values, i / size * size, size);
      Estimate& estimate = result.emplace_back(rounded(values[i], group_largest));
      for (int corner = 0; corner < 4 && noise > 0; ++corner) {
        const double other =
            rounded(values[i] + (corner % 2 ? noise : -noise), group_largest + (corner / 2 ? noise : -noise));
        estimate.bound = std::max(estimate.bound, std::abs(other - estimate.value) + noise);
      }
    }
    return result;
  }

  // `tensor_largest` is over the rows in use.
  std::vector<Estimate> effective(int token, float tensor_largest) {
    const InputFormat& input = format.input;
    const std::vector<float> values = rotated(token);
    const int size = input.group_size() ? input.group_size() : k;
    std::vector<Estimate> result;
    float scale = static_scale;
    // A kernel adds up a norm's squares in fp32, so a value may round or quantize either way. It may also stay
    // unrounded.
    const float noise = has_norm() ? largest(values, 0, k) * 0x1p-18 : 0;
    if (input.is_fp4()) return rounded_to_fp4(values, noise);
    for (int i = 0; i < k; ++i) {
      if (!input.is_quantized()) {
        const Estimate exact{values[i], noise};
        result.push_back(has_norm() ? exact.rounded(format.dtype)
                                    : Estimate{widen(format.dtype, narrow(format.dtype, values[i]))});
        continue;
      }
      if (i % size == 0 && input.scale != InputScale::kStatic) {
        scale = dynamic_scale(
            input, bit_cast<uint32_t>(input.scale == InputScale::kTensor ? tensor_largest : largest(values, i, size)));
      }
      const auto quantized = [&](float value) {
        const int code = input_code(input.type, value * (1 / scale), zero_point);
        const int exponent_bits = input.type == InputType::kE4m3 ? 4 : 5;
        return scale * (input.is_fp8() ? minifloat_value(8, exponent_bits, code) : int8_t(code) - zero_point);
      };
      result.push_back({quantized(values[i]), quantized(values[i] + noise) - quantized(values[i] - noise) + noise});
    }
    return result;
  }

  // What fp32 accumulators see of a zero point before it is taken out.
  double offset() const { return 2.0 * std::abs(zero_point) * static_scale; }
};

// Under 16-bit activations a weight is rounded once, or twice with a float zero. Then come the sums in fp32, whose
// terms may still hold their zero points.
// Fast accumulation rounds scaled integers to fp16 twice and then to e4m3, where a row's largest scale is 16 or more.
inline Estimate dot(const Layer& layer, int row, const std::vector<Estimate>& x, double x_offset, bool fast = false) {
  const Format& format = layer.format;
  const int k = layer.shape.k;
  const double unit = format.input.is_rounded() ? 0 : format.dtype == FloatType::kFloat16 ? 0x1p-11 : 0x1p-8;
  const bool rounds_to_e4m3 = fast && !format.is_float();
  const double rounding = rounds_to_e4m3                           ? 0x1.05p-4
                          : format.zero_point == ZeroPoint::kFloat ? unit * (2 + unit)
                                                                   : unit;
  const double summing = (k + 8) * 0x1p-24;
  const double slack = layer.slack[row] + (rounds_to_e4m3 ? layer.largest_scales[row] * 0x1p-14 : 0);
  Estimate sum{};
  for (int i = 0; i < k; ++i) {
    const double weight = layer.values[row * k + i], size = std::abs(x[i].value) + x[i].bound + x_offset;
    sum.value += x[i].value * weight;
    sum.bound += size * (std::abs(weight) * (rounding + summing) + slack) + x[i].bound * std::abs(weight);
  }
  return sum;
}

inline Estimate with_bias(Estimate sum, double bias) {
  return {sum.value + bias, sum.bound + (std::abs(sum.value) + std::abs(bias)) * 0x1p-22};
}

// SiLU's slope is under 1.1.
inline Estimate silu_times(Estimate a, Estimate b) {
  const double silu = a.value / (1 + std::exp(-a.value)), bound = 1.1 * a.bound + std::abs(silu) * 0x1p-20;
  return {silu * b.value, bound * (std::abs(b.value) + b.bound) + std::abs(silu) * b.bound};
}

// Compares an output, and marks it as seen.
inline void check_element(FloatType dtype, Matrix& y, int token, int row, Estimate expected) {
  expected = expected.rounded(dtype);
  const double got = widen(dtype, std::exchange(y.row(token)[row], kUnwritten));
  if (std::abs(got - expected.value) <= expected.bound) return;
  emulator::fail(
      concat("wrong result: y[", token, ", ", row, "] is ", got, ", not ", expected.value, " +- ", expected.bound)
          .c_str());
}

inline void check_nothing_else(const Matrix& y) {
  emulator::require(std::ranges::count(y.storage, kUnwritten) == std::ssize(y.storage), "a store beside the output");
}

inline Format make_format(int bits, int exponent_bits, FloatType dtype, int group_size,
                          ZeroPoint zero = ZeroPoint::kNone, InputFormat input = {}) {
  return {bits, exponent_bits, dtype, dtype, zero, SecondScale::kChannel, false, group_size, 1, input};
}

// Every kind of weight in Marlin's layout.
inline std::vector<Format> marlin_formats(FloatType dtype) {
  std::vector<Format> formats;
  const auto add = [&](int bits, int exponent_bits, int group, ZeroPoint zero = ZeroPoint::kNone) -> Format& {
    Format& format = formats.emplace_back(make_format(bits, exponent_bits, dtype, group, zero));
    format.layout = Layout::kMarlin;
    return format;
  };
  for (int bits : {4, 8}) {
    for (int group : {128, 64, 32, 0}) {
      for (int zero = 0; zero < (group ? 3 : 2); ++zero) add(bits, 0, group, ZeroPoint(zero));
      if (bits == 8) add(8, 4, group);
    }
    add(bits, 0, 0).layout = Layout::kMarlinUneven;
  }
  add(4, 2, 16).scale_type = FloatType::kE4m3;
  if (dtype == FloatType::kBfloat16) add(4, 2, 32).scale_type = FloatType::kE8m0;
  return formats;
}

// Any kind of scale, but for groups under act-order.
inline InputFormat random_input(InputType type, bool groups, bool one_pass = false) {
  const auto scale = InputScale(groups && below(2) ? (one_pass ? 5 : 3 + below(3)) : one_of({0, 0, 0, 1, 2}));
  const bool is_static = scale == InputScale::kStatic;
  return {type, scale, !is_static && below(4) == 0, is_static && type == InputType::kInt8 && below(2)};
}

// The formats whose group scales the block-scaled MMA applies, in both operands.
inline std::vector<Format> block_scaled_formats(FloatType dtype) {
  std::vector<Format> formats;
  const auto add = [&](int bits, int group, FloatType scale_type, InputFormat input) {
    formats.emplace_back(make_format(bits, bits / 2, dtype, group, ZeroPoint::kNone, input)).scale_type = scale_type;
  };
  add(8, 32, FloatType::kE8m0, {InputType::kE4m3, InputScale::kGroup32, true});
  add(4, 16, FloatType::kE4m3, {InputType::kNvfp4});
  add(4, 32, FloatType::kE8m0, {InputType::kMxfp4});
  return formats;
}

// Draws a column order, one time in `odds`, and a kind of scale for the activations, as far as the codec allows.
inline void vary(Format& format, int odds) {
  if (format.input.type == InputType::kNvfp4) format.input.scale = below(3) ? InputScale::kToken : InputScale::kStatic;
  const int codec = codec_of(format, false, true);
  if (codec >= 0 && kCodecs[codec].spec.scale_words()) return;
  format.reordered = below(odds) == 0;
  if (!format.input.is_quantized()) return;
  format.input = random_input(format.input.type, format.group_size && !format.reordered, format.group_size == kBlockK);
}

inline int codec_for(const Format& format, int family, bool fast = false) {
  return codec_of(format, fast, Family(family) == Family::kBlockScaled);
}

void check_experts();    // in experts.cpp
void check_router();     // in router.cpp
void check_fragments();  // in fragments.cpp

}  // namespace humming
