// The weight loader for the packed layout. A weight loader is all that a kernel does differently for each layout:
// it loads the weights, makes their dequantizer, and gives the epilogue the scales and biases of their rows.
#pragma once

#include "common/lanes.cuh"
#include "common/pipeline.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/tile_config.h"
#include "gemm/tma_maps.h"

namespace humming {

// Past the weight's end, the last row block is read again. Its results are not stored.
HUMMING_DEVICE const char* packed_tile_address(const WeightParams& weight, int expert, int row_block, int k_block) {
  const int64_t in_stack = int64_t{expert} * weight.row_blocks + min(row_block, weight.row_blocks - 1);
  return weight.tiles + (in_stack * weight.k_blocks + k_block) * weight.codec.tile_bytes;
}

HUMMING_DEVICE const float* expert_tables(const WeightParams& weight, uint32_t expert) {
  return weight.tables + uint64_t{expert} * weight.expert_table_words;
}

HUMMING_DEVICE const uint16_t* expert_bias(const WeightParams& weight, int expert) {
  return weight.bias + int64_t{expert} * weight.n;
}

template <class WeightDequantizer>
struct PackedWeightLoader {
  using Dequantizer = WeightDequantizer;
  static constexpr bool kCanFuse = true;
  static constexpr bool kIsBlockScaled = Dequantizer::kOperands >= Operands::kMxfp8;
  // Under NVFP4's block-scaled MMA, a row's base is in its group scales already.
  static constexpr bool kScalesHaveBase = Dequantizer::kOperands == Operands::kNvfp4;
  using TmaMaps = PackedTmaMaps;
  template <class Base>
  using Params = Base;

  template <class Scheduler>
  static HUMMING_DEVICE Dequantizer make_dequantizer(const GemmParams& p, const WarpTile& warp) {
    return {p.weight.codec, int(warp.mma_tile)};
  }

  // One lane fills the pipeline with TMA. Packed weights do not depend on the previous kernel, so there is no PDL wait.
  template <class Scheduler, class KernelParams>
  static HUMMING_DEVICE void produce(const KernelParams& p, const TmaMaps&) {
    const int tile_bytes = p.weight.codec.tile_bytes, slices_bytes = p.tile.k_slices * tile_bytes;
    const int64_t row_block_bytes = int64_t{p.weight.k_blocks} * tile_bytes;
    WeightPipeline pipeline(p.shared.weights);
    ProloguePacer pacer(p.shared.weights.stages, p.shared.prologue_cycles);
    for (Scheduler tile(p, Caller::kOneLane); tile.is_valid(); tile.advance()) {
      const uint64_t policy = ptx::cache_policy(tile.reads_weights_once());
      const int row_blocks = max(min(p.tile.row_blocks, p.weight.row_blocks - tile.first_row_block()), 1);
      const char* first = packed_tile_address(p.weight, tile.expert(), tile.first_row_block(), tile.first_k_block());
#pragma unroll 1
      for (int left = (tile.end_k_block() - tile.first_k_block()) * tile_bytes; left > 0; left -= slices_bytes) {
        const int bytes = min(left, slices_bytes);
        const char* from = first;
        uint32_t to = pipeline.data();
        pacer.wait_for_turn();
        pipeline.wait_until_empty();
        ptx::arrive_expect_tx(pipeline.full_barrier(), row_blocks * bytes);
#pragma unroll
        for (int i = 0; i < kMaxConsumers; ++i) {
          ptx::tma_load_bulk(to, from, bytes, pipeline.full_barrier(), policy);
          if (i + 1 == row_blocks) break;
          from += row_block_bytes;
          to += slices_bytes;
        }
        first += slices_bytes;
        pipeline.advance();
        if (left == p.shared.pdl_trigger_bytes) ptx::pdl_trigger();
      }
    }
  }

  // A consumer of the mma.sync kernel fetches its own packed tiles with cp.async, one after another.
  class Copier {
   public:
    template <class Tile>
    HUMMING_DEVICE Copier(const GemmParams& p, const Tile& tile, Consumer consumer)
        : p_(p),
          from_(packed_tile_address(p.weight, tile.expert(), tile.first_row_block() + consumer.row_block,
                                    tile.first_k_block() + consumer.k_slice) +
                threadIdx.x % kMmaConsumerThreads * 16) {}

