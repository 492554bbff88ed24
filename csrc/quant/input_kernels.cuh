// The kernels that prepare activations for a product. All let their successor move in at once: a GEMM then fetches its
// weights while they wait and work.
#pragma once

#include "quant/fp4.h"
#include "quant/vector.cuh"

namespace humming {

constexpr int kThreadValues = 2 * kVectorValues, kMostInputThreads = 512;
constexpr int kMostPlainThreads = 1024;
static_assert(kPlainValues == 2 * kThreadValues && kFp4RunValues == kThreadValues);
constexpr int kStagingThreads = 256;

struct InputParams : InputPass {
  RowUse use;
  bool aligned_source, aligned_result;  // their rows begin at multiples of 16 bytes
  // A scale for the whole tensor takes two launches. The first only measures, and leaves a magnitude for each CTA.
  bool measures;
  uint32_t* magnitudes;
  int magnitude_count;
  int chunks;  // of a row
};

// Zeros stand in for whatever lies past the `count` values that remain.
HUMMING_DEVICE void load_values(const InputParams& p, const uint16_t* from, int count, bool aligned,
                                float (&values)[kThreadValues]) {
  if (aligned && count >= kThreadValues) {
    const uint4 first = *reinterpret_cast<const uint4*>(from), second = reinterpret_cast<const uint4*>(from)[1];
    widen_vector(p.dtype, first, values);
    widen_vector(p.dtype, second, values + kVectorValues);
  } else {
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) values[i] = i < count ? widen(p.dtype, from[i]) : 0;
  }
}

HUMMING_DEVICE void load_activated(const InputParams& p, const uint16_t* row, int column, float (&a)[kThreadValues]) {
  const int count = p.columns - column;
  float b[kThreadValues];
  if (p.activation.gating == Gating::kInterleaved) {
    float halves[2][kThreadValues];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      load_values(p, row + 2 * column + i * kThreadValues, 2 * count - i * kThreadValues, p.aligned_source, halves[i]);
    }
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) {
      a[i] = halves[i / 8][i % 8 * 2];
      b[i] = halves[i / 8][i % 8 * 2 + 1];
    }
  } else {
    load_values(p, row + column, count, p.aligned_source, a);
    if (p.activation.gating == Gating::kSplit) {
      load_values(p, row + p.columns + column, count, p.aligned_source && p.columns % kVectorValues == 0, b);
    } else {
#pragma unroll
      for (float& value : b) value = 1;
    }
  }
  activate(p.activation, a, b);
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) a[i] = i < count ? a[i] : 0;
}

HUMMING_DEVICE void rotate(int log2_size, float (&values)[kThreadValues]) {
#pragma unroll
  for (int stage = 0; stage < 4; ++stage) {
    if (stage >= log2_size) break;
#pragma unroll
    for (int low = 0; low < kThreadValues; ++low) {
      if (low >> stage & 1) continue;
      const float first = values[low], second = values[low + (1 << stage)];
      values[low] = first + second;
      values[low + (1 << stage)] = first - second;
    }
  }
  for (int distance = 1; kThreadValues * distance < 1 << log2_size; distance *= 2) {
    const float sign = ptx::lane_index() & distance ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(sign, value, __shfl_xor_sync(~0u, value, distance));
  }
#pragma unroll
  for (float& value : values) value *= hadamard_factor(log2_size);
}

// Stores those of a thread's elements that lie before `count`.
template <class Element, int kWords>
HUMMING_DEVICE void store_elements(Element* to, int count, bool aligned, const uint32_t (&words)[kWords]) {
  if (aligned && count >= kThreadValues) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
  } else {
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) {
      if (i < count) to[i] = words[i * sizeof(Element) / 4] >> i * sizeof(Element) % 4 * 8;
    }
  }
}

HUMMING_DEVICE uint32_t largest_in_cta(uint32_t value) {
  value = largest_among(value, 32);
  if (ptx::lane_index() == 0) ptx::store_shared(ptx::shared_base() + threadIdx.x / 32 * 4, value);
  __syncthreads();
  const bool has_warp = 32u * ptx::lane_index() < blockDim.x;
  value = largest_among(has_warp ? shared_word(ptx::shared_base() + 4 * ptx::lane_index()) : 0, 32);
  __syncthreads();
  return value;
}

