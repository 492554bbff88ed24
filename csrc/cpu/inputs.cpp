#include "cpu/inputs.h"

#include <algorithm>
#include <span>
#include <vector>

#include "quant/fp4.h"

namespace humming {
namespace {

constexpr int64_t kGrainElements = 1 << 13;  // less is not worth waking a thread for

using Row = std::span<float>;

template <FloatType kDtype>
void load_row(const InputPass& pass, int64_t row, Row values) {
  const uint16_t* x = static_cast<const uint16_t*>(pass.x.data) + row * pass.x.stride;
  const auto at = [x](int column) { return decode_half(kDtype, uint32_t{x[column]}); };
  const Activation& activation = pass.activation;
  const int columns = pass.columns;
  if (activation.is_identity()) {
    for (int column = 0; column < columns; ++column) values[column] = at(column);
    return;
  }
  const bool interleaved = activation.gating == Gating::kInterleaved;
  for (int column = 0; column < columns; ++column) {
    float a[] = {at(column << interleaved)};
    const float b[] = {activation.gating == Gating::kNone ? 1 : at(interleaved ? 2 * column + 1 : columns + column)};
    activate(activation, a, b);
    values[column] = a[0];
  }
}

void normalize(const InputPass& pass, Row values) {
  const Norm& norm = pass.x.norm;
  if (!norm.weight) return;
  double squares = 0;
  for (const double value : values) squares += value * value;
  const float factor = norm_factor(norm, squares, pass.columns);
  for (int at = 0; at < pass.columns; ++at) values[at] = values[at] * load_float(pass.dtype, norm.weight, at) * factor;
}

void rotate(Row values, int log2_size) {
  if (log2_size == 0) return;
  for (size_t distance = 1; distance < size_t{1} << log2_size; distance *= 2) {
    for (size_t first = 0; first < values.size(); first += 2 * distance) {
      for (size_t at = first; at < first + distance; ++at) {
        const float a = values[at], b = values[at + distance];
        values[at] = a + b;
        values[at + distance] = a - b;
      }
    }
  }
  const float factor = hadamard_factor(log2_size);
  for (float& value : values) value *= factor;
}

// Calls body(row, values) with each row as it is before rounding.
template <class Body>
void for_each_row(const InputPass& pass, int rows, ParallelFor parallel_for, Body body) {
  const auto load = pass.dtype == FloatType::kFloat16 ? load_row<FloatType::kFloat16> : load_row<FloatType::kBfloat16>;
  parallel_for(rows, ceil_div(kGrainElements, pass.columns), [&](int64_t begin, int64_t end) {
    std::vector<float> values(pass.columns);
    for (int64_t row = begin; row < end; ++row) {
      load(pass, row, values);
      normalize(pass, values);
      rotate(values, pass.format.log2_hadamard);
      body(row, Row(values));
    }
  });
}

uint32_t largest_bits(Row values) {
  uint32_t largest = 0;
  for (const float value : values) largest = std::max(largest, bit_cast<uint32_t>(value) & kMagnitudeBits);
  return largest;
}

template <InputType kType>
void round_to(Row values, float scale, int zero_point, uint8_t* __restrict codes) {
  const float inverse = 1 / scale;
  for (size_t at = 0; at < values.size(); ++at) codes[at] = input_code(kType, values[at] * inverse, zero_point);
}

// `shared_scale` serves where the format has one scale for all rows.
void quantize_row(const InputPass& pass, int64_t row, Row values, float shared_scale, uint8_t* codes) {
  const InputFormat& format = pass.format;
  const auto round = format.type == InputType::kInt8   ? round_to<InputType::kInt8>
                     : format.type == InputType::kE4m3 ? round_to<InputType::kE4m3>
                                                       : round_to<InputType::kE5m2>;
  if (format.has_one_scale()) return round(values, shared_scale, format.zero_point ? *pass.x.zero_point : 0, codes);

  float* scales = const_cast<float*>(pass.scales.data) + row * pass.scales.row_stride;
  const int width = format.group_size() ? format.group_size() : pass.padded_columns;
  for (int group = 0; group * width < pass.padded_columns; ++group) {
    const int first = std::min(group * width, pass.columns);
    const Row part = values.subspan(first, std::min(width, pass.columns - first));
    const float scale = scales[group * pass.scales.group_stride] = dynamic_scale(format, largest_bits(part));
    round(part, scale, 0, codes + first);
  }
}

void store_token_scale(const InputPass& pass, int64_t row, float scale) {
  if (pass.scales_fp4_tokens()) const_cast<float*>(pass.scales.data)[row * pass.scales.row_stride] = scale;
}

void store_widened(const InputPass& pass, int64_t row, int first, const Fp4Run& run, float token_scale) {
  float values[kFp4RunValues];
  widen_fp4(pass.format.type, run, token_scale, values);
  for (int at = 0; at < std::min(kFp4RunValues, pass.columns - first); ++at) {
    store_float(pass.dtype, pass.result, row * pass.result_stride + first + at, values[at]);
  }
}

void quantize_fp4_row(const InputPass& pass, int64_t row, Row values, float static_scale) {
  const InputFormat& format = pass.format;
  const bool is_static = format.scale == InputScale::kStatic;
  const float token_scale = is_static ? static_scale : fp4_token_scale(format.type, pass.dtype, largest_bits(values));
  store_token_scale(pass, row, token_scale);

  const Fp4Row layout(format, pass.columns);
  uint8_t* bytes = static_cast<uint8_t*>(pass.result) + row * pass.result_stride;
  if (pass.writes_codes) std::fill_n(bytes, layout.bytes, 0);
  const int size = format.fp4_group_size();
  for (int first = 0; first < pass.columns; first += size) {
    float group[2 * kFp4RunValues] = {};
    std::copy_n(&values[first], std::min(size, pass.columns - first), group);
    const uint32_t largest = largest_bits(group);
    for (int at = 0; at < size; at += kFp4RunValues) {
      const Fp4Run run = round_to_fp4(format.type, group + at, largest, token_scale);
      if (pass.writes_codes) {
        memcpy(bytes + (first + at) / 2, run.codes, sizeof(run.codes));
        bytes[layout.scales_at + first / size] = run.scale_byte;
      } else {
        store_widened(pass, row, first + at, run, token_scale);
      }
    }
  }
}

void widen_fp4_row(const InputPass& pass, int64_t row) {
  const int size = pass.format.fp4_group_size();
  const uint8_t* codes = static_cast<const uint8_t*>(pass.x.data) + row * pass.x.stride;
  const std::span scale_bytes(codes + Fp4Row(pass.format, pass.columns).scales_at, ceil_div(pass.columns, size));
  const float token_scale = mxfp4_token_scale(pass.dtype, std::ranges::max(scale_bytes));  // NVFP4 does not use it.
  store_token_scale(pass, row, token_scale);
  for (int first = 0; first < pass.columns; first += kFp4RunValues) {
    Fp4Run run{.scale_byte = scale_bytes[first / size]};
    memcpy(run.codes, codes + first / 2, sizeof(run.codes));
    store_widened(pass, row, first, run, token_scale);
  }
}

}  // namespace

void process_inputs_cpu(const InputPass& pass, ParallelFor parallel_for) {
  const InputFormat& format = pass.format;
  const int rows = pass.used_rows ? std::clamp(*pass.used_rows, 0, pass.rows) : pass.rows;
  if (pass.x.has_codes) {
    return parallel_for(rows, ceil_div(kGrainElements, pass.columns), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) widen_fp4_row(pass, row);
    });
  }
  float shared_scale = format.scale == InputScale::kStatic ? *pass.x.scales.data : 0;
  if (format.scale == InputScale::kTensor) {
    std::vector<uint32_t> largest(rows + 1);
    for_each_row(pass, rows, parallel_for, [&](int64_t row, Row values) { largest[row] = largest_bits(values); });
    shared_scale = *const_cast<float*>(pass.scales.data) = dynamic_scale(format, std::ranges::max(largest));
  }
  for_each_row(pass, rows, parallel_for, [&](int64_t row, Row values) {
    if (format.is_fp4()) return quantize_fp4_row(pass, row, values, shared_scale);
    const int bytes = format.element_bytes();
    uint8_t* result = static_cast<uint8_t*>(pass.result) + row * pass.result_stride * bytes;
    if (format.is_quantized()) {
      quantize_row(pass, row, values, shared_scale, result);
    } else {
      for (int at = 0; at < pass.columns; ++at) store_float(pass.dtype, result, at, values[at]);
    }
    std::fill(result + pass.columns * bytes, result + pass.padded_columns * bytes, 0);
  });
}

ProcessedInputs::ProcessedInputs(const InputFormat& format, FloatType dtype, const Activation& activation, int rows,
                                 int columns, const Inputs& x, ParallelFor parallel_for)
    : data_(new char[int64_t{rows} * columns * format.element_bytes()]),
      inputs_{data_.get(), columns, true, x.scales, x.zero_point} {
  if (format.is_rounded() && format.scale != InputScale::kStatic) {
    const int64_t row_stride = format.has_one_scale() ? 0 : format.groups(columns);
    scales_.reset(new float[std::max<int64_t>(rows * row_stride, 1)]);
    inputs_.scales = {scales_.get(), row_stride, format.group_size() != 0};
  }
  process_inputs_cpu({format, dtype, activation, rows, columns, x, data_.get(), columns, columns, inputs_.scales},
                     parallel_for);
}

}  // namespace humming
