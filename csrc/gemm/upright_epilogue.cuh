// From an upright team's sums to the output. Results come in *quads*, four adjacent outputs of a token in each lane:
// lane 4g + t has rows 4t to 4t + 3 of a tile of 16, and quads are numbered [part][row tile][token g or g + 8].
#pragma once

#include "gemm/upright_team.cuh"

namespace humming {

template <class Kernel>
class UprightWriter {
  using Team = UprightTeam<Kernel>;
  static constexpr int kParts = Team::kParts, kGroups = Team::kGroups, kRowTiles = kGroups * kBlockRows / kTileRows;

 public:
  static constexpr int kQuads = kParts * kRowTiles * 2;

  // Begins the loads of all scales, of which each lane takes a few. It comes before the main loop.
  template <class Tiles>
  HUMMING_DEVICE UprightWriter(const GemmParams& p, const Tiles& tiles, int warp)
      : p_(p),
        first_row_(tiles.first_block() * kBlockRows),
        first_token_(tiles.first_token() + Team::first_token(warp)),
        tokens_(tiles.tokens() - Team::first_token(warp)),
        staging_(ptx::shared_base() + p.staging_at + warp * kParts * kPartBytes) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int row = first_row_ + group * kBlockRows + 2 * ptx::lane_index();
      factors_[group] = __ldcg(reinterpret_cast<const float2*>(p.tables + min(row, p.row_blocks * kBlockRows - 2)));
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const bool wanted = p.bias && row + odd < p.n && (p.split == 1 || blockIdx.y == 0);
        biases_[group][odd] = wanted ? __ldcg(p.bias + row + odd) : 0;
      }
    }
    const int token = min(first_token_ + ptx::lane_index() / 16 * 64 + ptx::lane_index() % 16, p.m - 1);
    if (!p.x_groups) token_scale_ = __ldcg(p.x_scales.data + token * p.x_scales.row_stride);
  }

  // Applies them, and the bias.
  HUMMING_DEVICE void convert(const float (&totals)[kParts][Team::kSums], float (&quads)[4 * kQuads]) const {
    float tokens[kParts][2];
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i)
      tokens[i / 2][i % 2] = __shfl_sync(~0u, token_scale_, 8 * i + ptx::lane_index() / 4);
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if (tile == kRowTiles / 2) __syncwarp();  // or the compiler shuffles so far ahead that it runs out of registers
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int group = tile / 4, odd = row % 2, holder = tile % 4 * 8 + ptx::lane_index() % 4 * 2 + row / 2;
        const float factor = __shfl_sync(~0u, odd ? factors_[group].y : factors_[group].x, holder);
        const float bias = __shfl_sync(~0u, widen(p_.codec.dtype, biases_[group][odd]), holder);
#pragma unroll
        for (int i = 0; i < 2 * kParts; ++i) {
          const int part = i / 2, later = i % 2;
          const float sum = totals[part][8 * tile + 4 * odd + 2 * later + row / 2] * tokens[part][later];
          quads[4 * ((part * kRowTiles + tile) * 2 + later) + row] = fmaf(sum, factor, bias);
        }
      }
    }
  }

  // Hands the quads to the copy engine, so that they leave while the next tile is multiplied.
  HUMMING_DEVICE void send(const float (&quads)[4 * kQuads], const CUtensorMap& y_map) const {
    const int g = ptx::lane_index() / 4, t = ptx::lane_index() % 4;
    wait_until_sent();
    with_index<2>(int(p_.codec.dtype), [&](auto type) {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const int tile = quad / 2, line = tile / 4 * 16 + quad % 2 * 8 + g;
        const uint32_t to = staging_ + line * kLineBytes + (tile % 4 * 32 + 8 * t ^ 16 * g);
        ptx::store_shared(to, round_quad(FloatType(type.value), quads + 4 * quad));
      }
    });
    ptx::publish_to_async();
    __syncwarp();
    if (ptx::lane_index() > 0) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (64 * part < tokens_)
        ptx::store_box(&y_map, first_token_ + 64 * part, first_row_ / kBlockRows, staging_ + part * kPartBytes);
    }
    ptx::commit_stores();
  }

  static HUMMING_DEVICE void wait_until_sent() { ptx::wait_until_stores_have_read(), __syncwarp(); }

  // Stores at most `count` consecutive quads, from the `first` on. This is the way for sums that were exchanged, and
  // for outputs that the copy engine cannot write.
  template <int kSums>
  HUMMING_DEVICE void store(const float (&values)[kSums], int first = 0, int count = kSums / 4) const {
    const auto for_each_quad = [&](auto store) {
#pragma unroll
      for (int i = 0; i < kSums / 4; ++i) {
        const uint32_t quad = first + i;
        const int row = first_row_ + quad / 2 % kRowTiles * kTileRows + ptx::lane_index() % 4 * 4;
        const int token = quad / 2 / kRowTiles * 64 + quad % 2 * 8 + ptx::lane_index() / 4;
        store(i < count && token < tokens_ ? p_.n - row : 0, p_.y + (first_token_ + token) * p_.y_stride + row,
              round_quad(p_.codec.dtype, values + 4 * i));
      }
    };
    if (p_.boxed_stores) {
      for_each_quad([](int rows, uint16_t* to, uint2 words) { ptx::store_global_if(rows > 0, to, words); });
    } else {
      for_each_quad([](int rows, uint16_t* to, uint2 words) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          ptx::store_global_if(i < rows, to + i, uint16_t((i < 2 ? words.x : words.y) >> i % 2 * 16));
      });
    }
  }

 private:
  static constexpr int kPartBytes = kGroups * 16 * kLineBytes;  // of a warp, as [row group][token] lines

  static HUMMING_DEVICE uint2 round_quad(FloatType dtype, const float* values) {
    return {round_pair(dtype, values[0], values[1]), round_pair(dtype, values[2], values[3])};
  }

  const GemmParams& p_;
  const int first_row_, first_token_, tokens_;  // of the warp, and from there to the tile's end
  const uint32_t staging_;
  float2 factors_[kGroups];
  uint16_t biases_[kGroups][2];
  float token_scale_ = 1;
};

}  // namespace humming