// Gives every thread the factor of a row's norm, from each thread's sum of squares. It also reduces `largest`.
HUMMING_DEVICE float norm_factor_in_cta(const InputParams& p, float squares, uint32_t& largest) {
  uint32_t words[2] = {__float_as_uint(sum_in_warp(squares)), largest_among(largest, 32)};
  if (ptx::lane_index() == 0) ptx::store_shared(ptx::shared_base() + threadIdx.x / 32 * 8, uint2{words[0], words[1]});
  __syncthreads();
  words[0] = words[1] = 0;
  if (32u * ptx::lane_index() < blockDim.x) ptx::load_shared<2>(words, ptx::shared_base() + 8 * ptx::lane_index());
  __syncthreads();
  largest = largest_among(words[1], 32);
  return norm_factor(p.x.norm, sum_in_warp(__uint_as_float(words[0])), p.columns);
}

HUMMING_DEVICE bool is_in_use(const InputParams& p, int64_t row) {
  if (p.used_rows && row >= *p.used_rows) return false;
  bool used = !p.use.experts;
  for (int slot = 0; slot < p.use.top_k && !used; ++slot) used = p.use.experts[row * p.use.top_k + slot] >= 0;
  return used;
}

HUMMING_DEVICE int group_of(const InputFormat& format, int column) {
  return column >> 5 >> (int(format.scale) - int(InputScale::kGroup32));
}

// Rounds and stores a thread's values. `scale` is the row's, unless groups have their own.
HUMMING_DEVICE void store_quantized(const InputParams& p, int64_t row, int column, float scale,
                                    const float (&values)[kThreadValues]) {
  float* scales = const_cast<float*>(p.scales.data) + row * p.scales.row_stride;
  if (const int size = p.format.group_size()) {
    scale = dynamic_scale(p.format, largest_among(largest_bits(values), size / kThreadValues));
    const int group = group_of(p.format, column);
    if ((column & (size - 1)) == 0 && column < p.padded_columns) scales[group * p.scales.group_stride] = scale;
  } else if (p.format.scale == InputScale::kToken && column == 0) {
    *scales = scale;
  }
  uint32_t words[kThreadValues / 4];
  round_values(p.format.type, values, scale, p.format.zero_point ? *p.x.zero_point : 0, words);
  if (p.format.zero_point) {
#pragma unroll
    for (int i = 0; i < kThreadValues; ++i) words[i / 4] &= column + i < p.columns ? ~0u : ~(0xffu << i % 4 * 8);
  }
  uint8_t* to = static_cast<uint8_t*>(p.result) + row * p.result_stride + column;
  store_elements(to, p.padded_columns - column, p.aligned_result, words);
}

HUMMING_DEVICE void store_halves(const InputParams& p, int64_t row, int column, const float (&values)[kThreadValues]) {
  uint32_t words[kThreadValues / 2];
#pragma unroll
  for (int i = 0; i < kThreadValues; i += 2) words[i / 2] = round_pair(p.dtype, values[i], values[i + 1]);
  uint16_t* to = static_cast<uint16_t*>(p.result) + row * p.result_stride + column;
  store_elements(to, p.padded_columns - column, p.aligned_result, words);
}

// Stores a thread's values in the format's type, of 8 or 16 bits.
HUMMING_DEVICE void store_values(const InputParams& p, int64_t row, int column, float scale,
                                 const float (&values)[kThreadValues]) {
  p.format.is_rounded() ? store_quantized(p, row, column, scale, values) : store_halves(p, row, column, values);
}

HUMMING_DEVICE void store_token_scale(const InputParams& p, int64_t row, int column, float scale) {
  if (column == 0 && p.scales_fp4_tokens()) const_cast<float*>(p.scales.data)[row * p.scales.row_stride] = scale;
}

HUMMING_DEVICE void store_codes(const InputParams& p, int64_t row, int column, const Fp4Run& run) {
  if (column >= p.padded_columns) return;
  uint8_t* bytes = static_cast<uint8_t*>(p.result) + row * p.result_stride;
  if (p.aligned_result) {
    *reinterpret_cast<uint2*>(bytes + column / 2) = {run.codes[0], run.codes[1]};
  } else {
#pragma unroll
    for (int i = 0; i < kThreadValues / 2; ++i) bytes[column / 2 + i] = run.codes[i / 4] >> i % 4 * 8;
  }
  const Fp4Row layout(p.format, p.columns);
  const int size = p.format.fp4_group_size();
  if (column % size == 0) bytes[layout.scales_at + column / size] = run.scale_byte;
  if (column > 0) return;
  for (int at = layout.scales_at + layout.groups; at < layout.bytes; ++at) bytes[at] = 0;
}

