// A random weight in Marlin's layout, placed by the formulas of docs/marlin.md and not by the library's.
#pragma once

#include "random.h"

namespace humming {

inline int grouped_source(int c) { return c / 64 * 64 + c % 8 * 8 + c % 64 / 8; }
inline int channel_source(int c) { return c / 32 * 32 + c % 8 / 2 * 8 + c % 32 / 8 * 2 + c % 2; }

struct MarlinWeight {
  std::vector<uint32_t> codes, zeros;
  std::vector<uint8_t> scales;
  std::vector<float> global;
  std::vector<int32_t> order, group_index;
  int groups = 0;

  MarlinWeight() = default;

  // Fills in values[n][k] and slack[n].
  MarlinWeight(const Format& format, int n, int k, std::vector<double>& values, std::vector<double>& slack) {
    const bool uneven = format.layout == Layout::kMarlinUneven, half = format.dtype == FloatType::kFloat16;
    groups = uneven ? 5 : format.group_size ? k / format.group_size : 1;
    for (int i = 0; i < k; ++i) {
      order.push_back(i);
      group_index.push_back(uneven ? below(groups) : i / (k / groups));
    }
    if (format.reordered) std::ranges::shuffle(order, generator);
    const std::vector<double> scale = random_scales(format, n), zero = random_zeros(format, n);

    const int bits = format.bits, fields = 32 / bits, line_words = n * bits / 2;
    codes.resize(k / 16 * line_words);
    for (size_t at = 0; at < codes.size() * fields; ++at) {
      const int line = at / fields / line_words, c = at / fields % line_words, p = at % fields;
      const int w = bits == 4 ? c : c / 2, h = bits == 4 ? p / 2 % 2 : c % 2, t = w % 128 / 4;
      const int column = 16 * line + t % 4 * 2 + p % 2 * 8 + p / (fields / 2);
      const int row = w / 128 * 64 + w % 4 * 16 + 8 * h + t / 4, group = group_index[column] * n + row;
      int code = below(1 << bits);
      if (format.is_float() && std::isnan(minifloat_value(bits, format.exponent_bits, code))) code = 0;
      put_code(codes.data(), 1, bits, at, code);
      const double number = format.is_float() ? minifloat_value(bits, format.exponent_bits, code) : code - zero[group];
      values[row * k + order[column]] = number * scale[group];
      // A weight may be subnormal, and the product of a float zero point and its scale is rounded.
      const double rounded = format.zero_point == ZeroPoint::kFloat ? std::abs(zero[group] * scale[group]) : 0;
      slack[row] = std::max(slack[row], half ? 0x1p-24 + rounded * 0x1p-10 : rounded * 0x1p-7);
    }
  }

  void append(const MarlinWeight& next) {
    const auto join = [](auto& to, const auto& from) { to.insert(to.end(), from.begin(), from.end()); };
    join(codes, next.codes);
    join(zeros, next.zeros);
    join(scales, next.scales);
    join(global, next.global);
    groups = next.groups;
  }

  PackedWeight packed(const Format& format, const PackedShape& shape) const {
    return {format,
            shape,
            codes.data(),
            nullptr,
            format.reordered ? order.data() : nullptr,
            {scales.data(), zeros.data(), groups, global.data(), FloatType::kFloat32, group_index.data()}};
  }

 private:
  std::vector<double> random_scales(const Format& format, int n) {
    const bool half = format.dtype == FloatType::kFloat16, nvfp4 = format.scale_type == FloatType::kE4m3;
    const double tensor_scale = nvfp4 ? float(between(0.01, 0.02)) : 1;
    if (nvfp4) global = {float(tensor_scale * (half ? 0x1p7 : 0x1p119))};
    std::vector<double> plain(groups * n);
    for (int at = 0; at < groups * n; ++at) {
      if (format.scale_type != format.dtype) {
        const int byte = scales.emplace_back(nvfp4 ? one_of({0, 3, 128 + below(64), 160}) : 118 + below(8));
        plain[grouped_source(at / 4 * 4 + at % 2 * 2 + at % 4 / 2)] =
            nvfp4 ? widen(FloatType::kFloat16, byte << 7) / 128 * tensor_scale : std::ldexp(1, byte - 127);
        continue;
      }
      const double excess = !format.is_float() ? 1 : half ? 0x1p8 : 0x1p120;
      const double scale = below(16) ? between(1, 2) / one_of({1, 1, 2, -2, 64}) / (1 << format.bits) : 0;
      const uint16_t stored = narrow(format.dtype, scale * excess);
      scales.push_back(stored);
      scales.push_back(stored >> 8);
      const bool grouped = format.group_size || format.layout == Layout::kMarlinUneven;
      plain[grouped ? grouped_source(at) : channel_source(at)] = widen(format.dtype, stored) / excess;
    }
    return plain;
  }

  std::vector<double> random_zeros(const Format& format, int n) {
    std::vector<double> plain(groups * n, 1 << (format.bits - 1));
    if (format.zero_point == ZeroPoint::kNone) return plain;
    const int width = format.zero_point == ZeroPoint::kFloat ? 16 : format.bits, fields = 32 / width;
    zeros.resize(groups * n / fields);
    for (int at = 0; at < groups * n; ++at) {
      const int p = at % fields, code = width == 16 ? narrow(format.dtype, between(0, 15)) : below(1 << width);
      put_code(zeros.data(), 1, width, at, code);
      plain[grouped_source(at - p + p % (fields / 2) * 2 + p / (fields / 2))] =
          width == 16 ? widen(format.dtype, code) : code;
    }
    return plain;
  }
};

}  // namespace humming
