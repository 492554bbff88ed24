// The SS kernel's stages of the epilogue. Its accumulator has tokens along the MMA's M.
//
// From the scale stage on, a lane's values come in chunks of four adjacent outputs of a token. Lane 4g + t has rows 4t
// to 4t + 3 of every 16 rows. Chunks are numbered [M block][16 rows][token g or g + 8].
#pragma once

#include "gemm/epilogue/epilogue.cuh"
#include "gemm/tma_maps.h"

namespace humming {

// The kernel's two arguments, as the stages take them.
struct SsEpilogueParams {
  const GemmParams& gemm;
  const CUtensorMap& y_map;

  HUMMING_DEVICE operator const GemmParams&() const { return gemm; }
};

// A warp's first token in its tile. In this kernel, the consumers lie along M.
template <int kMBlocks>
HUMMING_DEVICE int ss_first_token(const WarpTile& warp) {
  return warp.row_block * kMBlocks * 64 + warp.mma_tile * 16;
}

// Applies the scales of tokens and rows, and the bias. Each lane loads a few of them before the main loop.
template <int kMBlocks, int kRowBlocks>
class SsScaleBias {
  static constexpr int kMmaTiles = kRowBlocks * kBlockRows / kMmaRows;

 public:
  static constexpr int kValues = kMBlocks * kMmaTiles * 8;

  template <class Tile>
  HUMMING_DEVICE SsScaleBias(const GemmParams& p, const Tile& tile, const WarpTile& warp) : codec_(p.weight.codec) {
    const WeightParams& weight = p.weight;
#pragma unroll
    for (int i = 0; i < kRowBlocks; ++i) {
      const int row = (tile.first_row_block() + i) * kBlockRows + 2 * ptx::lane_index();
      factors_[i] =
          __ldcg(reinterpret_cast<const float2*>(weight.tables + min(row, weight.row_blocks * kBlockRows - 2)));
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const bool wanted = weight.bias && row + odd < weight.n && tile.split_index() == 0;
        biases_[i][odd] = wanted ? __ldcg(weight.bias + row + odd) : 0;
      }
    }
    const int first_token = tile.first_token() + ss_first_token<kMBlocks>(warp);
    const int token = min(first_token + ptx::lane_index() / 16 * 64 + ptx::lane_index() % 16, p.x.m - 1);
    if (!p.x.groups) token_scale_ = __ldcg(p.x.scales.data + token * p.x.scales.row_stride);
  }

  HUMMING_DEVICE void apply(const float (&acc)[kMBlocks][8 * kMmaTiles], float (&values)[kValues]) const {
    float tokens[kMBlocks][2];
#pragma unroll
    for (int i = 0; i < 2 * kMBlocks; ++i) {
      tokens[i / 2][i % 2] = __shfl_sync(~0u, token_scale_, 8 * i + ptx::lane_index() / 4);
    }
#pragma unroll
    for (int tile = 0; tile < kMmaTiles; ++tile) {
      if (tile == kMmaTiles / 2) __syncwarp();  // Otherwise the compiler shuffles so far ahead that it spills.
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int block = tile / 4, odd = row % 2, holder = tile % 4 * 8 + ptx::lane_index() % 4 * 2 + row / 2;
        const float factor = __shfl_sync(~0u, odd ? factors_[block].y : factors_[block].x, holder);
        const float bias = __shfl_sync(~0u, widen(codec_.dtype, biases_[block][odd]), holder);
#pragma unroll
        for (int i = 0; i < 2 * kMBlocks; ++i) {
          const int m = i / 2, later = i % 2;
          const float sum = acc[m][8 * tile + 4 * odd + 2 * later + row / 2] * tokens[m][later];
          values[4 * ((m * kMmaTiles + tile) * 2 + later) + row] = fmaf(sum, factor, bias);
        }
      }
    }
  }

 private:
  const CodecParams& codec_;
  float2 factors_[kRowBlocks];
  uint16_t biases_[kRowBlocks][2];
  float token_scale_ = 1;
};

template <int kMBlocks, int kRowBlocks>
class SsStore {
  static constexpr int kMmaTiles = kRowBlocks * kBlockRows / kMmaRows, kChunks = kMBlocks * kMmaTiles * 2;
  static constexpr int kMBlockBytes =
      kRowBlocks * 16 * kSwizzleBytes;  // of a warp, as [row block][token] swizzled rows