// Rounds a thread's values to 4 bits, and stores them in the form that the pass asks for.
HUMMING_DEVICE void store_fp4(const InputParams& p, int64_t row, int column, float token_scale,
                              float (&values)[kThreadValues]) {
#pragma unroll
  for (int i = 0; i < kThreadValues; ++i) values[i] = column + i < p.columns ? values[i] : 0;  // A norm may be NaN.
  const uint32_t largest = largest_among(largest_bits(values), p.format.fp4_group_size() / kThreadValues);
  const Fp4Run run = round_to_fp4(p.format.type, values, largest, token_scale);
  store_token_scale(p, row, column, token_scale);
  if (p.writes_codes) return store_codes(p, row, column, run);
  widen_fp4(p.format.type, run, token_scale, values);
  store_halves(p, row, column, values);
}

HUMMING_DEVICE float row_norm_factor(const InputParams& p, const uint16_t* row) {
  float squares = 0;
  for (int column = threadIdx.x * kThreadValues; column < p.columns; column += blockDim.x * kThreadValues) {
    float values[kThreadValues];
    load_values(p, row + column, p.columns - column, p.aligned_source, values);
    squares = add_squares(values, squares);
  }
  uint32_t unused = 0;
  return norm_factor_in_cta(p, squares, unused);
}

// A CTA takes a row at a time, in chunks of kThreadValues a thread. 4-bit activations have a kernel to themselves.
template <bool kFp4>
__global__ void __launch_bounds__(kMostInputThreads) process_inputs(const __grid_constant__ InputParams p) {
  ptx::pdl_trigger();
  const int chunk_values = blockDim.x * kThreadValues, chunks = p.chunks;
  const bool quantizes = p.format.is_rounded();
  const bool per_token = kFp4 ? p.scales_fp4_tokens() : quantizes && p.format.scale == InputScale::kToken;
  ptx::pdl_wait();

  float scale = quantizes && p.format.scale == InputScale::kStatic ? *p.x.scales.data : 0;
  uint32_t largest = 0;
  if (p.magnitudes && !p.measures) {
    for (int i = threadIdx.x; i < p.magnitude_count; i += blockDim.x) largest = max(largest, p.magnitudes[i]);
    scale = dynamic_scale(p.format, largest_in_cta(largest));
    if (blockIdx.x + threadIdx.x == 0) *const_cast<float*>(p.scales.data) = scale;
  }

  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    if (!is_in_use(p, row)) continue;
    if (per_token) largest = 0;
    const uint16_t* source = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride;
    const float factor = p.x.norm.weight ? row_norm_factor(p, source) : 1;
    // A row that needs its largest value first is read backwards to find it, then forwards. Chunk 0 serves both ways.
    for (int turn = per_token || p.measures ? 1 - chunks : 0; turn < (p.measures ? 1 : chunks); ++turn) {
      const int column = abs(turn) * chunk_values + threadIdx.x * kThreadValues;
      float values[kThreadValues];
      load_activated(p, source, column, values);
      if (p.x.norm.weight) {
        float weights[kThreadValues];
        load_values(p, p.x.norm.weight + column, p.columns - column, true, weights);
#pragma unroll
        for (int i = 0; i < kThreadValues; ++i) values[i] = values[i] * weights[i] * factor;
      }
      if (p.format.log2_hadamard) rotate(p.format.log2_hadamard, values);
      if ((per_token || p.measures) && turn <= 0) {
        largest = max(largest, largest_bits(values));
        if (turn < 0 || p.measures) continue;
        const uint32_t of_row = largest_in_cta(largest);
        scale = kFp4 ? fp4_token_scale(p.format.type, p.dtype, of_row) : dynamic_scale(p.format, of_row);
      }
      kFp4 ? store_fp4(p, row, column, scale, values) : store_values(p, row, column, scale, values);
    }
  }

  if (p.measures) {
    largest = largest_in_cta(largest);
    if (threadIdx.x == 0) p.magnitudes[blockIdx.x] = largest;
  }
}

