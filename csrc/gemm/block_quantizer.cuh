// For a few tokens, a launch costs more than each block quantizing its share of the activations by itself.
#pragma once

#include "common/wgmma.cuh"
#include "gemm/instances.h"
#include "gemm/params.h"
#include "quant/piece.cuh"

namespace humming {

template <int kTokens>
class BlockQuantizer {
 public:
  // Called by a whole warp, before the block's first barrier.
  static HUMMING_DEVICE void init() {
    if (ptx::lane_index() < kTokens) ptx::store_shared(largest_at(ptx::lane_index()), 0u);
  }

  static HUMMING_DEVICE float token_scale(const GemmParams& p, int token) {
    return dynamic_scale(p.input, shared_word(largest_at(token)));
  }

  // Called by all teams. It fills the rings of activations and of their scales, which hold all these steps.
  static HUMMING_DEVICE void run(const GemmParams& p, int first_step, int end_step) {
    const int threads = 128 * p.row_groups * p.k_groups;
    ptx::wait_for_previous_kernel();
    if (p.input.scale == InputScale::kToken) {
      for (int token = 0; token < p.m; ++token) measure(p, token, threads);
      ptx::sync_threads<kBarrier>(threads);
    }
    const int pieces = (end_step - first_step) * kStepPieces;
    for (int token = 0; token < p.m; ++token) {
      for (int piece = threadIdx.x; piece < round_up(pieces, 32); piece += threads) {
        quantize(p, token, first_step, piece, piece < pieces);
      }
    }
    ptx::publish_to_async();
    ptx::sync_threads<kBarrier>(threads);
  }

 private:
  static constexpr int kBarrier = 1, kStepPieces = kStepK / kPieceValues;

  static HUMMING_DEVICE uint32_t largest_at(int token) { return ptx::shared_base() + kLargestAt + 4 * token; }

  static HUMMING_DEVICE uint4 load_piece(const GemmParams& p, int token, int piece) {
    return 16 * piece < p.x_bytes ? reinterpret_cast<const uint4*>(p.x + int64_t{token} * p.x_stride)[piece] : uint4{};
  }

  static HUMMING_DEVICE void measure(const GemmParams& p, int token, int threads) {
    constexpr int kTogether = 8;
    uint32_t largest = 0;
    for (int first = threadIdx.x; 16 * first < p.x_bytes; first += kTogether * threads) {
      uint4 pieces[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) pieces[i] = load_piece(p, token, first + i * threads);
      largest = max(largest, largest_bits(p.codec.dtype, pieces));
    }
    largest = largest_among(largest, 32);
    if (ptx::lane_index() == 0) ptx::raise_shared(largest_at(token), largest);
  }

  static HUMMING_DEVICE void quantize(const GemmParams& p, int token, int first_step, int piece, bool inside) {
    float values[kPieceValues];
    widen_piece(p.codec.dtype, load_piece(p, token, first_step * kStepPieces + piece), values);
    float scale;
    if (p.x_groups) {
      const int lanes = p.input.group_size() / kPieceValues, group = piece * p.x_groups / kStepPieces;
      scale = dynamic_scale(p.input, largest_among(largest_bits(values), lanes));
      const uint32_t to = ptx::shared_base() + p.scale_ring.data_at + (group * kTokens + token) * sizeof(float);
      if (inside && (piece & (lanes - 1)) == 0) ptx::store_shared(to, __float_as_uint(scale));
    } else {
      scale = p.input.scale == InputScale::kToken ? token_scale(p, token) : *p.x_scales.data;
    }
    uint32_t words[2];
    round_values(p.input.type, values, scale, 0, words);
    const int line = piece / kStepPieces * p.box_tokens + token;
    const uint32_t to = ptx::shared_base() + kDataAt + line * kLineBytes + (piece % kStepPieces * 8 ^ line % 8 * 16);
    if (inside) ptx::store_shared(to, words[0]), ptx::store_shared(to + 4, words[1]);
  }
};

}  // namespace humming
