#include "bench/data.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "quant/numbers.h"

namespace humming::bench {
namespace {

using Random = std::mt19937;

constexpr int kPoolValues = 1 << 14;

int size_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : type < FloatType::kFloat32 ? 2 : 1; }

// Drawing each value would take seconds. So a tensor is made of random pieces of a pool, which begin at whole units.
void fill_from(const void* pool, size_t pool_bytes, size_t unit, char* to, size_t bytes, Random& random) {
  const size_t units = pool_bytes / unit, piece = units / 8 * unit;
  for (size_t at = 0; at < bytes; at += piece) {
    memcpy(to + at, static_cast<const char*>(pool) + random() % (units - units / 8) * unit,
           std::min(piece, bytes - at));
  }
}

void fill_floats(FloatType type, char* to, size_t count, Random& random, auto draw) {
  Bytes pool(kPoolValues * size_of(type));
  for (int at = 0; at < kPoolValues; ++at) store_float(type, pool.data(), at, draw());
  fill_from(pool.data(), pool.size(), size_of(type), to, count * size_of(type), random);
}

std::vector<uint32_t> draw_stream(int bits, int count, auto draw) {
  std::vector<uint32_t> codes(count), words(ceil_div(count * bits, 32));
  std::ranges::generate(codes, draw);
  for (size_t at = 0; at < words.size(); ++at)
    words[at] = stream_word(bits, at, count, [&](int i) { return codes[i]; });
  return words;
}

}  // namespace

RandomWeight::RandomWeight(const Format& format, int n, int k, int seed)
    : format(format), shape{n, k, ceil_div(k, kBlockK)} {
  const StandardShape standard = standard_shape(format, shape);
  const size_t groups = standard.groups, zero_size = format.zero_point == ZeroPoint::kFloat ? 2 : 4;
  const size_t zero_count = format.zero_point == ZeroPoint::kNone ? 0 : standard.zero_rows * groups;
  scales_at = round_up(size_t(n) * standard.code_words * 4, 16);
  zeros_at = scales_at + round_up(standard.scale_rows * groups * size_of(format.scale_type), 16);
  seconds_at = zeros_at + round_up(zero_count * zero_size, 16);
  tensors.resize(seconds_at + standard.second_scales * sizeof(float));
  tile_bytes = size_t(shape.row_blocks()) * shape.k_blocks * tile_layout(format).bytes();
  packed_bytes = tile_bytes + sizeof(float) * kRowTables * shape.padded_n();

  // As in humming/quantize.py, codes span a group's largest weight, and integers clip at (4 + bits) / 3 deviations.
  const int bits = format.bits, middle = 1 << (bits - 1);
  const double group =
      double(format.group_size ? format.group_size : k) * (format.group_size_n ? format.group_size_n : n);
  const double peak = std::sqrt(2 * std::log(group)) - 0.3;
  const Minifloat minifloat = weight_minifloat(format);
  const float top = format.is_float() ? std::min(minifloat.decode(minifloat.largest_finite()), 0x1p32f) : middle;
  const float step = (format.is_float() ? peak : std::min(peak, (4 + bits) / 3.0)) / top;
  const float zero = format.zero_point == ZeroPoint::kFloat ? middle - 0.5f : middle;

  Random random(seed);
  std::normal_distribution<float> normal;
  const std::vector<uint32_t> codes = draw_stream(bits, kPoolValues, [&]() -> uint32_t {
    const float value = normal(random) / step;
    if (format.is_float()) return minifloat.encode(std::clamp(value, -top, top));
    return std::clamp<int>(std::lrint(value + zero), 0, 2 * middle - 1);
  });
  for (size_t row = 0, bytes = standard.code_words * 4; row < size_t(n); ++row) {
    fill_from(codes.data(), codes.size() * 4, bits * 4, &tensors[row * bytes], bytes, random);
  }

  const float scale = kWeightDeviation * step;
  const float stored = format.second_scale == SecondScale::kNone ? scale
                       : format.scale_type == FloatType::kE4m3   ? 256
                                                                 : 1;
  std::uniform_real_distribution<float> spread(0.7, 1.4);
  fill_floats(format.scale_type, &tensors[scales_at], standard.scale_rows * groups, random,
              [&] { return stored * spread(random); });
  std::fill_n(reinterpret_cast<float*>(&tensors[seconds_at]), standard.second_scales, scale / stored);

  const auto draw_zero = [&] { return std::clamp<float>(zero + normal(random) * middle / 10, 0, 2 * middle - 1); };
  if (format.zero_point == ZeroPoint::kFloat) {
    fill_floats(format.dtype, &tensors[zeros_at], zero_count, random, draw_zero);
  } else if (format.zero_point == ZeroPoint::kInteger) {  // [group][words of a stream down the rows]
    const auto zeros = draw_stream(bits, kPoolValues, [&]() -> uint32_t { return std::lrint(draw_zero()); });
    for (size_t at = 0, bytes = standard.zero_rows * 4; at < groups; ++at) {
      fill_from(zeros.data(), zeros.size() * 4, bits * 4, &tensors[zeros_at + at * bytes], bytes, random);
    }
  }
}

Repack RandomWeight::repack(char* from, char* to) const {
  const StandardShape standard = standard_shape(format, shape);
  return {{{from, standard.code_words, 1},
           {from + scales_at, standard.groups, 1},
           {from + zeros_at, 1, standard.zero_rows},
           {from + seconds_at, 1, 0}},
          {format, shape, reinterpret_cast<uint32_t*>(to), reinterpret_cast<float*>(to + tile_bytes)}};
}

std::vector<uint16_t> random_activations(FloatType dtype, int tokens, int k) {
  std::vector<uint16_t> x(size_t(tokens) * k);
  Random random;
  std::normal_distribution<float> normal;
  fill_floats(dtype, reinterpret_cast<char*>(x.data()), x.size(), random, [&] { return normal(random); });
  return x;
}

RandomRouting::RandomRouting(int tokens, int experts, int top_k, int seed) {
  Random random(seed);
  std::normal_distribution<float> normal;
  std::vector<int32_t> order(experts);
  std::iota(order.begin(), order.end(), 0);
  for (int token = 0; token < tokens; ++token) {
    float sum = 0;
    for (int slot = 0; slot < top_k; ++slot) {
      std::swap(order[slot], order[slot + random() % (experts - slot)]);
      ids.push_back(order[slot]);
      sum += weights.emplace_back(std::exp(normal(random)));
    }
    for (int slot = 0; slot < top_k; ++slot) weights[size_t(token) * top_k + slot] /= sum;
  }
}

}  // namespace humming::bench