// The usual case of that, in a third of the instructions: aligned rows that a CTA holds at once, and nothing to do
// but round them, by scales that no other row affects. With so few registers it fits beside two CTAs of a GEMM.
// A thread takes kThreadValues from each chunk of the row, so that a warp's stores fill whole sectors.
template <int kChunks>
__global__ void __maxnreg__(ptx::kArch < 90 ? 64
                            : kChunks == 1  ? 32
                                            : kPlainRegisters) quantize_rows(const __grid_constant__ InputParams p) {
  ptx::pdl_trigger();
  const int first = threadIdx.x * kThreadValues, chunk_values = blockDim.x * kThreadValues;
  const int group_lanes = p.format.group_size() / kThreadValues;
  const bool writes_scale = group_lanes ? (threadIdx.x & (group_lanes - 1)) == 0 : first == 0;
  for (uint32_t row = blockIdx.x; row < uint32_t(p.rows); row += gridDim.x) {
    const uint16_t* from = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride + first;
    ptx::forget_origin(from);  // The address is then ready before the PDL wait, after which all work delays the GEMM.
    ptx::pdl_wait();
    if (!is_in_use(p, row)) continue;

    uint4 vectors[kChunks][2] = {};

#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (first + chunk * chunk_values >= p.columns) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i) vectors[chunk][i] = reinterpret_cast<const uint4*>(from + chunk * chunk_values)[i];
    }
    const auto largest = [&](int chunk) { return largest_bits(p.dtype, vectors[chunk]); };
    const auto store_scale = [&](int group, float scale) {
      const_cast<float*>(p.scales.data)[row * p.scales.row_stride + group * p.scales.group_stride] = scale;
    };
    float scale = 0;
    if (p.format.scale == InputScale::kStatic) {
      scale = *p.x.scales.data;
    } else if (!group_lanes) {
      scale = dynamic_scale(p.format, largest_in_cta(max(largest(0), largest(kChunks - 1))));
      if (writes_scale) store_scale(0, scale);
    }

#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = first + chunk * chunk_values;
      if (group_lanes) scale = dynamic_scale(p.format, largest_among(largest(chunk), group_lanes));
      if (column >= p.padded_columns) continue;
      if (group_lanes && writes_scale) store_scale(group_of(p.format, column), scale);
      uint32_t words[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float values[kVectorValues];
        with_index<2>(int(p.dtype), [&](auto type) { widen_vector(FloatType(type.value), vectors[chunk][i], values); });
        round_values(p.format.type, values, scale, 0, words[i]);
      }
      uint8_t* to = static_cast<uint8_t*>(p.result) + row * p.result_stride + column;
      *reinterpret_cast<uint4*>(to) = {words[0][0], words[0][1], words[1][0], words[1][1]};
    }
  }
}

// The usual case with a norm, to the same bits: aligned rows of one chunk, which are read once and reduced once.
__global__ void __maxnreg__(64) normalize_rows(const __grid_constant__ InputParams p) {
  ptx::pdl_trigger();
  const int column = threadIdx.x * kThreadValues;
  if (column < p.columns) ptx::prefetch(p.x.norm.weight + column);
  ptx::pdl_wait();
  for (uint32_t row = blockIdx.x; row < uint32_t(p.rows); row += gridDim.x) {
    uint4 vectors[2] = {}, weights[2] = {};
    if (column < p.columns) {
      const uint16_t* from = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride + column;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        vectors[i] = reinterpret_cast<const uint4*>(from)[i];
        weights[i] = reinterpret_cast<const uint4*>(p.x.norm.weight + column)[i];
      }
    }
    float values[kThreadValues], squares = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      squares = weigh_vector(p.dtype, vectors[i], weights[i], values + i * kVectorValues, squares);
    uint32_t largest = largest_bits(values);
    const float factor = norm_factor_in_cta(p, squares, largest);
#pragma unroll
    for (float& value : values) value *= factor;
    const bool is_static = p.format.scale == InputScale::kStatic;
    const float scale = is_static ? *p.x.scales.data : dynamic_scale(p.format, scaled_bits(largest, factor));
    store_values(p, row, column, scale, values);
  }
}

// Brings rows of 4-bit codes into the widened form. A CTA takes a row at a time.
__global__ void __launch_bounds__(kMostInputThreads) widen_codes(const __grid_constant__ InputParams p) {
  ptx::pdl_trigger();
  const int size = p.format.fp4_group_size();
  ptx::pdl_wait();
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    if (!is_in_use(p, row)) continue;
    const uint8_t* codes = static_cast<const uint8_t*>(p.x.data) + row * p.x.stride;
    const uint8_t* scale_bytes = codes + Fp4Row(p.format, p.columns).scales_at;
    float token_scale = 1;
    if (p.scales_fp4_tokens()) {
      uint32_t largest = 0;
      for (int group = threadIdx.x; group * size < p.columns; group += blockDim.x) {
        largest = max(largest, uint32_t{scale_bytes[group]});
      }
      token_scale = mxfp4_token_scale(p.dtype, largest_in_cta(largest));
    }
    for (int column = threadIdx.x * kThreadValues; column < p.padded_columns; column += blockDim.x * kThreadValues) {
      const uint2 words = *reinterpret_cast<const uint2*>(codes + column / 2);
      float values[kThreadValues];
      widen_fp4(p.format.type, {{words.x, words.y}, scale_bytes[column / size]}, token_scale, values);
#pragma unroll
      for (int i = 0; i < kThreadValues; ++i) values[i] = column + i < p.columns ? values[i] : 0;
      store_token_scale(p, row, column, token_scale);
      store_halves(p, row, column, values);
    }
  }
}