    HUMMING_DEVICE void copy(uint32_t to, int /* k_block */) {
      constexpr int kCodeBytes = Dequantizer::kCodeBytes, kMostTableBytes = kIsBlockScaled       ? 512
                                                                            : Dequantizer::kIsA8 ? 3072
                                                                                                 : 2048;
      const int mine = threadIdx.x % kMmaConsumerThreads * 16;
#pragma unroll
      for (int at = 0; at < kCodeBytes + kMostTableBytes; at += 16 * kMmaConsumerThreads) {
        if (at < kCodeBytes || at + mine < p_.weight.codec.tile_bytes) ptx::cp_async_16(to + mine + at, from_ + at);
      }
      from_ += p_.tile.k_slices * p_.weight.codec.tile_bytes;
    }

   private:
    const GemmParams& p_;
    const char* from_;
  };

  // The first of the two adjacent rows that a lane stores.
  static HUMMING_DEVICE int lane_row(int first_row) { return first_row + ptx::lane_index() / 4 * 2; }

  // Their largest group scales, for fast accumulation.
  static HUMMING_DEVICE float2 largest_scales(const WeightParams& weight, int first_row) {
    const int padded_n = weight.row_blocks * kBlockRows, row = min(lane_row(first_row), padded_n - 2);
    return __ldcg(reinterpret_cast<const float2*>(weight.tables + kLargestScale * padded_n + row));
  }

  static HUMMING_DEVICE float base(const WeightParams& weight, uint32_t expert, int row_block, int row) {
    const int place = (kBase * weight.row_blocks + min(row_block, weight.row_blocks - 1)) * kBlockRows + row;
    return __ldcg(weight.tables + uint64_t{expert} * weight.expert_table_words + place);
  }

  // Gives a lane the values of those two rows. In this layout it has them already.
  template <int kValues>
  static HUMMING_DEVICE void pair_rows(float (&)[kValues]) {}

  // What those rows contribute: y = (accumulator * factor + offset) * the token's scale + bias.
  // The constructor only issues the loads, so it can come well before their use.
  class RowTerms {
   public:
    // Brings the terms into L2. Holding them through the main loop would take too many registers.
    static HUMMING_DEVICE void prefetch(const GemmParams& p, int expert, int first_row) {
      if (first_row >= p.weight.n) return;
      ptx::prefetch(tables(p.weight, expert) + first_row + ptx::lane_index() % kMmaRows);
      if (p.weight.bias) ptx::prefetch(expert_bias(p.weight, expert) + first_row);
    }

    HUMMING_DEVICE RowTerms(const GemmParams& p, int expert, int first_row) : codec_(p.weight.codec) {
      const int row = lane_row(first_row), padded_n = p.weight.row_blocks * kBlockRows;
      const float* table = tables(p.weight, expert) + uint32_t(min(row, padded_n - 2));
      factors_ = __ldcg(reinterpret_cast<const float2*>(table));
      if (p.weight.bias) {
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          biases_[odd] = row + odd < p.weight.n ? __ldcg(expert_bias(p.weight, expert) + row + odd) : 0;
        }
      }
      if constexpr (Dequantizer::kScalesOperands) {
        const float2 largest = largest_scales(p.weight, first_row);
        // Unscaled integers would be e4m3's subnormals, whose 2^-9 the row's gain makes up for.
        factors_.x *= largest.x * (0x1p-9f / Dequantizer::kOperandGain);
        factors_.y *= largest.y * (0x1p-9f / Dequantizer::kOperandGain);
      } else if (Dequantizer::kIsA8 && p.x.format.zero_point) {
        const float2 sums = __ldcg(reinterpret_cast<const float2*>(table + kWeightSum * padded_n));
        const float zero = __ldcg(p.x.zero_point);
        offsets_ = {-zero * sums.x, -zero * sums.y};
      }
    }

    HUMMING_DEVICE float factor(int odd) const { return (odd ? factors_.y : factors_.x) * codec_.row_gain[odd]; }
    HUMMING_DEVICE float offset(int odd) const { return odd ? offsets_.y : offsets_.x; }
    HUMMING_DEVICE float bias(int odd) const { return widen(Dequantizer::dtype(codec_), biases_[odd]); }

   private:
    // From the table of factors on.
    static HUMMING_DEVICE const float* tables(const WeightParams& weight, uint32_t expert) {
      const int factors_at = (kScalesHaveBase ? kSecond : kFactor) * weight.row_blocks * kBlockRows;
      return expert_tables(weight, expert) + factors_at;
    }

    const CodecParams& codec_;
    float2 factors_, offsets_ = {};
    uint16_t biases_[2] = {};
  };
};

}  // namespace humming
