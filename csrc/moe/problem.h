// The two calls of a mixture of experts, as every back end receives them.
//
// A *route* is one of a token's choices: route token * top_k + slot. Routing data lives on the device and cannot be
// checked by the host, so back ends skip whatever in it is out of range.
#pragma once

#include "quant/input.h"
#include "quant/marlin.h"

namespace humming {

constexpr int kMaxExperts = 4096;

// Packed weights of one format and shape, one after another.
struct ExpertWeights {
  PackedWeight first;
  int count;
  int64_t table_words;  // from an expert's tables, and its column order, to the next one's
  const void* bias;     // [count, n], contiguous, or null

  PackedWeight operator[](int64_t expert) const {
    if (first.format.is_marlin()) return marlin_expert(first, expert);
    const int64_t tiles = expert * first.shape.row_blocks() * first.shape.k_blocks;
    return {first.format, first.shape, first.tiles + tiles * (tile_layout(first.format).bytes() / 4),
            first.tables + expert * table_words, first.order ? first.order + expert * table_words : nullptr};
  }
};

// A contiguous vector of int32 or int64.
struct Integers {
  const void* data;
  bool wide;
};

enum class ExpertForm : uint8_t {
  kIndexed,     // route i reads row i / top_k and writes row i
  kContiguous,  // expert e has rows layout[e] to layout[e + 1] - 1
  kMasked,      // expert e has layout[e] rows, from row e * (rows / experts) on
};

// One product for engines that route by themselves. Rows of y that no expert has are left as they are.
struct ExpertGemmProblem {
  ExpertWeights weights;
  int rows;  // of x, at least 1; rows * top_k is at most kMaxTokens
  Inputs x;
  void* y;  // [rows * top_k, n], with adjacent columns
  int64_t y_stride;
  const float* route_weights;  // [rows * top_k], or null: each multiplies a row of y, after the bias
  int expected_routes;         // how many are likely to be in use. It affects only the speed.

  ExpertForm form;
  int top_k;        // 1 unless indexed
  Integers layout;  // of the grouped forms. Offsets are clamped to the rows and counts to an expert's share.

  // Of the indexed form. Block j is block_size entries of sorted_routes, for expert block_experts[j].
  const int32_t *sorted_routes, *block_experts;
  const int32_t* used_length;  // [1]: the entries in use
  int sorted_length, blocks, block_size;
};

// y[token] = the sum over its slots, in order, of topk_weights * (w2 f(w13 x + bias13) + bias2), plus its residual.
// The activation's result and each term of the sum are rounded to the 16-bit type.
struct FusedMoeProblem {
  ExpertWeights w13, w2;  // a gated w13 has gate and up rows in turn
  Activation activation;  // kNone or kInterleaved
  int tokens, top_k;      // at least 1; their product is at most kMaxTokens
  Inputs x;               // It may have a norm.
  Inputs hidden;          // only its static scale and zero point, for w2

  const float* topk_weights;  // [tokens * top_k]
  bool weight_on_input;       // they multiply x instead of the result
  Integers topk_ids;          // [tokens * top_k]
  const int32_t* expert_map;  // [global_experts], from an id to the local expert, or null
  int global_experts;

  const uint16_t* residual;  // [tokens, w2's n] with adjacent columns, or null. It may be y itself.
  int64_t residual_stride;

  void* y;  // [tokens, w2's n], with adjacent columns
  int64_t y_stride;
};

}  // namespace humming