// The usual cases of experts, to the same bits: rows that are too short to fill a CTA, or a gate with its up row beside
// it. A thread makes one vector. Rows follow each other through the grid, unless each needs a CTA for its scale.
template <bool kGated>
__global__ void __maxnreg__(ptx::kArch < 90 ? 64 : kPlainRegisters)
    process_vectors(const __grid_constant__ InputParams p) {
  ptx::pdl_trigger();
  const bool per_token = p.format.is_quantized() && p.format.scale == InputScale::kToken;
  const uint32_t row_threads = per_token ? blockDim.x : p.padded_columns / kVectorValues;
  const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x, row = thread / row_threads;
  const int column = thread % row_threads * kVectorValues;
  const uint16_t* from = static_cast<const uint16_t*>(p.x.data) + row * p.x.stride;
  ptx::pdl_wait();
  const bool exists = row < uint32_t(p.rows) && column < p.padded_columns && is_in_use(p, row);

  const int end = exists ? p.columns : 0;
  const uint4 first = load_vector<true>(from, column, end);
  const uint4 second = kGated ? load_vector<true>(from + p.columns, column, end) : uint4{};
  float values[kVectorValues], up[kVectorValues];
  widen_vector(p.dtype, first, values);
  if constexpr (kGated) {
    widen_vector(p.dtype, second, up);
    activate(p.activation, values, up);
#pragma unroll
    for (float& value : values) value = column < end ? value : 0;
  }

  const int64_t at = row * p.result_stride + column;
  if (!p.format.is_quantized()) {
    const auto pair = [&](int i) { return round_pair(p.dtype, values[2 * i], values[2 * i + 1]); };
    if (exists) static_cast<uint4*>(p.result)[at / kVectorValues] = {pair(0), pair(1), pair(2), pair(3)};
    return;
  }
  const int size = p.format.group_size();
  const uint32_t largest = largest_bits(values);
  const float scale =
      p.format.scale == InputScale::kStatic
          ? *p.x.scales.data
          : dynamic_scale(p.format, size ? largest_among(largest, size / kVectorValues) : largest_in_cta(largest));
  if (!exists) return;
  if (size ? (column & (size - 1)) == 0 : per_token && column == 0) {
    const int group = size ? group_of(p.format, column) : 0;
    const_cast<float*>(p.scales.data)[row * p.scales.row_stride + group * p.scales.group_stride] = scale;
  }
  uint32_t words[2];
  round_values(p.format.type, values, scale, 0, words);
  static_cast<uint2*>(p.result)[at / kVectorValues] = {words[0], words[1]};
}

struct StagingParams {
  const void* x;
  int64_t x_stride;
  const int32_t* order;  // or null
  int64_t order_stride;  // between experts
  RowUse use;            // with experts, each route gets a row of its own
  uint32_t* staged;
  int rows, k, order_length, row_words;
};

// Copies activations that a GEMM cannot load as they are: unaligned, ragged, or wanted in another column order.
template <class Element>
__global__ void __launch_bounds__(kStagingThreads) stage_inputs(const StagingParams p) {
  constexpr int kPerWord = 4 / sizeof(Element);
  ptx::pdl_trigger();
  ptx::pdl_wait();
  const int word_index = blockIdx.x * kStagingThreads + threadIdx.x;
  if (word_index >= p.row_words) return;
#pragma unroll 4
  for (int row = blockIdx.y; row < p.rows; row += gridDim.y) {
    const int expert = p.use.experts ? p.use.experts[row] : 0;
    if (expert < 0) continue;
    const Element* source = static_cast<const Element*>(p.x) + (p.use.experts ? row / p.use.top_k : row) * p.x_stride;
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      const int at = kPerWord * word_index + i;
      const uint32_t column = p.order && at < p.order_length ? p.order[expert * p.order_stride + at] : at;
      if (column < uint32_t(p.k)) word |= uint32_t{source[column]} << 8 * sizeof(Element) * i;
    }
    p.staged[int64_t{row} * p.row_words + word_index] = word;
  }
}

}  // namespace humming
