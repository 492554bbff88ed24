// Brings activations into the form that the GEMM kernels load, with as few launches as it takes. Often that is none.
#pragma once

#include <optional>

#include "common/launch.cuh"
#include "launch/launch.h"

namespace humming {

constexpr int kEnoughCtas = 4096;             // for a kernel that loops over rows
constexpr int64_t kMaxRowBytes = UINT32_MAX;  // a stride that kernels take in 32 bits
constexpr int kVectorBytes = 16;              // what a thread copies at once

// Rotated, quantized and in the weight's column order. Rows begin at multiples of 16 bytes.
// In a row of 4-bit codes, `bytes` counts those codes, in whole k-blocks. The scale bytes follow them: see Fp4Row.
// MXFP4's codes come without `scales`.
struct PreparedInputs {
  const char* data;
  int64_t stride;  // in bytes
  int bytes;       // of a row. What follows counts as zeros.
  InputScales scales;
  const int32_t* zero_point;
  bool per_route;  // each route has a row of its own; scales still belong to the source's rows
};

struct Preparation {
  const PackedWeight& weight;
  int rows;
  const Inputs& x;
  int granule;           // the kernel takes rows of a multiple of this many bytes
  RowUse use;            // for a mixture; required if needs_row_use
  int64_t order_stride;  // between its experts
  bool takes_codes;      // the kernel multiplies 4-bit activations as codes, and not widened
};

constexpr bool needs_row_use(const Format& format, const Inputs& x) {
  return format.reordered || (format.input.is_quantized() && format.input.scale == InputScale::kTensor && !x.quantized);
}

// x as it is, if its rows are aligned and a whole number of granules long.
std::optional<PreparedInputs> inputs_in_place(const Preparation& job, int element_bytes);

PreparedInputs prepare_inputs(const Preparation& job, const Launcher& launcher, const AllocateScratch& allocate);

}  // namespace humming
