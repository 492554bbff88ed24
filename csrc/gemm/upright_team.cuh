// The main loop for FP8 weights and many tokens. Such weights need no decoding, so the product need not be transposed:
// tokens are the A operand and weights B, both straight from shared memory. A lane then holds two tokens, and promotes
// its sums with two scales where the transposed product needs one for every two sums.
//
// A team takes half of a tile's tokens by all its rows, in *parts* of 64 tokens.
#pragma once

#include "gemm/packed_source.cuh"
#include "gemm/wgmma_team.cuh"

namespace humming {

// A stage holds the row groups' codes side by side, as one B operand. Then come 16 bytes of each one's scales, which
// are the same in all 64 rows.
template <class WeightReader>
struct UprightSource {
  using Reader = WeightReader;
  static constexpr int kMaps = 1;  // that of the output

  template <class Tiles>
  static HUMMING_DEVICE void produce(const GemmParams& p, const CUtensorMap*) {
    const int table_bytes = p.codec.scale_stride ? kUprightScaleBytes : 0;
    WeightRing ring(p.weight_ring);
    FirstLap first_lap(p.weight_ring.stages, p.stage_cycles);
    for (Tiles tiles(p, Walker::kLane); tiles.has_tile(); tiles.advance()) {
      const uint64_t policy = ptx::cache_policy(tiles.reads_weights_once());
      const int groups = max(min(p.row_groups, p.row_blocks - tiles.first_block()), 1);
      const char* slot = PackedSource<Reader>::slot_address(p, 0, tiles.first_block(), tiles.first_step());
#pragma unroll 1
      for (int step = tiles.first_step(); step < tiles.end_step(); ++step, slot += p.codec.slot_bytes, ring.advance()) {
        const uint32_t scales = ring.data() + p.row_groups * Reader::kCodeBytes;
        first_lap.wait_for_turn();
        ring.wait_until_empty();
        ptx::arrive_expecting(ring.full_barrier(), groups * (Reader::kCodeBytes + table_bytes));
#pragma unroll 1
        for (int group = 0; group < groups; ++group) {
          const char* from = slot + int64_t{group} * p.k_steps * p.codec.slot_bytes;
          ptx::copy_bulk(ring.data() + group * Reader::kCodeBytes, from, Reader::kCodeBytes, ring.full_barrier(),
                         policy);
          if (table_bytes) {
            ptx::copy_bulk(scales + group * table_bytes, from + Reader::kCodeBytes, table_bytes, ring.full_barrier(),
                           policy);
          }
        }
      }
    }
  }
};

template <class Kernel>
class UprightTeam {
  using Reader = typename Kernel::Reader;

 public:
  static constexpr int kParts = Kernel::kTokens / kUprightTeams / 64, kGroups = Kernel::kRowGroups;
  static constexpr int kGroupSums = kBlockRows / 2, kSums = kGroups * kGroupSums;

  // Of the tile. The lane's others are 8 further on, and 64 further on in the next part.
  static HUMMING_DEVICE int first_token(int warp) { return warp / 4 * kParts * 64 + warp % 4 * 16; }

  HUMMING_DEVICE UprightTeam(const GemmParams& p, int warp)
      : p_(p),
        base_(ptx::uniform(ptx::shared_base())),
        weights_(p.weight_ring, base_),
        activations_(p, base_),
        lines_at_(warp / 4 * kParts * 64 * kLineBytes),
        scales_at_(base_ + p.scale_ring.data_at + (first_token(warp) + ptx::lane_index() / 4) * sizeof(float)) {}

  // A team waits for each part's sums and promotes them, while the other keeps the tensor cores busy. So it prepares
  // the next step while its own wgmmas run.
  HUMMING_DEVICE void multiply(float (&totals)[kParts][kSums], int steps) {
    begin_step();
    do {
      const uint32_t weights_empty = weights_.empty_barrier(), activations_empty = activations_.empty_barrier();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        uint32_t sums[kSums];
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < Reader::kFragments; ++i) {
          const uint64_t a = ptx::swizzled_tile(token_unit_ + part * 64 * kLineBytes / 16 + 2 * i);
          ptx::Wgmma<2 * kSums>::run_from_shared(sums, a, ptx::plain_tile(row_unit_ + 16 * i), i > 0);
        }
        ptx::wgmma_commit();
        float factors[kGroups][2];
#pragma unroll
        for (int i = 0; i < 2 * kGroups; ++i) factors[i / 2][i % 2] = token_scales_[part][i % 2] * row_scales_[i / 2];
        ptx::pin(factors);
        if (part == kParts - 1) {
          weights_.advance(), activations_.advance();
          if (--steps > 0) begin_step();
        }
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        if (part == kParts - 1) ptx::arrive(weights_empty), activations_.release(activations_empty);
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          totals[part][i] = fmaf(__uint_as_float(sums[i]), factors[i / kGroupSums][i / 2 % 2], totals[part][i]);
        }
        ptx::pin(totals[part]);
      }
    } while (steps > 0);
  }

 private:
  HUMMING_DEVICE void begin_step() {
    weights_.wait_until_full(), activations_.wait_until_full();
    token_unit_ = ptx::tile_unit(activations_.data() + lines_at_), row_unit_ = ptx::tile_unit(weights_.data());
    const uint32_t tokens = scales_at_ + activations_.stage() * p_.scale_ring.stage_bytes;
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const uint32_t at = tokens + (i / 2 * 64 + i % 2 * 8) * sizeof(float);
      token_scales_[i / 2][i % 2] = p_.x_groups ? __uint_as_float(shared_word(at)) : 1;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint32_t at = weights_.data() + kGroups * Reader::kCodeBytes + group * kUprightScaleBytes;
      row_scales_[group] = Reader::widen_scale(p_.codec, shared_word(at), 0);
    }
  }

  const GemmParams& p_;
  const uint32_t base_;
  WeightRing weights_;
  ActivationReader<Kernel> activations_;
  const uint32_t lines_at_, scales_at_;
  uint32_t token_unit_, row_unit_;  // of this step's operands
  float token_scales_[kParts][2], row_scales_[kGroups];
};

}  // namespace humming
