// The number types of weights, activations and tensor-core operands.
#pragma once

#include <cstdint>

namespace humming {

enum class FloatType : uint8_t { kFloat16, kBfloat16, kFloat32, kE4m3, kE8m0 };

// The type in which activations are multiplied. kHalf is the format's own 16-bit type.
enum class InputType : uint8_t { kHalf, kInt8, kE4m3, kE5m2, kNvfp4, kMxfp4 };

struct InputTypeProperties {
  const char* name;
  int bits;
  bool is_fp8;
};

constexpr InputTypeProperties kInputTypes[] = {{"", 16, false},         {"int8", 8, false},  {"float8e4m3", 8, true},
                                               {"float8e5m2", 8, true}, {"NVFP4", 4, false}, {"MXFP4", 4, false}};

// What an MMA multiplies, as weights by activations. The first two values equal those of FloatType.
// The accumulator is int32 for integers, and fp32 otherwise. The last three are block-scaled.
enum class Operands : uint8_t {
  kFloat16,
  kBfloat16,
  kInt8,
  kE4m3,
  kE4m3ByE5m2,
  kE5m2ByE4m3,
  kE5m2,
  kUint8ByInt8,
  kMxfp8,
  kMxfp4,
  kNvfp4
};

// Every MMA takes an A fragment of 16 rows by this many bytes of K from each warp.
constexpr int kFragmentBytes = 32;

// Activations lie in shared memory in rows of this length, under the 128-byte swizzle.
constexpr int kSwizzleBytes = 128;

}  // namespace humming
