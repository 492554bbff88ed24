// The passes before and after torch's matmul, where a product goes by bands (planner/bands.h). They work as in
// quant/repack.h, on the CPU and on a GPU alike.
#pragma once

#include "gemm/problem.h"
#include "quant/band.h"

namespace humming {

// 8-bit operands get bfloat16 under either 16-bit type, because their group scales may need its range.
HUMMING_HOST_DEVICE constexpr FloatType band_operand_type(const Format& format) {
  return format.input.is_quantized() ? FloatType::kBfloat16 : format.dtype;
}

template <int kCount>
HUMMING_HOST_DEVICE Run<uint32_t, kCount / 2> encode_run(FloatType dtype, const float (&values)[kCount]) {
  Run<uint32_t, kCount / 2> run;
  HUMMING_UNROLL_ON_GPU
  for (int i = 0; i < kCount; i += 2) run.at[i / 2] = encode_pair(dtype, values[i], values[i + 1]);
  return run;
}

// Copies activations that need no more rotation or rounding into the weight's column order, with zeros for padding.
// 8-bit ones become their codes less the zero point, times any scale of a group.
// Item: a run of one token's columns.
struct StageBandInputs {
  PackedWeight weight;
  int m;
  Inputs x;
  uint16_t* result;  // [m, padded_k]

  HUMMING_HOST_DEVICE int64_t count() const { return int64_t{m} * weight.shape.padded_k() / kBandRun; }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const int runs = weight.shape.padded_k() / kBandRun, first = item % runs * kBandRun;
    const int64_t token = item / runs;
    // Such a run lies side by side in x, and has one scale.
    const bool is_plain = !weight.order && first + kBandRun <= weight.shape.k;
    uint16_t* to = result + item * kBandRun;
    const InputFormat& format = weight.format.input;
    if (!format.is_quantized()) return gather<uint16_t>(token, first, is_plain).store(to);

    float values[kBandRun];
    const auto codes = gather<uint8_t>(token, first, is_plain);
    const auto decode = [&](auto meaning) {
      HUMMING_UNROLL_ON_GPU
      for (int i = 0; i < kBandRun; ++i) values[i] = meaning(uint32_t{codes.at[i]});
    };
    if (format.type == InputType::kInt8) {
      const float zero = x.zero_point ? *x.zero_point : 0;
      decode([&](uint32_t code) { return int8_t(code) - zero; });
    } else if (format.type == InputType::kE4m3) {
      decode([](uint32_t code) { return Minifloat{4, 3}.decode(code); });
    } else {
      decode([](uint32_t code) { return widen_half(FloatType::kFloat16, code << 8); });
    }
    if (is_plain) {
      const float shared = scale(token, first);
      HUMMING_UNROLL_ON_GPU
      for (float& value : values) value *= shared;
    } else {
      HUMMING_UNROLL_ON_GPU
      for (int i = 0; i < kBandRun; ++i) {
        const int column = source_column(first + i);
        values[i] *= column < 0 ? 0 : scale(token, column);
      }
    }
    encode_run(FloatType::kBfloat16, values).store(to);
  }

 private:
  // Or -1 for padding.
  HUMMING_HOST_DEVICE int source_column(int column) const {
    if (weight.order) column = weight.order[column];
    return column >= 0 && column < weight.shape.k ? column : -1;
  }

  template <class Element>
  HUMMING_HOST_DEVICE Run<Element, kBandRun> gather(int64_t token, int first, bool is_plain) const {
    const Element* row = static_cast<const Element*>(x.data) + token * x.stride;
    Run<Element, kBandRun> run;
    if (is_plain && run.is_aligned(row)) return run.load(row + first);
    HUMMING_UNROLL_ON_GPU
    for (int i = 0; i < kBandRun; ++i) {
      const int column = source_column(first + i);
      run.at[i] = column < 0 ? 0 : row[column];
    }
    return run;
  }

  // The scale of a whole token comes after the product.
  HUMMING_HOST_DEVICE float scale(int64_t token, int column) const {
    const int size = weight.format.input.group_size();
    if (size == 0) return 1;
    return x.scales.data[token * x.scales.row_stride + (column >> log2_of_group(size)) * x.scales.group_stride];
  }
};

constexpr int kCodeRun = 16;  // the FP8 codes that a thread copies. cuBLAS needs whole such runs along N and K.

// Whether both operands are e4m3 codes with no scale or order along K, so that torch can multiply them as they are.
constexpr bool has_bare_fp8_operands(const Format& format) {
  const bool is_e4m3 = format.bits == 8 && format.exponent_bits == 4 && format.input.type == InputType::kE4m3;
  return is_e4m3 && !format.group_size && !format.input.group_size() && !format.reordered;
}

