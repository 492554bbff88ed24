// Moves a weight between its standard tensors and the packed layout, on the CPU or on the current CUDA device.
#pragma once

#include "common/parallel.h"
#include "quant/layout.h"

#ifdef __CUDACC__
#define HUMMING_OUT_OF_LINE __host__ __device__ __noinline__
#else
#define HUMMING_OUT_OF_LINE __attribute__((noinline))
#endif

namespace humming {

struct StridedMatrix {
  void* data;
  int64_t row_stride, column_stride;  // in elements

  HUMMING_HOST_DEVICE int64_t index(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  template <class T>
  HUMMING_HOST_DEVICE T& at(int64_t row, int64_t column) const {
    return static_cast<T*>(data)[index(row, column)];
  }
};

// Vectors are matrices of one column. Tensors that the format lacks are never touched.
struct StandardWeight {
  StridedMatrix codes, scales, zeros, second_scales, order;
};

// Code `index` of a stream whose words are word_at(0), word_at(1), ...
template <class WordAt>
HUMMING_HOST_DEVICE uint32_t stream_code(int bits, int index, WordAt word_at) {
  const int word = index * bits / 32, shift = index * bits % 32;
  uint32_t code = word_at(word) >> shift;
  if (shift + bits > 32) code |= word_at(word + 1) << (32 - shift);
  return code & ((1u << bits) - 1);
}

// Word `word` of the stream of code_at(0), ..., code_at(count - 1).
template <class CodeAt>
HUMMING_HOST_DEVICE uint32_t stream_word(int bits, int word, int count, CodeAt code_at) {
  uint32_t value = 0;
  for (int at = word * 32 / bits; at * bits < word * 32 + 32 && at < count; ++at) {
    const int shift = at * bits - word * 32;
    const uint32_t code = code_at(at) & ((1u << bits) - 1);
    value |= shift < 0 ? code >> -shift : code << shift;
  }
  return value;
}

// The sizes of the standard tensors.
struct StandardShape {
  int columns;  // that the groups divide: k, or the length of the column order
  int code_words, scale_rows, groups, zero_rows, second_scales;
};

constexpr StandardShape standard_shape(const Format& format, const PackedShape& shape) {
  const int columns = format.reordered ? shape.padded_k() : shape.k;
  return {columns,
          ceil_div(shape.k * format.bits, 32),
          format.group_size_n ? ceil_div(shape.n, format.group_size_n) : 1,
          format.group_size ? ceil_div(columns, format.group_size) : 1,
          format.zero_point == ZeroPoint::kFloat ? shape.n : ceil_div(shape.n * format.bits, 32),
          format.second_scale == SecondScale::kChannel ? shape.n : 1};
}

struct Repack {
  StandardWeight source;
  PackedWeight result;  // written, in spite of its const pointers
};

struct Unpack {
  PackedWeight source;
  StandardWeight result;
  int32_t* positions;  // [k] of scratch, if reordered
};

struct Dequantize {
  PackedWeight source;
  void* result;  // [n, k], contiguous
  FloatType result_type;
};

constexpr const char* kRebuildHint =
    "Rebuild Humming in its source folder, with nvcc on PATH and this GPU visible or named in TORCH_CUDA_ARCH_LIST: "
    "pip install --force-reinstall --no-deps .";

// Job is Repack, Unpack, Dequantize, or one of band.h and gemm/bands.h.
template <class Job>
void run_on_cpu(const Job& job, ParallelFor parallel_for);

// A Repack has finished on return, unless the stream is capturing: GEMMs fetch weights before their PDL wait.
template <class Job>
void run_on_cuda(const Job& job, void* stream);

}  // namespace humming
