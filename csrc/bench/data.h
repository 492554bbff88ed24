// Random operands, distributed like real ones: a GPU's clock follows its power draw, and so the bits that it moves.
#pragma once

#include <vector>

#include "quant/packing.h"

namespace humming::bench {

using Bytes = std::vector<char>;

constexpr double kWeightDeviation = 0.02;

// The standard tensors of a normally distributed weight, in one block.
struct RandomWeight {
  RandomWeight(const Format& format, int n, int k, int seed);

  // Repacks a copy of `tensors` into `packed_bytes` of memory.
  Repack repack(char* from, char* to) const;

  Format format;
  PackedShape shape;
  Bytes tensors;  // | codes | scales | zero points | second scales |
  size_t scales_at, zeros_at, seconds_at;
  size_t tile_bytes, packed_bytes;  // | packed tiles | tables |
};

// [tokens, k] of the standard normal distribution.
std::vector<uint16_t> random_activations(FloatType dtype, int tokens, int k);

// [tokens, top_k] each: different experts, all equally likely, and the softmax of normal logits.
struct RandomRouting {
  RandomRouting(int tokens, int experts, int top_k, int seed);

  std::vector<int32_t> ids;
  std::vector<float> weights;
};

}  // namespace humming::bench