// Copies a band of such a weight into rows of codes. Each row remains to be multiplied by one of band_factors().
// Item: a run of a packed tile. A warp takes whole rows of the tile, which lie beside each other there.
struct CopyBandCodes {
  static constexpr int kRowRuns = kBlockK / kCodeRun, kTileRuns = kBlockRows * kRowRuns;

  PackedSource weight;
  int first_row, rows;  // The first row begins a packed tile.
  uint8_t* result;      // [rows, k], where k is a multiple of kCodeRun
  float* one;           // is set to 1, because torch's FP8 product must be given scales

  HUMMING_HOST_DEVICE int64_t count() const {
    return int64_t{ceil_div(rows, kBlockRows)} * weight.shape.k_blocks * kTileRuns;
  }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    if (item == 0) *one = 1;
    const uint32_t tile = item / kTileRuns, k_blocks = weight.shape.k_blocks, place = item % kTileRuns;
    const int run = place % kRowRuns, pair = place / kRowRuns % 8, odd = place / 64 % 2, mma_tile = place / 128;
    const int row = tile / k_blocks * kBlockRows + mma_tile * kMmaRows + 2 * pair + odd;
    const int column = tile % k_blocks * kBlockK + run * kCodeRun;
    if (row >= rows || column >= weight.shape.k) return;
    const int word = code_word_index(true, 8, mma_tile, 4 * pair, 2 * run + odd);
    const auto codes = Run<uint32_t, kCodeRun / 4>::load(weight.packed(first_row + row, column) + word);
    codes.store(result + int64_t{row} * weight.shape.k + column);
  }
};

// Turns the fp32 sums of some tokens with one band into outputs, as the kernels' epilogue does.
// Item: a run of one token's rows.
struct FinishBand {
  GemmProblem problem;  // whose x is the one that was staged
  PackedSource weight;
  int first_token, tokens;
  int first_row, rows;  // whole runs
  const float* sums;    // [tokens, rows]

  HUMMING_HOST_DEVICE int64_t count() const { return int64_t{tokens} * rows / kBandRun; }

  HUMMING_HOST_DEVICE void operator()(int64_t item) const {
    const int runs = rows / kBandRun, row = first_row + item % runs * kBandRun, left = weight.shape.n - row;
    const int64_t token = first_token + item / runs;
    if (left <= 0) return;
    const InputFormat& input = weight.format.input;
    const InputScales& scales = problem.x.scales;
    const float scale = input.is_rounded() && !input.group_size() ? scales.data[token * scales.row_stride] : 1;

    float values[kBandRun];
    HUMMING_UNROLL_ON_GPU
    for (int first = 0; first < kBandRun; first += 4) {
      const auto run = Run<float, 4>::load(sums + item * kBandRun + first);
      const Run<float, 4> factors = band_factors(weight, row + first);
      HUMMING_UNROLL_ON_GPU
      for (int i = 0; i < 4; ++i) values[first + i] = run.at[i] * scale * factors.at[i];
    }
    if (problem.bias) add(values, static_cast<const uint16_t*>(problem.bias) + row, left);
    if (problem.residual) add(values, problem.residual + token * problem.residual_stride + row, left);

    uint16_t* y = static_cast<uint16_t*>(problem.y) + token * problem.y_stride;
    if (problem.activation.is_gated()) {
      float gates[] = {values[0], values[2], values[4], values[6]};
      activate(problem.activation, gates, {values[1], values[3], values[5], values[7]});
      return store(gates, y + row / 2, left / 2);
    }
    if (!problem.activation.is_identity()) activate(problem.activation, values, {1, 1, 1, 1, 1, 1, 1, 1});
    store(values, y + row, left);
  }

 private:
  // Only the first `left` places exist, here and below.
  HUMMING_HOST_DEVICE void add(float (&values)[kBandRun], const uint16_t* from, int left) const {
    Run<uint16_t, kBandRun> run;
    if (left >= kBandRun && run.is_aligned(from)) {
      run = run.load(from);
    } else {
      HUMMING_UNROLL_ON_GPU
      for (int i = 0; i < kBandRun; ++i) run.at[i] = i < left ? from[i] : 0;
    }
    HUMMING_UNROLL_ON_GPU
    for (int i = 0; i < kBandRun; ++i) values[i] += widen_half(weight.format.dtype, run.at[i]);
  }

  template <int kCount>
  HUMMING_HOST_DEVICE void store(const float (&values)[kCount], uint16_t* to, int left) const {
    const auto run = encode_run(weight.format.dtype, values);
    if (left >= kCount && run.is_aligned(to)) return run.store(to);
    HUMMING_UNROLL_ON_GPU
    for (int i = 0; i < kCount; ++i) {
      if (i < left) to[i] = run.at[i / 2] >> i % 2 * 16;
    }
  }
};

// A job that is its own only pass.
template <class Job, class ForEach>
  requires requires(const Job& job) { job.count(); }
void run_passes(const Job& job, ForEach for_each) {
  for_each(job.count(), job);
}

}  // namespace humming
