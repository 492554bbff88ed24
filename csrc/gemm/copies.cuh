// Threads copying a tile's activations into shared memory, from whichever rows its scheduler names.
#pragma once

#include "common/ptx.cuh"
#include "gemm/instances.h"
#include "gemm/params.h"

namespace humming {

struct Share {
  int thread, threads;  // a multiple of 64
};

// Copies kLines lines for each token, from byte `offset` of its row on. Piece i of a line lands at i ^ (token % 8), as
// wgmma and a conflict-free ldmatrix want it. Lines past the last token keep what they held: their sums are not stored.
template <int kLines, class Tiles>
HUMMING_DEVICE void copy_lines(const GemmParams& p, const Tiles& tiles, Share share, int offset, uint32_t to,
                               int token_pitch, int line_pitch) {
  const int piece = share.thread % 8, pass = share.threads / 8;
  int token = share.thread / 8;
  offset += 16 * piece;
  to += token * token_pitch + 16 * (piece ^ token % 8);
  const auto copy_token = [&](int row, uint32_t line) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const bool zeros = offset + i * kLineBytes >= p.x_bytes;
      ptx::copy_16_bytes(line + i * line_pitch, p.x + row * p.x_stride + (zeros ? 0 : offset + i * kLineBytes), zeros);
    }
  };
  // Rows may come from a table, so several are looked up at once.
  constexpr int kTogether = std::is_same_v<typename Tiles::Params, GemmParams> ? 1 : 4;
#pragma unroll 1
  for (; token < tiles.tokens(); token += kTogether * pass, to += kTogether * pass * token_pitch) {
    int rows[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      rows[i] = token + i * pass < tiles.tokens() ? tiles.input_row(token + i * pass) : -1;
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (i == 0 || rows[i] >= 0) copy_token(rows[i], to + i * pass * token_pitch);
    }
  }
}

// Copies the group scales of some k steps, as [step][group][kTokens] floats.
template <int kTokens, class Tiles>
HUMMING_DEVICE void copy_scales(const GemmParams& p, const Tiles& tiles, Share share, int step, int steps,
                                uint32_t to) {
#pragma unroll 1
  for (int group = 0; group < steps * p.x_groups; ++group, to += kTokens * sizeof(float)) {
    const float* from = p.x_scales.data + min(step * p.x_groups + group, p.x_last_group) * p.x_scales.group_stride;
#pragma unroll 2
    for (int token = share.thread; token < tiles.tokens(); token += share.threads) {
      ptx::copy_4_bytes(to + token * sizeof(float), from + tiles.scale_row(token) * p.x_scales.row_stride);
    }
  }
}

}  // namespace humming