 public:
  template <class Tile>
  HUMMING_DEVICE SsStore(const SsEpilogueParams& p, const Tile& tile, const WarpTile& warp)
      : p_(p.gemm),
        y_(p.gemm.y),
        weight_(p.gemm.weight),
        y_map_(p.y_map),
        first_row_(tile.first_row_block() * kBlockRows),
        first_token_(tile.first_token() + ss_first_token<kMBlocks>(warp)),
        tokens_((y_.is_fused ? tile.owned_tokens() : tile.tokens()) - ss_first_token<kMBlocks>(warp)),
        staging_(ptx::shared_base() + p.gemm.shared.output_at +
                 (4 * warp.row_block + warp.mma_tile) * kMBlocks * kMBlockBytes) {}

  // Waits until TMA has read this warp's staging buffer.
  static HUMMING_DEVICE void wait_for_tma() {
    ptx::tma_store_wait();
    __syncwarp();
  }

  // Stages a whole tile in shared memory, from where TMA stores it while the next tile is multiplied.
  template <class Function>
  HUMMING_DEVICE void write(Function function, const float (&sums)[4 * kChunks]) const {
    if (!y_.tma_stores) return write(function, sums, 0, kChunks);
    const int g = ptx::lane_index() / 4, t = ptx::lane_index() % 4;
    wait_for_tma();
    with_index<2>(int(weight_.codec.dtype), [&](auto type) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int tile = chunk / 2, row = tile / 4 * 16 + chunk % 2 * 8 + g;
        const uint32_t to = staging_ + row * kSwizzleBytes + (tile % 4 * 32 + 8 * t ^ 16 * g);
        ptx::store_shared(to, outputs(function, FloatType(type.value), sums + 4 * chunk));
      }
    });
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::lane_index() > 0) return;
#pragma unroll
    for (int m = 0; m < kMBlocks; ++m) {
      const uint32_t from = staging_ + m * kMBlockBytes;
      if (64 * m < tokens_) ptx::tma_store(&y_map_, first_token_ + 64 * m, first_row_ / kBlockRows, from);
    }
    ptx::tma_store_commit();
  }

  // Stores at most `count` chunks from registers, from the chunk `first` on. This serves after a reduction, for
  // outputs that TMA cannot write, and for fused layers.
  template <class Function, int kValues>
  HUMMING_DEVICE void write(Function function, const float (&sums)[kValues], int first, int count) const {
    const auto locate = [&](int i) {
      const uint32_t chunk = first + i;
      const int row = first_row_ + chunk / 2 % kMmaTiles * kMmaRows + ptx::lane_index() % 4 * 4;
      const int token = chunk / 2 / kMmaTiles * 64 + chunk % 2 * 8 + ptx::lane_index() / 4;
      return RunPlace{first_token_ + token, row, i < min(count, kValues / 4) && token < tokens_ && row < weight_.n};
    };
    const auto for_each_chunk = [&](auto store) {
#pragma unroll
      for (int i = 0; i < kValues / 4; ++i) {
        const RunPlace at = locate(i);
        store(at.wanted ? weight_.n - at.row : 0, y_.data + at.token * y_.stride + at.row,
              outputs(function, weight_.codec.dtype, sums + 4 * i));
      }
    };
    if (y_.is_fused) {
#pragma unroll 1
      for (int i = ptx::lane_index() % 4; i < count; i += 4) {
        if (const RunPlace at = locate(i); at.wanted) prefetch_residual(p_, at.token, at.row);
      }
      const auto pair_of = [&](const auto& all, int i) { return function(all[2 * i], all[2 * i + 1]); };
      store_fused<2, true>(p_, weight_.codec.dtype, sums, count, pair_of, locate);
    } else if (y_.tma_stores) {
      for_each_chunk([](int rows, uint16_t* to, uint2 words) { ptx::store_global_if(rows > 0, to, words); });
    } else {
      for_each_chunk([](int rows, uint16_t* to, uint2 words) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::store_global_if(i < rows, to + i, uint16_t((i < 2 ? words.x : words.y) >> i % 2 * 16));
        }
      });
    }
  }

 private:
  template <class Function>
  static HUMMING_DEVICE uint2 outputs(Function function, FloatType dtype, const float* sums) {
    const float2 low = function(sums[0], sums[1]), high = function(sums[2], sums[3]);
    return {round_pair(dtype, low.x, low.y), round_pair(dtype, high.x, high.y)};
  }

  const GemmParams& p_;
  const OutputParams& y_;
  const WeightParams& weight_;
  const CUtensorMap& y_map_;
  const int first_row_, first_token_, tokens_;  // The last counts from the warp's first token to the tile's end.
  const uint32_t staging_;
};

}  // namespace humming
